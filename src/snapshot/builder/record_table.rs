//! A map whose values can also be addressed by a stable index.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

/// Stores records by key. A caller caches the index of a record, so that it need not build the key for each message.
pub struct RecordTable<K, V> {
    indices: BTreeMap<K, usize>,
    records: Vec<V>,
}

// A derived `Default` would require `K: Default`.
impl<K, V> Default for RecordTable<K, V> {
    fn default() -> Self {
        Self { indices: BTreeMap::new(), records: Vec::new() }
    }
}

impl<K: Ord, V: Default> RecordTable<K, V> {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Returns the index of the record for `key`, and inserts a default record if there is none.
    pub fn get_or_insert_index(&mut self, key: K) -> usize {
        *self.indices.entry(key).or_insert_with(|| {
            self.records.push(V::default());
            self.records.len() - 1
        })
    }

    /// Iterates over all keys and their records, in key order.
    pub fn into_entries(self) -> impl Iterator<Item = (K, V)> {
        let Self { indices, mut records } = self;
        indices.into_iter().map(move |(key, index)| (key, std::mem::take(&mut records[index])))
    }
}

impl<K, V> Index<usize> for RecordTable<K, V> {
    type Output = V;

    fn index(&self, index: usize) -> &V {
        &self.records[index]
    }
}

impl<K, V> IndexMut<usize> for RecordTable<K, V> {
    fn index_mut(&mut self, index: usize) -> &mut V {
        &mut self.records[index]
    }
}
