//! An incomplete capture of healthy traffic produces no error, no warning, and no frame that was not sent.

use std::collections::BTreeSet;
use std::time::Duration;

use amqpscope::rules::Severity;

use super::runner::{AnalysisResult, Fixture, check_property};
use crate::support::json::as_array;
use crate::support::packet::Packet;
use crate::support::rng::SeededRng;

fn drop_random_packets(packets: &mut Vec<Packet>, rng: &mut SeededRng) {
    let loss_interval = rng.choose(&[2, 5, 20, packets.len().max(2)]);
    packets.retain(|_| !rng.is_one_in(loss_interval));
}

fn drop_packet_range(packets: &mut Vec<Packet>, rng: &mut SeededRng) {
    let start = rng.next_below(packets.len() + 1);
    let length = rng.next_below(packets.len() - start + 1);
    packets.drain(start..start + length);
}

/// Starts the capture at a random packet, and at a random offset in its payload.
fn drop_prefix(packets: &mut Vec<Packet>, rng: &mut SeededRng) {
    packets.drain(..rng.next_below(packets.len()));
    let length = packets[0].payload.len();
    if length > 0 {
        packets[0] = packets[0].slice(rng.next_below(length)..length);
    }
}

fn drop_suffix(packets: &mut Vec<Packet>, rng: &mut SeededRng) {
    packets.truncate(1 + rng.next_below(packets.len()));
}

/// Truncates every payload to one random length, as a snap length does.
fn truncate_payloads(packets: &mut Vec<Packet>, rng: &mut SeededRng) {
    let bound = rng.choose(&[16, 100, 1000]);
    let captured_length = rng.next_below(bound);
    for Packet { segment, payload, .. } in packets {
        segment.truncated_length += payload.len().saturating_sub(captured_length) as u32;
        payload.truncate(captured_length);
    }
}

fn drop_one_direction(packets: &mut Vec<Packet>, rng: &mut SeededRng) {
    let retains_client_packets = rng.is_one_in(2);
    packets.retain(|packet| {
        // A client's ephemeral port is higher than the broker's port.
        let is_from_client = packet.segment.source.port > packet.segment.destination.port;
        is_from_client == retains_client_packets
    });
}

fn step_clock_backward(packets: &mut [Packet], rng: &mut SeededRng) {
    let start = rng.next_below(packets.len());
    let step = Duration::from_millis(rng.choose(&[5, 900, 30_000, 3_600_000]));
    for packet in &mut packets[start..] {
        packet.time -= step;
    }
}

/// Returns whether an incomplete capture of `fixture` may raise `rule_id` as a warning or an error.
fn is_rule_allowed(fixture: &Fixture, rule_id: &str) -> bool {
    // A slow consumer is indistinguishable from a stalled one until its ack is captured.
    let is_slow_consumer = rule_id == "prefetch-stall" && fixture.name.contains("slow");
    is_slow_consumer || as_array(&fixture.expectation["may"]).iter().any(|allowed| allowed == rule_id)
}

fn find_false_positive(fixture: &Fixture, complete: &AnalysisResult, incomplete: &AnalysisResult) -> Option<String> {
    let mut alarms = incomplete.findings.iter().filter(|finding| finding.severity > Severity::Note);
    if let Some(finding) = alarms.find(|finding| !is_rule_allowed(fixture, finding.rule.id)) {
        return Some(format!("{}[{}]: {}", finding.severity, finding.rule.id, finding.message));
    }
    let sent_frames: BTreeSet<_> = complete.frames.values().flatten().collect();
    let spurious_frame = incomplete.frames.values().flatten().find(|frame| !sent_frames.contains(frame))?;
    Some(format!("decoded a frame that was not sent: {spurious_frame:?}"))
}

fn check_healthy_fixtures(round_count: u64, transform: impl Fn(&mut Vec<Packet>, &mut SeededRng)) {
    check_property(|fixture| fixture.name.contains("healthy"), round_count, transform, find_false_positive);
}

#[test]
fn random_loss_causes_no_false_positive() {
    check_healthy_fixtures(8, drop_random_packets);
}

#[test]
fn burst_loss_causes_no_false_positive() {
    check_healthy_fixtures(8, drop_packet_range);
}

#[test]
fn midstream_start_causes_no_false_positive() {
    check_healthy_fixtures(8, drop_prefix);
}

#[test]
fn early_end_causes_no_false_positive() {
    check_healthy_fixtures(4, drop_suffix);
}

#[test]
fn snap_length_causes_no_false_positive() {
    check_healthy_fixtures(4, truncate_payloads);
}

#[test]
fn unidirectional_capture_causes_no_false_positive() {
    check_healthy_fixtures(3, drop_one_direction);
}

#[test]
fn backward_clock_step_causes_no_false_positive() {
    check_healthy_fixtures(4, |packets, rng| step_clock_backward(packets, rng));
}

#[test]
fn combined_losses_cause_no_false_positive() {
    check_healthy_fixtures(8, |packets, rng| {
        drop_prefix(packets, rng);
        drop_suffix(packets, rng);
        drop_random_packets(packets, rng);
    });
}
