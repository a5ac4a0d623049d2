//! Evaluates the known bindings to find the queues that a message reaches.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::binding_table::Destination;
use super::definition::Arguments;
use super::entities::{Exchange, Queue};
use super::registry::Topology;
use crate::base::redact::REDACTION_PLACEHOLDER;
use crate::model::ids::{ExchangeId, QueueId, VhostKey};
use crate::model::trace::BoundQueues;
use crate::wire::Items;

/// A headers exchange with more bindings than this is not evaluated, since each message would scan them all.
const MAX_HEADERS_BINDINGS: usize = 1_024;
const MATCH_ARGUMENT: &str = "x-match";

impl Topology {
    /// Returns the sorted queues that a message with `routing_key`, published to `exchange_name`, is known to reach,
    /// whatever its headers and whatever unknown bindings exist.
    pub fn find_routed_queues(
        &self,
        vhost_key: VhostKey,
        exchange_name: &[u8],
        routing_key: &[u8],
    ) -> SmallVec<[QueueId; 4]> {
        self.compute_routing(vhost_key, exchange_name, &[routing_key], None, false).queue_ids
    }

    /// Routes a message with `routing_keys` and `headers`, which are `None` if they are unknown. The result is valid
    /// until [`Self::get_routing_version`] changes.
    pub(in crate::model) fn compute_routing(
        &self,
        vhost_key: VhostKey,
        exchange_name: &[u8],
        routing_keys: &[&[u8]],
        headers: Option<Items<'_>>,
        follows_alternates: bool,
    ) -> BoundQueues {
        let mut routing = BoundQueues::default();
        let mut pending_ids = SmallVec::<[_; 4]>::new();
        if exchange_name.is_empty() {
            let queue_ids = routing_keys.iter().filter_map(|routing_key| self.find_queue(vhost_key, routing_key));
            routing.queue_ids.extend(queue_ids.filter(|&id| !self.queues[id].is_deleted()));
        } else {
            pending_ids.extend(self.find_exchange(vhost_key, exchange_name));
        }
        // Exchange-to-exchange bindings can form a cycle.
        let mut visited_ids = BTreeSet::new();
        while let Some(exchange_id) = pending_ids.pop() {
            let exchange = &self.exchanges[exchange_id];
            routing.depends_on_headers |= exchange.get_routing_type() == Some(b"headers");
            let Some(mut destinations) = find_destinations(exchange, routing_keys, headers) else { continue };
            if destinations.is_empty()
                && follows_alternates
                && let Some(name) =
                    exchange.get_definition().and_then(|definition| definition.arguments.get_text("alternate-exchange"))
            {
                destinations.extend(self.find_exchange(vhost_key, name.as_bytes()).map(Destination::Exchange));
                routing.is_alternate = true;
            }
            for destination in destinations {
                match destination {
                    Destination::Queue(queue_id) => routing.queue_ids.push(queue_id),
                    Destination::Exchange(next_id) => {
                        pending_ids.extend(visited_ids.insert(next_id).then_some(next_id))
                    }
                }
            }
        }
        routing.queue_ids.sort_unstable();
        routing.queue_ids.dedup();
        routing
    }

    /// Iterates over at most `max_count` queues that are bound to `exchange_id`, and then over those among the latest
    /// `max_count` deleted queues that were.
    pub fn iter_recently_bound_queues(
        &self,
        exchange_id: ExchangeId,
        max_count: usize,
    ) -> impl Iterator<Item = &Queue> {
        let destinations = self.exchanges[exchange_id].bindings.iter_destinations().take(max_count);
        let bound = destinations.filter_map(|destination| match destination {
            Destination::Queue(queue_id) => self.queues.get(queue_id),
            Destination::Exchange(_) => None,
        });
        let deleted = self.deleted_queues.iter().rev().take(max_count).filter_map(|&id| self.queues.get(id));
        bound.chain(deleted.filter(move |queue| queue.deleted_bindings.iter().any(|(id, _)| *id == exchange_id)))
    }
}

/// Returns the destinations of the matching bindings of `exchange`, or `None` if its routing cannot be evaluated.
fn find_destinations(
    exchange: &Exchange,
    routing_keys: &[&[u8]],
    headers: Option<Items<'_>>,
) -> Option<SmallVec<[Destination; 4]>> {
    let bindings = &exchange.bindings;
    let keys = routing_keys.iter();
    Some(match exchange.get_routing_type()? {
        b"fanout" => bindings.iter_destinations().collect(),
        b"topic" => keys.flat_map(|key| bindings.iter_topic_matches(key)).collect(),
        b"direct" => keys.flat_map(|key| bindings.iter_direct_matches(key)).collect(),
        b"headers" if bindings.iter().nth(MAX_HEADERS_BINDINGS).is_none() => {
            let headers = Arguments::new(headers?);
            let matching = bindings.iter().filter(|binding| matches_headers(&binding.arguments, &headers));
            matching.map(|binding| binding.destination).collect()
        }
        _ => return None,
    })
}

/// Returns whether a binding with `arguments` is known to match a message with `headers`.
fn matches_headers(arguments: &Arguments, headers: &Arguments) -> bool {
    let mode = arguments.get_text(MATCH_ARGUMENT).unwrap_or("all");
    let includes_extensions = mode.ends_with("-with-x");
    let mut conditions = arguments
        .0
        .iter()
        .filter(|(name, _)| *name != MATCH_ARGUMENT && (includes_extensions || !name.starts_with("x-")));
    // An argument without a value requires only that the header is present. Redacted values cannot be compared.
    let is_met = |(name, expected): (&String, &serde_json::Value)| {
        let is_redacted = expected.as_str().is_some_and(|text| text.contains(REDACTION_PLACEHOLDER));
        headers.0.get(name).is_some_and(|actual| expected.is_null() || (actual == expected && !is_redacted))
    };
    if mode.starts_with("any") { conditions.any(is_met) } else { conditions.all(is_met) }
}
