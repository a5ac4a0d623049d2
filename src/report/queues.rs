//! Queues and their consumers as report data.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::statistics::DeliveriesEntry;
use super::units::to_seconds;
use crate::base::Name;
use crate::filter::{Filter, ReportRecord};
use crate::model::{Consumer, Definition, DeliveryStats, FactSources, Model, Queue, QueueId};

/// A queue and its consumers.
#[derive(Serialize, schemars::JsonSchema)]
pub struct QueueEntry {
    /// The name to display, which is a label for an anonymous queue.
    #[serde(skip)]
    pub name: Option<Name>,
    /// The queue name, or null if it is unknown.
    #[serde(rename = "name")]
    known_name: Option<Name>,
    /// The first exchanges and routing keys that the queue has received, if its name is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    receives: Option<Vec<RouteEntry>>,
    pub broker: Option<String>,
    pub vhost: Option<Name>,
    /// The declaration with what the broker's state adds, or null if neither is known.
    pub declared: Option<Definition>,
    /// Whether the broker has deleted the queue: on request, with its last consumer, or with its connection.
    pub deleted: bool,
    /// The number of ready messages that the broker last reported.
    pub depth: Option<u32>,
    #[serde(flatten)]
    pub facts: FactSources,
    /// The clients whose messages were observed to reach this queue.
    pub publishers: BTreeSet<String>,
    /// The totals of all consumers, including evicted consumers that are not listed.
    pub deliveries: DeliveriesEntry,
    pub consumers: Vec<ConsumerEntry>,
}

impl QueueEntry {
    /// Builds the entry of `queue`, or the entry of the consumers of unknown queues if `queue` is `None`.
    fn new(model: &Model, queue: Option<&Queue>, consumers: &[&Consumer]) -> Self {
        let peak_unacked = queue.map_or(0, |queue| queue.peak_unacked_count);
        let mut total_stats = DeliveryStats { peak_unacked, ..DeliveryStats::default() };
        let evicted_stats = queue.into_iter().flat_map(|queue| queue.aggregated_stats.values());
        for stats in consumers.iter().map(|consumer| &consumer.stats).chain(evicted_stats) {
            total_stats.merge(stats);
        }
        let publisher_ids = queue.into_iter().flat_map(|queue| &queue.publishers);
        let publishers = publisher_ids.filter_map(|&id| model.topology.publishers.get(id));
        Self {
            name: queue.map(|queue| queue.name.clone()),
            known_name: queue.filter(|queue| queue.is_named()).map(|queue| queue.name.clone()),
            receives: queue.and_then(collect_received_routes),
            broker: queue.map(|queue| model.brokers.format_broker_name(queue.vhost_key)),
            vhost: queue.and_then(|queue| model.brokers.get_vhost_name(queue.vhost_key)).cloned(),
            declared: queue.and_then(Queue::get_definition).cloned(),
            deleted: queue.is_some_and(Queue::is_deleted),
            depth: queue.and_then(|queue| queue.depth),
            facts: queue.map(|queue| queue.sources).unwrap_or_default(),
            publishers: publishers.map(|publisher| model.clients[publisher.client].to_string()).collect(),
            deliveries: DeliveriesEntry::from(&total_stats),
            consumers: consumers.iter().map(|consumer| ConsumerEntry::new(model, consumer)).collect(),
        }
    }

    fn get_sort_key(&self) -> (&Option<String>, &Option<Name>, &Option<Name>) {
        (&self.broker, &self.vhost, &self.name)
    }
}

/// The exchange and the routing key of a delivery.
#[derive(Serialize, schemars::JsonSchema)]
struct RouteEntry {
    exchange: Name,
    routing_key: Name,
}

/// Returns the routes that `queue` has received, if it is anonymous.
fn collect_received_routes(queue: &Queue) -> Option<Vec<RouteEntry>> {
    let routes = queue.anonymous.as_ref()?.routes.iter().cloned();
    Some(routes.map(|route| RouteEntry { exchange: route.exchange, routing_key: route.routing_key }).collect())
}

/// A consumer in AMQP 0-9-1, or a receiving link in AMQP 1.0.
#[derive(Serialize, schemars::JsonSchema)]
pub struct ConsumerEntry {
    pub client: String,
    pub connection: u64,
    pub channel: u16,
    /// The consumer tag, or `basic.get` for a polling consumer.
    pub tag: Name,
    pub manual_ack: Option<bool>,
    /// The prefetch count, where 0 means unlimited. In AMQP 1.0 it is the highest link credit that was granted.
    pub prefetch: Option<u32>,
    /// The time within which a delivery must be acked, according to the broker's state.
    pub timeout: Option<f64>,
    #[serde(flatten)]
    pub facts: FactSources,
    pub deliveries: DeliveriesEntry,
}

impl ConsumerEntry {
    fn new(model: &Model, consumer: &Consumer) -> Self {
        Self {
            client: model.clients[consumer.channel_ref.client].to_string(),
            connection: consumer.channel_ref.connection_id,
            channel: consumer.channel_ref.channel,
            tag: consumer.tag.clone(),
            manual_ack: consumer.get_reported_ack_mode(),
            prefetch: consumer.get_reported_prefetch(),
            timeout: consumer.timeout.map(|timeout| to_seconds(timeout.to_duration())),
            facts: consumer.sources,
            deliveries: DeliveriesEntry::from(&consumer.stats),
        }
    }
}

/// Returns the queues that match `filter` or have a consumer that does, sorted by broker, virtual host and name.
pub fn collect_queues(model: &Model, filter: &Filter) -> Vec<QueueEntry> {
    let mut entries = Vec::new();
    for (queue_id, mut consumers) in group_consumers_by_queue(model) {
        let queue = model.topology.get_queue(queue_id);
        let matches_filter =
            |connection| filter.matches_record(&ReportRecord::Route { model, queue, exchange: None, user: connection });
        consumers.retain(|consumer| matches_filter(model.find_connection(consumer.channel_ref.connection_id)));
        if consumers.is_empty() && !matches_filter(None) {
            continue;
        }
        consumers.sort_by_key(|consumer| {
            (consumer.channel_ref.connection_id, consumer.channel_ref.channel, consumer.started)
        });
        entries.push(QueueEntry::new(model, queue, &consumers));
    }
    entries.sort_by(|left, right| left.get_sort_key().cmp(&right.get_sort_key()));
    entries
}

/// Maps every queue to its consumers. The key `None` holds the consumers whose queue is unknown.
fn group_consumers_by_queue(model: &Model) -> BTreeMap<Option<QueueId>, Vec<&Consumer>> {
    let queues = &model.topology.queues;
    let mut groups: BTreeMap<_, _> = queues.keys().map(|id| (Some(id), Vec::new())).collect();
    let has_ended_before_window = |consumer: &Consumer| {
        let connection = model.find_connection(consumer.channel_ref.connection_id);
        connection.is_some_and(|connection| model.window.has_ended_before(connection.ended))
    };
    for consumer in model.consumers.values().filter(|consumer| !has_ended_before_window(consumer)) {
        let queue_id = consumer.queue.filter(|&id| queues.contains_key(id));
        groups.entry(queue_id).or_default().push(consumer);
    }
    groups
}
