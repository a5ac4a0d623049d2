//! The selection in the lists of frames and messages, which can follow the newest row.

use ratatui::text::Line;

use super::screen::MAX_SAVED_ROWS;
use crate::tui::context::ScreenContext;
use crate::tui::keys::Action;
use crate::tui::matches::RowSet;
use crate::tui::theme::{DIM, WARNING};
use crate::tui::widgets::{Cursor, paint};

/// A cursor that identifies its row by record number. Row indices are not stable: new rows are appended, old rows are
/// evicted, and a filter's search inserts matches as it finds them.
#[derive(Clone, Default)]
pub struct FollowCursor {
    pub cursor: Cursor,
    record_number: u64,
    /// The user's choice of whether to follow. Without one, only a live source is followed.
    follow_override: Option<bool>,
}

impl FollowCursor {
    fn is_following(&self, context: &ScreenContext<'_>) -> bool {
        self.follow_override.unwrap_or(context.view_model.is_ticking)
    }

    /// Moves the cursor to the current index of the selected record. Call this before each draw.
    pub fn synchronize_cursor(&mut self, rows: &RowSet<'_>, context: &ScreenContext<'_>) {
        if self.is_following(context) {
            self.record_number = rows.number_range.end.saturating_sub(1);
        }
        let last_index = rows.get_row_count().saturating_sub(1);
        self.cursor.move_to(rows.find_row_index(self.record_number).min(last_index));
    }

    /// Returns the record number of the selected row, or `None` if the list is empty.
    pub fn get_selected(&self, rows: &RowSet<'_>) -> Option<u64> {
        rows.get_number(self.cursor.index)
    }

    /// Selects `record_number` and stops following.
    pub fn jump_to(&mut self, rows: &RowSet<'_>, record_number: u64) {
        self.record_number = record_number;
        self.follow_override = Some(false);
        if self.get_selected(rows) != Some(record_number) {
            self.cursor.jump_to(rows.find_row_index(record_number));
        }
    }

    /// Pins the selection to its current record, so that new rows do not replace it while the user inspects it.
    pub fn stop_following(&mut self, rows: &RowSet<'_>) {
        self.record_number = self.get_selected(rows).unwrap_or(self.record_number);
        self.follow_override = Some(false);
    }

    /// Applies `action` as [`Cursor::handle_action`] does, and starts or stops following.
    pub fn handle_action(&mut self, action: Action, rows: &RowSet<'_>, context: &ScreenContext<'_>) -> Action {
        let previous_index = self.cursor.index;
        let action = self.cursor.handle_action(action);
        if self.cursor.index != previous_index || matches!(action, Action::Open | Action::First) {
            self.stop_following(rows);
        }
        match action {
            Action::Follow => self.follow_override = Some(!self.is_following(context)),
            Action::Last => self.follow_override = Some(!context.state.is_finished),
            _ => {}
        }
        action
    }

    /// Returns the record numbers of up to [`MAX_SAVED_ROWS`] rows around the selection.
    pub fn list_rows_to_save(&self, rows: &RowSet<'_>) -> Vec<u64> {
        let max_start = rows.get_row_count().saturating_sub(MAX_SAVED_ROWS);
        let start = self.cursor.index.saturating_sub(MAX_SAVED_ROWS / 2).min(max_start);
        rows.get_numbers(start..start + MAX_SAVED_ROWS)
    }

    /// Formats the search progress, the follow state and the position for the list's bottom border.
    pub fn format_caption(&self, rows: &RowSet<'_>, context: &ScreenContext<'_>) -> Line<'static> {
        let mut caption = Line::default();
        if let Some(percent) = rows.get_search_percent() {
            caption.push_span(paint::build_span(format!("searching, {percent}%  "), WARNING));
        }
        if self.is_following(context) && !context.state.is_finished {
            caption.push_span(paint::build_span("following  ", DIM));
        }
        caption.extend(self.cursor.format_position());
        caption
    }
}
