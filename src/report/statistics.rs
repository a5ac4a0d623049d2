//! The message counts and latency percentiles that queue, consumer and publisher entries share.

use serde::Serialize;

use super::units::to_seconds;
use crate::model::{DeliveryStats, LatencyHistogram, MessageVolume};

/// Latency percentiles in seconds. They are exact for up to 256 samples, and within 1% for more.
#[derive(Clone, Copy, Serialize, schemars::JsonSchema)]
pub struct Percentiles {
    /// The number of samples.
    pub count: u64,
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
    /// This is present only if the limit on pending messages has dropped durations. As few as one in this many were
    /// measured, so the percentiles are estimates and `max` is a lower bound. It is 1 if the share is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampled: Option<u32>,
    /// This is present only if this many samples are of identical messages in a queue that is older than the capture.
    /// They were matched by their order, which assumes that the queue held no identical message at the start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ambiguous: Option<u64>,
}

impl Percentiles {
    /// Returns `None` if `histogram` has no samples.
    pub(super) fn from_histogram(histogram: &LatencyHistogram) -> Option<Self> {
        Some(Self {
            count: histogram.get_count(),
            p50: to_seconds(histogram.get_quantile(0.5)?),
            p99: to_seconds(histogram.get_quantile(0.99)?),
            max: to_seconds(histogram.get_max()?),
            sampled: histogram.get_incompleteness().map(|incompleteness| incompleteness.max_weight.max(1)),
            ambiguous: None,
        })
    }
}

/// The count, size and rate of a set of messages.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "Traffic")]
pub struct TrafficEntry {
    pub messages: u64,
    /// The total size of the message bodies.
    pub bytes: u64,
    /// The size of the largest message body.
    pub largest: u64,
    /// Messages per second between the first and the last message. It is null if they are less than 1 s apart.
    pub rate: Option<f64>,
}

impl From<&MessageVolume> for TrafficEntry {
    fn from(volume: &MessageVolume) -> Self {
        // The rate is rounded to three decimal places.
        let rate = volume.get_rate().map(|rate| (rate * 1000.0).round() / 1000.0);
        Self { messages: volume.message_count, bytes: volume.total_bytes, largest: volume.max_size_bytes, rate }
    }
}

/// The delivery statistics of a consumer or a queue.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "Deliveries")]
pub struct DeliveriesEntry {
    #[serde(flatten)]
    pub traffic: TrafficEntry,
    pub redelivered: u64,
    pub acked: u64,
    pub requeued: u64,
    pub rejected: u64,
    /// The number of deliveries that were still unsettled when their channel closed.
    pub abandoned: u64,
    pub peak_unacked: u32,
    /// The time from publish to first delivery.
    pub wait: Option<Percentiles>,
    /// The time from delivery to ack, nack or reject.
    pub ack_time: Option<Percentiles>,
    /// The delay that was requested for messages that passed through a delayed exchange or a delay queue.
    #[serde(rename = "delay_asked")]
    pub requested_delay: Option<Percentiles>,
    /// The delay that was measured for messages that passed through a delayed exchange or a delay queue.
    #[serde(rename = "delay_seen")]
    pub observed_delay: Option<Percentiles>,
}

impl From<&DeliveryStats> for DeliveriesEntry {
    fn from(stats: &DeliveryStats) -> Self {
        Self {
            traffic: TrafficEntry::from(&stats.volume),
            redelivered: stats.redelivered,
            acked: stats.acked,
            requeued: stats.requeued,
            rejected: stats.rejected,
            abandoned: stats.abandoned,
            peak_unacked: stats.peak_unacked,
            wait: Percentiles::from_histogram(&stats.queue_wait).map(|wait| Percentiles {
                ambiguous: Some(stats.ambiguous_wait_count).filter(|&count| count > 0),
                ..wait
            }),
            ack_time: Percentiles::from_histogram(&stats.ack_time),
            requested_delay: Percentiles::from_histogram(&stats.requested_delay),
            observed_delay: Percentiles::from_histogram(&stats.observed_delay),
        }
    }
}
