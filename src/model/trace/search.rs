//! Selects the record that a delivery belongs to. Identical messages are matched in the order of their publishes.

use std::time::Duration;

use super::destinations::QueueLimits;
use super::identity::Identity;
use super::log::MessageLog;
use super::observation::Observation;
use super::record::{RecordFlags, RecordId};
use crate::base::Nanos;
use crate::model::digest::compute_digest;
use crate::model::ids::{QueueId, TraceId};

/// The maximum number of identical messages that a search without a cursor examines.
pub(super) const MAX_SEARCH_LENGTH: usize = 256;
/// The longest assumed time from when the broker takes a message from its queue to when the delivery is captured.
const MAX_DELIVERY_TRANSIT: Duration = Duration::from_millis(200);

/// The queue that a delivery comes from.
#[derive(Clone, Copy, Default)]
pub struct SourceQueue {
    pub id: Option<QueueId>,
    /// Whether the name of the queue is unknown, so that another queue of the model may be the same one.
    pub is_anonymous: bool,
}

/// The condition that a search among identical messages applies. A record that fails it once fails it permanently, so
/// each search resumes at a cursor.
#[derive(Clone, Copy, Hash)]
enum Preference {
    /// A known binding routes the message to the queue.
    Bound,
    /// No queue has delivered the message. Competing consumers of an unknown queue each take the next such message.
    Undelivered,
    Any,
    /// No queue has delivered the message, although the queue is believed to have dropped it.
    Dropped,
}

impl MessageLog {
    /// Returns the first member of the group of `first` that satisfies `predicate`, starting at the cursor of
    /// `search_key`. It is marked as ambiguous if the next member would match too.
    pub fn find_in_group(
        &mut self,
        first: RecordId,
        search_key: u64,
        predicate: impl Fn(&Self, RecordId) -> bool,
    ) -> Option<RecordId> {
        if !self.records[first].has_flag(RecordFlags::GROUPED) {
            return predicate(self, first).then_some(first);
        }
        let mut members = self.records.iter_from_cursor(first, search_key);
        let found = members.find(|&(_, id)| predicate(self, id));
        let alternative = members.next().filter(|&(_, id)| predicate(self, id));
        drop(members);
        self.records.set_cursor(first, search_key, found.map(|(position, _)| position));
        if let Some(((_, found_id), (_, alternative_id))) = found.zip(alternative) {
            self.records[found_id].flags.insert(RecordFlags::AMBIGUOUS);
            self.records[alternative_id].flags.insert(RecordFlags::AMBIGUOUS);
        }
        found.map(|(_, id)| id)
    }

    /// Returns the record with `identity` whose copy `queue` delivers next.
    #[inline]
    pub fn find_undelivered(
        &mut self,
        observation: &Observation,
        identity: Identity,
        queue: SourceQueue,
    ) -> Option<RecordId> {
        match self.records.look_up(identity).first {
            Some(first) => self.select_undelivered(observation, first, queue),
            None => self.find_similar_undelivered(observation, identity, queue),
        }
    }

    fn find_similar_undelivered(
        &mut self,
        observation: &Observation,
        identity: Identity,
        queue: SourceQueue,
    ) -> Option<RecordId> {
        let similar_ids = self.records.find_similar(identity, observation.has_message_id());
        similar_ids.into_iter().find_map(|first| self.select_undelivered(observation, first, queue))
    }

    #[inline]
    fn select_undelivered(
        &mut self,
        observation: &Observation,
        first: RecordId,
        queue: SourceQueue,
    ) -> Option<RecordId> {
        if self.records[first].has_flag(RecordFlags::GROUPED) {
            return self.select_among_identical(observation, first, queue);
        }
        let is_match = self.is_deliverable(observation, first, queue)
            && (!self.records[first].is_delivered()
                || observation.has_identifier()
                || !self.is_dropped_from(first, queue.id));
        is_match.then_some(first)
    }

    #[inline(never)]
    fn select_among_identical(
        &mut self,
        observation: &Observation,
        first: RecordId,
        queue: SourceQueue,
    ) -> Option<RecordId> {
        let is_dead_letter = !observation.message.get_x_death_entries().is_empty();
        let limits = queue.id.and_then(|queue_id| self.destinations.limits.get(queue_id)).copied().unwrap_or_default();
        // A dead letter is one of the messages that the limits of its earlier queue have dropped.
        let first_surviving = if is_dead_letter { None } else { self.find_first_surviving(observation, first, limits) };
        let preferences = [
            self.destinations.get_progress(queue.id).is_new.then_some(Preference::Bound),
            queue.is_anonymous.then_some(Preference::Undelivered),
            Some(Preference::Any),
            Some(Preference::Dropped),
        ];
        preferences.into_iter().flatten().find_map(|preference| {
            let search_key = compute_digest((queue.id, preference, is_dead_letter));
            self.find_in_group(first, search_key, |log, id| {
                let record = &log.records[id];
                let is_preferred = match preference {
                    Preference::Bound => log.get_destination(id).find_bound_queue(queue.id).is_some(),
                    Preference::Undelivered | Preference::Dropped => !record.is_delivered(),
                    Preference::Any => true,
                };
                let is_dropped = log.is_dropped_from(id, queue.id)
                    || (limits.rejects_publishes && record.has_flag(RecordFlags::FAILED))
                    || first_surviving.is_some_and(|surviving| log.get_trace_id(id) < surviving);
                is_preferred
                    && (!is_dropped || matches!(preference, Preference::Dropped))
                    && log.is_deliverable(observation, id, queue)
            })
        })
    }

    /// Returns the oldest message in the group of `first` that a queue with `limits` can still have delivered now.
    fn find_first_surviving(&self, observation: &Observation, first: RecordId, limits: QueueLimits) -> Option<TraceId> {
        let members = self.records.get_members(first);
        let count_older_than = |age: Duration| {
            let max_age = age.saturating_add(MAX_DELIVERY_TRANSIT);
            members.partition_point(|&id| observation.packet_ref.duration_since(self.get_enqueue_packet(id)) > max_age)
        };
        let expiration = observation.message.metadata.expiration.map(Nanos::to_duration);
        let time_to_live = limits.message_ttl.into_iter().chain(expiration).min();
        // A message that has only just been published may have gone straight to a consumer.
        let displaced_count = (limits.drop_head_length)
            .map(|length| members.len().saturating_sub(length as usize).min(count_older_than(Duration::ZERO)));
        let dropped_count = time_to_live.map(count_older_than).max(displaced_count)?;
        members.get(dropped_count).or(members.back()).map(|&id| self.get_trace_id(id))
    }

    /// Returns whether the observed delivery can be the first one of the record `id` from `queue`.
    #[inline]
    fn is_deliverable(&self, observation: &Observation, id: RecordId, queue: SourceQueue) -> bool {
        let record = &self.records[id];
        let is_accepted = !record.has_flag(RecordFlags::FAILED)
            || record.has_flag(RecordFlags::MAY_BE_DELIVERED)
            || record.is_delivered();
        // Without a publish, two consumers of unknown queues that receive "ping" may be competing for two messages.
        let is_related = record.has_flag(RecordFlags::PUBLISHED) || !queue.is_anonymous || observation.is_distinctive();
        is_accepted
            && is_related
            && self.get_vhost_key(id).is_compatible_with(observation.vhost_key)
            && !self.is_delivered_by(id, queue.id)
    }

    /// Returns the newest record with `identity`, or a similar one, that satisfies `predicate`.
    pub fn find_newest(
        &self,
        observation: &Observation,
        identity: Identity,
        predicate: impl Fn(RecordId) -> bool,
    ) -> Option<RecordId> {
        let similar_ids = self.records.find_similar(identity, observation.has_message_id());
        let first_ids = self.records.look_up(identity).first.into_iter().chain(similar_ids);
        let mut ids = first_ids.flat_map(|first| self.records.iter_newest_first(first).take(MAX_SEARCH_LENGTH));
        ids.find(|&id| self.get_vhost_key(id).is_compatible_with(observation.vhost_key) && predicate(id))
    }
}
