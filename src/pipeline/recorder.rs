//! The interface for components that store raw packets while they are decoded.

use crate::base::PacketRef;
use crate::capture::{Packet, PacketBatch};
use crate::stream::DetectionState;

/// Receives each packet before and after it is decoded, on the thread of the decode stage. That stage holds the
/// recorder's lock for one batch at a time.
pub trait Recorder: Send {
    /// Returns the reference by which frames and findings cite `packet`. A recorder that stores a subset of the
    /// packets can renumber them to match its file.
    fn assign_packet_ref(&mut self, packet: &Packet) -> PacketRef {
        packet.packet_ref
    }

    /// Receives `packet` after decoding. `detection_state` is the resulting state of its flow.
    fn record_packet(&mut self, batch: &PacketBatch, packet: &Packet, detection_state: DetectionState);

    /// Is called after the last packet of a batch, before any output can cite its packets.
    fn finish_batch(&mut self) {}
}
