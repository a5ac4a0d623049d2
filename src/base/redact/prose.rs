//! Distinguishes the words of a sentence from a credential, so that error messages about credentials stay readable.

/// Words that follow a sensitive name in error messages, close reasons and event names.
const COMMON_WORDS: &str = "a about access after again all already an and any are as at bad be because before being \
    but by can cannot change check could create delete did do does down due empty error expire expires expiry failure for \
    forgot found from had has have if in incorrect instead invalid is issue it its login logout may mismatch must new \
    no none not now null of ok old on only or please policy reconnect refresh renew renewal request reset restart \
    retry revoke rotate see set should since so still success than that the their then there this timeout to too try \
    unknown until update use valid verify via was we were when which while will with without wrong you your";
/// A word with one of these endings is assumed to be an English word.
const COMMON_SUFFIXES: [&[u8]; 7] = [b"ed", b"ing", b"tion", b"ment", b"ance", b"able", b"ly"];
/// A longer run of letters is not assumed to be a word.
const MAX_WORD_LENGTH: usize = 15;
/// The minimum length of a generated string that mixes letters and digits.
const MIN_MIXED_LENGTH: usize = 8;
/// The minimum length of a generated string of any other composition.
const MIN_UNIFORM_LENGTH: usize = 20;

/// Returns the leading letters of `text` if they are spelled as a word is: in lowercase, except for the first.
fn get_leading_word(text: &[u8]) -> Option<&[u8]> {
    let word = &text[..text.iter().take(MAX_WORD_LENGTH + 1).take_while(|byte| byte.is_ascii_alphabetic()).count()];
    let (_, later_letters) = word.split_first()?;
    (word.len() <= MAX_WORD_LENGTH && later_letters.iter().all(u8::is_ascii_lowercase)).then_some(word)
}

/// Returns the word at the start of `text` and the text after its punctuation, if a space or the end follows them.
fn split_word(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let word = get_leading_word(text)?;
    match &text[word.len()..] {
        [b',' | b'.' | b';' | b':' | b'!' | b')' | b'\'' | b'"', rest @ ..] | rest => {
            rest.first().is_none_or(u8::is_ascii_whitespace).then_some((word, rest))
        }
    }
}

fn is_common_word(word: &[u8]) -> bool {
    COMMON_SUFFIXES.iter().any(|suffix| word.ends_with(suffix))
        || COMMON_WORDS.split(' ').any(|common_word| word.eq_ignore_ascii_case(common_word.as_bytes()))
}

/// Returns whether `text` starts with a common word that stands alone.
pub fn starts_with_common_word(text: &[u8]) -> bool {
    split_word(text).is_some_and(|(word, _)| is_common_word(word))
}

/// Returns whether `text` starts with a common word after which the sentence continues.
pub fn starts_with_common_phrase(text: &[u8]) -> bool {
    split_word(text).is_some_and(|(word, rest)| is_common_word(word) && rest.starts_with(b" "))
}

/// Returns whether `text` starts with two words.
pub fn starts_with_two_words(text: &[u8]) -> bool {
    split_word(text).and_then(|(_, rest)| get_leading_word(rest.strip_prefix(b" ")?)).is_some()
}

/// Returns whether `text` starts with two words, of which the second is common.
pub fn has_common_second_word(text: &[u8]) -> bool {
    split_word(text).and_then(|(_, rest)| rest.strip_prefix(b" ")).is_some_and(starts_with_common_word)
}

/// Returns whether `name` is spelled as a word of a sentence, and not as an identifier.
pub fn is_plain_word(name: &[u8]) -> bool {
    get_leading_word(name) == Some(name)
}

/// Returns whether `name` is made of lowercase words of which the first is common, as the name of an event is.
pub fn is_event_name(name: &[u8]) -> bool {
    let is_first_word =
        |word: &[u8]| is_common_word(word) && name.get(word.len()).is_none_or(|byte| b"-_.:,;".contains(byte));
    get_leading_word(name).is_some_and(is_first_word)
}

/// Returns whether `word` is unlikely to be anything but a generated string.
pub fn looks_generated(word: &[u8]) -> bool {
    let is_mixed = word.iter().any(u8::is_ascii_digit) && word.iter().any(u8::is_ascii_alphabetic);
    let is_time = word.get(4) == Some(&b'-') && word.starts_with(b"20");
    word.len() >= if is_mixed { MIN_MIXED_LENGTH } else { MIN_UNIFORM_LENGTH } && !is_time && !is_event_name(word)
}
