//! Correlates publishes, and the broker's responses to them.

use std::time::Duration;

use super::destinations::{BoundQueues, DestinationKind};
use super::identity::Identity;
use super::log::{MessageLog, NewRecord, Publication};
use super::message_trace::{Fate, MessageTrace, TracedPublish};
use super::observation::{Observation, RouteDigest};
use super::record::{RecordFlags, RecordId};
use super::route_cache::{CachedDestination, ChannelCache};
use super::search::MAX_SEARCH_LENGTH;
use super::step::{Step, StepDetail, StepKind};
use super::store::{TraceStore, compute_stream_key, create_origin, get_destination_kind};
use crate::base::PacketRef;
use crate::model::digest::compute_digest;
use crate::model::ids::{ChannelRef, PublisherId, QueueId, TraceId};
use crate::model::message::TextField;

/// The longest time by which the order of records is assumed to differ from that of their timestamps.
const MAX_REORDERING: Duration = Duration::from_secs(1);

/// What the rest of the model knows about a publish.
pub trait PublishRouting {
    /// Returns a number that changes whenever the result of [`Self::find_bound_queues`] may change.
    fn get_version(&self) -> u64;
    /// Returns the queues that known bindings route the message to.
    fn find_bound_queues(&self) -> BoundQueues;
    /// Returns whether `address` is a known queue, or the direct reply-to address.
    fn is_reply_queue(&self, address: &[u8]) -> bool;
    /// Returns whether the broker may confirm or nack the publish.
    fn expects_response(&self) -> bool;
    /// Returns whether the publishing client has a connection name.
    fn is_client_named(&self) -> bool;
}

/// The state to which a response to a publish applies.
#[derive(Clone, Copy, Debug, Default)]
pub struct PublishRef {
    pub trace_id: TraceId,
    pub route: RouteDigest,
    record: Option<RecordId>,
}

/// The result of [`TraceStore::record_publish`].
#[derive(Clone, Copy)]
pub struct PublishMatch {
    pub publish_ref: PublishRef,
    pub duplicate_of: Option<DuplicatedPublish>,
    pub is_reply: bool,
}

/// The earlier publish with the same id, body, route, headers and correlation id as a later one.
#[derive(Clone, Copy)]
pub struct DuplicatedPublish {
    pub publication: Publication,
    record: RecordId,
}

/// How certain it is that a returned message reaches no queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReturnKind {
    Unroutable,
    /// RabbitMQ through 4.0 returns every mandatory direct reply, and a delayed-message exchange returns every message
    /// that it delays. A later delivery disproves the return.
    Unverified,
    /// The message has been delivered, or its exchange is known to delay it.
    Routed,
}

impl TraceStore {
    #[inline]
    pub(in crate::model) fn record_publish(
        &mut self,
        observation: &Observation,
        publisher: PublisherId,
        routing: &impl PublishRouting,
        channel_cache: &mut ChannelCache,
    ) -> PublishMatch {
        let route = observation.compute_route_digest();
        let keys = observation.compute_keys(route).inspect(|keys| self.log.records.prefetch(keys.identity));
        if routing.expects_response() {
            self.routes.store_names(route, observation.message);
        }
        let request_id = self.find_replied_request(observation);
        let republished_id = keys
            .filter(|_| request_id.is_none())
            .and_then(|keys| self.find_republished_copy(observation, keys, || routing.is_client_named()));
        let republished = republished_id.map(|id| {
            self.copies[id].is_republished = true;
            (self.copies[id].trace_id, self.copies[id].queue)
        });

        let mut publish = NewPublish { trace_id: republished.map(|(trace_id, _)| trace_id), ..NewPublish::default() };
        let identity = if let Some(keys) = keys {
            publish.destination_index = self.resolve_destination(observation, route, publisher, routing, channel_cache);
            keys.identity
        } else {
            let kind = DestinationKind::Unidentified;
            publish.destination_index = self.log.destinations.intern_unbound(kind, publisher, compute_digest(kind));
            Identity::new(compute_digest(self.log.last_trace_id), None, None)
        };
        let record_id = self.append_publish_record(observation, identity, channel_cache, &mut publish);
        let is_new = republished.is_none() && !publish.is_delivered;
        let trace_id = self.log.get_trace_id(record_id);

        if self.traces.is_complete || republished.is_some() {
            self.trace_publish(observation, trace_id, &publish, republished.map(|(_, queue)| queue), request_id);
        }
        if is_new && request_id.is_none() && observation.message.has_text(TextField::ReplyTo) {
            let has_reply_queue = |address: &[u8]| routing.is_reply_queue(address);
            self.record_request(observation, trace_id, Some(publisher), channel_cache, has_reply_queue);
        }
        PublishMatch {
            publish_ref: PublishRef { trace_id, route, record: Some(record_id) },
            duplicate_of: (publish.duplicated_record)
                .and_then(|record| Some(DuplicatedPublish { publication: self.log.get_publication(record)?, record })),
            is_reply: request_id.is_some(),
        }
    }

    #[inline]
    fn resolve_destination(
        &mut self,
        observation: &Observation,
        route: RouteDigest,
        publisher: PublisherId,
        routing: &impl PublishRouting,
        channel_cache: &mut ChannelCache,
    ) -> usize {
        let metadata = &observation.message.metadata;
        let extra_keys_digest = if metadata.has_extra_routing_keys { metadata.extensions_digest } else { 0 };
        let key = compute_digest((route, publisher, extra_keys_digest));
        let version = routing.get_version() + self.log.collection_count;
        let mut resolve = || {
            let bound_queues = routing.find_bound_queues();
            let depends_on_headers = bound_queues.depends_on_headers;
            let stream_key = compute_stream_key(observation, bound_queues.queue_ids.first().copied());
            let index =
                self.log.destinations.intern(get_destination_kind(observation), publisher, bound_queues, stream_key);
            CachedDestination { index, version, depends_on_headers }
        };
        let cached = self.routes.get_or_resolve_destination(channel_cache, key, version, &mut resolve);
        if !cached.depends_on_headers {
            return cached.index;
        }
        let key = compute_digest((key, metadata.headers_digest, metadata.extensions_digest));
        self.routes.get_or_resolve_destination(channel_cache, key, version, &mut resolve).index
    }

    /// Adds the record of the observed publish, and completes `publish`.
    #[inline]
    fn append_publish_record(
        &mut self,
        observation: &Observation,
        identity: Identity,
        channel_cache: &mut ChannelCache,
        publish: &mut NewPublish,
    ) -> RecordId {
        let lookup = self.log.records.look_up(identity);
        let mut flags = RecordFlags::PUBLISHED;
        if let Some(first) = lookup.first {
            if publish.trace_id.is_none() {
                publish.is_delivered = self.try_complete_early_delivery(observation, first, channel_cache);
                if publish.is_delivered {
                    return first;
                }
                publish.duplicated_record = self.find_duplicated_record(observation, first);
            }
            publish.is_ambiguous = self.mark_newest_ambiguous(observation, first);
            flags.set(RecordFlags::AMBIGUOUS, publish.is_ambiguous);
        }
        let record = NewRecord {
            trace_id: publish.trace_id.unwrap_or_else(|| self.start_message(observation)),
            identity,
            origin: create_origin(observation),
            destination_index: publish.destination_index,
            publish_digest: observation.compute_publish_digest(),
            flags,
        };
        self.log.append(&record, lookup, &mut channel_cache.origin_index)
    }

    /// Attaches the observed publish to the record `id` if that began with its delivery. Clock skew between two
    /// capture files can order a delivery before its publish.
    #[cold]
    fn try_complete_early_delivery(
        &mut self,
        observation: &Observation,
        id: RecordId,
        channel_cache: &mut ChannelCache,
    ) -> bool {
        let log = &mut self.log;
        let is_early = !log.records[id].flags.intersects(RecordFlags::PUBLISHED | RecordFlags::GROUPED)
            && observation.has_message_id()
            && log.get_vhost_key(id).is_compatible_with(observation.vhost_key)
            && log.get_enqueue_packet(id).packet_id.get_file_index()
                != observation.packet_ref.packet_id.get_file_index();
        if is_early {
            let record = &mut log.records[id];
            record.flags.insert(RecordFlags::PUBLISHED);
            record.publish_digest = observation.compute_publish_digest();
            log.origins.encode(&create_origin(observation), &mut channel_cache.origin_index, record);
        }
        is_early
    }

    /// Returns the publish among the records of `first` that the observed one repeats with the same id, body, route,
    /// headers and correlation id.
    fn find_duplicated_record(&self, observation: &Observation, first: RecordId) -> Option<RecordId> {
        let log = &self.log;
        if !observation.has_message_id() || !log.records[first].identity.has_complete_body() {
            return None;
        }
        let publish_digest = observation.compute_publish_digest();
        let id = log.records.iter_newest_first(first).take(MAX_SEARCH_LENGTH).find(|&id| {
            log.records[id].has_flag(RecordFlags::PUBLISHED)
                && log.records[id].publish_digest == publish_digest
                && log.get_vhost_key(id).is_compatible_with(observation.vhost_key)
        })?;
        let bound_queues = &log.get_destination(id).bound_queues;
        let has_lost_queues =
            !bound_queues.is_empty() && bound_queues.iter().all(|&queue_id| log.is_dropped_from(id, Some(queue_id)));
        (!log.records[id].has_flag(RecordFlags::FAILED) && !has_lost_queues).then_some(id)
    }

    /// Returns whether `queue_id` is known to have delivered `original`, which must stem from the current event.
    pub fn is_duplicate_delivered_by(&self, original: &DuplicatedPublish, queue_id: QueueId) -> bool {
        let destination = self.log.get_destination(original.record);
        let is_other_queue =
            destination.kind == DestinationKind::SingleQueue && destination.find_bound_queue(Some(queue_id)).is_none();
        !is_other_queue && self.log.is_delivered_by(original.record, Some(queue_id))
    }

    /// Marks the newest of the records of `first` as ambiguous if it is still in flight, and returns whether it is.
    fn mark_newest_ambiguous(&mut self, observation: &Observation, first: RecordId) -> bool {
        let newest = self.log.records.iter_newest_first(first).next().unwrap_or(first);
        // The next delivery belongs to the publish that repeats a failed one.
        if self.log.get_destination(newest).bound_queues.len() <= 1 && !observation.message.may_be_returned_and_routed()
        {
            self.log.records[newest].flags.remove(RecordFlags::MAY_BE_DELIVERED);
        }
        let is_in_flight = self.log.has_pending_copy(newest)
            && self.log.get_vhost_key(newest).is_compatible_with(observation.vhost_key);
        if is_in_flight {
            self.log.records[newest].flags.insert(RecordFlags::AMBIGUOUS);
            if let Some(trace) = self.traces.get_mut(self.log.get_trace_id(newest), observation.packet_ref.time) {
                trace.is_ambiguous = true;
            }
        }
        is_in_flight
    }

    /// Adds the observed publish to the trace `trace_id`. `republished_from` is the queue of the delivery that it
    /// retries or forwards.
    #[inline(never)]
    fn trace_publish(
        &mut self,
        observation: &Observation,
        trace_id: TraceId,
        publish: &NewPublish,
        republished_from: Option<Option<QueueId>>,
        request_id: Option<TraceId>,
    ) {
        if self.traces.get(trace_id).is_none() {
            self.start_trace(observation, trace_id, republished_from.is_none() && !publish.is_delivered);
        }
        let Some(trace) = self.traces.get_mut(trace_id, observation.packet_ref.time) else { return };
        let mut step = observation.create_step(StepKind::Published);
        if let Some(queue) = republished_from {
            if trace.get_copy(queue).is_some() {
                trace.get_or_insert_copy(queue).is_republished = true;
            }
            step.kind = StepKind::Republished;
            step.detail = Some(Box::new(StepDetail::Route {
                exchange: observation.message.get_text(TextField::Exchange).into(),
                routing_key: observation.message.get_text(TextField::RoutingKey).into(),
            }));
        }
        trace.push_step(step);

        let destination = &self.log.destinations.destinations[publish.destination_index];
        let awaits_delivery = destination.kind != DestinationKind::Unidentified && !publish.is_delivered;
        let bound_queues = &destination.bound_queues;
        for &queue_id in bound_queues.iter().filter(|_| awaits_delivery) {
            trace.get_or_insert_copy(Some(queue_id)).is_pending = true;
        }
        trace.is_ambiguous |= publish.is_ambiguous;
        trace.publish = Some(TracedPublish {
            packet_ref: observation.packet_ref,
            channel_ref: observation.channel_ref,
            method_kind: observation.method_kind,
            last_trace_id: self.log.last_trace_id,
            failure: None,
            is_undelivered: !publish.is_delivered,
            awaits_delivery: awaits_delivery && bound_queues.is_empty(),
            awaits_confirm: observation.number > 0,
        });
        if let Some(request_id) = request_id {
            trace.request = Some(request_id.get_number());
            self.trace_reply_publish(observation, request_id, trace_id);
        }
    }

    /// Records a confirm, a nack or an AMQP 1.0 release of the publish in `published`.
    #[inline]
    pub(in crate::model) fn record_publish_response(
        &mut self,
        publish_ref: PublishRef,
        published: PacketRef,
        kind: StepKind,
        packet_ref: PacketRef,
        confirm_number: u64,
    ) {
        if kind != StepKind::Confirmed
            && let Some(id) = self.log.verify_record(publish_ref.record, publish_ref.trace_id)
        {
            self.mark_failed(id, kind);
        }
        if !self.traces.is_empty()
            && let Some(trace) = self.traces.get_mut(publish_ref.trace_id, packet_ref.time)
        {
            trace_response(trace, published, kind, packet_ref, confirm_number);
        }
    }

    fn mark_failed(&mut self, id: RecordId, kind: StepKind) {
        // One queue can refuse a message that others have, and the count of discarded publishes can be an estimate.
        let is_unique = !self.log.records[id].has_flag(RecordFlags::GROUPED);
        let has_other_queues = self.log.get_destination(id).bound_queues.len() > 1;
        let may_be_delivered = match kind {
            StepKind::Nacked => is_unique || has_other_queues,
            StepKind::Discarded => is_unique && !has_other_queues,
            _ => false,
        };
        let flags = &mut self.log.records[id].flags;
        flags.insert(RecordFlags::FAILED);
        if may_be_delivered {
            flags.insert(RecordFlags::MAY_BE_DELIVERED);
        }
    }

    /// Matches a `basic.return` of the observed message with its publish. It does not identify one, so this selects
    /// the oldest identical message of its channel that no queue has, and that no known binding routes if possible.
    ///
    /// Returns the message, its publish, and `kind`, or [`ReturnKind::Routed`] if the message has been delivered.
    pub(in crate::model) fn record_return(
        &mut self,
        observation: &Observation,
        kind: ReturnKind,
    ) -> Option<(TraceId, Publication, ReturnKind)> {
        let identity = observation.compute_keys(observation.compute_route_digest())?.identity;
        let is_open = |log: &MessageLog, id: RecordId| {
            !log.records[id].has_flag(RecordFlags::FAILED)
                && log.get_publication(id).is_some_and(|publication| publication.channel_ref == observation.channel_ref)
        };
        let undelivered_id = self.log.records.look_up(identity).first.and_then(|first| {
            [true, false].into_iter().find_map(|must_be_unbound| {
                let search_key = compute_digest((observation.channel_id, must_be_unbound));
                self.log.find_in_group(first, search_key, |log, id| {
                    let is_unbound = log.get_destination(id).bound_queues.is_empty();
                    is_open(log, id) && !log.records[id].is_delivered() && (is_unbound || !must_be_unbound)
                })
            })
        });
        let id = undelivered_id.or_else(|| self.log.find_newest(observation, identity, |id| is_open(&self.log, id)))?;

        let is_delivered = self.log.records[id].is_delivered();
        let kind = if is_delivered && kind == ReturnKind::Unverified { ReturnKind::Routed } else { kind };
        let trace_id = self.log.get_trace_id(id);
        let publication = self.log.get_publication(id)?;
        match kind {
            ReturnKind::Unroutable => self.log.records[id].flags.insert(RecordFlags::FAILED),
            ReturnKind::Unverified => {
                self.log.records[id].flags.insert(RecordFlags::FAILED | RecordFlags::MAY_BE_DELIVERED)
            }
            ReturnKind::Routed => {}
        }
        if let Some(trace) = self.traces.get_mut(trace_id, observation.packet_ref.time) {
            match (kind, &mut trace.publish) {
                (ReturnKind::Unroutable, _) | (_, None) => {
                    trace_response(trace, publication.packet_ref, StepKind::Returned, observation.packet_ref, 0);
                }
                (_, Some(publish)) => {
                    publish.failure = (kind == ReturnKind::Unverified).then_some(Fate::Returned);
                    let elapsed = Some(observation.packet_ref.nanos_since(publish.packet_ref));
                    trace.push_step(Step { elapsed, ..observation.create_step(StepKind::Returned) });
                }
            }
        }
        Some((trace_id, publication, kind))
    }

    /// Records that the broker did not accept the last `count` publishes of the channel `channel_ref`, which was first
    /// observed in `channel_start`. `kind` is `Discarded` or `RolledBack`.
    pub(in crate::model) fn cancel_publishes(
        &mut self,
        channel_ref: ChannelRef,
        channel_start: PacketRef,
        count: u64,
        kind: StepKind,
        packet_ref: PacketRef,
    ) {
        let log = &self.log;
        let primary_ids = log.window.iter().rev().filter(|&&id| !log.records[id].has_flag(RecordFlags::SECONDARY));
        let publishes: Vec<_> = primary_ids
            .filter_map(|&id| Some((id, log.get_publication(id)?)))
            .take_while(|(_, publication)| channel_start.duration_since(publication.packet_ref) < MAX_REORDERING)
            .filter(|(_, publication)| publication.channel_ref == channel_ref)
            .take(count as usize)
            .collect();
        for (id, publication) in publishes {
            if !self.log.records[id].is_delivered() && !self.log.records[id].has_flag(RecordFlags::FAILED) {
                let publish_ref =
                    PublishRef { trace_id: self.log.get_trace_id(id), record: Some(id), ..PublishRef::default() };
                self.record_publish_response(publish_ref, publication.packet_ref, kind, packet_ref, 0);
            }
        }
    }
}

/// What is known about a publish while it is being recorded.
#[derive(Clone, Copy, Default)]
struct NewPublish {
    /// The message that the publish continues, if it is a republish.
    trace_id: Option<TraceId>,
    destination_index: usize,
    duplicated_record: Option<RecordId>,
    is_ambiguous: bool,
    /// Whether its delivery precedes it in the capture.
    is_delivered: bool,
}

/// Appends a step of `kind` that resolves the publish in `published`. `confirm_number` is 0 if there is none.
fn trace_response(
    trace: &mut MessageTrace,
    published: PacketRef,
    kind: StepKind,
    packet_ref: PacketRef,
    confirm_number: u64,
) {
    let Some(latest) = &mut trace.publish else { return };
    let mut step = Step {
        kind,
        method_kind: latest.method_kind,
        packet_ref,
        channel_ref: latest.channel_ref,
        queue: None,
        number: confirm_number,
        elapsed: Some(packet_ref.nanos_since(published)),
        detail: None,
    };
    if latest.packet_ref.packet_id == published.packet_id {
        let failure = match kind {
            StepKind::Nacked => Some(Fate::Nacked),
            StepKind::Returned => Some(Fate::Returned),
            StepKind::Discarded => Some(Fate::Discarded),
            StepKind::RolledBack => Some(Fate::RolledBack),
            _ => None,
        };
        latest.awaits_confirm = false;
        if failure.is_some() {
            latest.failure = latest.failure.or(failure);
            latest.awaits_delivery = false;
            trace.drop_pending_copies(|_| true);
        }
    } else if let Some(earlier) = trace.steps.iter().find(|step| step.packet_ref.packet_id == published.packet_id) {
        step.channel_ref = earlier.channel_ref;
        step.method_kind = earlier.method_kind;
    }
    trace.push_step(step);
}
