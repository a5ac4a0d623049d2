//! Incremental parsers for the pcap and pcapng file formats.
//!
//! This module finds and validates record boundaries, and `pcap_parser` decodes each complete record.

use pcap_parser::pcapng::{Block, InterfaceDescriptionBlock, InterfaceStatisticsBlock, PcapNGOption, SecretsType};
use pcap_parser::{pcap, pcapng};

use crate::base::{Limit, Timestamp};

/// The type of a Section Header Block, which is the same in both byte orders.
const PCAPNG_SECTION_MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];
pub const PCAP_FILE_HEADER_LENGTH: usize = 24;
pub const PCAP_RECORD_HEADER_LENGTH: usize = 16;
/// libpcap's maximum snap length in bytes. It reads records up to this length even if the file header declares less.
pub const MAX_SNAP_LENGTH: u32 = 262_144;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// One pcap record or pcapng block.
pub enum CaptureRecord<'a> {
    Packet {
        /// A pcapng Simple Packet Block has no timestamp.
        time: Option<Timestamp>,
        link_type: u16,
        data: &'a [u8],
        original_length: u32,
    },
    /// A block that holds no packet, but to which Wireshark assigns a packet number.
    NumberedBlock,
    /// The number of packets that an interface dropped since its previous statistics block.
    PacketsDropped(u64),
    KeyLog(&'a [u8]),
    /// A block that at most updates the parser's state.
    Metadata,
}

/// The reason why the next record cannot be parsed.
pub enum ParseError {
    /// The record needs at least this many bytes, counted from its start.
    Incomplete(usize),
    Corrupt(Corruption),
}

/// A defect after which the next record boundary is unknown.
#[derive(Debug, thiserror::Error)]
pub enum Corruption {
    #[error("invalid pcap file header")]
    PcapHeader,
    #[error("invalid pcap record")]
    PcapRecord,
    #[error("invalid pcap record: captured length {captured_length} exceeds original length {original_length}")]
    CapturedLength { captured_length: u32, original_length: u32 },
    #[error("invalid pcap record: the header contains only zeros")]
    ZeroedRecord,
    #[error("invalid pcapng block: length {0} is less than 12 or not a multiple of 4")]
    BlockLength(u32),
    #[error("invalid pcapng block: the leading and trailing lengths differ")]
    BlockLengthMismatch,
    #[error("invalid pcapng packet or interface block")]
    BlockContent,
    #[error("record length {0} exceeds the limit of {limit}", limit = Limit::PacketSize.format_value())]
    RecordTooLong(u32),
}

impl From<Corruption> for ParseError {
    fn from(corruption: Corruption) -> Self {
        Self::Corrupt(corruption)
    }
}

/// A record and its length in the file, in bytes.
type ParseResult<'a> = Result<(CaptureRecord<'a>, usize), ParseError>;

/// The parser state of one capture file.
#[derive(Default)]
#[repr(u8)]
pub enum FileFormat {
    /// The file header has not been parsed yet.
    #[default]
    Unknown,
    Pcap(PcapParser),
    PcapNg(PcapNgParser),
}

/// Returns whether `bytes` start with the magic number of pcap or pcapng.
pub fn has_capture_magic(bytes: &[u8]) -> bool {
    bytes.starts_with(&PCAPNG_SECTION_MAGIC) || has_pcap_magic(bytes)
}

#[inline]
fn has_pcap_magic(bytes: &[u8]) -> bool {
    const MICROSECOND: u32 = 0xa1b2_c3d4;
    const NANOSECOND: u32 = 0xa1b2_3c4d;
    const MODIFIED: u32 = 0xa1b2_cd34;
    const MICROSECOND_BIG_ENDIAN: u32 = MICROSECOND.swap_bytes();
    const NANOSECOND_BIG_ENDIAN: u32 = NANOSECOND.swap_bytes();
    let Some(&magic) = bytes.first_chunk() else { return false };
    matches!(
        u32::from_le_bytes(magic),
        MICROSECOND | NANOSECOND | MODIFIED | MICROSECOND_BIG_ENDIAN | NANOSECOND_BIG_ENDIAN
    )
}

impl FileFormat {
    /// Calls `on_record` for each complete record at the start of `bytes`.
    ///
    /// Returns the number of bytes consumed, and the reason why the next record could not be parsed.
    #[inline]
    pub fn parse_records<'a>(
        &mut self,
        bytes: &'a [u8],
        mut on_record: impl FnMut(CaptureRecord<'a>),
    ) -> (usize, ParseError) {
        let mut remaining = bytes;
        loop {
            // Each arm calls `on_record` itself. Merging the two results first would move every record through memory.
            let result = match self {
                // A file header in place of a record starts the next of several concatenated files.
                Self::Pcap(parser) if !has_pcap_magic(remaining) => match parser.parse_record(remaining) {
                    Ok((record, length)) => {
                        on_record(record);
                        Ok(length)
                    }
                    Err(error) => Err(error),
                },
                Self::PcapNg(parser) => match parser.parse_record(remaining) {
                    Ok((record, length)) => {
                        on_record(record);
                        Ok(length)
                    }
                    Err(error) => Err(error),
                },
                _ => self.parse_file_header(remaining),
            };
            match result {
                Ok(length) => remaining = &remaining[length..],
                Err(error) => return (bytes.len() - remaining.len(), error),
            }
        }
    }

    /// Selects the parser for the file that starts at `bytes`, and returns the number of bytes consumed.
    #[cold]
    fn parse_file_header(&mut self, bytes: &[u8]) -> Result<usize, ParseError> {
        if bytes.starts_with(&PCAPNG_SECTION_MAGIC) {
            tracing::debug!("reading the pcapng format");
            // The Section Header Block is parsed like any other block.
            *self = Self::PcapNg(PcapNgParser::default());
            return Ok(0);
        }
        let header_bytes = get_prefix(bytes, PCAP_FILE_HEADER_LENGTH)?;
        let (_, header) = pcap::parse_pcap_header(header_bytes).map_err(|_| Corruption::PcapHeader)?;
        // The upper 16 bits of the field describe the frame check sequence.
        let link_type = header.network.0 as u16;
        tracing::debug!(link_type, snap_length = header.snaplen, "reading the pcap format");
        *self = Self::Pcap(PcapParser {
            is_big_endian: header.is_bigendian(),
            is_modified_format: header.is_modified_format(),
            nanos_per_tick: if header.is_nanosecond_precision() { 1 } else { 1000 },
            link_type,
            max_captured_length: header.snaplen.max(MAX_SNAP_LENGTH),
        });
        Ok(PCAP_FILE_HEADER_LENGTH)
    }
}

/// The parameters from a pcap file header.
pub struct PcapParser {
    is_big_endian: bool,
    /// The "modified" format of some old Linux distributions has 8 more bytes in each record header.
    is_modified_format: bool,
    /// The unit of a timestamp's fractional part.
    nanos_per_tick: u64,
    link_type: u16,
    /// A record is corrupt if its captured length exceeds both this and its original length.
    max_captured_length: u32,
}

impl PcapParser {
    const MODIFIED_RECORD_HEADER_LENGTH: usize = 24;
    const CAPTURED_LENGTH_OFFSET: usize = 8;
    const ORIGINAL_LENGTH_OFFSET: usize = 12;

    #[inline]
    fn parse_record<'a>(&self, bytes: &'a [u8]) -> ParseResult<'a> {
        let header_length =
            if self.is_modified_format { Self::MODIFIED_RECORD_HEADER_LENGTH } else { PCAP_RECORD_HEADER_LENGTH };
        let header = get_prefix(bytes, header_length)?;
        let captured_length = read_u32(header, Self::CAPTURED_LENGTH_OFFSET, self.is_big_endian);
        if captured_length > self.max_captured_length {
            let original_length = read_u32(header, Self::ORIGINAL_LENGTH_OFFSET, self.is_big_endian);
            if captured_length > original_length {
                return Err(Corruption::CapturedLength { captured_length, original_length }.into());
            }
        }
        let record_length = check_record_length(captured_length)? + header_length;
        let record_bytes = get_prefix(bytes, record_length)?;
        let parsed = if self.is_modified_format {
            pcap::parse_pcap_frame_modified(record_bytes)
        } else if self.is_big_endian {
            pcap::parse_pcap_frame_be(record_bytes)
        } else {
            pcap::parse_pcap_frame(record_bytes)
        };
        let (_, frame) = parsed.map_err(|_| Corruption::PcapRecord)?;
        // A preallocated file ends in zeros, which would otherwise parse as a run of empty packets.
        if frame.origlen == 0 && frame.caplen == 0 && frame.ts_sec == 0 {
            return Err(Corruption::ZeroedRecord.into());
        }
        let nanos = u64::from(frame.ts_sec) * NANOS_PER_SECOND + u64::from(frame.ts_usec) * self.nanos_per_tick;
        let record = CaptureRecord::Packet {
            time: Some(Timestamp::from_nanos(nanos)),
            link_type: self.link_type,
            data: frame.data,
            original_length: frame.origlen,
        };
        Ok((record, record_length))
    }
}

/// The state of the current pcapng section.
#[derive(Default)]
pub struct PcapNgParser {
    is_big_endian: bool,
    /// The index is the interface ID.
    interfaces: Vec<PcapNgInterface>,
}

impl PcapNgParser {
    /// The block type and the two copies of the block length.
    const MIN_BLOCK_LENGTH: usize = 12;
    const OBSOLETE_PACKET_BLOCK: u32 = 2;
    /// A block of one of these types must parse. Any other malformed block is skipped.
    const REQUIRED_BLOCK_TYPES: [u32; 4] =
        [pcapng::IDB_MAGIC, Self::OBSOLETE_PACKET_BLOCK, pcapng::SPB_MAGIC, pcapng::EPB_MAGIC];
    const MAX_INTERFACES: usize = 65_536;

    fn parse_record<'a>(&mut self, bytes: &'a [u8]) -> ParseResult<'a> {
        let header = get_prefix(bytes, Self::MIN_BLOCK_LENGTH)?;
        if header.starts_with(&PCAPNG_SECTION_MAGIC) {
            // The byte-order magic 0x1a2b3c4d follows the block length.
            self.is_big_endian = header[8] == 0x1a;
        }
        let block_type = read_u32(header, 0, self.is_big_endian);
        let declared_length = read_u32(header, 4, self.is_big_endian);
        let block_length = check_record_length(declared_length)?;
        if block_length < Self::MIN_BLOCK_LENGTH || !block_length.is_multiple_of(4) {
            return Err(Corruption::BlockLength(declared_length).into());
        }
        let block_bytes = get_prefix(bytes, block_length)?;
        if block_bytes[4..8] != block_bytes[block_length - 4..] {
            return Err(Corruption::BlockLengthMismatch.into());
        }
        let parsed =
            if self.is_big_endian { pcapng::parse_block_be(block_bytes) } else { pcapng::parse_block_le(block_bytes) };
        let record = match parsed {
            Ok((_, block)) => self.convert_block(block_type, block).ok_or(Corruption::BlockContent)?,
            Err(_) if Self::REQUIRED_BLOCK_TYPES.contains(&block_type) => return Err(Corruption::BlockContent.into()),
            Err(_) => CaptureRecord::Metadata,
        };
        Ok((record, block_length))
    }

    /// Returns `None` if `block` is inconsistent, or is a packet of an undeclared interface.
    fn convert_block<'a>(&mut self, block_type: u32, block: Block<'a>) -> Option<CaptureRecord<'a>> {
        Some(match block {
            Block::EnhancedPacket(packet) => {
                let interface = self.interfaces.get(packet.if_id as usize)?;
                CaptureRecord::Packet {
                    time: Some(interface.convert_timestamp(packet.ts_high, packet.ts_low)),
                    link_type: interface.link_type,
                    data: packet.data.get(..packet.caplen as usize)?,
                    original_length: packet.origlen,
                }
            }
            Block::Unknown(block) if block_type == Self::OBSOLETE_PACKET_BLOCK => {
                self.parse_obsolete_packet(block.data)?
            }
            Block::SimplePacket(packet) => {
                let interface = self.interfaces.first()?;
                let captured_length = packet.data.len().min(packet.origlen.min(interface.snap_length) as usize);
                CaptureRecord::Packet {
                    time: None,
                    link_type: interface.link_type,
                    data: &packet.data[..captured_length],
                    original_length: packet.origlen,
                }
            }
            Block::SectionHeader(_) => {
                self.interfaces.clear();
                CaptureRecord::Metadata
            }
            Block::InterfaceDescription(description) if self.interfaces.len() < Self::MAX_INTERFACES => {
                self.interfaces.push(PcapNgInterface::new(&description, self.is_big_endian)?);
                CaptureRecord::Metadata
            }
            Block::InterfaceStatistics(statistics) => CaptureRecord::PacketsDropped(self.count_new_drops(&statistics)),
            Block::DecryptionSecrets(secrets) if secrets.secrets_type == SecretsType::TlsKeyLog => {
                CaptureRecord::KeyLog(secrets.data.get(..secrets.secrets_len as usize).unwrap_or(secrets.data))
            }
            Block::Custom(_) | Block::SystemdJournalExport(_) => CaptureRecord::NumberedBlock,
            _ => CaptureRecord::Metadata,
        })
    }

    /// Parses the body of an obsolete Packet Block, which `pcap_parser` does not support.
    fn parse_obsolete_packet<'a>(&self, body: &'a [u8]) -> Option<CaptureRecord<'a>> {
        const HEADER_LENGTH: usize = 20;
        let (header, padded_data) = body.split_at_checked(HEADER_LENGTH)?;
        let [first_word, ticks_high, ticks_low, captured_length, original_length] =
            [0, 4, 8, 12, 16].map(|offset| read_u32(header, offset, self.is_big_endian));
        // The first word holds a 16-bit interface ID and then a 16-bit drop count.
        let interface_id = if self.is_big_endian { first_word >> 16 } else { first_word & 0xffff };
        let interface = self.interfaces.get(interface_id as usize)?;
        Some(CaptureRecord::Packet {
            time: Some(interface.convert_timestamp(ticks_high, ticks_low)),
            link_type: interface.link_type,
            data: padded_data.get(..captured_length as usize)?,
            original_length,
        })
    }

    /// Returns how much the cumulative drop counters in `statistics` have grown since the interface's previous block.
    fn count_new_drops(&mut self, statistics: &InterfaceStatisticsBlock) -> u64 {
        const ISB_IFDROP: u16 = 5;
        const ISB_OSDROP: u16 = 7;
        let Some(interface) = self.interfaces.get_mut(statistics.if_id as usize) else { return 0 };
        let get_counter = |code| find_u64_option(&statistics.options, code, self.is_big_endian).unwrap_or(0);
        let total_count = get_counter(ISB_IFDROP).saturating_add(get_counter(ISB_OSDROP));
        let new_count = total_count.saturating_sub(interface.drop_count);
        interface.drop_count += new_count;
        new_count
    }
}

/// The parameters from an Interface Description Block.
struct PcapNgInterface {
    link_type: u16,
    snap_length: u32,
    ticks_per_second: u128,
    /// This is added to every timestamp.
    offset_seconds: i64,
    /// The number of dropped packets that have been reported so far.
    drop_count: u64,
}

impl PcapNgInterface {
    /// Returns `None` if the timestamp resolution overflows 128 bits.
    fn new(description: &InterfaceDescriptionBlock, is_big_endian: bool) -> Option<Self> {
        const IF_TSOFFSET: u16 = 14;
        // The high bit of `if_tsresol` selects the base, and the other bits are the negative exponent.
        let base: u128 = if description.if_tsresol & 0x80 == 0 { 10 } else { 2 };
        let exponent = u32::from(description.if_tsresol & 0x7f);
        Some(Self {
            link_type: description.linktype.0 as u16,
            snap_length: if description.snaplen == 0 { u32::MAX } else { description.snaplen },
            ticks_per_second: base.checked_pow(exponent)?,
            offset_seconds: find_u64_option(&description.options, IF_TSOFFSET, is_big_endian).unwrap_or(0) as i64,
            drop_count: 0,
        })
    }

    #[inline]
    fn convert_timestamp(&self, ticks_high: u32, ticks_low: u32) -> Timestamp {
        let ticks = u64::from(ticks_high) << 32 | u64::from(ticks_low);
        // A 128-bit division is slow, and nearly all files use one of the first two resolutions.
        let nanos = match self.ticks_per_second {
            1_000_000 => i128::from(ticks) * 1000,
            1_000_000_000 => i128::from(ticks),
            ticks_per_second => (u128::from(ticks) * u128::from(NANOS_PER_SECOND) / ticks_per_second) as i128,
        };
        let offset_nanos = i128::from(self.offset_seconds) * i128::from(NANOS_PER_SECOND);
        Timestamp::from_nanos((nanos + offset_nanos).clamp(0, u64::MAX.into()) as u64)
    }
}

#[inline]
fn get_prefix(bytes: &[u8], length: usize) -> Result<&[u8], ParseError> {
    bytes.get(..length).ok_or(ParseError::Incomplete(length))
}

#[inline]
fn read_u32(bytes: &[u8], offset: usize, is_big_endian: bool) -> u32 {
    let word = [bytes[offset], bytes[offset + 1], bytes[offset + 2], bytes[offset + 3]];
    if is_big_endian { u32::from_be_bytes(word) } else { u32::from_le_bytes(word) }
}

fn find_u64_option(options: &[PcapNGOption], code: u16, is_big_endian: bool) -> Option<u64> {
    let value = *options.iter().find(|option| option.code.0 == code)?.value.first_chunk()?;
    Some(if is_big_endian { u64::from_be_bytes(value) } else { u64::from_le_bytes(value) })
}

/// Rejects a `length` above [`Limit::PacketSize`], before a buffer of that size is allocated.
#[inline]
fn check_record_length(length: u32) -> Result<usize, Corruption> {
    if length as usize > Limit::PacketSize.get_value() {
        return Err(Corruption::RecordTooLong(length));
    }
    Ok(length as usize)
}
