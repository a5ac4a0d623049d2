//! Decompresses a body within a size limit.

use std::io::Read;

/// The maximum ratio of decompressed to compressed size, which bounds the memory that a decompression bomb can use.
const MAX_EXPANSION_RATIO: usize = 16;
/// Any body may expand to this many bytes.
const MIN_SIZE_LIMIT: usize = 64 << 10;
/// The first two bytes of a gzip member.
pub const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// The headers of zlib data with the default window, for each compression level (RFC 1950 §2.2).
const ZLIB_HEADERS: [[u8; 2]; 4] = [[0x78, 0x01], [0x78, 0x5e], [0x78, 0x9c], [0x78, 0xda]];

/// The output of [`decompress_body`].
pub struct DecompressedBody {
    pub bytes: Vec<u8>,
    /// False if the input was truncated or corrupt, or if the output reached the size limit.
    pub is_complete: bool,
    pub is_at_limit: bool,
}

/// Returns `None` if `compressed` is not gzip, zlib or Zstandard data, or if decompression fails before it produces
/// any output.
pub fn decompress_body(compressed: &[u8]) -> Option<DecompressedBody> {
    let decoder: Box<dyn Read + '_> = if compressed.starts_with(&GZIP_MAGIC) {
        Box::new(flate2::read::MultiGzDecoder::new(compressed))
    } else if ZLIB_HEADERS.iter().any(|header| compressed.starts_with(header)) {
        Box::new(flate2::read::ZlibDecoder::new(compressed))
    } else if compressed.starts_with(&ZSTD_MAGIC) {
        Box::new(zstd::Decoder::with_buffer(compressed).ok()?)
    } else {
        return None;
    };
    let size_limit = (compressed.len() * MAX_EXPANSION_RATIO).max(MIN_SIZE_LIMIT);
    let mut bytes = Vec::new();
    let result = decoder.take(size_limit as u64).read_to_end(&mut bytes);
    let is_at_limit = bytes.len() == size_limit;
    let is_complete = result.is_ok() && !is_at_limit;
    (is_complete || !bytes.is_empty()).then_some(DecompressedBody { bytes, is_complete, is_at_limit })
}
