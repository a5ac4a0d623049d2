//! Waits and round trips of messages that stay pending for long, below and beyond the limit on pending messages.

use amqpscope::check::Budget;
use amqpscope::pipeline::Pipeline;
use serde_json::{Value as Json, json};

use crate::support::analysis::AnalysisHarness;
use crate::support::json::collect_field;
use crate::support::packet::{build_pcap, open_reader};
use crate::support::script::{Message, Script};

/// The limit on pending messages in these tests. It is also the length of the window of recent messages.
const LIMIT: u64 = 256;
const PUBLISH_INTERVAL_SECONDS: f64 = 0.1;

fn analyze_with_limit(script: &Script) -> AnalysisHarness {
    let mut analysis = script.analyze().with_default_options();
    analysis.options.model.max_pending_messages = LIMIT as usize;
    analysis
}

fn create_event(id: &str) -> Message<'_> {
    Message { exchange: "events", routing_key: id, ..Message::with_id(id) }
}

/// Publishes `message_count` events, each with its own routing key. `jobs` acks each at once, and `audit` receives one
/// for every second publish and the rest at the end. No binding is in the capture.
fn script_slow_subscriber(message_count: u64) -> Script {
    let mut script = Script::start_consumer(0);
    script.open_channel(2).consume(2, "audit");
    for number in 1..=2 * message_count {
        script.advance_time(PUBLISH_INTERVAL_SECONDS);
        if number <= message_count {
            let id = number.to_string();
            script.publish(1, create_event(&id)).deliver(1, number, create_event(&id)).ack(1, number);
        }
        if number % 2 == 0 {
            script.deliver(2, number / 2, create_event(&(number / 2).to_string())).ack(2, number / 2);
        }
    }
    script
}

fn get_wait(report: &Json) -> &Json {
    &report["queues"][0]["deliveries"]["wait"]
}

fn assert_close(actual: &Json, expected: f64, tolerance: f64) {
    assert!((actual.as_f64().unwrap() / expected - 1.0).abs() < tolerance, "{actual} is not close to {expected}");
}

#[test]
fn slow_queue_without_known_bindings_has_exact_waits_beyond_the_window() {
    let message_count = 7 * LIMIT / 2;
    let analysis = analyze_with_limit(&script_slow_subscriber(message_count));
    let report = analysis.get_report("queue == audit");
    assert_eq!(report["capture"]["messages"], message_count);
    assert_eq!(get_wait(&report)["count"], message_count);
    assert_eq!(get_wait(&report).get("sampled"), None);
    assert_close(&get_wait(&report)["max"], message_count as f64 * PUBLISH_INTERVAL_SECONDS, 0.01);
    assert_eq!(analysis.get_finding("queue-backlog")["queue"], "audit");
    assert_eq!(analysis.get_messages("deliveries == 2").len() as u64, message_count);
}

#[test]
fn waits_beyond_the_limit_are_an_unbiased_sample_on_which_no_budget_passes() {
    let message_count = 16 * LIMIT;
    let script = script_slow_subscriber(message_count);
    let analysis = analyze_with_limit(&script);
    let report = analysis.get_report("queue == audit");
    assert_eq!(report["capture"]["messages"], message_count);
    assert!(get_wait(&report)["sampled"].as_u64() >= Some(4), "{}", get_wait(&report));
    assert_close(&get_wait(&report)["p50"], message_count as f64 * PUBLISH_INTERVAL_SECONDS / 2.0, 0.15);
    assert_eq!(get_wait(&analysis.get_report("queue == jobs")).get("sampled"), None);
    analysis.get_finding("limit-reached");

    let capture = open_reader(std::io::Cursor::new(build_pcap(&script.packets)));
    let stage = Pipeline::new(analysis.options).run_to_end(capture);
    let is_sampled = |queue: &str| {
        let budget: Budget = serde_json::from_value(json!({"measure": "wait", "queue": queue, "max": "1h"})).unwrap();
        budget.evaluate_limits(stage.get_model())[0].sampled
    };
    assert_eq!(["audit", "jobs"].map(is_sampled), [true, false]);
}

#[test]
fn queue_that_appears_after_its_messages_were_released_has_an_incomplete_wait() {
    let mut script = Script::start_consumer(0);
    let ids: Vec<_> = (1..=2 * LIMIT).map(|number| number.to_string()).collect();
    script.declare_exchange(1, "events", "fanout", &[]).declare_queue(1, "jobs", 0);
    for (id, tag) in ids.iter().zip(1..) {
        script.publish(1, create_event(id)).deliver(1, tag, create_event(id)).ack(1, tag);
    }
    // The horizon of `jobs` is refreshed only periodically, so enough traffic must follow to release its messages.
    for tag in 2 * LIMIT + 1..=24 * LIMIT {
        let id = tag.to_string();
        script.publish(1, Message::with_id(&id)).deliver(1, tag, Message::with_id(&id)).ack(1, tag);
    }
    script.open_channel(2).consume(2, "audit").deliver(2, 1, create_event(&ids[0]));
    script.publish(1, create_event("new")).deliver(2, 2, create_event("new"));
    assert_eq!(get_wait(&analyze_with_limit(&script).get_report("queue == audit"))["sampled"], 1);
}

#[test]
fn pending_copy_keeps_its_message_open_until_the_queue_is_purged() {
    use amqpscope::base::Side::{Broker, Client};
    use amqpscope::wire::v091::MethodId::{QueuePurge, QueuePurgeOk};

    let mut script = Script::start_consumer(0);
    script.declare_queue(1, "jobs", 0).declare_queue(1, "audit", 0);
    let message = Message::with_id("a");
    script.publish(1, Message { routing_key: "audit", ..message }).publish(1, message).deliver(1, 1, message).ack(1, 1);
    let messages = script.analyze().get_messages("");
    assert_eq!(collect_field(&messages, "fate"), ["open", "acked"]);
    assert_eq!(messages[0]["copies"], json!([{"queue": "audit", "fate": "open", "deliveries": 0}]));

    script.send_method(Client, 1, QueuePurge, &[b"\0\0\x05audit\0"]).send_method(Broker, 1, QueuePurgeOk, &[&[0; 4]]);
    assert_eq!(script.analyze().get_messages("")[0]["copies"], json!([]));
}

#[test]
fn backlog_that_drains_and_returns_is_two_occurrences() {
    let mut script = Script::start_consumer(0);
    for _ in 0..2 {
        for depth in (0..20).map(|step| step * 100) {
            script.advance_time(3.0).declare_queue(1, "jobs", depth);
        }
    }
    assert_eq!(script.analyze().get_finding("queue-backlog")["count"], 2);
}

#[test]
fn depth_of_a_stream_is_no_backlog() {
    let mut script = Script::start_consumer(0);
    for depth in (0..20).map(|step| step * 100) {
        script.advance_time(3.0).declare_queue(1, "jobs", depth);
    }
    script.deliver(1, 1, Message { headers: &[("x-stream-offset", "7")], ..Message::with_id("a") }).ack(1, 1);
    assert_eq!(script.analyze().get_findings("rule == queue-backlog"), [Json::Null; 0]);
}
