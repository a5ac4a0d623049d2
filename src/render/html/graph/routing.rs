//! Builds the directed graph of the routes that messages take from publishers to consumers.

use std::collections::{BTreeMap, BTreeSet};

use strum::{IntoStaticStr, VariantArray};

use crate::base::Name;
use crate::model::Model;
use crate::render::format::format_queue_name;
use crate::report::{DestinationType, ExchangeEntry, FindingEntry, PublisherEntry, QueueEntry, Report};
use crate::rules::Severity;

/// The kind of a node. Each kind is drawn as a column, in the order of the variants.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum NodeKind {
    Publisher,
    Exchange,
    Queue,
    Consumer,
}

impl NodeKind {
    pub fn get_name(self) -> &'static str {
        self.into()
    }
}

/// The identity of a node. Objects of different brokers share a node if their names and virtual hosts are equal.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeKey {
    pub kind: NodeKind,
    pub name: String,
    /// The virtual host of an exchange or a queue, if it is known.
    pub vhost: Option<Name>,
}

impl NodeKey {
    fn from_client(kind: NodeKind, client: &str) -> Self {
        Self { kind, name: client.into(), vhost: None }
    }

    fn from_exchange(name: &Name, vhost: Option<&Name>) -> Self {
        let name = if name.is_empty() { "(default)".into() } else { name.to_string() };
        Self { kind: NodeKind::Exchange, name, vhost: vhost.cloned() }
    }

    fn from_queue(name: Option<&Name>, vhost: Option<&Name>) -> Self {
        Self { kind: NodeKind::Queue, name: format_queue_name(name), vhost: vhost.cloned() }
    }
}

/// A client, an exchange or a queue.
#[derive(Default)]
pub struct Node {
    /// The formatted declaration of an exchange or a queue, if the capture contains it.
    pub declaration: Option<String>,
    /// The number of publishes for a publisher or an exchange, and of deliveries for a queue or a consumer.
    pub message_count: u64,
    /// The highest severity among the errors and warnings about this node.
    pub finding_severity: Option<Severity>,
}

/// A route between two nodes.
#[derive(Default)]
pub struct Edge {
    pub message_count: u64,
    /// The keys of the bindings that were created during the capture.
    pub binding_keys: Vec<String>,
    /// Whether messages were observed on this route although the capture contains no binding for it.
    pub is_inferred: bool,
    pub is_dead_letter_route: bool,
}

/// The nodes and edges of the topology. The maps are ordered, so the drawing is deterministic.
#[derive(Default)]
pub struct RoutingGraph {
    pub nodes: BTreeMap<NodeKey, Node>,
    /// The edges by source and target. Both nodes of every edge are in `nodes`.
    pub edges: BTreeMap<(NodeKey, NodeKey), Edge>,
}

impl RoutingGraph {
    pub fn new(report: &Report, model: &Model) -> Self {
        let mut graph = Self::default();
        for publisher in &report.publishers {
            graph.add_publisher(publisher);
        }
        for exchange in &report.exchanges {
            graph.add_exchange(exchange);
        }
        for queue in &report.queues {
            graph.add_queue(queue);
        }
        graph.infer_bindings(model);
        graph.mark_findings(&report.findings);
        graph
    }

    pub fn iter_nodes(&self, kind: NodeKind) -> impl Iterator<Item = (&NodeKey, &Node)> {
        self.nodes.iter().filter(move |(key, _)| key.kind == kind)
    }

    pub fn has_multiple_vhosts(&self) -> bool {
        let vhosts: BTreeSet<_> = self.nodes.keys().filter_map(|key| key.vhost.as_ref()).collect();
        vhosts.len() > 1
    }

    fn get_or_insert_node(&mut self, key: &NodeKey) -> &mut Node {
        self.nodes.entry(key.clone()).or_default()
    }

    fn get_or_insert_edge(&mut self, source: &NodeKey, target: &NodeKey) -> &mut Edge {
        self.get_or_insert_node(source);
        self.get_or_insert_node(target);
        self.edges.entry((source.clone(), target.clone())).or_default()
    }

    fn add_publisher(&mut self, publisher: &PublisherEntry) {
        let vhost = publisher.vhost.as_ref();
        let message_count = publisher.traffic.messages;
        let client_key = NodeKey::from_client(NodeKind::Publisher, &publisher.client);
        let exchange_key = NodeKey::from_exchange(&publisher.exchange, vhost);
        self.get_or_insert_node(&client_key).message_count += message_count;
        self.get_or_insert_node(&exchange_key).message_count += message_count;
        self.get_or_insert_edge(&client_key, &exchange_key).message_count += message_count;
        if let Some(queue_name) = &publisher.queue {
            let queue_key = NodeKey::from_queue(Some(queue_name), vhost);
            self.get_or_insert_edge(&exchange_key, &queue_key).message_count += message_count;
        }
    }

    fn add_exchange(&mut self, exchange: &ExchangeEntry) {
        let vhost = exchange.vhost.as_ref();
        let exchange_key = NodeKey::from_exchange(&exchange.name, vhost);
        self.get_or_insert_node(&exchange_key).declaration = exchange.declared.as_ref().map(ToString::to_string);
        for binding in exchange.bindings.iter().chain(&exchange.deleted_bindings) {
            let target_key = match binding.destination_type {
                DestinationType::Queue => NodeKey::from_queue(Some(&binding.destination), vhost),
                DestinationType::Exchange => NodeKey::from_exchange(&binding.destination, vhost),
            };
            self.get_or_insert_edge(&exchange_key, &target_key).binding_keys.push(binding.key.to_string());
        }
    }

    fn add_queue(&mut self, queue: &QueueEntry) {
        let queue_key = NodeKey::from_queue(queue.name.as_ref(), queue.vhost.as_ref());
        let node = self.get_or_insert_node(&queue_key);
        node.message_count += queue.deliveries.traffic.messages;
        if let Some(definition) = &queue.declared {
            node.declaration = Some(definition.to_string());
        }
        if let Some(target_key) = get_dead_letter_target(queue) {
            self.get_or_insert_edge(&queue_key, &target_key).is_dead_letter_route = true;
        }
        for consumer in &queue.consumers {
            let client_key = NodeKey::from_client(NodeKind::Consumer, &consumer.client);
            let message_count = consumer.deliveries.traffic.messages;
            self.get_or_insert_node(&client_key).message_count += message_count;
            self.get_or_insert_edge(&queue_key, &client_key).message_count += message_count;
        }
    }

    /// Adds an edge from an exchange to each queue that delivered its messages, because bindings are usually created
    /// before the capture starts. An exchange that is bound to another exchange is skipped: the route may be indirect.
    fn infer_bindings(&mut self, model: &Model) {
        let topology = &model.topology;
        let forwarding_keys: BTreeSet<_> = (self.edges.keys())
            .filter(|(_, target)| target.kind == NodeKind::Exchange)
            .map(|(source, _)| source.clone())
            .collect();
        for queue in topology.queues.values() {
            let vhost = model.brokers.get_vhost_name(queue.vhost_key);
            for publisher in queue.publishers.iter().filter_map(|&id| topology.publishers.get(id)) {
                let source = NodeKey::from_exchange(&topology.exchanges[publisher.exchange].name, vhost);
                let target = NodeKey::from_queue(Some(&queue.name), vhost);
                let has_both_nodes = self.nodes.contains_key(&source) && self.nodes.contains_key(&target);
                if has_both_nodes && !forwarding_keys.contains(&source) {
                    self.edges.entry((source, target)).or_insert(Edge { is_inferred: true, ..Edge::default() });
                }
            }
        }
    }

    /// Sets the severity of the queue and exchange of each error and warning, or of its client if it has neither.
    ///
    /// `findings` must be sorted by descending severity. A finding has no virtual host, so nodes are matched by name.
    fn mark_findings(&mut self, findings: &[FindingEntry]) {
        let mut severities = BTreeMap::new();
        for finding in findings.iter().filter(|finding| finding.severity != Severity::Note) {
            let subject = &finding.subject;
            let mut mark_node = |kind, name: String| {
                severities.entry((kind, name)).or_insert(finding.severity);
            };
            if let Some(queue) = &subject.queue {
                mark_node(NodeKind::Queue, queue.to_string());
            }
            if let Some(exchange) = &subject.exchange {
                mark_node(NodeKind::Exchange, exchange.to_string());
            }
            if subject.queue.is_none()
                && subject.exchange.is_none()
                && let Some(client) = &subject.client
            {
                mark_node(NodeKind::Publisher, client.clone());
                mark_node(NodeKind::Consumer, client.clone());
            }
        }
        for (key, node) in &mut self.nodes {
            node.finding_severity = severities.get(&(key.kind, key.name.clone())).copied();
        }
    }
}

/// Returns the dead-letter exchange of `queue`. For the default exchange with a dead-letter routing key, returns the
/// queue that the key names instead.
fn get_dead_letter_target(queue: &QueueEntry) -> Option<NodeKey> {
    let definition = queue.declared.as_ref()?;
    let vhost = queue.vhost.as_ref();
    let exchange_name = definition.get_dead_letter_exchange()?;
    Some(match definition.arguments.get_text("x-dead-letter-routing-key") {
        Some(routing_key) if exchange_name.is_empty() => NodeKey::from_queue(Some(&routing_key.into()), vhost),
        _ => NodeKey::from_exchange(&exchange_name.into(), vhost),
    })
}
