//! The 64-bit identity of a message on a route.

use crate::model::digest::combine_digests;

/// This bit of `Identity::variant` is set if the complete body is in the capture.
const COMPLETE_BODY_BIT: u32 = 1 << 31;
/// For a message with an id, these bits of `Identity::variant` digest the headers.
const HEADER_MASK: u32 = 0xff;
/// The bits of `Identity::variant` between `HEADER_MASK` and `COMPLETE_BODY_BIT` select the sample.
const SAMPLE_BIT_COUNT: u32 = 31 - HEADER_MASK.count_ones();

/// Messages with equal identities are identical: nothing on the wire distinguishes their deliveries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    /// The digest of the route and of the parts of the message that a gap in the middle of its body does not affect.
    pub key: u32,
    /// Further bits of that digest, combined with the digest of the complete body.
    pub variant: u32,
}

impl Identity {
    /// `body_digest` is `None` if bytes of the body are missing. `headers_digest` is `None` if `key_digest` covers the
    /// headers.
    #[inline]
    pub fn new(key_digest: u64, body_digest: Option<u64>, headers_digest: Option<u64>) -> Self {
        let high_bits = (key_digest >> 32) as u32;
        let variant = match body_digest {
            Some(body_digest) => (high_bits ^ (body_digest >> 32) as u32) | COMPLETE_BODY_BIT,
            None => high_bits & !COMPLETE_BODY_BIT,
        };
        let variant = headers_digest.map_or(variant, |digest| variant & !HEADER_MASK | digest as u32 & HEADER_MASK);
        Self { key: key_digest as u32, variant }
    }

    /// Returns an unrelated identity for each `salt`.
    pub fn with_salt(self, salt: u64) -> Self {
        let digest = combine_digests(self.to_bits(), salt);
        let variant = (digest >> 32) as u32 & !COMPLETE_BODY_BIT | self.variant & COMPLETE_BODY_BIT;
        Self { key: digest as u32, variant }
    }

    /// Returns the identity with a key that also depends on the variant.
    pub fn with_variant_in_key(self) -> Self {
        Self { key: self.with_salt(0).key, ..self }
    }

    #[inline]
    pub fn to_bits(self) -> u64 {
        u64::from(self.key) << 32 | u64::from(self.variant)
    }

    #[inline]
    pub fn has_complete_body(self) -> bool {
        self.variant & COMPLETE_BODY_BIT != 0
    }

    /// Returns whether two different identities can be observations of one message: if one body is incomplete, or if
    /// the message `has_id` and only its headers differ, as after a conversion between protocol versions.
    pub fn is_similar_to(self, other: Self, has_id: bool) -> bool {
        let has_equal_body = (self.variant ^ other.variant) & !HEADER_MASK == 0;
        self.key == other.key && (self.has_complete_body() != other.has_complete_body() || (has_id && has_equal_body))
    }

    /// Returns whether the message is in a sample of one in `2 ^ shift`. Each sample is a subset of the larger ones.
    #[inline]
    pub fn is_in_sample(self, shift: u32) -> bool {
        shift <= SAMPLE_BIT_COUNT && (self.variant >> HEADER_MASK.count_ones()).trailing_zeros() >= shift
    }
}
