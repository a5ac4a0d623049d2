//! Selects the bytes that an extract retains of a frame that was not decoded, because it is malformed or only partly
//! captured.
//!
//! The content of such a frame could be anything, so it becomes fill bytes. Only the bytes that identify the frame are
//! copied. An analysis of the extract then fails on the same frame, and still finds the frames after it.

use super::stream_buffer::StreamBuffer;
use super::streams::{FILL_BYTE, ScrubbedStreams};
use crate::wire::v10::format_code::{DESCRIBED, LIST32, SMALL_ULONG};
use crate::wire::v091::{self, METHOD_ID_LENGTH};
use crate::wire::{FrameFormat, FrameLocation, FrameType, MalformedFrame, v10};

/// The length of the class id, the weight and the body size at the start of a content header (AMQP 0-9-1 §4.2.6.1).
const CONTENT_HEADER_PREFIX_LENGTH: usize = 12;
/// An upper bound on the length of a method's ids and of its arguments, if they are all zero or empty.
const MAX_ZEROED_METHOD_LENGTH: usize = 64;
/// The first byte of the size of an AMQP 1.0 frame of 512 MiB, which is RabbitMQ's largest message.
const MAX_SIZE_HIGH_BYTE: u8 = 0x20;
/// The AMQP 1.0 constructor of a described value whose descriptor is a one-byte `ulong`.
const SMALL_DESCRIPTOR_PREFIX: [u8; 2] = [DESCRIBED, SMALL_ULONG];

/// Copies the bytes that identify the undecoded frame at `location` from `buffer` to `streams`.
pub fn copy_frame_identity(location: FrameLocation, buffer: &StreamBuffer, streams: &mut ScrubbedStreams) {
    match location.format {
        FrameFormat::V091 => copy_v091_identity(location, buffer, streams),
        FrameFormat::V10 => copy_v10_identity(location, buffer, streams),
    }
}

/// Copies the frame header, the method id or the body size, and the end marker.
fn copy_v091_identity(location: FrameLocation, buffer: &StreamBuffer, streams: &mut ScrubbedStreams) {
    let range = location.stream_range;
    let bytes = buffer.get_available(range);
    let length = match bytes.first().copied().and_then(v091::parse_frame_type) {
        Some(FrameType::Method) => v091::HEADER_LENGTH + METHOD_ID_LENGTH,
        Some(FrameType::Header) => v091::HEADER_LENGTH + CONTENT_HEADER_PREFIX_LENGTH,
        Some(_) => v091::HEADER_LENGTH,
        // After an unknown frame type, even the rest of the header may be application data.
        None => 1,
    };
    streams.write_bytes(buffer.get_position(range.start), &bytes[..length.min(bytes.len())]);
    copy_end_marker_before(range.end, buffer, streams);
}

/// Copies the byte before `offset` if it is an AMQP 0-9-1 end marker.
pub fn copy_end_marker_before(offset: u64, buffer: &StreamBuffer, streams: &mut ScrubbedStreams) {
    if let Some(marker_offset) = offset.checked_sub(1)
        && buffer.get_byte(marker_offset) == Some(v091::FRAME_END)
    {
        streams.write_bytes(buffer.get_position(marker_offset), &[v091::FRAME_END]);
    }
}

/// Copies the frame header (AMQP 1.0 §2.3.1) and the performative's descriptor, unless the header is implausible.
fn copy_v10_identity(location: FrameLocation, buffer: &StreamBuffer, streams: &mut ScrubbedStreams) {
    let start = location.stream_range.start;
    let bytes = buffer.get_available(location.stream_range);
    let (header, body) = bytes.split_at(bytes.len().min(v10::HEADER_LENGTH));
    let is_plausible = header.first().is_some_and(|&size_high_byte| size_high_byte < MAX_SIZE_HIGH_BYTE)
        && header.get(v10::DATA_OFFSET_INDEX).is_none_or(|&data_offset| data_offset >= v10::MIN_DATA_OFFSET)
        && header.get(v10::DATA_OFFSET_INDEX + 1).is_none_or(|&frame_type| frame_type <= v10::SASL_FRAME_TYPE);
    if !is_plausible {
        return;
    }
    streams.write_bytes(buffer.get_position(start), header);
    if let Some([descriptor_code, ..]) = body.strip_prefix(&SMALL_DESCRIPTOR_PREFIX) {
        // The size of this list consists of fill bytes, so it exceeds the frame and the performative cannot be decoded.
        let body_position = buffer.get_position(start + v10::HEADER_LENGTH as u64);
        streams.write_bytes(body_position, &[DESCRIBED, SMALL_ULONG, *descriptor_code, LIST32]);
    }
}

/// Zeroes the valid arguments of a malformed AMQP 0-9-1 method, so that the fill bytes start in its invalid field.
///
/// `payload_offset` and `payload_length` locate the frame's payload in the stream of `buffer`.
pub fn zero_valid_arguments(
    malformed: &MalformedFrame,
    payload_offset: u64,
    payload_length: usize,
    buffer: &StreamBuffer,
    streams: &mut ScrubbedStreams,
) {
    if let Some(zeroed_length) = find_zeroed_length(malformed, payload_length) {
        let position = buffer.get_position(payload_offset + METHOD_ID_LENGTH as u64);
        streams.write_bytes(position, &[0; MAX_ZEROED_METHOD_LENGTH][METHOD_ID_LENGTH..zeroed_length]);
    }
}

/// Returns how many leading bytes of a payload of fill bytes must be zero for decoding to fail at `malformed.field`.
fn find_zeroed_length(malformed: &MalformedFrame, payload_length: usize) -> Option<usize> {
    let method = v091::METHODS.iter().find(|method| Some(method.name) == malformed.method)?;
    let valid_field_count = method.fields.iter().position(|field| Some(field.name) == malformed.field)?;
    let mut payload = vec![FILL_BYTE; payload_length];
    (METHOD_ID_LENGTH..payload_length.min(MAX_ZEROED_METHOD_LENGTH)).find(|&zeroed_length| {
        payload[..zeroed_length].fill(0);
        v091::iter_method_fields(method.id, &payload).count() == valid_field_count
    })
}
