//! Normalizes the AMQP 0-9-1 frames that carry or settle a message into batch entries.

use super::batch::InputBatch;
use super::entry::{ControlPayload, Entry, StreamEntry};
use crate::base::Side;
use crate::model::fingerprint::set_body_digests;
use crate::model::message_metadata::{MessageMetadata, digest_priority, parse_millis};
use crate::model::options::ModelOptions;
use crate::model::settlement::{SettlementMethod, SettlementOutcome};
use crate::wire::v091::{self, ContentHeader, FRAME_MIN_SIZE, FRAME_OVERHEAD, Method};
use crate::wire::{Body, Frame, Items};

/// The value of the `delivery-mode` property of a persistent message.
const DELIVERY_MODE_PERSISTENT: u8 = 2;

/// Writes the entry for a method frame. Only publishes, deliveries and acknowledgements have entries of their own.
#[inline(always)]
pub fn write_method(batch: &mut InputBatch, frame: &Frame<'_>, method: &Method<'_>) {
    let channel = frame.channel;
    let acknowledge =
        |method, tag, multiple, outcome| StreamEntry::Acknowledge { channel, method, tag, multiple, outcome };
    let get_outcome = |requeue| if requeue { SettlementOutcome::Requeued } else { SettlementOutcome::Rejected };
    match *method {
        // Channel 0 cannot carry messages, so such a method must not create a channel.
        _ if channel == 0 => write_control_method(batch, frame, method),
        Method::BasicPublish { exchange, routing_key, mandatory, .. } => {
            let route = batch.arena.store_short_strings([exchange, routing_key]);
            batch.push_stream_entry(StreamEntry::Publish { channel, route, is_mandatory: mandatory, content: None });
        }
        Method::BasicDeliver {
            consumer_tag,
            delivery_tag: tag,
            redelivered: is_redelivered,
            exchange,
            routing_key,
        } => {
            let names = batch.arena.store_short_strings([consumer_tag, exchange, routing_key]);
            batch.push_stream_entry(StreamEntry::Deliver { channel, names, tag, is_redelivered, content: None });
        }
        Method::BasicAck { delivery_tag, multiple } => {
            batch.push_stream_entry(acknowledge(
                SettlementMethod::Ack,
                delivery_tag,
                multiple,
                SettlementOutcome::Acked,
            ));
        }
        Method::BasicNack { delivery_tag, multiple, requeue } => {
            batch.push_stream_entry(acknowledge(SettlementMethod::Nack, delivery_tag, multiple, get_outcome(requeue)));
        }
        Method::BasicReject { delivery_tag, requeue } => {
            batch.push_stream_entry(acknowledge(SettlementMethod::Reject, delivery_tag, false, get_outcome(requeue)));
        }
        _ => write_control_method(batch, frame, method),
    }
}

#[inline(always)]
fn write_control_method(batch: &mut InputBatch, frame: &Frame<'_>, method: &Method<'_>) {
    let payload = batch.arena.store_bytes(frame.payload);
    batch.push_control_frame(frame, ControlPayload::Method(method.get_id(), payload));
}

#[inline(always)]
pub fn write_header(batch: &mut InputBatch, options: &ModelOptions, frame: &Frame<'_>, header: &ContentHeader<'_>) {
    let expiration = header.expiration.and_then(parse_millis).map(Into::into);
    let has_routable_headers = may_be_publish_to_exchange(batch, frame);
    let metadata = MessageMetadata {
        has_routable_headers,
        size_bytes: header.body_size,
        is_persistent: Some(header.delivery_mode == Some(DELIVERY_MODE_PERSISTENT)),
        headers_digest: header.priority.map_or(0, digest_priority),
        expiration,
        has_invalid_properties: header.expiration.is_some() && expiration.is_none(),
        ..MessageMetadata::default()
    };
    let texts =
        [header.message_id, header.correlation_id, header.reply_to, header.content_type, header.content_encoding]
            .map(Option::unwrap_or_default);
    let headers = v091::iter_unredacted_entries(header.headers.unwrap_or(Items::EMPTY));
    let is_retained = options.retains_properties
        || may_exceed_frame_max(frame.size)
        || (has_routable_headers && header.headers.is_some_and(|headers| !headers.is_empty()));
    let properties =
        batch.store_properties(metadata, texts, headers, options.order_key.as_ref(), frame.payload, is_retained);
    let user_id = header.user_id.map(|user_id| batch.arena.store_bytes(user_id));
    batch.push_stream_entry(StreamEntry::Header {
        channel: frame.channel,
        payload_size: frame.size,
        properties,
        user_id,
    });
}

/// Returns `false` if the content header `frame` is known not to belong to a publish to a named exchange.
#[inline]
fn may_be_publish_to_exchange(batch: &InputBatch, frame: &Frame<'_>) -> bool {
    match batch.entries.last() {
        Some(&Entry::Stream(StreamEntry::Publish { channel, route, .. })) if channel == frame.channel => {
            !batch.arena.get_short_strings(route)[0].is_empty()
        }
        _ => frame.sender == Side::Client,
    }
}

#[inline(always)]
pub fn write_body(batch: &mut InputBatch, options: &ModelOptions, sender: Side, channel: u16, body: &Body<'_>) {
    if options.body_limit > 0 || try_compact_message(batch, sender, channel, body).is_none() {
        let body = batch.arena.store_body(body, options.body_limit);
        batch.push_stream_entry(StreamEntry::Body { channel, body });
    }
}

/// Merges `body` and the preceding header entry into the entry of their method, so that the message takes one entry.
///
/// Returns `None` and changes nothing unless the three frames are consecutive, `body` is the whole body, and the header
/// has neither a `user_id` nor a size that the model must check against the connection.
#[inline(always)]
fn try_compact_message(batch: &mut InputBatch, sender: Side, channel: u16, body: &Body<'_>) -> Option<()> {
    let &Entry::Stream(StreamEntry::Header { channel: header_channel, payload_size, properties, user_id: None }) =
        batch.entries.last()?
    else {
        return None;
    };
    let ([.., Entry::Stream(method_entry), _], metadata) = batch.split_entries_and_metadata(properties) else {
        return None;
    };
    let (method_channel, content) = match (method_entry, sender) {
        (StreamEntry::Publish { channel, content, .. }, Side::Client)
        | (StreamEntry::Deliver { channel, content, .. }, Side::Broker) => (*channel, content),
        _ => return None,
    };
    let is_same_message = method_channel == channel && header_channel == channel && content.is_none();
    let is_complete_body = body.size > 0 && metadata.size_bytes == u64::from(body.size);
    if !is_same_message || !is_complete_body || may_exceed_frame_max(payload_size) {
        return None;
    }
    set_body_digests(metadata, body);
    *content = Some(properties);
    batch.entries.pop();
    Some(())
}

/// Returns whether a header frame with `payload_size` exceeds the smallest `frame_max` that can be negotiated. The
/// finding for an oversized header names its largest entry, so such a header must be retained.
#[inline]
fn may_exceed_frame_max(payload_size: u32) -> bool {
    payload_size as usize + FRAME_OVERHEAD > FRAME_MIN_SIZE as usize
}
