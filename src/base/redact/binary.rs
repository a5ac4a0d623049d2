//! The sensitive names in binary data, where the extent of their values is unknown.

use super::markers::{Marker, MarkerKind, any_marker};
use super::names::{classify_name, find_sensitive_name, is_name_byte};

/// A shorter name counts only if it is delimited as a string is, because it occurs by chance in binary data.
const MIN_UNDELIMITED_NAME_LENGTH: usize = 5;
/// MessagePack and CBOR store the length of a short string in these bits of the byte before it. Pickle, Protocol
/// Buffers and AMQP use the whole byte.
const LENGTH_MASK: u8 = 0x1f;
const ESCAPE: u8 = 0x1b;

/// Returns whether `bytes` contain invalid UTF-8, or a control character that is not used in text. An incomplete
/// character at the end does not count as invalid.
pub fn is_binary(bytes: &[u8]) -> bool {
    let is_control = |byte: u8| (byte < b' ') & !matches!(byte, b'\t'..=b'\r') & (byte != ESCAPE);
    // Unlike `any`, a fold has no early exit, so the compiler can vectorize it.
    let is_printable_ascii = bytes.iter().fold(true, |result, &byte| result & (byte as i8 >= b' ' as i8));
    !is_printable_ascii
        && (bytes.iter().fold(false, |result, &byte| result | is_control(byte))
            || std::str::from_utf8(bytes).is_err_and(|error| error.error_len().is_some()))
}

/// Returns whether the binary data `bytes` contain a sensitive name.
pub fn contains_sensitive_name(bytes: &[u8]) -> bool {
    any_marker(bytes, |marker| marker.kind == MarkerKind::Name && is_in_sensitive_name(bytes, &marker))
}

fn is_in_sensitive_name(bytes: &[u8], marker: &Marker) -> bool {
    if let Some(name) = find_sensitive_name(bytes, &marker.range)
        && (name.range.len() >= MIN_UNDELIMITED_NAME_LENGTH || bytes.get(name.range.end) == Some(&0))
    {
        return true;
    }
    // The byte after a name can be a letter too, so the name is delimited by the length that precedes it.
    let middle = marker.range.start + 1;
    (middle.saturating_sub(LENGTH_MASK.into()).max(1)..=middle).any(|start| {
        let end = start + usize::from(bytes[start - 1] & LENGTH_MASK);
        let name = bytes.get(start..end).filter(|_| end > middle).unwrap_or_default();
        name.iter().all(|&byte| is_name_byte(byte)) && classify_name(name).is_some()
    })
}
