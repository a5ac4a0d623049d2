//! Attaching to clients that are already running, with the state from RabbitMQ's management API.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value as Json, json};

use super::live_capture::LiveCapture;
use crate::support::broker::{CLIENT_SCRIPT, TestBroker};
use crate::support::command::{CommandOutput, OUTPUT_TIMEOUT, get_binary_path, get_stdout};
use crate::support::directory::TestDirectory;
use crate::support::json::as_array;

const HTTP_URL: &str = "http://monitor@127.0.0.1:15672";
const HTTPS_URL: &str = "https://monitor@localhost:15671";
const PASSWORD: &str = "correct-horse-battery";
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A client that is killed on drop.
struct RunningClient(Child);

impl Drop for RunningClient {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Builds an amqpscope command in the broker's namespace that has the password of the user `monitor`.
fn build_monitor_command(broker: &TestBroker, arguments: &[&str]) -> Command {
    let mut command = broker.build_command(get_binary_path());
    command.args(arguments).env("AMQPSCOPE_BROKER_PASSWORD", PASSWORD);
    command
}

/// Returns the first state that lists a consumer of the queue `attached`. The API lags by several seconds.
fn wait_for_consumer(broker: &TestBroker) -> Json {
    let start = Instant::now();
    loop {
        let text = get_stdout(&mut build_monitor_command(broker, &["broker-state", HTTP_URL]));
        let state: Json = serde_json::from_str(&text).unwrap();
        let is_complete = |connection: &Json| {
            connection["name"] == "keep-consuming"
                && connection["channels"][0]["consumers"][0]["queue"] == "attached"
                && connection["channels"][0]["confirm"] == true
        };
        if as_array(&state["connections"]).iter().any(is_complete) {
            return state;
        }
        assert!(start.elapsed() < OUTPUT_TIMEOUT, "the API did not list the consumer:\n{text}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

#[test]
fn running_client_is_described_by_the_api_and_by_proc() {
    let Some(broker) = TestBroker::acquire() else { return };
    broker.run_client(&["create-monitor"]);
    let mut command = broker.build_command("python3");
    let client = RunningClient(command.args([CLIENT_SCRIPT, "keep-consuming"]).stdout(Stdio::null()).spawn().unwrap());
    assert_eq!(wait_for_consumer(&broker)["nodes"][0]["name"], "lab@localhost");

    let untrusted = CommandOutput::from(build_monitor_command(&broker, &["broker-state", HTTPS_URL]).output().unwrap());
    untrusted.assert_error("--broker-ca");

    let ca_path = broker.get_state_directory().join("management-ca.pem");
    let arguments = ["report", "--json", "-i", "lo", "--duration", "5", "--broker", HTTPS_URL, "--broker-refresh", "1"];
    let capture = LiveCapture::start(build_monitor_command(&broker, &arguments).arg("--broker-ca").arg(ca_path));
    let report: Json = serde_json::from_str(&capture.wait_for_exit()).unwrap();
    assert_eq!(report["capture"]["complete"], true, "{:#}", report["capture"]);
    let connection = &report["connections"][0];
    assert_eq!(connection["name"], "keep-consuming");
    assert_eq!((&connection["heartbeat"], &connection["heartbeat_source"]), (&json!(20.0), &json!("broker")));
    assert_eq!(connection["process"]["pid"], client.0.id());
    let queue = &report["queues"][0];
    assert_eq!((&queue["name"], &queue["declared"]["type"]), (&json!("attached"), &json!("quorum")));
    assert_eq!(queue["declared"]["policy"]["definition"]["consumer-timeout"], 600_000);
    let consumer = &queue["consumers"][0];
    assert_eq!((&consumer["prefetch"], &consumer["timeout"]), (&json!(7), &json!(600.0)));
    assert_eq!(report["exchanges"][0]["bindings"][0]["key"], "attached.#");

    let directory = TestDirectory::new();
    directory.write_file("consumers.json", broker.run_ctl(&["list_consumers", "--formatter", "json"]));
    let arguments = ["report", "--json", "-i", "lo", "--duration", "2", "--broker", "consumers.json"];
    let report = directory.run_live(&broker, &arguments).into_json();
    assert_eq!(
        (&report["queues"][0]["name"], &report["queues"][0]["consumers"][0]["prefetch"]),
        (&json!("attached"), &json!(7))
    );
}
