//! The budget and snapshot settings of `amqpscope.toml`.

use serde_json::json;

use super::{STORED_SNAPSHOT, SUITE};
use crate::support::directory::TestDirectory;

#[test]
fn invalid_configuration_is_reported_with_its_line_number() {
    for (config, expected_error) in [
        ("[[budget]]\nmeasure = 'ack'\nmax = 1", "must be one of ack_time, wait"),
        ("[[budget]]\nmeasure = 'ack_time'", "needs a limit"),
        ("[[budget]]\nmeasure = 'ack_time'\np99 = 'soon'", "is not a duration"),
        ("[[budget]]\nmeasure = 'rejected'\np99 = 1", "is a count"),
        ("[[budget]]\nmeasure = 'rejected'\nmax = -1", "is a count"),
        ("[[budget]]\nmeasure = 'wait'\nexchange = 'shop'\nmax = 1", "only by `client` and `queue`"),
        ("[[snapshot.names]]\npattern = '(a'", "unclosed group"),
        ("[[snapshot.names]]\npattern = '[0-9]*'", "matches the empty text"),
        ("[snapshot]\ntolerance = 0.1", "a percentage such as"),
        ("[snapshot.ignore]\nqueue = ['a']", "unknown field `queue`"),
        ("[snapshot.ignore]\nfields = ['hartbeat']", "expected one of"),
    ] {
        let output = TestDirectory::with_config(config).run_amqpscope(&["check", SUITE]);
        output.assert_error(expected_error).assert_stderr_contains("amqpscope.toml").assert_stderr_contains("line");
    }
}

#[test]
fn byte_order_mark_and_crlf_are_accepted() {
    let directory = TestDirectory::with_config("\u{feff}[[budget]]\r\nmeasure = 'published'\r\nmax = 3\r\n");
    let output = directory.run_amqpscope(&["check", SUITE]);
    output.assert_exit_code(1).assert_stdout_contains("total published is 12, over 3");
}

#[test]
fn name_patterns_apply_to_every_occurrence() {
    let directory = TestDirectory::with_config("[[snapshot.names]]\npattern = '^shop\\.(\\w+)'\nreplace = 'TENANT.$1'");
    let snapshot = directory.run_amqpscope(&["snapshot", SUITE]).into_stdout();
    assert_eq!(snapshot.matches("TENANT.orders").count(), 3);
    assert!(!snapshot.contains("shop.orders"));
}

#[test]
fn ignored_entries_are_removed_from_both_snapshots() {
    // This capture differs from the stored snapshot in the confirm mode of `api` and the prefetch of `worker`.
    let run_diff = |ignore_table: &str| {
        let directory = TestDirectory::with_config(&format!("[snapshot.ignore]\n{ignore_table}"));
        directory.run_amqpscope(&["diff", STORED_SNAPSHOT, "suite/suite-lost-confirms.pcap"])
    };
    run_diff("clients = ['ap*']\nfields = ['prefetch']").assert_exit_code(0);
    run_diff("exchanges = ['shop']\nqueues = ['shop.*']").assert_exit_code(0);
    let output = run_diff("routing_keys = ['order.*']");
    output.assert_exit_code(1).assert_stdout_contains("1 change").assert_stdout_contains("prefetch");

    let directory = TestDirectory::with_config("[snapshot.ignore]\nheaders = ['trace*']\nrules = ['message-dropped']");
    let output = directory.run_amqpscope(&["snapshot", "suite/suite-rejects-one.pcap"]);
    assert!(!output.stdout.contains("traceparent"));
    assert_eq!(output.into_json()["findings"], json!([]));
}

#[test]
fn documentation_examples_are_valid() {
    let page = include_str!("../../docs/configuration.md");
    let examples: Vec<_> = page.split("```toml").skip(1).filter_map(|block| block.split("```").next()).collect();
    assert!(examples.len() >= 3);
    for example in examples {
        TestDirectory::with_config(example).run_amqpscope(&["snapshot", SUITE]).assert_exit_code(0);
    }
}
