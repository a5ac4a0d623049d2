//! Applies `--since` and `--until` to a packet source.
//!
//! The source ends at `--until`. The packets before `--since` are still delivered, because they hold the setup that the
//! diagnosis needs, and an event marks where the window starts.

use std::str::FromStr;
use std::time::Duration;

use super::batch::{PacketBatch, PacketSource, SourceEvent, SourceNotice, WindowStart};
use crate::base::Timestamp;
use crate::base::text::{SanitizedText, parse_duration};

const NANOS_PER_DAY: u64 = 86_400 * 1_000_000_000;

/// One end of a time window, as the user specifies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeBound {
    /// The time since the first packet.
    AfterStart(Duration),
    /// The time until the last packet.
    BeforeEnd(Duration),
    /// A reading of the capturing host's clock.
    WallClock(Timestamp),
    /// Such a reading without a date, in nanoseconds since midnight UTC.
    TimeOfDay(u64),
}

impl FromStr for TimeBound {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A time without an offset is in UTC, as all displayed times are.
        let parse_instant = |text: &str| {
            let instant = ["", "Z", "T00:00Z"].iter().find_map(|suffix| format!("{text}{suffix}").parse().ok());
            instant.and_then(|instant: jiff::Timestamp| u64::try_from(instant.as_nanosecond()).ok())
        };
        let text = text.trim();
        if let Ok(duration) = parse_duration(text.strip_prefix(['+', '-']).unwrap_or(text)) {
            Ok(if text.starts_with('-') { Self::BeforeEnd(duration) } else { Self::AfterStart(duration) })
        } else if let Some(nanos) = parse_instant(text) {
            Ok(Self::WallClock(Timestamp::from_nanos(nanos)))
        } else if let Some(nanos) = parse_instant(&format!("1970-01-02T{text}")) {
            Ok(Self::TimeOfDay(nanos % NANOS_PER_DAY))
        } else {
            Err(format!(
                "`{}` is not a time, such as 90s after the first packet, -5m before the last, 17:04:11 in UTC, or \
                 2027-01-02T18:04:11+01:00",
                SanitizedText(text.as_bytes())
            ))
        }
    }
}

impl TimeBound {
    /// Returns whether the bound denotes a different instant in each capture.
    pub fn is_relative(self) -> bool {
        matches!(self, Self::AfterStart(_) | Self::BeforeEnd(_))
    }
}

/// A [`PacketSource`] that ends at `until`, and sends [`SourceEvent::WindowStarted`] at `since`.
pub struct TimeWindowSource {
    inner: Box<dyn PacketSource>,
    /// This is `None` once the window has started.
    since: Option<TimeBound>,
    until: Option<TimeBound>,
    /// The time of the last packet, which [`TimeBound::BeforeEnd`] requires.
    end_time: Option<Timestamp>,
    start_time: Option<Timestamp>,
    /// The first packet time or watermark, which gives a [`TimeBound::TimeOfDay`] its date.
    reference_time: Option<Timestamp>,
    /// The continuous time minus the host's time, in nanoseconds, at the start of the current batch.
    clock_offset: i64,
    /// The totals of the packets before the window.
    window_start: WindowStart,
    /// The part of a batch that follows the start of the window, and whether more batches follow it.
    remainder: Option<(PacketBatch, bool)>,
}

impl TimeWindowSource {
    pub fn new(
        inner: Box<dyn PacketSource>,
        since: Option<TimeBound>,
        until: Option<TimeBound>,
        end_time: Option<Timestamp>,
    ) -> Self {
        Self {
            inner,
            since,
            until,
            end_time,
            start_time: None,
            reference_time: None,
            clock_offset: 0,
            window_start: WindowStart::default(),
            remainder: None,
        }
    }

    /// Returns the continuous time of `bound` as of `time`, which belongs to `batch`, unless it is not known yet.
    fn resolve_bound(&self, bound: TimeBound, time: Timestamp, batch: &PacketBatch) -> Option<Timestamp> {
        let wall_clock_nanos = match bound {
            TimeBound::AfterStart(duration) => return Some(self.start_time? + duration),
            TimeBound::BeforeEnd(duration) => {
                return Some(Timestamp::from_nanos(
                    self.end_time?.as_nanos().saturating_sub(duration.as_nanos() as u64),
                ));
            }
            TimeBound::WallClock(timestamp) => timestamp.as_nanos(),
            TimeBound::TimeOfDay(nanos) => {
                // A time that is over half a day before the capture's start means the following day.
                let reference = self.reference_time?.as_nanos();
                let same_day = reference - reference % NANOS_PER_DAY + nanos;
                if same_day + NANOS_PER_DAY / 2 < reference { same_day + NANOS_PER_DAY } else { same_day }
            }
        };
        Some(Timestamp::from_nanos(wall_clock_nanos.saturating_add_signed(self.get_clock_offset(time, batch))))
    }

    fn get_clock_offset(&self, time: Timestamp, batch: &PacketBatch) -> i64 {
        let mut offsets = batch.notices.iter().rev().filter_map(|notice| match notice {
            SourceNotice::ClockStep(step) if step.time <= time => Some(step.offset_nanos),
            _ => None,
        });
        offsets.next().unwrap_or(self.clock_offset)
    }

    /// Returns the index of the first packet of `batch` for whose time `is_past` holds relative to `bound`, and the
    /// resolved bound. The watermark counts as a packet after the last.
    fn find_boundary(
        &self,
        batch: &PacketBatch,
        bound: TimeBound,
        is_past: fn(&Timestamp, &Timestamp) -> bool,
    ) -> Option<(usize, Timestamp)> {
        let times = batch.packets.iter().map(|packet| packet.packet_ref.time).chain(batch.watermark);
        times.enumerate().find_map(|(index, time)| {
            self.resolve_bound(bound, time, batch).filter(|bound| is_past(&time, bound)).map(|bound| (index, bound))
        })
    }

    /// Counts the packets of `batch` that precede the window. If it starts there, defers the others. Returns whether it
    /// does.
    fn split_at_window_start(&mut self, batch: &mut PacketBatch, has_more: bool) -> bool {
        let Some(since) = self.since else { return false };
        let boundary = self.find_boundary(batch, since, Timestamp::ge);
        let index = boundary.map_or(batch.packets.len(), |(index, _)| index);
        for packet in &batch.packets[..index] {
            self.window_start.earlier_packet_count += 1;
            self.window_start.earlier_byte_count += u64::from(packet.original_length);
            // The clock can step past `since`, whose continuous time then precedes such a packet.
            self.window_start.time = packet.packet_ref.time + Duration::from_nanos(1);
        }
        let Some((_, time)) = boundary else { return false };
        self.window_start.time = self.window_start.time.max(time).max(self.start_time.unwrap_or_default());
        self.since = None;
        let remainder = PacketBatch {
            bytes: batch.bytes.clone(),
            packets: batch.packets.split_off(index),
            source_events: batch
                .source_events
                .extract_if(.., |event| !matches!(event, SourceEvent::KeyLog(_)))
                .collect(),
            notices: Vec::new(),
            watermark: batch.watermark.take(),
            ..*batch
        };
        self.remainder = Some((remainder, has_more));
        batch.source_events.push(SourceEvent::WindowStarted(self.window_start));
        true
    }
}

impl PacketSource for TimeWindowSource {
    fn fill_batch(&mut self, batch: &mut PacketBatch) -> bool {
        if let Some((remainder, has_more)) = self.remainder.take() {
            *batch = remainder;
            return has_more;
        }
        let mut has_more = self.inner.fill_batch(batch);
        self.start_time = self.start_time.or(batch.packets.first().map(|packet| packet.packet_ref.time));
        self.reference_time = self.reference_time.or(self.start_time).or(batch.watermark);
        if let Some((index, time)) = self.until.and_then(|until| self.find_boundary(batch, until, Timestamp::gt)) {
            batch.packets.truncate(index);
            // Damage after the window does not make the window incomplete.
            batch.source_events.retain(|event| !matches!(event, SourceEvent::InputTruncated { .. }));
            batch.watermark = batch.watermark.map(|_| time);
            has_more = false;
        }
        has_more |= self.split_at_window_start(batch, has_more);
        self.clock_offset = self.get_clock_offset(Timestamp::from_nanos(u64::MAX), batch);
        has_more
    }
}
