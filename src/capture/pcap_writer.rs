//! Encodes pcap files, and retains recent packets in temporary files for the UI.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use pcap_file::Endianness;
use pcap_file::pcap::{PcapHeader, PcapWriter};

use super::file_format::{MAX_SNAP_LENGTH, PCAP_RECORD_HEADER_LENGTH};
use super::link::LINKTYPE_ETHERNET;
use crate::base::Timestamp;

pub(super) const WRITE_BUFFER_SIZE: usize = 256 << 10;

/// A destination for captured packets.
pub trait PacketWriter: Send {
    fn write_packet(&mut self, link_type: u16, record: PcapRecord<'_>) -> io::Result<()>;

    /// Passes all buffered packets to the operating system.
    fn flush_packets(&mut self) -> io::Result<()>;
}

/// One packet of a pcap file.
#[derive(Clone, Copy)]
pub struct PcapRecord<'a> {
    pub time: Timestamp,
    pub original_length: u32,
    pub data: &'a [u8],
}

impl PcapRecord<'_> {
    /// Returns the encoded length in bytes.
    pub(super) fn get_length(&self) -> u64 {
        (PCAP_RECORD_HEADER_LENGTH + self.data.len()) as u64
    }

    /// Shortens the data, as a snap length does, so that the encoded length is at most `max_length`.
    pub(super) fn truncate_to(self, max_length: u64) -> Self {
        let excess_length = self.get_length().saturating_sub(max_length) as usize;
        Self { data: &self.data[..self.data.len() - excess_length], ..self }
    }

    /// Appends the record to `buffer`, in the format that [`encode_file_header`] declares.
    pub(super) fn encode_into(&self, buffer: &mut Vec<u8>) {
        const MICROS_PER_SECOND: u64 = 1_000_000;
        let micros = self.time.to_wall_clock().as_nanos() / 1_000;
        let captured_length = self.data.len() as u32;
        // Readers reject an original length below the captured length, which a corrupt input can declare.
        let original_length = self.original_length.max(captured_length);
        let header = [
            (micros / MICROS_PER_SECOND) as u32,
            (micros % MICROS_PER_SECOND) as u32,
            captured_length,
            original_length,
        ];
        buffer.extend_from_slice(header.map(u32::to_le_bytes).as_flattened());
        buffer.extend_from_slice(self.data);
    }
}

/// Returns the header of a little-endian pcap file with microsecond timestamps.
pub(super) fn encode_file_header(link_type: u16) -> io::Result<Vec<u8>> {
    let header = PcapHeader {
        snaplen: MAX_SNAP_LENGTH,
        datalink: u32::from(link_type).into(),
        endianness: Endianness::Little,
        ..PcapHeader::default()
    };
    let mut bytes = Vec::new();
    PcapWriter::with_header(&mut bytes, header).map_err(io::Error::other)?;
    Ok(bytes)
}

/// Retains the most recent packets in two temporary files that alternate, each for half of the size limit.
pub struct RingPcapWriter {
    /// The older segment, followed by the current one.
    segments: [RingSegment; 2],
    /// The records that are still to be appended to the current segment.
    buffer: Vec<u8>,
    max_segment_size: u64,
    /// The link type of the first packet.
    link_type: Option<u16>,
    /// A pcap file has one link type, but a pcapng input can have several.
    has_mixed_link_types: bool,
}

/// The first `size` bytes of `file` are records. A rotation overwrites them in place, as truncating is much slower.
struct RingSegment {
    file: File,
    size: u64,
}

impl RingPcapWriter {
    /// Creates a ring for `max_size` bytes of records, to be read with [`Self::copy_to`].
    pub fn new_temporary(max_size: u64) -> io::Result<Self> {
        let create_segment = || tempfile::tempfile().map(|file| RingSegment { file, size: 0 });
        Ok(Self {
            segments: [create_segment()?, create_segment()?],
            buffer: Vec::new(),
            max_segment_size: max_size / 2,
            link_type: None,
            has_mixed_link_types: false,
        })
    }

    /// Writes all retained packets to `output` as one pcap file, oldest first. Writing can continue afterwards.
    pub fn copy_to(&mut self, output: &mut impl Write) -> io::Result<()> {
        self.flush_packets()?;
        if self.has_mixed_link_types {
            return Err(io::Error::other("the input has several link types, but pcap allows one; save it with `tee`"));
        }
        output.write_all(&encode_file_header(self.link_type.unwrap_or(LINKTYPE_ETHERNET))?)?;
        for RingSegment { file, size } in &mut self.segments {
            file.rewind()?;
            io::copy(&mut file.take(*size), output)?;
        }
        Ok(())
    }
}

impl PacketWriter for RingPcapWriter {
    fn write_packet(&mut self, link_type: u16, record: PcapRecord<'_>) -> io::Result<()> {
        self.has_mixed_link_types |= *self.link_type.get_or_insert(link_type) != link_type;
        if self.segments[1].size + self.buffer.len() as u64 + record.get_length() > self.max_segment_size {
            self.flush_packets()?;
            self.segments.swap(0, 1);
            self.segments[1].size = 0;
        }
        record.encode_into(&mut self.buffer);
        if self.buffer.len() >= WRITE_BUFFER_SIZE {
            self.flush_packets()?;
        }
        Ok(())
    }

    fn flush_packets(&mut self) -> io::Result<()> {
        let RingSegment { file, size } = &mut self.segments[1];
        if !self.buffer.is_empty() {
            file.seek(SeekFrom::Start(*size))?;
            file.write_all(&self.buffer)?;
            *size += self.buffer.len() as u64;
            self.buffer.clear();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use pcap_file::pcap::PcapReader;

    use super::*;

    #[test]
    fn temporary_ring_yields_recent_packets_and_no_overwritten_data() {
        let mut writer = RingPcapWriter::new_temporary(2_000).unwrap();
        for number in 0..200 {
            // Varying lengths leave parts of older records after the end of an overwritten segment.
            let data = vec![number; 10 + usize::from(number) * 37 % 300];
            let record = PcapRecord { time: Timestamp::default(), original_length: data.len() as u32, data: &data };
            writer.write_packet(LINKTYPE_ETHERNET, record).unwrap();
            let mut output = Vec::new();
            writer.copy_to(&mut output).unwrap();
            let mut reader = PcapReader::new(&output[..]).unwrap();
            let retained: Vec<_> = std::iter::from_fn(|| Some(reader.next_packet()?.unwrap().data()[0])).collect();
            assert_eq!(retained, Vec::from_iter(retained[0]..=number));
            assert!(output.len() <= 2_024 && (retained[0] == 0 || output.len() > 600), "{} bytes", output.len());
        }
    }
}
