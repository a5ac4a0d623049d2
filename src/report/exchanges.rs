//! Exchanges and their bindings as report data.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::base::Name;
use crate::filter::{Filter, ReportRecord};
use crate::model::{Arguments, Binding, Definition, Destination, Exchange, ExchangeId, Model};

/// An exchange and its bindings.
#[derive(Serialize, schemars::JsonSchema)]
pub struct ExchangeEntry {
    pub name: Name,
    pub broker: String,
    pub vhost: Option<Name>,
    /// The declaration, or null if the capture does not contain it.
    pub declared: Option<Definition>,
    /// Whether the broker has deleted the exchange: on request, or with its last binding.
    pub deleted: bool,
    /// The bindings that were created during the capture and still exist.
    pub bindings: Vec<BindingEntry>,
    /// The bindings that were deleted with a listed queue, up to 64 for each queue.
    pub deleted_bindings: Vec<BindingEntry>,
    /// The distribution of messages over queues. It is empty except for a consistent-hash exchange.
    #[serde(rename = "spread")]
    pub hash_distribution: Vec<QueueShareEntry>,
}

impl ExchangeEntry {
    fn new(model: &Model, exchange: &Exchange, deleted_bindings: &[&Binding]) -> Self {
        let shares = exchange.hash_distribution.iter().filter_map(|(&queue_id, (message_count, keys))| {
            let queue = model.topology.get_queue_name(Some(queue_id))?.clone();
            Some(QueueShareEntry { queue, messages: *message_count, keys: keys.len() })
        });
        Self {
            name: exchange.name.clone(),
            broker: model.brokers.format_broker_name(exchange.vhost_key),
            vhost: model.brokers.get_vhost_name(exchange.vhost_key).cloned(),
            declared: exchange.get_definition().cloned(),
            deleted: exchange.is_deleted,
            bindings: collect_bindings(model, exchange.bindings.iter()),
            deleted_bindings: collect_bindings(model, deleted_bindings.iter().copied()),
            hash_distribution: shares.collect(),
        }
    }

    fn get_sort_key(&self) -> (&String, &Option<Name>, &Name) {
        (&self.broker, &self.vhost, &self.name)
    }
}

/// A binding from an exchange to a queue or to another exchange.
#[derive(Serialize, schemars::JsonSchema)]
pub struct BindingEntry {
    pub key: Name,
    pub destination: Name,
    /// The value is `queue` or `exchange`.
    #[schemars(with = "String")]
    pub destination_type: DestinationType,
    pub arguments: Arguments,
}

/// Returns the entries of `bindings`, sorted by key, destination and arguments.
fn collect_bindings<'a>(model: &Model, bindings: impl Iterator<Item = &'a Binding>) -> Vec<BindingEntry> {
    let mut bindings: Vec<_> = bindings.collect();
    bindings.sort_by_cached_key(|binding| (&binding.key, binding.destination, binding.arguments.to_string()));
    let create_entry = |binding: &Binding| BindingEntry {
        key: binding.key.clone(),
        destination: model.topology.get_destination_name(binding.destination).clone(),
        destination_type: match binding.destination {
            Destination::Queue(_) => DestinationType::Queue,
            Destination::Exchange(_) => DestinationType::Exchange,
        },
        arguments: binding.arguments.clone(),
    };
    bindings.into_iter().map(create_entry).collect()
}

/// The kind of object that a binding routes to.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum DestinationType {
    Queue,
    Exchange,
}

/// The messages that a consistent-hash exchange routed to one queue.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "Share")]
pub struct QueueShareEntry {
    pub queue: Name,
    pub messages: u64,
    /// The number of distinct routing keys. At most 100,000 keys are tracked in the whole capture.
    pub keys: usize,
}

/// Returns the exchanges that match `filter` or are bound to a queue that does, sorted by broker, virtual host and
/// name. The default exchange is not listed.
pub fn collect_exchanges(model: &Model, filter: &Filter) -> Vec<ExchangeEntry> {
    let mut deleted_bindings = BTreeMap::<ExchangeId, Vec<&Binding>>::new();
    for (exchange_id, binding) in model.topology.queues.values().flat_map(|queue| &queue.deleted_bindings) {
        deleted_bindings.entry(*exchange_id).or_default().push(binding);
    }
    let mut entries = Vec::new();
    for (exchange_id, exchange) in &model.topology.exchanges {
        let deleted_bindings = deleted_bindings.remove(&exchange_id).unwrap_or_default();
        if !exchange.name.is_empty() && is_selected(model, exchange, &deleted_bindings, filter) {
            entries.push(ExchangeEntry::new(model, exchange, &deleted_bindings));
        }
    }
    entries.sort_by(|left, right| left.get_sort_key().cmp(&right.get_sort_key()));
    entries
}

fn is_selected(model: &Model, exchange: &Exchange, deleted_bindings: &[&Binding], filter: &Filter) -> bool {
    let matches_filter = |queue| {
        filter.matches_record(&ReportRecord::Route { model, queue, exchange: Some(&exchange.name), user: None })
    };
    let destinations =
        exchange.bindings.iter_destinations().chain(deleted_bindings.iter().map(|binding| binding.destination));
    let mut bound_queues = destinations.filter_map(|destination| match destination {
        Destination::Queue(id) => model.topology.queues.get(id),
        Destination::Exchange(_) => None,
    });
    matches_filter(None) || bound_queues.any(|queue| matches_filter(Some(queue)))
}
