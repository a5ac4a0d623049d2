//! The traffic that one side of a connection has sent, and whether the capture has all of it.

use std::ops::Range;
use std::time::Duration;

use crate::base::PacketRef;
use crate::wire::{FrameKind, Protocol};

/// The shortest idle period that is recorded when the heartbeat timeout is unknown.
const DEFAULT_IDLE_THRESHOLD: Duration = Duration::from_secs(1);
/// Idle times up to this are not examined, which keeps the check off the path of a busy connection.
const MIN_EXAMINED_IDLE_TIME: Duration = Duration::from_millis(250);
/// A hole that is filled within this time was caused by reordering, because a retransmission takes longer.
const MAX_REORDERING_DELAY: Duration = Duration::from_millis(5);
/// The range of delayed-ACK timers. Linux waits 40 ms, and Windows up to 200 ms.
const DELAYED_ACK_RANGE: Range<Duration> = Duration::from_millis(30)..Duration::from_millis(250);
/// Data that follows an ACK within this time is taken to have been waiting for it.
const MAX_NAGLE_RESUME_DELAY: Duration = Duration::from_millis(10);
/// A payload of this many bytes may be a full-sized segment, which Nagle's algorithm does not wait for.
const MIN_FULL_SEGMENT_SIZE: usize = 1200;

/// The counters and latest packets of one direction.
///
/// The layout is fixed so that the fields that every packet touches come first and share few cache lines.
#[derive(Clone, Default)]
#[repr(C)]
pub struct DirectionStats {
    pub byte_count: u64,
    pub frame_count: u64,
    /// The latest packet of any kind, which shows that the host is alive.
    pub last_packet: Option<PacketRef>,
    /// The latest packet with payload, which shows that the application is alive.
    pub last_data: Option<PacketRef>,
    /// The latest TCP acknowledgement without payload.
    pub last_bare_ack: Option<PacketRef>,
    /// The latest frame other than a content header or body.
    pub last_frame: Option<(PacketRef, FrameKind)>,
    /// The first transmission of data that is now being retransmitted, if the peer has sent nothing since.
    pub unanswered_since: Option<PacketRef>,
    /// The packet that closed this side's receive window, while it is closed.
    pub zero_window_since: Option<PacketRef>,
    last_segment_size: usize,
    /// Incremented on `SyncLost` and `SyncRestored`; odd while the decoder is desynchronized.
    pub(super) sync_transition_count: u32,
    open_hole: Option<SequenceHole>,

    pub heartbeat_count: u64,
    /// The number of bytes that were sent but not captured.
    pub lost_byte_count: u64,
    /// The start and end of the latest idle period that exceeded the heartbeat timeout.
    pub last_idle_period: Option<(PacketRef, PacketRef)>,
    pub longest_idle_time: Duration,
    /// The first protocol that this side used. On a decrypted connection, it is the protocol inside TLS.
    pub protocol_header: Option<(Protocol, PacketRef)>,
    /// The packet that last reopened this side's receive window.
    pub window_reopened: Option<PacketRef>,
    pub last_nagle_stall: Option<NagleStall>,
    /// The latest change of synchronization. No frame is missing after it, unless the decoder is desynchronized.
    gap_free_since: PacketRef,
    heartbeat_estimator: HeartbeatEstimator,
}

/// A delay caused by Nagle's algorithm in combination with the peer's delayed ACK.
#[derive(Clone, Copy)]
pub struct NagleStall {
    /// The short segment after which the sender waited.
    pub sent: PacketRef,
    /// The peer's delayed ACK of that segment.
    pub acknowledged: PacketRef,
    /// The data that immediately followed the ACK.
    pub resumed: PacketRef,
}

/// A hole in the TCP sequence space that has not been filled yet.
#[derive(Clone, Copy)]
struct SequenceHole {
    /// The last in-order data before the hole.
    last_data: PacketRef,
    /// The out-of-order segment that revealed the hole.
    detected: PacketRef,
}

impl DirectionStats {
    pub fn has_packets(&self) -> bool {
        self.last_packet.is_some()
    }

    pub fn is_desynchronized(&self) -> bool {
        self.sync_transition_count % 2 == 1
    }

    /// Returns whether the capture has every frame that this side sent from `since` on.
    pub fn is_gap_free_since(&self, since: PacketRef) -> bool {
        self.has_packets() && !self.is_desynchronized() && self.gap_free_since <= since
    }

    /// Returns whether synchronization has been lost after `since`. Unlike [`Self::is_gap_free_since`], it does not
    /// count a side that has sent nothing yet.
    pub(crate) fn has_gap_since(&self, since: PacketRef) -> bool {
        self.lost_byte_count > 0 && self.gap_free_since > since
    }

    /// Returns whether this side has been idle for a noticeable time at `now`, or its receive window is closed.
    #[inline]
    pub(crate) fn may_be_stalled(&self, now: PacketRef) -> bool {
        let is_idle = |last_data: PacketRef| now.time.differs_by_more_than(last_data.time, MIN_EXAMINED_IDLE_TIME);
        self.last_data.is_some_and(is_idle) || self.zero_window_since.is_some()
    }

    /// Counts a segment with `byte_count` bytes of payload and detects a Nagle stall. It leaves `last_data` at the
    /// preceding data, so that the caller can examine the idle time that the segment ends.
    #[inline(always)]
    pub(crate) fn record_segment(&mut self, packet_ref: PacketRef, byte_count: usize, peer: &Self) {
        // After mere reordering, the idle time since the last in-order data is real and must be measured.
        if let Some(hole) = self.open_hole.take()
            && packet_ref.duration_since(hole.detected) < MAX_REORDERING_DELAY
        {
            self.last_data = Some(hole.last_data);
            self.unanswered_since = None;
        }
        if let Some((sent, acknowledged)) = self.last_data.zip(peer.last_bare_ack)
            && acknowledged.time.differs_by_more_than(sent.time, DELAYED_ACK_RANGE.start)
            && DELAYED_ACK_RANGE.contains(&acknowledged.duration_since(sent))
            && packet_ref.duration_since(acknowledged) < MAX_NAGLE_RESUME_DELAY
            && self.last_segment_size < MIN_FULL_SEGMENT_SIZE
        {
            self.last_nagle_stall = Some(NagleStall { sent, acknowledged, resumed: packet_ref });
        }
        self.byte_count += byte_count as u64;
        self.last_segment_size = byte_count;
    }

    /// Records a retransmitted or out-of-order segment. `previous_data` is the data packet that preceded it.
    pub(crate) fn record_retransmission(&mut self, packet_ref: PacketRef, previous_data: Option<PacketRef>) {
        self.unanswered_since = self.unanswered_since.or(previous_data);
        if self.open_hole.is_none() {
            self.open_hole = previous_data.map(|last_data| SequenceHole { last_data, detected: packet_ref });
        }
        self.heartbeat_estimator.discard_interval();
    }

    /// Records `length` bytes that are missing from the capture. The time at which they were sent is unknown, so the
    /// time before the gap does not count as idle.
    pub(crate) fn record_gap(&mut self, packet_ref: PacketRef, length: u32) {
        self.lost_byte_count += u64::from(length);
        self.last_data = Some(packet_ref);
        self.open_hole = None;
        self.heartbeat_estimator.discard_interval();
    }

    /// Records the completed idle period from `start` to `end`, if it is longer than `heartbeat_timeout`.
    pub(crate) fn record_idle_period(&mut self, start: PacketRef, end: PacketRef, heartbeat_timeout: Option<Duration>) {
        if end.duration_since(start) > heartbeat_timeout.unwrap_or(DEFAULT_IDLE_THRESHOLD) {
            self.last_idle_period = Some((start, end));
        }
    }

    /// Records the decoder's synchronization state. Repeating the current state has no effect.
    pub(crate) fn set_synchronized(&mut self, is_synchronized: bool, packet_ref: PacketRef) {
        if self.is_desynchronized() == is_synchronized {
            self.sync_transition_count += 1;
            self.gap_free_since = self.gap_free_since.max(packet_ref);
        }
    }

    /// Records that the frames before `packet_ref` were not analyzed. This counts as a loss and a recovery of
    /// synchronization.
    pub(super) fn record_skipped_frames(&mut self, packet_ref: PacketRef) {
        self.sync_transition_count += 2;
        self.gap_free_since = packet_ref;
    }

    /// Counts a heartbeat. `has_exact_timer` states whether this side is known to send heartbeats on time.
    pub(super) fn record_heartbeat(&mut self, packet_ref: PacketRef, has_exact_timer: bool) {
        self.heartbeat_count += 1;
        self.heartbeat_estimator.record_heartbeat(packet_ref, has_exact_timer);
    }

    /// Returns the estimated heartbeat timeout of a broker if its heartbeats rule out `timeout`.
    pub(super) fn find_contradicting_timeout(&self, timeout: Duration) -> Option<Duration> {
        let estimate = self.get_estimated_heartbeat_timeout()?;
        // Other traffic lengthens the interval between heartbeats, and so does one pause of the broker.
        let is_longer =
            estimate > timeout * 2 && self.heartbeat_estimator.is_repeated && self.longest_idle_time > timeout;
        (estimate < timeout || is_longer).then_some(estimate)
    }

    /// Returns the heartbeat timeout that the spacing of this side's heartbeats implies.
    pub(super) fn get_estimated_heartbeat_timeout(&self) -> Option<Duration> {
        self.heartbeat_estimator.timeout
    }
}

/// Estimates the heartbeat timeout, which is a whole number of seconds and twice the interval between heartbeats.
#[derive(Clone, Copy, Default)]
struct HeartbeatEstimator {
    last_heartbeat: Option<PacketRef>,
    previous_estimate: Option<Duration>,
    /// Whether the last two estimates were equal.
    is_repeated: bool,
    timeout: Option<Duration>,
}

impl HeartbeatEstimator {
    /// The largest relative deviation of an estimate from a whole number of seconds.
    const TOLERANCE: f64 = 0.05;

    /// Updates the estimate. With an exact timer, one interval suffices. Otherwise two consecutive estimates must
    /// agree. Other traffic can only lengthen an interval, so the estimate is never too short.
    fn record_heartbeat(&mut self, packet_ref: PacketRef, has_exact_timer: bool) {
        let Some(previous_heartbeat) = self.last_heartbeat.replace(packet_ref) else { return };
        let seconds = 2.0 * packet_ref.duration_since(previous_heartbeat).as_secs_f64();
        let whole_seconds = seconds.round();
        // An estimate of at most 0.5 s is too short for the minimum timeout of 1 s.
        if seconds <= 0.5 || (seconds - whole_seconds).abs() > Self::TOLERANCE * seconds {
            return;
        }
        let estimate = Duration::from_secs_f64(whole_seconds);
        let is_repeated = self.previous_estimate.replace(estimate) == Some(estimate);
        self.is_repeated = is_repeated;
        self.timeout = match self.timeout {
            None if is_repeated || has_exact_timer => Some(estimate),
            Some(timeout) if is_repeated && has_exact_timer => Some(timeout.min(estimate)),
            unchanged => unchanged,
        };
    }

    /// Ignores the current interval, because a gap or a retransmission distorts it.
    fn discard_interval(&mut self) {
        self.last_heartbeat = None;
    }
}
