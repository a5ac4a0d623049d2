//! Finds the message of a delivery that the broker has marked as redelivered.

use super::copy_table::{DeliveredCopy, compute_requeue_key};
use super::link::{DeliveryCause, DeliveryLink, DeliveryMatch};
use super::message_trace::CopyStatus;
use super::observation::{MessageKeys, Observation};
use super::record::RecordFlags;
use super::search::{MAX_SEARCH_LENGTH, SourceQueue};
use super::store::TraceStore;
use crate::model::ids::CopyId;

impl TraceStore {
    /// Links a redelivery to a copy that is known to have been returned to `queue`.
    pub(super) fn link_requeued(
        &mut self,
        observation: &Observation,
        keys: MessageKeys,
        queue: SourceQueue,
        delivery_match: &mut DeliveryMatch,
    ) -> Option<DeliveryLink> {
        let waiting_key = compute_requeue_key(keys.identity, queue.id);
        let emptied_time = self.log.destinations.get_progress(queue.id).emptied_time;
        // A requeue can cross a purge, so the last copy is retained.
        loop {
            let mut waiting = self.copies.iter_waiting(waiting_key);
            let Some(((id, oldest), _)) = waiting.next().zip(waiting.next()) else { break };
            if oldest.changed_at.time > emptied_time {
                break;
            }
            drop(waiting);
            self.copies.stop_waiting(id);
        }
        let mut waiting = self.copies.iter_waiting(waiting_key);
        let Some((id, _)) = waiting.next() else {
            drop(waiting);
            // The body may be incomplete, or two anonymous queues may be one.
            let id = self.find_earlier_copy(observation, keys, |copy| {
                copy.status.is_requeued()
                    && (copy.queue == queue.id || self.may_be_same_queue(observation, copy, queue))
            })?;
            if self.copies[id].queue != queue.id && self.is_only_copy_in_status(observation, keys, id) {
                delivery_match.equal_queues = self.copies[id].queue.zip(queue.id);
            }
            return Some(self.create_repeat_link(id));
        };
        // Which of several identical messages comes back first is unknown, so none may inherit a longer loop.
        let lowest_other_count = waiting.take(MAX_SEARCH_LENGTH).map(|(_, other)| other.requeue_count).min();
        if let Some(other_count) = lowest_other_count {
            let copy = &mut self.copies[id];
            copy.requeue_count = copy.requeue_count.min(other_count);
            copy.is_ambiguous = true;
        }
        Some(self.create_repeat_link(id))
    }

    /// Returns whether `queue` may be the queue of `copy`, although the model has two entries for them.
    fn may_be_same_queue(&self, observation: &Observation, copy: &DeliveredCopy, queue: SourceQueue) -> bool {
        // A queue that has delivered the message before has a copy of its own.
        let record_id = self.log.verify_record(copy.record, copy.trace_id);
        (queue.is_anonymous || copy.is_queue_anonymous)
            && observation.is_distinctive()
            && !record_id.is_some_and(|id| self.log.is_delivered_by(id, queue.id))
    }

    /// Links a redelivery whose cause is not in the capture yet, or has been lost: the end of the connection that holds
    /// the copy, a settlement in a gap, or an ack that did not reach the broker.
    ///
    /// `is_gap_free` states that the capture has every settlement of the delivering channel.
    pub(super) fn link_unexplained_redelivery(
        &mut self,
        observation: &Observation,
        keys: MessageKeys,
        queue: SourceQueue,
        is_gap_free: bool,
    ) -> Option<DeliveryLink> {
        let is_in_queue = |copy: &DeliveredCopy| copy.queue == queue.id && copy.status != CopyStatus::DeadLettered;
        // A copy that this channel provably still holds is another message, however equal it is.
        let is_held_here = |copy: &DeliveredCopy| {
            is_gap_free && copy.channel_id == observation.channel_id && copy.status == CopyStatus::Unsettled
        };
        let is_unique = |copy: &DeliveredCopy| {
            let record_id = self.log.verify_record(copy.record, copy.trace_id);
            observation.has_message_id()
                || record_id.is_some_and(|id| self.log.records[id].has_flag(RecordFlags::PUBLISHED))
        };
        let is_candidate = |copy: &DeliveredCopy| is_in_queue(copy) && !is_held_here(copy) && is_unique(copy);
        let copy_id = self
            .find_earlier_copy(observation, keys, |copy| copy.status == CopyStatus::Unsettled && is_candidate(copy))
            .or_else(|| self.find_earlier_copy(observation, keys, is_candidate));
        if let Some(id) = copy_id {
            return Some(self.create_repeat_link(id));
        }

        let log = &self.log;
        let has_untracked = log.untracked_delivery_count > 0;
        if !has_untracked && self.find_earlier_copy(observation, keys, is_held_here).is_some() {
            return None;
        }
        let id = log.find_newest(observation, keys.identity, |id| {
            let is_unique = observation.has_message_id() || log.records[id].has_flag(RecordFlags::PUBLISHED);
            log.is_delivered_by(id, queue.id) && (is_unique || has_untracked)
        })?;
        self.log.untracked_delivery_count -= u64::from(has_untracked);
        Some(DeliveryLink::new(self.log.get_trace_id(id), Some(id), DeliveryCause::Repeated))
    }

    /// Returns the latest delivery of the observed message on its route that satisfies `predicate`.
    fn find_earlier_copy(
        &self,
        observation: &Observation,
        keys: MessageKeys,
        predicate: impl Fn(&DeliveredCopy) -> bool,
    ) -> Option<CopyId> {
        self.find_copy(observation, keys, |copy| {
            let identity = copy.keys.identity;
            (identity == keys.identity || identity.is_similar_to(keys.identity, observation.has_message_id()))
                && predicate(copy)
        })
    }

    /// Returns the latest delivery of the observed message on any route that satisfies `predicate`.
    pub(super) fn find_copy(
        &self,
        observation: &Observation,
        keys: MessageKeys,
        predicate: impl Fn(&DeliveredCopy) -> bool,
    ) -> Option<CopyId> {
        let mut copies = self.copies.iter_by_content(keys.content).take(MAX_SEARCH_LENGTH);
        let found =
            copies.find(|(_, copy)| !copy.is_superseded() && copy.is_same_content(observation) && predicate(copy));
        found.map(|(id, _)| id)
    }

    /// Returns whether no other queue has a copy of the observed message that may have had the outcome of the copy `id`,
    /// so that the observed delivery stems from the queue of `id`.
    pub(super) fn is_only_copy_in_status(&self, observation: &Observation, keys: MessageKeys, id: CopyId) -> bool {
        let copy = &self.copies[id];
        let is_alternative = |other: &DeliveredCopy| {
            let has_same_outcome = if copy.status.is_requeued() {
                other.status.is_requeued()
            } else {
                other.status == copy.status || (other.status == CopyStatus::DeadLettered && other.is_queue_anonymous)
            };
            other.queue != copy.queue && has_same_outcome
        };
        observation.is_distinctive() && self.find_copy(observation, keys, is_alternative).is_none()
    }

    fn create_repeat_link(&self, id: CopyId) -> DeliveryLink {
        let copy = &self.copies[id];
        DeliveryLink {
            enqueued: Some(copy.changed_at),
            previous_copy: Some(id),
            is_ambiguous: copy.is_ambiguous,
            ..DeliveryLink::new(
                copy.trace_id,
                self.log.verify_record(copy.record, copy.trace_id),
                DeliveryCause::Repeated,
            )
        }
    }
}
