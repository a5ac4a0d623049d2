//! Detects steps of the capturing host's clock in recorded timestamps, and shifts later packets so that time is
//! continuous.
//!
//! A backward jump is a step unless the packets are merely out of order. A forward jump is a step only if the TCP
//! timestamps of two senders, which come from monotonic clocks, agree that less time has passed.

use std::collections::VecDeque;

use etherparse::{TcpOptionElement, TcpOptionsIterator};

use super::batch::{ClockStep, PacketBatch, SourceEvent, SourceNotice};
use super::packet::{Endpoint, Packet, PacketContent, TcpFlags};
use crate::base::Timestamp;

// All durations in this module are signed nanoseconds.
const MILLISECOND: i64 = 1_000_000;
const SECOND: i64 = 1_000 * MILLISECOND;
/// Smaller differences between clocks are jitter.
pub(super) const CLOCK_TOLERANCE: i64 = 100 * MILLISECOND;
/// A shorter forward jump is not examined, and a shorter backward jump is a step only if a flow proves it.
const MIN_LARGE_JUMP: i64 = 2 * SECOND;
/// A single packet whose timestamp is this far from those of both its neighbors has a corrupt timestamp.
const MIN_OUTLIER_DISTANCE: i64 = 60 * SECOND;
/// The longest silence across a backward step that the TCP timestamps of a single sender can establish.
const MAX_UNCONFIRMED_SILENCE: i64 = 300 * SECOND;
/// The time between the packets on either side of a step, if nothing measures it.
const MIN_SILENCE: i64 = 1_000;
/// The TCP timestamp frequencies in use, in Hz. Current systems use 1,000, which every estimate assumes.
const TCP_CLOCK_FREQUENCIES: [f64; 7] = [10.0, 100.0, 200.0, 250.0, 300.0, 1e3, 1e6];
/// The number of packets before a jump that later ones are compared with.
const HISTORY_LENGTH: usize = 64;
/// The number of packets after a backward jump that are searched for a return to the earlier time.
const LOOKAHEAD_LENGTH: usize = 4_096;
/// The absence of a flow from fewer packets than this proves nothing.
const MIN_CONCLUSIVE_LENGTH: usize = 16;
/// This bounds the list of steps. An input with more has unusable timestamps.
const MAX_STEP_COUNT: usize = 10_000;

/// The fields of a TCP segment that show when it was sent, relative to the other segments of its flow.
#[derive(Clone, Copy)]
struct SegmentSample {
    time: i64,
    /// The source and the destination.
    direction: (Endpoint, Endpoint),
    sequence_number: u32,
    ack_number: u32,
    flags: TcpFlags,
    /// The sender's `TSval` (RFC 7323).
    tcp_timestamp: Option<u32>,
}

impl SegmentSample {
    fn from_packet(packet: &Packet, batch: &PacketBatch, offset: i64) -> Option<Self> {
        let PacketContent::Tcp(segment) = &packet.content else { return None };
        let payload_start = segment.payload_range.start;
        let options = batch.get_bytes(&(payload_start.saturating_sub(segment.options_length.into())..payload_start));
        Some(Self {
            time: get_nanos(packet).saturating_add(offset),
            direction: (segment.source, segment.destination),
            sequence_number: segment.sequence_number,
            ack_number: segment.ack_number,
            flags: segment.flags,
            tcp_timestamp: TcpOptionsIterator::from_slice(options).find_map(|option| match option {
                Ok(TcpOptionElement::Timestamp(value, _)) if value != 0 => Some(value),
                _ => None,
            }),
        })
    }

    fn is_same_flow(&self, other: &Self) -> bool {
        self.direction == other.direction || self.direction == (other.direction.1, other.direction.0)
    }

    /// Returns whether the sequence numbers prove that `self` was sent after `earlier`.
    fn is_sent_after(&self, earlier: &Self) -> bool {
        let is_greater = |left: u32, right: u32| left.wrapping_sub(right).cast_signed() > 0;
        let has_ack = self.flags.contains(TcpFlags::ACK);
        if self.direction == earlier.direction {
            is_greater(self.sequence_number, earlier.sequence_number)
        } else {
            self.is_same_flow(earlier) && has_ack && is_greater(self.ack_number, earlier.sequence_number)
        }
    }

    /// Compares the capture's clock with the sender's, from `earlier` to `self`.
    fn compare_clocks(&self, earlier: &Self) -> Option<ClockComparison> {
        let tick_count = self.tcp_timestamp?.wrapping_sub(earlier.tcp_timestamp?).cast_signed();
        let is_same_connection = self.direction == earlier.direction && !self.flags.contains(TcpFlags::SYN);
        is_same_connection.then(|| ClockComparison { elapsed: self.time.saturating_sub(earlier.time), tick_count })
    }
}

/// One interval, as measured by the capture and by a sender's TCP timestamps.
struct ClockComparison {
    elapsed: i64,
    tick_count: i32,
}

impl ClockComparison {
    /// Returns how much further the capture's clock has moved than the sender's.
    fn get_step(&self) -> i64 {
        self.elapsed.saturating_sub(i64::from(self.tick_count) * MILLISECOND)
    }

    /// Returns whether some known frequency explains the interval without a step.
    fn is_consistent(&self) -> bool {
        const RELATIVE_TOLERANCE: f64 = 0.05;
        const ROUNDING_TICKS: f64 = 2.0;
        self.get_step().saturating_abs() <= CLOCK_TOLERANCE
            || TCP_CLOCK_FREQUENCIES.iter().any(|frequency| {
                let expected = self.elapsed as f64 / SECOND as f64 * frequency;
                (f64::from(self.tick_count) - expected).abs() <= ROUNDING_TICKS + expected.abs() * RELATIVE_TOLERANCE
            })
    }
}

/// What the TCP timestamps around a jump show.
enum TcpClockEvidence {
    Unknown,
    NoStep,
    /// `is_confirmed` is set if two senders agree on `step`.
    Step {
        step: i64,
        is_confirmed: bool,
    },
}

/// The state of step detection across the batches of one input.
#[derive(Clone, Default)]
pub struct ClockStepCorrector {
    /// This is added to each recorded timestamp.
    offset: i64,
    /// The recorded timestamp of the previous packet.
    previous_time: Option<i64>,
    /// The latest segments, oldest first, with corrected times.
    history: VecDeque<SegmentSample>,
    step_count: usize,
}

impl ClockStepCorrector {
    /// Returns whether the times of the latest packets differ from the recorded ones.
    pub fn has_offset(&self) -> bool {
        self.offset != 0
    }

    /// Returns whether [`Self::correct_batch`] has a jump to examine in `batch`.
    pub fn has_jump(&self, batch: &PacketBatch) -> bool {
        let mut times = batch.packets.iter().map(get_nanos);
        let Some(mut previous_time) = self.previous_time.or_else(|| times.next()) else { return false };
        times.any(|time| is_jump(time - std::mem::replace(&mut previous_time, time)))
    }

    /// Applies the current offset to `batch`, which has no jump.
    pub fn shift_batch(&mut self, batch: &mut PacketBatch) {
        let recent_packets = &batch.packets[batch.packets.len().saturating_sub(HISTORY_LENGTH)..];
        for packet in recent_packets {
            self.record_packet(packet, batch);
        }
        if self.has_offset() {
            batch.packets.iter_mut().for_each(|packet| self.shift_time(&mut packet.packet_ref.time));
            self.shift_events(batch);
        }
    }

    /// Makes the times in `batch` continuous, and adds a notice for each step. `next_batch` holds the following packets
    /// with their recorded timestamps, if they could be read without blocking.
    #[cold]
    pub fn correct_batch(&mut self, batch: &mut PacketBatch, next_batch: &PacketBatch) {
        for index in 0..batch.packets.len() {
            let time = get_nanos(&batch.packets[index]);
            let previous_time = self.previous_time.unwrap_or(time);
            let jump = time - previous_time;
            let mut step = None;
            if is_jump(jump) {
                let following = batch.packets[index..].iter().map(|packet| (packet, &*batch));
                let following = following.chain(next_batch.packets.iter().map(|packet| (packet, next_batch)));
                if following.clone().nth(1).is_some_and(|(next, _)| is_outlier(jump, get_nanos(next) - previous_time)) {
                    batch.packets[index].packet_ref.time = Timestamp::from_nanos(previous_time.cast_unsigned());
                } else if self.step_count < MAX_STEP_COUNT {
                    step = self.measure_step(previous_time, jump, following.take(LOOKAHEAD_LENGTH));
                }
            }
            self.offset = self.offset.saturating_sub(step.unwrap_or(0));
            self.record_packet(&batch.packets[index], batch);
            let packet_ref = &mut batch.packets[index].packet_ref;
            self.shift_time(&mut packet_ref.time);
            if let Some(step_nanos) = step {
                self.step_count += 1;
                let step = ClockStep { time: packet_ref.time, step_nanos, offset_nanos: self.offset };
                batch.notices.push(SourceNotice::ClockStep(step));
            }
        }
        self.shift_events(batch);
    }

    fn record_packet(&mut self, packet: &Packet, batch: &PacketBatch) {
        self.previous_time = Some(get_nanos(packet));
        self.history.extend(SegmentSample::from_packet(packet, batch, self.offset));
        if self.history.len() > HISTORY_LENGTH {
            self.history.pop_front();
        }
    }

    fn shift_time(&self, time: &mut Timestamp) {
        *time = Timestamp::from_nanos(time.as_nanos().saturating_add_signed(self.offset));
    }

    fn shift_events(&self, batch: &mut PacketBatch) {
        for event in &mut batch.source_events {
            if let SourceEvent::InputTruncated { last_packet: Some(packet_ref), .. } = event {
                self.shift_time(&mut packet_ref.time);
            }
        }
    }

    /// Returns how far the clock stepped between the packet at `previous_time` and the first of `following`, whose
    /// timestamps differ by `jump`, or `None` if it did not step.
    fn measure_step<'a>(
        &self,
        previous_time: i64,
        jump: i64,
        following: impl Iterator<Item = (&'a Packet, &'a PacketBatch)> + Clone,
    ) -> Option<i64> {
        let samples =
            following.clone().filter_map(|(packet, batch)| SegmentSample::from_packet(packet, batch, self.offset));
        let largest_step = jump.saturating_sub(MIN_SILENCE);
        match self.compare_tcp_clocks(samples.clone()) {
            TcpClockEvidence::NoStep if jump > 0 => return None,
            TcpClockEvidence::Step { step, is_confirmed } if step.saturating_sub(jump) <= CLOCK_TOLERANCE => {
                let is_plausible = jump < 0 && jump.saturating_sub(step) <= MAX_UNCONFIRMED_SILENCE;
                if is_confirmed && self.has_running_tcp_clock() || is_plausible {
                    return Some(step.min(largest_step));
                }
            }
            _ => {}
        }
        let times = following.map(|(packet, _)| get_nanos(packet));
        let returns_to_previous_time = || times.clone().any(|time| time >= previous_time);
        let is_step = jump < 0
            && (self.has_causality_violation(samples.clone())
                || jump < -MIN_LARGE_JUMP && !returns_to_previous_time() && !self.is_other_capture(samples));
        is_step.then_some(largest_step)
    }

    /// Returns whether some sender's TCP timestamp has changed. In a generated capture, it can be a constant.
    fn has_running_tcp_clock(&self) -> bool {
        self.history.iter().any(|sample| {
            self.history.iter().any(|other| sample.compare_clocks(other).is_some_and(|clocks| clocks.tick_count != 0))
        })
    }

    /// Compares the `samples` up to the next jump with the latest earlier segment of their senders.
    fn compare_tcp_clocks(&self, samples: impl Iterator<Item = SegmentSample>) -> TcpClockEvidence {
        let mut evidence = TcpClockEvidence::Unknown;
        let mut first_direction = None;
        let mut previous_time = None;
        for sample in samples.take(HISTORY_LENGTH) {
            if previous_time.replace(sample.time).is_some_and(|time| is_jump(sample.time.saturating_sub(time))) {
                break;
            }
            let Some(comparison) = self.history.iter().rev().find_map(|earlier| sample.compare_clocks(earlier)) else {
                continue;
            };
            if comparison.is_consistent() {
                return TcpClockEvidence::NoStep;
            }
            let is_other_sender = *first_direction.get_or_insert(sample.direction) != sample.direction;
            match &mut evidence {
                TcpClockEvidence::Step { step, .. }
                    if step.abs_diff(comparison.get_step()) > CLOCK_TOLERANCE.cast_unsigned() =>
                {
                    return TcpClockEvidence::Unknown;
                }
                TcpClockEvidence::Step { is_confirmed, .. } => *is_confirmed |= is_other_sender,
                _ => evidence = TcpClockEvidence::Step { step: comparison.get_step(), is_confirmed: false },
            }
        }
        evidence
    }

    /// Returns whether one of `samples` has an earlier time than a segment that was sent before it.
    fn has_causality_violation(&self, samples: impl Iterator<Item = SegmentSample>) -> bool {
        samples.take(HISTORY_LENGTH).any(|sample| {
            self.history.iter().any(|earlier| {
                earlier.time.saturating_sub(sample.time) > CLOCK_TOLERANCE && sample.is_sent_after(earlier)
            })
        })
    }

    /// Returns whether `samples` continue none of the flows that were open, as after `mergecap -a` has appended the
    /// capture of another host.
    fn is_other_capture(&self, mut samples: impl Iterator<Item = SegmentSample> + Clone) -> bool {
        let is_closing = |sample: &SegmentSample| sample.flags.intersects(TcpFlags::FIN | TcpFlags::RST);
        let is_open =
            |sample: &SegmentSample| !self.history.iter().any(|other| is_closing(other) && other.is_same_flow(sample));
        self.history.iter().any(is_open)
            && samples.clone().nth(MIN_CONCLUSIVE_LENGTH).is_some()
            && !samples.any(|sample| self.history.iter().any(|earlier| earlier.is_same_flow(&sample)))
    }
}

/// Returns the time of `packet`. It is not negative, so the difference of two cannot overflow.
#[inline]
fn get_nanos(packet: &Packet) -> i64 {
    packet.packet_ref.time.as_nanos().cast_signed()
}

#[inline]
fn is_jump(difference: i64) -> bool {
    !(-CLOCK_TOLERANCE..=MIN_LARGE_JUMP).contains(&difference)
}

/// Returns whether a packet that is `jump` from its predecessor has a corrupt timestamp, given that its successor is
/// `next_difference` from that predecessor.
fn is_outlier(jump: i64, next_difference: i64) -> bool {
    const MIN_DISTANCE_RATIO: i64 = 100;
    jump.abs() > MIN_OUTLIER_DISTANCE && next_difference.abs() < jump.abs() / MIN_DISTANCE_RATIO
}
