//! Bounds the number of tracked delivery tags and confirm numbers, and resets a channel's tags.

use crate::base::Limit;
use crate::model::channel::DeliveryTracker;
use crate::model::context::ChannelContext;
use crate::model::event::EventListener;
use crate::model::ids::ConsumerId;

/// The limit check visits every channel, so it runs only once for this many new tags.
const LIMIT_CHECK_INTERVAL: u64 = 1 << 16;

/// Counts a new outstanding tag or confirm number, and periodically enforces [`Limit::UnsettledTags`].
#[inline]
pub fn count_tracked_tag(context: &mut ChannelContext<'_, impl EventListener>) {
    context.model.tracked_tag_count += 1;
    if context.model.tracked_tag_count.is_multiple_of(LIMIT_CHECK_INTERVAL) {
        enforce_tag_limit(context);
    }
}

/// Drops the tags of the current channel if all channels together exceed the limit. The channel that triggers the
/// check is most likely the one that is growing.
#[cold]
fn enforce_tag_limit(context: &mut ChannelContext<'_, impl EventListener>) {
    let channels = context.model.channels.values();
    let tag_count: usize =
        channels.map(|channel| channel.deliveries.outstanding.len() + channel.confirms.unconfirmed.len()).sum();
    if tag_count > Limit::UnsettledTags.get_value() {
        reset_delivery_tags(context);
        let channel = context.get_channel_mut();
        channel.confirms.clear_unconfirmed();
        channel.has_overflowed = true;
        context.report_limit(Limit::UnsettledTags);
    }
}

/// Drops everything that is known about the channel's delivery tags. The channel then counts as midstream.
#[cold]
pub fn reset_delivery_tags(context: &mut ChannelContext<'_, impl EventListener>) {
    reset_unacked_counts(context);
    let channel = context.get_channel_mut();
    channel.deliveries = DeliveryTracker::default();
    channel.opened = None;
}

/// Removes the channel's outstanding deliveries from the unacked counts of their consumers and queues.
pub fn reset_unacked_counts(context: &mut ChannelContext<'_, impl EventListener>) {
    let model = &mut *context.model;
    for &consumer_id in &model.channels[context.channel_id].consumers {
        let consumer = &mut model.consumers[consumer_id];
        consumer.set_unacked_count(0, model.topology.get_queue_mut(consumer.queue));
    }
}

/// Drops the outstanding deliveries of `consumer_id`, which turn out to have needed no ack.
pub fn drop_consumer_tags(context: &mut ChannelContext<'_, impl EventListener>, consumer_id: ConsumerId) {
    let model = &mut *context.model;
    let outstanding = &mut model.channels[context.channel_id].deliveries.outstanding;
    let deliveries = outstanding.iter().filter(|delivery| delivery.consumer == consumer_id);
    for tag in deliveries.map(|delivery| delivery.tag).collect::<Vec<_>>() {
        outstanding.remove_first_in(&mut (tag..=tag));
    }
    let consumer = &mut model.consumers[consumer_id];
    consumer.set_unacked_count(0, model.topology.get_queue_mut(consumer.queue));
    consumer.stats.peak_unacked = 0;
}
