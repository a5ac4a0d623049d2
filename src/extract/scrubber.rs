//! Reassembles and decodes the selected connections again, to fill the scrubbed streams.

use std::io;

use slotmap::SlotMap;

use super::context::{KeptContent, ScrubContext};
use super::direction::StreamProtocol;
use super::frame_sink::{FlowId, ScrubSink, SelectedFlow};
use super::selection::ConnectionSelection;
use super::spool::SegmentHeader;
use super::streams::{ScrubbedStreams, StreamOffset};
use crate::base::{Limit, PacketRef, Side};
use crate::stream::{DetectionState, StreamEvent, StreamHandler, StreamInfo};
use crate::tcp::{Reassembler, SegmentLocation};
use crate::wire::{Decoder, DecoderOptions};

/// An offset at which nothing is ever written. A segment that precedes the start of its stream reads fill bytes there.
const UNWRITTEN_OFFSET: u64 = 1 << 62;

/// The pipeline from spooled segments to scrubbed streams.
pub struct Scrubber<'a> {
    reassembler: Reassembler<StreamTap>,
    selection: &'a ConnectionSelection,
}

/// The result of a [`Scrubber`].
pub struct ScrubbedConnections {
    pub streams: ScrubbedStreams,
    pub connection_count: u64,
    pub encrypted_connection_count: u64,
    pub oversized_message_count: u64,
}

impl<'a> Scrubber<'a> {
    pub fn new(
        selection: &'a ConnectionSelection,
        streams: ScrubbedStreams,
        kept_content: KeptContent,
    ) -> io::Result<Self> {
        let context = ScrubContext::new(streams, kept_content)?;
        let sink = ScrubSink { flows: SlotMap::default(), current_flow: FlowId::default(), context };
        let options = DecoderOptions { ports: selection.get_broker_ports(), ..Default::default() };
        let tap = StreamTap {
            decoder: Decoder::new(sink, options),
            selects_new_flow: false,
            connection_count: 0,
            encrypted_connection_count: 0,
        };
        Ok(Self { reassembler: Reassembler::new(tap), selection })
    }

    /// Processes the next segment. Returns the position of its scrubbed payload, or `None` if its flow is not selected.
    pub fn process_segment(&mut self, header: &SegmentHeader, payload: &[u8]) -> io::Result<Option<StreamOffset>> {
        let segment = header.to_segment();
        let packet_ref = header.get_packet_ref();
        self.reassembler.handler.selects_new_flow = self.selection.contains_first_packet(packet_ref);
        self.reassembler.process_segment(&segment, payload, packet_ref);
        self.reassembler.handler.decoder.sink.context.streams.check_write_error()?;

        let Some(SegmentLocation { stream: Some(stream), sender, offset }) = self.reassembler.locate_segment(&segment)
        else {
            return Ok(None);
        };
        let flow = &self.reassembler.handler.decoder.sink.flows[stream.flow_id];
        Ok(Some(flow.directions[sender].get_position(offset.unwrap_or(UNWRITTEN_OFFSET))))
    }

    /// Closes all flows, which makes the decoder report the frames that it has buffered.
    pub fn finish_streams(mut self) -> io::Result<ScrubbedConnections> {
        self.reassembler.close_all_flows();
        let StreamTap { decoder, connection_count, encrypted_connection_count, .. } = self.reassembler.handler;
        let ScrubContext { mut streams, oversized_message_count, .. } = decoder.sink.context;
        streams.check_write_error()?;
        Ok(ScrubbedConnections { streams, connection_count, encrypted_connection_count, oversized_message_count })
    }
}

/// Forwards the selected streams to the decoder, and buffers their bytes for the ranges that the decoder reports.
struct StreamTap {
    decoder: Decoder<ScrubSink>,
    /// Whether the current segment is the first packet of a selected connection.
    selects_new_flow: bool,
    connection_count: u64,
    encrypted_connection_count: u64,
}

/// The state that the reassembler stores for a selected flow.
struct TappedStream {
    flow_id: FlowId,
    decoder_stream: <Decoder<ScrubSink> as StreamHandler>::Stream,
}

impl StreamHandler for StreamTap {
    /// A flow that is not selected has no state.
    type Stream = Option<TappedStream>;

    fn open_stream(&mut self, info: &StreamInfo) -> Self::Stream {
        if !self.selects_new_flow {
            return None;
        }
        let flow = SelectedFlow::new(self.connection_count, info.endpoints[Side::Client]);
        self.connection_count += 1;
        let flow_id = self.decoder.sink.flows.insert(flow);
        Some(TappedStream { flow_id, decoder_stream: self.decoder.open_stream(info) })
    }

    fn handle_event(
        &mut self,
        stream: &mut Self::Stream,
        direction: Side,
        packet_ref: PacketRef,
        event: StreamEvent<'_>,
    ) {
        let Some(TappedStream { flow_id, decoder_stream }) = stream else { return };
        let sink = &mut self.decoder.sink;
        sink.current_flow = *flow_id;
        let flow = &mut sink.flows[*flow_id];
        if let StreamEvent::Data { offset, bytes, .. } = event {
            flow.directions[direction].buffer_data(offset, bytes, &mut sink.context.streams);
        }
        // This decoder has no keys, so it would report nothing more about confirmed TLS.
        if !flow.is_confirmed_tls(direction) {
            self.decoder.handle_event(decoder_stream, direction, packet_ref, event);
        }

        // The decoder has reported no frame for the remaining bytes.
        let flow = &mut self.decoder.sink.flows[*flow_id];
        let streams = &mut self.decoder.sink.context.streams;
        let is_confirmed_tls = flow.is_confirmed_tls(direction);
        let scrubber = &mut flow.directions[direction];
        match (scrubber.protocol, event) {
            (StreamProtocol::MaybeAmqp, _) => {
                scrubber.set_partial_frame(decoder_stream.get_partial_frame(direction), streams);
            }
            (StreamProtocol::Tls, _) if is_confirmed_tls => scrubber.copy_tls_records(streams),
            (StreamProtocol::Tls, StreamEvent::Data { offset, bytes, .. }) => {
                scrubber.copy_tls_record_header(offset, bytes, streams);
            }
            _ => {}
        }
    }

    fn get_detection_state(stream: &Self::Stream) -> DetectionState {
        // Unselected flows are reassembled too, so that a new connection that reuses their ports is recognized.
        if stream.is_some() { DetectionState::Detected } else { DetectionState::Unknown }
    }

    fn close_stream(&mut self, stream: Self::Stream) {
        let Some(TappedStream { flow_id, decoder_stream }) = stream else { return };
        self.decoder.sink.current_flow = flow_id;
        self.decoder.close_stream(decoder_stream);

        let ScrubSink { flows, context, .. } = &mut self.decoder.sink;
        let Some(mut flow) = flows.remove(flow_id) else { return };
        for direction in Side::BOTH {
            if flow.is_confirmed_tls(direction) {
                flow.directions[direction].copy_tls_records(&mut context.streams);
            }
            flow.directions[direction].discard_messages(context);
        }
        if flow.directions.iter().any(|scrubber| scrubber.protocol == StreamProtocol::Tls) {
            self.encrypted_connection_count += 1;
        }
    }

    fn handle_limit_reached(&mut self, _: Limit, _: Option<PacketRef>) {}
}
