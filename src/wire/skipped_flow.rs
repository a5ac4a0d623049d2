//! The description of a stream that is not decoded as an AMQP connection.

use super::encapsulation::Encapsulation;
use crate::base::{PacketRef, PerSide, Side};
use crate::capture::Endpoint;
use crate::stream::GapCause;

/// A stream for which the decoder opened no connection. Every stream is reported as either a connection or this.
#[derive(Clone, Copy, Debug)]
pub struct SkippedFlow {
    pub first_packet: PacketRef,
    /// The endpoints by role. The roles are a guess if the start of the stream was not observed.
    pub endpoints: PerSide<Endpoint>,
    /// Whether the server's endpoint was known to be a broker's when the stream was opened.
    pub is_on_amqp_port: bool,
    pub content: FlowContent,
}

impl SkippedFlow {
    /// Returns the endpoint with which the client communicates, which for a tunnel is beyond the proxy.
    pub fn get_final_server(&self) -> Endpoint {
        match self.content {
            FlowContent::EncryptedTunnel { target: Some(target) } => target,
            _ => self.endpoints[Side::Broker],
        }
    }
}

/// What is known about the payload of a [`SkippedFlow`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowContent {
    /// Too few bytes were sent for a protocol header, as in a TCP health check.
    Empty,
    /// The first bytes or the ALPN extension identify a protocol other than AMQP.
    OtherProtocol,
    /// The user excluded the server's port.
    Excluded,
    /// The connection was opened before the wrapped command started.
    Older,
    /// AMQP was found inside another protocol.
    Encapsulated(Encapsulation),
    /// TLS that was not decrypted, and whose ALPN extension names no other protocol.
    Encrypted { offers_amqp: bool },
    /// TLS through a proxy. `target` is `None` if it is at an AMQP port, and is otherwise the requested server.
    EncryptedTunnel { target: Option<Endpoint> },
    /// Most of the payload, `length` bytes, is missing from the capture.
    Missing { length: u64, cause: GapCause },
    /// The first bytes were not observed, and the others contain no AMQP frame.
    Unidentified,
}
