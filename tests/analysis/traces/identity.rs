//! Which observations are one message: duplicates, retries, identical messages, and returns that are also delivered.

use amqpscope::base::Side::Broker;
use amqpscope::wire::v091::MethodId::BasicReturn;
use serde_json::Value as Json;

use crate::support::analysis::{AnalysisHarness, NO_ALARMS};
use crate::support::capture_builder::v091::{encode_content, encode_short_string};
use crate::support::json::collect_field;
use crate::support::packet::{build_pcap, split_packets};
use crate::support::script::{Message, Script, encode_table};

const DUPLICATE: [&str; 1] = ["duplicate-publish proven"];

/// Publishes `message` as the client `api`, and delivers it to `worker`, whose connection stays the current one.
fn script_held_message(message: Message) -> Script {
    let mut script = Script::start_midstream();
    script.connect("api", 0).open_channel(1).publish(1, message);
    script.connect("worker", 0).open_channel(1).consume(1, "jobs").deliver(1, 1, message);
    script
}

/// Returns `message`, which must have no id, to its publisher on channel 1.
fn return_message(script: &mut Script, message: Message) {
    const HEADERS_FLAG: [u8; 2] = (1_u16 << 13).to_be_bytes();
    let [text, exchange, routing_key] =
        ["NO_ROUTE", message.exchange, message.routing_key].map(|text| encode_short_string(text.as_bytes()));
    script.send_method(Broker, 1, BasicReturn, &[&312_u16.to_be_bytes(), &text, &exchange, &routing_key]);
    let properties = [&HEADERS_FLAG[..], &encode_table(message.headers)].concat();
    script.send_acked(Broker, &encode_content(1, &properties, message.body.as_bytes()));
}

#[test]
fn duplicate_is_found_while_a_consumer_holds_the_first_copy() {
    let message = Message::with_id("order-1");
    for client_name in ["api", "other-instance"] {
        let mut script = script_held_message(message);
        script.connect(client_name, 0).open_channel(1).publish(1, message);
        assert_eq!(script.analyze().get_alarms(), DUPLICATE, "{client_name}");
    }
}

#[test]
fn retry_by_the_receiver_is_no_duplicate_at_any_distance() {
    let message = Message::with_id("order-1");
    let mut script = script_held_message(message);
    script.publish(1, message).ack(1, 1);
    assert_eq!(script.analyze().get_report("")["capture"]["messages"], 1);
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);

    let mut script = script_held_message(message);
    script.ack(1, 1).deliver_all(1, 2..=2_200).ack_multiple(1, 2_200).advance_time(5.0).publish(1, message);
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);
}

#[test]
fn duplicate_needs_equal_middle_bytes_and_headers_at_any_segment_size() {
    let [body, other_body] = ["a", "b"].map(|middle| ["x".repeat(3_000), middle.into(), "x".repeat(3_000)].concat());
    let message = Message { body: &body, headers: &[("region", "eu")], ..Message::with_id("order-1") };
    for (second, is_duplicate) in [
        (message, true),
        (Message { body: &other_body, ..message }, false),
        (Message { headers: &[("region", "us")], ..message }, false),
        (Message { headers: &[("region", "eu"), ("BCC", "audit")], ..message }, false),
    ] {
        let mut script = Script::start_consumer(0);
        let first_packet_count = script.publish(1, message).packets.len();
        let (first_packets, second_packets) = script.publish(1, second).packets.split_at(first_packet_count);
        let analysis = AnalysisHarness::new(build_pcap(&[first_packets, &split_packets(second_packets, 700)].concat()));
        assert_eq!(analysis.with_default_options().get_alarms() == DUPLICATE, is_duplicate, "{:?}", second.headers);
    }
}

#[test]
fn constant_message_id_with_different_bodies_links_each_body() {
    let bodies: Vec<_> = (0..20).map(|number| format!("body {number:02}")).collect();
    let mut script = Script::start_consumer(0);
    for body in &bodies {
        script.publish(1, Message { body, ..Message::with_id("constant") });
    }
    for (body, tag) in bodies.iter().rev().zip(1..) {
        script.deliver(1, tag, Message { body, ..Message::with_id("constant") }).ack(1, tag);
    }
    let analysis = script.analyze();
    assert_eq!(collect_field(&analysis.get_messages("tag == 1"), "message"), [20]);
    assert_eq!(analysis.get_messages("fate == acked").len(), bodies.len());
    assert_eq!(analysis.get_alarms(), NO_ALARMS);
}

#[test]
fn one_body_sent_to_many_queues_is_many_messages() {
    let mut script = Script::start_consumer(0);
    for tag in 1..=5 {
        let queue = format!("test-{tag}");
        let message = Message { routing_key: &queue, ..Message::with_id("") };
        script.publish(1, message).deliver(1, tag, message);
    }
    script.ack_multiple(1, 5);
    assert_eq!(collect_field(&script.analyze().get_messages(""), "fate"), ["acked"; 5]);
}

#[test]
fn identical_messages_that_are_each_requeued_once_are_no_loop() {
    let message = Message { is_redelivered: true, ..Message::with_id("") };
    let mut script = Script::start_consumer(0);
    for tag in 1..=6 {
        script.deliver(1, tag, message);
    }
    for tag in 1..=6 {
        script.requeue(1, tag).deliver(1, tag + 6, message).ack(1, tag + 6);
    }
    let analysis = script.analyze();
    assert_eq!(collect_field(&analysis.get_messages("fate == acked"), "deliveries"), [2; 6]);
    assert_eq!(analysis.get_alarms(), NO_ALARMS);
}

#[test]
fn identical_messages_in_an_older_queue_have_waits_that_are_marked() {
    let message = Message::with_id("");
    for (initial_depth, expected_count) in [(0, Json::Null), (5, 2.into())] {
        let mut script = Script::start_consumer(0);
        script.declare_queue(1, "jobs", initial_depth).publish(1, message).publish(1, message);
        script.deliver(1, 1, message).deliver(1, 2, message);
        assert_eq!(script.analyze().get_report("")["queues"][0]["deliveries"]["wait"]["ambiguous"], expected_count);
    }
}

#[test]
fn returned_message_that_is_also_delivered_is_not_unroutable() {
    let delayed = Message { exchange: "later", headers: &[("x-delay", "4000")], ..Message::with_id("") };
    let reply = Message { routing_key: "amq.rabbitmq.reply-to.g1h2", ..Message::with_id("") };
    for (message, is_delivered_first) in [(delayed, false), (reply, false), (reply, true)] {
        let mut script = Script::start_consumer(0);
        script.publish(1, message);
        if is_delivered_first {
            return_message(script.deliver(1, 1, message), message);
        } else {
            return_message(&mut script, message);
            assert_eq!(script.analyze().get_finding("unroutable")["confidence"], "suspected");
            script.advance_time(4.0).deliver(1, 1, message);
        }
        let analysis = script.ack(1, 1).analyze();
        assert_eq!(analysis.get_findings("rule == unroutable"), [Json::Null; 0]);
        assert_eq!(collect_field(&analysis.get_messages(""), "fate"), ["acked"]);
        assert_eq!(analysis.get_report("")["publishers"][0]["returned"], 0);
    }
}
