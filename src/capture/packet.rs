//! A dissected packet. Its byte ranges refer to the buffer of the batch that contains it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

use crate::base::PacketRef;

/// One captured packet.
#[derive(Clone, Debug)]
pub struct Packet {
    pub packet_ref: PacketRef,
    /// The `LINKTYPE_` value of the link layer, as stored in capture files.
    pub link_type: u16,
    /// The captured bytes, starting with the link-layer header.
    pub raw_range: Range<u32>,
    /// The length on the wire in bytes, which exceeds that of `raw_range` if the snap length truncated the packet.
    pub original_length: u32,
    pub content: PacketContent,
}

/// The innermost protocol of a packet, after tunnel headers are removed.
#[derive(Clone, Debug)]
pub enum PacketContent {
    Tcp(TcpSegment),
    Udp,
    /// An IP fragment. The fragment that completes a datagram has that datagram's content instead.
    Fragment,
    /// The packet may contain a TCP segment, but dissection did not reach it.
    Undissected(DissectionError),
    /// A protocol that does not carry TCP in plaintext, such as ARP, ICMP or ESP.
    Other,
}

/// The reason why the innermost protocol of a packet is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DissectionError {
    /// The snap length truncated the packet inside its link-layer, IP or TCP header.
    Truncated,
    /// A header is invalid although the packet is complete, or the tunnels are nested too deeply.
    Malformed,
    UnsupportedLinkType(u16),
    /// The EtherType is that of an encapsulation of IP, such as MPLS.
    UnsupportedEtherType(u16),
}

/// The header fields and payload location of a TCP segment.
#[derive(Clone, Debug)]
pub struct TcpSegment {
    pub source: Endpoint,
    pub destination: Endpoint,
    pub sequence_number: u32,
    /// This is meaningful only if `flags` contains [`TcpFlags::ACK`].
    pub ack_number: u32,
    pub flags: TcpFlags,
    /// The advertised receive window, before scaling.
    pub window: u16,
    /// The IPv4 time to live or the IPv6 hop limit.
    pub hop_limit: u8,
    /// The length in bytes of the TCP options, which directly precede the payload.
    pub options_length: u8,
    /// The captured part of the payload.
    pub payload_range: Range<u32>,
    /// The number of trailing payload bytes that were not captured because of the snap length.
    pub truncated_length: u32,
}

impl TcpSegment {
    /// Returns the payload length as sent, including the bytes that were not captured.
    #[inline]
    pub fn get_wire_length(&self) -> u32 {
        (self.payload_range.end - self.payload_range.start).saturating_add(self.truncated_length)
    }

    /// Returns a key that is the same for both directions of the segment's flow.
    #[inline]
    pub fn get_flow_endpoints(&self) -> FlowEndpoints {
        FlowEndpoints { lower: self.source.min(self.destination), higher: self.source.max(self.destination) }
    }
}

/// The two endpoints of a TCP flow, in sorted order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FlowEndpoints {
    lower: Endpoint,
    higher: Endpoint,
}

bitflags::bitflags! {
    /// The control bits of a TCP header.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct TcpFlags: u8 {
        const FIN = 0x01;
        const SYN = 0x02;
        const RST = 0x04;
        const PSH = 0x08;
        const ACK = 0x10;
        const URG = 0x20;
        const ECE = 0x40;
        const CWR = 0x80;
    }
}

/// An IPv6 address as its high and low 64 bits. IPv4 is stored in the IPv4-mapped form `::ffff:a.b.c.d`, so that
/// comparing and hashing need no branch.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct IpAddress(pub [u64; 2]);

impl IpAddress {
    pub fn to_ipv6(self) -> Ipv6Addr {
        let Self([high, low]) = self;
        Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low))
    }
}

impl From<IpAddr> for IpAddress {
    #[inline]
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(address) => [0, 0xffff << 32 | u64::from(address.to_bits())],
            IpAddr::V6(address) => [(address.to_bits() >> 64) as u64, address.to_bits() as u64],
        })
    }
}

/// An IP address and a TCP port.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: IpAddress,
    pub port: u16,
}

impl Endpoint {
    /// Returns the address, with an IPv4-mapped address converted back to IPv4.
    pub fn get_ip(self) -> IpAddr {
        self.address.to_ipv6().to_canonical()
    }

    /// Returns a key for the endpoint's host. `::1` and `127.0.0.1` are equal, since `localhost` resolves to both.
    pub fn get_host(self) -> IpAddress {
        if self.address.to_ipv6().is_loopback() { IpAddr::from(Ipv4Addr::LOCALHOST).into() } else { self.address }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(socket_address: SocketAddr) -> Self {
        Self { address: socket_address.ip().into(), port: socket_address.port() }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::new(self.get_ip(), self.port).fmt(f)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

crate::base::schema_of_string!(Endpoint);

impl serde::Serialize for Endpoint {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
