//! The key schedules and record protection of TLS 1.2 (RFC 5246, 5288 and 7905) and TLS 1.3 (RFC 8446).

use ring::aead::{self, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::{hkdf, hmac};
use tls_parser::{TlsCipherEnc, TlsCipherEncMode, TlsCipherSuite, TlsPRF};

use super::deframer::{HEADER_LENGTH, TlsRecord};
use super::event::{CipherSuiteId, TlsVersion};
use super::keylog::{Random, Secret};
use crate::base::{PerSide, Side};

/// The length in bytes of a TLS 1.2 master secret.
pub const MASTER_SECRET_LENGTH: usize = 48;
/// The length in bytes of the nonce part that each AES-GCM record of TLS 1.2 carries before its ciphertext.
const GCM_EXPLICIT_NONCE_LENGTH: usize = 8;
/// The length in bytes of an encoded record sequence number.
const SEQUENCE_NUMBER_LENGTH: usize = size_of::<u64>();

/// The algorithms of a supported cipher suite.
#[derive(Clone, Copy)]
pub struct CipherSuite {
    aead: &'static aead::Algorithm,
    hash: hkdf::Algorithm,
}

impl CipherSuite {
    /// Returns the suite with `id`, or `None` if the suite or `version` is not supported.
    pub fn from_id(version: TlsVersion, id: CipherSuiteId) -> Option<Self> {
        let suite = TlsCipherSuite::from_id(id.0)?;
        let aead = match (suite.enc, suite.enc_mode, suite.enc_size) {
            (TlsCipherEnc::Aes, TlsCipherEncMode::Gcm, 128) => &aead::AES_128_GCM,
            (TlsCipherEnc::Aes, TlsCipherEncMode::Gcm, 256) => &aead::AES_256_GCM,
            (TlsCipherEnc::Chacha20_Poly1305, ..) => &aead::CHACHA20_POLY1305,
            _ => return None,
        };
        let hash = if suite.prf == TlsPRF::Sha384 { hkdf::HKDF_SHA384 } else { hkdf::HKDF_SHA256 };
        matches!(version, TlsVersion::TLS_1_2 | TlsVersion::TLS_1_3).then_some(Self { aead, hash })
    }

    /// Returns the length in bytes of a TLS 1.3 traffic secret, which is the output length of the hash.
    pub fn get_secret_length(self) -> usize {
        hkdf::KeyType::len(&self.hash)
    }

    /// Computes `HKDF-Expand-Label(secret, label, "", length)` of TLS 1.3.
    fn expand_label(self, secret: &[u8], label: &str, length: usize) -> Option<Secret> {
        struct OutputLength(usize);

        impl hkdf::KeyType for OutputLength {
            fn len(&self) -> usize {
                self.0
            }
        }

        const LABEL_PREFIX: &[u8] = b"tls13 ";
        const EMPTY_CONTEXT: &[u8] = &[0];
        let encoded_length = (length as u16).to_be_bytes();
        let label_length = [(LABEL_PREFIX.len() + label.len()) as u8];
        let hkdf_label = [&encoded_length[..], &label_length, LABEL_PREFIX, label.as_bytes(), EMPTY_CONTEXT];
        let key = hkdf::Prk::new_less_safe(self.hash, secret);
        let mut output = Secret::from_elem(0, length);
        key.expand(&hkdf_label, OutputLength(length)).ok()?.fill(&mut output).ok()?;
        Some(output)
    }

    /// Computes at least `length` bytes of `P_hash(secret, seed)` (RFC 5246, section 5).
    fn compute_p_hash(self, secret: &[u8], seed: &[u8], length: usize) -> Vec<u8> {
        let key = hmac::Key::new(self.hash.hmac_algorithm(), secret);
        let mut output = Vec::new();
        // The specification calls this value A(i).
        let mut chain_value = hmac::sign(&key, seed);
        while output.len() < length {
            output.extend_from_slice(hmac::sign(&key, &[chain_value.as_ref(), seed].concat()).as_ref());
            chain_value = hmac::sign(&key, chain_value.as_ref());
        }
        output
    }
}

/// The key and IV that protect the records of one direction until the next key change.
pub struct TrafficKey {
    suite: CipherSuite,
    key: LessSafeKey,
    /// The static part of the nonce. An IV that is shorter than the nonce is padded with zeros.
    iv: [u8; NONCE_LEN],
    /// The number of nonce bytes at the start of each record's payload.
    explicit_nonce_length: usize,
    /// The traffic secret from which the key was derived in TLS 1.3, or `None` in TLS 1.2.
    secret: Option<Secret>,
}

impl TrafficKey {
    /// Derives the write key of `sender` from `master_secret` and the hello `randoms` (RFC 5246, section 6.3).
    pub fn derive_tls_1_2(
        suite: CipherSuite,
        master_secret: &[u8],
        randoms: PerSide<Random>,
        sender: Side,
    ) -> Option<Self> {
        let explicit_nonce_length = if suite.aead == &aead::CHACHA20_POLY1305 { 0 } else { GCM_EXPLICIT_NONCE_LENGTH };
        let key_length = suite.aead.key_len();
        let iv_length = NONCE_LEN - explicit_nonce_length;
        let seed = [b"key expansion", &randoms[Side::Broker][..], &randoms[Side::Client]].concat();
        // The key block contains the client's key, the server's key, the client's IV and the server's IV.
        let key_block = suite.compute_p_hash(master_secret, &seed, 2 * (key_length + iv_length));
        let (keys, ivs) = key_block.split_at(2 * key_length);
        let mut iv = [0; NONCE_LEN];
        iv[..iv_length].copy_from_slice(ivs.chunks(iv_length).nth(sender as usize)?);
        let key = UnboundKey::new(suite.aead, keys.chunks(key_length).nth(sender as usize)?).ok()?;
        Some(Self { suite, key: LessSafeKey::new(key), iv, explicit_nonce_length, secret: None })
    }

    /// Derives a write key from its traffic `secret` (RFC 8446, section 7.3).
    pub fn derive_tls_1_3(suite: CipherSuite, secret: &[u8]) -> Option<Self> {
        let key = UnboundKey::new(suite.aead, &suite.expand_label(secret, "key", suite.aead.key_len())?).ok()?;
        let iv = suite.expand_label(secret, "iv", NONCE_LEN)?[..].try_into().ok()?;
        Some(Self { suite, key: LessSafeKey::new(key), iv, explicit_nonce_length: 0, secret: Some(secret.into()) })
    }

    /// Derives the key that follows a `KeyUpdate` (RFC 8446, section 7.2). Returns `None` in TLS 1.2.
    pub fn derive_next_key(&self) -> Option<Self> {
        let secret = self.secret.as_ref()?;
        Self::derive_tls_1_3(self.suite, &self.suite.expand_label(secret, "traffic upd", secret.len())?)
    }

    /// Decrypts `record` into `plaintext`, and returns the type of its content. Returns `None` if the record does not
    /// authenticate with this key and `sequence_number`.
    pub fn decrypt_record(&self, record: TlsRecord<'_>, sequence_number: u64, plaintext: &mut Vec<u8>) -> Option<u8> {
        let is_tls_1_3 = self.secret.is_some();
        let (explicit_nonce, ciphertext) = record.get_payload().split_at_checked(self.explicit_nonce_length)?;
        let plaintext_length = ciphertext.len().checked_sub(self.suite.aead.tag_len())?;
        let sequence_bytes = sequence_number.to_be_bytes();

        let record_nonce = if explicit_nonce.is_empty() { &sequence_bytes } else { explicit_nonce };
        let mut nonce = self.iv;
        for (nonce_byte, record_byte) in nonce[NONCE_LEN - record_nonce.len()..].iter_mut().zip(record_nonce) {
            *nonce_byte ^= record_byte;
        }

        // TLS 1.3 authenticates the record header. TLS 1.2 authenticates the sequence number, followed by the header
        // with the plaintext length in its length field.
        let mut tls_1_2_aad = [0; SEQUENCE_NUMBER_LENGTH + HEADER_LENGTH];
        let (aad_sequence, aad_header) = tls_1_2_aad.split_at_mut(SEQUENCE_NUMBER_LENGTH);
        aad_sequence.copy_from_slice(&sequence_bytes);
        aad_header.copy_from_slice(record.get_header());
        aad_header[HEADER_LENGTH - size_of::<u16>()..].copy_from_slice(&(plaintext_length as u16).to_be_bytes());
        let aad = if is_tls_1_3 { record.get_header() } else { &tls_1_2_aad };

        plaintext.clear();
        plaintext.extend_from_slice(ciphertext);
        self.key.open_in_place(Nonce::assume_unique_for_key(nonce), Aad::from(aad), plaintext).ok()?;
        plaintext.truncate(plaintext_length);
        if !is_tls_1_3 {
            return Some(record.get_content_type());
        }
        // In TLS 1.3, the content is followed by its type and then by zero padding.
        let content_type_index = plaintext.iter().rposition(|&byte| byte != 0)?;
        plaintext.truncate(content_type_index + 1);
        plaintext.pop()
    }
}
