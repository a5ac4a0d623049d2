//! The retained parts of a message body.

/// The prefix and the suffix of a body frame, or of the body of an AMQP 1.0 message.
///
/// Bodies are not buffered, so only a checksum remains of the middle of one that spans segments.
/// The two slices can overlap.
#[derive(Clone, Copy, Debug)]
pub struct Body<'a> {
    /// The first bytes: at least [`Self::AFFIX_LENGTH`] of them, unless the body is shorter or they contain a gap.
    pub prefix: &'a [u8],
    /// The last bytes: at least [`Self::AFFIX_LENGTH`] of them, unless the body is shorter or they contain a gap.
    pub suffix: &'a [u8],
    /// The size of the complete body in bytes.
    pub size: u32,
    /// The number of bytes of the body that lie in gaps.
    pub missing_length: u32,
    /// The CRC-32 of the complete body, if `prefix` is shorter than the body and no byte is missing.
    pub checksum: u32,
}

impl<'a> Body<'a> {
    /// The minimum number of bytes that are retained from each end of a body.
    pub const AFFIX_LENGTH: usize = 256;

    /// Returns the body that consists of `bytes`.
    #[inline]
    pub fn from_bytes(bytes: &'a [u8]) -> Self {
        Self { prefix: bytes, suffix: bytes, size: bytes.len() as u32, missing_length: 0, checksum: 0 }
    }

    /// Returns the CRC-32 of the complete body, or `None` if bytes are missing. Unlike a hash, the checksums of
    /// consecutive frames can be combined, so the frames of different channels need no state while they interleave.
    pub fn compute_checksum(&self) -> Option<u32> {
        let is_retained = self.prefix.len() == self.size as usize;
        (self.missing_length == 0).then(|| if is_retained { crc32fast::hash(self.prefix) } else { self.checksum })
    }
}

/// Returns the CRC-32 of the bytes whose CRC-32 is `checksum`, followed by `bytes`.
pub(super) fn extend_checksum(checksum: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
    hasher.update(bytes);
    hasher.finalize()
}
