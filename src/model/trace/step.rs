//! The steps of a message trace.

use crate::base::{Name, Nanos, PacketRef};
use crate::model::ids::{ChannelRef, QueueId};
use crate::model::message_metadata::XDeathEntry;
use crate::model::settlement::SettlementOutcome;

// The type of a step. Doc comments on this type are published in the JSON schema.
/// The type of an event in a message trace.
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
pub enum StepKind {
    Published,
    /// A client that had received the message published it again, to retry or to forward it.
    Republished,
    Confirmed,
    Nacked,
    Returned,
    /// The message was sent on a channel that the broker was closing.
    Discarded,
    RolledBack,
    Delivered,
    Redelivered,
    Acked,
    Requeued,
    Rejected,
    /// The channel ended while the delivery was unsettled.
    Abandoned,
    DeadLettered,
    Replied,
    /// The reply reached the caller.
    Answered,
}

impl StepKind {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub fn get_name(self) -> &'static str {
        self.into()
    }

    /// Returns whether the client, and not the broker, causes a step of this kind.
    pub fn is_sent_by_client(self) -> bool {
        use StepKind::*;
        matches!(self, Published | Republished | RolledBack | Acked | Requeued | Rejected | Abandoned | Replied)
    }

    pub fn is_delivery(self) -> bool {
        matches!(self, Self::Delivered | Self::Redelivered)
    }
}

impl From<SettlementOutcome> for StepKind {
    fn from(outcome: SettlementOutcome) -> Self {
        match outcome {
            SettlementOutcome::Acked => Self::Acked,
            SettlementOutcome::Requeued => Self::Requeued,
            SettlementOutcome::Rejected => Self::Rejected,
        }
    }
}

/// Distinguishes the methods that can cause the same [`StepKind`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum MethodKind {
    /// The usual AMQP 0-9-1 method: `basic.publish`, `basic.deliver`, `basic.ack`, `basic.nack` or `basic.return`.
    #[default]
    Basic,
    /// `basic.get-ok` instead of `basic.deliver`.
    Get,
    /// `basic.reject` instead of `basic.nack`.
    Reject,
    /// An AMQP 1.0 `transfer` or `disposition`.
    V10,
}

/// One event in the history of a message.
#[derive(Clone, Debug)]
pub struct Step {
    pub kind: StepKind,
    pub method_kind: MethodKind,
    pub packet_ref: PacketRef,
    pub channel_ref: ChannelRef,
    pub queue: Option<QueueId>,
    /// Depending on `kind`, a delivery tag, a confirm number, the `x-death` count or the `sequential_id` of the reply.
    pub number: u64,
    /// The time since the step that caused this one, such as the delivery for an ack.
    pub elapsed: Option<Nanos>,
    pub detail: Option<Box<StepDetail>>,
}

impl Step {
    /// Returns the delivery tag or the confirm number, if the step has one.
    pub fn get_tag(&self) -> Option<u64> {
        use StepKind::*;
        match self.kind {
            Delivered | Redelivered | Acked | Requeued | Rejected | Abandoned => Some(self.number),
            Published | Republished | Confirmed | Nacked => Some(self.number).filter(|&number| number > 0),
            _ => None,
        }
    }

    /// Returns the name of the method that carried the step, or `None` if the step is inferred.
    pub fn get_method_name(&self) -> Option<&'static str> {
        use StepKind::*;
        Some(match (self.kind, self.method_kind) {
            (Discarded | RolledBack | Abandoned | DeadLettered, _) => return None,
            (Published | Republished | Replied | Delivered | Redelivered | Answered, MethodKind::V10) => "transfer",
            (_, MethodKind::V10) => "disposition",
            (_, MethodKind::Get) => "basic.get-ok",
            (_, MethodKind::Reject) => "basic.reject",
            (Published | Republished | Replied, _) => "basic.publish",
            (Delivered | Redelivered | Answered, _) => "basic.deliver",
            (Confirmed | Acked, _) => "basic.ack",
            (Nacked | Requeued | Rejected, _) => "basic.nack",
            (Returned, _) => "basic.return",
        })
    }
}

/// Data that few steps have. It is boxed to keep [`Step`] small.
#[derive(Clone, Debug)]
pub enum StepDetail {
    /// The destination of a `Republished` step.
    Route { exchange: Name, routing_key: Name },
    /// The entry from which a `DeadLettered` step is inferred.
    DeadLetter(XDeathEntry),
}
