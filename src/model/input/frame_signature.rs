//! Digests a frame so that its copy on the other leg of a proxy has the same digest, however either was segmented.

use super::batch::InputBatch;
use super::entry::{ControlPayload, StreamEntry};
use super::transferred_message::TransferredMessage;
use crate::base::Side;
use crate::model::digest::compute_digest;
use crate::wire::v091::MethodId;

/// What an equal digest on two connections shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SignatureKind {
    Heartbeat,
    /// A `basic.deliver` or a `basic.get-ok`. Its tag and its names make a match by chance unlikely.
    Delivery,
    /// An AMQP 1.0 `transfer`, which is numbered. Only the message that it carries is distinctive.
    Transfer,
    /// The message that a broker's `transfer` has just completed. It is no frame of its own.
    TransferredDelivery,
    /// A frame that settles or confirms by number.
    Settlement,
    Other,
}

impl SignatureKind {
    /// Returns whether the digest covers a sequence number.
    pub fn is_numbered(self) -> bool {
        matches!(self, Self::Delivery | Self::Transfer | Self::Settlement)
    }
}

#[derive(Clone, Copy)]
pub struct FrameSignature {
    pub kind: SignatureKind,
    pub channel_number: u16,
    pub digest: u64,
}

impl FrameSignature {
    /// Returns `None` if `entry` is no method, performative, heartbeat or AMQP 1.0 delivery.
    pub fn from_entry(entry: &StreamEntry, sender: Side, batch: &InputBatch) -> Option<Self> {
        use SignatureKind::*;
        let arena = batch.get_arena();
        let (kind, channel_number, digest) = match *entry {
            StreamEntry::Publish { channel, route, .. } => {
                (Other, channel, compute_digest(arena.get_short_strings(route)))
            }
            StreamEntry::Deliver { channel, names, tag, .. } => {
                (Delivery, channel, compute_digest((arena.get_short_strings(names), tag)))
            }
            StreamEntry::Acknowledge { channel, tag, multiple, .. } => {
                (Settlement, channel, compute_digest((tag, multiple)))
            }
            StreamEntry::Transfer { channel, handle, delivery_id, .. } => {
                (delivery_id.map_or(Other, |_| Transfer), channel, compute_digest((handle, delivery_id)))
            }
            StreamEntry::Message(index) if sender == Side::Broker => {
                let TransferredMessage { transfer, properties, .. } = batch.get_transferred_message(index);
                let content = (properties.text, properties.metadata.affix_digest);
                (
                    TransferredDelivery,
                    transfer.channel,
                    compute_digest((transfer.handle, transfer.delivery_id, content)),
                )
            }
            StreamEntry::Disposition { channel, first, last, .. } => {
                (Settlement, channel, compute_digest((first, last)))
            }
            StreamEntry::ControlFrame(index) => {
                let frame = batch.get_control_frame(index);
                let (kind, payload) = match frame.payload {
                    ControlPayload::Method(MethodId::BasicGetOk, range) => (Delivery, arena.get_bytes(range)),
                    ControlPayload::Method(_, range) | ControlPayload::Performative(range) => {
                        (Other, arena.get_bytes(range))
                    }
                    ControlPayload::Heartbeat => (Heartbeat, &[][..]),
                    ControlPayload::ProtocolHeader(_) | ControlPayload::Malformed { .. } => return None,
                };
                (kind, frame.summary.channel, compute_digest((frame.summary.kind.get_name(), payload)))
            }
            _ => return None,
        };
        Some(Self { kind, channel_number, digest: compute_digest((channel_number, digest)) })
    }
}
