//! Findings on live traffic: AMQP 0-9-1, AMQP 1.0 and TLS.

use nix::sys::signal::Signal;
use serde_json::json;

use super::live_capture::LiveCapture;
use crate::support::broker::{CLIENT_SCRIPT, TestBroker};
use crate::support::command::{get_binary_path, get_stdout, is_successful, skip_test};
use crate::support::directory::TestDirectory;
use crate::support::json::get_alarm_rules;

const RHEA_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/clients/rhea.js");

#[test]
fn findings_are_printed_during_the_capture() {
    let Some(broker) = TestBroker::acquire() else { return };
    let mut capture = LiveCapture::start(broker.build_command(get_binary_path()).args(["-i", "any"]));
    broker.run_client(&["double-ack"]);
    capture.wait_for_text("error[double-ack]: delivery tag 3 was acked twice");
    broker.run_client(&["miss-heartbeats"]);
    capture.wait_for_text("error[heartbeat-timeout]");
    let stdout = capture.stop_with_signal(Signal::SIGINT);
    assert!(stdout.contains("2 connections"), "{stdout}");
    assert!(stdout.contains("verdict: 2 errors"), "{stdout}");
}

#[test]
fn healthy_traffic_raises_no_finding_over_ipv4_and_ipv6() {
    let Some(broker) = TestBroker::acquire() else { return };
    let capture = LiveCapture::start_report(&broker, &[]);
    for host in ["127.0.0.1", "::1"] {
        broker.run_client(&["healthy", "--host", host, "--count", "20", "--size", "100000"]);
    }
    let report = capture.stop_and_parse_json();
    assert_eq!(report["findings"], json!([]));
    assert_eq!(report["methods"]["basic.deliver"], 40);
    assert_eq!(report["capture"]["complete"], true);
}

#[test]
fn tls_is_decrypted_from_a_growing_key_log() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    // The file does not exist until the first client creates it.
    let key_log = directory.get_path("tls.keys");
    let capture = LiveCapture::start_report(&broker, &["--keylog", key_log.to_str().unwrap()]);
    for scenario in ["healthy", "double-ack"] {
        let mut client = broker.build_command("python3");
        get_stdout(client.args([CLIENT_SCRIPT, scenario, "--tls"]).env("SSLKEYLOGFILE", &key_log));
    }
    let report = capture.stop_and_parse_json();
    assert_eq!(get_alarm_rules(&report), ["double-ack"]);
    assert_eq!(report["methods"]["basic.deliver"], 6);
    assert_eq!(report["capture"]["encrypted"], 0);
}

#[test]
fn tls_without_a_matching_key_raises_only_a_note() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    directory.write_file("other.keys", format!("CLIENT_RANDOM {} {}\n", "ab".repeat(32), "cd".repeat(48)));
    let capture = LiveCapture::start_report(&broker, &["--keylog", directory.get_path("other.keys").to_str().unwrap()]);
    broker.run_client(&["double-ack", "--tls"]);
    let report = capture.stop_and_parse_json();
    assert_eq!(get_alarm_rules(&report), [""; 0]);
    assert_eq!(report["findings"][0]["rule"], "encrypted");
}

#[test]
fn amqp_1_0_release_loop_is_detected() {
    let Some(broker) = TestBroker::acquire() else { return };
    if !is_successful(&["node", "-e", "require('rhea')"]) {
        skip_test("Node.js with rhea");
        return;
    }
    broker.run_client(&["declare-parcels"]);
    let capture = LiveCapture::start_report(&broker, &[]);
    let mut client = broker.build_command("node");
    client.args([RHEA_SCRIPT, "release-loop"]).env("LAB_URL", "amqp://app:correct-horse-battery@127.0.0.1:5672/");
    get_stdout(&mut client);
    let report = capture.stop_and_parse_json();
    assert_eq!(get_alarm_rules(&report), ["requeue-loop"]);
    assert_eq!(report["methods"]["transfer"], 42);
}
