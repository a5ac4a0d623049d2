//! The color and line width settings of text output.

use std::fmt::{self, Display};

use anstyle::{AnsiColor, Style};
use textwrap::WordSplitter;

use crate::rules::Severity;

/// The line width in columns when the output is not a terminal.
const DEFAULT_WIDTH: usize = 120;

/// Applies ANSI styles and line wrapping according to the capabilities of the output.
#[derive(Clone, Copy, Debug)]
pub struct TextStyle {
    /// Whether ANSI escape sequences are emitted. If not, the `apply_*` methods leave their text unchanged.
    pub has_color: bool,
    /// The line width in columns. Prose is wrapped to it, but tables are not.
    pub width: usize,
}

impl Default for TextStyle {
    fn default() -> Self {
        Self { has_color: false, width: DEFAULT_WIDTH }
    }
}

impl TextStyle {
    /// Wraps `text` in the escape sequences of `style`. A width specifier pads `text` and ignores those sequences.
    pub fn apply_style(self, style: Style, text: impl Display) -> impl Display {
        fmt::from_fn(move |f| {
            if !self.has_color {
                return text.fmt(f);
            }
            style.fmt(f)?;
            text.fmt(f)?;
            // The alternate format of a style is its reset sequence.
            write!(f, "{style:#}")
        })
    }

    pub fn apply_bold(self, text: impl Display) -> impl Display {
        self.apply_style(Style::new().bold(), text)
    }

    pub fn apply_dim(self, text: impl Display) -> impl Display {
        self.apply_style(Style::new().dimmed(), text)
    }

    pub fn apply_severity_color(self, severity: Severity, text: impl Display) -> impl Display {
        let color = match severity {
            Severity::Error => AnsiColor::Red,
            Severity::Warning => AnsiColor::Yellow,
            Severity::Note => AnsiColor::Cyan,
        };
        self.apply_style(color.on_default().bold(), text)
    }

    /// Wraps `text` to the line width. The first line starts with `label`, and the others are indented by its width.
    ///
    /// Lines break only between words, so that names and commands can be copied from the output.
    pub fn wrap_text(self, label: &str, text: &str) -> String {
        let indent = " ".repeat(textwrap::core::display_width(label));
        let options = textwrap::Options::new(self.width)
            .initial_indent(label)
            .subsequent_indent(&indent)
            .break_words(false)
            .word_splitter(WordSplitter::NoHyphenation);
        textwrap::fill(text, options)
    }
}
