//! Finds the consumer of a delivery, and creates one if its subscription is not in the capture.

use slotmap::Key;

use crate::base::Name;
use crate::model::channel::{Consumer, RequestAction};
use crate::model::context::ChannelContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::facts::FactSource;
use crate::model::frame_context::FrameContext;
use crate::model::ids::ConsumerId;
use crate::model::message::DIRECT_REPLY_TO;
use crate::model::operations::{broker_state, consumers};
use crate::wire::v091::MethodId;

/// Returns the consumer with `consumer_tag`. If it is unknown, it is created for the queue `queue_name`, which is known
/// only for a message from the default exchange.
#[inline(always)]
pub fn resolve_consumer(
    context: &mut ChannelContext<'_, impl EventListener>,
    consumer_tag: &[u8],
    queue_name: Option<&[u8]>,
) -> ConsumerId {
    let last_id = context.get_open_state().last_consumer;
    match context.model.consumers.get(last_id) {
        Some(consumer) if *consumer.tag == *consumer_tag && consumer.stopped.is_none() => last_id,
        _ => look_up_consumer(context, consumer_tag, queue_name),
    }
}

#[inline(never)]
fn look_up_consumer(
    context: &mut ChannelContext<'_, impl EventListener>,
    consumer_tag: &[u8],
    queue_name: Option<&[u8]>,
) -> ConsumerId {
    let consumer_id = match context.get_open_state().consumers_by_tag.get(consumer_tag).copied() {
        Some(consumer_id) if context.model.consumers.contains_key(consumer_id) => consumer_id,
        _ => broker_state::add_consumer_by_tag(context, consumer_tag)
            .unwrap_or_else(|| add_midstream_consumer(context, consumer_tag.into(), queue_name)),
    };
    if context.model.consumers.get(consumer_id).is_some_and(Consumer::is_unobserved) {
        // The first delivery may contradict the queue in the broker's state.
        if let Some(name) = queue_name.filter(|name| !name.starts_with(DIRECT_REPLY_TO)) {
            consumers::assign_queue(context, consumer_id, name, FactSource::Wire);
        }
        context.emit(EventKind::ConsumerDescribed(consumer_id));
    }
    context.get_open_state().last_consumer = consumer_id;
    consumer_id
}

#[cold]
fn add_midstream_consumer(
    context: &mut ChannelContext<'_, impl EventListener>,
    tag: Name,
    queue_name: Option<&[u8]>,
) -> ConsumerId {
    // All direct replies belong to one pseudo-queue, which can be consumed only without acks.
    let is_direct_reply = queue_name.is_some_and(|name| name.starts_with(DIRECT_REPLY_TO));
    let queue_name = if is_direct_reply { Some(DIRECT_REPLY_TO) } else { queue_name };
    let consumer = Consumer {
        tag: tag.clone(),
        queue: queue_name.and_then(|name| consumers::intern_queue(context, name)),
        needs_ack: is_direct_reply.then_some(false),
        ..Consumer::default()
    };
    let consumer_id = consumers::add_consumer(context, consumer);
    if !consumer_id.is_null() {
        context.get_open_state().consumers_by_tag.insert(tag, consumer_id);
    }
    consumer_id
}

/// Returns the consumer that represents the channel's `basic.get` requests to `queue_name` with `needs_ack`.
/// The returned context names the consumer only if this frame has created it.
pub fn resolve_polling_consumer(
    context: &mut ChannelContext<'_, impl EventListener>,
    queue_name: &[u8],
    needs_ack: Option<bool>,
) -> (ConsumerId, FrameContext) {
    let queue = consumers::intern_queue(context, queue_name);
    if let Some(&consumer_id) = context.get_open_state().polling_consumers.get(&(queue, needs_ack)) {
        return (consumer_id, context.to_frame_context());
    }
    let consumer = Consumer {
        tag: MethodId::BasicGet.get_name().into(),
        queue,
        needs_ack,
        started: Some(*context.packet_ref),
        is_polling: true,
        ..Consumer::default()
    };
    let consumer_id = consumers::add_consumer(context, consumer);
    context.get_open_state().polling_consumers.insert((queue, needs_ack), consumer_id);
    (consumer_id, FrameContext { consumer: consumer_id, ..context.to_frame_context() })
}

/// Returns the polling consumer whose `basic.get` the broker is answering, and the context of the response.
/// If the request is not in the capture, the consumer has an unknown queue.
pub fn resolve_get_response(context: &mut ChannelContext<'_, impl EventListener>) -> (ConsumerId, FrameContext) {
    let request = context.get_channel_mut().take_answered_request(MethodId::BasicGet.into());
    let Some(RequestAction::Get(consumer_id)) = request.map(|request| request.action) else {
        return resolve_polling_consumer(context, b"", None);
    };
    let queue = context.model.consumers.get(consumer_id).and_then(|consumer| consumer.queue);
    (consumer_id, FrameContext { queue, ..context.to_frame_context() })
}
