//! Saving a live capture with `-w` and `--ring`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::Value as Json;

use super::live_capture::LiveCapture;
use crate::support::broker::TestBroker;
use crate::support::command::{OUTPUT_TIMEOUT, get_stdout, require_tool, run_amqpscope};
use crate::support::directory::TestDirectory;
use crate::support::json::get_alarm_rules;

const RING_SIZE: u64 = 64 << 10;

fn replay_capture(path: &Path) -> Json {
    run_amqpscope(&["report", "--json", path.to_str().unwrap()]).into_json()
}

/// Polls `condition`, and panics if it does not hold within [`OUTPUT_TIMEOUT`].
#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < OUTPUT_TIMEOUT, "the condition did not hold within {OUTPUT_TIMEOUT:?}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Asserts that `path` is a private, gap-free ring that tshark accepts, and that has the double ack.
#[track_caller]
fn assert_ring_has_fault(path: &Path) {
    let report = replay_capture(path);
    // The client runs repeat their message ids, so a ring that holds several of them has further findings.
    assert!(get_alarm_rules(&report).contains(&"double-ack"), "{report}");
    assert_eq!(report["capture"]["gaps"], 0);
    assert!(path.metadata().unwrap().len() <= RING_SIZE);
    assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
    if let Some(mut tshark) = require_tool("tshark") {
        assert_eq!(get_stdout(tshark.arg("-nr").arg(path)).lines().count(), report["capture"]["packets"]);
    }
}

#[test]
fn saved_capture_is_private_and_replays_to_the_same_report() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    directory.write_file("saved.pcap", "an existing, world-readable file");
    let path = directory.get_path("saved.pcap");
    let capture = LiveCapture::start_report(&broker, &["-w", path.to_str().unwrap()]);
    // This non-AMQP traffic is not saved, so it must not use packet numbers in the live report either.
    broker.run_client(&["chatter"]);
    broker.run_client(&["double-ack"]);
    broker.run_client(&["miss-heartbeats"]);
    let live = capture.stop_and_parse_json();
    let replayed = replay_capture(&path);

    assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
    assert_eq!(get_alarm_rules(&live), ["double-ack", "heartbeat-timeout"]);
    for key in ["findings", "methods", "connections", "queues"] {
        assert_eq!(replayed[key], live[key], "{key}");
    }
    assert_eq!(memchr::memmem::find(&std::fs::read(&path).unwrap(), b"chatter"), None);
}

#[test]
fn ring_retains_the_latest_packets_within_its_size() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    let path = directory.get_path("ring.pcap");
    let capture = LiveCapture::start_report(&broker, &["-w", path.to_str().unwrap(), "--ring", "64KiB"]);
    broker.run_client(&["healthy", "--count", "60", "--size", "2000"]);
    broker.run_client(&["double-ack"]);
    let live = capture.stop_and_parse_json();
    let replayed = replay_capture(&path);

    assert!((32 << 10..=64 << 10).contains(&path.metadata().unwrap().len()));
    assert_eq!(directory.count_files(), 1);
    assert_eq!(get_alarm_rules(&live), ["double-ack"]);
    assert_eq!(get_alarm_rules(&replayed), ["double-ack"]);
    // The ring has dropped the start of the first connection, but nothing after that point.
    assert_eq!(replayed["capture"]["joined_late"], 1);
    assert_eq!(replayed["capture"]["gaps"], 0);
}

#[test]
fn ring_has_the_printed_fault_when_it_is_copied_or_killed_at_any_position() {
    let Some(broker) = TestBroker::acquire() else { return };
    // Each ring starts one client run later than the previous one. A run fills about a third of a ring, so the fault
    // is written before the first rotation, and after one to four of them.
    let mut rings = Vec::new();
    for index in 0..6 {
        if index > 0 {
            broker.run_client(&["healthy", "--count", "4", "--size", "2000"]);
        }
        let directory = TestDirectory::new();
        let arguments = ["report", "--follow", "-i", "lo", "-w", "ring.pcap", "--ring", "64KiB"];
        rings.push((LiveCapture::start(&mut directory.build_live_command(&broker, &arguments)), directory));
    }
    broker.run_client(&["double-ack"]);
    for (mut capture, directory) in rings {
        capture.wait_for_text("error[double-ack]");
        let copy_directory = TestDirectory::new();
        std::fs::copy(directory.get_path("ring.pcap"), copy_directory.get_path("copy.pcap")).unwrap();
        capture.kill_process();
        assert_ring_has_fault(&copy_directory.get_path("copy.pcap"));
        assert_ring_has_fault(&directory.get_path("ring.pcap"));
        assert_eq!(directory.count_files(), 1);
    }
}

#[test]
fn saved_file_opens_before_the_first_packet() {
    let Some(broker) = TestBroker::acquire() else { return };
    for ring_options in [&[][..], &["--ring", "1MB"]] {
        let directory = TestDirectory::new();
        let path = directory.get_path("idle.pcap");
        let options = [&["-f", "tcp port 1", "-w", path.to_str().unwrap()], ring_options].concat();
        LiveCapture::start_report(&broker, &options).kill_process();
        assert_eq!(replay_capture(&path)["capture"]["packets"], 0);
    }
}

#[test]
fn packets_are_saved_while_nothing_reads_the_output() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    let path = directory.get_path("saved.pcap");
    let mut command = directory.build_live_command(&broker, &["frames", "--json", "-i", "lo", "-w", "saved.pcap"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| path.exists());
    // These frames exceed the capacity of the pipe.
    broker.run_client(&["healthy", "--count", "200"]);
    broker.run_client(&["double-ack"]);
    wait_until(|| get_alarm_rules(&replay_capture(&path)).contains(&"double-ack"));
    child.kill().unwrap();
    child.wait().unwrap();
}

#[test]
fn run_that_fails_to_start_changes_no_file() {
    let Some(broker) = TestBroker::acquire() else { return };
    let failures: [&[&str]; 4] = [
        &["--", "no-such-command"],
        &["--ring", "1MB", "--", "no-such-command"],
        &["-i", "lo", "-f", "invalid filter"],
        &["-i", "lo", "--ring", "1"],
    ];
    for options in failures {
        let directory = TestDirectory::new();
        directory.write_file("keep.pcap", "old");
        for name in ["keep.pcap", "new.pcap"] {
            let arguments = [&["check", "--junit", "result.xml", "-w", name], options].concat();
            directory.run_live(&broker, &arguments).assert_exit_code(2);
        }
        assert_eq!((directory.count_files(), directory.read_file("keep.pcap")), (1, "old".into()), "{options:?}");
    }
}

#[test]
fn key_log_of_a_wrapped_command_is_removed_after_sigkill() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    let script = r#"test -f "$SSLKEYLOGFILE" && kill -KILL $PPID"#;
    let mut command = directory.build_live_command(&broker, &["report", "--", "sh", "-c", script]);
    assert_eq!(command.env("TMPDIR", directory.as_ref()).output().unwrap().status.code(), None);
    wait_until(|| directory.count_files() == 0);
}
