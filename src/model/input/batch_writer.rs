//! Converts the decoder's events into batch entries. It runs on the decoder's thread and has no access to the model.

use super::batch::InputBatch;
use super::entry::{ConnectionEvent, ConnectionSlot, ControlEvent, ControlPayload, Entry, Origin};
use super::event_mask::EventMask;
use super::{v10, v091};
use crate::base::{Limit, PacketRef, Side};
use crate::model::options::ModelOptions;
use crate::stream::TransportEvent;
use crate::wire::{ConnectionInfo, DecoderEvent, Frame, FrameContent, FrameSink, SkippedFlow, StoredEventId};

/// The [`FrameSink`] that accumulates an [`InputBatch`].
#[derive(Default)]
pub struct BatchWriter {
    /// The frames and decoder events that are also copied for observers.
    pub observed_events: EventMask,
    batch: InputBatch,
    options: ModelOptions,
    /// The origin that the entries of `batch` have set last.
    current_origin: Option<Origin>,
    slot_count: u32,
    free_slots: Vec<ConnectionSlot>,
}

impl BatchWriter {
    pub fn new(options: ModelOptions) -> Self {
        Self { options, ..Self::default() }
    }

    /// Returns the number of entries that have been written since the last flush.
    pub fn get_entry_count(&self) -> usize {
        self.batch.entries.len()
    }

    /// Replaces the contents of `destination` with what has been written since the last flush.
    ///
    /// It copies instead of swapping buffers. Cache lines that another core has just read are slow to write one entry
    /// at a time, but fast to overwrite in bulk.
    pub fn flush_into(&mut self, destination: &mut InputBatch) {
        self.batch.move_contents_to(destination);
        self.current_origin = None;
    }

    /// Records a packet of any protocol. It must be called before the packet is decoded.
    #[inline(always)]
    pub fn write_packet(&mut self, packet_ref: PacketRef) {
        self.batch.entries.push(Entry::Packet(packet_ref));
    }

    #[cold]
    pub fn write_control_event(&mut self, event: ControlEvent) {
        self.batch.push_control_event(event);
    }

    /// Writes the entry of a segment. Most packets cause exactly one, so it replaces a directly preceding
    /// [`Entry::Packet`] of the same packet. The argument of `create_entry` states whether it has done so.
    #[inline(always)]
    fn write_segment(&mut self, origin: Origin, create_entry: impl FnOnce(bool) -> Entry) {
        let is_same_packet =
            |entry: &mut Entry| matches!(*entry, Entry::Packet(packet_ref) if packet_ref == origin.packet_ref);
        let starts_packet = self.batch.entries.pop_if(is_same_packet).is_some();
        self.batch.entries.push(create_entry(starts_packet));
        self.current_origin = Some(origin);
    }

    #[inline(always)]
    fn set_origin(&mut self, origin: Origin) {
        if self.current_origin != Some(origin) {
            self.batch.entries.push(Entry::SetOrigin(origin));
            self.current_origin = Some(origin);
        }
    }

    /// Writes the entries that apply `event` to the model.
    #[inline(always)]
    fn write_event(&mut self, origin: Origin, event: DecoderEvent<'_>) {
        let connection_event = match event {
            DecoderEvent::BytesReceived(byte_count) => {
                let byte_count = byte_count as u32;
                return self.write_segment(origin, |starts_packet| Entry::Data { origin, starts_packet, byte_count });
            }
            DecoderEvent::Transport(TransportEvent::Ack) => {
                return self.write_segment(origin, |starts_packet| Entry::BareAck { origin, starts_packet });
            }
            DecoderEvent::Frame(frame) => {
                self.set_origin(origin);
                return self.write_frame(origin.sender, frame);
            }
            DecoderEvent::Message(message) => {
                self.set_origin(origin);
                return v10::write_message(&mut self.batch, &self.options, message);
            }
            DecoderEvent::ProtocolDetected(protocol) => ConnectionEvent::ProtocolDetected(protocol),
            DecoderEvent::Tls(event) => ConnectionEvent::Tls(event.clone()),
            DecoderEvent::Transport(event) => ConnectionEvent::Transport(event),
            DecoderEvent::Gap { length, cause } => ConnectionEvent::Gap { length, cause },
            DecoderEvent::SyncLost => ConnectionEvent::SyncChanged { is_synchronized: false },
            DecoderEvent::SyncRestored => ConnectionEvent::SyncChanged { is_synchronized: true },
            DecoderEvent::FramingError { error, is_certain, .. } => ConnectionEvent::FramingError { error, is_certain },
            DecoderEvent::RolesSwapped => ConnectionEvent::RolesSwapped,
        };
        self.set_origin(origin);
        self.batch.push_connection_event(connection_event);
    }

    #[inline(always)]
    fn write_frame(&mut self, sender: Side, frame: &Frame<'_>) {
        let batch = &mut self.batch;
        match frame.content {
            FrameContent::Method(method) => v091::write_method(batch, frame, method),
            FrameContent::Header(header) => v091::write_header(batch, &self.options, frame, header),
            FrameContent::Body(body) => v091::write_body(batch, &self.options, sender, frame.channel, body),
            FrameContent::Performative(performative) => v10::write_performative(batch, frame, performative),
            FrameContent::Heartbeat => batch.push_control_frame(frame, ControlPayload::Heartbeat),
            FrameContent::ProtocolHeader(protocol) => {
                batch.push_control_frame(frame, ControlPayload::ProtocolHeader(protocol));
            }
            FrameContent::Malformed(&malformed) => {
                batch.push_control_frame(
                    frame,
                    ControlPayload::Malformed { malformed: Box::new(malformed), size: frame.size },
                );
            }
        }
    }

    /// Removes the observers' copy of the `transfer` that precedes an AMQP 1.0 message, and returns its id.
    ///
    /// Observers receive that frame together with the message, after the message has been applied.
    #[inline]
    fn take_observed_transfer(&mut self) -> Option<StoredEventId> {
        let &Entry::Observed { event, .. } = self.batch.entries.last()? else { return None };
        self.batch.entries.pop();
        Some(event)
    }
}

impl FrameSink for BatchWriter {
    type Connection = ConnectionSlot;

    fn open_connection(&mut self, peers: &ConnectionInfo) -> ConnectionSlot {
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slot_count += 1;
            ConnectionSlot(self.slot_count - 1)
        });
        self.write_control_event(ControlEvent::Connected(slot, *peers));
        slot
    }

    /// It is inlined into call sites where the variant of `event` is known, so only the code for that variant remains.
    #[inline(always)]
    fn handle_event(&mut self, slot: ConnectionSlot, sender: Side, packet_ref: PacketRef, event: DecoderEvent<'_>) {
        let is_observed = self.observed_events.selects(&event);
        let is_message = matches!(event, DecoderEvent::Message(_));
        let transfer = if is_observed && is_message { self.take_observed_transfer() } else { None };
        self.write_event(Origin { slot, sender, packet_ref }, event);
        if is_observed {
            let event_id = self.batch.arena.store_event(event, self.options.body_limit);
            self.batch.entries.push(match transfer {
                Some(transfer_id) => Entry::Observed { event: transfer_id, message: Some(event_id) },
                None => Entry::Observed { event: event_id, message: None },
            });
        }
    }

    fn close_connection(&mut self, slot: ConnectionSlot) {
        self.write_control_event(ControlEvent::Released(slot));
        self.free_slots.push(slot);
        self.current_origin = None;
    }

    fn handle_skipped_flow(&mut self, flow: &SkippedFlow) {
        self.write_control_event(ControlEvent::FlowSkipped(*flow));
    }

    fn handle_connection_refused(&mut self, peers: &ConnectionInfo, packet_ref: PacketRef) {
        self.write_control_event(ControlEvent::Refused(*peers, packet_ref));
    }

    fn handle_limit_reached(&mut self, limit: Limit, packet_ref: Option<PacketRef>) {
        self.write_control_event(ControlEvent::LimitReached(limit, packet_ref));
    }
}
