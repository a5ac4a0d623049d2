//! Deliveries and the frames that settle them, independent of the protocol version.

use super::frame_ref::{ChannelCounters, FrameRef};
use super::ids::{ConsumerId, CopyId, TraceId};
use super::method::{AmqpMethod, PerformativeId};
use crate::base::PacketRef;
use crate::wire::v091::MethodId;

/// One message that the broker has sent to a consumer.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    /// The delivery tag, or in AMQP 1.0 the delivery id widened to 64 bits.
    pub tag: u64,
    pub packet_ref: PacketRef,
    /// This is null if the consumer table is full.
    pub consumer: ConsumerId,
    /// This is null until the content of the message is complete.
    pub trace: TraceId,
    /// The state of the delivered copy in the `TraceStore`, if it has one.
    pub copy: Option<CopyId>,
}

/// The effect of a settlement on a message.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(rename = "Outcome")]
pub enum SettlementOutcome {
    Acked,
    Requeued,
    /// The message was nacked or rejected without requeue.
    Rejected,
}

impl SettlementOutcome {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The methods and performatives that settle deliveries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettlementMethod {
    Ack,
    Nack,
    Reject,
    Disposition,
}

impl SettlementMethod {
    pub fn get_name(self) -> &'static str {
        AmqpMethod::from(self).get_name()
    }
}

impl From<SettlementMethod> for AmqpMethod {
    fn from(method: SettlementMethod) -> Self {
        match method {
            SettlementMethod::Ack => MethodId::BasicAck.into(),
            SettlementMethod::Nack => MethodId::BasicNack.into(),
            SettlementMethod::Reject => MethodId::BasicReject.into(),
            SettlementMethod::Disposition => PerformativeId::Disposition.into(),
        }
    }
}

/// One frame that settles one or more deliveries.
#[derive(Clone, Copy, Debug)]
pub struct Settlement {
    pub packet_ref: PacketRef,
    pub method: SettlementMethod,
    /// The highest tag that the frame settles. With `multiple`, zero means all outstanding tags in AMQP 0-9-1.
    pub tag: u64,
    pub multiple: bool,
    pub outcome: SettlementOutcome,
    /// The counts of the channel when the frame was sent.
    pub counters: ChannelCounters,
}

impl Settlement {
    pub fn to_frame_ref(&self) -> FrameRef {
        let detail = format!("tag {}{}", self.tag, if self.multiple { ", multiple" } else { "" });
        FrameRef { counters: self.counters, tag: Some(self.tag), ..FrameRef::new(self.packet_ref, self.method, detail) }
    }
}
