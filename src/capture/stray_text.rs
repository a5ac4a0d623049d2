//! Finds messages that were written into a capture, because the standard error of kubectl, ssh or tcpdump was merged
//! with its standard output.

use std::io::{self, Read};

use super::file_format::has_capture_magic;

pub const MAGIC_LENGTH: usize = 4;
/// The maximum length of the text before a capture, and of a line within one.
const MAX_TEXT_LENGTH: usize = 4 << 10;
/// Shorter runs of printable bytes also occur in record headers.
const MIN_LINE_LENGTH: usize = 12;

/// Returns whether `byte` can occur in a message. Bytes of UTF-8 sequences and color codes can.
pub fn is_text_byte(byte: u8) -> bool {
    const ESCAPE: u8 = 0x1b;
    byte >= b' ' || byte.is_ascii_whitespace() || byte == ESCAPE
}

/// Reads `input` up to and including the first magic number that only text precedes. `is_other_magic` accepts magic
/// numbers besides those of captures. Returns the bytes read, and the offset of the magic number if there is one.
pub fn read_until_magic(
    input: &mut impl Read,
    is_other_magic: impl Fn(&[u8]) -> bool,
) -> io::Result<(Vec<u8>, Option<usize>)> {
    let mut bytes = Vec::new();
    for offset in 0..MAX_TEXT_LENGTH {
        // No byte is read in advance, because a pipe can block for long after its header.
        input.take((offset + MAGIC_LENGTH - bytes.len()) as u64).read_to_end(&mut bytes)?;
        let candidate = &bytes[offset..];
        if has_capture_magic(candidate) || is_other_magic(candidate) {
            return Ok((bytes, Some(offset)));
        }
        if candidate.len() < MAGIC_LENGTH || !is_text_byte(candidate[0]) {
            break;
        }
    }
    Ok((bytes, None))
}

/// The result of [`match_text_line`].
pub enum TextLine {
    /// The line has this length, including its line feed.
    Complete(usize),
    Incomplete,
    NotText,
}

/// Matches a line of ASCII text at the start of `bytes`, where a record was expected.
pub fn match_text_line(bytes: &[u8]) -> TextLine {
    let is_printable = |byte: &&u8| (b' '..=b'~').contains(*byte);
    let length = bytes.iter().take(MAX_TEXT_LENGTH).take_while(is_printable).count();
    match bytes.get(length) {
        Some(b'\n') if length >= MIN_LINE_LENGTH => TextLine::Complete(length + 1),
        None if length >= MIN_LINE_LENGTH => TextLine::Incomplete,
        _ => TextLine::NotText,
    }
}
