//! The Erlang binaries in a broker's error text.
//!
//! RabbitMQ quotes the bytes of a frame that it cannot decode in this syntax, and that frame can hold a password.

use std::ops::Range;

/// Returns the range of each nonempty binary in `reply_text`, including its `<<` and `>>`.
///
/// The broker truncates a long text, so the last binary may extend to the end without a `>>`.
pub fn find_erlang_binaries(reply_text: &[u8]) -> Vec<Range<usize>> {
    let mut binaries = Vec::new();
    let mut offset = 0;
    while let Some(distance) = memchr::memmem::find(&reply_text[offset..], b"<<") {
        let start = offset + distance;
        // A binary is printed as a list of numbers or as a string.
        if matches!(reply_text.get(start + b"<<".len()), Some(b'0'..=b'9' | b'"')) {
            offset = find_binary_end(reply_text, start);
            binaries.push(start..offset);
        } else {
            offset = start + 1;
        }
    }
    binaries
}

fn find_binary_end(text: &[u8], start: usize) -> usize {
    let mut is_in_string = false;
    let mut offset = start;
    while offset < text.len() {
        match text[offset..] {
            [b'\\', ..] => offset += 1,
            [b'"', ..] => is_in_string = !is_in_string,
            [b'>', b'>', ..] if !is_in_string => return offset + b">>".len(),
            _ => {}
        }
        offset += 1;
    }
    text.len()
}
