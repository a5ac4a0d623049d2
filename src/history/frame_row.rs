//! The stored form of a frame or a transport event.

use serde::{Deserialize, Serialize};

use super::body::BodyRecord;
use super::codec;
use super::redacted::{RedactedBytes, RedactedText};
use crate::base::{PacketRef, Side};
use crate::model::{ClientId, Connection};
use crate::render::frames::format_frame_summary;
use crate::wire::{Body, Frame, FrameLocation, FrameType, Protocol, StoredContent, StoredFrame, v091};

/// The content type of a row, which determines how its payload is decoded.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RowKind {
    ProtocolHeader,
    Method,
    /// A method of AMQP 0-8, which assigns different ids to some methods.
    Amqp08Method,
    Performative,
    Header,
    Body,
    Heartbeat,
    /// A frame that did not parse. Its payload is not stored, since credentials cannot be located in it.
    Malformed,
    /// The orderly end of a direction, which unlike the other transport events indicates no fault.
    TcpFin,
    /// Another event that is not a frame, such as a TCP reset, a gap or a zero window.
    TransportEvent,
}

/// The fields that frames and transport events have in common.
#[derive(Serialize, Deserialize)]
pub struct RowHeader<'a> {
    #[serde(with = "codec::packet_ref")]
    pub packet_ref: PacketRef,
    /// The sequential id of the connection.
    pub connection_id: u64,
    pub sender: Side,
    /// The channel number, or 0 for a transport event.
    pub channel: u16,
    pub kind: RowKind,
    /// The method name, or else the frame type or the name of the transport event.
    pub name: &'a str,
    /// The summary of a row for which it cannot be derived from the payload. It is empty for other rows.
    pub description: &'a str,
}

/// The part of a connection's identity that its handshake had revealed when a row was recorded.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct KnownIdentity {
    pub client: ClientId,
    pub has_name: bool,
    pub has_library: bool,
    pub has_user: bool,
    pub has_vhost: bool,
}

impl KnownIdentity {
    #[inline]
    fn from_connection(connection: &Connection) -> Self {
        let identity = &connection.identity;
        Self {
            client: connection.client,
            has_name: identity.name.is_some(),
            has_library: identity.library.is_some(),
            has_user: identity.user.is_some(),
            has_vhost: identity.vhost.is_some(),
        }
    }
}

/// The location of the properties of the message that a frame refers to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum PropertySource {
    /// The frame is a content header, or it precedes the properties.
    None,
    /// The frame completes an AMQP 1.0 message, whose properties are in [`FrameRow::sections`].
    Sections,
    /// The frame is a content body, and the content header is `distance` rows earlier.
    HeaderRow { distance: u64 },
    /// The frame settles or confirms the message [`FrameRow::message_id`].
    Trace,
}

/// The model's metadata for the message that a frame refers to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct MessageSummary<'a> {
    #[serde(borrow)]
    pub exchange: RedactedText<'a>,
    pub routing_key: RedactedText<'a>,
    pub is_redelivered: bool,
    pub property_source: PropertySource,
}

/// A frame with what the model knew about it when it was decoded, or a transport event.
#[derive(Serialize, Deserialize)]
pub struct FrameRow<'a> {
    #[serde(borrow)]
    pub header: RowHeader<'a>,
    pub(super) identity: KnownIdentity,
    /// The frame type, or `None` for a transport event.
    pub frame_type: Option<FrameType>,
    /// The size of the payload on the wire, in bytes.
    pub size: u32,
    pub is_v10: bool,
    /// The delivery tag or confirm number.
    pub tag: Option<u64>,
    /// The sequential id of the message. Of the frames that carry a message, only the last one has it.
    pub message_id: Option<u64>,
    /// Whether the frame carries part of a message.
    pub is_content: bool,
    pub(super) queue_name: Option<RedactedText<'a>>,
    pub(super) consumer_tag: Option<RedactedText<'a>>,
    pub(super) message: Option<MessageSummary<'a>>,
    pub body: Option<BodyRecord<'a>>,
    /// The payload, which is empty for a content body. It and `sections` are written by [`RedactedBytes::append_to`]
    /// after the other fields, so they must stay last.
    #[serde(skip_serializing)]
    pub payload: RedactedBytes<'a>,
    /// The sections other than the body of the AMQP 1.0 message that this transfer completes.
    #[serde(skip_serializing)]
    pub sections: RedactedBytes<'a>,
}

impl<'a> FrameRow<'a> {
    /// Creates a row of `connection` that has no fields besides `header`.
    #[inline]
    pub(super) fn new(header: RowHeader<'a>, connection: &Connection) -> Self {
        Self {
            header,
            identity: KnownIdentity::from_connection(connection),
            frame_type: None,
            size: 0,
            is_v10: false,
            tag: None,
            message_id: None,
            is_content: false,
            queue_name: None,
            consumer_tag: None,
            message: None,
            body: None,
            payload: RedactedBytes::default(),
            sections: RedactedBytes::default(),
        }
    }

    /// Parses the stored payload and returns the result of `inspect` on the frame, whose body is always empty. Returns
    /// `None` for a protocol header, a malformed frame, a transport event, or a payload that was too large to store.
    pub fn decode<R>(&self, inspect: impl FnOnce(&Frame<'_>) -> R) -> Option<R> {
        let RowHeader { packet_ref, sender, channel, kind, .. } = self.header;
        let payload = self.payload.bytes;
        let content = match kind {
            RowKind::Method => StoredContent::Method(v091::parse_method_id(payload, None).ok()?),
            RowKind::Amqp08Method => {
                StoredContent::Method(v091::parse_method_id(payload, Some(Protocol::Amqp08)).ok()?)
            }
            RowKind::Performative => StoredContent::Performative,
            RowKind::Header => StoredContent::Header,
            RowKind::Body => StoredContent::Body(Body { size: self.size, ..Body::from_bytes(&[]) }),
            RowKind::Heartbeat => StoredContent::Heartbeat,
            RowKind::ProtocolHeader | RowKind::Malformed | RowKind::TcpFin | RowKind::TransportEvent => return None,
        };
        // The history does not store stream offsets.
        let location = FrameLocation::default();
        StoredFrame { packet_ref, sender, channel, size: self.size, location, content, payload }.decode(inspect).ok()
    }

    /// Returns the one-line summary of the row's fields, as `amqpscope frames` prints it.
    pub fn format_summary(&self) -> String {
        match self.header.description {
            "" => self.decode(|frame| format_frame_summary(frame).to_string()).unwrap_or_default(),
            description => description.into(),
        }
    }
}
