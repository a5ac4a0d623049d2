//! Applies the methods on channel 0: the handshake, flow control by `connection.blocked`, and the close.

use std::time::Duration;

use crate::base::{Name, PacketRef, Side};
use crate::model::close::CloseFrame;
use crate::model::context::ConnectionContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::frame_ref::FrameRef;
use crate::model::operations::connections;
use crate::wire::redact_reply_text;
use crate::wire::v091::{Method, MethodId};

/// Applies a `method` on channel 0. `payload` is its encoded form.
#[inline(never)]
pub fn apply_connection_method(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    method: &Method<'_>,
    payload: &[u8],
) {
    let packet_ref = *context.packet_ref;
    let connection = context.get_connection_mut();
    let create_frame_ref = |detail| FrameRef::new(packet_ref, method.get_id(), detail);
    match *method {
        Method::ConnectionStart { server_properties, .. } => {
            connection.server.read_properties(server_properties);
            connections::resolve_peers(context);
        }
        Method::ConnectionStartOk { client_properties, mechanism, response, .. } => {
            connection.identity.read_client_properties(client_properties);
            let detail = connection.identity.record_login(mechanism, response.get_user(mechanism));
            connection.handshake.last_client_frame = Some(create_frame_ref(detail));
            connection.handshake.login_size = payload.len() as u32;
            connection.record_identity_frame(packet_ref, payload);
            connections::resolve_peers(context);
        }
        Method::ConnectionTune { channel_max, frame_max, .. } => {
            connection.server.offered_channel_max = Some(channel_max);
            connection.server.offered_frame_max = Some(frame_max);
        }
        Method::ConnectionTuneOk { channel_max, frame_max, heartbeat } => {
            for side in Side::BOTH {
                connection.parameters.set_negotiated(side, frame_max, Duration::from_secs(heartbeat.into()));
            }
            connection.parameters.channel_max = Some(channel_max);
            let detail = format!("frame_max {frame_max}, channel_max {channel_max}, heartbeat {heartbeat}");
            connection.handshake.record_tune_frame(create_frame_ref(detail));
        }
        Method::ConnectionOpen { virtual_host, .. } => {
            let vhost = connection.identity.vhost.insert(virtual_host.into());
            connection.handshake.last_client_frame = Some(create_frame_ref(format!("vhost {vhost:?}")));
            connections::resolve_peers(context);
        }
        Method::ConnectionOpenOk { .. } => connections::complete_handshake(context),
        Method::ConnectionBlocked { reason } if connection.blocked.is_none() => {
            connection.blocked = Some((packet_ref, Name::from(reason)));
            context.emit(EventKind::Blocked);
        }
        Method::ConnectionUnblocked {} => {
            connection.unblocked = Some(packet_ref);
            // Listeners read `blocked` to measure the duration, so it is cleared after the event.
            context.emit(EventKind::Unblocked);
            context.get_connection_mut().blocked = None;
        }
        Method::ConnectionClose { .. } => connections::record_close(context, parse_close(packet_ref, sender, method)),
        Method::ConnectionCloseOk {} => connections::complete_close(context),
        _ => {}
    }
}

/// Converts a `connection.close` or a `channel.close`, which have the same fields.
pub fn parse_close(packet_ref: PacketRef, sender: Side, method: &Method<'_>) -> CloseFrame {
    let mut close = CloseFrame::new(packet_ref, sender, method.get_id().into());
    if let Method::ChannelClose { reply_code, reply_text, class_id, method_id }
    | Method::ConnectionClose { reply_code, reply_text, class_id, method_id } = *method
    {
        close.reply_code = Some(reply_code);
        close.reply_text = Name::from(&*redact_reply_text(reply_text));
        close.failing_method = MethodId::from_wire_ids(class_id, method_id);
    }
    close
}
