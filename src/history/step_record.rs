//! The stored form of the steps of a message trace. The module's two functions are for `#[serde(with)]`.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use slotmap::{Key, KeyData};

use super::codec;
use super::redacted::RedactedText;
use crate::base::{Name, PacketRef};
use crate::model::trace::{MethodKind, Step, StepDetail, StepKind};
use crate::model::{ChannelRef, ClientId, XDeathEntry};

pub fn serialize<S: Serializer>(steps: &[Step], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(steps.iter().map(StepRecord::from_step))
}

pub fn deserialize<'de, 'a, D: Deserializer<'de>>(deserializer: D) -> Result<Cow<'a, [Step]>, D::Error> {
    let records = Vec::<StepRecord<'de>>::deserialize(deserializer)?;
    Ok(records.into_iter().map(StepRecord::into_step).collect())
}

#[derive(Serialize, Deserialize)]
struct StepRecord<'a> {
    kind: StepKind,
    method_kind: MethodKind,
    #[serde(with = "codec::packet_ref")]
    packet_ref: PacketRef,
    connection_id: u64,
    channel: u16,
    client: ClientId,
    /// The slot map key of the queue in the model.
    queue_key: Option<u64>,
    number: u64,
    elapsed_nanos: Option<u64>,
    #[serde(borrow)]
    detail: Option<DetailRecord<'a>>,
}

impl<'a> StepRecord<'a> {
    #[inline]
    fn from_step(step: &'a Step) -> Self {
        Self {
            kind: step.kind,
            method_kind: step.method_kind,
            packet_ref: step.packet_ref,
            connection_id: step.channel_ref.connection_id,
            channel: step.channel_ref.channel,
            client: step.channel_ref.client,
            queue_key: step.queue.map(|queue_id| queue_id.data().as_ffi()),
            number: step.number,
            elapsed_nanos: step.elapsed.map(|elapsed| elapsed.get()),
            detail: step.detail.as_deref().map(DetailRecord::from_detail),
        }
    }

    fn into_step(self) -> Step {
        Step {
            kind: self.kind,
            method_kind: self.method_kind,
            packet_ref: self.packet_ref,
            channel_ref: ChannelRef { connection_id: self.connection_id, channel: self.channel, client: self.client },
            queue: self.queue_key.map(|key| KeyData::from_ffi(key).into()),
            number: self.number,
            elapsed: self.elapsed_nanos.map(|nanos| Duration::from_nanos(nanos).into()),
            detail: self.detail.map(|detail| Box::new(detail.into_detail())),
        }
    }
}

/// The part of a [`StepDetail`] that is displayed or filtered on.
#[derive(Serialize, Deserialize)]
enum DetailRecord<'a> {
    Route {
        #[serde(borrow)]
        exchange: RedactedText<'a>,
        routing_key: RedactedText<'a>,
    },
    DeadLetter {
        queue: RedactedText<'a>,
        reason: RedactedText<'a>,
    },
}

impl<'a> DetailRecord<'a> {
    fn from_detail(detail: &'a StepDetail) -> Self {
        match detail {
            StepDetail::Route { exchange, routing_key } => {
                Self::Route { exchange: RedactedText(exchange), routing_key: RedactedText(routing_key) }
            }
            StepDetail::DeadLetter(entry) => {
                Self::DeadLetter { queue: RedactedText(&entry.queue), reason: RedactedText(&entry.reason) }
            }
        }
    }

    fn into_detail(self) -> StepDetail {
        match self {
            Self::Route { exchange, routing_key } => {
                StepDetail::Route { exchange: exchange.0.into(), routing_key: routing_key.0.into() }
            }
            Self::DeadLetter { queue, reason } => StepDetail::DeadLetter(XDeathEntry {
                queue: queue.0.into(),
                reason: reason.0.into(),
                count: 0,
                exchange: Name::default(),
                routing_key: Name::default(),
                expiration: None,
            }),
        }
    }
}
