//! The error for an invalid filter.

use std::fmt;
use std::ops::Range;

use unicode_width::UnicodeWidthStr;

use crate::base::text::is_unsafe_char;

/// A syntax or type error in a filter. It is displayed as the message, the filter, and carets under `span`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilterParseError {
    pub message: String,
    /// The byte range of the offending token in the filter.
    pub span: Range<usize>,
    pub(super) filter_text: String,
}

impl fmt::Display for FilterParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sanitize = |text: &str| text.replace(is_unsafe_char, " ");
        let indent_width = sanitize(&self.filter_text[..self.span.start]).width();
        let caret_count = sanitize(&self.filter_text[self.span.clone()]).width().max(1);
        writeln!(f, "{}", sanitize(&self.message))?;
        writeln!(f, "  {}", sanitize(&self.filter_text))?;
        write!(f, "  {}{}", " ".repeat(indent_width), "^".repeat(caret_count))
    }
}

impl std::error::Error for FilterParseError {}
