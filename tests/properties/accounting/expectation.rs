//! What the reference broker recorded, and its comparison with the analyzer's output.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value as Json;

use super::wire::Content;
use crate::support::json::as_array;

/// The fates of a copy. If the copies of a message differ, the message has the greatest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Fate {
    /// The copy was removed with its queue, by a purge, or by its time to live.
    Removed,
    Delivered,
    Acked,
    DeadLettered,
    Rejected,
    Open,
    Returned,
    Nacked,
    Discarded,
    RolledBack,
}

/// One publish.
pub struct MessageRecord {
    pub content: Content,
    pub packet_number: u64,
    pub publish_time: Duration,
    /// The value of [`Expectation::reset_count`] at the publish.
    pub reset_count: usize,
    /// For an RPC reply, the publish time of its request.
    pub request_time: Option<Duration>,
    /// The fate of a publish that reached no queue.
    pub failure: Option<Fate>,
    /// The fate of the latest copy in each queue, by the queue's serial number.
    pub copies: BTreeMap<usize, Fate>,
}

impl MessageRecord {
    /// Returns `None` if any fate is acceptable, because all copies were removed.
    fn get_fate(&self) -> Option<Fate> {
        let fate = self.failure.or(self.copies.values().max().copied()).unwrap_or(Fate::Open);
        (fate != Fate::Removed).then_some(fate)
    }
}

/// Counters and latency samples, by their key in `report --json`.
#[derive(Default)]
pub struct Totals {
    counts: BTreeMap<&'static str, u64>,
    latencies: BTreeMap<&'static str, Vec<Duration>>,
}

impl Totals {
    pub fn add_count(&mut self, key: &'static str) {
        *self.counts.entry(key).or_default() += 1;
    }

    pub fn add_latency(&mut self, key: &'static str, latency: Duration) {
        self.latencies.entry(key).or_default().push(latency);
    }

    /// Lists each figure as its name, its expected value, and its value over all `entries` of the report.
    fn list_figures(&self, entries: &[&Json], count_keys: &[&str], latency_keys: &[&str]) -> Vec<(String, u64, u64)> {
        let mut figures = Vec::new();
        for &key in count_keys {
            let actual = entries.iter().map(|entry| entry[key].as_u64().unwrap()).sum();
            figures.push((key.into(), self.counts.get(key).copied().unwrap_or(0), actual));
        }
        for &key in latency_keys {
            let samples = self.latencies.get(key).map_or(&[][..], Vec::as_slice);
            let actual_count = entries.iter().filter_map(|entry| entry[key]["count"].as_u64()).sum();
            figures.push((format!("{key}.count"), samples.len() as u64, actual_count));
            let expected_max = samples.iter().max().map_or(0, Duration::as_micros);
            let actual_max = entries.iter().filter_map(|entry| entry[key]["max"].as_f64()).fold(0.0, f64::max);
            figures.push((format!("{key}.max in µs"), expected_max as u64, (actual_max * 1e6).round() as u64));
        }
        figures
    }
}

#[derive(Default)]
pub struct Expectation {
    pub messages: Vec<MessageRecord>,
    /// The deliveries by queue name. A queue that is deleted and declared again continues its totals.
    pub queues: BTreeMap<String, Totals>,
    pub publishes: Totals,
    /// The number of purges and deletions of queues.
    pub reset_count: usize,
    /// The largest number of requeues of one copy.
    pub max_requeue_count: u32,
}

impl Expectation {
    /// Describes each count and latency in `report` that differs from the reference.
    pub fn compare_report(&self, report: &Json) -> Vec<String> {
        let message_count = report["capture"]["messages"].as_u64().unwrap();
        let mut figures = vec![("capture.messages".to_string(), self.messages.len() as u64, message_count)];
        let mut add_figures = |prefix: &str, more: Vec<(String, u64, u64)>| {
            figures
                .extend(more.into_iter().map(|(key, expected, actual)| (format!("{prefix} {key}"), expected, actual)));
        };
        for (name, totals) in &self.queues {
            let queues = as_array(&report["queues"]).iter().filter(|queue| queue["name"] == name.as_str());
            let entries: Vec<_> = queues.map(|queue| &queue["deliveries"]).collect();
            let count_keys = ["messages", "redelivered", "acked", "requeued", "rejected", "abandoned"];
            add_figures(name, totals.list_figures(&entries, &count_keys, &["wait", "ack_time"]));
        }
        let publishers: Vec<_> = as_array(&report["publishers"]).iter().collect();
        let count_keys = ["messages", "confirmed", "nacked", "returned"];
        add_figures(
            "publishers",
            self.publishes.list_figures(&publishers, &count_keys, &["confirm_time", "round_trip"]),
        );

        let differences = figures.into_iter().filter(|(_, expected, actual)| expected != actual);
        let descriptions = differences.map(|(name, expected, actual)| format!("{name} is {actual}, not {expected}"));
        descriptions.chain(self.compare_findings(report)).collect()
    }

    fn compare_findings(&self, report: &Json) -> Vec<String> {
        const MIN_LOOP_REQUEUE_COUNT: u32 = 5;

        let count_occurrences = |rule: &str| -> usize {
            let findings = as_array(&report["findings"]).iter().filter(|finding| finding["rule"] == rule);
            findings.map(|finding| finding["count"].as_u64().unwrap() as usize).sum()
        };
        let mut differences = Vec::new();
        if count_occurrences("requeue-loop") > 0 && self.max_requeue_count < MIN_LOOP_REQUEUE_COUNT {
            differences.push(format!("requeue-loop after at most {} requeues of a copy", self.max_requeue_count));
        }
        // A repeated id is certainly a duplicate if both publishes reached a queue, and no queue was purged or deleted
        // between them. A test suite that resets its queues uses its ids again.
        let mut identified: Vec<_> = self.messages.iter().filter(|message| message.content.id.is_some()).collect();
        identified.sort_by_key(|message| &message.content.id);
        let repeats = identified.windows(2).filter(|pair| pair[0].content.id == pair[1].content.id);
        let is_certain = |pair: &&[&MessageRecord]| {
            pair[0].reset_count == pair[1].reset_count && pair.iter().all(|message| !message.copies.is_empty())
        };
        let expected = repeats.clone().filter(is_certain).count()..=repeats.count();
        let actual = count_occurrences("duplicate-publish");
        if !expected.contains(&actual) {
            differences.push(format!("duplicate-publish is counted {actual} times, not {expected:?}"));
        }
        differences
    }

    /// Describes each fate in `lines`, the output of `messages --json`, that differs from the reference.
    ///
    /// The wire does not show which of several identical messages had which fate, so those are compared as a multiset.
    pub fn compare_fates(&self, lines: &[Json]) -> Vec<String> {
        if lines.len() != self.messages.len() {
            return vec![format!("`messages` prints {} lines, not {}", lines.len(), self.messages.len())];
        }
        let fates_by_packet: BTreeMap<_, _> =
            lines.iter().map(|line| (line["steps"][0]["packet"].as_u64(), line["fate"].as_str().unwrap())).collect();
        let mut identical_messages = BTreeMap::<_, Vec<_>>::new();
        for message in &self.messages {
            identical_messages.entry(Content { bcc: vec![], ..message.content.clone() }).or_default().push(message);
        }
        let mut differences = Vec::new();
        for messages in identical_messages.values() {
            let mut expected = BTreeMap::<&str, usize>::new();
            let mut actual = BTreeMap::<&str, usize>::new();
            for message in messages {
                if let Some(fate) = message.get_fate() {
                    *expected.entry(fate.into()).or_default() += 1;
                }
                *actual.entry(fates_by_packet.get(&Some(message.packet_number)).unwrap_or(&"missing")).or_default() +=
                    1;
            }
            if expected.iter().any(|(fate, count)| actual.get(fate) < Some(count)) {
                let packet_number = messages[0].packet_number;
                differences
                    .push(format!("messages like that in packet {packet_number} are {actual:?}, not {expected:?}"));
            }
        }
        differences
    }
}
