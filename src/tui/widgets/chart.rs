//! Bar charts and their time axis.

use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;

use super::paint;
use crate::base::Timestamp;
use crate::tui::theme::DIM;

/// Block elements that fill one to eight eighths of a cell.
const BAR_SYMBOLS: [&str; 8] = ["▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];

/// Draws a bar that fills `fraction` (0 to 1) of the height of `area`. The height is rounded up, so that every
/// non-zero value is visible.
pub fn draw_bar(buffer: &mut Buffer, area: Rect, column: usize, fraction: f64, style: Style) {
    let eighths = (fraction * f64::from(area.height) * 8.0).ceil() as usize;
    for (row_index, row) in area.rows().rev().enumerate().take(eighths.div_ceil(8)) {
        let eighths_in_row = (eighths - row_index * 8).min(8);
        paint::draw_cell(buffer, row, column, BAR_SYMBOLS[eighths_in_row - 1], style);
    }
}

/// A linear mapping between a time range and terminal columns.
#[derive(Clone, Copy)]
pub struct TimeAxis {
    start: Timestamp,
    /// The length of the whole axis. It is never zero.
    length_nanos: u64,
    /// The width of the axis. It is never zero.
    pub column_count: usize,
}

impl TimeAxis {
    const MIN_NANOS_PER_COLUMN: u64 = 1000;
    /// The minimum distance between two tick labels, in columns.
    const LABEL_WIDTH: u64 = 11;

    pub fn new(start: Timestamp, end: Timestamp, width: u16) -> Self {
        let column_count = usize::from(width.max(1));
        let min_length_nanos = column_count as u64 * Self::MIN_NANOS_PER_COLUMN;
        let length_nanos = (end.duration_since(start).as_nanos() as u64).max(min_length_nanos);
        Self { start, length_nanos, column_count }
    }

    /// Returns the column that contains `time`, clamped to the axis.
    pub fn get_column(&self, time: Timestamp) -> usize {
        let column_count = self.column_count as u128;
        let column = time.duration_since(self.start).as_nanos() * column_count / u128::from(self.length_nanos);
        column.min(column_count - 1) as usize
    }

    /// Returns the time at which `column` starts.
    pub fn get_time(&self, column: usize) -> Timestamp {
        let offset_nanos = u128::from(self.length_nanos) * column as u128 / self.column_count as u128;
        self.start + Duration::from_nanos(offset_nanos as u64)
    }

    /// Draws tick labels at round offsets from `capture_start`, the time of the first packet.
    pub fn draw_labels(&self, buffer: &mut Buffer, row: Rect, capture_start: Timestamp) {
        let min_step_nanos = (self.length_nanos / self.column_count as u64).saturating_mul(Self::LABEL_WIDTH);
        let mut round_steps = (3..=18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
        let Some(step_nanos) = round_steps.find(|&step| step >= min_step_nanos) else { return };
        let decimal_count = 9_usize.saturating_sub(step_nanos.ilog10() as usize);
        let first_tick = (self.start.duration_since(capture_start).as_nanos() as u64).div_ceil(step_nanos);
        for offset_nanos in (first_tick..).map_while(|tick| tick.checked_mul(step_nanos)).take(self.column_count) {
            let column = self.get_column(capture_start + Duration::from_nanos(offset_nanos));
            let label = paint::build_line(format!("╷{:.decimal_count$}s", offset_nanos as f64 / 1e9), DIM);
            if column + label.width() > self.column_count {
                break;
            }
            paint::draw_line(buffer, paint::skip_columns(row, column), &label);
        }
    }
}
