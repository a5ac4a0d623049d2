//! Parses the payload of a method frame: a class id, a method id and the arguments.

use super::fields::{Fields, Reader};
use super::methods::{Method, MethodId};
use crate::wire::error::DecodeError;
use crate::wire::protocol::Protocol;

/// The length in bytes of the class id and the method id.
pub const METHOD_ID_LENGTH: usize = 4;
const CONNECTION_CLASS_ID: u16 = 10;

/// Identifies the method in `payload`. `version` is `None` if the protocol header was not observed.
#[inline(always)]
pub fn parse_method_id(payload: &[u8], version: Option<Protocol>) -> Result<MethodId, DecodeError> {
    let &[class_high, class_low, method_high, method_low] = payload.first_chunk().ok_or(DecodeError::Truncated)?;
    let class_id = u16::from_be_bytes([class_high, class_low]);
    let method_id = u16::from_be_bytes([method_high, method_low]);
    // AMQP 0-8 numbers `connection.redirect`, `connection.close` and `connection.close-ok` 50, 60 and 61. The method
    // table has them as 42, 50 and 51.
    let normalized_method_id = match (version, class_id, method_id) {
        (Some(Protocol::Amqp08), CONNECTION_CLASS_ID, 50) => 42,
        (Some(Protocol::Amqp08), CONNECTION_CLASS_ID, 60 | 61) => method_id - 10,
        _ => method_id,
    };
    MethodId::from_wire_ids(class_id, normalized_method_id).ok_or(DecodeError::UnknownMethod(class_id, method_id))
}

/// Parses the method in `payload`. `version` is `None` if the protocol header was not observed.
#[inline(always)]
pub fn parse_method(payload: &[u8], version: Option<Protocol>) -> Result<Method<'_>, DecodeError> {
    parse_method_arguments(parse_method_id(payload, version)?, payload, version)
}

/// Parses the arguments in `payload`, whose method is known to be `id`.
#[inline(always)]
pub fn parse_method_arguments(
    id: MethodId,
    payload: &[u8],
    version: Option<Protocol>,
) -> Result<Method<'_>, DecodeError> {
    let arguments = payload.get(METHOD_ID_LENGTH..).ok_or(DecodeError::Truncated)?;
    Method::parse(id, Reader::new(arguments, version != Some(Protocol::Amqp091)))
}

/// Iterates over the arguments in `payload`, whose method is `id`.
pub fn iter_method_fields(id: MethodId, payload: &[u8]) -> Fields<'_> {
    const ALL_FIELDS_PRESENT: u16 = u16::MAX;
    Fields::new(payload.get(METHOD_ID_LENGTH..).unwrap_or_default(), id.get_spec().fields, ALL_FIELDS_PRESENT)
}
