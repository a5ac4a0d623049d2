//! The Rust types that the fields of a composite are decoded into.

use super::encoding::Encoded;
use super::format_code::NULL;
use crate::wire::credential::Credential;
use crate::wire::error::DecodeError;
use crate::wire::value::Value;

/// A type that a field of a composite can have.
pub(super) trait Decode<'a>: Sized {
    /// Decodes and validates `encoded`. Fails with [`DecodeError::WrongType`] if it has another type.
    fn decode(encoded: Encoded<'a>) -> Result<Self, DecodeError>;

    /// Converts the untyped `value` of a field of this type for display.
    fn to_display_value(value: Value<'_>) -> Value<'_> {
        value
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Option<T> {
    #[inline(always)]
    fn decode(encoded: Encoded<'a>) -> Result<Self, DecodeError> {
        if encoded.code == NULL { Ok(None) } else { T::decode(encoded).map(Some) }
    }

    fn to_display_value(value: Value<'_>) -> Value<'_> {
        T::to_display_value(value)
    }
}

/// Implements [`Decode`] for unsigned integers. Any unsigned encoding is accepted if its value fits the type.
macro_rules! impl_decode_for_unsigned {
    ($($type:ty),*) => {
        $(impl Decode<'_> for $type {
            #[inline(always)]
            fn decode(encoded: Encoded<'_>) -> Result<Self, DecodeError> {
                encoded.as_unsigned().and_then(|number| number.try_into().ok()).ok_or(DecodeError::WrongType)
            }
        })*
    };
}

impl_decode_for_unsigned!(u8, u16, u32, u64);

impl Decode<'_> for bool {
    #[inline(always)]
    fn decode(encoded: Encoded<'_>) -> Result<Self, DecodeError> {
        encoded.as_bool().ok_or(DecodeError::WrongType)
    }
}

/// Strings, symbols and binaries are interchangeable, because clients confuse them and brokers accept that.
impl<'a> Decode<'a> for &'a [u8] {
    #[inline(always)]
    fn decode(encoded: Encoded<'a>) -> Result<Self, DecodeError> {
        encoded.as_bytes().ok_or(DecodeError::WrongType)
    }
}

/// The `description` of an error (AMQP 1.0 §2.8.14).
///
/// It may quote the bytes of a frame, so it must pass through [`crate::wire::redact_reply_text`] before display.
#[derive(Clone, Copy, Debug)]
pub struct ErrorDescription<'a>(pub &'a [u8]);

impl<'a> Decode<'a> for ErrorDescription<'a> {
    fn decode(encoded: Encoded<'a>) -> Result<Self, DecodeError> {
        Decode::decode(encoded).map(Self)
    }

    fn to_display_value(value: Value<'_>) -> Value<'_> {
        value.as_text().map_or(value, Value::ReplyText)
    }
}

impl<'a> Decode<'a> for Credential<'a> {
    fn decode(encoded: Encoded<'a>) -> Result<Self, DecodeError> {
        Decode::decode(encoded).map(Self::new)
    }

    fn to_display_value(_: Value<'_>) -> Value<'_> {
        Value::Secret
    }
}

/// The link endpoint that sent a frame. It is encoded as a boolean that is true for the receiver (AMQP 1.0 §2.8.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Sender,
    Receiver,
}

impl Decode<'_> for Role {
    #[inline(always)]
    fn decode(encoded: Encoded<'_>) -> Result<Self, DecodeError> {
        Ok(if bool::decode(encoded)? { Self::Receiver } else { Self::Sender })
    }

    fn to_display_value(value: Value<'_>) -> Value<'_> {
        match value {
            Value::Bool(is_receiver) => Value::Text(if is_receiver { b"receiver" } else { b"sender" }),
            _ => value,
        }
    }
}
