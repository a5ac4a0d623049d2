//! Decides whether a broker caused the end of a connection, and counts what the connection held.

use std::time::Duration;

use super::incident::{ClientImpact, IncidentCause};
use crate::base::{PacketRef, Side};
use crate::model::{CloseCause, Connection, HandshakePhase};
use crate::rules::engine::ConnectionContext;

/// The end or the blocking of a connection by its broker.
pub struct Loss {
    pub cause: IncidentCause,
    pub packet_ref: PacketRef,
    pub reason: Option<String>,
}

impl Loss {
    /// Returns the loss of the ended `connection`, or `None` if its client caused the end or the cause is unknown.
    pub fn from_ended_connection(connection: &Connection) -> Option<Self> {
        if connection.handshake.phase != HandshakePhase::Open {
            return None;
        }
        if let Some(close) = &connection.close {
            let is_forced = matches!(close.get_cause(), CloseCause::Shutdown | CloseCause::ClosedByOperator);
            let reason = Some(close.to_string());
            let loss = Self { cause: IncidentCause::ForcedClose, packet_ref: close.packet_ref, reason };
            return (close.sender == Side::Broker && is_forced).then_some(loss);
        }
        let tcp_close = connection.tcp_close?;
        if connection.has_close_ok || connection.stats.iter().any(|stats| stats.is_desynchronized()) {
            return None;
        }
        let get_silence = |side| {
            let last_data = connection.stats[side].last_data;
            last_data.map_or(Duration::ZERO, |last_data| tcp_close.packet_ref.duration_since(last_data))
        };
        let is_silent =
            |side| connection.get_heartbeat_timeout(side).is_some_and(|(timeout, _)| get_silence(side) > timeout);
        // A broker that drops a silent client is working as it should.
        let cause = match (tcp_close.sender, is_silent(Side::Client), is_silent(Side::Broker)) {
            (Side::Broker, true, false) | (Side::Client, _, false) | (Side::Client, true, true) => return None,
            (Side::Broker, ..) => IncidentCause::Dropped,
            (Side::Client, false, true) => IncidentCause::Unresponsive,
        };
        Some(Self { cause, packet_ref: tcp_close.packet_ref, reason: None })
    }
}

/// Adds the consumers, deliveries and publishes that the ended connection of `context` had to `impact`.
pub fn count_lost_state(context: &ConnectionContext, impact: &mut ClientImpact) {
    let connection = context.connection;
    impact.is_partial |= !Side::BOTH.into_iter().all(|side| connection.is_gap_free_from_start(side));
    impact.unacked_count += context.count_unacked_on_connection();
    for (_, channel) in context.iter_open_channels() {
        impact.unconfirmed_count += channel.unconfirmed_at_end;
        for &consumer_id in &channel.consumers {
            let consumer = &context.model.consumers[consumer_id];
            if !consumer.is_polling && consumer.stopped == connection.ended.map(|ended| (ended, None)) {
                let queue = context.get_queue_key(consumer_id);
                impact.consumer_count += 1;
                *impact.missing_consumers.entry(queue).or_default() += 1;
            }
        }
    }
}
