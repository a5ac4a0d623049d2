//! The filter fields of a message.

use std::borrow::Cow;

use super::connection_view::ConnectionView;
use super::fields::Field;
use super::record::{FieldValue, Predicate, Record};
use crate::body::BodyExcerpt;
use crate::model::trace::{Fate, Step, StepDetail, StepKind};
use crate::model::{EncodedProperties, Message, MessageTrace, Model, TextField};

/// The destination that a message was published to.
#[derive(Clone, Copy)]
pub struct MessageRoute<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
}

impl<'a> MessageRoute<'a> {
    /// Returns the destination queue if the exchange is the default exchange, which routes by queue name.
    #[inline]
    pub fn get_default_queue(self) -> Option<&'a [u8]> {
        self.exchange.is_empty().then_some(self.routing_key)
    }

    #[inline]
    pub fn from_message(message: &'a Message) -> Self {
        Self { exchange: message.get_text(TextField::Exchange), routing_key: message.get_text(TextField::RoutingKey) }
    }
}

/// Read access to a traced message, whether it is in the model or in the history.
///
/// Texts, properties and the body are those of the first observation. The first two may be unredacted.
pub trait MessageView {
    fn get_sequential_id(&self) -> u64;
    fn get_route(&self) -> MessageRoute<'_>;
    fn get_properties(&self) -> EncodedProperties<'_>;
    /// Returns the retained prefix of the body, redacted.
    fn get_body(&self) -> Cow<'_, [u8]>;
    /// Returns the size in bytes of the complete body.
    fn get_body_size(&self) -> u64;
    fn get_steps(&self) -> &[Step];
    fn get_delivery_count(&self) -> u64;
    fn get_fate(&self) -> Fate;
    /// Returns whether some steps may belong to an identical message.
    fn is_ambiguous(&self) -> bool;
}

impl MessageView for MessageTrace {
    fn get_sequential_id(&self) -> u64 {
        self.sequential_id
    }

    fn get_route(&self) -> MessageRoute<'_> {
        MessageRoute::from_message(&self.message)
    }

    fn get_properties(&self) -> EncodedProperties<'_> {
        self.message.get_encoded_properties()
    }

    fn get_body(&self) -> Cow<'_, [u8]> {
        BodyExcerpt::from_message(&self.message).get_searchable_bytes()
    }

    fn get_body_size(&self) -> u64 {
        self.message.metadata.size_bytes
    }

    fn get_steps(&self) -> &[Step] {
        &self.steps
    }

    fn get_delivery_count(&self) -> u64 {
        self.delivery_count
    }

    fn get_fate(&self) -> Fate {
        MessageTrace::get_fate(self)
    }

    fn is_ambiguous(&self) -> bool {
        self.is_ambiguous
    }
}

/// Resolves the fields of a message. Most fields have a value for each of its steps.
pub(super) struct MessageResolver<'a, View> {
    pub model: &'a Model,
    pub message: &'a View,
}

impl<View: MessageView> MessageResolver<'_, View> {
    /// Iterates over the message's first route, and the route of each step that republished it.
    fn iter_routes(&self) -> impl Iterator<Item = MessageRoute<'_>> {
        let later_routes = self.message.get_steps().iter().filter_map(|step| match step.detail.as_deref() {
            Some(StepDetail::Route { exchange, routing_key }) => Some(MessageRoute { exchange, routing_key }),
            _ => None,
        });
        std::iter::once(self.message.get_route()).chain(later_routes)
    }
}

impl<View: MessageView> Record for MessageResolver<'_, View> {
    fn matches_any_value(&self, field: &Field, predicate: &Predicate<'_>) -> bool {
        let Self { model, message } = *self;
        let mut steps = message.get_steps().iter();
        let any_latency = |step_kinds: &[StepKind]| {
            let matching_steps = message.get_steps().iter().filter(|step| step_kinds.contains(&step.kind));
            matching_steps.filter_map(|step| step.elapsed).any(|elapsed| predicate.test_duration(elapsed.to_duration()))
        };
        match field {
            Field::Message => predicate.test_number(message.get_sequential_id()),
            Field::Connection => steps.any(|step| predicate.test_number(step.channel_ref.connection_id)),
            Field::Channel => steps.any(|step| predicate.test_number(step.channel_ref.channel)),
            Field::Method => steps.filter_map(Step::get_method_name).any(|name| predicate.test_str(name)),
            Field::Packet | Field::Time => steps.any(|step| predicate.test_packet_ref(field, step.packet_ref, model)),
            Field::Tag => steps.filter_map(Step::get_tag).any(|tag| predicate.test_number(tag)),
            Field::Queue => {
                let mut queue_names = steps.filter_map(|step| model.topology.get_queue_name(step.queue));
                predicate.test_optional_text(message.get_route().get_default_queue())
                    || queue_names.any(|name| predicate.test_wire_text(name))
            }
            Field::Exchange => self.iter_routes().any(|route| predicate.test_wire_text(route.exchange)),
            Field::RoutingKey => self.iter_routes().any(|route| predicate.test_wire_text(route.routing_key)),
            Field::Header(name) => predicate.test_named_field(message.get_properties().get_headers(), name),
            Field::Wire(name) => predicate.test_named_field(message.get_properties().iter(), name.as_bytes()),
            Field::Size => predicate.test_number(message.get_body_size()),
            Field::Body => predicate.test_value(FieldValue::Text(&message.get_body())),
            Field::Text => {
                [Field::RoutingKey, Field::Exchange].iter().any(|field| self.matches_any_value(field, predicate))
                    || predicate.test_displayed_values(message.get_properties().iter())
                    || self.matches_any_value(&Field::Body, predicate)
            }
            Field::Redelivered => predicate.test_flag(steps.any(|step| step.kind == StepKind::Redelivered)),
            Field::Ambiguous => predicate.test_flag(message.is_ambiguous()),
            Field::Fate => predicate.test_str(message.get_fate().get_name()),
            Field::Step => steps.any(|step| predicate.test_str(step.kind.get_name())),
            Field::Deliveries => predicate.test_number(message.get_delivery_count()),
            Field::ConfirmTime => any_latency(&[StepKind::Confirmed, StepKind::Nacked]),
            Field::Wait => any_latency(&[StepKind::Delivered, StepKind::Redelivered]),
            Field::AckTime => any_latency(&[StepKind::Acked, StepKind::Requeued, StepKind::Rejected]),
            Field::RoundTrip => any_latency(&[StepKind::Answered]),
            _ => steps.any(|step| {
                let connection =
                    ConnectionView::from_id(model, step.channel_ref.connection_id, step.channel_ref.client);
                connection.matches_any_value(model, field, predicate)
            }),
        }
    }
}
