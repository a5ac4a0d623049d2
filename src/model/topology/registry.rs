//! The tables of queues, exchanges and publishers, with their lookup by name and their size limit.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;
use slotmap::SlotMap;

use super::anonymous_queue::AnonymousConsumers;
use super::binding_table::{BindingId, Destination};
use super::definition::Definition;
use super::entities::{Exchange, Publisher, PublisherKey, Queue};
use super::journal::Journal;
use super::reported_state::ReportedTopology;
use crate::base::{Limit, Name};
use crate::model::digest::compute_digest;
use crate::model::ids::{ClientId, ExchangeId, PublisherId, QueueId, VhostKey};
use crate::model::message::{Message, TextField};
use crate::model::stats::PublishStats;

/// The names of one virtual host.
#[derive(Default)]
struct NameIndex {
    queues: HashMap<Name, QueueId>,
    exchanges: HashMap<Name, ExchangeId>,
}

/// The topology of all brokers and virtual hosts.
///
/// Each `intern_*` method finds or creates an entity, and returns `None` if [`Limit::Topology`] prevents its creation.
#[derive(Default)]
pub struct Topology {
    pub queues: SlotMap<QueueId, Queue>,
    pub exchanges: SlotMap<ExchangeId, Exchange>,
    pub publishers: SlotMap<PublisherId, Publisher>,
    /// The number of deleted queues that have been evicted.
    pub evicted_queue_count: u64,
    names: HashMap<VhostKey, NameIndex>,
    publisher_ids: HashMap<PublisherKey, PublisherId>,
    /// The deleted queues that are still reported, oldest first. A queue may have been declared again since.
    pub(super) deleted_queues: VecDeque<QueueId>,
    /// The entries for the totals of evicted queues, by virtual host and by the queue selectors that match them.
    pub(super) eviction_totals: HashMap<(VhostKey, Vec<bool>), QueueId>,
    /// The destination, the source and the id of every binding. `None` occurs only in the lower bound of a range.
    pub(super) bindings_by_destination: BTreeSet<(Destination, Option<(ExchangeId, BindingId)>)>,
    pub(super) anonymous_consumers: AnonymousConsumers,
    pub(super) routing_version: u64,
    /// This is set while changes are recorded.
    pub(super) journal: Option<Journal>,
    pub(super) reported: ReportedTopology,
    pub(super) has_consistent_hash_exchange: bool,
    /// The number of routing key digests in the hash distributions of all exchanges.
    distinct_key_count: usize,
    has_overflowed: bool,
}

impl Topology {
    /// Beyond this number of distinct routing keys, hash distributions count only messages.
    pub const MAX_DISTINCT_KEYS: usize = 100_000;

    #[inline]
    pub fn find_queue(&self, vhost_key: VhostKey, name: &[u8]) -> Option<QueueId> {
        self.names.get(&vhost_key)?.queues.get(name).copied()
    }

    #[inline]
    pub fn find_exchange(&self, vhost_key: VhostKey, name: &[u8]) -> Option<ExchangeId> {
        self.names.get(&vhost_key)?.exchanges.get(name).copied()
    }

    /// Returns whether any queue or exchange has been named in `vhost_key`.
    pub(super) fn has_names(&self, vhost_key: VhostKey) -> bool {
        self.names.contains_key(&vhost_key)
    }

    /// Returns the queue, or `None` if `queue_id` is `None` or the queue has been evicted.
    pub fn get_queue(&self, queue_id: Option<QueueId>) -> Option<&Queue> {
        self.queues.get(queue_id?)
    }

    #[inline]
    pub(crate) fn get_queue_mut(&mut self, queue_id: Option<QueueId>) -> Option<&mut Queue> {
        self.queues.get_mut(queue_id?)
    }

    pub fn get_queue_name(&self, queue_id: Option<QueueId>) -> Option<&Name> {
        self.get_queue(queue_id).filter(|queue| queue.is_named()).map(|queue| &queue.name)
    }

    pub fn get_destination_name(&self, destination: Destination) -> &Name {
        match destination {
            Destination::Queue(queue_id) => &self.queues[queue_id].name,
            Destination::Exchange(exchange_id) => &self.exchanges[exchange_id].name,
        }
    }

    /// Returns a number that changes whenever a result of [`Self::find_routed_queues`] may change.
    #[inline]
    pub fn get_routing_version(&self) -> u64 {
        self.routing_version
    }

    /// Returns whether an entity or a binding has been dropped because of [`Limit::Topology`].
    pub(crate) fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    /// Returns whether there is capacity for another entry, and records the overflow if there is not.
    pub(super) fn check_capacity(&mut self) -> bool {
        let entry_count =
            self.queues.len() + self.exchanges.len() + self.publishers.len() + self.bindings_by_destination.len();
        let has_capacity = entry_count < Limit::Topology.get_value();
        self.has_overflowed |= !has_capacity;
        has_capacity
    }

    /// Also returns `None` for the empty name, which stands for a queue that the broker has not named yet.
    pub(crate) fn intern_queue(&mut self, vhost_key: VhostKey, name: &[u8]) -> Option<QueueId> {
        if let Some(queue_id) = self.find_queue(vhost_key, name) {
            return Some(queue_id);
        }
        if name.is_empty() || !self.check_capacity() {
            return None;
        }
        let name = Name::from(name);
        let queue_id = self.queues.insert(Queue { vhost_key, name: name.clone(), ..Queue::default() });
        self.names.entry(vhost_key).or_default().queues.insert(name, queue_id);
        self.routing_version += 1;
        self.describe_new_entity(Destination::Queue(queue_id));
        Some(queue_id)
    }

    pub(crate) fn intern_exchange(&mut self, vhost_key: VhostKey, name: &[u8]) -> Option<ExchangeId> {
        if let Some(exchange_id) = self.find_exchange(vhost_key, name) {
            return Some(exchange_id);
        }
        if !self.check_capacity() {
            return None;
        }
        let name = Name::from(name);
        let exchange_id = self.exchanges.insert(Exchange { vhost_key, name: name.clone(), ..Exchange::default() });
        self.names.entry(vhost_key).or_default().exchanges.insert(name, exchange_id);
        self.describe_new_entity(Destination::Exchange(exchange_id));
        Some(exchange_id)
    }

    /// On the default exchange, each known queue has its own publisher. Unknown and server-named queues share one,
    /// because there can be millions of reply queues.
    pub(crate) fn intern_publisher(
        &mut self,
        client: ClientId,
        vhost_key: VhostKey,
        exchange_name: &[u8],
        routing_key: &[u8],
    ) -> Option<PublisherId> {
        let queue = if exchange_name.is_empty() {
            let queue_id =
                self.find_queue(vhost_key, routing_key).or_else(|| self.intern_reported_queue(vhost_key, routing_key));
            queue_id.filter(|&queue_id| !self.queues[queue_id].has_reserved_name())
        } else {
            None
        };
        let exchange = self.intern_exchange(vhost_key, exchange_name)?;
        if let Some(&publisher_id) = self.publisher_ids.get(&(client, exchange, queue)) {
            return Some(publisher_id);
        }
        if !self.check_capacity() {
            return None;
        }
        let publisher_id =
            self.publishers.insert(Publisher { client, exchange, queue, stats: PublishStats::default() });
        self.publisher_ids.insert((client, exchange, queue), publisher_id);
        self.add_queue_publisher(queue, publisher_id);
        Some(publisher_id)
    }

    /// Records that a message of `publisher_id` has reached `queue_id`.
    #[inline]
    pub(crate) fn add_queue_publisher(&mut self, queue_id: Option<QueueId>, publisher_id: PublisherId) {
        if let Some(queue) = self.get_queue_mut(queue_id)
            && let Err(index) = queue.publishers.binary_search(&publisher_id)
        {
            queue.publishers.insert(index, publisher_id);
        }
    }

    /// Applies `update` to the key fields of `publisher_id`. Returns the publisher that the new key refers to, which
    /// is another one if the key was in use.
    pub(super) fn update_publisher(
        &mut self,
        publisher_id: PublisherId,
        update: impl FnOnce(&mut Publisher),
    ) -> PublisherId {
        let publisher = &mut self.publishers[publisher_id];
        self.publisher_ids.remove(&publisher.get_key());
        update(publisher);
        *self.publisher_ids.entry(publisher.get_key()).or_insert(publisher_id)
    }

    /// Moves `queue_id` to the same virtual host of `broker`. Returns the queue that is listed there under its name, if
    /// there is one already.
    pub(super) fn move_queue_name(&mut self, queue_id: QueueId, broker: u32) -> Option<QueueId> {
        let queue = &mut self.queues[queue_id];
        let previous_key = queue.vhost_key;
        queue.vhost_key.broker = broker;
        let previous_names = &mut self.names.get_mut(&previous_key)?.queues;
        previous_names.get(&queue.name).filter(|&&listed_id| listed_id == queue_id)?;
        previous_names.remove(&queue.name);
        let listed_id =
            *self.names.entry(queue.vhost_key).or_default().queues.entry(queue.name.clone()).or_insert(queue_id);
        (listed_id != queue_id).then_some(listed_id)
    }

    /// Makes the name of `queue_id` refer to it.
    pub(super) fn list_queue(&mut self, queue_id: QueueId) {
        let queue = &self.queues[queue_id];
        self.names.entry(queue.vhost_key).or_default().queues.insert(queue.name.clone(), queue_id);
    }

    /// Does for an exchange what [`Self::move_queue_name`] does for a queue.
    pub(super) fn move_exchange_name(&mut self, exchange_id: ExchangeId, broker: u32) -> Option<ExchangeId> {
        let exchange = &mut self.exchanges[exchange_id];
        self.names.get_mut(&exchange.vhost_key)?.exchanges.remove(&exchange.name);
        exchange.vhost_key.broker = broker;
        let names = &mut self.names.entry(exchange.vhost_key).or_default().exchanges;
        let listed_id = *names.entry(exchange.name.clone()).or_insert(exchange_id);
        (listed_id != exchange_id).then_some(listed_id)
    }

    /// Removes a queue that has no bindings.
    pub(super) fn remove_queue(&mut self, queue_id: QueueId) -> Option<Queue> {
        let queue = self.queues.remove(queue_id)?;
        if self.find_queue(queue.vhost_key, &queue.name) == Some(queue_id) {
            self.names.entry(queue.vhost_key).or_default().queues.remove(&queue.name);
        }
        self.routing_version += 1;
        Some(queue)
    }

    /// Records what the delivery of `message` from `queue_id` shows about the topology: the queues that have
    /// dead-lettered it, and the distribution of a consistent-hash exchange.
    #[inline]
    pub(crate) fn record_delivery(&mut self, vhost_key: VhostKey, queue_id: Option<QueueId>, message: &Message) {
        for entry in message.get_x_death_entries() {
            if let Some(dead_lettering_id) = self.intern_queue(vhost_key, &entry.queue) {
                self.queues[dead_lettering_id].is_dead_lettering = true;
            }
        }
        if self.has_consistent_hash_exchange
            && !message.metadata.is_redelivered
            && let Some(queue_id) = queue_id
        {
            self.record_hash_distribution(vhost_key, queue_id, message);
        }
    }

    fn record_hash_distribution(&mut self, vhost_key: VhostKey, queue_id: QueueId, message: &Message) {
        let Some(exchange_id) = self.find_exchange(vhost_key, message.get_text(TextField::Exchange)) else { return };
        let exchange = &mut self.exchanges[exchange_id];
        if !exchange.get_definition().is_some_and(Definition::is_consistent_hash) {
            return;
        }
        let (message_count, key_digests) = exchange.hash_distribution.entry(queue_id).or_default();
        *message_count += 1;
        if self.distinct_key_count < Self::MAX_DISTINCT_KEYS
            && key_digests.insert(compute_digest(message.get_text(TextField::RoutingKey)))
        {
            self.distinct_key_count += 1;
        }
    }
}
