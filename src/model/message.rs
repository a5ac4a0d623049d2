//! A protocol-independent message. Its buffers are reused, so that a steady flow of messages allocates nothing.

use super::digest::{compute_digest, to_nonzero_digest};
use super::message_metadata::{MessageMetadata, OrderKey, XDeathEntry, is_routing_key_header};
use super::options::ModelOptions;
use crate::base::cpu_cache;
use crate::wire::{Field, Items, v10, v091};

/// The name of the pseudo-queue of RabbitMQ's direct reply-to.
pub const DIRECT_REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";

const TEXT_FIELD_COUNT: usize = TextField::ContentEncoding as usize + 1;
/// The number of text fields that come from the properties and not from the method.
pub const PROPERTY_TEXT_COUNT: usize = TEXT_FIELD_COUNT - TextField::MessageId as usize;
/// The estimated heap size of an [`XDeathEntry`], including its names.
const X_DEATH_ENTRY_BYTES: usize = 200;

/// The strings of a message, in the order in which they are stored.
#[derive(Clone, Copy)]
pub enum TextField {
    Exchange,
    RoutingKey,
    MessageId,
    CorrelationId,
    ReplyTo,
    ContentType,
    ContentEncoding,
}

/// The wire format of the retained properties of a message.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub enum PropertyEncoding {
    #[default]
    V091,
    V10,
}

/// The properties of a message in wire format. They are decoded on demand.
#[derive(Clone, Copy, Default)]
pub struct EncodedProperties<'a> {
    pub encoding: PropertyEncoding,
    pub bytes: &'a [u8],
}

impl<'a> EncodedProperties<'a> {
    /// Iterates over the properties that are present.
    ///
    /// AMQP 1.0 sections are presented like 0-9-1 properties: `header` and `properties` are flattened, and
    /// `application-properties` is renamed to `headers`.
    pub fn iter(self) -> impl Iterator<Item = Field<'a>> {
        let (v091_properties, v10_sections) = match self.encoding {
            PropertyEncoding::V091 => (Some(v091::iter_properties(self.bytes)), Items::EMPTY),
            PropertyEncoding::V10 => (None, v10::Sections::iter_fields(self.bytes)),
        };
        let v10_properties = v10_sections.flat_map(|section| {
            let (nested, flattened) = match section.name {
                b"header" | b"properties" => (None, section.value.as_items()),
                b"application-properties" => (Some(Field { name: b"headers", ..section }), Items::EMPTY),
                _ => (Some(section), Items::EMPTY),
            };
            nested.into_iter().chain(flattened)
        });
        v091_properties.into_iter().flatten().chain(v10_properties)
    }

    /// Returns the application headers.
    pub fn get_headers(self) -> Items<'a> {
        self.iter().find(|field| field.name == b"headers").map_or(Items::EMPTY, |field| field.value.as_items())
    }
}

/// The values that the decoder thread has extracted from the properties of a message.
#[derive(Clone, Copy)]
pub struct ParsedProperties<'a> {
    pub metadata: &'a MessageMetadata,
    /// The concatenated text fields from [`TextField::MessageId`] on.
    pub text: &'a [u8],
    /// The end offset of each field in `text`.
    pub text_ends: &'a [u32; PROPERTY_TEXT_COUNT],
    /// The `x-death` entries and the encoded properties, or `None` if both are empty.
    pub extras: Option<(&'a [XDeathEntry], &'a [u8])>,
}

/// The route, the identifiers and the metadata of a message, and optionally its properties and a prefix of its body.
#[derive(Default)]
pub struct Message {
    pub metadata: MessageMetadata,
    /// The concatenated values of all [`TextField`]s.
    text: Vec<u8>,
    /// The end offset of each field in `text`.
    text_ends: [u32; TEXT_FIELD_COUNT],
    extras: Option<Box<MessageExtras>>,
}

/// The parts of a message that are usually empty. They are boxed to keep [`Message`] small.
#[derive(Default)]
struct MessageExtras {
    x_death_entries: Vec<XDeathEntry>,
    encoding: PropertyEncoding,
    properties: Vec<u8>,
    body: Vec<u8>,
}

impl MessageExtras {
    fn clear(&mut self) {
        self.x_death_entries.clear();
        self.properties.clear();
        self.body.clear();
    }

    fn is_empty(&self) -> bool {
        self.x_death_entries.is_empty() && self.properties.is_empty() && self.body.is_empty()
    }

    fn add_properties(&mut self, x_death_entries: &[XDeathEntry], encoding: PropertyEncoding, properties: &[u8]) {
        self.x_death_entries.extend_from_slice(x_death_entries);
        self.encoding = encoding;
        self.properties.extend_from_slice(properties);
    }

    fn get_heap_size(&self) -> usize {
        size_of::<Self>()
            + self.body.capacity()
            + self.properties.capacity()
            + self.x_death_entries.len() * X_DEATH_ENTRY_BYTES
    }
}

impl Message {
    /// Starts a new message that has only an exchange and a routing key.
    #[inline(always)]
    pub(super) fn reset(&mut self, [exchange, routing_key]: [&[u8]; 2]) {
        self.metadata = MessageMetadata::default();
        self.text.clear();
        for name in [exchange, routing_key] {
            // An empty name is common, and the test is cheaper than a call of `memcpy`.
            if !name.is_empty() {
                self.text.extend_from_slice(name);
            }
        }
        self.text_ends = [(exchange.len() + routing_key.len()) as u32; TEXT_FIELD_COUNT];
        self.text_ends[TextField::Exchange as usize] = exchange.len() as u32;
        if let Some(extras) = &mut self.extras {
            extras.clear();
        }
    }

    /// Adds `properties` to the message. This must be called at most once after [`Self::reset`].
    #[inline(always)]
    pub(super) fn set_properties(
        &mut self,
        properties: ParsedProperties<'_>,
        encoding: PropertyEncoding,
        options: &ModelOptions,
    ) {
        // These two flags come from the method that precedes the properties.
        let MessageMetadata { is_mandatory, is_redelivered, .. } = self.metadata;
        self.metadata = *properties.metadata;
        self.metadata.is_mandatory = is_mandatory;
        self.metadata.is_redelivered = is_redelivered;

        let route_length = self.text.len() as u32;
        for (end, relative_end) in self.text_ends[TextField::MessageId as usize..].iter_mut().zip(properties.text_ends)
        {
            *end = route_length + relative_end;
        }
        self.text.extend_from_slice(properties.text);

        if let Some((x_death_entries, encoded)) = properties.extras {
            let is_retained = options.retains_properties
                || self.metadata.has_extra_routing_keys
                || self.metadata.has_routable_headers;
            let retained = if is_retained { encoded } else { &[] };
            self.get_or_create_extras().add_properties(x_death_entries, encoding, retained);
        }
        if let Some(order_key) = &options.order_key
            && self.metadata.order_key.is_none()
        {
            self.metadata.order_key = self.compute_text_order_key(order_key).map(to_nonzero_digest);
        }
    }

    /// Digests the text field that `order_key` selects. Headers are handled by `MessageMetadata::read_header`.
    fn compute_text_order_key(&self, order_key: &OrderKey) -> Option<u64> {
        let routing_key = self.get_text(TextField::RoutingKey);
        let correlation_id = self.get_text(TextField::CorrelationId);
        match order_key {
            OrderKey::RoutingKey => Some(compute_digest(routing_key)),
            OrderKey::CorrelationId => (!correlation_id.is_empty()).then(|| compute_digest(correlation_id)),
            OrderKey::Header(name) => (name.as_bytes() == routing_key).then(|| compute_digest(name)),
        }
    }

    #[inline(never)]
    fn get_or_create_extras(&mut self) -> &mut MessageExtras {
        self.extras.get_or_insert_default()
    }

    /// Appends `chunk` to the stored body, which is truncated at `body_limit` bytes.
    #[inline]
    pub(super) fn append_body(&mut self, chunk: &[u8], body_limit: usize) {
        if body_limit > 0 {
            let body = &mut self.get_or_create_extras().body;
            let length = chunk.len().min(body_limit.saturating_sub(body.len()));
            body.extend_from_slice(&chunk[..length]);
        }
    }

    /// Returns the stored prefix of the body, which has at most [`ModelOptions::body_limit`] bytes.
    pub fn get_body(&self) -> &[u8] {
        self.extras.as_ref().map_or(&[], |extras| &extras.body)
    }

    /// Returns whether [`Self::get_body`] is the complete body.
    pub fn is_body_complete(&self) -> bool {
        self.get_body().len() as u64 + u64::from(self.metadata.body_framing_bytes) >= self.metadata.size_bytes
    }

    /// Returns the `x-death` entries, most recent first.
    #[inline]
    pub fn get_x_death_entries(&self) -> &[XDeathEntry] {
        self.extras.as_ref().map_or(&[], |extras| &extras.x_death_entries)
    }

    /// Returns the value of `field`, which is empty if the message does not have it.
    #[inline]
    pub fn get_text(&self, field: TextField) -> &[u8] {
        &self.text[self.get_text_start(field) as usize..self.text_ends[field as usize] as usize]
    }

    #[inline]
    pub fn has_text(&self, field: TextField) -> bool {
        self.text_ends[field as usize] > self.get_text_start(field)
    }

    #[inline]
    fn get_text_start(&self, field: TextField) -> u32 {
        (field as usize).checked_sub(1).map_or(0, |previous| self.text_ends[previous])
    }

    /// Copies `source` into the existing buffers of this message.
    #[inline]
    pub(super) fn copy_from(&mut self, source: &Self) {
        self.metadata = source.metadata;
        self.text_ends = source.text_ends;
        self.text.clear();
        self.text.extend_from_slice(&source.text);
        if let Some(extras) = &mut self.extras {
            extras.clear();
        }
        if let Some(source_extras) = source.extras.as_ref().filter(|extras| !extras.is_empty()) {
            let extras = self.get_or_create_extras();
            extras.add_properties(&source_extras.x_death_entries, source_extras.encoding, &source_extras.properties);
            extras.body.extend_from_slice(&source_extras.body);
        }
    }

    /// Loads the start of the text buffer into the CPU cache, before the message is reused.
    #[inline]
    pub(super) fn prefetch_text(&self) {
        if let Some(first_byte) = self.text.first() {
            cpu_cache::prefetch(first_byte);
        }
    }

    /// Returns the estimated number of bytes that the message has allocated.
    #[inline]
    pub(super) fn get_heap_size(&self) -> usize {
        self.text.capacity() + self.extras.as_deref().map_or(0, MessageExtras::get_heap_size)
    }

    /// Returns the properties in wire format. They are empty unless [`ModelOptions::retains_properties`] is set.
    pub fn get_encoded_properties(&self) -> EncodedProperties<'_> {
        self.extras.as_deref().map_or_else(EncodedProperties::default, |extras| EncodedProperties {
            encoding: extras.encoding,
            bytes: &extras.properties,
        })
    }

    /// Iterates over the retained properties.
    pub fn iter_properties(&self) -> impl Iterator<Item = Field<'_>> {
        self.get_encoded_properties().iter()
    }

    /// Returns the application headers among the retained properties.
    pub fn get_headers(&self) -> Items<'_> {
        self.get_encoded_properties().get_headers()
    }

    /// Iterates over the routing keys that headers such as `CC` and `BCC` add.
    pub(super) fn iter_extra_routing_keys(&self) -> impl Iterator<Item = &[u8]> {
        let tables = self.iter_properties().filter(|field| matches!(field.name, b"headers" | b"message-annotations"));
        let headers =
            tables.flat_map(|table| table.value.as_items()).filter(|header| is_routing_key_header(header.name));
        headers.flat_map(|header| header.value.as_items()).filter_map(|key| key.value.as_text())
    }

    /// Returns whether the broker can return the message although it routes it: if it is a direct reply, or delayed.
    pub(super) fn may_be_returned_and_routed(&self) -> bool {
        self.metadata.delay.is_some_and(|delay| delay.get() > 0)
            || (!self.has_text(TextField::Exchange)
                && self.get_text(TextField::RoutingKey).starts_with(DIRECT_REPLY_TO))
    }

    /// Returns whether the addresses of the message mark it as an RPC request or reply, which need not outlive the
    /// caller.
    pub fn is_rpc(&self) -> bool {
        let routing_key = self.get_text(TextField::RoutingKey);
        let is_to_reply_queue = routing_key.starts_with(DIRECT_REPLY_TO) || routing_key.starts_with(b"amq.gen-");
        is_to_reply_queue || self.get_text(TextField::ReplyTo) == DIRECT_REPLY_TO
    }
}
