//! Finds a frame boundary after a midstream start, a gap or a framing error.
//!
//! One valid frame is weak evidence, because a message body can contain complete frames. A chain of frames inside a
//! body, however, breaks where that body ends. A chain is therefore accepted when it ends exactly with a write of the
//! sender, or when it is longer than a body frame usually is.

use super::frame_check::{FrameCheck, ResyncHints};
use super::protocol::{FrameFormat, PROTOCOL_HEADER_LENGTH, Protocol};
use super::v10;
use super::v091::{self, FRAME_END};
use crate::base::PacketRef;
use crate::stream::StreamChunk;

/// RabbitMQ's default `frame_max` in bytes, which is rarely raised.
const DEFAULT_FRAME_MAX: usize = 128 << 10;
/// After this many bytes of a stream that is not known to be AMQP, only the start of each chunk is checked.
const SCAN_BUDGET: usize = 256 << 10;

/// Searches one direction for a chain of valid frames. The chunks that it receives must be contiguous.
#[derive(Default)]
pub struct Resynchronizer {
    /// The bytes from the start of the candidate chain on, possibly preceded by discarded bytes.
    buffer: Vec<u8>,
    /// The stream offset of `buffer[0]`.
    buffer_offset: u64,
    /// The index in `buffer` at which the candidate chain starts.
    chain_start: usize,
    /// The index in `buffer` after the last complete frame of the chain.
    chain_end: usize,
    chunks: Vec<BufferedChunk>,
    has_distinctive_frame: bool,
    /// The number of times that the chain has coincided with the start or the end of a write.
    write_boundary_count: u8,
    /// The number of bytes that were discarded before the chain.
    pub skipped_length: usize,
}

/// The part of [`Resynchronizer::buffer`] that one packet carried.
struct BufferedChunk {
    /// The index in the buffer after the chunk's last byte.
    end: usize,
    packet_ref: PacketRef,
}

/// The state of the search after a chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResyncStatus {
    Searching,
    /// The chunks of [`Resynchronizer::iter_chain_chunks`] start at a frame boundary.
    Found,
}

impl Resynchronizer {
    /// Continues the search with `chunk`, which must not be empty.
    pub fn push_bytes(&mut self, chunk: &StreamChunk<'_>, hints: ResyncHints) -> ResyncStatus {
        if !self.buffer.is_empty() {
            self.buffer_chunk(chunk);
        } else if is_single_heartbeat(chunk, hints) {
            self.buffer_chunk(chunk);
            return ResyncStatus::Found;
        } else {
            let may_scan = hints.is_amqp || self.skipped_length < SCAN_BUDGET;
            let candidate_index = find_candidate(chunk.bytes, 0, may_scan, hints);
            self.skipped_length += candidate_index.unwrap_or(chunk.bytes.len());
            let Some(candidate_index) = candidate_index else { return ResyncStatus::Searching };
            self.write_boundary_count = (candidate_index == 0).into();
            self.buffer_chunk(&chunk.with_suffix(&chunk.bytes[candidate_index..]));
        }
        self.extend_chain(hints);
        self.compact_buffer();
        if !self.has_distinctive_frame {
            return ResyncStatus::Searching;
        }

        let ends_with_write = chunk.ends_write && self.chain_end == self.buffer.len();
        if ends_with_write {
            self.write_boundary_count += 1;
        }
        // A stream that is not known to be AMQP must match a second write boundary.
        let matches_writes = ends_with_write && (hints.is_amqp || self.write_boundary_count > 1);
        let exceeds_body_frame = self.chain_end - self.chain_start > DEFAULT_FRAME_MAX;
        if matches_writes || exceeds_body_frame { ResyncStatus::Found } else { ResyncStatus::Searching }
    }

    fn buffer_chunk(&mut self, chunk: &StreamChunk<'_>) {
        if self.buffer.is_empty() {
            self.buffer_offset = chunk.offset;
        }
        self.buffer.extend_from_slice(chunk.bytes);
        self.chunks.push(BufferedChunk { end: self.buffer.len(), packet_ref: chunk.packet_ref });
    }

    /// Checks the buffered bytes after the chain. If they are invalid, starts a new chain at the next candidate.
    fn extend_chain(&mut self, hints: ResyncHints) {
        while self.chain_end < self.buffer.len() {
            match check_frame(&self.buffer[self.chain_end..], self.get_frame_format(), hints) {
                FrameCheck::Complete { length, is_distinctive } => {
                    self.chain_end += length;
                    self.has_distinctive_frame |= is_distinctive;
                }
                FrameCheck::Partial { .. } => break,
                // The chain was inside a body, so no frame starts within it, and the search continues after it.
                FrameCheck::Invalid => {
                    let next_start =
                        find_candidate(&self.buffer, self.chain_end + 1, true, hints).unwrap_or(self.buffer.len());
                    self.skipped_length += next_start - self.chain_start;
                    self.chain_start = next_start;
                    self.chain_end = next_start;
                    self.has_distinctive_frame = false;
                    self.write_boundary_count = 0;
                }
            }
        }
    }

    /// Removes the bytes before the chain once they fill half of the buffer, which keeps the copying linear.
    fn compact_buffer(&mut self) {
        if self.chain_start <= self.buffer.len() / 2 {
            return;
        }
        let removed_length = std::mem::take(&mut self.chain_start);
        self.chain_end -= removed_length;
        self.buffer.drain(..removed_length);
        self.buffer_offset += removed_length as u64;
        self.chunks.retain(|chunk| chunk.end > removed_length);
        for chunk in &mut self.chunks {
            chunk.end -= removed_length;
        }
    }

    /// Returns whether the chain contains a distinctive frame, so that it can be accepted if no more bytes arrive.
    pub fn has_candidate_chain(&self) -> bool {
        self.has_distinctive_frame
    }

    /// Returns the format of the chain's frames.
    pub fn get_frame_format(&self) -> FrameFormat {
        guess_frame_format(&self.buffer[self.chain_start..])
    }

    /// Returns the stream offset at which the chain starts.
    pub fn get_chain_offset(&self) -> u64 {
        self.buffer_offset + self.chain_start as u64
    }

    /// Iterates over the buffered bytes from the start of the chain, split by the packets that carried them.
    pub fn iter_chain_chunks(&self) -> impl Iterator<Item = StreamChunk<'_>> {
        let chunks = &self.chunks[self.chunks.partition_point(|chunk| chunk.end <= self.chain_start)..];
        let starts = std::iter::once(self.chain_start).chain(chunks.iter().map(|chunk| chunk.end));
        starts.zip(chunks).map(|(start, chunk)| StreamChunk {
            offset: self.buffer_offset + start as u64,
            bytes: &self.buffer[start..chunk.end],
            packet_ref: chunk.packet_ref,
            ends_write: false,
        })
    }
}

/// Returns whether `chunk` is a complete write of one heartbeat, which is all that an idle connection sends.
fn is_single_heartbeat(chunk: &StreamChunk<'_>, hints: ResyncHints) -> bool {
    // An empty AMQP 1.0 frame is mostly zeros, so it counts only in a stream that is known to be AMQP.
    let is_heartbeat = chunk.bytes == v091::HEARTBEAT_FRAME || (chunk.bytes == v10::EMPTY_FRAME && hints.is_amqp);
    is_heartbeat && chunk.ends_write && hints.format.is_none_or(|format| format == guess_frame_format(chunk.bytes))
}

/// Returns whether `bytes` start with a complete, distinctive frame of either format, or are an AMQP 0-9-1 heartbeat.
pub fn starts_with_frame(bytes: &[u8]) -> bool {
    let hints = ResyncHints { format: None, version: None, is_amqp: false };
    let check = check_frame(bytes, guess_frame_format(bytes), hints);
    matches!(check, FrameCheck::Complete { is_distinctive: true, .. }) || bytes == v091::HEARTBEAT_FRAME
}

/// Distinguishes the formats by the first byte of a frame. In AMQP 0-9-1 that is a nonzero type code. In AMQP 1.0 it is
/// the most significant byte of the size, or the start of a protocol header.
fn guess_frame_format(bytes: &[u8]) -> FrameFormat {
    if matches!(bytes.first(), Some(0 | b'A')) { FrameFormat::V10 } else { FrameFormat::V091 }
}

/// Checks whether a frame of `format` starts at the beginning of `bytes`.
fn check_frame(bytes: &[u8], format: FrameFormat, hints: ResyncHints) -> FrameCheck {
    match format {
        _ if hints.format.is_some_and(|known_format| known_format != format) => FrameCheck::Invalid,
        FrameFormat::V091 => v091::check_frame(bytes, hints.version),
        // A second protocol header follows the SASL exchange.
        FrameFormat::V10 if Protocol::parse_header(bytes) == Some(Protocol::Amqp10) => {
            FrameCheck::Complete { length: PROTOCOL_HEADER_LENGTH, is_distinctive: true }
        }
        FrameFormat::V10 => v10::check_frame(bytes),
    }
}

/// Returns the first index at or after `min_index` at which a distinctive frame can start.
///
/// Index 0 is always a candidate. If `may_scan` is set, so is each position after an AMQP 0-9-1 frame-end byte, and
/// each position at which an AMQP 1.0 header would have the usual data offset.
fn find_candidate(bytes: &[u8], min_index: usize, may_scan: bool, hints: ResyncHints) -> Option<usize> {
    let is_distinctive_start = |&index: &usize| {
        (min_index..bytes.len()).contains(&index)
            && matches!(
                check_frame(&bytes[index..], guess_frame_format(&bytes[index..]), hints),
                FrameCheck::Complete { is_distinctive: true, .. } | FrameCheck::Partial { is_distinctive: true }
            )
    };
    let scan_start = min_index.saturating_sub(1);
    let scanned_bytes = if may_scan { &bytes[scan_start..] } else { &[] };
    let marker_indexes =
        memchr::memchr2_iter(FRAME_END, v10::MIN_DATA_OFFSET, scanned_bytes).map(|index| scan_start + index);
    let frame_starts = marker_indexes.filter_map(|marker_index| {
        let (start, format) = match bytes[marker_index] {
            FRAME_END => (marker_index + 1, FrameFormat::V091),
            _ => (marker_index.checked_sub(v10::DATA_OFFSET_INDEX)?, FrameFormat::V10),
        };
        (guess_frame_format(&bytes[start..]) == format).then_some(start)
    });
    std::iter::once(0).chain(frame_starts).find(is_distinctive_start)
}
