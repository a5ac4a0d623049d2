//! The complete history of one message, and the state of each of its copies.

use std::time::Duration;

use smallvec::SmallVec;

use super::step::{MethodKind, Step, StepKind};
use crate::base::{Nanos, PacketRef, Timestamp};
use crate::model::ids::{ChannelId, ChannelRef, QueueId, TraceId, VhostKey};
use crate::model::message::Message;
use crate::model::settlement::SettlementOutcome;

// The final outcome of a message. Doc comments on this type are published in the JSON schema.
/// The final outcome of a message.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Fate {
    Acked,
    /// The message was delivered to a consumer that needs no ack.
    Delivered,
    Rejected,
    DeadLettered,
    Returned,
    Nacked,
    Discarded,
    RolledBack,
    /// The capture contains no final outcome for the message.
    Open,
}

impl Fate {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub fn get_name(self) -> &'static str {
        self.into()
    }

    /// Returns the fate of a message that has copies with this fate and with `other`.
    pub fn max_by_precedence(self, other: Self) -> Self {
        std::cmp::max_by_key(other, self, |fate| fate.get_precedence())
    }

    /// Returns the priority of this fate if the copies of one message disagree. The highest value is reported.
    #[inline]
    fn get_precedence(self) -> u8 {
        match self {
            Self::Open => 4,
            Self::Rejected => 3,
            Self::DeadLettered => 2,
            Self::Acked => 1,
            _ => 0,
        }
    }
}

/// The status of the latest delivery of a message from one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum CopyStatus {
    Unsettled,
    /// The consumer is in no-ack mode, so the delivery counted as settled when it was sent.
    AutoAcked,
    Settled(SettlementOutcome),
    /// The broker requeued the unsettled delivery, because its channel or link ended or the client sent
    /// `basic.recover`.
    Abandoned,
    DeadLettered,
}

impl CopyStatus {
    /// Returns whether the copy is back in its queue.
    #[inline]
    pub fn is_requeued(self) -> bool {
        matches!(self, Self::Abandoned | Self::Settled(SettlementOutcome::Requeued))
    }

    #[inline]
    fn to_fate(self) -> Fate {
        match self {
            Self::Unsettled | Self::Abandoned | Self::Settled(SettlementOutcome::Requeued) => Fate::Open,
            Self::Settled(SettlementOutcome::Rejected) => Fate::Rejected,
            Self::DeadLettered => Fate::DeadLettered,
            Self::Settled(SettlementOutcome::Acked) => Fate::Acked,
            Self::AutoAcked => Fate::Delivered,
        }
    }
}

/// The copy of a traced message in one queue.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct TracedCopy {
    /// This is `None` if the queue is past `Limit::Topology`.
    pub queue: Option<QueueId>,
    pub delivery_count: u64,
    /// This is `None` until the copy is delivered or dead-lettered.
    pub status: Option<CopyStatus>,
    /// The channel and the tag of the latest delivery.
    #[serde(skip)]
    pub(super) delivery: (ChannelId, u64),
    /// Whether a known binding has routed a publish to the queue, which has not delivered it yet.
    pub is_pending: bool,
    /// Whether the queue was purged or deleted while the copy was requeued.
    pub is_dropped: bool,
    pub(super) is_republished: bool,
}

impl TracedCopy {
    pub fn get_fate(&self) -> Fate {
        self.status.filter(|_| !self.is_pending).map_or(Fate::Open, CopyStatus::to_fate)
    }
}

/// The state of the latest publish of a traced message.
#[derive(Clone, Copy, Debug)]
pub(super) struct TracedPublish {
    pub packet_ref: PacketRef,
    pub channel_ref: ChannelRef,
    pub method_kind: MethodKind,
    /// The newest message at the time of the publish.
    pub last_trace_id: TraceId,
    /// This is set if the broker did not accept the publish.
    pub failure: Option<Fate>,
    /// Whether no delivery has been correlated with this publish yet.
    pub is_undelivered: bool,
    /// Whether the first delivery is awaited although no copy is pending, because no binding is known.
    pub awaits_delivery: bool,
    pub awaits_confirm: bool,
}

/// The reason why a trace is not finished. The variants are ordered by strength.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hold {
    /// A further step is possible, such as a confirm or a dead letter by a policy.
    Possible,
    /// A copy is pending or unsettled, or a reply is outstanding.
    Pending,
}

/// A message and the steps that were observed for it on all connections.
#[derive(Default)]
pub struct MessageTrace {
    /// Messages are numbered from 1 in the order of their first observation.
    pub sequential_id: u64,
    pub vhost_key: VhostKey,
    /// The message as it was first observed.
    pub message: Message,
    pub steps: SmallVec<[Step; 4]>,
    /// The number of steps that were dropped after the first [`Self::STEPS_BEFORE_OMISSION`] to bound `steps`.
    pub omitted_step_count: u64,
    pub delivery_count: u64,
    /// The copies, sorted by queue.
    pub copies: SmallVec<[TracedCopy; 1]>,
    /// Whether identical messages were in flight together, so that a step may belong to one of the others.
    pub is_ambiguous: bool,
    /// Whether an earlier trace of the message has ended, because no further step was expected or memory was short.
    pub is_continued: bool,
    /// For an RPC reply, the `sequential_id` of the request.
    pub request: Option<u64>,
    pub(super) publish: Option<TracedPublish>,
    /// This is set for an RPC request until its reply is delivered.
    pub(super) reply_hold: Option<Hold>,
    /// This is set while a rejected copy may be dead-lettered.
    pub(super) dead_letter_hold: Option<Hold>,
    /// The key of the `MessageStream` of the message, if it came through an exchange.
    pub(super) stream_key: Option<u64>,
    /// The list of the `TraceTable` in which the trace waits, or `None` if it is in the queue of recent traces.
    pub(super) hold: Option<Hold>,
    /// The amount that the trace counts against `Limit::TraceMemory`.
    pub(super) size_bytes: usize,
}

impl MessageTrace {
    const MAX_STEPS: usize = 128;
    /// The index in `steps` at which the omitted steps belong.
    pub const STEPS_BEFORE_OMISSION: usize = Self::MAX_STEPS / 4;

    /// Reinitializes an ended trace for `message`, reusing its buffers.
    pub(super) fn reset(&mut self, trace_id: TraceId, vhost_key: VhostKey, message: &Message) {
        self.sequential_id = trace_id.get_number();
        self.vhost_key = vhost_key;
        self.message.copy_from(message);
        self.steps.clear();
        self.omitted_step_count = 0;
        self.delivery_count = 0;
        self.copies.clear();
        self.is_ambiguous = false;
        self.is_continued = false;
        self.request = None;
        self.publish = None;
        self.reply_hold = None;
        self.dead_letter_hold = None;
        self.stream_key = None;
        self.hold = None;
    }

    #[inline]
    pub(super) fn push_step(&mut self, step: Step) {
        if self.steps.len() == Self::MAX_STEPS {
            self.omit_middle_steps();
        }
        self.steps.push(step);
    }

    /// Drops the middle half of `steps`.
    #[cold]
    fn omit_middle_steps(&mut self) {
        let omitted = Self::STEPS_BEFORE_OMISSION..Self::MAX_STEPS * 3 / 4;
        self.omitted_step_count += self.steps.drain(omitted).count() as u64;
    }

    pub fn get_first_packet(&self) -> PacketRef {
        self.steps.first().map(|step| step.packet_ref).unwrap_or_default()
    }

    pub(super) fn get_last_step_time(&self) -> Timestamp {
        self.steps.last().map(|step| step.packet_ref.time).unwrap_or_default()
    }

    pub(super) fn get_copy(&self, queue: Option<QueueId>) -> Option<&TracedCopy> {
        self.copies.binary_search_by_key(&queue, |copy| copy.queue).ok().map(|index| &self.copies[index])
    }

    pub(super) fn get_or_insert_copy(&mut self, queue: Option<QueueId>) -> &mut TracedCopy {
        let index = self.copies.binary_search_by_key(&queue, |copy| copy.queue).unwrap_or_else(|index| {
            self.copies.insert(index, TracedCopy { queue, ..TracedCopy::default() });
            index
        });
        &mut self.copies[index]
    }

    /// Removes the undelivered copies from the queues that satisfy `predicate`.
    pub(super) fn drop_pending_copies(&mut self, predicate: impl Fn(Option<QueueId>) -> bool) {
        self.copies.retain(|copy| {
            copy.is_pending = copy.is_pending && !predicate(copy.queue);
            copy.is_pending || copy.status.is_some()
        });
    }

    /// Replaces each queue with the result of `replace`. Of two copies in one queue, the later delivered one remains.
    pub(super) fn replace_queues(&mut self, replace: impl Fn(Option<QueueId>) -> Option<QueueId>) {
        for step in &mut self.steps {
            step.queue = replace(step.queue);
        }
        for copy in std::mem::take(&mut self.copies) {
            let queue = replace(copy.queue);
            let merged = self.get_or_insert_copy(queue);
            let delivery_count = merged.delivery_count + copy.delivery_count;
            if merged.status.is_none_or(|status| status.is_requeued() && copy.status.is_some()) {
                *merged = TracedCopy { queue, ..copy };
            }
            merged.delivery_count = delivery_count;
        }
    }

    /// Returns a trace without a message that has the steps and the copies of this one and of its `continuation`.
    pub fn merge_continuation(&self, continuation: &Self) -> Self {
        let mut merged = Self {
            steps: self.steps.clone(),
            omitted_step_count: self.omitted_step_count + continuation.omitted_step_count,
            delivery_count: self.delivery_count + continuation.delivery_count,
            copies: self.copies.clone(),
            is_ambiguous: self.is_ambiguous || continuation.is_ambiguous,
            request: self.request.or(continuation.request),
            ..Self::default()
        };
        // A continuation repeats the publish.
        for step in continuation.steps.iter().filter(|step| step.kind != StepKind::Published) {
            merged.push_step(step.clone());
        }
        for copy in &continuation.copies {
            let earlier = merged.get_or_insert_copy(copy.queue);
            *earlier = TracedCopy { delivery_count: earlier.delivery_count + copy.delivery_count, ..*copy };
        }
        merged
    }

    /// Returns the largest `elapsed` time among the steps whose kind satisfies `predicate`.
    pub fn get_max_elapsed(&self, predicate: impl Fn(StepKind) -> bool) -> Option<Duration> {
        let steps = self.steps.iter().filter(|step| predicate(step.kind));
        steps.filter_map(|step| step.elapsed).max().map(Nanos::to_duration)
    }

    /// Returns the outcome of the latest publish if it was not delivered, and otherwise the worst outcome of a copy.
    /// A copy that only passed through a delay queue, or that its queue has dropped, does not count.
    pub fn get_fate(&self) -> Fate {
        if let Some(TracedPublish { is_undelivered: true, failure, .. }) = self.publish {
            return failure.unwrap_or(Fate::Open);
        }
        let copies = self.copies.iter().filter(|copy| copy.is_pending || (copy.delivery_count > 0 && !copy.is_dropped));
        copies.map(TracedCopy::get_fate).reduce(Fate::max_by_precedence).unwrap_or(Fate::Open)
    }

    /// Marks the requeued copies as dropped whose queues have been purged or deleted since. `get_emptied_time` returns
    /// when that last happened to a queue.
    pub(super) fn drop_requeued_copies(&mut self, get_emptied_time: impl Fn(Option<QueueId>) -> Timestamp) {
        for copy in self.copies.iter_mut().filter(|copy| copy.status.is_some_and(CopyStatus::is_requeued)) {
            let requeue = self.steps.iter().rfind(|step| step.queue == copy.queue);
            copy.is_dropped = requeue.is_some_and(|step| step.packet_ref.time <= get_emptied_time(copy.queue));
        }
    }

    /// Returns why the trace is not finished, as far as its own state shows.
    pub(super) fn get_hold(&self) -> Option<Hold> {
        let publish_hold = self.publish.and_then(|publish| match publish {
            TracedPublish { awaits_delivery: true, .. } => Some(Hold::Pending),
            TracedPublish { awaits_confirm, .. } => awaits_confirm.then_some(Hold::Possible),
        });
        let get_copy_hold = |copy: &TracedCopy| match copy.get_fate() {
            Fate::Open if copy.is_dropped && !copy.is_pending => None,
            Fate::Open => Some(Hold::Pending),
            Fate::Rejected => self.dead_letter_hold,
            _ => None,
        };
        self.copies.iter().map(get_copy_hold).chain([publish_hold, self.reply_hold]).max().flatten()
    }
}
