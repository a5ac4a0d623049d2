//! Records the queues, exchanges and bindings that clients declare.

use super::context::EventContext;
use crate::model::{Arguments, Declaration, Destination, ExchangeId, Model, Queue};
use crate::snapshot::format::{BindingRecord, BindingTarget, Snapshot, SnapshotArguments};

/// Adds the current definition of the queue or exchange `destination` to `snapshot`.
pub fn record_declaration(snapshot: &mut Snapshot, context: &mut EventContext<'_>, destination: Destination) {
    let topology = &context.model.topology;
    let name = topology.get_destination_name(destination);
    let (declarations, declaration, is_selected) = match destination {
        Destination::Queue(id) => {
            let queue = &topology.queues[id];
            (&mut snapshot.queues, queue.declaration.as_ref(), context.is_route_selected(Some(queue), None))
        }
        Destination::Exchange(id) => {
            let exchange = &topology.exchanges[id];
            (&mut snapshot.exchanges, exchange.declaration.as_ref(), context.is_route_selected(None, Some(name)))
        }
    };
    let Some(Declaration { definition, .. }) = declaration.filter(|_| is_selected) else { return };

    let record = declarations.entry(context.normalize_qualified_name(name)).or_default();
    record.durable.insert(definition.durable);
    record.auto_delete.insert(definition.auto_delete);
    context.normalizer.merge_arguments(&mut record.arguments, &definition.arguments);
    match destination {
        Destination::Queue(_) => {
            record.exclusive.insert(definition.exclusive);
        }
        Destination::Exchange(_) => {
            record.internal.insert(definition.internal);
            record.r#type.extend(definition.kind.as_ref().map(|kind| context.normalizer.normalize_literal(kind)));
        }
    }
}

/// Adds a binding from the exchange `source` to `destination` to `snapshot`.
pub fn record_binding(
    snapshot: &mut Snapshot,
    context: &mut EventContext<'_>,
    source: ExchangeId,
    destination: Destination,
    binding_key: &[u8],
    arguments: &Arguments,
) {
    let model = context.model;
    let exchange_name = &model.topology.exchanges[source].name;
    if !context.is_route_selected(get_destination_queue(model, destination), Some(exchange_name)) {
        return;
    }
    let target_name = context.normalize_qualified_name(model.topology.get_destination_name(destination));
    let mut binding = BindingRecord {
        exchange: context.normalize_qualified_name(exchange_name),
        target: match destination {
            Destination::Queue(_) => BindingTarget::Queue(target_name),
            Destination::Exchange(_) => BindingTarget::Exchange(target_name),
        },
        key: context.normalizer.normalize_name(binding_key),
        arguments: SnapshotArguments::new(),
    };
    context.normalizer.merge_arguments(&mut binding.arguments, arguments);
    snapshot.bindings.insert(binding);
}

fn get_destination_queue(model: &Model, destination: Destination) -> Option<&Queue> {
    match destination {
        Destination::Queue(id) => model.topology.queues.get(id),
        Destination::Exchange(_) => None,
    }
}
