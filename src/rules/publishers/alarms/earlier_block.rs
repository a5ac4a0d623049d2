//! Detects a resource alarm that blocked a connection before the capture began.
//!
//! A publisher without confirms also gets nothing but heartbeats, so a second sign of an alarm is required.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use crate::base::text::{HumanDuration, format_count};
use crate::base::{PacketRef, Side};
use crate::model::{Channel, ChannelId, ChannelMode, Connection, ConnectionId, Model};
use crate::rules::engine::{
    ChannelContext, ConnectionContext, Evidence, Occurrence, OccurrenceHandle, Rule, RuleContext,
};

/// A healthy broker answers a request, or a publish in confirm mode, within this time.
const MAX_RESPONSE_TIME: Duration = Duration::from_secs(10);
/// The time for which a broker must have moved no message at all, if that is the only sign.
const MIN_BROKER_IDLE_TIME: Duration = Duration::from_secs(30);
/// The number of publishes that an idle broker must have received.
const MIN_PUBLISH_COUNT: u64 = 10;
/// With clients at this many addresses, the capture is taken to include the broker's consumers.
const MIN_CLIENT_ADDRESSES: usize = 3;
const IDLE_BROKER_SIGN: &str = "no client got a delivery or a confirm";

/// The provisional occurrence for a connection that seems to be blocked.
struct Suspicion {
    handle: OccurrenceHandle,
    channel_id: ChannelId,
    sign: &'static str,
}

/// The state of the search for connections that were blocked before the capture.
#[derive(Default)]
pub struct EarlierAlarmMonitor {
    suspicions: HashMap<ConnectionId, Suspicion>,
    /// Whether any delivery or confirm has been observed.
    has_message_progress: bool,
}

impl EarlierAlarmMonitor {
    /// Opens, updates or ends a suspected occurrence of `rule` for each midstream connection. `is_alarm_known` states
    /// that the broker has announced an alarm to another connection.
    pub fn scan_connections(&mut self, context: &mut RuleContext, rule: &'static Rule, is_alarm_known: bool) {
        let model = context.model;
        self.has_message_progress = self.has_message_progress
            || model.channels.values().any(|channel| {
                channel.totals.delivered + channel.totals.confirmed > 0 || channel.has_inferred_numbering()
            });
        let mut is_broker_idle = None;
        for (connection_id, connection) in &model.connections {
            if !connection.is_midstream || connection.ended.is_some() || connection.is_released {
                continue;
            }
            let mut sign = None;
            if let Some(channel_id) = find_ignored_publisher(model, connection)
                && let Some(mut context) = context.create_channel_context(channel_id)
            {
                let is_broker_idle = *is_broker_idle.get_or_insert_with(|| {
                    !self.has_message_progress && iter_clients(model).count() == MIN_CLIENT_ADDRESSES
                });
                sign = find_alarm_sign(&context, is_alarm_known, is_broker_idle);
                if let Some(sign) = sign {
                    self.report_suspected_block(&mut context, rule, sign);
                }
            }
            if sign.is_none()
                && let Some(Suspicion { handle, .. }) = self.suspicions.remove(&connection_id)
            {
                // A client without the capability gets no `connection.unblocked`, only its late responses.
                if has_only_heartbeats(connection) {
                    context
                        .withdraw_occurrence(handle, "the broker moves messages, and has not unblocked the connection");
                } else {
                    context.finalize_occurrence(handle);
                }
            }
        }
    }

    fn report_suspected_block(&mut self, context: &mut ChannelContext, rule: &'static Rule, sign: &'static str) {
        let channel = context.channel;
        let idle_clients = if sign == IDLE_BROKER_SIGN { collect_idle_client_evidence(context) } else { Vec::new() };
        let occurrence = context
            .create_occurrence(format_suspicion(channel, context.packet_ref, sign))
            .with_evidence([context.create_packet_evidence(
                channel.first_seen,
                Side::Client,
                "data",
                "the channel's first",
            )])
            .with_evidence(idle_clients)
            .with_evidence(channel.last_publish.map(|publish| context.create_publish_evidence(publish, "the latest")))
            .with_evidence(context.create_last_frame_evidence(Side::Broker, "the broker sends nothing else"))
            .mark_suspected("a connection.blocked would precede the capture")
            .with_cost("if so, none of those messages has reached a queue")
            .with_fix("look for a memory or disk alarm, with `rabbitmq-diagnostics alarms`");
        if let Some(suspicion) = self.suspicions.get(&context.connection_id) {
            context.revise_occurrence(suspicion.handle, |_| occurrence);
        } else {
            let handle = context.open_occurrence(rule, (), occurrence);
            self.suspicions.insert(context.connection_id, Suspicion { handle, channel_id: context.channel_id, sign });
        }
    }

    /// Removes the suspicion about the event's connection, because the broker has stated that it is or was blocked.
    pub fn replace_suspicion(&mut self, context: &mut ConnectionContext) {
        if let Some(Suspicion { handle, .. }) = self.suspicions.remove(&context.connection_id) {
            context.replace_occurrence(handle, "the broker confirmed the block");
        }
    }

    /// Finalizes the suspicion about the event's connection, with the publishes since the last tick.
    pub fn finalize_connection(&mut self, context: &mut ConnectionContext) {
        let Some(suspicion) = self.suspicions.remove(&context.connection_id) else { return };
        if let Some(channel) = context.model.channels.get(suspicion.channel_id) {
            let message = format_suspicion(channel, context.packet_ref, suspicion.sign);
            context.revise_occurrence(suspicion.handle, |occurrence| occurrence.with_message(message));
        }
        context.finalize_occurrence(suspicion.handle);
    }
}

fn format_suspicion(channel: &Channel, now: PacketRef, sign: &str) -> String {
    format!(
        "the broker seems to have blocked the connection before the capture: {} got no response in {}, and {sign}",
        format_count(channel.totals.published, "publish"),
        HumanDuration(now.duration_since(channel.first_seen))
    )
}

/// Describes a block whose `connection.unblocked` is the current packet, and whose start is not in the capture.
pub fn describe_earlier_block(context: &ConnectionContext) -> Occurrence {
    let connection = context.connection;
    let is_blocked_from_start = connection.stats[Side::Broker].is_gap_free_since(connection.peers.first_packet);
    let duration = HumanDuration(context.packet_ref.duration_since(connection.peers.first_packet));
    let cost = if is_blocked_from_start && connection.is_midstream {
        format!("publishing stood still for at least {duration}")
    } else {
        "publishing stood still".into()
    };
    context
        .create_occurrence("the broker unblocked the connection, so a resource alarm had blocked it")
        .with_evidence([context.create_current_packet_evidence(Side::Broker, "connection.unblocked", "")])
        .mark_confirmed()
        .with_cost(cost)
        .with_fix("look in the broker's log for the memory or disk alarm, which long queues usually cause")
}

fn has_only_heartbeats(connection: &Connection) -> bool {
    let broker_stats = &connection.stats[Side::Broker];
    broker_stats.frame_count == broker_stats.heartbeat_count
}

/// Returns a channel that has published on `connection`, if the broker is alive but has sent it only heartbeats.
fn find_ignored_publisher(model: &Model, connection: &Connection) -> Option<ChannelId> {
    let broker_stats = &connection.stats[Side::Broker];
    let is_ignored = has_only_heartbeats(connection)
        && broker_stats.heartbeat_count > 0
        && broker_stats.is_gap_free_since(PacketRef::default());
    if !is_ignored || connection.is_v10() {
        return None;
    }
    let has_published = |&id: &ChannelId| model.channels.get(id).is_some_and(|channel| channel.totals.published > 0);
    connection.channels.iter().copied().find(has_published)
}

/// Iterates over one connection per client address, up to `MIN_CLIENT_ADDRESSES`.
fn iter_clients(model: &Model) -> impl Iterator<Item = &Connection> {
    let mut addresses = HashSet::default();
    let connections = model.connections.values();
    connections
        .filter(move |connection| addresses.insert(connection.get_client_address().get_ip()))
        .take(MIN_CLIENT_ADDRESSES)
}

/// Returns evidence for the broker's last frame to each other client that shows it to be idle.
fn collect_idle_client_evidence(context: &ChannelContext) -> Vec<Evidence> {
    iter_clients(context.model)
        .filter(|other| other.sequential_id != context.connection.sequential_id)
        .filter_map(|other| {
            let (packet_ref, kind) = other.stats[Side::Broker].last_frame?;
            let evidence =
                context.create_packet_evidence(packet_ref, Side::Broker, kind.get_name(), "to another client");
            Some(Evidence { connection: Some(other.sequential_id), channel: None, ..evidence })
        })
        .collect()
}

/// Returns a clause that describes why the missing response to the event's channel suggests an alarm.
fn find_alarm_sign(context: &ChannelContext, is_alarm_known: bool, is_broker_idle: bool) -> Option<&'static str> {
    let channel = context.channel;
    let is_overdue = |sent| context.packet_ref.duration_since(sent) >= MAX_RESPONSE_TIME;
    let mut requests = context.iter_open_channels().flat_map(|(_, channel)| channel.iter_unanswered_requests());
    if !is_overdue(channel.first_seen) {
        None
    } else if channel.mode == ChannelMode::Confirms {
        Some("the channel is in confirm mode")
    } else if requests.any(|request| is_overdue(request.packet_ref)) {
        Some("a request is unanswered too")
    } else if is_alarm_known {
        Some("the broker has blocked another connection")
    } else {
        let is_sustained = channel.totals.published >= MIN_PUBLISH_COUNT
            && context.packet_ref.duration_since(channel.first_seen) >= MIN_BROKER_IDLE_TIME;
        (is_broker_idle && is_sustained).then_some(IDLE_BROKER_SIGN)
    }
}
