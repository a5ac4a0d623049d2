//! The payload of a content header frame: a message's body size and properties (AMQP 0-9-1 §4.2.6.1).

use super::fields::{
    Domain, FieldSpec, Fields, LongLong, Octet, PresenceFlags, Reader, Short, ShortStr, Table, Timestamp, decoded,
};
use crate::wire::error::DecodeError;

/// The id of the class `basic`, which is the only one that carries content.
pub const BASIC_CLASS: u16 = 60;
/// The length in bytes of the class id, the weight, the body size and the property flags.
const FIXED_FIELDS_LENGTH: usize = 14;

/// Defines [`ContentHeader`] and [`PROPERTIES`] from lines of the form `rust_field = "name": Domain,` in wire order.
macro_rules! define_properties {
    ($($field:ident = $name:literal: $domain:ident,)*) => {
        /// A decoded content header. A property is `None` if its flag is not set.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct ContentHeader<'a> {
            /// The total size in bytes of the payloads of the body frames that follow.
            pub body_size: u64,
            $(pub $field: Option<decoded::$domain<'a>>,)*
        }

        /// The properties of the class `basic`, in wire order.
        pub static PROPERTIES: &[FieldSpec] = &[$(FieldSpec { name: $name, read_value: <$domain>::read_value }),*];

        impl<'a> ContentHeader<'a> {
            #[inline(always)]
            pub fn parse(payload: &'a [u8]) -> Result<Self, DecodeError> {
                let mut reader = Reader::new(payload, false);
                let class_id = Short::read_field(&mut reader)?;
                let _weight = Short::read_field(&mut reader)?;
                if class_id != BASIC_CLASS {
                    return Err(DecodeError::UnknownClass(class_id));
                }
                let body_size = LongLong::read_field(&mut reader)?;
                let mut flags = PresenceFlags(Short::read_field(&mut reader)?);
                let header = Self {
                    body_size,
                    $($field: if flags.pop_flag() { Some(<$domain>::read_field(&mut reader)?) } else { None },)*
                };
                reader.check_exhausted()?;
                Ok(header)
            }
        }
    };
}

define_properties! {
    content_type = "content_type": ShortStr,
    content_encoding = "content_encoding": ShortStr,
    headers = "headers": Table,
    delivery_mode = "delivery_mode": Octet,
    priority = "priority": Octet,
    correlation_id = "correlation_id": ShortStr,
    reply_to = "reply_to": ShortStr,
    expiration = "expiration": ShortStr,
    message_id = "message_id": ShortStr,
    timestamp = "timestamp": Timestamp,
    kind = "type": ShortStr,
    user_id = "user_id": ShortStr,
    app_id = "app_id": ShortStr,
    cluster_id = "cluster_id": ShortStr,
}

/// Iterates over the properties that are present in the `payload` of a content header frame.
pub fn iter_properties(payload: &[u8]) -> Fields<'_> {
    match payload.split_first_chunk::<FIXED_FIELDS_LENGTH>() {
        Some((&[.., flags_high, flags_low], properties)) => {
            Fields::new(properties, PROPERTIES, u16::from_be_bytes([flags_high, flags_low]))
        }
        None => Fields::new(&[], &[], 0),
    }
}
