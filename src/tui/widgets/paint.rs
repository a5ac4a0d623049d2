//! Builds and draws styled lines, panels and wrapped text.

use std::fmt::Display;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Widget};
use unicode_width::UnicodeWidthStr;

use crate::tui::theme::{ACCENT, BOLD, DIM, PLAIN};

/// The narrowest column to which text is wrapped, however little space remains.
const MIN_WRAP_WIDTH: usize = 8;
const MAX_NOTICE_WIDTH: u16 = 90;
/// The columns that the borders and the padding of a panel occupy, on both sides together.
pub const PANEL_OVERHEAD_WIDTH: u16 = 4;
/// The rows that the top and bottom borders of a panel occupy.
pub const PANEL_BORDER_HEIGHT: u16 = 2;
/// The minimum number of empty columns on either side of a notice.
const NOTICE_MARGIN: u16 = 2;

pub fn build_span(text: impl Display, style: Style) -> Span<'static> {
    Span::styled(text.to_string(), style)
}

pub fn build_line(text: impl Display, style: Style) -> Line<'static> {
    build_span(text, style).into()
}

/// Returns row `index` of `area`, or an empty rectangle if `index` is out of bounds.
pub fn get_row(area: Rect, index: usize) -> Rect {
    if index < area.height.into() { Rect { y: area.y + index as u16, height: 1, ..area } } else { Rect::ZERO }
}

/// Returns `area` without its first `row_count` rows.
pub fn skip_rows(area: Rect, row_count: usize) -> Rect {
    let row_count = row_count.min(area.height.into()) as u16;
    Rect { y: area.y + row_count, height: area.height - row_count, ..area }
}

/// Returns `area` without its first `column_count` columns.
pub fn skip_columns(area: Rect, column_count: usize) -> Rect {
    let column_count = column_count.min(area.width.into()) as u16;
    Rect { x: area.x + column_count, width: area.width - column_count, ..area }
}

/// Returns `area` without its first and its last column.
pub fn add_padding(area: Rect) -> Rect {
    skip_columns(Rect { width: area.width.saturating_sub(1), ..area }, 1)
}

/// Draws `line` in the first row of `area`, truncated with an ellipsis if it is too wide.
pub fn draw_line(buffer: &mut Buffer, area: Rect, line: &Line<'_>) {
    let area = area.intersection(buffer.area);
    if area.is_empty() {
        return;
    }
    let is_truncated = line.width() > area.width.into();
    let (end_x, _) = buffer.set_line(area.x, area.y, line, area.width - u16::from(is_truncated));
    if is_truncated {
        buffer.set_string(end_x, area.y, "…", DIM);
    }
}

pub fn draw_right_aligned(buffer: &mut Buffer, area: Rect, line: &Line<'_>) {
    let free_width = usize::from(area.width).saturating_sub(line.width());
    draw_line(buffer, skip_columns(area, free_width), line);
}

pub fn draw_centered(buffer: &mut Buffer, area: Rect, line: &Line<'_>) {
    let free_width = usize::from(area.width).saturating_sub(line.width());
    draw_line(buffer, skip_columns(area, free_width / 2), line);
}

pub fn draw_lines(buffer: &mut Buffer, area: Rect, lines: &[Line<'_>]) {
    for (row, line) in area.rows().zip(lines) {
        draw_line(buffer, row, line);
    }
}

/// Replaces the cell at `column` in the first row of `area`.
pub fn draw_cell(buffer: &mut Buffer, area: Rect, column: usize, symbol: &str, style: Style) {
    let area = skip_columns(area, column);
    if !area.is_empty()
        && let Some(cell) = buffer.cell_mut(area.as_position())
    {
        cell.reset();
        cell.set_symbol(symbol).set_style(style);
    }
}

/// Draws a border with `title`, and returns the inner area.
pub fn draw_panel(buffer: &mut Buffer, area: Rect, title: impl Display, is_focused: bool) -> Rect {
    let block = Block::bordered().border_type(BorderType::Rounded).border_style(if is_focused { ACCENT } else { DIM });
    let inner_area = block.inner(area);
    block.render(area, buffer);
    let title_style = if is_focused { ACCENT.bold() } else { BOLD.fg(Color::Reset) };
    draw_line(buffer, add_padding(get_row(area, 0)), &build_line(format!(" {title} "), title_style));
    inner_area
}

/// Draws `caption`, unless it is empty, at the right end of the bottom border of `panel`.
pub fn draw_caption(buffer: &mut Buffer, panel: Rect, mut caption: Line<'_>) {
    if caption.width() > 0 {
        caption.spans.insert(0, " ".into());
        caption.spans.push(" ".into());
        let border = get_row(panel, usize::from(panel.height).saturating_sub(1));
        draw_right_aligned(buffer, add_padding(border), &caption);
    }
}

/// Wraps `text` to `width` columns. The first line starts with `label`, and the others are indented by its width.
pub fn wrap_text(label: Span<'static>, text: &str, style: Style, width: u16) -> Vec<Line<'static>> {
    let indent = label.content.width();
    let options = textwrap::Options::new(usize::from(width).saturating_sub(indent).max(MIN_WRAP_WIDTH))
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    let prefixes = std::iter::once(label).chain(std::iter::repeat_with(|| build_span(" ".repeat(indent), PLAIN)));
    let wrapped_lines = textwrap::wrap(text, options).into_iter().zip(prefixes);
    wrapped_lines.map(|(line, prefix)| Line::from(vec![prefix, build_span(line, style)])).collect()
}

/// Draws `headline` and `advice` in the center of an area that has no other content.
pub fn draw_notice(buffer: &mut Buffer, area: Rect, headline: Line<'static>, advice: &str) {
    let mut lines = vec![headline];
    let text_width = area.width.saturating_sub(2 * NOTICE_MARGIN).min(MAX_NOTICE_WIDTH);
    lines.extend(wrap_text("".into(), advice, DIM, text_width));
    let area = skip_rows(area, usize::from(area.height).saturating_sub(lines.len()) / 2);
    for (row, line) in area.rows().zip(&lines) {
        draw_centered(buffer, row, line);
    }
}

/// Builds a legend from `entries`, each a symbol, its meaning and its style.
pub fn build_legend(entries: &[(&str, &str, Style)]) -> Line<'static> {
    entries
        .iter()
        .flat_map(|&(symbol, meaning, style)| {
            [build_span(format!(" {symbol}"), style), build_span(format!(" {meaning} "), DIM)]
        })
        .collect()
}

/// Formats `value` in at most five columns, with an SI prefix from 1,000 on.
pub fn format_compact(value: f64) -> String {
    let (value, prefix) = match value {
        ..999.5 => (value, ""),
        ..999_500.0 => (value / 1e3, "k"),
        _ => (value / 1e6, "M"),
    };
    // A decimal place is shown only if the value rounds to less than 10.
    if value < 9.95 { format!("{value:.1}{prefix}").replace(".0", "") } else { format!("{value:.0}{prefix}") }
}

/// Builds a horizontal bar of `width` columns that shows `value` as a fraction of `maximum`, rounded up.
pub fn build_gauge(value: u64, maximum: u64, width: usize, style: Style) -> [Span<'static>; 2] {
    let filled_width = (u128::from(value) * width as u128).div_ceil(maximum.max(1).into()).min(width as u128) as usize;
    [build_span("■".repeat(filled_width), style), build_span("·".repeat(width - filled_width), DIM)]
}
