//! The filter fields of findings, connections, queues and exchanges.

use super::connection_view::{ConnectionView, test_address};
use super::fields::Field;
use super::record::{Predicate, Record};
use crate::base::Name;
use crate::model::{Connection, Model, Queue};
use crate::rules::{Finding, MAX_FINDING_CONNECTIONS, ValueSet};

/// An entry of a report, for filters of [`Scope::Findings`](super::Scope::Findings).
pub enum ReportRecord<'a> {
    Finding(&'a Model, &'a Finding),
    Connection(&'a Model, &'a Connection),
    /// A queue, an exchange or both, with the fields of one connection that uses them.
    Route {
        model: &'a Model,
        queue: Option<&'a Queue>,
        exchange: Option<&'a Name>,
        user: Option<&'a Connection>,
    },
}

impl Record for ReportRecord<'_> {
    fn matches_any_value(&self, field: &Field, predicate: &Predicate<'_>) -> bool {
        match *self {
            Self::Finding(model, finding) => matches_any_finding_value(model, finding, field, predicate),
            Self::Connection(model, connection) => matches_any_connection_value(model, connection, field, predicate),
            Self::Route { model, queue, exchange, user } => match (field, queue) {
                (Field::Queue, _) => queue.is_some_and(|queue| predicate.test_wire_text(&queue.name)),
                (Field::Exchange, _) => exchange.is_some_and(|name| predicate.test_wire_text(name)),
                (Field::Vhost, Some(queue)) => {
                    model.brokers.get_vhost_name(queue.vhost_key).is_some_and(|name| predicate.test_wire_text(name))
                }
                _ => user.is_some_and(|user| {
                    ConnectionView::from_connection(user).matches_any_value(model, field, predicate)
                }),
            },
        }
    }
}

/// Resolves the fields of `connection`, which include its channels and the queues that it consumes from.
fn matches_any_connection_value(
    model: &Model,
    connection: &Connection,
    field: &Field,
    predicate: &Predicate<'_>,
) -> bool {
    let mut channels = connection.channels.iter().filter_map(|&channel_id| model.channels.get(channel_id));
    match field {
        Field::Channel => channels.any(|channel| predicate.test_number(channel.get_number())),
        Field::Queue => channels
            .flat_map(|channel| &channel.consumers)
            .filter_map(|&consumer_id| model.topology.get_queue_name(model.consumers[consumer_id].queue))
            .any(|name| predicate.test_wire_text(name)),
        _ => ConnectionView::from_connection(connection).matches_any_value(model, field, predicate),
    }
}

/// Resolves the fields of `finding`, which include those of its evidence and of all its occurrences.
fn matches_any_finding_value(model: &Model, finding: &Finding, field: &Field, predicate: &Predicate<'_>) -> bool {
    let scope = &finding.scope;
    let mut evidence = finding.evidence.iter();
    let test_names = |names: &ValueSet<Name>| names.iter().any(|name| predicate.test_wire_text(name));
    let matches_own_value = match field {
        Field::Rule => return predicate.test_str(finding.rule.id),
        Field::Severity => return predicate.test_str(finding.severity.get_name()),
        Field::Confidence => return predicate.test_str(finding.confidence.get_name()),
        Field::Count => return predicate.test_number(finding.count),
        Field::Connection => return finding.connections.iter().any(|&id| predicate.test_number(id)),
        Field::Channel => return scope.channels.iter().any(|&channel| predicate.test_number(channel)),
        Field::Queue => return test_names(&scope.queues),
        Field::Exchange => return test_names(&scope.exchanges),
        Field::Method => return evidence.any(|item| predicate.test_str(item.label)),
        Field::Packet | Field::Time => {
            return evidence.any(|item| predicate.test_packet_ref(field, item.packet_ref, model));
        }
        Field::Client => {
            test_names(&scope.connection_names)
                || scope.clients.iter().any(|&client_id| predicate.test_str(&model.clients[client_id].to_string()))
        }
        Field::Address => scope.addresses.iter().any(|&address| test_address(predicate, address)),
        Field::Library => test_names(&scope.libraries),
        Field::User => test_names(&scope.users),
        Field::Vhost => test_names(&scope.vhosts),
        _ => false,
    };
    // A connection's identity can become known after the finding was raised.
    matches_own_value
        || (finding.connections.iter().filter_map(|&id| model.find_connection(id)))
            .any(|connection| ConnectionView::from_connection(connection).matches_any_value(model, field, predicate))
}

/// Returns whether `finding` retains every value that its occurrences have for `field`.
pub(super) fn has_all_values(finding: &Finding, field: &Field) -> bool {
    let scope = &finding.scope;
    !match field {
        Field::Connection => finding.connections.len() == MAX_FINDING_CONNECTIONS,
        Field::Channel => scope.channels.has_overflowed(),
        Field::Queue => scope.queues.has_overflowed(),
        Field::Exchange => scope.exchanges.has_overflowed(),
        Field::Client => scope.clients.has_overflowed() || scope.connection_names.has_overflowed(),
        Field::Address => scope.addresses.has_overflowed(),
        Field::Library => scope.libraries.has_overflowed(),
        Field::User => scope.users.has_overflowed(),
        Field::Vhost => scope.vhosts.has_overflowed(),
        _ => false,
    }
}
