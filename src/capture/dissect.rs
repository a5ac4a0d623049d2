//! Dissects a packet through its link layer, IP, fragmentation and tunnels, down to the TCP segment.

use std::net::IpAddr;
use std::ops::Range;

use etherparse::{
    IpAuthHeaderSlice, IpNumber, Ipv4HeaderSlice, Ipv6ExtensionSlice, Ipv6Header, LaxIpv6Slice, TcpHeaderSlice,
};

use super::batch::{PacketBatch, SourceEvent, get_range_in_batch};
use super::fragments::{DatagramId, FragmentHeader, FragmentTable};
use super::link::{self, NextLayer};
use super::packet::{DissectionError, Endpoint, IpAddress, Packet, PacketContent, TcpFlags, TcpSegment};
use crate::base::{Limit, PacketRef};

/// The maximum depth of encapsulation. Real packets have at most three layers of tunnels.
const MAX_LAYERS: usize = 16;
/// The unit of an IP fragment offset, in bytes.
const FRAGMENT_OFFSET_UNIT: usize = 8;
/// The offset of the flags byte in a TCP header.
const TCP_FLAGS_OFFSET: usize = 13;

/// The header fields and payload of an IPv4 or IPv6 packet.
#[derive(Clone, Copy)]
struct Datagram<'a> {
    source: IpAddress,
    destination: IpAddress,
    protocol: IpNumber,
    hop_limit: u8,
    payload: &'a [u8],
    /// The number of trailing payload bytes that were not captured.
    truncated_length: u32,
    fragment_header: Option<FragmentHeader>,
}

/// Dissects the packet at `raw_range` in `batch_bytes`, and appends it to `packets`.
///
/// An IP fragment is only marked as one. [`IpDefragmenter::defragment_batch`] reassembles it later.
#[inline(always)]
pub fn push_packet(
    packets: &mut Vec<Packet>,
    batch_bytes: &[u8],
    packet_ref: PacketRef,
    link_type: u16,
    raw_range: Range<u32>,
    original_length: u32,
) {
    let frame = &batch_bytes[raw_range.start as usize..raw_range.end as usize];
    let index = packets.len();
    packets.push(Packet { packet_ref, link_type, raw_range, original_length, content: PacketContent::Other });
    let truncated_length = original_length.saturating_sub(frame.len() as u32);
    dissect_layers(batch_bytes, NextLayer::Link(link_type, frame), truncated_length, &mut packets[index].content);
}

/// Reassembles fragmented IP datagrams across the batches of one source.
#[derive(Default)]
pub struct IpDefragmenter {
    fragments: FragmentTable,
}

impl IpDefragmenter {
    /// Sets the content of each fragment in `batch` that completes a datagram to the content of that datagram.
    pub fn defragment_batch(&mut self, batch: &mut PacketBatch) {
        for index in 0..batch.packets.len() {
            if matches!(batch.packets[index].content, PacketContent::Fragment) {
                batch.packets[index].content = self.add_fragment(batch, index);
            }
        }
        if self.fragments.take_overflow() {
            batch.source_events.push(SourceEvent::LimitReached(Limit::Fragments));
        }
    }

    /// Stores the fragment at `packet_index`, and returns the packet's new content. A datagram that the fragment
    /// completes is appended to the buffer of `batch` and dissected there.
    #[cold]
    fn add_fragment(&mut self, batch: &mut PacketBatch, packet_index: usize) -> PacketContent {
        let packet = batch.packets[packet_index].clone();
        let truncated_length = packet.original_length.saturating_sub(packet.raw_range.len() as u32);
        let link_layer = NextLayer::Link(packet.link_type, batch.get_bytes(&packet.raw_range));
        let mut content = PacketContent::Other;
        let mut next_fragment = dissect_layers(&batch.bytes, link_layer, truncated_length, &mut content);
        // A reassembled datagram can be a tunnel that carries another fragment.
        while let Some(fragment) = next_fragment
            && let Some(header) = fragment.fragment_header
        {
            let Datagram { source, destination, protocol, hop_limit, payload, truncated_length, .. } = fragment;
            let id = DatagramId { source, destination, protocol: protocol.0, identification: header.identification };
            let now = packet.packet_ref.time;
            let Some(reassembled) = self.fragments.insert_fragment(id, header, payload, truncated_length, now) else {
                break;
            };
            let payload_range = batch.append_bytes(&reassembled.bytes);
            let datagram = Datagram {
                source,
                destination,
                protocol,
                hop_limit,
                payload: batch.get_bytes(&payload_range),
                truncated_length: reassembled.truncated_length,
                fragment_header: None,
            };
            content = PacketContent::Other;
            next_fragment = dissect_transport(&batch.bytes, &datagram, &mut content)
                .and_then(|layer| dissect_layers(&batch.bytes, layer, datagram.truncated_length, &mut content));
        }
        content
    }
}

/// Dissects `layer` and the layers inside it into `content`, which the caller initializes to [`PacketContent::Other`].
/// Returns the innermost datagram if it is a fragment.
///
/// `truncated_length` is the number of bytes that the snap length removed from the end of the packet. `content` is an
/// output parameter because writing it in place is twice as fast as returning it.
#[inline(always)]
fn dissect_layers<'a>(
    batch_bytes: &[u8],
    mut layer: NextLayer<'a>,
    truncated_length: u32,
    content: &mut PacketContent,
) -> Option<Datagram<'a>> {
    for _ in 0..MAX_LAYERS {
        if let NextLayer::Link(link_type, frame) = layer {
            let Some(inner_layer) = link::strip_link_header(link_type, frame) else {
                handle_invalid_header(truncated_length, content);
                return None;
            };
            layer = inner_layer;
        }
        let ip_packet = match layer {
            NextLayer::Ip(ip_packet) => ip_packet,
            NextLayer::Link(..) => continue,
            NextLayer::Unsupported(error) => {
                *content = PacketContent::Undissected(error);
                return None;
            }
            NextLayer::Other => return None,
        };
        let Some(datagram) = parse_ip_packet(ip_packet, truncated_length) else {
            handle_invalid_header(truncated_length, content);
            return None;
        };
        if datagram.fragment_header.is_some() {
            *content = PacketContent::Fragment;
            return Some(datagram);
        }
        layer = dissect_transport(batch_bytes, &datagram, content)?;
    }
    *content = PacketContent::Undissected(DissectionError::Malformed);
    None
}

/// Attributes a header that failed to parse to the snap length, if any bytes of the packet were not captured.
#[inline]
fn handle_invalid_header(truncated_length: u32, content: &mut PacketContent) {
    let error = if truncated_length > 0 { DissectionError::Truncated } else { DissectionError::Malformed };
    *content = PacketContent::Undissected(error);
}

/// Parses an IPv4 or IPv6 packet, from whose frame the snap length removed `frame_truncated_length` bytes.
#[inline(always)]
fn parse_ip_packet(bytes: &[u8], frame_truncated_length: u32) -> Option<Datagram<'_>> {
    // The declared length excludes link-layer padding. With segmentation offload it is zero, and the packet extends to
    // the end of the frame.
    let get_truncated_length = |declared_length: usize, excluded_header_length: usize| match declared_length {
        0 => frame_truncated_length,
        _ => (declared_length + excluded_header_length).saturating_sub(bytes.len()) as u32,
    };
    let version = bytes.first()? >> 4;
    match version {
        4 => {
            let header = Ipv4HeaderSlice::from_slice(bytes).ok()?;
            let header_length = header.slice().len();
            let total_length = usize::from(header.total_len());
            Some(Datagram {
                source: IpAddr::from(header.source()).into(),
                destination: IpAddr::from(header.destination()).into(),
                protocol: header.protocol(),
                hop_limit: header.ttl(),
                payload: bytes.get(header_length..total_length).unwrap_or(&bytes[header_length..]),
                truncated_length: get_truncated_length(total_length, 0),
                fragment_header: header.is_fragmenting_payload().then(|| FragmentHeader {
                    identification: header.identification().into(),
                    offset: usize::from(header.fragments_offset().value()) * FRAGMENT_OFFSET_UNIT,
                    is_last: !header.more_fragments(),
                }),
            })
        }
        6 => {
            let (packet, _) = LaxIpv6Slice::from_slice(bytes).ok()?;
            let header = packet.header();
            let payload = packet.payload();
            Some(Datagram {
                source: IpAddr::from(header.source()).into(),
                destination: IpAddr::from(header.destination()).into(),
                protocol: payload.ip_number,
                hop_limit: header.hop_limit(),
                payload: payload.payload,
                truncated_length: get_truncated_length(header.payload_length().into(), Ipv6Header::LEN),
                fragment_header: if payload.fragmented { find_ipv6_fragment_header(&packet) } else { None },
            })
        }
        _ => None,
    }
}

fn find_ipv6_fragment_header(packet: &LaxIpv6Slice) -> Option<FragmentHeader> {
    packet.extensions().clone().into_iter().find_map(|extension| match extension {
        Ipv6ExtensionSlice::Fragment(header) => Some(FragmentHeader {
            identification: header.identification(),
            offset: usize::from(header.fragment_offset().value()) * FRAGMENT_OFFSET_UNIT,
            is_last: !header.more_fragments(),
        }),
        _ => None,
    })
}

/// Returns the inner layer if `datagram` is a tunnel, and otherwise sets `content` as [`dissect_layers`] does.
#[inline(always)]
fn dissect_transport<'a>(
    batch_bytes: &[u8],
    datagram: &Datagram<'a>,
    content: &mut PacketContent,
) -> Option<NextLayer<'a>> {
    let mut protocol = datagram.protocol;
    let mut payload = datagram.payload;
    if protocol == IpNumber::AUTHENTICATION_HEADER
        && let Ok(header) = IpAuthHeaderSlice::from_slice(payload)
    {
        protocol = header.next_header();
        payload = &payload[header.slice().len()..];
    }
    // TCP is by far the most frequent protocol, so it is tested before the others.
    if protocol == IpNumber::TCP {
        match TcpHeaderSlice::from_slice(payload) {
            Ok(header) => {
                let tcp_payload = &payload[header.slice().len()..];
                *content = PacketContent::Tcp(build_tcp_segment(batch_bytes, datagram, &header, tcp_payload));
            }
            Err(_) => handle_invalid_header(datagram.truncated_length, content),
        }
        return None;
    }
    match protocol {
        IpNumber::UDP => {
            let inner_layer = link::strip_udp_tunnel(payload);
            if inner_layer.is_none() {
                *content = PacketContent::Udp;
            }
            inner_layer
        }
        IpNumber::GRE => {
            let inner_layer = link::strip_gre_header(payload);
            if inner_layer.is_none() {
                handle_invalid_header(datagram.truncated_length, content);
            }
            inner_layer
        }
        IpNumber::IPV4 | IpNumber::IPV6 => Some(NextLayer::Ip(payload)),
        _ => None,
    }
}

#[inline(always)]
fn build_tcp_segment(batch_bytes: &[u8], datagram: &Datagram, header: &TcpHeaderSlice, payload: &[u8]) -> TcpSegment {
    TcpSegment {
        source: Endpoint { address: datagram.source, port: header.source_port() },
        destination: Endpoint { address: datagram.destination, port: header.destination_port() },
        sequence_number: header.sequence_number(),
        ack_number: header.acknowledgment_number(),
        flags: TcpFlags::from_bits_retain(header.slice()[TCP_FLAGS_OFFSET]),
        window: header.window_size(),
        hop_limit: datagram.hop_limit,
        options_length: header.options().len() as u8,
        payload_range: get_range_in_batch(batch_bytes, payload),
        // No real segment exceeds this limit, so a larger value comes from a corrupt record.
        truncated_length: datagram.truncated_length.min(Limit::PacketSize.get_value() as u32),
    }
}
