//! Selecting live traffic with `--port` and `-f`.

use super::live_capture::LiveCapture;
use crate::support::broker::TestBroker;
use crate::support::directory::TestDirectory;
use crate::support::json::get_alarm_rules;

#[test]
fn port_and_capture_filter_exclude_other_traffic() {
    let Some(broker) = TestBroker::acquire() else { return };
    let cases = [
        (["--port", "5672"], 2, vec!["double-ack"]),
        (["--port", "5671"], 0, vec![]),
        (["-f", "ip6"], 1, vec!["double-ack"]),
        (["-f", "host 127.0.0.1"], 1, vec![]),
    ];
    let captures = cases.each_ref().map(|(options, ..)| LiveCapture::start_report(&broker, options));
    broker.run_client(&["healthy"]);
    broker.run_client(&["double-ack", "--host", "::1"]);
    for (capture, (options, connection_count, expected_rules)) in captures.into_iter().zip(cases) {
        let report = capture.stop_and_parse_json();
        assert_eq!(report["capture"]["connections"], connection_count, "{options:?}");
        assert_eq!(get_alarm_rules(&report), expected_rules, "{options:?}");
    }
}

#[test]
fn display_filter_passed_as_capture_filter_is_rejected() {
    let Some(broker) = TestBroker::acquire() else { return };
    let output = TestDirectory::new().run_live(&broker, &["report", "-i", "lo", "-f", "queue == orders"]);
    output.assert_error("`-f` takes BPF");
}
