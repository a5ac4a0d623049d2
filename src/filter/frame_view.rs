//! The filter fields of a frame.

use std::borrow::Cow;

use super::connection_view::ConnectionView;
use super::fields::Field;
use super::message_view::MessageRoute;
use super::record::{FieldValue, Predicate, Record};
use crate::base::{PacketRef, Side};
use crate::body::BodyExcerpt;
use crate::model::{EncodedProperties, Message, Model};
use crate::pipeline::FrameEvent;
use crate::wire::{Frame, FrameContent, FrameType};

/// Read access to a frame and to what the model knew about it when it was decoded.
///
/// A frame refers to a message if it carries part of it or settles it. Texts and properties may or may not be
/// redacted already. The history also has rows for transport events, which have no frame type, channel or size.
pub trait FrameView {
    fn get_packet_ref(&self) -> PacketRef;
    fn get_sender(&self) -> Side;
    fn get_connection(&self) -> Option<ConnectionView<'_>>;
    fn get_frame_type(&self) -> Option<FrameType>;
    fn get_channel(&self) -> Option<u16>;
    fn get_payload_size(&self) -> Option<u32>;
    fn get_method_name(&self) -> Option<&str>;
    /// Returns the delivery tag or confirm number that the frame refers to.
    fn get_tag(&self) -> Option<u64>;
    fn get_consumer_tag(&self) -> Option<&[u8]>;
    /// Returns the name of the queue that the model associated with the frame or its consumer.
    fn get_queue_name(&self) -> Option<&[u8]>;
    /// Returns the sequential id of the message. Of the frames that carry a message, only the last one has it.
    fn get_message_id(&self) -> Option<u64>;
    fn get_message_route(&self) -> Option<MessageRoute<'_>>;
    /// Returns the redelivered flag of the message.
    fn get_redelivered_flag(&self) -> Option<bool>;
    /// Returns the redacted prefix of the body bytes that this frame carries or, in AMQP 1.0, completes.
    fn get_body(&self) -> Option<Cow<'_, [u8]>>;
    /// Returns the result of `test` on the decoded frame, or `false` if it cannot be decoded.
    fn test_frame(&self, test: impl FnOnce(&Frame<'_>) -> bool) -> bool;
    /// Returns the result of `test` on the properties of the message, or `false` if they are not known.
    fn test_message_properties(&self, test: impl FnOnce(EncodedProperties<'_>) -> bool) -> bool;
}

/// The frame that the pipeline has just applied to `model`.
#[derive(Clone, Copy)]
pub struct LiveFrame<'a> {
    pub model: &'a Model,
    pub event: &'a FrameEvent<'a>,
}

impl<'a> LiveFrame<'a> {
    /// Returns the message that the frame refers to, as far as it has been received.
    #[inline]
    pub fn get_message(&self) -> Option<&'a Message> {
        self.event.context.get_message(self.model)
    }
}

impl FrameView for LiveFrame<'_> {
    fn get_packet_ref(&self) -> PacketRef {
        self.event.frame.packet_ref
    }

    fn get_sender(&self) -> Side {
        self.event.frame.sender
    }

    fn get_connection(&self) -> Option<ConnectionView<'_>> {
        self.model.connections.get(self.event.connection).map(ConnectionView::from_connection)
    }

    fn get_frame_type(&self) -> Option<FrameType> {
        Some(self.event.frame.get_frame_type())
    }

    fn get_channel(&self) -> Option<u16> {
        Some(self.event.frame.channel)
    }

    fn get_payload_size(&self) -> Option<u32> {
        Some(self.event.frame.size)
    }

    fn get_method_name(&self) -> Option<&str> {
        self.event.frame.get_method_name()
    }

    fn get_tag(&self) -> Option<u64> {
        self.event.context.tag
    }

    fn get_consumer_tag(&self) -> Option<&[u8]> {
        self.model.consumers.get(self.event.context.consumer).map(|consumer| &*consumer.tag)
    }

    fn get_queue_name(&self) -> Option<&[u8]> {
        self.model.topology.get_queue_name(self.event.context.get_queue(self.model)).map(|name| &**name)
    }

    fn get_message_id(&self) -> Option<u64> {
        self.event.context.trace.to_message_number()
    }

    fn get_message_route(&self) -> Option<MessageRoute<'_>> {
        self.get_message().map(MessageRoute::from_message)
    }

    fn get_redelivered_flag(&self) -> Option<bool> {
        self.get_message().map(|message| message.metadata.is_redelivered)
    }

    fn get_body(&self) -> Option<Cow<'_, [u8]>> {
        BodyExcerpt::from_frame(self.model, self.event).map(|excerpt| excerpt.get_searchable_bytes())
    }

    fn test_frame(&self, test: impl FnOnce(&Frame<'_>) -> bool) -> bool {
        test(self.event.frame)
    }

    fn test_message_properties(&self, test: impl FnOnce(EncodedProperties<'_>) -> bool) -> bool {
        self.get_message().is_some_and(|message| test(message.get_encoded_properties()))
    }
}

/// Resolves the fields of a frame, including those of the message, consumer and queue that it refers to.
pub(super) struct FrameResolver<'a, View> {
    pub model: &'a Model,
    pub frame: &'a View,
}

impl<View: FrameView> Record for FrameResolver<'_, View> {
    fn matches_any_value(&self, field: &Field, predicate: &Predicate<'_>) -> bool {
        let Self { model, frame } = *self;
        let test_frame_field =
            |name: &str| frame.test_frame(|decoded| predicate.test_named_field(decoded.iter_fields(), name.as_bytes()));
        match field {
            Field::Packet | Field::Time => predicate.test_packet_ref(field, frame.get_packet_ref(), model),
            Field::Sender => predicate.test_str(frame.get_sender().get_name()),
            Field::FrameType => {
                frame.get_frame_type().is_some_and(|frame_type| predicate.test_str(frame_type.get_name()))
            }
            Field::Channel => frame.get_channel().is_some_and(|channel| predicate.test_number(channel)),
            Field::Size => frame.get_payload_size().is_some_and(|size| predicate.test_number(size)),
            Field::Method => frame.get_method_name().is_some_and(|name| predicate.test_str(name)),
            Field::Tag => frame.get_tag().is_some_and(|tag| predicate.test_number(tag)),
            Field::Message => frame.get_message_id().is_some_and(|id| predicate.test_number(id)),
            Field::Redelivered => frame.get_redelivered_flag().is_some_and(|flag| predicate.test_flag(flag)),
            Field::Body => frame.get_body().is_some_and(|body| predicate.test_value(FieldValue::Text(&body))),
            Field::Text => {
                [Field::RoutingKey, Field::Exchange].iter().any(|field| self.matches_any_value(field, predicate))
                    || frame.test_frame(|decoded| predicate.test_displayed_values(decoded.iter_fields()))
                    || frame.test_message_properties(|properties| predicate.test_displayed_values(properties.iter()))
                    || self.matches_any_value(&Field::Body, predicate)
            }
            Field::Consumer => {
                predicate.test_optional_text(frame.get_consumer_tag()) || test_frame_field("consumer_tag")
            }
            Field::Queue => match frame.get_queue_name().or_else(|| frame.get_message_route()?.get_default_queue()) {
                Some(name) => predicate.test_wire_text(name),
                None => test_frame_field("queue"),
            },
            Field::Exchange => {
                predicate.test_optional_text(frame.get_message_route().map(|route| route.exchange))
                    || test_frame_field("exchange")
            }
            Field::RoutingKey => {
                predicate.test_optional_text(frame.get_message_route().map(|route| route.routing_key))
                    || test_frame_field("routing_key")
            }
            Field::Wire(name) => {
                test_frame_field(name)
                    || frame.test_message_properties(|properties| {
                        predicate.test_named_field(properties.iter(), name.as_bytes())
                    })
            }
            Field::Header(name) => {
                let test_own_headers = |decoded: &Frame<'_>| match decoded.content {
                    FrameContent::Header(header) => {
                        header.headers.is_some_and(|headers| predicate.test_named_field(headers, name))
                    }
                    _ => false,
                };
                frame.test_frame(test_own_headers)
                    || frame.test_message_properties(|properties| {
                        predicate.test_named_field(properties.get_headers(), name)
                    })
            }
            _ => frame.get_connection().is_some_and(|connection| connection.matches_any_value(model, field, predicate)),
        }
    }
}
