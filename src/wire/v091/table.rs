//! Field tables and arrays (AMQP 0-9-1 §4.2.5.5).
//!
//! A table is validated once, without allocating, and its entries are decoded on demand. The specification and RabbitMQ
//! assign different types to the tags `s` and `l` (RabbitMQ's AMQP 0-9-1 errata, §3). Functions with a `SPEC_TAGS`
//! parameter follow the specification if it is `true`, and RabbitMQ otherwise.

use nom::Parser;
use nom::number::complete::{be_f32, be_f64, be_i8, be_i16, be_i32, be_i64};

use crate::base::Limit;
use crate::wire::error::{DecodeError, ParseResult};
use crate::wire::numbers::{be_u8, be_u16, be_u32, be_u64, parse_bytes};
use crate::wire::value::{Field, Items, Value};

/// The `Items::type_code` of a table that uses the specification's type tags.
const SPEC_TYPE_TAGS: u8 = 1;

/// Parses a string with an 8-bit length.
#[inline]
pub fn parse_short_string(input: &[u8]) -> ParseResult<'_, &[u8]> {
    let (input, length) = be_u8(input)?;
    parse_bytes(input, length.into())
}

/// Parses a string with a 32-bit length.
#[inline]
pub fn parse_long_string(input: &[u8]) -> ParseResult<'_, &[u8]> {
    let (input, length) = be_u32(input)?;
    parse_bytes(input, length as usize)
}

/// Parses and validates a table, starting at its 32-bit length.
#[inline(always)]
pub fn parse_table(input: &[u8]) -> ParseResult<'_, Items<'_>> {
    let (remaining, entries) = parse_long_string(input)?;
    Ok((remaining, parse_entries(entries).map_err(nom::Err::Error)?))
}

/// Validates the encoded entries of a table.
///
/// RabbitMQ's type tags are tried first, because all common clients use them. If the specification's tags fail too,
/// the first error is returned.
#[inline(always)]
pub fn parse_entries(bytes: &[u8]) -> Result<Items<'_>, DecodeError> {
    match validate_items::<false>(bytes, true, 1) {
        Ok(()) => Ok(Items::new(bytes, read_entry::<false>)),
        Err(_) if validate_items::<true>(bytes, true, 1).is_ok() => {
            Ok(Items { type_code: SPEC_TYPE_TAGS, ..Items::new(bytes, read_entry::<true>) })
        }
        Err(error) => Err(error),
    }
}

/// Iterates like [`Items::iter_unredacted`] over a top-level `table`, without an indirect call for each entry.
#[inline]
pub fn iter_unredacted_entries(table: Items<'_>) -> impl Iterator<Item = Field<'_>> {
    table.iter_with_reader(
        #[inline(always)]
        |table| if table.type_code == SPEC_TYPE_TAGS { read_entry::<true>(table) } else { read_entry::<false>(table) },
    )
}

/// Checks that `bytes` decode at every level as table entries, or as array elements unless `is_table`.
fn validate_items<const SPEC_TAGS: bool>(mut bytes: &[u8], is_table: bool, depth: usize) -> Result<(), DecodeError> {
    if depth > Limit::NestingDepth.get_value() {
        return Err(DecodeError::TooDeep);
    }
    while !bytes.is_empty() {
        if is_table {
            let (after_name, _name) = parse_short_string(bytes)?;
            bytes = after_name;
        }
        let (remaining, value) = parse_value::<SPEC_TAGS>(bytes)?;
        if let Value::Map(items) | Value::List(items) = value {
            validate_items::<SPEC_TAGS>(items.remaining, matches!(value, Value::Map(_)), depth + 1)?;
        }
        bytes = remaining;
    }
    Ok(())
}

#[inline(always)]
fn read_entry<'a, const SPEC_TAGS: bool>(items: &mut Items<'a>) -> Option<Field<'a>> {
    let (remaining, name) = parse_short_string(items.remaining).ok()?;
    items.remaining = remaining;
    Some(Field { name, ..read_element::<SPEC_TAGS>(items)? })
}

#[inline(always)]
fn read_element<'a, const SPEC_TAGS: bool>(items: &mut Items<'a>) -> Option<Field<'a>> {
    let start = items.remaining;
    let (remaining, value) = parse_value::<SPEC_TAGS>(start).ok()?;
    items.remaining = remaining;
    Some(Field { name: &[], value, raw: items.get_consumed_bytes(start) })
}

/// Parses a type tag and its value. The content of a nested table or array is not validated.
#[inline(always)]
fn parse_value<const SPEC_TAGS: bool>(input: &[u8]) -> ParseResult<'_, Value<'_>> {
    let (input, type_tag) = be_u8(input)?;
    match type_tag {
        b'S' => parse_long_string.map(Value::Text).parse(input),
        b't' => be_u8.map(|flag| Value::Bool(flag != 0)).parse(input),
        b'b' => be_i8.map(i64::from).map(Value::Signed).parse(input),
        b'B' => be_u8.map(u64::from).map(Value::Unsigned).parse(input),
        b's' if SPEC_TAGS => parse_short_string.map(Value::Text).parse(input),
        b's' => be_i16.map(i64::from).map(Value::Signed).parse(input),
        b'U' if SPEC_TAGS => be_i16.map(i64::from).map(Value::Signed).parse(input),
        b'u' => be_u16.map(u64::from).map(Value::Unsigned).parse(input),
        b'I' => be_i32.map(i64::from).map(Value::Signed).parse(input),
        b'i' => be_u32.map(u64::from).map(Value::Unsigned).parse(input),
        b'l' if SPEC_TAGS => be_u64.map(Value::Unsigned).parse(input),
        b'l' | b'L' => be_i64.map(Value::Signed).parse(input),
        b'f' => be_f32.map(Value::Float).parse(input),
        b'd' => be_f64.map(Value::Double).parse(input),
        b'D' => (be_u8, be_i32).map(|(scale, digits)| Value::Decimal { scale, digits }).parse(input),
        b'T' => be_u64.map(Value::Timestamp).parse(input),
        b'x' => parse_long_string.map(Value::Bytes).parse(input),
        b'F' => parse_long_string.map(|bytes| Value::Map(Items::new(bytes, read_entry::<SPEC_TAGS>))).parse(input),
        b'A' => parse_long_string.map(|bytes| Value::List(Items::new(bytes, read_element::<SPEC_TAGS>))).parse(input),
        b'V' => Ok((input, Value::Null)),
        _ => Err(nom::Err::Error(DecodeError::UnknownType(type_tag))),
    }
}
