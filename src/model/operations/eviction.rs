//! Bounds the model's memory. Finished connections, channels and consumers are aggregated into totals, and traces are
//! passed to the listener and dropped.

use crate::base::Limit;
use crate::model::channel::ChannelMode;
use crate::model::context::{ChannelContext, Context};
use crate::model::event::{EventKind, EventListener};
use crate::model::ids::{ChannelId, ConnectionId, ConsumerId};
use crate::model::state::Model;

const MAX_RETAINED_CONNECTIONS: usize = 2_000;
pub const MAX_RETAINED_CHANNELS: usize = 10_000;
/// The newest consumers of a channel are never evicted, even if they have been cancelled.
const MIN_RETAINED_CONSUMERS: usize = 64;

/// Releases the message records that are due, and ends the traces that are due at the time of the context's packet.
#[inline(never)]
pub fn release_due_messages(context: &mut ChannelContext<'_, impl EventListener>) {
    let Model { traces, channels, options, topology, .. } = &mut *context.model;
    let unsampled_requesters = traces.release_due(options, |copy| {
        channels.get(copy.channel_id).is_some_and(|channel| {
            let may_be_uncommitted = channel.mode == ChannelMode::Transactions && channel.ended.is_none();
            may_be_uncommitted || channel.deliveries.outstanding.get(copy.tag).is_some()
        })
    });
    for publisher_id in unsampled_requesters {
        if let Some(publisher) = topology.publishers.get_mut(publisher_id) {
            publisher.stats.round_trip.mark_incomplete();
        }
    }
    end_due_traces(context);
}

/// Emits [`EventKind::TraceEnded`] for each trace that is due at the time of the context's packet.
pub fn end_due_traces(
    context: &mut Context<'_, impl EventListener, impl Copy + Into<ConnectionId>, impl Copy + Into<ChannelId>>,
) {
    while let Some(trace) = context.model.traces.end_next_trace(context.packet_ref.time, &context.model.options) {
        context.emit_with(|_| EventKind::TraceEnded(&trace));
        context.model.traces.recycle(trace);
    }
    if context.model.traces.has_trace_overflow() {
        context.report_limit(Limit::TraceMemory);
    }
}

/// Aggregates the released connections beyond `MAX_RETAINED_CONNECTIONS` into the totals of their clients.
///
/// It runs when a connection starts. If it ran on release, it would evict connections that were open when the capture
/// ended, because those are all released at once.
pub fn evict_released_connections(model: &mut Model) {
    while model.released_connections.len() > MAX_RETAINED_CONNECTIONS
        && let Some(connection_id) = model.released_connections.pop_front()
    {
        for channel_id in model.connections[connection_id].channels.take_ids() {
            evict_channel(model, channel_id);
        }
        let Some(connection) = model.connections.remove(connection_id) else { continue };
        model.connections_by_sequential_id.remove(&connection.sequential_id);
        let aggregated = model.clients.get_aggregated_mut(connection.client);
        aggregated.connection_count += 1;
        aggregated.channel_count += connection.aggregated.channel_count;
        aggregated.totals += connection.aggregated.totals;
    }
}

/// Queues the closed `channel_id` for eviction, and evicts the oldest channel beyond `MAX_RETAINED_CHANNELS`.
pub fn schedule_channel_eviction(model: &mut Model, channel_id: ChannelId) {
    model.closed_channels.push_back(channel_id);
    if model.closed_channels.len() > MAX_RETAINED_CHANNELS
        && let Some(oldest_id) = model.closed_channels.pop_front()
    {
        evict_channel(model, oldest_id);
    }
}

/// Aggregates a channel into the totals of its connection, unless it has already been evicted.
fn evict_channel(model: &mut Model, channel_id: ChannelId) {
    let Some(channel) = model.channels.remove(channel_id) else { return };
    for consumer_id in channel.consumers {
        evict_consumer(model, consumer_id);
    }
    let connection = &mut model.connections[channel.connection];
    connection.aggregated.channel_count += 1;
    connection.aggregated.totals += channel.totals;
    connection.channels.record_eviction(|listed_id| model.channels.contains_key(listed_id));
}

/// Evicts the older consumers of `channel_id` that have stopped and have no unacked deliveries.
///
/// Without this, a client that subscribes for each RPC call would fill the consumer table through one channel. The
/// list is scanned only when its length is a power of two.
pub fn evict_stopped_consumers(model: &mut Model, channel_id: ChannelId) {
    let consumer_ids = &mut model.channels[channel_id].consumers;
    if consumer_ids.len() < 2 * MIN_RETAINED_CONSUMERS || !consumer_ids.len().is_power_of_two() {
        return;
    }
    let older_range = ..consumer_ids.len() - MIN_RETAINED_CONSUMERS;
    let is_finished = |consumer_id: &mut ConsumerId| {
        let consumer = &model.consumers[*consumer_id];
        consumer.stopped.is_some() && consumer.unacked_count == 0
    };
    let finished_ids: Vec<_> = consumer_ids.extract_if(older_range, is_finished).collect();
    for consumer_id in finished_ids {
        evict_consumer(model, consumer_id);
    }
}

/// Aggregates a consumer's statistics into those of its queue.
fn evict_consumer(model: &mut Model, consumer_id: ConsumerId) {
    if let Some(consumer) = model.consumers.remove(consumer_id)
        && let Some(queue) = model.topology.get_queue_mut(consumer.queue)
    {
        queue.aggregated_stats.entry(consumer.channel_ref.client).or_default().merge(&consumer.stats);
    }
}
