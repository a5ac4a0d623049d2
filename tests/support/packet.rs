//! An owned TCP packet that tests can split, reorder and encode again.

use std::io::{Cursor, Read};
use std::net::IpAddr;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use amqpscope::base::{PacketId, PacketRef, Timestamp};
use amqpscope::capture::{
    CaptureFileReader, PacketBatch, PacketContent, PacketSource, SourceEvent, TcpFlags, TcpSegment,
};

use super::capture_builder::{CaptureBuilder, IPPROTO_TCP, encode_tcp_header};

pub const ETHERTYPE_IPV4: [u8; 2] = [0x08, 0x00];
/// The destination and source MAC addresses with which a synthetic Ethernet frame starts.
pub const MAC_ADDRESSES: [u8; 12] = [2; 12];
const IPV4_HEADER_SIZE: usize = 20;
const HOP_LIMIT: u8 = 64;

#[derive(Clone, Debug)]
pub struct Packet {
    /// The position in the capture file, starting at 1.
    pub number: u64,
    /// The capture timestamp, since the Unix epoch.
    pub time: Duration,
    pub segment: TcpSegment,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn get_packet_ref(&self) -> PacketRef {
        PacketRef { time: Timestamp::default() + self.time, packet_id: PacketId::new(0, self.number) }
    }

    /// Returns a segment that carries `range` of the payload. It has this packet's flags if it includes the last
    /// byte, and only ACK otherwise.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let segment = TcpSegment {
            sequence_number: self.segment.sequence_number.wrapping_add(range.start as u32),
            flags: if range.end == self.payload.len() { self.segment.flags } else { TcpFlags::ACK },
            payload_range: 0..range.len() as u32,
            ..self.segment
        };
        Self { number: self.number, time: self.time, segment, payload: self.payload[range].to_vec() }
    }

    /// Splits the payload into segments of at most `segment_size` bytes. All but the last have PSH set, so that the
    /// decoder cannot tell the original write boundary from the new ones.
    pub fn split(&self, segment_size: usize) -> Vec<Self> {
        let mut segments = Vec::new();
        let mut offset = 0;
        while self.payload.len() - offset > segment_size {
            segments.push(self.slice(offset..offset + segment_size).with_push_flag());
            offset += segment_size;
        }
        segments.push(self.slice(offset..self.payload.len()));
        segments
    }

    pub fn with_push_flag(mut self) -> Self {
        self.segment.flags |= TcpFlags::PSH;
        self
    }

    /// Encodes the TCP header and the payload.
    pub fn encode_tcp(&self) -> Vec<u8> {
        [&encode_tcp_header(&self.segment)[..], &self.payload].concat()
    }

    /// Encodes the packet from its IPv4 header on.
    pub fn encode_raw_ip(&self) -> Vec<u8> {
        self.wrap_in_ipv4(IPPROTO_TCP, &self.encode_tcp())
    }

    /// Encodes the packet as IPv4 in an Ethernet frame.
    pub fn encode_ethernet(&self) -> Vec<u8> {
        [&MAC_ADDRESSES[..], &ETHERTYPE_IPV4, &self.encode_raw_ip()].concat()
    }

    /// Prepends an IPv4 header with this packet's addresses to `payload`.
    pub fn wrap_in_ipv4(&self, protocol: u8, payload: &[u8]) -> Vec<u8> {
        self.encode_ipv4(protocol, 0, payload)
    }

    /// Prepends an IPv6 header to `payload`. Its addresses end with this packet's IPv4 addresses.
    pub fn wrap_in_ipv6(&self, next_header: u8, payload: &[u8]) -> Vec<u8> {
        let addresses = self.get_ipv4_addresses().map(|address| [&[0xfd; 12][..], &address].concat()).concat();
        [&[0x60, 0, 0, 0][..], &encode_length(payload.len()), &[next_header, HOP_LIMIT], &addresses, payload].concat()
    }

    /// Encodes the packet as IPv4 fragments with `fragment_size` bytes of payload, which must be a multiple of 8.
    pub fn encode_ipv4_fragments(&self, fragment_size: usize) -> Vec<Vec<u8>> {
        const MORE_FRAGMENTS: u16 = 1 << 13;
        let datagram = self.encode_tcp();
        let mut fragments = Vec::new();
        for (index, chunk) in datagram.chunks(fragment_size).enumerate() {
            let offset = index * fragment_size;
            let flags = if offset + chunk.len() < datagram.len() { MORE_FRAGMENTS } else { 0 };
            fragments.push(self.encode_ipv4(IPPROTO_TCP, flags | (offset / 8) as u16, chunk));
        }
        fragments
    }

    /// Encodes an IPv4 packet whose identification is the packet number and whose checksum is 0.
    fn encode_ipv4(&self, protocol: u8, flags_and_offset: u16, payload: &[u8]) -> Vec<u8> {
        [
            &[0x45, 0][..],
            &encode_length(IPV4_HEADER_SIZE + payload.len()),
            &(self.number as u16).to_be_bytes(),
            &flags_and_offset.to_be_bytes(),
            &[HOP_LIMIT, protocol, 0, 0],
            self.get_ipv4_addresses().as_flattened(),
            payload,
        ]
        .concat()
    }

    /// Returns the source and destination addresses.
    fn get_ipv4_addresses(&self) -> [[u8; 4]; 2] {
        [self.segment.source, self.segment.destination].map(|endpoint| match endpoint.get_ip() {
            IpAddr::V4(address) => address.octets(),
            IpAddr::V6(address) => panic!("expected an IPv4 address, found {address}"),
        })
    }
}

/// Encodes an IP length field. A `length` that overflows it is written as 0, as segmentation offload does.
fn encode_length(length: usize) -> [u8; 2] {
    u16::try_from(length).unwrap_or(0).to_be_bytes()
}

/// Splits each of `packets` with [`Packet::split`].
pub fn split_packets(packets: &[Packet], segment_size: usize) -> Vec<Packet> {
    packets.iter().flat_map(|packet| packet.split(segment_size)).collect()
}

/// Encodes `packets` as a pcap file with [`CaptureBuilder`].
pub fn build_pcap(packets: &[Packet]) -> Vec<u8> {
    let mut builder = CaptureBuilder::default();
    for packet in packets {
        builder.time = packet.time;
        builder.write_segment(&packet.segment, &packet.payload);
    }
    builder.output
}

/// Opens the capture file that `reader` supplies.
pub fn open_reader(reader: impl Read + Send + 'static) -> CaptureFileReader {
    CaptureFileReader::new("test".into(), 0, reader).unwrap()
}

/// Reads `source` to its end, and calls `handle_batch` with each batch.
pub fn for_each_batch(mut source: impl PacketSource, mut handle_batch: impl FnMut(&mut PacketBatch)) {
    let mut batch = PacketBatch::default();
    loop {
        let has_more = source.fill_batch(&mut batch);
        handle_batch(&mut batch);
        if !has_more {
            return;
        }
    }
}

/// The TCP packets and the events that a packet source produced.
#[derive(Default)]
pub struct ParsedCapture {
    pub packets: Vec<Packet>,
    pub events: Vec<SourceEvent>,
    /// The number of packets that contain no TCP segment, and are therefore not in `packets`.
    pub non_tcp_count: usize,
}

impl ParsedCapture {
    pub fn open(path: &Path) -> Self {
        Self::from_source(CaptureFileReader::open(path, 0).unwrap())
    }

    pub fn from_bytes(file: Vec<u8>) -> Self {
        Self::from_source(open_reader(Cursor::new(file)))
    }

    pub fn from_source(source: impl PacketSource) -> Self {
        let mut capture = Self::default();
        for_each_batch(source, |batch| {
            capture.events.append(&mut batch.source_events);
            for packet in &batch.packets {
                let PacketContent::Tcp(segment) = &packet.content else {
                    capture.non_tcp_count += 1;
                    continue;
                };
                capture.packets.push(Packet {
                    number: packet.packet_ref.packet_id.get_number(),
                    time: Duration::from_nanos(packet.packet_ref.time.as_nanos()),
                    segment: segment.clone(),
                    payload: batch.get_bytes(&segment.payload_range).to_vec(),
                });
            }
        });
        capture
    }
}
