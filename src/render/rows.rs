//! The columns and cells of the queue and publisher tables, which the text and HTML reports share.

use super::format::{format_auto_ack, format_percentiles, format_prefetch_usage};
use super::table::Column;
use crate::base::text::{HumanBytes, HumanCount};
use crate::report::{ConsumerEntry, DeliveriesEntry, PublisherEntry, QueueEntry, TrafficEntry};

/// Rates below this number of messages per second are shown with one decimal place.
const MIN_INTEGER_RATE: f64 = 100.0;

/// The numeric columns of a queue or consumer row, which lie between its name and its latencies.
pub const DELIVERY_COUNT_COLUMNS: [Column; 7] = [
    Column::align_right("delivered"),
    Column::align_right("per s"),
    Column::align_right("avg size"),
    Column::align_right("acked"),
    Column::align_right("requeued"),
    Column::align_right("rejected"),
    Column::align_right("peak unacked"),
];
pub const DELIVERY_LATENCY_TITLES: [&str; 2] = ["wait p50/p99/max", "ack time p50/p99/max"];

/// The columns of [`format_publisher_cells`] that precede the latencies.
pub const PUBLISHER_COUNT_COLUMNS: [Column; 6] = [
    Column::align_right("published"),
    Column::align_right("per s"),
    Column::align_right("avg size"),
    Column::align_right("confirmed"),
    Column::align_right("nacked"),
    Column::align_right("returned"),
];
pub const PUBLISHER_LATENCY_TITLES: [&str; 2] = ["confirm p50/p99/max", "round trip p50/p99/max"];

/// Returns whether `queue` has a row in the queue table, which requires a delivery or a consumer.
pub fn has_delivery_row(queue: &QueueEntry) -> bool {
    queue.deliveries.traffic.messages > 0 || !queue.consumers.is_empty()
}

/// Formats the row of `queue`, with `name` as its first cell.
pub fn format_queue_row(name: String, queue: &QueueEntry) -> impl Iterator<Item = String> {
    format_delivery_row(name, &queue.deliveries, format_count_cell(queue.deliveries.peak_unacked.into()))
}

/// Formats the row of `consumer`, with `indent` before its name.
pub fn format_consumer_row(consumer: &ConsumerEntry, indent: &str) -> impl Iterator<Item = String> {
    let peak_unacked_cell = format_auto_ack(consumer)
        .or_else(|| format_prefetch_usage(consumer))
        .unwrap_or_else(|| format_count_cell(consumer.deliveries.peak_unacked.into()));
    let name = format!("{indent}{} ({}/{})", consumer.client, consumer.connection, consumer.channel);
    format_delivery_row(name, &consumer.deliveries, peak_unacked_cell)
}

fn format_delivery_row(
    name: String,
    deliveries: &DeliveriesEntry,
    peak_unacked_cell: String,
) -> impl Iterator<Item = String> {
    let settlement_cells = [
        format_count_cell(deliveries.acked),
        format_count_cell(deliveries.requeued),
        format_count_cell(deliveries.rejected),
        peak_unacked_cell,
        format_percentiles(deliveries.wait),
        format_percentiles(deliveries.ack_time),
    ];
    [name].into_iter().chain(format_traffic_cells(&deliveries.traffic)).chain(settlement_cells)
}

/// Formats the exchange that `publisher` publishes to, or the queue if it uses the default exchange.
pub fn format_publish_target(publisher: &PublisherEntry) -> String {
    match &publisher.queue {
        Some(queue) => format!("queue {queue}"),
        None if publisher.exchange.is_empty() => "(default exchange)".into(),
        None => publisher.exchange.to_string(),
    }
}

/// Formats the counts and latencies of `publisher`.
pub fn format_publisher_cells(publisher: &PublisherEntry) -> impl Iterator<Item = String> {
    let confirm_cells = [
        format_count_cell(publisher.confirmed),
        format_count_cell(publisher.nacked),
        format_count_cell(publisher.returned),
        format_confirm_time(publisher),
        format_percentiles(publisher.round_trip),
    ];
    format_traffic_cells(&publisher.traffic).into_iter().chain(confirm_cells)
}

/// Formats the exact confirm times, or else the lower bounds that inferred confirm numbers give.
fn format_confirm_time(publisher: &PublisherEntry) -> String {
    match (publisher.confirm_time, publisher.inferred_confirm_time) {
        (None, inferred @ Some(_)) => format!("{} (inferred)", format_percentiles(inferred)),
        (exact, _) => format_percentiles(exact),
    }
}

/// Formats the message count, the rate and the average body size.
fn format_traffic_cells(traffic: &TrafficEntry) -> [String; 3] {
    let rate = match traffic.rate {
        Some(rate) if rate < MIN_INTEGER_RATE => format!("{rate:.1}"),
        Some(rate) => HumanCount(rate as u64).to_string(),
        None => String::new(),
    };
    let average_size = traffic.bytes.checked_div(traffic.messages).map(|size| HumanBytes(size).to_string());
    [HumanCount(traffic.messages).to_string(), rate, average_size.unwrap_or_default()]
}

/// Formats zero as an empty cell, so that a column of zeros is omitted from its table.
fn format_count_cell(count: u64) -> String {
    if count == 0 { String::new() } else { HumanCount(count).to_string() }
}
