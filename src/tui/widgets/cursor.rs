//! The selection and the viewport of a scrolling list.

use std::ops::Range;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::Line;

use super::paint;
use crate::base::text::HumanCount;
use crate::tui::keys::Action;
use crate::tui::theme::{ACCENT, BOLD, DIM, SELECTED};

/// The selected row of a list, with the geometry of the most recent draw, which input handling needs.
#[derive(Clone, Default)]
pub struct Cursor {
    /// The index of the selected row.
    pub index: usize,
    first_visible_index: usize,
    /// Whether the next draw centers the viewport on the selected row.
    needs_centering: bool,
    row_count: usize,
    area: Rect,
    row_height: u16,
}

impl Cursor {
    /// Selects row `index` and centers the viewport on it.
    pub fn jump_to(&mut self, index: usize) {
        self.index = index;
        self.needs_centering = true;
    }

    /// Selects row `index` and scrolls by the same distance, so that the selection keeps its position on screen.
    pub fn move_to(&mut self, index: usize) {
        self.first_visible_index = (self.first_visible_index + index).saturating_sub(self.index);
        self.index = index;
    }

    fn get_page_size(&self) -> usize {
        usize::from(self.area.height / self.row_height.max(1)).max(1)
    }

    /// Scrolls until the selected row is inside `area`, and returns the indices of the visible rows.
    pub fn fit_viewport(&mut self, area: Rect, row_height: u16, row_count: usize) -> Range<usize> {
        self.area = area;
        self.row_height = row_height;
        self.row_count = row_count;
        self.index = self.index.min(row_count.saturating_sub(1));
        let page_size = self.get_page_size();
        if std::mem::take(&mut self.needs_centering) {
            self.first_visible_index = self.index.saturating_sub(page_size / 2);
        }
        self.first_visible_index = self
            .first_visible_index
            .clamp((self.index + 1).saturating_sub(page_size), self.index)
            .min(row_count.saturating_sub(page_size));
        self.first_visible_index..row_count.min(self.first_visible_index + page_size)
    }

    /// Returns whether `action` is a click or a scroll inside this list.
    pub fn contains_pointer(&self, action: Action) -> bool {
        action.get_mouse_position().is_some_and(|position| self.area.contains(position))
    }

    /// Applies a navigation action and returns it. A click on the selected row is returned as [`Action::Open`].
    pub fn handle_action(&mut self, action: Action) -> Action {
        let target_index = match action {
            Action::Up => self.index.saturating_sub(1),
            Action::Down => self.index + 1,
            Action::PageUp => self.index.saturating_sub(self.get_page_size()),
            Action::PageDown => self.index + self.get_page_size(),
            Action::First => 0,
            Action::Last => usize::MAX,
            Action::Scroll(_, row_delta) => self.index.saturating_add_signed(row_delta),
            // Until the viewport has been centered, the rows under the pointer are not known.
            Action::Click(position) if self.contains_pointer(action) && !self.needs_centering => {
                let row_offset = usize::from((position.y - self.area.y) / self.row_height.max(1));
                let clicked_index = self.first_visible_index + row_offset;
                if clicked_index == self.index {
                    return Action::Open;
                }
                if clicked_index < self.row_count { clicked_index } else { self.index }
            }
            _ => return action,
        };
        self.index = target_index.min(self.row_count.saturating_sub(1));
        action
    }

    /// Draws the selection marker, for which the first column of `row` is reserved.
    pub fn highlight_row(buffer: &mut Buffer, row: Rect, is_focused: bool) {
        paint::draw_cell(buffer, row, 0, "▸", ACCENT);
        buffer.set_style(row, if is_focused { SELECTED } else { BOLD });
    }

    /// Returns the position as in "3 of 120", or an empty line for a list of at most one row.
    pub fn format_position(&self) -> Line<'static> {
        if self.row_count <= 1 {
            return Line::default();
        }
        let position = HumanCount(self.index as u64 + 1);
        paint::build_line(format!("{position} of {}", HumanCount(self.row_count as u64)), DIM)
    }

    /// Draws text that has no selection, using `index` as the scroll offset. The overflow indicator is drawn one row
    /// below `area`, which must therefore end at a panel's bottom border.
    pub fn draw_scrolled(&mut self, buffer: &mut Buffer, area: Rect, lines: &[Line<'_>]) {
        self.area = area;
        self.row_height = 1;
        self.row_count = lines.len().saturating_sub(area.height.into()) + 1;
        self.index = self.index.min(self.row_count - 1);
        self.first_visible_index = self.index;
        self.needs_centering = false;
        paint::draw_lines(buffer, area, &lines[self.index.min(lines.len())..]);
        if self.index + 1 < self.row_count {
            let border = Rect { y: area.bottom(), height: 1, ..area };
            paint::draw_right_aligned(buffer, border, &paint::build_line(" ↓ more ", DIM));
        }
    }
}
