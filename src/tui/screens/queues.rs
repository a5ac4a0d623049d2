//! The queues screen: a table of queues, the routes of the selected one, and all exchanges and publishers.

use std::cmp::Reverse;

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::Line;
use serde_json::{Value, json};

use super::queue_details::{format_queue_details, format_routes};
use super::screen::{KeyHint, Screen, draw_empty_notice, format_count_cell, select_pane};
use crate::base::Name;
use crate::base::text::format_count;
use crate::render::format::{format_queue_name, format_seconds, format_vhost_suffix};
use crate::render::selection::{QueuePriority, build_queue_ranker};
use crate::report::{Percentiles, QueueEntry};
use crate::tui::context::{ScreenContext, Selection};
use crate::tui::keys::Action;
use crate::tui::page::Page;
use crate::tui::theme::{self, BOLD, DIM, PLAIN, WARNING};
use crate::tui::widgets::paint::{self, build_line, build_span};
use crate::tui::widgets::{Column, Cursor, Table};

/// The columns, in the order of [`format_cells`].
const COLUMNS: [Column; 12] = [
    Column::new("queue", 14).with_grow_weight(1),
    Column::new("declared", 16).with_grow_weight(2).with_min_table_width(140),
    Column::new_right_aligned("ready", 7).with_min_table_width(120),
    Column::new_right_aligned("delivered", 9),
    Column::new_right_aligned("per s", 5).with_min_table_width(100),
    Column::new_right_aligned("acked", 9).with_min_table_width(100),
    Column::new_right_aligned("requeued", 8),
    Column::new_right_aligned("rejected", 8).with_min_table_width(120),
    Column::new_right_aligned("wait p50", 9),
    Column::new_right_aligned("p99", 8),
    Column::new_right_aligned("ack p50", 9),
    Column::new_right_aligned("p99", 8),
];
/// From this width on, the two lower panes are side by side instead of stacked.
const MIN_SIDE_BY_SIDE_WIDTH: u16 = 150;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Pane {
    #[default]
    List,
    Details,
    Routes,
}

#[derive(Clone, Default)]
pub struct QueuesScreen {
    focused_pane: Pane,
    list_cursor: Cursor,
    details_cursor: Cursor,
    routes_cursor: Cursor,
    shows_idle_queues: bool,
    /// The virtual host and the name of the queue that the user has moved to. It stays selected if the order changes.
    selected_key: Option<(Option<Name>, Option<Name>)>,
}

/// A row of the list.
#[derive(Clone, Copy)]
enum Row<'a> {
    Queue(&'a QueueEntry, QueuePriority),
    /// The heading of this many idle queues, which folds and unfolds them.
    IdleHeading(usize),
}

impl<'a> Row<'a> {
    fn get_queue(&self) -> Option<&'a QueueEntry> {
        match *self {
            Self::Queue(queue, _) => Some(queue),
            Self::IdleHeading(_) => None,
        }
    }

    fn get_key(&self) -> Option<(Option<Name>, Option<Name>)> {
        self.get_queue().map(|queue| (queue.vhost.clone(), queue.name.clone()))
    }
}

/// Returns the deliveries per second: the current rate on a live input, and otherwise the mean.
fn get_rate(queue: &QueueEntry, context: &ScreenContext<'_>) -> Option<f64> {
    if context.view_model.is_ticking {
        Some(context.view_model.connections.consumer_rates.get_queue_rate(queue)).filter(|&rate| rate > 0.0)
    } else {
        queue.deliveries.traffic.rate
    }
}

fn format_cells(queue: &QueueEntry, priority: QueuePriority, context: &ScreenContext<'_>) -> Vec<Line<'static>> {
    let deliveries = &queue.deliveries;
    let mut name = build_line(format_queue_name(queue.name.as_ref()), BOLD);
    name.extend(format_vhost_suffix(queue).map(|suffix| build_span(suffix, DIM)));
    if let Some(severity) = priority.severity {
        let (symbol, style) = theme::get_severity_marker(severity);
        name.spans.insert(0, build_span(format!("{symbol} "), style));
    }
    let mut attributes = Vec::new();
    if queue.deleted {
        attributes.push("deleted".to_string());
    }
    attributes.extend(queue.declared.as_ref().map(ToString::to_string));
    let mut cells = vec![
        name,
        build_line(attributes.join(", "), DIM),
        format_count_cell(queue.depth.unwrap_or(0).into(), PLAIN),
        format_count_cell(deliveries.traffic.messages, PLAIN),
        build_line(get_rate(queue, context).map(paint::format_compact).unwrap_or_default(), PLAIN),
        format_count_cell(deliveries.acked, PLAIN),
        format_count_cell(deliveries.requeued, WARNING),
        format_count_cell(deliveries.rejected, WARNING),
    ];
    cells.extend(format_latency_cells(deliveries.wait));
    cells.extend(format_latency_cells(deliveries.ack_time));
    cells
}

/// Formats the median and the 99th percentile. Both are blank without samples, and marked if they are estimates.
fn format_latency_cells(percentiles: Option<Percentiles>) -> [Line<'static>; 2] {
    let Some(Percentiles { p50, p99, sampled, .. }) = percentiles else { return Default::default() };
    let prefix = if sampled.is_some() { "~" } else { "" };
    [p50, p99].map(|seconds| build_line(format!("{prefix}{}", format_seconds(seconds)), PLAIN))
}

impl QueuesScreen {
    /// Lists the queues by problems and then by traffic. The idle ones follow a heading, unless a filter selects them or
    /// there are no others.
    fn list_rows<'a>(&self, context: &'a ScreenContext<'_>) -> Vec<Row<'a>> {
        let get_priority = build_queue_ranker(&context.view_model.findings);
        let mut queues: Vec<_> =
            context.get_topology().queues.iter().map(|queue| (queue, get_priority(queue))).collect();
        queues.sort_by_key(|&(_, priority)| Reverse(priority));
        let active_count = queues.partition_point(|(_, priority)| !priority.is_idle());
        let mut rows: Vec<_> = queues.iter().map(|&(queue, priority)| Row::Queue(queue, priority)).collect();
        if (1..queues.len()).contains(&active_count) && context.query.findings.is_none() {
            rows.insert(active_count, Row::IdleHeading(queues.len() - active_count));
            if !self.shows_idle_queues {
                rows.truncate(active_count + 1);
            }
        }
        rows
    }

    /// Moves the cursor to the selected queue, if `rows` has it at another index.
    fn follow_selected_queue(&mut self, rows: &[Row<'_>]) {
        let is_selected = |row: &Row<'_>| row.get_key() == self.selected_key;
        if self.selected_key.is_some()
            && !rows.get(self.list_cursor.index).is_some_and(is_selected)
            && let Some(index) = rows.iter().position(is_selected)
        {
            self.list_cursor.move_to(index);
        }
    }

    fn draw_list(&mut self, buffer: &mut Buffer, area: Rect, rows: &[Row<'_>], context: &ScreenContext<'_>) {
        let is_focused = self.focused_pane == Pane::List;
        let inner_area = paint::draw_panel(buffer, area, "Queues", is_focused);
        if rows.is_empty() {
            draw_empty_notice(
                buffer,
                inner_area,
                "queues",
                context.query.findings.is_some(),
                "No frame has named one.",
            );
            return;
        }
        let table = Table { columns: &COLUMNS, row_count: rows.len(), is_focused };
        let fold_symbol = if self.shows_idle_queues { "-" } else { "+" };
        let format_row = |row: &Row<'_>| match *row {
            Row::Queue(queue, priority) => format_cells(queue, priority, context),
            Row::IdleHeading(count) => {
                vec![build_line(format!("{fold_symbol} {}", format_count(count, "idle queue")), DIM)]
            }
        };
        table.draw(buffer, inner_area, &mut self.list_cursor, |range| rows[range].iter().map(format_row).collect());
        paint::draw_caption(buffer, area, self.list_cursor.format_position());
    }
}

impl Screen for QueuesScreen {
    fn draw(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let topology = context.get_topology();
        let rows = self.list_rows(context);
        self.follow_selected_queue(&rows);
        let max_row_count = usize::from(area.height / 2).saturating_sub(5).max(2);
        // The list has two border rows and a header row.
        let list_height = rows.len().clamp(2, max_row_count) as u16 + 3;
        let [list_area, lower_area] =
            Layout::vertical([Constraint::Length(list_height), Constraint::Fill(1)]).areas(area);
        let halves = [Constraint::Fill(1); 2];
        let lower_layout =
            if area.width >= MIN_SIDE_BY_SIDE_WIDTH { Layout::horizontal(halves) } else { Layout::vertical(halves) };
        let [details_area, routes_area] = lower_layout.areas(lower_area);
        self.draw_list(buffer, list_area, &rows, context);

        let queue = rows.get(self.list_cursor.index).and_then(Row::get_queue);
        let title = queue.map_or("Queue".into(), |queue| format_queue_name(queue.name.as_ref()));
        let is_focused = self.focused_pane == Pane::Details;
        let inner_area = paint::add_padding(paint::draw_panel(buffer, details_area, title, is_focused));
        let details = queue.map(|queue| format_queue_details(queue, topology, inner_area.width));
        self.details_cursor.draw_scrolled(buffer, inner_area, &details.unwrap_or_default());

        let is_focused = self.focused_pane == Pane::Routes;
        let inner_area = paint::draw_panel(buffer, routes_area, "Exchanges and publishers", is_focused);
        self.routes_cursor.draw_scrolled(buffer, paint::add_padding(inner_area), &format_routes(topology));
    }

    fn handle_action(&mut self, action: Action, context: &ScreenContext<'_>) -> Option<Page> {
        let panes = [
            (Pane::List, self.list_cursor.contains_pointer(action)),
            (Pane::Details, self.details_cursor.contains_pointer(action)),
            (Pane::Routes, self.routes_cursor.contains_pointer(action)),
        ];
        self.focused_pane = select_pane(self.focused_pane, action, &panes);
        let cursor = match self.focused_pane {
            Pane::List => &mut self.list_cursor,
            Pane::Details => &mut self.details_cursor,
            Pane::Routes => &mut self.routes_cursor,
        };
        let action = cursor.handle_action(action);
        let row = self.list_rows(context).get(self.list_cursor.index).copied();
        self.selected_key = row.and_then(|row| row.get_key());
        if action != Action::Open || self.focused_pane != Pane::List {
            return None;
        }
        if matches!(row, Some(Row::IdleHeading(_))) {
            self.shows_idle_queues = !self.shows_idle_queues;
            return None;
        }
        Some(Page::Tags)
    }

    /// Selects the channel of the queue's consumer with the most deliveries.
    fn get_selection(&self, context: &ScreenContext<'_>) -> Selection {
        let queue = self.list_rows(context).get(self.list_cursor.index).and_then(Row::get_queue);
        let consumer =
            queue.and_then(|queue| queue.consumers.iter().max_by_key(|consumer| consumer.deliveries.traffic.messages));
        Selection {
            connection_id: consumer.map(|consumer| consumer.connection),
            channel: consumer.map(|consumer| consumer.channel),
            ..Selection::default()
        }
    }

    fn get_key_hints(&self, context: &ScreenContext<'_>) -> Vec<KeyHint> {
        let pane_hint = match (self.focused_pane, self.list_rows(context).get(self.list_cursor.index)) {
            (Pane::List, Some(Row::IdleHeading(_))) => {
                ("Enter", if self.shows_idle_queues { "fold" } else { "unfold" })
            }
            (Pane::List, _) => ("Enter", "its consumer's tags"),
            _ => ("↑↓", "scroll"),
        };
        vec![pane_hint, ("Tab", "pane"), ("c", "channel")]
    }

    fn to_json(&self, context: &ScreenContext<'_>) -> Value {
        json!(context.get_topology())
    }
}
