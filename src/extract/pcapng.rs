//! Builds packets of only IP and TCP, and writes them to a pcapng file with comments on the evidence for findings.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::net::IpAddr;
use std::time::Duration;

use etherparse::{IpNumber, Ipv4Header, Ipv6Header, TcpHeader, TcpOptionsIterator};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::blocks::section_header::{SectionHeaderBlock, SectionHeaderOption};
use smallvec::SmallVec;

use super::context::KeptContent;
use super::spool::SegmentHeader;
use crate::base::PacketRef;
use crate::capture::{TcpFlags, TcpSegment};
use crate::report::InputNames;
use crate::rules::Finding;

/// The maximum length of a comment in bytes. It is well within the 16-bit length of a pcapng option.
const MAX_COMMENT_LENGTH: usize = 4_000;
/// The snapshot length of the output in bytes. Wireshark rejects a file that contains a longer packet.
const MAX_PACKET_LENGTH: usize = 262_144;
const OUTPUT_BUFFER_SIZE: usize = 256 << 10;

/// The comments to attach to each packet of the original capture.
pub type PacketComments = BTreeMap<PacketRef, Vec<String>>;

/// The numbers of packets that were written.
#[derive(Default)]
pub struct PacketCounts {
    pub total: u64,
    pub commented: u64,
}

/// Writes a pcapng file with one interface of the link type `RAW`.
pub struct PcapngBuilder<W: Write> {
    writer: PcapNgWriter<BufWriter<W>>,
    /// The comments of the packets that have not been written yet.
    comments: PacketComments,
    /// The reusable buffer in which each packet is built.
    packet_buffer: Vec<u8>,
    counts: PacketCounts,
}

impl<W: Write> PcapngBuilder<W> {
    /// Writes the file's headers to `output`. Their comment lists the overwritten data, according to `kept_content`.
    pub fn new(output: W, comments: PacketComments, kept_content: KeptContent) -> io::Result<Self> {
        let section_comment = format!(
            "An extract by amqpscope. Bytes that could not be decoded are overwritten, as are {}. TLS is still \
             encrypted. The display filter `frame.comment` shows the evidence for each finding.",
            kept_content.describe_overwritten()
        );
        let section = SectionHeaderBlock {
            options: vec![
                SectionHeaderOption::UserApplication(concat!("amqpscope ", env!("CARGO_PKG_VERSION")).into()),
                SectionHeaderOption::Common(CommonOption::Comment(section_comment.into())),
            ],
            ..Default::default()
        };
        let interface = InterfaceDescriptionBlock {
            linktype: DataLink::RAW,
            snaplen: MAX_PACKET_LENGTH as u32,
            options: vec![InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO)],
        };
        let output = BufWriter::with_capacity(OUTPUT_BUFFER_SIZE, output);
        let mut writer = PcapNgWriter::with_section_header(output, section).map_err(to_root_cause)?;
        writer.write_pcapng_block(interface).map_err(to_root_cause)?;
        Ok(Self { writer, comments, packet_buffer: Vec::new(), counts: PacketCounts::default() })
    }

    /// Builds and writes the packet that `header` describes, around the scrubbed `payload`.
    pub fn write_packet(&mut self, header: &SegmentHeader, tcp_options: &[u8], payload: &[u8]) -> io::Result<()> {
        let segment = header.to_segment();
        let packet_ref = header.get_packet_ref();
        let packet = &mut self.packet_buffer;
        packet.clear();
        write_headers(&segment, tcp_options, payload, packet)?;
        let original_len = packet.len() as u32 + segment.get_wire_length();
        packet.extend_from_slice(&payload[..payload.len().min(MAX_PACKET_LENGTH - packet.len())]);

        let comments = self.comments.remove(&packet_ref).unwrap_or_default();
        self.counts.total += 1;
        self.counts.commented += u64::from(!comments.is_empty());
        let to_option = |comment: String| EnhancedPacketOption::Common(CommonOption::Comment(comment.into()));
        let block = EnhancedPacketBlock {
            interface_id: 0,
            timestamp: Duration::from_nanos(packet_ref.time.as_nanos()),
            original_len,
            data: packet.as_slice().into(),
            options: comments.into_iter().map(to_option).collect(),
        };
        self.writer.write_pcapng_block(block).map_err(to_root_cause)?;
        Ok(())
    }

    /// Flushes the output.
    pub fn finish_file(self) -> io::Result<PacketCounts> {
        self.writer.into_inner().flush()?;
        Ok(self.counts)
    }
}

/// Returns the innermost source of `error`, because only that names the cause, such as a full disk.
fn to_root_cause(error: impl Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    io::Error::other(causes.last().map(ToString::to_string).unwrap_or_default())
}

/// Returns a comment for each item of evidence in `findings`.
pub fn build_packet_comments(findings: &[Finding], input_names: &InputNames) -> PacketComments {
    let mut comments = PacketComments::new();
    for finding in findings {
        for (number, evidence) in (1..).zip(&finding.evidence) {
            let mut comment = format!(
                "{}[{}]: {}. Evidence {number} of {}: {}. Packet {} of the original.",
                finding.severity,
                finding.rule.id,
                finding.message,
                finding.evidence.len(),
                format!("{} {}", evidence.label, evidence.detail).trim_end(),
                input_names.locate_packet(evidence.packet_ref.packet_id),
            );
            comment.truncate(comment.floor_char_boundary(MAX_COMMENT_LENGTH));
            comments.entry(evidence.packet_ref).or_default().push(comment);
        }
    }
    comments
}

/// Appends the IP and TCP headers of `segment` to `output`, with checksums that are valid for `payload`.
fn write_headers(segment: &TcpSegment, tcp_options: &[u8], payload: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
    let mut tcp = build_tcp_header(segment, tcp_options);
    let tcp_length = tcp.header_len() + segment.get_wire_length() as usize;
    // With segmentation offload, a packet can be too long for the length field. That field and the checksum are then 0.
    let to_length_field = |length: usize| u16::try_from(length).unwrap_or(0);
    let checksum = match (segment.source.get_ip(), segment.destination.get_ip()) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let mut ip = Ipv4Header {
                total_len: to_length_field(Ipv4Header::MIN_LEN + tcp_length),
                time_to_live: segment.hop_limit,
                protocol: IpNumber::TCP,
                source: source.octets(),
                destination: destination.octets(),
                ..Ipv4Header::default()
            };
            ip.header_checksum = ip.calc_header_checksum();
            ip.write_raw(output)?;
            tcp.calc_checksum_ipv4(&ip, payload)
        }
        _ => {
            let ip = Ipv6Header {
                payload_length: to_length_field(tcp_length),
                next_header: IpNumber::TCP,
                hop_limit: segment.hop_limit,
                source: segment.source.address.to_ipv6().octets(),
                destination: segment.destination.address.to_ipv6().octets(),
                ..Ipv6Header::default()
            };
            ip.write(output)?;
            tcp.calc_checksum_ipv6(&ip, payload)
        }
    };
    tcp.checksum = checksum.unwrap_or(0);
    tcp.write(output)
}

/// Returns the TCP header of `segment` without a checksum. It has the `options` that precede the first unknown one.
fn build_tcp_header(segment: &TcpSegment, options: &[u8]) -> TcpHeader {
    let mut tcp =
        TcpHeader::new(segment.source.port, segment.destination.port, segment.sequence_number, segment.window);
    tcp.acknowledgment_number = segment.ack_number;
    tcp.fin = segment.flags.contains(TcpFlags::FIN);
    tcp.syn = segment.flags.contains(TcpFlags::SYN);
    tcp.rst = segment.flags.contains(TcpFlags::RST);
    tcp.psh = segment.flags.contains(TcpFlags::PSH);
    tcp.ack = segment.flags.contains(TcpFlags::ACK);
    tcp.ece = segment.flags.contains(TcpFlags::ECE);
    tcp.cwr = segment.flags.contains(TcpFlags::CWR);
    let known_options: SmallVec<[_; 8]> = TcpOptionsIterator::from_slice(options).map_while(Result::ok).collect();
    // This fails only if the options are too long for a header, and they are no longer than in the original.
    _ = tcp.set_options(&known_options);
    tcp
}
