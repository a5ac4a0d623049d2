//! The filter language: which records an expression selects, and how a parse error is reported.

use amqpscope::base::Side;
use amqpscope::filter::{Filter, Scope};
use amqpscope::wire::v091::MethodId;

use crate::support::analysis::AnalysisHarness;
use crate::support::capture_builder::v091::{TICKET, encode_method};
use crate::support::json::{as_array, collect_field};
use crate::support::script::{Message, Script};

/// Publishes and delivers two messages. Message 1 is acked after 3 s, and message 2 is requeued immediately.
fn build_two_message_capture() -> AnalysisHarness {
    let first = Message {
        exchange: "shop",
        routing_key: "user.1",
        headers: &[("tenant", "t3"), ("size", "12")],
        ..Message::with_id("a")
    };
    let second = Message {
        exchange: "shop",
        routing_key: "users",
        headers: &[("tenant", "t4"), ("api_key", "hunter2")],
        ..Message::with_id("b")
    };
    let mut script = Script::start_consumer(60);
    script.publish(1, first).publish(1, second).deliver(1, 1, first).deliver(1, 2, second);
    script.requeue(1, 2).advance_time(3.0).ack(1, 1);
    script.analyze()
}

#[test]
fn messages_are_selected_by_their_fields_and_steps() {
    let analysis = build_two_message_capture();
    for (filter, expected_ids) in [
        (r#"queue == "jobs" and method == basic.reject"#, &[2][..]),
        (r#"header.tenant == "t3""#, &[1]),
        (r#"header."tenant" != t3"#, &[2]),
        (r#"routing_key matches "^user\.""#, &[1]),
        (r#"routing_key ~ "^user\\.""#, &[1]),
        ("ack_time > 2s", &[1]),
        ("ack_time < 500ms || header.size >= 12", &[1, 2]),
        ("not (fate in {open, returned})", &[1]),
        ("message_id == a or message_id == b and step == acked", &[1]),
        ("header.size != 12", &[]),
        ("!header.size && client == worker && size < 1KiB && body contains ork", &[2]),
        ("header.api_key", &[2]),
        ("header.api_key contains hunter", &[]),
    ] {
        assert_eq!(collect_field(&analysis.get_messages(filter), "message"), expected_ids, "{filter}");
    }
}

#[test]
fn frame_inherits_the_fields_of_its_message() {
    let analysis = build_two_message_capture();
    for (filter, key, expected) in [
        ("queue == jobs and from == client and tag", "method", &["basic.reject", "basic.ack"][..]),
        ("header.tenant == t3 and frame == method", "method", &["basic.ack"]),
        ("routing_key == users and from == broker", "type", &["method", "header", "body"]),
        ("requeue or prefetch_count == 10", "method", &["basic.qos", "basic.reject"]),
    ] {
        assert_eq!(collect_field(&analysis.get_frames(filter), key), expected, "{filter}");
    }
}

#[test]
fn filter_affects_the_output_but_not_the_analysis() {
    let analysis = AnalysisHarness::from_fixture("amqp091/declare-mismatch");
    let unfiltered = analysis.get_report("");
    let filtered = analysis.get_report("client == shipping");
    assert_eq!(filtered["findings"], unfiltered["findings"]);
    assert_eq!(filtered["methods"], unfiltered["methods"]);
    assert_eq!(collect_field(as_array(&filtered["connections"]), "name"), ["shipping"]);
    assert!(analysis.get_findings("client == billing").is_empty());
}

fn get_parse_error(filter: &str, scope: Scope) -> String {
    Filter::parse(filter, scope).unwrap_err().to_string()
}

#[test]
fn parse_error_has_a_caret_and_a_suggestion() {
    assert_eq!(get_parse_error("größe > 1 or qeue == a", Scope::Frames).lines().last(), Some("  ^^^^^"));
    assert_eq!(
        get_parse_error("size > 1 or qeue == a", Scope::Frames),
        "there is no field `qeue`; did you mean `queue`?\n  size > 1 or qeue == a\n              ^^^^"
    );
    for (filter, scope, expected) in [
        ("ack_time > 2s", Scope::Frames, "before its `ack_time` is known; use it with `amqpscope messages`"),
        ("method == basic.nak", Scope::Frames, "did you mean `basic.nack`?"),
        ("method == nack", Scope::Messages, "did you mean `basic.nack`?"),
        ("basic.ack", Scope::Frames, "did you mean `method == basic.ack`?"),
        ("amqp.channel == 1", Scope::Frames, "did you mean `channel`?"),
        ("rule == dobule-ack", Scope::Findings, "did you mean `double-ack`?"),
        ("header.tenant == t3", Scope::Findings, "a finding has no `header.tenant`"),
        ("wait > soon", Scope::Messages, "not a duration"),
        ("queue == \"a", Scope::Frames, "lacks its closing"),
        ("queue matches \"(\"", Scope::Frames, "not a regular expression"),
        ("(queue == a", Scope::Frames, "expected `)`"),
        ("queue == a b", Scope::Frames, "put text with spaces in quotes"),
        ("channel in {1, 2", Scope::Frames, "expected a value"),
        ("queue == a & b", Scope::Frames, "expected `and` or `or`"),
        (&"(".repeat(100_000), Scope::Frames, "nested at most"),
    ] {
        let message = get_parse_error(filter, scope);
        assert!(message.contains(expected), "expected {expected:?} in: {message}");
    }
}

#[test]
fn first_frame_after_a_gap_does_not_refer_to_the_truncated_message() {
    let mut script = Script::start_consumer(60);
    let publish = encode_method(1, MethodId::BasicPublish, &[TICKET, b"\0\x04jobs\0"]);
    script.send(Side::Client, &publish).lose_bytes(Side::Client, 100);
    script.set_prefetch(1, 5).set_prefetch(1, 6).set_prefetch(1, 7);
    let analysis = script.analyze();
    assert_eq!(analysis.get_messages("").len(), 1);
    assert_eq!(analysis.get_frames("prefetch_count == 5").len(), 1);
    assert_eq!(analysis.get_frames("message").len(), 0);
}
