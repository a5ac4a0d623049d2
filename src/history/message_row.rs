//! The stored form of a message and its trace.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::body::BodyRecord;
use super::codec::{append_value, decode_record};
use super::redacted::{RedactedBytes, RedactedText};
use super::step_record;
use crate::body::BodyExcerpt;
use crate::filter::{MessageRoute, MessageView};
use crate::model::trace::{Fate, Step, TracedCopy};
use crate::model::{EncodedProperties, MessageTrace, PropertyEncoding, VhostKey};
use crate::wire::redact::ValueEncoding;
use crate::wire::{Field, Value};

/// The layout of a record of the message log.
#[derive(Serialize, Deserialize)]
struct MessageRecord<'a> {
    sequential_id: u64,
    vhost_key: VhostKey,
    delivery_count: u64,
    omitted_step_count: u64,
    is_ambiguous: bool,
    copies: Cow<'a, [TracedCopy]>,
    body_size: u64,
    /// The sequential id of the request that this message replies to.
    request_id: Option<u64>,
    #[serde(with = "step_record")]
    steps: Cow<'a, [Step]>,
    fate: Fate,
    #[serde(borrow)]
    exchange: RedactedText<'a>,
    routing_key: RedactedText<'a>,
    body: BodyRecord<'a>,
    property_encoding: PropertyEncoding,
    /// This field is written by [`RedactedBytes::append_to`] after the others, so it must stay last.
    #[serde(skip_serializing)]
    properties: RedactedBytes<'a>,
}

/// A message that was read from the history. All of its texts and properties are redacted.
pub struct MessageRow<'a> {
    /// The ids, counters and steps of the trace, and the body size. Its other fields have their default values.
    pub trace: MessageTrace,
    pub fate: Fate,
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub body: BodyRecord<'a>,
    properties: EncodedProperties<'a>,
}

/// A property or an application header of a message, for display.
pub struct Property<'a> {
    pub is_header: bool,
    pub name: &'a [u8],
    /// The bytes of a string, or the formatted value of any other type. It is not yet sanitized.
    pub value: Cow<'a, [u8]>,
}

impl<'a> Property<'a> {
    fn from_field(field: Field<'a>, is_header: bool) -> Self {
        let value = match field.value {
            Value::Text(bytes) | Value::Bytes(bytes) => Cow::Borrowed(bytes),
            other => Cow::Owned(other.to_string().into_bytes()),
        };
        Self { is_header, name: field.name, value }
    }
}

impl<'a> MessageRow<'a> {
    /// Appends the record for `trace` to `page`. It includes the `earlier` trace that `trace` continues.
    pub(super) fn encode_trace(page: &mut Vec<u8>, trace: &MessageTrace, earlier: Option<&MessageRow<'_>>) {
        let merged = earlier.map(|earlier| earlier.trace.merge_continuation(trace));
        let fate = trace.get_fate();
        let fate = merged.as_ref().map_or(fate, |merged| fate.max_by_precedence(merged.get_fate()));
        let history = merged.as_ref().unwrap_or(trace);
        let message = &trace.message;
        let route = trace.get_route();
        let properties = trace.get_properties();
        let mut body_buffer = Vec::new();
        let record = MessageRecord {
            sequential_id: trace.sequential_id,
            vhost_key: trace.vhost_key,
            delivery_count: history.delivery_count,
            omitted_step_count: history.omitted_step_count,
            is_ambiguous: history.is_ambiguous,
            copies: Cow::Borrowed(&history.copies),
            body_size: message.metadata.size_bytes,
            request_id: history.request,
            steps: Cow::Borrowed(&history.steps),
            fate,
            exchange: RedactedText(route.exchange),
            routing_key: RedactedText(route.routing_key),
            body: BodyRecord::new(BodyExcerpt::from_message(message), &mut body_buffer),
            property_encoding: properties.encoding,
            properties: RedactedBytes::default(),
        };
        append_value(page, &record);
        RedactedBytes::append_to(page, properties.bytes, |redactor| match properties.encoding {
            PropertyEncoding::V091 => redactor.redact_fields(properties.iter(), ValueEncoding::V091Field),
            PropertyEncoding::V10 => redactor.redact_sections(properties.bytes),
        });
    }

    /// Decodes the output of [`Self::encode_trace`]. Returns `None` if `bytes` is truncated or otherwise invalid.
    pub(super) fn decode(bytes: &'a [u8]) -> Option<Self> {
        let record: MessageRecord<'a> = decode_record(bytes)?;
        let mut trace = MessageTrace::default();
        trace.sequential_id = record.sequential_id;
        trace.vhost_key = record.vhost_key;
        trace.delivery_count = record.delivery_count;
        trace.omitted_step_count = record.omitted_step_count;
        trace.is_ambiguous = record.is_ambiguous;
        trace.message.metadata.size_bytes = record.body_size;
        trace.request = record.request_id;
        trace.copies = record.copies.into_owned().into();
        trace.steps = record.steps.into_owned().into();
        Some(Self {
            trace,
            fate: record.fate,
            exchange: record.exchange.0,
            routing_key: record.routing_key.0,
            body: record.body,
            properties: EncodedProperties { encoding: record.property_encoding, bytes: record.properties.bytes },
        })
    }

    /// Iterates over the properties in wire order, with the application headers in place of their table.
    pub fn iter_properties(&self) -> impl Iterator<Item = Property<'a>> + use<'a> {
        self.properties.iter().flat_map(|field| {
            let is_header_table = field.name == b"headers";
            let property = (!is_header_table).then(|| Property::from_field(field, false));
            let headers = is_header_table.then(|| field.value.as_items()).into_iter().flatten();
            property.into_iter().chain(headers.map(|header| Property::from_field(header, true)))
        })
    }
}

impl MessageView for MessageRow<'_> {
    fn get_sequential_id(&self) -> u64 {
        self.trace.sequential_id
    }

    fn get_route(&self) -> MessageRoute<'_> {
        MessageRoute { exchange: self.exchange, routing_key: self.routing_key }
    }

    fn get_properties(&self) -> EncodedProperties<'_> {
        self.properties
    }

    fn get_body(&self) -> Cow<'_, [u8]> {
        self.body.get_searchable_bytes().into()
    }

    fn get_body_size(&self) -> u64 {
        self.trace.message.metadata.size_bytes
    }

    fn get_steps(&self) -> &[Step] {
        &self.trace.steps
    }

    fn get_delivery_count(&self) -> u64 {
        self.trace.delivery_count
    }

    fn get_fate(&self) -> Fate {
        self.fate
    }

    fn is_ambiguous(&self) -> bool {
        self.trace.is_ambiguous
    }
}
