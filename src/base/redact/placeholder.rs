//! The text that replaces a credential.

use std::borrow::Cow;
use std::ops::Range;

use super::json::follows_json_key;

/// The text that replaces a credential.
///
/// A redaction that must keep the length writes it at the start of the credential, and pads it with letters, digits
/// or `*`. The recognizer treats the padding as part of the placeholder, so such a copy is displayed as its original.
pub const REDACTION_PLACEHOLDER: &str = "[hidden]";

/// Replaces each of `ranges` in `text` with [`REDACTION_PLACEHOLDER`]. The ranges must be ascending and disjoint.
///
/// A placeholder for a JSON number, array or object is quoted, so that the text remains valid JSON.
pub fn redact_ranges(text: &[u8], ranges: Vec<Range<usize>>) -> Cow<'_, [u8]> {
    if ranges.is_empty() {
        return Cow::Borrowed(text);
    }
    let mut redacted = Vec::new();
    let mut offset = 0;
    for range in ranges {
        let quote: &[u8] = if follows_json_key(text, range.start) { b"\"" } else { b"" };
        for part in [&text[offset..range.start], quote, REDACTION_PLACEHOLDER.as_bytes(), quote] {
            redacted.extend_from_slice(part);
        }
        offset = range.end;
    }
    redacted.extend_from_slice(&text[offset..]);
    Cow::Owned(redacted)
}
