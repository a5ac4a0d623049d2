//! Errors in the framing of a stream and in the payload of a frame.

use std::fmt;

use super::protocol::FrameType;
use crate::base::Limit;

/// A violation of the frame format, or a frame that exceeds a limit.
#[derive(Clone, Copy, Debug)]
pub enum FramingError {
    /// The last byte of an AMQP 0-9-1 frame is `found` instead of the frame-end byte.
    InvalidFrameEnd { header: HeaderFields, found: u8 },
    /// The type code is not defined for the frame format.
    UnknownType(HeaderFields),
    /// The data offset of an AMQP 1.0 frame points into its header or past its end.
    InvalidDataOffset(HeaderFields),
    /// The frame exceeds the negotiated maximum size. This is reported as soon as the header is read, because the
    /// receiver then closes the connection and the rest of the frame may never be sent.
    Oversized(HeaderFields),
    /// The frame or its message exceeds one of the analyzer's own limits.
    Limit(Limit),
}

/// The header fields that both frame formats have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeaderFields {
    pub type_code: u8,
    pub channel: u16,
    /// The size field in bytes. It covers the payload in AMQP 0-9-1, and the complete frame in AMQP 1.0.
    pub size: u32,
}

/// A frame whose framing is valid, but whose payload does not parse.
#[derive(Clone, Copy, Debug)]
pub struct MalformedFrame {
    pub frame_type: FrameType,
    /// The name of the method or performative, if its identifier could be parsed.
    pub method: Option<&'static str>,
    /// The name of the first invalid field, if the error lies within a field.
    pub field: Option<&'static str>,
    pub error: DecodeError,
}

impl fmt::Display for MalformedFrame {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field {
            Some(field) => write!(formatter, "its `{field}` {}", self.error),
            None => write!(formatter, "it {}", self.error),
        }
    }
}

/// The reason why a payload does not parse.
///
/// Each message is the predicate of a sentence, for which [`MalformedFrame`] supplies the subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("claims more bytes than there are")]
    Truncated,
    #[error("has bytes left over after its last field")]
    TrailingBytes,
    #[error("holds a value of the unknown type {0:#04x}")]
    UnknownType(u8),
    #[error("is nested too deeply")]
    TooDeep,
    /// The values are the class id and the method id.
    #[error("names the unknown method {0}/{1}")]
    UnknownMethod(u16, u16),
    #[error("names the unknown content class {0}")]
    UnknownClass(u16),
    #[error("is not on channel 0")]
    NotOnChannelZero,
    #[error("is missing or of the wrong type")]
    WrongType,
    #[error("has a descriptor that does not belong there")]
    UnknownDescriptor,
}

/// The result of a `nom` parser: the remaining input and the parsed value.
pub(super) type ParseResult<'a, T> = nom::IResult<&'a [u8], T, DecodeError>;

/// The `nom` primitives that the codecs use fail only at the end of the input.
impl<I> nom::error::ParseError<I> for DecodeError {
    fn from_error_kind(_: I, _: nom::error::ErrorKind) -> Self {
        Self::Truncated
    }

    fn append(_: I, _: nom::error::ErrorKind, error: Self) -> Self {
        error
    }
}

impl From<nom::Err<Self>> for DecodeError {
    #[inline]
    fn from(error: nom::Err<Self>) -> Self {
        match error {
            nom::Err::Error(error) | nom::Err::Failure(error) => error,
            nom::Err::Incomplete(_) => Self::Truncated,
        }
    }
}
