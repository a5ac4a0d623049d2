//! Column definitions, and a plain-text table that aligns its cells.

use std::fmt::Write;

use textwrap::core::display_width;

use super::text_style::TextStyle;

/// The maximum width that cells are padded to. A wider cell shifts only its own row instead of widening every row.
const MAX_COLUMN_WIDTH: usize = 48;

/// The title and alignment of a column of a text or HTML table.
#[derive(Clone, Copy)]
pub struct Column {
    pub title: &'static str,
    pub is_right_aligned: bool,
}

impl Column {
    pub const fn align_left(title: &'static str) -> Self {
        Self { title, is_right_aligned: false }
    }

    pub const fn align_right(title: &'static str) -> Self {
        Self { title, is_right_aligned: true }
    }
}

/// A table of text cells. A column whose cells are all empty is omitted, and so is a header without any title.
pub struct TextTable {
    columns: Vec<Column>,
    rows: Vec<Vec<String>>,
}

/// The position and computed width of a column that has content.
struct ColumnLayout {
    index: usize,
    width: usize,
}

impl TextTable {
    pub fn new(columns: impl IntoIterator<Item = Column>) -> Self {
        Self { columns: columns.into_iter().collect(), rows: Vec::new() }
    }

    /// Appends a row. If `cells` is shorter than the list of columns, the remaining cells are empty.
    pub fn push_row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }

    /// Renders the table with `indent` before each line. A table without rows renders as an empty string.
    pub fn render_text(&self, style: TextStyle, indent: &str) -> String {
        let layouts = self.compute_layouts();
        let titles: Vec<_> = self.columns.iter().map(|column| column.title).collect();
        let header = self.format_row(&titles, &layouts);
        let mut text = String::new();
        if !header.is_empty() {
            _ = writeln!(text, "{indent}{}", style.apply_dim(header));
        }
        for row in &self.rows {
            _ = writeln!(text, "{indent}{}", self.format_row(row, &layouts));
        }
        text
    }

    fn compute_layouts(&self) -> Vec<ColumnLayout> {
        let mut layouts = Vec::new();
        for (index, column) in self.columns.iter().enumerate() {
            let cells = self.rows.iter().filter_map(|row| row.get(index));
            let content_width = cells.map(|cell| display_width(cell)).max().unwrap_or(0);
            if content_width > 0 {
                let width = content_width.min(MAX_COLUMN_WIDTH).max(column.title.len());
                layouts.push(ColumnLayout { index, width });
            }
        }
        layouts
    }

    fn format_row(&self, cells: &[impl AsRef<str>], layouts: &[ColumnLayout]) -> String {
        let mut line = String::new();
        for layout in layouts {
            let cell = cells.get(layout.index).map_or("", AsRef::as_ref);
            // A width specifier would count the escape sequences in a styled cell, and ignore wide characters.
            let padding = " ".repeat(layout.width.saturating_sub(display_width(cell)));
            if self.columns[layout.index].is_right_aligned {
                _ = write!(line, "{padding}{cell}  ");
            } else {
                _ = write!(line, "{cell}{padding}  ");
            }
        }
        line.trim_end().to_string()
    }
}
