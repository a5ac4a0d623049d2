//! Records how each client publishes to each exchange and routing key.
//!
//! Normalizing names is too slow to do for every message. A publish is therefore reduced to a signature, a hash of
//! everything that its record depends on, and only the first publish with each signature is normalized.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::HashMap;

use super::context::EventContext;
use super::record_table::RecordTable;
use crate::model::{ChannelMode, Connection, Message, TextField};
use crate::snapshot::format::{ConfirmMode, DEFAULT_EXCHANGE, DeliveryMode, PublishRecord, Snapshot};
use crate::snapshot::names::NameNormalizer;

/// The capacity of each cache. A full cache is cleared, which costs time but does not change the result.
const MAX_CACHE_ENTRIES: usize = 1 << 16;

/// The normalized names that identify a [`PublishRecord`].
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PublishKey {
    client: String,
    exchange: String,
    routing_key: String,
}

/// Accumulates the [`PublishRecord`]s of all clients.
#[derive(Default)]
pub struct PublishRecorder {
    records: RecordTable<PublishKey, PublishRecord>,
    hash_builder: foldhash::quality::RandomState,
    /// The hash of each normalized routing key, by the hash of the original key.
    routing_key_cache: HashMap<u64, u64>,
    /// The index in `records` for each signature, or `None` if publishes with that signature are not recorded.
    signature_cache: HashMap<u64, Option<usize>>,
}

impl PublishRecorder {
    pub fn count_records(&self) -> usize {
        self.records.len()
    }

    /// Records the publish of `message`. With a known signature, this costs two hashes and two lookups.
    pub fn record_publish(
        &mut self,
        context: &mut EventContext<'_>,
        message: &Message,
        confirm_mode: Option<ConfirmMode>,
    ) {
        let signature = self.compute_signature(context, message, confirm_mode);
        let record_index = match self.signature_cache.get(&signature) {
            Some(&record_index) => record_index,
            None => {
                let record_index = self.record_settings(context, message, confirm_mode);
                clear_if_full(&mut self.signature_cache);
                self.signature_cache.insert(signature, record_index);
                record_index
            }
        };
        if let Some(record_index) = record_index {
            *self.records[record_index].messages.get_or_insert(0) += 1;
        }
    }

    pub fn add_to_snapshot(self, snapshot: &mut Snapshot) {
        for (key, record) in self.records.into_entries() {
            let client = snapshot.clients.entry(key.client).or_default();
            client.publishes.entry(key.exchange).or_default().insert(key.routing_key, record);
        }
    }

    /// Hashes every input of [`Self::record_settings`], with the routing key in its normalized form.
    fn compute_signature(
        &mut self,
        context: &mut EventContext<'_>,
        message: &Message,
        confirm_mode: Option<ConfirmMode>,
    ) -> u64 {
        let exchange = message.get_text(TextField::Exchange);
        let routing_key = message.get_text(TextField::RoutingKey);
        // A routing key is normalized differently for the default exchange, so that is part of the cache key.
        let cache_key = self.hash_builder.hash_one((exchange.is_empty(), routing_key));
        clear_if_full(&mut self.routing_key_cache);
        let routing_key_hash = *self.routing_key_cache.entry(cache_key).or_insert_with(|| {
            context.normalizer.hash_routing_key(exchange, routing_key, self.hash_builder.build_hasher())
        });

        let mut hasher = self.hash_builder.build_hasher();
        (context.connection.sequential_id, exchange, routing_key_hash).hash(&mut hasher);
        (confirm_mode, message.metadata.is_persistent, message.metadata.is_mandatory).hash(&mut hasher);
        message.get_text(TextField::ContentType).hash(&mut hasher);
        visit_field_names(message, |name| name.hash(&mut hasher));
        hasher.finish()
    }

    /// Adds the settings of `message` to its record and returns the index of that record. Returns `None` if the
    /// message is excluded from the snapshot.
    #[cold]
    fn record_settings(
        &mut self,
        context: &mut EventContext<'_>,
        message: &Message,
        confirm_mode: Option<ConfirmMode>,
    ) -> Option<usize> {
        let exchange = message.get_text(TextField::Exchange);
        let routing_key = message.get_text(TextField::RoutingKey);
        if !is_recorded_route(context, exchange, routing_key) {
            return None;
        }
        let stored_exchange = if exchange.is_empty() { DEFAULT_EXCHANGE.as_bytes() } else { exchange };
        let record_index = self.records.get_or_insert_index(PublishKey {
            client: context.normalize_client_name(),
            exchange: context.normalize_qualified_name(stored_exchange),
            routing_key: context.normalizer.normalize_routing_key(exchange, routing_key),
        });

        let normalizer = &mut *context.normalizer;
        let record = &mut self.records[record_index];
        record.confirm_mode.extend(confirm_mode);
        record.mandatory.insert(message.metadata.is_mandatory);
        // Persistence is unknown if the capture lacks the properties, and then so is the content type.
        if let Some(is_persistent) = message.metadata.is_persistent {
            let delivery_mode = if is_persistent { DeliveryMode::Persistent } else { DeliveryMode::Transient };
            record.delivery_mode.insert(delivery_mode);
            record.content_type.insert(normalize_content_type(normalizer, message.get_text(TextField::ContentType)));
        }
        visit_field_names(message, |field_name| {
            match field_name {
                FieldName::Header(name) => record.headers.insert(normalizer.normalize_name(name)),
                FieldName::Property(name) => record.properties.insert(normalizer.normalize_literal(name)),
            };
        });
        Some(record_index)
    }
}

/// Returns how a publish on a channel in `channel_mode` is confirmed, or `None` if the capture does not show it.
///
/// AMQP 1.0 chooses for each transfer: one that is sent settled has no confirm number and is never confirmed.
pub fn get_confirm_mode(
    connection: &Connection,
    channel_mode: ChannelMode,
    has_confirm_number: bool,
) -> Option<ConfirmMode> {
    match channel_mode {
        ChannelMode::Transactions => Some(ConfirmMode::Transactions),
        _ if connection.is_v10() && !has_confirm_number => Some(ConfirmMode::None),
        ChannelMode::Confirms => Some(ConfirmMode::Confirms),
        ChannelMode::Plain => Some(ConfirmMode::None),
        ChannelMode::Unknown => None,
    }
}

/// Returns whether publishes to `exchange` with `routing_key` are deterministic and match the filter.
fn is_recorded_route(context: &EventContext<'_>, exchange: &[u8], routing_key: &[u8]) -> bool {
    // Celery publishes worker heartbeats on a timer, so their presence depends on the duration of the run.
    if exchange == b"celeryev" && routing_key == b"worker.heartbeat" {
        return false;
    }
    let topology = &context.model.topology;
    let queue_id =
        if exchange.is_empty() { topology.find_queue(context.connection.vhost_key, routing_key) } else { None };
    context.is_route_selected(topology.get_queue(queue_id), Some(&exchange.into()))
}

fn clear_if_full<V>(cache: &mut HashMap<u64, V>) {
    if cache.len() >= MAX_CACHE_ENTRIES {
        cache.clear();
    }
}

/// Keeps the media type of `content_type` and normalizes its parameters, which can be generated, as a multipart
/// boundary is.
fn normalize_content_type(normalizer: &mut NameNormalizer, content_type: &[u8]) -> String {
    if content_type.is_empty() {
        return "none".into();
    }
    let parameters_offset = memchr::memchr(b';', content_type).unwrap_or(content_type.len());
    let (media_type, parameters) = content_type.split_at(parameters_offset);
    normalizer.normalize_literal(media_type) + &normalizer.normalize_name(parameters)
}

/// The name of an application header or a property of a message.
#[derive(Hash)]
enum FieldName<'a> {
    Header(&'a [u8]),
    Property(&'a [u8]),
}

/// Calls `visit` for each name that belongs in the `headers` or `properties` of the record of `message`.
fn visit_field_names<'a>(message: &'a Message, mut visit: impl FnMut(FieldName<'a>)) {
    for property in message.iter_properties() {
        match property.name {
            b"headers" => {
                for header in property.value.as_items().iter_unredacted() {
                    if !is_broker_header(header.name) {
                        visit(FieldName::Header(header.name));
                    }
                }
            }
            // These properties are recorded by value, under keys of their own.
            b"content_type" | b"delivery_mode" | b"durable" => {}
            name => visit(FieldName::Property(name)),
        }
    }
}

/// Returns whether the broker adds the header `name` to deliveries. A client that republishes a delivery copies such
/// headers, so their presence depends on the history of that delivery.
fn is_broker_header(name: &[u8]) -> bool {
    matches!(name, b"x-death" | b"x-delivery-count" | b"x-acquired-count")
        || name.starts_with(b"x-first-death-")
        || name.starts_with(b"x-last-death-")
}
