//! Applies the content header and body frames that follow a method, separately or in their compact form.

use super::channel_lookup::enter_channel_for_content;
use crate::base::Side;
use crate::model::channel::ContentStage;
use crate::model::context::{ChannelContext, ConnectionContext};
use crate::model::event::{EventKind, EventListener, ProtocolViolation};
use crate::model::frame_context::FrameContext;
use crate::model::ids::ConnectionId;
use crate::model::message::{ParsedProperties, PropertyEncoding};
use crate::model::operations::content;
use crate::model::operations::frames::{self, FrameInstance};
use crate::model::state::Model;
use crate::wire::v091::{ContentHeader, FRAME_HEADER};
use crate::wire::{Body, FrameKind, FrameSummary, FramingError, HeaderFields};

/// Applies a content header frame with `payload_size` bytes. It completes a message whose body is empty.
#[inline(never)]
pub fn apply_header(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    channel_number: u16,
    payload_size: u32,
    properties: ParsedProperties<'_>,
    user_id: Option<&[u8]>,
) -> FrameContext {
    let frame = FrameSummary { sender, channel: channel_number, kind: FrameKind::Header };
    if frames::record_frame(context, frame) == FrameInstance::ProxyCopy {
        return FrameContext::default();
    }
    if let Some((_, payload)) = properties.extras {
        check_header_size(context, frame, payload_size, payload);
    }
    let Some(context) = &mut enter_channel_for_content(context, frame, ContentStage::AwaitingHeader) else {
        return FrameContext::default();
    };
    let base_context = context.to_frame_context();
    let model = &mut *context.model;
    let assembler = &mut model.channels[context.channel_id].get_open_state().assemblers[sender];
    assembler.stage = ContentStage::AwaitingBody;
    assembler.message.set_properties(properties, PropertyEncoding::V091, &model.options);
    // RabbitMQ refuses a message whose `user_id` differs from the authenticated user.
    if let Some(user_id) = user_id
        && let Some(login_user) = model.connections[context.connection_id].identity.user.as_deref()
    {
        assembler.message.metadata.has_invalid_properties |= login_user != user_id;
    }
    if properties.metadata.size_bytes > 0 {
        return content::describe_content(base_context, sender, &assembler.target);
    }
    assembler.body.add_chunk(&Body::from_bytes(&[]), &mut assembler.message, 0);
    content::complete_message(context, sender)
}

/// Emits [`EventKind::OversizedHeader`] if a header frame with application headers exceeds the sender's `frame_max`.
fn check_header_size(
    context: &mut ConnectionContext<'_, impl EventListener>,
    frame: FrameSummary,
    payload_size: u32,
    payload: &[u8],
) {
    let connection = context.get_connection();
    if connection.parameters.frame_max[frame.sender].is_none_or(|frame_max| frame_max == 0 || payload_size <= frame_max)
    {
        return;
    }
    // The decoder reports the error only if it has seen `frame_max` negotiated, and not if the broker's state has it.
    if connection.is_midstream {
        let header = HeaderFields { type_code: FRAME_HEADER, channel: frame.channel, size: payload_size };
        context.emit(EventKind::FramingError {
            sender: frame.sender,
            error: FramingError::Oversized(header),
            is_certain: true,
        });
    }
    if let Ok(ContentHeader { headers: Some(headers), .. }) = ContentHeader::parse(payload) {
        context.emit(EventKind::OversizedHeader { frame, headers });
    }
}

/// Applies a content body frame. It completes the message when the body has the size that the header declared.
#[inline(never)]
pub fn apply_body(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    channel_number: u16,
    body: &Body<'_>,
) -> FrameContext {
    let frame = FrameSummary { sender, channel: channel_number, kind: FrameKind::Body };
    if frames::record_frame(context, frame) == FrameInstance::ProxyCopy {
        return FrameContext::default();
    }
    let Some(context) = &mut enter_channel_for_content(context, frame, ContentStage::AwaitingBody) else {
        return FrameContext::default();
    };
    let base_context = context.to_frame_context();
    let model = &mut *context.model;
    let assembler = &mut model.channels[context.channel_id].get_open_state().assemblers[sender];
    assembler.body.add_chunk(body, &mut assembler.message, model.options.body_limit);
    let declared = assembler.message.metadata.size_bytes;
    if assembler.body.received_bytes == declared {
        return content::complete_message(context, sender);
    }
    let frame_context = content::describe_content(base_context, sender, &assembler.target);
    if assembler.body.received_bytes > declared {
        let violation = ProtocolViolation::ExcessBody { first_frame: assembler.first_frame, declared };
        content::complete_invalid_message(context, sender);
        context.emit(EventKind::ProtocolViolation { frame, violation });
    }
    frame_context
}

/// Applies the header and the body of a compact entry. `properties` includes the fingerprint of the body.
///
/// The result equals that of [`apply_header`] followed by [`apply_body`].
#[inline(always)]
pub fn apply_compact_content(
    context: &mut ChannelContext<'_, impl EventListener>,
    sender: Side,
    properties: ParsedProperties<'_>,
) -> FrameContext {
    let model = &mut *context.model;
    count_compact_content(model, context.connection_id, sender);
    let assembler = &mut model.channels[context.channel_id].get_open_state().assemblers[sender];
    assembler.message.set_properties(properties, PropertyEncoding::V091, &model.options);
    content::complete_message(context, sender)
}

/// Counts the header frame and the body frame that a compact entry stands for.
#[inline(always)]
pub fn count_compact_content(model: &mut Model, connection_id: ConnectionId, sender: Side) {
    model.connections[connection_id].stats[sender].frame_count += 2;
    model.frame_counts.record_frame(FrameKind::Header);
    model.frame_counts.record_frame(FrameKind::Body);
}
