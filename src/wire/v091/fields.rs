//! The data types of method arguments and content properties (AMQP 0-9-1 §4.2.5), and an iterator over such fields.

use super::table::{parse_long_string, parse_short_string, parse_table};
use crate::wire::credential::Credential;
use crate::wire::error::{DecodeError, ParseResult};
use crate::wire::numbers::{be_u8, be_u16, be_u32, be_u64};
use crate::wire::value::{Field, Items, Value};

/// The value of `Reader::pending_bits` when it holds only its sentinel bit.
const NO_PENDING_BITS: u16 = 1;

/// A cursor over consecutive fields.
pub struct Reader<'a> {
    remaining: &'a [u8],
    /// The unread bits of the octet that consecutive bit fields share, lowest first, below a sentinel bit.
    pending_bits: u16,
    /// Whether the trailing fields that AMQP 0-8 lacks may be absent.
    may_end_early: bool,
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8], may_end_early: bool) -> Self {
        Self { remaining: bytes, pending_bits: NO_PENDING_BITS, may_end_early }
    }

    /// Fails if bytes remain after the last field.
    #[inline]
    pub fn check_exhausted(self) -> Result<(), DecodeError> {
        if self.remaining.is_empty() { Ok(()) } else { Err(DecodeError::TrailingBytes) }
    }
}

/// The wire type of a field, which the specification calls its domain.
pub trait Domain {
    /// The Rust type that a field of this domain is decoded into.
    type Decoded<'a>: Copy;

    fn read_field<'a>(reader: &mut Reader<'a>) -> Result<Self::Decoded<'a>, DecodeError>;

    fn to_value(field: Self::Decoded<'_>) -> Value<'_>;

    fn read_value<'a>(reader: &mut Reader<'a>) -> Result<Value<'a>, DecodeError> {
        Self::read_field(reader).map(Self::to_value)
    }
}

/// Defines an octet-aligned [`Domain`] for each line of the form `Name: DecodedType = parser => to_value;`.
macro_rules! define_domains {
    ($($name:ident: $type:ty = $parser:expr => $to_value:expr;)*) => {
        /// Aliases for each [`Domain::Decoded`]. A struct that named the projection would be invariant in its lifetime.
        pub mod decoded {
            use super::{Credential, Items};

            $(pub type $name<'a> = $type;)*
            pub type Bit<'a> = bool;
            pub type LongStrSince09<'a> = LongStr<'a>;
            pub type TableSince09<'a> = Table<'a>;
        }

        $(pub struct $name;

        impl Domain for $name {
            type Decoded<'a> = $type;

            #[inline(always)]
            fn read_field<'a>(reader: &mut Reader<'a>) -> Result<$type, DecodeError> {
                let (remaining, field) = $parser(reader.remaining)?;
                reader.remaining = remaining;
                reader.pending_bits = NO_PENDING_BITS;
                Ok(field)
            }

            fn to_value(field: Self::Decoded<'_>) -> Value<'_> {
                $to_value(field)
            }
        })*
    };
}

define_domains! {
    Octet: u8 = be_u8 => to_unsigned_value;
    Short: u16 = be_u16 => to_unsigned_value;
    Long: u32 = be_u32 => to_unsigned_value;
    LongLong: u64 = be_u64 => to_unsigned_value;
    Timestamp: u64 = be_u64 => Value::Timestamp;
    ShortStr: &'a [u8] = parse_short_string => Value::Text;
    ReplyText: &'a [u8] = parse_short_string => Value::ReplyText;
    LongStr: &'a [u8] = parse_long_string => Value::Text;
    Table: Items<'a> = parse_table => Value::Map;
    Secret: Credential<'a> = parse_credential => |_| Value::Secret;
}

fn to_unsigned_value(number: impl Into<u64>) -> Value<'static> {
    Value::Unsigned(number.into())
}

fn parse_credential(input: &[u8]) -> ParseResult<'_, Credential<'_>> {
    let (remaining, bytes) = parse_long_string(input)?;
    Ok((remaining, Credential::new(bytes)))
}

/// A flag. Consecutive flags are packed into octets, starting from the low bit (§4.2.5.2).
pub struct Bit;

impl Domain for Bit {
    type Decoded<'a> = bool;

    #[inline(always)]
    fn read_field(reader: &mut Reader<'_>) -> Result<bool, DecodeError> {
        if reader.pending_bits == NO_PENDING_BITS {
            reader.pending_bits = NO_PENDING_BITS << u8::BITS | u16::from(Octet::read_field(reader)?);
        }
        let is_set = reader.pending_bits & 1 == 1;
        reader.pending_bits >>= 1;
        Ok(is_set)
    }

    fn to_value(field: Self::Decoded<'_>) -> Value<'_> {
        Value::Bool(field)
    }
}

/// A trailing long string or table that AMQP 0-9 added to a method. If it is absent, it is decoded as empty.
pub struct Since09<T>(T);
pub type LongStrSince09 = Since09<LongStr>;
pub type TableSince09 = Since09<Table>;

impl<T: Domain> Domain for Since09<T> {
    type Decoded<'a> = T::Decoded<'a>;

    fn read_field<'a>(reader: &mut Reader<'a>) -> Result<Self::Decoded<'a>, DecodeError> {
        const ZERO_LENGTH: &[u8] = &0_u32.to_be_bytes();
        let is_absent = reader.may_end_early && reader.remaining.is_empty();
        if is_absent { T::read_field(&mut Reader::new(ZERO_LENGTH, false)) } else { T::read_field(reader) }
    }

    fn to_value(field: Self::Decoded<'_>) -> Value<'_> {
        T::to_value(field)
    }
}

/// The name and the decoder of a method argument or a content property.
pub struct FieldSpec {
    pub name: &'static str,
    pub(super) read_value: for<'a> fn(&mut Reader<'a>) -> Result<Value<'a>, DecodeError>,
}

/// The bits that indicate, from the highest down, whether each field is encoded (§4.2.6.1).
pub(super) struct PresenceFlags(pub u16);

impl PresenceFlags {
    /// Returns whether the next field is present.
    #[inline]
    pub fn pop_flag(&mut self) -> bool {
        self.0 = self.0.rotate_left(1);
        self.0 & 1 == 1
    }
}

/// An iterator over the arguments of a method or the properties of a content header. It ends at an invalid field.
pub struct Fields<'a> {
    reader: Reader<'a>,
    specs: std::slice::Iter<'static, FieldSpec>,
    presence_flags: PresenceFlags,
    /// The bytes of the latest field that consumed any.
    last_raw: &'a [u8],
}

impl<'a> Fields<'a> {
    /// Creates an iterator over those `specs` whose bit is set in `presence_flags`, counting from the highest bit.
    pub(super) fn new(bytes: &'a [u8], specs: &'static [FieldSpec], presence_flags: u16) -> Self {
        let presence_flags = PresenceFlags(presence_flags);
        Self { reader: Reader::new(bytes, true), specs: specs.iter(), presence_flags, last_raw: &[] }
    }

    /// Returns the name of the first field that fails to decode.
    pub(super) fn find_invalid_field(mut self) -> Option<&'static str> {
        loop {
            let spec = self.next_present_spec()?;
            if (spec.read_value)(&mut self.reader).is_err() {
                return Some(spec.name);
            }
        }
    }

    fn next_present_spec(&mut self) -> Option<&'static FieldSpec> {
        self.specs.find(|_| self.presence_flags.pop_flag())
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Field<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Field<'a>> {
        let spec = self.next_present_spec()?;
        let start = self.reader.remaining;
        let value = (spec.read_value)(&mut self.reader).ok()?;
        // Only the first bit of an octet consumes it. The following bits share its bytes.
        let consumed_length = start.len() - self.reader.remaining.len();
        if consumed_length > 0 {
            self.last_raw = &start[..consumed_length];
        }
        Some(Field { name: spec.name.as_bytes(), value, raw: self.last_raw })
    }
}
