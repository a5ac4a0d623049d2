//! `--broker` and the `[clients]` table, through the binary.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value as Json, json};

use super::api::run_with_password;
use super::joins::{build_stall, build_state};
use super::mock_api::{MockApi, PASSWORD, respond_as_broker};
use crate::support::command::{CommandOutput, OUTPUT_TIMEOUT};
use crate::support::directory::TestDirectory;
use crate::support::packet::build_pcap;

/// Creates a directory with `stall.pcap`, whose client and queue only `state.json` has.
fn create_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write_file("stall.pcap", build_pcap(&build_stall().packets));
    directory.write_file("state.json", build_state(&[]).to_string());
    directory
}

#[test]
fn every_command_uses_the_state() {
    let directory = create_directory();
    let run =
        |arguments: &[&str]| directory.run_amqpscope(&[arguments, &["--broker", "state.json", "stall.pcap"]].concat());
    run(&["report"])
        .assert_stdout_contains("describes 1 of 1 connection and 1 of 1 consumer")
        .assert_stdout_contains("uses: client, queue, ack mode, prefetch from the broker's state");
    run(&["report", "--html", "-"]).assert_stdout_contains("node rabbit@one");
    run(&["check", "--fail-on", "warning"]).assert_exit_code(1).assert_stdout_contains("prefetch-stall");
    run(&["frames", "-Y", "queue == orders"]).assert_stdout_contains("basic.deliver");
    run(&["messages", "-Y", "client == worker"]).assert_stdout_contains("orders");
    run(&["snapshot"]).assert_stdout_contains("worker");
    run(&["diff", "stall.pcap"]).assert_exit_code(0);
    run(&["extract", "-o", "out.pcapng", "-Y", "queue == orders"]).assert_exit_code(0);
    run(&["snapshot", "-o", "state.json"]).assert_error("one of the inputs");
}

#[test]
fn saved_state_gives_the_same_report_as_the_api() {
    let api = MockApi::start(|resource, page_number| respond_as_broker(resource, page_number, 1));
    let url = api.format_url("monitor");
    let directory = create_directory();
    run_with_password(&directory, &["broker-state", "-o", "saved.json", &url]).assert_exit_code(0);
    let [direct, saved] = [url.as_str(), "saved.json"].map(|location| {
        let mut report =
            run_with_password(&directory, &["report", "--json", "--broker", location, "stall.pcap"]).into_json();
        report["capture"]["broker_state"]["time"].take();
        report
    });
    assert_eq!(direct, saved);
    assert_eq!(direct["queues"][0]["declared"]["policy"]["name"], "retry");
}

#[test]
fn refused_login_is_one_warning_and_the_analysis_continues() {
    let api = MockApi::start(|resource, page_number| respond_as_broker(resource, page_number, 1));
    let arguments = ["report", "--broker", &api.format_url("guest"), "stall.pcap"];
    let output = run_with_password(&create_directory(), &arguments).assert_exit_code(0).assert_stderr_contains("(401)");
    assert_eq!(output.stderr.lines().count(), 1);
    assert!(output.stdout.contains("1 connection, 2 messages"));
    assert_eq!(api.list_requests().len(), 1);
}

#[test]
fn api_that_recovers_during_a_pipe_is_reported_once_and_then_used() {
    const FAILED_QUERY_COUNT: usize = 2;
    let (sender, queries) = std::sync::mpsc::channel();
    let query_count = std::cell::Cell::new(0);
    let api = MockApi::start(move |resource, page_number| {
        if resource == "whoami" {
            query_count.set(query_count.get() + 1);
            _ = sender.send(());
        }
        if query_count.get() <= FAILED_QUERY_COUNT {
            return ("503 Service Unavailable".into(), String::new());
        }
        respond_as_broker(resource, page_number, 1)
    });
    let directory = TestDirectory::new();
    let url = api.format_url(&format!("monitor:{PASSWORD}"));
    let mut command = directory.build_command(&["report", "--json", "--broker", &url, "--broker-refresh", "1", "-"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(&build_pcap(&build_stall().packets)).unwrap();
    // A query starts only after the analysis has accepted the result of the previous one.
    for _ in 0..FAILED_QUERY_COUNT + 2 {
        queries.recv_timeout(OUTPUT_TIMEOUT).unwrap();
    }
    drop(stdin);
    let output = CommandOutput::from(child.wait_with_output().unwrap()).assert_stderr_contains("status 503");
    assert_eq!(output.stderr.lines().count(), 1);
    assert_eq!(output.parse_json()["connections"][0]["name"], "worker");
}

#[test]
fn invalid_file_is_an_error_that_names_the_cause() {
    let directory = create_directory();
    for (content, expected) in [
        ("", "is empty"),
        ("queue_name\tconsumer_tag", "is not valid JSON"),
        (r#"{"rabbit_version": "4.2.5"}"#, "has no `amqpscope_broker_state` key"),
        (r#"{"amqpscope_broker_state": 2, "other": 1}"#, "of format 2"),
        (r#"{"amqpscope_broker_state": 1, "queue": []}"#, "unknown field `queue`"),
        (r#"[{"queue_name": "orders"}]"#, "missing field `consumer_tag`"),
    ] {
        directory.write_file("invalid.json", content);
        directory.run_amqpscope(&["report", "--broker", "invalid.json", "stall.pcap"]).assert_error(expected);
    }
    directory.run_amqpscope(&["report", "--broker", "rabbit:15672", "stall.pcap"]).assert_error("no such file");
    let url_without_scheme = format!("monitor:{PASSWORD}@rabbit:15672");
    run_with_password(&directory, &["report", "--broker", &url_without_scheme, "stall.pcap"]).assert_error("http://");
}

#[test]
fn configuration_names_the_clients_that_have_no_name() {
    let directory = create_directory();
    let get_client = |arguments: &[&str]| -> Json {
        let report = directory.run_amqpscope(&[&["report", "--json", "stall.pcap"], arguments].concat()).into_json();
        report["connections"][0]["client"].clone()
    };
    directory.write_file("amqpscope.toml", "[clients]\n'10.0.0.0/8' = 'any'\n'10.0.0.1' = 'billing-1234'\n");
    assert_eq!(get_client(&[]), json!("billing-1234"));
    assert_eq!(get_client(&["--broker", "state.json"]), json!("worker"));
    directory.write_file("amqpscope.toml", "[clients]\n'10.0.0.0/8' = 'any'\n'10.0.0.2' = 'billing'\n");
    assert_eq!(get_client(&[]), json!("any"));
    directory.write_file("amqpscope.toml", "[clients]\n10.0.0.1 = 'billing'\n");
    directory.run_amqpscope(&["report", "stall.pcap"]).assert_error("write it in quotes");
}
