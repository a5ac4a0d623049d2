//! Applies the requests that change the topology, and the deletions that the broker performs on its own.

pub mod anonymous_queues;

use crate::base::{Name, PacketRef};
use crate::model::channel::{EntityName, NamedBinding, TopologyChange};
use crate::model::context::ChannelContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::facts::{Fact, FactSource};
use crate::model::frame_context::FrameContext;
use crate::model::ids::{ConnectionId, QueueId};
use crate::model::state::Model;
use crate::model::topology::{Binding, Declaration, Destination, QueueReplacements};
use crate::model::trace::{EmptyQueueCause, QueueLimits};

/// The state of a queue that the broker reports in response to its declaration.
#[derive(Clone, Copy, Default)]
pub struct QueueStatus {
    /// The number of ready messages.
    pub depth: Option<u32>,
    pub consumer_count: Option<u32>,
}

/// Applies `change`, which was requested in `request_packet`. Returns `None` if it names an entity that cannot be
/// resolved.
pub fn change_topology(
    context: &mut ChannelContext<'_, impl EventListener>,
    change: &TopologyChange,
    request_packet: PacketRef,
    status: QueueStatus,
) -> Option<()> {
    let vhost_key = context.get_connection().vhost_key;
    let topology = &mut context.model.topology;
    let target = match change.get_target() {
        EntityName::Queue(name) => Destination::Queue(topology.intern_queue(vhost_key, name)?),
        EntityName::Exchange(name) => Destination::Exchange(topology.intern_exchange(vhost_key, name)?),
    };
    let resolve_binding = |binding: &NamedBinding| Binding {
        key: binding.key.clone(),
        destination: target,
        arguments: binding.arguments.clone(),
    };
    match change {
        TopologyChange::Declare(_, definition) => {
            if let Some(definition) = definition.clone() {
                let channel_ref = context.get_channel().channel_ref;
                declare_entity(context, target, Declaration { definition, packet_ref: request_packet, channel_ref });
            } else {
                topology.confirm_existence(target);
            }
            if let Destination::Queue(queue_id) = target {
                record_queue_status(context, queue_id, status);
            }
        }
        TopologyChange::Purge(_) => {
            if let Destination::Queue(queue_id) = target {
                context.model.traces.drop_queue_copies(queue_id, EmptyQueueCause::Purged, context.packet_ref.time);
            }
        }
        TopologyChange::Delete(_) => match target {
            Destination::Queue(queue_id) => delete_queue(context.model, queue_id),
            Destination::Exchange(_) => topology.delete(target),
        },
        TopologyChange::Bind(binding) => {
            let source = topology.intern_exchange(vhost_key, &binding.source)?;
            topology.bind(source, resolve_binding(binding));
            let NamedBinding { key: binding_key, arguments, .. } = binding;
            context.emit(EventKind::Bound { source, binding_key, destination: target, arguments });
        }
        TopologyChange::Unbind(binding) => {
            let source = topology.intern_exchange(vhost_key, &binding.source)?;
            topology.unbind(source, &resolve_binding(binding));
        }
    }
    Some(())
}

fn declare_entity(context: &mut ChannelContext<'_, impl EventListener>, entity: Destination, declaration: Declaration) {
    let model = &mut *context.model;
    if let Destination::Queue(queue_id) = entity
        && declaration.definition.exclusive
    {
        // The broker would have refused the declaration if it still had another connection's exclusive queue.
        let owner = model.topology.queues[queue_id].get_exclusive_owner();
        if owner.is_some_and(|owner| owner != declaration.channel_ref.connection_id) {
            delete_queue(model, queue_id);
        }
        let connection = &mut model.connections[context.connection_id];
        connection.add_exclusive_queue(queue_id, |listed_id| model.topology.queues.contains_key(listed_id));
    }
    model.topology.declare(entity, declaration);
    if let Destination::Queue(queue_id) = entity {
        update_queue_limits(model, Some(queue_id));
    }
    context.emit(EventKind::Declared(entity));
}

/// Passes the TTL and the length limit of `queue_id` to the correlation, which applies them to its deliveries.
pub fn update_queue_limits(model: &mut Model, queue_id: Option<QueueId>) {
    let Some((queue_id, queue)) = queue_id.zip(model.topology.get_queue(queue_id)) else { return };
    let Some(definition) = queue.get_definition() else { return };
    let rejects_publishes = definition.get_text_setting("x-overflow").is_some_and(|overflow| overflow != "drop-head");
    let limits = QueueLimits {
        message_ttl: definition.get_message_ttl(),
        drop_head_length: definition.get_limit("x-max-length").filter(|_| !rejects_publishes),
        rejects_publishes,
    };
    model.traces.set_queue_limits(queue_id, limits);
}

fn record_queue_status(context: &mut ChannelContext<'_, impl EventListener>, queue_id: QueueId, status: QueueStatus) {
    let queue = &context.model.topology.queues[queue_id];
    let is_first_status =
        queue.depth.is_none() || (queue.peak_unacked_count == 0 && queue.sources.get(Fact::Depth) != FactSource::Wire);
    if is_first_status && status.depth == Some(0) && status.consumer_count == Some(0) {
        context.model.traces.drop_queue_copies(queue_id, EmptyQueueCause::Created, context.packet_ref.time);
    }
    if let Some(consumer_count) = status.consumer_count {
        let queue = &mut context.model.topology.queues[queue_id];
        queue.has_unobserved_consumers = consumer_count > queue.active_consumer_count;
    }
    if let Some(depth) = status.depth {
        record_queue_depth(context, queue_id, depth);
    }
}

/// Records the number of ready messages that the broker has reported for `queue_id`.
pub fn record_queue_depth(context: &mut ChannelContext<'_, impl EventListener>, queue_id: QueueId, depth: u32) {
    if let Some(queue) = context.model.topology.queues.get_mut(queue_id) {
        queue.depth = Some(depth);
        queue.sources.set(Fact::Depth, FactSource::Wire);
        context.emit(EventKind::QueueDepth(queue_id, depth));
    }
}

/// Records a request to delete the queue `name`. This cannot wait for the response, because the broker cancels the
/// queue's consumers first, and those cancellations are attributed to the request.
pub fn record_deletion_request(context: &mut ChannelContext<'_, impl EventListener>, name: &Name) -> FrameContext {
    if context.get_channel().close.is_some() {
        return context.to_frame_context();
    }
    let deletion = (*context.packet_ref, context.get_channel().channel_ref);
    let connection = context.get_connection_mut();
    connection.last_queue_deletion = Some(deletion);
    let vhost_key = connection.vhost_key;
    let queue_id = context.model.topology.intern_queue(vhost_key, name);
    if let Some(queue) = context.model.topology.get_queue_mut(queue_id) {
        queue.deleted = Some(deletion);
    }
    FrameContext { queue: queue_id, ..context.to_frame_context() }
}

/// Withdraws the request in `request_packet` to delete the queue `name`, which the broker has not carried out.
pub fn withdraw_deletion_request(
    context: &mut ChannelContext<'_, impl EventListener>,
    name: &Name,
    request_packet: PacketRef,
) {
    let connection = context.get_connection_mut();
    connection.last_queue_deletion.take_if(|(packet_ref, _)| *packet_ref == request_packet);
    let vhost_key = connection.vhost_key;
    let topology = &mut context.model.topology;
    if let Some(queue) = topology.get_queue_mut(topology.find_queue(vhost_key, name)) {
        queue.deleted.take_if(|(packet_ref, _)| *packet_ref == request_packet);
    }
}

/// Records that the broker has deleted `queue_id`, on request or automatically, and evicts old deleted queues.
pub fn delete_queue(model: &mut Model, queue_id: QueueId) {
    model.topology.delete(Destination::Queue(queue_id));
    model.traces.drop_queue_copies(queue_id, EmptyQueueCause::Deleted, model.latest_packet.time);
    let replacements = model.topology.evict_deleted_queues(model.consumers.len(), &model.options.queue_selectors);
    replace_consumer_queues(model, &replacements);
}

/// Deletes the exclusive queues that `connection_id` owns when it ends.
pub fn delete_exclusive_queues(model: &mut Model, connection_id: ConnectionId) {
    let connection = &mut model.connections[connection_id];
    let owner = Some(connection.sequential_id);
    for queue_id in connection.take_exclusive_queues() {
        if model.topology.queues.get(queue_id).is_some_and(|queue| queue.get_exclusive_owner() == owner) {
            delete_queue(model, queue_id);
        }
    }
}

/// Merges each key of `replacements` into its value, which must not be a key itself.
pub fn merge_queues(model: &mut Model, replacements: &QueueReplacements) {
    // The order determines which declaration survives, so it must not depend on the hash seed.
    let mut pairs: Vec<_> = replacements.iter().collect();
    pairs.sort_unstable();
    for (&source_id, &target_id) in pairs {
        model.topology.merge_queue(source_id, target_id);
    }
    model.traces.merge_queues(replacements);
    replace_consumer_queues(model, replacements);
}

fn replace_consumer_queues(model: &mut Model, replacements: &QueueReplacements) {
    if replacements.is_empty() {
        return;
    }
    for consumer in model.consumers.values_mut() {
        consumer.queue = consumer.queue.map(|queue_id| replacements.get(&queue_id).copied().unwrap_or(queue_id));
    }
}
