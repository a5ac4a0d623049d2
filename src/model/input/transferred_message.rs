//! A complete AMQP 1.0 message, in the form in which a batch stores it and in which the model reads it.

use super::entry::PropertiesId;
use crate::base::PacketRef;
use crate::model::message::ParsedProperties;
use crate::wire::ByteRange;

/// The properties of an AMQP 1.0 delivery that have no equivalent in an AMQP 0-9-1 content header.
#[derive(Clone, Copy)]
pub struct TransferMetadata {
    pub channel: u16,
    pub handle: u32,
    pub delivery_id: Option<u32>,
    /// The packet of the delivery's first `transfer`.
    pub first_frame: PacketRef,
    /// Whether the sender has settled the delivery, so that no `disposition` follows.
    pub is_settled: bool,
    /// Whether the message carries a credential, such as a token.
    pub is_secret: bool,
    pub is_first_acquirer: bool,
    /// Whether the `delivery-count` of the message header is above zero.
    pub has_failed_before: bool,
}

/// A message that borrows its bytes from a batch.
pub struct TransferredMessage<'a> {
    pub transfer: &'a TransferMetadata,
    pub to: Option<&'a [u8]>,
    pub subject: Option<&'a [u8]>,
    /// The exchange and the routing key in the annotations that RabbitMQ adds to a delivery.
    pub annotated_route: Option<[&'a [u8]; 2]>,
    pub properties: ParsedProperties<'a>,
    /// The start of the body without its type encoding, up to `ModelOptions::body_limit` bytes.
    pub body_prefix: &'a [u8],
    /// The start of an encoded `amqp-value` body, if the message has a subject and may thus be a management request.
    pub encoded_value: &'a [u8],
}

/// The stored form of a [`TransferredMessage`], which documents the fields.
pub(super) struct StoredTransferredMessage {
    pub transfer: TransferMetadata,
    pub to: Option<ByteRange>,
    pub subject: Option<ByteRange>,
    pub annotated_route: Option<[ByteRange; 2]>,
    pub properties: PropertiesId,
    pub body_prefix: ByteRange,
    pub encoded_value: ByteRange,
}
