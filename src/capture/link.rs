//! Removes the link-layer and tunnel headers that precede an IP header.
//!
//! Each `strip_` function returns `None` if its input ends inside the header.

use super::packet::DissectionError;

/// The layer that follows a removed header.
pub enum NextLayer<'a> {
    /// An IPv4 or IPv6 packet.
    Ip(&'a [u8]),
    /// A frame of the given link type.
    Link(u16, &'a [u8]),
    /// A network protocol other than IP.
    Other,
    Unsupported(DissectionError),
}

const LINKTYPE_NULL: u16 = 0;
pub const LINKTYPE_ETHERNET: u16 = 1;
pub const LINKTYPE_RAW: u16 = 101;
const LINKTYPE_LOOP: u16 = 108;
const LINKTYPE_LINUX_SLL: u16 = 113;
const LINKTYPE_IPV4: u16 = 228;
const LINKTYPE_IPV6: u16 = 229;
const LINKTYPE_NFLOG: u16 = 239;
const LINKTYPE_PKTAP: u16 = 258;
/// macOS writes PKTAP with the value of `LINKTYPE_USER2`.
const LINKTYPE_PKTAP_DARWIN: u16 = 149;
const LINKTYPE_LINUX_SLL2: u16 = 276;
/// The platform-dependent values of libpcap's `DLT_RAW`, which occur in live captures and in old files.
pub const DLT_RAW_VALUES: [u16; 2] = [12, 14];

const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_IPV6: u16 = 0x86dd;
const ETHERTYPE_BRIDGED_ETHERNET: u16 = 0x6558;
const ETHERTYPE_VLAN: u16 = 0x8100;
const ETHERTYPE_SERVICE_VLAN: u16 = 0x88a8;
const ETHERTYPE_LEGACY_QINQ: u16 = 0x9100;
const ETHERTYPE_ERSPAN_I_II: u16 = 0x88be;
const ETHERTYPE_ERSPAN_III: u16 = 0x22eb;
/// The encapsulations of IP that are not removed: MPLS unicast and multicast, PPPoE sessions, PPP, MACsec, provider
/// backbone bridging and network service headers.
const UNSUPPORTED_ETHERTYPES: [u16; 7] = [0x8847, 0x8848, 0x8864, 0x880b, 0x88e5, 0x88e7, 0x894f];

#[inline]
fn read_be_u16(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Removes the header of `link_type` from `frame`.
#[inline(always)]
pub fn strip_link_header(link_type: u16, frame: &[u8]) -> Option<NextLayer<'_>> {
    match link_type {
        // These three headers differ only in the offset of the EtherType and in their length.
        LINKTYPE_ETHERNET => dispatch_ether_type(read_be_u16(frame, 12)?, frame.get(14..)?),
        LINKTYPE_LINUX_SLL => dispatch_ether_type(read_be_u16(frame, 14)?, frame.get(16..)?),
        LINKTYPE_LINUX_SLL2 => dispatch_ether_type(read_be_u16(frame, 0)?, frame.get(20..)?),
        // The 4-byte address family depends on the writer's platform, so the IP header's version field is used instead.
        LINKTYPE_NULL | LINKTYPE_LOOP => Some(NextLayer::Ip(frame.get(4..)?)),
        LINKTYPE_PKTAP | LINKTYPE_PKTAP_DARWIN => strip_pktap_header(frame),
        LINKTYPE_NFLOG => strip_nflog_header(frame),
        LINKTYPE_RAW | LINKTYPE_IPV4 | LINKTYPE_IPV6 => Some(NextLayer::Ip(frame)),
        _ if DLT_RAW_VALUES.contains(&link_type) => Some(NextLayer::Ip(frame)),
        _ => Some(NextLayer::Unsupported(DissectionError::UnsupportedLinkType(link_type))),
    }
}

/// Skips any VLAN tags at the start of `payload`, and classifies what follows them.
#[inline(always)]
fn dispatch_ether_type(mut ether_type: u16, mut payload: &[u8]) -> Option<NextLayer<'_>> {
    while matches!(ether_type, ETHERTYPE_VLAN | ETHERTYPE_SERVICE_VLAN | ETHERTYPE_LEGACY_QINQ) {
        // A tag has 2 bytes of control information, and then the next EtherType.
        ether_type = read_be_u16(payload, 2)?;
        payload = payload.get(4..)?;
    }
    Some(match ether_type {
        ETHERTYPE_IPV4 | ETHERTYPE_IPV6 => NextLayer::Ip(payload),
        ETHERTYPE_BRIDGED_ETHERNET => NextLayer::Link(LINKTYPE_ETHERNET, payload),
        _ if UNSUPPORTED_ETHERTYPES.contains(&ether_type) => {
            NextLayer::Unsupported(DissectionError::UnsupportedEtherType(ether_type))
        }
        _ => NextLayer::Other,
    })
}

/// Removes the packet tap header of macOS, which declares its own length and the link type of the inner frame.
#[inline]
fn strip_pktap_header(frame: &[u8]) -> Option<NextLayer<'_>> {
    let read_le_u32 = |offset: usize| Some(u32::from_le_bytes(*frame.get(offset..)?.first_chunk()?));
    let header_length = read_le_u32(0)? as usize;
    let inner_link_type = read_le_u32(8)? as u16;
    Some(NextLayer::Link(inner_link_type, frame.get(header_length..)?))
}

/// Finds the packet among the attributes of a netfilter log entry. Each is a length, a type and a padded value.
fn strip_nflog_header(frame: &[u8]) -> Option<NextLayer<'_>> {
    const HEADER_LENGTH: usize = 4;
    const ATTRIBUTE_HEADER_LENGTH: usize = 4;
    const NFULA_PAYLOAD: u8 = 9;
    let mut attributes = frame.get(HEADER_LENGTH..)?;
    loop {
        // Attributes use the writer's byte order. Every type is below 256, so its zero byte reveals that order.
        let (length, attribute_type) = match *attributes.first_chunk()? {
            [high, low, 0, attribute_type] => (u16::from_be_bytes([high, low]), attribute_type),
            [low, high, attribute_type, _] => (u16::from_le_bytes([low, high]), attribute_type),
        };
        if attribute_type == NFULA_PAYLOAD {
            return Some(NextLayer::Ip(&attributes[ATTRIBUTE_HEADER_LENGTH..]));
        }
        let padded_length = usize::from(length).max(ATTRIBUTE_HEADER_LENGTH).next_multiple_of(4);
        attributes = attributes.get(padded_length..)?;
    }
}

/// Removes the UDP header and a VXLAN or Geneve header. Also returns `None` if the destination port is not a tunnel's.
pub fn strip_udp_tunnel(datagram: &[u8]) -> Option<NextLayer<'_>> {
    const UDP_HEADER_LENGTH: usize = 8;
    const TUNNEL_HEADER_LENGTH: usize = 8;
    const VXLAN_PORT: u16 = 4789;
    const LINUX_VXLAN_PORT: u16 = 8472;
    const GENEVE_PORT: u16 = 6081;
    let payload = datagram.get(UDP_HEADER_LENGTH..)?;
    let destination_port = read_be_u16(datagram, 2)?;
    match destination_port {
        VXLAN_PORT | LINUX_VXLAN_PORT => Some(NextLayer::Link(LINKTYPE_ETHERNET, payload.get(TUNNEL_HEADER_LENGTH..)?)),
        GENEVE_PORT => {
            let ether_type = read_be_u16(payload, 2)?;
            // The low 6 bits of the first byte are the length of the options, in 4-byte words.
            let options_length = usize::from(payload[0] & 0x3f) * 4;
            dispatch_ether_type(ether_type, payload.get(TUNNEL_HEADER_LENGTH + options_length..)?)
        }
        _ => None,
    }
}

/// Removes a GRE header, and an ERSPAN header of type I, II or III if one follows.
pub fn strip_gre_header(packet: &[u8]) -> Option<NextLayer<'_>> {
    const HAS_CHECKSUM: u16 = 0x8000;
    const HAS_KEY: u16 = 0x2000;
    const HAS_SEQUENCE_NUMBER: u16 = 0x1000;
    let flags = read_be_u16(packet, 0)?;
    let ether_type = read_be_u16(packet, 2)?;
    // Each optional field adds 4 bytes to the 4-byte header.
    let optional_field_count = (flags & (HAS_CHECKSUM | HAS_KEY | HAS_SEQUENCE_NUMBER)).count_ones() as usize;
    let payload = packet.get(4 + 4 * optional_field_count..)?;
    let erspan_header_length = match ether_type {
        // Type I has no header, and differs from type II by the absence of a sequence number.
        ETHERTYPE_ERSPAN_I_II if flags & HAS_SEQUENCE_NUMBER == 0 => 0,
        ETHERTYPE_ERSPAN_I_II => 8,
        // The last bit of a type III header indicates an 8-byte platform-specific subheader.
        ETHERTYPE_ERSPAN_III if payload.get(11)? & 1 == 0 => 12,
        ETHERTYPE_ERSPAN_III => 20,
        _ => return dispatch_ether_type(ether_type, payload),
    };
    Some(NextLayer::Link(LINKTYPE_ETHERNET, payload.get(erspan_header_length..)?))
}
