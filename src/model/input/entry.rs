//! The entries of an input batch, and the larger records to which they refer by index.

use std::num::NonZeroU32;

use crate::base::{Limit, PacketRef, Side, Timestamp};
use crate::capture::{DissectionError, SourceEvent};
use crate::model::settlement::{SettlementMethod, SettlementOutcome};
use crate::stream::{GapCause, TransportEvent};
use crate::tls::TlsEvent;
use crate::wire::v091::MethodId;
use crate::wire::{
    ByteRange, ConnectionInfo, FrameSummary, FramingError, MalformedFrame, Protocol, SkippedFlow, StoredBody,
    StoredEventId, StoredShortStrings,
};

/// The number of a connection in batches. It is reused after the connection has been released.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ConnectionSlot(pub(super) u32);

impl ConnectionSlot {
    #[inline]
    pub(crate) fn to_index(self) -> usize {
        self.0 as usize
    }
}

/// The connection, direction and packet to which stream entries belong.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Origin {
    pub slot: ConnectionSlot,
    pub sender: Side,
    pub packet_ref: PacketRef,
}

/// The position of a message's properties in its batch. It counts from 1, so that an `Option` of it takes 4 bytes.
#[derive(Clone, Copy)]
pub struct PropertiesId(NonZeroU32);

impl PropertiesId {
    #[inline]
    pub(super) fn from_index(index: u32) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index))
    }

    #[inline]
    pub(super) fn to_index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// One step of a batch. A `u32` field is an index into the batch's list of the corresponding records.
#[derive(Clone, Copy)]
pub enum Entry {
    /// A packet of any protocol. The entries that it causes follow.
    Packet(PacketRef),
    /// Sets the origin of the `Stream` and `Observed` entries that follow.
    SetOrigin(Origin),
    /// A segment with payload. It also sets the origin.
    Data {
        origin: Origin,
        /// Whether the entry replaces the `Packet` entry of its packet.
        starts_packet: bool,
        byte_count: u32,
    },
    /// A TCP acknowledgement without payload. It also sets the origin.
    BareAck {
        origin: Origin,
        starts_packet: bool,
    },
    Stream(StreamEntry),
    /// The observers' copy of a frame or decoder event. It follows the entry that applies it to the model.
    Observed {
        event: StoredEventId,
        /// The AMQP 1.0 message that the frame completes.
        message: Option<StoredEventId>,
    },
    /// The index of a [`ControlEvent`] in the batch.
    Control(u32),
}

// Every entry is copied from one core to the other, so two of them must fit in a cache line.
const _: () = assert!(size_of::<Entry>() <= 32);

/// A frame or event in one direction of a connection.
#[derive(Clone, Copy)]
pub enum StreamEntry {
    /// A `basic.publish`.
    Publish {
        channel: u16,
        /// The exchange and the routing key.
        route: StoredShortStrings<2>,
        is_mandatory: bool,
        /// In the compact form, the properties and body fingerprint of the two content frames that followed. Those
        /// frames then have no entries.
        content: Option<PropertiesId>,
    },
    /// A `basic.deliver`.
    Deliver {
        channel: u16,
        /// The consumer tag, the exchange and the routing key.
        names: StoredShortStrings<3>,
        tag: u64,
        is_redelivered: bool,
        /// The content in the compact form, as in `Publish`.
        content: Option<PropertiesId>,
    },
    /// A `basic.ack`, `basic.nack` or `basic.reject`.
    Acknowledge { channel: u16, method: SettlementMethod, tag: u64, multiple: bool, outcome: SettlementOutcome },
    /// A content header frame.
    Header { channel: u16, payload_size: u32, properties: PropertiesId, user_id: Option<ByteRange> },
    /// A content body frame.
    Body { channel: u16, body: StoredBody },
    /// A `transfer`. `is_last` is true if it completes or aborts its delivery.
    Transfer { channel: u16, handle: u32, delivery_id: Option<u32>, is_last: bool },
    /// The AMQP 1.0 message that the preceding `transfer` completed.
    Message(u32),
    /// A `disposition`. `outcome` is `None` if it ends no delivery.
    Disposition { channel: u16, first: u32, last: u32, outcome: Option<DispositionOutcome<ByteRange>> },
    /// The index of a [`ControlFrame`] in the batch.
    ControlFrame(u32),
    /// The index of a [`ConnectionEvent`] in the batch.
    ConnectionEvent(u32),
}

/// The outcome with which the receiver of an AMQP 1.0 link has ended deliveries.
#[derive(Clone, Copy)]
pub enum DispositionOutcome<ErrorText> {
    Accepted,
    /// The outcome `released` or `modified`.
    Released {
        is_undeliverable: bool,
    },
    /// The text describes the error, and is empty if there is none.
    Rejected(ErrorText),
}

impl<ErrorText> DispositionOutcome<ErrorText> {
    #[inline(always)]
    pub fn map_error<Mapped>(self, convert: impl FnOnce(ErrorText) -> Mapped) -> DispositionOutcome<Mapped> {
        match self {
            Self::Accepted => DispositionOutcome::Accepted,
            Self::Released { is_undeliverable } => DispositionOutcome::Released { is_undeliverable },
            Self::Rejected(text) => DispositionOutcome::Rejected(convert(text)),
        }
    }
}

/// A frame that has no [`StreamEntry`] of its own. It is never a well-formed content header or body.
pub struct ControlFrame {
    pub summary: FrameSummary,
    pub payload: ControlPayload,
}

/// The content of a [`ControlFrame`]. A byte range holds the encoded payload, which may contain credentials.
pub enum ControlPayload {
    ProtocolHeader(Protocol),
    Method(MethodId, ByteRange),
    Performative(ByteRange),
    Heartbeat,
    /// `size` is that of the payload, in bytes. The box keeps this rare variant from enlarging every control frame.
    Malformed {
        malformed: Box<MalformedFrame>,
        size: u32,
    },
}

/// The owned form of the decoder events that are neither frames nor segments. `DecoderEvent` documents each of them.
pub enum ConnectionEvent {
    ProtocolDetected(Protocol),
    Tls(TlsEvent),
    Transport(TransportEvent),
    Gap { length: u32, cause: GapCause },
    SyncChanged { is_synchronized: bool },
    FramingError { error: FramingError, is_certain: bool },
    RolesSwapped,
}

/// An event that is not part of the traffic of a connection.
pub enum ControlEvent {
    /// A new connection occupies the slot.
    Connected(ConnectionSlot, ConnectionInfo),
    /// The connection in the slot can receive no more entries.
    Released(ConnectionSlot),
    /// A SYN to an AMQP port was answered with the RST in this packet.
    Refused(ConnectionInfo, PacketRef),
    /// A limit was reached in this packet, or in the latest packet if none is given.
    LimitReached(Limit, Option<PacketRef>),
    Source(SourceEvent),
    PacketSkipped(DissectionError),
    FlowSkipped(SkippedFlow),
    /// In a live capture, every packet before this time has been written.
    Clock(Timestamp),
    /// The input has ended and every connection has been released.
    Finished,
}
