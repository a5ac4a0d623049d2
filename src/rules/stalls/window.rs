//! Determines which prefetch limit keeps the broker from sending a consumer more deliveries.

use crate::base::PacketRef;
use crate::model::{Consumer, Model};
use crate::rules::engine::ChannelContext;

/// A prefetch window that has no capacity left.
#[derive(Clone, Copy)]
pub struct FullWindow {
    pub limit: u32,
    /// Whether the limit covers all consumers of the channel together.
    pub is_shared: bool,
    /// Whether the limit is only the most that the consumer has held, because its `basic.qos` precedes the capture.
    pub is_inferred: bool,
    /// The latest delivery or settlement within the window.
    pub last_progress: PacketRef,
}

impl FullWindow {
    /// Returns the phrase that relates the deliveries of a consumer to this window.
    pub fn describe(self) -> &'static str {
        if self.is_shared {
            "with its channel's shared window full"
        } else if self.is_inferred {
            "probably its whole window"
        } else {
            "its whole window"
        }
    }
}

/// Returns the window that blocks `consumer`, which belongs to the event's channel.
pub fn find_full_window(context: &ChannelContext, consumer: &Consumer) -> Option<FullWindow> {
    if consumer.is_polling || consumer.stopped.is_some() || consumer.unacked_count == 0 {
        return None;
    }
    let channel = context.channel;
    let get_last_progress = |consumer: &Consumer| consumer.last_delivery.max(consumer.last_settlement);
    let mut own_limit = consumer.prefetch;
    if let Some(global_limit @ 1..) = channel.shared_prefetch.map(u32::from) {
        // Neither `basic.get` nor a no-ack consumer counts towards the limit.
        let consumers = channel.consumers.iter().map(|&id| &context.model.consumers[id]);
        let limited = consumers.filter(|consumer| !consumer.is_polling && consumer.needs_ack != Some(false));
        let unacked_count: u32 = limited.clone().map(|consumer| consumer.unacked_count).sum();
        // The broker's configuration can deny a shared limit in any version, which a delivery beyond it reveals.
        let is_exceeded =
            unacked_count > global_limit && limited.clone().any(|consumer| consumer.last_delivery > channel.last_qos);
        if is_exceeded || !context.connection.server.get_profile().shares_global_prefetch {
            if consumer.started > channel.last_qos {
                own_limit = Some(global_limit);
            }
        } else if unacked_count >= global_limit {
            let last_progress = limited.filter_map(get_last_progress).max()?;
            return Some(FullWindow { limit: global_limit, is_shared: true, is_inferred: false, last_progress });
        }
    }
    let is_inferred = own_limit.is_none() && !context.connection.is_v10();
    // A consumer that holds more than its limit has shown that the limit does not apply.
    let limit = if is_inferred { consumer.plateau.get_level() } else { own_limit? };
    let is_full =
        consumer.unacked_count == limit || (context.connection.is_v10() && limit > 0 && consumer.unacked_count > limit);
    if !is_full {
        return None;
    }
    Some(FullWindow { limit, is_shared: false, is_inferred, last_progress: get_last_progress(consumer)? })
}

/// Returns whether more messages were published directly to the queue of `consumer`, its only one, than it has received.
pub fn has_waiting_messages(model: &Model, consumer: &Consumer) -> bool {
    let Some(queue) = model.topology.get_queue(consumer.queue) else { return false };
    let publishers = queue.publishers.iter().filter_map(|&id| model.topology.publishers.get(id));
    let direct_publishers = publishers.filter(|publisher| publisher.queue == consumer.queue);
    let publish_count: u64 = direct_publishers.map(|publisher| publisher.stats.volume.message_count).sum();
    queue.active_consumer_count == 1 && publish_count > consumer.stats.volume.message_count
}
