//! Detects a connection that is captured under two pairs of addresses, before and after a NAT.
//!
//! A NAT rewrites addresses and ports, but not sequence numbers. The first segments of each flow are therefore compared
//! with those of other new flows.

use std::time::Duration;

use foldhash::HashMap;

use crate::base::Timestamp;
use crate::capture::{Endpoint, TcpFlags, TcpSegment};

/// The number of initial segments of a flow that are compared. One is not enough, because the capture can begin between
/// the two copies of a segment.
pub const NAT_CHECK_SEGMENT_COUNT: u8 = 16;
/// The maximum time between two copies of a segment. It allows for two capture points with different clocks.
const MAX_DUPLICATE_DELAY: Duration = Duration::from_millis(500);
/// The table of observations is cleared when it reaches this number of entries.
const MAX_OBSERVATIONS: usize = 8192;

/// The fields of a segment that a NAT preserves.
#[derive(PartialEq, Eq, Hash)]
struct SegmentFingerprint {
    sequence_number: u32,
    ack_number: u32,
    wire_length: u32,
    flags: TcpFlags,
}

/// The flow in which a segment was seen, and the fields that a NAT can rewrite.
struct SegmentObservation<F> {
    flow: F,
    time: Timestamp,
    source: Endpoint,
    destination: Endpoint,
    hop_limit: u8,
}

impl<F> SegmentObservation<F> {
    /// Returns whether `segment`, which has the same fingerprint and arrived at `time`, is a translated copy.
    fn is_original_of(&self, segment: &TcpSegment, time: Timestamp) -> bool {
        let TcpSegment { source, destination, .. } = *segment;
        let is_translated =
            self.source.get_ip() != source.get_ip() || self.destination.get_ip() != destination.get_ip();
        // Unrelated flows in generated captures often share sequence numbers, so one more match is required: a router
        // between the copies, or an unchanged client port.
        let is_related = self.hop_limit != segment.hop_limit
            || self.source.port.max(self.destination.port) == source.port.max(destination.port)
            || (segment.flags == TcpFlags::SYN && self.source.port == source.port);
        is_translated && is_related && !time.differs_by_more_than(self.time, MAX_DUPLICATE_DELAY)
    }
}

/// The initial segments of recent flows. `F` identifies a flow.
pub struct NatDeduplicator<F> {
    observations: HashMap<SegmentFingerprint, SegmentObservation<F>>,
}

impl<F> Default for NatDeduplicator<F> {
    fn default() -> Self {
        Self { observations: HashMap::default() }
    }
}

impl<F: Copy> NatDeduplicator<F> {
    /// Returns the flow in which `segment` was recently seen under other addresses. If there is none, records that
    /// `segment` was seen in `flow` at `time`.
    pub fn find_original_flow(&mut self, segment: &TcpSegment, time: Timestamp, flow: F) -> Option<F> {
        let TcpSegment { source, destination, hop_limit, sequence_number, ack_number, flags, .. } = *segment;
        let fingerprint =
            SegmentFingerprint { sequence_number, ack_number, wire_length: segment.get_wire_length(), flags };
        if let Some(observation) = self.observations.get(&fingerprint)
            && observation.is_original_of(segment, time)
        {
            return Some(observation.flow);
        }
        if self.observations.len() == MAX_OBSERVATIONS {
            self.observations.clear();
        }
        self.observations.insert(fingerprint, SegmentObservation { flow, time, source, destination, hop_limit });
        None
    }
}
