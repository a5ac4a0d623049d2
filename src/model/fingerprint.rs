//! The two digests of a message body, neither of which depends on frames or segments.
//!
//! The affix digest covers the size, the prefix and the suffix, so it survives a gap in the middle. The body digest adds
//! a checksum of all bytes.

use std::num::NonZeroU64;
use std::ops::Range;

use crc32fast::Hasher;

use super::digest::{combine_digests, digest_bytes, to_nonzero_digest};
use super::message::Message;
use super::message_metadata::MessageMetadata;
use crate::wire::Body;

/// The affixes of a body up to this size are the whole body.
const MAX_AFFIXES_LENGTH: u64 = 2 * Body::AFFIX_LENGTH as u64;

/// Digests up to [`Body::AFFIX_LENGTH`] bytes each of `prefix` and `suffix`, which do not overlap, and `body_size`.
#[inline(always)]
fn digest_affixes(prefix: &[u8], suffix: &[u8], body_size: u64) -> NonZeroU64 {
    let digest = match suffix {
        [] => digest_bytes(prefix),
        _ => combine_digests(digest_bytes(prefix), digest_bytes(suffix)),
    };
    to_nonzero_digest(digest ^ body_size)
}

/// Sets both digests of `metadata` from `body`, which is the whole body of its message.
#[inline(always)]
pub(super) fn set_body_digests(metadata: &mut MessageMetadata, body: &Body<'_>) {
    set_digests(metadata, compute_affix_digest(body), || body.compute_checksum());
}

#[inline]
fn set_digests(
    metadata: &mut MessageMetadata,
    affix_digest: Option<NonZeroU64>,
    get_checksum: impl FnOnce() -> Option<u32>,
) {
    metadata.affix_digest = affix_digest;
    metadata.body_digest = match affix_digest {
        Some(digest) if metadata.size_bytes > MAX_AFFIXES_LENGTH => {
            get_checksum().map(|checksum| to_nonzero_digest(combine_digests(digest.get(), checksum.into())))
        }
        _ => affix_digest,
    };
}

/// Returns `None` if the prefix or the suffix of `body` was not captured.
#[inline(always)]
fn compute_affix_digest(body: &Body<'_>) -> Option<NonZeroU64> {
    let size = body.size as usize;
    let prefix_length = size.min(Body::AFFIX_LENGTH);
    let suffix_length = (size - prefix_length).min(Body::AFFIX_LENGTH);
    let prefix = body.prefix.get(..prefix_length)?;
    let suffix = &body.suffix[body.suffix.len().checked_sub(suffix_length)?..];
    Some(digest_affixes(prefix, suffix, body.size.into()))
}

/// Computes the digests of a body that arrives in several frames.
#[derive(Default)]
pub struct BodyFingerprinter {
    /// The bytes of the body's prefix and suffix that have arrived so far.
    affixes: Vec<u8>,
    /// The CRC-32 of the chunks so far, or `None` if bytes are missing.
    checksum: Option<u32>,
    /// The total size of the chunks so far, including bytes that were not captured.
    pub received_bytes: u64,
}

impl BodyFingerprinter {
    const AFFIX_LENGTH: u64 = Body::AFFIX_LENGTH as u64;

    #[inline]
    pub(super) fn reset(&mut self) {
        self.affixes.clear();
        self.checksum = Some(0);
        self.received_bytes = 0;
    }

    /// Adds the next `chunk` of the body of `message`, and stores up to `body_limit` bytes of that body in `message`.
    /// The last chunk sets the digests of `message`.
    #[inline(always)]
    pub(super) fn add_chunk(&mut self, chunk: &Body<'_>, message: &mut Message, body_limit: usize) {
        let chunk_offset = self.received_bytes;
        if body_limit > 0 && message.get_body().len() as u64 == chunk_offset {
            message.append_body(chunk.prefix, body_limit);
        }
        self.received_bytes += u64::from(chunk.size);
        if chunk_offset == 0 && self.received_bytes == message.metadata.size_bytes {
            set_body_digests(&mut message.metadata, chunk);
        } else {
            self.collect_affixes(*chunk, chunk_offset, message);
        }
    }

    /// Copies the bytes of `chunk`, which starts at `chunk_offset`, that belong to the prefix or the suffix of the
    /// body, and adds `chunk` to the checksum.
    #[inline(never)]
    fn collect_affixes(&mut self, chunk: Body<'_>, chunk_offset: u64, message: &mut Message) {
        self.checksum = self.checksum.zip(chunk.compute_checksum()).map(|(earlier, own)| {
            let mut hasher = Hasher::new_with_initial(earlier);
            hasher.combine(&Hasher::new_with_initial_len(own, chunk.size.into()));
            hasher.finalize()
        });
        let body_size = message.metadata.size_bytes;
        let chunk_end = self.received_bytes;
        let prefix_range = 0..body_size.min(Self::AFFIX_LENGTH);
        let suffix_range = body_size.saturating_sub(Self::AFFIX_LENGTH).max(Self::AFFIX_LENGTH)..body_size;
        for affix in [prefix_range, suffix_range] {
            let overlap = affix.start.max(chunk_offset)..affix.end.min(chunk_end);
            if !overlap.is_empty() {
                let range = (overlap.start - chunk_offset) as usize..(overlap.end - chunk_offset) as usize;
                self.affixes.extend_from_slice(get_captured_bytes(&chunk, range).unwrap_or_default());
            }
        }
        if chunk_end == body_size && self.affixes.len() as u64 == body_size.min(MAX_AFFIXES_LENGTH) {
            let (prefix, suffix) = self.affixes.split_at(self.affixes.len().min(Body::AFFIX_LENGTH));
            set_digests(&mut message.metadata, Some(digest_affixes(prefix, suffix, body_size)), || self.checksum);
        }
    }
}

/// Returns the bytes at `range` of `chunk`, if they lie within its captured prefix or within its captured suffix.
fn get_captured_bytes<'a>(chunk: &Body<'a>, range: Range<usize>) -> Option<&'a [u8]> {
    let suffix_offset = (chunk.size as usize).saturating_sub(chunk.suffix.len());
    let get_from_suffix = || chunk.suffix.get(range.start.checked_sub(suffix_offset)?..range.end - suffix_offset);
    chunk.prefix.get(range.clone()).or_else(get_from_suffix)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_chunked_digest(body: &[u8], chunk_size: usize) -> NonZeroU64 {
        let mut message = Message::default();
        message.metadata.size_bytes = body.len() as u64;
        let mut fingerprinter = BodyFingerprinter::default();
        fingerprinter.reset();
        for bytes in body.chunks(chunk_size) {
            fingerprinter.add_chunk(&Body::from_bytes(bytes), &mut message, 0);
        }
        message.metadata.body_digest.unwrap()
    }

    #[test]
    fn body_digest_depends_on_every_part_and_not_on_the_chunk_size() {
        for size in [1, 255, 256, 257, 511, 512, 513, 5000] {
            let body: Vec<u8> = (0..size).map(|offset| (offset * 7) as u8).collect();
            let expected = compute_chunked_digest(&body, size);
            for chunk_size in [1, 100, 300, 4088] {
                assert_eq!(compute_chunked_digest(&body, chunk_size), expected);
            }
            for offset in [0, size / 2, size - 1] {
                let mut changed = body.clone();
                changed[offset] ^= 1;
                assert_ne!(compute_chunked_digest(&changed, 300), expected);
            }
        }
    }
}
