//! The credentials in a JSON document, whose strings and values can be delimited exactly.

use std::ops::Range;

use serde::de::IgnoredAny;

use super::escapes::{EscapeSyntax, UnescapedText};
use super::extent::{delimit_string, skip_brackets, skip_while};
use super::names::{NameKind, classify_name, is_name_byte, is_sensitive_name};

/// The private parameters of a JSON Web Key (RFC 7518 §6).
const PRIVATE_KEY_PARAMETERS: [&[u8]; 7] = [b"d", b"p", b"q", b"dp", b"dq", b"qi", b"k"];

/// Returns whether `text` is a JSON object, array or string, or a prefix of one.
pub fn is_json(text: &[u8]) -> bool {
    matches!(text.trim_ascii_start(), [b'{' | b'[' | b'"', ..])
        && serde_json::from_slice::<IgnoredAny>(text).map_or_else(|error| error.is_eof(), |_| true)
}

/// Returns whether `offset` is outside any string, and follows a JSON key or a name in a JSON array.
pub fn follows_json_key(text: &[u8], offset: usize) -> bool {
    let before = text[..offset].trim_ascii_end();
    let string = before.strip_suffix(b":").or_else(|| before.strip_suffix(b",")).map(<[u8]>::trim_ascii_end);
    matches!(string, Some([.., last_byte, b'"']) if last_byte.is_ascii_alphanumeric() || b"_-.)]".contains(last_byte))
}

/// The members of the current object that pair a name with a value, as in `{"name": "password", "value": "..."}`.
#[derive(Default)]
struct NameValuePair {
    has_sensitive_name: bool,
    /// The offsets of the values that precede the name.
    value_offsets: Vec<usize>,
}

/// Appends the values under sensitive keys to `secrets`, and passes the content of each other string to `scan_string`.
/// [`is_json`] must hold for `text`, or for a prefix of it.
pub fn find_json_secrets(
    text: &[u8],
    secrets: &mut Vec<Range<usize>>,
    mut scan_string: impl FnMut(Range<usize>, &mut Vec<Range<usize>>),
) {
    let skip_whitespace = |offset: usize| skip_while(text, offset.min(text.len()), |byte| byte.is_ascii_whitespace());
    let is_web_key = memchr::memmem::find(text, b"\"kty\"").is_some();
    let mut pair = NameValuePair::default();
    let mut offset = 0;
    while let Some(distance) = memchr::memchr(b'"', &text[offset..]) {
        let punctuation = &text[offset..offset + distance];
        if punctuation.iter().any(|byte| matches!(byte, b'{' | b'}')) {
            pair = NameValuePair::default();
        }
        let is_member_value = punctuation.trim_ascii() == b":";
        let string = delimit_string(text, offset + distance);
        scan_string(string.content.clone(), secrets);
        offset = string.end;

        let content = &text[string.content];
        let separator_offset = skip_whitespace(offset);
        let next_offset = skip_whitespace(separator_offset + 1);
        let secret_offset = match text.get(separator_offset) {
            Some(b':') => {
                let is_value = content.windows(b"value".len()).any(|word| word.eq_ignore_ascii_case(b"value"));
                pair.value_offsets.extend(is_value.then_some(next_offset));
                let is_secret = is_sensitive_key(content) || (is_web_key && PRIVATE_KEY_PARAMETERS.contains(&content));
                is_secret.then_some(next_offset)
            }
            _ if is_member_value => {
                pair.has_sensitive_name |= is_label(content);
                None
            }
            // A qualified name in a list is that of a function or an event.
            Some(b',') => (is_label(content) && !content.contains(&b'.')).then_some(next_offset),
            _ => None,
        };
        let paired_count = if pair.has_sensitive_name { pair.value_offsets.len() } else { 0 };
        for value_offset in secret_offset.into_iter().chain(pair.value_offsets.drain(..paired_count)) {
            offset = offset.max(add_value(text, value_offset, secrets));
        }
    }
}

fn is_sensitive_key(key: &[u8]) -> bool {
    match UnescapedText::from_escaped(key, EscapeSyntax::Backslash) {
        Some(unescaped) => is_sensitive_name(&unescaped.bytes),
        None => is_sensitive_name(key),
    }
}

/// Returns whether the string `content` is the name of a credential, and not a sentence that mentions one.
fn is_label(content: &[u8]) -> bool {
    is_sensitive_name(content)
        && content.iter().all(|&byte| is_name_byte(byte) || byte == b'/')
        && classify_name(content).is_some_and(|kind| match kind {
            NameKind::Related => !content.iter().any(u8::is_ascii_lowercase),
            _ => true,
        })
}

/// Appends the value at `start` to `secrets`, unless it is a null or a boolean. Returns its end.
fn add_value(text: &[u8], start: usize, secrets: &mut Vec<Range<usize>>) -> usize {
    let end = match text.get(start) {
        None | Some(b'n' | b't' | b'f') => return start,
        Some(b'"') => {
            let string = delimit_string(text, start);
            secrets.push(string.content);
            return string.end;
        }
        Some(b'{' | b'[') => skip_brackets(text, start),
        Some(_) => skip_while(text, start, |byte| is_name_byte(byte) || byte == b'+'),
    };
    secrets.push(start..end);
    end
}
