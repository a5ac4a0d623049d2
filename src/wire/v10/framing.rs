//! The frame layout (AMQP 1.0, section 2.3.1), and the check whether some bytes start with a valid frame.

use super::composites::Performative;
use super::encoding::ValueLayout;
use super::performative::{find_performative_spec, parse_performative};
use crate::stream::StreamRange;
use crate::wire::error::{DecodeError, FramingError, HeaderFields};
use crate::wire::frame_check::FrameCheck;
use crate::wire::protocol::{FrameFormat, FrameLocation};

/// The length in bytes of the fixed frame header: the size, the data offset, the type code and the channel.
pub const HEADER_LENGTH: usize = 8;
/// The index of the data offset in the frame header.
pub const DATA_OFFSET_INDEX: usize = 4;
/// The data offset of a frame without an extended header, which is what implementations send in practice.
pub const MIN_DATA_OFFSET: u8 = 2;
/// The data offset counts words of this many bytes.
const DATA_OFFSET_UNIT: usize = 4;
/// The type code of a SASL frame. The only other valid code is 0, for an AMQP frame.
pub const SASL_FRAME_TYPE: u8 = 1;
/// A frame without a body on channel 0, which serves as a heartbeat.
pub const EMPTY_FRAME: [u8; HEADER_LENGTH] = [0, 0, 0, HEADER_LENGTH as u8, MIN_DATA_OFFSET, 0, 0, 0];

/// The first [`HEADER_LENGTH`] bytes of a frame.
#[derive(Clone, Copy)]
pub struct FrameHeader {
    /// The size of the complete frame in bytes.
    pub size: usize,
    /// The index in the frame at which its body starts.
    pub body_offset: usize,
    type_code: u8,
    pub channel: u16,
}

impl FrameHeader {
    /// Parses the header at the start of `bytes` without validating it. Returns `None` if it is incomplete.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let &[size @ .., data_offset, type_code, channel_high, channel_low] = bytes.first_chunk::<HEADER_LENGTH>()?;
        // A SASL frame leaves the two channel bytes undefined.
        let channel = if type_code == SASL_FRAME_TYPE { 0 } else { u16::from_be_bytes([channel_high, channel_low]) };
        let body_offset = usize::from(data_offset) * DATA_OFFSET_UNIT;
        Some(Self { size: u32::from_be_bytes(size) as usize, body_offset, type_code, channel })
    }

    /// Validates the header. `frame_max` is the maximum frame size in bytes, or zero if there is none.
    #[inline]
    pub fn find_framing_error(self, frame_max: u32) -> Option<FramingError> {
        let fields = HeaderFields { type_code: self.type_code, channel: self.channel, size: self.size as u32 };
        if self.type_code > SASL_FRAME_TYPE {
            Some(FramingError::UnknownType(fields))
        } else if !(HEADER_LENGTH..=self.size).contains(&self.body_offset) {
            Some(FramingError::InvalidDataOffset(fields))
        } else {
            (fields.size > frame_max && frame_max != 0).then_some(FramingError::Oversized(fields))
        }
    }
}

/// Returns the location of a frame of `length` bytes that starts at the stream offset `start`.
#[inline]
pub fn get_frame_location(start: u64, length: usize) -> FrameLocation {
    FrameLocation { stream_range: StreamRange::with_length(start, length), format: FrameFormat::V10 }
}

/// Checks whether a valid frame without an extended header starts at the beginning of `bytes`, for resynchronization.
pub fn check_frame(bytes: &[u8]) -> FrameCheck {
    let Some(header) = FrameHeader::parse(bytes) else {
        let is_plausible = bytes.first() == Some(&0)
            && bytes.get(DATA_OFFSET_INDEX).is_none_or(|&data_offset| data_offset == MIN_DATA_OFFSET);
        return if is_plausible { FrameCheck::Partial { is_distinctive: true } } else { FrameCheck::Invalid };
    };
    if header.body_offset != HEADER_LENGTH || header.find_framing_error(FrameCheck::MAX_FRAME_SIZE).is_some() {
        return FrameCheck::Invalid;
    }
    let length = header.size;
    if length == HEADER_LENGTH {
        return FrameCheck::Complete { length, is_distinctive: false };
    }
    let body = &bytes[HEADER_LENGTH..length.min(bytes.len())];
    if bytes.len() < length {
        let is_plausible =
            body.is_empty() || matches!(find_performative_spec(body), Ok(_) | Err(DecodeError::Truncated));
        return if is_plausible { FrameCheck::Partial { is_distinctive: true } } else { FrameCheck::Invalid };
    }
    let is_valid = match ValueLayout::parse(body).map(ValueLayout::get_total_length) {
        Ok(performative_length) if performative_length > FrameCheck::MAX_PARSED_SIZE => {
            performative_length <= body.len() && find_performative_spec(body).is_ok()
        }
        // Only a transfer can be followed by a payload.
        _ => matches!(parse_performative(body), Ok((Performative::Transfer(_), _) | (_, []))),
    };
    if is_valid { FrameCheck::Complete { length, is_distinctive: true } } else { FrameCheck::Invalid }
}
