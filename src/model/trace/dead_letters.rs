//! Finds the message of a delivery that has an `x-death` header. Its route has changed, but the header lists the
//! earlier routes and the queues that dead-lettered it.

use std::time::Duration;

use super::identity::Identity;
use super::link::{DeliveryCause, DeliveryLink, DeliveryMatch, PreviousDelivery};
use super::log::NewRecord;
use super::message_trace::{CopyStatus, MessageTrace};
use super::observation::{MessageKeys, Observation, RouteDigest};
use super::origins::Origin;
use super::record::RecordFlags;
use super::search::{MAX_SEARCH_LENGTH, SourceQueue};
use super::step::{Step, StepDetail, StepKind};
use super::store::{TraceStore, create_origin};
use crate::model::digest::compute_digest;
use crate::model::ids::{CopyId, QueueId, TraceId};
use crate::model::message_metadata::XDeathEntry;
use crate::model::settlement::SettlementOutcome;

/// An `x-death` entry, with what the topology knows about its queue.
#[derive(Clone, Copy)]
pub struct DeadLetterHop<'a> {
    pub entry: &'a XDeathEntry,
    pub queue: Option<QueueId>,
    pub message_ttl: Option<Duration>,
}

impl DeadLetterHop<'_> {
    /// Computes the identity that the observed message had when it entered the queue.
    fn compute_identity(&self, observation: &Observation, keys: MessageKeys) -> Identity {
        observation.compute_identity(keys.content, RouteDigest::new(&self.entry.exchange, &self.entry.routing_key))
    }
}

/// Returns the time to live after which the message last expired. `hops` are ordered most recent first.
pub(super) fn get_requested_delay(hops: &[DeadLetterHop]) -> Option<Duration> {
    let hop = hops.iter().find(|hop| hop.entry.is_expiry())?;
    [hop.entry.expiration, hop.message_ttl].into_iter().flatten().min()
}

impl TraceStore {
    /// Links the delivery of a dead letter, and sets the fields of `delivery_match` that only a dead letter has.
    #[cold]
    pub(super) fn link_dead_letter(
        &mut self,
        observation: &Observation,
        keys: MessageKeys,
        queue: SourceQueue,
        hops: &[DeadLetterHop],
        delivery_match: &mut DeliveryMatch,
    ) -> DeliveryLink {
        // Each pass through a dead-letter exchange is routed like a new publish, so it has a record of its own.
        let history = hops.iter().fold(0, |digest, DeadLetterHop { entry, .. }| {
            compute_digest((digest, &entry.queue, &entry.reason, entry.count))
        });
        let pass_identity = keys.identity.with_salt(history);
        let sibling_id = self.log.find_undelivered(observation, pass_identity, queue);
        let mut link = match sibling_id {
            Some(id) => {
                let link = self.take_copy(id, queue);
                let has_enqueue_time = self.log.records[id].has_flag(RecordFlags::SECONDARY);
                DeliveryLink { enqueued: has_enqueue_time.then(|| self.log.get_enqueue_packet(id)), ..link }
            }
            None => self.link_first_of_pass(observation, keys, queue, pass_identity, hops, delivery_match),
        };
        if link.cause != DeliveryCause::Unknown {
            link.cause = DeliveryCause::DeadLettered;
            link.previous_copy =
                self.find_copy(observation, keys, |copy| copy.trace_id == link.trace_id && copy.queue == queue.id);
            delivery_match.previous = self.infer_previous_delivery(observation, keys, queue, hops, link.trace_id);
        }
        link
    }

    fn link_first_of_pass(
        &mut self,
        observation: &Observation,
        keys: MessageKeys,
        queue: SourceQueue,
        pass_identity: Identity,
        hops: &[DeadLetterHop],
        delivery_match: &mut DeliveryMatch,
    ) -> DeliveryLink {
        let link = self
            .link_rejected(observation, keys, hops, delivery_match)
            .or_else(|| self.link_undelivered_publish(observation, keys, queue, hops))
            .or_else(|| self.link_any_earlier(observation, keys, hops));
        let Some(link) = link else {
            return self.link_new_message(observation, Some(pass_identity), queue, None);
        };
        if !observation.has_single_copy() {
            let record = NewRecord {
                trace_id: link.trace_id,
                identity: pass_identity,
                origin: Origin {
                    packet_ref: link.enqueued.unwrap_or(observation.packet_ref),
                    ..create_origin(observation)
                },
                destination_index: self.intern_unpublished_destination(observation),
                publish_digest: 0,
                flags: RecordFlags::SECONDARY,
            };
            let lookup = self.log.records.look_up(pass_identity);
            let id = self.log.append(&record, lookup, &mut self.dead_letter_cache.origin_index);
            self.log.mark_delivered_by(id, queue.id);
        }
        link
    }

    /// Links a dead letter to the oldest copy that a consumer of one of the queues in `hops` has rejected, or has
    /// requeued up to its delivery limit.
    fn link_rejected(
        &mut self,
        observation: &Observation,
        keys: MessageKeys,
        hops: &[DeadLetterHop],
        delivery_match: &mut DeliveryMatch,
    ) -> Option<DeliveryLink> {
        let (id, hop) =
            hops.iter().find_map(|hop| Some((self.find_dead_lettered_copy(observation, keys, hop)?, hop)))?;
        if self.copies[id].queue != hop.queue && self.is_only_copy_in_status(observation, keys, id) {
            delivery_match.equal_queues = self.copies[id].queue.zip(hop.queue);
        }
        self.copies.stop_waiting(id);
        let copy = &mut self.copies[id];
        // A client that has republished the message has not left it to the broker.
        if !copy.is_republished {
            copy.status = CopyStatus::DeadLettered;
            if let Some(trace) = self.traces.get_mut(copy.trace_id, observation.packet_ref.time)
                && trace.get_copy(copy.queue).is_some()
            {
                trace.get_or_insert_copy(copy.queue).status = Some(CopyStatus::DeadLettered);
            }
        }
        Some(DeliveryLink {
            enqueued: Some(copy.changed_at),
            is_ambiguous: copy.is_ambiguous,
            ..DeliveryLink::new(
                copy.trace_id,
                self.log.verify_record(copy.record, copy.trace_id),
                DeliveryCause::DeadLettered,
            )
        })
    }

    fn find_dead_lettered_copy(
        &self,
        observation: &Observation,
        keys: MessageKeys,
        hop: &DeadLetterHop,
    ) -> Option<CopyId> {
        if *hop.entry.reason != *b"rejected" {
            return self.find_copy(observation, keys, |copy| copy.queue == hop.queue && copy.status.is_requeued());
        }
        let iter_rejected = || {
            let waiting = self.copies.iter_waiting(keys.content).take(MAX_SEARCH_LENGTH);
            waiting.filter(|(_, copy)| copy.is_same_content(observation) && !copy.is_republished)
        };
        let identity = hop.compute_identity(observation, keys);
        iter_rejected()
            .find(|(_, copy)| copy.queue == hop.queue && copy.keys.identity == identity)
            .or_else(|| iter_rejected().find(|(_, copy)| copy.queue == hop.queue))
            .or_else(|| iter_rejected().find(|(_, copy)| copy.is_queue_anonymous))
            .map(|(id, _)| id)
    }

    /// Links a dead letter to a publish that no consumer has received from one of the queues in `hops`, as in a delay
    /// queue, or else to a publish that carried the `x-death` header itself.
    fn link_undelivered_publish(
        &mut self,
        observation: &Observation,
        keys: MessageKeys,
        queue: SourceQueue,
        hops: &[DeadLetterHop],
    ) -> Option<DeliveryLink> {
        let expired_in = hops.iter().filter(|hop| *hop.entry.reason != *b"rejected");
        let earlier_routes = expired_in
            .map(|hop| (hop.compute_identity(observation, keys), SourceQueue { id: hop.queue, is_anonymous: false }));
        earlier_routes.chain([(keys.identity, queue)]).find_map(|(identity, holder)| {
            let id = self.log.find_undelivered(observation, identity, holder)?;
            let publication = self.log.get_publication(id)?;
            // The first pass of a retry loop has the same route, but did not reach the delay queue.
            let is_bound = self.log.get_destination(id).find_bound_queue(holder.id).is_some();
            if self.log.records[id].is_delivered() && !is_bound {
                return None;
            }
            Some(DeliveryLink { enqueued: Some(publication.packet_ref), ..self.take_copy(id, holder) })
        })
    }

    /// Links a dead letter whose rejection is not in the capture to any earlier observation of its message.
    fn link_any_earlier(
        &self,
        observation: &Observation,
        keys: MessageKeys,
        hops: &[DeadLetterHop],
    ) -> Option<DeliveryLink> {
        let is_identified = observation.has_message_id();
        let copy_id = self.find_copy(observation, keys, |copy| {
            is_identified
                || matches!(copy.status, CopyStatus::Unsettled | CopyStatus::Settled(SettlementOutcome::Rejected))
        });
        let trace_id = copy_id.map(|id| self.copies[id].trace_id).or_else(|| {
            let id = hops.iter().find_map(|hop| {
                self.log.find_newest(observation, hop.compute_identity(observation, keys), |id| {
                    is_identified || self.log.records[id].has_flag(RecordFlags::PUBLISHED)
                })
            })?;
            Some(self.log.get_trace_id(id))
        })?;
        Some(DeliveryLink::new(trace_id, None, DeliveryCause::DeadLettered))
    }

    /// Returns the state of an earlier delivery of `trace_id` from `queue` whose copy may have been released.
    fn infer_previous_delivery(
        &self,
        observation: &Observation,
        keys: MessageKeys,
        queue: SourceQueue,
        hops: &[DeadLetterHop],
        trace_id: TraceId,
    ) -> Option<PreviousDelivery> {
        let previous = PreviousDelivery {
            queue: queue.id,
            status: CopyStatus::Settled(SettlementOutcome::Acked),
            is_republished: false,
            is_dead_letter: false,
            receiver: None,
        };
        if let Some(trace) = self.traces.get(trace_id)
            && let Some(copy) = trace.get_copy(queue.id)
        {
            let mut earlier_steps = trace.steps.iter().take_while(|step| step.queue != queue.id);
            let is_dead_letter = !trace.message.get_x_death_entries().is_empty()
                || earlier_steps.any(|step| step.kind == StepKind::DeadLettered);
            return Some(PreviousDelivery {
                status: copy.status?,
                is_republished: copy.is_republished,
                is_dead_letter,
                ..previous
            });
        }
        // Only a copy that was acked is released, since a requeued or rejected one waits for its next delivery.
        let hop = hops.iter().rfind(|hop| *hop.entry.reason == *b"rejected")?;
        let is_same_queue = hops.iter().any(|hop| hop.queue == queue.id);
        let id = self.log.find_newest(observation, hop.compute_identity(observation, keys), |id| {
            self.log.get_trace_id(id) == trace_id
        })?;
        (!is_same_queue && *hop.entry.exchange != *b"" && self.log.is_delivered_by(id, queue.id)).then_some(previous)
    }
}

/// Appends a `DeadLettered` step to `trace` for each of `hops` that it does not have yet, oldest first.
pub(super) fn trace_dead_letter(trace: &mut MessageTrace, observation: &Observation, hops: &[DeadLetterHop]) {
    // A client that republishes can drop or reset `x-death`, so an entry can only repeat a step since then.
    let republish_index = trace.steps.iter().rposition(|step| step.kind == StepKind::Republished).unwrap_or(0);
    for &DeadLetterHop { entry, queue, .. } in hops.iter().rev() {
        let is_recorded = (trace.steps.iter().skip(republish_index))
            .any(|step| matches!(step.detail.as_deref(), Some(StepDetail::DeadLetter(recorded)) if recorded == entry));
        if is_recorded {
            continue;
        }
        if let Some(copy) = trace.get_copy(queue)
            && (copy.is_pending || !copy.is_republished)
        {
            let copy = trace.get_or_insert_copy(queue);
            copy.status = Some(CopyStatus::DeadLettered);
            copy.is_pending = false;
        }
        let detail = Some(Box::new(StepDetail::DeadLetter(entry.clone())));
        trace.push_step(Step { queue, number: entry.count, detail, ..observation.create_step(StepKind::DeadLettered) });
    }
}
