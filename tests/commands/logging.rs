//! `-v` and `-vv` explain the analyzer's decisions on standard error, and log nothing from the wire.

use std::fs;

use amqpscope::base::Side;

use crate::support::capture_builder::CaptureBuilder;
use crate::support::command::{CommandOutput, run_amqpscope, run_amqpscope_with_stdin};
use crate::support::fixtures::{PcapRecords, find_key_log, list_all_captures, read_key_log};

const CAPTURE: &str = "amqp091/double-ack.pcap";

/// Asserts that exactly one line of the log in `output` contains all of `expected_parts`.
#[track_caller]
fn assert_logged_once(output: &CommandOutput, expected_parts: &[&str]) {
    let is_match = |line: &&str| expected_parts.iter().all(|part| line.contains(part));
    assert_eq!(output.stderr.lines().filter(is_match).count(), 1, "{expected_parts:?} in:\n{}", output.stderr);
}

#[test]
fn verbosity_changes_only_standard_error() {
    for command in ["report", "frames", "messages", "check", "snapshot"] {
        let quiet = run_amqpscope(&[command, CAPTURE]);
        let verbose = run_amqpscope(&[command, "-v", CAPTURE]);
        let debug = run_amqpscope(&[command, "-vv", CAPTURE]);
        assert_eq!(quiet.stderr, "", "{command}");
        assert!(verbose.stderr.contains("INFO") && !verbose.stderr.contains("DEBUG"), "{}", verbose.stderr);
        assert!(debug.stderr.contains("DEBUG"), "{}", debug.stderr);
        for output in [verbose, debug] {
            assert_eq!(output.stdout, quiet.stdout, "{command}");
            assert_eq!(output.exit_code, quiet.exit_code, "{command}");
        }
    }
}

#[test]
fn log_says_why_a_flow_is_or_is_not_analyzed() {
    let amqp = run_amqpscope(&["report", "-v", CAPTURE]);
    assert_logged_once(&amqp, &["flow is analyzed as an AMQP connection", "broker=127.0.0.1:5672", "reason="]);

    let excluded = run_amqpscope(&["report", "-v", "--port", "1", CAPTURE]);
    assert_logged_once(&excluded, &["flow is not analyzed", "127.0.0.1:5672", "--port selects neither port"]);
    assert_logged_once(&excluded, &["total skipped packets", "excluded_by_port=47"]);

    let mut builder = CaptureBuilder::default();
    let mut connection = builder.create_connection();
    builder.send(&mut connection, Side::Client, b"GET /orders HTTP/1.1\r\nHost: shop\r\n\r\n");
    let http = run_amqpscope_with_stdin(&["report", "-v", "-"], &builder.output);
    assert_logged_once(&http, &["flow is not analyzed", "192.0.2.1", "reason="]);
}

#[test]
fn log_says_where_synchronization_was_lost_and_restored() {
    // Packet 22 is the second publish. After its removal, the third publish is packet 23.
    let mut pcap = PcapRecords::from_fixture(CAPTURE);
    pcap.records.remove(21);
    let output = run_amqpscope_with_stdin(&["report", "-v", "-"], &pcap.build_file(&pcap.records));
    assert_logged_once(&output, &["frame synchronization lost", "sender=client", "packet=", "offset=", "cause="]);
    assert_logged_once(&output, &["frame synchronization restored", "sender=client", "packet=23"]);
}

#[test]
fn log_says_why_a_finding_was_withheld() {
    let output = run_amqpscope(&["report", "-v", "amqp091/bad-frame-end.pcap"]);
    assert_logged_once(&output, &["finding withheld", "connection-churn", "frames of the connection are missing"]);
}

#[test]
fn skipped_packets_are_logged_once_per_cause() {
    const LINK_TYPE_OFFSET: usize = 20;
    const LINKTYPE_USER0: u32 = 147;
    let mut pcap = PcapRecords::from_fixture(CAPTURE);
    let truncate_record = |record: &Vec<u8>| {
        // A record header holds the timestamp, the captured length and the original length.
        [&record[..8], &20_u32.to_le_bytes(), &record[12..16], &record[16..][..20]].concat()
    };
    let truncated_records: Vec<_> = pcap.records.iter().map(truncate_record).collect();
    let truncated = run_amqpscope_with_stdin(&["report", "-vv", "-"], &pcap.build_file(&truncated_records));
    assert_logged_once(&truncated, &["skipping packets", "reason=Truncated"]);
    assert_logged_once(&truncated, &["undissected=47"]);

    pcap.header[LINK_TYPE_OFFSET..].copy_from_slice(&LINKTYPE_USER0.to_le_bytes());
    let unsupported = run_amqpscope_with_stdin(&["report", "-vv", "-"], &pcap.build_file(&pcap.records));
    assert_logged_once(&unsupported, &["skipping packets", "reason=UnsupportedLinkType(147)"]);
    assert_logged_once(&unsupported, &["undissected=47"]);
}

/// `run_amqpscope` itself fails if the output contains the fixtures' password in any encoding.
#[test]
fn debug_log_contains_no_secret_name_or_payload() {
    // These occur in the bodies, the queue and client names, and the client properties of most fixtures.
    const WIRE_TEXTS: [&str; 4] = ["example.com", "orders", "worker", "Pika"];
    const HEX_PREFIX_LENGTH: usize = 16;
    for capture in list_all_captures() {
        let key_log_path = find_key_log(&capture);
        let mut arguments = vec!["report", "-vv", "-"];
        if let Some(path) = &key_log_path {
            arguments.extend(["--keylog", path.to_str().unwrap()]);
        }
        let output = run_amqpscope_with_stdin(&arguments, &fs::read(&capture).unwrap()).assert_exit_code(0);
        // The key log's path is logged, and may contain any text.
        let lines = output.stderr.lines().filter(|line| !line.contains("using a TLS key log"));
        let log = lines.collect::<String>();
        assert!(log.contains("DEBUG"), "{}", capture.display());

        let key_log = String::from_utf8(read_key_log(&capture)).unwrap();
        let key_lines = key_log.lines().filter(|line| !line.starts_with('#'));
        let hex_prefixes = key_lines.flat_map(|line| line.split(' ').skip(1)).map(|hex| &hex[..HEX_PREFIX_LENGTH]);
        for text in hex_prefixes.chain(WIRE_TEXTS) {
            assert!(!log.contains(text), "the log of {} contains {text:?}:\n{}", capture.display(), output.stderr);
        }
    }
}
