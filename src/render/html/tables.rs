//! Renders the queue, publisher and connection sections as tables.

use maud::{Markup, html};

use super::markup::{MAX_NAME_CHARS, render_omissions, truncate_text};
use crate::base::Timestamp;
use crate::base::text::{format_count, join_items};
use crate::render::format::{
    format_channel_activity, format_product_version, format_queue_name, format_time_offset, format_tls,
    format_vhost_suffix,
};
use crate::render::rows::{
    DELIVERY_COUNT_COLUMNS, DELIVERY_LATENCY_TITLES, PUBLISHER_COUNT_COLUMNS, PUBLISHER_LATENCY_TITLES,
    format_consumer_row, format_publish_target, format_publisher_cells, format_queue_row, has_delivery_row,
};
use crate::render::selection::{
    select_top_channels, select_top_connections, select_top_consumers, select_top_publishers, select_top_queues,
};
use crate::render::table::Column;
use crate::render::wall_clock::format_time_and_offset;
use crate::report::{ChannelEntry, CloseEntry, ConnectionEntry, Report};

/// The maximum number of queues, publishers or connections in a table.
const MAX_ROWS: usize = 50;
/// The maximum number of consumers or channels below their parent row.
const MAX_NESTED_ROWS: usize = 5;

const CONNECTION_COLUMNS: [Column; 4] = [
    Column::align_left("connection"),
    Column::align_left("about"),
    Column::align_right("start"),
    Column::align_left("end"),
];

/// A table row whose cells are truncated to [`MAX_NAME_CHARS`].
pub struct TableRow {
    /// Whether the row is indented as a child of the preceding top-level row.
    is_nested: bool,
    cells: Vec<String>,
}

impl TableRow {
    pub fn new(cells: impl IntoIterator<Item = String>) -> Self {
        Self { is_nested: false, cells: cells.into_iter().map(|cell| truncate_text(cell, MAX_NAME_CHARS)).collect() }
    }

    fn new_nested(cells: impl IntoIterator<Item = String>) -> Self {
        Self { is_nested: true, ..Self::new(cells) }
    }

    fn get_cell(&self, index: usize) -> &str {
        self.cells.get(index).map_or("", String::as_str)
    }
}

/// Renders `rows` followed by a notice of `omissions`, or returns `None` if there are no rows. A column whose cells are
/// all empty is omitted.
pub fn render_table(columns: &[Column], rows: &[TableRow], omissions: &[(usize, &str)]) -> Option<Markup> {
    if rows.is_empty() {
        return None;
    }
    let used_columns: Vec<_> = (columns.iter().enumerate())
        .filter(|&(index, _)| rows.iter().any(|row| !row.get_cell(index).is_empty()))
        .collect();
    Some(html! {
        div.panel.scroll {
            table {
                thead {
                    tr {
                        @for (_, column) in &used_columns { th.number[column.is_right_aligned] { (column.title) } }
                    }
                }
                tbody {
                    @for row in rows {
                        tr.part[row.is_nested] {
                            @for &(index, column) in &used_columns {
                                td.number[column.is_right_aligned] { (row.get_cell(index)) }
                            }
                        }
                    }
                }
            }
        }
        (render_omissions(omissions))
    })
}

/// Renders the queues that have a delivery or a consumer, each followed by its consumers.
pub fn render_queue_section(report: &Report) -> Option<Markup> {
    let queues = select_top_queues(report, MAX_ROWS, has_delivery_row);
    let mut rows = Vec::new();
    let mut omitted_consumer_count = 0;
    for queue in queues.items {
        let name = format_queue_name(queue.name.as_ref()) + &format_vhost_suffix(queue).unwrap_or_default();
        rows.push(TableRow::new(format_queue_row(name, queue)));
        let consumers = select_top_consumers(&queue.consumers, MAX_NESTED_ROWS);
        rows.extend(consumers.items.iter().map(|consumer| TableRow::new_nested(format_consumer_row(consumer, ""))));
        omitted_consumer_count += consumers.omitted_count;
    }
    let mut columns = vec![Column::align_left("queue, consumer")];
    columns.extend(DELIVERY_COUNT_COLUMNS);
    columns.extend(DELIVERY_LATENCY_TITLES.map(Column::align_right));
    render_table(&columns, &rows, &[(queues.omitted_count, "queue"), (omitted_consumer_count, "consumer")])
}

pub fn render_publisher_section(report: &Report) -> Option<Markup> {
    let publishers = select_top_publishers(report, MAX_ROWS);
    let mut rows = Vec::new();
    for publisher in publishers.items {
        let route_cells = [publisher.client.clone(), format_publish_target(publisher)];
        rows.push(TableRow::new(route_cells.into_iter().chain(format_publisher_cells(publisher))));
    }
    let mut columns = vec![Column::align_left("client"), Column::align_left("to")];
    columns.extend(PUBLISHER_COUNT_COLUMNS);
    columns.extend(PUBLISHER_LATENCY_TITLES.map(Column::align_right));
    render_table(&columns, &rows, &[(publishers.omitted_count, "publisher")])
}

/// Renders the connections, each followed by its channels.
pub fn render_connection_section(report: &Report) -> Option<Markup> {
    let start_time = report.capture.get_start_time();
    let connections = select_top_connections(report, MAX_ROWS);
    let mut rows = Vec::new();
    let mut omitted_channel_count = 0;
    for connection in connections.items {
        rows.push(build_connection_row(connection, start_time));
        let channels = select_top_channels(connection, MAX_NESTED_ROWS);
        rows.extend(channels.items.iter().map(|channel| build_channel_row(channel, start_time)));
        omitted_channel_count += channels.omitted_count;
    }
    let omissions = [(connections.omitted_count, "connection"), (omitted_channel_count, "channel")];
    let table = render_table(&CONNECTION_COLUMNS, &rows, &omissions)?;
    let evicted_count: u64 = report.aggregated_clients.iter().map(|client| client.connections).sum();
    Some(html! {
        (table)
        @if evicted_count > 0 {
            p.aside { "Before these, " (format_count(evicted_count, "older connection")) " had ended." }
        }
    })
}

fn build_connection_row(connection: &ConnectionEntry, start_time: Timestamp) -> TableRow {
    let attributes = [
        Some(format!("{} → {}", connection.client_address, connection.broker_address)),
        connection.proxy_leg_of.map(|id| format!("a proxy's leg of {id}")),
        connection.joined_midstream.then(|| "joined midstream".into()),
        format_product_version(&connection.library, &connection.library_version),
        connection.process.as_ref().map(ToString::to_string),
        connection.protocol.map(|protocol| protocol.to_string()),
        format_tls(connection),
        connection.broker_node.as_ref().map(|node| format!("node {node}")),
    ];
    TableRow::new([
        format!("{} {}", connection.id, format_connection_name(connection)),
        join_items(attributes.into_iter().flatten(), ", "),
        format_time_and_offset(connection.first_time, start_time),
        connection.end.as_ref().map_or("still open".into(), |close| format_close(close, start_time)),
    ])
}

fn build_channel_row(channel: &ChannelEntry, start_time: Timestamp) -> TableRow {
    TableRow::new_nested([
        format!("channel {}", channel.number),
        format_channel_activity(channel),
        format_time_offset(channel.first_time, start_time),
        channel.end.as_ref().map(|close| format_close(close, start_time)).unwrap_or_default(),
    ])
}

fn format_close(close: &CloseEntry, start_time: Timestamp) -> String {
    format!("{} {close}", format_time_and_offset(close.time, start_time))
}

/// Formats the name of `connection`, or the identifier of its client if it has no name.
pub fn format_connection_name(connection: &ConnectionEntry) -> String {
    connection.name.as_ref().map_or_else(|| connection.client.clone(), ToString::to_string)
}
