//! Matching the two legs of a proxy whose handshakes are not in the capture.

use std::net::SocketAddr;
use std::time::Duration;

use amqpscope::base::Side::{self, Broker, Client};
use amqpscope::wire::v091::MethodId::BasicAck;
use serde_json::{Value as Json, json};

use crate::support::analysis::{AnalysisHarness, NO_ALARMS};
use crate::support::capture_builder::Connection;
use crate::support::fixtures::get_capture_path;
use crate::support::json::{as_array, collect_field};
use crate::support::packet::{Packet, ParsedCapture, build_pcap, split_packets};
use crate::support::proxy::{add_upstream_legs, copy_to_upstream_leg};
use crate::support::script::{Message, Script};

/// Returns the counts and the alarms, which must not depend on whether the upstream legs are captured.
fn summarize(packets: &[Packet]) -> Json {
    let analysis = AnalysisHarness::new(build_pcap(packets)).with_default_options();
    let report = analysis.get_report("");
    let connections = as_array(&report["connections"]).iter();
    let mut totals: Vec<_> = (connections.filter(|entry| entry["published"] != 0 || entry["delivered"] != 0))
        .map(|entry| json!([entry["client_address"], entry["published"], entry["delivered"]]).to_string())
        .collect();
    totals.sort();
    json!({"messages": report["capture"]["messages"], "connections": totals, "alarms": analysis.get_alarms()})
}

fn count_legs(packets: &[Packet]) -> usize {
    let report = AnalysisHarness::new(build_pcap(packets)).get_report("");
    as_array(&report["connections"]).iter().filter(|connection| !connection["relay_of"].is_null()).count()
}

fn create_connection(client_host: u8, broker_host: u8) -> Connection {
    let mut connection = Connection::new(client_host.into());
    connection.endpoints[Client] = SocketAddr::from(([192, 0, 2, client_host], 50_000)).into();
    connection.endpoints[Broker] = SocketAddr::from(([192, 0, 2, broker_host], 5672)).into();
    connection
}

#[test]
fn upstream_legs_change_no_count_of_a_midstream_capture() {
    for name in [
        "amqp091/healthy-work-queue",
        "amqp091/healthy-rpc",
        "amqp091/double-ack",
        "amqp091/requeue-loop",
        "amqp10/amqp10-proton-healthy-work-queue",
        "amqp10/amqp10-proton-healthy-large-message",
    ] {
        let packets = ParsedCapture::open(&get_capture_path(name)).packets;
        for tenths in 5..8 {
            let direct = &packets[packets.len() * tenths / 10..];
            assert_eq!(summarize(&add_upstream_legs(direct)), summarize(direct), "{name} from {tenths}/10 on");
        }
    }
}

#[test]
fn deliveries_that_the_upstream_leg_has_first_belong_to_the_client() {
    let mut script = Script::start_midstream();
    let burst = std::mem::take(&mut script.deliver_all(1, 5..=9).packets);
    let mut packets = split_packets(&burst.iter().map(copy_to_upstream_leg).collect::<Vec<_>>(), 40);
    packets
        .extend(burst.iter().map(|packet| Packet { time: packet.time + Duration::from_millis(1), ..packet.clone() }));
    packets.extend(add_upstream_legs(
        &script.advance_time(0.01).ack_multiple(1, 9).deliver_all(1, [10]).ack(1, 10).packets,
    ));

    let analysis = AnalysisHarness::new(build_pcap(&packets));
    let messages = analysis.get_messages("");
    assert_eq!(collect_field(&messages, "fate"), ["acked"; 6]);
    let steps = messages.iter().flat_map(|message| as_array(&message["steps"]));
    assert_eq!(collect_field(steps, "client"), ["client at 10.0.0.1"; 12]);
    assert_eq!(analysis.get_alarms(), NO_ALARMS);
}

#[test]
fn idle_legs_match_by_heartbeats_in_both_directions() {
    for (senders, expected_count) in [(&Side::BOTH[..], 1), (&[Broker], 0)] {
        let mut script = Script::start_midstream();
        let packets = add_upstream_legs(&script.send_heartbeats(senders, 4, 5.0).packets);
        assert_eq!(count_legs(&packets), expected_count, "heartbeats from {senders:?}");
    }
}

#[test]
fn shovel_is_no_proxy() {
    let mut script = Script::start_midstream();
    let mut other = create_connection(1, 2);
    for number in 1..=5_u64 {
        let id = number.to_string();
        for _ in 0..2 {
            script.publish(1, Message::with_id(&id)).send_method(Broker, 1, BasicAck, &[&number.to_be_bytes(), &[0]]);
            other = script.switch_connection(other);
        }
    }
    assert_eq!(count_legs(&script.packets), 0);
    assert_eq!(summarize(&script.packets)["messages"], 10);
}

#[test]
fn republishing_consumer_is_no_proxy() {
    let mut script = Script::start_midstream();
    let message = Message::with_id("a");
    script.publish(1, message).switch_connection(create_connection(7, 1));
    script.deliver(1, 5, message).switch_connection(create_connection(7, 2));
    assert_eq!(count_legs(&script.publish(1, message).packets), 0);
}

#[test]
fn client_that_publishes_to_two_brokers_is_no_proxy() {
    let mut script = Script::start_midstream();
    for broker_host in [1, 2] {
        let mut connection = create_connection(7, broker_host);
        connection.skip_bytes(Client, 1_000 * u32::from(broker_host));
        script.switch_connection(connection);
        script.publish(1, Message::with_id("a"));
    }
    assert_eq!(summarize(&script.packets)["messages"], 2);
}

#[test]
fn equal_consumers_on_two_nodes_are_separated_by_their_acks() {
    let mut script = Script::start_midstream();
    let first = script.deliver(1, 5, Message::with_id("a")).switch_connection(create_connection(7, 2));
    script.deliver(1, 5, Message::with_id("a")).switch_connection(first);
    assert_eq!(count_legs(&script.ack(1, 5).packets), 0);
}
