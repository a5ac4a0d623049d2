//! One row of the connections screen, which is a connection or one of its channels: its values and their formatting.

use std::collections::BTreeSet;

use ratatui::text::Line;

use super::screen::format_count_cell;
use crate::base::text::{HumanBytes, HumanCount, format_count, join_items};
use crate::base::{Name, Timestamp};
use crate::model::MessageTotals;
use crate::render::format::{self, format_nonzero_counts, format_product_version, format_tls};
use crate::report::{ChannelEntry, CloseEntry};
use crate::tui::connection_list::{ChannelKey, ConnectionRow, PrefetchLimit, get_channel_key};
use crate::tui::context::ScreenContext;
use crate::tui::theme::{ACCENT, BOLD, DIM, ERROR, PLAIN, SUCCESS, WARNING};
use crate::tui::widgets::Column;
use crate::tui::widgets::chart::TimeAxis;
use crate::tui::widgets::paint::{self, build_line, build_span, wrap_text};

const LIFETIME_WIDTH: u16 = 20;
const PREFETCH_GAUGE_WIDTH: usize = 6;
const MAX_LISTED_CONSUMERS: usize = 20;

/// The columns, in the order of [`TreeRow::format_cells`].
pub const COLUMNS: [Column; 12] = [
    Column::new("connection and channel", 22).with_grow_weight(2),
    Column::new("library, mode", 16).with_grow_weight(1).with_min_table_width(110),
    Column::new("address", 21).with_min_table_width(190),
    Column::new_right_aligned("published", 9).with_min_table_width(95),
    Column::new_right_aligned("delivered", 9).with_min_table_width(95),
    Column::new_right_aligned("pub/s", 5),
    Column::new_right_aligned("dlv/s", 5),
    Column::new(" unacked", 15),
    Column::new_right_aligned("opened", 9).with_min_table_width(135),
    Column::new("life", LIFETIME_WIDTH).with_min_table_width(160),
    Column::new_right_aligned("closed", 9).with_min_table_width(135),
    Column::new("state", 20).with_grow_weight(3),
];

/// Identifies a row across refreshes and changes of the sort order.
#[derive(Clone, Copy, PartialEq)]
pub struct RowKey {
    pub connection_id: u64,
    pub channel_key: Option<ChannelKey>,
}

/// One row of the connection tree: a connection, or one of its channels.
#[derive(Clone, Copy)]
pub struct TreeRow<'a> {
    pub connection: &'a ConnectionRow,
    /// `None` for the row of the connection itself.
    pub channel: Option<&'a ChannelEntry>,
    /// Whether this is the last channel row of its connection.
    pub is_last_child: bool,
}

impl<'a> TreeRow<'a> {
    pub fn get_key(self) -> RowKey {
        RowKey { connection_id: self.connection.id, channel_key: self.channel.map(get_channel_key) }
    }

    /// Returns the row's channel, or all channels of a connection row.
    pub fn get_channels(self) -> &'a [ChannelEntry] {
        self.channel.map_or(&self.connection.channels, std::slice::from_ref)
    }

    pub fn get_totals(self) -> MessageTotals {
        self.channel.map_or(self.connection.totals, |channel| channel.totals)
    }

    /// A closed channel shows what was unacked at its close, but does not count towards its connection.
    pub fn count_unacked(self) -> u64 {
        match self.channel {
            Some(channel) => channel.unacked,
            None => {
                let open_channels = self.connection.channels.iter().filter(|channel| channel.end_time.is_none());
                open_channels.map(|channel| channel.unacked).sum()
            }
        }
    }

    pub fn get_open_time(self) -> Timestamp {
        self.channel.map_or(self.connection.first_time, |channel| channel.first_time)
    }

    fn get_close_time(self) -> Option<Timestamp> {
        self.channel.and_then(|channel| channel.end_time).or(self.get_close().map(|close| close.time))
    }

    /// Returns the row's own close. A channel that ended with its connection has none.
    pub fn get_close(self) -> Option<&'a CloseEntry> {
        self.channel.map_or(self.connection.end.as_ref(), |channel| channel.end.as_ref())
    }

    pub fn format_cells(self, is_collapsed: bool, context: &ScreenContext<'_>) -> Vec<Line<'static>> {
        let connection = self.connection;
        let mut cells = match self.channel {
            None => {
                let marker = if is_collapsed { "+" } else { " " };
                let name = Line::from(vec![
                    build_span(format!("{}{marker}", connection.id), DIM),
                    build_span(context.view_model.get_connection_name(connection.id), BOLD),
                ]);
                let library = format_product_version(&connection.library, &connection.library_version);
                vec![name, build_line(library.unwrap_or_default(), DIM), build_line(connection.client_address, DIM)]
            }
            Some(channel) => {
                let name = Line::from(vec![
                    build_span(if self.is_last_child { "  └ " } else { "  ├ " }, DIM),
                    build_span(format!("ch {} ", channel.number), PLAIN),
                    build_span(format_queue_names(channel), DIM),
                ]);
                vec![name, build_line(format_channel_mode(channel), DIM), Line::default()]
            }
        };
        let totals = self.get_totals();
        let [publish_rate, delivery_rate] = self.get_rates(context).unwrap_or_default();
        let close_time = self.get_close_time().map(|time| context.format_time_offset(time));
        cells.extend([
            format_count_cell(totals.published, PLAIN),
            format_count_cell(totals.delivered, PLAIN),
            format_rate_cell(publish_rate),
            format_rate_cell(delivery_rate),
            self.format_prefetch_gauge(),
            build_line(context.format_time_offset(self.get_open_time()), DIM),
            self.format_lifetime_bar(context),
            build_line(close_time.unwrap_or_default(), DIM),
            self.format_state(context),
        ]);
        cells
    }

    /// Returns publishes and deliveries per second: the latest rates of a live source, and otherwise the mean over the
    /// row's lifetime, provided that is at least one second.
    fn get_rates(self, context: &ScreenContext<'_>) -> Option<[f64; 2]> {
        if context.view_model.is_ticking {
            return self.connection.get_latest_rates(self.channel.map(get_channel_key));
        }
        let end_time = self.get_close_time().unwrap_or(context.view_model.current_time);
        let lifetime = end_time.duration_since(self.get_open_time());
        let totals = self.get_totals();
        (lifetime.as_secs() > 0)
            .then(|| [totals.published, totals.delivered].map(|count| count as f64 / lifetime.as_secs_f64()))
    }

    fn format_prefetch_gauge(self) -> Line<'static> {
        let unacked_count = self.count_unacked();
        match self.channel.and_then(|channel| self.connection.get_prefetch_limit(get_channel_key(channel))) {
            Some(PrefetchLimit { count: limit, is_inferred }) => {
                let mark = if is_inferred { "~" } else { "" };
                let style = if unacked_count >= limit { WARNING } else { SUCCESS };
                let [filled, empty] = paint::build_gauge(unacked_count, limit, PREFETCH_GAUGE_WIDTH, style);
                let label = format!(
                    " {}/{mark}{}",
                    paint::format_compact(unacked_count as f64),
                    paint::format_compact(limit as f64)
                );
                Line::from(vec![build_span(" ", PLAIN), filled, empty, build_span(label, PLAIN)])
            }
            None if unacked_count > 0 => build_line(format!(" {}", HumanCount(unacked_count)), PLAIN),
            None => Line::default(),
        }
    }

    /// Formats the row's lifetime as a bar on an axis that spans the whole capture.
    fn format_lifetime_bar(self, context: &ScreenContext<'_>) -> Line<'static> {
        let axis = TimeAxis::new(context.view_model.start_time, context.view_model.current_time, LIFETIME_WIDTH);
        let last_column = axis.column_count - 1;
        let start_column = axis.get_column(self.get_open_time());
        let end_column = self.get_close_time().map_or(last_column, |time| axis.get_column(time)).max(start_column);
        let (end_symbol, style) = match self.get_close() {
            Some(CloseEntry { is_error: true, .. }) => ("✗", ERROR),
            _ if self.get_close_time().is_some() => ("━", ACCENT),
            _ => ("▶", SUCCESS),
        };
        Line::from(vec![
            build_span("·".repeat(start_column), DIM),
            build_span("━".repeat(end_column - start_column) + end_symbol, style),
            build_span("·".repeat(last_column - end_column), DIM),
        ])
    }

    fn format_state(self, context: &ScreenContext<'_>) -> Line<'static> {
        match self.get_close() {
            Some(CloseEntry { is_error: true, reason: Some(reason), .. }) => build_line(format!("✗ {reason}"), ERROR),
            Some(close) if close.is_abrupt() => build_line(format!("▲ {close}"), WARNING),
            Some(close) => build_line(format!("○ {close}"), DIM),
            None if self.get_close_time().is_some() => build_line("○ ended with its connection", DIM),
            None => {
                let connection = context.get_model().find_connection(self.connection.id);
                match connection.and_then(|connection| connection.blocked.as_ref()) {
                    Some((_, reason)) if self.channel.is_none() => build_line(format!("▲ blocked: {reason}"), WARNING),
                    _ => build_line("● open", SUCCESS),
                }
            }
        }
    }

    /// Formats the labelled lines of the detail panel, wrapped to `width`.
    pub fn format_details(self, width: u16, context: &ScreenContext<'_>) -> Vec<Line<'static>> {
        let mut details = vec![("life", self.describe_lifetime(context)), ("traffic", self.describe_traffic())];
        details.extend(match self.channel {
            Some(channel) => [("mode", describe_channel_settings(channel)), ("consumes", describe_consumers(channel))],
            None => [("client", describe_client(self.connection)), ("broker", describe_broker(self.connection))],
        });
        details.retain(|(_, text)| !text.is_empty());
        details
            .iter()
            .flat_map(|(label, text)| wrap_text(build_span(format!("{label:<9}"), DIM), text, PLAIN, width))
            .collect()
    }

    fn describe_lifetime(self, context: &ScreenContext<'_>) -> String {
        let is_midstream =
            self.channel.map_or(self.connection.joined_midstream, |channel| channel.opened_packet.is_none());
        let verb = if is_midstream { "first seen" } else { "opened" };
        let start = format!("{verb} at {}", context.format_full_time(self.get_open_time()));
        match (self.get_close_time().map(|time| context.format_full_time(time)), self.get_close()) {
            (Some(time), Some(close)) => format!("{start}; at {time} {close}"),
            (Some(time), None) => format!("{start}; ended with its connection at {time}"),
            (None, _) => format!("{start}; still open"),
        }
    }

    fn describe_traffic(self) -> String {
        let totals = self.get_totals();
        let counts = [
            (totals.published, "published"),
            (totals.confirmed, "confirmed"),
            (totals.delivered, "delivered"),
            (totals.settled, "settled"),
            (self.count_unacked(), "unacked"),
            (self.channel.map_or(0, |channel| channel.unconfirmed), "unconfirmed"),
        ];
        let mut parts: Vec<_> = format_nonzero_counts(counts).collect();
        if self.channel.is_none() {
            let connection = self.connection;
            parts.push(format!("{} sent", HumanBytes(connection.from_client.bytes)));
            parts.push(format!("{} received", HumanBytes(connection.from_broker.bytes)));
            if connection.evicted_channel_count > 0 {
                parts.push(format!("{} no longer listed", format_count(connection.evicted_channel_count, "channel")));
            }
        }
        parts.join(", ")
    }
}

fn format_rate_cell(rate: f64) -> Line<'static> {
    if rate > 0.0 { build_line(paint::format_compact(rate), PLAIN) } else { Line::default() }
}

fn format_queue_names(channel: &ChannelEntry) -> String {
    let queue_names: BTreeSet<_> = channel.consumers.iter().filter_map(|consumer| consumer.queue.as_ref()).collect();
    join_items(queue_names, ", ")
}

fn format_channel_mode(channel: &ChannelEntry) -> String {
    let consumer_count = (!channel.consumers.is_empty()).then(|| format_count(channel.consumers.len(), "consumer"));
    join_items(format::format_channel_mode(channel).into_iter().chain(consumer_count), ", ")
}

fn prefix_name(prefix: &str, name: &Option<Name>) -> Option<String> {
    name.as_ref().map(|name| format!("{prefix} {name}"))
}

/// Joins the parts that are present and not empty with commas.
fn join_known_parts(parts: &[Option<String>]) -> String {
    join_items(parts.iter().flatten().filter(|part| !part.is_empty()), ", ")
}

fn describe_channel_settings(channel: &ChannelEntry) -> String {
    // A prefetch count of zero means no limit.
    let [prefetch, global_prefetch] = [("prefetch", channel.prefetch), ("global prefetch", channel.global_prefetch)]
        .map(|(label, limit)| limit.filter(|&limit| limit > 0).map(|limit| format!("{label} {limit}")));
    join_known_parts(&[Some(format_channel_mode(channel)), prefetch, global_prefetch])
}

fn describe_consumers(channel: &ChannelEntry) -> String {
    let descriptions = channel
        .consumers
        .iter()
        .take(MAX_LISTED_CONSUMERS)
        .map(|consumer| join_known_parts(&[Some(consumer.tag.to_string()), prefix_name("on", &consumer.queue)]));
    join_items(descriptions, "; ")
}

fn describe_client(connection: &ConnectionRow) -> String {
    join_known_parts(&[
        Some(connection.client_address.to_string()),
        connection.process.as_ref().map(ToString::to_string),
        format_product_version(&connection.library, &connection.library_version),
        prefix_name("user", &connection.user),
        prefix_name("vhost", &connection.vhost),
    ])
}

fn describe_broker(connection: &ConnectionRow) -> String {
    let heartbeat = connection.heartbeat.map(|timeout_seconds| match timeout_seconds {
        0.0 => "no heartbeats".into(),
        _ => format!("heartbeat {}", format::format_seconds(timeout_seconds)),
    });
    join_known_parts(&[
        Some(connection.broker_address.to_string()),
        prefix_name("node", &connection.broker_node),
        format_product_version(&connection.broker_product, &connection.broker_version),
        connection.protocol.map(|protocol| protocol.to_string()),
        format_tls(connection),
        heartbeat,
    ])
}
