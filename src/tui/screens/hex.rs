//! The hex dump of a frame.

use std::ops::Range;

use ratatui::buffer::Buffer;
use ratatui::layout::{Position, Rect};
use ratatui::style::Style;

use super::dissection::Dissection;
use crate::tui::theme::{ACCENT, DIM, PLAIN, SELECTED, WARNING};
use crate::tui::widgets::paint::{self, build_line};

/// The width of the offset at the start of each row, with its separator.
const OFFSET_WIDTH: usize = 6;
/// The width of one byte in hexadecimal: two digits and a space.
const HEX_CELL_WIDTH: usize = 3;

/// The viewport of the hex dump. Each row has an offset, the bytes in hexadecimal, and the bytes as ASCII.
#[derive(Clone, Copy, Default)]
pub struct HexGrid {
    /// The area of the most recent draw.
    area: Rect,
    first_visible_row: usize,
}

impl HexGrid {
    /// Returns the width, in terminal cells, of a row of `bytes_per_row` bytes.
    pub const fn get_width(bytes_per_row: usize) -> u16 {
        (Self::get_ascii_column(bytes_per_row) + bytes_per_row) as u16
    }

    const fn get_ascii_column(bytes_per_row: usize) -> usize {
        OFFSET_WIDTH + bytes_per_row * HEX_CELL_WIDTH + 1
    }

    pub fn get_bytes_per_row(&self) -> usize {
        if self.area.width >= Self::get_width(16) { 16 } else { 8 }
    }

    /// Returns the offset of the byte nearest to `position`, or `None` if `position` is outside the grid.
    pub fn find_byte_at(&self, position: Position) -> Option<usize> {
        if !self.area.contains(position) {
            return None;
        }
        let bytes_per_row = self.get_bytes_per_row();
        let column = usize::from(position.x - self.area.x);
        let index_in_row = column
            .checked_sub(Self::get_ascii_column(bytes_per_row))
            .unwrap_or(column.saturating_sub(OFFSET_WIDTH) / HEX_CELL_WIDTH);
        let row_index = self.first_visible_row + usize::from(position.y - self.area.y);
        Some(row_index * bytes_per_row + index_in_row.min(bytes_per_row - 1))
    }

    /// Draws the bytes of `dissection`, scrolled to `cursor_offset` if the pane has the focus, and otherwise to
    /// `field_range`, the bytes of the selected field.
    pub fn draw(
        &mut self,
        buffer: &mut Buffer,
        area: Rect,
        dissection: &Dissection,
        field_range: Range<usize>,
        cursor_offset: Option<usize>,
    ) {
        self.area = area;
        let bytes_per_row = self.get_bytes_per_row();
        let row_count = dissection.bytes.len().div_ceil(bytes_per_row);
        self.scroll_to_row(cursor_offset.unwrap_or(field_range.start) / bytes_per_row, row_count);

        let visible_rows = dissection.bytes.chunks(bytes_per_row).enumerate().skip(self.first_visible_row);
        for ((row_index, bytes), row) in visible_rows.zip(area.rows()) {
            let row_offset = row_index * bytes_per_row;
            paint::draw_line(buffer, row, &build_line(format!("{:>5}", format!("{row_offset:04x}")), DIM));
            for (index, &byte) in bytes.iter().enumerate() {
                let offset = row_offset + index;
                let style = get_byte_style(byte, offset, &field_range, cursor_offset);
                let mut digits = byte.map_or("××".into(), |byte| format!("{byte:02x}"));
                // The space between two bytes of the field is styled too, so that the highlight is contiguous.
                let continues_field = field_range.contains(&offset) && field_range.contains(&(offset + 1));
                if continues_field && index + 1 < bytes_per_row && cursor_offset != Some(offset) {
                    digits.push(' ');
                }
                let hex_area = paint::skip_columns(row, OFFSET_WIDTH + index * HEX_CELL_WIDTH);
                paint::draw_line(buffer, hex_area, &build_line(digits, style));
                let ascii_area = paint::skip_columns(row, Self::get_ascii_column(bytes_per_row) + index);
                paint::draw_line(buffer, ascii_area, &build_line(to_printable_char(byte), style));
            }
        }
        let notice = paint::wrap_text(" ".into(), dissection.notice, DIM, area.width);
        paint::draw_lines(buffer, paint::skip_rows(area, row_count - self.first_visible_row), &notice);
    }

    /// Scrolls by the least distance that makes row `row_index` visible.
    fn scroll_to_row(&mut self, row_index: usize, row_count: usize) {
        let height = usize::from(self.area.height.max(1));
        self.first_visible_row = self
            .first_visible_row
            .clamp((row_index + 1).saturating_sub(height), row_index)
            .min(row_count.saturating_sub(height));
    }
}

/// `byte` is `None` where a credential was redacted.
fn get_byte_style(byte: Option<u8>, offset: usize, field_range: &Range<usize>, cursor_offset: Option<usize>) -> Style {
    if cursor_offset == Some(offset) {
        return PLAIN.reversed().bold();
    }
    if field_range.contains(&offset) {
        return if cursor_offset.is_some() { ACCENT.bold().underlined() } else { SELECTED };
    }
    match byte {
        None => WARNING,
        Some(0) => DIM,
        Some(_) => PLAIN,
    }
}

fn to_printable_char(byte: Option<u8>) -> char {
    match byte {
        None => '×',
        Some(printable @ b' '..=b'~') => printable.into(),
        Some(_) => '·',
    }
}
