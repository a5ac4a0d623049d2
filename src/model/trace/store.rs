//! The state of message correlation, and the operations that concern no single message.

use std::time::Duration;

use foldhash::HashMap;

use super::copy_table::{CopyTable, DeliveredCopy};
use super::destinations::{DestinationKind, QueueLimits};
use super::log::MessageLog;
use super::message_trace::{CopyStatus, MessageTrace};
use super::observation::{Observation, RouteDigest};
use super::origins::Origin;
use super::record::RecordFlags;
use super::route_cache::{ChannelCache, RouteCache};
use super::search::MAX_SEARCH_LENGTH;
use super::step::{Step, StepKind};
use super::trace_table::TraceTable;
use crate::base::Timestamp;
use crate::model::digest::compute_digest;
use crate::model::ids::{ChannelRef, CopyId, PublisherId, QueueId, TraceId, VhostKey};
use crate::model::message::TextField;
use crate::model::options::ModelOptions;
use crate::model::settlement::Delivery;

/// A message without a distinctive content shows a cluster only if another node delivers it within this time.
const MAX_CROSSING_DELAY: Duration = Duration::from_secs(2);
/// The number of publishes and deliveries between two maintenance passes. Checking costs more than releasing.
const MAINTENANCE_INTERVAL: u32 = 32;

/// Everything that links the observations of one message. Only the methods of this type modify it.
#[derive(Default)]
pub struct TraceStore {
    /// Whether any message had the key that `--order-key` names.
    pub has_order_key: bool,
    pub(super) log: MessageLog,
    pub(super) copies: CopyTable,
    pub(super) traces: TraceTable,
    pub(super) routes: RouteCache,
    /// The number of deliveries that got a new message number because their record was not in the sample.
    pub(super) renumbered_count: u64,
    /// Whether any RPC request has been observed.
    pub(super) has_requests: bool,
    /// The origin cache of the records of dead letters, whose times are older than those of other records.
    pub(super) dead_letter_cache: ChannelCache,
    messages_since_maintenance: u32,
}

impl TraceStore {
    /// Makes every further message get a [`MessageTrace`].
    pub fn enable_complete_traces(&mut self) {
        self.traces.is_complete = true;
    }

    /// Returns the number of distinct messages so far.
    pub fn get_message_count(&self) -> u64 {
        self.log.last_trace_id.get_number() - self.renumbered_count
    }

    /// Returns `None` if the trace has ended. Without [`Self::enable_complete_traces`], a message has a trace only from
    /// when it is republished, or delivered again by one queue.
    #[inline]
    pub fn get(&self, trace_id: TraceId) -> Option<&MessageTrace> {
        self.traces.get(trace_id)
    }

    /// Iterates over the traces that have not ended, in arbitrary order.
    pub fn iter(&self) -> impl Iterator<Item = &MessageTrace> {
        self.traces.iter()
    }

    /// Returns the copy `copy_id` if it still belongs to the delivery of `trace_id` with `tag`.
    #[inline]
    pub fn get_copy(&self, copy_id: Option<CopyId>, trace_id: TraceId, tag: u64) -> Option<&DeliveredCopy> {
        self.copies.get(copy_id?).filter(|copy| copy.trace_id == trace_id && copy.tag == tag)
    }

    /// Returns the exchange and the routing key of `route`, unless thousands of other routes have been used since.
    pub fn get_route(&self, route: RouteDigest) -> Option<[&[u8]; 2]> {
        self.routes.get_names(route)
    }

    #[inline]
    pub(super) fn start_message(&mut self, observation: &Observation) -> TraceId {
        self.has_order_key |= observation.message.metadata.order_key.is_some();
        self.log.last_trace_id = TraceId::from_number(self.log.last_trace_id.get_number() + 1);
        self.log.last_trace_id
    }

    /// Returns the destination of the observed message, whose publish is not in the capture.
    pub(super) fn intern_unpublished_destination(&mut self, observation: &Observation) -> usize {
        let kind = get_destination_kind(observation);
        self.log.destinations.intern_unbound(kind, PublisherId::default(), compute_stream_key(observation, None))
    }

    /// Starts a trace for the observed message `trace_id`, which has none. Unless it `is_new`, the trace gets the
    /// earlier steps that no trace has reported yet.
    pub(super) fn start_trace(
        &mut self,
        observation: &Observation,
        trace_id: TraceId,
        is_new: bool,
    ) -> &mut MessageTrace {
        let is_complete = self.traces.is_complete;
        let trace = self.traces.insert(trace_id, observation);
        trace.stream_key = (!observation.has_single_copy()).then(|| compute_stream_key(observation, None));
        trace.is_continued = is_complete && !is_new;
        if !is_complete && let Some(keys) = observation.compute_keys(observation.compute_route_digest()) {
            let copies = self.copies.iter_by_content(keys.content).take(MAX_SEARCH_LENGTH).map(|(_, copy)| copy);
            let own_copies: Vec<_> = copies.filter(|copy| copy.trace_id == trace_id).collect();
            own_copies.into_iter().rev().for_each(|copy| add_copy_history(trace, copy));
            trace.steps.sort_by_key(|step| step.packet_ref);
        }
        trace
    }

    /// Returns the virtual host of a publish of the observed delivery on another broker, and whether that broker has
    /// delivered it. Returns `None` if its own broker has the message.
    pub fn find_publish_on_other_broker(&self, observation: &Observation) -> Option<(VhostKey, bool)> {
        let keys = observation.compute_keys(observation.compute_route_digest())?;
        let first = self.log.records.look_up(keys.identity).first?;
        let mut other_publish = None;
        for id in self.log.records.iter_newest_first(first).take(MAX_SEARCH_LENGTH) {
            let record = &self.log.records[id];
            let vhost_key = self.log.get_vhost_key(id);
            if vhost_key.is_compatible_with(observation.vhost_key) {
                return None;
            }
            let has_same_name = VhostKey { broker: observation.vhost_key.broker, ..vhost_key }
                .is_compatible_with(observation.vhost_key);
            // An unrelated program can send an equal short body, so the timing must link the two as well.
            let is_linked = observation.is_distinctive()
                || (!record.is_delivered()
                    && observation.packet_ref.duration_since(self.log.get_enqueue_packet(id)) <= MAX_CROSSING_DELAY);
            if is_linked
                && has_same_name
                && record.has_flag(RecordFlags::PUBLISHED)
                && !record.has_flag(RecordFlags::FAILED)
            {
                other_publish = Some((vhost_key, record.is_delivered()));
            }
        }
        other_publish
    }

    /// Attributes the outstanding `delivery` on the channel `source` to the channel `target`.
    pub(in crate::model) fn move_delivery(
        &mut self,
        delivery: &Delivery,
        source: ChannelRef,
        target: ChannelRef,
        now: Timestamp,
    ) {
        let replace = |channel_ref: &mut ChannelRef| {
            if *channel_ref == source {
                *channel_ref = target;
            }
        };
        if let Some(copy_id) = delivery.copy.filter(|&id| self.copies.get(id).is_some()) {
            replace(&mut self.copies[copy_id].channel_ref);
        }
        if let Some(trace) = self.traces.get_mut(delivery.trace, now) {
            trace.steps.iter_mut().map(|step| &mut step.channel_ref).for_each(replace);
        }
    }

    /// Attributes the messages of the broker `source` to the broker `target`.
    pub fn replace_broker(&mut self, source: u32, target: u32) {
        let replace = |vhost_key: &mut VhostKey| {
            if vhost_key.broker == source {
                vhost_key.broker = target;
            }
        };
        self.log.origins.0.iter_mut().for_each(|(_, origin)| replace(&mut origin.vhost_key));
        self.log.records.clear_cursors();
        self.copies.update_all(|copy| replace(&mut copy.vhost_key));
        self.traces.iter_mut().for_each(|trace| replace(&mut trace.vhost_key));
    }

    /// Attributes the copies in each key of `replacements` to its value.
    pub fn merge_queues(&mut self, replacements: &HashMap<QueueId, QueueId>) {
        let replace = |queue: Option<QueueId>| queue.map(|id| replacements.get(&id).copied().unwrap_or(id));
        self.log.destinations.merge_queues(replacements);
        self.copies.update_all(|copy| copy.queue = replace(copy.queue));
        self.traces.iter_mut().for_each(|trace| trace.replace_queues(replace));
    }

    /// Records that `queue_id` holds no message that has been published so far.
    pub(in crate::model) fn drop_queue_copies(&mut self, queue_id: QueueId, cause: EmptyQueueCause, now: Timestamp) {
        let last_trace_id = self.log.last_trace_id;
        let Some(progress) = self.log.destinations.get_progress_mut(Some(queue_id)) else { return };
        if cause == EmptyQueueCause::Created && !progress.is_deleted && !progress.last_delivered.is_null() {
            return;
        }
        progress.emptied_at = last_trace_id;
        progress.emptied_time = now;
        progress.unsampled_count = 0;
        progress.is_lagging = false;
        progress.is_deleted = cause == EmptyQueueCause::Deleted;
        progress.is_new |= cause != EmptyQueueCause::Purged;
    }

    pub(in crate::model) fn set_queue_limits(&mut self, queue_id: QueueId, limits: QueueLimits) {
        if limits == QueueLimits::default() {
            self.log.destinations.limits.remove(queue_id);
        } else {
            self.log.destinations.limits.insert(queue_id, limits);
        }
    }

    /// Returns `true` once per `MAINTENANCE_INTERVAL` calls. The caller should then call [`Self::release_due`].
    #[inline]
    pub(in crate::model) fn take_maintenance_due(&mut self) -> bool {
        self.messages_since_maintenance = (self.messages_since_maintenance + 1) % MAINTENANCE_INTERVAL;
        self.messages_since_maintenance == 0
    }

    /// Releases the records and the copies that are due. `is_outstanding` returns whether the channel of an unsettled
    /// copy still tracks its tag. Returns the publishers whose unanswered requests were released.
    #[inline]
    pub(in crate::model) fn release_due(
        &mut self,
        options: &ModelOptions,
        is_outstanding: impl Fn(&DeliveredCopy) -> bool,
    ) -> Vec<PublisherId> {
        if self.copies.is_sweep_due() {
            self.log.untracked_delivery_count += self.copies.sweep(is_outstanding);
        }
        self.copies.release_due();
        self.log.release_due_records(options.max_pending_messages);
        std::mem::take(&mut self.log.unsampled_requesters)
    }

    /// Checks whether waiting traces have finished without a step. It should be called once per second.
    pub(in crate::model) fn recheck_waiting_traces(&mut self) {
        if self.traces.is_complete && self.traces.is_recheck_due() {
            self.log.destinations.update_horizons();
            self.traces.recheck_waiting(&self.log.destinations);
        }
    }

    /// Gives the remaining traces their final state, at the end of the capture.
    pub(in crate::model) fn finalize_traces(&mut self) {
        self.traces.drop_stale_copies(&self.log.destinations);
    }

    /// Removes the next trace that is due to end. The caller should pass it to [`Self::recycle`] after use.
    #[inline]
    pub(in crate::model) fn end_next_trace(
        &mut self,
        now: Timestamp,
        options: &ModelOptions,
    ) -> Option<Box<MessageTrace>> {
        if self.traces.is_empty() {
            return None;
        }
        // Without an observer, traces are evidence, which must not depend on whether the capture is live.
        let idle_timeout = options.trace_idle_timeout.filter(|_| self.traces.is_complete);
        self.traces.pop_due(&self.log.destinations, now, idle_timeout)
    }

    pub(in crate::model) fn recycle(&mut self, trace: Box<MessageTrace>) {
        self.traces.recycle(trace);
    }

    /// Returns whether `Limit::TraceMemory` has ended a trace that was not finished.
    #[inline]
    pub(in crate::model) fn has_trace_overflow(&self) -> bool {
        self.traces.has_overflowed
    }
}

/// The event after which a queue is known to be empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EmptyQueueCause {
    /// The first declaration in the capture, or the first after a deletion, reports no message and no consumer.
    Created,
    Purged,
    Deleted,
}

#[inline]
pub(super) fn get_destination_kind(observation: &Observation) -> DestinationKind {
    if observation.has_single_copy() { DestinationKind::SingleQueue } else { DestinationKind::Exchange }
}

/// Computes the key of the `MessageStream` of the observed message. `queue` matters only for the default exchange.
pub(super) fn compute_stream_key(observation: &Observation, queue: Option<QueueId>) -> u64 {
    if observation.has_single_copy() {
        compute_digest(queue)
    } else {
        compute_digest(observation.message.get_text(TextField::Exchange))
    }
}

#[inline]
pub(super) fn create_origin(observation: &Observation) -> Origin {
    Origin {
        channel_ref: observation.channel_ref,
        vhost_key: observation.vhost_key,
        packet_ref: observation.packet_ref,
    }
}

/// Adds the delivery of `copy` to `trace`, and its settlement if it has one.
fn add_copy_history(trace: &mut MessageTrace, copy: &DeliveredCopy) {
    let delivery = Step {
        kind: if copy.is_redelivery { StepKind::Redelivered } else { StepKind::Delivered },
        method_kind: copy.delivery_method,
        packet_ref: copy.delivered,
        channel_ref: copy.channel_ref,
        queue: copy.queue,
        number: copy.tag,
        elapsed: None,
        detail: None,
    };
    let settlement_kind = match copy.status {
        CopyStatus::Unsettled | CopyStatus::AutoAcked => None,
        CopyStatus::Settled(outcome) => Some(outcome.into()),
        CopyStatus::Abandoned => Some(StepKind::Abandoned),
        CopyStatus::DeadLettered => Some(StepKind::Rejected),
    };
    trace.push_step(delivery.clone());
    if let Some(kind) = settlement_kind {
        trace.push_step(Step { kind, method_kind: copy.settlement_method, packet_ref: copy.changed_at, ..delivery });
    }
    let traced_copy = trace.get_or_insert_copy(copy.queue);
    traced_copy.status = Some(copy.status);
    traced_copy.delivery = (copy.channel_id, copy.tag);
    traced_copy.is_republished = copy.is_republished;
    traced_copy.delivery_count += 1;
}
