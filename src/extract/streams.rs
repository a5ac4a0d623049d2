//! The scrubbed byte streams of all selected connections, stored in one temporary file.

use std::fs::File;
use std::io;

use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;

use crate::storage::PageCache;

/// The value of every byte that is not copied into an extract.
///
/// It is not a frame type in either protocol version, and in a length field it declares more bytes than a frame has.
pub const FILL_BYTE: u8 = b'x';

/// The size of a stream's first chunk. Later chunks double in size, so that short streams waste little of the file and
/// long streams need few chunks.
const MIN_CHUNK_SIZE: u64 = 1 << 10;
const MAX_CHUNK_SIZE: u64 = 16 << 20;
/// The maximum number of bytes of consecutive writes that are combined into one.
const MAX_PENDING_LENGTH: usize = 8 << 10;

/// Identifies a byte in one direction of one connection.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct StreamOffset {
    pub stream_id: u64,
    pub offset: u64,
}

impl StreamOffset {
    #[inline]
    fn add_length(self, length: usize) -> Self {
        Self { offset: self.offset + length as u64, ..self }
    }
}

/// A range of a stream that is contiguous in the file. It starts at a multiple of its size.
struct Chunk {
    start: StreamOffset,
    size: u64,
}

impl Chunk {
    /// Returns the chunk that contains `position`.
    #[inline]
    fn from_position(position: StreamOffset) -> Self {
        let size = (1 << position.offset.max(MIN_CHUNK_SIZE).ilog2()).min(MAX_CHUNK_SIZE);
        Self { start: StreamOffset { offset: position.offset & !(size - 1), ..position }, size }
    }
}

/// Any number of sparse streams with random access. A byte that was never written reads as [`FILL_BYTE`].
pub struct ScrubbedStreams {
    cache: PageCache,
    /// The file offset of each chunk that has been written, keyed by the chunk's start.
    chunk_offsets: HashMap<StreamOffset, u64>,
    /// The file offset at which the next chunk is allocated.
    allocated_size: u64,
    /// Consecutive writes that have not been stored yet. Most writes are short and continue the previous one.
    pending_bytes: Vec<u8>,
    pending_start: StreamOffset,
    write_error: Option<io::Error>,
}

impl ScrubbedStreams {
    /// Creates empty streams in `file`, which must be empty, and open for reading and writing.
    pub fn new(file: File) -> Self {
        Self {
            cache: PageCache::new(file, FILL_BYTE),
            chunk_offsets: HashMap::default(),
            allocated_size: 0,
            pending_bytes: Vec::new(),
            pending_start: StreamOffset::default(),
            write_error: None,
        }
    }

    /// Writes `bytes` at `position`. An I/O error is deferred to [`Self::check_write_error`].
    #[inline]
    pub fn write_bytes(&mut self, position: StreamOffset, bytes: &[u8]) {
        let is_consecutive = position == self.pending_start.add_length(self.pending_bytes.len());
        if is_consecutive && self.pending_bytes.len() + bytes.len() <= MAX_PENDING_LENGTH {
            self.pending_bytes.extend_from_slice(bytes);
        } else {
            self.flush_pending_bytes();
            self.store_bytes(position, bytes);
            self.pending_start = position.add_length(bytes.len());
        }
    }

    fn flush_pending_bytes(&mut self) {
        let mut pending_bytes = std::mem::take(&mut self.pending_bytes);
        self.store_bytes(self.pending_start, &pending_bytes);
        pending_bytes.clear();
        self.pending_bytes = pending_bytes;
    }

    fn store_bytes(&mut self, mut position: StreamOffset, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let chunk = Chunk::from_position(position);
            let offset_in_chunk = position.offset - chunk.start.offset;
            let chunk_offset = *self.chunk_offsets.entry(chunk.start).or_insert_with(|| {
                self.allocated_size += chunk.size;
                self.allocated_size - chunk.size
            });
            let destination = match self.cache.get_mut(chunk_offset + offset_in_chunk) {
                Ok(destination) => destination,
                Err(error) => {
                    self.write_error = Some(error);
                    return;
                }
            };
            let length = bytes.len().min(destination.len()).min((chunk.size - offset_in_chunk) as usize);
            destination[..length].copy_from_slice(&bytes[..length]);
            bytes = &bytes[length..];
            position = position.add_length(length);
        }
    }

    /// Fails if a write has failed since the previous call.
    pub fn check_write_error(&mut self) -> io::Result<()> {
        self.write_error.take().map_or(Ok(()), Err)
    }

    /// Appends the `length` bytes at `position` to `output`.
    pub fn read_bytes(&mut self, mut position: StreamOffset, length: usize, output: &mut Vec<u8>) -> io::Result<()> {
        self.flush_pending_bytes();
        self.check_write_error()?;
        let output_end = output.len() + length;
        while output.len() < output_end {
            let chunk = Chunk::from_position(position);
            let offset_in_chunk = position.offset - chunk.start.offset;
            let output_start = output.len();
            let max_length = (output_end - output_start).min((chunk.size - offset_in_chunk) as usize);
            match self.chunk_offsets.get(&chunk.start) {
                Some(chunk_offset) => {
                    let source = self.cache.get(chunk_offset + offset_in_chunk)?;
                    output.extend_from_slice(&source[..source.len().min(max_length)]);
                }
                None => output.resize(output_start + max_length, FILL_BYTE),
            }
            position = position.add_length(output.len() - output_start);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::compute_digest;

    #[test]
    fn streams_larger_than_the_cache_read_back_with_fill_bytes_in_their_holes() {
        const STREAM_LENGTH: usize = 12 << 20;
        let mut streams = ScrubbedStreams::new(tempfile::tempfile().unwrap());
        // The third stream is never written.
        let mut expected_streams = vec![vec![FILL_BYTE; STREAM_LENGTH]; 3];
        for step in 0..4000_u64 {
            let stream_id = step % 2;
            let length = compute_digest((step, 0)) as usize % 20_000;
            // The shift moves two thirds of the writes toward the start, where the chunks are small.
            let start = (compute_digest((step, 1)) as usize % (STREAM_LENGTH - length)) >> (step % 3 * 6);
            expected_streams[stream_id as usize][start..start + length].fill(step as u8);
            streams.write_bytes(StreamOffset { stream_id, offset: start as u64 }, &vec![step as u8; length]);
        }
        streams.check_write_error().unwrap();
        for (stream_id, expected) in (0..).zip(expected_streams) {
            let mut actual = Vec::new();
            streams.read_bytes(StreamOffset { stream_id, offset: 7 }, STREAM_LENGTH - 7, &mut actual).unwrap();
            assert!(actual == expected[7..], "stream {stream_id} differs from what was written");
        }
    }
}
