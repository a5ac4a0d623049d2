//! Records each client's protocol and heartbeat timeout, and how its connections and channels ended.

use super::context::EventContext;
use crate::base::Side;
use crate::filter::ReportRecord;
use crate::model::{CloseFrame, HeartbeatSource};
use crate::report::count_channels;
use crate::snapshot::format::{CloseKind, Snapshot};

/// Adds the `close` of a channel to the record of its client in `snapshot`.
pub fn record_channel_close(snapshot: &mut Snapshot, context: &mut EventContext<'_>, close: &CloseFrame) {
    if context.is_route_selected(None, None) {
        let client = snapshot.clients.entry(context.normalize_client_name()).or_default();
        client.channel_ends.insert(classify_close(close).to_stored_value());
    }
}

/// Adds the finalized connection of `context` to the record of its client in `snapshot`.
pub fn record_connection(snapshot: &mut Snapshot, context: &mut EventContext<'_>) {
    let EventContext { model, connection, filter, .. } = *context;
    // A connection that never opened is a health check, or an attempt on a broker that was still starting.
    let was_open = connection.opened.is_some() || connection.is_midstream;
    let is_proxy_leg = connection.proxy_leg_of.is_some();
    if !was_open || is_proxy_leg || !filter.matches_record(&ReportRecord::Connection(model, connection)) {
        return;
    }
    let client = snapshot.clients.entry(context.normalize_client_name()).or_default();
    *client.connections_opened.get_or_insert(0) += 1;
    *client.channels_opened.get_or_insert(0) += count_channels(model, connection);
    // An inferred timeout varies with timing, so only a negotiated one is recorded.
    if let Some((timeout, HeartbeatSource::Negotiated)) = connection.parameters.heartbeat_timeouts[Side::Broker] {
        client.heartbeat.insert(timeout.as_secs());
    }
    let version = if connection.is_v10() { "1.0" } else { "0-9-1" };
    let transport = if connection.tls.is_some() { " over TLS" } else { "" };
    client.protocol.insert(format!("AMQP {version}{transport}"));
    let close_kind = match (&connection.close, connection.tcp_close) {
        (Some(close), _) => classify_close(close),
        (None, Some(tcp_close)) => CloseKind::Dropped { sender: tcp_close.sender },
        (None, None) => CloseKind::LeftOpen,
    };
    client.connection_ends.insert(close_kind.to_stored_value());
}

/// Reduces `close` to its sender and its error condition or reply code. The reply text is dropped, because it contains
/// delivery tags and differs between broker versions.
fn classify_close(close: &CloseFrame) -> CloseKind {
    let error = match &close.condition {
        _ if !close.is_error() => None,
        Some(condition) => Some(condition.to_string()),
        None => close.reply_code.map(|code| code.to_string()),
    };
    CloseKind::Closed { sender: close.sender, error }
}
