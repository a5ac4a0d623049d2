//! Splits a synchronized AMQP 1.0 stream into frames, and stays synchronized across a gap within one frame.
//!
//! A frame within one chunk is decoded in place. Of a frame that spans chunks, only the header and the performative
//! are buffered; the payload of a transfer goes to its delivery as it arrives.

use super::composites::Performative;
use super::delivery_assembler::DeliveryAssembler;
use super::encoding::ValueLayout;
use super::frame_decoder::{RawFrame, decode_frame};
use super::framing::{FrameHeader, HEADER_LENGTH, get_frame_location};
use super::performative::parse_performative;
use crate::base::{Limit, PacketRef};
use crate::stream::StreamChunk;
use crate::wire::error::FramingError;
use crate::wire::frame_emitter::{BoundaryLost, FrameEmitter, FrameMetadata, StreamContext};
use crate::wire::protocol::{FrameLocation, Protocol};

/// A frame cannot be much larger than its message, which RabbitMQ limits to 512 MiB.
const MAX_FRAME_SIZE: usize = 512 << 20;
/// The number of body bytes that are buffered to learn the length of a performative. It covers every usual encoding of
/// the descriptor and the list size.
const PERFORMATIVE_PEEK_LENGTH: usize = 64;
/// The buffer capacity in bytes that is retained between frames.
const RETAINED_CAPACITY: usize = 4096;

/// A frame whose header is known, and whose last byte has not been consumed.
struct PartialFrame {
    header: FrameHeader,
    /// The number of bytes of the frame that have been neither received nor skipped.
    remaining_length: usize,
    stage: PartialFrameStage,
}

/// The action that the deframer applies to the next bytes of a [`PartialFrame`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum PartialFrameStage {
    /// They are buffered until the performative is complete.
    Performative,
    /// They follow the performative. They go to the current delivery if `is_transfer`, and are discarded otherwise.
    Payload { is_transfer: bool },
    /// They are discarded, because the performative contains a gap or exceeds a limit.
    Skipped,
}

/// The deframer for one direction.
#[derive(Default)]
pub struct Deframer {
    partial_frame: Option<PartialFrame>,
    /// The start of the incomplete frame, including its header.
    prefix: Vec<u8>,
    /// The stream offset at which the incomplete frame starts.
    frame_offset: u64,
    /// The latest of the packets that carried the incomplete frame. Reordering can make it differ from the current one.
    last_packet: PacketRef,
}

impl Deframer {
    /// Emits the frames that `chunk` completes, and the messages that those complete in `deliveries`.
    ///
    /// If a framing error loses the frame boundary, the error is the suffix of `chunk` in which to search for it.
    #[inline(never)]
    pub fn push_bytes<'a>(
        &mut self,
        chunk: &StreamChunk<'a>,
        deliveries: &mut DeliveryAssembler,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) -> Result<(), &'a [u8]> {
        let mut bytes = chunk.bytes;
        while !bytes.is_empty() {
            if self.partial_frame.is_none() && self.prefix.is_empty() {
                let frame_offset = chunk.get_suffix_offset(bytes);
                if let Some(header) = FrameHeader::parse(bytes)
                    && header.find_framing_error(emitter.get_frame_max()).is_none()
                    && let Some((frame, remaining)) = bytes.split_at_checked(header.size)
                {
                    let metadata = create_metadata(header, frame_offset, chunk.packet_ref);
                    let frame = RawFrame { metadata, body: &frame[header.body_offset..], is_payload_consumed: false };
                    decode_frame(&frame, deliveries, emitter);
                    bytes = remaining;
                    continue;
                }
                self.frame_offset = frame_offset;
                self.last_packet = chunk.packet_ref;
            } else {
                self.last_packet = self.last_packet.max(chunk.packet_ref);
            }

            if self.partial_frame.is_some() {
                self.buffer_partial_frame(&mut bytes, deliveries, emitter);
            } else {
                let (part, remaining) = bytes.split_at(bytes.len().min(HEADER_LENGTH - self.prefix.len()));
                self.prefix.extend_from_slice(part);
                if let Some(header) = FrameHeader::parse(&self.prefix) {
                    self.start_partial_frame(header, emitter).map_err(|BoundaryLost| bytes)?;
                }
                bytes = remaining;
            }
            self.finish_frame_if_complete(deliveries, emitter);
        }
        Ok(())
    }

    /// Returns the location of the incomplete frame. If its header is incomplete too, the range covers the bytes so
    /// far.
    pub fn get_partial_frame(&self) -> Option<FrameLocation> {
        let length = self.partial_frame.as_ref().map_or(self.prefix.len(), |frame| frame.header.size);
        (length > 0).then(|| get_frame_location(self.frame_offset, length))
    }

    /// Validates `header`, which `self.prefix` contains, and starts to buffer its frame.
    fn start_partial_frame(
        &mut self,
        header: FrameHeader,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) -> Result<(), BoundaryLost> {
        // A second protocol header follows the SASL exchange. It is unambiguous, since `AMQP` as a size exceeds 1 GiB.
        if let Some(protocol) = Protocol::parse_header(&self.prefix) {
            emitter.emit_protocol_header(self.last_packet, self.frame_offset, protocol, &self.prefix);
            self.prefix.clear();
            return if protocol.is_v10() { Ok(()) } else { Err(BoundaryLost) };
        }
        let limit_error = (header.size > MAX_FRAME_SIZE).then_some(FramingError::Limit(Limit::FrameSize));
        if let Some(error) = header.find_framing_error(emitter.get_frame_max()).or(limit_error) {
            let is_header_valid = matches!(error, FramingError::Oversized(_) | FramingError::Limit(_));
            let location =
                get_frame_location(self.frame_offset, if is_header_valid { header.size } else { HEADER_LENGTH });
            emitter.emit_framing_error(self.last_packet, location, error);
            // An oversized frame is still decoded, unless its size is more likely corrupt than real.
            if !is_header_valid || header.size > Limit::FrameSize.get_value() {
                return Err(BoundaryLost);
            }
        }
        let remaining_length = header.size - HEADER_LENGTH;
        self.partial_frame = Some(PartialFrame { header, remaining_length, stage: PartialFrameStage::Performative });
        Ok(())
    }

    /// Consumes `bytes` up to the end of the partial frame's performative, or of the frame.
    fn buffer_partial_frame(
        &mut self,
        bytes: &mut &[u8],
        deliveries: &mut DeliveryAssembler,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) {
        let Some(PartialFrame { header, remaining_length, stage }) = &mut self.partial_frame else { return };
        let max_length = match stage {
            PartialFrameStage::Performative => estimate_performative_end(header, &self.prefix) - self.prefix.len(),
            _ => usize::MAX,
        };
        let part = bytes.split_off(..bytes.len().min(max_length).min(*remaining_length)).unwrap_or_default();
        *remaining_length -= part.len();
        match stage {
            PartialFrameStage::Performative => self.prefix.extend_from_slice(part),
            PartialFrameStage::Payload { is_transfer: true } => return deliveries.current.push_payload(part),
            PartialFrameStage::Payload { is_transfer: false } | PartialFrameStage::Skipped => return,
        }

        let performative_end = estimate_performative_end(header, &self.prefix);
        if performative_end.min(header.size) > Limit::FrameSize.get_value() {
            let location = get_frame_location(self.frame_offset, header.size);
            emitter.emit_framing_error(self.last_packet, location, FramingError::Limit(Limit::FrameSize));
            *stage = PartialFrameStage::Skipped;
        } else if performative_end <= self.prefix.len() {
            if let Ok((Performative::Transfer(transfer), payload)) =
                parse_performative(&self.prefix[header.body_offset..])
            {
                deliveries.start_transfer(
                    header.channel,
                    &transfer,
                    self.last_packet,
                    emitter.get_body_prefix_length(),
                );
                deliveries.current.push_payload(payload);
                *stage = PartialFrameStage::Payload { is_transfer: true };
            } else {
                *stage = PartialFrameStage::Payload { is_transfer: false };
            }
        }
    }

    /// Emits the partial frame if its last byte has been consumed.
    fn finish_frame_if_complete(
        &mut self,
        deliveries: &mut DeliveryAssembler,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) {
        let Some(PartialFrame { header, stage, .. }) = self.partial_frame.take_if(|frame| frame.remaining_length == 0)
        else {
            return;
        };
        let metadata = create_metadata(header, self.frame_offset, self.last_packet);
        if stage == PartialFrameStage::Skipped {
            deliveries.mark_all_incomplete();
            emitter.emit_frame_skipped(self.last_packet, metadata.location);
        } else {
            let is_payload_consumed = stage != PartialFrameStage::Performative;
            let frame = RawFrame { metadata, body: &self.prefix[header.body_offset..], is_payload_consumed };
            decode_frame(&frame, deliveries, emitter);
        }
        self.prefix.clear();
        self.prefix.shrink_to(RETAINED_CAPACITY);
    }

    /// Skips `length` missing bytes. This keeps the frame boundary if the gap lies within the current frame. A `length`
    /// of zero means that it is unknown.
    pub fn skip_gap(
        &mut self,
        length: u32,
        packet_ref: PacketRef,
        deliveries: &mut DeliveryAssembler,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) -> Result<(), BoundaryLost> {
        let frame = self.partial_frame.as_mut().filter(|_| length > 0).ok_or(BoundaryLost)?;
        let skipped_length = frame.remaining_length.min(length as usize);
        frame.remaining_length -= skipped_length;
        match frame.stage {
            PartialFrameStage::Payload { is_transfer: true } => deliveries.current.skip_gap(skipped_length),
            PartialFrameStage::Payload { is_transfer: false } | PartialFrameStage::Skipped => {}
            PartialFrameStage::Performative => frame.stage = PartialFrameStage::Skipped,
        }
        self.last_packet = packet_ref;
        self.finish_frame_if_complete(deliveries, emitter);
        if skipped_length == length as usize { Ok(()) } else { Err(BoundaryLost) }
    }
}

/// Returns the metadata of the frame that has the valid `header` and starts at the stream offset `frame_offset`.
#[inline]
fn create_metadata(header: FrameHeader, frame_offset: u64, packet_ref: PacketRef) -> FrameMetadata {
    FrameMetadata {
        packet_ref,
        channel: header.channel,
        size: (header.size - header.body_offset) as u32,
        location: get_frame_location(frame_offset, header.size),
    }
}

/// Returns the index at which the performative ends in a frame that starts with `prefix`. If `prefix` is too short to
/// tell, returns the index up to which more bytes should be buffered.
fn estimate_performative_end(header: &FrameHeader, prefix: &[u8]) -> usize {
    let body = prefix.get(header.body_offset..).unwrap_or_default();
    let performative_length = ValueLayout::parse(body).map_or(PERFORMATIVE_PEEK_LENGTH, ValueLayout::get_total_length);
    header.body_offset.saturating_add(performative_length)
}
