//! The credentials that their own form identifies: tokens, private keys, and the passwords in URIs.
//!
//! Each function takes the range of a marker in `text`.

use std::ops::Range;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use memchr::memmem;

use super::extent::{get_window, is_quote, skip_while};
use super::prose;

const URI_SCHEME_DELIMITER: &[u8] = b"://";
/// The minimum number of bytes after the prefix of a token, and in a token that takes the position of a user name.
const MIN_TOKEN_LENGTH: usize = 16;
pub const MAX_PORT_LENGTH: usize = 5;
/// The maximum length of a PEM label, and of the user and password in a data source name.
const MAX_LABEL_LENGTH: usize = 128;

fn is_base64url_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')
}

/// Returns whether `byte` can occur in a bearer token (RFC 6750 §2.1).
fn is_token_byte(byte: u8) -> bool {
    is_base64url_byte(byte) || b".~+/=".contains(&byte)
}

fn starts_word(text: &[u8], offset: usize) -> bool {
    !text[..offset].last().is_some_and(u8::is_ascii_alphanumeric)
}

/// Returns the end of the token bytes from `start` on, without the period that ends a sentence.
fn find_token_end(text: &[u8], start: usize) -> usize {
    let end = skip_while(text, start, is_token_byte);
    end - text[start..end].iter().rev().take_while(|&&byte| byte == b'.').count()
}

/// Decodes the longest prefix of `encoded` that is Base64 in either alphabet.
pub fn decode_base64(encoded: &[u8]) -> Vec<u8> {
    const CONFIG: GeneralPurposeConfig = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent);
    static ENGINE: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::STANDARD, CONFIG);
    let to_standard = |&byte: &u8| match byte {
        b'-' | b'+' => Some(b'+'),
        b'_' | b'/' => Some(b'/'),
        _ => byte.is_ascii_alphanumeric().then_some(byte),
    };
    let mut standard: Vec<u8> = encoded.iter().map_while(to_standard).collect();
    // A last digit that stands alone does not complete a byte.
    standard.truncate(standard.len() - usize::from(standard.len() % 4 == 1));
    ENGINE.decode(standard).unwrap_or_default()
}

/// A word that starts with `{"` in Base64.
pub enum EncodedJson {
    /// A JSON Web Token, or another signed object whose parts are separated by periods.
    Token(Range<usize>),
    /// A single object, which is a credential only if it contains one.
    Object(Range<usize>),
}

pub fn delimit_encoded_json(text: &[u8], marker: &Range<usize>) -> Option<EncodedJson> {
    if !starts_word(text, marker.start) {
        return None;
    }
    let range = marker.start..find_token_end(text, marker.start);
    Some(if text[range.clone()].contains(&b'.') { EncodedJson::Token(range) } else { EncodedJson::Object(range) })
}

/// Returns the range of an HTTP bearer credential, including its scheme.
pub fn find_bearer_token(text: &[u8], marker: &Range<usize>) -> Option<Range<usize>> {
    let start = skip_while(text, marker.end, |byte| byte == b' ');
    let word = get_window(text, start, MAX_LABEL_LENGTH);
    let word = &word[..skip_while(word, 0, |byte| byte.is_ascii_alphabetic())];
    let is_prose = prose::starts_with_common_word(&text[start..])
        || [&b"token"[..], b"tokens", b"auth", b"scheme"].iter().any(|noun| word.eq_ignore_ascii_case(noun))
            && !text.get(start + word.len()).is_some_and(|&byte| byte != b'.' && is_token_byte(byte));
    let is_challenge = text[start + word.len()..].starts_with(b"=\"");
    if !starts_word(text, marker.start) || is_prose || is_challenge {
        return None;
    }
    let end =
        skip_while(text, start, |byte| byte.is_ascii_graphic() && !is_quote(byte) && !b",;)]}<\\".contains(&byte));
    (end > start && text[start] != b'[').then_some(marker.start..end)
}

/// Returns the range of the `user:password` in Base64 that follows the HTTP scheme `Basic`.
pub fn find_basic_credentials(text: &[u8], marker: &Range<usize>) -> Option<Range<usize>> {
    let range = marker.end..find_token_end(text, marker.end);
    let encoded = &text[range.clone()];
    let decoded = decode_base64(encoded);
    let is_login = decoded.contains(&b':') && std::str::from_utf8(&decoded).is_ok();
    (starts_word(text, marker.start) && (is_login || prose::looks_generated(encoded))).then_some(range)
}

/// Returns the range of the token that starts with the prefix at `marker`.
///
/// If the prefix `is_ambiguous`, the rest must contain a long word with capitals.
pub fn find_prefixed_token(text: &[u8], marker: &Range<usize>, is_ambiguous: bool) -> Option<Range<usize>> {
    let window = get_window(text, marker.end, MAX_LABEL_LENGTH);
    let rest = &window[..skip_while(window, 0, is_token_byte)];
    let mut words = rest.split(|byte| !byte.is_ascii_alphanumeric());
    let is_generated = |word: &[u8]| word.len() >= MIN_TOKEN_LENGTH && word[1..].iter().any(u8::is_ascii_uppercase);
    let is_token = rest.len() >= MIN_TOKEN_LENGTH && (!is_ambiguous || words.any(is_generated));
    (is_token && starts_word(text, marker.start)).then(|| marker.start..find_token_end(text, marker.end))
}

/// Returns the range of a password hash, whose parts are separated by `$`.
pub fn find_password_hash(text: &[u8], marker: &Range<usize>) -> Range<usize> {
    marker.start..skip_while(text, marker.end, |byte| is_token_byte(byte) || matches!(byte, b'$' | b','))
}

/// Returns the range of the value of a query parameter, if it is a generated string.
pub fn find_generated_parameter(text: &[u8], marker: &Range<usize>) -> Option<Range<usize>> {
    let is_value_byte = |byte| is_token_byte(byte) || byte == b'%';
    let window = get_window(text, marker.end, MAX_LABEL_LENGTH);
    let value = &window[..skip_while(window, 0, is_value_byte)];
    (value.len() >= MIN_TOKEN_LENGTH && prose::looks_generated(value))
        .then(|| marker.end..skip_while(text, marker.end, is_value_byte))
}

/// Returns the range of the content of a PEM block (RFC 7468), if its label is that of a secret key.
pub fn find_private_key(text: &[u8], marker: &Range<usize>) -> Option<Range<usize>> {
    const BOUNDARY: &[u8] = b"-----";
    let window = get_window(text, marker.end, MAX_LABEL_LENGTH);
    let label = &window[..memmem::find(window, BOUNDARY)?];
    let has_word = |word: &[u8]| memmem::find(label, word).is_some();
    if !has_word(b"KEY") || has_word(b"PUBLIC") {
        return None;
    }
    let start = skip_while(text, marker.end + label.len() + BOUNDARY.len(), |byte| byte.is_ascii_whitespace());
    let content = &text[start..];
    Some(start..start + content[..memmem::find(content, b"-----END").unwrap_or(content.len())].trim_ascii_end().len())
}

/// Returns the range of the password or token in the URI whose scheme ends at `marker`.
pub fn find_uri_password(text: &[u8], marker: &Range<usize>) -> Option<Range<usize>> {
    let remaining = &text[marker.end..];
    // Stopping at the next URI of a list also keeps the total search time linear.
    let is_uri_end = |offset: usize| {
        remaining[offset].is_ascii_whitespace()
            || matches!(remaining[offset..], [b'"' | b'\'', b',' | b' ' | b')' | b']' | b'}' | b'>', ..])
            || remaining[offset..].starts_with(URI_SCHEME_DELIMITER)
    };
    let uri = &remaining[..(0..remaining.len()).find(|&offset| is_uri_end(offset)).unwrap_or(remaining.len())];
    let user_length = skip_while(uri, 0, |byte| !matches!(byte, b':' | b'/' | b'['));
    let is_token = |user: &[u8]| user.len() > MIN_TOKEN_LENGTH && prose::looks_generated(user) && !user.contains(&b'.');
    if uri.get(user_length) != Some(&b':') {
        let user = &uri[..memchr::memchr(b'@', &uri[..user_length])?];
        return is_token(user).then(|| marker.end..marker.end + user.len());
    }
    // Passwords often contain an unescaped `@` or `/`, so the last `@` ends the password. Without one, the URI may
    // have been shortened within its password, as Celery shortens the arguments of a task.
    let after_user = &uri[user_length + 1..];
    let length = memchr::memrchr(b'@', after_user).or_else(|| after_user.strip_suffix(b"...").map(<[u8]>::len))?;
    // In `host:port/path`, an `@` belongs to the path.
    let digit_count = skip_while(after_user, 0, |byte| byte.is_ascii_digit());
    let is_port = (1..=MAX_PORT_LENGTH).contains(&digit_count) && after_user.get(digit_count) == Some(&b'/');
    let start = marker.end + user_length + 1;
    // Some services take a token as the user, with a constant or empty password.
    let has_token_user = is_token(&uri[..user_length]) && matches!(&after_user[..length], b"" | b"x-oauth-basic");
    (!is_port).then(|| if has_token_user { marker.end..start - 1 } else { start..start + length })
}

/// Returns the range of the password in the `user/password@database` that follows `marker`.
pub fn find_oracle_password(text: &[u8], marker: &Range<usize>) -> Option<Range<usize>> {
    let window = get_window(text, marker.end, MAX_LABEL_LENGTH);
    let login = &window[..skip_while(window, 0, |byte| byte != b'@' && !byte.is_ascii_whitespace())];
    Some(marker.end + memchr::memchr(b'/', login)? + 1..marker.end + login.len())
}

/// Returns the range of the password in `user:password@host`, where `marker` is in the part after the password.
pub fn find_data_source_password(text: &[u8], marker: &Range<usize>) -> Option<Range<usize>> {
    let preceding = text[..marker.start].iter().rev().take(MAX_LABEL_LENGTH);
    let start = marker.start - preceding.take_while(|&&byte| !byte.is_ascii_whitespace() && byte != b'"').count();
    let login = &text[start..][..memchr::memrchr(b'@', &text[start..=marker.start])?];
    let password_start = start + memchr::memchr(b':', login)? + 1;
    memmem::find(login, URI_SCHEME_DELIMITER).is_none().then(|| password_start..start + login.len())
}
