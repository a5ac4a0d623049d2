//! A table that drops optional columns in a narrow terminal and requests only its visible rows.

use std::ops::Range;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::Line;

use super::{Cursor, paint};
use crate::tui::theme::DIM;

/// The width of the selection marker before the first column.
const MARKER_WIDTH: u16 = 1;
/// The number of cells between two columns, if at least [`MIN_FREE_WIDTH`] cells then remain unused.
const WIDE_SPACING: u16 = 2;
const NARROW_SPACING: u16 = 1;
const MIN_FREE_WIDTH: u16 = 8;

/// The definition of one table column. Widths are in terminal cells.
#[derive(Clone, Copy)]
pub struct Column {
    title: &'static str,
    min_width: u16,
    is_right_aligned: bool,
    /// The column's relative share of the table's unused width.
    grow_weight: u16,
    /// The column is hidden in a table that is narrower than this.
    min_table_width: u16,
}

impl Column {
    pub const fn new(title: &'static str, min_width: u16) -> Self {
        Self { title, min_width, is_right_aligned: false, grow_weight: 0, min_table_width: 0 }
    }

    pub const fn new_right_aligned(title: &'static str, min_width: u16) -> Self {
        Self { is_right_aligned: true, ..Self::new(title, min_width) }
    }

    pub const fn with_grow_weight(self, grow_weight: u16) -> Self {
        Self { grow_weight, ..self }
    }

    pub const fn with_min_table_width(self, min_table_width: u16) -> Self {
        Self { min_table_width, ..self }
    }
}

/// The position of a visible column, relative to the left edge of its table.
#[derive(Clone, Copy)]
struct ColumnLayout {
    offset: u16,
    width: u16,
}

/// The parameters for drawing a table once. The scroll position is stored in the caller's [`Cursor`].
pub struct Table<'a> {
    /// If every title is empty, the table has no header row.
    pub columns: &'a [Column],
    pub row_count: usize,
    pub is_focused: bool,
}

impl Table<'_> {
    /// Draws the rows around `cursor`. `format_rows` returns the cells of each row in the given index range.
    pub fn draw(
        &self,
        buffer: &mut Buffer,
        area: Rect,
        cursor: &mut Cursor,
        format_rows: impl FnOnce(Range<usize>) -> Vec<Vec<Line<'static>>>,
    ) {
        let layouts = self.compute_layout(area.width);
        let titles: Vec<_> = self.columns.iter().map(|column| paint::build_line(column.title, DIM)).collect();
        let has_header = titles.iter().any(|title| title.width() > 0);
        self.draw_row(buffer, paint::get_row(area, 0), &layouts, &titles);
        let body_area = paint::skip_rows(area, has_header.into());
        let visible_range = cursor.fit_viewport(body_area, 1, self.row_count);
        for ((index, cells), row) in visible_range.clone().zip(format_rows(visible_range)).zip(body_area.rows()) {
            self.draw_row(buffer, row, &layouts, &cells);
            if index == cursor.index {
                Cursor::highlight_row(buffer, row, self.is_focused);
            }
        }
    }

    fn draw_row(&self, buffer: &mut Buffer, row: Rect, layouts: &[Option<ColumnLayout>], cells: &[Line<'_>]) {
        for ((column, layout), cell) in self.columns.iter().zip(layouts).zip(cells) {
            let Some(layout) = layout else { continue };
            let mut cell_area = paint::skip_columns(row, layout.offset.into());
            cell_area.width = cell_area.width.min(layout.width);
            if column.is_right_aligned {
                paint::draw_right_aligned(buffer, cell_area, cell);
            } else {
                paint::draw_line(buffer, cell_area, cell);
            }
        }
    }

    /// Returns the layout of each column, or `None` for a column that is hidden at `table_width`.
    fn compute_layout(&self, table_width: u16) -> Vec<Option<ColumnLayout>> {
        let is_visible = |column: &Column| column.min_table_width <= table_width;
        let visible_columns = self.columns.iter().filter(|column| is_visible(column));
        let get_free_width = |spacing: u16| {
            let used_width: u16 = visible_columns.clone().map(|column| column.min_width + spacing).sum();
            table_width.saturating_sub(MARKER_WIDTH + used_width)
        };
        let spacing = if get_free_width(WIDE_SPACING) >= MIN_FREE_WIDTH { WIDE_SPACING } else { NARROW_SPACING };
        // The last column is followed by a single cell of padding, whatever the spacing.
        let mut free_width = get_free_width(spacing) + spacing - 1;
        let mut remaining_weight: u16 = visible_columns.map(|column| column.grow_weight).sum();
        let mut offset = MARKER_WIDTH;
        let mut layouts = Vec::new();
        for column in self.columns {
            if !is_visible(column) {
                layouts.push(None);
                continue;
            }
            let extra_width =
                (u32::from(free_width) * u32::from(column.grow_weight) / u32::from(remaining_weight.max(1))) as u16;
            free_width -= extra_width;
            remaining_weight -= column.grow_weight;
            let width = column.min_width + extra_width;
            layouts.push(Some(ColumnLayout { offset, width }));
            offset += width + spacing;
        }
        layouts
    }
}
