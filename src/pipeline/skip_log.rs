//! Logs the packets that are skipped before TCP reassembly, without writing a line per packet.

use foldhash::HashSet;
use tracing::{Level, info};

use crate::base::PacketRef;
use crate::capture::{DissectionError, FlowEndpoints, TcpSegment};

/// At most this many flows that `--port` excludes are logged individually. The totals include all of them.
const MAX_LOGGED_FLOWS: usize = 1_000;

/// Logs the first skipped packet of each flow or cause, and the totals at the end of the input.
#[derive(Default)]
pub struct SkipLog {
    logged_flows: HashSet<FlowEndpoints>,
    logged_errors: HashSet<DissectionError>,
    excluded_by_port_count: u64,
    undissected_count: u64,
}

impl SkipLog {
    /// Records a segment of which neither port is selected. This is frequent, so it does nothing unless logging is on.
    #[inline]
    pub fn record_excluded_segment(&mut self, packet_ref: PacketRef, segment: &TcpSegment) {
        if tracing::enabled!(Level::INFO) {
            self.log_excluded_segment(packet_ref, segment);
        }
    }

    #[cold]
    fn log_excluded_segment(&mut self, packet_ref: PacketRef, segment: &TcpSegment) {
        self.excluded_by_port_count += 1;
        if self.logged_flows.len() == MAX_LOGGED_FLOWS || !self.logged_flows.insert(segment.get_flow_endpoints()) {
            return;
        }
        info!(
            packet = packet_ref.packet_id.get_number(),
            source = %segment.source,
            destination = %segment.destination,
            reason = "--port selects neither port",
            "flow is not analyzed"
        );
        if self.logged_flows.len() == MAX_LOGGED_FLOWS {
            info!(limit = MAX_LOGGED_FLOWS, "further flows that --port excludes are not logged");
        }
    }

    #[cold]
    pub fn record_undissected_packet(&mut self, packet_ref: PacketRef, error: DissectionError) {
        self.undissected_count += 1;
        if tracing::enabled!(Level::INFO) && self.logged_errors.insert(error) {
            info!(packet = packet_ref.packet_id.get_number(), reason = ?error, "skipping packets");
        }
    }

    pub fn log_totals(&self) {
        if self.excluded_by_port_count + self.undissected_count > 0 {
            info!(
                excluded_by_port = self.excluded_by_port_count,
                undissected = self.undissected_count,
                "total skipped packets"
            );
        }
    }
}
