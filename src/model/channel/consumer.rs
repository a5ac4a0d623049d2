//! The receiver of deliveries: a subscription, a receiving link, or a channel's `basic.get` requests to one queue.

use std::time::Duration;

use super::plateau::PlateauDetector;
use crate::base::{Name, Nanos, PacketRef, Side};
use crate::model::facts::{Fact, FactSource, FactSources};
use crate::model::ids::{ChannelId, ChannelRef, QueueId};
use crate::model::settlement::{Delivery, Settlement};
use crate::model::stats::DeliveryStats;
use crate::model::topology::{Arguments, Queue};

/// A consumer is inferred to use automatic acks after this many deliveries without a settlement on its channel.
const MIN_AUTO_ACK_DELIVERIES: u64 = 100;
/// Those deliveries must span this time, which exceeds the usual interval of a consumer that acks in batches.
const MIN_AUTO_ACK_DURATION: Duration = Duration::from_secs(30);

/// The settings and delivery statistics of one consumer.
#[derive(Default)]
pub struct Consumer {
    pub channel: ChannelId,
    pub channel_ref: ChannelRef,
    /// The consumer tag, or in AMQP 1.0 the link name.
    pub tag: Name,
    pub queue: Option<QueueId>,
    /// Whether the consumer represents `basic.get` requests.
    pub is_polling: bool,
    /// This is `None` if the subscription is not in the capture and the consumer has not settled a delivery yet.
    pub needs_ack: Option<bool>,
    /// The prefetch count, or in AMQP 1.0 the largest link credit so far. Zero means no limit, and `None` unknown.
    pub prefetch: Option<u32>,
    /// The time within which a delivery must be acked, which only the broker's state has.
    pub timeout: Option<Nanos>,
    /// The sources of `queue`, `needs_ack`, `prefetch` and `timeout`. An inferred ack mode or prefetch count is not
    /// stored in its field, so that no verdict or snapshot rests on it.
    pub sources: FactSources,
    pub is_exclusive: bool,
    pub arguments: Arguments,
    /// The request that created the consumer, if it is in the capture.
    pub started: Option<PacketRef>,
    /// The packet that ended the consumer, and the side that cancelled it. The side is `None` if the consumer ended
    /// with its channel or with a link error, or if the initiator is unknown.
    pub stopped: Option<(PacketRef, Option<Side>)>,
    /// The number of outstanding deliveries, excluding unverified ones.
    pub unacked_count: u32,
    pub last_delivery: Option<PacketRef>,
    pub last_settlement: Option<PacketRef>,
    pub highest_settled_tag: u64,
    /// Whether a settlement has covered several tags, or followed that of a later delivery.
    pub has_unordered_settlement: bool,
    /// This is updated only while `prefetch` is unknown.
    pub plateau: PlateauDetector,
    /// Whether the consumer deliberately leaves messages unacked until their scheduled time.
    pub holds_scheduled_messages: bool,
    pub stats: DeliveryStats,
    /// Whether so many deliveries went unsettled while `needs_ack` was unknown that its tags are no longer tracked.
    pub(crate) is_presumed_auto_ack: bool,
    /// The part of the queue's unacked count that this consumer contributes.
    pub(crate) queue_unacked_share: u32,
}

impl Consumer {
    /// Returns whether the broker may send no further delivery until the consumer settles one.
    pub fn is_at_prefetch_limit(&self) -> bool {
        self.prefetch.is_some_and(|prefetch| prefetch > 0 && self.unacked_count >= prefetch)
    }

    /// Returns whether the consumer uses manual acks, including an inferred mode.
    pub fn get_reported_ack_mode(&self) -> Option<bool> {
        self.needs_ack.or(self.sources.is_inferred(Fact::AckMode).then_some(false))
    }

    /// Returns the prefetch count, including an inferred one.
    pub fn get_reported_prefetch(&self) -> Option<u32> {
        self.prefetch.or(self.plateau.get_limit())
    }

    /// Sets `unacked_count`. The peak and the counts of `queue` include it only if the deliveries are known to need acks.
    #[inline]
    pub(crate) fn set_unacked_count(&mut self, count: u32, queue: Option<&mut Queue>) {
        let previous_count = std::mem::replace(&mut self.unacked_count, count);
        // The previous count matters at the first settlement, which has only just shown the ack mode.
        let (peak, share) = if self.needs_ack == Some(true) { (count.max(previous_count), count) } else { (0, 0) };
        if let Some(queue) = queue {
            for _ in self.queue_unacked_share..peak {
                queue.add_unacked();
            }
            queue.remove_unacked(peak.max(self.queue_unacked_share) - share);
            self.queue_unacked_share = share;
        }
        if peak > self.stats.peak_unacked {
            self.stats.peak_unacked = peak;
            self.verify_reported_prefetch();
        }
    }

    /// Returns whether the subscription's settings are not all known.
    #[inline]
    pub(crate) fn has_unknown_settings(&self) -> bool {
        self.prefetch.is_none() && self.needs_ack != Some(false) && !self.is_polling
    }

    /// Updates the inferred ack mode and prefetch count after a delivery in `packet_ref`. `may_have_waited` is as in
    /// [`PlateauDetector::record_delivery`].
    pub(crate) fn infer_settings(
        &mut self,
        packet_ref: PacketRef,
        has_channel_settled: bool,
        may_have_waited: impl FnOnce(Duration) -> bool,
    ) {
        let select_source = |is_inferred| if is_inferred { FactSource::Inferred } else { FactSource::Wire };
        self.plateau.record_delivery(self.unacked_count, packet_ref, self.last_settlement, may_have_waited);
        self.sources.set(Fact::Prefetch, select_source(self.plateau.get_limit().is_some()));
        if self.needs_ack.is_none() {
            let volume = &self.stats.volume;
            let is_auto_ack = !has_channel_settled
                && volume.message_count >= MIN_AUTO_ACK_DELIVERIES
                && volume.last_time.duration_since(volume.first_time) >= MIN_AUTO_ACK_DURATION;
            self.sources.set(Fact::AckMode, select_source(is_auto_ack));
        }
    }

    /// Discards the settings from the broker's state if more deliveries are unacked than they allow.
    fn verify_reported_prefetch(&mut self) {
        if self.sources.get(Fact::Prefetch) == FactSource::BrokerState
            && self.prefetch.is_some_and(|prefetch| prefetch > 0 && self.unacked_count > prefetch)
        {
            self.prefetch = None;
            self.needs_ack = self.last_settlement.and(self.needs_ack);
            self.sources.set(Fact::Prefetch, FactSource::Wire);
            self.sources.set(Fact::AckMode, FactSource::Wire);
        }
    }

    /// Returns whether the consumer is known only from the broker's state.
    pub fn is_unobserved(&self) -> bool {
        self.sources.get(Fact::Queue) == FactSource::BrokerState
            && self.last_delivery.is_none()
            && self.stopped.is_none()
    }

    /// Counts a settlement that takes effect in `packet_ref`, which in a transaction is the commit. `is_verified`
    /// states whether `delivery` is known not to have been settled before.
    #[inline(always)]
    pub(crate) fn record_settlement(
        &mut self,
        delivery: &Delivery,
        settlement: &Settlement,
        packet_ref: PacketRef,
        is_verified: bool,
    ) {
        // A multiple ack also covers the tags of auto-ack consumers, so only the tag that it names proves the mode.
        let is_named = delivery.tag == settlement.tag;
        if is_named && self.needs_ack != Some(true) {
            self.needs_ack = Some(true);
            self.sources.set(Fact::AckMode, FactSource::Wire);
        }
        self.last_settlement = Some(packet_ref);
        self.has_unordered_settlement |= settlement.multiple || delivery.tag < self.highest_settled_tag;
        self.highest_settled_tag = self.highest_settled_tag.max(delivery.tag);
        let ack_time = (is_verified || is_named).then(|| packet_ref.nanos_since(delivery.packet_ref));
        self.stats.record_settlement(settlement.outcome, ack_time);
    }
}
