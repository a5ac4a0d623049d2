//! The frame size limit, channel limit and heartbeat timeouts that are in effect on a connection.

use std::time::Duration;

use crate::base::{PerSide, Side};

/// The source of a heartbeat timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HeartbeatSource {
    Negotiated,
    /// The timeout was set with `--heartbeat`.
    #[serde(rename = "given")]
    Configured,
    /// The timeout was read from the broker's state.
    #[serde(rename = "broker")]
    BrokerState,
    /// The timeout was estimated from the intervals between heartbeats.
    Inferred,
}

/// The limits and timeouts that are in effect. A value is `None` if it is unknown.
#[derive(Default)]
pub struct ConnectionParameters {
    /// The largest frame that each side may send, in bytes. Zero means no limit.
    pub frame_max: PerSide<Option<u32>>,
    pub channel_max: Option<u16>,
    /// The longest time for which each side may send nothing. Zero means that heartbeats are disabled.
    pub heartbeat_timeouts: PerSide<Option<(Duration, HeartbeatSource)>>,
}

impl ConnectionParameters {
    /// Creates the parameters of a new connection. `configured_timeout` applies until a handshake replaces it.
    pub(super) fn new(configured_timeout: Option<Duration>) -> Self {
        let timeout = configured_timeout.map(|timeout| (timeout, HeartbeatSource::Configured));
        Self { heartbeat_timeouts: PerSide::new(timeout, timeout), ..Self::default() }
    }

    /// Sets the negotiated limits on what `side` sends.
    pub(crate) fn set_negotiated(&mut self, side: Side, frame_max: u32, heartbeat_timeout: Duration) {
        self.frame_max[side] = Some(frame_max);
        self.heartbeat_timeouts[side] = Some((heartbeat_timeout, HeartbeatSource::Negotiated));
    }

    /// Sets the heartbeat timeout of `side` to an estimate, unless a negotiated or configured value is known.
    pub(super) fn infer_heartbeat_timeout(&mut self, side: Side, timeout: Duration) {
        if matches!(self.heartbeat_timeouts[side], None | Some((_, HeartbeatSource::Inferred))) {
            self.heartbeat_timeouts[side] = Some((timeout, HeartbeatSource::Inferred));
        }
    }
}
