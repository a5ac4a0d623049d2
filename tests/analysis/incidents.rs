//! Incidents: which losses and findings are grouped, and the row of each client.

use amqpscope::base::Side::{Broker, Client};
use serde_json::{Value as Json, json};

use crate::support::analysis::AnalysisHarness;
use crate::support::command::run_amqpscope;
use crate::support::json::{as_array, collect_field};
use crate::support::script::{Message, Script};

const RESTARTS: &str = "clients/node-restarts";

/// Returns the values of `keys` in each client row of `incident`.
fn collect_rows(incident: &Json, keys: &[&str]) -> Json {
    let collect_row = |row: &Json| keys.iter().map(|key| row[key].clone()).collect::<Json>();
    as_array(&incident["clients"]).iter().map(collect_row).collect()
}

fn get_incidents(script: &Script) -> Vec<Json> {
    as_array(&script.analyze().get_report("")["incidents"]).to_vec()
}

#[test]
fn each_real_restart_is_one_incident_with_the_recovery_of_each_client() {
    let report = AnalysisHarness::from_fixture(RESTARTS).get_report("");
    let incidents = as_array(&report["incidents"]);
    assert_eq!(collect_field(incidents, "cause"), ["forced-close"; 3]);
    let keys = ["client", "recovered", "consumers", "resubscribed", "unacked", "redelivered"];
    assert_eq!(
        collect_rows(&incidents[0], &keys),
        json!([
            ["mailer", 1, 1, 0, 0, 0],
            ["reporter", 0, 1, 0, 0, 0],
            ["billing", 1, 1, 1, 3, 3],
            ["api", 1, 0, 0, 0, 0]
        ])
    );
    assert_eq!(
        collect_rows(&incidents[2], &["client", "redelivered"]),
        json!([["billing", 3], ["api", 0], ["mailer", 0]])
    );
    for finding in as_array(&report["findings"]) {
        assert!(as_array(&incidents[0]["findings"]).contains(&finding["id"]), "{finding}");
    }
    let attempt_count: u64 = incidents.iter().map(|incident| incident["failed_attempts"].as_u64().unwrap()).sum();
    // tshark counts 45 resets of a SYN.
    assert_eq!(attempt_count, 45);
}

#[test]
fn text_and_html_show_incidents_and_one_finding_of_each_kind() {
    let capture = &format!("{RESTARTS}.pcap");
    let text = run_amqpscope(&["report", capture]).into_stdout();
    assert_eq!(text.matches("\nincident ").count(), 3, "{text}");
    assert_eq!(text.matches("\nerror[connection-error]").count(), 1, "{text}");
    assert!(text.contains("no, lacks emails") && text.contains("also: 3 similar findings"), "{text}");
    let html = run_amqpscope(&["report", "--html", "-", capture]).into_stdout();
    assert!(html.contains("id=\"incident-3\"") && html.contains("not reconnected"));
}

#[test]
fn downtime_runs_from_the_loss_to_the_next_handshake() {
    let mut script = Script::start_consumer(60);
    script.deliver_all(1, 1..=2).open_channel(2).select_confirms(2).publish(2, Message::with_id("a"));
    script.send_reset(Broker).advance_time(7.0).connect("worker", 60).open_channel(1).consume(1, "other");
    let incidents = get_incidents(&script);
    let keys = ["client", "unconfirmed", "unacked", "resubscribed", "missing_queues", "partial"];
    assert_eq!(collect_rows(&incidents[0], &keys), json!([["worker", 1, 2, 0, ["jobs"], false]]));
    assert_eq!(incidents[0]["clients"][0]["downtime"].as_f64().unwrap().round(), 7.0);
}

#[test]
fn midstream_client_is_matched_by_address_and_marked_partial() {
    // The first connections of the fixture are open by this packet.
    let harness = AnalysisHarness::from_fixture(RESTARTS);
    let first_loss = harness.get_report("")["incidents"][0]["packet"].as_u64().unwrap();
    let report = harness.start_at_packet(first_loss as usize).get_report("");
    let keys = ["client", "connections", "recovered", "partial"];
    assert_eq!(collect_rows(&report["incidents"][0], &keys), json!([["client at 127.0.0.1", 4, 3, true]]));
}

#[test]
fn unrelated_disconnects_form_no_incident() {
    // The broker drops connections of which each was opened after the previous loss.
    let mut script = Script::start_midstream();
    for name in ["api", "worker", "mailer"] {
        script.connect(name, 60).send_reset(Broker).advance_time(1.0);
    }
    assert_eq!(get_incidents(&script), [] as [Json; 0]);

    let mut script = Script::start_consumer(60);
    script
        .deliver_all(1, 1..=2)
        .open_channel(2)
        .select_confirms(2)
        .publish(2, Message::with_id("a"))
        .send_reset(Client);
    assert_eq!(get_incidents(&script), [] as [Json; 0]);
    let silent_client = AnalysisHarness::from_fixture("amqp091/heartbeat-timeout").get_report("");
    assert_eq!(silent_client["incidents"], json!([]));
}

#[test]
fn one_alarm_groups_the_blocked_clients() {
    let mut script = Script::start_midstream();
    for name in ["api", "importer"] {
        script.connect(name, 0).block_connection().advance_time(20.0);
    }
    let incidents = get_incidents(&script);
    assert_eq!(collect_field(&incidents, "cause"), ["resource-alarm"]);
    assert_eq!(collect_rows(&incidents[0], &["client", "recovered"]), json!([["api", 0], ["importer", 0]]));
}

#[test]
fn text_outputs_have_the_wall_clock_time_of_the_json() {
    let capture = "amqp091/double-ack.pcap";
    let finding = AnalysisHarness::from_fixture("amqp091/double-ack").get_finding("double-ack");
    let (date, time) = finding["first_time"].as_str().unwrap().split_once('T').unwrap();
    let milliseconds = &time[..12];
    let report = run_amqpscope(&["report", capture]);
    report.assert_stdout_contains(&format!("time: {date} {milliseconds} UTC (+0.06"));
    run_amqpscope(&["frames", capture]).assert_stdout_contains(time);
}
