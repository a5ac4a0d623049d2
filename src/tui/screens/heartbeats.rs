//! The heartbeats screen: an activity row for each direction of each connection, and the idle times of the selected
//! one.

use std::cmp::Reverse;
use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::Line;
use serde_json::{Value, json};

use super::activity_chart::{draw_activity_row, draw_idle_chart, get_idle_style};
use super::screen::{KeyHint, MAX_SAVED_ROWS, Screen, SeekError, draw_empty_notice, find_selected_connection};
use crate::base::text::HumanDuration;
use crate::base::{Side, Timestamp};
use crate::history::BURST_GAP_THRESHOLD;
use crate::model::HeartbeatSource;
use crate::report::to_seconds;
use crate::tui::connection_list::ConnectionRow;
use crate::tui::context::{FrameQuery, ScreenContext, Selection};
use crate::tui::idle_periods::{DirectionActivity, IdlePeriod};
use crate::tui::keys::Action;
use crate::tui::page::Page;
use crate::tui::theme::{self, ACCENT, BOLD, DIM, ERROR, PLAIN, SPECIAL, WARNING};
use crate::tui::widgets::Cursor;
use crate::tui::widgets::chart::TimeAxis;
use crate::tui::widgets::paint::{self, build_line, build_span};

const LABEL_WIDTH: u16 = 10;
const SUMMARY_WIDTH: u16 = 14;
/// Each connection has a heading and one row for each side.
const ROWS_PER_CONNECTION: u16 = 3;
/// The bounds on the length of a live connection's time window, in heartbeat timeouts.
const MIN_LIVE_WINDOW_TIMEOUTS: u32 = 4;
const MAX_LIVE_WINDOW_TIMEOUTS: u32 = 10;
/// The timeout that scales the live window of a connection that has none.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_ZOOMED_WINDOW: Duration = Duration::from_millis(1);

const LEGEND: &[(&str, &str, Style)] = &[
    ("▆", "traffic", ACCENT),
    ("♥", "heartbeat", SPECIAL),
    ("·", "quiet", DIM),
    ("▒", "silent past T", WARNING),
    ("▓", "past 2T", ERROR),
    ("?", "bytes lost", DIM),
];

/// The time range that a connection's axis covers.
#[derive(Clone, Copy)]
struct TimeWindow {
    start: Timestamp,
    end: Timestamp,
}

#[derive(Clone, Default)]
pub struct HeartbeatsScreen {
    cursor: Cursor,
    /// The connection that the user selected. Without one, the first row is selected.
    selected_id: Option<u64>,
    /// The time window of the selected connection, once the user has zoomed.
    zoom_window: Option<TimeWindow>,
}

fn get_activity<'a>(connection: &ConnectionRow, side: Side, context: &'a ScreenContext<'_>) -> DirectionActivity<'a> {
    let view_model = context.view_model;
    DirectionActivity::new(context.state, connection.model_id, side, view_model.current_time, view_model.is_ticking)
}

/// Returns the window without zoom: the connection's lifetime, or its last few timeouts while it is live.
fn get_default_window(connection: &ConnectionRow, context: &ScreenContext<'_>) -> TimeWindow {
    let activity = get_activity(connection, Side::Client, context);
    if !context.view_model.is_ticking || connection.end.is_some() {
        return TimeWindow { start: connection.first_time, end: activity.end_time };
    }
    let timeout = activity.timeout.unwrap_or(FALLBACK_TIMEOUT);
    let lifetime = activity.end_time.duration_since(connection.first_time);
    let start = connection.first_time + lifetime.saturating_sub(timeout * MAX_LIVE_WINDOW_TIMEOUTS);
    TimeWindow { start, end: activity.end_time.max(start + timeout * MIN_LIVE_WINDOW_TIMEOUTS) }
}

/// Lists the connections, those that exceeded their timeout first. In a live capture, open ones precede closed ones.
fn list_connections<'a>(context: &ScreenContext<'a>) -> Vec<&'a ConnectionRow> {
    let mut connections: Vec<_> = context.view_model.connections.iter().collect();
    connections.sort_by_cached_key(|connection| {
        (Reverse(connection.timeout_level), context.view_model.is_ticking && connection.end.is_some())
    });
    connections
}

fn exceeds_timeout(activity: &DirectionActivity<'_>, period: &IdlePeriod) -> bool {
    activity.get_timeout_level(period.get_duration()) > 0
}

fn format_heading(connection: &ConnectionRow, axis: &TimeAxis, context: &ScreenContext<'_>) -> Line<'static> {
    let timeout = match (connection.heartbeat.map(Duration::from_secs_f64), connection.heartbeat_source) {
        (None, _) => "T unknown".into(),
        (Some(Duration::ZERO), _) => "no heartbeats".into(),
        (Some(timeout), Some(HeartbeatSource::Inferred)) => format!("T about {}", HumanDuration(timeout)),
        (Some(timeout), _) => format!("T = {}", HumanDuration(timeout)),
    };
    let close = connection.end.as_ref().map(|close| format!(" · {close}")).unwrap_or_default();
    let window_length = HumanDuration(axis.get_time(axis.column_count).duration_since(axis.get_time(0)));
    let window_start = context.format_time_offset(axis.get_time(0));
    Line::from(vec![
        build_span(format!(" {} ", connection.id), DIM),
        build_span(context.view_model.get_connection_name(connection.id), BOLD),
        build_span(format!(" · {timeout} · {window_length} from {window_start}{close}"), DIM),
    ])
}

/// Describes the current idle period of a live connection if it exceeds the timeout, and otherwise the longest one.
fn format_idle_summary(activity: &DirectionActivity<'_>, is_live: bool) -> Line<'static> {
    let current_period = activity.iter_idle_periods().last().filter(|last| is_live && exceeds_timeout(activity, last));
    let Some(period) = current_period.or(activity.find_longest_idle_period()) else {
        return build_line("not heard", DIM);
    };
    let idle_time = period.get_duration();
    if exceeds_timeout(activity, &period) {
        let label = if current_period.is_some() { "silent" } else { "gap" };
        build_line(format!("{label} {}", HumanDuration(idle_time)), get_idle_style(activity, idle_time).bold())
    } else if idle_time < BURST_GAP_THRESHOLD {
        build_line("no pause", DIM)
    } else {
        build_line(format!("max {}", HumanDuration(idle_time)), DIM)
    }
}

/// Splits `area` into the label, the plot and the summary.
fn split_columns(area: Rect) -> [Rect; 3] {
    Layout::horizontal([Constraint::Length(LABEL_WIDTH), Constraint::Fill(1), Constraint::Length(SUMMARY_WIDTH)])
        .areas(area)
}

fn serialize_direction(connection: &ConnectionRow, side: Side, context: &ScreenContext<'_>) -> Value {
    let activity = get_activity(connection, side, context);
    let gaps = activity.iter_idle_periods().filter(|period| exceeds_timeout(&activity, period)).map(|period| {
        json!({
            "after_packet": period.start.packet_id.get_number(),
            "time": period.start.time,
            "duration": to_seconds(period.get_duration()),
            "ended": !period.is_last,
        })
    });
    json!({
        "timeout": activity.timeout.map(to_seconds),
        "longest_silence": activity.find_longest_idle_period().map(|period| to_seconds(period.get_duration())),
        "gaps": gaps.collect::<Value>(),
    })
}

impl HeartbeatsScreen {
    fn get_selected<'a>(&self, context: &ScreenContext<'a>) -> Option<&'a ConnectionRow> {
        list_connections(context).get(self.cursor.index).copied()
    }

    /// Builds the axis of `connection` for the plot column of `area`.
    fn build_axis(&self, connection: &ConnectionRow, area: Rect, context: &ScreenContext<'_>) -> TimeAxis {
        let zoom_window = self.zoom_window.filter(|_| self.selected_id == Some(connection.id));
        let window = zoom_window.unwrap_or_else(|| get_default_window(connection, context));
        let [_, plot_area, _] = split_columns(area);
        TimeAxis::new(window.start, window.end, plot_area.width)
    }

    fn draw_connection(
        &self,
        buffer: &mut Buffer,
        area: Rect,
        connection: &ConnectionRow,
        context: &ScreenContext<'_>,
    ) {
        let axis = self.build_axis(connection, area, context);
        let is_live = context.view_model.is_ticking && connection.end.is_none();
        paint::draw_line(buffer, area, &format_heading(connection, &axis, context));
        for (index, side) in Side::BOTH.into_iter().enumerate() {
            let [label_area, plot_area, summary_area] = split_columns(paint::get_row(area, 1 + index));
            let activity = get_activity(connection, side, context);
            let label = format!(" {side} {}", theme::get_direction_arrow(side));
            paint::draw_line(buffer, label_area, &build_line(label, theme::get_side_style(side)));
            draw_activity_row(buffer, plot_area, &activity, &axis);
            paint::draw_line(buffer, paint::skip_columns(summary_area, 1), &format_idle_summary(&activity, is_live));
        }
    }

    fn draw_charts(&self, buffer: &mut Buffer, area: Rect, connection: &ConnectionRow, context: &ScreenContext<'_>) {
        let title =
            format!("Time since each side last sent: {}", context.view_model.get_connection_name(connection.id));
        let inner_area = paint::draw_panel(buffer, area, title, false);
        // The two charts share what the axis labels leave.
        let chart_height = usize::from(inner_area.height.saturating_sub(1) / 2);
        let axis = self.build_axis(connection, inner_area, context);
        for (index, side) in Side::BOTH.into_iter().enumerate() {
            let chart_area = Rect { height: chart_height as u16, ..paint::skip_rows(inner_area, index * chart_height) };
            let [label_area, plot_area, summary_area] = split_columns(chart_area);
            let activity = get_activity(connection, side, context);
            let label = build_line(format!(" {side}"), theme::get_side_style(side));
            paint::draw_line(buffer, paint::skip_rows(label_area, chart_height.saturating_sub(1)), &label);
            draw_idle_chart(buffer, plot_area, label_area, &activity, &axis);
            if let Some(period) = activity.find_longest_idle_period()
                && exceeds_timeout(&activity, &period)
            {
                let idle_time = period.get_duration();
                let summary = [
                    build_line(HumanDuration(idle_time), get_idle_style(&activity, idle_time).bold()),
                    build_line("after packet", DIM),
                    build_line(period.start.packet_id.get_number(), PLAIN),
                ];
                paint::draw_lines(buffer, paint::skip_columns(summary_area, 1), &summary);
            }
        }
        let [_, axis_area, _] = split_columns(paint::get_row(inner_area, chart_height * 2));
        axis.draw_labels(buffer, axis_area, context.view_model.start_time);
    }

    /// Returns the longest idle period of either side that overlaps the zoom window. The client wins a tie.
    fn find_longest_idle_period(
        &self,
        connection: &ConnectionRow,
        context: &ScreenContext<'_>,
    ) -> Option<(Side, IdlePeriod)> {
        let is_visible = |period: &IdlePeriod| {
            self.zoom_window.is_none_or(|window| period.end_time >= window.start && period.start.time <= window.end)
        };
        let find_for_side = |side| {
            let activity = get_activity(connection, side, context);
            let longest_period = activity.iter_idle_periods().filter(is_visible).max_by_key(IdlePeriod::get_duration);
            Some((side, longest_period?))
        };
        [Side::Broker, Side::Client]
            .into_iter()
            .filter_map(find_for_side)
            .max_by_key(|(_, period)| period.get_duration())
    }

    /// Zooms or pans. The first zoom centers on the longest idle period, and zooming out to the whole lifetime of the
    /// connection removes the zoom.
    fn adjust_window(&mut self, action: Action, connection: &ConnectionRow, context: &ScreenContext<'_>) {
        let origin = connection.first_time;
        let lifetime = get_activity(connection, Side::Client, context).end_time.duration_since(origin);
        let window = self.zoom_window.unwrap_or_else(|| get_default_window(connection, context));
        let mut length = window.end.duration_since(window.start);
        let mut center = window.start.duration_since(origin) + length / 2;
        match action {
            Action::Zoom(1) if self.zoom_window.is_none() => {
                if let Some((_, period)) = self.find_longest_idle_period(connection, context) {
                    center = period.start.time.duration_since(origin) + period.get_duration() / 2;
                }
                length /= 2;
            }
            Action::Zoom(1) => length = (length / 2).max(MIN_ZOOMED_WINDOW),
            Action::Zoom(_) => length *= 2,
            // One key press pans by a quarter of the window.
            Action::Left => center = center.saturating_sub(length / 4),
            _ => center += length / 4,
        }
        self.zoom_window = (length < lifetime).then(|| {
            let start = origin + center.saturating_sub(length / 2).min(lifetime - length);
            TimeWindow { start, end: start + length }
        });
    }
}

impl Screen for HeartbeatsScreen {
    fn draw(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let connections = list_connections(context);
        if connections.is_empty() {
            let inner_area = paint::draw_panel(buffer, area, "Heartbeats", true);
            draw_empty_notice(buffer, inner_area, "connections", context.query.findings.is_some(), "");
            return;
        }
        // The list takes between a quarter and a half of the height, and leaves 12 rows for the charts if it can.
        let max_list_height = area.height.saturating_sub(12).clamp(area.height / 4, area.height / 2);
        let visible_count = connections.len().min(usize::from(max_list_height / ROWS_PER_CONNECTION).max(1));
        let list_height = visible_count as u16 * ROWS_PER_CONNECTION + 2;
        let [list_area, chart_area, legend_area] =
            Layout::vertical([Constraint::Length(list_height), Constraint::Fill(1), Constraint::Length(1)]).areas(area);

        let inner_area = paint::draw_panel(buffer, list_area, "Heartbeats", true);
        let selected_index = connections.iter().position(|connection| Some(connection.id) == self.selected_id);
        self.cursor.move_to(selected_index.unwrap_or(0));
        for (offset, index) in self.cursor.fit_viewport(inner_area, ROWS_PER_CONNECTION, connections.len()).enumerate()
        {
            let connection_area = paint::skip_rows(inner_area, offset * usize::from(ROWS_PER_CONNECTION));
            self.draw_connection(buffer, connection_area, connections[index], context);
            if index == self.cursor.index {
                Cursor::highlight_row(buffer, paint::get_row(connection_area, 0), true);
            }
        }
        paint::draw_caption(buffer, list_area, self.cursor.format_position());
        self.draw_charts(buffer, chart_area, connections[self.cursor.index], context);
        paint::draw_line(buffer, legend_area, &paint::build_legend(LEGEND));
    }

    fn handle_action(&mut self, action: Action, context: &ScreenContext<'_>) -> Option<Page> {
        let action = self.cursor.handle_action(action);
        let connection = self.get_selected(context)?;
        if self.selected_id != Some(connection.id) || action == Action::Follow {
            self.zoom_window = None;
        }
        self.selected_id = Some(connection.id);
        if matches!(action, Action::Zoom(_) | Action::Left | Action::Right) {
            self.adjust_window(action, connection, context);
        }
        (action == Action::Open).then_some(Page::Frames)
    }

    /// Selects the last frame before the longest idle period.
    fn get_selection(&self, context: &ScreenContext<'_>) -> Selection {
        let Some(connection) = self.get_selected(context) else { return Selection::default() };
        let frame_number = self.find_longest_idle_period(connection, context).and_then(|(side, period)| {
            let query = FrameQuery { sender: Some(side), ..FrameQuery::from_packet(period.start, connection.id) };
            context.find_frame(query).frame_number
        });
        Selection { connection_id: Some(connection.id), frame_number, ..Selection::default() }
    }

    fn seek_selection(&mut self, selection: &Selection, context: &ScreenContext<'_>) -> Result<(), SeekError> {
        let connection = find_selected_connection(selection, context)?;
        *self = Self { selected_id: Some(connection.id), ..Self::default() };
        self.cursor.jump_to(0);
        Ok(())
    }

    fn get_key_hints(&self, _: &ScreenContext<'_>) -> Vec<KeyHint> {
        vec![("Enter", "frame before the gap"), ("+ -", "zoom"), ("←→", "pan"), ("c", "connection"), ("t", "tags")]
    }

    fn to_json(&self, context: &ScreenContext<'_>) -> Value {
        let connections = list_connections(context).into_iter().take(MAX_SAVED_ROWS).map(|connection| {
            json!({
                "id": connection.id,
                "client": connection.client,
                "from_client": serialize_direction(connection, Side::Client, context),
                "from_broker": serialize_direction(connection, Side::Broker, context),
            })
        });
        json!({ "connections": connections.collect::<Value>() })
    }
}
