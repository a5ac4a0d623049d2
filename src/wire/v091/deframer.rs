//! Splits a synchronized AMQP 0-9-1 stream into frames, and stays synchronized across gaps where the sizes allow it.
//!
//! A frame within one chunk is decoded in place. Of a body frame that spans chunks, only a prefix and a suffix are
//! buffered, and the rest is reduced to a checksum.

use super::frame_decoder::{
    RawFrame, decode_body_frame, decode_header_frame, decode_heartbeat_frame, decode_method_frame,
};
use super::framing::{
    FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_METHOD, FRAME_MIN_SIZE, FRAME_OVERHEAD, FrameHeader, HEADER_LENGTH,
    parse_frame_type,
};
use crate::base::{Limit, PacketRef};
use crate::stream::{StreamChunk, StreamRange};
use crate::wire::body::{Body, extend_checksum};
use crate::wire::error::FramingError;
use crate::wire::frame_emitter::{BoundaryLost, FrameEmitter, StreamContext};
use crate::wire::protocol::{FrameFormat, FrameLocation, FrameType};

/// A body frame cannot be larger than its message, which RabbitMQ limits to 512 MiB.
const MAX_BODY_FRAME_SIZE: u32 = 512 << 20;
/// The index of the body size in the payload of a content header, after the class id and the weight.
const BODY_SIZE_INDEX: usize = 4;
/// The buffer capacity in bytes that is retained between frames, unless the body prefix needs more.
const RETAINED_CAPACITY: usize = 4096;

/// A frame whose header is known, and whose last byte has not been consumed.
struct PartialFrame {
    frame_type: FrameType,
    header: FrameHeader,
    /// The number of payload bytes that were received or skipped.
    consumed_length: usize,
    /// The number of payload bytes that were skipped.
    missing_length: usize,
    /// The CRC-32 of the received payload bytes of a body frame.
    checksum: u32,
}

impl PartialFrame {
    fn new(frame_type: FrameType, header: FrameHeader) -> Self {
        Self { frame_type, header, consumed_length: 0, missing_length: 0, checksum: 0 }
    }

    /// Returns the number of payload bytes before the frame-end byte that have not been consumed.
    fn get_remaining_payload_length(&self) -> usize {
        self.header.size as usize - self.consumed_length
    }
}

/// The part of a body that the latest content header announced and that has not been seen yet.
#[derive(Clone, Copy, Default)]
struct ExpectedBody {
    channel: u16,
    remaining_length: u64,
}

/// The deframer for one direction.
#[derive(Default)]
pub struct Deframer {
    partial_frame: Option<PartialFrame>,
    /// The start of the payload of `partial_frame`. If that is `None`, the bytes of an incomplete frame header.
    prefix: Vec<u8>,
    /// The end of the payload of `partial_frame`, if it is a body frame.
    suffix: Vec<u8>,
    /// The stream offset at which the incomplete frame starts.
    frame_offset: u64,
    /// The latest of the packets that carried the incomplete frame. Reordering can make it differ from the current one.
    last_packet: PacketRef,
    expected_body: ExpectedBody,
    /// The payload size in bytes at which the sender splits bodies, or zero if that has not been observed.
    body_frame_size: u32,
    /// Whether a frame header in a gap was inferred, and no frame-end byte has confirmed the inference yet.
    pub is_header_inferred: bool,
}

impl Deframer {
    /// Emits the frames that `chunk` completes.
    ///
    /// If a framing error loses the frame boundary, the error is the suffix of `chunk` in which to search for it.
    #[inline]
    pub fn push_bytes<'a>(
        &mut self,
        chunk: &StreamChunk<'a>,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) -> Result<(), &'a [u8]> {
        let mut bytes = chunk.bytes;
        while !bytes.is_empty() {
            if self.is_at_frame_boundary() {
                bytes = self.emit_complete_frames(chunk, bytes, emitter);
            }
            if !bytes.is_empty() {
                bytes = self.buffer_partial_frame(bytes, chunk.get_suffix_offset(bytes), chunk.packet_ref, emitter)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn is_at_frame_boundary(&self) -> bool {
        self.partial_frame.is_none() && self.prefix.is_empty()
    }

    /// Returns the location of the incomplete frame. If its header is incomplete too, the range covers the bytes so
    /// far.
    pub fn get_partial_frame(&self) -> Option<FrameLocation> {
        match &self.partial_frame {
            Some(frame) => Some(frame.header.get_location(self.frame_offset)),
            None => (!self.prefix.is_empty()).then(|| self.get_header_location(self.prefix.len())),
        }
    }

    /// Returns the location of the first `length` bytes of the current frame header.
    fn get_header_location(&self, length: usize) -> FrameLocation {
        FrameLocation { stream_range: StreamRange::with_length(self.frame_offset, length), format: FrameFormat::V091 }
    }

    /// Emits the frames at the start of `bytes`, a suffix of `chunk`, without copying them. Returns the bytes from the
    /// first frame that is incomplete, invalid or a heartbeat.
    #[inline(always)]
    fn emit_complete_frames<'a>(
        &mut self,
        chunk: &StreamChunk<'a>,
        mut bytes: &'a [u8],
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) -> &'a [u8] {
        while let Some(header) = FrameHeader::parse(bytes)
            && let Some((payload, [FRAME_END, remaining @ ..])) =
                bytes[HEADER_LENGTH..].split_at_checked(header.size as usize)
            && !is_oversized(header.size, emitter)
        {
            let create_frame = || RawFrame {
                packet_ref: chunk.packet_ref,
                channel: header.channel,
                location: header.get_location(chunk.get_suffix_offset(bytes)),
                payload: Body::from_bytes(payload),
            };
            match header.type_code {
                FRAME_METHOD => decode_method_frame(&create_frame(), emitter),
                FRAME_HEADER => self.emit_header_frame(&create_frame(), emitter),
                FRAME_BODY => self.emit_body_frame(&create_frame(), emitter),
                _ => break,
            }
            bytes = remaining;
        }
        bytes
    }

    /// Consumes `bytes`, which start at the stream offset `offset`, up to the end of the current header or frame.
    /// Returns the remaining bytes, or the same error as [`Self::push_bytes`].
    #[inline(never)]
    fn buffer_partial_frame<'a>(
        &mut self,
        bytes: &'a [u8],
        offset: u64,
        packet_ref: PacketRef,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) -> Result<&'a [u8], &'a [u8]> {
        if self.is_at_frame_boundary() {
            self.frame_offset = offset;
            self.last_packet = packet_ref;
        } else {
            self.last_packet = self.last_packet.max(packet_ref);
        }
        let Some(frame) = &mut self.partial_frame else {
            let (part, remaining) = bytes.split_at(bytes.len().min(HEADER_LENGTH - self.prefix.len()));
            self.prefix.extend_from_slice(part);
            if let Some(header) = FrameHeader::parse(&self.prefix) {
                self.start_partial_frame(header, emitter).map_err(|BoundaryLost| bytes)?;
            }
            return Ok(remaining);
        };

        let (part, remaining) = bytes.split_at(bytes.len().min(frame.get_remaining_payload_length()));
        let is_body = frame.frame_type == FrameType::Body;
        if frame.missing_length == 0 {
            let max_length =
                if is_body { emitter.get_body_prefix_length().saturating_sub(self.prefix.len()) } else { part.len() };
            self.prefix.extend_from_slice(&part[..max_length.min(part.len())]);
        }
        if is_body {
            let suffix_index = frame.get_remaining_payload_length().saturating_sub(Body::AFFIX_LENGTH);
            self.suffix.extend_from_slice(part.get(suffix_index..).unwrap_or_default());
            frame.checksum = extend_checksum(frame.checksum, part);
        }
        frame.consumed_length += part.len();
        match remaining {
            [] => Ok(remaining),
            [FRAME_END, after_frame @ ..] => {
                self.finish_partial_frame(emitter);
                self.is_header_inferred = false;
                Ok(after_frame)
            }
            &[found, ..] => {
                let error = FramingError::InvalidFrameEnd { header: frame.header.to_fields(), found };
                emitter.emit_framing_error(self.last_packet, frame.header.get_location(self.frame_offset), error);
                Err(remaining)
            }
        }
    }

    /// Validates the complete `header`, and starts to buffer its frame.
    fn start_partial_frame(
        &mut self,
        header: FrameHeader,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) -> Result<(), BoundaryLost> {
        self.prefix.clear();
        self.suffix.clear();
        let Some(frame_type) = parse_frame_type(header.type_code) else {
            let error = FramingError::UnknownType(header.to_fields());
            emitter.emit_framing_error(self.last_packet, self.get_header_location(HEADER_LENGTH), error);
            return Err(BoundaryLost);
        };
        let location = header.get_location(self.frame_offset);
        let exceeds_limit = header.size as usize > Limit::FrameSize.get_value();
        if is_oversized(header.size, emitter) {
            emitter.emit_framing_error(self.last_packet, location, FramingError::Oversized(header.to_fields()));
            // A size that is this far above the negotiated maximum is more likely corrupt than real.
            if exceeds_limit {
                return Err(BoundaryLost);
            }
        } else if exceeds_limit && (frame_type != FrameType::Body || header.size > MAX_BODY_FRAME_SIZE) {
            emitter.emit_framing_error(self.last_packet, location, FramingError::Limit(Limit::FrameSize));
            return Err(BoundaryLost);
        }
        self.partial_frame = Some(PartialFrame::new(frame_type, header));
        Ok(())
    }

    /// Emits the partial frame, whose last byte has been consumed. Only a body frame can be decoded despite a gap.
    fn finish_partial_frame(&mut self, emitter: &mut FrameEmitter<impl StreamContext>) {
        let Some(PartialFrame { frame_type, header, missing_length, checksum, .. }) = self.partial_frame.take() else {
            return;
        };
        let location = header.get_location(self.frame_offset);
        if missing_length == 0 || frame_type == FrameType::Body {
            let prefix = std::mem::take(&mut self.prefix);
            let suffix = std::mem::take(&mut self.suffix);
            let payload = Body {
                prefix: &prefix,
                suffix: &suffix,
                size: header.size,
                missing_length: missing_length as u32,
                checksum,
            };
            let frame = &RawFrame { packet_ref: self.last_packet, channel: header.channel, location, payload };
            match frame_type {
                FrameType::Method => decode_method_frame(frame, emitter),
                FrameType::Header => self.emit_header_frame(frame, emitter),
                FrameType::Body => self.emit_body_frame(frame, emitter),
                _ => decode_heartbeat_frame(frame, emitter),
            }
            self.prefix = prefix;
            self.suffix = suffix;
        } else {
            // The skipped frame can be a content header, so the size of the next body is unknown.
            self.expected_body = ExpectedBody::default();
            emitter.emit_frame_skipped(self.last_packet, location);
        }
        self.prefix.clear();
        self.prefix.shrink_to(emitter.get_body_prefix_length().max(RETAINED_CAPACITY));
    }

    /// Emits the content header `frame`, and expects the body that it announces.
    #[inline(always)]
    fn emit_header_frame(&mut self, frame: &RawFrame, emitter: &mut FrameEmitter<impl StreamContext>) {
        if let Some(&body_size) = frame.payload.prefix.get(BODY_SIZE_INDEX..).and_then(<[u8]>::first_chunk) {
            self.expected_body =
                ExpectedBody { channel: frame.channel, remaining_length: u64::from_be_bytes(body_size) };
        }
        decode_header_frame(frame, emitter);
    }

    /// Emits the body `frame`, and subtracts it from the expected body.
    #[inline(always)]
    fn emit_body_frame(&mut self, frame: &RawFrame, emitter: &mut FrameEmitter<impl StreamContext>) {
        if frame.channel == self.expected_body.channel {
            let size = frame.payload.size;
            let remaining_length = self.expected_body.remaining_length;
            if remaining_length > size.into() {
                self.body_frame_size = size;
            }
            self.expected_body.remaining_length = remaining_length.saturating_sub(size.into());
        }
        decode_body_frame(frame, emitter);
    }

    /// Skips `length` missing bytes at the stream offset `offset`. This keeps the frame boundary if the gap lies within
    /// the current frame and the expected body. A `length` of zero means that it is unknown.
    pub fn skip_gap(
        &mut self,
        offset: u64,
        length: u32,
        packet_ref: PacketRef,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) -> Result<(), BoundaryLost> {
        if length == 0 {
            return Err(BoundaryLost);
        }
        let gap_end = offset + u64::from(length);
        let mut remaining_gap = length as usize;
        self.last_packet = packet_ref;
        while remaining_gap > 0 {
            let Some(frame) = &mut self.partial_frame else {
                let header = self.infer_body_header(emitter.get_frame_max(), remaining_gap).ok_or(BoundaryLost)?;
                if self.prefix.is_empty() {
                    self.frame_offset = gap_end - remaining_gap as u64;
                }
                remaining_gap = remaining_gap.checked_sub(HEADER_LENGTH - self.prefix.len()).ok_or(BoundaryLost)?;
                self.prefix.clear();
                self.suffix.clear();
                self.partial_frame = Some(PartialFrame::new(FrameType::Body, header));
                self.is_header_inferred = true;
                continue;
            };
            let skipped_length = remaining_gap.min(frame.get_remaining_payload_length());
            if skipped_length > 0 {
                self.suffix.clear();
            }
            frame.missing_length += skipped_length;
            frame.consumed_length += skipped_length;
            remaining_gap -= skipped_length;
            if remaining_gap > 0 {
                // The gap also covers the frame-end byte.
                remaining_gap -= 1;
                self.finish_partial_frame(emitter);
            }
        }
        Ok(())
    }

    /// Returns the header of the next body frame, if a gap of `gap_length` bytes lies within the expected body.
    /// `frame_max` is zero if it is unknown.
    fn infer_body_header(&self, frame_max: u32, gap_length: usize) -> Option<FrameHeader> {
        let ExpectedBody { channel, remaining_length } = self.expected_body;
        let max_payload_size = match (self.body_frame_size, frame_max) {
            // A body of this size fits into one frame under every valid `frame_max`.
            (0, 0) if remaining_length <= u64::from(FRAME_MIN_SIZE) - FRAME_OVERHEAD as u64 => FRAME_MIN_SIZE,
            (0, frame_max) => frame_max.saturating_sub(FRAME_OVERHEAD as u32),
            (observed_size, _) => observed_size,
        };
        let is_other_type = self.prefix.first().is_some_and(|&type_code| type_code != FRAME_BODY);
        if remaining_length == 0 || max_payload_size == 0 || is_other_type {
            return None;
        }
        let frame_count = remaining_length.div_ceil(max_payload_size.into());
        let framed_length = remaining_length.saturating_add(frame_count.saturating_mul(FRAME_OVERHEAD as u64));
        let size = remaining_length.min(max_payload_size.into()) as u32;
        ((gap_length + self.prefix.len()) as u64 <= framed_length).then_some(FrameHeader {
            type_code: FRAME_BODY,
            channel,
            size,
        })
    }
}

/// Returns whether a payload of `size` bytes exceeds the negotiated `frame_max`. Like RabbitMQ, this does not count the
/// eight bytes of frame overhead, although the specification does.
#[inline]
fn is_oversized(size: u32, emitter: &mut FrameEmitter<impl StreamContext>) -> bool {
    let frame_max = emitter.get_frame_max();
    size > frame_max && frame_max != 0
}
