//! Which endpoints are one broker: the nodes of a cluster are, and independent brokers are not.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use amqpscope::base::Side::{Broker, Client};
use amqpscope::wire::v091::MethodId::ConnectionStart;

use crate::support::analysis::{AnalysisHarness, NO_ALARMS};
use crate::support::capture_builder::Connection;
use crate::support::capture_builder::v091::{
    encode_connection_handshake, encode_long_string, encode_method, encode_string_entry,
};
use crate::support::directory::TestDirectory;
use crate::support::json::{as_array, collect_field};
use crate::support::packet::build_pcap;
use crate::support::script::{Message, Script};

const NODE_NAMES: [&str; 2] = ["rabbit@node1", "rabbit@node2"];

impl Script {
    /// Continues on a new connection to the address `192.0.2.node`. Its handshake is not in the capture.
    fn switch_to_node(&mut self, node: u8) -> &mut Self {
        let mut connection = Connection::new(100 + self.packets.len() as u32);
        connection.endpoints[Broker] = SocketAddr::from(([192, 0, 2, node], 5672)).into();
        self.switch_connection(connection);
        self
    }

    /// Opens a connection with channel 1 to a node that announces `cluster_name`.
    fn connect_to_node(&mut self, connection_name: &str, node: u8, cluster_name: &str) -> &mut Self {
        let mut writes = encode_connection_handshake(connection_name.as_bytes(), 0, 60);
        let properties = encode_long_string(&encode_string_entry(b"cluster_name", cluster_name.as_bytes()));
        writes[1] = encode_method(0, ConnectionStart, &[&[0, 9], &properties, &[0; 4], &[0; 4]]);
        self.switch_to_node(node);
        for (bytes, sender) in writes.iter().zip([Client, Broker].into_iter().cycle()) {
            self.send_acked(sender, bytes);
        }
        self.open_channel(1)
    }
}

/// Returns the numbers of brokers, queues and messages.
fn count_entities(analysis: &AnalysisHarness) -> [usize; 3] {
    let report = analysis.get_report("");
    let brokers: BTreeSet<_> =
        as_array(&report["connections"]).iter().map(|entry| entry["broker"].to_string()).collect();
    [brokers.len(), as_array(&report["queues"]).len(), analysis.get_messages("").len()]
}

/// Publishes two messages on the first node, and delivers them with `headers` on the second.
fn build_crossing_messages(names: [&str; 2], headers: &[(&str, &str)]) -> Script {
    let mut script = Script::start_midstream();
    script.connect_to_node("api", 1, names[0]).declare_queue(1, "jobs", 0);
    script.publish(1, Message::with_id("a")).publish(1, Message::with_id("b")).advance_time(2.0);
    script.connect_to_node("worker", 2, names[1]).consume(1, "jobs");
    for (tag, id) in [(1, "a"), (2, "b")] {
        script.deliver(1, tag, Message { headers, ..Message::with_id(id) }).ack(1, tag);
    }
    script
}

#[test]
fn message_that_crosses_nodes_shows_one_broker() {
    let analysis = build_crossing_messages(NODE_NAMES, &[]).analyze();
    assert_eq!(count_entities(&analysis), [1, 1, 2]);
    assert_eq!(collect_field(&analysis.get_messages(""), "fate"), ["acked"; 2]);
    let queue = &analysis.get_report("")["queues"][0];
    assert_eq!(queue["declared"]["durable"], true, "{queue}");
    assert_eq!(queue["deliveries"]["wait"]["count"], 2, "{queue}");
}

#[test]
fn recorded_cluster_with_default_names_is_one_broker() {
    let analysis = AnalysisHarness::from_fixture("network/cluster-default-names");
    assert_eq!(count_entities(&analysis), [1, 1, 6]);
    assert!(analysis.get_messages("fate == open").is_empty());
}

#[test]
fn nodes_are_one_broker_without_any_handshake() {
    let mut script = Script::start_midstream();
    script.switch_to_node(1).publish(1, Message::with_id("a"));
    script.switch_to_node(2).deliver(1, 7, Message::with_id("a")).ack(1, 7);
    assert_eq!(count_entities(&script.analyze()), [1, 1, 1]);
}

#[test]
fn short_body_without_an_id_shows_one_broker_only_if_it_crosses_at_once() {
    for (delay_seconds, expected_count) in [(0.01, 1), (5.0, 2)] {
        let mut script = Script::start_midstream();
        script.switch_to_node(1).publish(1, Message::with_id("")).advance_time(delay_seconds);
        script.switch_to_node(2).deliver(1, 7, Message::with_id(""));
        assert_eq!(count_entities(&script.analyze())[0], expected_count, "after {delay_seconds} s");
    }
}

#[test]
fn equal_cluster_name_includes_the_earlier_connections_to_an_endpoint() {
    let mut script = Script::start_midstream();
    script.switch_to_node(2).deliver(1, 7, Message::with_id("a")).ack(1, 7);
    script.connect_to_node("api", 1, "production").connect_to_node("api", 2, "production");
    assert_eq!(count_entities(&script.analyze())[0], 1);
}

#[test]
fn configured_cluster_names_and_federation_keep_brokers_apart() {
    assert_eq!(count_entities(&build_crossing_messages(["europe", "asia"], &[]).analyze()), [2, 2, 4]);
    let federated = build_crossing_messages(NODE_NAMES, &[("x-received-from", "europe")]);
    assert_eq!(count_entities(&federated.analyze()), [2, 2, 4]);
}

#[test]
fn equal_traffic_on_two_brokers_keeps_them_apart() {
    let mut script = Script::start_midstream();
    for (node, name) in (1..).zip(NODE_NAMES) {
        script.connect_to_node("tests", node, name).consume(1, "jobs").publish(1, Message::with_id("a"));
    }
    let analysis = script.deliver(1, 1, Message::with_id("a")).ack(1, 1).analyze();
    assert_eq!(count_entities(&analysis), [2, 2, 2]);
    assert_eq!(analysis.get_alarms(), NO_ALARMS);
}

#[test]
fn shovel_that_pulls_messages_keeps_brokers_apart() {
    let mut script = Script::start_midstream();
    script.connect_to_node("api", 1, NODE_NAMES[0]).publish(1, Message::with_id("a"));
    script.connect_to_node("Shovel move", 1, NODE_NAMES[0]).consume(1, "jobs").deliver(1, 1, Message::with_id("a"));
    script.connect_to_node("worker", 2, NODE_NAMES[1]).consume(1, "jobs").deliver(1, 1, Message::with_id("a"));
    assert_eq!(count_entities(&script.analyze())[..2], [2, 2]);
}

#[test]
fn configuration_joins_and_separates_endpoints() {
    let list_brokers = |config: &str, script: &Script| {
        let directory = TestDirectory::with_config(config);
        directory.write_file("nodes.pcap", build_pcap(&script.packets));
        let report = directory.run_amqpscope(&["report", "--json", "nodes.pcap"]).into_json();
        collect_field(as_array(&report["connections"]), "broker")
    };
    let mut idle = Script::start_midstream();
    idle.connect_to_node("api", 1, NODE_NAMES[0]).connect_to_node("api", 2, NODE_NAMES[1]);
    let joined = "[[broker]]\nname = 'shop'\naddresses = ['192.0.2.1', '192.0.2.2:5672']";
    assert_eq!(list_brokers(joined, &idle), ["shop"; 2]);

    let separated = "broker = [{ addresses = ['192.0.2.1'] }, { addresses = ['192.0.2.2'] }]";
    assert_eq!(list_brokers(separated, &build_crossing_messages(NODE_NAMES, &[])), NODE_NAMES);

    let directory = TestDirectory::with_config("[[broker]]\naddresses = ['rabbit1']");
    directory.run_amqpscope(&["report", "amqp091/double-ack.pcap"]).assert_error("invalid address `rabbit1`");
}
