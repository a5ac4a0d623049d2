//! Recognizes AMQP inside WebSocket and inside the tunnel of an HTTP or SOCKS proxy. Neither is decoded.

use std::net::{IpAddr, Ipv4Addr};

use super::frame_check::FrameCheck;
use super::protocol::Protocol;
use super::resync::starts_with_frame;
use crate::base::text::contains_substring;
use crate::tls::{self, ApplicationProtocol};

/// The number of chunks that are inspected after a tunnel was requested. A SOCKS login takes six.
const MAX_TUNNEL_CHUNKS: u8 = 12;
const UPGRADE_RESPONSE_PREFIX: &[u8] = b"HTTP/1.1 101";
/// The first byte of a final binary WebSocket frame without extensions (RFC 6455, section 5.2).
const FINAL_BINARY_FRAME: u8 = 0x82;
const MASK_FLAG: u8 = 0x80;
/// The payload length codes after which the length follows in 2 and in 8 bytes.
const LENGTH_16_CODE: u8 = 126;
const LENGTH_64_CODE: u8 = 127;

/// A protocol that carries AMQP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Encapsulation {
    WebSocket,
    #[strum(to_string = "a proxy tunnel")]
    ProxyTunnel,
}

/// The server to which a client asks a proxy to connect.
#[derive(Clone, Copy)]
pub struct TunnelTarget {
    /// This is `None` for a host name other than `localhost`.
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// What a stream of another protocol was found to carry.
pub enum InnerContent {
    Amqp(Encapsulation),
    /// TLS through a proxy, whose ALPN extension names no protocol other than AMQP.
    Tls(TunnelTarget),
}

/// Inspects the chunks of both directions of a stream in which no AMQP frame has been found.
#[derive(Default)]
pub struct EncapsulationDetector {
    /// The encapsulation that the stream has requested, and the number of chunks that remain to be inspected.
    tunnel: Option<(Encapsulation, u8)>,
    target: Option<TunnelTarget>,
}

impl EncapsulationDetector {
    /// Returns whether a tunnel was requested whose first bytes may still follow.
    pub fn is_awaiting_tunnel(&self) -> bool {
        self.tunnel.is_some_and(|(_, remaining_count)| remaining_count > 0)
    }

    /// Returns the content that `bytes`, the next chunk, reveal.
    pub fn inspect_chunk(&mut self, bytes: &[u8]) -> Option<InnerContent> {
        if is_amqp_websocket_frame(bytes) || is_amqp_upgrade_response(bytes) {
            return Some(InnerContent::Amqp(Encapsulation::WebSocket));
        }
        if self.tunnel.is_none() {
            self.tunnel = Some((find_tunnel_request(bytes)?, MAX_TUNNEL_CHUNKS));
        }
        let (encapsulation, remaining_count) = self.tunnel.as_mut()?;
        *remaining_count = remaining_count.checked_sub(1)?;
        self.target = self.target.or_else(|| parse_tunnel_target(bytes));
        if tls::is_record_start(bytes) {
            *remaining_count = 0;
            let is_other = tls::parse_application_protocol(bytes) == ApplicationProtocol::Other;
            return self.target.filter(|_| !is_other).map(InnerContent::Tls);
        }
        (Protocol::parse_header(bytes).is_some() || starts_with_frame(bytes))
            .then_some(InnerContent::Amqp(*encapsulation))
    }
}

/// Parses the target of an HTTP `CONNECT` request, or of a connect request of SOCKS 4 or 5 (RFC 1928, section 4).
fn parse_tunnel_target(bytes: &[u8]) -> Option<TunnelTarget> {
    let parse_host = |host: &str| match host {
        "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
        _ => host.trim_matches(['[', ']']).parse().ok(),
    };
    let (address, port) = match *bytes {
        [4, 1, high, low, a, b, c, d, ..] | [5, 1, 0, 1, a, b, c, d, high, low] => {
            (Some([a, b, c, d].into()), u16::from_be_bytes([high, low]))
        }
        [5, 1, 0, 3, _, ref host @ .., high, low] => {
            (str::from_utf8(host).ok().and_then(parse_host), u16::from_be_bytes([high, low]))
        }
        [5, 1, 0, 4, ref octets @ .., high, low] => {
            (Some(<[u8; 16]>::try_from(octets).ok()?.into()), u16::from_be_bytes([high, low]))
        }
        _ => {
            let authority = bytes.strip_prefix(b"CONNECT ")?.split(|&byte| byte == b' ').next()?;
            let (host, port) = str::from_utf8(authority).ok()?.rsplit_once(':')?;
            (parse_host(host), port.parse().ok()?)
        }
    };
    Some(TunnelTarget { address, port })
}

fn find_tunnel_request(bytes: &[u8]) -> Option<Encapsulation> {
    match bytes {
        _ if bytes.starts_with(UPGRADE_RESPONSE_PREFIX) => Some(Encapsulation::WebSocket),
        _ if bytes.starts_with(b"CONNECT ") => Some(Encapsulation::ProxyTunnel),
        // These are the method selection of SOCKS 5 and the connect request of SOCKS 4.
        [5, method_count, methods @ ..] if methods.len() == usize::from(*method_count) => {
            Some(Encapsulation::ProxyTunnel)
        }
        [4, 1, .., 0] => Some(Encapsulation::ProxyTunnel),
        _ => None,
    }
}

/// Returns whether `bytes` accept a WebSocket subprotocol such as `amqp` or `AMQPWSB10`. This also identifies a stream
/// whose frames are compressed.
fn is_amqp_upgrade_response(bytes: &[u8]) -> bool {
    bytes.starts_with(UPGRADE_RESPONSE_PREFIX)
        && (bytes.to_ascii_lowercase().split(|&byte| byte == b'\n'))
            .any(|line| line.starts_with(b"sec-websocket-protocol:") && contains_substring(line, "amqp"))
}

/// Returns whether `bytes` are exactly one WebSocket frame whose payload starts with an AMQP header or frame. This
/// needs neither a subprotocol nor the start of the stream.
fn is_amqp_websocket_frame(bytes: &[u8]) -> bool {
    unmask_websocket_payload(bytes)
        .is_some_and(|payload| Protocol::parse_header(&payload).is_some() || starts_with_frame(&payload))
}

/// Returns the start of the payload if `bytes` are exactly one binary WebSocket frame.
fn unmask_websocket_payload(bytes: &[u8]) -> Option<Vec<u8>> {
    let [FINAL_BINARY_FRAME, flags_and_length, remaining @ ..] = bytes else { return None };
    let (length, remaining) = match flags_and_length & !MASK_FLAG {
        LENGTH_16_CODE => {
            remaining.split_first_chunk().map(|(length, rest)| (u16::from_be_bytes(*length).into(), rest))?
        }
        LENGTH_64_CODE => remaining.split_first_chunk().map(|(length, rest)| (u64::from_be_bytes(*length), rest))?,
        length => (length.into(), remaining),
    };
    let (mask, payload) =
        if flags_and_length & MASK_FLAG == 0 { (&[0; 4], remaining) } else { remaining.split_first_chunk()? };
    let unmasked = payload.iter().zip(mask.iter().cycle()).map(|(byte, mask_byte)| byte ^ mask_byte);
    (payload.len() as u64 == length).then(|| unmasked.take(FrameCheck::MAX_PARSED_SIZE).collect())
}
