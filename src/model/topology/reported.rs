//! Adds what the broker's state reports to the queues and exchanges that the traffic uses.
//!
//! The state can list far more entities than a capture touches, so an entity is described when it is first named. An
//! exchange brings its bindings and their destinations with it, and a queue its dead-letter exchange.

use std::sync::Arc;

use foldhash::HashSet;

use super::binding_table::{Binding, Destination};
use super::definition::{Arguments, Declaration, Definition, Policy};
use super::registry::Topology;
use crate::base::Name;
use crate::broker_state::{BindingState, DestinationType, ExchangeState, IndexedState, QueueState};
use crate::model::facts::{Fact, FactSource, FactSources};
use crate::model::ids::{ExchangeId, QueueId, VhostKey};

impl Topology {
    /// Replaces the broker's state, and describes every entity again.
    pub(crate) fn set_broker_state(&mut self, state: Arc<IndexedState>) {
        let previous = self.reported.state.replace(state);
        self.describe_existing(previous.as_deref(), |_| true);
    }

    /// Records that `vhost_key` is the virtual host `name` of the broker that the state describes.
    pub(crate) fn add_reported_vhost(&mut self, vhost_key: VhostKey, name: &Name) {
        if self.reported.vhost_names.insert(vhost_key, name.clone()).is_none() && self.has_names(vhost_key) {
            self.describe_existing(None, |listed_key| listed_key == vhost_key);
        }
    }

    /// Applies the state to the broker `target` wherever it applied to the broker `source`.
    pub(super) fn move_reported_vhosts(&mut self, source: u32, target: u32) {
        let moved: Vec<_> = self.reported.vhost_names.extract_if(|key, _| key.broker == source).collect();
        self.reported
            .vhost_names
            .extend(moved.into_iter().map(|(key, name)| (VhostKey { broker: target, ..key }, name)));
    }

    /// Finds or creates the queue `name` if the broker's state lists it.
    pub(super) fn intern_reported_queue(&mut self, vhost_key: VhostKey, name: &[u8]) -> Option<QueueId> {
        self.reported.state.as_ref()?.find_queue(self.reported.vhost_names.get(&vhost_key)?, name)?;
        self.intern_queue(vhost_key, name)
    }

    /// Describes `entity`, which has just been created, and the entities that it leads to.
    pub(super) fn describe_new_entity(&mut self, entity: Destination) {
        if self.reported.state.is_none() {
            return;
        }
        self.reported.pending.push(entity);
        // The first entity stays in the list until the end, so that nested calls only append to it.
        if self.reported.pending.len() > 1 {
            return;
        }
        let mut index = 0;
        while let Some(&entity) = self.reported.pending.get(index) {
            self.describe_entity(entity, None);
            index += 1;
        }
        self.reported.pending.clear();
    }

    fn describe_existing(&mut self, previous: Option<&IndexedState>, is_selected: impl Fn(VhostKey) -> bool) {
        let queues = self.queues.iter().map(|(id, queue)| (Destination::Queue(id), queue.vhost_key));
        let exchanges = self.exchanges.iter().map(|(id, exchange)| (Destination::Exchange(id), exchange.vhost_key));
        let entities: Vec<_> = queues.chain(exchanges).filter(|&(_, vhost_key)| is_selected(vhost_key)).collect();
        for (entity, _) in entities {
            self.describe_entity(entity, previous);
        }
    }

    /// Describes `entity`, to which the `previous` state has already been applied.
    fn describe_entity(&mut self, entity: Destination, previous: Option<&IndexedState>) {
        let Some((state, vhost)) = self.get_state_of(entity) else { return };
        self.update_definition(entity);
        match entity {
            Destination::Queue(queue_id) => {
                if let Some(reported) = state.find_queue(&vhost, &self.queues[queue_id].name) {
                    self.describe_queue(queue_id, reported, previous.is_some());
                }
            }
            Destination::Exchange(exchange_id) => {
                let name = &self.exchanges[exchange_id].name;
                let previous = previous.and_then(|previous| previous.find_exchange(&vhost, name));
                if let Some(reported) = state.find_exchange(&vhost, name) {
                    self.update_bindings(exchange_id, reported, previous.map_or(&[], |previous| &previous.bindings));
                }
            }
        }
    }

    /// Returns the broker's state and the name of the virtual host of `entity`, if the state applies to it.
    fn get_state_of(&self, entity: Destination) -> Option<(Arc<IndexedState>, Name)> {
        let state = self.reported.state.as_ref()?;
        let vhost_key = match entity {
            Destination::Queue(queue_id) => self.queues[queue_id].vhost_key,
            Destination::Exchange(exchange_id) => self.exchanges[exchange_id].vhost_key,
        };
        Some((state.clone(), self.reported.vhost_names.get(&vhost_key)?.clone()))
    }

    /// Recomputes the effective definition of `entity` from its declaration and the broker's state.
    pub(super) fn update_definition(&mut self, entity: Destination) {
        let Some((state, vhost)) = self.get_state_of(entity) else { return };
        let (reported, declaration, effective, sources) = match entity {
            Destination::Queue(queue_id) => {
                let queue = &mut self.queues[queue_id];
                let reported = state.find_queue(&vhost, &queue.name).map(convert_queue);
                (reported, &queue.declaration, &mut queue.effective_definition, &mut queue.sources)
            }
            Destination::Exchange(exchange_id) => {
                let exchange = &mut self.exchanges[exchange_id];
                let reported = state.find_exchange(&vhost, &exchange.name).map(convert_exchange);
                (reported, &exchange.declaration, &mut exchange.effective_definition, &mut exchange.sources)
            }
        };
        // An entity that the broker no longer lists keeps its last description, which applies to its traffic.
        let Some(reported) = reported.or_else(|| effective.as_deref().cloned()) else { return };
        let definition = merge_definitions(reported, declaration.as_ref(), sources);
        if effective.as_deref() != Some(&definition) {
            self.has_consistent_hash_exchange |= definition.is_consistent_hash();
            *effective = Some(Box::new(definition));
            self.routing_version += 1;
        }
    }

    /// `is_refresh` states that `reported` is current, so that its depth is newer than any from the wire.
    fn describe_queue(&mut self, queue_id: QueueId, reported: &QueueState, is_refresh: bool) {
        let queue = &mut self.queues[queue_id];
        if queue.is_deleted {
            return;
        }
        // Consumers on other hosts may keep an auto-delete queue alive.
        queue.has_unobserved_consumers |= queue.declaration.is_none();
        if reported.ready.is_some() && (queue.depth.is_none() || is_refresh) {
            queue.depth = reported.ready;
            queue.sources.set(Fact::Depth, FactSource::BrokerState);
        }
        let vhost_key = queue.vhost_key;
        if let Some(name) = queue.get_definition().and_then(Definition::get_dead_letter_exchange).map(Name::from) {
            self.intern_exchange(vhost_key, &name);
        }
    }

    /// Applies the difference between the `previous` and the `reported` bindings. A binding that the traffic has removed
    /// is therefore not restored by a state that still lists it.
    fn update_bindings(&mut self, source: ExchangeId, reported: &ExchangeState, previous: &[BindingState]) {
        if self.exchanges[source].is_deleted || reported.bindings == previous {
            return;
        }
        self.exchanges[source].sources.set(Fact::Bindings, FactSource::BrokerState);
        // These changes are not part of the request that has named the exchange, so its refusal must not revert them.
        let journal = self.journal.take();
        let previous_set: HashSet<_> = previous.iter().collect();
        let reported_set: HashSet<_> = reported.bindings.iter().collect();
        for added in reported.bindings.iter().filter(|binding| !previous_set.contains(binding)) {
            if let Some(binding) = self.resolve_binding(source, added) {
                self.bind(source, binding);
            }
        }
        for removed in previous.iter().filter(|binding| !reported_set.contains(binding)) {
            if let Some(binding) = self.resolve_binding(source, removed) {
                self.unbind(source, &binding);
            }
        }
        self.journal = journal;
    }

    /// Returns `None` if the traffic has deleted the destination of `binding`.
    fn resolve_binding(&mut self, source: ExchangeId, binding: &BindingState) -> Option<Binding> {
        let vhost_key = self.exchanges[source].vhost_key;
        let destination = match binding.destination_type {
            DestinationType::Queue => Destination::Queue(self.intern_queue(vhost_key, &binding.destination)?),
            DestinationType::Exchange => Destination::Exchange(self.intern_exchange(vhost_key, &binding.destination)?),
        };
        let arguments = Arguments::from(&binding.arguments);
        (!self.is_deleted(destination)).then(|| Binding { key: binding.key.clone(), destination, arguments })
    }
}

fn convert_queue(queue: &QueueState) -> Definition {
    let definition = Definition::from_queue_arguments(Arguments::from(&queue.arguments));
    Definition {
        kind: definition.kind.or_else(|| queue.kind.clone()),
        durable: queue.durable,
        exclusive: queue.exclusive,
        auto_delete: queue.auto_delete,
        policy: queue.policy.as_ref().map(|policy| Box::new(Policy::from(policy))),
        delivery_limit: queue.delivery_limit,
        ..definition
    }
}

fn convert_exchange(exchange: &ExchangeState) -> Definition {
    Definition {
        kind: exchange.kind.clone(),
        durable: exchange.durable,
        auto_delete: exchange.auto_delete,
        internal: exchange.internal,
        arguments: Arguments::from(&exchange.arguments),
        policy: exchange.policy.as_ref().map(|policy| Box::new(Policy::from(policy))),
        ..Definition::default()
    }
}

/// Returns the `declaration` on the wire with what only the broker knows, or else the `reported` definition.
fn merge_definitions(reported: Definition, declaration: Option<&Declaration>, sources: &mut FactSources) -> Definition {
    sources.set(Fact::Policy, FactSource::BrokerState);
    let Some(Declaration { definition: declared, .. }) = declaration else {
        sources.set(Fact::Definition, FactSource::BrokerState);
        return reported;
    };
    sources.set(Fact::Definition, FactSource::Wire);
    // A declaration without a type gets the default of its virtual host. Only a durable queue can be replicated.
    let kind = declared.kind.clone().or(reported.kind.clone().filter(|_| declared.durable == reported.durable));
    let delivery_limit = reported.delivery_limit.filter(|_| kind == reported.kind);
    Definition { kind, policy: reported.policy, delivery_limit, ..declared.clone() }
}
