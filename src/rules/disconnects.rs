//! Reports connections that end without a close handshake, unless another rule explains the end.
//!
//! Each such end is first a provisional `abrupt-close`. Later connections can reveal it to be an `idle-cut` or a
//! `heartbeat-timeout`.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::engine::{ConnectionContext, Decision, Evidence, Occurrence, OccurrenceHandle, RuleGroup, declare_rules};
use super::heartbeats::{HEARTBEAT_TIMEOUT, get_fatal_silence};
use super::idle_cuts::{IdleClose, find_last_activity};
use super::silence::{Silence, SilenceCause, find_packet_loss, find_silence_cause};
use crate::base::Side;
use crate::base::text::{HumanDuration, format_count};
use crate::capture::Endpoint;
use crate::model::{ClientId, ConnectionId, DirectionStats, EventKind, HandshakePhase, TcpClose};

declare_rules! {
    ABRUPT_CLOSE = "abrupt-close", Warning, Core, nondeterministic {
        when: "TCP ends without an AMQP close, and no other rule says why. A note if the client left with nothing in \
               flight.",
        why: "A process was killed or exited without closing, a broker node went down, or something in between cut the \
              connection. Unacked deliveries are requeued, and the last publishes may be lost.",
        fix: "close the connection before the program exits; if it was killed or crashed, find out why",
    }
    IDLE_CUT = "idle-cut", Warning, Usage, nondeterministic {
        when: "Two or more connections are cut after the same idle time, on either side of a proxy. TLS need not be \
               decrypted.",
        why: "A proxy, load balancer or NAT expires connections that carry nothing. Consumers then stop receiving, and \
              publishers fail on their next message.",
        fix: "set a heartbeat timeout below that idle time, or raise the proxy's timeout",
    }
}

/// The maximum number of disconnects that later connections can still explain.
const MAX_RECENT_DISCONNECTS: usize = 256;
/// The shortest silence that is attributed to a heartbeat timeout.
const MIN_TIMEOUT: Duration = Duration::from_secs(2);
/// A connection from the same address within this time after a disconnect is treated as its reconnect.
const RECONNECT_WINDOW: Duration = Duration::from_secs(300);
/// A longer silence than this multiple of the heartbeat timeout does not match that timeout.
const MAX_SILENCE_FACTOR: f64 = 4.2;

/// A TCP close without a close handshake.
struct UnexplainedDisconnect {
    tcp_close: TcpClose,
    broker_endpoint: Endpoint,
    client: ClientId,
    /// This is set if an idle timeout can have caused `tcp_close`.
    idle_close: Option<IdleClose>,
    /// The time without data from the side that was dropped, and its cause. This is set only while that side's
    /// heartbeat timeout is unknown.
    peer_silence: Option<(Duration, SilenceCause)>,
    occurrence: Occurrence,
    /// The `abrupt-close`. This is `None` if a close frame may be in bytes that are encrypted.
    handle: Option<OccurrenceHandle>,
    is_idle_cut: bool,
}

/// The state of the rules about unexplained disconnects.
#[derive(Default)]
pub struct DisconnectRules {
    /// The recent disconnects, oldest first.
    disconnects: VecDeque<UnexplainedDisconnect>,
    /// The `abrupt-close` of each connection that is not finalized. The broker's close frame can follow the client's
    /// FIN.
    handles: HashMap<ConnectionId, OccurrenceHandle>,
}

impl RuleGroup for DisconnectRules {
    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        match kind {
            EventKind::ConnectionEnded => self.handle_connection_end(context),
            EventKind::ConnectionOpened if !self.disconnects.is_empty() => self.check_reconnect(context),
            EventKind::ConnectionClosing(_) => {
                if let Some(handle) = self.handles.remove(&context.connection_id) {
                    context.withdraw_occurrence(handle, "a close frame arrived after the TCP close");
                }
            }
            EventKind::ConnectionFinalized => {
                self.handles.remove(&context.connection_id);
                context.release_connection_state();
            }
            _ => {}
        }
    }
}

impl DisconnectRules {
    fn handle_connection_end(&mut self, context: &mut ConnectionContext) {
        let connection = context.connection;
        let Some(tcp_close) = connection.tcp_close else { return };
        let is_encrypted = connection.is_undecrypted();
        if connection.close.is_some()
            || connection.has_close_ok
            || (connection.handshake.phase != HandshakePhase::Open && !is_encrypted)
            || !context.check_disconnect_unexplained(&ABRUPT_CLOSE)
        {
            return;
        }
        if is_encrypted || !connection.stats.iter().all(is_final_frame_captured) {
            let reason = "the close frame may be in bytes that are missing or encrypted";
            context.log_decision(&ABRUPT_CLOSE, Decision::Withheld, reason);
            if !is_encrypted {
                return;
            }
        }

        let peer = tcp_close.sender.get_peer();
        let start = connection.stats[peer].last_data.unwrap_or(connection.peers.first_packet);
        let silence = Silence { side: peer, start, end: tcp_close.packet_ref };
        let is_timeout_unknown = connection.is_midstream && connection.get_heartbeat_timeout(peer).is_none();
        let peer_silence = (is_timeout_unknown && !is_encrypted && silence.get_duration() >= MIN_TIMEOUT)
            .then(|| (silence.get_duration(), find_silence_cause(context, silence)));
        if peer_silence.is_some() {
            let reason = "the capture starts midstream, so the heartbeat timeout is unknown";
            context.log_decision(&HEARTBEAT_TIMEOUT, Decision::Withheld, reason);
        }
        let mut idle_close = IdleClose::from_disconnect(context, tcp_close);
        if idle_close.take_if(|_| connection.is_unidirectional).is_some() {
            let reason = "only one direction was captured, so the idle time is unknown";
            context.log_decision(&IDLE_CUT, Decision::Withheld, reason);
        }
        if is_encrypted && idle_close.is_none() {
            return;
        }

        let occurrence =
            describe_abrupt_close(context, tcp_close, peer_silence.as_ref().map(|&(duration, _)| duration));
        let handle =
            (!is_encrypted).then(|| context.open_occurrence(&ABRUPT_CLOSE, tcp_close.sender, occurrence.clone()));
        self.handles.extend(handle.map(|handle| (context.connection_id, handle)));
        if self.disconnects.len() == MAX_RECENT_DISCONNECTS
            && let Some(handle) = self.disconnects.pop_front().and_then(|oldest| oldest.handle)
        {
            context.finalize_occurrence(handle);
        }
        self.disconnects.push_back(UnexplainedDisconnect {
            tcp_close,
            broker_endpoint: connection.peers.endpoints[Side::Broker],
            client: connection.client,
            idle_close,
            peer_silence,
            occurrence,
            handle,
            is_idle_cut: false,
        });
        if let Some(idle_close) = idle_close {
            self.drop_upstream_cut(context, &idle_close);
            self.check_idle_cut(context);
        }
    }

    /// Drops the close of a proxy's upstream leg, if `newest` and an earlier disconnect are the two legs of one cut.
    /// The model cannot match legs that are encrypted or have no traffic.
    fn drop_upstream_cut(&mut self, context: &mut ConnectionContext, newest: &IdleClose) {
        let upstream_index = self.disconnects.iter().enumerate().find_map(|(index, other)| {
            let other = other.idle_close.filter(|_| !other.is_idle_cut)?;
            let newest_index = newest.is_upstream_leg_of(&other).then(|| self.disconnects.len() - 1);
            other.is_upstream_leg_of(newest).then_some(index).or(newest_index)
        });
        if let Some(handle) = upstream_index.and_then(|index| self.disconnects.remove(index)?.handle) {
            context.replace_occurrence(handle, "the proxy has closed its other leg at the same time");
        }
    }

    /// Raises `idle-cut` if the event's disconnect repeats the idle time of an earlier one.
    fn check_idle_cut(&mut self, context: &mut ConnectionContext) {
        let subject = Some(context.connection.sequential_id);
        let Some(newest) = self.disconnects.back().filter(|newest| newest.occurrence.subject.connection == subject)
        else {
            return;
        };
        let Some(idle_close) = newest.idle_close else { return };
        let is_repeated = |other: &&UnexplainedDisconnect| {
            other.idle_close.is_some_and(|earlier| idle_close.repeats_timeout_of(&earlier))
        };
        let Some(earlier) = self.disconnects.iter().find(is_repeated) else { return };

        let evidence: Vec<Evidence> = [&earlier.occurrence.evidence[..], &newest.occurrence.evidence].concat();
        let timeout = HumanDuration(idle_close.idle_time);
        let connections = match idle_close.tcp_close.sender {
            Side::Broker => format!("connections to {}", idle_close.broker_endpoint),
            Side::Client => format!("connections from {}", idle_close.closing_endpoint.get_ip()),
        };
        let is_unreported = |other: &&mut UnexplainedDisconnect| {
            !other.is_idle_cut && other.idle_close.is_some_and(|other| idle_close.is_similar_to(&other))
        };
        for disconnect in self.disconnects.iter_mut().filter(is_unreported) {
            disconnect.is_idle_cut = true;
            if let Some(handle) = disconnect.handle {
                context.replace_occurrence(handle, "idle-cut explains the end of the connection");
            }
            let finding_id = context.raise_finding_with(&IDLE_CUT, idle_close.get_timer_address(), |context| {
                context
                    .create_occurrence(format!("{connections} are cut after {timeout} without traffic"))
                    .with_evidence(evidence.clone())
                    .with_cost("each idle connection is lost, with its consumers")
                    .with_fix(format!(
                        "set a heartbeat timeout below {timeout}, or raise the timeout of the proxy or NAT in between"
                    ))
            });
            context.add_finding_connections(finding_id, disconnect.occurrence.subject.connection);
        }
    }

    /// Replaces the `abrupt-close` of a midstream connection with `heartbeat-timeout`, if the event's connection is its
    /// reconnect and negotiates a timeout that explains the silence.
    fn check_reconnect(&mut self, context: &mut ConnectionContext) {
        let connection = context.connection;
        let disconnect = self.disconnects.iter_mut().rfind(|disconnect| {
            disconnect.peer_silence.is_some()
                && !disconnect.is_idle_cut
                && disconnect.occurrence.subject.address.map(Endpoint::get_ip)
                    == Some(connection.get_client_address().get_ip())
                && disconnect.broker_endpoint == connection.peers.endpoints[Side::Broker]
                && context.packet_ref.duration_since(disconnect.tcp_close.packet_ref) < RECONNECT_WINDOW
        });
        let Some(disconnect) = disconnect else { return };
        let closer = disconnect.tcp_close.sender;
        let silent_side = closer.get_peer();
        let Some(((silence, cause), handle)) = disconnect.peer_silence.take().zip(disconnect.handle) else { return };
        let Some((timeout, _)) = connection.get_heartbeat_timeout(silent_side) else { return };

        // Unrelated programs can share an address, so the silence must have both bounds that this timeout implies.
        let expected_silence = get_fatal_silence(silent_side, timeout)..timeout.mul_f64(MAX_SILENCE_FACTOR);
        if !expected_silence.contains(&silence) && disconnect.client != connection.client {
            let reason =
                "an earlier disconnect at this address does not match the heartbeat timeout of this connection";
            context.log_decision(&HEARTBEAT_TIMEOUT, Decision::Withheld, reason);
            return;
        }
        let message = format!(
            "the {closer} dropped the connection after the {silent_side} had sent nothing for {}; \
             the heartbeat timeout of its next connection is {}",
            HumanDuration(silence),
            HumanDuration(timeout)
        );
        let occurrence = cause
            .apply_to(Occurrence { message, downgrade_reason: None, ..disconnect.occurrence.clone() })
            .with_evidence(context.create_tune_frame_evidence());
        context.replace_occurrence(handle, "the client's reconnect shows that a heartbeat timeout expired");
        context.raise_finding(&HEARTBEAT_TIMEOUT, silent_side, occurrence);
    }
}

/// Returns whether no bytes of a direction are missing after its last decoded frame.
fn is_final_frame_captured(stats: &DirectionStats) -> bool {
    stats.last_frame.is_none_or(|(packet_ref, _)| stats.is_gap_free_since(packet_ref)) && !stats.is_desynchronized()
}

/// Describes `tcp_close`. `peer_silence` is the duration in [`UnexplainedDisconnect::peer_silence`].
fn describe_abrupt_close(
    context: &ConnectionContext,
    tcp_close: TcpClose,
    peer_silence: Option<Duration>,
) -> Occurrence {
    let closer = tcp_close.sender;
    let peer = closer.get_peer();
    let last_activity = find_last_activity(context.connection, tcp_close);
    let idle_time = last_activity.map_or(Duration::ZERO, |packet_ref| tcp_close.packet_ref.duration_since(packet_ref));
    // A proxy that relays the broker's close has received it on its upstream leg before.
    let is_closed_by_proxy = closer == Side::Broker
        && (context.model.get_upstream_leg(context.connection))
            .is_some_and(|upstream| upstream.tcp_close.is_none_or(|close| close.sender == Side::Client));
    let mut message = if is_closed_by_proxy {
        format!("the proxy at {} ended the connection", context.connection.peers.endpoints[Side::Broker])
    } else {
        format!("the {closer} ended the connection without closing it")
    };
    if let Some(silence) = peer_silence.map(HumanDuration) {
        message +=
            &format!(", after the {peer} had sent nothing for {silence}: a heartbeat timeout is the likely cause");
    }
    let last_frames = Side::BOTH
        .into_iter()
        .filter_map(|side| context.create_last_frame_evidence(side, format!("the {side}'s last")));
    let is_unidirectional = context.connection.is_unidirectional || !context.connection.stats[peer].has_packets();
    let occurrence = context
        .create_occurrence(message)
        .with_evidence(last_frames)
        .with_evidence([
            context.create_tcp_close_evidence(tcp_close, format!("after {} without traffic", HumanDuration(idle_time)))
        ])
        .mark_suspected_if(is_unidirectional, "only one direction was captured");

    let unconfirmed_count: u64 = context.iter_open_channels().map(|(_, channel)| channel.unconfirmed_at_end).sum();
    if closer == Side::Client && context.count_unacked_on_connection() + unconfirmed_count == 0 {
        return occurrence.downgrade_to_note("the client disconnected with no unacked delivery or unconfirmed publish");
    }
    let mut cost = context.describe_disconnect_cost("the connection was lost");
    if unconfirmed_count > 0 {
        cost += &format!("; {} had no confirm", format_count(unconfirmed_count, "publish"));
    }
    let occurrence = occurrence.with_cost(cost);
    if let Some(cause) = find_packet_loss(context).filter(|_| is_closed_by_proxy) {
        return cause.apply_to(occurrence);
    }
    match (closer, peer_silence) {
        (_, Some(_)) => occurrence
            .with_fix("give the heartbeat timeout with `--heartbeat SECONDS` to make sure, or capture the handshake"),
        (Side::Broker, None) if is_closed_by_proxy => occurrence
            .with_fix("look in the proxy's log at this time, for a timeout, a reload or a failed health check"),
        (Side::Broker, None) => {
            occurrence.with_fix("look in the broker's log at this time, and at any proxy or firewall in between")
        }
        (Side::Client, None) if context.connection.blocked.is_some() => {
            occurrence.with_fix("clear the broker's resource alarm: it does not read a close from a blocked connection")
        }
        (Side::Client, None) => occurrence,
    }
}
