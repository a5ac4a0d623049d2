//! Static descriptions of composite types, which are described lists with named fields (AMQP 1.0 §1.4).

use super::encoding::Encoded;
use crate::wire::error::DecodeError;
use crate::wire::value::Value;

/// The descriptor and the fields of a composite type.
pub struct CompositeSpec {
    /// The numeric descriptor.
    pub code: u8,
    /// The name as the specification spells it, such as `sasl-init`.
    pub name: &'static str,
    /// The fields in wire order.
    pub fields: &'static [FieldSpec],
}

impl CompositeSpec {
    /// Returns the name of the first of the encoded `fields` that fails to decode.
    pub(super) fn find_invalid_field(&self, mut fields: &[u8]) -> Option<&'static str> {
        let is_invalid = |spec: &&FieldSpec| Encoded::read_field(&mut fields).and_then(spec.validate).is_err();
        self.fields.iter().find(is_invalid).map(|spec| spec.name)
    }
}

/// One field of a composite type.
pub struct FieldSpec {
    pub name: &'static str,
    /// Converts the decoded value for display: it names a role, marks an error text, or withholds a credential.
    pub(super) to_display_value: for<'a> fn(Value<'a>) -> Value<'a>,
    /// Checks that a value has the field's type, or is null if the field is optional.
    pub(super) validate: fn(Encoded<'_>) -> Result<(), DecodeError>,
}

/// A set of composite types.
///
/// The type system is recursive: a composite has fields of any type, and a value of any type can contain composites.
/// The decoder for untyped values therefore takes the composite types as a parameter.
pub trait CompositeTable {
    fn get_composites() -> &'static [&'static CompositeSpec];
}
