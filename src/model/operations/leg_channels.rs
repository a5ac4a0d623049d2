//! Reconciles the channels that the two legs of a proxy had before they were matched.

use super::eviction;
use crate::base::{PacketRef, Side};
use crate::model::ids::{ChannelId, ConnectionId};
use crate::model::state::Model;

/// Moves the open channels of `source_id` to `target_id`, where they replace the channels with the same numbers.
pub fn move_channels(model: &mut Model, source_id: ConnectionId, target_id: ConnectionId, packet_ref: PacketRef) {
    for channel_id in list_open_channels(model, source_id) {
        let number = model.channels[channel_id].get_number();
        for side in Side::BOTH {
            drop_channel(model, model.connections[target_id].channels.find_by_number(side, number), packet_ref);
        }
        model.connections[source_id].channels.remove_open(channel_id, number);

        let target = &mut model.connections[target_id];
        target.channels.insert(Side::Client, number, channel_id);
        target.channels.assign_number(Side::Broker, number, channel_id);
        let channel = &mut model.channels[channel_id];
        channel.connection = target_id;
        let previous_ref = std::mem::replace(&mut channel.channel_ref, target.get_channel_ref(number));
        for delivery in channel.deliveries.outstanding.iter() {
            model.traces.move_delivery(delivery, previous_ref, channel.channel_ref, packet_ref.time);
        }
        channel.sync_transition_counts = target.get_sync_transition_counts();
        channel.get_open_state().assemblers[Side::Client].mark_desynchronized();
        for &consumer_id in &channel.consumers {
            model.consumers[consumer_id].channel_ref = channel.channel_ref;
        }
    }
}

/// Drops the open channels of `connection_id`, because the other leg has the same ones.
pub fn drop_channels(model: &mut Model, connection_id: ConnectionId, packet_ref: PacketRef) {
    for channel_id in list_open_channels(model, connection_id) {
        drop_channel(model, channel_id, packet_ref);
    }
}

fn list_open_channels(model: &Model, connection_id: ConnectionId) -> Vec<ChannelId> {
    let is_open =
        |&channel_id: &ChannelId| model.channels.get(channel_id).is_some_and(|channel| channel.ended.is_none());
    model.connections[connection_id].channels.iter().copied().filter(is_open).collect()
}

/// Ends an open channel without an event, because the broker has not closed it. It is removed unless it has messages.
fn drop_channel(model: &mut Model, channel_id: ChannelId, packet_ref: PacketRef) {
    let Some(channel) = model.channels.get_mut(channel_id).filter(|channel| channel.ended.is_none()) else { return };
    for &consumer_id in &channel.consumers {
        let consumer = &mut model.consumers[consumer_id];
        let was_subscribed = consumer.stopped.replace((packet_ref, None)).is_none() && !consumer.is_polling;
        let unacked_count = std::mem::take(&mut consumer.unacked_count);
        if let Some(queue) = model.topology.get_queue_mut(consumer.queue) {
            queue.active_consumer_count = queue.active_consumer_count.saturating_sub(was_subscribed.into());
            queue.remove_unacked(unacked_count);
        }
    }
    let channel_table = &mut model.connections[channel.connection].channels;
    if channel.totals.get_message_count() > 0 {
        channel_table.record_channel_end();
        channel.mark_ended(packet_ref, 0);
        channel.release_state();
        return eviction::schedule_channel_eviction(model, channel_id);
    }
    channel_table.remove_open(channel_id, channel.get_number());
    for consumer_id in model.channels.remove(channel_id).into_iter().flat_map(|channel| channel.consumers) {
        model.consumers.remove(consumer_id);
    }
}
