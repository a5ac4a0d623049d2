//! The recognizer of credentials in text from the wire. Every output that displays such text uses this module.
//!
//! One pass finds the [`markers`], short strings without which a text has no credential. Nearly all text has none. At
//! each marker, [`scanner`] applies the grammar of that marker's kind: a sensitive name followed by its value
//! ([`named_values`]), or a credential that identifies itself ([`tokens`], [`commands`]). Escaped text is decoded and
//! scanned again. The time is linear in the length of the text.

mod binary;
mod commands;
mod erlang;
mod escapes;
mod extent;
mod json;
mod markers;
mod markup;
mod named_values;
mod names;
mod placeholder;
mod prose;
mod scanner;
mod tables;
#[cfg(test)]
mod tests;
mod tokens;

use std::borrow::Cow;

pub use binary::is_binary;
pub use erlang::find_erlang_binaries;
pub use json::follows_json_key;
pub use markers::may_contain_secrets;
pub use names::{is_sensitive_name, labels_next_value};
pub use placeholder::{REDACTION_PLACEHOLDER, redact_ranges};
pub use scanner::{find_secrets, find_secrets_in_part};

/// Returns `text` with each credential replaced by [`REDACTION_PLACEHOLDER`].
#[inline]
pub fn redact_secrets(text: &[u8]) -> Cow<'_, [u8]> {
    if may_contain_secrets(text) { redact_ranges(text, find_secrets(text)) } else { Cow::Borrowed(text) }
}
