//! Derives periodic ticks and capture-wide idle periods from packet timestamps. The model never reads a system clock.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use crate::base::Timestamp;

/// The capture time between two ticks, and the shortest idle period that is recorded.
const TICK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_IDLE_PERIODS: usize = 64;
/// Rules scan every consumer and channel on a tick. This bounds the amortized cost of those scans.
const MAX_SCANNED_ENTITIES_PER_PACKET: usize = 64;

/// The time-keeping state of the model.
#[derive(Default)]
pub struct CaptureClock {
    /// The latest periods in which the capture has no packet at all, oldest first.
    idle_periods: VecDeque<Range<Timestamp>>,
    interval_start: Timestamp,
    packets_since_tick: usize,
}

impl CaptureClock {
    #[inline]
    pub fn count_packet(&mut self) {
        self.packets_since_tick += 1;
    }

    /// Returns whether `now` lies outside the current tick interval. Timestamps can also jump backwards.
    #[inline]
    pub fn has_interval_elapsed(&self, now: Timestamp) -> bool {
        now.differs_by_more_than(self.interval_start, TICK_INTERVAL)
    }

    /// Starts a tick interval at `now`. `previous_packet` is the time of the preceding packet, if there is one.
    pub fn start_interval(&mut self, previous_packet: Option<Timestamp>, now: Timestamp) {
        if let Some(previous_packet) = previous_packet
            && now.duration_since(previous_packet) >= TICK_INTERVAL
        {
            if self.idle_periods.len() == MAX_IDLE_PERIODS {
                self.idle_periods.pop_front();
            }
            self.idle_periods.push_back(previous_packet..now);
        }
        self.interval_start = now;
    }

    /// Returns whether enough packets have passed since the last tick to amortize a scan of `entity_count` entities.
    pub fn is_tick_due(&self, entity_count: usize) -> bool {
        self.packets_since_tick * MAX_SCANNED_ENTITIES_PER_PACKET >= entity_count
    }

    pub fn record_tick(&mut self) {
        self.packets_since_tick = 0;
    }

    /// Returns the longest overlap of a recorded idle period with the period from `start` to `end`.
    pub fn get_longest_idle_period(&self, start: Timestamp, end: Timestamp) -> Duration {
        let overlaps = self.idle_periods.iter().map(|idle| idle.end.min(end).duration_since(idle.start.max(start)));
        overlaps.max().unwrap_or_default()
    }
}
