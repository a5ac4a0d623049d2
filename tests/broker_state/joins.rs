//! How the broker's state is joined to the traffic, what the rules make of it, and where the wire overrules it.

use amqpscope::base::Side::{Broker, Client};
use amqpscope::wire::v091::MethodId;
use serde_json::{Value as Json, json};

use super::harness::{analyze_with_refreshes, analyze_with_state};
use crate::support::analysis::NO_ALARMS;
use crate::support::json::{as_array, collect_field, contains_text, get_alarm_rules, get_rules};
use crate::support::script::{Message, Script};

/// The second at which a `Script` starts.
const START_SECONDS: i64 = 1_700_000_000;
const CONSUMER: &str = "/connections/0/channels/0/consumers/0";

/// Formats the time that is `offset_seconds` after the start of a `Script`.
fn format_time(offset_seconds: i64) -> Json {
    json!(jiff::Timestamp::from_second(START_SECONDS + offset_seconds).unwrap().to_string())
}

/// Returns a state that describes the connection of `Script::start_midstream`, with each of `changes` applied at its
/// JSON pointer. The client `worker` consumes from `orders` with a prefetch of 2.
pub fn build_state(changes: &[(&str, Json)]) -> Json {
    let mut state = json!({
        "amqpscope_broker_state": 1, "time": format_time(0), "cluster_name": "shop", "product": "RabbitMQ",
        "version": "4.2.5",
        "connections": [{
            "client_address": "10.0.0.1:40001", "broker_address": "192.0.2.1:5672", "node": "rabbit@one",
            "connected_at": format_time(-3_600), "protocol": "amqp-0-9-1", "name": "worker", "product": "pika",
            "user": "app", "vhost": "/", "heartbeat": 60,
            "channels": [{
                "number": 1, "confirm": false, "transactional": false, "prefetch": 2, "unacked": 0,
                "consumers": [{"tag": "c", "queue": "orders", "manual_ack": true, "prefetch": 2, "timeout": 1800}],
            }],
        }],
        "queues": [
            {"vhost": "/", "name": "orders", "type": "classic", "durable": true, "exclusive": false,
             "auto_delete": false, "policy": null},
            {"vhost": "/", "name": "unrelated", "durable": true, "exclusive": false, "auto_delete": false},
        ],
        "exchanges": [{
            "vhost": "/", "name": "shop", "type": "topic", "durable": true, "auto_delete": false, "internal": false,
            "bindings": [{"key": "order.*", "destination": "orders", "destination_type": "queue"}],
        }],
    });
    for (pointer, value) in changes {
        *state.pointer_mut(pointer).unwrap() = value.clone();
    }
    state
}

fn build_policy(definition: Json) -> (&'static str, Json) {
    ("/queues/0/policy", json!({"name": "limits", "definition": definition}))
}

/// Returns a message whose route does not reveal its queue.
fn build_order(id: &str) -> Message<'_> {
    Message { exchange: "shop", routing_key: "order.new", ..Message::with_id(id) }
}

/// Returns a midstream capture of a consumer that receives two messages and then hangs for a minute.
pub fn build_stall() -> Script {
    let mut script = Script::start_midstream();
    script.deliver(1, 7, build_order("a")).deliver(1, 8, build_order("b")).send_heartbeats(&[Client, Broker], 2, 30.0);
    script
}

#[track_caller]
fn get_finding<'a>(report: &'a Json, rule: &str) -> &'a Json {
    let finding = as_array(&report["findings"]).iter().find(|finding| finding["rule"] == rule);
    finding.unwrap_or_else(|| panic!("no {rule} among {:?}", get_rules(report)))
}

fn get_first_consumer(report: &Json) -> &Json {
    let mut consumers = as_array(&report["queues"]).iter().flat_map(|queue| as_array(&queue["consumers"]));
    consumers.next().unwrap()
}

#[test]
fn finding_names_the_client_the_queue_and_the_facts_from_the_broker() {
    let report = analyze_with_state(&build_stall().packets, &build_state(&[]));
    let finding = get_finding(&report, "prefetch-stall");
    assert_eq!(collect_field([finding], "severity"), ["warning"]);
    assert_eq!((&finding["client"], &finding["queue"]), (&json!("worker"), &json!("orders")));
    assert_eq!(finding["broker_facts"], json!(["client", "queue", "ack-mode", "prefetch"]));
    let connection = &report["connections"][0];
    assert_eq!((&connection["heartbeat_source"], &connection["broker_node"]), (&json!("broker"), &json!("rabbit@one")));
    assert_eq!(collect_field(as_array(&report["queues"]), "name"), ["orders"]);
    assert_eq!(get_first_consumer(&report)["timeout"], 1800.0);
}

#[test]
fn state_that_arrives_during_the_capture_has_the_same_effect() {
    let script = build_stall();
    let report = analyze_with_refreshes(&script.packets, &[(4, &build_state(&[]))]);
    let finding = get_finding(&report, "prefetch-stall");
    assert_eq!((&finding["client"], &finding["queue"]), (&json!("worker"), &json!("orders")));
    assert_eq!(collect_field(as_array(&report["queues"]), "name"), ["orders"]);
    assert_eq!(get_first_consumer(&report)["client"], "worker");
}

#[test]
fn consumer_tag_joins_a_connection_behind_a_proxy() {
    let behind_proxy = [
        ("/connections/0/client_address", json!("172.16.0.9:51000")),
        ("/connections/0/broker_address", json!("172.16.0.2:5672")),
    ];
    let mut state = build_state(&behind_proxy);
    let report = analyze_with_state(&build_stall().packets, &state);
    assert_eq!(get_finding(&report, "prefetch-stall")["client"], "worker");

    // If two clients use the tag, it identifies neither, but settings on which they agree still apply.
    let mut other = state["connections"][0].clone();
    other["client_address"] = json!("172.16.0.9:51001");
    state["connections"].as_array_mut().unwrap().push(other);
    let report = analyze_with_state(&build_stall().packets, &state);
    assert_eq!(report["connections"][0]["name"], Json::Null);
    assert_eq!(get_finding(&report, "prefetch-stall")["queue"], "orders");

    state["connections"][1]["channels"][0]["consumers"][0]["queue"] = json!("unrelated");
    let report = analyze_with_state(&build_stall().packets, &state);
    assert_eq!(get_first_consumer(&report).get("broker_facts"), None);
}

#[test]
fn later_connection_from_the_same_port_is_not_joined() {
    let state = build_state(&[("/connections/0/connected_at", format_time(90))]);
    let report = analyze_with_state(&build_stall().packets, &state);
    assert_eq!(report["connections"][0]["name"], Json::Null);
    assert_eq!(report["capture"]["broker_state"]["described_connections"], 0);
    assert_eq!(get_alarm_rules(&report), NO_ALARMS);
}

#[test]
fn list_of_consumers_from_rabbitmqctl_supplies_queue_prefetch_and_ack_mode() {
    let consumers = json!([{
        "queue_name": "orders", "channel_pid": "<0.610.0>", "consumer_tag": "c", "ack_required": true,
        "prefetch_count": 2, "active": true, "arguments": [["x-priority", "signedint", 3]],
    }]);
    let report = analyze_with_state(&build_stall().packets, &consumers);
    assert_eq!(get_finding(&report, "prefetch-stall")["broker_facts"], json!(["queue", "ack-mode", "prefetch"]));
}

#[test]
fn consumer_that_hung_before_the_capture_is_found_by_its_unacked_count() {
    let mut script = Script::start_midstream();
    script.send_heartbeats(&[Client, Broker], 4, 30.0);
    let analyze = |unacked_count: u32, query_offset| {
        let changes =
            [("/connections/0/channels/0/unacked", json!(unacked_count)), ("/time", format_time(query_offset))];
        analyze_with_state(&script.packets, &build_state(&changes))
    };
    assert_eq!(get_alarm_rules(&analyze(2, 60)), ["prefetch-stall"]);
    assert_eq!(get_finding(&analyze(2, 0), "prefetch-stall")["confidence"], "suspected");
    for report in [analyze(1, 60), analyze(2, -3_600)] {
        assert_eq!(get_rules(&report), ["joined-midstream"]);
    }
}

#[test]
fn policy_decides_whether_a_rejected_message_is_dropped() {
    let mut script = Script::start_midstream();
    script.deliver(1, 7, build_order("a")).send_method(Client, 1, MethodId::BasicReject, &[&7_u64.to_be_bytes(), &[0]]);
    let report = analyze_with_state(&script.packets, &build_state(&[]));
    assert_eq!(get_finding(&report, "message-dropped")["cost"], "the message is gone");

    let state = build_state(&[build_policy(json!({"dead-letter-exchange": "failed"}))]);
    assert_eq!(get_rules(&analyze_with_state(&script.packets, &state)), ["joined-midstream"]);
}

#[test]
fn policy_applies_to_a_queue_that_is_declared_in_the_capture() {
    let mut script = Script::start_midstream();
    script.connect("shop", 60).open_channel(1).declare_queue(1, "orders", 0);
    script.send_method(Client, 1, MethodId::ConfirmSelect, &[&[1]]).publish(1, build_order("a")).nack_publish(1, 1);
    let report = analyze_with_state(&script.packets, &build_state(&[build_policy(json!({"max-length": 3}))]));
    let finding = get_finding(&report, "publish-nacked");
    assert!(contains_text(
        &finding["message"],
        "queue \"orders\" is probably at its max-length 3 from policy \"limits\""
    ));
    assert!(as_array(&finding["broker_facts"]).contains(&json!("policy")));
}

#[test]
fn consumer_timeout_from_the_state_explains_a_cancellation() {
    let mut script = build_stall();
    script.cancel_by_broker(1);
    let analyze = |timeout_seconds: u32| {
        let changes = [("/version", json!("4.3.0")), (&*format!("{CONSUMER}/timeout"), json!(timeout_seconds))];
        analyze_with_state(&script.packets, &build_state(&changes))
    };
    assert_eq!(get_alarm_rules(&analyze(50)), ["consumer-timeout"]);
    assert!(get_alarm_rules(&analyze(1_800)).contains(&"consumer-cancelled"));
}

#[test]
fn queue_depth_from_successive_states_shows_a_backlog() {
    let mut script = Script::start_midstream();
    let mut states = Vec::new();
    for round in 0..5 {
        script.deliver(1, round + 1, build_order(&round.to_string())).ack(1, round + 1);
        let mut state = build_state(&[("/time", format_time(15 * round as i64))]);
        state["queues"][0]["ready"] = json!(500 * round);
        states.push((script.packets.len(), state));
        script.send_heartbeats(&[Client, Broker], 1, 15.0);
    }
    let states: Vec<_> = states.iter().map(|(position, state)| (*position, state)).collect();
    let report = analyze_with_refreshes(&script.packets, &states);
    assert!(as_array(&get_finding(&report, "queue-backlog")["broker_facts"]).contains(&json!("depth")));
}

#[test]
fn wire_overrules_the_prefetch_and_the_queue() {
    let mut script = Script::start_midstream();
    script.deliver_all(1, 1..=3).send_heartbeats(&[Client, Broker], 2, 30.0);
    let report = analyze_with_state(&script.packets, &build_state(&[]));
    assert_eq!(get_alarm_rules(&report), NO_ALARMS);
    assert_eq!(report["connections"][0]["channels"][0]["consumers"], json!([{"tag": "c", "queue": "jobs"}]));
    assert_ne!(get_first_consumer(&report)["prefetch"], 2);
}

#[test]
fn wire_overrules_the_ack_mode_unless_the_broker_refuses_the_ack() {
    let state = build_state(&[(&format!("{CONSUMER}/manual_ack"), json!(false))]);
    let mut script = Script::start_midstream();
    script.deliver(1, 7, build_order("a")).deliver(1, 8, build_order("b")).ack(1, 7);
    assert_eq!(get_first_consumer(&analyze_with_state(&script.packets, &state))["manual_ack"], true);
    let accepted_length = script.ack(1, 8).packets.len();
    assert_eq!(get_alarm_rules(&analyze_with_state(&script.packets[..accepted_length], &state)), NO_ALARMS);
    script.close_with_unknown_tag(1, 7);
    assert_eq!(get_alarm_rules(&analyze_with_state(&script.packets, &state)), ["ack-auto-ack"]);
}

#[test]
fn wire_overrules_the_heartbeat_and_the_channel_mode() {
    let mut script = Script::start_midstream();
    script.publish(1, build_order("a")).send_method(Broker, 1, MethodId::BasicAck, &[&9_u64.to_be_bytes(), &[0]]);
    script.send_heartbeats(&[Client, Broker], 5, 30.0).publish(1, build_order("b"));
    let report = analyze_with_state(&script.packets, &build_state(&[("/connections/0/heartbeat", json!(5))]));
    assert_eq!(get_rules(&report), ["joined-midstream"]);
    assert_eq!(report["connections"][0]["heartbeat"], 60.0);
    assert_eq!(report["connections"][0]["channels"][0]["mode"], "confirms");
}

#[test]
fn channel_and_consumer_that_start_in_the_capture_are_listed_once() {
    let mut script = Script::start_midstream();
    script.send_heartbeats(&[Broker], 1, 1.0).open_channel(1).set_prefetch(1, 10).consume(1, "jobs");
    let report = analyze_with_state(&script.packets, &build_state(&[("/time", format_time(60))]));
    assert_eq!(get_alarm_rules(&report), NO_ALARMS);
    assert_eq!(collect_field(as_array(&report["connections"][0]["channels"]), "prefetch"), [10]);
    assert_eq!(report["connections"][0]["channels"][0]["consumers"], json!([{"tag": "c", "queue": "jobs"}]));
}

#[test]
fn refresh_does_not_restore_a_cancelled_consumer() {
    let state = build_state(&[]);
    let mut script = Script::start_midstream();
    let position = script.deliver(1, 7, build_order("a")).ack(1, 7).cancel_by_client(1).packets.len();
    script.send_heartbeats(&[Broker], 1, 1.0);
    let report = analyze_with_refreshes(&script.packets, &[(0, &state), (position, &state)]);
    assert_eq!(as_array(&report["queues"][0]["consumers"]).len(), 1);
}

#[test]
fn heartbeat_of_zero_in_the_state_raises_heartbeats_disabled() {
    let mut script = Script::start_midstream();
    script.deliver(1, 7, build_order("a")).ack(1, 7);
    let report = analyze_with_state(&script.packets, &build_state(&[("/connections/0/heartbeat", json!(0))]));
    assert!(as_array(&get_finding(&report, "heartbeats-disabled")["broker_facts"]).contains(&json!("heartbeat")));
}
