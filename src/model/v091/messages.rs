//! Applies the methods that carry a message or acknowledge one.

use super::channel_lookup::enter_channel_for_method;
use super::consumer_lookup::{resolve_consumer, resolve_get_response};
use super::content::{apply_compact_content, count_compact_content};
use crate::base::{Name, Side};
use crate::model::channel::{ContentMethod, ContentTarget};
use crate::model::context::{ChannelContext, ConnectionContext};
use crate::model::event::EventListener;
use crate::model::facts::{Fact, FactSource};
use crate::model::frame_context::FrameContext;
use crate::model::input::{InputBatch, PropertiesId};
use crate::model::operations::frames::{self, FrameInstance};
use crate::model::operations::{broker_state, content, deliveries, publishes, settlements, topology};
use crate::model::settlement::{Settlement, SettlementMethod, SettlementOutcome};
use crate::wire::v091::MethodId;
use crate::wire::{FrameKind, FrameSummary, redact_reply_text};

/// An exchange name and a routing key.
type Route<'a> = [&'a [u8]; 2];

/// The fields of a `basic.publish`.
pub struct Publish<'a> {
    pub route: Route<'a>,
    pub is_mandatory: bool,
}

/// The fields of a `basic.deliver`.
pub struct Deliver<'a> {
    pub consumer_tag: &'a [u8],
    pub route: Route<'a>,
    pub tag: u64,
    pub is_redelivered: bool,
}

/// The fields of a `basic.ack`, `basic.nack` or `basic.reject`.
pub struct Acknowledgement {
    pub method: SettlementMethod,
    pub tag: u64,
    pub multiple: bool,
    pub outcome: SettlementOutcome,
}

/// Counts a method frame, and returns the context of its channel unless the frame is to be ignored.
#[inline(always)]
fn enter_method<'c, Listener: EventListener>(
    context: &'c mut ConnectionContext<'_, Listener>,
    sender: Side,
    channel_number: u16,
    method_id: MethodId,
) -> Option<ChannelContext<'c, Listener>> {
    let frame = FrameSummary { sender, channel: channel_number, kind: FrameKind::Method(method_id) };
    match frames::record_frame(context, frame) {
        FrameInstance::Original => enter_channel_for_method(context, frame),
        FrameInstance::ProxyCopy => None,
    }
}

/// Handles a method that is ignored. If its entry has `compact_content`, those frames are still counted.
#[inline(always)]
fn skip_message(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    compact_content: Option<PropertiesId>,
) -> FrameContext {
    if compact_content.is_some() {
        count_compact_content(context.model, context.connection_id, sender);
    }
    FrameContext::default()
}

/// Applies a `basic.publish`, and also its content if the entry has it as `compact_content` in `batch`.
#[inline(always)]
pub fn apply_publish(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    channel_number: u16,
    publish: Publish<'_>,
    batch: &InputBatch,
    compact_content: Option<PropertiesId>,
) -> FrameContext {
    let Some(context) = &mut enter_method(context, sender, channel_number, MethodId::BasicPublish) else {
        return skip_message(context, sender, compact_content);
    };
    broker_state::find_route_vhost(context, publish.route);
    let packet_ref = *context.packet_ref;
    let base_context = context.to_frame_context();
    let channel = context.get_channel_mut();
    channel.record_publish(packet_ref);
    let target = ContentTarget::Publish { confirm_number: channel.confirms.assign_number(packet_ref) };
    let frame_context = content::describe_content(base_context, Side::Client, &target);
    let assembler = &mut channel.get_open_state().assemblers[Side::Client];
    assembler.start_message(packet_ref, ContentMethod::Publish, target, publish.route);
    assembler.message.metadata.is_mandatory = publish.is_mandatory;
    match compact_content {
        Some(properties_id) => apply_compact_content(context, Side::Client, batch.get_properties(properties_id)),
        None => frame_context,
    }
}

/// Applies a `basic.deliver`, and also its content if the entry has it as `compact_content` in `batch`.
#[inline(always)]
pub fn apply_deliver(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    channel_number: u16,
    deliver: Deliver<'_>,
    batch: &InputBatch,
    compact_content: Option<PropertiesId>,
) -> FrameContext {
    let Some(context) = &mut enter_method(context, sender, channel_number, MethodId::BasicDeliver) else {
        return skip_message(context, sender, compact_content);
    };
    let [exchange, routing_key] = deliver.route;
    // The default exchange routes by queue name.
    let queue_name = exchange.is_empty().then_some(routing_key);
    let consumer_id = resolve_consumer(context, deliver.consumer_tag, queue_name);
    let target = deliveries::register_delivery(context, consumer_id, deliver.tag, false);
    let frame_context =
        start_broker_message(context, ContentMethod::Deliver, target, deliver.route, deliver.is_redelivered);
    match compact_content {
        Some(properties_id) => apply_compact_content(context, Side::Broker, batch.get_properties(properties_id)),
        None => frame_context,
    }
}

/// Applies a `basic.get-ok`. `queue_depth` is the number of messages that remain in the queue.
pub fn apply_get_ok(
    context: &mut ChannelContext<'_, impl EventListener>,
    route: Route<'_>,
    tag: u64,
    is_redelivered: bool,
    queue_depth: u32,
) -> FrameContext {
    let (consumer_id, _) = resolve_get_response(context);
    if let Some(queue_id) = context.model.consumers.get(consumer_id).and_then(|consumer| consumer.queue) {
        topology::record_queue_depth(context, queue_id, queue_depth);
    }
    let target = deliveries::register_delivery(context, consumer_id, tag, false);
    start_broker_message(context, ContentMethod::GetOk, target, route, is_redelivered)
}

/// Applies a `basic.return`. It is matched with its publish when its content is complete.
pub fn apply_return(
    context: &mut ChannelContext<'_, impl EventListener>,
    route: Route<'_>,
    reply_code: u16,
    reply_text: &[u8],
) -> FrameContext {
    let detail = format!("{reply_code} {}", Name::from(&*redact_reply_text(reply_text)));
    let frame_ref = context.get_channel().create_frame_ref(*context.packet_ref, MethodId::BasicReturn, detail);
    start_broker_message(context, ContentMethod::Return, ContentTarget::Return(Box::new(frame_ref)), route, false)
}

#[inline(always)]
fn start_broker_message(
    context: &mut ChannelContext<'_, impl EventListener>,
    method: ContentMethod,
    target: ContentTarget,
    route: Route<'_>,
    is_redelivered: bool,
) -> FrameContext {
    let packet_ref = *context.packet_ref;
    let frame_context = content::describe_content(context.to_frame_context(), Side::Broker, &target);
    let assembler = &mut context.get_open_state().assemblers[Side::Broker];
    assembler.start_message(packet_ref, method, target, route);
    assembler.message.metadata.is_redelivered = is_redelivered;
    frame_context
}

/// Applies a `basic.ack`, `basic.nack` or `basic.reject`. From the client it settles deliveries, and from the broker it
/// answers publishes.
#[inline(always)]
pub fn apply_acknowledgement(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    channel_number: u16,
    acknowledgement: Acknowledgement,
) -> FrameContext {
    let Acknowledgement { method, tag, multiple, outcome } = acknowledgement;
    let method_id = match method {
        SettlementMethod::Nack => MethodId::BasicNack,
        SettlementMethod::Reject => MethodId::BasicReject,
        _ => MethodId::BasicAck,
    };
    let Some(context) = &mut enter_method(context, sender, channel_number, method_id) else {
        return FrameContext::default();
    };
    let packet_ref = *context.packet_ref;
    let channel = context.get_channel_mut();
    let settlement = Settlement { packet_ref, method, tag, multiple, outcome, counters: channel.get_counters() };
    if sender == Side::Client {
        return settlements::settle_tag(context, settlement);
    }
    channel.record_confirm_response(tag, packet_ref);
    channel.sources.set(Fact::ChannelMode, FactSource::Wire);
    let confirm_numbers = match (multiple, tag) {
        (true, 0) => 0..=u64::MAX,
        (true, _) => 0..=tag,
        (false, _) => tag..=tag,
    };
    let frame_context = if outcome == SettlementOutcome::Acked {
        publishes::confirm_publishes(context, confirm_numbers)
    } else {
        publishes::nack_publishes(context, confirm_numbers, &settlement.to_frame_ref())
    };
    FrameContext { tag: Some(tag), ..frame_context }
}
