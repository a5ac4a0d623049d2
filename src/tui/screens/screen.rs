//! The interface that every screen implements, and helpers that several screens share.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::Line;
use serde_json::Value;

use crate::base::text::HumanCount;
use crate::tui::connection_list::ConnectionRow;
use crate::tui::context::{ScreenContext, Selection};
use crate::tui::keys::Action;
use crate::tui::page::Page;
use crate::tui::theme::BOLD;
use crate::tui::widgets::paint;

/// The number of rows around the selection that a saved view contains. A list can have millions.
pub const MAX_SAVED_ROWS: usize = 2000;

/// The status message that explains why a screen cannot show a selection.
pub type SeekError = &'static str;

/// A key and the name of its action, for the status line.
pub type KeyHint = (&'static str, &'static str);

/// One page of the UI. It owns its view state, and reads the analysis through a [`ScreenContext`].
pub trait Screen {
    fn draw(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>);

    /// Applies `action`. Returns the page on which to show the selection, if the action navigates to one.
    fn handle_action(&mut self, action: Action, context: &ScreenContext<'_>) -> Option<Page>;

    /// Describes the selected row, so that another screen can select the same object.
    fn get_selection(&self, context: &ScreenContext<'_>) -> Selection;

    /// Selects the row that corresponds to a selection from another screen.
    fn seek_selection(&mut self, _selection: &Selection, _context: &ScreenContext<'_>) -> Result<(), SeekError> {
        Ok(())
    }

    /// Returns the keys that apply now, most useful first, since a narrow terminal omits the last ones.
    fn get_key_hints(&self, context: &ScreenContext<'_>) -> Vec<KeyHint>;

    /// Serializes the screen for a saved view. Message bodies are omitted, because the file may be shared.
    fn to_json(&self, context: &ScreenContext<'_>) -> Value;
}

/// Returns the pane that has the focus after `action`: the one under the pointer, or the next one for Tab.
/// `panes` lists every pane in tab order, with whether it contains the pointer.
pub fn select_pane<Pane: Copy + PartialEq>(focused_pane: Pane, action: Action, panes: &[(Pane, bool)]) -> Pane {
    let focused_index = panes.iter().position(|&(pane, _)| pane == focused_pane).unwrap_or(0);
    let keyboard_index = (focused_index + usize::from(action == Action::NextPane)) % panes.len();
    let pointer_index = panes.iter().position(|&(_, contains_pointer)| contains_pointer);
    panes[pointer_index.unwrap_or(keyboard_index)].0
}

/// Explains why a list of `plural_noun` is empty: by the filter if there is one, and otherwise by `reason`.
pub fn draw_empty_notice(buffer: &mut Buffer, area: Rect, plural_noun: &str, is_filtered: bool, reason: &str) {
    let advice = if is_filtered { "The filter selects none. `/` changes it, and Esc clears it." } else { reason };
    paint::draw_notice(buffer, area, paint::build_line(format!("No {plural_noun}"), BOLD), advice);
}

/// Formats `count` for a table. Zero is left blank, so that other values are easier to find.
pub fn format_count_cell(count: u64, style: Style) -> Line<'static> {
    if count == 0 { Line::default() } else { paint::build_line(HumanCount(count), style) }
}

/// Returns the listed connection to which `selection` belongs.
pub fn find_selected_connection<'a>(
    selection: &Selection,
    context: &ScreenContext<'a>,
) -> Result<&'a ConnectionRow, SeekError> {
    let connection_id = selection.connection_id.ok_or("this belongs to no connection")?;
    context.view_model.connections.get(connection_id).ok_or("its connection is no longer listed")
}
