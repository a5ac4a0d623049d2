//! Dispatches the methods that are stored as control frames, and applies those that open and close a channel.

use super::channel_lookup::enter_channel_for_method;
use super::connection_methods::{apply_connection_method, parse_close};
use super::messages::{apply_get_ok, apply_return};
use super::requests::{apply_broker_response, apply_client_request};
use crate::base::Side;
use crate::model::channel::{Request, RequestAction};
use crate::model::context::{ChannelContext, ConnectionContext};
use crate::model::event::{EventKind, EventListener, ProtocolViolation};
use crate::model::frame_context::FrameContext;
use crate::model::operations::channels::{self, ChannelStart};
use crate::model::operations::requests;
use crate::wire::FrameSummary;
use crate::wire::v091::{Method, MethodId};

/// Applies the `method` of a control frame that has already been counted. `payload` is its encoded form.
pub fn apply_method(
    context: &mut ConnectionContext<'_, impl EventListener>,
    frame: FrameSummary,
    method: &Method<'_>,
    payload: &[u8],
) -> FrameContext {
    if frame.channel == 0 {
        apply_connection_method(context, frame.sender, method, payload);
        return FrameContext::default();
    }
    if let Method::ChannelOpen { .. } = method {
        return open_channel(context, frame).unwrap_or_default();
    }
    let Some(mut context) = enter_channel_for_method(context, frame) else { return FrameContext::default() };
    let base_context = context.to_frame_context();
    match *method {
        Method::BasicGetOk { delivery_tag, redelivered, exchange, routing_key, message_count } => {
            apply_get_ok(&mut context, [exchange, routing_key], delivery_tag, redelivered, message_count)
        }
        Method::BasicReturn { reply_code, reply_text, exchange, routing_key } => {
            apply_return(&mut context, [exchange, routing_key], reply_code, reply_text)
        }
        Method::ChannelClose { .. } => {
            let close = parse_close(*context.packet_ref, frame.sender, method);
            channels::record_close(&mut context, close);
            base_context
        }
        Method::ChannelCloseOk {} => {
            complete_channel_close(context, frame.sender);
            base_context
        }
        _ if frame.sender == Side::Client => apply_client_request(&mut context, method),
        _ => apply_broker_response(&mut context, method),
    }
}

/// Applies a `channel.open`. Returns `None` if it creates no channel.
fn open_channel(context: &mut ConnectionContext<'_, impl EventListener>, frame: FrameSummary) -> Option<FrameContext> {
    let previous_id = context.get_connection().channels.find_by_number(Side::Client, frame.channel);
    channels::discard_unobserved_channel(context, previous_id);
    if let Some(mut previous) = context.enter_channel(previous_id)
        && previous.get_channel().ended.is_none()
    {
        // A channel that the broker has closed stays open until the client's `channel.close-ok`.
        let channel = previous.get_channel();
        let is_still_open = (channel.close.is_none() || channel.is_closed_by_broker())
            && previous.get_connection().stats[Side::Client].is_gap_free_since(channel.last_used);
        channels::apply_pending_gaps(&mut previous);
        if is_still_open {
            let violation = ProtocolViolation::ChannelAlreadyOpen(previous_id);
            previous.emit(EventKind::ProtocolViolation { frame, violation });
            return None;
        }
        channels::finish_channel(previous);
    }
    if context.get_connection().ended.is_some() {
        return None;
    }
    let channel_id = channels::add_channel(context, Side::Client, frame.channel, ChannelStart::Opened)?;
    let context = &mut context.enter_channel(channel_id)?;
    let frame_ref = context.get_channel().create_frame_ref(*context.packet_ref, MethodId::ChannelOpen, String::new());
    Some(requests::submit_request(context, Request::new(frame_ref, RequestAction::None), true))
}

/// Applies a `channel.close-ok` from `sender`.
fn complete_channel_close(mut context: ChannelContext<'_, impl EventListener>, sender: Side) {
    let channel = context.get_channel_mut();
    // The broker has processed every frame before a close that it confirms.
    if let Some(close) = &channel.close
        && close.sender == Side::Client
        && sender == Side::Broker
    {
        channel.last_answered = Some(close.packet_ref);
    }
    channels::finish_channel(context);
}
