//! A step of the capturing host's clock changes no finding, and times are still displayed as they were recorded.

use std::ops::Range;

use serde_json::Value as Json;

use crate::support::command::run_amqpscope_with_stdin;
use crate::support::directory::TestDirectory;
use crate::support::fixtures::PcapRecords;
use crate::support::json::{as_array, collect_field, get_rules};
use crate::support::packet::{ParsedCapture, build_pcap};

const HOUR: i32 = 3_600;
const TIMED_FIXTURES: [&str; 3] =
    ["amqp091/stuck-delivery.pcap", "amqp091/heartbeat-timeout.pcap", "amqp091/healthy-idle.pcap"];

fn get_seconds(record: &[u8]) -> u32 {
    u32::from_le_bytes(*record.first_chunk().unwrap())
}

/// Returns `records` with `seconds` added to the timestamps in `range`.
fn shift_records(records: &[Vec<u8>], range: Range<usize>, seconds: i32) -> Vec<Vec<u8>> {
    let mut records = records.to_vec();
    for record in &mut records[range] {
        let shifted = get_seconds(record).strict_add_signed(seconds);
        record[..4].copy_from_slice(&shifted.to_le_bytes());
    }
    records
}

/// Returns the index of the first record after the longest silence.
fn find_longest_silence(records: &[Vec<u8>]) -> usize {
    (1..records.len()).max_by_key(|&index| get_seconds(&records[index]) - get_seconds(&records[index - 1])).unwrap()
}

/// Returns the verdicts and the duration in whole seconds of the merged `files`, which are named in reverse order.
fn analyze_files(files: &[Vec<u8>]) -> (Vec<Vec<Json>>, f64) {
    let directory = TestDirectory::new();
    let names: Vec<_> = (0..files.len()).rev().map(|index| index.to_string()).collect();
    for (name, content) in names.iter().zip(files) {
        directory.write_file(name, content);
    }
    let arguments: Vec<_> = ["report", "--json"].into_iter().chain(names.iter().map(String::as_str)).collect();
    let report = directory.run_amqpscope(&arguments).into_json();
    let verdicts =
        ["rule", "severity", "confidence", "count"].map(|key| collect_field(as_array(&report["findings"]), key));
    (verdicts.into(), report["capture"]["duration"].as_f64().unwrap().round())
}

#[test]
fn step_in_either_direction_changes_no_finding() {
    for fixture in TIMED_FIXTURES {
        let pcap = PcapRecords::from_fixture(fixture);
        let length = pcap.records.len();
        let expected = analyze_files(&[pcap.build_file(&pcap.records)]);
        for index in [length / 2, find_longest_silence(&pcap.records)] {
            // A forward step takes two senders to prove, and only one packet follows a fatal silence.
            for seconds in [-HOUR, -7, HOUR].into_iter().filter(|&seconds| seconds < 0 || index + 1 < length) {
                let file = pcap.build_file(&shift_records(&pcap.records, index..length, seconds));
                assert_eq!(analyze_files(&[file]), expected, "{fixture}: {seconds} s at record {index}");
            }
        }
    }
}

#[test]
fn backward_step_is_detected_without_tcp_timestamps() {
    for fixture in TIMED_FIXTURES {
        let original = PcapRecords::from_fixture(fixture);
        // Encoding the segments again omits their options.
        let pcap =
            PcapRecords::parse(&build_pcap(&ParsedCapture::from_bytes(original.build_file(&original.records)).packets));
        let file = pcap.build_file(&shift_records(&pcap.records, 15..pcap.records.len(), -HOUR));
        assert_eq!(analyze_files(&[file]), analyze_files(&[pcap.build_file(&pcap.records)]), "{fixture}");
    }
}

#[test]
fn rotated_files_stay_in_order_across_a_step() {
    for fixture in TIMED_FIXTURES {
        let pcap = PcapRecords::from_fixture(fixture);
        let length = pcap.records.len();
        let expected = analyze_files(&[pcap.build_file(&pcap.records)]);
        // The step is within the first file, between the first two, and within the second.
        for index in [8, 12, 16] {
            for seconds in [-HOUR, -3, HOUR] {
                let records = shift_records(&pcap.records, index..length, seconds);
                let files = [0..12, 12..20, 20..length].map(|range| pcap.build_file(&records[range]));
                assert_eq!(analyze_files(&files), expected, "{fixture}: {seconds} s at record {index}");
            }
        }
    }
}

#[test]
fn single_corrupt_timestamp_is_not_a_step() {
    let pcap = PcapRecords::from_fixture(TIMED_FIXTURES[0]);
    let expected = analyze_files(&[pcap.build_file(&pcap.records)]);
    for seconds in [-1_000 * HOUR, 1_000 * HOUR] {
        assert_eq!(analyze_files(&[pcap.build_file(&shift_records(&pcap.records, 10..11, seconds))]), expected);
    }
}

#[test]
fn packets_that_are_out_of_order_are_not_a_step() {
    // An earlier connection is written in the middle of a later one, as from a second interface.
    let pcap = PcapRecords::from_fixture(TIMED_FIXTURES[0]);
    let other = PcapRecords::from_fixture("amqp091/double-ack.pcap").records;
    let index = find_longest_silence(&pcap.records);
    let distance = get_seconds(&pcap.records[0]).wrapping_sub(get_seconds(&other[0])).cast_signed();
    let other = shift_records(&other, 0..other.len(), distance - 10);
    let file = pcap.build_file(&[&pcap.records[..index], &other, &pcap.records[index..]].concat());
    let output = run_amqpscope_with_stdin(&["report", "--json", "-"], &file);
    assert_eq!(output.stderr, "");
    assert!(get_rules(&output.into_json()).contains(&"stuck-delivery"));
}

#[test]
fn times_are_displayed_as_recorded_and_the_step_is_mentioned() {
    let pcap = PcapRecords::from_fixture("amqp091/double-ack.pcap");
    let length = pcap.records.len();
    let list_frames = |range| {
        let file = pcap.build_file(&shift_records(&pcap.records, range, -HOUR));
        run_amqpscope_with_stdin(&["frames", "--json", "-"], &file)
    };
    let stepped = list_frames(30..length).assert_stderr_contains("clock stepped back by 1 h").into_json_lines();
    let unshifted = list_frames(0..0).into_json_lines();
    let shifted = list_frames(0..length).into_json_lines();
    assert_eq!(stepped.len(), unshifted.len());
    for (index, frame) in stepped.iter().enumerate() {
        let expected = if frame["packet"].as_u64() > Some(30) { &shifted[index] } else { &unshifted[index] };
        assert_eq!(frame, expected);
    }
}
