//! Publishers as report data.

use std::collections::BTreeMap;

use serde::Serialize;

use super::statistics::{Percentiles, TrafficEntry};
use crate::base::Name;
use crate::filter::{Filter, ReportRecord};
use crate::model::Model;

/// The publishes of one client to one exchange, or to one queue through the default exchange.
#[derive(Serialize, schemars::JsonSchema)]
pub struct PublisherEntry {
    pub client: String,
    pub vhost: Option<Name>,
    pub exchange: Name,
    pub queue: Option<Name>,
    #[serde(flatten)]
    pub traffic: TrafficEntry,
    pub confirmed: u64,
    pub nacked: u64,
    pub returned: u64,
    /// The time from publish to confirm.
    pub confirm_time: Option<Percentiles>,
    /// Lower bounds of the time from publish to confirm, on channels whose confirm numbers are inferred.
    pub inferred_confirm_time: Option<Percentiles>,
    /// The time from the publish of a request to the delivery of its reply.
    pub round_trip: Option<Percentiles>,
}

impl PublisherEntry {
    fn get_sort_key(&self) -> (&String, &Name, &Option<Name>) {
        (&self.client, &self.exchange, &self.queue)
    }
}

/// Returns the publishers that match `filter`, sorted by client, exchange and queue.
pub fn collect_publishers(model: &Model, filter: &Filter) -> Vec<PublisherEntry> {
    let topology = &model.topology;
    // A publisher belongs to a client, so the filter's connection fields are read from one connection of that client.
    let connections_by_client: BTreeMap<_, _> =
        model.connections.values().map(|connection| (connection.client, connection)).collect();
    let mut entries = Vec::new();
    for publisher in topology.publishers.values() {
        let exchange = &topology.exchanges[publisher.exchange];
        let queue = topology.get_queue(publisher.queue);
        let connection = connections_by_client.get(&publisher.client).copied();
        let record = ReportRecord::Route { model, queue, exchange: Some(&exchange.name), user: connection };
        if !filter.matches_record(&record) || model.window.is_before(publisher.stats.volume.last_time) {
            continue;
        }
        let stats = &publisher.stats;
        entries.push(PublisherEntry {
            client: model.clients[publisher.client].to_string(),
            vhost: model.brokers.get_vhost_name(exchange.vhost_key).cloned(),
            exchange: exchange.name.clone(),
            queue: queue.map(|queue| queue.name.clone()),
            traffic: TrafficEntry::from(&stats.volume),
            confirmed: stats.confirmed,
            nacked: stats.nacked,
            returned: stats.returned,
            confirm_time: Percentiles::from_histogram(&stats.confirm_time),
            inferred_confirm_time: Percentiles::from_histogram(&stats.inferred_confirm_time),
            round_trip: Percentiles::from_histogram(&stats.round_trip),
        });
    }
    entries.sort_by(|left, right| left.get_sort_key().cmp(&right.get_sort_key()));
    entries
}
