//! An incremental parser and a store for the NSS key log format.
//!
//! [`KeyLog`] does not implement `Debug`, so that no secret can be printed by accident.

use foldhash::fast::RandomState;
use hashlink::LinkedHashMap;
use smallvec::SmallVec;

use crate::base::{Limit, Side};

/// The length in bytes of a secret under SHA-256.
const MIN_SECRET_LENGTH: usize = 32;
/// The length in bytes of a secret under SHA-384, and of a TLS 1.2 master secret.
const MAX_SECRET_LENGTH: usize = 48;
/// Lines are truncated to this many bytes, which is several times the length of a line with a secret.
const MAX_LINE_LENGTH: usize = 1024;

/// The random value in a hello message. That of the `ClientHello` identifies a connection in a key log.
pub(super) type Random = [u8; 32];
/// The bytes of one secret from a key log.
pub(super) type Secret = SmallVec<[u8; MAX_SECRET_LENGTH]>;

/// The purpose of a secret. A [`Side`] is the peer that encrypts with it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum SecretLabel {
    /// The TLS 1.2 master secret, which serves both directions.
    Master,
    /// A TLS 1.3 handshake traffic secret.
    Handshake(Side),
    /// The first TLS 1.3 application traffic secret.
    Traffic(Side),
}

/// The labels that decryption needs. Lines with other labels are ignored.
const LABELS: [(&[u8], SecretLabel); 5] = [
    (b"CLIENT_RANDOM", SecretLabel::Master),
    (b"CLIENT_HANDSHAKE_TRAFFIC_SECRET", SecretLabel::Handshake(Side::Client)),
    (b"SERVER_HANDSHAKE_TRAFFIC_SECRET", SecretLabel::Handshake(Side::Broker)),
    (b"CLIENT_TRAFFIC_SECRET_0", SecretLabel::Traffic(Side::Client)),
    (b"SERVER_TRAFFIC_SECRET_0", SecretLabel::Traffic(Side::Broker)),
];

/// The key under which a secret is stored.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SecretId {
    client_random: Random,
    label: SecretLabel,
}

/// The secrets from all key logs of a run.
#[derive(Default)]
pub struct KeyLog {
    /// The secrets in order of first insertion, limited to [`Limit::TlsSecrets`] entries.
    secrets: LinkedHashMap<SecretId, Secret, RandomState>,
    /// The current, unterminated line in upper case.
    partial_line: Vec<u8>,
    is_in_use: bool,
    /// Whether a secret was evicted since the last call of [`Self::take_overflow`].
    has_overflowed: bool,
}

impl KeyLog {
    /// Parses `text`, the next part of a key log, which can start and end within a line. Returns the number of lines
    /// that `text` contributes to and that contain a secret.
    pub fn append_text(&mut self, text: &[u8]) -> usize {
        self.is_in_use = true;
        let mut secret_count = 0;
        for fragment in text.split_inclusive(is_line_terminator) {
            let previous_length = self.partial_line.len();
            // The format is printable ASCII, and a log has no single encoding to decode: several programs append to it,
            // such as a client to a file that PowerShell created as UTF-16.
            let characters = fragment.iter().filter(|byte| matches!(byte, b' '..=b'~' | b'\t'));
            self.partial_line.extend(characters.map(u8::to_ascii_uppercase).take(MAX_LINE_LENGTH - previous_length));
            // The last line may never be terminated, so a line is parsed each time it grows.
            if self.partial_line.len() > previous_length
                && let Some((id, secret)) = parse_line(&self.partial_line)
            {
                self.insert_secret(id, secret);
                secret_count += 1;
            }
            if fragment.last().is_some_and(is_line_terminator) {
                self.partial_line.clear();
            }
        }
        secret_count
    }

    /// Stores `secret`, and evicts the oldest one if there are too many.
    fn insert_secret(&mut self, id: SecretId, secret: Secret) {
        self.secrets.replace(id, secret);
        if self.secrets.len() > Limit::TlsSecrets.get_value() {
            self.secrets.pop_front();
            self.has_overflowed = true;
        }
    }

    /// Returns whether the run has a key log, even if that is still empty.
    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    /// Returns whether a secret was evicted since the last call.
    pub fn take_overflow(&mut self) -> bool {
        std::mem::take(&mut self.has_overflowed)
    }

    /// Returns the secret for `client_random` and `label` if it has `length` bytes. A shorter one comes from a line
    /// that is still being written.
    pub(super) fn get_secret(&self, client_random: Random, label: SecretLabel, length: usize) -> Option<&[u8]> {
        let secret = self.secrets.get(&SecretId { client_random, label })?;
        (secret.len() == length).then_some(secret)
    }
}

fn is_line_terminator(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// Parses a `line` of the form `LABEL CLIENT_RANDOM SECRET`.
///
/// The fields are read from the end, because the unterminated last line of one log can precede the first of the next.
fn parse_line(line: &[u8]) -> Option<(SecretId, Secret)> {
    if line.trim_ascii_start().starts_with(b"#") {
        return None;
    }
    let mut fields = line.rsplit(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
    let secret = parse_secret(fields.next()?)?;
    let mut client_random = Random::default();
    hex::decode_to_slice(fields.next()?, &mut client_random).ok()?;
    let label_field = fields.next()?;
    let (_, label) = LABELS.into_iter().find(|(name, _)| label_field.ends_with(name))?;
    Some((SecretId { client_random, label }, secret))
}

/// Decodes the hexadecimal `digits` of a secret. Returns `None` unless its length suits a supported cipher suite.
fn parse_secret(digits: &[u8]) -> Option<Secret> {
    let length = digits.len() / 2;
    if !matches!(length, MIN_SECRET_LENGTH | MAX_SECRET_LENGTH) {
        return None;
    }
    let mut secret = Secret::from_elem(0, length);
    hex::decode_to_slice(digits, &mut secret).ok()?;
    Some(secret)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn undecoded_utf16_and_byte_order_marks_are_accepted_in_fragments() {
        let text = format!("\u{feff}# comment\r\n\u{feff}CLIENT_RANDOM {} {}\r\n", "01".repeat(32), "aB".repeat(48));
        let utf16_le = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let utf16_be = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [utf16_le, utf16_be, text.into_bytes()] {
            let mut key_log = KeyLog::default();
            for fragment in bytes.chunks(3) {
                key_log.append_text(fragment);
            }
            assert_eq!(key_log.get_secret([1; 32], SecretLabel::Master, 48), Some(&[0xab; 48][..]));
        }
    }
}
