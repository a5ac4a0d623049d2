//! Link types, tunnels and IP fragments, and the effects of segmentation offload, bridges, NAT and proxies.

use std::net::SocketAddr;

use amqpscope::base::Side;

use super::file_encoder::{LINKTYPE_ETHERNET, PcapFormat};
use super::sample::{SAMPLE_FRAMES, build_sample_packets};
use super::v091::{encode_ack, encode_publish};
use crate::support::capture_builder::v091::PROTOCOL_HEADER;
use crate::support::capture_builder::{IPPROTO_TCP, LINKTYPE_RAW};
use crate::support::decoder::decode_capture;
use crate::support::packet::{ETHERTYPE_IPV4, MAC_ADDRESSES, Packet, ParsedCapture};
use crate::support::script::Script;

const IPPROTO_HOPOPTS: u8 = 0;
const IPPROTO_IPIP: u8 = 4;
const IPPROTO_UDP: u8 = 17;
const IPPROTO_IPV6: u8 = 41;
const IPPROTO_ROUTING: u8 = 43;
const IPPROTO_FRAGMENT: u8 = 44;
const IPPROTO_GRE: u8 = 47;
const IPPROTO_DSTOPTS: u8 = 60;

/// Encodes the sample as a pcap file with one record for each packet.
fn encode_sample(link_type: u16, encode_packet: impl Fn(&Packet) -> Vec<u8>) -> Vec<u8> {
    PcapFormat::new(link_type).encode(&build_sample_packets(), encode_packet)
}

/// Encodes the sample as a pcap file with several records for each packet.
fn encode_sample_many(link_type: u16, encode_packet: impl Fn(&Packet) -> Vec<Vec<u8>>) -> Vec<u8> {
    PcapFormat::new(link_type).encode_many(&build_sample_packets(), encode_packet)
}

fn encode_raw_ipv6(packet: &Packet) -> Vec<u8> {
    packet.wrap_in_ipv6(IPPROTO_TCP, &packet.encode_tcp())
}

/// Asserts that `file` decodes to one connection with [`SAMPLE_FRAMES`] and no anomaly.
#[track_caller]
fn assert_sample_frames(case_name: &str, file: Vec<u8>) {
    let decoded = decode_capture(&ParsedCapture::from_bytes(file), b"");
    assert_eq!(decoded.get_frame_names(), SAMPLE_FRAMES, "{case_name}");
    assert_eq!(decoded.client_addresses.len(), 1, "{case_name}");
    assert!(decoded.anomalies.is_empty(), "{case_name}: {:?}", decoded.anomalies);
}

#[test]
fn every_link_type_decodes_to_the_same_frames() {
    let ethernet_header = |tags: &[u8]| [&MAC_ADDRESSES, tags, &ETHERTYPE_IPV4].concat();
    // A PKTAP header starts with its length, the record type (packet) and the inner link type (Ethernet).
    let pktap_fields = [108, 1, 1].map(u32::to_le_bytes).concat();
    let pktap_header = [pktap_fields, vec![0; 96], ethernet_header(b"")].concat();
    let cases = [
        ("Ethernet", LINKTYPE_ETHERNET, ethernet_header(b"")),
        ("VLAN", LINKTYPE_ETHERNET, ethernet_header(b"\x81\0\0\x0a")),
        ("two VLAN tags", LINKTYPE_ETHERNET, ethernet_header(b"\x88\xa8\0\x64\x81\0\0\x0a")),
        ("macOS loopback", 0, vec![2, 0, 0, 0]),
        ("OpenBSD loopback", 108, vec![0, 0, 0, 2]),
        ("raw IP", LINKTYPE_RAW, vec![]),
        ("raw IP as DLT_RAW", 12, vec![]),
        ("IPv4", 228, vec![]),
        ("Linux cooked", 113, [&[0; 14][..], &ETHERTYPE_IPV4].concat()),
        ("Linux cooked v2", 276, [&ETHERTYPE_IPV4[..], &[0; 18]].concat()),
        ("PKTAP", 258, pktap_header.clone()),
        ("PKTAP as written by macOS", 149, pktap_header),
        ("NFLOG", 239, b"\x02\0\0\0\x05\0\x0a\0x\0\0\0\xff\x01\x09\0".to_vec()),
    ];
    for (case_name, link_type, header) in cases {
        let file = encode_sample(link_type, |packet| [&header[..], &packet.encode_raw_ip()].concat());
        assert_sample_frames(case_name, file);
    }
}

#[test]
fn every_tunnel_decodes_to_the_same_frames() {
    type PacketEncoder = fn(&Packet) -> Vec<u8>;
    let ethernet: PacketEncoder = Packet::encode_ethernet;
    let ipv4: PacketEncoder = Packet::encode_raw_ip;
    let udp = |port: u16, header: &[u8]| [&50_000_u16.to_be_bytes()[..], &port.to_be_bytes(), &[0; 4], header].concat();
    let erspan_3 = |platform_header: &[u8]| {
        let optional_header_flag = u8::from(!platform_header.is_empty());
        [&b"\x10\0\x22\xeb\0\0\0\x01\x20"[..], &[0; 10], &[optional_header_flag], platform_header].concat()
    };
    // Each case has a name, the outer IP protocol, the tunnel's headers, and the encoding of the inner packet.
    let cases = [
        ("VXLAN", IPPROTO_UDP, udp(4789, b"\x08\0\0\0\0\0\x01\0"), ethernet),
        ("Flannel's VXLAN", IPPROTO_UDP, udp(8472, b"\x08\0\0\0\0\0\x01\0"), ethernet),
        ("Geneve with an option", IPPROTO_UDP, udp(6081, b"\x01\0\x65\x58\0\0\x01\0\x01\x02\x03\0"), ethernet),
        ("IP in Geneve", IPPROTO_UDP, udp(6081, b"\0\0\x08\0\0\0\x01\0"), ipv4),
        ("GRE", IPPROTO_GRE, b"\0\0\x08\0".to_vec(), ipv4),
        ("GRE with checksum, key and sequence", IPPROTO_GRE, [&b"\xb0\0\x08\0"[..], &[1; 12]].concat(), ipv4),
        ("Ethernet in GRE", IPPROTO_GRE, b"\0\0\x65\x58".to_vec(), ethernet),
        ("ERSPAN I", IPPROTO_GRE, b"\0\0\x88\xbe".to_vec(), ethernet),
        ("ERSPAN II", IPPROTO_GRE, [&b"\x10\0\x88\xbe\0\0\0\x01\x10"[..], &[0; 7]].concat(), ethernet),
        ("ERSPAN III", IPPROTO_GRE, erspan_3(&[]), ethernet),
        ("ERSPAN III with a platform header", IPPROTO_GRE, erspan_3(&[0; 8]), ethernet),
        ("IPv4 in IP", IPPROTO_IPIP, vec![], ipv4),
        ("IPv6 in IP", IPPROTO_IPV6, vec![], encode_raw_ipv6),
    ];
    for (case_name, protocol, tunnel_header, encode_inner) in cases {
        for wrap_in_ip in [Packet::wrap_in_ipv4, Packet::wrap_in_ipv6] {
            let file = encode_sample(LINKTYPE_RAW, |packet| {
                wrap_in_ip(packet, protocol, &[&tunnel_header[..], &encode_inner(packet)].concat())
            });
            assert_sample_frames(case_name, file);
        }
    }
}

#[test]
fn ipv6_extension_headers_are_skipped() {
    // Each header starts with the protocol number of the next one.
    let hop_by_hop = [IPPROTO_ROUTING, 0, 1, 4, 0, 0, 0, 0];
    let routing = [IPPROTO_DSTOPTS, 0, 4, 0, 0, 0, 0, 0];
    let destination_options = [IPPROTO_TCP, 0, 1, 4, 0, 0, 0, 0];
    let file = encode_sample(LINKTYPE_RAW, |packet| {
        let payload = [&hop_by_hop[..], &routing, &destination_options, &packet.encode_tcp()].concat();
        packet.wrap_in_ipv6(IPPROTO_HOPOPTS, &payload)
    });
    assert_sample_frames("extension headers", file);
}

/// Encodes `packet` as IPv6 fragments with `fragment_size` bytes of payload, which must be a multiple of 8.
fn encode_ipv6_fragments(packet: &Packet, fragment_size: usize) -> Vec<Vec<u8>> {
    let datagram = packet.encode_tcp();
    let identification = (packet.number as u32).to_be_bytes();
    let mut fragments = Vec::new();
    for (index, chunk) in datagram.chunks(fragment_size).enumerate() {
        let offset = index * fragment_size;
        // The offset is in units of 8 bytes from bit 3 up, and bit 0 is "more fragments".
        let offset_and_flag = offset as u16 | u16::from(offset + chunk.len() < datagram.len());
        let payload = [&[IPPROTO_TCP, 0][..], &offset_and_flag.to_be_bytes(), &identification, chunk].concat();
        fragments.push(packet.wrap_in_ipv6(IPPROTO_FRAGMENT, &payload));
    }
    fragments
}

#[test]
fn ip_fragments_are_reassembled_in_reverse_order() {
    let reverse = |fragments: Vec<Vec<u8>>| fragments.into_iter().rev().collect();
    assert_sample_frames("IPv4", encode_sample_many(LINKTYPE_RAW, |packet| reverse(packet.encode_ipv4_fragments(16))));
    assert_sample_frames("IPv6", encode_sample_many(LINKTYPE_RAW, |packet| reverse(encode_ipv6_fragments(packet, 16))));
}

#[test]
fn offloaded_segment_with_zero_ip_length_may_exceed_64_kib() {
    let mut script = Script::start_with_header(PROTOCOL_HEADER);
    script.send(Side::Client, &[encode_publish(&[7; 100_000]), encode_ack(1)].concat());
    let format = PcapFormat::new(LINKTYPE_RAW);
    assert_sample_frames("IPv4", format.encode(&script.packets, Packet::encode_raw_ip));
    assert_sample_frames("IPv6", format.encode(&script.packets, encode_raw_ipv6));
}

#[test]
fn ethernet_padding_and_bridge_duplicates_are_dropped() {
    let padded = encode_sample(LINKTYPE_ETHERNET, |packet| [packet.encode_ethernet(), vec![0; 6]].concat());
    assert_sample_frames("padding", padded);
    assert_sample_frames("bridge", encode_sample_many(LINKTYPE_ETHERNET, |packet| vec![packet.encode_ethernet(); 2]));
}

#[test]
fn flows_before_and_after_nat_are_one_connection() {
    let file = encode_sample_many(LINKTYPE_RAW, |packet| {
        let mut translated = packet.clone();
        let endpoints = [&mut translated.segment.source, &mut translated.segment.destination];
        let broker = endpoints.into_iter().find(|endpoint| endpoint.port == 5672).unwrap();
        *broker = SocketAddr::from(([172, 17, 0, 2], 5672)).into();
        vec![packet.encode_raw_ip(), translated.encode_raw_ip()]
    });
    assert_sample_frames("NAT", file);
}

#[test]
fn proxy_protocol_header_sets_the_client_address() {
    let version_1: &[u8] = b"PROXY TCP4 203.0.113.9 127.0.0.1 40123 5672\r\n";
    let version_2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xcb\0\x71\x09\x7f\0\0\x01\x9c\xbb\x16\x28";
    for proxy_header in [version_1, version_2] {
        let script = Script::start_with_header(&[proxy_header, PROTOCOL_HEADER, &encode_ack(1)].concat());
        for decoded in [script.decode(), script.decode_with_segment_size(1)] {
            assert_eq!(decoded.client_addresses, ["203.0.113.9:40123"]);
            assert_eq!(decoded.get_frame_names(), ["protocol-header", "basic.ack"]);
        }
    }
}

#[test]
fn snap_length_inside_a_body_loses_no_frame() {
    let format = PcapFormat { snap_length: 120, ..PcapFormat::new(LINKTYPE_RAW) };
    let file = format.encode(&build_sample_packets(), Packet::encode_raw_ip);
    let decoded = decode_capture(&ParsedCapture::from_bytes(file), b"");
    assert_eq!(decoded.get_frame_names(), SAMPLE_FRAMES);
    assert_eq!(decoded.anomalies, ["gap"]);
}
