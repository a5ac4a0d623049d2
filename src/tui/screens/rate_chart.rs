//! The overview's charts of message rates and of unacked deliveries.

use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::Line;

use crate::base::Timestamp;
use crate::base::text::HumanCount;
use crate::report::timeline::MessageCounts;
use crate::tui::theme::{ACCENT, DIM, SPECIAL, SUCCESS, WARNING};
use crate::tui::view_model::ViewModel;
use crate::tui::widgets::chart::{self, TimeAxis};
use crate::tui::widgets::paint::{self, build_span};

/// From this height on, the charts are arranged in two rows instead of one.
const MIN_TWO_ROW_HEIGHT: u16 = 14;
/// The width that a caption needs besides the total: the maximum, separators and the panel's corners.
const CAPTION_RESERVED_WIDTH: usize = 14;

struct Chart {
    title: &'static str,
    style: Style,
    get_value: fn(&MessageCounts) -> u64,
    /// Whether the value is a counter, which is shown per second, as opposed to a gauge.
    is_rate: bool,
}

const CHARTS: [Chart; 4] = [
    Chart { title: "published/s", style: SUCCESS, get_value: |counts| counts.published, is_rate: true },
    Chart { title: "delivered/s", style: ACCENT, get_value: |counts| counts.delivered, is_rate: true },
    Chart { title: "acked/s", style: SPECIAL, get_value: |counts| counts.acked, is_rate: true },
    Chart { title: "unacked", style: WARNING, get_value: |counts| counts.peak_unacked, is_rate: false },
];
/// A chart has a row of axis labels only if its inner area has at least this height and width.
const MIN_LABELED_HEIGHT: u16 = 5;
const MIN_LABELED_WIDTH: u16 = 24;

/// Draws all charts in a grid that fills `area`.
pub fn draw_rate_charts(buffer: &mut Buffer, area: Rect, view_model: &ViewModel) {
    let row_count = if area.height >= MIN_TWO_ROW_HEIGHT { 2 } else { 1 };
    let charts_per_row = CHARTS.len() / row_count;
    let row_areas = Layout::vertical(vec![Constraint::Fill(1); row_count]).split(area);
    for (charts, &row_area) in CHARTS.chunks(charts_per_row).zip(row_areas.iter()) {
        let chart_areas = Layout::horizontal(vec![Constraint::Fill(1); charts_per_row]).split(row_area);
        for (chart, &chart_area) in charts.iter().zip(chart_areas.iter()) {
            chart.draw(buffer, chart_area, view_model);
        }
    }
}

/// Returns the time to which the offsets of the series of rates refer.
fn get_series_start(view_model: &ViewModel) -> Timestamp {
    view_model.capture.since.unwrap_or(view_model.start_time)
}

/// For a file, the axis spans the capture. For a live source, each column is one whole second, so that the chart
/// scrolls without its bars changing height.
fn build_axis(width: u16, view_model: &ViewModel) -> TimeAxis {
    if !view_model.is_ticking {
        let start = get_series_start(view_model) + view_model.rates.get_start_offset();
        return TimeAxis::new(start, view_model.current_time, width);
    }
    let elapsed_seconds = view_model.current_time.duration_since(get_series_start(view_model)).as_secs();
    let start = get_series_start(view_model) + Duration::from_secs(elapsed_seconds.saturating_sub(width.into()));
    TimeAxis::new(start, start + Duration::from_secs(width.into()), width)
}

impl Chart {
    fn draw(&self, buffer: &mut Buffer, area: Rect, view_model: &ViewModel) {
        let inner_area = paint::draw_panel(buffer, area, self.title, false);
        let axis = build_axis(inner_area.width, view_model);
        let values = self.compute_values(&axis, view_model);
        let max_value = values.iter().copied().fold(0.0, f64::max);
        let has_labels = inner_area.height >= MIN_LABELED_HEIGHT && inner_area.width >= MIN_LABELED_WIDTH;
        let plot_area = Rect { height: inner_area.height - u16::from(has_labels), ..inner_area };
        let baseline = paint::get_row(plot_area, usize::from(plot_area.height).saturating_sub(1));
        for (column, value) in values.iter().enumerate() {
            paint::draw_cell(buffer, baseline, column, "_", DIM);
            chart::draw_bar(buffer, plot_area, column, value / max_value.max(1.0), self.style);
        }
        if has_labels {
            axis.draw_labels(buffer, paint::get_row(inner_area, plot_area.height.into()), view_model.start_time);
        }
        let mut caption = Line::default();
        if let Some(summary) = self.format_summary(&values, area.width, view_model) {
            caption.push_span(build_span(summary + ", ", DIM));
        }
        caption.push_span(build_span(format!("max {}", paint::format_compact(max_value)), self.style));
        paint::draw_caption(buffer, area, caption);
    }

    /// Returns the value of each column of `axis`. For a live source, it stops before the first incomplete column.
    fn compute_values(&self, axis: &TimeAxis, view_model: &ViewModel) -> Vec<f64> {
        let get_offset = |column| axis.get_time(column).duration_since(get_series_start(view_model));
        (0..axis.column_count)
            .take_while(|&column| !view_model.is_ticking || axis.get_time(column + 1) <= view_model.current_time)
            .map(|column| {
                let (counts, duration) = view_model.rates.merge_range(get_offset(column)..get_offset(column + 1));
                let value = (self.get_value)(&counts) as f64;
                if self.is_rate { value / duration.as_secs_f64() } else { value }
            })
            .collect()
    }

    /// Formats the latest value of a live source, and otherwise the total of a counter.
    fn format_summary(&self, values: &[f64], panel_width: u16, view_model: &ViewModel) -> Option<String> {
        if let Some(&latest_value) = values.last()
            && view_model.is_ticking
        {
            return Some(format!("now {}", paint::format_compact(latest_value)));
        }
        if !self.is_rate {
            return None;
        }
        let total = (self.get_value)(&view_model.total_counts);
        let exact_total = format!("{} in all", HumanCount(total));
        let has_space = exact_total.len() + CAPTION_RESERVED_WIDTH <= panel_width.into();
        Some(if has_space || view_model.is_ticking { exact_total } else { paint::format_compact(total as f64) })
    }
}
