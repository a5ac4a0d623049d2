//! Finds the value that belongs to a sensitive name, in any of the ordinary syntaxes.

use std::ops::Range;

use memchr::memmem;

use super::extent::{
    Nesting, ValueSyntax, delimit_string, delimit_value, delimit_wrapped_string, find_block_end, get_window, get_word,
    is_blank, is_line_break, is_opening_bracket, is_quote, skip_brackets, skip_while,
};
use super::names::{MAX_NAME_LENGTH, NameKind, SensitiveName, is_name_byte};
use super::placeholder::REDACTION_PLACEHOLDER;
use super::{markup, prose};

/// These values only say whether a credential is set.
const LITERALS: [&[u8]; 7] = [b"null", b"nil", b"<nil>", b"none", b"undefined", b"true", b"false"];
/// A separator precedes those that are its prefix.
const SEPARATORS: [&[u8]; 7] = [b"=>", b":=", b"->", b":: ", b"=", b":", "：".as_bytes()];
/// These words can follow a sensitive word in one name, as in `password confirmation`.
const NAME_COMPLEMENTS: [&[u8]; 8] =
    [b"word", b"phrase", b"code", b"hash", b"value", b"string", b"confirmation", b"key"];
/// The HTTP authentication schemes, each of which is followed by a space and the credential.
const AUTHENTICATION_SCHEMES: [&[u8]; 7] =
    [b"basic ", b"bearer ", b"digest ", b"token ", b"negotiate ", b"ntlm ", b"apikey "];
/// A value that starts with an escaped quote is delimited after the text has been unescaped.
const ESCAPED_QUOTES: [&[u8]; 6] = [b"\\\"", b"\\'", b"\\\\\\\"", b"\\u0022", b"\\u0027", b"&quot;"];
/// The maximum number of bytes between a name and its colon in a sentence.
const MAX_PHRASE_LENGTH: usize = 40;
/// The maximum number of bytes between a column of an SQL statement and the keyword `VALUES`.
const MAX_COLUMN_LIST_LENGTH: usize = 256;
/// A name that is indented by more than this is not considered to start its line.
const MAX_INDENTATION: usize = 256;

/// A sensitive name at its position in a text.
pub struct NameContext<'a> {
    pub text: &'a [u8],
    pub name: SensitiveName,
    pub nesting: Nesting,
}

impl NameContext<'_> {
    /// Returns the range of the value of the name, if it has one.
    pub fn find_value(&self) -> Option<Range<usize>> {
        let name_end = self.skip_name_suffix();
        let value = match self.find_separator(name_end) {
            Some(separator) => self.find_assigned_value(name_end, separator),
            None => self.find_value_without_separator(name_end),
        };
        value.filter(|value| !LITERALS.iter().any(|literal| self.is_unquoted_literal(value, literal)))
    }

    fn is_unquoted_literal(&self, value: &Range<usize>, literal: &[u8]) -> bool {
        let rest = self.text[value.clone()].strip_suffix(b",").unwrap_or(&self.text[value.clone()]);
        rest.eq_ignore_ascii_case(literal) && !is_quote(self.text[value.start - 1])
    }

    fn get_name(&self) -> &[u8] {
        &self.text[self.name.range.clone()]
    }

    /// Returns the text before the name.
    fn get_prefix(&self) -> &[u8] {
        &self.text[..self.name.range.start]
    }

    fn get_previous_byte(&self) -> Option<u8> {
        self.get_prefix().last().copied()
    }

    /// Returns the column of the name, if only indentation and list markers precede it in its line.
    fn get_indentation(&self) -> Option<usize> {
        let preceding = self.get_prefix().iter().rev().take(MAX_INDENTATION);
        let indentation = preceding.take_while(|&&byte| is_blank(byte) || byte == b'-').count();
        self.get_prefix().iter().nth_back(indentation).is_none_or(|&byte| is_line_break(byte)).then_some(indentation)
    }

    /// Skips the rest of a name of several words, subscripts, and the quote or brackets that close the name.
    fn skip_name_suffix(&self) -> usize {
        let start = self.name.range.end;
        let window = get_window(self.text, start, MAX_NAME_LENGTH);
        let words_end = skip_while(window, 0, |byte| is_name_byte(byte) || b" ()/".contains(&byte));
        if matches!(window[words_end..], [b'"' | b'\'', b':' | b'=', ..]) && self.nesting.is_in_brackets() {
            return start + words_end + 1;
        }
        let mut offset = 0;
        if let [b' ', rest @ ..] = window {
            let word = &rest[..skip_while(rest, 0, is_name_byte)];
            if NAME_COMPLEMENTS.iter().any(|complement| word.eq_ignore_ascii_case(complement)) {
                offset = 1 + word.len();
            }
        }
        loop {
            offset += match window[offset..] {
                [b'"', b'>', b'>', ..] => 3,
                // These are typographic quotes in UTF-8, and the end of Markdown's emphasis.
                [0xe2, 0x80, 0x99 | 0x9d, ..] => 3,
                [b'*', b'*', ..] => 2,
                [b'"' | b'\'' | b'`' | b']', ..] => 1,
                [b'[', ref rest @ ..] => {
                    let length = skip_while(rest, 0, |byte| is_name_byte(byte) || is_quote(byte));
                    if !matches!(rest[length..], [b']', b'[' | b'=' | b' ', ..]) {
                        return start + offset;
                    }
                    length + 1
                }
                _ => return start + offset,
            };
        }
    }

    /// Returns the separator that follows a name that ends at `name_end`.
    fn find_separator(&self, name_end: usize) -> Option<Range<usize>> {
        let is_quoted = is_quote(self.text[name_end - 1]);
        let start = skip_while(self.text, name_end, |byte| is_blank(byte) || (is_quoted && is_line_break(byte)));
        let rest = &self.text[start..];
        // These continue a qualified name and a URI.
        if (rest.starts_with(b"::") && !rest.starts_with(b":: ")) || rest.starts_with(b"://") {
            return None;
        }
        SEPARATORS.iter().find(|separator| rest.starts_with(separator)).map(|separator| start..start + separator.len())
    }

    fn find_assigned_value(&self, name_end: usize, separator: Range<usize>) -> Option<Range<usize>> {
        let Self { text, nesting, .. } = *self;
        let is_in_brackets = nesting.is_in_brackets();
        let is_quoted_name = is_quote(text[name_end - 1]);
        let skips_line_breaks = is_quoted_name && is_in_brackets;
        let start = skip_while(text, markup::skip_end_tag(text, separator.end), |byte| {
            is_blank(byte) || (skips_line_breaks && is_line_break(byte))
        });
        let value = &text[start..];
        let first_byte = *value.first()?;
        if is_deferred(value) {
            return None;
        }
        let is_colon = text[separator.clone()] == *b":";
        let is_tight = start == separator.end && name_end == separator.start;
        let scheme = AUTHENTICATION_SCHEMES.iter().find(|scheme| starts_with_ignoring_case(value, scheme));
        let indentation = self.get_indentation();

        if is_line_break(first_byte) {
            let end = find_block_end(text, start, indentation.unwrap_or(0));
            let block_start = skip_while(&text[..end], start, |byte| byte.is_ascii_whitespace());
            return if end > start { Some(block_start..end) } else { self.find_next_line(start) };
        }
        if is_quote(first_byte) {
            // In `'Enter your password:'`, the quote closes the string that contains the name.
            let is_closing = is_tight && !is_quoted_name && matches!(value[1..], [] | [b',' | b')' | b']' | b'}', ..]);
            return (!is_closing || !self.is_prompt()).then(|| delimit_wrapped_string(text, start));
        }
        // Go prints a field as `Name:value`, but `TokenService.java:42` is a source location.
        let is_go_field = is_in_brackets && !(self.get_name().contains(&b'.') && is_line_number(value));
        if is_colon && scheme.is_none() && !is_go_field && is_tight && !is_quoted_name {
            return self.find_value_in_compound_name(start);
        }
        if is_colon && scheme.is_none() && self.is_sentence(value, indentation.is_some()) {
            return None;
        }
        let line_length = || skip_while(value, 0, |byte| !is_line_break(byte));
        if let Some(indentation) = indentation
            && (!is_tight || self.name.range.start > indentation || line_length() < value.len())
        {
            return Some(start..find_block_end(text, start, indentation));
        }
        let syntax = match self.get_previous_byte() {
            Some(b'?' | b'&') if is_tight => ValueSyntax::Parameter,
            Some(b'[') if is_tight && text[name_end - 1] == b']' => ValueSyntax::Parameter,
            _ if self.name.kind == NameKind::Header && has_parameters(value, !is_tight) => ValueSyntax::Header,
            _ if is_tight && self.get_name().starts_with(b"-") => ValueSyntax::Word,
            Some(b' ' | b'\t') if is_tight && !is_in_brackets && !self.get_prefix().ends_with(b"; ") => {
                ValueSyntax::Word
            }
            _ if is_tight && !is_colon => ValueSyntax::Assignment,
            _ if is_in_brackets => ValueSyntax::Field,
            _ => ValueSyntax::Phrase,
        };
        let credential_start = start + scheme.map_or(0, |scheme| scheme.len());
        Some(start..delimit_value(text, credential_start, syntax, nesting).end)
    }

    /// Returns whether the name is the last of several words in a string.
    fn is_prompt(&self) -> bool {
        matches!(self.get_prefix(), [.., letter, b' '] if letter.is_ascii_alphabetic())
    }

    /// Handles `name:value` without a space, which is also the form of names such as `token:refresh`.
    fn find_value_in_compound_name(&self, start: usize) -> Option<Range<usize>> {
        let is_candidate = matches!(self.name.kind, NameKind::Password | NameKind::Token | NameKind::Header);
        let word = get_word(self.text, start);
        let is_secret = match self.name.kind {
            _ if is_opening_bracket(self.text[start]) => true,
            NameKind::Password => !prose::is_event_name(word),
            NameKind::Token if self.get_name().iter().any(u8::is_ascii_uppercase) => !prose::is_event_name(word),
            _ => is_candidate && prose::looks_generated(word),
        };
        is_secret.then(|| delimit_value(self.text, start, ValueSyntax::Word, self.nesting))
    }

    /// Returns whether `value`, which follows the name and a colon, is the rest of a sentence.
    fn is_sentence(&self, value: &[u8], starts_line: bool) -> bool {
        let is_in_sentence = !starts_line && !self.nesting.is_in_brackets();
        // At the start of a line, two words can also be a value in YAML.
        let has_words = prose::has_common_second_word(value) || (is_in_sentence && prose::starts_with_two_words(value));
        match self.name.kind {
            NameKind::Password => is_in_sentence && prose::starts_with_common_phrase(value),
            _ => prose::starts_with_common_word(value) || (has_words && prose::is_plain_word(self.get_name())),
        }
    }

    fn find_value_without_separator(&self, name_end: usize) -> Option<Range<usize>> {
        if self.is_label()
            && let Some(value) = self.find_labelled_value()
        {
            return Some(value);
        }
        if let Some(section) = self.find_section_content() {
            return Some(section);
        }
        if self.name.kind == NameKind::Related {
            return None;
        }
        let value = match self.text[name_end..] {
            [b',', ..] => self.find_next_element(name_end),
            [b';', ..] if self.text[name_end - 1] == b'"' => self.find_serialized_value(name_end + 1),
            [b'(' | b'[' | b'{', ..] => self.find_arguments(name_end),
            [b' ', b'[' | b'{', ..] => self.find_arguments(name_end + 1),
            [b' ' | b'\t', ..] if !is_quote(self.text[name_end - 1]) => self.find_next_word(name_end),
            [b'\n', ..] if self.get_name().starts_with(b"--") => self.find_next_line(name_end),
            // The text protocol of pickle has a line with a reference number between a key and its value.
            [b'\n', b'p', b'0'..=b'9', ..] => Some(name_end + 1..self.text.len()),
            _ => None,
        };
        value.or_else(|| self.find_value_after_phrase()).or_else(|| self.find_inserted_values())
    }

    /// Returns the line after the line break at `offset`, if it is a single word.
    fn find_next_line(&self, offset: usize) -> Option<Range<usize>> {
        let start = offset + if self.text[offset..].starts_with(b"\r\n") { 2 } else { 1 };
        let word = get_word(self.text, start);
        let is_whole_line = self.text.get(start + word.len()).is_none_or(|&byte| is_line_break(byte));
        let is_key = word.ends_with(b":") || word.contains(&b'=') || word.starts_with(b"[");
        (is_whole_line && !is_key).then(|| start..start + word.len())
    }

    /// Handles a name that is the subject of a phrase, as in `Password for user app: value`.
    fn find_value_after_phrase(&self) -> Option<Range<usize>> {
        let window = get_window(self.text, self.name.range.end, MAX_PHRASE_LENGTH);
        let phrase_length = skip_while(window, 0, |byte| is_name_byte(byte) || b" ()@".contains(&byte));
        window[phrase_length..].strip_prefix(b": ")?;
        let start = self.name.range.end + phrase_length + b": ".len();
        let word = get_word(self.text, start);
        let is_prompt =
            self.name.kind == NameKind::Password && (window.starts_with(b" for ") || window.starts_with(b" ("));
        let is_secret = prose::looks_generated(word)
            || (is_prompt
                && !prose::starts_with_common_word(&self.text[start..])
                && !prose::starts_with_two_words(&self.text[start..]));
        is_secret.then(|| delimit_value(self.text, start, ValueSyntax::Word, self.nesting))
    }

    /// Handles a column of an SQL `INSERT`. All values of the statement are hidden.
    fn find_inserted_values(&self) -> Option<Range<usize>> {
        const KEYWORD: &[u8] = b"values";
        let window = get_window(self.text, self.name.range.end, MAX_COLUMN_LIST_LENGTH);
        let list_end = skip_while(window, 0, |byte| is_name_byte(byte) || is_quote(byte) || b" ,".contains(&byte));
        let keyword_start = skip_while(window, list_end, |byte| byte == b')' || byte.is_ascii_whitespace());
        let is_statement =
            window[list_end..].starts_with(b")") && starts_with_ignoring_case(&window[keyword_start..], KEYWORD);
        is_statement.then(|| {
            let start = skip_while(self.text, self.name.range.end + keyword_start + KEYWORD.len(), |byte| {
                byte.is_ascii_whitespace()
            });
            delimit_value(self.text, start, ValueSyntax::Header, Nesting::default())
        })
    }

    /// Returns whether the name is itself a value, as in `name="password"` and `<key>password</key>`.
    fn is_label(&self) -> bool {
        let mut preceding = self.get_prefix().iter().rev().take(MAX_NAME_LENGTH);
        matches!(preceding.find(|&&byte| !is_blank(byte) && !is_quote(byte)), Some(b'=' | b':' | b'>'))
    }

    /// Handles a name that is the value of one field, and whose own value is the field `value` after it.
    fn find_labelled_value(&self) -> Option<Range<usize>> {
        let name_end = self.name.range.end;
        if let Some(content) = markup::find_labelled_content(self.text, name_end) {
            return Some(content);
        }
        let window = get_window(self.text, name_end, MAX_NAME_LENGTH).to_ascii_lowercase();
        let record_length = skip_while(&window, 0, |byte| !b"})>".contains(&byte));
        let Some(distance) = memmem::find(&window[..record_length], b"value") else {
            let is_attribute = self.get_prefix().ends_with(b"=\"");
            return markup::find_preceding_value_attribute(self.text, self.name.range.start).filter(|_| is_attribute);
        };
        let start = name_end + distance;
        let name = SensitiveName { range: start..start + b"value".len(), kind: NameKind::Password };
        let context = Self { name, ..*self };
        let name_end = context.skip_name_suffix();
        context.find_assigned_value(name_end, context.find_separator(name_end)?)
    }

    /// Handles the header of an INI or TOML section, all of whose lines are secret.
    fn find_section_content(&self) -> Option<Range<usize>> {
        let is_line_start = matches!(self.get_prefix(), [b'['] | [.., b'\n', b'[']);
        let rest = self.text[self.name.range.end..].strip_prefix(b"]").filter(|_| is_line_start)?;
        let line_break_length = skip_while(rest, 0, is_line_break);
        let start = self.name.range.end + 1 + line_break_length;
        (line_break_length > 0).then(|| {
            let length = memmem::find(&self.text[start - 1..], b"\n[").unwrap_or(self.text.len() - start);
            start..start + self.text[start..start + length].trim_ascii_end().len()
        })
    }

    /// Handles a name in a list, a tuple or a call, as in `("password", "value")` and `{password,<<"value">>}`.
    fn find_next_element(&self, comma_offset: usize) -> Option<Range<usize>> {
        let Self { text, nesting, .. } = *self;
        let prefix = self.get_prefix();
        let is_erlang_tuple = prefix.ends_with(b"{") || prefix.ends_with(b"{<<\"");
        let is_quoted = is_quote(text[comma_offset - 1]) && self.get_previous_byte().is_some_and(is_quote);
        let start = skip_while(text, comma_offset + 1, |byte| byte.is_ascii_whitespace());
        let value = &text[start..];
        if is_erlang_tuple {
            let has_string = get_window(value, 0, MAX_NAME_LENGTH)
                .iter()
                .take_while(|&&byte| byte != b'}')
                .any(|&byte| is_quote(byte));
            return has_string.then(|| delimit_value(text, start, ValueSyntax::Header, nesting));
        }
        // .NET prints a pair of a dictionary as `[name, value]`.
        if prefix.ends_with(b"[") && start > comma_offset + 1 {
            return Some(delimit_value(text, start, ValueSyntax::Header, nesting));
        }
        // A qualified name is that of a function or an event.
        if !is_quoted || !nesting.is_in_brackets() || self.is_label() || self.get_name().contains(&b'.') {
            return None;
        }
        match *value {
            [b'"' | b'\'', b'-', _, b'"' | b'\'', ..] => None,
            [b'"' | b'\'', ..] => Some(delimit_string(text, start).content),
            [b'b', b'"' | b'\'', ..] => Some(delimit_string(text, start + 1).content),
            [b'(' | b'[' | b'{', ..] => Some(start..skip_brackets(text, start)),
            _ => None,
        }
    }

    /// Handles PHP's `serialize`, in which the value at `start` has a type and a length, as in `s:5:"value";`.
    fn find_serialized_value(&self, start: usize) -> Option<Range<usize>> {
        let text = self.text;
        let [type_code @ (b's' | b'i' | b'a' | b'O'), b':', ..] = text[start..] else { return None };
        let number = start + 2..skip_while(text, start + 2, |byte| byte.is_ascii_digit());
        let content_start = text.len().min(number.end + b":\"".len());
        Some(match type_code {
            b'i' => number,
            b's' => {
                let length: usize = std::str::from_utf8(&text[number]).ok()?.parse().ok()?;
                content_start..content_start.saturating_add(length).min(text.len())
            }
            _ => {
                let brace_offset = skip_while(text, number.end, |byte| byte != b'{');
                start..if brace_offset < text.len() { skip_brackets(text, brace_offset) } else { brace_offset }
            }
        })
    }

    /// Handles a call or a constructor, as in `setPassword("value")` and `Credentials{key=value}`.
    fn find_arguments(&self, bracket_offset: usize) -> Option<Range<usize>> {
        let arguments = get_window(self.text, bracket_offset + 1, MAX_NAME_LENGTH);
        let after_name = &arguments[skip_while(arguments, 0, is_name_byte)..];
        let is_stack_frame = arguments.contains(&b'.') && matches!(after_name, [b':', b'0'..=b'9', ..]);
        if is_stack_frame || arguments.starts_with(b"s)") || prose::starts_with_common_word(arguments) {
            return None;
        }
        let end = skip_brackets(self.text, bracket_offset);
        let is_closed = b")]}".contains(&self.text[end - 1]);
        Some(bracket_offset + 1..(end - usize::from(is_closed)).max(bracket_offset + 1))
    }

    /// Handles an option of a command line, a directive such as `requirepass value`, and a sentence.
    fn find_next_word(&self, name_end: usize) -> Option<Range<usize>> {
        const MIN_QUOTED_LENGTH: usize = 4;
        let text = self.text;
        let mut start = skip_while(text, name_end, is_blank);
        let is_option = self.get_name().starts_with(b"-") && !self.get_name().starts_with(b"--no-");
        let verb = [&b"is: "[..], b"is ", b"was ", b"to "].into_iter().find(|verb| text[start..].starts_with(verb));
        start += verb.map_or(0, <[u8]>::len);
        let value = &text[start..];
        let word = get_word(text, start);
        let is_password = self.name.kind == NameKind::Password;
        let is_secret = match *value {
            _ if is_deferred(value) => false,
            [b'-', b'-', ..] => false,
            [b'"' | b'\'', ..] => is_option || word.len() >= MIN_QUOTED_LENGTH || !word.is_empty() && is_password,
            _ if is_option && verb.is_none() => true,
            _ if is_password && (verb.is_some_and(|verb| verb.starts_with(b"is")) || self.is_directive()) => {
                !prose::starts_with_common_word(value)
            }
            _ if self.name.kind == NameKind::Collection && prose::is_plain_word(self.get_name()) => false,
            _ => prose::looks_generated(word) && !word.contains(&b'='),
        };
        is_secret.then(|| delimit_value(text, start, ValueSyntax::Word, self.nesting))
    }

    /// Returns whether the name is a keyword of a configuration file such as `redis.conf` or `.netrc`, or follows `with`.
    fn is_directive(&self) -> bool {
        let prefix = self.get_prefix();
        let recent_text = &prefix[prefix.len().saturating_sub(MAX_NAME_LENGTH)..];
        let mut previous_words = recent_text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).rev();
        let rest = get_window(self.text, self.name.range.end, MAX_NAME_LENGTH);
        let rest_of_line = rest[..skip_while(rest, 0, |byte| !is_line_break(byte))].trim_ascii();
        let is_line_of_file = self.get_indentation().is_some_and(|indentation| prefix.len() > indentation)
            || (prefix.is_empty() && !prose::is_plain_word(self.get_name()))
            || (self.get_name().contains(&b'_') && !self.get_name().iter().any(u8::is_ascii_lowercase))
            || (prefix.is_empty() && rest.starts_with(b"\t"))
            || self.get_name() == b"requirepass";
        prefix.ends_with(b" with ")
            || previous_words.nth(1) == Some(b"login")
            || (is_line_of_file && !rest_of_line.contains(&b' '))
    }
}

/// Returns whether `value` is left to another pass: it is already redacted, or its quotes are escaped.
fn is_deferred(value: &[u8]) -> bool {
    value.starts_with(REDACTION_PLACEHOLDER.as_bytes()) || ESCAPED_QUOTES.iter().any(|quote| value.starts_with(quote))
}

fn is_line_number(value: &[u8]) -> bool {
    let digit_count = skip_while(get_window(value, 0, MAX_NAME_LENGTH), 0, |byte| byte.is_ascii_digit());
    digit_count > 0 && value.get(digit_count) == Some(&b')')
}

/// Returns whether the `value` of an HTTP header starts with `name=`, directly or, if it `may_have_scheme`, after one.
fn has_parameters(value: &[u8], may_have_scheme: bool) -> bool {
    let window = get_window(value, 0, MAX_NAME_LENGTH);
    window.get(skip_while(window, 0, |byte| is_name_byte(byte) || (may_have_scheme && byte == b' '))) == Some(&b'=')
}

fn starts_with_ignoring_case(text: &[u8], prefix: &[u8]) -> bool {
    get_window(text, 0, prefix.len()).eq_ignore_ascii_case(prefix)
}
