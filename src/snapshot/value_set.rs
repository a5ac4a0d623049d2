//! The set of values that one setting had during a run.

use std::collections::{BTreeSet, btree_set};
use std::ops::{Deref, DerefMut};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An ordered set that is serialized as a bare value if it has exactly one element, which is the usual case, and as an
/// array otherwise.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(from = "RawValueSet<T>", into = "RawValueSet<T>")]
#[schemars(inline, description = "")]
pub struct ValueSet<T: Ord + Clone>(BTreeSet<T>);

/// The serialized form of a [`ValueSet`].
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a value of this key's type, or an array of such values")]
#[schemars(inline, description = "")]
enum RawValueSet<T: Ord> {
    Single(T),
    Multiple(BTreeSet<T>),
}

impl<T: Ord + Clone> From<RawValueSet<T>> for ValueSet<T> {
    fn from(raw: RawValueSet<T>) -> Self {
        match raw {
            RawValueSet::Single(value) => Self([value].into()),
            RawValueSet::Multiple(values) => Self(values),
        }
    }
}

impl<T: Ord + Clone> From<ValueSet<T>> for RawValueSet<T> {
    fn from(ValueSet(values): ValueSet<T>) -> Self {
        match values.first() {
            Some(value) if values.len() == 1 => Self::Single(value.clone()),
            _ => Self::Multiple(values),
        }
    }
}

// A derived `Default` would require `T: Default`.
impl<T: Ord + Clone> Default for ValueSet<T> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<T: Ord + Clone> Deref for ValueSet<T> {
    type Target = BTreeSet<T>;

    fn deref(&self) -> &BTreeSet<T> {
        &self.0
    }
}

impl<T: Ord + Clone> DerefMut for ValueSet<T> {
    fn deref_mut(&mut self) -> &mut BTreeSet<T> {
        &mut self.0
    }
}

impl<'a, T: Ord + Clone> IntoIterator for &'a ValueSet<T> {
    type Item = &'a T;
    type IntoIter = btree_set::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
