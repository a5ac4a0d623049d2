//! The state with which a connection whose start is not in the capture is matched with the other leg of a proxy.
//!
//! In each direction one leg is the *leader*, which carries a frame first, and the other is the *follower*. The
//! downstream leg leads the client's frames, and the upstream leg the broker's.

use std::collections::VecDeque;
use std::time::Duration;

use smallvec::SmallVec;

use crate::base::{PacketRef, PerSide, Side, Timestamp};
use crate::model::ids::ConnectionId;

/// A connection is no longer compared with others after this many of its messages had no copy.
const MAX_UNMATCHED_MESSAGES: u32 = 1_024;
/// A connection is no longer compared with others after this many matches were wrong.
const MAX_REJECTED_LEGS: usize = 4;
/// A direction is verified after this many frames have appeared on both legs.
const REQUIRED_MATCH_COUNT: u32 = 16;
/// The largest number of frames that are stored while they are inside the proxy.
const MAX_IN_FLIGHT_FRAMES: usize = 256;
/// A proxy is assumed to forward a frame within this time.
pub const MAX_FORWARDING_DELAY: Duration = Duration::from_secs(2);

/// The progress of one connection from unmatched through matched to verified.
#[derive(Default)]
pub struct LegMatching {
    unmatched_message_count: u32,
    /// The connections that were wrongly taken for the other leg.
    pub rejected_legs: SmallVec<[ConnectionId; 1]>,
    /// The connection that last had a copy of a heartbeat, and the sender of that heartbeat.
    pub heartbeat_match: Option<(ConnectionId, Side)>,
    /// The broker's frames up to this count were analyzed on the upstream leg before the match.
    pub analyzed_frame_count: u64,
    /// Whether the broker's state, which lists the upstream leg, has yet to be applied to this downstream leg.
    pub needs_state_join: bool,
    /// This is set on the downstream leg while a match is being verified.
    pub verification: Option<Verification>,
}

/// The comparison of two legs since their match.
pub struct Verification {
    pub matched: PacketRef,
    /// Whether the match rests only on the timing of heartbeats.
    pub is_by_heartbeats: bool,
    pub directions: PerSide<DirectionCheck>,
}

impl LegMatching {
    pub fn count_unmatched_message(&mut self) {
        self.unmatched_message_count += 1;
    }

    pub fn is_exhausted(&self) -> bool {
        self.unmatched_message_count >= MAX_UNMATCHED_MESSAGES || self.rejected_legs.len() >= MAX_REJECTED_LEGS
    }
}

/// Checks that the follower of one direction repeats the frames of its leader.
#[derive(Default)]
pub struct DirectionCheck {
    /// The digests and the times of the leader's frames that the follower has not had yet.
    in_flight: VecDeque<(u64, Timestamp)>,
    /// Whether a frame has not been stored in `in_flight`, after which none is.
    has_overflowed: bool,
    /// The largest number of frames that the leader had before the check began, and that the follower may still have.
    earlier_frame_count: u64,
    match_count: u32,
}

impl DirectionCheck {
    pub fn new(earlier_frame_count: u64) -> Self {
        Self { earlier_frame_count, ..Self::default() }
    }

    pub fn is_verified(&self) -> bool {
        self.match_count >= REQUIRED_MATCH_COUNT || (self.has_overflowed && self.in_flight.is_empty())
    }

    pub fn record_leader_frame(&mut self, digest: u64, time: Timestamp) {
        self.has_overflowed |= self.in_flight.len() == MAX_IN_FLIGHT_FRAMES;
        if !self.has_overflowed && !self.is_verified() {
            self.in_flight.push_back((digest, time));
        }
    }

    /// Returns whether the leader can have had the follower's frame with `digest`. `is_numbered` states that the digest
    /// covers a sequence number, so that a match shows that no earlier frame is left.
    pub fn check_follower_frame(&mut self, digest: u64, is_numbered: bool) -> bool {
        if self.is_verified() {
            return true;
        }
        let Some(index) = self.in_flight.iter().position(|&(listed, _)| listed == digest) else {
            let is_earlier_frame = self.earlier_frame_count > 0;
            self.earlier_frame_count -= u64::from(is_earlier_frame);
            return is_earlier_frame;
        };
        self.in_flight.drain(..=index);
        self.match_count += 1;
        if is_numbered {
            self.earlier_frame_count = 0;
        }
        true
    }

    /// Returns whether the follower has repeated no frame at all, although the first one is overdue at `now`.
    pub fn is_unforwarded(&self, now: Timestamp) -> bool {
        let is_overdue = |&(_, time): &(u64, Timestamp)| now.duration_since(time) > MAX_FORWARDING_DELAY;
        self.match_count == 0 && self.in_flight.front().is_some_and(is_overdue)
    }
}
