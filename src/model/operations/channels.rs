//! The lifecycle of a channel: its start, the effect of gaps on it, its close frames, and its end.

use super::eviction::{self, MAX_RETAINED_CHANNELS};
use super::{consumers, content, publishes, requests, settlements, tag_limits};
use crate::base::{Limit, PerSide, Side};
use crate::model::channel::{Channel, ChannelMode};
use crate::model::close::CloseFrame;
use crate::model::context::{ChannelContext, ConnectionContext};
use crate::model::event::{EventKind, EventListener};
use crate::model::ids::ChannelId;
use crate::model::state_join;
use crate::model::trace::StepKind;

/// The position of a channel's first captured frame in the channel's lifetime.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChannelStart {
    /// The frame opens the channel.
    Opened,
    /// The channel was opened before the capture started, or within a gap.
    Midstream,
    /// The frame reports an error on a channel that was not tracked because of [`Limit::Channels`].
    UntrackedError,
    /// No frame of the channel has been captured, but the broker's state lists it.
    Reported,
}

/// Adds the channel to which `side` has assigned `number`. Returns `None` if [`Limit::Channels`] has been reached.
pub fn add_channel(
    context: &mut ConnectionContext<'_, impl EventListener>,
    side: Side,
    number: u16,
    start: ChannelStart,
) -> Option<ChannelId> {
    // The reserve exceeds the number of retained channels, so that channels which have been closed cannot fill it.
    let reserve = if start == ChannelStart::UntrackedError { 2 * MAX_RETAINED_CHANNELS } else { 0 };
    if context.model.channels.len() >= Limit::Channels.get_value() + MAX_RETAINED_CHANNELS + reserve {
        context.report_limit(Limit::Channels);
        return None;
    }
    let connection = &mut context.model.connections[context.connection_id];
    let mut channel = Channel {
        connection: context.connection_id,
        channel_ref: connection.get_channel_ref(number),
        first_seen: *context.packet_ref,
        last_used: *context.packet_ref,
        sync_transition_counts: connection.get_sync_transition_counts(),
        ..Channel::default()
    };
    match start {
        ChannelStart::Opened => channel.mark_opened(),
        ChannelStart::Midstream | ChannelStart::UntrackedError | ChannelStart::Reported => channel.mark_midstream(),
    }
    channel.is_reported = start == ChannelStart::Reported;
    let channel_id = context.model.channels.insert(channel);
    connection.channels.insert(side, number, channel_id);
    let context = &mut context.enter_channel(channel_id)?;
    if start == ChannelStart::Opened {
        context.emit(EventKind::ChannelOpened);
    }
    describe_midstream_channel(context);
    Some(channel_id)
}

/// Sets the mode and the prefetch counts from the broker's state, if the channel's opening is not in the capture.
fn describe_midstream_channel(context: &mut ChannelContext<'_, impl EventListener>) {
    let model = &mut *context.model;
    let channel = &mut model.channels[context.channel_id];
    if let Some(state) = model.broker_state.as_ref().filter(|_| channel.opened.is_none())
        && let Some(connection_entry) = state_join::find_connection(state, &model.connections[context.connection_id])
        && let Some(entry) = connection_entry.find_channel(channel.get_number())
    {
        state_join::describe_channel(channel, entry, state.state.time);
    }
}

/// Removes `channel_id` if only the broker's state has shown it, because the wire contradicts that it is open.
pub fn discard_unobserved_channel(context: &mut ConnectionContext<'_, impl EventListener>, channel_id: ChannelId) {
    let model = &mut *context.model;
    if !model.channels.get(channel_id).is_some_and(|channel| channel.is_unobserved() && channel.ended.is_none()) {
        return;
    }
    consumers::discard_unobserved_consumers(model, channel_id, |_| true);
    model.connections[context.connection_id].channels.record_channel_end();
    model.channels.remove(channel_id);
    model.connections[context.connection_id]
        .channels
        .record_eviction(|listed_id| model.channels.contains_key(listed_id));
}

/// Removes the channels and consumers of the connection that only the broker's state has shown.
pub fn discard_unobserved_entities(context: &mut ConnectionContext<'_, impl EventListener>) {
    let channel_ids = context.get_connection().channels.to_vec();
    for channel_id in channel_ids {
        consumers::discard_unobserved_consumers(context.model, channel_id, |_| true);
        discard_unobserved_channel(context, channel_id);
    }
}

/// Returns the channel in which to count a message that `side` sends on the channel `number`, which is not open.
/// That is the ended channel `listed_id`, or a new ended channel if there is none.
#[cold]
pub fn resolve_closed_channel(
    context: &mut ConnectionContext<'_, impl EventListener>,
    side: Side,
    number: u16,
    listed_id: ChannelId,
) -> Option<ChannelId> {
    let model = &mut *context.model;
    let Some(channel) = model.channels.get_mut(listed_id) else {
        let channel_id = add_channel(context, side, number, ChannelStart::Midstream)?;
        finish_channel(context.enter_channel(channel_id)?);
        return Some(channel_id);
    };
    if channel.open_state.is_none() {
        let tags = channel.consumers.iter().map(|&id| (model.consumers[id].tag.clone(), id)).collect();
        channel.get_open_state().consumers_by_tag = tags;
    }
    Some(listed_id)
}

/// Applies the gaps that the connection has had since the channel's previous frame.
///
/// Gaps are applied lazily, so that the cost of a gap does not depend on the number of channels.
#[inline]
pub fn apply_pending_gaps(context: &mut ChannelContext<'_, impl EventListener>) {
    let current_counts = context.get_connection().get_sync_transition_counts();
    let previous_counts = std::mem::replace(&mut context.get_channel_mut().sync_transition_counts, current_counts);
    if previous_counts != current_counts {
        apply_sync_transitions(context, previous_counts, current_counts);
    }
}

#[cold]
fn apply_sync_transitions(
    context: &mut ChannelContext<'_, impl EventListener>,
    previous_counts: PerSide<u32>,
    current_counts: PerSide<u32>,
) {
    if context.get_channel().ended.is_some() {
        return;
    }
    for side in Side::BOTH {
        // Losses and recoveries alternate, starting with a loss, so half the count rounded up is the number of losses.
        let has_new_loss = previous_counts[side].div_ceil(2) != current_counts[side].div_ceil(2);
        if has_new_loss {
            content::record_message(context, side);
            context.get_open_state().assemblers[side].mark_desynchronized();
        }
    }
    for side in Side::BOTH {
        if previous_counts[side] != current_counts[side] {
            context.get_channel_mut().handle_gap(side);
        }
    }
    if previous_counts[Side::Client] != current_counts[Side::Client] {
        tag_limits::reset_unacked_counts(context);
        describe_midstream_channel(context);
    }
}

/// Returns whether `close` adds nothing to the `previous` close frame of the same channel or connection. Only the
/// first frame with an error replaces an earlier one.
pub fn is_redundant_close(previous: Option<&CloseFrame>, close: &CloseFrame) -> bool {
    previous.is_some_and(|previous| previous.is_error() || !close.is_error())
}

/// Records a close frame of the channel. For a broker's error, it also identifies the frame that caused it.
pub fn record_close(context: &mut ChannelContext<'_, impl EventListener>, mut close: CloseFrame) {
    let channel = context.get_channel_mut();
    if is_redundant_close(channel.close.as_deref(), &close) {
        return;
    }
    close.counters = channel.get_counters();
    if close.sender == Side::Broker && close.is_error() {
        close.offending_frame = channel.find_offending_frame(&close).map(|frame_ref| (frame_ref, channel.get_number()));
    }
    channel.close = Some(Box::new(close.clone()));
    requests::revert_refused_requests(context, &close);
    context.emit(EventKind::ChannelClosing(&close));
}

/// Ends the channel, unless it has already ended. Its unaccepted publishes are cancelled, its unacked deliveries are
/// requeued, and its consumers stop. Its tags remain available to explain a close frame that arrives later.
pub fn end_channel(context: &mut ChannelContext<'_, impl EventListener>) {
    apply_pending_gaps(context);
    if context.get_channel().ended.is_some() {
        return;
    }
    let packet_ref = *context.packet_ref;
    // A later state describes the next channel with this number.
    if context.model.broker_state.as_ref().is_some_and(|state| state.state.time > Some(packet_ref.time)) {
        consumers::discard_unobserved_consumers(context.model, context.channel_id, |_| true);
    }
    let unacked_count = context.model.count_known_unacked(context.get_channel());
    context.get_channel_mut().mark_ended(packet_ref, unacked_count);
    context.get_connection_mut().channels.record_channel_end();
    context.emit(EventKind::ChannelEnded);

    let lost_count = context.get_channel().count_lost_publishes();
    publishes::cancel_latest_publishes(context, lost_count, StepKind::Discarded);
    let channel = context.get_channel();
    match channel.mode {
        ChannelMode::Transactions => publishes::roll_back_publishes(context),
        // The channel may have had an open transaction.
        ChannelMode::Unknown if channel.totals.published > 0 => {
            context.get_connection_mut().last_possible_publish_loss = Some(packet_ref);
        }
        _ => {}
    }
    let unacked: Vec<_> = context.get_channel().iter_unacked().copied().collect();
    for delivery in &unacked {
        settlements::abandon_delivery(context, delivery);
    }
    for consumer_id in context.get_channel().consumers.clone() {
        consumers::stop_consumer(context, consumer_id, None);
    }
}

/// Ends a channel that can receive no further frame, frees its state, and queues it for eviction.
pub fn finish_channel(mut context: ChannelContext<'_, impl EventListener>) {
    if context.get_channel().ended.is_none() {
        end_channel(&mut context);
        content::complete_truncated_messages(&mut context);
        context.get_channel_mut().release_state();
        eviction::schedule_channel_eviction(context.model, context.channel_id);
    }
}
