//! `amqpscope check`: exit codes, JUnit output and budgets.

use serde_json::json;

use super::{DOUBLE_ACK, SUITE, read_truncated_capture};
use crate::support::command::{SECRET, run_amqpscope};
use crate::support::directory::TestDirectory;
use crate::support::fixtures::PCAP_HEADER_SIZE;

/// A capture whose most severe finding is a warning.
const UNROUTABLE: &str = "amqp091/unroutable.pcap";

#[test]
fn errors_fail_by_default_and_warnings_with_fail_on() {
    run_amqpscope(&["check", SUITE]).assert_exit_code(0).assert_stdout_contains("check passed");
    let output = run_amqpscope(&["check", DOUBLE_ACK]).assert_exit_code(1);
    output.assert_stdout_contains("acked twice").assert_stdout_contains("check failed on double-ack");
    run_amqpscope(&["check", UNROUTABLE]).assert_exit_code(0).assert_stdout_contains("warning[unroutable]");
    run_amqpscope(&["check", "--fail-on", "warning", UNROUTABLE]).assert_exit_code(1);

    // The option overrides the configuration.
    let directory = TestDirectory::with_config("fail_on = 'warning'");
    directory.run_amqpscope(&["check", UNROUTABLE]).assert_exit_code(1);
    directory.run_amqpscope(&["check", "--fail-on", "error", UNROUTABLE]).assert_exit_code(0);
}

#[test]
fn allowed_rule_is_printed_but_passes() {
    let output = run_amqpscope(&["check", "--allow", "polling,double-ack", DOUBLE_ACK]);
    output.assert_exit_code(0).assert_stdout_contains("error[double-ack]");
    TestDirectory::with_config("allow = ['double-ack']").run_amqpscope(&["check", DOUBLE_ACK]).assert_exit_code(0);
    run_amqpscope(&["check", "--allow", "doubleack", DOUBLE_ACK]).assert_error("did you mean `double-ack`");
}

#[test]
fn incomplete_capture_exits_2_unless_a_finding_fails() {
    let directory = TestDirectory::new();
    directory.write_file("healthy.pcap", read_truncated_capture(SUITE));
    directory.write_file("faulty.pcap", read_truncated_capture(DOUBLE_ACK));
    directory.write_file("empty.pcap", &read_truncated_capture(SUITE)[..PCAP_HEADER_SIZE]);

    let output = directory.run_amqpscope(&["check", "healthy.pcap"]);
    output.assert_error("the capture is incomplete").assert_stdout_contains("check inconclusive");
    directory.run_amqpscope(&["check", "faulty.pcap"]).assert_exit_code(1).assert_stderr_contains("incomplete");

    // `--allow-incomplete` does not apply if no AMQP was decoded at all.
    let check_incomplete = |capture| directory.run_amqpscope(&["check", "--allow-incomplete", capture]);
    check_incomplete("healthy.pcap").assert_exit_code(0);
    check_incomplete("empty.pcap").assert_error("no AMQP was decoded");
    check_incomplete("tls/tls13-aes128-gcm-double-ack.pcap").assert_error("encrypted");
}

#[test]
fn closed_stdout_preserves_the_failure_exit_code() {
    let directory = TestDirectory::new();
    for arguments in [&["check", DOUBLE_ACK][..], &["diff", SUITE, DOUBLE_ACK]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(directory.build_command(arguments).stdout(writer).status().unwrap().code(), Some(1));
    }
}

/// Returns the names of the JUnit test cases in `xml` that have a child element `child_tag`.
fn find_test_cases(xml: &str, child_tag: &str) -> Vec<String> {
    let document = roxmltree::Document::parse(xml).unwrap();
    let children = document.descendants().filter(|node| node.has_tag_name(child_tag));
    children.map(|node| node.parent().unwrap().attribute("name").unwrap().into()).collect()
}

#[test]
fn junit_reports_failures_errors_and_skips_and_escapes_names() {
    let directory = TestDirectory::with_config("[[budget]]\nmeasure = 'published'\nmax = 0");
    directory.run_amqpscope(&["check", "--junit", "out.xml", "amqp091/double-ack-odd-names.pcap"]).assert_exit_code(1);
    let xml = directory.read_file("out.xml");
    assert_eq!(find_test_cases(&xml, "failure"), ["double-ack", "total published"]);
    assert!(!xml.contains(['\x1b', '\u{202e}']));
    assert!(!xml.contains(SECRET));

    let directory = TestDirectory::new();
    directory.write_file("in.pcap", read_truncated_capture(DOUBLE_ACK));
    directory.run_amqpscope(&["check", "--junit", "out.xml", "--allow", "double-ack", "in.pcap"]).assert_exit_code(2);
    let xml = directory.read_file("out.xml");
    assert_eq!(find_test_cases(&xml, "error"), ["the whole run was seen"]);
    assert_eq!(find_test_cases(&xml, "skipped"), ["double-ack"]);
    directory.run_amqpscope(&["check", "--junit", "in.pcap", "in.pcap"]).assert_error("one of the inputs");
}

#[test]
fn budget_values_match_the_report() {
    let directory = TestDirectory::with_config(
        "budget = [
            { measure = 'ack_time', queue = 'shop.*', p99 = '1us', max = '1h' },
            { measure = 'published', client = 'api', exchange = 'shop', max = 12 },
            { measure = 'channels', client = 'api', max = 1 },
            { measure = 'rejected', max = 0 },
        ]",
    );
    let report = directory.run_amqpscope(&["report", "--json", "-Y", "queue == \"shop.orders\"", SUITE]).into_json();
    let ack_time = &report["queues"][0]["deliveries"]["ack_time"];
    assert_eq!(
        directory.run_amqpscope(&["check", "--json", SUITE]).assert_exit_code(1).parse_json()["budgets"],
        json!([
            {"name": "p99 ack_time of queue shop.*", "limit": 1e-6, "actual": ack_time["p99"], "exceeded": true},
            {"name": "max ack_time of queue shop.*", "limit": 3600.0, "actual": ack_time["max"], "exceeded": false},
            {"name": "total published of client api, exchange shop", "limit": 12, "actual": 12, "exceeded": false},
            {"name": "total channels of client api", "limit": 1, "actual": 2, "exceeded": true},
            {"name": "total rejected", "limit": 0, "actual": 0, "exceeded": false},
        ])
    );
    let output = directory.run_amqpscope(&["check", "suite/suite-rejects-one.pcap"]);
    output.assert_stdout_contains("error[budget]: total rejected is 1, over 0");
}

#[test]
fn budget_with_an_empty_selection_exits_2() {
    let directory = TestDirectory::with_config("[[budget]]\nmeasure = 'wait'\nqueue = 'shop.odrers'\np50 = 1");
    let output = directory.run_amqpscope(&["check", SUITE]);
    output.assert_error("nothing to measure for the budget on p50 wait of queue shop.odrers");
}
