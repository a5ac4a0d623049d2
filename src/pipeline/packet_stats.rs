//! Counts all packets, so that a report on a capture without AMQP can describe what it contains instead.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::base::Timestamp;
use crate::base::text::{format_count, join_items};
use crate::capture::{Packet, PacketContent};
use crate::stream::DetectionState;

/// The number of ports that [`PacketStats::describe_other_traffic`] names.
const MAX_LISTED_PORTS: usize = 5;

/// Totals over all packets, and a breakdown of those that are not known to be AMQP.
#[derive(Default)]
pub struct PacketStats {
    pub packet_count: u64,
    /// The sum of the packets' lengths on the wire.
    pub byte_count: u64,
    /// The timestamp of the first packet.
    pub first_timestamp: Option<Timestamp>,
    /// The greatest timestamp, which is not the last packet's if the clock stepped backwards.
    pub last_timestamp: Option<Timestamp>,
    /// The key is the lower of a segment's two ports, which is usually the server's.
    tcp_counts_by_port: HashMap<u16, u64>,
    udp_count: u64,
    other_count: u64,
    /// The number of packets in `tcp_counts_by_port` that `--port` excluded.
    pub(super) port_filtered_count: u64,
}

impl PacketStats {
    #[inline]
    pub(super) fn count_packet(&mut self, packet: &Packet, detection_state: DetectionState) {
        self.packet_count += 1;
        self.byte_count += u64::from(packet.original_length);
        self.first_timestamp.get_or_insert(packet.packet_ref.time);
        self.last_timestamp = self.last_timestamp.max(Some(packet.packet_ref.time));
        if detection_state == DetectionState::Detected {
            return;
        }
        match &packet.content {
            PacketContent::Tcp(segment) => {
                let lower_port = segment.source.port.min(segment.destination.port);
                *self.tcp_counts_by_port.entry(lower_port).or_default() += 1;
            }
            PacketContent::Udp => self.udp_count += 1,
            _ => self.other_count += 1,
        }
    }

    /// Adds the counts of `later`, whose packets follow those of `self`.
    pub(super) fn merge_from(&mut self, later: &Self) {
        self.packet_count += later.packet_count;
        self.byte_count += later.byte_count;
        self.first_timestamp = self.first_timestamp.or(later.first_timestamp);
        self.last_timestamp = self.last_timestamp.max(later.last_timestamp);
        for (&port, count) in &later.tcp_counts_by_port {
            *self.tcp_counts_by_port.entry(port).or_default() += count;
        }
        self.udp_count += later.udp_count;
        self.other_count += later.other_count;
        self.port_filtered_count += later.port_filtered_count;
    }

    /// Describes the packets that are not AMQP, as in `47 TCP packets on ports 80, 443; 2 UDP packets`.
    pub fn describe_other_traffic(&self) -> String {
        let mut descriptions = Vec::new();
        let tcp_count: u64 = self.tcp_counts_by_port.values().sum();
        if tcp_count > 0 {
            descriptions.push(format!("{} on {}", format_count(tcp_count, "TCP packet"), self.describe_tcp_ports()));
        }
        if self.udp_count > 0 {
            descriptions.push(format_count(self.udp_count, "UDP packet"));
        }
        if self.other_count > 0 {
            descriptions.push(format_count(self.other_count, "other packet"));
        }
        if descriptions.is_empty() {
            return "no packets".into();
        }
        let mut text = descriptions.join("; ");
        if self.port_filtered_count > 0 {
            text += &format!(", and `--port` left out {}", format_count(self.port_filtered_count, "packet"));
        }
        text
    }

    /// Lists the ports with the most packets, in descending order of their count.
    fn describe_tcp_ports(&self) -> String {
        let mut port_counts: Vec<_> = self.tcp_counts_by_port.iter().collect();
        port_counts.sort_by_key(|&(port, count)| (Reverse(count), port));
        let noun = if port_counts.len() == 1 { "port" } else { "ports" };
        let ports = join_items(port_counts.iter().take(MAX_LISTED_PORTS).map(|(port, _)| port), ", ");
        let suffix = if port_counts.len() > MAX_LISTED_PORTS { " and more" } else { "" };
        format!("{noun} {ports}{suffix}")
    }
}
