//! The state that both directions of a conversation share: whether the stream is AMQP, and which peer is the broker.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use super::context::{BrokerEndpoints, DecoderContext};
use super::encapsulation::{EncapsulationDetector, InnerContent, TunnelTarget};
use super::frame::Frame;
use super::frame_check::ResyncHints;
use super::frame_emitter::{NegotiatedParameters, StreamContext, SyncLossCause};
use super::pre_detection::{PreDetectionState, ProtocolMatch};
use super::protocol::{FrameLocation, Protocol};
use super::sink::{ConnectionInfo, DecoderEvent, FrameSink};
use super::skipped_flow::{FlowContent, SkippedFlow};
use crate::base::{PacketRef, PerSide, Side};
use crate::capture::Endpoint;
use crate::stream::{StreamInfo, TransportEvent};
use crate::tls::{ApplicationProtocol, TlsEvent};

/// The range from which Linux assigns client ports by default.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32_768..=60_999;
/// The maximum number of TLS events that are stored before detection. A handshake produces fewer.
const MAX_PRE_DETECTION_TLS_EVENTS: usize = 16;

/// Logs an event at a `tracing` level, with the endpoints of a [`ConversationState`] and the number of a packet.
macro_rules! log_flow {
    ($level:ident, $state:expr, $packet_ref:expr, $($fields_and_message:tt)+) => {
        tracing::$level!(
            client = %$state.info.endpoints[$crate::base::Side::Client],
            broker = %$state.info.endpoints[$crate::base::Side::Broker],
            packet = $packet_ref.packet_id.get_number(),
            $($fields_and_message)+
        )
    };
}
pub(super) use log_flow;

/// The shared state of a conversation. `C` is the sink's connection handle.
///
/// A [`Side`] is a role here, unless it is called a direction. A direction is the side that the source assigned.
pub struct ConversationState<C> {
    /// The sink's connection, which is opened when the stream is detected.
    pub connection: Option<C>,
    pub info: ConnectionInfo,
    negotiated: NegotiatedParameters,
    /// Whether the direction [`Side::Client`] carries the bytes of the broker.
    is_reversed: bool,
    /// Whether a SYN or a frame has proved the roles.
    are_roles_certain: bool,
    /// Whether a frame that only a broker sends has been seen, so that the broker's endpoint has been learned.
    is_broker_known: bool,
    /// Whether [`BrokerEndpoints`] contained the presumed broker when the stream was opened.
    pub is_on_amqp_port: bool,
    /// Whether the stream is more than an unanswered SYN. It is maintained only until detection.
    pub is_established: bool,
    /// Whether the source observed that the broker accepted the connection.
    pub is_accepted: bool,
    /// Whether the stream has been reported as a [`SkippedFlow`].
    pub is_skipped: bool,
    /// Whether the source can stop delivering the stream, provided that no connection has been opened.
    pub is_ignored: bool,
    /// Whether the stream may be AMQP that cannot be decoded. It is still delivered, so that `-w` saves it.
    pub may_hide_amqp: bool,
    /// Whether TLS was detected while no key log was in use.
    pub lacks_key_log: bool,
    application_protocol: ApplicationProtocol,
    encapsulation_detector: EncapsulationDetector,
    /// Whether either direction has carried an AMQP protocol header or frame.
    pub has_frames: bool,
    pub pre_detection: PerSide<PreDetectionState>,
    pre_detection_tls_events: Vec<StoredTlsEvent>,
}

/// A TLS event that occurred before detection.
struct StoredTlsEvent {
    direction: Side,
    packet_ref: PacketRef,
    event: TlsEvent,
}

impl<C> ConversationState<C> {
    pub fn new(stream_info: &StreamInfo, brokers: &BrokerEndpoints) -> Self {
        let StreamInfo { first_packet, mut endpoints, has_start, capabilities } = *stream_info;
        // Without a SYN, assume that the broker has a known endpoint, else a non-ephemeral port, else the lower port.
        // The first frame that only one role sends corrects this.
        let rank_as_broker = |endpoint: Endpoint| {
            (brokers.contains(endpoint), !EPHEMERAL_PORTS.contains(&endpoint.port), std::cmp::Reverse(endpoint.port))
        };
        let is_reversed =
            !has_start && rank_as_broker(endpoints[Side::Client]) > rank_as_broker(endpoints[Side::Broker]);
        if is_reversed {
            endpoints.swap();
        }
        Self {
            connection: None,
            info: ConnectionInfo { first_packet, endpoints, proxied_client: None, has_start, capabilities },
            negotiated: NegotiatedParameters::default(),
            is_reversed,
            are_roles_certain: has_start,
            is_broker_known: false,
            is_on_amqp_port: brokers.contains(endpoints[Side::Broker]),
            is_established: !has_start,
            is_accepted: false,
            is_skipped: false,
            is_ignored: false,
            may_hide_amqp: false,
            lacks_key_log: false,
            application_protocol: ApplicationProtocol::default(),
            encapsulation_detector: EncapsulationDetector::default(),
            has_frames: false,
            pre_detection: PerSide::default(),
            pre_detection_tls_events: Vec::new(),
        }
    }

    /// Returns the role of the peer that sends in `direction`.
    #[inline]
    fn get_role(&self, direction: Side) -> Side {
        if self.is_reversed { direction.get_peer() } else { direction }
    }

    /// Records the ALPN extension of a `ClientHello`. The stream can end before its decryption fails, so whether `-w`
    /// saves it is decided now.
    pub fn set_application_protocol(&mut self, brokers: &BrokerEndpoints, application_protocol: ApplicationProtocol) {
        self.application_protocol = application_protocol;
        self.update_may_hide_amqp(brokers, FlowContent::from_directions(&self.pre_detection, application_protocol));
    }

    fn update_may_hide_amqp(&mut self, brokers: &BrokerEndpoints, content: FlowContent) {
        self.may_hide_amqp = match content {
            FlowContent::Encapsulated(_) => true,
            FlowContent::EncryptedTunnel { target } => target.is_none_or(|target| brokers.contains_host(target)),
            FlowContent::Encrypted { offers_amqp } => {
                offers_amqp || brokers.contains_host(self.info.endpoints[Side::Broker])
            }
            _ => false,
        };
    }

    /// Calls [`Self::skip_flow`] with the content that the stream has shown so far.
    pub fn classify_and_skip_flow(
        &mut self,
        context: &mut DecoderContext<'_, impl FrameSink>,
        packet_ref: PacketRef,
        reason: &'static str,
    ) {
        if self.connection.is_none() {
            let content = FlowContent::from_directions(&self.pre_detection, self.application_protocol);
            self.skip_flow(context, packet_ref, content, reason);
        }
    }

    /// Reports the stream as skipped, unless it has a connection or was reported already. `reason` is logged.
    pub fn skip_flow(
        &mut self,
        context: &mut DecoderContext<'_, impl FrameSink>,
        packet_ref: PacketRef,
        content: FlowContent,
        reason: &'static str,
    ) {
        if self.is_skipped || self.connection.is_some() {
            return;
        }
        log_flow!(info, self, packet_ref, reason, ?content, "flow is not analyzed");
        let ConnectionInfo { first_packet, endpoints, .. } = self.info;
        self.is_skipped = true;
        self.update_may_hide_amqp(context.brokers, content);
        self.is_ignored = !self.may_hide_amqp;
        let is_on_amqp_port = self.is_on_amqp_port;
        context.sink.handle_skipped_flow(&SkippedFlow { first_packet, endpoints, is_on_amqp_port, content });
    }
}

/// Gives the decoder of one direction access to its conversation and to the sink.
pub struct DirectionContext<'a, 'b, S: FrameSink> {
    pub state: &'a mut ConversationState<S::Connection>,
    pub context: &'a mut DecoderContext<'b, S>,
    pub direction: Side,
}

impl<S: FrameSink> DirectionContext<'_, '_, S> {
    /// Returns the role of this direction's sender.
    #[inline]
    pub fn get_sender(&self) -> Side {
        self.state.get_role(self.direction)
    }

    /// Emits an event that occurs for every packet. Inlining lets the compiler drop the sink's code for other variants.
    #[inline(always)]
    pub fn emit_event_inline(&mut self, packet_ref: PacketRef, event: DecoderEvent<'_>) {
        match self.state.connection {
            Some(connection) => self.context.sink.handle_event(connection, self.get_sender(), packet_ref, event),
            None => self.store_pre_detection_event(packet_ref, event),
        }
    }

    /// Opens the sink's connection unless it is open, and replays the events before detection. `reason` is logged.
    pub fn open_connection(&mut self, packet_ref: PacketRef, reason: &'static str) {
        let state = &mut *self.state;
        if state.connection.is_some() {
            return;
        }
        log_flow!(info, state, packet_ref, reason, "flow is analyzed as an AMQP connection");
        let sink = &mut *self.context.sink;
        let connection = sink.open_connection(&state.info);
        state.connection = Some(connection);
        for sender in Side::BOTH {
            state.pre_detection[sender].replay_events(state.info.capabilities, |packet_ref, event| {
                sink.handle_event(connection, sender, packet_ref, event);
            });
        }
        for StoredTlsEvent { direction, packet_ref, event } in std::mem::take(&mut state.pre_detection_tls_events) {
            sink.handle_event(connection, state.get_role(direction), packet_ref, DecoderEvent::Tls(&event));
        }
        // The close comes last, because it is evaluated against what both directions have sent.
        for sender in Side::BOTH {
            if let Some((packet_ref, kind)) = state.pre_detection[sender].close {
                sink.handle_event(
                    connection,
                    sender,
                    packet_ref,
                    DecoderEvent::Transport(TransportEvent::Closed(kind)),
                );
            }
        }
    }

    #[cold]
    fn store_pre_detection_event(&mut self, packet_ref: PacketRef, event: DecoderEvent<'_>) {
        let sender = self.get_sender();
        self.state.is_established = true;
        self.state.pre_detection[sender].record_event(packet_ref, event);
        if let DecoderEvent::Tls(event) = event
            && self.state.pre_detection_tls_events.len() < MAX_PRE_DETECTION_TLS_EVENTS
        {
            let stored = StoredTlsEvent { direction: self.direction, packet_ref, event: event.clone() };
            self.state.pre_detection_tls_events.push(stored);
        }
    }

    /// Skips the stream if both directions start with a protocol other than AMQP, and no tunnel is pending.
    fn skip_other_protocol(&mut self, packet_ref: PacketRef) {
        let is_identified = self.state.pre_detection.iter().all(|direction| direction.get_protocol().is_some());
        if is_identified && !self.state.encapsulation_detector.is_awaiting_tunnel() {
            let reason = "both directions start with a protocol other than AMQP";
            self.state.classify_and_skip_flow(self.context, packet_ref, reason);
        }
    }

    /// Applies the evidence of a frame in this direction that only `required_sender` sends.
    #[cold]
    fn resolve_roles(&mut self, required_sender: Side, packet_ref: PacketRef) {
        if !self.state.are_roles_certain && required_sender != self.get_sender() {
            self.state.is_reversed = !self.state.is_reversed;
            self.state.info.endpoints.swap();
            self.state.pre_detection.swap();
            log_flow!(
                debug,
                self.state,
                packet_ref,
                "client and broker swapped: a frame contradicts the assumed roles"
            );
            self.emit_event(packet_ref, DecoderEvent::RolesSwapped);
        }
        self.state.are_roles_certain = true;
        if required_sender == Side::Broker {
            self.state.is_broker_known = true;
            self.context.brokers.insert(self.state.info.endpoints[Side::Broker]);
        }
    }
}

impl<S: FrameSink> StreamContext for DirectionContext<'_, '_, S> {
    #[inline]
    fn get_direction(&self) -> Side {
        self.direction
    }

    #[inline]
    fn get_negotiated_mut(&mut self) -> &mut NegotiatedParameters {
        &mut self.state.negotiated
    }

    fn get_resync_hints(&self) -> ResyncHints {
        let NegotiatedParameters { format, version, .. } = self.state.negotiated;
        ResyncHints { format, version, is_amqp: self.state.has_frames || self.state.is_on_amqp_port }
    }

    #[inline]
    fn get_body_prefix_length(&self) -> usize {
        self.context.body_prefix_length
    }

    fn has_stream_start(&self) -> bool {
        self.state.info.has_start || self.state.pre_detection[self.get_sender().get_peer()].get_protocol().is_some()
    }

    fn has_direction_start(&self) -> bool {
        match self.direction {
            Side::Client => self.state.info.has_start,
            Side::Broker => self.state.is_accepted,
        }
    }

    fn set_proxied_client(&mut self, client: Endpoint) {
        self.state.info.proxied_client = Some(client);
    }

    fn handle_protocol_detected(&mut self, protocol: Protocol, packet_ref: PacketRef) {
        let sender = self.get_sender();
        let peer = sender.get_peer();
        let peer_protocol = self.state.pre_detection[peer].get_protocol();
        log_flow!(debug, self.state, packet_ref, %sender, %protocol, "protocol identified by its first bytes");
        // A server that answers in the client's protocol, or in an unknown one, is not a broker even on an AMQP port.
        let is_mismatch = peer_protocol
            .is_some_and(|other| protocol != other && protocol != Protocol::Unknown && other != Protocol::Unknown);
        if protocol == Protocol::Stream {
            self.open_connection(packet_ref, "it uses the RabbitMQ stream protocol");
        } else if is_mismatch && self.state.is_on_amqp_port {
            self.open_connection(packet_ref, "the peers use different protocols on an AMQP port");
        }
        // A broker starts with a protocol header only to refuse its peer's first bytes, which confirms their protocol.
        if protocol.is_amqp()
            && let Some(connection) = self.state.connection
            && let Some(refused) = self.state.pre_detection[peer].suspected_protocol.take()
        {
            let event = DecoderEvent::ProtocolDetected(refused.protocol);
            self.context.sink.handle_event(connection, peer, refused.packet_ref, event);
        }
        self.state.pre_detection[sender].detected_protocol = Some(ProtocolMatch { protocol, packet_ref });
        self.skip_other_protocol(packet_ref);
        if self.state.connection.is_some() && !protocol.is_amqp() {
            self.emit_event(packet_ref, DecoderEvent::ProtocolDetected(protocol));
        }
    }

    fn inspect_unframed_bytes(&mut self, bytes: &[u8], packet_ref: PacketRef) {
        if self.state.connection.is_some() || self.state.is_skipped {
            return;
        }
        let content = match self.state.encapsulation_detector.inspect_chunk(bytes) {
            Some(InnerContent::Amqp(encapsulation)) => FlowContent::Encapsulated(encapsulation),
            Some(InnerContent::Tls(target)) if self.context.brokers.contains_port(target.port) => {
                FlowContent::EncryptedTunnel { target: None }
            }
            Some(InnerContent::Tls(TunnelTarget { address: Some(address), port })) => {
                FlowContent::EncryptedTunnel { target: Some(SocketAddr::new(address, port).into()) }
            }
            _ => return self.skip_other_protocol(packet_ref),
        };
        self.state.skip_flow(self.context, packet_ref, content, "it carries AMQP or TLS inside another protocol");
    }

    fn handle_protocol_suspected(&mut self, protocol: Protocol, packet_ref: PacketRef) {
        let sender = self.get_sender();
        log_flow!(debug, self.state, packet_ref, %sender, %protocol, "protocol suspected, but its start is not certain");
        self.state.pre_detection[sender].suspected_protocol = Some(ProtocolMatch { protocol, packet_ref });
    }

    fn handle_amqp_detected(&mut self, packet_ref: PacketRef, reason: &'static str) {
        self.state.has_frames = true;
        self.open_connection(packet_ref, reason);
    }

    #[cold]
    fn handle_sync_lost(&mut self, packet_ref: PacketRef, offset: u64, cause: SyncLossCause) {
        let sender = self.get_sender();
        // Every midstream flow of another protocol gets here too, so undetected flows are logged at a lower level.
        if self.state.connection.is_some() {
            log_flow!(info, self.state, packet_ref, %sender, offset, ?cause, "frame synchronization lost");
        } else {
            log_flow!(debug, self.state, packet_ref, %sender, offset, ?cause, "searching for a frame boundary");
        }
        self.emit_event(packet_ref, DecoderEvent::SyncLost);
    }

    #[cold]
    fn handle_sync_restored(&mut self, packet_ref: PacketRef, offset: u64) {
        log_flow!(info, self.state, packet_ref, sender = %self.get_sender(), offset, "frame synchronization restored");
        self.emit_event(packet_ref, DecoderEvent::SyncRestored);
    }

    #[cold]
    fn handle_skipped_frame(&mut self, location: FrameLocation) {
        if let Some(connection) = self.state.connection {
            self.context.sink.handle_skipped_frame(connection, self.get_sender(), location);
        }
    }

    #[inline(always)]
    fn resolve_sender(&mut self, required_sender: Option<Side>, packet_ref: PacketRef) -> Side {
        if !self.state.is_broker_known
            && let Some(required_sender) = required_sender
        {
            self.resolve_roles(required_sender, packet_ref);
        }
        self.get_sender()
    }

    #[inline(never)]
    fn emit_event(&mut self, packet_ref: PacketRef, event: DecoderEvent<'_>) {
        self.emit_event_inline(packet_ref, event);
    }

    #[inline(always)]
    fn emit_frame(&mut self, frame: &Frame<'_>) {
        if let Some(connection) = self.state.connection {
            self.context.sink.handle_event(connection, frame.sender, frame.packet_ref, DecoderEvent::Frame(frame));
        }
    }
}
