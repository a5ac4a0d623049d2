//! Routes the decoder's events to the scrubber of their direction.

use slotmap::SlotMap;

use super::context::ScrubContext;
use super::direction::{DirectionScrubber, StreamProtocol};
use crate::base::{Limit, PacketRef, PerSide, Side};
use crate::capture::Endpoint;
use crate::tls::TlsEvent;
use crate::wire::{ConnectionInfo, DecoderEvent, FrameLocation, FrameSink};

slotmap::new_key_type! {
    /// Identifies a [`SelectedFlow`].
    pub struct FlowId;
}

/// The scrubbing state of a selected TCP flow.
pub struct SelectedFlow {
    /// The scrubbers, indexed by the sides that the reassembler assigned.
    pub directions: PerSide<DirectionScrubber>,
    /// The endpoint that the reassembler treats as the client.
    tcp_client: Endpoint,
    /// Whether the decoder has found that `tcp_client` is the broker.
    is_reversed: bool,
    /// Whether a TLS hello was decoded. Without one, TLS is inferred from five bytes, which a body could also contain.
    has_tls_hello: bool,
}

impl SelectedFlow {
    /// Creates the state of the flow with the zero-based `flow_index` among the selected flows.
    pub fn new(flow_index: u64, tcp_client: Endpoint) -> Self {
        let directions =
            PerSide::new(DirectionScrubber::new(2 * flow_index), DirectionScrubber::new(2 * flow_index + 1));
        Self { directions, tcp_client, is_reversed: false, has_tls_hello: false }
    }

    /// Returns whether `direction` is certain to be TLS, so that its bytes can be copied unchanged.
    pub fn is_confirmed_tls(&self, direction: Side) -> bool {
        self.has_tls_hello && self.directions[direction].protocol == StreamProtocol::Tls
    }

    /// Returns the scrubber for the bytes of `sender`, which is a role as the decoder reports it.
    #[inline]
    fn get_sender_mut(&mut self, sender: Side) -> &mut DirectionScrubber {
        &mut self.directions[if self.is_reversed { sender.get_peer() } else { sender }]
    }
}

/// The [`FrameSink`] of the decoder that runs over the selected flows.
pub struct ScrubSink {
    pub flows: SlotMap<FlowId, SelectedFlow>,
    /// The flow that the decoder is processing. A new connection is associated with it.
    pub current_flow: FlowId,
    pub context: ScrubContext,
}

impl FrameSink for ScrubSink {
    type Connection = FlowId;

    fn open_connection(&mut self, info: &ConnectionInfo) -> FlowId {
        let flow = &mut self.flows[self.current_flow];
        flow.is_reversed = info.endpoints[Side::Client] != flow.tcp_client;
        self.current_flow
    }

    fn handle_event(&mut self, flow_id: FlowId, sender: Side, _: PacketRef, event: DecoderEvent<'_>) {
        let flow = &mut self.flows[flow_id];
        let context = &mut self.context;
        match event {
            DecoderEvent::Frame(frame) => flow.get_sender_mut(sender).handle_frame(frame, context),
            DecoderEvent::Message(message) => flow.get_sender_mut(sender).handle_message(message, context),
            DecoderEvent::FramingError { error, is_certain, location } => {
                flow.get_sender_mut(sender).handle_framing_error(error, is_certain, location, &mut context.streams);
            }
            DecoderEvent::ProtocolDetected(protocol) => {
                flow.get_sender_mut(sender).handle_protocol_detected(protocol, &mut context.streams);
            }
            DecoderEvent::Tls(TlsEvent::ClientHello { .. } | TlsEvent::ServerHello { .. }) => flow.has_tls_hello = true,
            DecoderEvent::RolesSwapped => flow.is_reversed = !flow.is_reversed,
            _ => {}
        }
    }

    fn handle_skipped_frame(&mut self, flow_id: FlowId, sender: Side, location: FrameLocation) {
        self.flows[flow_id].get_sender_mut(sender).handle_skipped_frame(location, &mut self.context.streams);
    }

    fn close_connection(&mut self, _: FlowId) {}

    fn handle_connection_refused(&mut self, _: &ConnectionInfo, _: PacketRef) {}

    fn handle_limit_reached(&mut self, _: Limit, _: Option<PacketRef>) {}
}
