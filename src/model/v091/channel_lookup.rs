//! Finds the channel of a frame, and checks that the frame is allowed in the channel's state.

use crate::base::{Limit, Side};
use crate::model::channel::ContentStage;
use crate::model::context::{ChannelContext, ConnectionContext};
use crate::model::event::{EventKind, EventListener, ProtocolViolation};
use crate::model::ids::ChannelId;
use crate::model::operations::channels::{self, ChannelStart};
use crate::model::operations::content;
use crate::wire::v091::MethodId;
use crate::wire::{FrameKind, FrameSummary};

/// Returns the context of the channel of the method `frame`, or `None` if the frame is to be ignored.
/// The method interrupts any message that its sender has in progress.
#[inline(always)]
pub fn enter_channel_for_method<'c, Listener: EventListener>(
    context: &'c mut ConnectionContext<'_, Listener>,
    frame: FrameSummary,
) -> Option<ChannelContext<'c, Listener>> {
    let (mut channel_context, stage) = enter_channel(context, frame)?;
    if stage != ContentStage::Idle {
        interrupt_content(&mut channel_context, frame);
    }
    Some(channel_context)
}

/// Returns the context of the channel of the header or body `frame`, if the channel is in `expected_stage`.
#[inline(always)]
pub fn enter_channel_for_content<'c, Listener: EventListener>(
    context: &'c mut ConnectionContext<'_, Listener>,
    frame: FrameSummary,
    expected_stage: ContentStage,
) -> Option<ChannelContext<'c, Listener>> {
    let (mut channel_context, stage) = enter_channel(context, frame)?;
    if stage != expected_stage {
        interrupt_content(&mut channel_context, frame);
        return None;
    }
    Some(channel_context)
}

/// Returns the context of the frame's channel and the content stage of the frame's sender.
#[inline(always)]
fn enter_channel<'c, Listener: EventListener>(
    context: &'c mut ConnectionContext<'_, Listener>,
    frame: FrameSummary,
) -> Option<(ChannelContext<'c, Listener>, ContentStage)> {
    let connection = context.get_connection();
    let channel_id = connection.channels.find_by_number(Side::Client, frame.channel);
    if let Some(channel) = context.model.channels.get(channel_id)
        && channel.ended.is_none()
        && let Some(state) = &channel.open_state
        && channel.sync_transition_counts == connection.get_sync_transition_counts()
    {
        let stage = state.assemblers[frame.sender].stage;
        return Some((context.enter_channel(channel_id)?, stage));
    }
    let channel_id = prepare_channel(context, frame, channel_id)?;
    let mut channel_context = context.enter_channel(channel_id)?;
    let stage = channel_context.get_open_state().assemblers[frame.sender].stage;
    Some((channel_context, stage))
}

/// Handles a frame whose channel is new, has had a gap, or is not open. `listed_id` is the channel that last had the
/// frame's number. Returns the channel to which the frame applies.
#[cold]
fn prepare_channel(
    context: &mut ConnectionContext<'_, impl EventListener>,
    frame: FrameSummary,
    listed_id: ChannelId,
) -> Option<ChannelId> {
    let mut channel_end = None;
    if let Some(mut channel_context) = context.enter_channel(listed_id) {
        channel_end = channel_context.get_channel().ended;
        if channel_end.is_none() {
            channels::apply_pending_gaps(&mut channel_context);
            return Some(listed_id);
        }
    }
    let is_close = matches!(frame.kind, FrameKind::Method(MethodId::ChannelClose));
    let is_close_ok = matches!(frame.kind, FrameKind::Method(MethodId::ChannelCloseOk));
    let connection = context.get_connection();
    if connection.ended.is_some() {
        // The broker's error for a channel can cross the client's disconnect.
        let is_late_error = is_close && frame.sender == Side::Broker && channel_end == connection.ended;
        return is_late_error.then_some(listed_id).or_else(|| find_message_channel(context, frame, listed_id));
    }
    // Beyond the channel limit, the channel may be open without the model having it.
    let may_be_untracked = context.model.limits_reached.contains(&Limit::Channels);
    if may_be_untracked && is_close && frame.sender == Side::Broker {
        return channels::add_channel(context, Side::Client, frame.channel, ChannelStart::UntrackedError);
    }
    let client_stats = &connection.stats[Side::Client];
    let is_known_closed = match channel_end {
        Some(ended) => client_stats.is_gap_free_since(ended),
        None => connection.is_gap_free_from_start(Side::Client) && client_stats.has_packets(),
    };
    if !is_known_closed && !is_close_ok {
        return channels::add_channel(context, Side::Client, frame.channel, ChannelStart::Midstream);
    }
    if frame.sender == Side::Client && !is_close && !is_close_ok && !may_be_untracked {
        context.emit(EventKind::ProtocolViolation { frame, violation: ProtocolViolation::ChannelNotOpen(listed_id) });
    }
    find_message_channel(context, frame, listed_id)
}

/// Returns the ended channel in which `frame` is counted, if it is part of a publish or a delivery.
fn find_message_channel(
    context: &mut ConnectionContext<'_, impl EventListener>,
    frame: FrameSummary,
    listed_id: ChannelId,
) -> Option<ChannelId> {
    match frame.kind {
        FrameKind::Method(MethodId::BasicPublish | MethodId::BasicDeliver | MethodId::BasicGetOk) => {
            channels::resolve_closed_channel(context, Side::Client, frame.channel, listed_id)
        }
        FrameKind::Header | FrameKind::Body => {
            context.model.channels.get(listed_id)?.open_state.is_some().then_some(listed_id)
        }
        _ => None,
    }
}

/// Ends the message in progress, because `frame` is not the one that must come next (AMQP 0-9-1, section 4.2.6).
/// This is a protocol violation unless frames are missing from the capture, or the channel has ended.
#[cold]
fn interrupt_content(context: &mut ChannelContext<'_, impl EventListener>, frame: FrameSummary) {
    let assembler = &context.get_open_state().assemblers[frame.sender];
    let create_violation = |expected| ProtocolViolation::InterruptedContent {
        first_frame: assembler.first_frame,
        method: assembler.method.to_amqp_method().get_name(),
        expected,
    };
    let violation = match assembler.stage {
        ContentStage::Idle => Some(ProtocolViolation::UnexpectedContent),
        ContentStage::Unknown => None,
        ContentStage::AwaitingHeader => Some(create_violation("header")),
        ContentStage::AwaitingBody => Some(create_violation("body")),
    };
    content::complete_invalid_message(context, frame.sender);
    if matches!(frame.kind, FrameKind::Method(_)) {
        context.get_open_state().assemblers[frame.sender].stage = ContentStage::Idle;
    }
    // A message that began on the other leg of a proxy is cut off where this leg takes over.
    let connection = context.get_connection();
    let is_taking_over =
        connection.handshake.leg_matching.as_ref().is_some_and(|matching| matching.analyzed_frame_count > 0);
    if let Some(violation) = violation.filter(|_| context.get_channel().ended.is_none() && !is_taking_over) {
        context.emit(EventKind::ProtocolViolation { frame, violation });
    }
}
