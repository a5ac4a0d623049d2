//! Output that is written while the input is still open, and failures to write it.

use std::collections::BTreeMap;
use std::io::Write;

use crate::support::command::{
    CommandOutput, OUTPUT_TIMEOUT, build_command, get_binary_path, run_amqpscope, spawn_line_reader,
};
use crate::support::fixtures::PcapRecords;
use crate::support::json::as_array;

const CAPTURE: &str = "amqp091/double-ack.pcap";
/// The number of the packet in [`CAPTURE`] that carries the broker's `channel.close`.
const CLOSE_PACKET: usize = 41;

/// Pipes [`CAPTURE`] up to [`CLOSE_PACKET`] to amqpscope, and asserts that it prints `expected` while stdin is open.
fn assert_prints_before_eof(arguments: &[&str], expected: &str) {
    let pcap = PcapRecords::from_fixture(CAPTURE);
    let mut child = build_command(get_binary_path()).args(arguments).arg("-").spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(&pcap.build_file(&pcap.records[..CLOSE_PACKET])).unwrap();

    let lines = spawn_line_reader(child.stdout.take().unwrap());
    let is_printed = std::iter::from_fn(|| lines.recv_timeout(OUTPUT_TIMEOUT).ok()).any(|line| line.contains(expected));
    drop(stdin);
    assert!(child.wait().unwrap().success());
    assert!(is_printed, "{arguments:?} did not print {expected:?} before EOF");
}

#[test]
fn stdin_is_analyzed_incrementally() {
    assert_prints_before_eof(&["frames"], "unknown delivery tag 3");
    assert_prints_before_eof(&["report", "--follow"], "error[double-ack]");
    assert_prints_before_eof(&["report", "--follow", "--json"], r#""rule":"double-ack""#);
}

#[test]
fn replayed_follow_events_equal_the_report() {
    for capture in [CAPTURE, "amqp091/heartbeat-timeout.pcap", "clients/amqplib-healthy-dead-letter-policy.pcap"] {
        let mut findings_by_id = BTreeMap::new();
        for mut finding in run_amqpscope(&["report", "--follow", "--json", capture]).into_json_lines() {
            let event = finding.as_object_mut().unwrap().remove("event").unwrap();
            let id = finding["id"].as_u64().unwrap();
            let is_new = findings_by_id.remove(&id).is_none();
            assert_eq!(is_new, event == "raised", "{capture}: {event} {finding}");
            if event != "withdrawn" {
                findings_by_id.insert(id, finding);
            }
        }
        let mut expected = as_array(&run_amqpscope(&["report", "--json", capture]).into_json()["findings"]).to_vec();
        expected.sort_by_key(|finding| finding["id"].as_u64());
        assert_eq!(findings_by_id.into_values().collect::<Vec<_>>(), expected, "{capture}");
    }
}

#[test]
fn closed_stdout_exits_0_without_a_message() {
    for arguments in [&["report"][..], &["report", "--json"], &["report", "--follow"], &["frames"], &["messages"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = build_command(get_binary_path()).args(arguments).arg(CAPTURE).stdout(writer).output().unwrap();
        assert_eq!(CommandOutput::from(output).assert_exit_code(0).stderr, "", "{arguments:?}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn write_to_a_full_disk_exits_2() {
    for subcommand in ["report", "frames", "messages"] {
        let full_device = std::fs::File::options().write(true).open("/dev/full").unwrap();
        let output = build_command(get_binary_path()).args([subcommand, CAPTURE]).stdout(full_device).output().unwrap();
        CommandOutput::from(output).assert_error("No space left");
    }
}
