//! The recent original bytes of one stream, addressed by stream offset.
//!
//! The decoder retains only the prefix and suffix of a body, and reports a frame when its last byte arrives. This
//! buffer supplies the bytes of the stream ranges that the decoder reports.

use std::borrow::Cow;

use super::streams::{FILL_BYTE, StreamOffset};
use crate::stream::StreamRange;

/// The maximum number of bytes that are buffered for one frame, and for all incomplete messages together.
pub const MAX_BUFFERED_BYTES: u64 = 256 << 20;
/// The number of bytes that are retained outside a frame. It exceeds what the decoder buffers to resynchronize.
const MAX_UNFRAMED_BYTES: u64 = 5 << 20;
/// The longest gap in bytes that is padded. A longer gap empties the buffer, so its frame becomes fill bytes.
const MAX_GAP_LENGTH: u64 = 1 << 20;
/// The capacity in bytes that is retained in addition to twice the buffered length.
const SPARE_CAPACITY: usize = 4096;

/// A sliding window over one direction of a connection.
pub struct StreamBuffer {
    stream_id: u64,
    /// The bytes from `start_offset` on, with [`FILL_BYTE`] in the gaps.
    bytes: Vec<u8>,
    start_offset: u64,
    /// The bytes before this offset are no longer needed.
    consumed_offset: u64,
    /// Whether the decoder has started a frame at `consumed_offset`, and will report it later.
    pub has_partial_frame: bool,
}

impl StreamBuffer {
    pub fn new(stream_id: u64) -> Self {
        Self { stream_id, bytes: Vec::new(), start_offset: 0, consumed_offset: 0, has_partial_frame: false }
    }

    /// Returns the position in the scrubbed streams that corresponds to `offset` in this stream.
    #[inline]
    pub fn get_position(&self, offset: u64) -> StreamOffset {
        StreamOffset { stream_id: self.stream_id, offset }
    }

    /// Returns the offset after the last byte that was pushed.
    #[inline]
    pub fn get_end_offset(&self) -> u64 {
        self.start_offset + self.bytes.len() as u64
    }

    /// Appends `bytes`, which start at `offset`. That offset may follow a gap, or go back to bytes that arrived late.
    pub fn push(&mut self, offset: u64, bytes: &[u8]) {
        let end_offset = self.get_end_offset();
        if offset < end_offset {
            self.consumed_offset = offset;
        }
        if offset <= self.consumed_offset || offset > end_offset + MAX_GAP_LENGTH {
            self.bytes.clear();
            self.start_offset = offset;
            self.shrink_capacity(bytes.len());
        } else {
            let max_length = if self.has_partial_frame { MAX_BUFFERED_BYTES } else { MAX_UNFRAMED_BYTES };
            self.evict_before(self.consumed_offset.max(end_offset.saturating_sub(max_length)));
            self.bytes.resize((offset - self.start_offset) as usize, FILL_BYTE);
        }
        self.bytes.extend_from_slice(bytes);
    }

    /// Drops the bytes before `offset` once they are more than half of the buffer, which keeps the copying linear.
    fn evict_before(&mut self, offset: u64) {
        let stale_length = offset.clamp(self.start_offset, self.get_end_offset()) - self.start_offset;
        if stale_length > self.bytes.len() as u64 / 2 {
            self.bytes.drain(..stale_length as usize);
            self.start_offset += stale_length;
            self.shrink_capacity(self.bytes.len());
        }
    }

    /// Frees the memory of an earlier large frame, while keeping enough for `length` bytes.
    fn shrink_capacity(&mut self, length: usize) {
        self.bytes.shrink_to(2 * length + SPARE_CAPACITY);
    }

    /// Allows the bytes before `offset` to be evicted.
    #[inline]
    pub fn consume_until(&mut self, offset: u64) {
        self.consumed_offset = offset;
    }

    /// Returns the range of the buffered bytes that have not been consumed.
    pub fn get_unconsumed_range(&self) -> StreamRange {
        let end = self.get_end_offset();
        StreamRange { start: self.consumed_offset.clamp(self.start_offset, end), end }
    }

    /// Returns the bytes of `range` that have arrived, or nothing if the start of `range` is not in the buffer.
    #[inline]
    pub fn get_available(&self, range: StreamRange) -> &[u8] {
        let index = range.start.checked_sub(self.start_offset);
        let bytes = index.and_then(|index| self.bytes.get(index as usize..)).unwrap_or_default();
        &bytes[..(bytes.len() as u64).min(range.len()) as usize]
    }

    /// Returns the byte at `offset`, if it is in the buffer.
    pub fn get_byte(&self, offset: u64) -> Option<u8> {
        self.get_available(StreamRange { start: offset, end: offset + 1 }).first().copied()
    }

    /// Returns all bytes of `range`, with [`FILL_BYTE`] for those in gaps, or `None` if too many are missing.
    pub fn get_padded(&self, range: StreamRange) -> Option<Cow<'_, [u8]>> {
        if range.start < self.start_offset || range.end > self.get_end_offset() + MAX_GAP_LENGTH {
            return None;
        }
        let length = range.len() as usize;
        let mut bytes = Cow::Borrowed(self.get_available(range));
        if bytes.len() < length {
            bytes.to_mut().resize(length, FILL_BYTE);
        }
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_bytes(buffer: &StreamBuffer, start: u64, end: u64) -> Option<Vec<u8>> {
        buffer.get_padded(StreamRange { start, end }).map(Cow::into_owned)
    }

    #[test]
    fn short_gaps_are_padded_and_a_long_gap_empties_the_buffer() {
        let mut buffer = StreamBuffer::new(0);
        buffer.push(0, b"ab");
        buffer.push(4, b"cd");
        assert_eq!(get_bytes(&buffer, 1, 7).unwrap(), b"bxxcdx");
        buffer.push(7 + MAX_GAP_LENGTH, b"ef");
        assert_eq!(get_bytes(&buffer, 4, 6), None);
    }

    #[test]
    fn late_bytes_replace_the_buffer() {
        let mut buffer = StreamBuffer::new(0);
        buffer.push(0, b"abcd");
        buffer.consume_until(10);
        buffer.push(2, b"ef");
        assert_eq!(buffer.get_available(buffer.get_unconsumed_range()), b"ef");
    }
}
