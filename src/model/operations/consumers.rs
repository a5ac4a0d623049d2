//! Starts and stops consumers, and keeps the consumer counts of their queues consistent.

use slotmap::Key;

use super::{eviction, topology};
use crate::base::{Limit, Side};
use crate::model::channel::Consumer;
use crate::model::context::ChannelContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::facts::{Fact, FactSource};
use crate::model::frame_context::FrameContext;
use crate::model::ids::{ChannelId, ConsumerId, QueueId};
use crate::model::state::Model;
use crate::model::state_join;

/// The suffix of Dramatiq's delay queues, whose workers leave each message unacked until it is due.
const DRAMATIQ_DELAY_QUEUE_SUFFIX: &[u8] = b".DQ";

/// Finds or creates the queue `name` in the connection's virtual host.
pub fn intern_queue(context: &mut ChannelContext<'_, impl EventListener>, name: &[u8]) -> Option<QueueId> {
    let vhost_key = context.get_connection().vhost_key;
    context.model.topology.intern_queue(vhost_key, name)
}

/// Adds `consumer` to the channel. Returns a null id if [`Limit::Consumers`] has been reached.
pub fn add_consumer(context: &mut ChannelContext<'_, impl EventListener>, mut consumer: Consumer) -> ConsumerId {
    eviction::evict_stopped_consumers(context.model, context.channel_id);
    if context.model.consumers.len() >= Limit::Consumers.get_value() {
        context.report_limit(Limit::Consumers);
        return ConsumerId::null();
    }
    consumer.channel = context.channel_id;
    consumer.channel_ref = context.get_channel().channel_ref;
    if consumer.started.is_some()
        && let Some(state) = context.model.broker_state.clone()
    {
        // A state from after this subscription has already added the consumer.
        discard_unobserved_consumers(context.model, context.channel_id, |listed| listed.tag == consumer.tag);
        let number = consumer.channel_ref.channel;
        if let Some(entry) = state_join::find_consumer(&state, context.get_connection(), number, &consumer.tag) {
            state_join::describe_consumer(&mut consumer, entry);
        }
    }
    consumer.stopped = context.get_channel().ended.map(|ended| (ended, None));
    if let Some(queue) = context.model.topology.get_queue_mut(consumer.queue) {
        queue.active_consumer_count += u32::from(!consumer.is_polling && consumer.stopped.is_none());
        consumer.holds_scheduled_messages = queue.name.ends_with(DRAMATIQ_DELAY_QUEUE_SUFFIX);
    }
    topology::update_queue_limits(context.model, consumer.queue);
    let is_new_subscription = consumer.started.is_some() && !consumer.is_polling;
    let consumer_id = context.model.consumers.insert(consumer);
    context.get_channel_mut().consumers.push(consumer_id);
    if is_new_subscription {
        context.emit(EventKind::Subscribed(consumer_id));
    }
    consumer_id
}

/// Removes the consumers of `channel_id` that only the broker's state has shown and that are `is_selected`.
pub fn discard_unobserved_consumers(model: &mut Model, channel_id: ChannelId, is_selected: impl Fn(&Consumer) -> bool) {
    let Some(channel) = model.channels.get_mut(channel_id).filter(|channel| channel.opened.is_none()) else { return };
    channel.consumers.retain(|&consumer_id| {
        let consumer = &model.consumers[consumer_id];
        if !consumer.is_unobserved() || !is_selected(consumer) {
            return true;
        }
        if let Some(state) = &mut channel.open_state {
            state.consumers_by_tag.remove(&consumer.tag);
        }
        if let Some(queue) = model.topology.get_queue_mut(consumer.queue) {
            queue.active_consumer_count = queue.active_consumer_count.saturating_sub(1);
        }
        model.consumers.remove(consumer_id);
        false
    });
}

/// Returns whether the name of the queue of `consumer_id` is known.
pub fn has_named_queue(model: &Model, consumer_id: ConsumerId) -> bool {
    model.topology.get_queue_name(model.consumers[consumer_id].queue).is_some()
}

/// Moves a midstream consumer, with its unacked deliveries, to the queue `name`, which is known from `source`.
pub fn assign_queue(
    context: &mut ChannelContext<'_, impl EventListener>,
    consumer_id: ConsumerId,
    name: &[u8],
    source: FactSource,
) {
    let queue_id = intern_queue(context, name);
    let model = &mut *context.model;
    let consumer = &mut model.consumers[consumer_id];
    if queue_id == consumer.queue {
        return;
    }
    let active_count = u32::from(consumer.stopped.is_none());
    if let Some(previous) = model.topology.get_queue_mut(consumer.queue) {
        previous.active_consumer_count = previous.active_consumer_count.saturating_sub(active_count);
        previous.remove_unacked(std::mem::take(&mut consumer.queue_unacked_share));
    }
    consumer.queue = queue_id;
    consumer.sources.set(Fact::Queue, source);
    if let Some(queue) = model.topology.get_queue_mut(queue_id) {
        queue.active_consumer_count += active_count;
        consumer.set_unacked_count(consumer.unacked_count, Some(queue));
        consumer.holds_scheduled_messages |= queue.name.ends_with(DRAMATIQ_DELAY_QUEUE_SUFFIX);
    }
    topology::update_queue_limits(model, queue_id);
}

/// Stops a consumer, unless it has already stopped. Its deliveries remain outstanding.
///
/// `cancelled_by` is the side that cancelled it explicitly. Only then does the returned context name the consumer.
pub fn stop_consumer(
    context: &mut ChannelContext<'_, impl EventListener>,
    consumer_id: ConsumerId,
    cancelled_by: Option<Side>,
) -> FrameContext {
    let packet_ref = *context.packet_ref;
    let model = &mut *context.model;
    let Some(consumer) = model.consumers.get_mut(consumer_id).filter(|consumer| consumer.stopped.is_none()) else {
        return context.to_frame_context();
    };
    consumer.stopped = Some((packet_ref, cancelled_by));
    if let Some(queue_id) = consumer.queue
        && !consumer.is_polling
        && model.topology.remove_subscription(queue_id, packet_ref)
    {
        topology::delete_queue(model, queue_id);
    }
    let Some(side) = cancelled_by else { return context.to_frame_context() };
    context.emit(EventKind::Cancelled(consumer_id, side));
    FrameContext { consumer: consumer_id, ..context.to_frame_context() }
}
