//! The horizontal geometry and the time axis that all charts share. Coordinates are in SVG user units.

use std::fmt;
use std::time::Duration;

use maud::{Markup, html};

use crate::base::Timestamp;

/// The width of the view box of every drawing.
pub const VIEW_WIDTH: f64 = 1000.0;
/// The left edge of the plot area. The space before it holds the labels of the vertical axis.
pub const PLOT_LEFT: f64 = 64.0;
pub const PLOT_RIGHT: f64 = 984.0;
/// The x coordinate at which the labels of the vertical axis end.
pub const AXIS_LABEL_RIGHT: f64 = PLOT_LEFT - 8.0;
/// The height of the row of time labels below the plot area.
pub const TIME_LABEL_HEIGHT: f64 = 24.0;

/// The distance from the bottom of the plot area to the baseline of the time labels.
const TIME_LABEL_BASELINE: f64 = 16.0;
/// A time label to the right of this coordinate is right-aligned, so that it stays within the view box.
const MAX_CENTERED_LABEL_X: f64 = PLOT_RIGHT - 12.0;
const MAX_TIME_INTERVALS: f64 = 10.0;
/// The minimum duration of the axis, which avoids a division by zero for a capture of one packet.
const MIN_AXIS_DURATION: Duration = Duration::from_millis(2);

/// A coordinate that is displayed with at most one decimal place.
pub struct Coordinate(pub f64);

impl fmt::Display for Coordinate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ((self.0 * 10.0).round() / 10.0).fmt(f)
    }
}

/// Returns the smallest tick interval of the form 1, 2 or 5 times a power of ten that is at least `min_interval`.
pub fn compute_tick_interval(min_interval: f64) -> f64 {
    let magnitude = 10_f64.powf(min_interval.log10().floor());
    let candidates = [1.0, 2.0, 5.0].map(|factor| factor * magnitude);
    candidates.into_iter().find(|&interval| interval >= min_interval).unwrap_or(10.0 * magnitude)
}

/// Rounds `value` to six decimal places, which removes the floating-point error from a multiple of a tick interval.
pub fn round_tick_value(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}

/// Maps the time range of the capture linearly to the range from [`PLOT_LEFT`] to [`PLOT_RIGHT`].
pub struct TimeAxis {
    start_time: Timestamp,
    /// The seconds from the start of the capture to `start_time`, which labels include.
    pub start_offset_seconds: f64,
    pub duration: Duration,
}

impl TimeAxis {
    pub fn new(capture_start_time: Timestamp, start_time: Timestamp, duration: Duration) -> Self {
        let start_offset_seconds = start_time.duration_since(capture_start_time).as_secs_f64();
        Self { start_time, start_offset_seconds, duration: duration.max(MIN_AXIS_DURATION) }
    }

    /// Returns the x coordinate of `offset_seconds` after the start of the axis, at most [`PLOT_RIGHT`].
    pub fn project_offset(&self, offset_seconds: f64) -> f64 {
        PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * (offset_seconds / self.duration.as_secs_f64()).min(1.0)
    }

    /// Returns the x coordinate of `time`.
    pub fn project_time(&self, time: Timestamp) -> f64 {
        self.project_offset(time.duration_since(self.start_time).as_secs_f64())
    }

    /// Returns the x coordinate of the start of the bucket `index` in a series whose buckets are `step` wide.
    pub fn project_bucket(&self, index: usize, step: Duration) -> f64 {
        self.project_offset(index as f64 * step.as_secs_f64())
    }

    /// Renders vertical grid lines from the y coordinate `top` to `bottom`, with their time labels below.
    pub fn render_grid(&self, top: f64, bottom: f64) -> Markup {
        let duration_seconds = self.duration.as_secs_f64();
        let (unit_seconds, unit_name) = match duration_seconds {
            ..2.0 => (0.001, "ms"),
            ..600.0 => (1.0, "s"),
            ..36_000.0 => (60.0, "min"),
            _ => (3600.0, "h"),
        };
        let duration_units = duration_seconds / unit_seconds;
        let interval = compute_tick_interval(duration_units / MAX_TIME_INTERVALS);
        let start_units = self.start_offset_seconds / unit_seconds;
        let indices = (start_units / interval).ceil() as u64..=((start_units + duration_units) / interval) as u64;
        let ticks = indices.map(|index| index as f64 * interval);
        html! {
            @for tick in ticks {
                @let x = self.project_offset((tick - start_units) * unit_seconds);
                @let anchor = if x > MAX_CENTERED_LABEL_X { "end" } else { "middle" };
                line.grid x1=(Coordinate(x)) x2=(Coordinate(x)) y1=(top) y2=(bottom) {}
                text.tick x=(Coordinate(x)) y=(bottom + TIME_LABEL_BASELINE) text-anchor=(anchor) {
                    (round_tick_value(tick)) " " (unit_name)
                }
            }
        }
    }
}
