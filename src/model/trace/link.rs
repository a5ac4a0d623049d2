//! The result of correlating a delivery, in its internal and its public form.

use super::log::Publication;
use super::message_trace::CopyStatus;
use super::record::RecordId;
use super::requests::RoundTrip;
use crate::base::{Nanos, PacketRef};
use crate::model::ids::{ChannelId, ChannelRef, CopyId, QueueId, TraceId};

/// The message that a delivery was correlated with, and the latencies that follow from it.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeliveryMatch {
    pub trace_id: TraceId,
    pub copy_id: Option<CopyId>,
    /// The earlier delivery of the message from the same queue.
    pub previous: Option<PreviousDelivery>,
    /// The publish that caused this delivery, unless the queue has delivered it before or it was dead-lettered.
    pub publication: Option<Publication>,
    /// The time from the publish to the first delivery. This is `None` for a delayed message.
    pub queue_wait: Option<Nanos>,
    /// This is set for a message that `x-delay` or a time to live delayed on purpose.
    pub delay: Option<MessageDelay>,
    pub round_trip: Option<RoundTrip>,
    pub sampling: Sampling,
    /// Whether the delivery was matched among identical messages by their order.
    pub is_ambiguous: bool,
    /// Whether, in addition, the queue may have held identical messages from before the capture.
    pub is_wait_ambiguous: bool,
    /// Whether the delivery disproves a `ReturnKind::Unverified` return.
    pub was_returned: bool,
    /// Two queues that the delivery shows to be one, of which at least one is anonymous: the queue of a requeued or
    /// rejected copy, and the queue that has redelivered that copy or that `x-death` names.
    pub equal_queues: Option<(QueueId, QueueId)>,
}

/// Whether `Limit::PendingMessages` affects the wait of a delivery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sampling {
    #[default]
    Exact,
    /// The delivery is in the sample, and represents this many.
    Weighted(u32),
    /// The publish may have been in the capture, but its record has been released.
    Missed,
}

impl Sampling {
    /// Returns the number of deliveries that one with a measured wait represents.
    #[inline]
    pub fn get_weight(self) -> u32 {
        if let Self::Weighted(weight) = self { weight } else { 1 }
    }
}

/// The intended and the actual delay of a delayed message.
#[derive(Clone, Copy, Debug)]
pub struct MessageDelay {
    pub requested: Nanos,
    pub observed: Nanos,
}

/// The state in which an earlier delivery left a copy.
#[derive(Clone, Copy, Debug)]
pub struct PreviousDelivery {
    /// This differs from the delivering queue if one of the two is anonymous.
    pub queue: Option<QueueId>,
    pub status: CopyStatus,
    pub is_republished: bool,
    /// Whether the message may already have been a dead letter then.
    pub is_dead_letter: bool,
    /// The channel that received the delivery, if that is still known.
    pub receiver: Option<(ChannelId, ChannelRef)>,
}

/// The earlier state that a delivery continues.
#[derive(Clone, Copy)]
pub(super) struct DeliveryLink {
    pub trace_id: TraceId,
    pub record: Option<RecordId>,
    pub cause: DeliveryCause,
    /// The packet that made the message ready for this delivery.
    pub enqueued: Option<PacketRef>,
    /// The copy that the delivery supersedes.
    pub previous_copy: Option<CopyId>,
    pub is_ambiguous: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeliveryCause {
    /// Nothing earlier of the message is known.
    Unknown,
    /// The queue delivers the copy of `DeliveryLink::record` for the first time.
    Enqueued,
    /// The queue has delivered the copy before.
    Repeated,
    DeadLettered,
}

impl DeliveryLink {
    pub fn new(trace_id: TraceId, record: Option<RecordId>, cause: DeliveryCause) -> Self {
        Self { trace_id, record, cause, enqueued: None, previous_copy: None, is_ambiguous: false }
    }
}
