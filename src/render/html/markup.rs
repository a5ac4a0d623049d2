//! The text limits and omission notices that bound the size of every section of the page.

use std::fmt::Display;

use maud::{Markup, html};

use crate::base::text::{format_count, join_items};

/// The maximum length of a name from the wire, in characters.
pub const MAX_NAME_CHARS: usize = 120;
/// The maximum length of a sentence that can contain text from the wire, in characters.
pub const MAX_SENTENCE_CHARS: usize = 600;

/// Formats `text` with at most `max_chars` characters, the last of which is `…` if it was truncated.
///
/// `max_chars` must be at least 1.
pub fn truncate_text(text: impl Display, max_chars: usize) -> String {
    let text = text.to_string();
    if text.chars().nth(max_chars).is_none() {
        return text;
    }
    text.chars().take(max_chars - 1).chain(['…']).collect()
}

/// Renders a notice of the entries that a section omits, or nothing if it omits none.
///
/// `omissions` holds pairs of a count and the singular noun for the entries.
pub fn render_omissions(omissions: &[(usize, &str)]) -> Markup {
    let parts: Vec<_> = omissions
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, noun)| format_count(*count, &format!("more {noun}")))
        .collect();
    html! {
        @if !parts.is_empty() {
            p.aside {
                "Not shown: " (join_items(parts, ", ")) ". Narrow the report with "
                code { "-Y" } ", or see " code { "--json" } "."
            }
        }
    }
}
