//! Sanitizes text from the wire for display, and formats and parses human-readable quantities.

use std::fmt::{self, Display, Write};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::redact;

/// Returns whether `character` must be escaped for display: it is a control character, a bidirectional formatting
/// character, a line separator, a zero-width character, or one of the noncharacters that XML forbids.
pub fn is_unsafe_char(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{2069}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

/// Returns whether `text` can be written verbatim to a terminal and inside a JSON string, with no redaction or
/// escaping.
///
/// This is the fast path for nearly all names and identifiers.
#[inline]
pub fn is_plain_ascii(text: &[u8]) -> bool {
    static IS_PLAIN: [bool; 256] = {
        let mut table = [false; 256];
        let mut byte = b' ';
        while byte <= b'~' {
            table[byte as usize] = !matches!(byte, b'"' | b'\\');
            byte += 1;
        }
        table
    };
    text.iter().all(|&byte| IS_PLAIN[usize::from(byte)]) && !redact::may_contain_secrets(text)
}

/// Displays untrusted bytes on one line, with credentials redacted, and unsafe characters and invalid UTF-8 escaped.
#[derive(Clone, Copy)]
pub struct SanitizedText<'a>(pub &'a [u8]);

impl Display for SanitizedText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if is_plain_ascii(self.0)
            && let Ok(text) = std::str::from_utf8(self.0)
        {
            return f.write_str(text);
        }
        for chunk in redact::redact_secrets(self.0).utf8_chunks() {
            let mut remaining = chunk.valid();
            while let Some((offset, character)) =
                remaining.char_indices().find(|&(_, character)| is_unsafe_char(character))
            {
                write!(f, "{}{}", &remaining[..offset], character.escape_default())?;
                remaining = &remaining[offset + character.len_utf8()..];
            }
            f.write_str(remaining)?;
            if !chunk.invalid().is_empty() {
                write!(f, "{}", chunk.invalid().escape_ascii())?;
            }
        }
        Ok(())
    }
}

/// Valid UTF-8 is redacted but not escaped, because the serializer applies its own escapes.
impl serde::Serialize for SanitizedText<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match std::str::from_utf8(&redact::redact_secrets(self.0)) {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => serializer.collect_str(self),
        }
    }
}

/// A reference-counted name from the wire. It stores the original bytes, and is displayed as [`SanitizedText`].
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(Arc<[u8]>);

impl From<&[u8]> for Name {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl Deref for Name {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl std::borrow::Borrow<[u8]> for Name {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SanitizedText(self).fmt(f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

impl serde::Serialize for Name {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        SanitizedText(self).serialize(serializer)
    }
}

/// Displays a number with thousands separators.
pub struct HumanCount(pub u64);

impl Display for HumanCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = self.0.to_string();
        let mut grouped = String::new();
        for (index, digit) in digits.char_indices() {
            if index > 0 && (digits.len() - index).is_multiple_of(3) {
                grouped.write_char(',')?;
            }
            grouped.write_char(digit)?;
        }
        f.pad(&grouped)
    }
}

/// Displays a byte count with a binary unit, such as `1.5 MiB`.
pub struct HumanBytes(pub u64);

impl Display for HumanBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&remove_zero_fraction(bytesize::ByteSize(self.0).to_string()))
    }
}

/// Displays a duration with two or three significant digits, such as `51 ms` or `2 min 30 s`.
pub struct HumanDuration(pub Duration);

impl Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs_f64();
        let whole_seconds = self.0.as_secs();
        let text = match self.0.as_micros() {
            micros @ ..1_000 => format!("{micros} µs"),
            1_000..10_000 => format!("{:.1} ms", seconds * 1e3),
            // A longer duration would round to `1000 ms`.
            10_000..999_500 => format!("{:.0} ms", seconds * 1e3),
            999_500..120_000_000 => format!("{seconds:.1} s"),
            120_000_000..3_600_000_000 => format!("{} min {} s", whole_seconds / 60, whole_seconds % 60),
            _ => format!("{} h {} min", whole_seconds / 3600, whole_seconds / 60 % 60),
        };
        f.pad(&remove_zero_fraction(text))
    }
}

/// Converts a number and its unit, such as `2.0 ms`, to `2 ms`. It runs for every step that `messages` prints, where a
/// substring search would take a third of the formatting time.
fn remove_zero_fraction(mut quantity: String) -> String {
    const ZERO_FRACTION: &str = ".0";
    if let Some(number_end) = quantity.bytes().position(|byte| byte == b' ')
        && quantity[..number_end].ends_with(ZERO_FRACTION)
    {
        quantity.drain(number_end - ZERO_FRACTION.len()..number_end);
    }
    quantity
}

/// Parses a decimal number with an optional unit: `us`, `ms`, `s`, `m`, `min` or `h`. The default unit is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // This bound keeps sums and multiples of parsed durations far from overflow.
    const MAX_SECONDS: u64 = u32::MAX as u64;
    let make_error = || format!("`{}` is not a duration, such as 30s, 1.5m or 250ms", SanitizedText(text.as_bytes()));
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let seconds_per_unit = match unit {
        "us" | "µs" => 1e-6,
        "ms" => 1e-3,
        "" | "s" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return Err(make_error()),
    };
    let number: f64 = number.trim().parse().map_err(|_| make_error())?;
    match Duration::try_from_secs_f64(number * seconds_per_unit) {
        Ok(duration) if duration.as_secs() < MAX_SECONDS => Ok(duration),
        _ => Err(make_error()),
    }
}

/// Formats `count` with the singular or plural form of `noun`, as in `1 delivery` and `1,200 deliveries`.
pub fn format_count(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    match noun.strip_suffix("ry") {
        _ if count == 1 => format!("1 {noun}"),
        Some(stem) => format!("{} {stem}ries", HumanCount(count)),
        None if noun.ends_with("sh") => format!("{} {noun}es", HumanCount(count)),
        None => format!("{} {noun}s", HumanCount(count)),
    }
}

pub fn join_items(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Returns the candidate that is most similar to the misspelled `word`, or `None` if none is similar enough to suggest.
pub fn find_closest_match<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const MIN_SIMILARITY: f64 = 0.8;
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(word, candidate), candidate))
        .filter(|&(similarity, _)| similarity > MIN_SIMILARITY)
        .max_by(|(left, _), (right, _)| left.total_cmp(right))
        .map(|(_, candidate)| candidate)
}

pub fn contains_substring(text: &[u8], substring: &str) -> bool {
    memchr::memmem::find(text, substring.as_bytes()).is_some()
}

/// Parses the decimal number that directly follows the first occurrence of `prefix` in `text`.
pub fn parse_number_after(text: &[u8], prefix: &str) -> Option<u64> {
    let number_offset = memchr::memmem::find(text, prefix.as_bytes())? + prefix.len();
    let (_, number) = nom::character::complete::u64::<_, ()>(&text[number_offset..]).ok()?;
    Some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_unsafe_characters_and_invalid_utf8() {
        let sanitized = SanitizedText("\x1b[2J größe\n\u{202e}\u{9b}".as_bytes()).to_string();
        assert_eq!(sanitized, r"\u{1b}[2J größe\n\u{202e}\u{9b}");
        assert_eq!(SanitizedText(b"a\xff\xceb").to_string(), r"a\xff\xceb");
    }

    #[test]
    fn plain_ascii_excludes_text_that_needs_escaping_or_redaction() {
        assert!(is_plain_ascii(b"orders.eu-west/1 (retry)"));
        for text in
            ["a\"b", "a\\b", "a\nb", "\x7f", "größe", "password=x", "amqp://a:b@c", "Bearer x", "eyJh.eyJz.c2ln"]
        {
            assert!(!is_plain_ascii(text.as_bytes()), "{text}");
        }
    }

    #[test]
    fn formats_durations_with_a_suitable_unit() {
        for (micros, expected) in [
            (12, "12 µs"),
            (1_240, "1.2 ms"),
            (51_400, "51 ms"),
            (999_900, "1 s"),
            (7_040_000, "7 s"),
            (150_000_000, "2 min 30 s"),
            (7_260_000_000, "2 h 1 min"),
        ] {
            assert_eq!(HumanDuration(Duration::from_micros(micros)).to_string(), expected);
        }
    }

    #[test]
    fn formats_counts_with_plural_nouns() {
        assert_eq!(format_count(1, "delivery"), "1 delivery");
        assert_eq!(format_count(1200, "delivery"), "1,200 deliveries");
        assert_eq!(format_count(2, "publish"), "2 publishes");
        assert_eq!(format_count(0, "key"), "0 keys");
    }
}
