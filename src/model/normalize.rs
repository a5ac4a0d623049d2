//! Replaces the generated parts of names with `*`, so that a program has the same names in every run.

use super::message::DIRECT_REPLY_TO;
use crate::base::{Name, redact};

/// Brokers and client libraries append a random string to these prefixes.
const GENERATED_PREFIXES: [&[u8]; 6] = [b"amq.gen-", b"amq.ctag-", b"amq_", b"spring.gen-", b"ctag", b"amqp.gen-"];
/// The minimum length of the random string after one of `GENERATED_PREFIXES`.
const MIN_GENERATED_SUFFIX_LENGTH: usize = 16;
/// Whatever follows this infix is random.
const ANONYMOUS_INFIX: &[u8] = b".anonymous.";
const UUID_LENGTH: usize = 36;
const UUID_GROUP_LENGTHS: [usize; 5] = [8, 4, 4, 4, 12];
/// Shorter numbers, as in `worker-2`, are assumed to be chosen by a person.
const MIN_GENERATED_NUMBER_LENGTH: usize = 3;
/// The length of the random suffix of a Kubernetes pod name.
const POD_SUFFIX_LENGTH: usize = 5;

/// Returns `name` with `*` in place of each UUID, long hexadecimal or random word, and number of three or more digits.
///
/// Credentials are redacted first, because a `*` could replace the syntax that identifies them.
pub fn normalize_name(name: &[u8]) -> Name {
    let mut output = Vec::with_capacity(name.len());
    normalize_name_into(&redact::redact_secrets(name), &mut output);
    output[..].into()
}

/// Replaces the contents of `output` with the result of [`normalize_name`] for a `name` that is already redacted.
pub fn normalize_name_into(name: &[u8], output: &mut Vec<u8>) {
    output.clear();
    let suffix_offset = find_generated_suffix(name);
    let mut remaining = &name[..suffix_offset.unwrap_or(name.len())];
    while let Some(&first_byte) = remaining.first() {
        let word = get_leading_word(remaining);
        let consumed_length = if starts_with_uuid(remaining) {
            output.push(b'*');
            UUID_LENGTH
        } else if is_random_word(word) {
            output.push(b'*');
            word.len() + get_instance_suffix_length(&remaining[word.len()..])
        } else if word.is_empty() {
            output.push(first_byte);
            1
        } else {
            for run in split_digit_runs(word) {
                let is_generated = run.len() >= MIN_GENERATED_NUMBER_LENGTH && run[0].is_ascii_digit();
                output.extend_from_slice(if is_generated { b"*" } else { run });
            }
            word.len()
        };
        remaining = &remaining[consumed_length..];
    }
    if suffix_offset.is_some() {
        output.push(b'*');
    }
}

/// Returns the offset from which `name` is generated, if it follows the convention of a known broker or library.
fn find_generated_suffix(name: &[u8]) -> Option<usize> {
    let prefix = GENERATED_PREFIXES
        .iter()
        .find(|prefix| name.starts_with(prefix) && name.len() >= prefix.len() + MIN_GENERATED_SUFFIX_LENGTH);
    if let Some(prefix) = prefix {
        return Some(prefix.len());
    }
    if name.starts_with(DIRECT_REPLY_TO) && name.len() > DIRECT_REPLY_TO.len() {
        // The separator after the prefix is retained.
        return Some(DIRECT_REPLY_TO.len() + 1);
    }
    Some(memchr::memmem::find(name, ANONYMOUS_INFIX)? + ANONYMOUS_INFIX.len())
}

/// Returns the longest prefix of `text` that consists of ASCII letters and digits.
fn get_leading_word(text: &[u8]) -> &[u8] {
    &text[..text.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count()]
}

/// Splits `word` at each transition between a digit and a letter.
fn split_digit_runs(word: &[u8]) -> impl Iterator<Item = &[u8]> {
    word.chunk_by(|left, right| left.is_ascii_digit() == right.is_ascii_digit())
}

/// Returns whether `text` starts with a UUID whose groups are separated by `-` or `_`.
fn starts_with_uuid(text: &[u8]) -> bool {
    let Some(candidate) = text.get(..UUID_LENGTH) else { return false };
    let groups = candidate.split(|byte| matches!(byte, b'-' | b'_'));
    let hex_lengths = groups.map(|group| group.iter().all(u8::is_ascii_hexdigit).then_some(group.len()));
    hex_lengths.eq(UUID_GROUP_LENGTHS.map(Some))
}

/// Returns whether `word` is a long hexadecimal number, or a long word that often alternates between digits and
/// letters.
fn is_random_word(word: &[u8]) -> bool {
    let transition_count = split_digit_runs(word).count().saturating_sub(1);
    let is_hex = word.iter().all(u8::is_ascii_hexdigit);
    match word.len() {
        0..7 => false,
        // Java prints identity hash codes without leading zeros, so seven digits are common.
        7 => is_hex && transition_count > 0,
        _ => is_hex || transition_count >= 4,
    }
}

/// Returns the length of the generated suffix at the start of `text`, which follows a random word, or 0 if there is
/// none.
///
/// The suffix is either that of a Kubernetes pod name, which has no vowels, or Spring's connection counter.
fn get_instance_suffix_length(text: &[u8]) -> usize {
    let Some((separator, remaining)) = text.split_first() else { return 0 };
    let word = get_leading_word(remaining);
    let is_generated = match separator {
        b'-' => word.len() == POD_SUFFIX_LENGTH && !word.iter().any(|byte| b"aeiouy".contains(byte)),
        b':' => !word.is_empty() && word.iter().all(u8::is_ascii_digit),
        _ => false,
    };
    if is_generated { 1 + word.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_generated_parts_are_replaced() {
        for (name, expected) in [
            ("order.3f2b8c1e-9d4a-4e7b-a1c5-0b6d2e8f7a90.created", "order.*.created"),
            ("amq.gen-JzTY20BRgKO-HjmUJj0wLg", "amq.gen-*"),
            ("amq.rabbitmq.reply-to.g1h2AA5y.ZXBs/eQ==", "amq.rabbitmq.reply-to.*"),
            ("amq.rabbitmq.reply-to", "amq.rabbitmq.reply-to"),
            ("rabbitConnectionFactory#5f4b2c1:12", "rabbitConnectionFactory#*"),
            ("api-7d9f8b6c5-x2k4q", "api-*"),
            ("events.anonymous.Zx_-9aQ", "events.anonymous.*"),
            ("worker48213@host", "worker*@host"),
            ("worker-2", "worker-2"),
            ("s3uploads.v2", "s3uploads.v2"),
            ("", ""),
        ] {
            assert_eq!(normalize_name(name.as_bytes()).to_string(), expected);
        }
    }
}
