//! nom parsers for big-endian unsigned integers.
//!
//! They replace those of `nom::number`, which assemble an integer byte by byte and take five times as long.

use super::error::{DecodeError, ParseResult};

macro_rules! define_integer_parsers {
    ($($name:ident: $type:ty),*) => {
        $(#[inline(always)]
        pub fn $name(input: &[u8]) -> ParseResult<'_, $type> {
            let (bytes, remaining) = input.split_first_chunk().ok_or(nom::Err::Error(DecodeError::Truncated))?;
            Ok((remaining, <$type>::from_be_bytes(*bytes)))
        })*
    };
}

define_integer_parsers!(be_u8: u8, be_u16: u16, be_u32: u32, be_u64: u64);

/// Parses the `length` bytes that a length prefix has announced.
#[inline]
pub fn parse_bytes(input: &[u8], length: usize) -> ParseResult<'_, &[u8]> {
    let (bytes, remaining) = input.split_at_checked(length).ok_or(nom::Err::Error(DecodeError::Truncated))?;
    Ok((remaining, bytes))
}
