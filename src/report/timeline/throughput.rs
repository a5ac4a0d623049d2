//! Aggregates message counts, unacked deliveries and latencies for the charts of the HTML report and the UI.

use std::time::Duration;

use slotmap::SecondaryMap;

use super::series::{Bucket, TimeSeries};
use crate::model::{Consumer, ConsumerId, EventKind, Model, ModelEvent, SettlementOutcome};

/// The mean and maximum of the latencies whose closing event falls within a bucket.
#[derive(Clone, Copy, Debug, Default)]
pub struct LatencySummary {
    count: u64,
    sum_micros: u64,
    max_micros: u64,
}

impl LatencySummary {
    #[inline]
    fn from_sample(latency: Duration) -> Self {
        let micros = latency.as_micros().try_into().unwrap_or(u64::MAX);
        Self { count: 1, sum_micros: micros, max_micros: micros }
    }

    #[inline]
    fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.sum_micros = self.sum_micros.saturating_add(other.sum_micros);
        self.max_micros = self.max_micros.max(other.max_micros);
    }

    /// Returns the mean latency, or `None` if there are no samples.
    pub fn get_mean(&self) -> Option<Duration> {
        self.sum_micros.checked_div(self.count).map(Duration::from_micros)
    }

    /// Returns the maximum latency, or `None` if there are no samples.
    pub fn get_max(&self) -> Option<Duration> {
        (self.count > 0).then(|| Duration::from_micros(self.max_micros))
    }
}

/// The message statistics of one bucket.
///
/// The series of a queue contains no publishes or confirms, because a publish is addressed to an exchange.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessageCounts {
    pub published: u64,
    pub delivered: u64,
    pub redelivered: u64,
    pub settled: u64,
    pub acked: u64,
    /// The highest number of unacked deliveries within the bucket.
    pub peak_unacked: u64,
    /// The number of unacked deliveries at the end of the bucket.
    pub unacked: u64,
    /// The time from publish to confirm.
    pub confirm_time: LatencySummary,
    /// The time from publish to delivery.
    pub wait_time: LatencySummary,
    /// The time from delivery to settlement.
    pub ack_time: LatencySummary,
}

impl MessageCounts {
    /// Returns a copy in which both the peak and the final number of unacked deliveries are `unacked`.
    #[inline]
    pub(super) fn with_unacked(self, unacked: u64) -> Self {
        Self { peak_unacked: unacked, unacked, ..self }
    }
}

impl Bucket for MessageCounts {
    #[inline]
    fn merge(&mut self, later: &Self) {
        self.published += later.published;
        self.delivered += later.delivered;
        self.redelivered += later.redelivered;
        self.settled += later.settled;
        self.acked += later.acked;
        self.peak_unacked = self.peak_unacked.max(later.peak_unacked);
        self.unacked = later.unacked;
        self.confirm_time.merge(&later.confirm_time);
        self.wait_time.merge(&later.wait_time);
        self.ack_time.merge(&later.ack_time);
    }

    fn get_idle_successor(&self) -> Self {
        Self::default().with_unacked(self.unacked)
    }
}

/// Converts model events into a series of [`MessageCounts`] that covers all connections.
#[derive(Default)]
pub struct ThroughputMeter {
    pub series: TimeSeries<MessageCounts>,
    /// The totals since the start of the capture, including buckets that `series` has dropped.
    pub total: MessageCounts,
    /// Each consumer's contribution to `total.unacked`, which allows that sum to be updated incrementally.
    unacked_by_consumer: SecondaryMap<ConsumerId, u64>,
}

impl ThroughputMeter {
    pub fn new(series: TimeSeries<MessageCounts>) -> Self {
        Self { series, ..Self::default() }
    }

    /// Adds `event` to the series. If it concerns a consumer, returns that consumer and the counts that were added.
    #[inline]
    pub fn record_event(&mut self, model: &Model, event: &ModelEvent<'_>) -> Option<(ConsumerId, MessageCounts)> {
        let packet_ref = event.packet_ref;
        let mut counts = MessageCounts::default();
        let mut total_unacked = self.total.unacked;
        let consumer_id = match event.kind {
            EventKind::Published { .. } => {
                counts.published = 1;
                None
            }
            EventKind::Confirmed { publish, .. } => {
                counts.confirm_time = LatencySummary::from_sample(packet_ref.duration_since(publish.packet_ref));
                None
            }
            EventKind::Delivered { message, delivery, delivery_match, .. } => {
                counts.delivered = 1;
                counts.redelivered = message.metadata.is_redelivered.into();
                if let Some(queue_wait) = delivery_match.queue_wait {
                    counts.wait_time = LatencySummary::from_sample(queue_wait.to_duration());
                }
                Some(delivery.consumer)
            }
            EventKind::Settled { delivery, settlement } => {
                counts.settled = 1;
                counts.acked = (settlement.outcome == SettlementOutcome::Acked).into();
                counts.ack_time = LatencySummary::from_sample(packet_ref.duration_since(delivery.packet_ref));
                Some(delivery.consumer)
            }
            EventKind::Abandoned(delivery) => Some(delivery.consumer),
            // A capture gap changes the unacked counts without emitting an event, so every tick recomputes them.
            EventKind::Tick => {
                total_unacked = self.recount_unacked(model);
                None
            }
            _ => return None,
        };
        if let Some(consumer_id) = consumer_id
            && let Some(consumer) = model.consumers.get(consumer_id)
        {
            let current_count = count_unacked(consumer);
            let previous_count = self.unacked_by_consumer.insert(consumer_id, current_count).unwrap_or(0);
            total_unacked = total_unacked + current_count - previous_count;
        }
        let counts = counts.with_unacked(total_unacked);
        if model.window.is_before(packet_ref.time) {
            self.total.unacked = total_unacked;
            return None;
        }
        self.series.get_bucket_mut(packet_ref.time.duration_since(model.get_window_start_time())).merge(&counts);
        self.total.merge(&counts);
        Some((consumer_id?, counts))
    }

    /// Rebuilds `unacked_by_consumer` from `model` and returns its sum.
    fn recount_unacked(&mut self, model: &Model) -> u64 {
        self.unacked_by_consumer.clear();
        self.unacked_by_consumer.extend(model.consumers.iter().map(|(id, consumer)| (id, count_unacked(consumer))));
        self.unacked_by_consumer.values().sum()
    }
}

/// Returns the number of unacked deliveries of `consumer`, or 0 unless it is known to use manual acks.
fn count_unacked(consumer: &Consumer) -> u64 {
    if consumer.needs_ack == Some(true) { consumer.unacked_count.into() } else { 0 }
}
