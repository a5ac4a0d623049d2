//! The sensitive columns of CSV and similar tables.

use std::ops::Range;

use super::extent::{delimit_string, get_window, is_line_break, skip_while};
use super::names::{is_name_byte, is_sensitive_name};

const DELIMITERS: [u8; 4] = *b",;\t|";
const MAX_HEADER_LENGTH: usize = 4096;

/// Appends the cells under each sensitive name to `secrets`, if the first line of `text` is the header of a table.
pub fn find_column_secrets(text: &[u8], secrets: &mut Vec<Range<usize>>) {
    let window = get_window(text, 0, MAX_HEADER_LENGTH);
    let is_header_byte =
        |byte| is_name_byte(byte) || DELIMITERS.contains(&byte) || b" \"".contains(&byte) || !byte.is_ascii();
    let header = &window[..skip_while(window, 0, is_header_byte)];
    let Some(&delimiter) = DELIMITERS.iter().find(|delimiter| header.contains(delimiter)) else { return };
    // In a sentence, a space follows each comma.
    if !text.get(header.len()).copied().is_some_and(is_line_break) || memchr::memmem::find(header, b", ").is_some() {
        return;
    }
    let is_secret_column: Vec<bool> = header.split(|&byte| byte == delimiter).map(is_sensitive_name).collect();
    let mut column_index = 0;
    let mut start = header.len() + 1;
    while start < text.len() {
        let quoted = (text[start] == b'"').then(|| delimit_string(text, start));
        let search_start = quoted.as_ref().map_or(start, |quoted| quoted.end);
        let end = skip_while(text, search_start, |byte| byte != delimiter && !is_line_break(byte));
        if is_secret_column.get(column_index) == Some(&true) {
            secrets.push(start..end);
        }
        column_index = if text.get(end) == Some(&delimiter) { column_index + 1 } else { 0 };
        start = end + 1;
    }
}
