//! The events that a source delivers for one direction of a stream.

/// An event in one direction of a stream.
///
/// `Data` and `Gap` events are contiguous: each starts at the stream offset at which the previous one ended. The only
/// exception is the event after a `Gap` of length zero, which can start at any offset, also at a lower one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamEvent<'a> {
    /// The next bytes in order.
    Data {
        /// The stream offset of `bytes[0]`.
        offset: u64,
        bytes: &'a [u8],
        /// Whether a write of the sender ends with `bytes`, which makes a frame boundary likely.
        ends_write: bool,
    },
    /// Bytes that were sent, but that the source did not observe.
    Gap {
        /// The stream offset of the first missing byte.
        offset: u64,
        /// The number of missing bytes, or zero if the next event is not contiguous with the previous one.
        length: u32,
        cause: GapCause,
    },
    Transport(TransportEvent),
}

/// The reason why bytes are missing from a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GapCause {
    /// The source did not receive the packets that carried the bytes.
    Lost,
    /// The capture's snap length truncated the packet.
    SnapLength,
}

/// An event of the transport protocol that delivers no new bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportEvent {
    /// The sender's end of the connection is established: in TCP, it sent a SYN-ACK.
    Accepted,
    /// The sender sent a segment without data. Its host is reachable, even if its application is not responding.
    Ack,
    /// The sender's data is a retransmission or follows a hole. Its application has written, but the network loses
    /// packets.
    RetransmissionOrOutOfOrder,
    /// The sender advertised a receive window of zero, so its application has stopped reading.
    ZeroWindow,
    /// The sender advertised a nonzero receive window after [`Self::ZeroWindow`].
    WindowReopened,
    /// The sender acknowledges bytes of a direction that the source does not observe.
    Unidirectional,
    /// The sender closed the connection. Only the first close of a stream is reported, and data that was in flight
    /// can still follow it.
    Closed(CloseKind),
}

/// The way in which a peer closed a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseKind {
    Fin,
    Reset,
}

impl CloseKind {
    /// Returns the name of the TCP flag that closes a connection in this way.
    pub fn get_flag_name(self) -> &'static str {
        match self {
            Self::Fin => "FIN",
            Self::Reset => "RST",
        }
    }
}
