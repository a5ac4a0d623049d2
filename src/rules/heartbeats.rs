//! Reports a side that sends nothing for longer than its heartbeat timeout allows, and the disconnect that follows.

use std::time::Duration;

use foldhash::HashMap;

use super::engine::{
    ConnectionContext, Decision, Evidence, Occurrence, OccurrenceHandle, Rule, RuleContext, RuleGroup, declare_rules,
};
use super::silence::{Silence, describe_silence};
use crate::base::text::HumanDuration;
use crate::base::{PacketRef, PerSide, Side};
use crate::model::{
    CloseCause, CloseFrame, Connection, ConnectionId, EventKind, Fact, FactSource, HandshakePhase, HeartbeatSource,
};

declare_rules! {
    HEARTBEAT_GAP = "heartbeat-gap", Warning, Core, nondeterministic {
        when: "A side sent no byte for over 1.5 times the heartbeat timeout.",
        why: "From twice the timeout on, its peer may drop the connection. If the silent side's host still answers \
              TCP, its program is stuck: many clients send heartbeats only while their I/O loop runs, so a slow \
              handler silences them. If the host is silent too, the network or the machine is at fault. On a \
              connection that was joined late, the timeout is inferred from the spacing of heartbeats, or given with \
              `--heartbeat`.",
        fix: "keep the connection's I/O loop running: do slow work on another thread, or raise the heartbeat timeout",
    }
    HEARTBEAT_TIMEOUT = "heartbeat-timeout", Error, Core {
        when: "The peer dropped a side that had been silent for about twice the heartbeat timeout or more.",
        why: "RabbitMQ sends no close frame for this, so the client sees only a reset, often much later. Everything \
              that it held is requeued, and its acks for that work are stale.",
        fix: "keep the connection's I/O loop running: do slow work on another thread, or raise the heartbeat timeout",
    }
    HEARTBEATS_DISABLED = "heartbeats-disabled", Note, Usage {
        when: "The heartbeat timeout is 0.",
        why: "Neither side notices a dead peer until TCP gives up, which takes many minutes, and proxies and NAT \
              expire a connection that is idle.",
        fix: "set a heartbeat timeout, such as 60 s, or use TCP keep-alives",
    }
}

/// If the whole capture has no packet for this multiple of the heartbeat timeout, it may have been paused.
const CAPTURE_PAUSE_FACTOR: f64 = 1.25;
/// The heartbeats that contradict a timeout arrive before this many gaps have been reported.
const MAX_UNVERIFIED_GAPS: usize = 16;
/// A side that resumes sending within this time before a TCP close was still dropped for its silence.
const LATE_RESUME_WINDOW: Duration = Duration::from_secs(1);

/// Returns the shortest silence for which `silent_side` is dropped under the heartbeat timeout `timeout`.
///
/// RabbitMQ drops a client after two to three timeouts, and the Go client drops a broker after one and a half. The
/// factors are slightly lower to allow for timer jitter.
pub(super) fn get_fatal_silence(silent_side: Side, timeout: Duration) -> Duration {
    timeout.mul_f64(if silent_side == Side::Client { 1.9 } else { 1.45 })
}

/// A provisional `heartbeat-gap` occurrence for the silence that began at `start`.
struct OpenGap {
    start: PacketRef,
    handle: OccurrenceHandle,
}

/// The state of the rules about heartbeats.
#[derive(Default)]
pub struct HeartbeatRules {
    /// The latest gap of each side of each connection.
    gaps: HashMap<ConnectionId, PerSide<Option<OpenGap>>>,
    /// The first gaps of each connection whose timeout is from the broker's state, which heartbeats can contradict.
    unverified_gaps: HashMap<ConnectionId, Vec<OccurrenceHandle>>,
}

impl RuleGroup for HeartbeatRules {
    #[inline]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        if let EventKind::Tick | EventKind::CaptureFinished = kind {
            self.verify_gaps(context);
        }
    }

    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        match *kind {
            EventKind::Silent { side, has_ended } => self.check_silence(context, side, has_ended),
            EventKind::Gap { sender, .. } => self.handle_capture_gap(context, sender),
            EventKind::ConnectionOpened | EventKind::MidstreamStart if context.connection.are_heartbeats_disabled() => {
                context.raise_finding_with(&HEARTBEATS_DISABLED, (), |context| {
                    let evidence = context.create_tune_frame_evidence().or_else(|| {
                        Side::BOTH
                            .into_iter()
                            .find_map(|side| context.create_last_frame_evidence(side, "on this connection"))
                    });
                    context.create_occurrence("heartbeats are off").with_evidence(evidence)
                });
            }
            EventKind::ConnectionClosing(close) if close.get_cause() == CloseCause::IdleTimeout => {
                self.handle_idle_timeout_close(context, close);
            }
            EventKind::ConnectionEnded => self.handle_connection_end(context),
            EventKind::ConnectionFinalized => {
                for gap in self.gaps.remove(&context.connection_id).unwrap_or_default().iter().flatten() {
                    self.finalize_gap(context, gap.handle);
                }
            }
            _ => {}
        }
    }
}

impl HeartbeatRules {
    /// Opens or extends a `heartbeat-gap` for `side`. `has_ended` is set if the current packet ends the silence.
    fn check_silence(&mut self, context: &mut ConnectionContext, side: Side, has_ended: bool) {
        let connection = context.connection;
        let Some((silence, timeout)) = measure_silence(context, side) else { return };
        let duration = silence.get_duration();
        if duration.as_secs_f64() <= timeout.as_secs_f64() * context.thresholds.heartbeat_gap
            || connection.close.is_some()
            || !check_silence_attributable(context, &HEARTBEAT_GAP, side)
        {
            return;
        }
        if connection.stats[side].unanswered_since.is_some() {
            let reason = "TCP is retransmitting the side's data, so the silence is not caused by its program";
            context.log_decision(&HEARTBEAT_GAP, Decision::Withheld, reason);
            return;
        }

        let peer = side.get_peer();
        // Retransmissions by the peer prove that the capture was running, however far apart they are.
        let may_be_capture_pause = connection.stats[peer].unanswered_since.is_none()
            && context.model.get_longest_idle_period(silence.start.time, silence.end.time)
                > timeout.mul_f64(CAPTURE_PAUSE_FACTOR);
        let duration = HumanDuration(duration);
        let bound = if connection.stats[side].last_data.is_none() { "at least " } else { "" };
        let message = format!("the {side} sent nothing for {bound}{duration}; {}", describe_timeout(connection, side));
        let resumption = has_ended
            .then(|| context.create_current_packet_evidence(side, "data", format!("the first after {duration}")));
        let occurrence = describe_silence(context, message, silence)
            .with_evidence(resumption)
            .with_cost(format!("the {peer} may drop the connection after {}", HumanDuration(timeout * 2)))
            .mark_suspected_if(
                may_be_capture_pause,
                "the capture has no packet at all from that time, so it may have been paused",
            );
        match &mut self.gaps.entry(context.connection_id).or_default()[side] {
            Some(gap) if gap.start == silence.start => context.revise_occurrence(gap.handle, |_| occurrence),
            latest_gap => {
                let handle = context.open_occurrence(&HEARTBEAT_GAP, side, occurrence);
                if let Some(previous) = latest_gap.replace(OpenGap { start: silence.start, handle }) {
                    self.finalize_gap(context, previous.handle);
                }
            }
        }
    }

    /// Finalizes a gap that has ended, or defers that while the broker's heartbeats may still contradict its timeout.
    fn finalize_gap(&mut self, context: &mut ConnectionContext, handle: OccurrenceHandle) {
        if context.is_fact_reported(handle, Fact::Heartbeat) {
            let handles = self.unverified_gaps.entry(context.connection_id).or_default();
            if handles.len() < MAX_UNVERIFIED_GAPS {
                return handles.push(handle);
            }
        }
        context.finalize_occurrence(handle);
    }

    /// Withdraws the deferred gaps whose timeout has been contradicted, and finalizes those of released connections.
    fn verify_gaps(&mut self, context: &mut RuleContext) {
        self.unverified_gaps.retain(|&connection_id, handles| {
            let connection = context.model.connections.get(connection_id);
            let source = connection.map(|connection| connection.get_fact_sources().get(Fact::Heartbeat));
            if source == Some(FactSource::Inferred) {
                let latest = self.gaps.get_mut(&connection_id).map(std::mem::take).unwrap_or_default();
                let latest = latest.iter().flatten().map(|gap| gap.handle);
                for handle in handles.drain(..).chain(latest) {
                    context.withdraw_occurrence(handle, "the broker's heartbeats contradict the timeout in its state");
                }
            } else if connection.is_none_or(|connection| connection.is_released) {
                handles.drain(..).for_each(|handle| context.finalize_occurrence(handle));
            }
            !handles.is_empty()
        });
    }

    /// Withdraws the `heartbeat-gap` of `sender` if its silence has not ended, because the missing bytes lie within it.
    fn handle_capture_gap(&mut self, context: &mut ConnectionContext, sender: Side) {
        let last_completed_start = context.connection.stats[sender].last_idle_period.map(|(start, _)| start);
        if let Some(gaps) = self.gaps.get_mut(&context.connection_id)
            && let Some(gap) = gaps[sender].take_if(|gap| last_completed_start.is_none_or(|start| start < gap.start))
        {
            context.withdraw_occurrence(gap.handle, "the side sent bytes during the silence that the capture lost");
        }
    }

    /// Raises a confirmed `heartbeat-timeout` for an AMQP 1.0 `close` that reports an idle timeout.
    fn handle_idle_timeout_close(&mut self, context: &mut ConnectionContext, close: &CloseFrame) {
        if !context.check_disconnect_unexplained(&HEARTBEAT_TIMEOUT) {
            return;
        }
        let side = close.sender.get_peer();
        let start = context.connection.stats[side].last_data.unwrap_or(context.connection.peers.first_packet);
        let silence = Silence { side, start, end: context.packet_ref };
        let occurrence =
            describe_timeout_disconnect(context, silence, context.create_close_evidence(close)).mark_confirmed();
        self.report_timeout(context, silence, occurrence);
    }

    /// Raises `heartbeat-timeout` if a TCP close without a close frame follows a fatal silence of the other side.
    fn handle_connection_end(&mut self, context: &mut ConnectionContext) {
        let connection = context.connection;
        let Some(tcp_close) = connection.tcp_close.filter(|_| connection.close.is_none()) else { return };
        let side = tcp_close.sender.get_peer();
        let Some((current, timeout)) = measure_silence(context, side) else { return };

        let stats = &connection.stats[side];
        let just_ended = stats
            .last_idle_period
            .map(|(start, end)| Silence { side, start, end })
            .filter(|silence| context.packet_ref.duration_since(silence.end) < LATE_RESUME_WINDOW);
        let unacknowledged = stats.unanswered_since.map(|start| Silence { start, ..current });
        let mut candidates = [Some(current), just_ended, unacknowledged].into_iter().flatten();
        if let Some(silence) = candidates.find(|silence| silence.get_duration() >= get_fatal_silence(side, timeout))
            && context.check_disconnect_unexplained(&HEARTBEAT_TIMEOUT)
            && check_silence_attributable(context, &HEARTBEAT_TIMEOUT, side)
        {
            let detail = format!("after {} of silence, with no close frame", HumanDuration(silence.get_duration()));
            let occurrence =
                describe_timeout_disconnect(context, silence, context.create_tcp_close_evidence(tcp_close, detail));
            self.report_timeout(context, silence, occurrence);
        }
    }

    /// Raises `heartbeat-timeout` for `silence`, in place of the `heartbeat-gap` occurrences with the same cause.
    fn report_timeout(&mut self, context: &mut ConnectionContext, silence: Silence, occurrence: Occurrence) {
        for gap in self.gaps.remove(&context.connection_id).unwrap_or_default().iter().flatten() {
            // A network failure silences both sides, so any gap that lasted until the disconnect has the same cause.
            let is_ongoing =
                Side::BOTH.iter().any(|&side| context.connection.get_silence_start(side) == Some(gap.start));
            if is_ongoing || gap.start == silence.start {
                context.replace_occurrence(gap.handle, "the silence ended in a heartbeat-timeout");
            } else {
                context.finalize_occurrence(gap.handle);
            }
        }
        context.mark_disconnect_explained();
        context.raise_finding(&HEARTBEAT_TIMEOUT, silence.side, occurrence);
    }
}

/// Returns the current silence of `side` and its heartbeat timeout, or `None` if no timeout applies.
///
/// The silence excludes the handshake, and any time in which a zero window or a resource alarm prevented sending.
fn measure_silence(context: &ConnectionContext, side: Side) -> Option<(Silence, Duration)> {
    let connection = context.connection;
    if connection.handshake.phase != HandshakePhase::Open {
        return None;
    }
    let (timeout, _) = connection.get_heartbeat_timeout(side)?;
    let unblocked = connection.unblocked.filter(|_| side == Side::Client);
    let earliest_starts = [connection.opened, connection.stats[side.get_peer()].window_reopened, unblocked];
    let start = earliest_starts.into_iter().flatten().fold(connection.get_silence_start(side)?, PacketRef::max);
    Some((Silence { side, start: start.min(context.packet_ref), end: context.packet_ref }, timeout))
}

/// Returns whether `side` was able to send, and the capture would show it. Otherwise this logs why `rule` is withheld.
fn check_silence_attributable(context: &mut ConnectionContext, rule: &'static Rule, side: Side) -> bool {
    let connection = context.connection;
    let peer_stats = &connection.stats[side.get_peer()];
    let reason = if side == Side::Client && connection.blocked.is_some() {
        "the broker has blocked the connection, so the client cannot send"
    } else if peer_stats.zero_window_since.is_some() {
        "the peer's TCP window is closed, so the silent side cannot send"
    } else if !peer_stats.has_packets() || connection.is_unidirectional {
        "only one direction was captured"
    } else if connection.is_undecrypted() {
        "the connection is encrypted"
    } else {
        return true;
    };
    context.log_decision(rule, Decision::Withheld, reason);
    false
}

fn describe_timeout(connection: &Connection, side: Side) -> String {
    match connection.get_heartbeat_timeout(side) {
        Some((timeout, HeartbeatSource::Inferred)) => {
            format!("the heartbeat timeout seems to be {}", HumanDuration(timeout))
        }
        Some((timeout, _)) => format!("the heartbeat timeout is {}", HumanDuration(timeout)),
        None => "the timeout is not in the capture".into(),
    }
}

/// Describes the close frame or TCP close `disconnect`, which follows `silence`.
fn describe_timeout_disconnect(context: &ConnectionContext, silence: Silence, disconnect: Evidence) -> Occurrence {
    let side = silence.side;
    let stats = &context.connection.stats[side];
    let duration = match stats.last_data {
        Some(_) => HumanDuration(silence.get_duration()).to_string(),
        None if !silence.get_duration().is_zero() => format!("at least {}", HumanDuration(silence.get_duration())),
        None => "a time that began before the capture".into(),
    };
    let message = format!(
        "the {} dropped the connection after the {side} had {} for {duration}; {}",
        side.get_peer(),
        if stats.unanswered_since.is_some() { "got nothing through" } else { "sent nothing" },
        describe_timeout(context.connection, side)
    );
    describe_silence(context, message, silence)
        .with_evidence([disconnect])
        .with_cost(context.describe_disconnect_cost("the connection was lost"))
}
