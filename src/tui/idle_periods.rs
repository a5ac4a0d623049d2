//! The idle periods of one direction of a connection, measured against its heartbeat timeout.

use std::time::Duration;

use super::analysis_state::AnalysisState;
use crate::base::{PacketRef, Side, Timestamp};
use crate::history::Burst;
use crate::model::ConnectionId;

/// A period in which one side of a connection sent nothing.
#[derive(Clone, Copy)]
pub struct IdlePeriod {
    /// The last packet before the period.
    pub start: PacketRef,
    pub end_time: Timestamp,
    /// Whether no burst follows the period.
    pub is_last: bool,
}

impl IdlePeriod {
    pub fn get_duration(&self) -> Duration {
        self.end_time.duration_since(self.start.time)
    }
}

/// The bursts that one side of a connection has sent.
#[derive(Clone, Copy)]
pub struct DirectionActivity<'a> {
    pub bursts: &'a [Burst],
    /// The heartbeat timeout that applies to the sender, if it is known.
    pub timeout: Option<Duration>,
    /// The time up to which the connection was observed.
    pub end_time: Timestamp,
}

impl<'a> DirectionActivity<'a> {
    /// Returns the activity of `sender` up to `current_time`, which is empty if the model has aggregated the
    /// connection.
    ///
    /// `is_ticking` is whether the input's clock advances without packets.
    pub fn new(
        state: &'a AnalysisState,
        connection_id: ConnectionId,
        sender: Side,
        current_time: Timestamp,
        is_ticking: bool,
    ) -> Self {
        let Some(connection) = state.analysis.get_model().connections.get(connection_id) else {
            return Self { bursts: &[], timeout: None, end_time: current_time };
        };
        // The time after the last packet counts as idle only while a live capture is still tracking the connection.
        let is_observed = is_ticking && !connection.is_released;
        let last_packet = connection.stats.iter().filter_map(|stats| stats.last_packet).max();
        let end_packet = connection.ended.or(last_packet.filter(|_| !is_observed));
        Self {
            bursts: state.get_history().bursts.get_bursts(connection_id, sender),
            timeout: connection.get_heartbeat_timeout(sender).map(|(timeout, _)| timeout),
            end_time: end_packet.map_or(current_time, |packet_ref| packet_ref.time.min(current_time)),
        }
    }

    /// Returns the time from the last burst to `end_time`.
    pub fn get_current_idle_time(&self) -> Duration {
        self.bursts.last().map_or(Duration::ZERO, |burst| self.end_time.duration_since(burst.last.time))
    }

    /// Iterates over the period after each burst, except those in which the capture lost bytes.
    pub fn iter_idle_periods(&self) -> impl Iterator<Item = IdlePeriod> {
        self.bursts.iter().enumerate().filter_map(|(index, burst)| match self.bursts.get(index + 1) {
            Some(next) if next.follows_gap => None,
            Some(next) => {
                Some(IdlePeriod { start: burst.last, end_time: next.first.time.min(self.end_time), is_last: false })
            }
            None => Some(IdlePeriod { start: burst.last, end_time: self.end_time, is_last: true }),
        })
    }

    pub fn find_longest_idle_period(&self) -> Option<IdlePeriod> {
        self.iter_idle_periods().max_by_key(IdlePeriod::get_duration)
    }

    /// Returns 2 if `idle_time` exceeds twice the timeout, 1 if it exceeds the timeout, and otherwise 0.
    pub fn get_timeout_level(&self, idle_time: Duration) -> usize {
        match self.timeout {
            Some(timeout) if idle_time > timeout * 2 => 2,
            Some(timeout) if idle_time > timeout => 1,
            _ => 0,
        }
    }
}
