//! The storage of an input batch: a list of fixed-size entries, and the records and bytes to which they refer.

use std::ops::Range;

use super::entry::{ConnectionEvent, ControlEvent, ControlFrame, ControlPayload, Entry, PropertiesId, StreamEntry};
use super::transferred_message::{StoredTransferredMessage, TransferredMessage};
use crate::base::move_elements;
use crate::model::message::{PROPERTY_TEXT_COUNT, ParsedProperties};
use crate::model::message_metadata::{MessageMetadata, OrderKey, XDeathEntry};
use crate::wire::{Arena, ByteRange, Field, Frame};

/// The output of the decoder for a sequence of packets. Its buffers are reused from one batch to the next.
#[derive(Default)]
pub struct InputBatch {
    pub(super) entries: Vec<Entry>,
    pub(super) arena: Arena,
    properties: Vec<StoredProperties>,
    x_death_entries: Vec<XDeathEntry>,
    transferred_messages: Vec<StoredTransferredMessage>,
    control_frames: Vec<ControlFrame>,
    connection_events: Vec<ConnectionEvent>,
    control_events: Vec<ControlEvent>,
}

/// The stored form of [`ParsedProperties`].
struct StoredProperties {
    metadata: MessageMetadata,
    text: ByteRange,
    text_ends: [u32; PROPERTY_TEXT_COUNT],
    /// A range of `InputBatch::x_death_entries`.
    x_death_range: Range<u32>,
    encoded: ByteRange,
}

impl InputBatch {
    /// Replaces the contents of `destination` with those of this batch, which becomes empty.
    pub(super) fn move_contents_to(&mut self, destination: &mut Self) {
        move_elements(&mut self.entries, &mut destination.entries);
        move_elements(&mut self.properties, &mut destination.properties);
        move_elements(&mut self.x_death_entries, &mut destination.x_death_entries);
        move_elements(&mut self.transferred_messages, &mut destination.transferred_messages);
        move_elements(&mut self.control_frames, &mut destination.control_frames);
        move_elements(&mut self.connection_events, &mut destination.connection_events);
        move_elements(&mut self.control_events, &mut destination.control_events);
        self.arena.move_contents_to(&mut destination.arena);
    }

    #[inline(always)]
    pub(super) fn push_stream_entry(&mut self, entry: StreamEntry) {
        self.entries.push(Entry::Stream(entry));
    }

    #[inline(always)]
    pub(super) fn push_control_frame(&mut self, frame: &Frame<'_>, payload: ControlPayload) {
        let index = push_record(&mut self.control_frames, ControlFrame { summary: frame.to_summary(), payload });
        self.push_stream_entry(StreamEntry::ControlFrame(index));
    }

    pub(super) fn push_connection_event(&mut self, event: ConnectionEvent) {
        let index = push_record(&mut self.connection_events, event);
        self.push_stream_entry(StreamEntry::ConnectionEvent(index));
    }

    #[inline]
    pub(super) fn push_transferred_message(&mut self, message: StoredTransferredMessage) {
        let index = push_record(&mut self.transferred_messages, message);
        self.push_stream_entry(StreamEntry::Message(index));
    }

    pub(super) fn push_control_event(&mut self, event: ControlEvent) {
        let index = push_record(&mut self.control_events, event);
        self.entries.push(Entry::Control(index));
    }

    /// Stores the properties of a message.
    ///
    /// `headers` are digested into `metadata`, where `order_key` may select one of them. `texts` are the text fields
    /// from `TextField::MessageId` on. `encoded` is retained verbatim if it `is_retained`, or if it has further
    /// routing keys.
    #[inline(always)]
    pub(super) fn store_properties<'a>(
        &mut self,
        mut metadata: MessageMetadata,
        texts: [&[u8]; PROPERTY_TEXT_COUNT],
        headers: impl Iterator<Item = Field<'a>>,
        order_key: Option<&OrderKey>,
        encoded: &[u8],
        is_retained: bool,
    ) -> PropertiesId {
        let first_x_death = self.x_death_entries.len() as u32;
        for header in headers {
            metadata.read_header(header, order_key, &mut self.x_death_entries);
        }
        let x_death_range = first_x_death..self.x_death_entries.len() as u32;
        let (text, text_ends) = self.arena.store_concatenated(texts);
        let encoded =
            self.arena.store_bytes(if is_retained || metadata.has_extra_routing_keys { encoded } else { &[] });
        let properties = StoredProperties { metadata, text, text_ends, x_death_range, encoded };
        PropertiesId::from_index(push_record(&mut self.properties, properties))
    }

    /// Returns the entries together with the metadata of `properties_id`, so that both can be changed.
    #[inline]
    pub(super) fn split_entries_and_metadata(
        &mut self,
        properties_id: PropertiesId,
    ) -> (&mut [Entry], &mut MessageMetadata) {
        (&mut self.entries, &mut self.properties[properties_id.to_index()].metadata)
    }

    #[inline]
    pub(crate) fn get_entries(&self) -> &[Entry] {
        &self.entries
    }

    #[inline]
    pub(crate) fn get_arena(&self) -> &Arena {
        &self.arena
    }

    #[inline(always)]
    pub(crate) fn get_properties(&self, properties_id: PropertiesId) -> ParsedProperties<'_> {
        let stored = &self.properties[properties_id.to_index()];
        let Range { start, end } = stored.x_death_range;
        let has_extras = start < end || !stored.encoded.is_empty();
        ParsedProperties {
            metadata: &stored.metadata,
            text: self.arena.get_bytes(stored.text),
            text_ends: &stored.text_ends,
            extras: has_extras
                .then(|| (&self.x_death_entries[start as usize..end as usize], self.arena.get_bytes(stored.encoded))),
        }
    }

    #[inline(always)]
    pub(crate) fn get_transferred_message(&self, index: u32) -> TransferredMessage<'_> {
        let stored = &self.transferred_messages[index as usize];
        let get_bytes = |range| self.arena.get_bytes(range);
        TransferredMessage {
            transfer: &stored.transfer,
            to: stored.to.map(get_bytes),
            subject: stored.subject.map(get_bytes),
            annotated_route: stored.annotated_route.map(|[exchange, key]| [get_bytes(exchange), get_bytes(key)]),
            properties: self.get_properties(stored.properties),
            body_prefix: get_bytes(stored.body_prefix),
            encoded_value: get_bytes(stored.encoded_value),
        }
    }

    pub(crate) fn get_control_frame(&self, index: u32) -> &ControlFrame {
        &self.control_frames[index as usize]
    }

    pub(crate) fn get_connection_event(&self, index: u32) -> &ConnectionEvent {
        &self.connection_events[index as usize]
    }

    pub(crate) fn get_control_event(&self, index: u32) -> &ControlEvent {
        &self.control_events[index as usize]
    }
}

/// Appends `record` to `records` and returns its index.
#[inline(always)]
fn push_record<Record>(records: &mut Vec<Record>, record: Record) -> u32 {
    records.push(record);
    records.len() as u32 - 1
}
