//! The interface between the redaction traversal and the code that chooses replacement bytes.

use std::ops::Range;

use crate::base::find_subslice_range;
use crate::wire::value::{Field, Value};

/// Decides which values are secret, and which bytes replace a secret.
pub trait RedactionPolicy {
    /// If `true`, a secret map or list keeps its types, and [`Self::replace_value`] is called for each key and scalar
    /// in it. If `false`, that method is called once for the whole map or list.
    const PRESERVES_STRUCTURE: bool;

    /// Returns whether the whole `value` at `path` is secret although nothing marks it as a credential.
    ///
    /// This is called only for the entries of maps and lists. The top-level fields are defined by the specification,
    /// and the codecs decode those that are credentials as [`Value::Secret`](crate::wire::Value::Secret).
    fn is_secret(&self, _path: &FieldPath<'_>, _value: Value<'_>) -> bool {
        false
    }

    /// Overwrites `secret`, which is part of a key or of a text value, such as the password in a URI.
    fn replace_text(&mut self, copy: &mut RedactedCopy<'_>, secret: &[u8]);

    /// Overwrites the value of `field`, whose bytes `field.raw` are in the given `encoding`. The replacement must
    /// decode as one value of the same length. Nulls and booleans cannot hold a secret and are never passed.
    fn replace_value(&mut self, copy: &mut RedactedCopy<'_>, field: &Field<'_>, encoding: ValueEncoding);
}

/// The name of a field, linked to the names of the fields that contain it.
#[derive(Clone, Copy)]
pub struct FieldPath<'a> {
    /// The field name or map key. It is empty for a list element.
    pub name: &'a [u8],
    /// The enclosing map or list, or `None` for a top-level field such as `headers` or `client_properties`.
    pub parent: Option<&'a FieldPath<'a>>,
}

/// The wire format of [`Field::raw`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ValueEncoding {
    /// An AMQP 0-9-1 method argument or content property, which has no type tag.
    V091Field,
    /// A value in an AMQP 0-9-1 table or array, which starts with a type tag.
    V091TableValue,
    /// An AMQP 1.0 value.
    V10,
}

/// A writable copy of a decoded buffer, addressed by the subslices that decoded fields borrow from the original.
pub struct RedactedCopy<'a> {
    original: &'a [u8],
    bytes: &'a mut [u8],
}

impl<'a> RedactedCopy<'a> {
    pub(super) fn new(original: &'a [u8], bytes: &'a mut [u8]) -> Self {
        debug_assert_eq!(original.len(), bytes.len(), "the copy must have the length of the original");
        Self { original, bytes }
    }

    /// Returns the offsets of `subslice` in the original, or `None` if the codec supplied it, as it does field names.
    pub fn find_range(&self, subslice: &[u8]) -> Option<Range<usize>> {
        find_subslice_range(self.original, subslice)
    }

    /// Returns the copy of `subslice`, or an empty slice if `subslice` is not part of the original.
    pub fn get_mut(&mut self, subslice: &[u8]) -> &mut [u8] {
        self.find_range(subslice).map_or(&mut [], |range| &mut self.bytes[range])
    }
}
