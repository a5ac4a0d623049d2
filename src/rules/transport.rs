//! Reports delays at the TCP level: Nagle's algorithm combined with delayed ACKs, and closed receive windows.

use foldhash::HashMap;

use super::engine::{ConnectionContext, Decision, OccurrenceHandle, RuleContext, RuleGroup, declare_rules};
use crate::base::text::HumanDuration;
use crate::base::{PacketRef, Side};
use crate::model::{ClientId, ConnectionId, EventKind, NagleStall};

declare_rules! {
    NAGLE_DELAY = "nagle-delay", Warning, Usage, nondeterministic {
        when: "Ten times, the rest of a message waited about 40 ms for a TCP ACK.",
        why: "The client writes a message in several parts. Nagle's algorithm holds the second until the first is \
              acknowledged, while the broker delays that acknowledgement. A publisher that waits for each confirm is \
              held to about 25 messages a second.",
        fix: "set TCP_NODELAY on the client's socket",
    }
    TCP_ZERO_WINDOW = "tcp-zero-window", Warning, Usage, nondeterministic {
        when: "A side stopped reading for 2 s, so that its TCP window closed.",
        why: "A client does this when its I/O loop is held up while deliveries keep coming. RabbitMQ drops it after 30 \
              s of not being able to write. The broker does it to slow a publisher down, by flow control or for an \
              alarm.",
        fix: "set a prefetch limit, and keep the connection's I/O loop running while messages are handled",
    }
}

/// The state of the rules about TCP.
#[derive(Default)]
pub struct TransportRules {
    /// The number of each client's publishes that waited for a delayed ACK.
    nagle_stall_counts: HashMap<ClientId, u64>,
    /// The provisional `tcp-zero-window` occurrence of each side whose window is closed.
    zero_windows: HashMap<(ConnectionId, Side), OccurrenceHandle>,
}

impl RuleGroup for TransportRules {
    #[inline(always)]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        // Only a message that spans several packets can contain a stall.
        if let EventKind::Published { first_frame, .. } = *kind
            && first_frame != context.packet_ref
            && let Some(mut context) = context.resolve_connection()
            && let Some(stall) = context.connection.stats[Side::Client].last_nagle_stall
            && stall.sent.time >= first_frame.time
        {
            self.handle_nagle_stall(&mut context, stall);
        }
    }

    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        match *kind {
            EventKind::ZeroWindow { side, since, has_ended } => {
                self.check_zero_window(context, side, since, has_ended);
                if has_ended {
                    self.finalize_zero_window(context, side);
                }
            }
            EventKind::ConnectionFinalized if !self.zero_windows.is_empty() => {
                for side in Side::BOTH {
                    self.finalize_zero_window(context, side);
                }
            }
            _ => {}
        }
    }
}

impl TransportRules {
    /// Counts `stall`, and raises `nagle-delay` from the client's `nagle_delays`-th stall on.
    fn handle_nagle_stall(&mut self, context: &mut ConnectionContext, stall: NagleStall) {
        if !context.connection.peers.capabilities.observes_acknowledgements {
            context.log_decision(&NAGLE_DELAY, Decision::Withheld, "the source does not observe TCP acknowledgements");
            return;
        }
        let count = self.nagle_stall_counts.entry(context.connection.client).or_default();
        *count += 1;
        if *count < context.thresholds.nagle_delays {
            return;
        }
        context.raise_finding_with(&NAGLE_DELAY, (), |context| {
            let delay = HumanDuration(stall.resumed.duration_since(stall.sent));
            context
                .create_occurrence(format!("the rest of a message waited {delay} for a TCP ACK, again and again"))
                .with_count(*count)
                .with_evidence([
                    context.create_publish_evidence(stall.sent, "the first part"),
                    context.create_packet_evidence(stall.acknowledged, Side::Broker, "TCP ACK", "delayed"),
                    context.create_packet_evidence(stall.resumed, Side::Client, "data", "the rest, at once"),
                ])
                .with_cost(format!("each such publish takes {delay} longer"))
        });
    }

    /// Opens or updates `tcp-zero-window` for `side`, whose window closed in the packet `start`. `has_ended` is set if
    /// the current packet opens the window again.
    fn check_zero_window(&mut self, context: &mut ConnectionContext, side: Side, start: PacketRef, has_ended: bool) {
        let connection = context.connection;
        let duration = context.packet_ref.duration_since(start);
        if duration < context.thresholds.zero_window.0 {
            return;
        }
        if side == Side::Broker && (connection.blocked.is_some() || connection.unblocked > Some(start)) {
            context.log_decision(&TCP_ZERO_WINDOW, Decision::Replaced, "connection-blocked reports the resource alarm");
            return;
        }
        if !connection.peers.capabilities.observes_receive_window {
            context.log_decision(
                &TCP_ZERO_WINDOW,
                Decision::Withheld,
                "the source does not observe the receive window",
            );
            return;
        }
        if connection.is_unidirectional || connection.proxy_leg_of.is_some() {
            let reason = "the connection is the second leg of a proxy, or only one direction was captured";
            context.log_decision(&TCP_ZERO_WINDOW, Decision::Withheld, reason);
            return;
        }

        let mut occurrence = context
            .create_occurrence(format!("the {side} stopped reading for {}", HumanDuration(duration)))
            .with_evidence([context.create_packet_evidence(start, side, "TCP ACK", "window 0")])
            .with_evidence(
                has_ended.then(|| context.create_current_packet_evidence(side, "TCP ACK", "the window opens")),
            )
            .with_cost(format!("the {} could send nothing", side.get_peer()));
        occurrence.fix = select_zero_window_fix(context, side).map(String::from);
        let key = (context.connection_id, side);
        if let Some(&handle) = self.zero_windows.get(&key) {
            context.revise_occurrence(handle, |_| occurrence);
        } else {
            self.zero_windows.insert(key, context.open_occurrence(&TCP_ZERO_WINDOW, side, occurrence));
        }
    }

    fn finalize_zero_window(&mut self, context: &mut ConnectionContext, side: Side) {
        if let Some(handle) = self.zero_windows.remove(&(context.connection_id, side)) {
            context.finalize_occurrence(handle);
        }
    }
}

/// Returns the advice for `side`, whose window is closed, unless that is the default: to set a prefetch limit.
fn select_zero_window_fix(context: &ConnectionContext, side: Side) -> Option<&'static str> {
    if side == Side::Broker {
        return Some(
            "the broker is holding this publisher back: look for an alarm, or for a queue that cannot keep up",
        );
    }
    let mut fix = "keep the connection's I/O loop running while messages are handled, or lower the prefetch";
    for (_, channel) in context.iter_open_channels() {
        for consumer in channel.consumers.iter().map(|&id| &context.model.consumers[id]) {
            if consumer.last_delivery.is_none() {
                continue;
            }
            if consumer.needs_ack == Some(false) {
                fix = "use manual acks with a prefetch limit, since a no-ack consumer has no limit; keep the \
                       connection's I/O loop running while messages are handled";
            } else if consumer.prefetch == Some(0) && channel.shared_prefetch == Some(0) {
                return None;
            }
        }
    }
    Some(fix)
}
