//! Splits one direction of a stream into TLS records, and finds the next record boundary after a gap.

/// The length in bytes of a record header: the content type, the version and the payload length.
pub const HEADER_LENGTH: usize = 5;

// These are the content types of a record.
pub const CHANGE_CIPHER_SPEC: u8 = 20;
pub const ALERT: u8 = 21;
pub const HANDSHAKE: u8 = 22;
pub const APPLICATION_DATA: u8 = 23;

/// The first byte of every version from SSL 3.0 to TLS 1.3. It follows the content type.
const MAJOR_VERSION: u8 = 3;
/// A payload contains at most 16 KiB of content, to which TLS 1.2 record protection can add 2 KiB.
const MAX_PAYLOAD_LENGTH: usize = (16 << 10) + 2048;
/// A protected record contains at least a header and a 16-byte authentication tag.
const MIN_PROTECTED_RECORD_LENGTH: usize = HEADER_LENGTH + 16;

/// The bytes of a complete record, including its header.
#[derive(Clone, Copy)]
pub struct TlsRecord<'a>(pub &'a [u8]);

impl<'a> TlsRecord<'a> {
    /// Returns the length of the record in bytes, including its header.
    pub fn get_length(self) -> usize {
        self.0.len()
    }

    pub fn get_content_type(self) -> u8 {
        self.0[0]
    }

    pub fn get_header(self) -> &'a [u8] {
        &self.0[..HEADER_LENGTH]
    }

    pub fn get_payload(self) -> &'a [u8] {
        &self.0[HEADER_LENGTH..]
    }
}

/// Returns the total length of the record at the start of `bytes`, or `None` if its header is incomplete or invalid.
#[inline]
fn parse_record_length(bytes: &[u8]) -> Option<usize> {
    let &[CHANGE_CIPHER_SPEC..=APPLICATION_DATA, MAJOR_VERSION, 0..=4, high, low] = bytes.first_chunk()? else {
        return None;
    };
    let payload_length = usize::from(u16::from_be_bytes([high, low]));
    (payload_length <= MAX_PAYLOAD_LENGTH).then_some(HEADER_LENGTH + payload_length)
}

/// Returns whether `bytes` start with a valid record header.
pub fn is_record_start(bytes: &[u8]) -> bool {
    parse_record_length(bytes).is_some()
}

/// Returns whether `bytes` start with the header of a handshake record.
pub fn is_handshake_start(bytes: &[u8]) -> bool {
    is_record_start(bytes) && bytes[0] == HANDSHAKE
}

/// A record that the deframer has completed.
pub struct DeframedRecord<'a> {
    pub record: TlsRecord<'a>,
    /// An upper bound on the number of records that were lost since the previous one.
    pub max_skipped_records: u64,
    /// Whether the record ends with the last byte that was pushed.
    pub is_last: bool,
}

/// Splits one direction into records.
#[derive(Default)]
pub struct RecordDeframer {
    /// The start of a record that began in an earlier chunk.
    partial_record: Vec<u8>,
    /// The number of bytes that remain of a record that contains a gap.
    discard_length: usize,
    /// The number of records of known length that were lost since the last complete record.
    damaged_record_count: u64,
    /// The number of bytes since the last complete record in which the record boundaries are unknown.
    unframed_length: u64,
    /// The length of the last complete record. If no valid header follows it, its own header may have been a false
    /// match, and its bytes count as unframed.
    last_record_length: usize,
}

impl RecordDeframer {
    /// Calls `handle_record` for each record that `bytes` complete. A record within `bytes` is not copied.
    pub fn push_bytes(&mut self, mut bytes: &[u8], mut handle_record: impl FnMut(DeframedRecord<'_>)) {
        let discarded_length = self.discard_length.min(bytes.len());
        self.discard_length -= discarded_length;
        bytes = &bytes[discarded_length..];
        while !bytes.is_empty() {
            if self.partial_record.is_empty()
                && let Some(record) = parse_record_length(bytes).and_then(|length| bytes.split_off(..length))
            {
                let max_skipped_records = self.take_skipped_record_count(record.len());
                handle_record(DeframedRecord {
                    record: TlsRecord(record),
                    max_skipped_records,
                    is_last: bytes.is_empty(),
                });
                continue;
            }
            if self.partial_record.is_empty() && bytes.len() >= HEADER_LENGTH && !is_record_start(bytes) {
                // The next header starts at index 1 or later, one byte before its major version.
                let next_start = memchr::memchr(MAJOR_VERSION, &bytes[2..]).map_or(bytes.len() - 1, |index| index + 1);
                self.skip_unframed_bytes(next_start);
                bytes = &bytes[next_start..];
                continue;
            }

            let target_length = parse_record_length(&self.partial_record).unwrap_or(HEADER_LENGTH);
            let (part, remaining) = bytes.split_at(bytes.len().min(target_length - self.partial_record.len()));
            self.partial_record.extend_from_slice(part);
            bytes = remaining;
            match parse_record_length(&self.partial_record) {
                Some(length) if length == self.partial_record.len() => {
                    let max_skipped_records = self.take_skipped_record_count(length);
                    let record = TlsRecord(&self.partial_record);
                    handle_record(DeframedRecord { record, max_skipped_records, is_last: bytes.is_empty() });
                    self.partial_record.clear();
                }
                None if self.partial_record.len() == HEADER_LENGTH => {
                    self.partial_record.remove(0);
                    self.skip_unframed_bytes(1);
                }
                _ => {}
            }
        }
    }

    /// Skips a gap of `gap_length` bytes. A `gap_length` of zero means that the record boundary is lost.
    pub fn skip_gap(&mut self, gap_length: u32) {
        let gap_length = gap_length as usize;
        match parse_record_length(&self.partial_record) {
            Some(record_length) => {
                self.discard_length = record_length - self.partial_record.len();
                self.damaged_record_count += 1;
            }
            None => self.unframed_length += self.partial_record.len() as u64,
        }
        self.partial_record.clear();
        self.last_record_length = 0;
        self.unframed_length += gap_length.saturating_sub(self.discard_length) as u64;
        self.discard_length = if gap_length == 0 { 0 } else { self.discard_length.saturating_sub(gap_length) };
    }

    fn skip_unframed_bytes(&mut self, length: usize) {
        self.unframed_length += (length + std::mem::take(&mut self.last_record_length)) as u64;
    }

    /// Registers a complete record of `record_length` bytes. Returns an upper bound on the records lost before it.
    fn take_skipped_record_count(&mut self, record_length: usize) -> u64 {
        self.last_record_length = record_length;
        let max_unframed_records =
            std::mem::take(&mut self.unframed_length).div_ceil(MIN_PROTECTED_RECORD_LENGTH as u64);
        std::mem::take(&mut self.damaged_record_count) + max_unframed_records
    }
}
