//! Applies an input batch to the model. Each entry is dispatched to a protocol adapter or directly to an operation.

use super::context::{CaptureContext, ConnectionContext};
use super::event::{EventKind, EventListener, ProtocolViolation};
use super::frame_context::FrameContext;
use super::ids::ConnectionId;
use super::input::{
    ConnectionEvent, ControlEvent, ControlFrame, ControlPayload, Entry, FrameSignature, InputBatch, Origin, StreamEntry,
};
use super::operations::frames::{self, FrameInstance};
use super::operations::{broker_state, connections, proxy_legs, time, transport};
use super::state::Model;
use super::{v10, v091};
use crate::base::Side;
use crate::capture::SourceEvent;
use crate::wire::{self, Arena, DecoderEvent, FramingError, StoredEventId};

const PARSED_BY_DECODER: &str = "the decoder has parsed the payload of every stored control frame";

impl Model {
    /// Applies the entries of `batch` and sends the resulting events to `listener`. Batches must be applied in the
    /// order in which they were written.
    pub fn apply_batch(&mut self, batch: &InputBatch, listener: &mut impl EventListener) {
        // The batch writer precedes every run of stream entries with their origin.
        let mut current_stream: Option<(&Origin, ConnectionId)> = None;
        let mut frame_context = FrameContext::default();
        for entry in batch.get_entries() {
            match entry {
                Entry::Packet(packet_ref) => time::advance_to_packet(self, listener, packet_ref),
                Entry::SetOrigin(origin) => current_stream = Some((origin, self.get_slot_connection(origin))),
                Entry::Data { origin, starts_packet, byte_count } => {
                    let context = &mut self.enter_segment(listener, origin, *starts_packet);
                    current_stream = Some((origin, context.connection_id));
                    transport::record_data(context, origin.sender, *byte_count as usize);
                }
                Entry::BareAck { origin, starts_packet } => {
                    let context = &mut self.enter_segment(listener, origin, *starts_packet);
                    current_stream = Some((origin, context.connection_id));
                    transport::record_bare_ack(context, origin.sender);
                }
                Entry::Stream(entry) => {
                    let Some((origin, connection_id)) = current_stream else { continue };
                    let context =
                        &mut CaptureContext::new(self, listener, &origin.packet_ref).into_connection(connection_id);
                    frame_context = apply_stream_entry(context, origin.sender, entry, batch, frame_context);
                }
                Entry::Observed { event, message } => {
                    let Some((origin, connection_id)) = current_stream else { continue };
                    let observed = ObservedEvent { origin, connection_id, event: *event, message: *message };
                    notify_observers(self, listener, batch.get_arena(), observed, frame_context);
                }
                Entry::Control(index) => apply_control_event(self, listener, batch.get_control_event(*index)),
            }
        }
    }

    #[inline]
    fn get_slot_connection(&self, origin: &Origin) -> ConnectionId {
        self.connections_by_slot[origin.slot.to_index()]
    }

    /// Returns the context of a segment from `origin`. If the segment `starts_packet`, it first advances the time.
    #[inline]
    fn enter_segment<'a, Listener: EventListener>(
        &'a mut self,
        listener: &'a mut Listener,
        origin: &'a Origin,
        starts_packet: bool,
    ) -> ConnectionContext<'a, Listener> {
        if starts_packet {
            time::advance_to_packet(self, listener, &origin.packet_ref);
        }
        let connection_id = self.get_slot_connection(origin);
        CaptureContext::new(self, listener, &origin.packet_ref).into_connection(connection_id)
    }
}

/// Applies `entry` and returns the context of the latest frame. That is `previous_frame` if `entry` is no frame.
#[inline(always)]
fn apply_stream_entry(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    entry: &StreamEntry,
    batch: &InputBatch,
    previous_frame: FrameContext,
) -> FrameContext {
    if context.get_connection().handshake.leg_matching.is_some() {
        examine_possible_leg(context, sender, entry, batch);
    }
    let arena = batch.get_arena();
    match *entry {
        StreamEntry::Publish { channel, route, is_mandatory, content } => {
            let publish = v091::Publish { route: arena.get_short_strings(route), is_mandatory };
            v091::apply_publish(context, sender, channel, publish, batch, content)
        }
        StreamEntry::Deliver { channel, names, tag, is_redelivered, content } => {
            let [consumer_tag, exchange, routing_key] = arena.get_short_strings(names);
            let deliver = v091::Deliver { consumer_tag, route: [exchange, routing_key], tag, is_redelivered };
            v091::apply_deliver(context, sender, channel, deliver, batch, content)
        }
        StreamEntry::Acknowledge { channel, method, tag, multiple, outcome } => v091::apply_acknowledgement(
            context,
            sender,
            channel,
            v091::Acknowledgement { method, tag, multiple, outcome },
        ),
        StreamEntry::Header { channel, payload_size, properties, user_id } => {
            let user_id = user_id.map(|range| arena.get_bytes(range));
            v091::apply_header(context, sender, channel, payload_size, batch.get_properties(properties), user_id)
        }
        StreamEntry::Body { channel, body } => v091::apply_body(context, sender, channel, &arena.get_body(body)),
        StreamEntry::Transfer { channel, handle, delivery_id, is_last } => {
            v10::apply_transfer(context, sender, channel, v10::Transfer { handle, delivery_id, is_last })
        }
        StreamEntry::Message(index) => {
            v10::apply_message(context, sender, &batch.get_transferred_message(index)).unwrap_or(previous_frame)
        }
        StreamEntry::Disposition { channel, first, last, outcome } => {
            let outcome = outcome.map(|outcome| outcome.map_error(|range| arena.get_bytes(range)));
            v10::apply_disposition(context, sender, channel, first..=last, outcome)
        }
        StreamEntry::ControlFrame(index) => apply_control_frame(context, batch.get_control_frame(index), arena),
        StreamEntry::ConnectionEvent(index) => {
            apply_connection_event(context, sender, batch.get_connection_event(index));
            previous_frame
        }
    }
}

#[cold]
fn examine_possible_leg(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    entry: &StreamEntry,
    batch: &InputBatch,
) {
    if let Some(signature) = FrameSignature::from_entry(entry, sender, batch) {
        proxy_legs::examine_frame(context, sender, signature);
    }
    let matching = context.get_connection_mut().handshake.leg_matching.as_mut();
    if matching.is_some_and(|matching| std::mem::take(&mut matching.needs_state_join)) {
        broker_state::join_connection(context);
    }
}

#[inline(never)]
fn apply_control_frame(
    context: &mut ConnectionContext<'_, impl EventListener>,
    frame: &ControlFrame,
    arena: &Arena,
) -> FrameContext {
    let summary = frame.summary;
    if frames::record_frame(context, summary) == FrameInstance::ProxyCopy {
        return FrameContext::default();
    }
    match frame.payload {
        ControlPayload::Method(method_id, range) => {
            let payload = arena.get_bytes(range);
            let method = wire::v091::parse_method_arguments(method_id, payload, None).expect(PARSED_BY_DECODER);
            return v091::apply_method(context, summary, &method, payload);
        }
        ControlPayload::Performative(range) => {
            let payload = arena.get_bytes(range);
            let (performative, _) = &wire::v10::parse_performative(payload).expect(PARSED_BY_DECODER);
            return v10::apply_performative(context, summary, performative, payload);
        }
        ControlPayload::Heartbeat => {
            let packet_ref = *context.packet_ref;
            context.get_connection_mut().record_heartbeat(summary.sender, packet_ref);
        }
        ControlPayload::ProtocolHeader(protocol) => transport::record_protocol(context, summary.sender, protocol),
        ControlPayload::Malformed { ref malformed, size } => {
            let violation = ProtocolViolation::Malformed { malformed: **malformed, size };
            context.emit(EventKind::ProtocolViolation { frame: summary, violation });
        }
    }
    FrameContext::default()
}

#[inline(never)]
fn apply_connection_event(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    event: &ConnectionEvent,
) {
    let packet_ref = *context.packet_ref;
    let connection = context.get_connection_mut();
    match *event {
        ConnectionEvent::ProtocolDetected(protocol) => transport::record_protocol(context, sender, protocol),
        ConnectionEvent::Transport(event) => transport::apply_transport_event(context, sender, event),
        ConnectionEvent::Tls(ref event) => {
            connection.tls.get_or_insert_default().apply_event(sender, packet_ref, event);
            context.emit(EventKind::TlsChanged);
        }
        ConnectionEvent::Gap { length, cause } => {
            connection.stats[sender].record_gap(packet_ref, length);
            context.emit(EventKind::Gap { sender, length, cause });
        }
        ConnectionEvent::SyncChanged { is_synchronized } => {
            connection.stats[sender].set_synchronized(is_synchronized, packet_ref);
        }
        ConnectionEvent::FramingError { error: FramingError::Limit(limit), .. } => context.report_limit(limit),
        ConnectionEvent::FramingError { error, is_certain } => {
            if connection.proxy_leg_of.is_none() {
                context.emit(EventKind::FramingError { sender, error, is_certain });
            }
        }
        ConnectionEvent::RolesSwapped => {
            connection.swap_roles();
            connections::resolve_peers(context);
        }
    }
}

#[cold]
fn apply_control_event(model: &mut Model, listener: &mut impl EventListener, event: &ControlEvent) {
    let packet_ref = match *event {
        ControlEvent::Refused(_, packet_ref) | ControlEvent::LimitReached(_, Some(packet_ref)) => packet_ref,
        _ => model.latest_packet,
    };
    let mut context = CaptureContext::new(model, listener, &packet_ref);
    match *event {
        ControlEvent::Connected(slot, ref peers) => {
            let connection_id = connections::add_connection(model, listener, peers);
            let slots = &mut model.connections_by_slot;
            slots.resize(slots.len().max(slot.to_index() + 1), connection_id);
            slots[slot.to_index()] = connection_id;
        }
        ControlEvent::Released(slot) => {
            let connection_id = model.connections_by_slot[slot.to_index()];
            connections::release_connection(model, listener, connection_id);
        }
        ControlEvent::Clock(now) => time::evict_idle_traces(model, listener, now),
        ControlEvent::Refused(ref peers, _) => context.emit(EventKind::ConnectionRefused(peers)),
        ControlEvent::LimitReached(limit, _) | ControlEvent::Source(SourceEvent::LimitReached(limit)) => {
            context.report_limit(limit);
        }
        ControlEvent::Source(ref source_event) => context.emit(EventKind::Source(source_event)),
        ControlEvent::PacketSkipped(error) => context.emit(EventKind::PacketSkipped(error)),
        ControlEvent::FlowSkipped(ref flow) => context.emit(EventKind::FlowSkipped(flow)),
        ControlEvent::Finished => {
            context.model.traces.finalize_traces();
            context.emit(EventKind::CaptureFinished);
        }
    }
}

/// An [`Entry::Observed`] with its origin.
struct ObservedEvent<'a> {
    origin: &'a Origin,
    connection_id: ConnectionId,
    event: StoredEventId,
    message: Option<StoredEventId>,
}

/// Decodes the observers' copy of a frame or decoder event, and passes it to `listener`.
#[inline(never)]
fn notify_observers(
    model: &Model,
    listener: &mut impl EventListener,
    arena: &Arena,
    observed: ObservedEvent<'_>,
    frame_context: FrameContext,
) {
    let ObservedEvent { origin: &Origin { sender, packet_ref, .. }, connection_id, .. } = observed;
    arena.with_event(observed.event, sender, packet_ref, |event| match (event, observed.message) {
        (DecoderEvent::Frame(frame), None) => listener.handle_frame(model, connection_id, frame, None, frame_context),
        (DecoderEvent::Frame(frame), Some(message_id)) => arena.with_event(message_id, sender, packet_ref, |event| {
            let message = if let DecoderEvent::Message(message) = event { Some(message) } else { None };
            listener.handle_frame(model, connection_id, frame, message, frame_context);
        }),
        _ => listener.handle_decoder_event(model, connection_id, sender, packet_ref, &event),
    });
}
