//! Applies what a connection carries besides frames: the timing of its segments, gaps, and TCP and TLS events.

use super::{broker_state, connections};
use crate::base::Side;
use crate::model::connection::{DirectionStats, HandshakePhase, TcpClose};
use crate::model::context::ConnectionContext;
use crate::model::event::{EventKind, EventListener};
use crate::stream::TransportEvent;
use crate::wire::Protocol;

/// Records a segment with `byte_count` bytes of in-order payload.
#[inline(always)]
pub fn record_data(context: &mut ConnectionContext<'_, impl EventListener>, sender: Side, byte_count: usize) {
    let packet_ref = *context.packet_ref;
    let (stats, peer_stats) = context.get_connection_mut().stats.get_pair_mut(sender);
    stats.record_segment(packet_ref, byte_count, peer_stats);
    let stats = record_packet(context, sender, Some(sender));
    stats.last_data = Some(packet_ref);
    stats.unanswered_since = None;
}

/// Records a TCP acknowledgement without payload.
#[inline(always)]
pub fn record_bare_ack(context: &mut ConnectionContext<'_, impl EventListener>, sender: Side) {
    let packet_ref = *context.packet_ref;
    record_packet(context, sender, None).last_bare_ack = Some(packet_ref);
}

/// Records a packet from `sender`, and returns the statistics of that direction. `data_sender` is `sender` if the
/// packet has payload.
///
/// Every packet is also a point in time at which both directions are checked for stalls.
#[inline(always)]
fn record_packet<'c>(
    context: &'c mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    data_sender: Option<Side>,
) -> &'c mut DirectionStats {
    let packet_ref = *context.packet_ref;
    if context.get_connection().stats.iter().any(|stats| stats.may_be_stalled(packet_ref)) {
        report_stalls(context, data_sender);
    }
    let (stats, peer_stats) = context.get_connection_mut().stats.get_pair_mut(sender);
    stats.last_packet = Some(packet_ref);
    peer_stats.unanswered_since = None;
    stats
}

/// Emits an event for each side that has exceeded its heartbeat timeout or has a closed receive window.
/// `data_sender` is the side whose idle period the current packet ends.
#[cold]
fn report_stalls(context: &mut ConnectionContext<'_, impl EventListener>, data_sender: Option<Side>) {
    let connection = context.get_connection();
    if connection.ended.is_some() {
        return;
    }
    let is_upstream_leg = connection.proxy_leg_of.is_some();
    let packet_ref = *context.packet_ref;
    for side in Side::BOTH {
        let connection = context.get_connection_mut();
        let timeout = connection.get_heartbeat_timeout(side).map(|(timeout, _)| timeout);
        let Some(last_data) = connection.get_silence_start(side) else { continue };
        let stats = &mut connection.stats[side];
        let idle_time = packet_ref.duration_since(last_data);
        stats.longest_idle_time = stats.longest_idle_time.max(idle_time);
        let has_ended = data_sender == Some(side);
        if has_ended {
            stats.record_idle_period(last_data, packet_ref, timeout);
        }
        if is_upstream_leg {
            continue;
        }
        let zero_window_since = stats.zero_window_since;
        if timeout.is_some_and(|timeout| idle_time > timeout) {
            context.emit(EventKind::Silent { side, has_ended });
        }
        if let Some(since) = zero_window_since {
            context.emit(EventKind::ZeroWindow { side, since, has_ended: false });
        }
    }
}

/// Records that `sender` has started to use `protocol`.
pub fn record_protocol(context: &mut ConnectionContext<'_, impl EventListener>, sender: Side, protocol: Protocol) {
    let packet_ref = *context.packet_ref;
    context.get_connection_mut().record_protocol(sender, protocol, packet_ref);
    if protocol == Protocol::Tls {
        broker_state::join_connection(context);
    }
    context.emit(EventKind::ProtocolDetected(sender));
}

pub fn apply_transport_event(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    event: TransportEvent,
) {
    let packet_ref = *context.packet_ref;
    let connection = context.get_connection_mut();
    match event {
        TransportEvent::Accepted | TransportEvent::Ack => {
            record_packet(context, sender, None);
        }
        TransportEvent::RetransmissionOrOutOfOrder => {
            // It is unknown when the missing bytes were first sent. `last_data` is therefore advanced before the
            // stall check, so that the time before this segment is not reported as an idle period.
            let previous_data = connection.stats[sender].last_data.replace(packet_ref);
            record_packet(context, sender, Some(sender)).record_retransmission(packet_ref, previous_data);
        }
        TransportEvent::ZeroWindow => connection.stats[sender].zero_window_since = Some(packet_ref),
        TransportEvent::WindowReopened => {
            let stats = &mut connection.stats[sender];
            if let Some(since) = stats.zero_window_since.take() {
                stats.window_reopened = Some(packet_ref);
                // A connection is otherwise joined at its first frame, which the closed window can have delayed.
                if connection.handshake.phase == HandshakePhase::Initial {
                    broker_state::join_connection(context);
                }
                context.emit(EventKind::ZeroWindow { side: sender, since, has_ended: true });
            }
        }
        TransportEvent::Unidirectional => {
            connection.is_unidirectional = true;
            context.emit(EventKind::Unidirectional(sender));
        }
        TransportEvent::Closed(kind) => {
            report_stalls(context, None);
            context.get_connection_mut().tcp_close = Some(TcpClose { packet_ref, sender, kind });
            connections::end_connection(context);
            // This comes last, so that listeners of the events above still see the packet before the close.
            context.get_connection_mut().stats[sender].last_packet = Some(packet_ref);
        }
    }
}
