//! A message (AMQP 1.0 §3.2): its decoded non-body sections, and the prefix and suffix of its body.

use super::composites::{Composite, Discharge, Header, Properties, StandardDecoder};
use super::encoding::{Encoded, ValueLayout, is_bytes_code};
use super::fields::Decode;
use super::format_code::NULL;
use super::section::Section;
use crate::base::PacketRef;
use crate::wire::body::Body;
use crate::wire::error::DecodeError;
use crate::wire::value::{Field, Items, Value};

/// The type of a message's body sections, which determines the bytes that count as its body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BodyKind {
    /// The message has no body section, or none was captured.
    #[default]
    Absent,
    /// The body is the content of the `data` sections, without their constructors and sizes.
    Data,
    /// The body is the encoded `amqp-sequence` sections, which is what RabbitMQ delivers to an AMQP 0-9-1 consumer.
    Sequence,
    /// The body is the encoded `amqp-value` section, which is what RabbitMQ delivers to an AMQP 0-9-1 consumer.
    Value,
}

/// The message of a delivery whose last transfer frame has arrived. An aborted delivery has no message.
pub type Message<'a> = GenericMessage<Sections<'a>, Body<'a>>;

/// A message whose sections and body are either borrowed, as in [`Message`], or handles to stored copies.
#[derive(Clone, Copy, Debug)]
pub struct GenericMessage<SectionsType, BodyType> {
    pub channel: u16,
    pub handle: u32,
    /// Only the first transfer frame must carry the id (§2.7.5), so it may be unknown if that frame was not captured.
    pub delivery_id: Option<u32>,
    /// Whether any of the transfer frames settled the delivery.
    pub is_settled: bool,
    /// The packet of the first transfer frame.
    pub first_frame: PacketRef,
    pub sections: SectionsType,
    pub body_kind: BodyKind,
    pub body: BodyType,
    /// Whether the body is an authentication token. Its size is then known, but its prefix and suffix are empty.
    pub is_secret: bool,
    /// Whether all sections were decoded. If not, the body is empty and other sections may be missing.
    pub is_complete: bool,
}

impl<SectionsType, BodyType> GenericMessage<SectionsType, BodyType> {
    /// Returns the same message with another representation of its `sections` and `body`.
    #[inline]
    pub fn with_content<S, B>(&self, sections: S, body: B) -> GenericMessage<S, B> {
        GenericMessage {
            channel: self.channel,
            handle: self.handle,
            delivery_id: self.delivery_id,
            is_settled: self.is_settled,
            first_frame: self.first_frame,
            sections,
            body_kind: self.body_kind,
            body,
            is_secret: self.is_secret,
            is_complete: self.is_complete,
        }
    }
}

impl<'a> Message<'a> {
    /// Returns the body's prefix for display. A string or binary in an `amqp-value` loses its constructor and size.
    pub fn get_readable_head(&self) -> &'a [u8] {
        let prefix = self.body.prefix;
        match ValueLayout::parse(prefix) {
            Ok(layout) if self.body_kind == BodyKind::Value && is_bytes_code(layout.code) => {
                &prefix[layout.prefix_length..]
            }
            _ => prefix,
        }
    }

    /// Decodes the `amqp-value` or the first `amqp-sequence`, if the body's prefix contains all of it.
    pub fn decode_value(&self) -> Option<Value<'a>> {
        self.decode_body()
    }

    /// Decodes the body as a request to commit or roll back a transaction (§4.5.3).
    pub fn decode_discharge(&self) -> Option<Discharge<'a>> {
        self.decode_body()
    }

    fn decode_body<T: Decode<'a>>(&self) -> Option<T> {
        if self.body_kind == BodyKind::Data {
            return None;
        }
        let mut prefix = self.body.prefix;
        let (_, content) = Encoded::read_described(&mut prefix).ok()?;
        T::decode(content).ok()
    }
}

/// Decodes the content of `body`, if it is exactly one `amqp-value` or `amqp-sequence` section.
pub fn parse_body_value(mut body: &[u8]) -> Option<Value<'_>> {
    let (descriptor, content) = Encoded::read_described(&mut body).ok()?;
    match Section::from_descriptor(descriptor) {
        Ok(Section::Value | Section::Sequence) if body.is_empty() => Value::decode(content).ok(),
        _ => None,
    }
}

/// The non-body sections of a message. An absent section is empty or has its default values.
#[derive(Clone, Copy, Debug)]
pub struct Sections<'a> {
    pub header: Header,
    pub message_annotations: Items<'a>,
    pub properties: Properties<'a>,
    pub application_properties: Items<'a>,
    /// All non-body sections, validated but not redacted. Display them through [`Self::iter_fields`].
    pub encoded: &'a [u8],
}

impl<'a> Sections<'a> {
    /// Iterates over the sections in [`Self::encoded`], each as a field with the name of its type.
    pub fn iter_fields(encoded: &'a [u8]) -> Items<'a> {
        StandardDecoder::iter_described_values(encoded)
    }

    #[inline(always)]
    pub(in crate::wire) fn parse(encoded: &'a [u8]) -> Result<Self, DecodeError> {
        let mut contents = [Encoded::NULL; Section::NAMES.len()];
        let mut remaining = encoded;
        while !remaining.is_empty() {
            let (descriptor, content) = Encoded::read_described(&mut remaining)?;
            let slot = &mut contents[Section::from_descriptor(descriptor)?.get_index()];
            // Only one section of each type is validated, so a duplicate must not reach `iter_fields`.
            if slot.code != NULL {
                return Err(DecodeError::UnknownDescriptor);
            }
            *slot = content;
        }
        let get_content = |section: Section| contents[section.get_index()];
        let get_list = |section: Section| match get_content(section) {
            Encoded { code: NULL, .. } => Ok(&[][..]),
            content => content.as_list(),
        };
        // The delivery annotations and the footer are only validated, because display and redaction traverse them.
        let header = Header::from_list(get_list(Section::Header)?)?;
        Items::decode(get_content(Section::DeliveryAnnotations))?;
        let message_annotations = Items::decode(get_content(Section::MessageAnnotations))?;
        let properties = Properties::from_list(get_list(Section::Properties)?)?;
        let application_properties = Items::decode(get_content(Section::ApplicationProperties))?;
        Items::decode(get_content(Section::Footer))?;
        Ok(Self { header, message_annotations, properties, application_properties, encoded })
    }

    #[cold]
    pub(super) fn empty() -> Self {
        Self::parse(&[]).expect("empty input is valid because every section is optional")
    }

    /// Returns whether the sections mark the body as an authentication token.
    ///
    /// This is the only evidence when the `attach` of the message's link is not in the capture.
    #[inline]
    pub(super) fn has_token_marker(&self) -> bool {
        self.properties.to.is_some_and(is_token_address)
            || self.properties.subject == Some(b"set-token")
            || has_text_entry(self.application_properties, b"operation", b"put-token")
    }
}

/// Returns whether `address` ends with a node that accepts tokens: that of claims-based security, or RabbitMQ's own.
pub(super) fn is_token_address(address: &[u8]) -> bool {
    address.ends_with(b"$cbs") || address.ends_with(b"/auth/tokens")
}

/// Returns whether `map` has the given entry. It compares encoded bytes, and decodes no value.
#[inline(always)]
fn has_text_entry(map: Items<'_>, expected_key: &[u8], expected_value: &[u8]) -> bool {
    let mut entries = map.remaining;
    while let Ok(key) = Encoded::read_value(&mut entries)
        && let Ok(value) = Encoded::read_value(&mut entries)
    {
        if key.as_bytes() == Some(expected_key) && value.as_bytes() == Some(expected_value) {
            return true;
        }
    }
    false
}

/// Iterates like [`Items::iter_unredacted`] over a map section, without an indirect call for each entry.
#[inline(always)]
pub fn iter_unredacted_entries(map: Items<'_>) -> impl Iterator<Item = Field<'_>> {
    map.iter_with_reader(
        #[inline(always)]
        |map| StandardDecoder::read_entry(map),
    )
}
