//! Dispatches the performatives that are stored as control frames, and applies those that concern the connection.

use std::time::Duration;

use super::links::{apply_attach, apply_detach, apply_flow};
use super::sessions::{apply_begin, enter_session, enter_session_for_close};
use crate::base::{Name, PacketRef, Side};
use crate::model::close::{CloseFrame, SASL_SYSTEM_ERROR};
use crate::model::connection::HandshakePhase;
use crate::model::context::{ChannelContext, ConnectionContext};
use crate::model::event::EventListener;
use crate::model::frame_context::FrameContext;
use crate::model::frame_ref::FrameRef;
use crate::model::method::PerformativeId;
use crate::model::operations::{channels, connections};
use crate::wire::v10::{Error, Open, Performative};
use crate::wire::{FrameSummary, redact_reply_text};

/// The size of a frame's fixed header in bytes, which counts towards the maximum frame size.
const FRAME_HEADER_SIZE: u32 = 8;
/// The `sasl-code` of a successful authentication.
const SASL_CODE_OK: u8 = 0;
/// The `sasl-code` for wrong credentials. All higher codes are system errors.
const SASL_CODE_AUTH: u8 = 1;

/// Applies the `performative` of a control frame that has already been counted. `payload` is its encoded form.
pub fn apply_performative(
    context: &mut ConnectionContext<'_, impl EventListener>,
    frame: FrameSummary,
    performative: &Performative<'_>,
    payload: &[u8],
) -> FrameContext {
    let FrameSummary { sender, channel, .. } = frame;
    let packet_ref = *context.packet_ref;
    let frame_context = match performative {
        Performative::Begin(begin) => apply_begin(context, sender, channel, begin.remote_channel),
        Performative::Flow(flow) => {
            enter_session(context, sender, channel).map(|mut session| apply_flow(&mut session, sender, flow))
        }
        Performative::Attach(attach) => {
            enter_session(context, sender, channel).map(|mut session| apply_attach(&mut session, sender, attach))
        }
        Performative::Detach(detach) => {
            let close = create_close(packet_ref, sender, PerformativeId::Detach, detach.error);
            enter_session_for_close(context, &close, channel)
                .map(|mut session| apply_detach(&mut session, detach.handle, close))
        }
        Performative::End(end) => {
            let close = create_close(packet_ref, sender, PerformativeId::End, end.error);
            enter_session_for_close(context, &close, channel).map(|session| apply_end(session, close))
        }
        _ => {
            apply_connection_performative(context, sender, performative, payload);
            None
        }
    };
    frame_context.unwrap_or_default()
}

/// Applies an `end`. The session is finished when both sides have sent one.
fn apply_end(mut context: ChannelContext<'_, impl EventListener>, close: CloseFrame) -> FrameContext {
    let frame_context = context.to_frame_context();
    let is_response = context.get_channel().close.as_ref().is_some_and(|previous| previous.sender != close.sender);
    channels::record_close(&mut context, close);
    if is_response {
        channels::finish_channel(context);
    }
    frame_context
}

/// Applies a SASL frame, an `open` or a `close`.
fn apply_connection_performative(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    performative: &Performative<'_>,
    payload: &[u8],
) {
    let packet_ref = *context.packet_ref;
    let connection = context.get_connection_mut();
    match performative {
        Performative::SaslInit(init) => {
            let user = init.initial_response.and_then(|response| response.get_user(init.mechanism));
            let detail = connection.identity.record_login(init.mechanism, user);
            connection.handshake.last_client_frame = Some(FrameRef::new(packet_ref, PerformativeId::SaslInit, detail));
            connection.handshake.login_size = payload.len() as u32 + FRAME_HEADER_SIZE;
            connections::resolve_peers(context);
        }
        Performative::SaslOutcome(outcome) if outcome.code == SASL_CODE_OK => {
            connection.handshake.advance_to(HandshakePhase::Tuning);
        }
        Performative::SaslOutcome(outcome) => {
            // No `close` follows a failed authentication, so the outcome is recorded as the close.
            let mut close = CloseFrame::new(packet_ref, sender, PerformativeId::SaslOutcome.into());
            close.condition = Some(if outcome.code == SASL_CODE_AUTH { "auth" } else { SASL_SYSTEM_ERROR }.into());
            connections::record_close(context, close);
        }
        Performative::Open(open) => apply_open(context, sender, open, payload),
        Performative::Close(close) => {
            let is_response = connection.close.as_ref().is_some_and(|previous| previous.sender != sender);
            connections::record_close(context, create_close(packet_ref, sender, PerformativeId::Close, close.error));
            if is_response {
                connections::complete_close(context);
            }
        }
        _ => {}
    }
}

fn apply_open(context: &mut ConnectionContext<'_, impl EventListener>, sender: Side, open: &Open<'_>, payload: &[u8]) {
    let packet_ref = *context.packet_ref;
    let connection = context.get_connection_mut();
    // The limits in an `open` apply to what the peer sends. The model represents "no limit" as zero.
    let idle_timeout = Duration::from_millis(open.idle_time_out.unwrap_or(0).into());
    let frame_max = if open.max_frame_size == u32::MAX { 0 } else { open.max_frame_size };
    let parameters = &mut connection.parameters;
    parameters.set_negotiated(sender.get_peer(), frame_max, idle_timeout);
    parameters.channel_max = Some(parameters.channel_max.unwrap_or(u16::MAX).min(open.channel_max));
    if sender == Side::Broker {
        connection.server.read_properties(open.properties);
        connections::complete_handshake(context);
        return;
    }
    let identity = &mut connection.identity;
    identity.read_client_properties(open.properties);
    if identity.name.is_none() && !open.container_id.is_empty() {
        identity.name = Some(open.container_id.into());
    }
    // RabbitMQ selects a virtual host by a prefix of the hostname.
    identity.vhost = Some(open.hostname.and_then(|hostname| hostname.strip_prefix(b"vhost:")).unwrap_or(b"/").into());
    let detail = format!("max-frame-size {}, idle-time-out {} ms", open.max_frame_size, idle_timeout.as_millis());
    connection.handshake.record_tune_frame(FrameRef::new(packet_ref, PerformativeId::Open, detail));
    connection.record_identity_frame(packet_ref, payload);
    connections::resolve_peers(context);
}

/// Converts a `close`, `end` or `detach` with its optional `error`.
fn create_close(
    packet_ref: PacketRef,
    sender: Side,
    performative: PerformativeId,
    error: Option<Error<'_>>,
) -> CloseFrame {
    let description = error.and_then(|error| error.description);
    CloseFrame {
        condition: error.map(|error| error.condition.into()),
        reply_text: description.map(|text| Name::from(&*redact_reply_text(text.0))).unwrap_or_default(),
        ..CloseFrame::new(packet_ref, sender, performative.into())
    }
}
