//! The input line for a filter, which is validated after every key.

use crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::buffer::Buffer;
use ratatui::layout::{Position, Rect};
use ratatui::text::Line;
use tui_input::backend::crossterm::to_input_request;
use tui_input::{Input, InputRequest};
use unicode_width::UnicodeWidthStr;

use super::theme::{ACCENT, DIM, ERROR, PLAIN, SUCCESS};
use super::widgets::paint::{self, build_line, build_span};
use crate::base::text::{SanitizedText, is_unsafe_char};
use crate::filter::{FIELDS, Filter, FilterParseError, Scope};

/// Insertions are ignored once the filter has this many bytes.
const MAX_FILTER_LENGTH: usize = 2000;
/// The text before the filter. The same number of columns stays free to the right of the cursor.
const PREFIX: &str = " / ";

/// A line editor for the filter, with completion of field names.
pub struct FilterPrompt {
    input: Input,
    parse_error: Option<FilterParseError>,
    is_search: bool,
}

impl FilterPrompt {
    /// Creates a prompt that contains `text`, with the cursor at its end.
    pub fn new(text: &str) -> Self {
        Self { input: Input::new(text.replace(is_unsafe_char, " ")), parse_error: None, is_search: false }
    }

    pub fn get_text(&self) -> &str {
        self.input.value()
    }

    /// Returns the part of the text that precedes the cursor.
    fn get_text_before_cursor(&self) -> &str {
        let text = self.get_text();
        text.char_indices().nth(self.input.cursor()).map_or(text, |(offset, _)| &text[..offset])
    }

    pub fn handle_key(&mut self, key: KeyEvent) {
        let is_full = self.get_text().len() >= MAX_FILTER_LENGTH;
        match map_editing_key(key) {
            Some(InputRequest::InsertChar(character)) if is_unsafe_char(character) => {}
            Some(InputRequest::InsertChar(_) | InputRequest::Yank) if is_full => {}
            Some(request) => _ = self.input.handle(request),
            None if key.code == KeyCode::Tab => self.complete_field_name(),
            None => {}
        }
        let result = Filter::parse_interactive(self.get_text(), Scope::Everything);
        self.is_search = result.as_ref().is_ok_and(Filter::is_search);
        self.parse_error = result.err();
    }

    /// Completes the word before the cursor to the first field name that starts with it, followed by a space.
    fn complete_field_name(&mut self) {
        let is_separator = |character: char| !character.is_ascii_alphabetic() && character != '_';
        let word = self.get_text_before_cursor().rsplit(is_separator).next().unwrap_or_default();
        if !word.is_empty()
            && let Some(suffix) = FIELDS.iter().find_map(|field| field.name.strip_prefix(word))
        {
            for character in suffix.chars().chain([' ']) {
                self.input.handle(InputRequest::InsertChar(character));
            }
        }
    }

    /// Draws the filter and the result of its validation on the first two rows of `area`. Returns the cursor's
    /// position.
    pub fn draw(&self, buffer: &mut Buffer, area: Rect) -> Position {
        let text = self.get_text();
        let before_cursor = self.get_text_before_cursor();
        // The text scrolls left as far as is necessary to keep the cursor visible.
        let max_cursor_column = usize::from(area.width).saturating_sub(2 * PREFIX.len());
        let scroll_offset = before_cursor
            .char_indices()
            .map(|(offset, _)| offset)
            .find(|&offset| before_cursor[offset..].width() <= max_cursor_column)
            .unwrap_or(before_cursor.len());
        let error_span = self.parse_error.as_ref().map_or(0..0, |error| error.span.clone());
        let error_start = error_span.start.max(scroll_offset);
        let error_end = error_span.end.max(scroll_offset);
        let filter_line = Line::from(vec![
            build_span(PREFIX, ACCENT.bold()),
            build_span(&text[scroll_offset..error_start], PLAIN),
            build_span(&text[error_start..error_end], ERROR.underlined()),
            build_span(&text[error_end..], PLAIN),
        ]);
        paint::draw_line(buffer, area, &filter_line);
        paint::draw_line(buffer, paint::get_row(area, 1), &self.build_validation_line());
        let cursor_column = PREFIX.len() + before_cursor[scroll_offset..].width();
        Position::new(area.x + cursor_column as u16, area.y)
    }

    fn build_validation_line(&self) -> Line<'static> {
        match &self.parse_error {
            Some(error) => build_line(format!(" ✗ {}", SanitizedText(error.message.as_bytes())), ERROR),
            None if self.get_text().is_empty() => {
                build_line(" A word to search for, or a filter such as queue == orders. Tab completes.", DIM)
            }
            None if self.is_search => Line::from(vec![
                build_span(" ✓ ", SUCCESS),
                build_span("Enter searches ids, keys, headers and bodies", DIM),
            ]),
            None => Line::from(vec![
                build_span(" ✓ ", SUCCESS),
                build_span("Enter applies it, Esc leaves it as it was", DIM),
            ]),
        }
    }
}

/// Returns the editing operation that is bound to `key`.
fn map_editing_key(key: KeyEvent) -> Option<InputRequest> {
    let has_control = key.modifiers.contains(KeyModifiers::CONTROL);
    match key.code {
        // Ctrl-U deletes up to the cursor, as it does in a shell. `tui_input` would delete the whole line.
        KeyCode::Char('u') if has_control => Some(InputRequest::DeleteFromStart),
        KeyCode::Char(character) if !has_control => Some(InputRequest::InsertChar(character)),
        KeyCode::Char(_) => to_input_request(&Event::Key(key)),
        // Any other key ignores the modifiers that have no binding with it.
        code => to_input_request(&Event::Key(key)).or_else(|| to_input_request(&Event::Key(code.into()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn editing_keys_act_at_the_cursor() {
        let mut prompt = FilterPrompt::new("é rout == ü");
        let mut press_key = |code, modifiers| {
            prompt.handle_key(KeyEvent::new(code, modifiers));
            prompt.get_text().to_owned()
        };
        for _ in 0.." == ü".chars().count() {
            press_key(KeyCode::Left, KeyModifiers::NONE);
        }
        assert_eq!(press_key(KeyCode::Tab, KeyModifiers::NONE), "é routing_key  == ü");
        assert_eq!(press_key(KeyCode::Char('w'), KeyModifiers::CONTROL), "é  == ü");
        assert_eq!(press_key(KeyCode::Char('\u{202e}'), KeyModifiers::NONE), "é  == ü");
        assert_eq!(press_key(KeyCode::Char('u'), KeyModifiers::CONTROL), " == ü");
        assert_eq!(press_key(KeyCode::Delete, KeyModifiers::NONE), "== ü");
    }
}
