//! Under mixed load, the counts equal a real broker's own, and the latencies equal those that its clients measured.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value as Json, json};

use crate::support::broker::TestBroker;
use crate::support::command::{CommandOutput, get_binary_path};
use crate::support::directory::TestDirectory;
use crate::support::json::as_array;

const LOAD_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/live/mixed_load.py");
const CLUSTER_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/cluster.py");
/// Covers the rounding of timestamps.
const TOLERANCE_SECONDS: f64 = 1e-5;

#[test]
fn totals_and_latencies_match_a_real_broker() {
    check_mixed_load(1);
}

#[test]
fn nodes_with_default_cluster_names_are_one_broker() {
    check_mixed_load(2);
}

/// Starts a cluster of `node_count` nodes, publishes on the first and consumes on the last.
fn check_mixed_load(node_count: usize) {
    // The cluster has the same requirements as the shared broker, and the lock keeps other live tests from competing.
    let Some(_shared_broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    let mut command = Command::new("python3");
    command.args(["-B", CLUSTER_SCRIPT, &node_count.to_string()]).arg(get_binary_path()).current_dir(&directory);
    command.args(["report", "--json", "-i", "eth0", "-w", "load.pcap", "--", "python3", LOAD_SCRIPT, "expected.json"]);
    command.args(["rabbit1", &format!("rabbit{node_count}")]).env_remove("SUDO_UID").env_remove("SUDO_GID");
    let report = CommandOutput::from(command.output().unwrap()).into_json();
    let messages = directory.run_amqpscope(&["messages", "--json", "load.pcap"]).into_json_lines();
    let expected: Json = serde_json::from_str(&directory.read_file("expected.json")).unwrap();

    let mut fates = BTreeMap::<&str, u64>::new();
    for message in &messages {
        *fates.entry(message["fate"].as_str().unwrap()).or_default() += 1;
    }
    assert_eq!(json!(fates), expected["fates"]);
    assert_eq!(report["capture"]["messages"], messages.len());

    let expected_queues = expected["queues"].as_object().unwrap();
    assert_eq!(as_array(&report["queues"]).len(), expected_queues.len(), "{:#}", report["queues"]);
    for queue in as_array(&report["queues"]) {
        let name = queue["name"].as_str().unwrap();
        assert_queue_matches(name, &queue["deliveries"], &messages, &expected_queues[name]);
    }
}

fn assert_queue_matches(name: &str, deliveries: &Json, messages: &[Json], expected: &Json) {
    for (key, broker_key) in [("messages", "deliver_get"), ("redelivered", "redeliver"), ("acked", "ack")] {
        assert_eq!(deliveries[key], expected["broker"][broker_key], "{key} of {name}");
    }
    // The broker has no counter for these.
    for key in ["requeued", "rejected", "abandoned"] {
        assert_eq!(deliveries[key], expected["clients"][key].as_u64().unwrap_or(0), "{key} of {name}");
    }
    let copies = messages.iter().flat_map(|message| as_array(&message["copies"]));
    let pending_count = copies.filter(|copy| copy["queue"] == name && copy["fate"] == "open").count();
    assert_eq!(expected["broker"]["messages"], pending_count, "pending copies in {name}");

    for key in ["wait", "ack_time"] {
        let bounds = as_array(&expected[key]);
        assert_eq!(deliveries[key]["count"].as_u64().unwrap_or(0), bounds.len() as u64, "{key} samples of {name}");
        if bounds.is_empty() {
            continue;
        }
        // Percentiles of more than 256 samples are specified to within one percent.
        for (figure, quantile, relative_error) in [("p50", 0.5, 0.01), ("p99", 0.99, 0.01), ("max", 1.0, 0.0)] {
            let [lower, upper] = [0, 1].map(|index| {
                let mut samples: Vec<_> = bounds.iter().map(|pair| pair[index].as_f64().unwrap()).collect();
                samples.sort_by(f64::total_cmp);
                samples[(quantile * samples.len() as f64).ceil() as usize - 1]
            });
            let margin = TOLERANCE_SECONDS + relative_error * upper;
            let actual = deliveries[key][figure].as_f64().unwrap();
            assert!(
                (lower - margin..=upper + margin).contains(&actual),
                "{key} {figure} of {name} is {actual} s, but the clients measured {lower} s to {upper} s"
            );
        }
    }
}
