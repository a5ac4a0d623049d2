//! Finds where a value ends.
//!
//! Where the syntax is ambiguous, the longer extent is chosen: a quote or a bracket that is never closed extends to
//! the end of the text. Each function reads at most a bounded number of bytes past the offset that it returns.

use std::ops::Range;

use super::names::{MAX_NAME_LENGTH, is_name_byte};
use super::prose;

/// The maximum number of delimiters and spaces between a value and the next name.
const MAX_DELIMITER_LENGTH: usize = 4;

pub fn is_quote(byte: u8) -> bool {
    matches!(byte, b'"' | b'\'' | b'`')
}

pub fn is_opening_bracket(byte: u8) -> bool {
    matches!(byte, b'(' | b'[' | b'{')
}

pub fn is_closing_bracket(byte: u8) -> bool {
    matches!(byte, b')' | b']' | b'}')
}

pub fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

pub fn is_line_break(byte: u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

/// Returns the offset of the first byte from `start` on that does not satisfy `predicate`.
pub fn skip_while(text: &[u8], start: usize, predicate: impl Fn(u8) -> bool) -> usize {
    start + text[start..].iter().take_while(|&&byte| predicate(byte)).count()
}

/// Returns at most `max_length` bytes of `text` from `start` on.
pub fn get_window(text: &[u8], start: usize, max_length: usize) -> &[u8] {
    &text[start..text.len().min(start + max_length)]
}

/// Returns a bounded prefix of the word at `start`, without its quotes.
pub fn get_word(text: &[u8], start: usize) -> &[u8] {
    let window = get_window(text, start, MAX_NAME_LENGTH);
    let word = &window[skip_while(window, 0, is_quote)..];
    &word[..skip_while(word, 0, |byte| !byte.is_ascii_whitespace() && !is_quote(byte))]
}

/// A string in quotes.
pub struct QuotedString {
    pub content: Range<usize>,
    /// The offset after the closing quote.
    pub end: usize,
}

/// Delimits the string whose opening quote is at `start`.
pub fn delimit_string(text: &[u8], start: usize) -> QuotedString {
    let quote = text[start];
    let triple_quote = [quote; 3];
    let delimiter = if text[start..].starts_with(&triple_quote) { &triple_quote[..] } else { &triple_quote[..1] };
    let content_start = start + delimiter.len();
    let mut offset = content_start;
    while offset < text.len() {
        if text[offset] == b'\\' {
            offset += 2;
            continue;
        }
        let Some(rest) = text[offset..].strip_prefix(delimiter) else {
            offset += 1;
            continue;
        };
        // SQL and YAML double a quote, a shell writes `'\''`, and many debug formats do not escape a quote at all.
        match rest {
            [next, ..] if *next == quote => offset += 2,
            [b'\\', b'\'', b'\'', ..] => offset += 4,
            [next, ..] if !ends_value(*next) => offset += 1,
            _ => return QuotedString { content: content_start..offset, end: offset + delimiter.len() },
        }
    }
    QuotedString { content: content_start..text.len(), end: text.len() }
}

/// Returns the content of the string at `start`, and of those that continue it on the following lines. Python's
/// `pprint` wraps a long string in that way, and other printers add a `+`.
pub fn delimit_wrapped_string(text: &[u8], start: usize) -> Range<usize> {
    let mut string = delimit_string(text, start);
    let content_start = string.content.start;
    loop {
        let next_start = skip_while(text, string.end, |byte| byte.is_ascii_whitespace() || byte == b'+');
        let is_continued = text.get(next_start) == Some(&text[start])
            && text[string.end..next_start].contains(&b'\n')
            && !starts_next_field(&text[next_start - 1..]);
        if !is_continued {
            return content_start..string.content.end;
        }
        string = delimit_string(text, next_start);
    }
}

/// Returns whether `byte` can follow a closing quote or bracket.
fn ends_value(byte: u8) -> bool {
    byte.is_ascii_whitespace() || is_closing_bracket(byte) || is_quote(byte) || b",;:.&=<>/\\".contains(&byte)
}

/// Returns the offset after the bracket that closes the one at `start`.
pub fn skip_brackets(text: &[u8], start: usize) -> usize {
    let opening = text[start];
    let closing = match opening {
        b'(' => b')',
        b'[' => b']',
        b'{' => b'}',
        _ => b'>',
    };
    let mut depth = 0_usize;
    let mut offset = start;
    while let Some(&byte) = text.get(offset) {
        let is_arrow = byte == b'>' && text[..offset].ends_with(b"=");
        offset = if is_quote(byte) { delimit_string(text, offset).end } else { offset + 1 };
        depth = depth + usize::from(byte == opening) - usize::from(byte == closing && !is_arrow);
        if depth == 0 {
            break;
        }
    }
    offset
}

/// The syntax around a value that has no quotes of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ValueSyntax {
    /// A parameter of a URL or a form, which ends at `&` or a space.
    Parameter,
    /// A word of a command line or a log line.
    Word,
    /// A value after `name=`, which may contain spaces. The next `name=` ends it.
    Assignment,
    /// A field of a debug format, which may also contain `&` and `;`.
    Field,
    /// A field in a sentence, which also ends before a common word.
    Phrase,
    /// The value of an HTTP header, which may contain fields.
    Header,
}

/// What the text before a name has opened.
#[derive(Clone, Copy, Default)]
pub struct Nesting {
    bracket_depth: usize,
    has_quote: bool,
}

impl Nesting {
    /// Accounts for `bytes`, which follow those that were passed before.
    pub fn advance_over(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.bracket_depth += usize::from(is_opening_bracket(byte));
            self.bracket_depth = self.bracket_depth.saturating_sub(is_closing_bracket(byte).into());
            self.has_quote |= is_quote(byte);
        }
    }

    /// Also accounts for a quote directly before the value, if `has_quote`.
    pub fn with_quote(self, has_quote: bool) -> Self {
        Self { has_quote: self.has_quote || has_quote, ..self }
    }

    pub fn is_in_brackets(self) -> bool {
        self.bracket_depth > 0
    }
}

/// Returns the range of the value at `start`. It excludes the quotes of a quoted value.
pub fn delimit_value(text: &[u8], start: usize, syntax: ValueSyntax, nesting: Nesting) -> Range<usize> {
    let mut offset = match text[start..] {
        [quote, ..] if is_quote(quote) => return delimit_string(text, start).content,
        // These prefixes are those of string literals in Python, C#, SQL and shells.
        [b'b' | b'u' | b'r' | b'f' | b'N' | b'@' | b'$', b'"' | b'\'', ..] => delimit_string(text, start + 1).end,
        [b'<', ..] => skip_brackets(text, start),
        [b'#', b'<', ..] => skip_brackets(text, start + 1),
        _ => start,
    };
    while let Some(&byte) = text.get(offset) {
        let is_last = text.get(offset + 1).is_none_or(|&next| ends_value(next));
        let is_end = match byte {
            b'\r' | b'\n' => true,
            b'"' | b'\'' | b'`' => is_last && nesting.has_quote,
            b')' | b']' | b'}' => is_last && nesting.is_in_brackets() && offset > start,
            b'<' => text.get(offset + 1) == Some(&b'/') && offset > start,
            b' ' | b'\t' | b',' | b';' | b'&' => is_delimiter(text, offset, syntax),
            _ => false,
        };
        offset = match byte {
            _ if is_end => break,
            // A decoded parameter can contain an unmatched quote or bracket.
            _ if syntax == ValueSyntax::Parameter && offset > start => offset + 1,
            b'"' | b'\'' if !is_last => delimit_string(text, offset).end,
            b'(' | b'[' | b'{' => skip_brackets(text, offset),
            _ => offset + 1,
        };
    }
    start..start + text[start..offset].trim_ascii_end().len()
}

/// Returns whether the space or punctuation at `offset` ends a value in `syntax`.
fn is_delimiter(text: &[u8], offset: usize, syntax: ValueSyntax) -> bool {
    use ValueSyntax::*;
    match (syntax, text[offset]) {
        (Parameter | Word, b' ' | b'\t') | (Parameter, b'&') => true,
        (Header, _) | (Field | Phrase, b'&') => false,
        (Phrase, b' ') if prose::starts_with_common_word(&text[offset + 1..]) => true,
        _ => starts_next_field(&text[offset..]),
    }
}

/// Returns whether `text` starts with delimiters, and then an option or a name with its separator.
fn starts_next_field(text: &[u8]) -> bool {
    let window = get_window(text, 0, MAX_NAME_LENGTH);
    let delimiters = get_window(window, 0, MAX_DELIMITER_LENGTH);
    let field_start = skip_while(delimiters, 1, is_blank);
    let is_spaced = window[field_start - 1].is_ascii_whitespace();
    let name_start = match window[field_start..] {
        [b'-', b'-', ..] => return is_spaced,
        [b'"' | b'\'' | b'@' | b':', ..] => field_start + 1,
        _ => field_start,
    };
    if !window.get(name_start).is_some_and(|&byte| byte.is_ascii_alphabetic() || byte == b'_') {
        return false;
    }
    // The names of a connection string can contain spaces, as `User Id` does, and those of a form subscripts.
    let is_in_name = |byte| is_name_byte(byte) || matches!((text[0], byte), (b';', b' ') | (b'&', b'[' | b']' | b'%'));
    let name_end = skip_while(window, name_start, is_in_name);
    match window[name_end..] {
        [b'=', next, ..] => !matches!(next, b'=' | b',' | b' ') && !is_closing_bracket(next) && !is_line_break(next),
        [b'"' | b'\'', b':' | b'=', ..] | [b'"' | b'\'', b' ', b':' | b'=', ..] => true,
        [b':', next, ..] => is_spaced && next != b'/',
        [b' ', b'=' | b':', ..] | [b' ', b'-', b'>', ..] => is_spaced,
        _ => false,
    }
}

/// Returns the end of the value at `start` in a format of lines, such as YAML or INI. The value includes the following
/// lines that are indented by more than `indentation`, continue a line that ends with `\`, or are its list items.
pub fn find_block_end(text: &[u8], start: usize, indentation: usize) -> usize {
    let is_bracketed = text.get(start).copied().is_some_and(is_opening_bracket);
    let find_line_end = |offset| skip_while(text, offset, |byte| !is_line_break(byte));
    let mut end = find_line_end(if is_bracketed { skip_brackets(text, start) } else { start });
    let is_first_line_empty = end == start;
    loop {
        let content_start = skip_while(text, end, |byte| byte.is_ascii_whitespace());
        let line_indentation = text[end..content_start].iter().rev().take_while(|&&byte| is_blank(byte)).count();
        let is_list_item = is_first_line_empty && text[content_start..].starts_with(b"- ");
        let is_continuation = line_indentation > indentation
            || (line_indentation == indentation && is_list_item)
            || text[start..end].ends_with(b"\\");
        if content_start == text.len() || !is_continuation {
            return end;
        }
        end = find_line_end(content_start);
    }
}
