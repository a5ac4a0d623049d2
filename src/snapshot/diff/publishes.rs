//! Compares the publishes of one client to one exchange.

use super::change::{
    Change, ChangeCollector, ChangeSubject, Presence, describe_flag_change, format_transition, join_by_key,
};
use super::risk::RiskChange;
use super::tolerance::Tolerance;
use crate::snapshot::format::{
    ConfirmMode, DeliveryMode, PublishRecord, PublishesByRoutingKey, strip_default_exchange,
};

/// Returns the changes to the publishes of `client` to `exchange`.
///
/// A change that applies to every routing key is reported once for the exchange. The default exchange is exempt,
/// because its routing keys are unrelated queues.
pub fn compare_exchange_publishes(
    client: &str,
    exchange: &str,
    old: &PublishesByRoutingKey,
    new: &PublishesByRoutingKey,
    tolerance: Tolerance,
) -> Vec<Change> {
    let exchange_subject = ChangeSubject { exchange: Some(exchange.into()), ..ChangeSubject::from_client(client) };
    // Changes that are described in terms of the exchange can be compared across routing keys.
    let compare_as_exchange = |old, new| compare_settings(exchange_subject.clone(), client, exchange, old, new);
    let common_changes = if strip_default_exchange(exchange).is_some() {
        Vec::new()
    } else {
        intersect_changes(join_by_key(old, new).filter_map(|(_, old, new)| Some(compare_as_exchange(old?, new?))))
    };

    let mut changes = common_changes.clone();
    for (routing_key, old_record, new_record) in join_by_key(old, new) {
        let subject = ChangeSubject { routing_key: Some(routing_key.clone()), ..exchange_subject.clone() };
        let route = format_route(exchange, routing_key);
        if let (Some(old_record), Some(new_record)) = (old_record, new_record) {
            // Both lists describe the same changes in the same order.
            let route_changes = compare_settings(subject.clone(), client, &route, old_record, new_record);
            for (route_change, exchange_change) in
                route_changes.into_iter().zip(compare_as_exchange(old_record, new_record))
            {
                if !common_changes.contains(&exchange_change) {
                    changes.push(route_change);
                }
            }
            let label = format!("messages from {client} to {route}");
            let mut collector = ChangeCollector::new(&mut changes, subject);
            collector.compare_count("messages", old_record.messages, new_record.messages, tolerance, &label);
        } else {
            let presence = Presence::new(new_record.is_some());
            let risks = new_record.map(format_risk_suffix).unwrap_or_default();
            let message = format!("{client} {presence} publishes to {route}{risks}");
            ChangeCollector::new(&mut changes, subject).add_presence_change(
                "publishes",
                routing_key,
                presence,
                &message,
            );
        }
    }
    changes
}

/// Returns the changes that occur in every one of `change_lists`, in the order of the first list.
fn intersect_changes(mut change_lists: impl Iterator<Item = Vec<Change>>) -> Vec<Change> {
    let mut common_changes = change_lists.next().unwrap_or_default();
    for changes in change_lists {
        common_changes.retain(|change| changes.contains(change));
    }
    common_changes
}

/// Returns the changes to everything but the message count. The messages refer to the destination as `target`.
fn compare_settings(
    subject: ChangeSubject,
    client: &str,
    target: &str,
    old: &PublishRecord,
    new: &PublishRecord,
) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut collector = ChangeCollector::new(&mut changes, subject);

    let confirm_risk = RiskChange::new(&old.confirm_mode, &new.confirm_mode, ConfirmMode::None);
    let format_confirm_message = || match confirm_risk {
        RiskChange::Exclusive => format!("{client} no longer confirms its publishes to {target}"),
        RiskChange::Partial => format!("{client} now confirms only some of its publishes to {target}"),
        RiskChange::Removed => format!("{client} now confirms its publishes to {target}"),
        RiskChange::Unrelated => {
            format!("confirm mode of {client} on {target}: {}", format_transition(&old.confirm_mode, &new.confirm_mode))
        }
    };
    let severity = confirm_risk.get_severity();
    collector.compare_values(severity, "confirm_mode", &old.confirm_mode, &new.confirm_mode, format_confirm_message);

    let severity = RiskChange::new(&old.delivery_mode, &new.delivery_mode, DeliveryMode::Transient).get_severity();
    collector.compare_values(severity, "delivery_mode", &old.delivery_mode, &new.delivery_mode, || {
        let transition = format_transition(&old.delivery_mode, &new.delivery_mode);
        format!("delivery mode from {client} to {target}: {transition}")
    });

    let severity = RiskChange::new(&old.mandatory, &new.mandatory, false).get_severity();
    collector.compare_values(severity, "mandatory", &old.mandatory, &new.mandatory, || {
        format!("{client} {} publishes to {target} as mandatory", describe_flag_change(&new.mandatory))
    });

    let label = format!("content type from {client} to {target}");
    collector.compare_setting("content_type", &old.content_type, &new.content_type, &label);
    collector.compare_names("headers", &old.headers, &new.headers, |presence, name| {
        format!("{client} {presence} sends the header {name} to {target}")
    });
    collector.compare_names("properties", &old.properties, &new.properties, |presence, name| {
        format!("{client} {presence} sets {name} on its messages to {target}")
    });
    changes
}

/// Formats the destination of a publish: the queue for the default exchange, and otherwise the exchange and the key.
fn format_route(exchange: &str, routing_key: &str) -> String {
    match strip_default_exchange(exchange) {
        Some(vhost_suffix) => format!("queue {routing_key}{vhost_suffix}"),
        None if routing_key.is_empty() => exchange.into(),
        None => format!("{exchange} with key {routing_key}"),
    }
}

/// Formats the settings of a new route that can lose messages, as in " (unconfirmed, transient)".
fn format_risk_suffix(record: &PublishRecord) -> String {
    let mut risks = Vec::new();
    if record.confirm_mode.contains(&ConfirmMode::None) {
        risks.push("unconfirmed");
    }
    if record.delivery_mode.contains(&DeliveryMode::Transient) {
        risks.push("transient");
    }
    if risks.is_empty() { String::new() } else { format!(" ({})", risks.join(", ")) }
}
