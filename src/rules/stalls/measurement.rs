//! Measures for how long a channel has provably made no progress.

use std::time::Duration;

use crate::base::{PacketRef, Side};
use crate::rules::engine::{ChannelContext, Decision, Rule};

/// If the whole capture has no packet for this long, it may have been paused.
const MIN_CAPTURE_PAUSE: Duration = Duration::from_secs(5);

/// Returns the reason why the whole connection makes no progress, in which case no consumer is at fault.
pub fn find_connection_stall_reason(context: &ChannelContext) -> Option<&'static str> {
    let connection = context.connection;
    if connection.blocked.is_some() || connection.stats[Side::Broker].zero_window_since.is_some() {
        return Some("the broker is not reading from the connection, so acks cannot reach it");
    }
    let (timeout, _) = connection.get_heartbeat_timeout(Side::Client)?;
    let silence = context.packet_ref.duration_since(connection.stats[Side::Client].last_data?);
    (silence > timeout * 2).then_some("the client is silent, which the heartbeat rules report")
}

/// Returns the time for which the channel has been observed without a gap since `start`, if it reaches `threshold`.
///
/// If only the elapsed time reaches `threshold`, this logs that `rule` is withheld.
pub fn measure_stall(
    context: &mut ChannelContext,
    rule: &'static Rule,
    start: PacketRef,
    threshold: Duration,
) -> Option<Duration> {
    let now = context.packet_ref;
    let is_overdue = now.duration_since(start) >= threshold;
    if !context.model.is_channel_gap_free_since(context.channel, start) {
        if is_overdue {
            context.log_incomplete_channel(rule);
        }
        return None;
    }

    // The gap that a paused capture leaves is detected only at the connection's next packet.
    let last_packet = context.connection.stats.iter().filter_map(|stats| stats.last_packet).max()?;
    let may_be_paused = context.channel.ended.is_none()
        && context.model.get_longest_idle_period(last_packet.time, now.time) >= MIN_CAPTURE_PAUSE;
    let observed_until = if may_be_paused { last_packet } else { now };
    let duration = observed_until.duration_since(start);
    if duration < threshold && is_overdue {
        let reason = "the capture may have been paused since the connection's last packet";
        context.log_decision(rule, Decision::Withheld, reason);
    }
    (duration >= threshold).then_some(duration)
}
