//! A time series with a bounded number of equally wide buckets.
//!
//! Bucket `n` covers the offsets from `n * step` to `(n + 1) * step`, measured from the start of the capture. When a
//! series runs out of buckets, adjacent pairs are merged and the step doubles. Series with the same initial step
//! therefore always have aligned bucket boundaries.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

/// The initial step of a default series: 2^20 ns, or about 1 ms.
const DEFAULT_MIN_STEP: Duration = Duration::from_nanos(1 << 20);
/// The capacity of a default series, which exceeds the number of buckets in any chart of the HTML report.
const DEFAULT_MAX_BUCKETS: usize = 512;

/// The aggregate of the samples within one step of a series.
pub trait Bucket: Copy + Default {
    /// Adds the samples of `later`, which must not precede `self` in time.
    fn merge(&mut self, later: &Self);

    /// Returns the value of the next bucket if it receives no samples. A bucket that holds a gauge carries it forward.
    fn get_idle_successor(&self) -> Self {
        Self::default()
    }
}

/// A sequence of buckets of type `B`, addressed by their offset from the start of the capture.
#[derive(Clone)]
pub struct TimeSeries<B> {
    step_nanos: u64,
    /// Once the step has reached this value, the oldest buckets are dropped instead of merged.
    max_step_nanos: u64,
    max_buckets: usize,
    /// The number of dropped buckets, which is also the absolute index of `buckets[0]`.
    dropped_bucket_count: u64,
    buckets: VecDeque<B>,
}

/// A copy of a series at a reduced resolution.
pub struct SeriesView<B> {
    pub step: Duration,
    pub buckets: Vec<B>,
}

/// The default series never drops a bucket, so it always covers the whole capture.
impl<B> Default for TimeSeries<B> {
    fn default() -> Self {
        Self::new(DEFAULT_MIN_STEP, Duration::MAX, DEFAULT_MAX_BUCKETS)
    }
}

impl<B> TimeSeries<B> {
    /// Creates a series whose step doubles from `min_step` until it reaches `max_step`. From then on, only the latest
    /// `max_buckets` buckets are retained.
    pub fn new(min_step: Duration, max_step: Duration, max_buckets: usize) -> Self {
        Self {
            step_nanos: to_nanos(min_step),
            max_step_nanos: to_nanos(max_step),
            max_buckets,
            dropped_bucket_count: 0,
            buckets: VecDeque::new(),
        }
    }

    /// Returns the offset at which the oldest retained bucket starts.
    pub fn get_start_offset(&self) -> Duration {
        Duration::from_nanos(self.dropped_bucket_count * self.step_nanos)
    }

    /// Returns the absolute index that follows the last bucket.
    fn get_end_index(&self) -> u64 {
        self.dropped_bucket_count + self.buckets.len() as u64
    }

    /// Returns the absolute end index that the series needs in order to contain `offset` at the current step.
    fn get_required_end_index(&self, offset: Duration) -> u64 {
        self.get_end_index().max(to_nanos(offset) / self.step_nanos + 1)
    }

    /// Returns the index of `offset` in `buckets`, or 0 if its bucket was dropped.
    fn get_bucket_index(&self, offset: Duration) -> usize {
        (to_nanos(offset) / self.step_nanos).saturating_sub(self.dropped_bucket_count) as usize
    }
}

impl<B: Bucket> TimeSeries<B> {
    /// Returns the bucket that contains `offset`, or the oldest retained bucket if that one was dropped.
    #[inline]
    pub(super) fn get_bucket_mut(&mut self, offset: Duration) -> &mut B {
        if to_nanos(offset) >= self.get_end_index().saturating_mul(self.step_nanos) {
            self.extend_to(offset);
        }
        let index = self.get_bucket_index(offset);
        &mut self.buckets[index]
    }

    /// Iterates over the buckets from the offset `start` to the offset `end`, inclusive.
    pub(super) fn iter_range_mut(&mut self, start: Duration, end: Duration) -> impl Iterator<Item = &mut B> {
        self.extend_to(end);
        self.buckets.range_mut(self.get_bucket_index(start.min(end))..=self.get_bucket_index(end))
    }

    /// Appends idle buckets until the series contains `offset`. Excess buckets are merged or dropped.
    fn extend_to(&mut self, offset: Duration) {
        let max_buckets = self.max_buckets as u64;
        while self.get_required_end_index(offset) > max_buckets && self.step_nanos < self.max_step_nanos {
            self.double_step();
        }
        let end_index = self.get_required_end_index(offset);
        let start_index = end_index.saturating_sub(max_buckets);
        let idle_bucket = self.get_idle_bucket();
        let expired_count = start_index.min(self.get_end_index()) - self.dropped_bucket_count;
        self.buckets.drain(..expired_count as usize);
        self.buckets.resize((end_index - start_index) as usize, idle_bucket);
        self.dropped_bucket_count = start_index;
    }

    fn double_step(&mut self) {
        let pairs = self.buckets.make_contiguous().chunks(2);
        self.buckets = pairs.map(|pair| merge_buckets(pair.iter().copied())).collect();
        self.step_nanos *= 2;
    }

    /// Returns the value of every bucket after the last one.
    fn get_idle_bucket(&self) -> B {
        self.buckets.back().map(B::get_idle_successor).unwrap_or_default()
    }

    /// Resamples the first `duration` of the capture to at most `max_buckets` buckets. The view has more than half that
    /// number unless `duration` is too short at the current step.
    pub fn build_view(&self, duration: Duration, max_buckets: usize) -> SeriesView<B> {
        let mut series = Self { max_buckets: max_buckets.clamp(1, self.max_buckets), ..self.clone() };
        series.extend_to(duration);
        SeriesView { step: Duration::from_nanos(series.step_nanos), buckets: series.buckets.into() }
    }

    /// Merges the buckets in the range `offsets`. Returns the result and the duration that it covers, which is at least
    /// one step.
    pub fn merge_range(&self, offsets: Range<Duration>) -> (B, Duration) {
        let start_index = self.get_bucket_index(offsets.start);
        // The upper bound limits the work for a range that extends far past the last bucket.
        let end_index = self.get_bucket_index(offsets.end).clamp(start_index + 1, start_index + 2 * self.max_buckets);
        let buckets = (start_index..end_index)
            .map(|index| self.buckets.get(index).copied().unwrap_or_else(|| self.get_idle_bucket()));
        let duration = Duration::from_nanos(self.step_nanos).saturating_mul((end_index - start_index) as u32);
        (merge_buckets(buckets), duration)
    }
}

/// Converts `duration` to nanoseconds, saturating at `u64::MAX`.
fn to_nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// Merges `buckets`, which must be in chronological order.
fn merge_buckets<B: Bucket>(buckets: impl Iterator<Item = B>) -> B {
    let mut merged = B::default();
    for bucket in buckets {
        merged.merge(&bucket);
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::timeline::MessageCounts;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn merging_buckets_preserves_counter_sums_and_gauge_values() {
        let mut series = TimeSeries::<MessageCounts>::default();
        for second in 0..10_000 {
            series.get_bucket_mut(SECOND * second).published += 1;
        }
        series.get_bucket_mut(SECOND * 10_000).unacked = 7;
        assert!(series.buckets.len() <= DEFAULT_MAX_BUCKETS);

        let view = series.build_view(SECOND * 20_000, 100);
        assert!((51..=100).contains(&view.buckets.len()));
        assert!(view.step * view.buckets.len() as u32 > SECOND * 20_000);
        assert_eq!(view.buckets.iter().map(|counts| counts.published).sum::<u64>(), 10_000);
        assert_eq!(view.buckets.last().unwrap().peak_unacked, 7);
    }

    #[test]
    fn constant_rate_is_unchanged_when_buckets_are_merged_or_dropped() {
        for (max_step, expected_start_seconds) in [(Duration::MAX, 0), (SECOND, 10_000 - 4096)] {
            let mut series = TimeSeries::<MessageCounts>::new(SECOND / 512, max_step, 4096);
            for sample_index in 0..100_000 {
                series.get_bucket_mut(SECOND / 10 * sample_index).acked += 1;
            }
            let (counts, duration) = series.merge_range(SECOND * 8000..SECOND * 9000);
            assert_eq!(counts.acked, 10_000);
            assert_eq!(duration, SECOND * 1000);
            assert_eq!(series.get_start_offset().as_secs(), expected_start_seconds);
        }
    }

    #[test]
    fn extreme_timestamp_jumps_do_not_exceed_the_bucket_limit() {
        for max_step in [Duration::MAX, SECOND] {
            let mut series = TimeSeries::<MessageCounts>::new(SECOND / 512, max_step, 4096);
            for offset_nanos in [0, i64::MAX as u64, 5] {
                series.get_bucket_mut(Duration::from_nanos(offset_nanos)).acked += 1;
            }
            assert!(series.buckets.len() <= 4096);
            assert_eq!(series.buckets.back().unwrap().acked, 1);
        }
    }
}
