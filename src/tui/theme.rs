//! The styles of the UI. All colors are mid-tones on the terminal's own background, legible on both light and dark.

use ratatui::buffer::Buffer;
use ratatui::style::{Color, Modifier, Style};

use crate::base::Side;
use crate::rules::Severity;

const GRAY: Color = Color::Indexed(244);

/// Returns the style whose foreground is the color `index` of the xterm 256-color palette.
const fn from_color_index(index: u8) -> Style {
    Style::new().fg(Color::Indexed(index))
}

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().fg(GRAY);
pub const ACCENT: Style = from_color_index(32);
pub const SUCCESS: Style = from_color_index(35);
pub const WARNING: Style = from_color_index(172);
pub const ERROR: Style = from_color_index(167);
/// The style of a value that is distinct without being good or bad.
pub const SPECIAL: Style = from_color_index(134);
/// The selection is in reverse video, so that it is visible without color too.
pub const SELECTED: Style = ACCENT.reversed();

/// Returns the style of the frames that `sender` sends.
pub fn get_side_style(sender: Side) -> Style {
    match sender {
        Side::Client => SUCCESS,
        Side::Broker => ACCENT,
    }
}

/// Returns the arrow that points away from `sender`, with the client on the left.
pub fn get_direction_arrow(sender: Side) -> &'static str {
    match sender {
        Side::Client => "→",
        Side::Broker => "←",
    }
}

/// Returns the symbol and the style that mark `severity`.
pub fn get_severity_marker(severity: Severity) -> (&'static str, Style) {
    match severity {
        Severity::Error => ("✗", ERROR.bold()),
        Severity::Warning => ("▲", WARNING.bold()),
        Severity::Note => ("·", ACCENT),
    }
}

/// Resets all colors in `buffer` for `NO_COLOR`. Gray text gets the dim attribute instead.
pub fn remove_color(buffer: &mut Buffer) {
    for cell in &mut buffer.content {
        cell.modifier.set(Modifier::DIM, cell.fg == GRAY);
        cell.fg = Color::Reset;
    }
}
