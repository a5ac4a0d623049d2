//! Declares, binds, unbinds and deletes as RabbitMQ does, and reverts the changes of a refused request.

use super::binding_table::{Binding, BindingId, Destination};
use super::definition::Declaration;
use super::entities::Lifecycle;
use super::journal::{Journal, UndoStep};
use super::registry::Topology;
use crate::base::PacketRef;
use crate::model::ids::{ExchangeId, QueueId};

/// The number of bindings that a deleted queue retains for the report.
const MAX_DELETED_BINDINGS: usize = 64;

impl Topology {
    /// Stores `declaration`, unless it repeats the definition of an entity that exists.
    pub(crate) fn declare(&mut self, entity: Destination, declaration: Declaration) {
        let current = self.get_lifecycle(entity);
        let is_repeated = current.declaration.is_some_and(|current| current.definition == declaration.definition);
        if current.is_deleted || !is_repeated {
            self.replace_lifecycle(entity, Lifecycle { declaration: Some(declaration), is_deleted: false });
        }
    }

    /// Records that the broker has accepted a request on `entity`. If it was deleted, an unobserved client has declared
    /// it again, with an unknown definition.
    pub(crate) fn confirm_existence(&mut self, entity: Destination) {
        if self.is_deleted(entity) {
            self.replace_lifecycle(entity, Lifecycle::default());
        }
    }

    /// Adds `binding` to `source`, unless it is present or `Limit::Topology` has been reached.
    pub(crate) fn bind(&mut self, source: ExchangeId, binding: Binding) {
        self.confirm_existence(Destination::Exchange(source));
        self.confirm_existence(binding.destination);
        let id = binding.compute_id();
        if !self.exchanges[source].bindings.contains(id) && self.check_capacity() {
            self.insert_binding(source, binding);
            self.record_undo_step(|| UndoStep::RemoveBinding(source, id));
        }
    }

    /// Removes the one binding of `source` that equals `binding`, arguments included.
    pub(crate) fn unbind(&mut self, source: ExchangeId, binding: &Binding) {
        if self.remove_binding(source, binding.compute_id()).is_some() && self.is_auto_delete_due(source) {
            self.delete(Destination::Exchange(source));
        }
    }

    /// Deletes `entity` with its bindings, and then each auto-delete exchange that has lost its last binding.
    /// A deleted entity stays in reports.
    pub(crate) fn delete(&mut self, entity: Destination) {
        let mut pending = vec![entity];
        while let Some(entity) = pending.pop() {
            if !self.contains(entity) || self.is_deleted(entity) {
                continue;
            }
            self.replace_lifecycle(entity, Lifecycle { is_deleted: true, ..self.get_lifecycle(entity) });
            if let Destination::Exchange(exchange_id) = entity {
                self.take_outgoing_bindings(exchange_id);
            }
            let mut incoming = self.take_incoming_bindings(entity);
            let unused_ids = incoming.iter().map(|&(source, _)| source).filter(|&id| self.is_auto_delete_due(id));
            pending.extend(unused_ids.map(Destination::Exchange));
            if let Destination::Queue(queue_id) = entity {
                incoming.truncate(MAX_DELETED_BINDINGS);
                incoming.shrink_to_fit();
                self.queues[queue_id].deleted_bindings = incoming;
                self.deleted_queues.push_back(queue_id);
            }
        }
    }

    /// Counts the end of a subscription. Returns whether the broker therefore deletes the queue.
    #[must_use]
    pub(crate) fn remove_subscription(&mut self, queue_id: QueueId, packet_ref: PacketRef) -> bool {
        let Some(queue) = self.queues.get_mut(queue_id) else { return false };
        queue.active_consumer_count = queue.active_consumer_count.saturating_sub(1);
        let was_last = queue.active_consumer_count == 0;
        queue.last_consumer_stopped = was_last.then_some(packet_ref);
        was_last
            && !queue.has_unobserved_consumers
            && queue.get_definition().is_some_and(|definition| definition.auto_delete)
    }

    /// Starts to record the steps that revert the following changes.
    pub(crate) fn start_journal(&mut self) {
        self.journal = Some(Journal::default());
    }

    /// Stops recording, and returns the steps since [`Self::start_journal`].
    pub(crate) fn take_journal(&mut self) -> Journal {
        self.journal.take().unwrap_or_default()
    }

    /// Reverts the changes in `journal`. A step is skipped if its entity has been evicted or merged since.
    pub(crate) fn revert_changes(&mut self, journal: Journal) {
        for step in journal.0.into_iter().rev() {
            match step {
                UndoStep::RestoreLifecycle(entity, lifecycle) if self.contains(entity) => {
                    self.replace_lifecycle(entity, lifecycle);
                }
                UndoStep::RemoveBinding(source, id) => _ = self.remove_binding(source, id),
                UndoStep::InsertBinding(source, binding)
                    if self.exchanges.contains_key(source) && self.contains(binding.destination) =>
                {
                    self.insert_binding(source, binding);
                }
                _ => {}
            }
        }
    }

    /// Removes and returns the bindings whose source is `source`.
    pub(super) fn take_outgoing_bindings(&mut self, source: ExchangeId) -> Vec<Binding> {
        let ids = self.exchanges[source].bindings.list_ids();
        ids.into_iter().filter_map(|id| self.remove_binding(source, id)).collect()
    }

    /// Removes and returns the bindings to `destination`, each with its source.
    pub(super) fn take_incoming_bindings(&mut self, destination: Destination) -> Vec<(ExchangeId, Binding)> {
        let following = self.bindings_by_destination.range((destination, None)..);
        let ids: Vec<_> = following.map_while(|&(listed, id)| id.filter(|_| listed == destination)).collect();
        ids.into_iter().filter_map(|(source, id)| Some((source, self.remove_binding(source, id)?))).collect()
    }

    pub(super) fn insert_binding(&mut self, source: ExchangeId, binding: Binding) {
        let id = binding.compute_id();
        self.bindings_by_destination.insert((binding.destination, Some((source, id))));
        self.exchanges[source].bindings.insert(id, binding);
        self.routing_version += 1;
    }

    fn remove_binding(&mut self, source: ExchangeId, id: BindingId) -> Option<Binding> {
        let binding = self.exchanges.get_mut(source)?.bindings.remove(id)?;
        self.bindings_by_destination.remove(&(binding.destination, Some((source, id))));
        self.routing_version += 1;
        self.record_undo_step(|| UndoStep::InsertBinding(source, binding.clone()));
        Some(binding)
    }

    /// Returns whether `exchange_id`, which has just lost a binding, is auto-delete and has none left.
    fn is_auto_delete_due(&self, exchange_id: ExchangeId) -> bool {
        let exchange = &self.exchanges[exchange_id];
        exchange.bindings.is_empty() && exchange.get_definition().is_some_and(|definition| definition.auto_delete)
    }

    fn contains(&self, entity: Destination) -> bool {
        match entity {
            Destination::Queue(queue_id) => self.queues.contains_key(queue_id),
            Destination::Exchange(exchange_id) => self.exchanges.contains_key(exchange_id),
        }
    }

    pub(super) fn is_deleted(&self, entity: Destination) -> bool {
        match entity {
            Destination::Queue(queue_id) => self.queues[queue_id].is_deleted,
            Destination::Exchange(exchange_id) => self.exchanges[exchange_id].is_deleted,
        }
    }

    fn get_lifecycle(&self, entity: Destination) -> Lifecycle {
        let declaration = match entity {
            Destination::Queue(queue_id) => &self.queues[queue_id].declaration,
            Destination::Exchange(exchange_id) => &self.exchanges[exchange_id].declaration,
        };
        Lifecycle { declaration: declaration.clone(), is_deleted: self.is_deleted(entity) }
    }

    fn replace_lifecycle(&mut self, entity: Destination, Lifecycle { declaration, is_deleted }: Lifecycle) {
        let was_deleted = self.is_deleted(entity);
        let current_declaration = match entity {
            Destination::Queue(queue_id) => {
                let queue = &mut self.queues[queue_id];
                if was_deleted && !is_deleted {
                    queue.clear_deletion();
                }
                queue.is_deleted = is_deleted;
                &mut queue.declaration
            }
            Destination::Exchange(exchange_id) => {
                let exchange = &mut self.exchanges[exchange_id];
                exchange.is_deleted = is_deleted;
                self.has_consistent_hash_exchange |=
                    declaration.as_ref().is_some_and(|declaration| declaration.definition.is_consistent_hash());
                &mut exchange.declaration
            }
        };
        let previous =
            Lifecycle { declaration: std::mem::replace(current_declaration, declaration), is_deleted: was_deleted };
        self.update_definition(entity);
        self.routing_version += 1;
        self.record_undo_step(|| UndoStep::RestoreLifecycle(entity, previous));
    }

    fn record_undo_step(&mut self, create_step: impl FnOnce() -> UndoStep) {
        if let Some(journal) = &mut self.journal {
            journal.0.push(create_step());
        }
    }
}
