//! Identifies a protocol by the first bytes of a stream.

use std::net::{IpAddr, SocketAddr};

use ppp::{HeaderResult, PartialResult, v1, v2};

use super::protocol::{PROTOCOL_HEADER_PREFIX, Protocol};
use crate::capture::Endpoint;
use crate::tls;

/// The start of a header of version 1 of the PROXY protocol, which is a line of text.
const PROXY_V1_PREFIX: &[u8] = b"PROXY ";
/// The maximum length in bytes of a header of version 1 of the PROXY protocol.
const MAX_PROXY_V1_LENGTH: usize = 107;
/// The length in bytes of the longest pattern for a binary protocol.
const MAX_BINARY_PATTERN_LENGTH: usize = 14;

/// The first bytes of requests and responses of text protocols.
const TEXT_PROTOCOL_PREFIXES: &[(&[u8], Protocol)] = &[
    (b"GET ", Protocol::Http),
    (b"POST ", Protocol::Http),
    (b"PUT ", Protocol::Http),
    (b"HEAD ", Protocol::Http),
    (b"DELETE ", Protocol::Http),
    (b"OPTIONS ", Protocol::Http),
    (b"PATCH ", Protocol::Http),
    (b"CONNECT ", Protocol::Http),
    (b"PRI * HTTP", Protocol::Http),
    (b"HTTP/", Protocol::Http),
    (b"<!DOCTYPE", Protocol::Http),
    (b"<html", Protocol::Http),
    (b"CONNECT\n", Protocol::Stomp),
    (b"CONNECT\r", Protocol::Stomp),
    (b"STOMP", Protocol::Stomp),
    (b"CONNECTED", Protocol::Stomp),
    (b"ERROR\n", Protocol::Stomp),
    (b"SSH-", Protocol::Ssh),
];

/// The result of [`probe_protocol`].
#[derive(Debug, PartialEq, Eq)]
pub enum ProbeResult {
    /// More bytes are needed.
    Incomplete,
    /// A PROXY protocol header of this length in bytes, with the original client's address if it contains one.
    ProxyHeader(usize, Option<Endpoint>),
    /// An AMQP protocol header.
    ProtocolHeader(Protocol),
    /// A `connection.start` frame, with which an AMQP 0-9-1 broker begins instead of a protocol header.
    ConnectionStart,
    OtherProtocol(Protocol),
}

/// Identifies the protocol of a stream that starts with `bytes`.
pub fn probe_protocol(bytes: &[u8]) -> ProbeResult {
    let can_start_with = |prefix: &[u8]| bytes.starts_with(prefix) || prefix.starts_with(bytes);
    if can_start_with(PROXY_V1_PREFIX) {
        return probe_proxy_line(bytes);
    }
    if can_start_with(v2::PROTOCOL_PREFIX) {
        return parse_proxy_header(bytes);
    }
    if let Some(&(prefix, protocol)) = TEXT_PROTOCOL_PREFIXES.iter().find(|(prefix, _)| can_start_with(prefix)) {
        return if bytes.len() < prefix.len() { ProbeResult::Incomplete } else { ProbeResult::OtherProtocol(protocol) };
    }
    if let Some(protocol) = Protocol::parse_header(bytes) {
        return ProbeResult::ProtocolHeader(protocol);
    }
    match *bytes {
        // This is a method frame on channel 0 with class id 10 and method id 10.
        [1, 0, 0, 0, _, _, _, 0, 10, 0, 10, ..] => ProbeResult::ConnectionStart,
        _ if tls::is_record_start(bytes) => ProbeResult::OtherProtocol(Protocol::Tls),
        // An MQTT CONNECT packet has its type, a length of one or two bytes, and the protocol name.
        [0x10, _, 0, 4, b'M', b'Q', b'T', b'T', ..]
        | [0x10, _, _, 0, 4, b'M', b'Q', b'T', b'T', ..]
        | [0x10, _, 0, 6, b'M', b'Q', b'I', b's', ..] => ProbeResult::OtherProtocol(Protocol::Mqtt),
        // The next two patterns match a size, a request key, a version and a correlation id. The stream protocol's
        // `peer_properties` has the same key as Kafka's SASL handshake, but Kafka continues with a client id.
        [0, 0, _, _, 0, 0x11, 0, 1, _, _, _, _, 0, 0, ..] => ProbeResult::OtherProtocol(Protocol::Stream),
        [0, 0, _, _, 0, 0..=80, 0, 0..=20, _, _, _, _, 0 | 0xff, _, ..] => ProbeResult::OtherProtocol(Protocol::Kafka),
        // These are the first bytes of the patterns above.
        [0 | 1 | 0x10 | 0x14..=0x17, ..] if bytes.len() < MAX_BINARY_PATTERN_LENGTH => ProbeResult::Incomplete,
        _ if can_start_with(PROTOCOL_HEADER_PREFIX) => ProbeResult::Incomplete,
        _ => ProbeResult::OtherProtocol(Protocol::Unknown),
    }
}

/// Parses a PROXY header of version 1 once its line is complete. `ppp` rejects some prefixes of a valid line.
fn probe_proxy_line(bytes: &[u8]) -> ProbeResult {
    match memchr::memchr(b'\n', bytes) {
        Some(line_end) => parse_proxy_header(&bytes[..=line_end]),
        None if bytes.len() < MAX_PROXY_V1_LENGTH => ProbeResult::Incomplete,
        None => parse_proxy_header(bytes),
    }
}

/// Parses the PROXY header of either version at the start of `bytes`.
fn parse_proxy_header(bytes: &[u8]) -> ProbeResult {
    let to_endpoint = |address: IpAddr, port| Some(SocketAddr::new(address, port).into());
    match HeaderResult::parse(bytes) {
        HeaderResult::V1(Ok(line)) => {
            let client = match line.addresses {
                v1::Addresses::Tcp4(addresses) => to_endpoint(addresses.source_address.into(), addresses.source_port),
                v1::Addresses::Tcp6(addresses) => to_endpoint(addresses.source_address.into(), addresses.source_port),
                v1::Addresses::Unknown => None,
            };
            ProbeResult::ProxyHeader(line.header.len(), client)
        }
        HeaderResult::V2(Ok(header)) => {
            let client = match header.addresses {
                v2::Addresses::IPv4(addresses) => to_endpoint(addresses.source_address.into(), addresses.source_port),
                v2::Addresses::IPv6(addresses) => to_endpoint(addresses.source_address.into(), addresses.source_port),
                _ => None,
            };
            ProbeResult::ProxyHeader(header.len(), client)
        }
        HeaderResult::V2(result) if result.is_incomplete() => ProbeResult::Incomplete,
        _ => ProbeResult::OtherProtocol(Protocol::Unknown),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pattern_is_identified_and_its_prefixes_are_incomplete() {
        let client = Some("203.0.113.9:40123".parse::<SocketAddr>().unwrap().into());
        let cases: [(&[u8], ProbeResult); 7] = [
            (b"AMQP\0\0\x09\x01", ProbeResult::ProtocolHeader(Protocol::Amqp091)),
            (b"\x01\0\0\0\0\x01\xf8\0\x0a\0\x0a", ProbeResult::ConnectionStart),
            (b"PROXY TCP4 203.0.113.9 127.0.0.1 40123 5672\r\n", ProbeResult::ProxyHeader(45, client)),
            (
                b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xcb\0\x71\x09\x7f\0\0\x01\x9c\xbb\x16\x28",
                ProbeResult::ProxyHeader(28, client),
            ),
            (b"\x16\x03\x01\x02\x00", ProbeResult::OtherProtocol(Protocol::Tls)),
            (b"\x10\x10\0\x04MQTT", ProbeResult::OtherProtocol(Protocol::Mqtt)),
            (b"\0\0\0\x20\0\x12\0\x03\0\0\0\x01\0\x07", ProbeResult::OtherProtocol(Protocol::Kafka)),
        ];
        for (bytes, expected) in cases {
            for length in 0..bytes.len() {
                assert_eq!(
                    probe_protocol(&bytes[..length]),
                    ProbeResult::Incomplete,
                    "{}",
                    bytes[..length].escape_ascii()
                );
            }
            assert_eq!(probe_protocol(bytes), expected);
        }
    }
}
