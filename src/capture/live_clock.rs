//! Removes steps of the system clock from the timestamps of a live capture, by comparing it with a monotonic clock.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use super::batch::{ClockStep, PacketBatch, SourceNotice};
use super::clock_steps::CLOCK_TOLERANCE;
use crate::base::Timestamp;

const MAX_READING_DURATION: Duration = Duration::from_millis(10);

/// Simultaneous values of both clocks, in nanoseconds.
#[derive(Clone, Copy)]
pub struct ClockReading {
    system: i64,
    monotonic: i64,
}

impl ClockReading {
    pub fn read_clocks() -> Self {
        loop {
            let start = read_monotonic_clock();
            let system = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let monotonic = read_monotonic_clock();
            // A reading during which the thread was descheduled would look like a step.
            if monotonic - start < MAX_READING_DURATION {
                return Self { system: system.as_nanos() as i64, monotonic: monotonic.as_nanos() as i64 };
            }
        }
    }
}

/// Unlike `Instant`, this clock includes the time for which the system is suspended, which peers observe as silence.
#[cfg(target_os = "linux")]
fn read_monotonic_clock() -> Duration {
    nix::time::ClockId::CLOCK_BOOTTIME.now().expect("Linux supports CLOCK_BOOTTIME").into()
}

#[cfg(not(target_os = "linux"))]
fn read_monotonic_clock() -> Duration {
    static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
    START.elapsed()
}

/// Converts the system clock to a continuous time that equals it until its first step.
pub struct LiveClock {
    latest_reading: ClockReading,
    /// This is added to the system clock, in nanoseconds.
    offset: i64,
    /// The offset before the latest step, while the kernel buffer may still hold packets from then.
    pending_step: Option<PendingStep>,
    /// No packet that is still to be read has an earlier continuous time.
    delivered_until: Timestamp,
}

struct PendingStep {
    earlier_offset: i64,
    /// The continuous times of the readings between which the step occurred.
    interval: RangeInclusive<Timestamp>,
}

impl LiveClock {
    pub fn new(reading: ClockReading) -> Self {
        Self { latest_reading: reading, offset: 0, pending_step: None, delivered_until: Timestamp::default() }
    }

    /// Returns the continuous time of the latest reading.
    pub fn get_current_time(&self) -> Timestamp {
        add_offset(self.latest_reading.system, self.offset)
    }

    pub fn get_delivered_until(&self) -> Timestamp {
        self.delivered_until
    }

    /// Advances the clock to `reading`. A notice of an earlier step can be added to `batch`.
    pub fn apply_reading(&mut self, reading: ClockReading, batch: &mut PacketBatch) {
        let previous_time = self.get_current_time();
        let previous = std::mem::replace(&mut self.latest_reading, reading);
        let step = (reading.system - previous.system) - (reading.monotonic - previous.monotonic);
        if step.abs() > CLOCK_TOLERANCE {
            self.complete_step(previous_time, batch);
            let earlier_offset = self.offset;
            self.offset -= step;
            self.pending_step = Some(PendingStep { earlier_offset, interval: previous_time..=self.get_current_time() });
        }
    }

    /// Makes the packet times of `batch` continuous. Its packets must have been read before the latest reading.
    pub fn correct_batch(&mut self, batch: &mut PacketBatch) {
        if self.offset != 0 || self.pending_step.is_some() {
            for index in 0..batch.packets.len() {
                batch.packets[index].packet_ref.time = self.convert_time(batch.packets[index].packet_ref.time, batch);
            }
        }
        let last_packet_time = batch.packets.last().map(|packet| packet.packet_ref.time);
        self.delivered_until = last_packet_time.max(batch.watermark).unwrap_or(self.delivered_until);
        if self.pending_step.as_ref().is_some_and(|step| self.delivered_until > *step.interval.end()) {
            self.complete_step(self.delivered_until, batch);
        }
    }

    fn convert_time(&mut self, timestamp: Timestamp, batch: &mut PacketBatch) -> Timestamp {
        let nanos = timestamp.as_nanos().cast_signed();
        let time = add_offset(nanos, self.offset);
        if let Some(step) = &self.pending_step {
            let earlier_time = add_offset(nanos, step.earlier_offset);
            let is_in_order = earlier_time + Duration::from_nanos(CLOCK_TOLERANCE as u64) >= self.delivered_until;
            let is_before_step = time < *step.interval.start() || is_in_order && earlier_time <= *step.interval.end();
            if is_before_step {
                self.delivered_until = earlier_time;
                return earlier_time;
            }
            self.complete_step(time, batch);
        }
        time
    }

    /// Applies the pending step, if any, to everything from `time` on.
    fn complete_step(&mut self, time: Timestamp, batch: &mut PacketBatch) {
        if let Some(step) = self.pending_step.take() {
            let step = ClockStep { time, step_nanos: step.earlier_offset - self.offset, offset_nanos: self.offset };
            batch.notices.push(SourceNotice::ClockStep(step));
        }
    }
}

fn add_offset(nanos: i64, offset: i64) -> Timestamp {
    Timestamp::from_nanos(nanos.cast_unsigned().saturating_add_signed(offset))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::PacketRef;
    use crate::capture::{Packet, PacketContent};

    const MILLISECOND: i64 = 1_000_000;
    const START: i64 = 1_800_000_000_000;

    fn build_reading(system: i64, monotonic: i64) -> ClockReading {
        ClockReading { system: (START + system) * MILLISECOND, monotonic: monotonic * MILLISECOND }
    }

    /// Corrects packets with `timestamps` at the given clock values. All are in milliseconds from `START`.
    fn correct_times(clock: &mut LiveClock, system: i64, monotonic: i64, timestamps: &[i64]) -> (Vec<i64>, usize) {
        let mut batch = PacketBatch::default();
        for timestamp in timestamps {
            let packet_ref = PacketRef { time: add_offset((START + timestamp) * MILLISECOND, 0), ..Default::default() };
            let content = PacketContent::Other;
            batch.packets.push(Packet { packet_ref, link_type: 1, raw_range: 0..0, original_length: 0, content });
        }
        clock.apply_reading(build_reading(system, monotonic), &mut batch);
        clock.correct_batch(&mut batch);
        let times = batch.packets.iter().map(|packet| packet.packet_ref.time.as_nanos() as i64 / MILLISECOND - START);
        (times.collect(), batch.notices.len())
    }

    #[test]
    fn packets_on_both_sides_of_a_step_get_continuous_times() {
        for step in [-3_600_000, -500, 500, 3_600_000] {
            let mut clock = LiveClock::new(build_reading(-20, -20));
            assert_eq!(correct_times(&mut clock, 0, 0, &[-10]), (vec![-10], 0));
            // The clock steps at 50 ms, and the kernel delivers packets from before that in two more batches.
            assert_eq!(correct_times(&mut clock, 60 + step, 60, &[20]), (vec![20], 0), "{step}");
            assert_eq!(correct_times(&mut clock, 80 + step, 80, &[40, 70 + step]), (vec![40, 70], 1), "{step}");
            assert_eq!(correct_times(&mut clock, 9_000 + step, 9_000, &[8_990 + step]), (vec![8_990], 0), "{step}");
            assert_eq!(clock.get_current_time(), add_offset((START + 9_000) * MILLISECOND, 0));
        }
    }
}
