//! Splits a filter into words, operators and quoted strings.

use std::ops::Range;

use super::error::FilterParseError;

/// The symbolic operators. Each precedes its own prefixes, so the first match is the longest.
pub const OPERATORS: [&str; 16] =
    ["==", "!=", "<=", ">=", "&&", "||", "=", "<", ">", "!", "~", "(", ")", "{", "}", ","];
/// The characters besides whitespace that end an unquoted word.
const WORD_DELIMITERS: &str = "\"'=!<>~(){},&|";

/// A word, an operator or a quoted string of a filter expression.
pub struct Token {
    /// The text without quotes and escapes. It is empty for the token that marks the end of the filter.
    pub text: String,
    pub is_quoted: bool,
    /// The byte range in the filter, including any quotes.
    pub span: Range<usize>,
}

impl Token {
    /// Returns whether the token is unquoted and equals one of `keywords`, ignoring ASCII case.
    pub fn is_one_of(&self, keywords: &[&str]) -> bool {
        !self.is_quoted && keywords.iter().any(|keyword| self.text.eq_ignore_ascii_case(keyword))
    }

    pub fn is_end(&self) -> bool {
        !self.is_quoted && self.text.is_empty()
    }
}

/// A position in a filter. Copying it allows lookahead.
#[derive(Clone, Copy)]
pub struct Lexer<'a> {
    text: &'a str,
    /// The byte offset at which the search for the next token starts.
    offset: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, offset: 0 }
    }

    /// Builds an error that points at the bytes `span` of the filter.
    pub fn build_error(&self, span: &Range<usize>, message: impl Into<String>) -> FilterParseError {
        FilterParseError { message: message.into(), span: span.clone(), filter_text: self.text.into() }
    }

    /// Consumes and returns the next token. Fails on an unterminated quoted string.
    pub fn next_token(&mut self) -> Result<Token, FilterParseError> {
        let remaining = self.text[self.offset..].trim_start();
        let start = self.text.len() - remaining.len();
        let quote = remaining.chars().next().filter(|first| matches!(first, '"' | '\''));
        let (text, length) = match quote {
            Some(quote) => parse_quoted_string(remaining, quote).ok_or_else(|| {
                self.build_error(&(start..self.text.len()), format!("this text lacks its closing {quote}"))
            })?,
            None => {
                let length = measure_unquoted_token(remaining);
                (remaining[..length].into(), length)
            }
        };
        self.offset = start + length;
        Ok(Token { text, is_quoted: quote.is_some(), span: start..self.offset })
    }

    /// Returns the next token without consuming it.
    pub fn peek_token(&self) -> Result<Token, FilterParseError> {
        let mut lookahead = *self;
        lookahead.next_token()
    }

    /// Consumes the next token if it is one of `keywords`, and returns whether it was.
    pub fn accept_keyword(&mut self, keywords: &[&str]) -> Result<bool, FilterParseError> {
        let token = self.peek_token()?;
        let is_match = token.is_one_of(keywords);
        if is_match {
            self.offset = token.span.end;
        }
        Ok(is_match)
    }

    /// Consumes the next token, and fails with `message` unless it is `keyword`.
    pub fn expect_keyword(&mut self, keyword: &str, message: &str) -> Result<(), FilterParseError> {
        let token = self.next_token()?;
        if token.is_one_of(&[keyword]) { Ok(()) } else { Err(self.build_error(&token.span, message)) }
    }
}

/// Returns the length in bytes of the operator or word at the start of `text`, which is 0 only if `text` is empty.
fn measure_unquoted_token(text: &str) -> usize {
    if let Some(operator) = OPERATORS.iter().find(|&operator| text.starts_with(operator)) {
        return operator.len();
    }
    // A single `&` or `|` is a delimiter but not an operator, and becomes a token of one byte.
    let is_delimiter = |character: char| character.is_whitespace() || WORD_DELIMITERS.contains(character);
    text.find(is_delimiter).map_or(text.len(), |offset| offset.max(1))
}

/// Parses the string at the start of `text`, which begins with `quote`. Returns its content and its length in bytes
/// including both quotes, or `None` if it is unterminated.
///
/// A backslash escapes only `quote` and itself, so that a regular expression does not need doubled backslashes.
fn parse_quoted_string(text: &str, quote: char) -> Option<(String, usize)> {
    let mut content = String::new();
    let mut characters = text.char_indices().skip(1).peekable();
    loop {
        match characters.next()? {
            (offset, character) if character == quote => return Some((content, offset + 1)),
            (_, '\\') => {
                let escaped = characters.next_if(|&(_, next)| next == quote || next == '\\');
                content.push(escaped.map_or('\\', |(_, character)| character));
            }
            (_, character) => content.push(character),
        }
    }
}
