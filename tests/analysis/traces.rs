//! Correlation of a message's publish, deliveries and settlements into one trace, and the statistics derived from it.

mod anonymous_queues;
mod backlogs;
mod identity;

use serde_json::{Value as Json, json};

use crate::support::analysis::{AnalysisHarness, NO_ALARMS};
use crate::support::fixtures::list_captures;
use crate::support::json::{as_array, collect_field};
use crate::support::script::{Message, Script};

fn get_step_names(message: &Json) -> Vec<Json> {
    collect_field(as_array(&message["steps"]), "step")
}

/// Returns a harness for a capture with one publish, whose body is `body`.
fn publish_body(body: &str) -> AnalysisHarness {
    Script::start_consumer(60).publish(1, Message { body, ..Message::with_id("") }).analyze()
}

#[test]
fn retried_message_is_one_trace_with_its_delays() {
    let analysis = AnalysisHarness::from_fixture("amqp091/healthy-retry-queue");
    let messages = analysis.get_messages("");
    assert_eq!(messages.len(), 1);
    assert_eq!(messages[0]["deliveries"], 4);
    assert_eq!(messages[0]["fate"], "acked");

    // Each of the three retries waits 200 ms, rounded to 10 ms.
    let retries = as_array(&messages[0]["steps"]).iter().filter(|step| step["step"] == "delivered").skip(1);
    let delays_ms: Vec<_> = retries.map(|step| (step["elapsed"].as_f64().unwrap() * 100.0).round() * 10.0).collect();
    assert_eq!(delays_ms, [200.0; 3]);

    let deliveries = &analysis.get_report("queue == emails")["queues"][0]["deliveries"];
    assert_eq!(deliveries["delay_asked"]["max"], 0.2);
    assert_eq!(deliveries["delay_seen"]["count"], 3);
}

#[test]
fn requests_are_correlated_with_their_replies() {
    let analysis = AnalysisHarness::from_fixture("amqp091/healthy-rpc");
    assert_eq!(collect_field(&analysis.get_messages("round_trip > 20ms"), "message"), [1, 3, 5, 7, 9]);
    assert_eq!(collect_field(&analysis.get_messages("not round_trip"), "reply_to_message"), [1, 3, 5, 7, 9]);
}

#[test]
fn fate_records_the_final_state_of_a_message() {
    for (fixture, fate, expected_count) in [
        ("amqp091/unroutable", "returned", 1),
        ("amqp091/publish-nacked", "nacked", 1),
        ("amqp091/message-dropped", "rejected", 1),
        ("amqp091/missing-exchange", "discarded", 6),
        ("amqp091/exit-before-confirms", "open", 5),
        ("amqp10/amqp10-unroutable", "returned", 1),
    ] {
        let messages = AnalysisHarness::from_fixture(fixture).get_messages(&format!("fate == {fate}"));
        assert_eq!(messages.len(), expected_count, "{fixture}");
    }
}

#[test]
fn fan_out_is_one_trace_and_an_unmatched_delivery_starts_another() {
    let message = Message { exchange: "events", ..Message::with_id("e1") };
    let mut script = Script::start_consumer(60);
    script.open_channel(2).consume(2, "audit");
    script.publish(1, message).deliver(1, 1, message).deliver(2, 1, message).ack(1, 1).ack(2, 1);
    script.deliver(1, 2, Message::with_id("older")).ack(1, 2);
    let messages = script.analyze().get_messages("");
    assert_eq!(get_step_names(&messages[0]), ["published", "delivered", "delivered", "acked", "acked"]);
    assert_eq!(get_step_names(&messages[1]), ["delivered", "acked"]);
}

#[test]
fn messages_without_ids_are_matched_by_body_and_identical_ones_are_ambiguous() {
    let unique = Message { body: "a", ..Message::with_id("") };
    let repeated = Message { body: "b", ..Message::with_id("") };
    let mut script = Script::start_consumer(60);
    script.publish(1, unique).publish(1, repeated).publish(1, repeated);
    script.deliver(1, 1, repeated).deliver(1, 2, unique).deliver(1, 3, repeated).ack_multiple(1, 3);
    let analysis = script.analyze();
    assert_eq!(collect_field(&analysis.get_messages("deliveries == 1"), "ambiguous"), [false, true, true]);
    assert_eq!(analysis.get_messages("tag == 2")[0]["body"]["content"], "a");
    assert_eq!(analysis.get_report("")["queues"][0]["deliveries"]["wait"]["count"], 3);
    assert_eq!(analysis.get_alarms(), NO_ALARMS);
}

#[test]
fn delayed_message_reports_requested_and_observed_delay() {
    let published = Message { exchange: "later", headers: &[("x-delay", "5000")], ..Message::with_id("d") };
    // The delayed-message plugin negates the header on delivery.
    let delivered = Message { headers: &[("x-delay", "-5000")], ..published };
    let mut script = Script::start_consumer(60);
    script.declare_exchange(1, "later", "x-delayed-message", &[("x-delayed-type", "direct")]);
    script.publish(1, published).advance_time(5.25).deliver(1, 1, delivered).ack(1, 1);

    let deliveries = &script.analyze().get_report("")["queues"][0]["deliveries"];
    assert_eq!(deliveries["delay_asked"]["max"], 5.0);
    // The script adds 10 µs for each of two packets.
    assert_eq!(deliveries["delay_seen"]["max"], 5.25002);
    assert_eq!(deliveries["wait"], Json::Null);
}

#[test]
fn consistent_hash_exchange_reports_its_distribution() {
    let report = AnalysisHarness::from_fixture("amqp091/healthy-consistent-hash").get_report("");
    let queues = as_array(&report["exchanges"][0]["spread"]);
    let sum_field = |key| queues.iter().map(|queue| queue[key].as_u64().unwrap()).sum::<u64>();
    assert!(queues.len() > 1);
    assert!(sum_field("keys") >= queues.len() as u64);
    assert_eq!(sum_field("messages"), report["methods"]["basic.deliver"]);
}

#[test]
fn cross_protocol_message_is_one_trace() {
    let mut captures = list_captures("amqp10");
    captures.retain(|path| path.file_name().unwrap().to_str().unwrap().contains("091"));
    assert_eq!(captures.len(), 5);
    for path in captures {
        let analysis = AnalysisHarness::new(std::fs::read(&path).unwrap());
        let messages = analysis.get_messages("");
        let filter = "step == published and fate == acked and method == transfer and method matches '^basic'";
        assert!(!messages.is_empty(), "{}", path.display());
        assert_eq!(analysis.get_messages(filter).len(), messages.len(), "{}: {messages:#?}", path.display());
    }
}

#[test]
fn bodies_are_decoded_by_their_content_type() {
    let messages = AnalysisHarness::from_fixture("clients/aio-pika-healthy-body-formats").get_messages("");
    let bodies = collect_field(&messages, "body");
    for format in ["json", "msgpack", "cbor"] {
        let is_decoded = |body: &Json| body["format"] == format && body["content"].is_object();
        assert!(bodies.iter().any(is_decoded), "no body is decoded as {format}: {bodies:#?}");
    }
    assert!(bodies.iter().any(|body| body["gzip"] == true && body["format"] == "json"));

    let amqp_body = &AnalysisHarness::from_fixture("amqp10/amqp10-healthy-to-091-values").get_messages("")[1]["body"];
    assert_eq!(amqp_body["format"], "amqp");
    assert_eq!(amqp_body["content"], json!({"parcel": 1}));

    let binary_body = &publish_body("a\0b").get_messages("")[0]["body"];
    assert_eq!(binary_body["format"], "base64");
    assert_eq!(binary_body["content"], "YQBi");
}

#[test]
fn body_is_truncated_at_the_limit_and_redacted() {
    let mut analysis = publish_body(r#"{"password": "hunter2", "note": "größer"}"#);
    // The limit falls between the two bytes of the UTF-8 "ö".
    analysis.options.model.body_limit = 36;
    let content = r#"{"password": "[hidden]", "note": "gr"#;
    assert_eq!(
        analysis.get_messages("")[0]["body"],
        json!({"format": "text", "content": content, "gzip": false, "truncated": true})
    );
}

#[test]
fn binary_body_with_a_credential_name_is_redacted() {
    let analysis = publish_body("\u{1}\u{8}password\u{7}hunter2");
    assert_eq!(analysis.get_messages("")[0]["body"]["content"], "[hidden]");
    assert_eq!(analysis.get_frames("frame == body")[0]["body"]["content"], "[hidden]");
}
