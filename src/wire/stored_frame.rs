//! A frame in its wire encoding, from which the decoded frame can be restored.

use super::body::Body;
use super::error::{DecodeError, MalformedFrame};
use super::frame::{Frame, FrameContent};
use super::protocol::{FrameLocation, Protocol};
use super::v10;
use super::v091::{self, ContentHeader, MethodId};
use crate::base::{PacketRef, Side};

/// A [`Frame`] whose `payload` was copied to storage and has not been parsed again. The fields correspond to its own.
#[derive(Clone, Copy)]
pub struct StoredFrame<'a> {
    pub packet_ref: PacketRef,
    pub sender: Side,
    pub channel: u16,
    pub size: u32,
    pub location: FrameLocation,
    pub content: StoredContent<'a>,
    pub payload: &'a [u8],
}

/// The part of a [`FrameContent`] that parsing the stored payload cannot restore.
#[derive(Clone, Copy)]
pub enum StoredContent<'a> {
    ProtocolHeader(Protocol),
    /// The identifier is stored, because the numbers in the payload depend on the protocol version.
    Method(MethodId),
    Performative,
    Header,
    Body(Body<'a>),
    Heartbeat,
    Malformed(&'a MalformedFrame),
}

impl StoredFrame<'_> {
    /// Parses the payload, and calls `visit` with the frame, which borrows from this function's stack.
    #[inline(always)]
    pub fn decode<R>(&self, visit: impl FnOnce(&Frame<'_>) -> R) -> Result<R, DecodeError> {
        let Self { packet_ref, sender, channel, size, location, payload, .. } = *self;
        let (method, performative, header);
        let content = match self.content {
            StoredContent::ProtocolHeader(protocol) => FrameContent::ProtocolHeader(protocol),
            StoredContent::Method(id) => {
                method = v091::parse_method_arguments(id, payload, None)?;
                FrameContent::Method(&method)
            }
            StoredContent::Performative => {
                (performative, _) = v10::parse_performative(payload)?;
                FrameContent::Performative(&performative)
            }
            StoredContent::Header => {
                header = ContentHeader::parse(payload)?;
                FrameContent::Header(&header)
            }
            StoredContent::Body(ref body) => FrameContent::Body(body),
            StoredContent::Heartbeat => FrameContent::Heartbeat,
            StoredContent::Malformed(malformed) => FrameContent::Malformed(malformed),
        };
        Ok(visit(&Frame { packet_ref, sender, channel, size, location, content, payload }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_payload_is_an_error() {
        for content in [StoredContent::Method(MethodId::BasicAck), StoredContent::Performative, StoredContent::Header] {
            let frame = StoredFrame {
                packet_ref: PacketRef::default(),
                sender: Side::Client,
                channel: 1,
                size: 13,
                location: FrameLocation::default(),
                content,
                payload: &[],
            };
            assert!(frame.decode(|_| ()).is_err());
        }
    }
}
