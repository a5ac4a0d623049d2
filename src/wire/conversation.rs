//! Dispatches the events of one stream to the decoders of its two directions.

use super::context::{BrokerEndpoints, DecoderContext};
use super::conversation_state::{ConversationState, DirectionContext, log_flow};
use super::frame_emitter::{StreamContext, SyncLossCause};
use super::protocol::Protocol;
use super::sink::{ConnectionInfo, DecoderEvent, FrameSink};
use super::skipped_flow::FlowContent;
use super::stream_decoder::{StreamDecoder, TransformKind};
use crate::base::{PacketRef, PerSide, Side};
use crate::stream::{
    CloseKind, DetectionState, EventOrigin, GapCause, OwnedChunk, StreamChunk, StreamEvent, StreamInfo, TransportEvent,
};
use crate::tls::TlsEvent;

/// Decodes both directions of one stream. `C` is the sink's connection handle.
pub struct Conversation<C> {
    /// The decoders are indexed by the source's direction, which does not change when the roles are corrected.
    decoders: PerSide<StreamDecoder>,
    state: ConversationState<C>,
}

impl<C: Copy> Conversation<C> {
    pub fn new(info: &StreamInfo, brokers: &BrokerEndpoints) -> Self {
        Self { decoders: PerSide::default(), state: ConversationState::new(info, brokers) }
    }

    /// Skips a new stream if its server's port is in `excluded_ports`, or if it is older than the capture and
    /// `only_new_connections` is set.
    pub fn apply_selection<S: FrameSink<Connection = C>>(
        &mut self,
        context: &mut DecoderContext<'_, S>,
        excluded_ports: &[u16],
        only_new_connections: bool,
    ) {
        let ConnectionInfo { first_packet, endpoints, has_start, .. } = self.state.info;
        // A client's ephemeral port can equal an excluded one, so it counts only if the roles are a mere guess.
        let is_excluded = |side: Side| excluded_ports.contains(&endpoints[side].port);
        if is_excluded(Side::Broker) || (is_excluded(Side::Client) && !has_start && !self.state.is_on_amqp_port) {
            self.state.skip_flow(context, first_packet, FlowContent::Excluded, "--exclude-port lists its port");
        } else if only_new_connections && !has_start {
            let reason = "the connection is older than the wrapped command";
            self.state.skip_flow(context, first_packet, FlowContent::Older, reason);
        }
    }

    #[inline]
    pub fn get_detection_state(&self) -> DetectionState {
        match self.state {
            ConversationState { connection: Some(_), .. } => DetectionState::Detected,
            ConversationState { is_ignored: true, .. } => DetectionState::Ignored,
            ConversationState { is_on_amqp_port: true, .. } | ConversationState { may_hide_amqp: true, .. } => {
                DetectionState::PortMatch
            }
            _ => DetectionState::Unknown,
        }
    }

    #[inline]
    pub fn get_decoder(&self, direction: Side) -> &StreamDecoder {
        &self.decoders[direction]
    }

    /// Returns whether neither `direction` nor a frame of its peer has identified the protocol.
    pub fn is_undecided(&self, direction: Side) -> bool {
        !self.state.has_frames && self.decoders[direction].is_undecided()
    }

    /// Borrows the decoder of `direction` together with its context.
    #[inline]
    fn split_direction<'a, 'b, S: FrameSink<Connection = C>>(
        &'a mut self,
        context: &'a mut DecoderContext<'b, S>,
        direction: Side,
    ) -> (&'a mut StreamDecoder, DirectionContext<'a, 'b, S>) {
        (&mut self.decoders[direction], DirectionContext { state: &mut self.state, context, direction })
    }

    /// Decodes the next `event` in `direction`, which has passed through all transforms.
    #[inline(always)]
    pub fn handle_event<S: FrameSink<Connection = C>>(
        &mut self,
        context: &mut DecoderContext<'_, S>,
        direction: Side,
        packet_ref: PacketRef,
        event: StreamEvent<'_>,
        origin: EventOrigin,
    ) {
        let had_frames = self.state.has_frames;
        let (decoder, mut direction_context) = self.split_direction(context, direction);
        match event {
            StreamEvent::Data { offset, bytes, ends_write } => {
                if origin == EventOrigin::Source {
                    direction_context.emit_event_inline(packet_ref, DecoderEvent::BytesReceived(bytes.len()));
                }
                decoder.decode_bytes(&StreamChunk { offset, bytes, packet_ref, ends_write }, &mut direction_context);
            }
            StreamEvent::Gap { offset, length, cause } => {
                // With a short snap length, no frame may ever be complete. A connection is needed to report that cause.
                if cause == GapCause::SnapLength
                    && direction_context.state.is_on_amqp_port
                    && direction_context.state.pre_detection[Side::Client].get_protocol().is_none()
                {
                    direction_context.open_connection(packet_ref, "the snap length truncates packets on an AMQP port");
                }
                let exact_length = origin.get_exact_gap_length(length);
                decoder.handle_gap(offset, exact_length, packet_ref, SyncLossCause::Gap, &mut direction_context);
                direction_context.emit_event(packet_ref, DecoderEvent::Gap { length, cause });
            }
            StreamEvent::Transport(TransportEvent::Closed(kind)) => {
                self.handle_close(context, direction, packet_ref, kind)
            }
            StreamEvent::Transport(TransportEvent::Ack) => {
                direction_context.emit_event_inline(packet_ref, DecoderEvent::Transport(TransportEvent::Ack));
            }
            StreamEvent::Transport(event) => {
                direction_context.state.is_accepted |= event == TransportEvent::Accepted;
                direction_context.emit_event(packet_ref, DecoderEvent::Transport(event));
            }
        }
        // The first frame proves that the stream is AMQP, which also confirms the peer's candidate frames.
        if !had_frames && self.state.has_frames && self.decoders[direction.get_peer()].is_desynchronized() {
            self.force_resync(context, direction.get_peer());
        }
    }

    /// Reports `length` bytes that the source delivered to a transform.
    pub fn count_received_bytes<S: FrameSink<Connection = C>>(
        &mut self,
        context: &mut DecoderContext<'_, S>,
        direction: Side,
        packet_ref: PacketRef,
        length: usize,
    ) {
        let (_, mut direction_context) = self.split_direction(context, direction);
        direction_context.emit_event(packet_ref, DecoderEvent::BytesReceived(length));
    }

    /// Handles the omission of bytes at `offset` that a transform could not decode.
    pub fn handle_discontinuity<S: FrameSink<Connection = C>>(
        &mut self,
        context: &mut DecoderContext<'_, S>,
        direction: Side,
        packet_ref: PacketRef,
        offset: u64,
    ) {
        let (decoder, mut direction_context) = self.split_direction(context, direction);
        decoder.handle_gap(offset, 0, packet_ref, SyncLossCause::TransformFailed, &mut direction_context);
    }

    /// Returns the bytes in `direction` in which a transform was detected.
    pub fn take_detected_bytes(&mut self, direction: Side) -> OwnedChunk {
        self.decoders[direction].take_detected_bytes()
    }

    /// Returns whether to apply the transform `kind`, which was detected in `direction`.
    ///
    /// On an AMQP port it is always applied, so that the reason for a failure is reported. On other ports it is applied
    /// if it `can_decode`, or if its handshake can be observed, which may name the protocol inside.
    pub fn accept_transform<S: FrameSink<Connection = C>>(
        &mut self,
        context: &mut DecoderContext<'_, S>,
        kind: TransformKind,
        direction: Side,
        packet_ref: PacketRef,
        can_decode: bool,
    ) -> bool {
        let (decoder, mut direction_context) = self.split_direction(context, direction);
        let protocol = kind.get_protocol();
        if direction_context.state.is_on_amqp_port {
            direction_context
                .open_connection(packet_ref, "it uses an encapsulating protocol, such as TLS, on an AMQP port");
        }
        let state = &mut *direction_context.state;
        state.lacks_key_log |= !can_decode;
        let is_accepted = can_decode || state.connection.is_some() || state.info.has_start;
        if is_accepted {
            direction_context.emit_event(packet_ref, DecoderEvent::ProtocolDetected(protocol));
            decoder.enter_transform(kind);
        } else {
            let sender = direction_context.get_sender();
            let reason = "there is no key log, and the port is not an AMQP port";
            log_flow!(info, direction_context.state, packet_ref, %sender, %protocol, reason, "direction is not decoded");
            direction_context.handle_protocol_detected(protocol, packet_ref);
            decoder.ignore_stream();
        }
        is_accepted
    }

    pub fn handle_tls_event<S: FrameSink<Connection = C>>(
        &mut self,
        context: &mut DecoderContext<'_, S>,
        direction: Side,
        packet_ref: PacketRef,
        event: &TlsEvent,
    ) {
        let (_, mut direction_context) = self.split_direction(context, direction);
        direction_context.emit_event(packet_ref, DecoderEvent::Tls(event));
        let sender = direction_context.get_sender();
        match event {
            TlsEvent::ServerHello { version, cipher } => {
                log_flow!(debug, self.state, packet_ref, %version, %cipher, "TLS parameters negotiated");
                if self.state.lacks_key_log {
                    let reason = "there is no key log, and the port is not an AMQP port";
                    self.state.classify_and_skip_flow(context, packet_ref, reason);
                }
            }
            TlsEvent::Decrypting => log_flow!(debug, self.state, packet_ref, %sender, "TLS is decrypted"),
            TlsEvent::DecryptionFailed(reason) => {
                log_flow!(info, self.state, packet_ref, %sender, ?reason, "TLS is not decrypted");
                let reason = "its TLS is not decrypted, and the port is not an AMQP port";
                self.state.classify_and_skip_flow(context, packet_ref, reason);
            }
            TlsEvent::ClientHello { application_protocol, .. } => {
                self.state.set_application_protocol(context.brokers, *application_protocol)
            }
            TlsEvent::Alert(_) => {}
        }
    }

    #[inline(never)]
    fn force_resync<S: FrameSink<Connection = C>>(&mut self, context: &mut DecoderContext<'_, S>, direction: Side) {
        let (decoder, mut direction_context) = self.split_direction(context, direction);
        decoder.force_resync(&mut direction_context);
    }

    /// Handles the first FIN or RST of the stream, which was sent in `direction`.
    #[inline(never)]
    fn handle_close<S: FrameSink<Connection = C>>(
        &mut self,
        context: &mut DecoderContext<'_, S>,
        direction: Side,
        packet_ref: PacketRef,
        kind: CloseKind,
    ) {
        for direction in Side::BOTH {
            self.force_resync(context, direction);
        }
        let (_, mut direction_context) = self.split_direction(context, direction);
        let state = &*direction_context.state;
        if state.is_on_amqp_port && !state.is_skipped {
            let client_protocol = state.pre_detection[Side::Client].get_protocol();
            if !state.is_established && kind == CloseKind::Reset && direction_context.get_sender() == Side::Broker {
                log_flow!(info, state, packet_ref, "connection to an AMQP port refused");
                direction_context.context.sink.handle_connection_refused(&state.info, packet_ref);
            } else if client_protocol.is_some_and(|protocol| protocol != Protocol::Unknown) {
                direction_context
                    .open_connection(packet_ref, "a request in another protocol to an AMQP port got no answer");
            }
        }
        direction_context.emit_event(packet_ref, DecoderEvent::Transport(TransportEvent::Closed(kind)));
    }

    /// Emits the frames that are still buffered, and closes the sink's connection. No events may follow.
    pub fn close_conversation<S: FrameSink<Connection = C>>(&mut self, context: &mut DecoderContext<'_, S>) {
        for direction in Side::BOTH {
            let (decoder, mut direction_context) = self.split_direction(context, direction);
            decoder.force_resync(&mut direction_context);
            decoder.report_partial_frame(&mut direction_context);
        }
        match self.state.connection {
            Some(connection) => context.sink.close_connection(connection),
            None => {
                let reason = "it ended before any AMQP was found in it";
                self.state.classify_and_skip_flow(context, self.state.info.first_packet, reason);
            }
        }
    }
}
