//! Normalizes AMQP 1.0 transfers, dispositions and messages into batch entries.

use std::borrow::Cow;
use std::time::Duration;

use super::batch::InputBatch;
use super::entry::{ControlPayload, DispositionOutcome, StreamEntry};
use super::transferred_message::{StoredTransferredMessage, TransferMetadata};
use crate::base::Name;
use crate::model::address::Address;
use crate::model::fingerprint::set_body_digests;
use crate::model::message_metadata::{MessageMetadata, digest_priority};
use crate::model::options::ModelOptions;
use crate::wire::v10::{self, BodyKind, DeliveryState, Disposition, Outcome, Performative, Role, Sections, Transfer};
use crate::wire::{Arena, ByteRange, Frame, Value, redact_reply_text};

/// Writes the entry for a performative. Only `transfer` and `disposition` have entries of their own.
#[inline(always)]
pub fn write_performative(batch: &mut InputBatch, frame: &Frame<'_>, performative: &Performative<'_>) {
    let channel = frame.channel;
    match *performative {
        Performative::Transfer(Transfer { handle, delivery_id, more, aborted, .. }) => {
            batch.push_stream_entry(StreamEntry::Transfer { channel, handle, delivery_id, is_last: aborted || !more });
        }
        Performative::Disposition(ref disposition) => {
            let first = disposition.first;
            let last = disposition.last.unwrap_or(first);
            let outcome = normalize_outcome(&mut batch.arena, disposition);
            batch.push_stream_entry(StreamEntry::Disposition { channel, first, last, outcome });
        }
        _ => {
            let payload = batch.arena.store_bytes(frame.payload);
            batch.push_control_frame(frame, ControlPayload::Performative(payload));
        }
    }
}

/// Returns the outcome of `disposition`, storing the text of its error in `arena`.
///
/// Returns `None` if it ends no delivery: if it comes from the link's sender, or is unsettled and has no outcome.
#[inline(always)]
fn normalize_outcome(arena: &mut Arena, disposition: &Disposition<'_>) -> Option<DispositionOutcome<ByteRange>> {
    if disposition.role == Role::Sender {
        return None;
    }
    match disposition.state.and_then(DeliveryState::get_outcome) {
        None if !disposition.settled => None,
        Some(Outcome::Released(_)) => Some(DispositionOutcome::Released { is_undeliverable: false }),
        Some(Outcome::Modified(modified)) => {
            Some(DispositionOutcome::Released { is_undeliverable: modified.undeliverable_here })
        }
        Some(Outcome::Rejected(rejected)) => {
            let error_text = rejected.error.map(format_error).unwrap_or_default();
            Some(DispositionOutcome::Rejected(arena.store_bytes(error_text.trim_end().as_bytes())))
        }
        _ => Some(DispositionOutcome::Accepted),
    }
}

/// Formats `error` as a suffix for the word "rejected".
#[cold]
fn format_error(error: v10::Error<'_>) -> String {
    let description = error.description.map(|text| Name::from(&*redact_reply_text(text.0))).unwrap_or_default();
    format!(": {} {description}", Name::from(error.condition))
}

/// Writes the entry for a complete message.
///
/// Its properties are mapped as RabbitMQ converts them to AMQP 0-9-1, so that a message is recognized when it is
/// published in one protocol version and delivered in the other.
#[inline(never)]
pub fn write_message(batch: &mut InputBatch, options: &ModelOptions, message: &v10::Message<'_>) {
    let Sections { header, properties, .. } = &message.sections;
    let body_prefix = message.get_readable_head();
    let mut metadata = MessageMetadata {
        size_bytes: message.body.size.into(),
        body_framing_bytes: (message.body.prefix.len() - body_prefix.len()) as u8,
        headers_digest: digest_priority(header.priority),
        is_persistent: message.is_complete.then_some(header.durable),
        expiration: header.ttl.map(|ttl| Duration::from_millis(ttl.into()).into()),
        ..MessageMetadata::default()
    };
    if message.is_complete {
        set_body_digests(&mut metadata, &message.body);
    }
    let message_id = format_id(properties.message_id);
    let correlation_id = format_id(properties.correlation_id);
    let reply_to = properties.reply_to.and_then(|address| Address::parse(address).routing_key);
    let texts = [
        &*message_id,
        &*correlation_id,
        reply_to.as_deref().unwrap_or_default(),
        properties.content_type.unwrap_or_default(),
        properties.content_encoding.unwrap_or_default(),
    ];

    // The route is picked out while the annotations are digested, so that they are decoded only once.
    let mut exchange = None;
    let mut routing_key = None;
    let annotations = v10::iter_unredacted_entries(message.sections.message_annotations).inspect(|annotation| {
        match annotation.name {
            b"x-exchange" => exchange = annotation.value.as_text(),
            b"x-routing-key" => routing_key = annotation.value.as_text(),
            _ => {}
        }
    });
    let headers = v10::iter_unredacted_entries(message.sections.application_properties).chain(annotations);
    let encoded = message.sections.encoded;
    let properties_id = batch.store_properties(
        metadata,
        texts,
        headers,
        options.order_key.as_ref(),
        encoded,
        options.retains_properties,
    );

    let may_be_management = properties.subject.is_some() && message.body_kind == BodyKind::Value;
    let mut store_bytes = |bytes: &[u8]| batch.arena.store_bytes(bytes);
    let stored = StoredTransferredMessage {
        transfer: TransferMetadata {
            channel: message.channel,
            handle: message.handle,
            delivery_id: message.delivery_id,
            first_frame: message.first_frame,
            is_settled: message.is_settled,
            is_secret: message.is_secret,
            is_first_acquirer: header.first_acquirer,
            has_failed_before: header.delivery_count > 0,
        },
        to: properties.to.map(&mut store_bytes),
        subject: properties.subject.map(&mut store_bytes),
        annotated_route: exchange.zip(routing_key).map(|(exchange, key)| [store_bytes(exchange), store_bytes(key)]),
        properties: properties_id,
        body_prefix: store_bytes(&body_prefix[..body_prefix.len().min(options.body_limit)]),
        encoded_value: store_bytes(if may_be_management { message.body.prefix } else { &[] }),
    };
    batch.push_transferred_message(stored);
}

/// Returns a message id or correlation id as the text that it becomes in AMQP 0-9-1.
#[inline(always)]
fn format_id(id: Option<Value<'_>>) -> Cow<'_, [u8]> {
    match id {
        None | Some(Value::Null) => Cow::Borrowed(&[]),
        Some(Value::Text(text) | Value::Bytes(text)) => text.into(),
        Some(uuid @ Value::Uuid(_)) => format!("urn:uuid:{uuid}").into_bytes().into(),
        Some(other) => other.to_string().into_bytes().into(),
    }
}
