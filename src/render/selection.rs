//! Chooses the entries that a size-limited list in the text or HTML report shows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::base::Name;
use crate::report::{ChannelEntry, ConnectionEntry, ConsumerEntry, FindingEntry, PublisherEntry, QueueEntry, Report};
use crate::rules::Severity;

/// The highest-priority items of a list.
pub struct TopItems<'a, T> {
    pub items: Vec<&'a T>,
    pub omitted_count: usize,
}

/// Selects the `max_count` items with the greatest `get_priority`. Among equal priorities, earlier items are preferred.
/// They keep their original order.
pub fn select_top<T, P: Ord>(items: &[T], max_count: usize, get_priority: impl Fn(&T) -> P) -> TopItems<'_, T> {
    let mut indices: Vec<_> = (0..items.len()).collect();
    indices.sort_by_cached_key(|&index| Reverse(get_priority(&items[index])));
    indices.truncate(max_count);
    indices.sort_unstable();
    TopItems { items: indices.iter().map(|&index| &items[index]).collect(), omitted_count: items.len() - indices.len() }
}

/// Returns the ids of the connections that are the subject of a finding.
pub fn collect_finding_connection_ids(report: &Report) -> BTreeSet<u64> {
    report.findings.iter().filter_map(|finding| finding.subject.connection).collect()
}

/// Selects the connections that are the subject of a finding first, and then those with the most messages.
pub fn select_top_connections(report: &Report, max_count: usize) -> TopItems<'_, ConnectionEntry> {
    let finding_connection_ids = collect_finding_connection_ids(report);
    select_top(&report.connections, max_count, |connection| {
        (finding_connection_ids.contains(&connection.id), connection.totals.get_message_count())
    })
}

/// Selects the channels that closed with an error first, and then those with the most messages. The omitted count
/// includes evicted channels.
pub fn select_top_channels(connection: &ConnectionEntry, max_count: usize) -> TopItems<'_, ChannelEntry> {
    let mut channels = select_top(&connection.channels, max_count, |channel| {
        (channel.end.as_ref().is_some_and(|close| close.is_error), channel.totals.get_message_count())
    });
    channels.omitted_count += connection.evicted_channel_count as usize;
    channels
}

/// The importance of a queue. The fields are compared in order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuePriority {
    /// The highest severity among the errors and warnings about the queue.
    pub severity: Option<Severity>,
    /// Whether a delivery was requeued, rejected or abandoned.
    has_failures: bool,
    /// The number of messages that were delivered or are ready.
    message_count: u64,
    has_publishers: bool,
}

impl QueuePriority {
    /// Returns whether the queue has neither a problem nor a message.
    pub fn is_idle(&self) -> bool {
        *self == Self::default()
    }
}

/// Returns a function that computes the priority of a queue, given `findings`.
pub fn build_queue_ranker(findings: &[FindingEntry]) -> impl Fn(&QueueEntry) -> QueuePriority {
    let mut severities: BTreeMap<&Name, Severity> = BTreeMap::new();
    for finding in findings.iter().filter(|finding| finding.severity > Severity::Note) {
        if let Some(name) = &finding.subject.queue {
            let severity = severities.entry(name).or_insert(finding.severity);
            *severity = finding.severity.max(*severity);
        }
    }
    move |queue| {
        let deliveries = &queue.deliveries;
        QueuePriority {
            severity: queue.name.as_ref().and_then(|name| severities.get(name)).copied(),
            has_failures: deliveries.requeued + deliveries.rejected + deliveries.abandoned > 0,
            message_count: deliveries.traffic.messages + u64::from(queue.depth.unwrap_or(0)),
            has_publishers: !queue.publishers.is_empty(),
        }
    }
}

/// Selects the queues of `report` that `is_eligible` accepts, in descending order of their [`QueuePriority`].
pub fn select_top_queues(
    report: &Report,
    max_count: usize,
    is_eligible: fn(&QueueEntry) -> bool,
) -> TopItems<'_, QueueEntry> {
    let get_priority = build_queue_ranker(&report.findings);
    let mut items: Vec<_> = report.queues.iter().filter(|queue| is_eligible(queue)).collect();
    items.sort_by_cached_key(|queue| Reverse(get_priority(queue)));
    let omitted_count = items.len().saturating_sub(max_count);
    items.truncate(max_count);
    TopItems { items, omitted_count }
}

/// Selects the consumers with the most deliveries.
pub fn select_top_consumers(consumers: &[ConsumerEntry], max_count: usize) -> TopItems<'_, ConsumerEntry> {
    select_top(consumers, max_count, |consumer| consumer.deliveries.traffic.messages)
}

/// Selects the publishers with the most messages.
pub fn select_top_publishers(report: &Report, max_count: usize) -> TopItems<'_, PublisherEntry> {
    select_top(&report.publishers, max_count, |publisher| publisher.traffic.messages)
}
