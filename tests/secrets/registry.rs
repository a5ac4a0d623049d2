//! Generates secrets, and searches an output for any part of one.

use std::collections::HashSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use crate::support::rng::SeededRng;

const ALPHANUMERIC: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
const WORD_LENGTH: usize = 10;
/// An output with this many consecutive bytes of a secret has leaked it.
const FRAGMENT_LENGTH: usize = 6;

/// The fragments of every secret that was generated, as text and in Base64.
#[derive(Default)]
pub struct SecretRegistry {
    fragments: HashSet<Vec<u8>>,
    words: Vec<String>,
}

impl SecretRegistry {
    /// Returns random letters with at least one digit and one capital.
    pub fn create_word(&mut self, rng: &mut SeededRng) -> String {
        let mut word: Vec<u8> = (0..WORD_LENGTH).map(|_| rng.choose(ALPHANUMERIC)).collect();
        word[rng.next_below(WORD_LENGTH / 2)] = rng.choose(b"0123456789");
        word[WORD_LENGTH / 2 + rng.next_below(WORD_LENGTH / 2)] = rng.choose(b"JKQXZ");
        let encodings = (0..3).map(|offset| STANDARD_NO_PAD.encode(&word[offset..offset + 6]).into_bytes());
        for encoding in encodings.chain([word.clone()]) {
            self.fragments.extend(encoding.windows(FRAGMENT_LENGTH).map(Vec::from));
        }
        let word = String::from_utf8(word).unwrap();
        self.words.push(word.clone());
        word
    }

    /// Returns two random words, with or without one of `punctuation` between them.
    pub fn create_secret(&mut self, rng: &mut SeededRng, punctuation: &str) -> String {
        let separator = punctuation.chars().nth(rng.next_below(punctuation.len() * 3 / 2 + 1));
        [self.create_word(rng), separator.into_iter().collect(), self.create_word(rng)].concat()
    }

    /// Returns a regular expression that matches each word of each secret.
    pub fn build_pattern(&self) -> String {
        self.words.join("|")
    }

    /// Returns the surroundings of the first fragment of a secret in `output`.
    pub fn find_leak(&self, output: &[u8]) -> Option<String> {
        let offset = output.windows(FRAGMENT_LENGTH).position(|window| self.fragments.contains(window))?;
        Some(output[offset.saturating_sub(200)..output.len().min(offset + 40)].escape_ascii().to_string())
    }
}
