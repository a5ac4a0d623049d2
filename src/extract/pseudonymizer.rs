//! Keyed, length-preserving pseudonyms for bodies, header values and credentials.
//!
//! Equal inputs get equal pseudonyms, so messages can still be correlated. The key is random and never leaves the
//! process, so a pseudonym cannot confirm a guess of its input.

use std::hash::Hasher;
use std::io;
use std::ops::RangeInclusive;

use ring::rand::SystemRandom;
use siphasher::sip128::{Hasher128, SipHasher24};

use super::streams::FILL_BYTE;
use crate::base::redact::REDACTION_PLACEHOLDER;
use crate::wire::Body;
use crate::wire::v10::ValueLayout;
use crate::wire::v10::format_code::{DESCRIBED, SMALL_ULONG};

/// The minimum length in bytes of a body part that is replaced with a digest. Fewer hexadecimal digits could collide.
const MIN_DIGEST_LENGTH: usize = 16;
const FEISTEL_ROUND_COUNT: u8 = 4;
/// The printable ASCII characters, among which a short string is permuted.
const PRINTABLE: RangeInclusive<u8> = b' '..=b'~';
/// A longer string is replaced with a digest, which then has at least 60 bits.
const MAX_PERMUTED_STRING_LENGTH: usize = 9;
/// The numbers of bits that the magnitudes of the signed and unsigned integer types have.
const MAGNITUDE_BIT_COUNTS: [u32; 8] = [7, 8, 15, 16, 31, 32, 63, 64];
/// The encoded descriptor of an `amqp-sequence` section (AMQP 1.0 §3.2.7).
const SEQUENCE_DESCRIPTOR: [u8; 3] = [DESCRIBED, SMALL_ULONG, 0x76];
/// The encoded descriptor of an `amqp-value` section (AMQP 1.0 §3.2.8).
const VALUE_DESCRIPTOR: [u8; 3] = [DESCRIBED, SMALL_ULONG, 0x77];

/// Derives pseudonyms with 128-bit SipHash-2-4, a keyed hash function that is fast on short inputs.
pub struct Pseudonymizer {
    keyed_hasher: SipHasher24,
}

impl Pseudonymizer {
    /// Creates a pseudonymizer with a new random key.
    pub fn new() -> io::Result<Self> {
        let key = ring::rand::generate(&SystemRandom::new()).map_err(|_| {
            io::Error::other("cannot generate the pseudonymization key: the system's random number generator failed")
        })?;
        Ok(Self { keyed_hasher: SipHasher24::new_with_key(&key.expose()) })
    }

    /// Replaces a credential within a text. If there is space, the pseudonym starts with the placeholder, so that it is
    /// displayed as the credential was, although it lacks the form of a token.
    pub fn replace_credential(&self, bytes: &mut [u8]) {
        let digest = self.compute_digest(&[bytes]);
        let placeholder = if bytes.len() >= MIN_DIGEST_LENGTH { REDACTION_PLACEHOLDER.as_bytes() } else { &[] };
        let (start, rest) = bytes.split_at_mut(placeholder.len());
        start.copy_from_slice(placeholder);
        write_hex_digest(digest, rest);
    }

    /// Replaces a JSON number, array or object with a positive number and spaces, which keeps its document valid.
    pub fn replace_with_json_number(&self, bytes: &mut [u8]) {
        // The leading digits of a number are not evenly distributed, so they are written last. None may be zero.
        let digits = (self.compute_digest(&[bytes]) as u64).to_string().replace('0', "1");
        write_padded(digits.bytes().rev(), b' ', bytes);
    }

    /// Replaces a whole string or binary value. Different values get different pseudonyms, even if they are short, and
    /// text remains text.
    pub fn replace_string(&self, bytes: &mut [u8]) {
        if bytes.len() <= MAX_PERMUTED_STRING_LENGTH && bytes.iter().all(|byte| PRINTABLE.contains(byte)) {
            let radix = PRINTABLE.len() as u64;
            let number = bytes.iter().fold(0, |number, byte| number * radix + u64::from(byte - PRINTABLE.start()));
            let mut pseudonym = self.permute_number(number, 0..=radix.pow(bytes.len() as u32) - 1);
            for byte in bytes {
                *byte = PRINTABLE.start() + (pseudonym % radix) as u8;
                pseudonym /= radix;
            }
        } else if bytes.len() <= MAX_PERMUTED_STRING_LENGTH && std::str::from_utf8(bytes).is_err() {
            self.permute_bytes(bytes, &[]);
        } else {
            const DIGITS: &[u8; 64] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz+/";
            let digest = self.compute_digest(&[bytes]);
            let shifts = (0..u128::BITS).step_by(DIGITS.len().ilog2() as usize);
            write_padded(shifts.map(|shift| DIGITS[(digest >> shift) as usize % DIGITS.len()]), FILL_BYTE, bytes);
        }
    }

    /// Returns a pseudonym that fits every integer type that `number` fits, and no other. Equal numbers thus remain
    /// equal if a broker converts them to another type.
    pub fn permute_integer(&self, number: i128) -> i128 {
        // AMQP 1.0 has encodings that hold only zero.
        if number == 0 {
            return 0;
        }
        let magnitude = if number < 0 { !number } else { number } as u64;
        let maxima = MAGNITUDE_BIT_COUNTS.map(|bit_count| u64::MAX >> (u64::BITS - bit_count));
        let index = maxima.partition_point(|&maximum| maximum < magnitude);
        let minimum = index.checked_sub(1).map_or(u64::from(number > 0), |previous| maxima[previous] + 1);
        let pseudonym = i128::from(self.permute_number(magnitude, minimum..=maxima[index]));
        if number < 0 { !pseudonym } else { pseudonym }
    }

    /// Replaces a float, a decimal or a UUID, or else a character, with a valid value of its type.
    pub fn replace_scalar(&self, bytes: &mut [u8], is_character: bool) {
        const IDEOGRAPHS: RangeInclusive<u32> = 0x4e00..=0x9fff;
        let digest = self.compute_digest(&[bytes]);
        if is_character {
            let character = IDEOGRAPHS.start() + digest as u32 % (IDEOGRAPHS.end() - IDEOGRAPHS.start());
            write_padded(character.to_be_bytes(), 0, bytes);
        } else {
            let mut replacement = digest.to_be_bytes();
            // The first byte of a float holds its sign and magnitude. These make it finite and short to print.
            let magnitudes = [1e7_f32.to_be_bytes()[0], 1e7_f64.to_be_bytes()[0]];
            replacement[0] = magnitudes[usize::from(bytes.len() > size_of::<f32>())];
            write_padded(replacement, 0, bytes);
        }
    }

    /// Applies a permutation of `range` to `number`: a Feistel network on the bits of the range's end, repeated until
    /// the result is in the range.
    fn permute_number(&self, mut number: u64, range: RangeInclusive<u64>) -> u64 {
        let bit_count = u64::BITS - range.end().leading_zeros();
        let low_mask = (1 << (bit_count / 2)) - 1;
        let high_mask = u64::MAX.unbounded_shr(u64::BITS - bit_count) & !low_mask;
        loop {
            for round in 0..FEISTEL_ROUND_COUNT {
                let mask = if round % 2 == 0 { low_mask } else { high_mask };
                let mut hasher = self.keyed_hasher;
                hasher.write_u64(number & !mask);
                hasher.write_u16(u16::from_be_bytes([round, bit_count as u8]));
                number ^= hasher.finish() & mask;
            }
            if range.contains(&number) {
                return number;
            }
        }
    }

    /// Replaces `body` with a pseudonym.
    ///
    /// The analysis identifies a body by its prefix and suffix, so their pseudonym does not depend on the middle. Two
    /// copies of a body then still match if the capture lost part of the middle of one.
    ///
    /// If `is_encoded`, the body consists of AMQP 1.0 sections and becomes one valid section of the same length.
    /// RabbitMQ delivers such a body unchanged to an AMQP 0-9-1 consumer, so it is also recognized by its descriptor.
    pub fn replace_body(&self, body: &mut [u8], is_encoded: bool) {
        let has_descriptor = body.len() > VALUE_DESCRIPTOR.len()
            && (body.starts_with(&VALUE_DESCRIPTOR) || body.starts_with(&SEQUENCE_DESCRIPTOR));
        let section_header = if is_encoded || has_descriptor { build_section_header(body) } else { Vec::new() };
        let encoded_length = body.len().to_be_bytes();

        let prefix_end = body.len().min(Body::AFFIX_LENGTH);
        let suffix_start = body.len().saturating_sub(Body::AFFIX_LENGTH).max(prefix_end);
        let (before_suffix, suffix) = body.split_at_mut(suffix_start);
        let (prefix, middle) = before_suffix.split_at_mut(prefix_end);
        let (original_header, prefix_content) = prefix.split_at_mut(section_header.len());

        self.replace_bytes(prefix_content, &[&encoded_length[..], original_header, suffix].concat());
        self.replace_bytes(middle, &encoded_length);
        original_header.copy_from_slice(&section_header);
        suffix.fill(FILL_BYTE);
    }

    /// Replaces `bytes` with a pseudonym that also depends on `context`.
    fn replace_bytes(&self, bytes: &mut [u8], context: &[u8]) {
        match bytes.len() {
            0 => {}
            1..MIN_DIGEST_LENGTH => self.permute_bytes(bytes, context),
            _ => write_hex_digest(self.compute_digest(&[context, bytes]), bytes),
        }
    }

    /// Applies a Feistel network whose halves are the high and the low nibbles of `bytes`. Unlike a truncated digest,
    /// it is a bijection.
    fn permute_bytes(&self, bytes: &mut [u8], context: &[u8]) {
        for round in 0..FEISTEL_ROUND_COUNT {
            let mut low_nibbles = [0; MIN_DIGEST_LENGTH];
            for (nibble, byte) in low_nibbles.iter_mut().zip(&*bytes) {
                *nibble = byte & 0x0f;
            }
            let round_output = self.compute_digest(&[context, &[round], &low_nibbles]);
            for (byte, mask) in bytes.iter_mut().zip(round_output.to_le_bytes()) {
                *byte = (*byte ^ (mask & 0xf0)).rotate_left(4);
            }
        }
    }

    fn compute_digest(&self, parts: &[&[u8]]) -> u128 {
        let mut hasher = self.keyed_hasher;
        for part in parts {
            hasher.write(part);
        }
        hasher.finish128().into()
    }
}

/// Writes as many of `bytes` as fit into `output`, and fills the rest with `padding`.
fn write_padded(bytes: impl IntoIterator<Item = u8>, padding: u8, output: &mut [u8]) {
    output.fill(padding);
    for (destination, byte) in output.iter_mut().zip(bytes) {
        *destination = byte;
    }
}

/// Writes as many hexadecimal digits of `digest` as fit into `output`, and pads the rest with [`FILL_BYTE`].
fn write_hex_digest(digest: u128, output: &mut [u8]) {
    let to_digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
    let digit_pairs = digest.to_le_bytes().map(|byte| [to_digit(byte >> 4), to_digit(byte & 0x0f)]);
    let digits = digit_pairs.as_flattened();
    let (start, padding) = output.split_at_mut(output.len().min(digits.len()));
    start.copy_from_slice(&digits[..start.len()]);
    padding.fill(FILL_BYTE);
}

/// Returns the start of an `amqp-value` section that is as long as `body`, or nothing if `body` is too short.
///
/// If `body` is one value of a fixed width, the section has the same type. Otherwise it is a binary.
fn build_section_header(body: &[u8]) -> Vec<u8> {
    let is_fixed_width = |layout: &ValueLayout| {
        layout.prefix_length == VALUE_DESCRIPTOR.len() + 1 && layout.get_total_length() == body.len()
    };
    let constructor = match ValueLayout::parse(body).ok().filter(is_fixed_width) {
        Some(layout) => Some(vec![layout.code]),
        None => ValueLayout::build_binary_prefix(body.len().saturating_sub(VALUE_DESCRIPTOR.len())),
    };
    constructor.map_or_else(Vec::new, |constructor| [&VALUE_DESCRIPTOR[..], &constructor].concat())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::wire::v10::format_code::STR32;

    fn pseudonymize_body(pseudonymizer: &Pseudonymizer, body: &[u8]) -> Vec<u8> {
        let mut body = body.to_vec();
        pseudonymizer.replace_body(&mut body, false);
        body
    }

    #[test]
    fn bodies_that_differ_in_one_byte_get_different_pseudonyms() {
        let pseudonymizer = Pseudonymizer::new().unwrap();
        for (length, index) in [(1, 0), (2, 1), (15, 0), (16, 15), (300, 299), (513, 256), (5000, 2500)] {
            let mut body = vec![b'a'; length];
            let mut pseudonyms = BTreeSet::new();
            for byte in 0..=u8::MAX {
                body[index] = byte;
                let pseudonym = pseudonymize_body(&pseudonymizer, &body);
                assert_eq!(pseudonym, pseudonymize_body(&pseudonymizer, &body));
                pseudonyms.insert(pseudonym);
            }
            assert_eq!(pseudonyms.len(), 256, "bodies of {length} bytes that differ at index {index}");
        }
    }

    #[test]
    fn different_short_strings_get_different_printable_pseudonyms() {
        let pseudonymizer = Pseudonymizer::new().unwrap();
        let mut pseudonyms = BTreeSet::new();
        for number in 0..3000 {
            let mut text = number.to_string().into_bytes();
            pseudonymizer.replace_string(&mut text);
            assert!(text.iter().all(|byte| PRINTABLE.contains(byte)) && pseudonyms.insert(text), "{number}");
        }
    }

    #[test]
    fn different_integers_get_different_pseudonyms_of_the_same_types() {
        let pseudonymizer = Pseudonymizer::new().unwrap();
        let get_types = |number: i128| {
            let signed = [i8::try_from(number).is_ok(), i16::try_from(number).is_ok(), i64::try_from(number).is_ok()];
            (signed, u8::try_from(number).is_ok(), u32::try_from(number).is_ok(), u64::try_from(number).is_ok())
        };
        let mut pseudonyms = BTreeSet::new();
        for number in (-300..300).chain([i64::MIN.into(), i64::MAX.into(), u32::MAX.into(), u64::MAX.into()]) {
            let pseudonym = pseudonymizer.permute_integer(number);
            assert!(get_types(pseudonym) == get_types(number) && pseudonyms.insert(pseudonym), "{number}");
        }
    }

    #[test]
    fn each_key_gives_different_pseudonyms() {
        let pseudonymize_with_new_key = || pseudonymize_body(&Pseudonymizer::new().unwrap(), b"a guessable body text");
        assert_ne!(pseudonymize_with_new_key(), pseudonymize_with_new_key());
    }

    #[test]
    fn encoded_body_remains_one_complete_value() {
        let pseudonymizer = Pseudonymizer::new().unwrap();
        for length in [0, 3, 252, 253, 1000] {
            let body = [&VALUE_DESCRIPTOR[..], &[STR32], &(length as u32).to_be_bytes(), &vec![b'a'; length]].concat();
            let layout = ValueLayout::parse(&pseudonymize_body(&pseudonymizer, &body)).unwrap();
            assert_eq!(layout.get_total_length(), body.len());
        }
    }
}
