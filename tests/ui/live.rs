//! The binary in a pseudo-terminal, capturing the traffic of a real broker.

use std::os::unix::fs::PermissionsExt;

use super::driver::{SMALL_SCREEN, UiDriver};
use super::tmux::Tmux;
use crate::support::broker::{CLIENT_SCRIPT, TestBroker};

/// Starts the UI in the namespace of `broker`. `arguments` is a fragment of a shell command.
fn start_ui(broker: &TestBroker, arguments: &str) -> Option<Tmux> {
    Tmux::start(&format!("nsenter {} \"$AMQPSCOPE\" {arguments}", broker.get_nsenter_arguments().join(" ")))
}

#[test]
fn live_findings_are_displayed_and_recent_packets_can_be_saved() {
    let Some(broker) = TestBroker::acquire() else { return };
    let Some(tmux) = start_ui(&broker, "-i lo") else { return };
    tmux.wait_for_text("Listening for AMQP on interface lo");

    broker.run_client(&["double-ack"]);
    tmux.wait_for_text("was acked twice");
    tmux.press_keys(&["t"]).wait_for_text("acked twice, ");

    tmux.press_keys(&["4"]);
    broker.run_client(&["miss-heartbeats"]);
    tmux.wait_for_text("RST from the broker").wait_for_text("2T▓");

    tmux.press_keys(&["w"]).wait_for_text("saved amqpscope-recent-1.pcap");
    let path = tmux.directory.get_path("amqpscope-recent-1.pcap");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    UiDriver::open_file(&path, SMALL_SCREEN).assert_contains("double-ack").assert_contains("heartbeat-timeout");
    tmux.press_keys(&["q"]).wait_for_clean_exit();
}

#[test]
fn ui_stays_open_after_the_child_process_exits() {
    let Some(broker) = TestBroker::acquire() else { return };
    let Some(tmux) = start_ui(&broker, &format!("-- python3 '{CLIENT_SCRIPT}' double-ack")) else { return };
    tmux.wait_for_text("was acked twice").wait_for_text("○ ended");
    tmux.press_keys(&["q"]).wait_for_clean_exit();
}
