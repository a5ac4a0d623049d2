//! Exposes a stored frame to filters.

use std::borrow::Cow;

use super::frame_row::{FrameRow, KnownIdentity, PropertySource};
use super::frames::FrameHistory;
use super::messages::MessageHistory;
use crate::base::{PacketRef, Side};
use crate::filter::{ConnectionView, FrameView, MessageRoute, MessageView};
use crate::model::{EncodedProperties, Model, PropertyEncoding};
use crate::wire::{Frame, FrameType};

/// The row `number`, with the stores in which its connection and its message properties are looked up.
pub struct FrameRowView<'a> {
    pub model: &'a Model,
    pub frames: &'a FrameHistory,
    pub messages: &'a MessageHistory,
    pub number: u64,
    pub row: &'a FrameRow<'a>,
}

impl FrameView for FrameRowView<'_> {
    fn get_packet_ref(&self) -> PacketRef {
        self.row.header.packet_ref
    }

    fn get_sender(&self) -> Side {
        self.row.header.sender
    }

    /// Omits what the handshake revealed after this frame, since a filter on the live frame could not have seen it.
    fn get_connection(&self) -> Option<ConnectionView<'_>> {
        let KnownIdentity { client, has_name, has_library, has_user, has_vhost } = self.row.identity;
        let current = ConnectionView::from_id(self.model, self.row.header.connection_id, client);
        Some(ConnectionView {
            client,
            name: current.name.filter(|_| has_name),
            library: current.library.filter(|_| has_library),
            user: current.user.filter(|_| has_user),
            vhost: current.vhost.filter(|_| has_vhost),
            ..current
        })
    }

    fn get_frame_type(&self) -> Option<FrameType> {
        self.row.frame_type
    }

    fn get_channel(&self) -> Option<u16> {
        self.row.frame_type.map(|_| self.row.header.channel)
    }

    fn get_payload_size(&self) -> Option<u32> {
        self.row.frame_type.map(|_| self.row.size)
    }

    fn get_method_name(&self) -> Option<&str> {
        // A frame without a method is named after its type.
        let name = self.row.header.name;
        (name != self.row.frame_type?.get_name()).then_some(name)
    }

    fn get_tag(&self) -> Option<u64> {
        self.row.tag
    }

    fn get_consumer_tag(&self) -> Option<&[u8]> {
        self.row.consumer_tag.map(|tag| tag.0)
    }

    fn get_queue_name(&self) -> Option<&[u8]> {
        self.row.queue_name.map(|name| name.0)
    }

    fn get_message_id(&self) -> Option<u64> {
        self.row.message_id
    }

    fn get_message_route(&self) -> Option<MessageRoute<'_>> {
        self.row
            .message
            .map(|message| MessageRoute { exchange: message.exchange.0, routing_key: message.routing_key.0 })
    }

    fn get_redelivered_flag(&self) -> Option<bool> {
        self.row.message.map(|message| message.is_redelivered)
    }

    fn get_body(&self) -> Option<Cow<'_, [u8]>> {
        self.row.body.map(|body| body.get_searchable_bytes().into())
    }

    fn test_frame(&self, test: impl FnOnce(&Frame<'_>) -> bool) -> bool {
        self.row.decode(test) == Some(true)
    }

    fn test_message_properties(&self, test: impl FnOnce(EncodedProperties<'_>) -> bool) -> bool {
        let result = self.row.message.and_then(|message| match message.property_source {
            PropertySource::None => None,
            PropertySource::Sections => {
                Some(test(EncodedProperties { encoding: PropertyEncoding::V10, bytes: self.row.sections.bytes }))
            }
            PropertySource::HeaderRow { distance } => self.frames.with_row(self.number - distance, |header_row| {
                test(EncodedProperties { encoding: PropertyEncoding::V091, bytes: header_row.payload.bytes })
            }),
            PropertySource::Trace => {
                self.messages.with_message(self.model, self.row.message_id?, |row| test(row.get_properties()))
            }
        });
        result == Some(true)
    }
}
