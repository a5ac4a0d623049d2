//! Begins sessions, and finds the session of a frame.

use crate::base::{Limit, Side};
use crate::model::channel::{Request, RequestAction};
use crate::model::close::CloseFrame;
use crate::model::context::{ChannelContext, ConnectionContext};
use crate::model::event::EventListener;
use crate::model::frame_context::FrameContext;
use crate::model::method::PerformativeId;
use crate::model::operations::channels::{self, ChannelStart};
use crate::model::operations::requests::{self, Response};

/// Returns the context of the session that `sender` calls `channel_number`, or `None` if the frame is to be ignored.
///
/// If the `begin` frames are not in the capture, both sides are assumed to use the same number, as they nearly always
/// do.
#[inline]
pub fn enter_session<'c, Listener: EventListener>(
    context: &'c mut ConnectionContext<'_, Listener>,
    sender: Side,
    channel_number: u16,
) -> Option<ChannelContext<'c, Listener>> {
    let model = &mut *context.model;
    let connection = &mut model.connections[context.connection_id];
    let is_open = |channel_id| model.channels.get(channel_id).is_some_and(|channel| channel.ended.is_none());
    let mut channel_id = connection.channels.find_by_number(sender, channel_number);
    if !is_open(channel_id) {
        if connection.ended.is_some() {
            return None;
        }
        channel_id = connection.channels.find_by_number(sender.get_peer(), channel_number);
        if is_open(channel_id) {
            connection.channels.assign_number(sender, channel_number, channel_id);
        } else if connection.is_gap_free_from_start(sender) {
            return None;
        } else {
            channel_id = channels::add_channel(context, sender, channel_number, ChannelStart::Midstream)?;
        }
    }
    let mut channel_context = context.enter_channel(channel_id)?;
    channels::apply_pending_gaps(&mut channel_context);
    Some(channel_context)
}

/// Returns the context of the session in which a message is counted, even if that session has ended.
#[inline]
pub fn enter_message_session<'c, Listener: EventListener>(
    context: &'c mut ConnectionContext<'_, Listener>,
    sender: Side,
    channel_number: u16,
) -> Option<ChannelContext<'c, Listener>> {
    let channel_id =
        enter_session(context, sender, channel_number).map(|session| session.channel_id).or_else(|| {
            let listed_id = context.get_connection().channels.find_by_number(sender, channel_number);
            channels::resolve_closed_channel(context, sender, channel_number, listed_id)
        })?;
    context.enter_channel(channel_id)
}

/// Like [`enter_session`] for the `end` or `detach` in `close`. If that reports an error on a session beyond
/// [`Limit::Channels`], the session is added, so that the error is reported.
pub fn enter_session_for_close<'c, Listener: EventListener>(
    context: &'c mut ConnectionContext<'_, Listener>,
    close: &CloseFrame,
    channel_number: u16,
) -> Option<ChannelContext<'c, Listener>> {
    if close.is_error()
        && context.model.limits_reached.contains(&Limit::Channels)
        && context.get_connection().ended.is_none()
        && enter_session(context, close.sender, channel_number).is_none()
    {
        channels::add_channel(context, close.sender, channel_number, ChannelStart::UntrackedError)?;
    }
    enter_session(context, close.sender, channel_number)
}

/// Applies a `begin` on `channel_number`. If it responds to the peer's `begin`, `remote_channel` is the peer's number.
/// Returns `None` if it belongs to no session.
pub fn apply_begin(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    channel_number: u16,
    remote_channel: Option<u16>,
) -> Option<FrameContext> {
    let channel_table = &context.get_connection().channels;
    let previous_id = channel_table.find_by_number(sender, channel_number);
    if let Some(begun_id) = remote_channel.map(|number| channel_table.find_by_number(sender.get_peer(), number))
        && let Some(context) = &mut context.enter_channel(begun_id)
    {
        context.get_connection_mut().channels.assign_number(sender, channel_number, begun_id);
        channels::apply_pending_gaps(context);
        return Some(requests::accept_request(context, PerformativeId::Begin, Response::default()));
    }
    channels::discard_unobserved_channel(context, previous_id);
    if let Some(mut previous) = context.enter_channel(previous_id) {
        channels::apply_pending_gaps(&mut previous);
        channels::finish_channel(previous);
    }
    if context.get_connection().ended.is_some() {
        return None;
    }
    let start = if remote_channel.is_none() { ChannelStart::Opened } else { ChannelStart::Midstream };
    let channel_id = channels::add_channel(context, sender, channel_number, start)?;
    let context = &mut context.enter_channel(channel_id)?;
    // AMQP 1.0 limits deliveries by link credit, so a session has no prefetch count.
    context.get_channel_mut().clear_prefetch();
    let frame_ref = context.get_channel().create_frame_ref(*context.packet_ref, PerformativeId::Begin, String::new());
    Some(requests::submit_request(context, Request::new(frame_ref, RequestAction::None), true))
}
