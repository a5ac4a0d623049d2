//! The help popup, which lists the key bindings.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Rect};
use ratatui::text::Line;
use ratatui::widgets::{Clear, Widget};

use super::theme::{ACCENT, PLAIN};
use super::widgets::Cursor;
use super::widgets::paint::{self, build_span};

const POPUP_WIDTH: u16 = 74;
/// The number of rows that the popup's top and bottom borders occupy.
const BORDER_HEIGHT: u16 = 2;

/// The keys and the description of each row.
const KEY_BINDINGS: [(&str, &str); 19] = [
    ("1 to 7", "switch screens; or click a tab"),
    ("↑ ↓ j k", "move; also PgUp, PgDn, g, G and the wheel"),
    ("← → h l", "fold a connection, pick a packet, pan, move in the bytes"),
    ("Tab", "go to the next pane"),
    ("Enter", "go deeper: finding, frame, message; or click the selection"),
    ("Esc", "go back; with nowhere to go, clear the filter"),
    ("t", "show the selection's tag"),
    ("m", "show its message"),
    ("c", "show its channel or connection"),
    ("b", "show its heartbeats"),
    ("/", "filter, as -Y does; see `amqpscope explain filters`"),
    ("s S", "Connections: sort, reverse"),
    ("[ ] n N", "Tags: other channels, next and previous oddity"),
    ("+ -", "Heartbeats: zoom"),
    ("p Space", "pause the view; the capture goes on"),
    ("f", "follow the newest row"),
    ("e", "save this view as JSON"),
    ("w", "save the recent packets of a live run or a pipe"),
    ("q Ctrl-C", "quit"),
];

/// Draws the popup in the center of `area`, scrolled to `cursor`.
pub fn draw_help(buffer: &mut Buffer, area: Rect, cursor: &mut Cursor) {
    let popup_height = KEY_BINDINGS.len() as u16 + BORDER_HEIGHT;
    let popup_area = area.centered(Constraint::Length(POPUP_WIDTH), Constraint::Length(popup_height));
    Clear.render(popup_area, buffer);
    let content_area = paint::add_padding(paint::draw_panel(buffer, popup_area, "Keys", true));
    let lines = KEY_BINDINGS.map(|(keys, description)| {
        Line::from(vec![build_span(format!("{keys:<10}"), ACCENT.bold()), build_span(description, PLAIN)])
    });
    cursor.draw_scrolled(buffer, content_area, &lines);
}
