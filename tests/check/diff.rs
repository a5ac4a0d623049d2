//! `amqpscope diff`: the description of each change, and the handling of snapshot files.

use std::fs;

use serde_json::{Value as Json, json};

use super::{DOUBLE_ACK, STORED_SNAPSHOT, SUITE};
use crate::support::command::{CommandOutput, run_amqpscope, run_amqpscope_with_stdin};
use crate::support::directory::TestDirectory;
use crate::support::fixtures::get_fixture_path;
use crate::support::json::{as_array, collect_field};

/// The JSON Pointer to the publishes of `api` in the stored snapshot.
const PUBLISHER: &str = "/clients/api/publishes/shop/order.*.created";
/// The JSON Pointer to the consumer of `worker` in the stored snapshot.
const CONSUMER: &str = "/clients/worker/consumes/shop.orders";

fn read_stored_snapshot() -> String {
    fs::read_to_string(get_fixture_path(STORED_SNAPSHOT)).unwrap()
}

/// Returns the stored snapshot with the keys of the object `overrides` set in the object at `pointer`.
fn edit_stored_snapshot(pointer: &str, overrides: Json) -> String {
    let mut snapshot: Json = serde_json::from_str(&read_stored_snapshot()).unwrap();
    let object = snapshot.pointer_mut(pointer).unwrap().as_object_mut().unwrap();
    object.extend(overrides.as_object().unwrap().clone());
    snapshot.to_string()
}

/// Compares the stored snapshot with the snapshot text `new_snapshot`.
fn run_diff(new_snapshot: &str, options: &[&str]) -> CommandOutput {
    let directory = TestDirectory::new();
    directory.write_file("new.json", new_snapshot);
    directory.run_amqpscope(&[&["diff", STORED_SNAPSHOT, "new.json"], options].concat())
}

#[test]
fn changes_are_described_in_text_markdown_and_json() {
    let run_with_format = |format_options: &[&str]| {
        let arguments = [&["diff", STORED_SNAPSHOT, "suite/suite-lost-confirms.pcap"], format_options].concat();
        run_amqpscope(&arguments).assert_exit_code(1)
    };
    assert_eq!(
        run_with_format(&[]).stdout,
        "warning: api no longer confirms its publishes to shop\n\
         warning: prefetch on shop.orders: 5 -> 500 (worker)\n\n2 changes in AMQP behaviour\n"
    );
    let markdown_row = "| warning | api no longer confirms its publishes to shop |\n";
    run_with_format(&["--markdown"]).assert_stdout_contains(markdown_row);
    let change = &run_with_format(&["--json"]).parse_json()["changes"][1];
    assert_eq!(change["field"], "prefetch");
    assert_eq!(change["old"], json!([5]));
    assert_eq!(change["new"], json!([500]));
}

#[test]
fn changes_are_sorted_by_descending_severity() {
    let diff = run_amqpscope(&["diff", "--json", SUITE, DOUBLE_ACK]).assert_exit_code(1).parse_json();
    let changes = as_array(&diff["changes"]);
    let mut severities = collect_field(changes, "severity");
    severities.dedup();
    assert_eq!(severities, ["error", "warning", "note"]);
    assert_eq!(changes[0]["message"], "orders-worker has a new finding, double-ack: delivery tag 3 was acked twice");
}

#[test]
fn every_snapshot_key_has_a_change_message() {
    let api = "/clients/api";
    let queue = "/queues/shop.orders";
    let exchange = "/exchanges/shop";
    for (pointer, overrides, expected_message) in [
        (
            PUBLISHER,
            json!({"confirm_mode": ["none", "confirms"]}),
            "api now confirms only some of its publishes to shop",
        ),
        (PUBLISHER, json!({"confirm_mode": "transactions"}), "confirm mode of api on shop: confirms -> transactions"),
        (PUBLISHER, json!({"delivery_mode": "transient"}), "delivery mode from api to shop: persistent -> transient"),
        (PUBLISHER, json!({"mandatory": true}), "note: api now publishes to shop as mandatory"),
        (PUBLISHER, json!({"content_type": "none"}), "content type from api to shop: application/json -> none"),
        (PUBLISHER, json!({"headers": []}), "warning: api no longer sends the header traceparent to shop"),
        (PUBLISHER, json!({"properties": ["correlation_id", "reply_to", "timestamp"]}), "no longer sets message_id"),
        (CONSUMER, json!({"ack_mode": "automatic", "prefetch": [], "settles": []}), "manual -> automatic (worker)"),
        (CONSUMER, json!({"prefetch": 0}), "prefetch on shop.orders: 5 -> unlimited"),
        (CONSUMER, json!({"shared_prefetch": 9}), "shared prefetch on shop.orders: none -> 9"),
        (CONSUMER, json!({"settles": ["acks", "requeues"]}), "worker now requeues messages from shop.orders"),
        (CONSUMER, json!({"settles": []}), "warning: worker no longer acks messages from shop.orders"),
        (CONSUMER, json!({"method": "polls", "exclusive": []}), "how worker reads shop.orders: subscribes -> polls"),
        (CONSUMER, json!({"exclusive": true}), "worker now consumes from shop.orders exclusively"),
        (
            CONSUMER,
            json!({"arguments": {"x-priority": 3}}),
            "x-priority of worker's consumer on shop.orders: none -> 3",
        ),
        (api, json!({"heartbeat": 0}), "heartbeat of api: 60 s -> off"),
        (api, json!({"protocol": "AMQP 1.0"}), "protocol of api: AMQP 0-9-1 -> AMQP 1.0"),
        (api, json!({"channel_ends": []}), "channels of api are no longer closed by the client"),
        (
            api,
            json!({"connection_ends": ["closed by the client", "left open"]}),
            "a connection of api is now left open",
        ),
        (api, json!({"channels_opened": 200}), "channels opened by api: 2 -> 200"),
        (api, json!({"connections_opened": 9}), "connections opened by api: 1 -> 9"),
        (queue, json!({"durable": false}), "queue shop.orders is no longer durable"),
        (
            queue,
            json!({"arguments": {"x-queue-type": "quorum"}}),
            "x-queue-type of queue shop.orders: none -> \"quorum\"",
        ),
        (exchange, json!({"type": "direct"}), "type of exchange shop: topic -> direct"),
        (exchange, json!({"auto_delete": true}), "exchange shop is now auto-delete"),
    ] {
        let output = run_diff(&edit_stored_snapshot(pointer, overrides), &[]);
        output.assert_exit_code(1).assert_stdout_contains(expected_message).assert_stdout_contains("\n1 change in");
    }
}

#[test]
fn change_names_its_routing_key_unless_it_applies_to_all_keys() {
    let build_snapshot = |routing_keys| edit_stored_snapshot("/clients/api/publishes", json!({"mail": routing_keys}));
    let old_keys = json!({"a": {"confirm_mode": "confirms"}, "b": {"confirm_mode": "confirms"}});
    let new_keys = json!({"a": {"confirm_mode": "none"}, "b": {"confirm_mode": "none", "headers": ["id"]}});
    let directory = TestDirectory::new();
    directory.write_file("old.json", build_snapshot(old_keys));
    directory.write_file("new.json", build_snapshot(new_keys));
    assert_eq!(
        directory.run_amqpscope(&["diff", "old.json", "new.json"]).stdout,
        "warning: api no longer confirms its publishes to mail\n\
         note: api now sends the header id to mail with key b\n\n2 changes in AMQP behaviour\n"
    );
}

#[test]
fn counts_are_compared_within_the_tolerance() {
    // The stored count is 12.
    let with_count = |message_count: u64| edit_stored_snapshot(CONSUMER, json!({"messages": message_count}));
    run_diff(&with_count(13), &[]).assert_exit_code(0);
    let output = run_diff(&with_count(14), &[]);
    output.assert_exit_code(1).assert_stdout_contains("messages from shop.orders to worker: 12 -> 14");
    run_diff(&with_count(18), &["--tolerance", "50%"]).assert_exit_code(0);
    run_diff(&with_count(9), &["--tolerance", "2"]).assert_exit_code(1);

    let directory = TestDirectory::with_config("snapshot.tolerance = 0");
    directory.write_file("old.json", with_count(13));
    directory.run_amqpscope(&["diff", "old.json", SUITE]).assert_exit_code(1).assert_stdout_contains("13 -> 12");

    directory.run_amqpscope(&["snapshot", "-o", "uncounted.json", SUITE]).assert_exit_code(0);
    directory.run_amqpscope(&["diff", "old.json", "uncounted.json"]).assert_exit_code(0);
    directory.run_amqpscope(&["diff", "--counts", "uncounted.json", SUITE]).assert_error("has no counts");
}

#[test]
fn byte_order_mark_crlf_and_key_order_are_ignored() {
    let windows_text = format!("\u{feff}{}", read_stored_snapshot().replace('\n', "\r\n"));
    let without_version = read_stored_snapshot().replacen(r#""amqpscope_snapshot": 1,"#, "", 1);
    let version_last =
        without_version.trim_end().strip_suffix('}').unwrap().to_string() + r#", "amqpscope_snapshot": 1}"#;
    let reversed_list = edit_stored_snapshot(
        PUBLISHER,
        json!({"properties": ["timestamp", "reply_to", "message_id", "correlation_id"]}),
    );
    for snapshot in [windows_text, version_last, reversed_list] {
        run_diff(&snapshot, &[]).assert_exit_code(0).assert_stdout_contains("no change");
    }
}

#[test]
fn either_operand_can_be_read_from_stdin() {
    for (arguments, piped_fixture) in [
        (["diff", "-", SUITE], STORED_SNAPSHOT),
        (["diff", SUITE, "-"], STORED_SNAPSHOT),
        (["diff", STORED_SNAPSHOT, "-"], SUITE),
    ] {
        run_amqpscope_with_stdin(&arguments, &fs::read(get_fixture_path(piped_fixture)).unwrap()).assert_exit_code(0);
    }
}

#[test]
fn snapshot_with_a_byte_order_mark_opens_in_utf8_and_utf16() {
    let directory = TestDirectory::new();
    let text = format!("\u{feff}{}", read_stored_snapshot().replace('\n', "\r\n"));
    let utf16_le: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let utf16_be: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for content in [text.into_bytes(), utf16_le, utf16_be] {
        // Without a `.json` extension, only the content distinguishes a snapshot from a capture.
        run_amqpscope_with_stdin(&["diff", "-", SUITE], &content).assert_exit_code(0);
        directory.write_file("baseline.json", content);
        directory.run_amqpscope(&["diff", "baseline.json", SUITE]).assert_exit_code(0);
    }
}

#[test]
fn invalid_snapshot_is_rejected_with_its_file_name() {
    let directory = TestDirectory::new();
    let stored = read_stored_snapshot();
    let latin1 = stored.replace("orders", "ord\0rs").bytes().map(|byte| if byte == 0 { 0xe9 } else { byte }).collect();
    for (content, expected_reason) in [
        (r#"{"amqpscope_snapshot": 2, "clients": 7}"#.into(), "is a snapshot of format 2"),
        (run_amqpscope(&["report", "--json", SUITE]).stdout.into_bytes(), "is JSON, but not a snapshot"),
        ("[1]".into(), "is JSON, but not a snapshot"),
        (stored[..300].into(), "is not a snapshot: it is not valid JSON"),
        (
            stored.replacen("  \"clients", "<<<<<<< HEAD\n  \"clients", 1).into(),
            "contains an unresolved merge conflict",
        ),
        (stored.replace("prefetch", "prefech").into(), "is an invalid snapshot: unknown field `prefech`"),
        (latin1, "is not a snapshot: it is not valid UTF-8 or UTF-16"),
        (format!("// baseline\n{stored}").into(), "is not a snapshot: it is not valid JSON"),
        (Vec::new(), "is empty"),
    ] {
        directory.write_file("bad.json", content);
        let expected_error = format!("bad.json {expected_reason}");
        directory.run_amqpscope(&["diff", "bad.json", SUITE]).assert_error(&expected_error);
        directory.run_amqpscope(&["diff", SUITE, "bad.json"]).assert_error(&expected_error);
    }
    directory.write_file("notes", "hello");
    directory.run_amqpscope(&["diff", "notes", SUITE]).assert_error("notes is neither a snapshot nor a capture");
    directory.run_amqpscope(&["diff", "missing.json", SUITE]).assert_error("missing.json: no such file");
    directory.run_amqpscope(&["diff", STORED_SNAPSHOT]).assert_error("nothing to compare");
}

#[test]
fn names_from_a_stored_snapshot_are_escaped() {
    let snapshot = edit_stored_snapshot("/queues", json!({"\x1b[2J<img>|\n\u{202e}": {}}));
    run_diff(&snapshot, &[]).assert_stdout_contains(r"queue \u{1b}[2J<img>|\n\u{202e} is now declared");
    let markdown = run_diff(&snapshot, &["--markdown"]);
    markdown.assert_stdout_contains(r"queue \\u{1b}\[2J\<img>\|\\n\\u{202e} is now declared |");
    assert!(!run_diff(&snapshot, &["--json"]).stdout.contains(['\x1b', '\u{202e}']));
}
