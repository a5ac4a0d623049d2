//! The structure of encoded values (AMQP 1.0 §1.2): constructors, sizes and scalars.
//!
//! Every value declares its size, so [`Encoded`] delimits one in constant time without looking at its content.

use super::format_code::*;
use crate::base::Limit;
use crate::wire::error::{DecodeError, ParseResult};
use crate::wire::numbers::{be_u8, be_u16, be_u32, be_u64, parse_bytes};
use crate::wire::value::Value;

/// Returns whether `code` is the format code of a binary, a string or a symbol.
#[inline]
pub fn is_bytes_code(code: u8) -> bool {
    matches!(code, VBIN8 | VBIN32 | STR8 | STR32 | SYM8 | SYM32)
}

/// Returns whether a value with the format code `code` has no bytes after its constructor.
#[inline]
pub fn is_zero_width_code(code: u8) -> bool {
    code >> 4 == 0x4
}

/// Parses the content length of a value with the format code `code`.
///
/// The upper four bits of a format code give either a fixed width, or the width of the size field at `input`.
#[inline(always)]
fn parse_width(code: u8, input: &[u8]) -> ParseResult<'_, usize> {
    match code >> 4 {
        0x4 => Ok((input, 0)),
        subcategory @ 0x5..=0x9 => Ok((input, 1 << (subcategory - 0x5))),
        0xa | 0xc | 0xe => be_u8(input).map(|(remaining, size)| (remaining, size.into())),
        0xb | 0xd | 0xf => be_u32(input).map(|(remaining, size)| (remaining, size as usize)),
        _ => Err(nom::Err::Error(DecodeError::UnknownType(code))),
    }
}

/// Parses a constructor, skipping its descriptors, and returns its format code.
#[inline(always)]
pub fn parse_constructor(mut input: &[u8]) -> ParseResult<'_, u8> {
    for _ in 0..Limit::NestingDepth.get_value() {
        let (remaining, code) = be_u8(input)?;
        if code != DESCRIBED {
            return Ok((remaining, code));
        }
        let (remaining, descriptor_code) = be_u8(remaining)?;
        input = remaining;
        Encoded::read_primitive(descriptor_code, &mut input).map_err(nom::Err::Error)?;
    }
    Err(nom::Err::Error(DecodeError::TooDeep))
}

/// Returns the length of the described value at the start of `input`, without its first byte.
#[inline(never)]
fn parse_described_length(input: &[u8]) -> Result<usize, DecodeError> {
    Ok(ValueLayout::parse(input)?.get_total_length() - 1)
}

/// The lengths of the parts of an encoded value. They can be parsed before its content has arrived.
#[derive(Clone, Copy)]
pub struct ValueLayout {
    /// The length in bytes of the constructor, including its descriptors, and of the size field.
    pub prefix_length: usize,
    /// The format code that follows the descriptors.
    pub code: u8,
    /// The length in bytes of the content that follows the prefix.
    pub content_length: usize,
}

impl ValueLayout {
    #[inline(always)]
    pub fn parse(input: &[u8]) -> Result<Self, DecodeError> {
        let (after_constructor, code) = parse_constructor(input)?;
        let (content, content_length) = parse_width(code, after_constructor)?;
        Ok(Self { prefix_length: input.len() - content.len(), code, content_length })
    }

    #[inline]
    pub fn get_total_length(self) -> usize {
        self.prefix_length.saturating_add(self.content_length)
    }

    /// Returns the constructor and size of a binary that occupies `total_length` bytes, or `None` if they do not fit.
    pub fn build_binary_prefix(total_length: usize) -> Option<Vec<u8>> {
        let after_constructor = total_length.checked_sub(1)?;
        if let Ok(size) = u8::try_from(after_constructor.checked_sub(size_of::<u8>())?) {
            return Some(vec![VBIN8, size]);
        }
        let size = (after_constructor - size_of::<u32>()) as u32;
        Some([&[VBIN32][..], &size.to_be_bytes()].concat())
    }
}

/// A value that has been delimited, but neither validated nor decoded.
#[derive(Clone, Copy)]
pub struct Encoded<'a> {
    /// The format code, or `DESCRIBED`.
    pub code: u8,
    /// The bytes after the format code and the size. For a described value, they are the descriptor and the value.
    pub data: &'a [u8],
}

impl<'a> Encoded<'a> {
    pub const NULL: Self = Self { code: NULL, data: &[] };

    /// Reads one value and advances `input` past it.
    #[inline(always)]
    pub fn read_value(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let (after_code, code) = be_u8(input)?;
        let (content, length) = match code {
            DESCRIBED => (after_code, parse_described_length(input)?),
            _ => parse_width(code, after_code)?,
        };
        let (remaining, data) = parse_bytes(content, length)?;
        *input = remaining;
        Ok(Self { code, data })
    }

    /// Reads a value whose format code `code` has already been read, and advances `input` past it.
    #[inline(always)]
    pub fn read_primitive(code: u8, input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let (content, length) = parse_width(code, input)?;
        let (remaining, data) = parse_bytes(content, length)?;
        *input = remaining;
        Ok(Self { code, data })
    }

    /// Reads a described value, advances `input` past it, and returns its descriptor and its content.
    #[inline(always)]
    pub fn read_described(input: &mut &'a [u8]) -> Result<(Self, Self), DecodeError> {
        let (after_marker, marker) = be_u8(input)?;
        if marker != DESCRIBED {
            // An invalid or truncated value is reported as such, rather than as having the wrong type.
            Self::read_value(input)?;
            return Err(DecodeError::WrongType);
        }
        let (remaining, descriptor_code) = be_u8(after_marker)?;
        *input = remaining;
        let descriptor = Self::read_primitive(descriptor_code, input)?;
        Ok((descriptor, Self::read_value(input)?))
    }

    /// Reads the next field of a composite. Trailing null fields may be omitted from `fields` (§1.4).
    #[inline(always)]
    pub fn read_field(fields: &mut &'a [u8]) -> Result<Self, DecodeError> {
        if fields.is_empty() { Ok(Self::NULL) } else { Self::read_value(fields) }
    }

    /// Parses the descriptor of the described value at the start of `bytes`. The rest of the value may be missing.
    #[inline(always)]
    pub fn parse_descriptor(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        Self::read_value(&mut bytes.strip_prefix(&[DESCRIBED]).ok_or(DecodeError::WrongType)?)
    }

    /// Splits a described value into its descriptor and its content.
    #[inline(always)]
    pub fn split_described(mut self) -> Result<(Self, Self), DecodeError> {
        match self.code {
            DESCRIBED => Ok((Self::read_value(&mut self.data)?, Self::read_value(&mut self.data)?)),
            _ => Err(DecodeError::WrongType),
        }
    }

    /// Splits a list, a map or an array into its element count and its encoded elements.
    #[inline(always)]
    pub fn split_count(self) -> Result<(usize, &'a [u8]), DecodeError> {
        // The count has the same width as the size.
        let (elements, count) = parse_width(self.code, self.data)?;
        Ok((count, elements))
    }

    /// Returns the encoded elements of a list.
    #[inline(always)]
    pub fn as_list(self) -> Result<&'a [u8], DecodeError> {
        match self.code {
            LIST0 => Ok(&[]),
            LIST8 | LIST32 => self.split_count().map(|(_, elements)| elements),
            _ => Err(DecodeError::WrongType),
        }
    }

    /// Returns the value of an unsigned integer of any width.
    #[inline(always)]
    pub fn as_unsigned(self) -> Option<u64> {
        match (self.code, self.data) {
            (UBYTE | SMALL_UINT | SMALL_ULONG, &[byte]) => Some(byte.into()),
            (UINT0 | ULONG0, _) => Some(0),
            (USHORT, data) => be_u16(data).ok().map(|(_, number)| number.into()),
            (UINT, data) => be_u32(data).ok().map(|(_, number)| number.into()),
            (ULONG, data) => be_u64(data).ok().map(|(_, number)| number),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn as_bool(self) -> Option<bool> {
        match self.code {
            TRUE | FALSE => Some(self.code == TRUE),
            BOOLEAN => Some(self.data != [0]),
            _ => None,
        }
    }

    /// Returns the content of a binary, a string or a symbol.
    #[inline]
    pub fn as_bytes(self) -> Option<&'a [u8]> {
        is_bytes_code(self.code).then_some(self.data)
    }

    /// Returns the numeric code of a descriptor that the specification defines (§1.5).
    ///
    /// A symbolic descriptor has the form `amqp:NAME:TYPE`, and `find_code` looks up its `NAME`.
    #[inline(always)]
    pub fn to_descriptor_code(self, find_code: impl FnOnce(&[u8]) -> Option<u8>) -> Option<u8> {
        match self.as_unsigned() {
            Some(code) => code.try_into().ok(),
            None => find_code(self.as_descriptor_name()?),
        }
    }

    #[cold]
    fn as_descriptor_name(self) -> Option<&'a [u8]> {
        self.as_bytes()?.strip_prefix(b"amqp:")?.split(|&byte| byte == b':').next()
    }

    /// Decodes a value that contains no other values.
    #[inline]
    pub fn to_scalar(self) -> Result<Value<'a>, DecodeError> {
        let Self { code, data } = self;
        Ok(match code {
            NULL => Value::Null,
            STR8 | STR32 | SYM8 | SYM32 => Value::Text(data),
            VBIN8 | VBIN32 => Value::Bytes(data),
            BYTE | SMALL_INT | SMALL_LONG => Value::Signed((self.to_bits() as i8).into()),
            SHORT => Value::Signed((self.to_bits() as i16).into()),
            INT => Value::Signed((self.to_bits() as i32).into()),
            LONG => Value::Signed(self.to_bits() as i64),
            FLOAT => Value::Float(f32::from_bits(self.to_bits() as u32)),
            DOUBLE => Value::Double(f64::from_bits(self.to_bits() as u64)),
            DECIMAL32 | DECIMAL64 | DECIMAL128 => Value::Double(decimal_to_f64(self.to_bits(), data.len() as u32 * 8)),
            CHAR => Value::Char(char::from_u32(self.to_bits() as u32).unwrap_or(char::REPLACEMENT_CHARACTER)),
            TIMESTAMP => Value::TimestampMillis(self.to_bits() as i64),
            UUID => Value::Uuid(data.try_into().or(Err(DecodeError::Truncated))?),
            _ => match self.as_unsigned() {
                Some(number) => Value::Unsigned(number),
                None => Value::Bool(self.as_bool().ok_or(DecodeError::UnknownType(code))?),
            },
        })
    }

    /// Returns the data of a fixed-width value as a big-endian integer.
    #[inline]
    fn to_bits(self) -> u128 {
        self.data.iter().fold(0, |bits, &byte| bits << 8 | u128::from(byte))
    }
}

/// Converts an IEEE 754 decimal of `bit_width` bits, in the binary integer decimal encoding, to the nearest `f64`.
fn decimal_to_f64(bits: u128, bit_width: u32) -> f64 {
    let (exponent_width, exponent_bias) = match bit_width {
        32 => (8, 101),
        64 => (10, 398),
        _ => (14, 6176),
    };
    let get_low_bits = |bits: u128, count: u32| bits & ((1 << count) - 1);
    // Parsing decimal text rounds correctly, which multiplying by a power of ten would not.
    let to_finite = |biased_exponent: u128, coefficient: u128| {
        let exponent = get_low_bits(biased_exponent, exponent_width) as i32 - exponent_bias;
        format!("{coefficient}e{exponent}").parse().unwrap_or(f64::NAN)
    };
    let coefficient_width = bit_width - 1 - exponent_width;
    // The five bits after the sign select the form of the number.
    let magnitude = match get_low_bits(bits >> (bit_width - 6), 5) {
        0b11111 => f64::NAN,
        0b11110 => f64::INFINITY,
        // After a leading `11`, the coefficient is two bits shorter and has the implicit prefix `100`.
        0b11000.. => {
            let stored_width = coefficient_width - 2;
            to_finite(bits >> stored_width, 0b100 << stored_width | get_low_bits(bits, stored_width))
        }
        _ => to_finite(bits >> coefficient_width, get_low_bits(bits, coefficient_width)),
    };
    let is_negative = bits >> (bit_width - 1) == 1;
    if is_negative { -magnitude } else { magnitude }
}
