//! Gives each consumer of an unknown queue a queue of its own, and joins that to another one on evidence.

use std::time::Duration;

use crate::base::Side;
use crate::model::channel::Consumer;
use crate::model::context::ChannelContext;
use crate::model::event::EventListener;
use crate::model::facts::{Fact, FactSource};
use crate::model::ids::{ConsumerId, QueueId};
use crate::model::message::{DIRECT_REPLY_TO, TextField};
use crate::model::operations::{consumers, topology};
use crate::model::state::Model;
use crate::model::trace::DeliveryMatch;
use crate::wire::Protocol;

/// A subscription can replace a consumer that has stopped at most this long before it.
const MAX_RESUBSCRIBE_DELAY: Duration = Duration::from_secs(120);
/// The number of anonymous consumers at one address beyond which a new subscription is not compared with them.
const MAX_PREDECESSOR_CANDIDATES: usize = 1_024;

/// Updates the queue of `consumer_id` from the completed delivery on the channel, before that is correlated.
#[inline(never)]
pub fn resolve_queue(context: &mut ChannelContext<'_, impl EventListener>, consumer_id: ConsumerId) {
    let model = &mut *context.model;
    // One polling consumer stands for the requests to any number of queues.
    let Some(consumer) = model.consumers.get_mut(consumer_id).filter(|consumer| !consumer.is_polling) else { return };
    let connection = &model.connections[context.connection_id];
    let message = &model.channels[context.channel_id].get_completed_content(Side::Broker).message;
    let route = [TextField::Exchange, TextField::RoutingKey].map(|field| message.get_text(field));
    let address = connection.get_client_address().get_ip();
    if consumer.queue.is_none() {
        consumer.queue =
            model.topology.add_anonymous_queue(connection.vhost_key, consumer_id, consumer.channel_ref, address);
        if let Some(queue) = model.topology.get_queue_mut(consumer.queue) {
            queue.active_consumer_count = u32::from(consumer.stopped.is_none());
            consumer.set_unacked_count(consumer.unacked_count, Some(queue));
        }
    }
    let Some(queue_id) = consumer.queue else { return };

    if model.topology.get_anonymous_queue(consumer.queue).is_some() {
        model.topology.add_received_route(queue_id, route);
        // The default exchange routes by queue name. In AMQP 1.0, an absent exchange does not imply that one.
        if route[0].is_empty()
            && connection.protocol != Some(Protocol::Amqp10)
            && !message.metadata.has_extra_routing_keys
            && !route[1].starts_with(DIRECT_REPLY_TO)
        {
            let name = route[1].to_vec();
            name_queue(context, consumer_id, &name, FactSource::Wire);
        }
    } else if consumer.stats.volume.message_count == 0 {
        let candidate_ids = model.topology.get_anonymous_consumers(address);
        if let Some(anonymous_id) = find_predecessor_queue(model, &model.consumers[consumer_id], candidate_ids, route) {
            join_queue(model, anonymous_id, queue_id, FactSource::Inferred);
        }
    }
}

/// Joins the anonymous queue of `consumer_id`, if it has one, to the queue `name`, which is known from `source`.
#[cold]
pub fn name_queue(
    context: &mut ChannelContext<'_, impl EventListener>,
    consumer_id: ConsumerId,
    name: &[u8],
    source: FactSource,
) {
    if let Some(anonymous_id) = context.model.consumers[consumer_id].queue
        && let Some(named_id) = consumers::intern_queue(context, name)
    {
        join_queue(context.model, anonymous_id, named_id, source);
    }
}

/// Joins the queues that `delivery_match` shows to be one.
#[inline]
pub fn join_matched_queues(model: &mut Model, delivery_match: &DeliveryMatch) {
    if let Some((earlier_id, later_id)) = delivery_match.equal_queues
        && !join_queue(model, later_id, earlier_id, FactSource::Inferred)
    {
        join_queue(model, earlier_id, later_id, FactSource::Inferred);
    }
}

/// Merges `anonymous_id` into `target_id` if it is anonymous, and returns whether it has.
#[cold]
fn join_queue(model: &mut Model, anonymous_id: QueueId, target_id: QueueId, source: FactSource) -> bool {
    if anonymous_id == target_id || !model.topology.queues.contains_key(target_id) {
        return false;
    }
    let Some(anonymous) = model.topology.get_anonymous_queue(Some(anonymous_id)) else { return false };
    for route in anonymous.routes.clone() {
        model.topology.add_received_route(target_id, [&route.exchange, &route.routing_key]);
    }
    for consumer in model.consumers.values_mut().filter(|consumer| consumer.queue == Some(anonymous_id)) {
        consumer.sources.set(Fact::Queue, source);
    }
    topology::merge_queues(model, &[(anonymous_id, target_id)].into_iter().collect());
    topology::update_queue_limits(model, Some(target_id));
    true
}

/// Returns the anonymous queue of the consumer among `candidate_ids` that the subscription `successor` replaces, if
/// only one fits. `route` is that of the first delivery to `successor`.
#[cold]
fn find_predecessor_queue(
    model: &Model,
    successor: &Consumer,
    candidate_ids: &[ConsumerId],
    route: [&[u8]; 2],
) -> Option<QueueId> {
    let started = successor.started.filter(|_| candidate_ids.len() <= MAX_PREDECESSOR_CANDIDATES)?;
    // A temporary queue ends with its consumer, so the successor has a new one.
    let named_queue = model.topology.get_queue(successor.queue).filter(|queue| !queue.is_temporary())?;
    let is_replaced = |consumer: &&Consumer| {
        let has_just_stopped = consumer
            .stopped
            .is_some_and(|(stopped, _)| stopped <= started && started.duration_since(stopped) <= MAX_RESUBSCRIBE_DELAY);
        has_just_stopped
            && model.topology.get_queue(consumer.queue).is_some_and(|queue| {
                queue.vhost_key.is_compatible_with(named_queue.vhost_key)
                    && queue.anonymous.as_ref().is_some_and(|anonymous| anonymous.may_receive(route))
            })
    };
    let candidates: Vec<_> =
        candidate_ids.iter().filter_map(|&id| model.consumers.get(id)).filter(is_replaced).collect();
    let find_only_queue = |predicate: &dyn Fn(&Consumer) -> bool| {
        let mut queue_ids =
            candidates.iter().filter(|consumer| predicate(consumer)).filter_map(|consumer| consumer.queue);
        let first_id = queue_ids.next()?;
        queue_ids.all(|queue_id| queue_id == first_id).then_some(first_id)
    };
    find_only_queue(&|consumer| consumer.tag == successor.tag)
        .or_else(|| find_only_queue(&|consumer| consumer.channel_ref.channel == successor.channel_ref.channel))
}
