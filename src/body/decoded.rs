//! Decodes a message body for display, according to its content type, and redacts its credentials.

use std::borrow::Cow;

use base64::Engine;
use serde::Serialize;
use serde_json::Value;

use super::compression::{GZIP_MAGIC, decompress_body};
use super::opaque;
use crate::base::redact::{self, REDACTION_PLACEHOLDER};
use crate::model::{Message, TextField};
use crate::wire::v10;

/// The maximum depth of nested MessagePack and CBOR containers, which bounds the recursion over them.
const MAX_NESTING_DEPTH: usize = 128;
/// The number of bytes of an incomplete UTF-8 sequence that truncation can leave at the end of a body.
const MAX_PARTIAL_CHARACTER_LENGTH: usize = 3;

/// The format that a body was decoded from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Format")]
pub enum BodyFormat {
    Json,
    Msgpack,
    Cbor,
    /// The body is a value in the AMQP 1.0 type encoding.
    Amqp,
    Text,
    /// The body has no recognized format, and its bytes are encoded as Base64.
    Base64,
}

/// A message body, converted to JSON.
#[derive(Clone, Debug, PartialEq, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Body")]
pub struct DecodedBody {
    pub format: BodyFormat,
    /// The decoded value, with credentials redacted.
    pub content: Value,
    /// Whether the body was decompressed before it was decoded.
    pub gzip: bool,
    /// Whether `content` represents only a prefix of the body.
    pub truncated: bool,
}

impl DecodedBody {
    /// Decodes `bytes`, which are only a prefix of the body unless `is_complete`. `message` supplies the content type
    /// and the content encoding.
    pub(super) fn from_bytes(bytes: &[u8], is_complete: bool, message: Option<&Message>) -> Self {
        let is_gzip = bytes.starts_with(&GZIP_MAGIC) && has_content_label(message, "gzip");
        let decompressed = if is_gzip { decompress_body(bytes) } else { None };
        let truncated = !is_complete || decompressed.as_ref().is_some_and(|body| !body.is_complete);
        let bytes = decompressed.as_ref().map_or(bytes, |body| &body.bytes);
        let structured = if truncated { None } else { decode_structured(bytes, message) };
        let (format, content) = structured.unwrap_or_else(|| decode_unstructured(bytes, truncated));
        Self { format, content, gzip: decompressed.is_some(), truncated }
    }

    /// Converts `bytes` from the middle of a body, which are already redacted, to text or Base64.
    pub(super) fn from_redacted_fragment(bytes: &[u8], truncated: bool) -> Self {
        let (format, content) = to_text_or_base64(bytes, truncated);
        Self { format, content, gzip: false, truncated }
    }
}

/// Returns whether the content type or content encoding of `message` names a compressed or binary format.
pub(super) fn has_binary_label(message: Option<&Message>) -> bool {
    ["gzip", "msgpack", "cbor"].into_iter().any(|label| has_content_label(message, label))
}

/// Returns whether the content type or content encoding of `message` contains `label`, ignoring case.
fn has_content_label(message: Option<&Message>, label: &str) -> bool {
    let Some(message) = message else { return false };
    let label = label.as_bytes();
    // Comparing the first byte in line saves a call for nearly every window.
    let is_label = |window: &[u8]| window[0].eq_ignore_ascii_case(&label[0]) && window.eq_ignore_ascii_case(label);
    [TextField::ContentType, TextField::ContentEncoding]
        .into_iter()
        .any(|field| message.get_text(field).windows(label.len()).any(is_label))
}

/// Decodes `bytes` in the format that `message` declares, or as an AMQP 1.0 value if it declares none.
fn decode_structured(bytes: &[u8], message: Option<&Message>) -> Option<(BodyFormat, Value)> {
    if has_content_label(message, "msgpack") {
        // `rmpv` counts two levels of depth for each container.
        let value = decode_exact(bytes, |input| rmpv::decode::read_value_with_max_depth(input, 2 * MAX_NESTING_DEPTH))?;
        Some((BodyFormat::Msgpack, redact_document(convert_msgpack(value))))
    } else if has_content_label(message, "cbor") {
        let value =
            decode_exact(bytes, |input| ciborium::de::from_reader_with_recursion_limit(input, MAX_NESTING_DEPTH))?;
        Some((BodyFormat::Cbor, redact_document(convert_cbor(value))))
    } else if has_content_label(message, "json") {
        Some((BodyFormat::Json, serde_json::from_slice(&redact::redact_secrets(bytes)).ok()?))
    } else {
        Some((BodyFormat::Amqp, redact_document(serde_json::to_value(v10::parse_body_value(bytes)?).ok()?)))
    }
}

/// Returns the result of `decode` if it succeeds and consumes all of `input`.
fn decode_exact<T, E>(mut input: &[u8], decode: impl FnOnce(&mut &[u8]) -> Result<T, E>) -> Option<T> {
    let value = decode(&mut input).ok()?;
    input.is_empty().then_some(value)
}

/// Converts `bytes` to redacted text if they are UTF-8, and to Base64 otherwise.
fn decode_unstructured(bytes: &[u8], is_truncated: bool) -> (BodyFormat, Value) {
    if !redact::is_binary(bytes) {
        let secrets = redact::find_secrets_in_part(bytes, !is_truncated);
        to_text_or_base64(&redact::redact_ranges(bytes, secrets), is_truncated)
    } else if opaque::contains_credential(bytes, !is_truncated) {
        (BodyFormat::Text, REDACTION_PLACEHOLDER.into())
    } else {
        to_text_or_base64(bytes, is_truncated)
    }
}

fn to_text_or_base64(redacted: &[u8], is_truncated: bool) -> (BodyFormat, Value) {
    let valid_prefix = redacted.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let max_invalid_length = if is_truncated { MAX_PARTIAL_CHARACTER_LENGTH } else { 0 };
    if redacted.len() - valid_prefix.len() <= max_invalid_length && !valid_prefix.contains('\0') {
        (BodyFormat::Text, valid_prefix.into())
    } else {
        (BodyFormat::Base64, base64::engine::general_purpose::STANDARD.encode(redacted).into())
    }
}

/// Converts a byte string within a structured body to a JSON string, or to `{"base64": ...}` if it is not text.
fn convert_bytes(bytes: &[u8]) -> Value {
    match decode_unstructured(bytes, false) {
        (BodyFormat::Text, text) => text,
        (_, encoded) => serde_json::json!({ "base64": encoded }),
    }
}

/// Builds a JSON object from `entries`. A key that is not a string is replaced by its JSON text.
fn convert_map(entries: impl Iterator<Item = (Value, Value)>) -> Value {
    entries.map(|(key, value)| (key.as_str().map_or_else(|| key.to_string(), String::from), value)).collect()
}

fn convert_msgpack(value: rmpv::Value) -> Value {
    use rmpv::Value as Msgpack;
    match value {
        Msgpack::Nil => Value::Null,
        Msgpack::Boolean(flag) => flag.into(),
        Msgpack::Integer(number) => number.as_i64().map_or(number.as_u64().into(), Value::from),
        Msgpack::F32(number) => number.into(),
        Msgpack::F64(number) => number.into(),
        Msgpack::String(text) => convert_bytes(text.as_bytes()),
        Msgpack::Binary(bytes) | Msgpack::Ext(_, bytes) => convert_bytes(&bytes),
        Msgpack::Array(items) => items.into_iter().map(convert_msgpack).collect(),
        Msgpack::Map(entries) => {
            convert_map(entries.into_iter().map(|(key, value)| (convert_msgpack(key), convert_msgpack(value))))
        }
    }
}

fn convert_cbor(value: ciborium::Value) -> Value {
    use ciborium::Value as Cbor;
    match value {
        Cbor::Bytes(bytes) => convert_bytes(&bytes),
        Cbor::Tag(_, tagged) => convert_cbor(*tagged),
        Cbor::Array(items) => items.into_iter().map(convert_cbor).collect(),
        Cbor::Map(entries) => {
            convert_map(entries.into_iter().map(|(key, value)| (convert_cbor(key), convert_cbor(value))))
        }
        scalar => serde_json::to_value(scalar).unwrap_or_default(),
    }
}

/// Redacts `document` as its JSON text, so that every structured format hides what JSON does.
fn redact_document(document: Value) -> Value {
    match redact::redact_secrets(document.to_string().as_bytes()) {
        Cow::Borrowed(_) => document,
        Cow::Owned(json) => serde_json::from_slice(&json).unwrap_or_else(|_| REDACTION_PLACEHOLDER.into()),
    }
}
