//! The topology follows the broker through deletions, unbinds, refusals and requests with `no-wait`.

use amqpscope::base::Side::{Broker, Client};
use amqpscope::wire::v091::MethodId::*;
use serde_json::Value as Json;

use crate::support::capture_builder::v091::{EMPTY_TABLE, TICKET, encode_short_string};
use crate::support::directory::TestDirectory;
use crate::support::json::{as_array, collect_field};
use crate::support::packet::build_pcap;
use crate::support::script::{Message, Script, encode_table};

/// The flag bits of `queue.declare`.
const DURABLE: u8 = 1 << 1;
const EXCLUSIVE: u8 = 1 << 2;
const AUTO_DELETE: u8 = 1 << 3;
const DECLARE_NO_WAIT: u8 = 1 << 4;
/// The `auto-delete` bit of `exchange.declare`.
const EXCHANGE_AUTO_DELETE: u8 = 1 << 2;
/// The `no-wait` bit of `queue.delete`.
const DELETE_NO_WAIT: u8 = 1 << 2;

fn encode_names(names: &[&str]) -> Vec<u8> {
    names.iter().flat_map(|name| encode_short_string(name.as_bytes())).collect()
}

/// Topology requests on channel 1.
impl Script {
    fn start_declarer() -> Self {
        let mut script = Self::start_midstream();
        script.connect("setup", 60).open_channel(1);
        script
    }

    fn declare_with_flags(&mut self, queue: &str, flags: u8, consumer_count: u32) -> &mut Self {
        let name = encode_names(&[queue]);
        self.send_method(Client, 1, QueueDeclare, &[TICKET, &name, &[flags], EMPTY_TABLE]);
        self.send_method(Broker, 1, QueueDeclareOk, &[&name, &[0; 4], &consumer_count.to_be_bytes()])
    }

    fn declare_auto_delete_exchange(&mut self, name: &str) -> &mut Self {
        let fields = [TICKET, &encode_names(&[name, "fanout"]), &[EXCHANGE_AUTO_DELETE], EMPTY_TABLE];
        self.send_method(Client, 1, ExchangeDeclare, &fields).send_method(Broker, 1, ExchangeDeclareOk, &[])
    }

    /// `names` are the queue, the exchange and the key.
    fn request_binding(&mut self, names: [&str; 3], no_wait: bool, arguments: &[(&str, &str)]) -> &mut Self {
        let fields = [TICKET, &encode_names(&names), &[no_wait.into()], &encode_table(arguments)];
        self.send_method(Client, 1, QueueBind, &fields)
    }

    fn add_binding(&mut self, names: [&str; 3], arguments: &[(&str, &str)]) -> &mut Self {
        self.request_binding(names, false, arguments).send_method(Broker, 1, QueueBindOk, &[])
    }

    fn remove_binding(&mut self, names: [&str; 3], arguments: &[(&str, &str)]) -> &mut Self {
        self.send_method(Client, 1, QueueUnbind, &[TICKET, &encode_names(&names), &encode_table(arguments)]);
        self.send_method(Broker, 1, QueueUnbindOk, &[])
    }

    fn add_exchange_binding(&mut self, source: &str, destination: &str) -> &mut Self {
        let fields = [TICKET, &encode_names(&[destination, source, ""]), &[0], EMPTY_TABLE];
        self.send_method(Client, 1, ExchangeBind, &fields).send_method(Broker, 1, ExchangeBindOk, &[])
    }

    fn request_queue_deletion(&mut self, queue: &str, flags: u8) -> &mut Self {
        self.send_method(Client, 1, QueueDelete, &[TICKET, &encode_names(&[queue]), &[flags]])
    }

    fn remove_queue(&mut self, queue: &str) -> &mut Self {
        self.request_queue_deletion(queue, 0).send_method(Broker, 1, QueueDeleteOk, &[&[0; 4]])
    }

    /// Lists each queue and exchange that exists at the end, and each binding as `source key -> destination`.
    fn list_topology(&self) -> Vec<String> {
        let report = self.analyze().get_report("");
        let get_text = |value: &Json| value.as_str().unwrap().to_owned();
        let mut lines = Vec::new();
        for entity in as_array(&report["queues"]).iter().chain(as_array(&report["exchanges"])) {
            let name = get_text(&entity["name"]);
            lines.extend((entity["deleted"] == false).then(|| name.clone()));
            for binding in entity["bindings"].as_array().into_iter().flatten() {
                lines.push(format!("{name} {} -> {}", get_text(&binding["key"]), get_text(&binding["destination"])));
            }
        }
        lines
    }
}

#[test]
fn queue_that_is_declared_again_has_lost_its_bindings() {
    let mut script = Script::start_declarer();
    script.declare_queue(1, "jobs", 0).add_binding(["jobs", "shop", "old"], &[]).remove_queue("jobs");
    assert_eq!(script.list_topology(), ["shop"]);
    assert_eq!(script.analyze().get_report("")["exchanges"][0]["deleted_bindings"][0]["key"], "old");
    script.declare_queue(1, "jobs", 0).add_binding(["jobs", "shop", "new"], &[]);
    assert_eq!(script.list_topology(), ["jobs", "shop", "shop new -> jobs"]);
}

#[test]
fn unbind_removes_only_the_binding_with_its_arguments() {
    let names = ["jobs", "shop", ""];
    let mut script = Script::start_declarer();
    for shard in 0..100 {
        script.add_binding(names, &[("x-match", "all"), ("shard", &shard.to_string())]);
    }
    script.remove_binding(names, &[]);
    for shard in 0..99 {
        script.remove_binding(names, &[("shard", &shard.to_string()), ("x-match", "all")]);
    }
    let report = script.analyze().get_report("");
    let [binding] = as_array(&report["exchanges"][0]["bindings"]) else { panic!("expected one binding: {report}") };
    assert_eq!(binding["arguments"]["shard"], 99);
}

#[test]
fn deleted_exchange_loses_the_bindings_from_it_and_to_it() {
    let mut script = Script::start_declarer();
    script.add_exchange_binding("inlet", "shop").add_binding(["jobs", "shop", "new"], &[]);
    script.send_method(Client, 1, ExchangeDelete, &[TICKET, &encode_names(&["shop"]), &[0]]);
    script.send_method(Broker, 1, ExchangeDeleteOk, &[]);
    assert_eq!(script.list_topology(), ["jobs", "inlet"]);
}

#[test]
fn auto_delete_cascades_from_the_last_consumer_through_exchanges() {
    for (consumer_count, expected) in [(0, &[][..]), (1, &["jobs", "a", "a  -> b", "b", "b  -> jobs"])] {
        let mut script = Script::start_declarer();
        script.declare_auto_delete_exchange("a").declare_auto_delete_exchange("b").add_exchange_binding("a", "b");
        script.declare_with_flags("jobs", AUTO_DELETE, consumer_count).add_binding(["jobs", "b", ""], &[]);
        script.consume(1, "jobs").cancel_by_client(1);
        assert_eq!(script.list_topology(), expected, "{consumer_count} consumers outside the capture");
    }
}

#[test]
fn exclusive_queue_ends_with_the_connection_that_owns_it() {
    let mut script = Script::start_declarer();
    script.declare_with_flags("replies", EXCLUSIVE, 0).add_binding(["replies", "shop", "a"], &[]);
    script.declare_with_flags("jobs", EXCLUSIVE, 0).remove_queue("jobs").declare_queue(1, "jobs", 0).send_fin(Client);
    assert_eq!(script.list_topology(), ["jobs", "shop"]);

    // The end of the first owner's connection is not in the capture.
    script.connect("first", 60).open_channel(1).declare_with_flags("replies", EXCLUSIVE, 0);
    script.add_binding(["replies", "shop", "b"], &[]);
    script.connect("second", 60).open_channel(1).declare_with_flags("replies", EXCLUSIVE, 0);
    assert_eq!(script.list_topology(), ["jobs", "replies", "shop"]);
}

#[test]
fn refused_deletion_deletes_nothing() {
    for flags in [0, DELETE_NO_WAIT] {
        let mut script = Script::start_declarer();
        script.declare_auto_delete_exchange("shop").declare_queue(1, "jobs", 0).add_binding(["jobs", "shop", "a"], &[]);
        script.request_queue_deletion("jobs", flags);
        script.close_with_error(1, 406, "PRECONDITION_FAILED - queue 'jobs' in vhost '/' in use", QueueDelete);
        assert_eq!(script.list_topology(), ["jobs", "shop", "shop a -> jobs"], "flags {flags}");

        script.open_channel(1).consume(1, "jobs").cancel_by_broker(1);
        let message = &script.analyze().get_finding("consumer-cancelled")["message"];
        assert!(!message.as_str().unwrap().contains("deleted"), "{message}");
    }
}

#[test]
fn refusal_reverts_its_no_wait_request_and_the_later_ones() {
    let mut script = Script::start_declarer();
    script.declare_with_flags("jobs", DURABLE, 0).request_binding(["jobs", "shop", "before"], true, &[]);
    script.send_method(Client, 1, QueueDeclare, &[TICKET, &encode_names(&["jobs"]), &[DECLARE_NO_WAIT], EMPTY_TABLE]);
    script.request_binding(["jobs", "shop", "after"], true, &[]);
    script.close_with_error(1, 406, "PRECONDITION_FAILED - inequivalent arg 'durable' for queue 'jobs'", QueueDeclare);
    assert_eq!(script.list_topology(), ["jobs", "shop", "shop before -> jobs"]);
    assert_eq!(script.analyze().get_report("")["queues"][0]["declared"]["durable"], true);
}

#[test]
fn pipelined_requests_are_all_applied() {
    let mut script = Script::start_declarer();
    for index in 0..300 {
        script.request_binding(["jobs", "shop", &index.to_string()], false, &[]);
    }
    for _ in 0..300 {
        script.send_method(Broker, 1, QueueBindOk, &[]);
    }
    assert_eq!(as_array(&script.analyze().get_report("")["exchanges"][0]["bindings"]).len(), 300);
}

#[test]
fn evicted_queues_remain_in_totals_and_budgets() {
    let mut script = Script::start_declarer();
    for index in 0..2_300 {
        let queue = format!("{}.{index}", if index < 3 { "slow" } else { "fast" });
        let message = Message { routing_key: &queue, ..Message::with_id(&queue) };
        script.declare_with_flags(&queue, AUTO_DELETE, 0).consume(1, &queue).publish(1, message);
        script.advance_time(if index < 3 { 5.0 } else { 0.0 }).deliver(1, index + 1, message);
        script.ack(1, index + 1).cancel_by_client(1);
    }
    let directory = TestDirectory::with_config(
        "budget = [
            { measure = 'wait', queue = 'slow.*', max = '1s' },
            { measure = 'wait', queue = 'fast.*', max = '1s' },
            { measure = 'published', queue = '*.1', max = 2 },
            { measure = 'published', max = 2300 },
        ]",
    );
    directory.write_file("queues.pcap", build_pcap(&script.packets));
    let result = directory.run_amqpscope(&["check", "--json", "queues.pcap"]).assert_exit_code(1).parse_json();
    let budgets = as_array(&result["budgets"]);
    assert_eq!(collect_field(budgets, "exceeded"), [true, false, false, false]);
    assert_eq!(collect_field(&budgets[2..], "actual"), [1, 2_300]);

    let report = directory.run_amqpscope(&["report", "--json", "queues.pcap"]).into_json();
    let queues = as_array(&report["queues"]);
    assert!(queues.len() < 2_100, "{} queues are listed", queues.len());
    assert_eq!(queues.iter().map(|queue| queue["deliveries"]["messages"].as_u64().unwrap()).sum::<u64>(), 2_300);
}
