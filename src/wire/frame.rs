//! A decoded frame, which borrows from the bytes of its stream.

use super::body::Body;
use super::error::MalformedFrame;
use super::protocol::{FrameFormat, FrameLocation, FrameType, Protocol};
use super::v10::{self, CompositeSpec, Performative};
use super::v091::{self, ContentHeader, Method, MethodId};
use super::value::{Field, Items};
use crate::base::{PacketRef, Side, redact};
use crate::stream::StreamRange;

/// A frame or a protocol header of any AMQP version.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    /// The packet that completes the frame.
    pub packet_ref: PacketRef,
    pub sender: Side,
    pub channel: u16,
    /// The size of the complete payload in bytes.
    pub size: u32,
    pub location: FrameLocation,
    pub content: FrameContent<'a>,
    /// The encoded payload. For a body frame this is only a prefix, and in AMQP 1.0 only the performative.
    ///
    /// It can contain credentials, so it must be redacted before it is displayed or written to a file.
    pub payload: &'a [u8],
}

/// The decoded payload of a [`Frame`].
#[derive(Clone, Copy)]
pub enum FrameContent<'a> {
    ProtocolHeader(Protocol),
    /// An AMQP 0-9-1 method.
    Method(&'a Method<'a>),
    /// An AMQP 1.0 performative.
    Performative(&'a Performative<'a>),
    /// An AMQP 0-9-1 content header.
    Header(&'a ContentHeader<'a>),
    /// An AMQP 0-9-1 content body.
    Body(&'a Body<'a>),
    /// An AMQP 0-9-1 heartbeat or an empty AMQP 1.0 frame.
    Heartbeat,
    Malformed(&'a MalformedFrame),
}

/// The identity of a frame without its content, which borrows nothing from the stream.
#[derive(Clone, Copy)]
pub struct FrameSummary {
    pub sender: Side,
    pub channel: u16,
    pub kind: FrameKind,
}

/// The variant of a [`FrameContent`], with the identifier of its method or performative.
#[derive(Clone, Copy)]
pub enum FrameKind {
    ProtocolHeader,
    Method(MethodId),
    Performative(&'static CompositeSpec),
    Header,
    Body,
    Heartbeat,
    /// The second value is the name of the method or performative, if its identifier could be parsed.
    Malformed(FrameType, Option<&'static str>),
}

impl FrameKind {
    #[inline(always)]
    pub fn get_frame_type(self) -> FrameType {
        match self {
            Self::ProtocolHeader => FrameType::ProtocolHeader,
            Self::Method(_) | Self::Performative(_) => FrameType::Method,
            Self::Header => FrameType::Header,
            Self::Body => FrameType::Body,
            Self::Heartbeat => FrameType::Heartbeat,
            Self::Malformed(frame_type, _) => frame_type,
        }
    }

    /// Returns the name of the method or performative, such as `basic.ack` or `transfer`.
    #[inline(always)]
    pub fn get_method_name(self) -> Option<&'static str> {
        match self {
            Self::Method(id) => Some(id.get_name()),
            Self::Performative(spec) => Some(spec.name),
            Self::Malformed(_, method_name) => method_name,
            _ => None,
        }
    }

    /// Returns the method name if there is one, and otherwise the name of the frame type.
    #[inline(always)]
    pub fn get_name(self) -> &'static str {
        self.get_method_name().unwrap_or_else(|| self.get_frame_type().get_name())
    }
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn to_summary(&self) -> FrameSummary {
        let kind = match self.content {
            FrameContent::ProtocolHeader(_) => FrameKind::ProtocolHeader,
            FrameContent::Method(method) => FrameKind::Method(method.get_id()),
            FrameContent::Performative(performative) => FrameKind::Performative(performative.get_spec()),
            FrameContent::Header(_) => FrameKind::Header,
            FrameContent::Body(_) => FrameKind::Body,
            FrameContent::Heartbeat => FrameKind::Heartbeat,
            FrameContent::Malformed(malformed) => FrameKind::Malformed(malformed.frame_type, malformed.method),
        };
        FrameSummary { sender: self.sender, channel: self.channel, kind }
    }

    #[inline]
    pub fn get_frame_type(&self) -> FrameType {
        self.to_summary().kind.get_frame_type()
    }

    #[inline]
    pub fn get_method_name(&self) -> Option<&'static str> {
        self.to_summary().kind.get_method_name()
    }

    #[inline]
    pub fn get_name(&self) -> &'static str {
        self.to_summary().kind.get_name()
    }

    /// Returns the stream range of the fixed-size frame header, or the complete range of a protocol header.
    pub fn get_header_range(&self) -> StreamRange {
        let FrameLocation { stream_range, format } = self.location;
        match (self.content, format) {
            (FrameContent::ProtocolHeader(_), _) => stream_range,
            (_, FrameFormat::V091) => StreamRange::with_length(stream_range.start, v091::HEADER_LENGTH),
            (_, FrameFormat::V10) => StreamRange::with_length(stream_range.start, v10::HEADER_LENGTH),
        }
    }

    /// Returns the stream range of the complete payload, of which `self.payload` is a prefix.
    pub fn get_payload_range(&self) -> StreamRange {
        let FrameLocation { stream_range, format } = self.location;
        let start = match (self.content, format) {
            (FrameContent::ProtocolHeader(_), _) => stream_range.start,
            (_, FrameFormat::V091) => self.get_header_range().end,
            // An extended header can precede the payload, but nothing follows it.
            (_, FrameFormat::V10) => stream_range.end - u64::from(self.size),
        };
        StreamRange::with_length(start, self.size as usize)
    }

    /// Returns the stream range of the message bytes that follow the performative in an AMQP 1.0 transfer frame.
    pub fn get_transfer_payload_range(&self) -> StreamRange {
        let StreamRange { start, end } = self.get_payload_range();
        StreamRange { start: start + self.payload.len() as u64, end }
    }

    /// Returns `false` if the frame certainly contains no credential, so that its fields need not be searched. This
    /// fast check covers only the methods that occur for every message.
    #[inline]
    pub fn may_contain_secrets(&self) -> bool {
        let check_names = |names: &[&[u8]]| names.iter().any(|name| redact::may_contain_secrets(name));
        match self.content {
            FrameContent::Method(&Method::BasicPublish { exchange, routing_key, .. }) => {
                check_names(&[exchange, routing_key])
            }
            FrameContent::Method(&Method::BasicDeliver { consumer_tag, exchange, routing_key, .. }) => {
                check_names(&[consumer_tag, exchange, routing_key])
            }
            FrameContent::Method(Method::BasicAck { .. }) => false,
            _ => true,
        }
    }

    /// Iterates over the fields of a method or performative, or the properties of a content header. A malformed frame
    /// has no fields, because any of its bytes could be a credential.
    #[inline]
    pub fn iter_fields(&self) -> impl Iterator<Item = Field<'a>> + use<'a> {
        let mut v091_fields = match self.content {
            FrameContent::Method(method) => Some(v091::iter_method_fields(method.get_id(), self.payload)),
            FrameContent::Header(_) => Some(v091::iter_properties(self.payload)),
            _ => None,
        };
        let is_performative = matches!(self.content, FrameContent::Performative(_));
        let mut v10_fields = if is_performative { v10::iter_performative_fields(self.payload) } else { Items::EMPTY };
        // `flatten` and `chain` would copy each field twice, which slows `frames --json` by a tenth.
        std::iter::from_fn(move || match &mut v091_fields {
            Some(v091_fields) => v091_fields.next(),
            None => v10_fields.next(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the result of [`Frame::may_contain_secrets`] for the method that `payload_parts` encode.
    fn check_method(payload_parts: &[&[u8]]) -> bool {
        let payload = &payload_parts.concat();
        let content = FrameContent::Method(&v091::parse_method(payload, None).unwrap());
        let location = FrameLocation::default();
        Frame {
            packet_ref: PacketRef::default(),
            sender: Side::Client,
            channel: 1,
            size: 0,
            location,
            content,
            payload,
        }
        .may_contain_secrets()
    }

    #[test]
    fn fast_check_detects_credential_in_every_name_of_a_message() {
        let check_publish = |exchange, routing_key| check_method(&[&[0, 60, 0, 40, 0, 0], exchange, routing_key, &[0]]);
        let check_deliver = |consumer_tag, exchange, routing_key| {
            check_method(&[&[0, 60, 0, 60], consumer_tag, &[0; 9], exchange, routing_key])
        };
        let name = &b"\x04jobs"[..];
        assert!(!check_publish(name, name));
        assert!(!check_deliver(name, name, name));
        for secret in [&b"\x07token=a"[..], b"\x08Bearer a", b"\x0ca://u:pw@h/v"] {
            assert!(check_publish(secret, name));
            assert!(check_publish(name, secret));
            assert!(check_deliver(secret, name, name));
            assert!(check_deliver(name, secret, name));
            assert!(check_deliver(name, name, secret));
        }
    }
}
