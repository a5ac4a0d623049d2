//! Determines which facts of a finding came from the broker's state or from inference.

use super::finding::Subject;
use super::occurrence::Occurrence;
use super::rule::Rule;
use crate::base::Side;
use crate::model::{Fact, FactSource, FactSources, Model};

/// The facts on which the result or the text of each rule depends. The client and the queue name are omitted, since
/// every finding shows them.
const FACTS_BY_RULE: &[(&[&str], &[Fact])] = {
    use Fact::*;
    &[
        (&["heartbeat-gap", "heartbeat-timeout", "heartbeats-disabled", "idle-cut"], &[Heartbeat]),
        (&["ack-auto-ack", "duplicate-delivery", "credit-starved"], &[AckMode]),
        (&["stuck-delivery", "prefetch-stall", "unlimited-prefetch"], &[AckMode, Prefetch]),
        (&["consumer-timeout"], &[AckMode, ConsumerTimeout, Policy]),
        (&["no-confirms", "unconfirmed-at-close"], &[ChannelMode, ConfirmNumbering]),
        (&["requeue-loop", "message-dropped", "ttl-head-of-line", "declare-mismatch"], &[Definition, Policy]),
        (&["queue-backlog"], &[Depth]),
        (&["publish-nacked"], &[Definition, Policy, Bindings]),
        (&["durability-mismatch"], &[Definition, Bindings]),
        (&["unroutable", "retry-fanout"], &[Bindings]),
    ]
};

/// The number of a channel's consumers that are searched for one of the subject's queue.
const MAX_SEARCHED_CONSUMERS: usize = 256;

/// Returns `occurrence` with the sources of the facts that `rule` uses.
pub(super) fn with_fact_sources(model: &Model, rule: &Rule, mut occurrence: Occurrence) -> Occurrence {
    attribute_facts(model, rule, &mut occurrence.subject);
    occurrence
}

/// Adds to `subject` the sources of the facts that `rule` uses, as `model` has them for the entities that it names.
fn attribute_facts(model: &Model, rule: &Rule, subject: &mut Subject) {
    let Some(connection) = subject.connection.and_then(|id| model.find_connection(id)) else { return };
    let topology = &model.topology;
    let channel_id = subject.channel.map(|number| connection.channels.find_by_number(Side::Client, number));
    let channel = channel_id.and_then(|id| model.channels.get(id));
    let queue_id = subject.queue.as_ref().and_then(|name| topology.find_queue(connection.vhost_key, name));
    let exchange_id = subject.exchange.as_ref().and_then(|name| topology.find_exchange(connection.vhost_key, name));
    let consumer_ids = channel.iter().flat_map(|channel| channel.consumers.iter().rev().take(MAX_SEARCHED_CONSUMERS));
    let consumer = consumer_ids
        .map(|&id| &model.consumers[id])
        .find(|consumer| topology.get_queue_name(consumer.queue) == subject.queue.as_ref());
    let queue = topology.get_queue(consumer.map_or(queue_id, |consumer| consumer.queue));

    let mut channel_sources = channel.map_or_else(FactSources::default, |channel| channel.sources);
    // The prefetch count of a channel applies only to the consumers that start later.
    if channel.is_some_and(|channel| channel.shared_prefetch.unwrap_or(0) == 0) {
        channel_sources.set(Fact::Prefetch, FactSource::Wire);
    }
    let mut exchange_sources = exchange_id.map_or_else(FactSources::default, |id| topology.exchanges[id].sources);
    if queue.is_some() {
        exchange_sources.set(Fact::Definition, FactSource::Wire);
        exchange_sources.set(Fact::Policy, FactSource::Wire);
    }
    let all_sources = [
        connection.get_fact_sources(),
        channel_sources,
        exchange_sources,
        consumer.map(|consumer| consumer.sources).unwrap_or_default(),
        queue.map(|queue| queue.sources).unwrap_or_default(),
    ];
    let rule_facts = FACTS_BY_RULE.iter().find(|(ids, _)| ids.contains(&rule.id)).map_or(&[][..], |(_, facts)| facts);
    let queue_fact = subject.queue.is_some().then_some(&Fact::Queue);
    for &fact in [&Fact::Client].into_iter().chain(queue_fact).chain(rule_facts) {
        let weakest = all_sources.iter().map(|sources| sources.get(fact)).min();
        subject.facts.set(fact, weakest.unwrap_or(FactSource::Wire));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_rule_exists() {
        for id in FACTS_BY_RULE.iter().flat_map(|(ids, _)| *ids) {
            assert!(Rule::find_by_id(id).is_ok(), "{id}");
        }
    }
}
