//! Bytes and ranges that are addressed by stream offset.
//!
//! A stream offset counts bytes from the point at which the source began to follow one direction of a stream. It
//! includes the bytes in gaps, and it does not wrap.

use std::ops::Range;

use crate::base::PacketRef;

/// A half-open range of stream offsets. Unlike [`Range`], it is `Copy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamRange {
    pub start: u64,
    pub end: u64,
}

impl StreamRange {
    /// Returns the range of `length` bytes that begins at offset `start`.
    #[inline]
    pub fn with_length(start: u64, length: usize) -> Self {
        Self { start, end: start + length as u64 }
    }

    pub fn len(self) -> u64 {
        self.end - self.start
    }

    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    pub fn to_range(self) -> Range<u64> {
        self.start..self.end
    }
}

/// Contiguous bytes of one direction, with their position and the packet that carried them.
#[derive(Clone, Copy)]
pub struct StreamChunk<'a> {
    /// The stream offset of `bytes[0]`.
    pub offset: u64,
    pub bytes: &'a [u8],
    pub packet_ref: PacketRef,
    /// Whether a write of the sender ends with `bytes`, which makes a frame boundary likely.
    pub ends_write: bool,
}

impl<'a> StreamChunk<'a> {
    /// Returns the stream offset of `suffix`, which must be a suffix of `self.bytes`.
    #[inline]
    pub fn get_suffix_offset(&self, suffix: &[u8]) -> u64 {
        self.offset + (self.bytes.len() - suffix.len()) as u64
    }

    /// Returns the chunk that consists of `suffix`, which must be a suffix of `self.bytes`.
    #[inline]
    pub fn with_suffix(&self, suffix: &'a [u8]) -> Self {
        Self { offset: self.get_suffix_offset(suffix), bytes: suffix, ..*self }
    }

    pub fn to_owned_chunk(self) -> OwnedChunk {
        OwnedChunk { offset: self.offset, bytes: self.bytes.to_vec() }
    }
}

/// A copy of contiguous bytes of one direction, which outlives their packets.
#[derive(Default)]
pub struct OwnedChunk {
    /// The stream offset of `bytes[0]`.
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl OwnedChunk {
    /// Borrows the bytes as a chunk that is attributed to `packet_ref`.
    pub fn as_chunk(&self, packet_ref: PacketRef, ends_write: bool) -> StreamChunk<'_> {
        StreamChunk { offset: self.offset, bytes: &self.bytes, packet_ref, ends_write }
    }
}
