//! Generates synthetic pcap files.
//!
//! The fuzz crate compiles this directory too, so it may depend only on `std` and `amqpscope`.

pub mod v091;
pub mod v10;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use amqpscope::base::{PerSide, Side};
use amqpscope::capture::{Endpoint, TcpFlags, TcpSegment};

/// The pcap link type of packets that start with an IPv4 or IPv6 header.
pub const LINKTYPE_RAW: u16 = 101;
pub const IPPROTO_TCP: u8 = 6;
/// The timestamp of the first generated packet, since the Unix epoch.
pub const START_TIME: Duration = Duration::from_secs(1_700_000_000);

const IPV6_HEADER_SIZE: u32 = 40;
const TCP_HEADER_SIZE: u32 = 20;
/// The largest payload that [`CaptureBuilder::send`] puts in one segment. It fits IPv6's 16-bit length field.
const MAX_SEGMENT_SIZE: usize = 60_000;
/// The number of ephemeral ports that each client address uses.
const PORTS_PER_CLIENT: u32 = 20_000;

/// The endpoints and sequence numbers of a synthetic TCP connection.
#[derive(Clone)]
pub struct Connection {
    pub endpoints: PerSide<Endpoint>,
    next_sequence: PerSide<u32>,
    /// The receive window that each side advertises, in bytes.
    pub window: PerSide<u16>,
}

impl Connection {
    /// Creates a connection to port 5672. Each `number` gets its own client endpoint and initial sequence numbers.
    pub fn new(number: u32) -> Self {
        let client_address = Ipv4Addr::from(u32::from(Ipv4Addr::new(10, 0, 0, 1)) + number / PORTS_PER_CLIENT);
        let client = SocketAddr::from((client_address, 40_000 + (number % PORTS_PER_CLIENT) as u16));
        let broker = SocketAddr::from(([192, 0, 2, 1], 5672));
        Self {
            endpoints: PerSide::new(client.into(), broker.into()),
            // Large odd multipliers spread the initial sequence numbers over the 32-bit range.
            next_sequence: PerSide::new(number.wrapping_mul(0x9e37_79b9), number.wrapping_mul(0x85eb_ca6b)),
            window: PerSide::new(1000, 1000),
        }
    }

    /// Replaces the broker's endpoint with `server`, such as `192.0.2.1:443`.
    pub fn with_server(mut self, server: &str) -> Self {
        self.endpoints[Side::Broker] = server.parse::<SocketAddr>().unwrap().into();
        self
    }

    /// Builds the next segment from `sender`, and advances its sequence number past it.
    pub fn build_segment(&mut self, sender: Side, flags: TcpFlags, payload_length: usize) -> TcpSegment {
        let segment = TcpSegment {
            source: self.endpoints[sender],
            destination: self.endpoints[sender.get_peer()],
            sequence_number: self.next_sequence[sender],
            ack_number: self.next_sequence[sender.get_peer()],
            flags,
            window: self.window[sender],
            hop_limit: 64,
            options_length: 0,
            payload_range: 0..payload_length as u32,
            truncated_length: 0,
        };
        // SYN and FIN each occupy one sequence number.
        let control_length = u32::from(segment.flags.intersects(TcpFlags::SYN | TcpFlags::FIN));
        self.skip_bytes(sender, payload_length as u32 + control_length);
        segment
    }

    /// Advances the sequence number of `sender` by `length` without a segment, which leaves a hole in the capture.
    pub fn skip_bytes(&mut self, sender: Side, length: u32) {
        self.next_sequence[sender] = self.next_sequence[sender].wrapping_add(length);
    }
}

/// Writes a little-endian, microsecond-resolution pcap file to memory.
pub struct CaptureBuilder {
    /// The file header and the records written so far.
    pub output: Vec<u8>,
    /// The timestamp of the next packet, since the Unix epoch. Each packet advances it by 1 µs.
    pub time: Duration,
    connection_count: u32,
}

impl Default for CaptureBuilder {
    fn default() -> Self {
        // The fields are the magic number, version 2.4, two reserved words, the snap length and the link type.
        let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 1 << 20, u32::from(LINKTYPE_RAW)];
        Self { output: header.map(u32::to_le_bytes).concat(), time: START_TIME, connection_count: 0 }
    }
}

impl CaptureBuilder {
    /// Writes one record. The packet is always IPv6, with IPv4 addresses in their mapped form.
    pub fn write_segment(&mut self, segment: &TcpSegment, payload: &[u8]) {
        let get_address = |endpoint: Endpoint| match endpoint.get_ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let captured_length = IPV6_HEADER_SIZE + TCP_HEADER_SIZE + payload.len() as u32;
        let original_length = captured_length + segment.truncated_length;
        let record_header = [self.time.as_secs() as u32, self.time.subsec_micros(), captured_length, original_length];
        // A length that overflows the field is written as 0, as segmentation offload does.
        let ip_payload_length = u16::try_from(original_length - IPV6_HEADER_SIZE).unwrap_or(0);
        for part in [
            record_header.map(u32::to_le_bytes).as_flattened(),
            &[0x60, 0, 0, 0],
            &ip_payload_length.to_be_bytes(),
            &[IPPROTO_TCP, segment.hop_limit],
            [segment.source, segment.destination].map(get_address).as_flattened(),
            &encode_tcp_header(segment),
            payload,
        ] {
            self.output.extend_from_slice(part);
        }
        self.time += Duration::from_micros(1);
    }

    /// Creates a connection without writing a packet.
    pub fn create_connection(&mut self) -> Connection {
        self.connection_count += 1;
        Connection::new(self.connection_count)
    }

    /// Writes a SYN and a SYN-ACK, followed by `writes` from alternating sides, starting with the client.
    pub fn connect_with_handshake(&mut self, writes: &[Vec<u8>]) -> Connection {
        let mut connection = self.create_connection();
        self.send_flags(&mut connection, Side::Client, TcpFlags::SYN);
        self.send_flags(&mut connection, Side::Broker, TcpFlags::SYN | TcpFlags::ACK);
        for (bytes, sender) in writes.iter().zip([Side::Client, Side::Broker].into_iter().cycle()) {
            self.send(&mut connection, sender, bytes);
        }
        connection
    }

    /// Writes a segment with `flags` and no payload.
    pub fn send_flags(&mut self, connection: &mut Connection, sender: Side, flags: TcpFlags) {
        self.write_segment(&connection.build_segment(sender, flags, 0), &[]);
    }

    /// Writes `bytes` in segments of at most [`MAX_SEGMENT_SIZE`] bytes.
    pub fn send(&mut self, connection: &mut Connection, sender: Side, bytes: &[u8]) {
        for payload in bytes.chunks(MAX_SEGMENT_SIZE) {
            let segment = connection.build_segment(sender, TcpFlags::ACK | TcpFlags::PSH, payload.len());
            self.write_segment(&segment, payload);
        }
    }
}

/// Encodes a TCP header without options. The checksum and the urgent pointer are 0.
pub fn encode_tcp_header(segment: &TcpSegment) -> Vec<u8> {
    let data_offset = (TCP_HEADER_SIZE / 4) as u8;
    [
        [segment.source.port, segment.destination.port].map(u16::to_be_bytes).as_flattened(),
        [segment.sequence_number, segment.ack_number].map(u32::to_be_bytes).as_flattened(),
        &[data_offset << 4, segment.flags.bits()],
        &segment.window.to_be_bytes(),
        &[0; 4],
    ]
    .concat()
}
