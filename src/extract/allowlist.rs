//! The application values that an extract keeps without `--headers`: those whose content the analysis reads.
//!
//! The analysis only compares all other values, so their pseudonyms serve as well. A rule that reads the value of a
//! further header needs an entry here.

use crate::base::Side;
use crate::wire::redact::FieldPath;
use crate::wire::v10::Performative;
use crate::wire::v091::Method;
use crate::wire::{Frame, FrameContent, Value};

/// The headers and annotations whose values are names of exchanges or queues, routing keys, or the broker's reasons.
const NAME_HEADERS: [&[u8]; 12] = [
    b"CC",
    b"BCC",
    b"x-cc",
    b"x-exchange",
    b"x-routing-key",
    b"x-first-death-exchange",
    b"x-first-death-queue",
    b"x-first-death-reason",
    b"x-last-death-exchange",
    b"x-last-death-queue",
    b"x-last-death-reason",
    // This is an argument of a binding to a headers exchange, whose other arguments are header values.
    b"x-match",
];
/// The headers and annotations that are kept if they are numbers.
const NUMBER_HEADERS: [&[u8]; 5] =
    [b"x-acquired-count", b"x-delay", b"x-delivery-count", b"x-stream-offset", b"timestamp_in_ms"];
/// The list of a message's dead-letter events in each protocol.
const DEATH_HEADERS: [&[u8]; 2] = [b"x-death", b"x-opt-deaths"];
/// The fields that RabbitMQ writes in each entry of those lists.
const DEATH_FIELDS: [&[u8]; 10] = [
    b"count",
    b"exchange",
    b"first-time",
    b"last-time",
    b"original-expiration",
    b"queue",
    b"reason",
    b"routing-keys",
    b"time",
    b"ttl",
];
/// The client properties that identify a client and its library.
const CLIENT_PROPERTIES: [&[u8]; 4] = [b"connection_name", b"platform", b"product", b"version"];
/// The prefix of the link properties that RabbitMQ defines.
const RABBITMQ_PREFIX: &[u8] = b"rabbitmq:";

/// The part of the protocol that a set of fields belongs to. A field's name alone does not determine its meaning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FieldScope {
    /// The sections of an AMQP 1.0 message, whose `properties` are defined by the specification.
    MessageSections,
    /// The broker's `open`, whose `properties` describe the broker.
    BrokerOpen,
    /// A binding, whose `arguments` a headers exchange compares with header values.
    Binding,
    /// Any other frame or management request.
    Other,
}

impl FieldScope {
    #[inline]
    pub fn from_frame(frame: &Frame<'_>) -> Self {
        match frame.content {
            FrameContent::Performative(Performative::Open(_)) if frame.sender == Side::Broker => Self::BrokerOpen,
            FrameContent::Method(
                Method::QueueBind { .. }
                | Method::QueueUnbind { .. }
                | Method::ExchangeBind { .. }
                | Method::ExchangeUnbind { .. },
            ) => Self::Binding,
            _ => Self::Other,
        }
    }

    /// Returns the scope of the `body` of a management request or response. Only bindings have a source or are listed.
    pub fn from_management_body(body: Value<'_>) -> Self {
        let is_binding = matches!(body, Value::List(_)) || body.as_items().get("source").is_some();
        if is_binding { Self::Binding } else { Self::Other }
    }

    /// Returns whether `value` at `path` is an application's data that the analysis does not need.
    pub fn is_unneeded_value(self, path: &FieldPath<'_>, value: Value<'_>) -> bool {
        let Some(parent) = path.parent else { return false };
        let name = path.name;
        match parent.name {
            b"headers"
            | b"application-properties"
            | b"message-annotations"
            | b"message_annotations"
            | b"delivery-annotations"
            | b"footer" => !is_needed_header(name, value),
            b"arguments" if self == Self::Binding => !is_needed_header(name, value),
            // A stream filter is compared with a header value.
            b"arguments" => name == b"x-stream-filter",
            b"properties" if matches!(self, Self::MessageSections | Self::BrokerOpen) => false,
            b"client_properties" | b"properties" => !is_needed_property(name, value),
            // Each named capability is a boolean, which is always kept.
            b"capabilities" => !name.is_empty(),
            b"filter" => name != b"rabbitmq:stream-offset-spec",
            b"info" => true,
            _ if DEATH_HEADERS.contains(&parent.name) => !matches!(value, Value::Map(_)),
            _ => parent.parent.is_some_and(|list| DEATH_HEADERS.contains(&list.name)) && !DEATH_FIELDS.contains(&name),
        }
    }
}

fn is_needed_header(name: &[u8], value: Value<'_>) -> bool {
    match value {
        Value::Text(_) | Value::Bytes(_) => NAME_HEADERS.contains(&name),
        Value::List(items) if NAME_HEADERS.contains(&name) => {
            items.iter_unredacted().all(|item| item.value.as_text().is_some())
        }
        Value::List(_) => DEATH_HEADERS.contains(&name),
        _ => value.as_integer().is_some() && NUMBER_HEADERS.contains(&name),
    }
}

fn is_needed_property(name: &[u8], value: Value<'_>) -> bool {
    match value {
        Value::Text(_) | Value::Bytes(_) => CLIENT_PROPERTIES.contains(&name),
        Value::Map(_) => name == b"capabilities",
        _ => value.as_integer().is_some() && name.starts_with(RABBITMQ_PREFIX),
    }
}
