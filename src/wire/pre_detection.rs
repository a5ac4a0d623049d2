//! A bounded summary of what a direction carried before its stream was detected as AMQP.

use super::protocol::Protocol;
use super::sink::DecoderEvent;
use super::skipped_flow::FlowContent;
use crate::base::{PacketRef, PerSide};
use crate::stream::{CloseKind, GapCause, SourceCapabilities, TransportEvent};
use crate::tls::ApplicationProtocol;

/// The maximum number of gaps that are stored for one direction. Further ones are added to the length of the last.
const MAX_STORED_GAPS: usize = 64;

/// Bytes that are missing from a direction.
#[derive(Clone, Copy)]
pub struct StoredGap {
    packet_ref: PacketRef,
    pub length: u32,
    pub cause: GapCause,
}

/// A protocol, and the packet in which it was identified.
#[derive(Clone, Copy)]
pub struct ProtocolMatch {
    pub protocol: Protocol,
    pub packet_ref: PacketRef,
}

/// The summary of one direction. It is replayed to the sink if a connection is opened later.
#[derive(Default)]
pub struct PreDetectionState {
    /// The protocol with which the direction starts, inside TLS if there is TLS.
    pub detected_protocol: Option<ProtocolMatch>,
    /// A protocol that the first captured bytes resemble, although they can also be the middle of a body.
    pub suspected_protocol: Option<ProtocolMatch>,
    /// The packet in which TLS was detected.
    tls_since: Option<PacketRef>,
    last_packet: Option<PacketRef>,
    /// The FIN or RST with which this direction has closed the stream.
    pub close: Option<(PacketRef, CloseKind)>,
    last_data_packet: Option<PacketRef>,
    byte_count: usize,
    gaps: Vec<StoredGap>,
    is_desynchronized: bool,
    /// The packet in which the receive window closed, while it is closed.
    zero_window_since: Option<PacketRef>,
    /// The packets that closed and reopened the receive window for the longest time.
    longest_zero_window: Option<(PacketRef, PacketRef)>,
    is_unidirectional: bool,
}

impl PreDetectionState {
    pub fn get_protocol(&self) -> Option<Protocol> {
        self.detected_protocol.map(|detected| detected.protocol)
    }

    pub fn uses_tls(&self) -> bool {
        self.tls_since.is_some() || self.get_protocol() == Some(Protocol::Tls)
    }

    pub fn get_gaps(&self) -> &[StoredGap] {
        &self.gaps
    }

    pub fn get_byte_count(&self) -> u64 {
        self.byte_count as u64
    }

    /// Returns whether all bytes of the direction were observed, and were too few to identify a protocol.
    pub fn is_empty(&self) -> bool {
        !self.is_unidirectional && (self.byte_count == 0 || !self.is_desynchronized)
    }

    fn record_gap(&mut self, gap: StoredGap) {
        match self.gaps.get_mut(MAX_STORED_GAPS - 1) {
            // A FIN and a keep-alive each leave a hole of one sequence number, which contains no payload.
            _ if gap.length <= 1 => {}
            Some(last) => last.length = last.length.saturating_add(gap.length),
            None => self.gaps.push(gap),
        }
    }

    fn record_reopened_window(&mut self, packet_ref: PacketRef) {
        let latest = self.zero_window_since.take().map(|start| (start, packet_ref));
        let intervals = self.longest_zero_window.into_iter().chain(latest);
        self.longest_zero_window = intervals.max_by_key(|&(start, end)| end.duration_since(start));
    }

    /// Adds `event`, which the packet `packet_ref` caused, to the summary.
    pub fn record_event(&mut self, packet_ref: PacketRef, event: DecoderEvent<'_>) {
        self.last_packet = Some(packet_ref);
        match event {
            DecoderEvent::BytesReceived(length) => {
                self.last_data_packet = Some(packet_ref);
                self.byte_count += length;
            }
            DecoderEvent::Gap { length, cause } => {
                self.last_data_packet = Some(packet_ref);
                self.record_gap(StoredGap { packet_ref, length, cause });
            }
            DecoderEvent::Transport(TransportEvent::RetransmissionOrOutOfOrder) => {
                self.last_data_packet = Some(packet_ref);
            }
            DecoderEvent::SyncLost => self.is_desynchronized = true,
            DecoderEvent::ProtocolDetected(Protocol::Tls) => self.tls_since = Some(packet_ref),
            DecoderEvent::Transport(TransportEvent::Closed(kind)) => self.close = Some((packet_ref, kind)),
            DecoderEvent::Transport(TransportEvent::ZeroWindow) => _ = self.zero_window_since.get_or_insert(packet_ref),
            DecoderEvent::Transport(TransportEvent::WindowReopened) => self.record_reopened_window(packet_ref),
            DecoderEvent::Transport(TransportEvent::Unidirectional) => self.is_unidirectional = true,
            _ => {}
        }
    }

    /// Calls `emit` with events that are equivalent to the summary, and that a source with `capabilities` can produce.
    pub fn replay_events(&self, capabilities: SourceCapabilities, mut emit: impl FnMut(PacketRef, DecoderEvent<'_>)) {
        let Some(last_packet) = self.last_packet else { return };
        for &StoredGap { packet_ref, length, cause } in &self.gaps {
            emit(packet_ref, DecoderEvent::Gap { length, cause });
        }
        if let Some(packet_ref) = self.last_data_packet {
            emit(packet_ref, DecoderEvent::BytesReceived(self.byte_count));
        }
        if let Some(packet_ref) = self.tls_since {
            emit(packet_ref, DecoderEvent::ProtocolDetected(Protocol::Tls));
        }
        if let Some(ProtocolMatch { protocol, packet_ref }) = self.detected_protocol {
            emit(packet_ref, DecoderEvent::ProtocolDetected(protocol));
        }
        // This event conveys the time of the last packet. Rules cite an `Ack` as evidence, so it needs a source that
        // observes acknowledgements.
        let activity =
            if capabilities.observes_acknowledgements { TransportEvent::Ack } else { TransportEvent::Accepted };
        emit(last_packet, DecoderEvent::Transport(activity));
        if self.is_desynchronized {
            emit(last_packet, DecoderEvent::SyncLost);
        }
        if self.is_unidirectional {
            emit(last_packet, DecoderEvent::Transport(TransportEvent::Unidirectional));
        }
        // A receiver that stops reading can delay the detection until its window has reopened.
        if let Some((start, end)) = self.longest_zero_window {
            emit(start, DecoderEvent::Transport(TransportEvent::ZeroWindow));
            emit(end, DecoderEvent::Transport(TransportEvent::WindowReopened));
        }
        if let Some(start) = self.zero_window_since {
            emit(start, DecoderEvent::Transport(TransportEvent::ZeroWindow));
        }
    }
}

impl FlowContent {
    /// Classifies a stream by the summaries of its `directions`, and by its ALPN extension if it uses TLS.
    ///
    /// `Empty` and `OtherProtocol` need positive evidence, so that an unforeseen kind of stream is `Unidentified`.
    pub(super) fn from_directions(
        directions: &PerSide<PreDetectionState>,
        application_protocol: ApplicationProtocol,
    ) -> Self {
        let mut protocols = directions.iter().filter_map(PreDetectionState::get_protocol);
        if application_protocol == ApplicationProtocol::Other || protocols.any(|protocol| protocol != Protocol::Tls) {
            return Self::OtherProtocol;
        }
        if directions.iter().any(PreDetectionState::uses_tls) {
            return Self::Encrypted { offers_amqp: application_protocol == ApplicationProtocol::Amqp };
        }
        let gaps = || directions.iter().flat_map(PreDetectionState::get_gaps);
        let missing_length: u64 = gaps().map(|gap| u64::from(gap.length)).sum();
        let received_length: u64 = directions.iter().map(PreDetectionState::get_byte_count).sum();
        match gaps().next() {
            Some(gap) if missing_length > received_length => Self::Missing { length: missing_length, cause: gap.cause },
            None if directions.iter().all(PreDetectionState::is_empty) => Self::Empty,
            _ => Self::Unidentified,
        }
    }
}
