//! The general frame format (AMQP 0-9-1, section 4.2.3), and the check whether some bytes start with a valid frame.

use super::method_payload::{METHOD_ID_LENGTH, parse_method, parse_method_id};
use super::properties::ContentHeader;
use crate::stream::StreamRange;
use crate::wire::error::HeaderFields;
use crate::wire::frame_check::FrameCheck;
use crate::wire::protocol::{FrameFormat, FrameLocation, FrameType, Protocol};

// These are the type codes in the first byte of a frame.
pub const FRAME_METHOD: u8 = 1;
pub const FRAME_HEADER: u8 = 2;
pub const FRAME_BODY: u8 = 3;
const FRAME_HEARTBEAT: u8 = 8;

/// The last byte of every frame.
pub const FRAME_END: u8 = 0xce;
/// The length in bytes of a frame header: the type code, the channel and the payload size.
pub const HEADER_LENGTH: usize = 7;
/// The number of bytes that a frame has in addition to its payload.
pub const FRAME_OVERHEAD: usize = HEADER_LENGTH + 1;
/// The smallest `frame_max` in bytes that the specification allows.
pub const FRAME_MIN_SIZE: u32 = 4096;
/// The only valid encoding of a heartbeat.
pub const HEARTBEAT_FRAME: [u8; FRAME_OVERHEAD] = [FRAME_HEARTBEAT, 0, 0, 0, 0, 0, 0, FRAME_END];
/// The start of a content header's payload: the id of the class `basic`, and a weight of zero.
const CONTENT_HEADER_PREFIX: [u8; 4] = [0, 60, 0, 0];

/// The first [`HEADER_LENGTH`] bytes of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    pub type_code: u8,
    pub channel: u16,
    /// The size of the payload in bytes.
    pub size: u32,
}

impl FrameHeader {
    /// Parses the header at the start of `bytes` without validating it. Returns `None` if it is incomplete.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let &[type_code, channel_high, channel_low, size @ ..] = bytes.first_chunk::<HEADER_LENGTH>()?;
        Some(Self {
            type_code,
            channel: u16::from_be_bytes([channel_high, channel_low]),
            size: u32::from_be_bytes(size),
        })
    }

    /// Returns the location of the frame that has this header and starts at the stream offset `start`.
    #[inline]
    pub(super) fn get_location(self, start: u64) -> FrameLocation {
        let end = start + u64::from(self.size) + FRAME_OVERHEAD as u64;
        FrameLocation { stream_range: StreamRange { start, end }, format: FrameFormat::V091 }
    }

    pub(super) fn to_fields(self) -> HeaderFields {
        HeaderFields { type_code: self.type_code, channel: self.channel, size: self.size }
    }
}

/// Returns the frame type that `type_code` denotes, or `None` if the code is unknown.
#[inline]
pub fn parse_frame_type(type_code: u8) -> Option<FrameType> {
    match type_code {
        FRAME_METHOD => Some(FrameType::Method),
        FRAME_HEADER => Some(FrameType::Header),
        FRAME_BODY => Some(FrameType::Body),
        FRAME_HEARTBEAT => Some(FrameType::Heartbeat),
        _ => None,
    }
}

/// Checks whether a valid frame of `version` starts at the beginning of `bytes`, for resynchronization.
pub fn check_frame(bytes: &[u8], version: Option<Protocol>) -> FrameCheck {
    let Some(header) = FrameHeader::parse(bytes) else {
        return match bytes.first() {
            Some(&(FRAME_METHOD | FRAME_HEADER)) | None => FrameCheck::Partial { is_distinctive: true },
            Some(&(FRAME_BODY | FRAME_HEARTBEAT)) => FrameCheck::Partial { is_distinctive: false },
            Some(_) => FrameCheck::Invalid,
        };
    };
    let frame_type = parse_frame_type(header.type_code);
    let remaining = &bytes[HEADER_LENGTH..];
    let is_plausible = match frame_type {
        Some(FrameType::Method) => remaining.len() < METHOD_ID_LENGTH || parse_method_id(remaining, version).is_ok(),
        Some(FrameType::Header) => {
            header.channel != 0 && remaining.first_chunk().is_none_or(|prefix| *prefix == CONTENT_HEADER_PREFIX)
        }
        Some(FrameType::Body) => header.channel != 0,
        Some(FrameType::Heartbeat) => header.channel == 0 && header.size == 0,
        _ => false,
    };
    if !is_plausible || header.size > FrameCheck::MAX_FRAME_SIZE {
        return FrameCheck::Invalid;
    }

    let is_distinctive = matches!(frame_type, Some(FrameType::Method | FrameType::Header));
    let Some((payload, &[last_byte, ..])) = remaining.split_at_checked(header.size as usize) else {
        return FrameCheck::Partial { is_distinctive };
    };
    let is_valid = last_byte == FRAME_END
        && match frame_type {
            _ if payload.len() > FrameCheck::MAX_PARSED_SIZE => true,
            Some(FrameType::Method) => parse_method(payload, version).is_ok(),
            Some(FrameType::Header) => ContentHeader::parse(payload).is_ok(),
            _ => true,
        };
    if is_valid {
        FrameCheck::Complete { length: payload.len() + FRAME_OVERHEAD, is_distinctive }
    } else {
        FrameCheck::Invalid
    }
}
