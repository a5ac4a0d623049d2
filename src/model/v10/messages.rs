//! Applies transfers, the messages that they complete, and dispositions.

use std::ops::RangeInclusive;

use super::links::resolve_sending_link;
use super::management::apply_service_message;
use super::sessions::{enter_message_session, enter_session};
use crate::base::Side;
use crate::model::address::Address;
use crate::model::channel::{ChannelMode, ContentMethod, ContentTarget, LinkId};
use crate::model::context::{ChannelContext, ConnectionContext};
use crate::model::event::EventListener;
use crate::model::frame_context::FrameContext;
use crate::model::input::{DispositionOutcome, TransferredMessage};
use crate::model::message::PropertyEncoding;
use crate::model::method::PerformativeId;
use crate::model::operations::frames::{self, FrameInstance};
use crate::model::operations::{content, deliveries, publishes, settlements};
use crate::model::settlement::{Settlement, SettlementMethod, SettlementOutcome};
use crate::wire::v10::{CompositeSpec, Performative};
use crate::wire::{FrameKind, FrameSummary};

/// The fields of a `transfer`.
pub struct Transfer {
    pub handle: u32,
    pub delivery_id: Option<u32>,
    /// Whether the frame completes or aborts its delivery.
    pub is_last: bool,
}

/// Counts a performative, and returns the context of its session unless the frame is to be ignored.
#[inline(always)]
fn enter_performative<'c, Listener: EventListener>(
    context: &'c mut ConnectionContext<'_, Listener>,
    sender: Side,
    channel_number: u16,
    spec: &'static CompositeSpec,
) -> Option<ChannelContext<'c, Listener>> {
    let frame = FrameSummary { sender, channel: channel_number, kind: FrameKind::Performative(spec) };
    match frames::record_frame(context, frame) {
        FrameInstance::Original => enter_session(context, sender, channel_number),
        FrameInstance::ProxyCopy => None,
    }
}

/// Applies a `transfer` to the credit of its link. The message is applied separately, by [`apply_message`].
#[inline(never)]
pub fn apply_transfer(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    channel_number: u16,
    transfer: Transfer,
) -> FrameContext {
    let Some(context) = &mut enter_performative(context, sender, channel_number, Performative::TRANSFER) else {
        return FrameContext::default();
    };
    let Some(link_id) = resolve_sending_link(context, sender, transfer.handle) else {
        return context.to_frame_context();
    };
    let packet_ref = *context.packet_ref;
    let session = &mut context.get_open_state().session;
    let tag = transfer.delivery_id.map(|delivery_id| session.widen_delivery_id(sender, delivery_id));
    let link = &mut session.links[link_id];
    if transfer.is_last {
        link.record_delivery(packet_ref);
    }
    FrameContext { consumer: link.consumer, tag, ..context.to_frame_context() }
}

/// Applies a complete `message` as a publish, a delivery or a management exchange.
///
/// Returns the context of its last `transfer`, or `None` if the message is ignored.
#[inline(never)]
pub fn apply_message(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    message: &TransferredMessage<'_>,
) -> Option<FrameContext> {
    if context.get_connection().is_frame_copy(sender, 0) {
        return None;
    }
    let transfer = message.transfer;
    let context = &mut enter_message_session(context, sender, transfer.channel)?;
    let link_id = resolve_sending_link(context, sender, transfer.handle)?;
    let session = &mut context.get_open_state().session;
    let delivery_id = transfer.delivery_id.map(|delivery_id| session.record_delivery_id(sender, delivery_id));
    let link = &session.links[link_id];
    let consumer = link.consumer;
    if link.is_service || transfer.is_secret {
        return Some(FrameContext { consumer, tag: delivery_id, ..apply_service_message(context, sender, message) });
    }
    let target = match sender {
        Side::Client => {
            let packet_ref = *context.packet_ref;
            let channel = context.get_channel_mut();
            channel.record_publish(packet_ref);
            // An unsettled transfer is answered by a disposition, which is equivalent to a publisher confirm.
            if !transfer.is_settled {
                channel.mode = ChannelMode::Confirms;
            }
            ContentTarget::Publish { confirm_number: delivery_id.filter(|_| !transfer.is_settled) }
        }
        Side::Broker => deliveries::register_delivery(context, consumer, delivery_id?, transfer.is_settled),
    };
    assemble_message(context, sender, link_id, target, message);
    Some(FrameContext { consumer, ..content::complete_message(context, sender) })
}

/// Copies `message` into the content assembler of `sender`, with the route and the flags that it has in AMQP 0-9-1.
#[inline]
fn assemble_message(
    context: &mut ChannelContext<'_, impl EventListener>,
    sender: Side,
    link_id: LinkId,
    target: ContentTarget,
    message: &TransferredMessage<'_>,
) {
    let model = &mut *context.model;
    let state = model.channels[context.channel_id].get_open_state();
    // On a link without an address, each message has its own.
    let link_address = state.session.links[link_id].route.as_ref();
    let message_address = message.to.filter(|_| link_address.is_none()).map(Address::parse);
    let annotated_route = message.annotated_route.filter(|_| sender == Side::Broker);
    let route = annotated_route.unwrap_or_else(|| {
        let address = link_address.or(message_address.as_ref());
        let routing_key = address.and_then(|address| address.routing_key.as_deref()).or(message.subject);
        [address.map_or(&[], |address| &address.exchange), routing_key.unwrap_or_default()]
    });
    // Only RabbitMQ is known to set `first-acquirer` on a first delivery.
    let is_redelivered = if annotated_route.is_some() && model.connections[context.connection_id].may_be_rabbitmq() {
        !message.transfer.is_first_acquirer && !message.properties.metadata.is_from_stream
    } else {
        sender == Side::Broker && message.transfer.has_failed_before
    };
    let assembler = &mut state.assemblers[sender];
    assembler.start_message(message.transfer.first_frame, ContentMethod::Transfer, target, route);
    assembler.message.metadata.is_redelivered = is_redelivered;
    assembler.message.set_properties(message.properties, PropertyEncoding::V10, &model.options);
    assembler.message.append_body(message.body_prefix, model.options.body_limit);
}

/// Applies a `disposition` of `delivery_ids`. From the client it settles deliveries, and from the broker it answers
/// publishes. Without an `outcome`, the frame is only counted.
#[inline(never)]
pub fn apply_disposition(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    channel_number: u16,
    delivery_ids: RangeInclusive<u32>,
    outcome: Option<DispositionOutcome<&[u8]>>,
) -> FrameContext {
    let Some(context) = &mut enter_performative(context, sender, channel_number, Performative::DISPOSITION) else {
        return FrameContext::default();
    };
    let Some(outcome) = outcome else { return context.to_frame_context() };
    let session = &context.get_open_state().session;
    let first = session.widen_delivery_id(sender.get_peer(), *delivery_ids.start());
    let last = session.widen_delivery_id(sender.get_peer(), *delivery_ids.end());
    let frame_context = match sender {
        Side::Client => settle_deliveries(context, first..=last, outcome),
        Side::Broker => apply_publish_outcome(context, first..=last, outcome),
    };
    FrameContext { tag: frame_context.tag.or(Some(last)), ..frame_context }
}

#[inline]
fn settle_deliveries(
    context: &mut ChannelContext<'_, impl EventListener>,
    tags: RangeInclusive<u64>,
    outcome: DispositionOutcome<&[u8]>,
) -> FrameContext {
    let settlement = Settlement {
        packet_ref: *context.packet_ref,
        method: SettlementMethod::Disposition,
        tag: *tags.end(),
        multiple: tags.start() != tags.end(),
        outcome: match outcome {
            DispositionOutcome::Accepted => SettlementOutcome::Acked,
            DispositionOutcome::Released { is_undeliverable: false } => SettlementOutcome::Requeued,
            DispositionOutcome::Released { is_undeliverable: true } | DispositionOutcome::Rejected(_) => {
                SettlementOutcome::Rejected
            }
        },
        counters: context.get_channel().get_counters(),
    };
    settlements::settle_range(context, tags, &settlement)
}

#[inline]
fn apply_publish_outcome(
    context: &mut ChannelContext<'_, impl EventListener>,
    numbers: RangeInclusive<u64>,
    outcome: DispositionOutcome<&[u8]>,
) -> FrameContext {
    let describe_response = |outcome_text: &str| {
        let detail = format!("delivery {} {outcome_text}", numbers.end());
        context.get_channel().create_frame_ref(*context.packet_ref, PerformativeId::Disposition, detail)
    };
    match outcome {
        DispositionOutcome::Accepted => publishes::confirm_publishes(context, numbers),
        DispositionOutcome::Released { .. } => {
            let response = describe_response("released");
            publishes::release_publishes(context, numbers, &response)
        }
        DispositionOutcome::Rejected(error_text) => {
            let response = describe_response(&format!("rejected{}", String::from_utf8_lossy(error_text)));
            publishes::nack_publishes(context, numbers, &response)
        }
    }
}
