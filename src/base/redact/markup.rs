//! The values of sensitive names in XML, and in the object descriptions of Python and Ruby that resemble its tags.

use std::ops::Range;

use memchr::memmem;

use super::extent::{delimit_string, get_window, is_line_break, skip_brackets, skip_while};
use super::names::{MAX_NAME_LENGTH, is_name_byte};

/// The number of bytes around a name that are searched for the rest of its tag or its headers.
const MAX_TAG_LENGTH: usize = 256;

/// Returns the offset of the `<` that opens a tag, if `name` is the name of that tag or its part after a namespace.
pub fn find_tag_start(text: &[u8], name: &Range<usize>) -> Option<usize> {
    let preceding = text[..name.start].iter().rev().take(MAX_NAME_LENGTH);
    let namespace_length = preceding.take_while(|&&byte| is_name_byte(byte) || byte == b':').count();
    let before_tag = text[..name.start - namespace_length].strip_suffix(b"<")?;
    let is_tag = match text[name.end..] {
        [] | [b'>' | b'/', ..] => true,
        // Ruby prints an address after the colon, and Python a value.
        [b':', next, ..] => next != b' ',
        [next, ..] => next.is_ascii_whitespace(),
    };
    // `<<` starts an Erlang binary.
    (is_tag && !before_tag.ends_with(b"<")).then_some(before_tag.len())
}

/// Appends the attribute values and the content of the element at `tag_start` to `secrets`.
///
/// `last_end_tag` is the offset of the last `</` in `text`. Returns the offset up to which `text` was searched.
pub fn find_element_secrets(
    text: &[u8],
    tag_start: usize,
    last_end_tag: Option<usize>,
    secrets: &mut Vec<Range<usize>>,
) -> usize {
    let name_end = skip_while(text, tag_start + 1, |byte| is_name_byte(byte) || byte == b':');
    let tag_end = skip_brackets(text, tag_start);
    let tag = &text[..tag_end];
    let attributes_end = tag.strip_suffix(b"/>").or_else(|| tag.strip_suffix(b">")).unwrap_or(tag).len();
    find_attribute_values(&text[..attributes_end], name_end.min(attributes_end), secrets);
    if tag.ends_with(b"/>") {
        return tag_end;
    }
    let end = if last_end_tag.is_some_and(|offset| offset >= tag_end) {
        find_end_tag(text, tag_end, &text[tag_start + 1..name_end])
    } else {
        // Without any end tag, this is truncated XML, a type as in `List<Token>`, or a metavariable.
        let is_type = text[..tag_start].last().is_some_and(u8::is_ascii_alphanumeric);
        let has_content = text.get(tag_end).is_some_and(|byte| !b" ,.)]}'\"".contains(byte));
        if has_content && !is_type { text.len() } else { tag_end }
    };
    secrets.push(tag_end..end);
    end
}

/// Appends the values of the attributes from `start` to the end of `tag`.
fn find_attribute_values(tag: &[u8], start: usize, secrets: &mut Vec<Range<usize>>) {
    let mut offset = start;
    while let Some(distance) = memchr::memchr(b'=', &tag[offset..]) {
        let value_start = skip_while(tag, offset + distance + 1, |byte| byte == b' ');
        if !matches!(tag.get(value_start), Some(b'"' | b'\'')) {
            secrets.push(value_start..tag.len());
            return;
        }
        let value = delimit_string(tag, value_start);
        secrets.push(value.content);
        offset = value.end;
    }
}

/// Returns the offset of the end tag of the element `name` whose content is at `start`, or the length of `text`.
fn find_end_tag(text: &[u8], start: usize, name: &[u8]) -> usize {
    let mut depth = 1_usize;
    for offset in memchr::memchr_iter(b'<', &text[start..]).map(|distance| start + distance) {
        let is_end_tag = text.get(offset + 1) == Some(&b'/');
        let after_name = text[offset + 1 + usize::from(is_end_tag)..].strip_prefix(name);
        if after_name.is_some_and(|rest| rest.first().is_none_or(|&byte| byte == b'>' || byte.is_ascii_whitespace())) {
            depth = if is_end_tag { depth - 1 } else { depth + 1 };
            if depth == 0 {
                return offset;
            }
        }
    }
    text.len()
}

/// Skips the end tag at `offset` if it only ends the emphasis of a label, as in `<b>Password:</b> value`.
pub fn skip_end_tag(text: &[u8], offset: usize) -> usize {
    let end_tag = [&b"</b>"[..], b"</strong>", b"</label>", b"</span>", b"**"];
    let is_emphasis = |tag: &&[u8]| text[offset..].strip_prefix(*tag).is_some_and(|rest| rest.starts_with(b" "));
    offset + end_tag.into_iter().find(is_emphasis).map_or(0, <[u8]>::len)
}

/// Returns the attribute `value` that precedes `offset` in the same tag, as in `<add value="..." key="password"/>`.
pub fn find_preceding_value_attribute(text: &[u8], offset: usize) -> Option<Range<usize>> {
    const ATTRIBUTE: &[u8] = b" value=\"";
    let window_start = offset.saturating_sub(MAX_TAG_LENGTH);
    let tag_start = window_start + memchr::memrchr(b'<', &text[window_start..offset])?;
    let distance = memmem::find(&text[tag_start..offset].to_ascii_lowercase(), ATTRIBUTE)?;
    Some(delimit_string(&text[..offset], tag_start + distance + ATTRIBUTE.len() - 1).content)
}

/// Returns the value that belongs to a sensitive name, if `text[offset..]` follows that name in one of these forms:
///
/// - `<key>password</key><string>value</string>`
/// - `<td>password</td><td>value</td>`
/// - `<entry key="password">value</entry>`
/// - `name="password"` in the headers of a part of a multipart form.
pub fn find_labelled_content(text: &[u8], offset: usize) -> Option<Range<usize>> {
    let window = get_window(text, offset, MAX_TAG_LENGTH);
    let find_end = |start: usize, delimiter: &[u8]| {
        memmem::find(&text[start..], delimiter).map_or(text.len(), |length| start + length)
    };
    if window.starts_with(b"</") {
        let label_end = memchr::memchr(b'>', window)?;
        let label = window[..label_end].to_ascii_lowercase();
        let tag_start = skip_while(window, label_end + 1, |byte| byte.is_ascii_whitespace());
        let is_same_element = window[tag_start..].get(1..).is_some_and(|tag| tag.starts_with(&window[2..label_end]));
        let is_label = is_same_element || label.ends_with(b"key") || label.ends_with(b"name");
        let has_value = matches!(window[tag_start..], [b'<', first, ..] if first != b'/');
        let tag_length = memchr::memchr(b'>', &window[tag_start..]).filter(|_| is_label && has_value)?;
        let name_end = skip_while(window, tag_start + 1, |byte| is_name_byte(byte) || byte == b':');
        let start = offset + tag_start + tag_length + 1;
        let is_empty = text[..start].ends_with(b"/>");
        return (!is_empty).then(|| start..find_end_tag(text, start, &window[tag_start + 1..name_end]));
    }
    match window {
        [b'"' | b'\'', b'>', next, ..] if *next != b'>' => Some(offset + 2..find_end(offset + 2, b"</")),
        [b'"', next, ..] if is_line_break(*next) || *next == b';' => {
            let start = offset + memmem::find(window, b"\r\n\r\n")? + 4;
            Some(start..find_end(start, b"\r\n--"))
        }
        _ => None,
    }
}
