//! Non-cryptographic 64-bit digests that identify messages and findings.

use std::hash::{BuildHasher, Hash, Hasher};
use std::num::NonZeroU64;

/// The seed is fixed so that every run gives the same result. Hash tables hash a digest again with a random seed.
const SEED: foldhash::fast::FixedState = foldhash::fast::FixedState::with_seed(0x616d_7170);

#[inline]
pub fn compute_digest(value: impl Hash) -> u64 {
    SEED.hash_one(value)
}

/// Digests `bytes` without the length prefix that `Hash` adds, which costs as much as hashing a short name.
#[inline(always)]
pub(super) fn digest_bytes(bytes: &[u8]) -> u64 {
    let mut hasher = SEED.build_hasher();
    hasher.write(bytes);
    hasher.finish()
}

/// Digests an ordered pair of digests.
#[inline]
pub(super) fn combine_digests(first: u64, second: u64) -> u64 {
    compute_digest(u128::from(first) << 64 | u128::from(second))
}

/// Sets the lowest bit of `digest`, so that an `Option` of the result needs only 8 bytes.
#[inline]
pub(super) fn to_nonzero_digest(digest: u64) -> NonZeroU64 {
    NonZeroU64::MIN | digest
}
