//! Reads a capture from a file or a pipe directly into the buffers of batches, and decompresses gzip and zstd.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::batch::{PacketBatch, PacketSource, SourceEvent, SourceNotice, get_range_in_batch};
use super::clock_steps::ClockStepCorrector;
use super::dissect::{self, IpDefragmenter};
use super::error::CaptureError;
use super::file_format::{self, CaptureRecord, FileFormat, ParseError};
use super::stray_text::{self, MAGIC_LENGTH, TextLine};
use crate::base::text::{HumanCount, SanitizedText, contains_substring};
use crate::base::{Limit, PacketId, PacketRef};

const INITIAL_READ_SIZE: usize = 32 << 10;
/// The number of decompressed bytes that are exempt from [`Limit::DecompressionRatio`].
const DECOMPRESSION_ALLOWANCE: u64 = 1 << 30;

const TERMINAL_DIAGNOSIS: &str = "text from a terminal precedes it, and a terminal corrupts binary data; run ssh, kubectl or docker without `-t`, \
     and without `2>&1`";

type BoxedReader = Box<dyn Read + Send>;

/// A [`PacketSource`] for one pcap or pcapng input.
pub struct CaptureFileReader {
    /// The sanitized name for messages.
    name: String,
    file_index: u16,
    /// The input after decompression.
    input: BoxedReader,
    /// The number of bytes read before decompression, which the [`CountingReader`] inside `input` updates.
    input_bytes_read: Arc<AtomicU64>,
    /// The number of bytes read after decompression.
    decompressed_length: u64,
    /// The start of a record that the previous read ended in.
    partial_record: Vec<u8>,
    /// This doubles with each batch up to [`PacketBatch::TARGET_SIZE`], so that a small file needs only a small buffer.
    read_size: usize,
    format: FileFormat,
    defragmenter: IpDefragmenter,
    /// The most recently assigned packet number.
    packet_number: u64,
    last_packet: Option<PacketRef>,
    clock: ClockStepCorrector,
    /// Whether the input is a regular file, so that reading ahead cannot block.
    can_read_ahead: bool,
    /// The batch that was read ahead to examine a jump in time.
    next_batch: PacketBatch,
    /// Whether more input follows `next_batch`, or `None` if that holds no pending packets.
    has_more_after_next_batch: Option<bool>,
    /// Whether text was skipped since the previous batch.
    has_skipped_text: bool,
}

impl CaptureFileReader {
    /// Opens the file at `path`. `file_index` is its position among the input files, and is part of each [`PacketId`].
    pub fn open(path: &Path, file_index: u16) -> Result<Self, CaptureError> {
        let name = SanitizedText(path.as_os_str().as_encoded_bytes()).to_string();
        match File::open(path) {
            Ok(file) => {
                let can_read_ahead = file.metadata().is_ok_and(|metadata| metadata.is_file());
                Ok(Self { can_read_ahead, ..Self::new(name, file_index, file)? })
            }
            Err(cause) => Err(convert_io_error(name, cause)),
        }
    }

    /// Blocks until the magic number of `input` is available, and fails unless it identifies pcap or pcapng.
    pub fn new(name: String, file_index: u16, input: impl Read + Send + 'static) -> Result<Self, CaptureError> {
        let input_bytes_read = Arc::<AtomicU64>::default();
        let counting_reader = CountingReader { inner: input, byte_count: input_bytes_read.clone() };
        let convert_error = |cause| convert_io_error(name.clone(), cause);
        let (input, text) = skip_leading_text(Box::new(counting_reader)).map_err(convert_error)?;
        if text.ends_with(b"\r\n") {
            return Err(CaptureError::NotACapture { name, diagnosis: TERMINAL_DIAGNOSIS });
        }
        let mut input = wrap_decompressor(input).map_err(convert_error)?;
        let magic = read_magic(&mut input).map_err(convert_error)?;
        if !file_format::has_capture_magic(&magic) {
            // The sample only improves the error message. It takes a single read, because a pipe may never end.
            let mut sample = [0; 512];
            let sample_length = input.read(&mut sample).unwrap_or(0);
            let diagnosis = diagnose_file_type(&[&magic, &sample[..sample_length]].concat());
            return Err(CaptureError::NotACapture { name, diagnosis });
        }
        Ok(Self {
            name,
            file_index,
            input,
            input_bytes_read,
            decompressed_length: (text.len() + magic.len()) as u64,
            partial_record: magic,
            read_size: INITIAL_READ_SIZE,
            format: FileFormat::default(),
            defragmenter: IpDefragmenter::default(),
            packet_number: 0,
            last_packet: None,
            clock: ClockStepCorrector::default(),
            can_read_ahead: false,
            next_batch: PacketBatch::default(),
            has_more_after_next_batch: None,
            has_skipped_text: !text.is_empty(),
        })
    }

    /// Makes the times of this file continue those of the file that ended with `clock`.
    pub(super) fn with_clock(self, clock: ClockStepCorrector) -> Self {
        Self { clock, ..self }
    }

    pub(super) fn get_clock(&self) -> &ClockStepCorrector {
        &self.clock
    }

    /// Parses the complete records in the buffer of `batch`, and skips lines of text between them. Returns the number
    /// of bytes consumed, and the reason why the next record could not be parsed.
    fn parse_buffer(&mut self, batch: &mut PacketBatch) -> (usize, ParseError) {
        let mut offset = 0;
        loop {
            let (parsed_length, error) = self.parse_records(batch, offset);
            offset += parsed_length;
            let unparsed = &batch.bytes[offset..batch.used_length];
            if matches!(error, ParseError::Incomplete(_)) {
                return (offset, error);
            }
            match stray_text::match_text_line(unparsed) {
                TextLine::Complete(length) => offset += length,
                TextLine::Incomplete => return (offset, ParseError::Incomplete(unparsed.len() + 1)),
                TextLine::NotText => return (offset, error),
            }
            self.has_skipped_text = true;
        }
    }

    /// Parses the complete records from `offset` in the buffer of `batch` into its packets and events. Returns the
    /// number of bytes consumed, and the reason why the next record could not be parsed.
    fn parse_records(&mut self, batch: &mut PacketBatch, offset: usize) -> (usize, ParseError) {
        let PacketBatch { bytes, used_length, packets, source_events, .. } = batch;
        self.format.parse_records(
            &bytes[offset..*used_length],
            #[inline(always)]
            |record| match record {
                CaptureRecord::Packet { time, link_type, data, original_length } => {
                    self.packet_number += 1;
                    // A packet without a timestamp inherits that of its predecessor.
                    let time = time.unwrap_or_else(|| self.last_packet.unwrap_or_default().time);
                    let packet_ref = PacketRef { time, packet_id: PacketId::new(self.file_index, self.packet_number) };
                    self.last_packet = Some(packet_ref);
                    let raw_range = get_range_in_batch(bytes, data);
                    dissect::push_packet(packets, bytes, packet_ref, link_type, raw_range, original_length);
                }
                CaptureRecord::NumberedBlock => self.packet_number += 1,
                CaptureRecord::PacketsDropped(0) | CaptureRecord::Metadata => {}
                CaptureRecord::PacketsDropped(count) => source_events.push(SourceEvent::PacketsDropped(count)),
                CaptureRecord::KeyLog(key_log) => {
                    source_events.push(SourceEvent::KeyLog(key_log.to_vec()));
                }
            },
        )
    }

    /// Reads into the empty `batch` until at least one record is complete. Returns `false` at the end of the input, or
    /// after an error that it reports as a [`SourceEvent`].
    fn read_records(&mut self, batch: &mut PacketBatch) -> bool {
        batch.append_bytes(&self.partial_record);
        let mut required_length = 0;
        let reason = loop {
            batch.ensure_buffer_size(self.read_size.max(required_length).max(batch.used_length + 1));
            let read_length = match self.input.read(&mut batch.bytes[batch.used_length..]) {
                Ok(0) if batch.used_length == 0 => return false,
                Ok(0) => break None,
                Ok(read_length) => read_length,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                // A decompressor reports a truncated file this way.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break None,
                Err(error) => break Some(error.to_string()),
            };
            batch.used_length += read_length;
            self.decompressed_length += read_length as u64;
            let (parsed_length, error) = self.parse_buffer(batch);
            let unparsed = &batch.bytes[parsed_length..batch.used_length];
            match error {
                ParseError::Incomplete(record_length) => required_length = record_length,
                ParseError::Corrupt(corruption) => {
                    let file_offset = self.decompressed_length - unparsed.len() as u64;
                    break Some(format!("at byte {}, {corruption}", HumanCount(file_offset)));
                }
            }
            if self.exceeds_decompression_ratio() {
                batch.source_events.push(SourceEvent::LimitReached(Limit::DecompressionRatio));
                return false;
            }
            if parsed_length > 0 {
                self.partial_record.clear();
                self.partial_record.extend_from_slice(unparsed);
                self.read_size = (self.read_size * 2).min(PacketBatch::TARGET_SIZE);
                return true;
            }
        };
        let input_name = self.name.clone();
        batch.source_events.push(SourceEvent::InputTruncated { input_name, last_packet: self.last_packet, reason });
        false
    }

    /// Replaces the contents of `batch` with the next packets, which have their recorded timestamps.
    fn read_batch(&mut self, batch: &mut PacketBatch) -> bool {
        batch.clear();
        let has_more = self.read_records(batch);
        batch.input_bytes_read = self.input_bytes_read.load(Relaxed);
        if std::mem::take(&mut self.has_skipped_text) {
            batch.notices.push(SourceNotice::TextSkipped { input_name: self.name.clone() });
        }
        self.defragmenter.defragment_batch(batch);
        has_more
    }

    /// Corrects the clock steps in `batch`. The packets after a jump determine its cause, so this reads ahead.
    #[cold]
    fn correct_clock_steps(&mut self, batch: &mut PacketBatch, has_more: bool) {
        let mut next_batch = std::mem::take(&mut self.next_batch);
        next_batch.clear();
        if has_more && self.can_read_ahead {
            self.has_more_after_next_batch = Some(self.read_batch(&mut next_batch));
        }
        self.clock.correct_batch(batch, &next_batch);
        self.next_batch = next_batch;
    }

    fn exceeds_decompression_ratio(&self) -> bool {
        let max_ratio = Limit::DecompressionRatio.get_value() as u64;
        self.decompressed_length > DECOMPRESSION_ALLOWANCE + self.input_bytes_read.load(Relaxed) * max_ratio
    }
}

impl PacketSource for CaptureFileReader {
    fn fill_batch(&mut self, batch: &mut PacketBatch) -> bool {
        let has_more = match self.has_more_after_next_batch.take() {
            Some(has_more) => {
                std::mem::swap(batch, &mut self.next_batch);
                has_more
            }
            None => self.read_batch(batch),
        };
        if self.clock.has_jump(batch) {
            self.correct_clock_steps(batch, has_more);
        } else {
            self.clock.shift_batch(batch);
        }
        has_more
    }
}

/// Adds the number of bytes that are read from `inner` to a shared counter.
struct CountingReader<R> {
    inner: R,
    byte_count: Arc<AtomicU64>,
}

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.byte_count.fetch_add(length as u64, Relaxed);
        Ok(length)
    }
}

/// Consumes the first [`MAGIC_LENGTH`] bytes of `input`, or fewer if it ends before that.
fn read_magic(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut magic = Vec::new();
    input.take(MAGIC_LENGTH as u64).read_to_end(&mut magic)?;
    Ok(magic)
}

/// Splits off the text that precedes the magic number of a capture or of compressed data, if there is any.
fn skip_leading_text(mut input: BoxedReader) -> io::Result<(BoxedReader, Vec<u8>)> {
    let is_compressed = |magic: &[u8]| matches!(magic, [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd]);
    let (mut text, magic_offset) = stray_text::read_until_magic(&mut input, is_compressed)?;
    let remainder = text.split_off(magic_offset.unwrap_or(0));
    Ok((Box::new(Cursor::new(remainder).chain(input)), text))
}

/// Wraps `input` in the decompressor that its magic number selects, if any.
fn wrap_decompressor(mut input: BoxedReader) -> io::Result<BoxedReader> {
    let magic = read_magic(&mut input)?;
    let restored_input = Cursor::new(magic.clone()).chain(input);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(restored_input)),
        // The second pattern is a zstd skippable frame, which `pzstd` writes first.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::new(restored_input)?),
        _ => Box::new(restored_input),
    })
}

fn convert_io_error(name: String, cause: io::Error) -> CaptureError {
    let advice = match cause.kind() {
        io::ErrorKind::NotFound => return CaptureError::FileNotFound { name },
        io::ErrorKind::PermissionDenied => "if root owns the file, change its owner with `sudo chown $USER FILE`",
        io::ErrorKind::IsADirectory => "pass the files in the directory, as in DIRECTORY/*.pcap",
        _ => "if the file is compressed, decompress it first; otherwise copy it again",
    };
    CaptureError::Unreadable { name, cause, advice }
}

/// Identifies a file that is not a capture from `prefix`, its first bytes, and returns its type and the next step.
fn diagnose_file_type(prefix: &[u8]) -> &'static str {
    const TAR_MAGIC_RANGE: std::ops::Range<usize> = 257..262;
    let is_text = prefix.iter().copied().all(stray_text::is_text_byte);
    match prefix {
        [] => "the input is empty; if tcpdump wrote it, check tcpdump's error output",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            "the input is UTF-16; PowerShell's `>` corrupts binary data this way, so capture again with `-w FILE`"
        }
        [b'P', b'K', 3, 4, ..] => "the input is a zip archive; extract it first",
        [0xfd, b'7', b'z', b'X', ..] => "the input is compressed with xz; use `xzcat FILE | amqpscope -`",
        [b'B', b'Z', b'h', ..] => "the input is compressed with bzip2; use `bzcat FILE | amqpscope -`",
        [0x04, 0x22, 0x4d, 0x18, ..] => "the input is compressed with LZ4; use `lz4cat FILE | amqpscope -`",
        // These are the magic numbers of gzip and zstd, and one layer of compression has already been removed.
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => "the input is compressed twice; decompress it once first",
        _ if prefix.get(TAR_MAGIC_RANGE) == Some(b"ustar") => "the input is a tar archive; extract it first",
        // This is the pcapng magic number after LF was converted to CRLF.
        _ if prefix.starts_with(b"\r\n\r\r") => {
            "line endings were converted by `ssh -t` or a text-mode transfer; copy the file again in binary mode"
        }
        _ if prefix.starts_with(b"version https://git-lfs") => "the input is a Git LFS pointer; run `git lfs pull`",
        _ if contains_substring(prefix, "tcpdump: ")
            || contains_substring(prefix, "listening on ")
            || prefix.starts_with(b"Defaulted container") =>
        {
            "it has messages of tcpdump or kubectl, but no packets; run `tcpdump -w -` without `2>&1` to see them"
        }
        _ if is_text => "the input is text; save packets with `tcpdump -w FILE`, or as pcapng from Wireshark",
        _ => "unknown magic number; convert another format with `editcap -F pcapng`, and read a pipe from its start",
    }
}
