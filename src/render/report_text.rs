//! Renders a report as text: a header, the findings, and then connections, queues, publishers and exchanges.
//!
//! Every list is limited in length. The JSON report contains all entries.

use std::fmt::Write;

use super::finding::format_severity_counts;
use super::format::{
    NO_AMQP_ADVICE, format_broker_state, format_channel_activity, format_percentiles, format_product_version,
    format_queue_name, format_seconds, format_sources, format_time_offset,
};
use super::incident::{MAX_INCIDENTS, fold_findings};
use super::rows::{
    DELIVERY_COUNT_COLUMNS, DELIVERY_LATENCY_TITLES, PUBLISHER_COUNT_COLUMNS, PUBLISHER_LATENCY_TITLES,
    format_consumer_row, format_publish_target, format_publisher_cells, format_queue_row, has_delivery_row,
};
use super::selection::{
    select_top_channels, select_top_connections, select_top_consumers, select_top_publishers, select_top_queues,
};
use super::table::{Column, TextTable};
use super::text_style::TextStyle;
use super::wall_clock::{format_time_and_offset, format_window_start};
use crate::base::Timestamp;
use crate::base::text::{HumanBytes, HumanCount, format_count, join_items};
use crate::model::{DIRECT_REPLY_TO, HeartbeatSource};
use crate::report::{ConnectionEntry, ExchangeEntry, QueueEntry, Report, TlsEntry};

const MAX_CONNECTIONS: usize = 20;
/// The maximum number of queues, publishers or exchanges in a section.
const MAX_ROWS: usize = 30;
/// The maximum number of channels, consumers or bindings below their parent entry.
const MAX_NESTED_ROWS: usize = 8;
/// The number of queues that are scanned to decide whether queue names need their virtual host.
const MAX_VHOST_SCAN_QUEUES: usize = 1000;

/// The indentation of the lines below a connection's first line.
const CONNECTION_DETAIL_INDENT: &str = "     ";
/// The columns of a connection's channel table: number, start offset, activity and close.
const CHANNEL_COLUMNS: [Column; 4] =
    [Column::align_left(""), Column::align_right(""), Column::align_left(""), Column::align_left("")];

impl Report {
    pub fn render_text(&self, style: TextStyle) -> String {
        let mut text = render_header(self, style) + &render_incidents(self, style);
        for folded in fold_findings(&self.findings, &self.incidents) {
            _ = write!(text, "\n{}", folded.finding.render_text(style, self.capture.get_start_time()));
            if let Some(similar) = folded.format_similar() {
                _ = writeln!(text, "  also: {similar}");
            }
        }
        text + &render_sections(self, style)
    }

    /// Renders the report that ends `--follow`. Each finding takes one line, since it was already printed in full.
    pub fn render_follow_summary(&self, style: TextStyle) -> String {
        let mut text = render_header(self, style);
        for finding in fold_findings(&self.findings, &self.incidents).iter().map(|folded| folded.finding) {
            let label = style.apply_severity_color(finding.severity, finding.format_label());
            _ = writeln!(text, "  {label}: {}", finding.message);
        }
        text + &render_incidents(self, style) + &render_sections(self, style)
    }
}

/// Renders the size of the capture, its completeness and the number of findings.
fn render_header(report: &Report, style: TextStyle) -> String {
    let capture = &report.capture;
    let overview = format!(
        "{}: {} in {}",
        style.apply_bold(format_sources(capture)),
        format_count(capture.packets, "packet"),
        format_seconds(capture.duration)
    );
    if let Some(other_traffic) = &capture.other_traffic {
        if !capture.complete {
            let coverage = style.wrap_text("capture: ", &capture.coverage.format_summary());
            return format!("{overview}, and no AMQP was decoded.\n{coverage}\n");
        }
        let contents = if capture.packets == 0 { String::new() } else { format!("It holds {other_traffic}. ") };
        return format!("{overview}, and no AMQP.\n{}\n", style.wrap_text("", &(contents + NO_AMQP_ADVICE)));
    }
    let broker_state =
        capture.broker_state.as_ref().map(|state| style.wrap_text("broker:  ", &format_broker_state(state)) + "\n");
    format!(
        "{overview}, {}, {}, from {}\n{}\n{}verdict: {}\n",
        format_count(capture.connections, "connection"),
        format_count(capture.messages, "message"),
        format_window_start(capture),
        style.wrap_text("capture: ", &capture.coverage.format_summary()),
        broker_state.unwrap_or_default(),
        format_severity_counts(&report.findings)
    )
}

fn render_incidents(report: &Report, style: TextStyle) -> String {
    let mut text = String::new();
    for incident in report.incidents.iter().take(MAX_INCIDENTS) {
        _ = write!(text, "\n{}", incident.render_text(&report.findings, style, report.capture.get_start_time()));
    }
    text + &render_omission_line("", report.incidents.len().saturating_sub(MAX_INCIDENTS), "incident")
}

/// Renders the nonempty sections that follow the findings.
fn render_sections(report: &Report, style: TextStyle) -> String {
    let sections = [
        ("Connections", render_connections(report, style)),
        ("Queues", render_queues(report, style)),
        ("Publishers", render_publishers(report, style)),
        ("Exchanges", render_exchanges(report)),
    ];
    let mut text = String::new();
    for (title, content) in sections {
        if !content.is_empty() {
            _ = write!(text, "\n{}\n{content}", style.apply_bold(title));
        }
    }
    text
}

fn render_connections(report: &Report, style: TextStyle) -> String {
    let connections = select_top_connections(report, MAX_CONNECTIONS);
    let mut text = String::new();
    for connection in connections.items {
        text += &render_connection(connection, report.capture.get_start_time(), style);
    }
    text += &render_omission_line("  ", connections.omitted_count, "connection");
    for aggregated in &report.aggregated_clients {
        _ = writeln!(
            text,
            "  and {} of {}: {} published, {} delivered",
            format_count(aggregated.connections, "older connection"),
            aggregated.client,
            HumanCount(aggregated.totals.published),
            HumanCount(aggregated.totals.delivered)
        );
    }
    text
}

/// Renders the endpoints and the close of `connection`, its attributes, and a table of its channels.
fn render_connection(connection: &ConnectionEntry, start_time: Timestamp, style: TextStyle) -> String {
    // Without a name or a library, the client is identified only by its address, which the line already shows.
    let name = match (&connection.name, &connection.library) {
        (Some(name), _) => format!("{}  ", style.apply_bold(name)),
        (None, Some(_)) => format!("{}  ", style.apply_bold(&connection.client)),
        (None, None) => String::new(),
    };
    let state = match &connection.end {
        Some(close) => format!("{close} at {}", format_time_and_offset(close.time, start_time)),
        None => "still open".into(),
    };
    let attributes = style.wrap_text(CONNECTION_DETAIL_INDENT, &format_connection_attributes(connection));
    let mut text = format!(
        "  {:<2} {name}{} -> {}, {state}\n{}\n",
        connection.id,
        connection.client_address,
        connection.broker_address,
        style.apply_dim(attributes)
    );

    let channels = select_top_channels(connection, MAX_NESTED_ROWS);
    let mut table = TextTable::new(CHANNEL_COLUMNS);
    for channel in channels.items {
        table.push_row([
            format!("channel {}", channel.number),
            format_time_offset(channel.first_time, start_time),
            format_channel_activity(channel),
            channel.end.as_ref().map(ToString::to_string).unwrap_or_default(),
        ]);
    }
    text += &table.render_text(style, CONNECTION_DETAIL_INDENT);
    text + &render_omission_line(CONNECTION_DETAIL_INDENT, channels.omitted_count, "channel")
}

fn format_connection_attributes(connection: &ConnectionEntry) -> String {
    let heartbeat = connection.heartbeat.map(|timeout| match connection.heartbeat_source {
        _ if timeout == 0.0 => "no heartbeats".into(),
        Some(HeartbeatSource::Inferred) => format!("heartbeat about {}", format_seconds(timeout)),
        _ => format!("heartbeat {}", format_seconds(timeout)),
    });
    let attributes = [
        connection.proxy_leg_of.map(|id| format!("a proxy's leg of connection {id}")),
        connection.joined_midstream.then(|| "joined midstream".into()),
        format_product_version(&connection.library, &connection.library_version),
        connection.process.as_ref().map(ToString::to_string),
        connection.protocol.map(|protocol| protocol.to_string()),
        connection.tls.as_ref().map(|tls| format_tls_details(connection, tls)),
        connection.user.as_ref().map(|user| format!("user {user}")),
        connection.vhost.as_ref().map(|vhost| format!("vhost {vhost}")),
        heartbeat,
        format_product_version(&connection.broker_product, &connection.broker_version),
        connection.broker_node.as_ref().map(|node| format!("node {node}")),
    ];
    join_items(attributes.into_iter().flatten(), ", ")
}

/// Formats the TLS session of `connection`. For an undecrypted session, the byte counts are added.
fn format_tls_details(connection: &ConnectionEntry, tls: &TlsEntry) -> String {
    let mut text = tls.version.as_deref().unwrap_or("TLS").to_string();
    if let Some(server_name) = &tls.server_name {
        _ = write!(text, ", server name {server_name}");
    }
    if !tls.decrypted {
        let sent = HumanBytes(connection.from_client.bytes);
        let received = HumanBytes(connection.from_broker.bytes);
        _ = write!(text, ", not decrypted, {sent} sent and {received} received");
    }
    if let Some(alert) = &tls.alert {
        _ = write!(text, ", alert {alert}");
    }
    text
}

/// Renders a table of queue attributes, followed by a table of the deliveries of each queue and consumer.
fn render_queues(report: &Report, style: TextStyle) -> String {
    let queues = select_top_queues(report, MAX_ROWS, |_| true);
    let mut attribute_table = TextTable::new([Column::align_left(""); 2]);
    let mut delivery_table = build_statistics_table(&DELIVERY_COUNT_COLUMNS, DELIVERY_LATENCY_TITLES);
    for queue in queues.items {
        let name = format_qualified_queue_name(report, queue);
        if has_delivery_row(queue) {
            delivery_table.push_row(format_queue_row(name.clone(), queue));
        }
        push_consumer_rows(&mut delivery_table, queue);
        if let Some(attributes) = format_queue_attributes(queue) {
            attribute_table.push_row([name, attributes]);
        }
    }
    let tables = [attribute_table, delivery_table].map(|table| table.render_text(style, "  "));
    let text = join_items(tables.iter().filter(|table| !table.is_empty()), "\n");
    text + &render_omission_line("  ", queues.omitted_count, "queue")
}

fn push_consumer_rows(table: &mut TextTable, queue: &QueueEntry) {
    // Some clients create a new direct reply-to consumer for each call, and a row for each would add no information.
    if queue.name.as_deref() == Some(DIRECT_REPLY_TO) && queue.consumers.len() > MAX_NESTED_ROWS {
        return;
    }
    let consumers = select_top_consumers(&queue.consumers, MAX_NESTED_ROWS);
    for consumer in consumers.items {
        table.push_row(format_consumer_row(consumer, "  "));
    }
    if consumers.omitted_count > 0 {
        table.push_row([format!("  and {}", format_count(consumers.omitted_count, "more consumer"))]);
    }
}

/// Formats the declaration, depth, delay and deletion of `queue`. Returns `None` if there is none of these.
fn format_queue_attributes(queue: &QueueEntry) -> Option<String> {
    let mut attributes = Vec::from_iter(queue.declared.as_ref().map(ToString::to_string));
    if let Some(depth @ 1..) = queue.depth {
        attributes.push(format!("{} ready when last asked", HumanCount(depth.into())));
    }
    let deliveries = &queue.deliveries;
    if deliveries.requested_delay.is_some() && deliveries.observed_delay.is_some() {
        attributes.push(format!(
            "delay p50/p99/max asked {}, seen {}",
            format_percentiles(deliveries.requested_delay),
            format_percentiles(deliveries.observed_delay)
        ));
    }
    if queue.deleted {
        attributes.push("deleted".into());
    }
    (!attributes.is_empty()).then(|| attributes.join("; "))
}

/// Formats the name of `queue`, followed by its virtual host if `report` has a queue in another one.
fn format_qualified_queue_name(report: &Report, queue: &QueueEntry) -> String {
    let name = format_queue_name(queue.name.as_ref());
    let has_other_vhost = (report.queues.iter().take(MAX_VHOST_SCAN_QUEUES))
        .any(|other_queue| other_queue.vhost.is_some() && other_queue.vhost != queue.vhost);
    match &queue.vhost {
        Some(vhost) if has_other_vhost => format!("{name} in {vhost}"),
        _ => name,
    }
}

fn render_publishers(report: &Report, style: TextStyle) -> String {
    let publishers = select_top_publishers(report, MAX_ROWS);
    let mut table = build_statistics_table(&PUBLISHER_COUNT_COLUMNS, PUBLISHER_LATENCY_TITLES);
    for publisher in publishers.items {
        let route = format!("{} -> {}", publisher.client, format_publish_target(publisher));
        table.push_row([route].into_iter().chain(format_publisher_cells(publisher)));
    }
    table.render_text(style, "  ") + &render_omission_line("  ", publishers.omitted_count, "publisher")
}

/// Creates a table with an untitled name column, `count_columns`, and a left-aligned column for each latency.
fn build_statistics_table(count_columns: &[Column], latency_titles: [&'static str; 2]) -> TextTable {
    TextTable::new([&[Column::align_left("")], count_columns, &latency_titles.map(Column::align_left)].concat())
}

/// Renders the exchanges whose declaration or bindings are in the capture.
fn render_exchanges(report: &Report) -> String {
    let exchanges: Vec<_> = report
        .exchanges
        .iter()
        .filter(|exchange| {
            exchange.declared.is_some() || !exchange.bindings.is_empty() || !exchange.deleted_bindings.is_empty()
        })
        .collect();
    let text: String = exchanges.iter().take(MAX_ROWS).map(|exchange| render_exchange(exchange)).collect();
    text + &render_omission_line("  ", exchanges.len().saturating_sub(MAX_ROWS), "exchange")
}

fn render_exchange(exchange: &ExchangeEntry) -> String {
    let mut text = match &exchange.declared {
        Some(definition) => format!("  {}: {definition}", exchange.name),
        None => format!("  {}", exchange.name),
    };
    text += if exchange.deleted { "; deleted\n" } else { "\n" };
    let current_bindings = exchange.bindings.iter().map(|binding| (binding, ""));
    let deleted_bindings = exchange.deleted_bindings.iter().map(|binding| (binding, "; deleted with the queue"));
    for (binding, suffix) in current_bindings.chain(deleted_bindings).take(MAX_NESTED_ROWS) {
        _ = write!(text, "    {:?}", binding.key);
        if !binding.arguments.0.is_empty() {
            _ = write!(text, " {}", binding.arguments);
        }
        _ = writeln!(text, " -> {} {}{suffix}", binding.destination_type, binding.destination);
    }
    let binding_count = exchange.bindings.len() + exchange.deleted_bindings.len();
    text += &render_omission_line("    ", binding_count.saturating_sub(MAX_NESTED_ROWS), "binding");

    let total_message_count: u64 = exchange.hash_distribution.iter().map(|share| share.messages).sum();
    for share in exchange.hash_distribution.iter().take(MAX_ROWS) {
        let percent = 100.0 * share.messages as f64 / total_message_count as f64;
        _ = writeln!(
            text,
            "    {} got {} ({percent:.0}%) with {}",
            share.queue,
            format_count(share.messages, "message"),
            format_count(share.keys, "key")
        );
    }
    text
}

/// Renders the line that ends a truncated list of `noun`, or an empty string if `omitted_count` is zero.
fn render_omission_line(indent: &str, omitted_count: usize, noun: &str) -> String {
    if omitted_count == 0 {
        return String::new();
    }
    format!("{indent}and {}; see --json or -Y\n", format_count(omitted_count, &format!("more {noun}")))
}
