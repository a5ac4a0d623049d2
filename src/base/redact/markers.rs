//! Finds the markers in a text: the short strings at which a credential can be recognized.
//!
//! This search runs on every name, value and body that is displayed or stored, and most of them are a few bytes long.
//! A general multi-pattern matcher costs more to start than to run on those, so this one hashes each three bytes into a
//! table that is built at compile time.

use std::ops::Range;

/// The grammar that applies at a marker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MarkerKind {
    /// A part of a name that may be sensitive.
    Name,
    /// The end of the scheme of a URI.
    UriScheme,
    /// A network or a well-known port in an address without a scheme, such as `user:password@host:5672`.
    DataSourceAddress,
    /// The text before `user/password@database`.
    OracleLogin,
    /// A query parameter that is a credential only if its value is a generated string.
    QueryParameter,
    /// `{"` in Base64, which starts a JSON Web Token or any other encoded JSON object.
    Base64Json,
    Bearer,
    Basic,
    PemHeader,
    /// A prefix that only the tokens of one issuer have.
    TokenPrefix,
    /// A prefix of tokens that ordinary names can have too.
    AmbiguousTokenPrefix,
    /// The start of a password hash in the modular crypt format.
    HashPrefix,
    /// A one-letter option that takes a password in some programs.
    PasswordOption,
    /// An option that takes `user:password`.
    UserOption,
    /// Text that is directly followed by a password or a token.
    PasswordClause,
    /// A subcommand whose arguments are a user and a password.
    UserCommand,
    Placeholder,
    /// Text that has no grammar of its own, but may conceal or accompany a credential.
    Hint,
}

impl MarkerKind {
    fn is_case_sensitive(self) -> bool {
        matches!(self, Self::Base64Json | Self::AmbiguousTokenPrefix)
    }
}

/// Each marker has at least [`HASHED_LENGTH`] bytes. Case is ignored, unless [`MarkerKind::is_case_sensitive`].
#[rustfmt::skip]
const MARKERS_BY_KIND: &[(MarkerKind, &[&str])] = &[
    (MarkerKind::Name, &[
        "pass", "pwd", "_pw", "\x02pw", "pw=", "pw:", "pw\"", "pw'", "pw>", "pw ", "secret", "token", "auth", "cred",
        "key", "cookie", "jwt", "bearer", "sig", "otp", "pin", "cvv", "cvc", "psk", "hmac", "shared", "sessid",
        "jsession", "mnemonic",
    ]),
    (MarkerKind::UriScheme, &["://"]),
    (MarkerKind::DataSourceAddress, &["@tcp(", "@unix(", ":5671", ":5672", ":3306", ":5432", ":6379", ":27017"]),
    (MarkerKind::OracleLogin, &["oracle:thin:", "sqlplus "]),
    (MarkerKind::QueryParameter, &["?key=", "&key=", "?code=", "&code="]),
    (MarkerKind::Base64Json, &["eyJ"]),
    (MarkerKind::Bearer, &["bearer ", "bearer+"]),
    (MarkerKind::Basic, &["basic "]),
    (MarkerKind::PemHeader, &["-----begin "]),
    (MarkerKind::TokenPrefix, &[
        "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "xoxb-", "xoxp-", "xapp-", "sk_live_",
        "sk_test_", "rk_live_", "whsec_", "shpat_", "ya29.", "hooks.slack.com/services/", "discord.com/api/webhooks/",
    ]),
    (MarkerKind::AmbiguousTokenPrefix, &["sk-", "SG.", "hf_", "npm_", "pypi-", "hvs.", "AIza", "AKIA", "ASIA"]),
    (MarkerKind::HashPrefix, &["$2a$", "$2b$", "$2y$", "$argon2"]),
    (MarkerKind::PasswordOption, &[" -p", " -a", " -w", "\"-p", "'-p", "\"-a", "'-a"]),
    (MarkerKind::UserOption, &[" -u", "\"-u", "'-u", "-user ", "-user="]),
    (MarkerKind::PasswordClause, &["identified by ", "api.telegram.org/bot"]),
    (MarkerKind::UserCommand, &["add_user ", "change_password ", "authenticate_user "]),
    (MarkerKind::Placeholder, &["[hidden]"]),
    // These are an escaped letter or separator, escaped forms of `://` and of a space, and the type of a JSON Web Key.
    (MarkerKind::Hint, &["\\u00", ":\\/", ":\\\\", "%3a%", "%253", "%20", "\"kty\""]),
];

/// The number of bytes at the end of a marker that select its slot.
const HASHED_LENGTH: usize = 3;
const SLOT_BITS: u32 = 13;
/// Marker numbers are bytes, and start at 1.
const MAX_MARKER_COUNT: usize = u8::MAX as usize;
/// A marker has no meaning if the letters and digits around it extend further than this in both directions.
const MAX_WORD_DISTANCE: usize = 64;
/// The number of bytes that are searched or skipped at a time.
const BLOCK_LENGTH: usize = 512;

/// A hash table with chaining. Marker number 0 ends a chain.
struct MarkerTable {
    first_numbers: [u8; 1 << SLOT_BITS],
    entries: [MarkerEntry; MAX_MARKER_COUNT + 1],
}

#[derive(Clone, Copy)]
struct MarkerEntry {
    text: &'static [u8],
    kind: MarkerKind,
    next_number: u8,
}

static TABLE: MarkerTable = {
    let unused = MarkerEntry { text: &[], kind: MarkerKind::Hint, next_number: 0 };
    let mut table = MarkerTable { first_numbers: [0; 1 << SLOT_BITS], entries: [unused; MAX_MARKER_COUNT + 1] };
    let mut number = 0_u8;
    let mut groups = MARKERS_BY_KIND;
    while let [(kind, group), later_groups @ ..] = groups {
        let mut markers = *group;
        while let [marker, later_markers @ ..] = markers {
            let text = marker.as_bytes();
            let [.., first, second, third] = *text else { panic!("a marker must have at least three bytes") };
            let slot = compute_slot(u32::from_be_bytes([0, first, second, third]));
            number += 1;
            table.entries[number as usize] = MarkerEntry { text, kind: *kind, next_number: table.first_numbers[slot] };
            table.first_numbers[slot] = number;
            markers = later_markers;
        }
        groups = later_groups;
    }
    table
};

/// Hashes the low three bytes of `window`, ignoring their case.
#[inline]
const fn compute_slot(window: u32) -> usize {
    const CASE_BITS: u32 = 0x0020_2020;
    /// The low byte of this multiplier is zero, which discards the high byte of the window. With it, no run of one
    /// byte, such as padding or indentation, has the slot of a marker.
    const MULTIPLIER: u32 = 0x9e37_7b00;
    ((window | CASE_BITS).wrapping_mul(MULTIPLIER) >> (u32::BITS - SLOT_BITS)) as usize
}

/// An occurrence of a marker in a text.
pub struct Marker {
    pub kind: MarkerKind,
    pub range: Range<usize>,
}

/// Returns `false` if `text` certainly contains no credential, as it does for most names and values.
#[inline]
pub fn may_contain_secrets(text: &[u8]) -> bool {
    any_marker(text, |_| true)
}

/// Calls `predicate` for the markers in `text` in the order of their ends, until it returns `true`.
#[inline]
pub fn any_marker(text: &[u8], mut predicate: impl FnMut(Marker) -> bool) -> bool {
    if text.len() <= BLOCK_LENGTH {
        return search_block(text, 0..text.len(), &mut predicate);
    }
    search_blocks(text, &mut predicate)
}

/// Skips the inside of long runs of letters and digits, such as padding and hexadecimal data.
#[inline(never)]
fn search_blocks(text: &[u8], predicate: &mut impl FnMut(Marker) -> bool) -> bool {
    (0..text.len()).step_by(BLOCK_LENGTH).any(|start| {
        let end = text.len().min(start + BLOCK_LENGTH);
        let surroundings = text.get(start.wrapping_sub(MAX_WORD_DISTANCE)..end + MAX_WORD_DISTANCE);
        !surroundings.is_some_and(is_alphanumeric) && search_block(text, start..end, predicate)
    })
}

fn is_alphanumeric(bytes: &[u8]) -> bool {
    // Unlike `all`, a fold has no early exit, so the compiler can vectorize it.
    let check_chunk = |chunk: &[u8]| chunk.iter().fold(true, |result, byte| result & byte.is_ascii_alphanumeric());
    bytes.chunks(MAX_WORD_DISTANCE).all(check_chunk)
}

/// Searches for the markers whose last byte is in `block`.
#[inline]
fn search_block(text: &[u8], block: Range<usize>, predicate: &mut impl FnMut(Marker) -> bool) -> bool {
    let start = block.start.saturating_sub(HASHED_LENGTH - 1);
    let mut window = 0;
    for (index, &byte) in text[start..block.end].iter().enumerate() {
        window = window << 8 | u32::from(byte);
        let number = TABLE.first_numbers[compute_slot(window)];
        if number != 0 && index + 1 >= HASHED_LENGTH && search_chain(&text[..=start + index], number, predicate) {
            return true;
        }
    }
    false
}

/// Returns whether `prefix` ends with the `key` of a routing key, which is by far the most frequent marker in AMQP.
fn is_routing_key(prefix: &[u8]) -> bool {
    prefix.ends_with(b"routing-key") || prefix.ends_with(b"routing_key")
}

/// Calls `predicate` for each marker from `number` on with which `prefix` ends.
#[cold]
fn search_chain(prefix: &[u8], mut number: u8, predicate: &mut impl FnMut(Marker) -> bool) -> bool {
    while number != 0 {
        let MarkerEntry { text, kind, next_number } = TABLE.entries[usize::from(number)];
        if let Some(start) = prefix.len().checked_sub(text.len())
            && prefix[start..].iter().zip(text).all(|(byte, expected)| byte.eq_ignore_ascii_case(expected))
            && !is_routing_key(prefix)
            && (!kind.is_case_sensitive() || prefix.ends_with(text))
            && predicate(Marker { kind, range: start..prefix.len() })
        {
            return true;
        }
        number = next_number;
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_of_one_byte_has_an_empty_slot() {
        for byte in 0..=u8::MAX {
            let slot = compute_slot(u32::from_be_bytes([byte; 4]));
            assert_eq!(TABLE.first_numbers[slot], 0, "a run of {byte:#x} is slow to search; choose another multiplier");
        }
    }

    #[test]
    fn marker_is_found_at_every_offset_around_a_block_boundary() {
        for offset in 2 * BLOCK_LENGTH - MAX_WORD_DISTANCE..2 * BLOCK_LENGTH + MAX_WORD_DISTANCE {
            let text = ["a".repeat(offset), "password=".into(), "a".repeat(2 * BLOCK_LENGTH)].concat();
            assert!(may_contain_secrets(text.as_bytes()), "offset {offset}");
        }
    }
}
