//! `amqpscope snapshot`: its content, its determinism, and the compatibility of stored snapshots.

use amqpscope::snapshot::FORMAT_VERSION;
use serde_json::json;

use super::{DOUBLE_ACK, SUITE, read_truncated_capture};
use crate::support::command::run_amqpscope;
use crate::support::directory::TestDirectory;
use crate::support::fixtures::get_fixture_path;

#[test]
fn nondeterministic_runs_produce_identical_snapshots() {
    let expected = run_amqpscope(&["snapshot", SUITE]).into_stdout();
    assert!(expected.contains("order.*.created"));
    for capture in ["suite/suite-run-b.pcap", "suite/suite-run-c.pcap"] {
        assert_eq!(run_amqpscope(&["snapshot", capture]).into_stdout(), expected, "{capture}");
    }
}

/// A change that fails this test also breaks users' stored snapshots. Do not edit a stored file: increment
/// `FORMAT_VERSION` and add one.
#[test]
fn stored_snapshot_of_every_format_version_still_matches() {
    let get_relative_path = |version| format!("snapshots/format-{version}.json");
    for version in 1..=FORMAT_VERSION {
        run_amqpscope(&["diff", &get_relative_path(version), SUITE]).assert_exit_code(0);
    }
    let latest = std::fs::read_to_string(get_fixture_path(&get_relative_path(FORMAT_VERSION))).unwrap();
    assert_eq!(run_amqpscope(&["snapshot", "--counts", SUITE]).stdout, latest.replace('\r', ""));
}

#[test]
fn timing_dependent_findings_are_omitted() {
    let snapshot = run_amqpscope(&["snapshot", DOUBLE_ACK]).into_json();
    assert_eq!(snapshot["findings"], json!([{"client": "orders-worker", "rule": "double-ack", "severity": "error"}]));
    assert_eq!(snapshot["clients"]["orders-worker"]["channel_ends"][0], "closed by the broker with error 406");

    let capture = "amqp091/nagle-delay.pcap";
    run_amqpscope(&["report", capture]).assert_stdout_contains("nagle-delay]");
    assert!(!run_amqpscope(&["snapshot", capture]).into_stdout().contains(r#""rule": "nagle-delay"#));
}

#[test]
fn amqp_1_0_uses_the_same_keys() {
    let snapshot = run_amqpscope(&["snapshot", "amqp10/amqp10-healthy.pcap"]).into_json();
    let client = &snapshot["clients"]["shop"];
    assert_eq!(client["publishes"]["amq.default"]["parcels"]["confirm_mode"], "confirms");
    assert_eq!(
        client["consumes"]["parcels"],
        json!({"ack_mode": "manual", "method": "subscribes", "prefetch": 5, "settles": ["acks"]})
    );
}

#[test]
fn filter_restricts_the_snapshot() {
    let snapshot = run_amqpscope(&["snapshot", "-Y", "client == \"worker\"", SUITE]).into_json();
    assert_eq!(snapshot["clients"].as_object().unwrap().keys().collect::<Vec<_>>(), ["worker"]);
    run_amqpscope(&["snapshot", "-Y", "client == \"nobody\"", SUITE]).assert_error("selects nothing");
}

#[test]
fn incomplete_capture_is_rejected_and_the_output_file_is_preserved() {
    let directory = TestDirectory::new();
    directory.write_file("truncated.pcap", read_truncated_capture(SUITE));
    directory.write_file("amqp.json", "old");
    let expected_error = "truncated.pcap: the capture is incomplete";

    directory.run_amqpscope(&["snapshot", "-o", "amqp.json", "truncated.pcap"]).assert_error(expected_error);
    assert_eq!(directory.read_file("amqp.json"), "old");
    assert_eq!(directory.count_files(), 2);
    directory.run_amqpscope(&["diff", "truncated.pcap", SUITE]).assert_error(expected_error);

    let output = directory.run_amqpscope(&["snapshot", "--allow-incomplete", "-o", "amqp.json", "truncated.pcap"]);
    output.assert_exit_code(0);
    assert!(directory.read_file("amqp.json").contains("shop.orders"));
}
