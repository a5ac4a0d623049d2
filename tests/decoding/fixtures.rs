//! Decoding of the recorded captures: frame counts, and independence from how TCP carried the bytes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use amqpscope::base::Side;
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value as Json, json};

use crate::support::build_proptest_config;
use crate::support::decoder::{RecordedFrame, decode_capture};
use crate::support::fixtures::{get_capture_path, list_captures, read_key_log};
use crate::support::packet::{Packet, ParsedCapture};
use crate::support::rng::SeededRng;

/// Returns a JSON object with the number of occurrences of each of `names`.
fn count_names<'a>(names: impl Iterator<Item = &'a str>) -> Json {
    let mut counts = BTreeMap::<_, u64>::new();
    for name in names {
        *counts.entry(name).or_default() += 1;
    }
    json!(counts)
}

#[test]
fn frame_counts_of_every_fixture_match_tshark() {
    for path in ["amqp091", "amqp10", "clients", "suite", "tls"].into_iter().flat_map(list_captures) {
        let expected: Json = serde_json::from_slice(&std::fs::read(path.with_extension("json")).unwrap()).unwrap();
        let decoded = decode_capture(&ParsedCapture::open(&path), &read_key_log(&path));
        // The recorded counts include neither protocol headers nor the names of SASL frames.
        if expected["frames"].as_object().is_some_and(|counts| !counts.is_empty()) {
            let frame_types = decoded.frames.iter().map(|frame| frame.frame_type);
            let counts = count_names(frame_types.filter(|&frame_type| frame_type != "protocol-header"));
            assert_eq!(counts, expected["frames"], "{}", path.display());
        }
        if expected["methods"].is_object() {
            let methods = decoded.frames.iter().filter(|frame| frame.frame_type == "method").map(|frame| frame.name);
            let counts = count_names(methods.filter(|name| !name.starts_with("sasl")));
            assert_eq!(counts, expected["methods"], "{}", path.display());
        }
        if path.to_string_lossy().contains("healthy") && expected["must"] == json!([]) {
            assert!(decoded.anomalies.is_empty(), "{}: {:?}", path.display(), decoded.anomalies);
        }
    }
}

fn generate_capture_path() -> impl Strategy<Value = PathBuf> {
    let names = vec![
        "amqp091/healthy-every-field",
        "amqp091/healthy-work-queue",
        "amqp10/amqp10-healthy",
        "tls/tls12-double-ack",
        "tls/tls13-double-ack",
    ];
    prop::sample::select(names).prop_map(get_capture_path)
}

/// Splits `packet` into segments of `segment_size` bytes, adds one that overlaps them, and shuffles all of them.
fn split_and_shuffle(packet: &Packet, segment_size: usize, rng: &mut SeededRng) -> Vec<Packet> {
    let mut segments = packet.split(segment_size);
    let length = packet.payload.len();
    if length > 0 {
        let start = rng.next_below(length);
        segments.push(packet.slice(start..start + 1 + rng.next_below(length - start)).with_push_flag());
        for index in 1..segments.len() {
            segments.swap(index, rng.next_below(index + 1));
        }
    }
    segments
}

/// Returns whether `sequence` contains each of `frames` in order, comparing the channel, the name and the fields.
fn is_subsequence<'a>(
    mut frames: impl Iterator<Item = &'a RecordedFrame>,
    mut sequence: impl Iterator<Item = &'a RecordedFrame>,
) -> bool {
    frames.all(|frame| {
        sequence.any(|other| other.channel == frame.channel && other.name == frame.name && other.fields == frame.fields)
    })
}

proptest! {
    #![proptest_config(build_proptest_config(40))]

    #[test]
    fn frames_are_independent_of_segmentation_reordering_and_duplication(
        path in generate_capture_path(),
        segment_size in prop_oneof![2..16_usize, 16..1500_usize],
        seed: u64,
    ) {
        let mut capture = ParsedCapture::open(&path);
        let key_log = read_key_log(&path);
        let expected = decode_capture(&capture, &key_log);

        let mut rng = SeededRng::new(seed);
        let segments = capture.packets.iter().flat_map(|packet| split_and_shuffle(packet, segment_size, &mut rng));
        capture.packets = segments.collect();
        prop_assert_eq!(decode_capture(&capture, &key_log), expected);
    }

    #[test]
    fn packet_loss_produces_no_spurious_frame_or_framing_error(
        path in generate_capture_path(),
        lost_indices in prop::collection::vec(any::<Index>(), 1..8),
    ) {
        let mut capture = ParsedCapture::open(&path);
        let key_log = read_key_log(&path);
        let complete = decode_capture(&capture, &key_log);
        for lost_index in lost_indices {
            capture.packets.remove(lost_index.index(capture.packets.len()));
        }
        let incomplete = decode_capture(&capture, &key_log);

        for anomaly in &incomplete.anomalies {
            prop_assert!(anomaly == "gap" || anomaly == "sync lost", "{:?}", incomplete.anomalies);
        }
        for sender in Side::BOTH {
            // The loss can change the connection numbers, so each connection is compared with all frames.
            for connection in 1..=incomplete.client_addresses.len() {
                prop_assert!(is_subsequence(
                    incomplete.frames.iter().filter(|frame| frame.sender == sender && frame.connection == connection),
                    complete.frames.iter().filter(|frame| frame.sender == sender),
                ));
            }
        }
    }
}
