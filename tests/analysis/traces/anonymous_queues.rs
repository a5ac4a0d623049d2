//! Consumers whose subscription is not in the capture, and the evidence that names their queues.

use amqpscope::base::Side;
use serde_json::{Value as Json, json};

use crate::support::json::{as_array, collect_field};
use crate::support::script::{Message, Script};

fn create_event(id: &str) -> Message<'_> {
    Message { exchange: "events", routing_key: "created", ..Message::with_id(id) }
}

fn list_queue_names(script: &Script) -> Vec<Json> {
    collect_field(as_array(&script.analyze().get_report("")["queues"]), "name")
}

#[test]
fn slow_consumer_of_a_fanout_has_its_own_wait_and_backlog() {
    let mut script = Script::start_midstream();
    for number in 1..=100 {
        let id = number.to_string();
        script.advance_time(1.0).publish(1, create_event(&id)).deliver(1, number, create_event(&id)).ack(1, number);
        if number % 2 == 0 {
            script.deliver(2, number / 2, create_event(&(number / 2).to_string())).ack(2, number / 2);
        }
    }
    let analysis = script.analyze();
    let report = analysis.get_report("");
    assert_eq!(report["capture"]["messages"], 100);
    let [fast, slow] = [0, 1].map(|index| &report["queues"][index]);
    assert_eq!(slow["name"], Json::Null);
    assert_eq!(slow["receives"], json!([{"exchange": "events", "routing_key": "created"}]));
    assert!(fast["deliveries"]["wait"]["max"].as_f64().unwrap() < 0.1, "{fast}");
    assert!(slow["deliveries"]["wait"]["max"].as_f64().unwrap() > 49.0, "{slow}");
    let finding = analysis.get_finding("queue-backlog").to_string();
    assert!(finding.contains(r#"the queue that receives \"events: created\""#), "{finding}");
}

#[test]
fn default_exchange_names_the_queue_of_earlier_deliveries() {
    let mut script = Script::start_midstream();
    script.deliver(1, 1, create_event("a")).deliver(1, 2, Message::with_id("b")).ack_multiple(1, 2);
    assert_eq!(list_queue_names(&script), ["jobs"]);
    assert_eq!(script.analyze().get_messages("queue == jobs && fate == acked").len(), 2);
}

#[test]
fn redelivery_joins_two_consumers_unless_both_have_a_copy() {
    let redelivery = Message { is_redelivered: true, ..create_event("a") };
    let mut competing = Script::start_midstream();
    competing.deliver(1, 1, create_event("a")).requeue(1, 1).deliver(2, 1, redelivery).ack(2, 1);
    assert_eq!(list_queue_names(&competing).len(), 1);

    let mut fanout = Script::start_midstream();
    fanout.deliver(1, 1, create_event("a")).deliver(2, 1, create_event("a")).requeue(1, 1).requeue(2, 1);
    fanout.deliver(2, 2, redelivery).deliver(1, 2, redelivery);
    assert_eq!(list_queue_names(&fanout).len(), 2);
}

#[test]
fn redelivery_after_a_reconnect_names_the_queue_and_is_a_duplicate() {
    let mut script = Script::start_midstream();
    script.deliver(1, 1, create_event("a")).ack(1, 1).deliver(1, 2, create_event("b")).send_reset(Side::Client);
    script.connect("worker", 0).open_channel(2).set_prefetch(2, 10).use_consumer_tag("other").consume(2, "audit");
    script.deliver(2, 1, Message { is_redelivered: true, ..create_event("b") }).ack(2, 1);
    assert_eq!(list_queue_names(&script), ["audit"]);
    assert_eq!(script.analyze().get_finding("duplicate-delivery")["queue"], "audit");
}

#[test]
fn next_connection_names_the_queue_only_if_it_receives_the_same_route() {
    for (routing_key, expected_queue_count) in [("created", 1), ("paid", 2)] {
        let mut script = Script::start_midstream();
        script.deliver(1, 1, create_event("a")).ack(1, 1).send_reset(Side::Client);
        script.connect("worker", 0).open_channel(1).consume(1, "audit");
        script.deliver(1, 1, Message { routing_key, ..create_event("b") });
        assert_eq!(list_queue_names(&script).len(), expected_queue_count, "{routing_key}");
    }
}
