//! Draws the activity of one direction of a connection, and its idle time against the heartbeat timeout T.

use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;

use crate::history::Burst;
use crate::tui::idle_periods::DirectionActivity;
use crate::tui::theme::{ACCENT, DIM, ERROR, SPECIAL, SUCCESS, WARNING};
use crate::tui::widgets::chart::{self, TimeAxis};
use crate::tui::widgets::paint::{self, build_line};

/// The activity within the time range of one chart column.
struct ColumnSummary<'a> {
    bursts: &'a [Burst],
    /// The greatest time since the previous burst, at any instant of the column.
    max_idle_time: Duration,
    /// Whether the capture lost bytes in that period, so that the idle time is unknown.
    has_gap: bool,
}

/// Returns the style for `idle_time`: within T, past T, or past 2T.
pub fn get_idle_style(activity: &DirectionActivity<'_>, idle_time: Duration) -> Style {
    match activity.get_timeout_level(idle_time) {
        0 => SUCCESS,
        1 => WARNING,
        _ => ERROR,
    }
}

/// Returns `None` for a column before the first burst or after the end of the connection.
fn summarize_column<'a>(activity: &DirectionActivity<'a>, axis: &TimeAxis, column: usize) -> Option<ColumnSummary<'a>> {
    let bursts = activity.bursts;
    let start_time = axis.get_time(column);
    let end_time = axis.get_time(column + 1).min(activity.end_time);
    // Columns are half-open, except that the last one includes its end.
    let includes_end = column + 1 == axis.column_count || end_time == activity.end_time;
    let end_index =
        bursts.partition_point(|burst| burst.first.time < end_time || (includes_end && burst.first.time == end_time));
    if end_index == 0 || start_time > activity.end_time {
        return None;
    }
    let start_index = bursts.partition_point(|burst| burst.last.time < start_time).min(end_index);
    let measure_idle_time_after = |index: usize| match bursts.get(index + 1) {
        Some(next) if next.follows_gap => (Duration::ZERO, true),
        next => {
            let idle_end = next.map_or(end_time, |next| next.first.time.min(end_time));
            (idle_end.duration_since(bursts[index].last.time), false)
        }
    };
    let (max_idle_time, has_gap) = (start_index.saturating_sub(1)..end_index).map(measure_idle_time_after).max()?;
    Some(ColumnSummary { bursts: &bursts[start_index..end_index], max_idle_time, has_gap })
}

/// Draws one symbol for each column of `axis`. The columns in which the idle time exceeds T and 2T are labelled.
pub fn draw_activity_row(buffer: &mut Buffer, row: Rect, activity: &DirectionActivity<'_>, axis: &TimeAxis) {
    let mut previous_level = 0;
    // The label "2T" takes two columns.
    let mut is_label_incomplete = false;
    for column in 0..axis.column_count {
        let Some(ColumnSummary { bursts, max_idle_time, has_gap }) = summarize_column(activity, axis, column) else {
            continue;
        };
        let level = activity.get_timeout_level(max_idle_time);
        let (symbol, style) = match bursts {
            [] if is_label_incomplete => ("T", ERROR.reversed().bold()),
            // This precedes the arms for bursts, so that an idle period shorter than one column is still visible.
            _ if level > previous_level => {
                (if level == 1 { "T" } else { "2" }, get_idle_style(activity, max_idle_time).reversed().bold())
            }
            [] if has_gap => ("?", DIM),
            [] if level == 0 => ("·", DIM),
            [] if level == 1 => ("▒", WARNING),
            [] => ("▓", ERROR),
            _ if bursts.iter().all(|burst| burst.has_heartbeat && !burst.has_other_frames) => ("♥", SPECIAL),
            _ => ("▆", ACCENT),
        };
        paint::draw_cell(buffer, row, column, symbol, style);
        is_label_incomplete = bursts.is_empty() && level == 2 && previous_level < 2;
        previous_level = if bursts.is_empty() { level } else { 0 };
    }
}

/// Draws the idle time as a bar chart with horizontal lines at T and 2T, whose labels go into `label_area`.
pub fn draw_idle_chart(
    buffer: &mut Buffer,
    area: Rect,
    label_area: Rect,
    activity: &DirectionActivity<'_>,
    axis: &TimeAxis,
) {
    let idle_times: Vec<_> = (0..axis.column_count)
        .map(|column| summarize_column(activity, axis, column).map_or(Duration::ZERO, |summary| summary.max_idle_time))
        .collect();
    let row_count = usize::from(area.height);
    // T is a whole number of rows, so a bar crosses its line exactly when the timeout is exceeded.
    let rows_per_timeout = (row_count.saturating_sub(1) / 2).max(1);
    let full_scale_seconds = match activity.timeout {
        Some(timeout) => timeout.as_secs_f64() / rows_per_timeout as f64 * row_count as f64,
        // The lower bound of 1 ms prevents a division by zero.
        None => idle_times.iter().max().map_or(0.0, Duration::as_secs_f64).max(1e-3),
    };
    if activity.timeout.is_some() {
        for (label, multiple, style) in [("T", 1, WARNING), ("2T", 2, ERROR)] {
            let Some(row_index) = row_count.checked_sub(multiple * rows_per_timeout + 1) else { continue };
            let label = build_line(format!("{label} "), style);
            paint::draw_right_aligned(buffer, paint::get_row(label_area, row_index), &label);
            let threshold_line = build_line("_".repeat(axis.column_count), style.dim());
            paint::draw_line(buffer, paint::get_row(area, row_index), &threshold_line);
        }
    }
    for (column, &idle_time) in idle_times.iter().enumerate() {
        let fraction = (idle_time.as_secs_f64() / full_scale_seconds).min(1.0);
        chart::draw_bar(buffer, area, column, fraction, get_idle_style(activity, idle_time));
    }
}
