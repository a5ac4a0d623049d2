//! Merges the entries that turn out to be one queue or exchange, and old deleted queues into totals.

use foldhash::HashMap;

use super::binding_table::{Binding, Destination};
use super::entities::Queue;
use super::registry::Topology;
use crate::base::glob::Glob;
use crate::model::ids::{ExchangeId, PublisherId, QueueId};

/// The latest deleted queues are never evicted.
const MIN_RETAINED_DELETED_QUEUES: usize = 2_000;
/// The smallest number of queues that are evicted together.
const MIN_EVICTION_BATCH_SIZE: usize = 250;
/// An eviction visits every consumer. This bounds the amortized cost of that scan.
const MAX_SCANNED_CONSUMERS_PER_EVICTION: usize = 64;
/// The name in reports of the totals of evicted queues.
const EVICTED_QUEUES_NAME: &str = "(earlier deleted queues)";

/// Maps each queue that a merge has removed to the queue that replaces it.
pub type QueueReplacements = HashMap<QueueId, QueueId>;

impl Topology {
    /// Moves the statistics, the bindings and the publishers of `source_id` to `target_id`, and removes `source_id`.
    pub(crate) fn merge_queue(&mut self, source_id: QueueId, target_id: QueueId) {
        for (exchange_id, binding) in self.take_incoming_bindings(Destination::Queue(source_id)) {
            self.insert_binding(exchange_id, Binding { destination: Destination::Queue(target_id), ..binding });
        }
        let Some(source) = self.remove_queue(source_id) else { return };
        for &publisher_id in &source.publishers {
            self.add_queue_publisher(Some(target_id), publisher_id);
            if self.publishers.get(publisher_id).is_some_and(|publisher| publisher.queue == Some(source_id)) {
                self.update_publisher(publisher_id, |publisher| publisher.queue = Some(target_id));
            }
        }
        let target = &mut self.queues[target_id];
        target.add_statistics(&source);
        target.add_state(source);
    }

    /// Moves the entities of the broker `source` to the broker `target`, and merges the exchanges with equal names.
    /// Returns the queues with equal names, which the caller must merge.
    pub(crate) fn merge_broker(&mut self, source: u32, target: u32) -> QueueReplacements {
        let mut replacements = QueueReplacements::default();
        let queue_ids: Vec<_> = self.queues.keys().filter(|&id| self.queues[id].vhost_key.broker == source).collect();
        for queue_id in queue_ids {
            let Some(listed_id) = self.move_queue_name(queue_id, target) else { continue };
            // The connection that has declared an exclusive queue refers to it, so the declared entry remains.
            let has_only_declaration =
                self.queues[queue_id].declaration.is_some() && self.queues[listed_id].declaration.is_none();
            let (removed_id, kept_id) =
                if has_only_declaration { (listed_id, queue_id) } else { (queue_id, listed_id) };
            self.list_queue(kept_id);
            replacements.insert(removed_id, kept_id);
        }

        let mut merged_exchanges = HashMap::default();
        let exchange_ids: Vec<_> =
            self.exchanges.keys().filter(|&id| self.exchanges[id].vhost_key.broker == source).collect();
        for exchange_id in exchange_ids {
            if let Some(listed_id) = self.move_exchange_name(exchange_id, target) {
                self.merge_exchange(exchange_id, listed_id);
                merged_exchanges.insert(exchange_id, listed_id);
            }
        }
        for publisher_id in self.publishers.keys().collect::<Vec<_>>() {
            if let Some(&exchange_id) = merged_exchanges.get(&self.publishers[publisher_id].exchange) {
                self.update_publisher(publisher_id, |publisher| publisher.exchange = exchange_id);
            }
        }
        self.move_reported_vhosts(source, target);
        self.routing_version += 1;
        replacements
    }

    /// Moves the declaration and the bindings of `source_id` to `target_id`, and removes `source_id`.
    fn merge_exchange(&mut self, source_id: ExchangeId, target_id: ExchangeId) {
        for (exchange_id, binding) in self.take_incoming_bindings(Destination::Exchange(source_id)) {
            self.insert_binding(exchange_id, Binding { destination: Destination::Exchange(target_id), ..binding });
        }
        for binding in self.take_outgoing_bindings(source_id) {
            self.insert_binding(target_id, binding);
        }
        let Some(source) = self.exchanges.remove(source_id) else { return };
        let target = &mut self.exchanges[target_id];
        target.declaration = target.declaration.take().or(source.declaration);
        target.effective_definition = target.effective_definition.take().or(source.effective_definition);
        target.is_deleted &= source.is_deleted;
        target.hash_distribution.extend(source.hash_distribution);
    }

    /// Adds the oldest deleted queues to totals and removes them, if a batch is due for a model with `consumer_count`
    /// consumers. Queues share their totals only if each of `selectors` matches all of them or none.
    pub(crate) fn evict_deleted_queues(&mut self, consumer_count: usize, selectors: &[Glob]) -> QueueReplacements {
        let mut replacements = QueueReplacements::default();
        let excess_count = self.deleted_queues.len().saturating_sub(MIN_RETAINED_DELETED_QUEUES);
        if excess_count < MIN_EVICTION_BATCH_SIZE.max(consumer_count / MAX_SCANNED_CONSUMERS_PER_EVICTION) {
            return replacements;
        }
        for queue_id in self.deleted_queues.drain(..excess_count).collect::<Vec<_>>() {
            if self.queues.get(queue_id).is_some_and(Queue::is_deleted)
                && let Some(queue) = self.remove_queue(queue_id)
            {
                let totals_id = self.intern_eviction_totals(&queue, selectors);
                self.queues[totals_id].add_statistics(&queue);
                for publisher_id in queue.publishers {
                    self.move_publisher_to_totals(publisher_id, queue_id, totals_id);
                }
                self.evicted_queue_count += 1;
                replacements.insert(queue_id, totals_id);
            }
        }
        replacements
    }

    /// Returns the entry that holds the totals of `evicted` and of the queues that `selectors` do not distinguish from
    /// it.
    fn intern_eviction_totals(&mut self, evicted: &Queue, selectors: &[Glob]) -> QueueId {
        let name = evicted.name.to_string();
        let matches = selectors.iter().map(|selector| selector.is_match(&name)).collect();
        *self.eviction_totals.entry((evicted.vhost_key, matches)).or_insert_with(|| {
            self.queues.insert(Queue {
                vhost_key: evicted.vhost_key,
                name: EVICTED_QUEUES_NAME.into(),
                evicted_name: Some(evicted.name.clone()),
                is_deleted: true,
                ..Queue::default()
            })
        })
    }

    /// Lists `publisher_id` as a publisher of `totals_id`. If it addresses `evicted_id` through the default exchange,
    /// it is merged with the client's publisher of `totals_id`.
    fn move_publisher_to_totals(&mut self, publisher_id: PublisherId, evicted_id: QueueId, totals_id: QueueId) {
        let Some(publisher) = self.publishers.get(publisher_id) else { return };
        let listed_id = if publisher.queue == Some(evicted_id) {
            self.update_publisher(publisher_id, |publisher| publisher.queue = Some(totals_id))
        } else {
            publisher_id
        };
        if listed_id != publisher_id
            && let Some(publisher) = self.publishers.remove(publisher_id)
        {
            self.publishers[listed_id].stats.merge(&publisher.stats);
        }
        self.add_queue_publisher(Some(totals_id), listed_id);
    }
}
