//! Renders the heartbeat section: when each side of a connection sent data or heartbeats, and when it timed out.

use std::fmt::Write;
use std::time::Duration;

use maud::{Markup, html};

use super::axis::{AXIS_LABEL_RIGHT, Coordinate, PLOT_LEFT, PLOT_RIGHT, TIME_LABEL_HEIGHT, TimeAxis, VIEW_WIDTH};
use super::markup::{render_omissions, truncate_text};
use super::tables::format_connection_name;
use crate::base::Side;
use crate::base::text::{HumanCount, format_count};
use crate::model::HeartbeatSource;
use crate::render::format::format_seconds;
use crate::render::selection::{collect_finding_connection_ids, select_top};
use crate::report::timeline::{Activity, ActivitySeries, MAX_ACTIVITY_SERIES, Timeline};
use crate::report::{ConnectionEntry, Report};

const MAX_CONNECTIONS: usize = 24;
const MAX_BUCKETS: usize = 300;
/// The maximum lengths in characters of the name and the close description, which share the title line of a row.
const MAX_TITLE_NAME_CHARS: usize = 44;
const MAX_TITLE_CLOSE_CHARS: usize = 60;

/// The height of one connection's row, which holds a title line and a bar for each side.
const ROW_HEIGHT: f64 = 58.0;
const FIRST_BAR_TOP: f64 = 22.0;
const BAR_HEIGHT: f64 = 12.0;
const BAR_SPACING: f64 = 2.0;
/// The distance from the top of a bar to the baseline of its label.
const BAR_LABEL_BASELINE: f64 = 10.0;
/// The distance by which the line that marks a close extends above and below the bars.
const CLOSE_MARKER_OVERHANG: f64 = 3.0;
/// The minimum width of the last bucket, which keeps activity at the very end of the capture visible.
const MIN_LAST_BUCKET_WIDTH: f64 = 2.0;

/// The CSS class and the legend label of an activity.
struct ActivityStyle {
    activity: Activity,
    class: &'static str,
    label: &'static str,
}

const ACTIVITY_STYLES: [ActivityStyle; 4] = [
    ActivityStyle { activity: Activity::Data, class: "data", label: "data" },
    ActivityStyle { activity: Activity::Heartbeat, class: "beat", label: "heartbeat" },
    ActivityStyle { activity: Activity::Gap, class: "gap", label: "lost from the capture" },
    ActivityStyle { activity: Activity::TimedOut, class: "overdue", label: "silent past the timeout" },
];

/// Returns `None` if no connection is listed.
pub fn render_section(report: &Report, timeline: &Timeline, axis: &TimeAxis) -> Option<Markup> {
    let finding_connection_ids = collect_finding_connection_ids(report);
    let candidates: Vec<_> = (report.connections.iter())
        .filter_map(|connection| Some((connection, timeline.connection_activity.get(&connection.id)?)))
        .collect();
    let get_priority = |(connection, activity): &(&ConnectionEntry, &ActivitySeries)| {
        let has_finding = finding_connection_ids.contains(&connection.id);
        let heartbeat_count = connection.from_client.heartbeats + connection.from_broker.heartbeats;
        (activity.has_timed_out, has_finding, heartbeat_count, connection.totals.get_message_count())
    };
    let rows = select_top(&candidates, MAX_CONNECTIONS, get_priority).items;
    let unrecorded_count = report.connections.len() - candidates.len();
    let limit_notice = (unrecorded_count > 0).then(|| {
        html! {
            p.aside {
                "Activity is recorded for " (HumanCount(MAX_ACTIVITY_SERIES as u64)) " connections at a time, which left out "
                (format_count(unrecorded_count, "later connection")) ". Their findings are not affected."
            }
        }
    });
    if rows.is_empty() {
        return limit_notice;
    }
    let plot_height = rows.len() as f64 * ROW_HEIGHT;
    let view_box = format!("0 0 {VIEW_WIDTH} {}", plot_height + TIME_LABEL_HEIGHT);
    Some(html! {
        figure.panel {
            figcaption {
                b { "Signs of life" }
                span.legend {
                    @for style in ACTIVITY_STYLES { span.(style.class) { i {} (style.label) } }
                }
            }
            div.scroll {
                svg viewBox=(view_box) role="img" aria-label="Heartbeat strips" {
                    (axis.render_grid(0.0, plot_height))
                    @for (index, (connection, activity)) in rows.iter().enumerate() {
                        g transform={ "translate(0 " (index as f64 * ROW_HEIGHT) ")" } {
                            (render_row(connection, activity, axis))
                        }
                    }
                }
            }
        }
        (render_omissions(&[(candidates.len() - rows.len(), "connection")]))
        @if let Some(notice) = limit_notice { (notice) }
    })
}

/// Renders the title line and both bars of `connection`. The y coordinates are relative to the top of the row.
fn render_row(connection: &ConnectionEntry, activity: &ActivitySeries, axis: &TimeAxis) -> Markup {
    let view = activity.series.build_view(axis.duration, MAX_BUCKETS);
    let open_x = axis.project_time(connection.first_time);
    let close_x = connection.end.as_ref().map(|close| axis.project_time(close.time));
    let lifetime_width = (close_x.unwrap_or(PLOT_RIGHT) - open_x).max(1.0);
    let bars_bottom = FIRST_BAR_TOP + 2.0 * BAR_HEIGHT + BAR_SPACING;
    let directions = [(Side::Client, &connection.from_client), (Side::Broker, &connection.from_broker)];
    html! {
        (render_row_title(connection))
        @for (bar_index, (side, direction)) in directions.into_iter().enumerate() {
            @let top = FIRST_BAR_TOP + bar_index as f64 * (BAR_HEIGHT + BAR_SPACING);
            @let buckets: Vec<_> = view.buckets.iter().map(|bucket| bucket[side]).collect();
            text.tick x=(AXIS_LABEL_RIGHT) y=(top + BAR_LABEL_BASELINE) text-anchor="end" { (side) }
            g {
                title {
                    "The " (side) " sent " (direction.heartbeats) " heartbeats. Its longest silence: "
                    (format_seconds(direction.longest_idle_time))
                }
                rect.life x=(Coordinate(open_x)) width=(Coordinate(lifetime_width)) y=(top) height=(BAR_HEIGHT) {}
                @for style in ACTIVITY_STYLES {
                    @let path = build_activity_path(&buckets, style.activity, top, axis, view.step);
                    @if !path.is_empty() { path.pulse.(style.class) d=(path) {} }
                }
            }
        }
        @if let Some(close_x) = close_x {
            line.end x1=(Coordinate(close_x)) x2=(Coordinate(close_x))
                y1=(FIRST_BAR_TOP - CLOSE_MARKER_OVERHANG) y2=(bars_bottom + CLOSE_MARKER_OVERHANG) {}
        }
    }
}

/// Renders the id, name, heartbeat timeout and close of `connection`.
fn render_row_title(connection: &ConnectionEntry) -> Markup {
    let heartbeat = connection.heartbeat.map(|timeout| match connection.heartbeat_source {
        _ if timeout == 0.0 => "heartbeat off".into(),
        Some(HeartbeatSource::Inferred) => format!("heartbeat about {}", format_seconds(timeout)),
        _ => format!("heartbeat {}", format_seconds(timeout)),
    });
    let close = connection.end.as_ref().map(|close| truncate_text(close, MAX_TITLE_CLOSE_CHARS));
    let name = truncate_text(format_connection_name(connection), MAX_TITLE_NAME_CHARS);
    html! {
        text.halo x=(PLOT_LEFT) y="15" {
            tspan.strong { (connection.id) " " (name) }
            @for detail in [heartbeat, close].iter().flatten() { tspan.tick { " · " (detail) } }
        }
    }
}

/// Builds SVG path data with one rectangle for each run of consecutive `buckets` that equal `activity`.
fn build_activity_path(buckets: &[Activity], activity: Activity, top: f64, axis: &TimeAxis, step: Duration) -> String {
    let mut path = String::new();
    let mut start_index = 0;
    for run in buckets.chunk_by(PartialEq::eq) {
        let end_index = start_index + run.len();
        if run[0] == activity {
            let left = Coordinate(axis.project_bucket(start_index, step).min(PLOT_RIGHT - MIN_LAST_BUCKET_WIDTH));
            let right = Coordinate(axis.project_bucket(end_index, step));
            _ = write!(path, "M{left} {top}H{right}v{BAR_HEIGHT}H{left}z");
        }
        start_index = end_index;
    }
    path
}
