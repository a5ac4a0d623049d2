//! The trait through which a source delivers its streams, and the description of a stream.

use super::event::StreamEvent;
use crate::base::{Limit, PacketRef, PerSide, Side, Timestamp};
use crate::capture::Endpoint;

/// Receives the streams of a source.
///
/// A direction is identified by the [`Side`] of its sender in [`StreamInfo::endpoints`].
pub trait StreamHandler {
    /// The handler's state for one stream. The source stores it, so that an event needs no second lookup.
    type Stream;

    /// Creates the state for a new stream.
    fn open_stream(&mut self, info: &StreamInfo) -> Self::Stream;

    /// Handles the next `event` in `direction`, which the packet `packet_ref` caused.
    fn handle_event(
        &mut self,
        stream: &mut Self::Stream,
        direction: Side,
        packet_ref: PacketRef,
        event: StreamEvent<'_>,
    );

    /// Returns whether `stream` carries AMQP. The source uses the result to decide which streams to stop following.
    fn get_detection_state(stream: &Self::Stream) -> DetectionState;

    /// Returns whether `stream` waits for input other than packets, such as a TLS key. While it does, the source calls
    /// [`Self::retry_stream`] periodically.
    fn is_waiting(_stream: &Self::Stream) -> bool {
        false
    }

    /// Resumes a waiting `stream` if its input has arrived, or if its timeout has expired at `now`.
    fn retry_stream(&mut self, _stream: &mut Self::Stream, _now: Timestamp) {}

    /// Releases `stream`. The source calls this exactly once for each stream, whether or not it observed a close.
    fn close_stream(&mut self, stream: Self::Stream);

    /// Reports that the source reached `limit`, with the packet at which it did so, if there is one.
    fn handle_limit_reached(&mut self, limit: Limit, packet_ref: Option<PacketRef>);
}

/// The properties that a source reports when it opens a stream.
#[derive(Clone, Copy, Debug)]
pub struct StreamInfo {
    pub first_packet: PacketRef,
    /// Unless `has_start` is set, the client is merely the endpoint whose packet was observed first.
    pub endpoints: PerSide<Endpoint>,
    /// Whether the source observed the start of the connection: in TCP, a SYN.
    pub has_start: bool,
    pub capabilities: SourceCapabilities,
}

/// The transport events that a source can observe, in addition to data, gaps and closes.
///
/// The absence of an event is evidence only if the source could have observed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceCapabilities {
    /// Whether the source observes TCP acknowledgements and retransmissions.
    pub observes_acknowledgements: bool,
    /// Whether the source observes the receive window of each peer.
    pub observes_receive_window: bool,
}

impl SourceCapabilities {
    /// The capabilities of a source that observes TCP segments.
    pub const PACKET_CAPTURE: Self = Self { observes_acknowledgements: true, observes_receive_window: true };
    /// The capabilities of a source that reads from sockets, whose kernel hides the TCP segments.
    pub const SOCKET: Self = Self { observes_acknowledgements: false, observes_receive_window: false };
}

/// The result of protocol detection for a stream, in increasing order of confidence that it carries AMQP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DetectionState {
    /// The stream is not analyzed, so the source need not deliver its events.
    Ignored,
    /// The protocol has not been identified.
    Unknown,
    /// The protocol has not been identified, but the stream uses an AMQP port.
    PortMatch,
    /// The stream is analyzed as an AMQP connection.
    Detected,
}
