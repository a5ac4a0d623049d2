//! The entities of the topology: queues, exchanges and publishers.

use std::collections::BTreeMap;

use foldhash::HashSet;

use super::anonymous_queue::AnonymousQueue;
use super::binding_table::{Binding, BindingTable};
use super::definition::{Declaration, Definition};
use crate::base::{Name, PacketRef};
use crate::model::facts::FactSources;
use crate::model::ids::{ChannelRef, ClientId, ExchangeId, PublisherId, QueueId, VhostKey};
use crate::model::stats::{DeliveryStats, PublishStats};

/// The prefix of the names that are reserved for the broker, which include server-named queues.
const RESERVED_PREFIX: &[u8] = b"amq.";

/// The state that a declaration or a deletion changes.
#[derive(Default)]
pub(super) struct Lifecycle {
    pub declaration: Option<Declaration>,
    pub is_deleted: bool,
}

/// A queue that some frame has named, or from which a consumer receives.
#[derive(Default)]
pub struct Queue {
    pub vhost_key: VhostKey,
    /// The name, or a label in parentheses if the queue is anonymous.
    pub name: Name,
    /// This is set if the name of the queue is unknown.
    pub anonymous: Option<Box<AnonymousQueue>>,
    pub declaration: Option<Declaration>,
    /// The declaration combined with the broker's state, if that state lists the entity.
    pub(super) effective_definition: Option<Box<Definition>>,
    pub sources: FactSources,
    /// The request to delete the queue, and the channel that sent it, unless the broker has refused it.
    pub deleted: Option<(PacketRef, ChannelRef)>,
    /// The number of ready messages that the broker last reported.
    pub depth: Option<u32>,
    /// Whether an `x-death` entry has named the queue. A policy can enable dead-lettering without any argument.
    pub is_dead_lettering: bool,
    /// The number of current subscriptions. Polling with `basic.get` does not count.
    pub active_consumer_count: u32,
    /// The packet that ended the latest subscription, if that left the queue without consumers.
    pub last_consumer_stopped: Option<PacketRef>,
    pub unacked_count: u32,
    pub peak_unacked_count: u32,
    /// The publishers whose messages are known to have reached the queue, sorted by id.
    pub publishers: Vec<PublisherId>,
    /// The statistics of the consumers that have been evicted.
    pub aggregated_stats: BTreeMap<ClientId, DeliveryStats>,
    /// Some of the bindings that were deleted with the queue, each with its source exchange.
    pub deleted_bindings: Vec<(ExchangeId, Binding)>,
    /// Whether the broker last reported more consumers than the capture has. They prevent an auto-delete.
    pub(crate) has_unobserved_consumers: bool,
    /// If this entry holds the totals of evicted queues, the name of one of them.
    pub(super) evicted_name: Option<Name>,
    pub(super) is_deleted: bool,
}

impl Queue {
    pub fn get_definition(&self) -> Option<&Definition> {
        self.effective_definition.as_deref().or(self.declaration.as_ref().map(|declaration| &declaration.definition))
    }

    /// Returns whether the broker has deleted the queue, on request or automatically.
    pub fn is_deleted(&self) -> bool {
        self.is_deleted
    }

    #[inline]
    pub fn is_named(&self) -> bool {
        self.anonymous.is_none()
    }

    /// Returns the name to match against a pattern in `ModelOptions::queue_selectors`.
    pub fn get_selectable_name(&self) -> &Name {
        self.evicted_name.as_ref().unwrap_or(&self.name)
    }

    /// Returns the sequential id of the connection that has declared the queue as exclusive.
    pub(crate) fn get_exclusive_owner(&self) -> Option<u64> {
        let declaration = self.declaration.as_ref().filter(|declaration| declaration.definition.exclusive)?;
        Some(declaration.channel_ref.connection_id)
    }

    /// Resets what describes a deleted queue, because a new queue has its name.
    pub(super) fn clear_deletion(&mut self) {
        self.deleted = None;
        self.depth = None;
        self.deleted_bindings = Vec::new();
    }

    pub(super) fn add_statistics(&mut self, other: &Self) {
        self.peak_unacked_count = self.peak_unacked_count.max(other.peak_unacked_count);
        for (&client, stats) in &other.aggregated_stats {
            self.aggregated_stats.entry(client).or_default().merge(stats);
        }
    }

    /// Adds the current state of `other`, which is another entry for the same queue.
    pub(super) fn add_state(&mut self, other: Self) {
        self.declaration = self.declaration.take().or(other.declaration);
        self.effective_definition = self.effective_definition.take().or(other.effective_definition);
        self.depth = self.depth.or(other.depth);
        self.is_dead_lettering |= other.is_dead_lettering;
        self.active_consumer_count += other.active_consumer_count;
        self.unacked_count += other.unacked_count;
        self.peak_unacked_count = self.peak_unacked_count.max(self.unacked_count);
    }

    /// Returns whether the queue is server-named, exclusive or auto-delete.
    pub fn is_temporary(&self) -> bool {
        self.has_reserved_name()
            || self.get_definition().is_some_and(|definition| definition.exclusive || definition.auto_delete)
    }

    pub(super) fn has_reserved_name(&self) -> bool {
        self.name.starts_with(RESERVED_PREFIX)
    }

    #[inline]
    pub(crate) fn add_unacked(&mut self) {
        self.unacked_count += 1;
        self.peak_unacked_count = self.peak_unacked_count.max(self.unacked_count);
    }

    #[inline]
    pub(crate) fn remove_unacked(&mut self, count: u32) {
        self.unacked_count = self.unacked_count.saturating_sub(count);
    }
}

/// An exchange that some frame has named.
#[derive(Default)]
pub struct Exchange {
    pub vhost_key: VhostKey,
    pub name: Name,
    pub declaration: Option<Declaration>,
    /// The declaration combined with the broker's state, if that state lists the entity.
    pub(super) effective_definition: Option<Box<Definition>>,
    pub sources: FactSources,
    /// Whether the broker has deleted the exchange, on request or with its last known binding.
    pub is_deleted: bool,
    pub bindings: BindingTable,
    /// For a consistent-hash exchange, the message count and the digests of the routing keys that each queue received.
    pub hash_distribution: BTreeMap<QueueId, (u64, HashSet<u64>)>,
}

impl Exchange {
    pub fn get_definition(&self) -> Option<&Definition> {
        self.effective_definition.as_deref().or(self.declaration.as_ref().map(|declaration| &declaration.definition))
    }

    /// Returns the exchange type that determines routing. The predeclared exchanges need no declaration, and a
    /// delayed-message exchange routes by its `x-delayed-type` argument.
    pub fn get_routing_type(&self) -> Option<&[u8]> {
        match &*self.name {
            b"amq.match" => Some(b"headers"),
            b"amq.direct" | b"amq.fanout" | b"amq.topic" | b"amq.headers" => self.name.strip_prefix(RESERVED_PREFIX),
            _ => {
                let definition = self.get_definition()?;
                definition.arguments.get_text("x-delayed-type").map(str::as_bytes).or(definition.kind.as_deref())
            }
        }
    }
}

/// The publishes of one client to one exchange, or through the default exchange to one queue.
pub struct Publisher {
    pub client: ClientId,
    pub exchange: ExchangeId,
    /// The queue that the routing key names, if `exchange` is the default exchange.
    pub queue: Option<QueueId>,
    pub stats: PublishStats,
}

/// The fields by which a [`Publisher`] is looked up.
pub(super) type PublisherKey = (ClientId, ExchangeId, Option<QueueId>);

impl Publisher {
    pub(super) fn get_key(&self) -> PublisherKey {
        (self.client, self.exchange, self.queue)
    }
}
