//! Reports connections that a resource alarm of the broker blocks, and what waits behind the block.

mod earlier_block;

use foldhash::HashMap;

use crate::base::text::{HumanDuration, contains_substring, format_count, join_items};
use crate::base::{PacketRef, Side};
use crate::model::{ConnectionId, EventKind};
use crate::rules::engine::{ConnectionContext, Evidence, OccurrenceHandle, RuleContext, RuleGroup, declare_rules};
use earlier_block::{EarlierAlarmMonitor, describe_earlier_block};

declare_rules! {
    CONNECTION_BLOCKED = "connection-blocked", Warning, Publishers, nondeterministic {
        when: "A resource alarm blocks a publishing connection. For a block from before the capture, a note if the broker \
               has answered publishes only with heartbeats and there is a second sign of an alarm.",
        why: "The broker is low on memory or disk, and stops reading from every connection that publishes. Acks on \
              such a connection are stuck too, so its consumers cannot help to drain the queues.",
        fix: "free memory or disk on the broker, usually by draining long queues; publish and consume on separate \
              connections",
    }
}

/// The detail of the evidence for a frame that waits behind the block.
const NOT_READ: &str = "not read by the broker";
/// The maximum number of unanswered requests that a finding cites.
const MAX_CITED_REQUESTS: usize = 3;

/// The provisional `connection-blocked` occurrence of a connection, and the settlements that were sent while blocked.
struct BlockedConnection {
    handle: OccurrenceHandle,
    settlement_count: u64,
    first_settlement: Option<Evidence>,
}

/// The state of the rule about resource alarms.
#[derive(Default)]
pub struct AlarmRules {
    blocked_connections: HashMap<ConnectionId, BlockedConnection>,
    earlier_alarms: EarlierAlarmMonitor,
}

impl RuleGroup for AlarmRules {
    #[inline]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        match *kind {
            EventKind::Settled { settlement, .. } if !self.blocked_connections.is_empty() => {
                self.count_blocked_settlement(context, settlement.method.get_name());
            }
            EventKind::Tick => {
                self.earlier_alarms.scan_connections(
                    context,
                    &CONNECTION_BLOCKED,
                    !self.blocked_connections.is_empty(),
                );
            }
            _ => {}
        }
    }

    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        match kind {
            EventKind::Blocked => self.handle_blocked(context),
            EventKind::Unblocked if context.connection.blocked.is_none() => {
                self.earlier_alarms.replace_suspicion(context);
                context.raise_finding(&CONNECTION_BLOCKED, (), describe_earlier_block(context));
            }
            EventKind::Unblocked => self.finalize_blocked(context, true),
            EventKind::ConnectionEnded | EventKind::ConnectionFinalized => {
                self.finalize_blocked(context, false);
                self.earlier_alarms.finalize_connection(context);
            }
            _ => {}
        }
    }
}

impl AlarmRules {
    #[cold]
    fn count_blocked_settlement(&mut self, context: &RuleContext, label: &'static str) {
        if let Some(blocked) = self.blocked_connections.get_mut(&context.connection_id) {
            blocked.settlement_count += 1;
            blocked
                .first_settlement
                .get_or_insert_with(|| context.create_current_packet_evidence(Side::Client, label, NOT_READ));
        }
    }

    fn handle_blocked(&mut self, context: &mut ConnectionContext) {
        self.earlier_alarms.replace_suspicion(context);
        let Some((packet_ref, reason)) = &context.connection.blocked else { return };
        let evidence =
            context.create_packet_evidence(*packet_ref, Side::Broker, "connection.blocked", reason.to_string());
        let occurrence = context
            .create_occurrence(format!("the broker blocked the connection: {reason}"))
            .with_evidence([evidence])
            .mark_confirmed()
            .with_cost("nothing that the client sends is read until the alarm clears")
            .with_fix(describe_fix(context, reason));
        let handle = context.open_occurrence(&CONNECTION_BLOCKED, reason, occurrence);
        let blocked = BlockedConnection { handle, settlement_count: 0, first_settlement: None };
        self.blocked_connections.insert(context.connection_id, blocked);
    }

    /// Adds the duration and what waited to the occurrence, and finalizes it. Unless `is_unblocked` is set, the
    /// connection or the capture has ended first, and the duration is a lower bound.
    fn finalize_blocked(&mut self, context: &mut ConnectionContext, is_unblocked: bool) {
        let Some(blocked) = self.blocked_connections.remove(&context.connection_id) else { return };
        let Some((blocked_since, _)) = context.connection.blocked else { return };
        let duration = HumanDuration(context.packet_ref.duration_since(blocked_since));
        let mut cost = format!("publishing stood still for {}{duration}", if is_unblocked { "" } else { "at least " });
        let requests = collect_unread_requests(context, blocked_since);
        // An ack that crossed `connection.blocked` may have been stuck as well.
        let acks = (blocked.settlement_count > 0)
            .then(|| format!("the acks of at least {}", format_count(blocked.settlement_count, "delivery")));
        let waiting: Vec<String> =
            acks.into_iter().chain(requests.iter().map(|request| request.label.into())).collect();
        if !waiting.is_empty() {
            cost += &format!("; stuck behind the blocked publish: {}", join_items(waiting, ", "));
        }
        let unconfirmed_count: u64 = context.iter_open_channels().map(|(_, channel)| channel.count_unconfirmed()).sum();
        if context.connection.ended.is_some() && unconfirmed_count > 0 {
            cost += &format!("; the connection ended with {} unconfirmed", format_count(unconfirmed_count, "publish"));
        }
        let unblocked = is_unblocked.then(|| {
            context.create_current_packet_evidence(Side::Broker, "connection.unblocked", format!("after {duration}"))
        });
        context.revise_occurrence(blocked.handle, |occurrence| {
            let evidence = blocked.first_settlement.into_iter().chain(requests).chain(unblocked);
            occurrence.with_evidence(evidence).with_cost(cost)
        });
        context.finalize_occurrence(blocked.handle);
    }
}

/// Returns evidence for the first requests since `blocked_since` that have no response, and for an unanswered close.
fn collect_unread_requests(context: &ConnectionContext, blocked_since: PacketRef) -> Vec<Evidence> {
    let create_evidence = |packet_ref, label| context.create_packet_evidence(packet_ref, Side::Client, label, NOT_READ);
    let requests = context.iter_open_channels().flat_map(|(_, channel)| {
        let close = channel.close.iter().filter(|close| close.sender == Side::Client);
        let frames = channel.iter_unanswered_requests().map(|frame| (frame.packet_ref, frame.method));
        frames
            .chain(close.map(|close| (close.packet_ref, close.method)))
            .filter(move |&(packet_ref, _)| packet_ref > blocked_since)
            .map(move |(packet_ref, method)| {
                create_evidence(packet_ref, method.get_name()).with_channel(channel.get_number())
            })
    });
    let connection = context.connection;
    let close = connection.close.iter().filter(|close| close.sender == Side::Client && !connection.has_close_ok);
    requests
        .take(MAX_CITED_REQUESTS)
        .chain(close.map(|close| create_evidence(close.packet_ref, close.method.get_name())))
        .collect()
}

/// Returns the advice for an alarm whose `connection.blocked` gave `reason`.
fn describe_fix(context: &ConnectionContext, reason: &[u8]) -> String {
    let resource = match ["memory", "disk"].map(|resource| contains_substring(reason, resource)) {
        [true, false] => "memory",
        [false, true] => "disk space",
        [true, true] => "memory and disk space",
        [false, false] => "memory or disk space",
    };
    let has_consumers = context.iter_open_channels().any(|(_, channel)| !channel.consumers.is_empty());
    let separation = if has_consumers { "; publish and consume on separate connections" } else { "" };
    format!("free {resource} on the broker, usually by draining long queues{separation}")
}
