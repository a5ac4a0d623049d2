//! Removes one level of escaping from a text, and maps ranges of the result back to that text.

use std::ops::Range;

use super::extent::get_window;

/// This replaces every escaped character outside ASCII, none of which is part of a syntax that is recognized.
const NON_ASCII_SUBSTITUTE: u8 = b'~';
const ENTITIES: [(&[u8], u8); 5] =
    [(b"&quot;", b'"'), (b"&apos;", b'\''), (b"&lt;", b'<'), (b"&gt;", b'>'), (b"&amp;", b'&')];
/// The maximum length of a numeric character reference of XML, such as `&#x10FFFF;`.
const MAX_REFERENCE_LENGTH: usize = 10;

/// The kinds of escape that are removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EscapeSyntax {
    /// Only the backslash escapes of a string literal.
    Backslash,
    /// Also percent-encoding and XML references.
    Any,
}

/// A text without its outermost escapes.
pub struct UnescapedText {
    pub bytes: Vec<u8>,
    /// The offset after each escape, in `bytes` and in the original.
    offset_pairs: Vec<(usize, usize)>,
}

impl UnescapedText {
    /// Returns `None` if `text` has no escape.
    pub fn from_escaped(text: &[u8], syntax: EscapeSyntax) -> Option<Self> {
        let find_candidate = |rest| match syntax {
            EscapeSyntax::Backslash => memchr::memchr(b'\\', rest),
            EscapeSyntax::Any => memchr::memchr3(b'\\', b'%', b'&', rest),
        };
        let mut unescaped = Self { bytes: Vec::new(), offset_pairs: Vec::new() };
        let mut copied_length = 0;
        let mut offset = 0;
        while let Some(distance) = find_candidate(&text[offset..]) {
            offset += distance;
            let Some((byte, length)) = decode_escape(&text[offset..]) else {
                offset += 1;
                continue;
            };
            unescaped.bytes.extend_from_slice(&text[copied_length..offset]);
            unescaped.bytes.push(byte);
            offset += length;
            copied_length = offset;
            unescaped.offset_pairs.push((unescaped.bytes.len(), offset));
        }
        (copied_length > 0).then(|| {
            unescaped.bytes.extend_from_slice(&text[copied_length..]);
            unescaped
        })
    }

    /// Returns the range of the original text that `range` of [`Self::bytes`] was decoded from.
    pub fn to_original_range(&self, range: Range<usize>) -> Range<usize> {
        let to_original = |offset: usize| {
            let earlier_pairs = &self.offset_pairs[..self.offset_pairs.partition_point(|pair| pair.0 <= offset)];
            earlier_pairs.last().map_or(offset, |&(unescaped, original)| original + offset - unescaped)
        };
        to_original(range.start)..to_original(range.end)
    }
}

/// Returns the byte that the escape at the start of `text` stands for, and the length of that escape.
fn decode_escape(text: &[u8]) -> Option<(u8, usize)> {
    let decode_hex = |digits: Range<usize>| Some((parse_code(text.get(digits.clone())?, 16)?, digits.end));
    match *text {
        [b'%', ..] => decode_hex(1..3),
        [b'\\', b'u', ..] => decode_hex(2..6),
        [b'\\', b'x', ..] => decode_hex(2..4),
        [b'\\', b'n', ..] => Some((b'\n', 2)),
        [b'\\', b'r', ..] => Some((b'\r', 2)),
        [b'\\', b't', ..] => Some((b'\t', 2)),
        [b'\\', byte, ..] if byte.is_ascii_punctuation() => Some((byte, 2)),
        [b'&', b'#', ..] => {
            let length = memchr::memchr(b';', get_window(text, 0, MAX_REFERENCE_LENGTH))?;
            let digits = &text[2..length];
            let code =
                digits.strip_prefix(b"x").map_or_else(|| parse_code(digits, 10), |digits| parse_code(digits, 16));
            Some((code?, length + 1))
        }
        _ => ENTITIES.iter().find(|(entity, _)| text.starts_with(entity)).map(|&(entity, byte)| (byte, entity.len())),
    }
}

fn parse_code(digits: &[u8], radix: u32) -> Option<u8> {
    let code = u32::from_str_radix(std::str::from_utf8(digits).ok()?, radix).ok()?;
    Some(u8::try_from(code).ok().filter(u8::is_ascii).unwrap_or(NON_ASCII_SUBSTITUTE))
}
