//! Records the packets of AMQP connections in a pcap file, and renumbers packets to match that file.

use std::io::{self, Write};

use foldhash::HashMap;

use super::recorder::Recorder;
use crate::base::{PacketId, PacketRef, Timestamp};
use crate::capture::{FlowEndpoints, Packet, PacketBatch, PacketContent, PacketWriter, PcapRecord, RingPcapWriter};
use crate::stream::DetectionState;

/// The memory limit of [`PendingPackets`].
const MAX_PENDING_BYTES: usize = 16 << 20;
/// The estimated memory per pending packet in addition to its data, in bytes.
const PENDING_PACKET_OVERHEAD: usize = 128;

/// A [`Recorder`] that writes the flows that are AMQP, or that are on an AMQP port, to a [`PacketWriter`].
pub struct PcapRecorder<W = RingPcapWriter> {
    pub writer: W,
    /// The number of packets written, including those that a ring has since discarded.
    packet_count: u64,
    pending_packets: PendingPackets,
    /// Recording ends at the first write error, so that the file has no unreported gap.
    write_error: Option<io::Error>,
}

impl PcapRecorder {
    /// See [`RingPcapWriter::copy_to`].
    pub fn copy_to(&mut self, output: &mut impl Write) -> io::Result<()> {
        self.check_write_error()?;
        self.writer.copy_to(output)
    }
}

impl<W: PacketWriter> PcapRecorder<W> {
    pub fn new(writer: W) -> Self {
        Self { writer, packet_count: 0, pending_packets: PendingPackets::default(), write_error: None }
    }

    /// Fails if a write has failed.
    pub fn check_write_error(&self) -> io::Result<()> {
        self.write_error.as_ref().map_or(Ok(()), |error| Err(io::Error::other(error.to_string())))
    }

    /// Writes, buffers or discards `packet` according to `detection_state`.
    fn store_packet(
        &mut self,
        batch: &PacketBatch,
        packet: &Packet,
        detection_state: DetectionState,
    ) -> io::Result<()> {
        let data = batch.get_bytes(&packet.raw_range);
        let record = PcapRecord { time: packet.packet_ref.time, original_length: packet.original_length, data };
        let segment = match &packet.content {
            PacketContent::Tcp(segment) => segment,
            // The flow of a fragment is unknown until its datagram is complete, so every fragment is written.
            PacketContent::Fragment => return self.write_record(packet.link_type, record),
            _ => return Ok(()),
        };
        let flow = segment.get_flow_endpoints();
        match detection_state {
            DetectionState::Ignored => drop(self.pending_packets.take_flow(&flow)),
            DetectionState::Unknown => self.pending_packets.push(flow, record),
            DetectionState::PortMatch | DetectionState::Detected => {
                for PendingPacket { time, original_length, data } in self.pending_packets.take_flow(&flow) {
                    self.write_record(packet.link_type, PcapRecord { time, original_length, data: &data })?;
                }
                self.write_record(packet.link_type, record)?;
            }
        }
        Ok(())
    }

    fn write_record(&mut self, link_type: u16, record: PcapRecord<'_>) -> io::Result<()> {
        self.packet_count += 1;
        self.writer.write_packet(link_type, record)
    }
}

impl<W: PacketWriter> Recorder for PcapRecorder<W> {
    /// Assigns the number that `packet` has in the file if it is written now, after the pending packets of its flow.
    fn assign_packet_ref(&mut self, packet: &Packet) -> PacketRef {
        let pending_count = match &packet.content {
            PacketContent::Tcp(segment) => self.pending_packets.count_packets(&segment.get_flow_endpoints()),
            _ => 0,
        };
        let packet_number = self.packet_count + pending_count as u64 + 1;
        PacketRef { packet_id: PacketId::new(0, packet_number), ..packet.packet_ref }
    }

    fn record_packet(&mut self, batch: &PacketBatch, packet: &Packet, detection_state: DetectionState) {
        if self.write_error.is_none() {
            self.write_error = self.store_packet(batch, packet, detection_state).err();
        }
    }

    fn finish_batch(&mut self) {
        if self.write_error.is_none() {
            self.write_error = self.writer.flush_packets().err();
        }
    }
}

/// The owned form of a [`PcapRecord`].
struct PendingPacket {
    time: Timestamp,
    original_length: u32,
    data: Vec<u8>,
}

type PacketsByFlow = HashMap<FlowEndpoints, Vec<PendingPacket>>;

/// The packets of flows whose protocol is not yet known.
///
/// They are stored in two generations. When the newer one reaches half the memory limit, the older one is discarded,
/// so a flow that is never classified expires without a timer.
#[derive(Default)]
struct PendingPackets {
    older: PacketsByFlow,
    newer: PacketsByFlow,
    newer_size_bytes: usize,
}

impl PendingPackets {
    fn push(&mut self, flow: FlowEndpoints, record: PcapRecord<'_>) {
        let PcapRecord { time, original_length, data } = record;
        self.newer_size_bytes += data.len() + PENDING_PACKET_OVERHEAD;
        if self.newer_size_bytes > MAX_PENDING_BYTES / 2 {
            self.older = std::mem::take(&mut self.newer);
            self.newer_size_bytes = 0;
        }
        self.newer.entry(flow).or_default().push(PendingPacket { time, original_length, data: data.into() });
    }

    fn count_packets(&self, flow: &FlowEndpoints) -> usize {
        [&self.older, &self.newer].into_iter().filter_map(|generation| generation.get(flow)).map(Vec::len).sum()
    }

    /// Removes the packets of `flow`, and returns them in capture order.
    fn take_flow(&mut self, flow: &FlowEndpoints) -> Vec<PendingPacket> {
        // Both generations are usually empty. Unlike `get`, `remove` would hash the key even then.
        let generations = [&mut self.older, &mut self.newer].into_iter().filter(|generation| !generation.is_empty());
        generations.filter_map(|generation| generation.remove(flow)).flatten().collect()
    }
}
