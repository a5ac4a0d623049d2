//! Correlates deliveries and their settlements.

use std::time::Duration;

use super::copy_table::{CopyLinks, DeliveredCopy, get_body_bits};
use super::dead_letters::{DeadLetterHop, get_requested_delay, trace_dead_letter};
use super::destinations::DestinationKind;
use super::identity::Identity;
use super::link::{DeliveryCause, DeliveryLink, DeliveryMatch, MessageDelay, PreviousDelivery, Sampling};
use super::log::NewRecord;
use super::message_trace::{CopyStatus, Hold};
use super::observation::{MessageKeys, Observation, RouteDigest};
use super::record::{RecordFlags, RecordId};
use super::route_cache::ChannelCache;
use super::search::SourceQueue;
use super::step::{MethodKind, Step, StepKind};
use super::store::{TraceStore, compute_stream_key, create_origin};
use crate::base::{Nanos, PacketRef};
use crate::model::digest::compute_digest;
use crate::model::ids::{ChannelId, CopyId, TraceId};
use crate::model::message::TextField;
use crate::model::settlement::SettlementOutcome;

/// A queue is lagging if its latest message waited for longer than this.
const MAX_PROMPT_WAIT: Duration = Duration::from_secs(1);

/// What the rest of the model knows about a delivery.
#[derive(Clone, Copy)]
pub struct DeliverySource<'a> {
    pub queue: SourceQueue,
    pub needs_ack: bool,
    /// The start of the subscription, if it is in the capture.
    pub subscribed: Option<PacketRef>,
    /// Whether the capture has every settlement of the channel. It matters only for a redelivery.
    pub is_gap_free: bool,
    /// The `x-death` entries of the message, most recent first.
    pub hops: &'a [DeadLetterHop<'a>],
}

/// The end of a delivery.
#[derive(Clone, Copy)]
pub struct DeliveryEnd {
    pub trace_id: TraceId,
    pub copy_id: Option<CopyId>,
    pub channel_id: ChannelId,
    /// This is `None` if the delivery was abandoned.
    pub outcome: Option<SettlementOutcome>,
    /// Whether the delivery was rejected, and its queue is known to have a dead-letter exchange.
    pub is_dead_lettered: bool,
}

impl TraceStore {
    /// Records a delivery, which starts a new message if it matches none. The result is written to `delivery_match`,
    /// which must have its default value; returning it would copy it.
    #[inline]
    pub(in crate::model) fn record_delivery(
        &mut self,
        observation: &Observation,
        source: &DeliverySource,
        channel_cache: &mut ChannelCache,
        delivery_match: &mut DeliveryMatch,
    ) {
        let route = observation.compute_route_digest();
        let keys = observation.compute_keys(route);
        let link = match keys {
            Some(keys) => self.link_delivery(observation, keys, source, channel_cache, delivery_match),
            None => self.link_new_message(observation, None, source.queue, None),
        };
        delivery_match.trace_id = link.trace_id;
        delivery_match.is_ambiguous = link.is_ambiguous;
        let elapsed = link.enqueued.map(|enqueued| observation.packet_ref.nanos_since(enqueued));
        if let Some(elapsed) = elapsed {
            assign_latency(observation, source, link.cause, elapsed, delivery_match);
        }

        if let Some(previous) = link.previous_copy.map(|id| &self.copies[id]) {
            delivery_match.previous = Some(PreviousDelivery {
                queue: previous.queue,
                status: previous.status,
                is_republished: previous.is_republished,
                is_dead_letter: previous.is_dead_letter,
                receiver: Some((previous.channel_id, previous.channel_ref)),
            });
        }
        let mut request_id = None;
        if link.cause != DeliveryCause::Repeated
            && let Some((replied_id, round_trip)) = self.record_reply_delivery(observation, link.trace_id)
        {
            request_id = Some(replied_id);
            delivery_match.round_trip = round_trip;
        }
        if self.traces.is_complete || !self.traces.is_empty() || delivery_match.previous.is_some() {
            self.trace_delivery(observation, source, &link, delivery_match, elapsed, request_id);
        }
        if link.cause == DeliveryCause::Unknown
            && request_id.is_none()
            && observation.message.has_text(TextField::ReplyTo)
        {
            self.record_request(observation, link.trace_id, None, channel_cache, |_| false);
        }

        if let Some(id) = link.previous_copy {
            self.copies.supersede(id);
        }
        let copy = self.create_copy(observation, source, &link, route, keys);
        delivery_match.copy_id = self.copies.insert(copy);
        self.log.untracked_delivery_count += u64::from(delivery_match.copy_id.is_none());
        if let Some(id) = link.record {
            self.log.release_if_finished(id);
        }
    }

    #[inline]
    fn link_delivery(
        &mut self,
        observation: &Observation,
        keys: MessageKeys,
        source: &DeliverySource,
        channel_cache: &mut ChannelCache,
        delivery_match: &mut DeliveryMatch,
    ) -> DeliveryLink {
        let queue = source.queue;
        let is_redelivered = observation.message.metadata.is_redelivered;
        if is_redelivered && let Some(link) = self.link_requeued(observation, keys, queue, delivery_match) {
            return link;
        }
        if !source.hops.is_empty() {
            // In AMQP 1.0, the first delivery of a dead letter is also marked as a redelivery.
            if is_redelivered
                && observation.method_kind != MethodKind::V10
                && let Some(link) = self.link_unexplained_redelivery(observation, keys, queue, source.is_gap_free)
            {
                return link;
            }
            return self.link_dead_letter(observation, keys, queue, source.hops, delivery_match);
        }
        match self.log.find_undelivered(observation, keys.identity, queue) {
            // An identical message that is not in the sample precedes the records that have been retained.
            Some(id)
                if !(self.log.records[id].has_flag(RecordFlags::GROUPED)
                    && self.is_unsampled(observation, keys, queue)) =>
            {
                self.link_first_delivery(observation, id, queue, delivery_match)
            }
            _ => self.link_without_pending_copy(observation, keys, source, channel_cache, delivery_match),
        }
    }

    #[inline]
    fn link_first_delivery(
        &mut self,
        observation: &Observation,
        id: RecordId,
        queue: SourceQueue,
        delivery_match: &mut DeliveryMatch,
    ) -> DeliveryLink {
        let record = self.log.records[id];
        let publication = self.log.get_publication(id);
        let link = DeliveryLink {
            enqueued: publication.map(|publication| publication.packet_ref),
            ..self.take_copy(id, queue)
        };
        delivery_match.publication = publication;
        delivery_match.was_returned = record.has_flag(RecordFlags::FAILED)
            && !record.is_delivered()
            && observation.message.may_be_returned_and_routed();
        match self.log.get_sample_weight(id) {
            1 => {}
            weight => delivery_match.sampling = Sampling::Weighted(weight),
        }
        let is_lagging = !observation.has_single_copy()
            && observation.packet_ref.duration_since(self.log.get_enqueue_packet(id)) > MAX_PROMPT_WAIT;
        if let Some(progress) = self.log.destinations.get_progress_mut(queue.id) {
            delivery_match.is_wait_ambiguous = link.is_ambiguous && !progress.is_new;
            progress.last_delivered = link.trace_id;
            progress.is_lagging = is_lagging;
            progress.is_deleted = false;
        }
        link
    }

    /// Marks the copy of the record `id` in `queue` as delivered.
    #[inline]
    pub(super) fn take_copy(&mut self, id: RecordId, queue: SourceQueue) -> DeliveryLink {
        self.log.mark_delivered_by(id, queue.id);
        DeliveryLink {
            is_ambiguous: self.log.records[id].has_flag(RecordFlags::AMBIGUOUS),
            ..DeliveryLink::new(self.log.get_trace_id(id), Some(id), DeliveryCause::Enqueued)
        }
    }

    /// Links a delivery for which `queue` has no pending copy.
    #[inline(never)]
    fn link_without_pending_copy(
        &mut self,
        observation: &Observation,
        keys: MessageKeys,
        source: &DeliverySource,
        channel_cache: &mut ChannelCache,
        delivery_match: &mut DeliveryMatch,
    ) -> DeliveryLink {
        let queue = source.queue;
        let metadata = &observation.message.metadata;
        if metadata.is_redelivered {
            if let Some(link) = self.link_unexplained_redelivery(observation, keys, queue, source.is_gap_free) {
                return link;
            }
        } else if self.is_unsampled(observation, keys, queue) {
            delivery_match.sampling = Sampling::Missed;
            self.renumbered_count += 1;
            if let Some(progress) = self.log.destinations.get_progress_mut(queue.id) {
                progress.unsampled_count = progress.unsampled_count.saturating_sub(1);
            }
            // A record would make the next identical delivery look like another copy of this one.
            return self.link_new_message(observation, None, queue, None);
        } else if let Some(id) = self.find_repeatable_record(observation, keys) {
            return DeliveryLink::new(self.log.get_trace_id(id), Some(id), DeliveryCause::Repeated);
        } else if !observation.has_single_copy() {
            let destinations = &self.log.destinations;
            let progress = destinations.get_progress(queue.id);
            let stream = destinations.find_stream(compute_stream_key(observation, queue.id));
            if stream.is_some_and(|stream| stream.last_released > progress.last_delivered.max(progress.emptied_at)) {
                delivery_match.sampling = Sampling::Missed;
            }
        }
        self.link_new_message(observation, Some(keys.identity), queue, Some(channel_cache))
    }

    /// Returns the record of a message that a queue can deliver twice without marking it: one with an id, which can
    /// have been published again unobserved, or one in a stream.
    fn find_repeatable_record(&self, observation: &Observation, keys: MessageKeys) -> Option<RecordId> {
        let is_from_stream = observation.message.metadata.is_from_stream;
        if !is_from_stream && !observation.has_message_id() {
            return None;
        }
        self.log.records.look_up(keys.identity).first.filter(|&id| {
            let record = &self.log.records[id];
            record.is_delivered()
                && !record.has_flag(RecordFlags::GROUPED)
                && (is_from_stream
                    || self.log.get_destination(id).kind == DestinationKind::SingleQueue
                    || record.has_flag(RecordFlags::PUBLISHED))
                && self.log.get_vhost_key(id).is_compatible_with(observation.vhost_key)
        })
    }

    /// Returns whether the observed first delivery belongs to a publish whose record was not in the sample.
    fn is_unsampled(&self, observation: &Observation, keys: MessageKeys, queue: SourceQueue) -> bool {
        let destinations = &self.log.destinations;
        let progress = destinations.get_progress(queue.id);
        if progress.unsampled_count == 0 && progress.last_delivered.is_null() {
            return false;
        }
        [queue.id, None].into_iter().any(|stream_queue| {
            destinations.find_stream(compute_stream_key(observation, stream_queue)).is_some_and(|stream| {
                let is_behind = progress.unsampled_count > 0 || progress.last_delivered < stream.last_unsampled;
                is_behind && !keys.identity.is_in_sample(stream.max_sample_shift)
            })
        })
    }

    /// Starts a message whose publish is not in the capture. With an `identity`, other queues can deliver it too.
    pub(super) fn link_new_message(
        &mut self,
        observation: &Observation,
        identity: Option<Identity>,
        queue: SourceQueue,
        channel_cache: Option<&mut ChannelCache>,
    ) -> DeliveryLink {
        let trace_id = self.start_message(observation);
        let record_id = identity.map(|identity| {
            let record = NewRecord {
                trace_id,
                identity,
                origin: create_origin(observation),
                destination_index: self.intern_unpublished_destination(observation),
                publish_digest: 0,
                flags: RecordFlags::empty(),
            };
            let origin_index = &mut channel_cache.unwrap_or(&mut self.dead_letter_cache).origin_index;
            let id = self.log.append(&record, self.log.records.look_up(identity), origin_index);
            self.log.mark_delivered_by(id, queue.id);
            id
        });
        DeliveryLink::new(trace_id, record_id, DeliveryCause::Unknown)
    }

    #[inline]
    fn create_copy(
        &mut self,
        observation: &Observation,
        source: &DeliverySource,
        link: &DeliveryLink,
        route: RouteDigest,
        keys: Option<MessageKeys>,
    ) -> DeliveredCopy {
        let message = observation.message;
        let metadata = &message.metadata;
        let is_ordered =
            (metadata.order_key.is_some() || message.has_text(TextField::Exchange)) && !metadata.is_from_stream;
        if is_ordered {
            self.routes.store_names(route, message);
        }
        // Clients requeue their prefetched messages when they cancel. A delivery to a newer subscription therefore does
        // not continue a requeue loop.
        let previous = link
            .previous_copy
            .map(|id| &self.copies[id])
            .filter(|previous| source.subscribed <= Some(previous.changed_at));
        DeliveredCopy {
            trace_id: link.trace_id,
            queue: source.queue.id,
            status: if source.needs_ack { CopyStatus::Unsettled } else { CopyStatus::AutoAcked },
            channel_ref: observation.channel_ref,
            channel_id: observation.channel_id,
            tag: observation.number,
            changed_at: observation.packet_ref,
            requeue_count: previous.map_or(0, |previous| previous.requeue_count),
            is_republished: false,
            is_ambiguous: link.is_ambiguous,
            ordered_route: is_ordered.then_some(route),
            order_key: metadata.order_key,
            delivered: observation.packet_ref,
            last_requeue_time: previous.map(|previous| previous.last_requeue_time).unwrap_or_default(),
            delivery_method: observation.method_kind,
            settlement_method: MethodKind::Basic,
            is_redelivery: metadata.is_redelivered,
            is_dead_letter: !source.hops.is_empty(),
            is_queue_anonymous: source.queue.is_anonymous,
            vhost_key: observation.vhost_key,
            keys: keys.unwrap_or_else(|| {
                let unique_key = compute_digest(link.trace_id);
                MessageKeys { content: unique_key, identity: Identity::new(unique_key, None, None) }
            }),
            body_bits: get_body_bits(observation),
            record: link.record,
            links: CopyLinks::default(),
        }
    }

    /// Adds the observed delivery to its trace. A message without one gets it only if a finding may cite it.
    #[inline(never)]
    fn trace_delivery(
        &mut self,
        observation: &Observation,
        source: &DeliverySource,
        link: &DeliveryLink,
        delivery_match: &DeliveryMatch,
        elapsed: Option<Nanos>,
        request_id: Option<TraceId>,
    ) {
        if self.traces.get(link.trace_id).is_none() {
            if !self.traces.is_complete && delivery_match.previous.is_none() {
                return;
            }
            let trace = self.start_trace(observation, link.trace_id, link.cause == DeliveryCause::Unknown);
            if let Some(publication) = delivery_match.publication {
                let step = observation.create_step(StepKind::Published);
                let method_kind =
                    if step.method_kind == MethodKind::Get { MethodKind::Basic } else { step.method_kind };
                let (packet_ref, channel_ref) = (publication.packet_ref, publication.channel_ref);
                trace.push_step(Step { method_kind, packet_ref, channel_ref, number: 0, ..step });
            }
        }
        let Some(trace) = self.traces.get_mut(link.trace_id, observation.packet_ref.time) else { return };
        let queue = source.queue.id;
        if link.cause != DeliveryCause::Repeated {
            trace_dead_letter(trace, observation, source.hops);
            if let Some(publish) = &mut trace.publish {
                publish.is_undelivered = false;
                publish.awaits_delivery = false;
            }
        }
        // The only copy of a message can reach a consumer under another name, such as an AMQP 1.0 address, and an
        // unknown binding keeps a message from the alternate exchange.
        if let Some(id) = link.record.filter(|_| link.cause == DeliveryCause::Enqueued)
            && let destination = self.log.get_destination(id)
            && (destination.kind == DestinationKind::SingleQueue || destination.is_alternate)
            && destination.find_bound_queue(queue).is_none()
        {
            trace.drop_pending_copies(|pending_queue| destination.find_bound_queue(pending_queue).is_some());
        }
        if let Some(previous) = delivery_match.previous.filter(|previous| previous.queue != queue) {
            trace.replace_queues(|listed| if listed == previous.queue { queue } else { listed });
        }

        let copy = trace.get_or_insert_copy(queue);
        copy.status = Some(if source.needs_ack { CopyStatus::Unsettled } else { CopyStatus::AutoAcked });
        copy.delivery = (observation.channel_id, observation.number);
        copy.delivery_count += 1;
        copy.is_pending &= link.cause == DeliveryCause::Repeated;
        copy.is_republished = false;
        copy.is_dropped = false;
        trace.delivery_count += 1;
        trace.is_ambiguous |= link.is_ambiguous;
        trace.request = trace.request.or(request_id.map(TraceId::get_number));
        let is_redelivered = observation.message.metadata.is_redelivered;
        let kind = if is_redelivered { StepKind::Redelivered } else { StepKind::Delivered };
        trace.push_step(Step { queue, elapsed, ..observation.create_step(kind) });
    }

    /// Ends a delivery with `step`. Requeues less than `max_requeue_interval` apart count as consecutive.
    #[inline]
    pub(in crate::model) fn record_settlement(&mut self, end: DeliveryEnd, step: Step, max_requeue_interval: Duration) {
        let status = end.outcome.map_or(CopyStatus::Abandoned, CopyStatus::Settled);
        match end.copy_id {
            Some(id) if self.get_copy(end.copy_id, end.trace_id, step.number).is_some_and(DeliveredCopy::is_active) => {
                let copy = &mut self.copies[id];
                copy.status = status;
                copy.changed_at = step.packet_ref;
                copy.settlement_method = step.method_kind;
                if end.outcome == Some(SettlementOutcome::Requeued) {
                    let is_consecutive =
                        step.packet_ref.time.duration_since(copy.last_requeue_time) < max_requeue_interval;
                    copy.requeue_count = if is_consecutive { copy.requeue_count + 1 } else { 1 };
                    copy.last_requeue_time = step.packet_ref.time;
                }
                if end.outcome == Some(SettlementOutcome::Acked) {
                    self.copies.retire(id);
                } else {
                    self.copies.mark_waiting(id);
                }
            }
            None if !status.is_requeued() && !end.trace_id.is_null() => {
                self.log.untracked_delivery_count = self.log.untracked_delivery_count.saturating_sub(1);
            }
            _ => {}
        }
        if !self.traces.is_empty() {
            self.trace_settlement(end, step, status);
        }
    }

    #[inline(never)]
    fn trace_settlement(&mut self, end: DeliveryEnd, step: Step, status: CopyStatus) {
        let Some(trace) = self.traces.get_mut(end.trace_id, step.packet_ref.time) else { return };
        let is_latest = trace.get_copy(step.queue).map(|copy| copy.delivery == (end.channel_id, step.number));
        if is_latest == Some(true) {
            trace.get_or_insert_copy(step.queue).status = Some(status);
        } else if end.outcome.is_none() {
            // The redelivery to another consumer can be captured before the end of the first consumer's connection.
            return;
        }
        if end.outcome == Some(SettlementOutcome::Rejected) {
            let hold = if end.is_dead_lettered { Hold::Pending } else { Hold::Possible };
            trace.dead_letter_hold = trace.dead_letter_hold.max(Some(hold));
        }
        trace.push_step(step);
    }
}

/// Assigns `elapsed`, the time since the message was enqueued, to the latency of `delivery_match` that it measures.
#[inline]
fn assign_latency(
    observation: &Observation,
    source: &DeliverySource,
    cause: DeliveryCause,
    elapsed: Nanos,
    delivery_match: &mut DeliveryMatch,
) {
    let metadata = &observation.message.metadata;
    let requested_delay = match cause {
        DeliveryCause::Enqueued => metadata.delay,
        DeliveryCause::DeadLettered => get_requested_delay(source.hops).map(Nanos::from).or(metadata.delay),
        DeliveryCause::Unknown | DeliveryCause::Repeated => return,
    };
    if let Some(requested) = requested_delay {
        delivery_match.delay = Some(MessageDelay { requested, observed: elapsed });
    } else if cause == DeliveryCause::Enqueued && !metadata.is_redelivered && !metadata.is_from_stream {
        delivery_match.queue_wait = Some(elapsed);
    }
}
