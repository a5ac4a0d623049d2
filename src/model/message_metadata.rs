//! The fixed-size values that the model extracts from the properties and headers of a message.

use std::num::NonZeroU64;
use std::time::Duration;

use super::digest::{combine_digests, compute_digest, digest_bytes, to_nonzero_digest};
use crate::base::{Name, Nanos};
use crate::wire::{Field, Items, Value};

/// The maximum number of `x-death` entries that are read from one message.
const MAX_X_DEATH_ENTRIES: usize = 8;
/// A message without a priority has this one after a conversion between the protocol versions.
const DEFAULT_V10_PRIORITY: u8 = 4;

/// The value of `--order-key`. Messages with an equal key are expected to be processed in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OrderKey {
    RoutingKey,
    CorrelationId,
    /// The name of a header. A message without that header has the key if its routing key equals the name.
    Header(String),
}

/// One entry of the `x-death` header, in which RabbitMQ records that it dead-lettered a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct XDeathEntry {
    /// The queue that dead-lettered the message.
    pub queue: Name,
    pub reason: Name,
    /// The number of times that `queue` dead-lettered the message for `reason`.
    pub count: u64,
    /// The exchange through which the message had reached `queue`.
    pub exchange: Name,
    /// The first routing key with which the message had reached `queue`.
    pub routing_key: Name,
    /// The original `expiration` property, which the broker removes when it dead-letters a message.
    pub expiration: Option<Duration>,
}

impl XDeathEntry {
    fn from_value(value: Value<'_>) -> Self {
        let fields = value.as_items();
        let get_name = |key| Name::from(fields.get_text(key).unwrap_or_default());
        let routing_key = fields.get("routing-keys").and_then(|keys| keys.as_items().next()?.value.as_text());
        Self {
            queue: get_name("queue"),
            reason: get_name("reason"),
            count: fields.get("count").and_then(Value::as_integer).map_or(1, i64::unsigned_abs),
            exchange: get_name("exchange"),
            routing_key: routing_key.unwrap_or_default().into(),
            expiration: fields.get_text("original-expiration").and_then(parse_millis),
        }
    }

    /// Returns whether the message was dead-lettered because its time to live expired.
    pub fn is_expiry(&self) -> bool {
        *self.reason == *b"expired"
    }
}

/// The sizes, digests and flags of a message. Its strings are stored in `Message`.
#[derive(Clone, Copy, Default)]
pub struct MessageMetadata {
    /// The size of the body.
    pub size_bytes: u64,
    /// The part of `size_bytes` that is the encoding of an AMQP 1.0 value, and is not stored with the body.
    pub body_framing_bytes: u8,
    /// The digest of the body's size, prefix and suffix, or `None` if some of those bytes were not captured.
    pub affix_digest: Option<NonZeroU64>,
    /// The digest of the complete body, or `None` if any of its bytes were not captured.
    pub body_digest: Option<NonZeroU64>,
    /// An order-independent digest of the priority and of the headers that the broker forwards unchanged.
    pub headers_digest: u64,
    /// An order-independent digest of `CC`, `BCC` and the `x-` headers, which a broker can add or remove.
    pub extensions_digest: u64,
    /// The digest of the value that [`OrderKey`] selects.
    pub order_key: Option<NonZeroU64>,
    /// This is `None` if the properties are not in the capture.
    pub is_persistent: Option<bool>,
    pub is_mandatory: bool,
    /// Whether the headers are retained because an exchange may route by them. This is set for every AMQP 0-9-1
    /// publish to an exchange other than the default one.
    pub has_routable_headers: bool,
    /// Whether a header such as `CC` or `BCC` adds routing keys.
    pub has_extra_routing_keys: bool,
    /// Whether RabbitMQ would refuse the message: `user_id` differs from the login, or `expiration` is not a number.
    pub has_invalid_properties: bool,
    pub is_redelivered: bool,
    /// Whether the message was read from a stream, which retains it after its ack.
    pub is_from_stream: bool,
    /// Whether a header shows that federation or a shovel has brought the message from another broker.
    pub is_forwarded: bool,
    /// Whether the message is a Celery task with an `eta`. The worker leaves it unacked until that time.
    pub is_scheduled: bool,
    pub expiration: Option<Nanos>,
    /// The delay that `x-delay` requests from a delayed-message exchange.
    pub delay: Option<Nanos>,
}

impl MessageMetadata {
    /// Updates the metadata from one application header or annotation. `x-death` is appended to `x_death_entries`.
    #[inline(always)]
    pub(super) fn read_header(
        &mut self,
        header: Field<'_>,
        order_key: Option<&OrderKey>,
        x_death_entries: &mut Vec<XDeathEntry>,
    ) {
        let Field { name, value, .. } = header;
        if matches!(name, b"x-death" | b"x-opt-deaths") {
            return read_x_death_entries(value.as_items(), x_death_entries);
        }
        let value_digest = value.as_text().map_or_else(|| digest_value(header), digest_bytes);
        if matches!(order_key, Some(OrderKey::Header(key)) if key.as_bytes() == name) {
            self.order_key = Some(to_nonzero_digest(value_digest));
        }
        match name {
            // The delayed-message plugin negates the value on delivery.
            b"x-delay" => {
                self.delay = value.as_integer().map(|millis| Duration::from_millis(millis.unsigned_abs()).into());
            }
            b"x-stream-offset" => self.is_from_stream = true,
            b"x-received-from" | b"x-shovelled" => self.is_forwarded = true,
            b"eta" => self.is_scheduled = value.as_text().is_some(),
            // These can differ between the publish and the delivery of one message.
            b"timestamp_in_ms" | b"x-exchange" | b"x-routing-key" => {}
            _ if is_routing_key_header(name) => {
                self.has_extra_routing_keys = true;
                self.extensions_digest ^= combine_digests(digest_bytes(name), value_digest);
            }
            [b'x', b'-', ..] => self.extensions_digest ^= combine_digests(digest_bytes(name), value_digest),
            _ => self.headers_digest ^= combine_digests(digest_bytes(name), value_digest),
        }
    }
}

/// Returns whether the header or annotation `name` lists further routing keys.
#[inline]
pub(super) fn is_routing_key_header(name: &[u8]) -> bool {
    matches!(name, b"CC" | b"BCC" | b"x-cc")
}

/// Digests a `priority` property for `MessageMetadata::headers_digest`. Messages with different priorities overtake
/// each other, so they are not identical.
#[inline]
pub(super) fn digest_priority(priority: u8) -> u64 {
    if priority == DEFAULT_V10_PRIORITY { 0 } else { compute_digest(priority) }
}

/// Digests the value of `field` independently of its encoding, which the broker can change.
fn digest_value(field: Field<'_>) -> u64 {
    match field.value {
        Value::Text(text) | Value::Bytes(text) => digest_bytes(text),
        Value::Bool(flag) => compute_digest(flag),
        Value::Float(number) => compute_digest(f64::from(number).to_bits()),
        Value::Double(number) => compute_digest(number.to_bits()),
        // The broker can reorder a nested table when it encodes it again.
        Value::Map(entries) => (entries.iter_unredacted())
            .fold(0, |digest, entry| digest ^ combine_digests(digest_bytes(entry.name), digest_value(entry))),
        Value::List(items) => items.fold(0, |digest, item| combine_digests(digest, digest_value(item))),
        Value::Null => 0,
        other => other.as_integer().map_or_else(|| digest_bytes(field.raw), compute_digest),
    }
}

/// Parses `text` as a decimal number of milliseconds, which is the format of the `expiration` property.
pub(super) fn parse_millis(text: &[u8]) -> Option<Duration> {
    std::str::from_utf8(text).ok()?.parse().ok().map(Duration::from_millis)
}

#[cold]
fn read_x_death_entries(items: Items<'_>, entries: &mut Vec<XDeathEntry>) {
    entries.extend(items.take(MAX_X_DEATH_ENTRIES).map(|item| XDeathEntry::from_value(item.value)));
}
