//! The reassembly state of one direction of a flow: its position, and the segments that cannot be delivered yet.

use std::collections::BTreeMap;

use crate::base::{PacketRef, Timestamp};
use crate::capture::{TcpFlags, TcpSegment};

/// The fields of a segment that reassembly uses, other than its payload.
#[derive(Clone, Copy)]
pub struct SegmentHeader {
    pub packet_ref: PacketRef,
    /// The sequence number of the first payload byte.
    pub sequence: u32,
    /// The acknowledgement number, if the ACK flag is set.
    pub ack: Option<u32>,
    pub flags: TcpFlags,
    pub window: u16,
    /// The number of payload bytes that the snap length truncated.
    pub missing_length: u32,
}

impl SegmentHeader {
    #[inline]
    pub fn from_segment(segment: &TcpSegment, packet_ref: PacketRef) -> Self {
        Self {
            packet_ref,
            sequence: get_payload_sequence(segment),
            ack: segment.flags.contains(TcpFlags::ACK).then_some(segment.ack_number),
            flags: segment.flags,
            window: segment.window,
            missing_length: segment.truncated_length,
        }
    }
}

/// Returns the sequence number of the first payload byte of `segment`. A SYN occupies one number before the payload.
#[inline]
pub fn get_payload_sequence(segment: &TcpSegment) -> u32 {
    segment.sequence_number.wrapping_add(segment.flags.contains(TcpFlags::SYN).into())
}

/// Returns the signed distance in bytes from the sequence number `start` to `end`, modulo 2^32.
#[inline]
pub fn get_sequence_distance(start: u32, end: u32) -> i64 {
    end.wrapping_sub(start).cast_signed().into()
}

/// A copy of a segment that waits for earlier bytes of either direction.
pub struct BufferedSegment {
    pub header: SegmentHeader,
    pub payload: Vec<u8>,
    /// The time of arrival on the reassembler's monotonic clock.
    pub arrival_time: Timestamp,
    /// The order of arrival among the buffered segments of both directions.
    pub arrival_index: u64,
}

impl BufferedSegment {
    /// Estimates the memory use. It includes the B-tree entry, so that a byte limit also bounds empty segments.
    fn get_size_bytes(&self) -> usize {
        self.payload.len() + 2 * size_of::<Self>()
    }
}

/// One direction of a flow.
#[derive(Default)]
pub struct FlowDirection {
    /// Whether a segment has been seen, so that the next expected sequence number is known.
    pub is_started: bool,
    /// Whether the direction was started midstream by a segment of at most one byte. Such a segment can be a
    /// keep-alive, whose sequence number is one less than that of the next byte.
    pub is_tentative: bool,
    /// Whether a FIN has been delivered.
    pub is_finished: bool,
    /// Whether the sender's latest segment advertised a receive window of zero.
    pub is_window_closed: bool,
    /// The sequence number after the SYN, if the SYN was captured.
    pub first_sequence: Option<u32>,
    /// The first acknowledgement number that was seen before the peer's direction started.
    pub first_ack: Option<u32>,
    /// The first acknowledgement number that differed from `first_ack` before the peer's direction started.
    pub second_ack: Option<u32>,
    /// The sequence number of the next byte to deliver.
    next_sequence: u32,
    /// The stream offset of the byte at `next_sequence`.
    next_offset: u64,
    /// The number of bytes that were reported as lost since the last delivered data.
    pub presumed_lost_length: u32,
    /// The largest payload length so far, which estimates the sender's maximum segment size.
    pub max_segment_length: usize,
    /// The key is the segment's stream offset, which is negative before the start, and its arrival index.
    buffered_segments: BTreeMap<(i64, u64), BufferedSegment>,
    /// The memory use of `buffered_segments` in bytes.
    pub buffered_size: usize,
}

impl FlowDirection {
    /// Assigns stream offset zero to `sequence`.
    pub fn start_at_sequence(&mut self, sequence: u32) {
        self.is_started = true;
        self.next_sequence = sequence;
    }

    /// Returns the signed distance in bytes from the next expected byte to `sequence`.
    #[inline]
    pub fn get_sequence_offset(&self, sequence: u32) -> i64 {
        get_sequence_distance(self.next_sequence, sequence)
    }

    /// Returns the stream offset of the next byte to deliver.
    #[inline]
    pub fn get_next_offset(&self) -> u64 {
        self.next_offset
    }

    /// Returns the stream offset of `sequence`. It is negative if `sequence` precedes the start of the direction.
    pub fn get_stream_offset(&self, sequence: u32) -> i64 {
        self.next_offset.cast_signed() + self.get_sequence_offset(sequence)
    }

    /// Returns the number of bytes that the peer's `ack` acknowledges, but that have not been delivered.
    #[inline]
    pub fn count_undelivered_bytes(&self, ack: Option<u32>) -> i64 {
        match ack {
            Some(ack) if self.is_started && !self.is_finished => self.get_sequence_offset(ack).max(0),
            _ => 0,
        }
    }

    /// Moves the next expected byte by `length` bytes. A negative `length` rewinds over bytes that were presumed lost.
    #[inline]
    pub fn advance_sequence(&mut self, length: i64) {
        self.next_sequence = self.next_sequence.wrapping_add(length as u32);
        self.next_offset = self.next_offset.wrapping_add_signed(length);
    }

    pub fn has_carried_data(&self) -> bool {
        self.max_segment_length > 0
    }

    pub fn buffer_segment(&mut self, segment: BufferedSegment) {
        let key = (self.get_stream_offset(segment.header.sequence), segment.arrival_index);
        self.buffered_size += segment.get_size_bytes();
        self.buffered_segments.insert(key, segment);
    }

    /// Returns the buffered segment with the lowest stream offset.
    pub fn peek_buffered_segment(&self) -> Option<&BufferedSegment> {
        self.buffered_segments.first_key_value().map(|(_, segment)| segment)
    }

    /// Removes and returns the buffered segment with the lowest stream offset.
    pub fn pop_buffered_segment(&mut self) -> Option<BufferedSegment> {
        let (_, segment) = self.buffered_segments.pop_first()?;
        self.buffered_size -= segment.get_size_bytes();
        Some(segment)
    }
}
