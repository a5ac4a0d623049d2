//! Counters and latency distributions whose memory does not grow with the length of the capture.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;

use super::message::Message;
use super::settlement::SettlementOutcome;
use super::trace::{DeliveryMatch, Sampling};
use crate::base::{Nanos, Timestamp};
use crate::wire::v10::Performative;
use crate::wire::v091::METHODS;
use crate::wire::{FrameKind, FrameType};

/// A distribution of durations with microsecond resolution.
///
/// Quantiles are exact for up to 256 samples, and within one percent for more. The count and the maximum are exact.
#[derive(Clone, Default)]
pub struct LatencyHistogram {
    /// The samples in microseconds. This is empty once `histogram` exists.
    samples: Vec<u64>,
    histogram: Option<Box<Histogram<u32>>>,
    max_micros: u64,
    /// This is `None` while the distribution has every duration that the capture contains.
    incompleteness: Option<Box<Incompleteness>>,
    /// The part of the distribution that is in the window of `--since`, if that is not all of it.
    window_part: Option<Box<Self>>,
}

/// How `Limit::PendingMessages` has affected a distribution.
#[derive(Clone, Copy, Default)]
pub struct Incompleteness {
    /// The largest number of durations that one sample represents, or 0 if each represents only itself.
    pub max_weight: u32,
    /// The sum of the weights beyond the first of each sample.
    excess_weight: u64,
}

impl LatencyHistogram {
    const MAX_EXACT_SAMPLES: usize = 256;
    const SIGNIFICANT_DIGITS: u8 = 2;

    #[inline]
    pub fn record(&mut self, duration: impl Into<Nanos>) {
        let micros = duration.into().get() / 1_000;
        self.record_micros(micros);
        if let Some(window_part) = &mut self.window_part {
            window_part.record_micros(micros);
        }
    }

    #[inline]
    fn record_micros(&mut self, micros: u64) {
        self.max_micros = self.max_micros.max(micros);
        // The histogram resizes itself to fit any duration that a capture can span, so recording does not fail.
        match &mut self.histogram {
            Some(histogram) => _ = histogram.record(micros),
            None if self.samples.len() < Self::MAX_EXACT_SAMPLES => self.samples.push(micros),
            None => _ = self.get_or_create_histogram().record(micros),
        }
    }

    /// Records a duration that represents `weight` durations, since the others were not in a sample.
    #[inline]
    pub fn record_weighted(&mut self, duration: Nanos, weight: u32) {
        self.record(duration);
        if weight > 1 {
            self.add_excess_weight(duration, weight);
        }
    }

    #[cold]
    fn add_excess_weight(&mut self, duration: Nanos, weight: u32) {
        _ = self.get_or_create_histogram().record_n(duration.get() / 1_000, weight - 1);
        self.add_incompleteness(Incompleteness { max_weight: weight, excess_weight: u64::from(weight - 1) });
        if let Some(window_part) = &mut self.window_part {
            window_part.add_excess_weight(duration, weight);
        }
    }

    /// Records that a duration is missing from the distribution because of a limit.
    pub fn mark_incomplete(&mut self) {
        self.add_incompleteness(Incompleteness::default());
        if let Some(window_part) = &mut self.window_part {
            window_part.mark_incomplete();
        }
    }

    fn add_incompleteness(&mut self, other: Incompleteness) {
        let incompleteness = self.incompleteness.get_or_insert_default();
        incompleteness.max_weight = incompleteness.max_weight.max(other.max_weight);
        incompleteness.excess_weight += other.excess_weight;
    }

    /// Returns `None` if no limit has affected the distribution.
    pub fn get_incompleteness(&self) -> Option<Incompleteness> {
        self.incompleteness.as_deref().copied()
    }

    /// Returns the histogram, and moves `samples` into it on the first call.
    #[cold]
    fn get_or_create_histogram(&mut self) -> &mut Histogram<u32> {
        self.histogram.get_or_insert_with(|| {
            let mut histogram = Histogram::new(Self::SIGNIFICANT_DIGITS).expect("SIGNIFICANT_DIGITS must be at most 5");
            for micros in std::mem::take(&mut self.samples) {
                _ = histogram.record(micros);
            }
            Box::new(histogram)
        })
    }

    pub fn merge(&mut self, other: &Self) {
        if other.window_part.is_some() && self.window_part.is_none() {
            self.window_part = Some(Box::new(self.clone()));
        }
        if let Some(window_part) = &mut self.window_part {
            window_part.merge(other.window_part.as_deref().unwrap_or(other));
        }
        for &micros in &other.samples {
            self.record_micros(micros);
        }
        if let Some(histogram) = &other.histogram {
            _ = self.get_or_create_histogram().add(&**histogram);
            self.max_micros = self.max_micros.max(other.max_micros);
        }
        if let Some(incompleteness) = other.get_incompleteness() {
            self.add_incompleteness(incompleteness);
        }
    }

    fn start_window(&mut self) {
        if self.get_count() > 0 || self.incompleteness.is_some() {
            self.window_part = Some(Box::default());
        }
    }

    fn restrict_to_window(&mut self) {
        if let Some(window_part) = self.window_part.take() {
            *self = *window_part;
        }
    }

    /// Returns the number of durations that were measured.
    pub fn get_count(&self) -> u64 {
        let total_weight = self.histogram.as_ref().map_or(self.samples.len() as u64, |histogram| histogram.len());
        total_weight - self.get_incompleteness().map_or(0, |incompleteness| incompleteness.excess_weight)
    }

    /// Returns the nearest-rank value at `quantile`, which is between 0 and 1, or `None` if there are no samples.
    pub fn get_quantile(&self, quantile: f64) -> Option<Duration> {
        let micros = match &self.histogram {
            Some(histogram) => histogram.value_at_quantile(quantile).min(self.max_micros),
            None if self.samples.is_empty() => return None,
            None => {
                let rank = (quantile * self.samples.len() as f64).ceil() as usize;
                let mut samples = self.samples.clone();
                let (_, selected, _) = samples.select_nth_unstable(rank.saturating_sub(1));
                *selected
            }
        };
        Some(Duration::from_micros(micros))
    }

    pub fn get_max(&self) -> Option<Duration> {
        (self.get_count() > 0).then(|| Duration::from_micros(self.max_micros))
    }
}

/// The count, the body sizes and the time range of a set of messages.
#[derive(Clone, Copy, Default)]
pub struct MessageVolume {
    pub message_count: u64,
    pub total_bytes: u64,
    pub max_size_bytes: u64,
    pub first_time: Timestamp,
    pub last_time: Timestamp,
}

impl MessageVolume {
    #[inline]
    pub fn record(&mut self, size_bytes: u64, time: Timestamp) {
        self.merge(&Self {
            message_count: 1,
            total_bytes: size_bytes,
            max_size_bytes: size_bytes,
            first_time: time,
            last_time: time,
        });
    }

    #[inline]
    pub fn merge(&mut self, other: &Self) {
        if other.message_count > 0 {
            self.first_time =
                if self.message_count == 0 { other.first_time } else { self.first_time.min(other.first_time) };
            self.last_time = self.last_time.max(other.last_time);
            self.message_count += other.message_count;
            self.total_bytes = self.total_bytes.saturating_add(other.total_bytes);
            self.max_size_bytes = self.max_size_bytes.max(other.max_size_bytes);
        }
    }

    /// Restarts the values that [`EarlierCounts`] cannot restore.
    fn start_window(&mut self, time: Timestamp) {
        self.max_size_bytes = 0;
        self.first_time = time;
    }

    /// Returns the messages per second between the first and the last message, or `None` if they span less than 1 s.
    pub fn get_rate(&self) -> Option<f64> {
        let seconds = self.last_time.duration_since(self.first_time).as_secs_f64();
        (seconds >= 1.0).then(|| (self.message_count - 1) as f64 / seconds)
    }
}

/// The values that some counters had at the start of the window of `--since`, if they existed then.
#[derive(Clone, Default)]
pub struct EarlierCounts<const COUNT: usize>(Option<Box<[u64; COUNT]>>);

impl<const COUNT: usize> EarlierCounts<COUNT> {
    fn from_counters(counters: [&mut u64; COUNT]) -> Self {
        Self(Some(Box::new(counters.map(|counter| *counter))))
    }

    fn merge(&mut self, other: &Self) {
        if let Some(other_counts) = other.0.as_deref() {
            let counts = self.0.get_or_insert_with(|| Box::new([0; COUNT]));
            counts.iter_mut().zip(other_counts).for_each(|(count, other_count)| *count += other_count);
        }
    }

    fn subtract_from(self, counters: [&mut u64; COUNT]) {
        for (counter, &count) in counters.into_iter().zip(self.0.as_deref().into_iter().flatten()) {
            *counter = counter.saturating_sub(count);
        }
    }
}

/// The outcomes and latencies of the deliveries to one consumer, or to several consumers after [`Self::merge`].
#[derive(Clone, Default)]
pub struct DeliveryStats {
    pub volume: MessageVolume,
    pub redelivered: u64,
    pub acked: u64,
    pub requeued: u64,
    pub rejected: u64,
    /// The number of deliveries that the broker requeued without a settlement, usually because their channel ended.
    pub abandoned: u64,
    pub peak_unacked: u32,
    /// The time from the publish to the first delivery.
    pub queue_wait: LatencyHistogram,
    /// The number of samples in `queue_wait` that may be too short; see `DeliveryMatch::is_wait_ambiguous`.
    pub ambiguous_wait_count: u64,
    /// The time from the delivery to its settlement.
    pub ack_time: LatencyHistogram,
    /// The `x-delay` or the time to live of messages that were delayed on purpose.
    pub requested_delay: LatencyHistogram,
    /// The actual delay of the messages in `requested_delay`.
    pub observed_delay: LatencyHistogram,
    pub earlier_counts: EarlierCounts<7>,
}

impl DeliveryStats {
    #[inline]
    pub(super) fn record_delivery(&mut self, message: &Message, time: Timestamp, delivery_match: &DeliveryMatch) {
        self.volume.record(message.metadata.size_bytes, time);
        self.redelivered += u64::from(message.metadata.is_redelivered);
        if delivery_match.sampling == Sampling::Missed {
            let histogram =
                if message.metadata.delay.is_some() { &mut self.observed_delay } else { &mut self.queue_wait };
            histogram.mark_incomplete();
        }
        let weight = delivery_match.sampling.get_weight();
        if let Some(queue_wait) = delivery_match.queue_wait {
            self.queue_wait.record_weighted(queue_wait, weight);
            self.ambiguous_wait_count += u64::from(delivery_match.is_wait_ambiguous);
        }
        if let Some(delay) = delivery_match.delay {
            self.requested_delay.record_weighted(delay.requested, weight);
            self.observed_delay.record_weighted(delay.observed, weight);
        }
    }

    /// Counts a settlement. `ack_time` is `None` if the delivery may have been settled earlier, in a gap.
    #[inline]
    pub(super) fn record_settlement(&mut self, outcome: SettlementOutcome, ack_time: Option<Nanos>) {
        match outcome {
            SettlementOutcome::Acked => self.acked += 1,
            SettlementOutcome::Requeued => self.requeued += 1,
            SettlementOutcome::Rejected => self.rejected += 1,
        }
        if let Some(ack_time) = ack_time {
            self.ack_time.record(ack_time);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.volume.merge(&other.volume);
        self.redelivered += other.redelivered;
        self.acked += other.acked;
        self.requeued += other.requeued;
        self.rejected += other.rejected;
        self.abandoned += other.abandoned;
        self.peak_unacked = self.peak_unacked.max(other.peak_unacked);
        self.queue_wait.merge(&other.queue_wait);
        self.ambiguous_wait_count += other.ambiguous_wait_count;
        self.ack_time.merge(&other.ack_time);
        self.requested_delay.merge(&other.requested_delay);
        self.observed_delay.merge(&other.observed_delay);
        self.earlier_counts.merge(&other.earlier_counts);
    }

    pub(super) fn start_window(&mut self, time: Timestamp) {
        self.earlier_counts = EarlierCounts::from_counters(self.list_counters());
        self.volume.start_window(time);
        self.peak_unacked = 0;
        self.list_histograms().into_iter().for_each(LatencyHistogram::start_window);
    }

    pub(super) fn restrict_to_window(&mut self) {
        std::mem::take(&mut self.earlier_counts).subtract_from(self.list_counters());
        self.list_histograms().into_iter().for_each(LatencyHistogram::restrict_to_window);
    }

    fn list_counters(&mut self) -> [&mut u64; 7] {
        let Self { volume, redelivered, acked, requeued, rejected, abandoned, .. } = self;
        [&mut volume.message_count, &mut volume.total_bytes, redelivered, acked, requeued, rejected, abandoned]
    }

    fn list_histograms(&mut self) -> [&mut LatencyHistogram; 4] {
        [&mut self.queue_wait, &mut self.ack_time, &mut self.requested_delay, &mut self.observed_delay]
    }
}

/// The outcomes and latencies of the publishes of one publisher.
#[derive(Clone, Default)]
pub struct PublishStats {
    pub volume: MessageVolume,
    pub confirmed: u64,
    pub nacked: u64,
    pub returned: u64,
    /// Whether any message had the `expiration` property.
    pub sets_expiration: bool,
    /// The time from the publish to the broker's confirm or nack.
    pub confirm_time: LatencyHistogram,
    /// The lower bounds of that time on channels whose confirm numbers are inferred.
    pub inferred_confirm_time: LatencyHistogram,
    /// The time from an RPC request to the delivery of its reply.
    pub round_trip: LatencyHistogram,
    pub earlier_counts: EarlierCounts<5>,
}

impl PublishStats {
    pub fn merge(&mut self, other: &Self) {
        self.volume.merge(&other.volume);
        self.confirmed += other.confirmed;
        self.nacked += other.nacked;
        self.returned += other.returned;
        self.sets_expiration |= other.sets_expiration;
        self.confirm_time.merge(&other.confirm_time);
        self.inferred_confirm_time.merge(&other.inferred_confirm_time);
        self.round_trip.merge(&other.round_trip);
        self.earlier_counts.merge(&other.earlier_counts);
    }

    pub(super) fn start_window(&mut self, time: Timestamp) {
        self.earlier_counts = EarlierCounts::from_counters(self.list_counters());
        self.volume.start_window(time);
        self.confirm_time.start_window();
        self.round_trip.start_window();
    }

    pub(super) fn restrict_to_window(&mut self) {
        std::mem::take(&mut self.earlier_counts).subtract_from(self.list_counters());
        self.confirm_time.restrict_to_window();
        self.round_trip.restrict_to_window();
    }

    fn list_counters(&mut self) -> [&mut u64; 5] {
        let Self { volume, confirmed, nacked, returned, .. } = self;
        [&mut volume.message_count, &mut volume.total_bytes, confirmed, nacked, returned]
    }
}

/// The traffic of a channel, or the sum of several.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, schemars::JsonSchema)]
#[schemars(rename = "Totals")]
pub struct MessageTotals {
    pub published: u64,
    pub confirmed: u64,
    pub delivered: u64,
    pub settled: u64,
}

impl MessageTotals {
    /// Returns the number of messages in both directions.
    pub fn get_message_count(&self) -> u64 {
        self.published + self.delivered
    }
}

impl std::ops::AddAssign for MessageTotals {
    fn add_assign(&mut self, other: Self) {
        self.published += other.published;
        self.confirmed += other.confirmed;
        self.delivered += other.delivered;
        self.settled += other.settled;
    }
}

/// The number of frames of each type and of each method.
pub struct FrameCounts {
    by_type: [u64; FrameType::ALL.len()],
    /// This is indexed by `MethodId`. With 256 entries, a `u8` index needs no bounds check.
    by_method: [u64; 256],
    /// This is indexed by the descriptor code of the performative.
    by_performative: [u64; 256],
}

impl Default for FrameCounts {
    fn default() -> Self {
        Self { by_type: Default::default(), by_method: [0; 256], by_performative: [0; 256] }
    }
}

impl FrameCounts {
    #[inline(always)]
    pub(super) fn record_frame(&mut self, kind: FrameKind) {
        self.by_type[kind.get_frame_type() as usize] += 1;
        match kind {
            FrameKind::Method(method_id) => self.by_method[method_id as usize] += 1,
            FrameKind::Performative(spec) => self.by_performative[usize::from(spec.code)] += 1,
            _ => {}
        }
    }

    pub fn get_count(&self, frame_type: FrameType) -> u64 {
        self.by_type[frame_type as usize]
    }

    pub fn get_total(&self) -> u64 {
        self.by_type.iter().sum()
    }

    /// Returns the frame count of each method and performative that occurred, by name.
    pub fn get_method_counts(&self) -> BTreeMap<&'static str, u64> {
        let v091 = METHODS.iter().map(|method| method.name).zip(self.by_method.iter().copied());
        let v10 = Performative::ALL.iter().map(|spec| (spec.name, self.by_performative[usize::from(spec.code)]));
        v091.chain(v10).filter(|(_, count)| *count > 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_histogram(samples_millis: impl Iterator<Item = u64>) -> LatencyHistogram {
        let mut histogram = LatencyHistogram::default();
        for millis in samples_millis {
            histogram.record(Duration::from_millis(millis));
        }
        histogram
    }

    #[test]
    fn quantiles_are_exact_for_few_samples_and_within_one_percent_for_many() {
        let mut histogram = create_histogram(1..=100);
        assert_eq!(histogram.get_quantile(0.5), Some(Duration::from_millis(50)));
        assert_eq!(histogram.get_quantile(0.99), Some(Duration::from_millis(99)));

        histogram.merge(&create_histogram(101..=10_000));
        assert_eq!(histogram.get_count(), 10_000);
        assert_eq!(histogram.get_max(), Some(Duration::from_secs(10)));
        assert!(histogram.get_quantile(0.5).unwrap().as_millis().abs_diff(5_000) <= 50);
        assert_eq!(LatencyHistogram::default().get_quantile(0.5), None);
    }
}
