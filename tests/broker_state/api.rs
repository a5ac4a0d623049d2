//! `broker-state` against a mock of the management API.

use std::net::TcpListener;

use serde_json::{Value as Json, json};

use super::mock_api::{MockApi, PASSWORD, STORED_SECRET, respond_as_broker};
use crate::support::command::CommandOutput;
use crate::support::directory::TestDirectory;
use crate::support::json::as_array;

/// Runs amqpscope with [`PASSWORD`] in the environment, and asserts that no output contains it.
pub fn run_with_password(directory: &TestDirectory, arguments: &[&str]) -> CommandOutput {
    let mut command = directory.build_command(arguments);
    let output = CommandOutput::from(command.env("AMQPSCOPE_BROKER_PASSWORD", PASSWORD).output().unwrap());
    for text in [&output.stdout, &output.stderr] {
        assert!(!text.contains("tr0ub4dor") && !text.contains(STORED_SECRET), "a password is shown in:\n{text}");
    }
    output
}

#[test]
fn state_is_read_in_pages_and_stored_without_secrets() {
    let api = MockApi::start(|resource, page_number| respond_as_broker(resource, page_number, 1_200));
    let directory = TestDirectory::new();
    run_with_password(&directory, &["broker-state", "-vv", "-o", "state.json", &api.format_url("monitor")])
        .assert_exit_code(0)
        .assert_stderr_contains("wrote state.json: 1 node, 1,200 connections, 1 consumer and 1 queue");

    let text = directory.read_file("state.json");
    assert!(!text.contains(STORED_SECRET));
    let state: Json = serde_json::from_str(&text).unwrap();
    let schema = directory.run_amqpscope(&["schema", "broker-state"]).into_json();
    jsonschema::validate(&schema, &state).unwrap();
    assert_eq!(state["amqpscope_broker_state"], 1);
    assert_eq!(
        state["queues"][0]["policy"],
        json!({"name": "retry", "definition": {"dead-letter-exchange": "failed"}})
    );
    let consumer = &as_array(&state["connections"])[0]["channels"][0]["consumers"][0];
    assert_eq!((&consumer["queue"], &consumer["timeout"]), (&json!("jobs"), &json!(1800.0)));

    let requests = api.list_requests();
    assert_eq!(requests.iter().filter(|request| request.starts_with("GET /api/connections?page=")).count(), 3);
    for request in &requests[1..] {
        assert!(request.starts_with("GET ") && request.contains("columns="), "{request}");
    }
}

#[test]
fn each_failure_has_one_message_and_leaves_the_output_file() {
    let redirect_target = MockApi::start(|resource, page_number| respond_as_broker(resource, page_number, 1));
    let location = redirect_target.format_url(&format!("monitor:{STORED_SECRET}"));
    let redirecting =
        MockApi::start(move |_, _| (format!("302 Found\r\nlocation: {location}/api/whoami"), String::new()));
    let web_server = MockApi::start(|_, _| ("200 OK".into(), format!("<html>{PASSWORD}")));
    let failing = MockApi::start(|_, _| ("500 Internal Server Error".into(), PASSWORD.into()));
    let closed_address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();

    let directory = TestDirectory::new();
    directory.write_file("state.json", "earlier");
    for (url, expected) in [
        (format!("http://monitor:{PASSWORD}@{closed_address}"), "it is unreachable"),
        (failing.format_url("guest"), "it refused the user \"guest\" (401)"),
        (failing.format_url(""), "it needs a login (401)"),
        (failing.format_url(&format!("monitor:{PASSWORD}")), "it answered /api/whoami with status 500"),
        (redirecting.format_url("monitor"), "it redirects to http://127.0.0.1:"),
        (web_server.format_url("monitor"), "is not that of RabbitMQ's management API"),
        (format!("amqp://monitor:{PASSWORD}@{closed_address}"), "must be that of the management API"),
        (format!("monitor:{PASSWORD}@{closed_address}"), "start with http:// or https://"),
    ] {
        let output = run_with_password(&directory, &["broker-state", "-o", "state.json", &url]).assert_error(expected);
        assert_eq!(output.stderr.lines().count(), 1, "{}", output.stderr);
    }
    run_with_password(&directory, &["broker-state", "first", "http://monitor:tr0ub4dor@127.0.0.1"]).assert_exit_code(2);
    assert_eq!(directory.read_file("state.json"), "earlier");
    assert_eq!(redirect_target.list_requests(), [""; 0]);
}

#[test]
fn incomplete_state_is_saved_with_the_reason() {
    let api = MockApi::start(|resource, page_number| match resource {
        "whoami" => ("200 OK".into(), json!({"name": "monitor", "tags": ["management"]}).to_string()),
        "vhosts" => ("200 OK".into(), json!([{"name": "/"}, {"name": "billing"}]).to_string()),
        "channels" | "consumers" => ("400 Bad Request".into(), String::new()),
        _ => respond_as_broker(resource, page_number, 1),
    });
    let output = run_with_password(&TestDirectory::new(), &["broker-state", &api.format_url("monitor")])
        .assert_stderr_contains("sees only its own connections")
        .assert_stderr_contains("statistics are disabled")
        .assert_stderr_contains("of 1 virtual host, such as \"billing\"");
    assert_eq!(output.parse_json()["connections"][0]["name"], "worker");
}
