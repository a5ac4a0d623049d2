//! Stores TCP segments in a temporary file during the analysis, so that even a pipe or an interface can be replayed.

use std::fs::File;
use std::io;

use bytemuck::{Pod, Zeroable};

use super::segment_log::SegmentLog;
use crate::base::{PacketId, PacketRef, Timestamp};
use crate::capture::{Endpoint, IpAddress, Packet, PacketBatch, PacketContent, TcpFlags, TcpSegment};
use crate::pipeline::Recorder;
use crate::stream::DetectionState;

/// The stored fields of a packet, other than its TCP options and its payload.
///
/// Link-layer headers, tunnel headers and trailers are not stored, so they cannot reach an extract.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SegmentHeader {
    time_nanos: u64,
    packet_number: u64,
    source_address: [u64; 2],
    destination_address: [u64; 2],
    sequence_number: u32,
    ack_number: u32,
    /// The number of payload bytes that were captured.
    pub captured_length: u32,
    /// The number of payload bytes that the snapshot length cut off.
    truncated_length: u32,
    source_port: u16,
    destination_port: u16,
    file_index: u16,
    window: u16,
    flags: u8,
    hop_limit: u8,
    /// `Pod` does not allow implicit padding.
    padding: [u8; 6],
}

impl SegmentHeader {
    fn new(packet_ref: PacketRef, segment: &TcpSegment) -> Self {
        Self {
            time_nanos: packet_ref.time.as_nanos(),
            packet_number: packet_ref.packet_id.get_number(),
            source_address: segment.source.address.0,
            destination_address: segment.destination.address.0,
            sequence_number: segment.sequence_number,
            ack_number: segment.ack_number,
            captured_length: segment.payload_range.end - segment.payload_range.start,
            truncated_length: segment.truncated_length,
            source_port: segment.source.port,
            destination_port: segment.destination.port,
            file_index: packet_ref.packet_id.get_file_index() as u16,
            window: segment.window,
            flags: segment.flags.bits(),
            hop_limit: segment.hop_limit,
            padding: [0; 6],
        }
    }

    pub fn get_packet_ref(&self) -> PacketRef {
        PacketRef {
            time: Timestamp::from_nanos(self.time_nanos),
            packet_id: PacketId::new(self.file_index, self.packet_number),
        }
    }

    /// Splits the stored `bytes` of this segment into its TCP options and its payload.
    pub fn split_options<'a>(&self, bytes: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        bytes.split_at(bytes.len() - self.captured_length as usize)
    }

    /// Returns the segment without its options. Its payload range starts at 0.
    pub fn to_segment(self) -> TcpSegment {
        TcpSegment {
            source: Endpoint { address: IpAddress(self.source_address), port: self.source_port },
            destination: Endpoint { address: IpAddress(self.destination_address), port: self.destination_port },
            sequence_number: self.sequence_number,
            ack_number: self.ack_number,
            flags: TcpFlags::from_bits_retain(self.flags),
            window: self.window,
            hop_limit: self.hop_limit,
            options_length: 0,
            payload_range: 0..self.captured_length,
            truncated_length: self.truncated_length,
        }
    }
}

/// Records every segment of the flows that are AMQP, or may still be detected as AMQP.
pub struct SegmentSpool {
    log: SegmentLog<SegmentHeader>,
    /// The total captured size of the recorded packets.
    size_bytes: u64,
    /// The current packet as the analysis numbers it, which differs from the input's numbering under `-w`.
    packet_ref: PacketRef,
    /// A write error that has not been reported yet.
    write_error: Option<io::Error>,
}

impl SegmentSpool {
    /// Creates a spool in `file`, which must be open for reading and writing, and private: it will contain credentials.
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { log: SegmentLog::new(file)?, size_bytes: 0, packet_ref: PacketRef::default(), write_error: None })
    }

    /// Returns the total size of the recorded packets, or the error that prevented one from being written.
    pub fn get_size_bytes(&mut self) -> io::Result<u64> {
        self.write_error.take().map_or(Ok(self.size_bytes), Err)
    }

    /// Passes each segment to `consume`, with its TCP options and its payload in one slice.
    pub(super) fn replay_segments(
        &mut self,
        consume: impl FnMut(&SegmentHeader, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.log.replay_records(consume)
    }
}

impl Recorder for SegmentSpool {
    fn assign_packet_ref(&mut self, packet: &Packet) -> PacketRef {
        self.packet_ref = packet.packet_ref;
        packet.packet_ref
    }

    fn record_packet(&mut self, batch: &PacketBatch, packet: &Packet, detection_state: DetectionState) {
        if let PacketContent::Tcp(segment) = &packet.content
            && detection_state != DetectionState::Ignored
            && self.write_error.is_none()
        {
            self.size_bytes += packet.raw_range.len() as u64;
            let options_start = segment.payload_range.start - u32::from(segment.options_length);
            let options_and_payload = batch.get_bytes(&(options_start..segment.payload_range.end));
            let header = SegmentHeader::new(self.packet_ref, segment);
            self.write_error = self.log.append_record(&header, options_and_payload).err();
        }
    }
}
