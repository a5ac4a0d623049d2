//! The output interface of the decoder.

use super::error::FramingError;
use super::frame::Frame;
use super::protocol::{FrameLocation, Protocol};
use super::skipped_flow::SkippedFlow;
use super::v10;
use crate::base::{Limit, PacketRef, PerSide, Side};
use crate::capture::Endpoint;
use crate::stream::{GapCause, SourceCapabilities, TransportEvent};
use crate::tls::TlsEvent;

/// Receives the decoder's output for streams that carry AMQP, or that were intended for an AMQP broker.
///
/// A `sender` is a role. It differs from the source's direction if the source could not determine which peer is the
/// broker.
pub trait FrameSink {
    /// The sink's handle for a connection.
    type Connection: Copy;

    /// Opens a connection. Events that summarize the stream before its detection follow immediately.
    fn open_connection(&mut self, info: &ConnectionInfo) -> Self::Connection;

    fn handle_event(
        &mut self,
        connection: Self::Connection,
        sender: Side,
        packet_ref: PacketRef,
        event: DecoderEvent<'_>,
    );

    /// Reports a frame whose start is known, but for which there is no [`DecoderEvent::Frame`]. A gap or the end of the
    /// stream left it incomplete, or it exceeds a limit.
    fn handle_skipped_frame(&mut self, _connection: Self::Connection, _sender: Side, _location: FrameLocation) {}

    /// Releases `connection`, for which no more events follow.
    fn close_connection(&mut self, connection: Self::Connection);

    /// Reports a stream for which no connection was opened, once its content is known or it has ended.
    fn handle_skipped_flow(&mut self, _flow: &SkippedFlow) {}

    /// Reports that the packet `packet_ref` reset a connection attempt to an AMQP port.
    fn handle_connection_refused(&mut self, info: &ConnectionInfo, packet_ref: PacketRef);

    /// Reports that the decoder or its source reached `limit`, with the packet at which it did so, if there is one.
    fn handle_limit_reached(&mut self, limit: Limit, packet_ref: Option<PacketRef>);
}

/// The properties that the decoder reports when it opens a connection.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionInfo {
    pub first_packet: PacketRef,
    /// The endpoints by role. Unless `has_start` is set, a later [`DecoderEvent::RolesSwapped`] can correct them.
    pub endpoints: PerSide<Endpoint>,
    /// The original client's address, if a PROXY protocol header provides it.
    pub proxied_client: Option<Endpoint>,
    /// Whether the source observed the start of the connection: in TCP, a SYN.
    pub has_start: bool,
    /// The transport events that the connection's source can observe.
    pub capabilities: SourceCapabilities,
}

/// An event in one direction of a connection.
#[derive(Clone, Copy)]
pub enum DecoderEvent<'a> {
    /// The source delivered this many bytes, counted before decryption. The frames that they complete follow.
    BytesReceived(usize),
    Frame(&'a Frame<'a>),
    /// An AMQP 1.0 message. It immediately follows the last transfer frame of its delivery.
    Message(&'a v10::Message<'a>),
    /// The direction starts with this protocol instead of an AMQP protocol header.
    ProtocolDetected(Protocol),
    /// An event of a direction for which [`Protocol::Tls`] was detected. A decryption failure also causes
    /// [`Self::SyncLost`].
    Tls(&'a TlsEvent),
    Transport(TransportEvent),
    /// `length` bytes are missing, counted before decryption. Zero means that the source rewound the stream.
    Gap {
        length: u32,
        cause: GapCause,
    },
    /// Frames of this direction can be missing or delayed until the next [`Self::SyncRestored`].
    SyncLost,
    SyncRestored,
    FramingError {
        error: FramingError,
        /// Whether the frame boundary was known for certain. Otherwise the decoder's own inference can be the cause.
        is_certain: bool,
        /// The extent of the frame that its header declares, or that of the header alone if the header is invalid.
        location: FrameLocation,
    },
    /// A frame has proved that the peer that was assumed to be the client is the broker.
    RolesSwapped,
}
