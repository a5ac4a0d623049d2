//! Draws time series as an SVG chart with a legend, tooltips and a marker for each finding.

use std::fmt::Write;
use std::time::Duration;

use maud::{Markup, html};

use super::axis::{
    AXIS_LABEL_RIGHT, Coordinate, PLOT_LEFT, PLOT_RIGHT, TIME_LABEL_HEIGHT, TimeAxis, VIEW_WIDTH,
    compute_tick_interval, round_tick_value,
};
use super::findings::{MAX_CARDS, format_anchor};
use super::markup::{MAX_NAME_CHARS, truncate_text};
use crate::base::text::{HumanCount, join_items};
use crate::render::format::format_seconds;
use crate::report::FindingEntry;
use crate::rules::Category;

const PLOT_TOP: f64 = 16.0;
const PLOT_BOTTOM: f64 = 166.0;
/// The maximum number of intervals between the ticks of a linear scale.
const MAX_LINEAR_INTERVALS: f64 = 4.0;
/// The smallest tick interval of a linear scale, and the smallest value of a logarithmic one.
const MIN_RESOLUTION: f64 = 1e-6;
/// Values of a linear scale are labeled as integers from this value on, and with three decimal places below it.
const MIN_INTEGER_LABEL: f64 = 100.0;

/// The appearance of a series.
#[derive(Clone, Copy)]
pub struct Stroke {
    /// The class in `page.css` that sets the color.
    color_class: &'static str,
    /// A dashed series has no filled area, so that it does not hide the series below it.
    is_dashed: bool,
}

impl Stroke {
    pub const fn new_solid(color_class: &'static str) -> Self {
        Self { color_class, is_dashed: false }
    }

    pub const fn new_dashed(color_class: &'static str) -> Self {
        Self { color_class, is_dashed: true }
    }
}

/// One plotted quantity.
pub struct ChartSeries {
    pub name: String,
    pub stroke: Stroke,
    /// The value of each bucket, or `None` for a bucket without samples.
    pub values: Vec<Option<f64>>,
    /// The maximum of each bucket if `values` are means, and empty otherwise. A series with maxima is drawn as dots
    /// with whiskers, and one without as a step line.
    pub maxima: Vec<Option<f64>>,
}

impl ChartSeries {
    fn iter_plotted_values(&self) -> impl Iterator<Item = f64> {
        self.values.iter().chain(&self.maxima).flatten().copied()
    }
}

/// The vertical axis of a chart.
pub enum Scale {
    /// The axis starts at zero and spans `interval_count` tick intervals.
    Linear { interval_count: u32, interval: f64 },
    /// The axis spans the durations from 10^`min_exponent` to 10^`max_exponent` seconds.
    Logarithmic { min_exponent: i32, max_exponent: i32 },
}

impl Scale {
    /// Returns a linear scale that contains all values of `series`. If they are all integers, so are its ticks.
    pub fn fit_linear(series: &[ChartSeries]) -> Self {
        let iter_values = || series.iter().flat_map(ChartSeries::iter_plotted_values);
        let max_value = iter_values().fold(f64::MIN_POSITIVE, f64::max);
        let min_interval = if iter_values().all(|value| value.fract() == 0.0) { 1.0 } else { MIN_RESOLUTION };
        let interval = compute_tick_interval(max_value / MAX_LINEAR_INTERVALS).max(min_interval);
        Self::Linear { interval_count: (max_value / interval).ceil().max(1.0) as u32, interval }
    }

    /// Returns a logarithmic scale of at least one decade that contains all values of `series`.
    pub fn fit_logarithmic(series: &[ChartSeries]) -> Self {
        let iter_exponents = || series.iter().flat_map(ChartSeries::iter_plotted_values).map(compute_exponent);
        let min_exponent = iter_exponents().fold(f64::MAX, f64::min).floor() as i32;
        let max_exponent = iter_exponents().fold(f64::MIN, f64::max).ceil() as i32;
        Self::Logarithmic { min_exponent, max_exponent: max_exponent.max(min_exponent.saturating_add(1)) }
    }

    /// Returns the y coordinate of `value`.
    fn project_value(&self, value: f64) -> Coordinate {
        let fraction = match *self {
            Self::Linear { interval_count, interval } => value / (f64::from(interval_count) * interval),
            Self::Logarithmic { min_exponent, max_exponent } => {
                (compute_exponent(value) - f64::from(min_exponent)) / f64::from(max_exponent - min_exponent)
            }
        };
        Coordinate(PLOT_BOTTOM - (PLOT_BOTTOM - PLOT_TOP) * fraction)
    }

    fn list_ticks(&self) -> Vec<f64> {
        match *self {
            Self::Linear { interval_count, interval } => {
                (0..=interval_count).map(|index| round_tick_value(f64::from(index) * interval)).collect()
            }
            Self::Logarithmic { min_exponent, max_exponent } => {
                (min_exponent..=max_exponent).map(|exponent| 10_f64.powi(exponent)).collect()
            }
        }
    }

    fn format_value(&self, value: f64) -> String {
        match self {
            Self::Linear { .. } if value >= MIN_INTEGER_LABEL => HumanCount(value.round() as u64).to_string(),
            Self::Linear { .. } => ((value * 1000.0).round() / 1000.0).to_string(),
            Self::Logarithmic { .. } => format_seconds(value).to_string(),
        }
    }
}

/// Returns the base-10 logarithm of `value`, which is clamped so that zero has a finite result.
fn compute_exponent(value: f64) -> f64 {
    value.max(MIN_RESOLUTION).log10()
}

/// Draws charts that share a time axis, a bucket width and the findings to mark.
pub struct ChartRenderer<'a> {
    pub findings: &'a [FindingEntry],
    pub axis: &'a TimeAxis,
    /// The width of each bucket of every series.
    pub step: Duration,
}

impl ChartRenderer<'_> {
    /// Renders the members of `series` that have a positive value, on the scale that `fit_scale` returns for them.
    /// Returns `None` if there are none.
    pub fn render_chart(
        &self,
        title: &str,
        subtitle: &str,
        mut series: Vec<ChartSeries>,
        fit_scale: fn(&[ChartSeries]) -> Scale,
    ) -> Option<Markup> {
        series.retain(|series| series.iter_plotted_values().any(|value| value > 0.0));
        let bucket_count = series.first()?.values.len();
        let scale = fit_scale(&series);
        let view_box = format!("0 0 {VIEW_WIDTH} {}", PLOT_BOTTOM + TIME_LABEL_HEIGHT);
        Some(html! {
            figure.panel {
                figcaption {
                    b { (title) }
                    span.aside { (subtitle) }
                    span.legend {
                        @for ChartSeries { name, stroke, .. } in &series {
                            span.(stroke.color_class).dashed[stroke.is_dashed] { i {} (name) }
                        }
                    }
                }
                div.scroll {
                    svg viewBox=(view_box) role="img" aria-label=(title) {
                        (self.axis.render_grid(PLOT_TOP, PLOT_BOTTOM))
                        (render_value_grid(&scale))
                        @for series in &series {
                            @if series.maxima.is_empty() {
                                (self.render_step_line(series, &scale))
                            } @else {
                                (self.render_dots(series, &scale))
                            }
                        }
                        @for index in 0..bucket_count { (self.render_tooltip(index, &series, &scale)) }
                        (self.render_finding_markers())
                    }
                }
            }
        })
    }

    /// Returns the x coordinate of the start of the bucket `index`.
    fn project_bucket(&self, index: usize) -> f64 {
        self.axis.project_bucket(index, self.step)
    }

    fn render_step_line(&self, series: &ChartSeries, scale: &Scale) -> Markup {
        let mut path = format!("M{PLOT_LEFT} {PLOT_BOTTOM}");
        for (index, value) in series.values.iter().enumerate() {
            let y = scale.project_value(value.unwrap_or(0.0));
            _ = write!(path, "V{y}H{}", Coordinate(self.project_bucket(index + 1)));
        }
        let Stroke { color_class, is_dashed } = series.stroke;
        html! {
            @if !is_dashed { path.area.(color_class) d={ (path) "V" (PLOT_BOTTOM) "Z" } {} }
            path.line.(color_class).dashed[is_dashed] d=(path) {}
        }
    }

    /// Renders a dot at the mean of each bucket, and a whisker from there to its maximum.
    fn render_dots(&self, series: &ChartSeries, scale: &Scale) -> Markup {
        let mut dot_path = String::new();
        let mut whisker_path = String::new();
        for (index, (mean, maximum)) in series.values.iter().zip(&series.maxima).enumerate() {
            let Some((mean, maximum)) = mean.zip(*maximum) else { continue };
            let x = Coordinate(self.project_bucket(index).midpoint(self.project_bucket(index + 1)));
            let mean_y = scale.project_value(mean);
            // A zero-length segment with a round line cap is drawn as a dot.
            _ = write!(dot_path, "M{x} {mean_y}h0");
            _ = write!(whisker_path, "M{x} {mean_y}V{}", scale.project_value(maximum));
        }
        let color_class = series.stroke.color_class;
        html! {
            path.whiskers.(color_class) d=(whisker_path) {}
            path.dots.(color_class) d=(dot_path) {}
        }
    }

    /// Renders an invisible rectangle over the bucket `index`, whose tooltip lists the positive values of `series`.
    fn render_tooltip(&self, index: usize, series: &[ChartSeries], scale: &Scale) -> Markup {
        let lines = series.iter().filter_map(|series| {
            let value = series.values.get(index)?.filter(|&value| value > 0.0)?;
            let mut line = format!("{}: {}", series.name, scale.format_value(value));
            if let Some(&Some(maximum)) = series.maxima.get(index) {
                _ = write!(line, ", at worst {}", scale.format_value(maximum));
            }
            Some(line)
        });
        let text = join_items(lines, "\n");
        let left = self.project_bucket(index);
        let width = self.project_bucket(index + 1) - left;
        let offset_seconds = self.axis.start_offset_seconds + index as f64 * self.step.as_secs_f64();
        html! {
            @if !text.is_empty() {
                rect.hover x=(Coordinate(left)) width=(Coordinate(width)) y=(PLOT_TOP) height=(PLOT_BOTTOM - PLOT_TOP) {
                    title { (format!("+{offset_seconds:.3}s\n{text}")) }
                }
            }
        }
    }

    /// Renders a link to each finding at the time of its last evidence. The most severe is drawn last, so it is on top.
    fn render_finding_markers(&self) -> Markup {
        let findings = self.findings.iter().take(MAX_CARDS).rev();
        html! {
            @for finding in findings.filter(|finding| finding.rule.category != Category::Capture) {
                @let time = finding.evidence.last().map_or(finding.first_time, |evidence| evidence.time);
                @let x = Coordinate(self.axis.project_time(time));
                a.marker.(finding.severity.get_name()) href={ "#" (format_anchor(finding)) } {
                    title { (finding.format_label()) ": " (truncate_text(&finding.message, MAX_NAME_CHARS)) }
                    line x1=(x) x2=(x) y1=(PLOT_TOP - 4.0) y2=(PLOT_BOTTOM) {}
                    // The path is a downward triangle whose tip is just above the plot area.
                    path d={ "M" (x) " " (PLOT_TOP - 2.0) "l-6-10h12z" } {}
                }
            }
        }
    }
}

/// Renders a horizontal grid line and a label for each tick of `scale`.
fn render_value_grid(scale: &Scale) -> Markup {
    html! {
        @for tick in scale.list_ticks() {
            @let y = scale.project_value(tick);
            line.grid x1=(PLOT_LEFT) x2=(PLOT_RIGHT) y1=(y) y2=(y) {}
            text.tick x=(AXIS_LABEL_RIGHT) y=(y) dy="4" text-anchor="end" { (scale.format_value(tick)) }
        }
    }
}
