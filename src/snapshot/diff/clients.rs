//! Compares the clients of two snapshots: their connections, their publishes and their consumers.

use std::collections::{BTreeMap, BTreeSet};

use super::change::{
    Change, ChangeCollector, ChangeSubject, Presence, describe_flag_change, format_transition, format_transition_with,
    join_by_key,
};
use super::publishes::compare_exchange_publishes;
use super::risk::RiskChange;
use super::tolerance::Tolerance;
use crate::base::Side;
use crate::rules::Severity::{Note, Warning};
use crate::snapshot::format::{AckMode, ClientRecord, CloseKind, ConsumeRecord, PublishesByRoutingKey, SettlementKind};

/// Returns the changes of all clients. For a client that was added or removed, so are all its publishes and consumers.
pub fn compare_clients(
    old_clients: &BTreeMap<String, ClientRecord>,
    new_clients: &BTreeMap<String, ClientRecord>,
    tolerance: Tolerance,
) -> Vec<Change> {
    let absent_client = ClientRecord::default();
    let no_publishes = PublishesByRoutingKey::new();
    let mut changes = Vec::new();
    for (client, old, new) in join_by_key(old_clients, new_clients) {
        let mut collector = ChangeCollector::new(&mut changes, ChangeSubject::from_client(client));
        if let (Some(old), Some(new)) = (old, new) {
            compare_connections(&mut collector, client, old, new, tolerance);
        } else {
            let presence = Presence::new(new.is_some());
            collector.add_presence_change("clients", client, presence, &format!("{client} {presence} connects"));
        }

        let old = old.unwrap_or(&absent_client);
        let new = new.unwrap_or(&absent_client);
        for (exchange, old_publishes, new_publishes) in join_by_key(&old.publishes, &new.publishes) {
            let old_publishes = old_publishes.unwrap_or(&no_publishes);
            let new_publishes = new_publishes.unwrap_or(&no_publishes);
            changes.extend(compare_exchange_publishes(client, exchange, old_publishes, new_publishes, tolerance));
        }
        for (queue, old_consume, new_consume) in join_by_key(&old.consumes, &new.consumes) {
            let subject = ChangeSubject { queue: Some(queue.clone()), ..ChangeSubject::from_client(client) };
            let mut collector = ChangeCollector::new(&mut changes, subject);
            if let (Some(old_consume), Some(new_consume)) = (old_consume, new_consume) {
                compare_consumers(&mut collector, client, queue, old_consume, new_consume, tolerance);
            } else {
                let presence = Presence::new(new_consume.is_some());
                let message = format!("{client} {presence} consumes from {queue}");
                collector.add_presence_change("consumes", queue, presence, &message);
            }
        }
    }
    changes
}

fn compare_connections(
    collector: &mut ChangeCollector<'_>,
    client: &str,
    old: &ClientRecord,
    new: &ClientRecord,
    tolerance: Tolerance,
) {
    collector.compare_setting("protocol", &old.protocol, &new.protocol, &format!("protocol of {client}"));
    collector.compare_values(Warning, "heartbeat", &old.heartbeat, &new.heartbeat, || {
        let format_timeout = |&seconds: &u64| if seconds == 0 { "off".into() } else { format!("{seconds} s") };
        format!("heartbeat of {client}: {}", format_transition_with(&old.heartbeat, &new.heartbeat, format_timeout))
    });
    compare_closes(collector, "connection_ends", "connection", client, &old.connection_ends, &new.connection_ends);
    compare_closes(collector, "channel_ends", "channel", client, &old.channel_ends, &new.channel_ends);

    let label = format!("connections opened by {client}");
    collector.compare_count("connections_opened", old.connections_opened, new.connections_opened, tolerance, &label);
    let label = format!("channels opened by {client}");
    collector.compare_count("channels_opened", old.channels_opened, new.channels_opened, tolerance, &label);
}

/// Compares the ways in which the connections or channels of `client` ended; `noun` is the entity type. A new way is a
/// warning unless it is a normal close by the client.
fn compare_closes(
    collector: &mut ChangeCollector<'_>,
    field: &'static str,
    noun: &str,
    client: &str,
    old: &BTreeSet<String>,
    new: &BTreeSet<String>,
) {
    let normal_close = CloseKind::Closed { sender: Side::Client, error: None }.to_stored_value();
    for close in new.difference(old) {
        let severity = if *close == normal_close { Note } else { Warning };
        let message = format!("a {noun} of {client} is now {close}");
        collector.add_item_change(severity, field, close, Presence::Added, &message);
    }
    for close in old.difference(new) {
        let message = format!("{noun}s of {client} are no longer {close}");
        collector.add_item_change(Note, field, close, Presence::Removed, &message);
    }
}

fn compare_consumers(
    collector: &mut ChangeCollector<'_>,
    client: &str,
    queue: &str,
    old: &ConsumeRecord,
    new: &ConsumeRecord,
    tolerance: Tolerance,
) {
    let severity = RiskChange::new(&old.ack_mode, &new.ack_mode, AckMode::Automatic).get_severity();
    collector.compare_values(severity, "ack_mode", &old.ack_mode, &new.ack_mode, || {
        format!("ack mode on {queue}: {} ({client})", format_transition(&old.ack_mode, &new.ack_mode))
    });
    collector.compare_setting("method", &old.method, &new.method, &format!("how {client} reads {queue}"));
    // Automatic acks imply that there is no prefetch and no settlement, so those changes would be redundant.
    if old.ack_mode.contains(&AckMode::Manual) == new.ack_mode.contains(&AckMode::Manual) {
        compare_prefetch(collector, client, queue, old, new);
        compare_settlements(collector, client, queue, &old.settles, &new.settles);
    }
    // Exclusivity is recorded only for subscriptions, so it cannot be compared across a change of method.
    if old.method == new.method {
        collector.compare_values(Warning, "exclusive", &old.exclusive, &new.exclusive, || {
            format!("{client} {} consumes from {queue} exclusively", describe_flag_change(&new.exclusive))
        });
    }
    collector.compare_arguments(&old.arguments, &new.arguments, &format!("{client}'s consumer on {queue}"));
    let label = format!("messages from {queue} to {client}");
    collector.compare_count("messages", old.messages, new.messages, tolerance, &label);
}

fn compare_prefetch(
    collector: &mut ChangeCollector<'_>,
    client: &str,
    queue: &str,
    old: &ConsumeRecord,
    new: &ConsumeRecord,
) {
    let format_limit = |&limit: &u64| if limit == 0 { "unlimited".into() } else { limit.to_string() };
    for (field, label, old_limits, new_limits) in [
        ("prefetch", "prefetch", &old.prefetch, &new.prefetch),
        ("shared_prefetch", "shared prefetch", &old.shared_prefetch, &new.shared_prefetch),
    ] {
        collector.compare_values(Warning, field, old_limits, new_limits, || {
            format!("{label} on {queue}: {} ({client})", format_transition_with(old_limits, new_limits, format_limit))
        });
    }
}

/// Compares the kinds of settlement. Losing acks, or gaining rejects or requeues, is a warning; the reverse is a note.
fn compare_settlements(
    collector: &mut ChangeCollector<'_>,
    client: &str,
    queue: &str,
    old: &BTreeSet<SettlementKind>,
    new: &BTreeSet<SettlementKind>,
) {
    for &kind in old.symmetric_difference(new) {
        let presence = Presence::new(new.contains(&kind));
        let severity = match (kind, presence) {
            (SettlementKind::Acks, Presence::Added) => Note,
            (SettlementKind::Acks, Presence::Removed) | (_, Presence::Added) => Warning,
            (_, Presence::Removed) => Note,
        };
        let message = format!("{client} {presence} {kind} messages from {queue}");
        collector.add_item_change(severity, "settles", kind, presence, &message);
    }
}
