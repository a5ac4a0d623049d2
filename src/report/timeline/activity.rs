//! Records when each side of a connection sent data or heartbeats, and when it exceeded its heartbeat timeout.

use std::time::Duration;

use super::series::{Bucket, TimeSeries};
use crate::base::{PerSide, Side};
use crate::wire::DecoderEvent;

/// The activity of one side of a connection within a bucket.
///
/// The variants are in ascending order of priority: a bucket that contains several stores the greatest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    #[default]
    Idle,
    Data,
    Heartbeat,
    /// The side sent bytes that are missing from the capture.
    Gap,
    /// The side had been idle for longer than the heartbeat timeout.
    TimedOut,
}

impl Activity {
    /// Returns `None` if `event` does not indicate that bytes were sent.
    #[inline]
    pub fn from_decoder_event(event: &DecoderEvent<'_>) -> Option<Self> {
        match event {
            DecoderEvent::BytesReceived(_) => Some(Self::Data),
            DecoderEvent::Gap { .. } => Some(Self::Gap),
            _ => None,
        }
    }
}

impl Bucket for PerSide<Activity> {
    fn merge(&mut self, later: &Self) {
        for side in Side::BOTH {
            self[side] = self[side].max(later[side]);
        }
    }
}

/// The activity of both sides of one connection over time. Offsets are measured from the start of the capture.
#[derive(Default)]
pub struct ActivitySeries {
    pub series: TimeSeries<PerSide<Activity>>,
    /// Whether either side has ever exceeded its heartbeat timeout.
    pub has_timed_out: bool,
    /// The end of the range that is already marked as timed out, so that a long timeout is not rescanned on each tick.
    timed_out_until: PerSide<Duration>,
}

impl ActivitySeries {
    #[inline]
    pub(super) fn record_activity(&mut self, side: Side, offset: Duration, activity: Activity) {
        let stored = &mut self.series.get_bucket_mut(offset)[side];
        *stored = activity.max(*stored);
    }

    /// Marks `side` as timed out from the offset `start` to the offset `end`, inclusive.
    pub(super) fn record_timeout(&mut self, side: Side, start: Duration, end: Duration) {
        for bucket in self.series.iter_range_mut(start.max(self.timed_out_until[side]), end) {
            bucket[side] = Activity::TimedOut;
        }
        self.timed_out_until[side] = end;
        self.has_timed_out = true;
    }
}
