//! Parses the performative at the start of a frame body.

use super::composite_spec::CompositeSpec;
use super::composites::{Performative, StandardDecoder, split_composite};
use super::encoding::Encoded;
use crate::wire::error::{DecodeError, MalformedFrame};
use crate::wire::protocol::FrameType;
use crate::wire::value::Items;

/// A frame body whose performative is delimited, but whose fields have not been parsed.
#[derive(Clone, Copy)]
pub struct RawPerformative<'a> {
    /// The numeric code of the descriptor.
    pub code: u8,
    /// The encoded fields.
    pub list: &'a [u8],
    /// The bytes after the performative. Only a transfer can have any.
    pub payload: &'a [u8],
}

/// Parses the performative at the start of `body`. Returns it and the bytes after it.
pub fn parse_performative(body: &[u8]) -> Result<(Performative<'_>, &[u8]), DecodeError> {
    let RawPerformative { code, list, payload } = split_performative(body)?;
    Ok((Performative::from_list(code, list)?, payload))
}

/// Delimits the performative at the start of `body`.
#[inline(always)]
pub fn split_performative(mut body: &[u8]) -> Result<RawPerformative<'_>, DecodeError> {
    let (code, list) = split_composite(Encoded::read_described(&mut body)?)?;
    Ok(RawPerformative { code, list, payload: body })
}

/// Iterates over the non-null fields of the performative at the start of `body`. There are none if it is malformed.
pub fn iter_performative_fields(body: &[u8]) -> Items<'_> {
    split_performative(body).map_or(Items::EMPTY, |raw| StandardDecoder::iter_composite_fields(raw.code, raw.list))
}

/// Identifies the performative at the start of `body`, of which only the descriptor has to be complete.
pub fn find_performative_spec(body: &[u8]) -> Result<&'static CompositeSpec, DecodeError> {
    let code = StandardDecoder::get_descriptor_code(Encoded::parse_descriptor(body)?);
    Performative::ALL.iter().copied().find(|spec| Some(spec.code) == code).ok_or(DecodeError::UnknownDescriptor)
}

/// Finds the performative and the field of `body` in which `error` occurred.
#[cold]
pub fn locate_decode_error(error: DecodeError, body: &[u8]) -> MalformedFrame {
    let spec = find_performative_spec(body).ok();
    let field = spec.and_then(|spec| spec.find_invalid_field(split_performative(body).ok()?.list));
    MalformedFrame { frame_type: FrameType::Method, method: spec.map(|spec| spec.name), field, error }
}
