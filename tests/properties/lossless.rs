//! Segmentation, reordering and duplication of packets change neither the frames nor the findings.

use std::collections::BTreeSet;
use std::time::Duration;

use amqpscope::capture::TcpFlags;

use super::runner::{AnalysisResult, Fixture, check_property};
use crate::support::packet::Packet;
use crate::support::rng::SeededRng;

/// Splits each payload at random offsets.
fn split_segments(packets: &mut Vec<Packet>, rng: &mut SeededRng) {
    // Large fixtures get larger segments, which bounds the number of packets.
    let total_length: usize = packets.iter().map(|packet| packet.payload.len()).sum();
    let max_segment_size = rng.choose(&[3, 20, 200, 1400]).max(total_length / 1000);
    for packet in std::mem::take(packets) {
        let mut start = 0;
        loop {
            let end = packet.payload.len().min(start + 1 + rng.next_below(max_segment_size));
            packets.push(packet.slice(start..end));
            if end == packet.payload.len() {
                break;
            }
            start = end;
        }
    }
}

/// Swaps adjacent packets of a connection that are less than 1 ms apart, as the queues of a capturing host can. The
/// timestamps stay in their original order.
fn reorder_packets(packets: &mut [Packet], rng: &mut SeededRng) {
    let timestamps: Vec<_> = packets.iter().map(|packet| packet.time).collect();
    let swap_interval = rng.choose(&[2, 5, 20]);
    let get_flow_key = |Packet { segment, .. }: &Packet| {
        (segment.source.min(segment.destination), segment.source.max(segment.destination))
    };
    let mut started_directions = BTreeSet::new();
    for index in 1..packets.len() {
        let earlier = &packets[index - 1];
        let later = &packets[index];
        let is_adjacent = get_flow_key(earlier) == get_flow_key(later)
            && later.time.abs_diff(earlier.time) < Duration::from_millis(1);
        // An RST before the SYN that it refuses would belong to no connection.
        let is_refusal = earlier.segment.flags.contains(TcpFlags::SYN) && later.segment.flags.contains(TcpFlags::RST);
        // Without a SYN, the first segment defines where its direction starts, so moving it would lose bytes.
        let starts_midstream = started_directions.insert((earlier.segment.source, earlier.segment.destination))
            && !earlier.segment.flags.contains(TcpFlags::SYN)
            && !earlier.payload.is_empty();
        if is_adjacent && !is_refusal && !starts_midstream && rng.is_one_in(swap_interval) {
            packets.swap(index - 1, index);
        }
    }
    for (packet, timestamp) in packets.iter_mut().zip(timestamps) {
        packet.time = timestamp;
    }
}

/// Retransmits random packets: about half of them completely, and the others as a random range of their payload.
fn duplicate_packets(packets: &mut Vec<Packet>, rng: &mut SeededRng) {
    let duplicate_interval = rng.choose(&[1, 3, 10]);
    for packet in std::mem::take(packets) {
        packets.push(packet.clone());
        if rng.is_one_in(duplicate_interval) {
            let length = packet.payload.len();
            let start = rng.next_below(2 * length + 1);
            if start < length {
                packets.push(packet.slice(start..start + 1 + rng.next_below(length - start)));
            } else {
                packets.push(packet);
            }
        }
    }
}

/// Returns the severity, rule, confidence and count of each finding, sorted.
fn summarize_findings(result: &AnalysisResult) -> Vec<String> {
    // `nagle-delay` is inferred from the order of data segments and ACKs, which the transformations change.
    let findings = result.findings.iter().filter(|finding| finding.rule.id != "nagle-delay");
    let mut summaries: Vec<_> = findings
        .map(|finding| format!("{}[{}] {:?} x{}", finding.severity, finding.rule.id, finding.confidence, finding.count))
        .collect();
    summaries.sort();
    summaries
}

fn find_difference(_: &Fixture, original: &AnalysisResult, transformed: &AnalysisResult) -> Option<String> {
    let expected = summarize_findings(original);
    let actual = summarize_findings(transformed);
    if actual != expected {
        Some(format!("expected the findings {expected:?}, found {actual:?}"))
    } else if transformed.frames != original.frames {
        Some("the frames differ".into())
    } else {
        None
    }
}

fn check_all_fixtures(round_count: u64, transform: impl Fn(&mut Vec<Packet>, &mut SeededRng)) {
    check_property(|_| true, round_count, transform, find_difference);
}

#[test]
fn segmentation_preserves_frames_and_findings() {
    check_all_fixtures(2, split_segments);
}

#[test]
fn reordering_preserves_frames_and_findings() {
    check_all_fixtures(3, |packets, rng| reorder_packets(packets, rng));
}

#[test]
fn duplication_preserves_frames_and_findings() {
    check_all_fixtures(2, duplicate_packets);
}

#[test]
fn combined_transformations_preserve_frames_and_findings() {
    check_all_fixtures(2, |packets, rng| {
        split_segments(packets, rng);
        duplicate_packets(packets, rng);
        reorder_packets(packets, rng);
    });
}
