//! Records deliveries in two steps: the tag when the method arrives, and the message when its content is complete.

use slotmap::Key;
use smallvec::SmallVec;

use super::tag_limits;
use super::topology::anonymous_queues;
use crate::base::{Limit, Side};
use crate::model::channel::{ContentTarget, DeliveryTracker, OpenChannelState};
use crate::model::context::ChannelContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::ids::{ConsumerId, QueueId, TraceId, VhostKey};
use crate::model::message::{Message, TextField};
use crate::model::settlement::Delivery;
use crate::model::topology::Topology;
use crate::model::trace::{DeadLetterHop, DeliveryMatch, DeliverySource, Sampling, SourceQueue};

/// Registers `tag` as delivered to `consumer_id`, and returns the target for the content that follows.
/// `is_presettled` states that the AMQP 1.0 sender has settled the delivery itself.
#[inline(always)]
pub fn register_delivery(
    context: &mut ChannelContext<'_, impl EventListener>,
    consumer_id: ConsumerId,
    tag: u64,
    is_presettled: bool,
) -> ContentTarget {
    // Tags never decrease on a channel, so a gap must have hidden that the channel was closed and opened again.
    if context.get_channel().deliveries.highest_tag.is_some_and(|highest_tag| tag < highest_tag) {
        tag_limits::reset_delivery_tags(context);
    }
    let packet_ref = *context.packet_ref;
    let model = &mut *context.model;
    let channel = &mut model.channels[context.channel_id];
    channel.record_delivery(packet_ref);
    let delivery = Delivery { tag, packet_ref, consumer: consumer_id, trace: TraceId::default(), copy: None };
    let Some(consumer) = model.consumers.get_mut(consumer_id).filter(|consumer| !consumer.is_presumed_auto_ack) else {
        channel.deliveries.highest_tag = Some(tag);
        if !is_presettled && consumer_id.is_null() {
            register_untracked_delivery(context, delivery);
        }
        return ContentTarget::Delivery { delivery, needs_ack: false };
    };
    consumer.last_delivery = Some(packet_ref);
    let needs_ack = !is_presettled && consumer.needs_ack != Some(false);
    channel.deliveries.insert(delivery, needs_ack);
    if needs_ack && channel.deliveries.may_have_been_in_flight(packet_ref.time) {
        channel.deliveries.mark_unverified();
    } else if needs_ack {
        consumer.set_unacked_count(consumer.unacked_count + 1, model.topology.get_queue_mut(consumer.queue));
        if consumer.needs_ack.is_none() && consumer.unacked_count as usize > DeliveryTracker::MAX_UNVERIFIED_TAGS {
            consumer.is_presumed_auto_ack = true;
            tag_limits::reset_delivery_tags(context);
        }
        tag_limits::count_tracked_tag(context);
    }
    ContentTarget::Delivery { delivery, needs_ack }
}

/// Tracks the tag of a `delivery` whose consumer may be beyond [`Limit::Consumers`], so that its settlements are still
/// checked.
#[cold]
fn register_untracked_delivery(context: &mut ChannelContext<'_, impl EventListener>, delivery: Delivery) {
    if context.model.limits_reached.contains(&Limit::Consumers) {
        context.get_channel_mut().deliveries.insert(delivery, true);
        tag_limits::count_tracked_tag(context);
    }
}

/// Correlates the broker's completed message with its publish, updates the statistics, and emits
/// [`EventKind::Delivered`]. Returns `delivery` with its message.
#[inline(never)]
pub fn complete_delivery(
    context: &mut ChannelContext<'_, impl EventListener>,
    mut delivery: Delivery,
    needs_ack: bool,
) -> Delivery {
    let has_anonymous_queues = context.model.topology.has_anonymous_consumers();
    if has_anonymous_queues
        || context.model.consumers.get(delivery.consumer).is_some_and(|consumer| consumer.queue.is_none())
    {
        anonymous_queues::resolve_queue(context, delivery.consumer);
    }
    let packet_ref = *context.packet_ref;
    let channel_id = context.channel_id;
    let model = &mut *context.model;
    let connection = &model.connections[context.connection_id];
    let vhost_key = connection.vhost_key;
    let channel = &mut model.channels[channel_id];
    let consumer = model.consumers.get_mut(delivery.consumer);
    let queue_id = consumer.as_ref().and_then(|consumer| consumer.queue);
    let topology = &mut model.topology;

    let assembler = &mut OpenChannelState::get_or_create(&mut channel.open_state).assemblers[Side::Broker];
    let (observation, cache) = assembler.observe(vhost_key, channel.channel_ref, channel_id, packet_ref, delivery.tag);
    let message = observation.message;
    topology.record_delivery(vhost_key, queue_id, message);
    let hops = resolve_dead_letter_hops(topology, vhost_key, message);
    let source = DeliverySource {
        queue: SourceQueue { id: queue_id, is_anonymous: topology.get_queue_name(queue_id).is_none() },
        needs_ack,
        subscribed: consumer.as_ref().filter(|consumer| !consumer.is_polling).and_then(|consumer| consumer.started),
        is_gap_free: message.metadata.is_redelivered && connection.is_gap_free_since(channel.first_seen),
        hops: &hops,
    };
    let mut delivery_match = DeliveryMatch::default();
    model.traces.record_delivery(&observation, &source, cache, &mut delivery_match);
    drop(hops);
    delivery.trace = delivery_match.trace_id;
    delivery.copy = delivery_match.copy_id;

    update_publishers(topology, queue_id, &delivery_match);
    if let Some(consumer) = consumer {
        consumer.holds_scheduled_messages |= message.metadata.is_scheduled;
        consumer.stats.record_delivery(message, packet_ref.time, &delivery_match);
        if consumer.has_unknown_settings() {
            // An RPC caller sends its next request when it has the reply, which resembles a prefetch count of 1.
            consumer.infer_settings(packet_ref, channel.totals.settled > 0, |min_wait| {
                match delivery_match.queue_wait {
                    Some(queue_wait) => queue_wait.to_duration() >= min_wait,
                    None => !message.has_text(TextField::ReplyTo),
                }
            });
        }
    }
    if needs_ack {
        channel.deliveries.update(&delivery);
    }
    if delivery_match.sampling != Sampling::Exact || delivery_match.round_trip.is_some_and(|trip| trip.weight > 1) {
        context.report_limit(Limit::PendingMessages);
    }
    context.emit_with(|model| EventKind::Delivered {
        message: &model.channels[channel_id].get_completed_content(Side::Broker).message,
        delivery: &delivery,
        needs_ack,
        delivery_match: &delivery_match,
    });
    anonymous_queues::join_matched_queues(context.model, &delivery_match);
    delivery
}

/// Looks up the queues that the `x-death` entries of `message` name.
#[inline]
fn resolve_dead_letter_hops<'m>(
    topology: &Topology,
    vhost_key: VhostKey,
    message: &'m Message,
) -> SmallVec<[DeadLetterHop<'m>; 2]> {
    let mut hops = SmallVec::new();
    for entry in message.get_x_death_entries() {
        let queue = topology.find_queue(vhost_key, &entry.queue);
        let message_ttl = topology.get_queue(queue).and_then(|queue| queue.get_definition()?.get_message_ttl());
        hops.push(DeadLetterHop { entry, queue, message_ttl });
    }
    hops
}

/// Records what a delivery from `queue_id` shows about the publishers of its message and of its request.
#[inline]
fn update_publishers(topology: &mut Topology, queue_id: Option<QueueId>, delivery_match: &DeliveryMatch) {
    if let Some(publisher_id) = delivery_match.publication.map(|publication| publication.publisher)
        && !publisher_id.is_null()
    {
        topology.add_queue_publisher(queue_id, publisher_id);
        if delivery_match.was_returned
            && let Some(publisher) = topology.publishers.get_mut(publisher_id)
        {
            publisher.stats.returned = publisher.stats.returned.saturating_sub(1);
        }
    }
    if let Some(round_trip) = delivery_match.round_trip
        && let Some(requester) = topology.publishers.get_mut(round_trip.requester)
    {
        requester.stats.round_trip.record_weighted(round_trip.duration, round_trip.weight);
    }
}
