//! A live capture prints its report whether a signal, `--duration` or the loss of its interface ends it.

use nix::sys::signal::Signal;
use serde_json::Value as Json;

use super::live_capture::LiveCapture;
use crate::support::broker::TestBroker;
use crate::support::command::{get_binary_path, get_stdout};
use crate::support::json::{contains_text, get_alarm_rules};

#[test]
fn termination_signal_loses_no_preceding_packet() {
    let Some(broker) = TestBroker::acquire() else { return };
    let signals = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
    let captures = signals.map(|_| LiveCapture::start_report(&broker, &[]));
    broker.run_client(&["double-ack"]);
    for (capture, signal) in captures.into_iter().zip(signals) {
        let report: Json = serde_json::from_str(&capture.stop_with_signal(signal)).unwrap();
        assert_eq!(get_alarm_rules(&report), ["double-ack"], "{signal}");
        assert_eq!(report["methods"]["connection.close-ok"], 1, "{signal}");
    }
}

#[test]
fn duration_ends_a_capture_on_an_idle_link() {
    let Some(broker) = TestBroker::acquire() else { return };
    let capture = LiveCapture::start_report(&broker, &["--duration", "0.2", "-f", "tcp port 1"]);
    let report: Json = serde_json::from_str(&capture.wait_for_exit()).unwrap();
    assert_eq!(report["capture"]["other_traffic"], "no packets");
}

#[test]
fn deleted_interface_ends_the_capture_with_advice_about_interfaces() {
    let Some(broker) = TestBroker::acquire() else { return };
    let run_ip = |arguments: &str| get_stdout(broker.build_command("ip").args(arguments.split(' ')));
    run_ip("link add deleted0 up type veth peer name deleted1");
    let mut command = broker.build_command(get_binary_path());
    let capture = LiveCapture::start(command.args(["report", "--json", "-i", "deleted0"]));
    run_ip("link delete deleted0");
    let report: Json = serde_json::from_str(&capture.wait_for_exit()).unwrap();
    assert!(contains_text(&report["findings"][0]["message"], "interface deleted0 ended early"), "{report}");
    assert!(contains_text(&report["findings"][0]["fix"], "`-i any`"), "{report}");
}
