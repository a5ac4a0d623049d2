//! Decides whether a name marks its value as a credential.

use std::ops::Range;

use super::markers::{MarkerKind, any_marker};

/// Only this many trailing bytes of a name are examined. The noun of a compound name is at its end.
pub const MAX_NAME_LENGTH: usize = 64;

/// These words mark a credential anywhere in a name.
#[rustfmt::skip]
const KEYWORDS: &[&[u8]] = &[
    b"authorization", b"authorisation", b"authentication", b"authkey", b"apikey", b"accesskey", b"bearer", b"cookie",
    b"credential", b"jwt", b"password", b"passwort", b"passwd", b"passphrase", b"passcode", b"privatekey", b"secret",
    b"sessionkey", b"sharedaccess", b"token",
];
#[rustfmt::skip]
const PASSWORD_SUFFIXES: &[&[u8]] = &[
    b"password", b"passwort", b"passwd", b"passphrase", b"passcode", b"pwd", b"pass", b"secret", b"mnemonic",
];
/// These are too short to be recognized inside a longer word.
const PASSWORD_WORDS: &[&[u8]] = &[b"pw", b"pin", b"pincode", b"otp", b"totp", b"cvv", b"cvc", b"psk"];
const TOKEN_SUFFIXES: &[&[u8]] = &[b"token", b"jwt", b"bearer", b"signature", b"sessid", b"jsessionid"];
const TOKEN_WORDS: &[&[u8]] = &[b"sig", b"hmac"];
#[rustfmt::skip]
const COLLECTION_SUFFIXES: &[&[u8]] = &[
    b"auth", b"auths", b"authcode", b"authdata", b"authheader", b"authinfo", b"authstring", b"authvalue",
    b"credential", b"credentials", b"creds", b"secrets", b"tokens", b"passwords",
];
const HEADER_SUFFIXES: &[&[u8]] = &[b"authorization", b"authorisation", b"cookie", b"cookies"];
/// A name that ends with one of these and `key` is sensitive.
#[rustfmt::skip]
const KEY_QUALIFIERS: &[&[u8]] = &[
    b"access", b"account", b"admin", b"aes", b"api", b"app", b"application", b"auth", b"cipher", b"client", b"crypt",
    b"crypto", b"deploy", b"decryption", b"encryption", b"functions", b"hmac", b"host", b"jwt", b"licence", b"license",
    b"master", b"pass", b"priv", b"private", b"rsa", b"sas", b"secret", b"security", b"server", b"session", b"shared",
    b"sign", b"signing", b"ssh", b"ssl", b"storage", b"subscription", b"symmetric", b"tls", b"webhook", b"write",
];
/// In an environment variable, `_KEY` is a credential unless one of these precedes it.
#[rustfmt::skip]
const LOOKUP_KEY_QUALIFIERS: &[&[u8]] = &[
    b"binding", b"cache", b"dedup", b"foreign", b"group", b"hash", b"idempotency", b"message", b"object", b"order",
    b"partition", b"primary", b"public", b"range", b"route", b"routing", b"row", b"shard", b"sort",
];
/// Names with these endings only resemble a credential's, or describe a failure to use one.
#[rustfmt::skip]
const HARMLESS_SUFFIXES: &[&[u8]] = &[
    b"bypass", b"compass", b"encompass", b"overpass", b"surpass", b"underpass", b"exception", b"error",
];

/// The kind of credential that a sensitive name denotes. It determines in which syntaxes the name counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NameKind {
    /// A person may have chosen the value, so it can resemble ordinary words.
    Password,
    /// The value is a generated string.
    Token,
    /// The value often has several parts, such as a user and a password.
    Collection,
    /// An HTTP header whose value has separators of its own.
    Header,
    /// The name has a keyword that is not its noun, as `password_confirmation` and `TokenService` do.
    Related,
}

/// Returns whether a header, argument or parameter called `name` holds a credential.
///
/// The comparison ignores case and every byte that is not an ASCII letter, so `X-Api-Key` matches `apikey`.
#[inline]
pub fn is_sensitive_name(name: &[u8]) -> bool {
    let has_marker = || any_marker(name, |marker| marker.kind == MarkerKind::Name);
    (matches!(name, [.., b'p' | b'P', b'w' | b'W']) || has_marker()) && classify_name(name).is_some()
}

/// Returns whether the string `value` under `key` names a credential that the next value holds. That is so for an
/// option in a list of arguments, whose `key` is empty, and for the name in a pair of a name and a value.
#[inline]
pub fn labels_next_value(key: &[u8], value: &[u8]) -> bool {
    let is_label = match key {
        [] => value.starts_with(b"-"),
        _ => key.eq_ignore_ascii_case(b"name") || key.eq_ignore_ascii_case(b"key"),
    };
    is_label && is_sensitive_name(value)
}

/// Returns the kind of `name`, or `None` if it is not sensitive.
pub fn classify_name(name: &[u8]) -> Option<NameKind> {
    let name = &name[name.len().saturating_sub(MAX_NAME_LENGTH)..];
    let mut buffer = [0; MAX_NAME_LENGTH];
    let mut letter_count = 0;
    for byte in name.iter().filter(|byte| byte.is_ascii_alphabetic()) {
        buffer[letter_count] = byte.to_ascii_lowercase();
        letter_count += 1;
    }
    let letters = &buffer[..letter_count];
    let last_word = &letters[letter_count - get_last_word_length(name)..];
    let is_last_word = |words: &[&[u8]]| words.contains(&last_word);

    if has_suffix(letters, HARMLESS_SUFFIXES) {
        None
    } else if has_suffix(letters, PASSWORD_SUFFIXES) || is_last_word(PASSWORD_WORDS) {
        Some(NameKind::Password)
    } else if has_suffix(letters, TOKEN_SUFFIXES) || is_last_word(TOKEN_WORDS) || is_secret_key(name, letters) {
        Some(NameKind::Token)
    } else if has_suffix(letters, COLLECTION_SUFFIXES) {
        Some(NameKind::Collection)
    } else if has_suffix(letters, HEADER_SUFFIXES) {
        Some(NameKind::Header)
    } else {
        // A flattened name such as `auth.value` is nested under a sensitive one.
        let is_nested = name.get(..b"auth.".len()).is_some_and(|parent| parent.eq_ignore_ascii_case(b"auth."));
        (is_nested || contains_keyword(letters)).then_some(NameKind::Related)
    }
}

fn has_suffix(letters: &[u8], suffixes: &[&[u8]]) -> bool {
    suffixes.iter().any(|suffix| letters.last() == suffix.last() && letters.ends_with(suffix))
}

fn contains_keyword(letters: &[u8]) -> bool {
    /// For each first letter of a keyword, the set of second letters. It rejects most offsets without a comparison.
    const SECOND_LETTERS: [u32; 26] = {
        let mut sets = [0; 26];
        let mut keywords = KEYWORDS;
        while let [keyword, later_keywords @ ..] = keywords {
            sets[(keyword[0] - b'a') as usize] |= 1 << (keyword[1] - b'a');
            keywords = later_keywords;
        }
        sets
    };
    letters.windows(2).enumerate().any(|(offset, pair)| {
        SECOND_LETTERS[usize::from(pair[0] - b'a')] >> (pair[1] - b'a') & 1 == 1
            && KEYWORDS.iter().any(|keyword| keyword[0] == pair[0] && letters[offset..].starts_with(keyword))
    })
}

/// Returns whether `name`, whose lowercase letters are `letters`, denotes a secret key and not a lookup key.
fn is_secret_key(name: &[u8], letters: &[u8]) -> bool {
    let Some(qualifier) = letters.strip_suffix(b"key").or_else(|| letters.strip_suffix(b"keys")) else { return false };
    let is_environment_variable = name.ends_with(b"_KEY") && !name.iter().any(u8::is_ascii_lowercase);
    has_suffix(qualifier, KEY_QUALIFIERS) || (is_environment_variable && !has_suffix(qualifier, LOOKUP_KEY_QUALIFIERS))
}

/// Returns the number of letters in the last word of `name`. A word ends at a separator, a digit or a capital.
fn get_last_word_length(name: &[u8]) -> usize {
    let is_same_word = |left: &u8, right: &u8| {
        let is_case_boundary = left.is_ascii_lowercase() && right.is_ascii_uppercase();
        left.is_ascii_alphabetic() && right.is_ascii_alphabetic() && !is_case_boundary
    };
    name.chunk_by(is_same_word).rfind(|word| word[0].is_ascii_alphabetic()).map_or(0, <[u8]>::len)
}

pub fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'.')
}

/// A sensitive name within a text.
#[derive(Clone)]
pub struct SensitiveName {
    pub range: Range<usize>,
    pub kind: NameKind,
}

/// Returns the name in `text` that contains the [`MarkerKind::Name`] at `marker`, if that name is sensitive.
pub fn find_sensitive_name(text: &[u8], marker: &Range<usize>) -> Option<SensitiveName> {
    // Only the middle byte of a marker is certain to be a letter.
    let middle = marker.start + 1;
    let start = find_word_start(text, middle);
    let length = text[middle..].iter().take(MAX_NAME_LENGTH).position(|&byte| !is_name_byte(byte));
    let end = length.map_or(text.len().min(middle + MAX_NAME_LENGTH), |length| middle + length);
    // A period after a name ends the sentence.
    let end = end - text[middle..end].iter().rev().take_while(|&&byte| byte == b'.').count();

    let kind = classify_name(&text[start..end]).or_else(|| {
        // The qualifier of `key` may be a separate word, as in `API key`.
        let has_qualifier = start > 0 && text[start..end].eq_ignore_ascii_case(b"key") && text[start - 1] != b'\n';
        let qualified = &text[find_word_start(text, has_qualifier.then(|| start - 1)?)..end];
        classify_name(qualified).filter(|&kind| kind == NameKind::Token)
    })?;
    Some(SensitiveName { range: start..end, kind })
}

/// Returns the start of the name bytes that precede `offset`.
fn find_word_start(text: &[u8], offset: usize) -> usize {
    offset - text[..offset].iter().rev().take(MAX_NAME_LENGTH).take_while(|&&byte| is_name_byte(byte)).count()
}
