//! Applies the grammar of each marker in a text, and scans the texts that are escaped or encoded within it.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Range;

use super::escapes::{EscapeSyntax, UnescapedText};
use super::extent::{Nesting, skip_while};
use super::markers::{Marker, MarkerKind, any_marker, may_contain_secrets};
use super::named_values::NameContext;
use super::names::find_sensitive_name;
use super::tokens::{self, EncodedJson};
use super::{binary, commands, json, markup, tables};

/// The maximum number of levels of escaping and encoding that are removed. A text that has more is one credential.
const MAX_ENCODING_DEPTH: usize = 8;
/// A continuation that completes any token, generated string or password of a URI that a prefix ends in.
const CREDENTIAL_CONTINUATION: &[u8] = b"Zz9Zz9Zz9Zz9Zz9Zz9Zz.9@h";

/// Returns the ascending, disjoint byte ranges of the credentials in `text`.
///
/// Binary data that contains a sensitive name is one credential, because the extent of its value is unknown.
pub fn find_secrets(text: &[u8]) -> Vec<Range<usize>> {
    find_secrets_in_part(text, true)
}

/// Returns the credentials in `text` as [`find_secrets`] does. Unless it `is_complete`, that includes one that only the
/// bytes after it could identify, such as the start of a password in a URI.
pub fn find_secrets_in_part(text: &[u8], is_complete: bool) -> Vec<Range<usize>> {
    let mut secrets = Vec::new();
    if !may_contain_secrets(text) {
        return secrets;
    }
    if binary::is_binary(text) && binary::contains_sensitive_name(text) {
        secrets.push(0..text.len());
    } else if has_relevant_marker(text) {
        let scanned: Cow<'_, [u8]> =
            if is_complete { text.into() } else { [text, CREDENTIAL_CONTINUATION].concat().into() };
        scan_document(&scanned, json::is_json(text), 0, &mut secrets);
    }
    merge_ranges(secrets, text.len())
}

/// Clips `ranges` to `length`, sorts them, and joins those that overlap or touch.
fn merge_ranges(mut ranges: Vec<Range<usize>>, length: usize) -> Vec<Range<usize>> {
    ranges.retain_mut(|range| {
        range.end = range.end.min(length);
        range.start < range.end
    });
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|later, earlier| {
        let is_joined = later.start <= earlier.end;
        if is_joined {
            earlier.end = earlier.end.max(later.end);
        }
        is_joined
    });
    ranges
}

/// Returns whether `text` has a marker other than in a harmless name, such as `author` or `routing_key`.
fn has_relevant_marker(text: &[u8]) -> bool {
    any_marker(text, |marker| {
        // An escape can be part of a name, as in `api%5Fkey`.
        let preceding = &text[marker.range.start.saturating_sub(b"%5F".len())..marker.range.start];
        let follows_escape = || preceding.iter().any(|byte| matches!(byte, b'%' | b'\\'));
        marker.kind != MarkerKind::Name || find_sensitive_name(text, &marker.range).is_some() || follows_escape()
    })
}

/// Appends the credentials in `text` to `secrets`. `depth` is the number of encodings that were removed from it.
fn scan_text(text: &[u8], depth: usize, secrets: &mut Vec<Range<usize>>) {
    if !has_relevant_marker(text) {
        return;
    }
    if depth > MAX_ENCODING_DEPTH {
        secrets.push(0..text.len());
    } else {
        scan_document(text, json::is_json(text), depth, secrets);
    }
}

fn scan_document(text: &[u8], is_json: bool, depth: usize, secrets: &mut Vec<Range<usize>>) {
    if is_json {
        json::find_json_secrets(text, secrets, |content, secrets| {
            let first_index = secrets.len();
            let string = &text[content.clone()];
            if !scan_unescaped(string, EscapeSyntax::Backslash, depth, secrets) {
                scan_text(string, depth + 1, secrets);
            }
            for range in &mut secrets[first_index..] {
                *range = content.start + range.start..content.start + range.end;
            }
        });
    }
    let mut scanner = Scanner::new(text, depth, secrets);
    any_marker(text, |marker| {
        // In JSON, only a command line that is an array extends over several strings.
        let is_option = matches!(marker.kind, MarkerKind::PasswordOption | MarkerKind::UserOption);
        if !is_json || (is_option && text[marker.range.start] == b'"') {
            scanner.apply_marker(&marker);
        }
        false
    });
    if !is_json {
        tables::find_column_secrets(text, secrets);
        scan_unescaped(text, EscapeSyntax::Any, depth, secrets);
    }
}

/// Scans `text` without its outermost escapes. Returns `false` if it has none.
fn scan_unescaped(text: &[u8], syntax: EscapeSyntax, depth: usize, secrets: &mut Vec<Range<usize>>) -> bool {
    let Some(unescaped) = UnescapedText::from_escaped(text, syntax) else { return false };
    let first_index = secrets.len();
    scan_text(&unescaped.bytes, depth + 1, secrets);
    for range in &mut secrets[first_index..] {
        *range = unescaped.to_original_range(range.clone());
    }
    true
}

/// The state of one pass over the markers of a text.
struct Scanner<'a> {
    text: &'a [u8],
    depth: usize,
    secrets: &'a mut Vec<Range<usize>>,
    /// For each kind of marker, the offset up to which its grammar has consumed the text. Skipping earlier markers
    /// keeps the time linear. The kinds are independent, because a token can extend past the value that it starts in.
    consumed_offsets: [usize; MarkerKind::Hint as usize + 1],
    /// The nesting at `nesting_offset`.
    nesting: Nesting,
    nesting_offset: usize,
    /// The offset of the last `</`.
    last_end_tag: OnceCell<Option<usize>>,
}

impl<'a> Scanner<'a> {
    fn new(text: &'a [u8], depth: usize, secrets: &'a mut Vec<Range<usize>>) -> Self {
        Self {
            text,
            depth,
            secrets,
            consumed_offsets: Default::default(),
            nesting: Nesting::default(),
            nesting_offset: 0,
            last_end_tag: OnceCell::new(),
        }
    }

    fn get_nesting(&mut self, offset: usize) -> Nesting {
        self.nesting.advance_over(self.text.get(self.nesting_offset..offset).unwrap_or_default());
        self.nesting_offset = self.nesting_offset.max(offset);
        self.nesting
    }

    fn mark_consumed(&mut self, kind: MarkerKind, end: usize) {
        let consumed_offset = &mut self.consumed_offsets[kind as usize];
        *consumed_offset = end.max(*consumed_offset);
    }

    fn apply_marker(&mut self, marker: &Marker) {
        let Marker { kind, ref range } = *marker;
        if range.end <= self.consumed_offsets[kind as usize] {
            return;
        }
        let text = self.text;
        let secret = match kind {
            MarkerKind::Name => self.find_named_value(range),
            MarkerKind::UriScheme => tokens::find_uri_password(text, range),
            MarkerKind::DataSourceAddress => tokens::find_data_source_password(text, range),
            MarkerKind::OracleLogin => tokens::find_oracle_password(text, range),
            MarkerKind::QueryParameter => tokens::find_generated_parameter(text, range),
            MarkerKind::Base64Json => self.find_encoded_secret(range),
            MarkerKind::Bearer => tokens::find_bearer_token(text, range),
            MarkerKind::Basic => tokens::find_basic_credentials(text, range),
            MarkerKind::PemHeader => tokens::find_private_key(text, range),
            MarkerKind::TokenPrefix => tokens::find_prefixed_token(text, range, false),
            MarkerKind::AmbiguousTokenPrefix => tokens::find_prefixed_token(text, range, true),
            MarkerKind::HashPrefix => Some(tokens::find_password_hash(text, range)),
            MarkerKind::PasswordOption => commands::find_password_argument(text, range, self.get_nesting(range.start)),
            MarkerKind::UserOption => commands::find_login_password(text, range, self.get_nesting(range.start)),
            MarkerKind::PasswordClause => {
                Some(commands::delimit_argument(text, range.end, self.get_nesting(range.start)))
            }
            MarkerKind::UserCommand => commands::find_second_argument(text, range, self.get_nesting(range.start)),
            MarkerKind::Placeholder => {
                Some(range.start..skip_while(text, range.end, |byte| byte.is_ascii_alphanumeric() || byte == b'*'))
            }
            MarkerKind::Hint => None,
        };
        if let Some(secret) = secret {
            self.mark_consumed(kind, secret.end);
            self.secrets.push(secret);
        }
    }

    fn find_named_value(&mut self, marker: &Range<usize>) -> Option<Range<usize>> {
        let text = self.text;
        let name = find_sensitive_name(text, marker)?;
        self.mark_consumed(MarkerKind::Name, name.range.end);
        let tag_start = markup::find_tag_start(text, &name.range);
        if let Some(tag_start) = tag_start {
            let last_end_tag = *self.last_end_tag.get_or_init(|| memchr::memmem::rfind(text, b"</"));
            let end = markup::find_element_secrets(text, tag_start, last_end_tag, self.secrets);
            self.mark_consumed(MarkerKind::Name, end);
            return None;
        }
        let value = NameContext { text, nesting: self.get_nesting(name.range.start), name }.find_value()?;
        // A bracket or a quote in a credential is not part of the syntax around it.
        self.get_nesting(value.start);
        self.nesting_offset = self.nesting_offset.max(value.end);
        Some(value)
    }

    fn find_encoded_secret(&mut self, marker: &Range<usize>) -> Option<Range<usize>> {
        match tokens::delimit_encoded_json(self.text, marker)? {
            EncodedJson::Token(range) => Some(range),
            EncodedJson::Object(range) => {
                self.mark_consumed(MarkerKind::Base64Json, range.end);
                let mut secrets = Vec::new();
                scan_text(&tokens::decode_base64(&self.text[range.clone()]), self.depth + 1, &mut secrets);
                (!secrets.is_empty()).then_some(range)
            }
        }
    }
}
