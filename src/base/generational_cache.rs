//! A bounded map that evicts the keys that have not been inserted recently.

use std::hash::Hash;

use foldhash::HashMap;

/// The number of entries in each generation. It is the capacity of a hash table with 8,192 buckets.
const MAX_ENTRIES_PER_GENERATION: usize = 7_168;

/// When `current` is full it replaces `previous`, which evicts unused keys without tracking their age.
pub struct GenerationalCache<Key, Value> {
    current: HashMap<Key, Value>,
    previous: HashMap<Key, Value>,
}

impl<Key, Value> Default for GenerationalCache<Key, Value> {
    fn default() -> Self {
        Self { current: HashMap::default(), previous: HashMap::default() }
    }
}

impl<Key: Hash + Eq, Value> GenerationalCache<Key, Value> {
    pub fn get(&self, key: &Key) -> Option<&Value> {
        self.current.get(key).or_else(|| self.previous.get(key))
    }

    pub fn insert(&mut self, key: Key, value: Value) {
        self.rotate_if_full();
        self.current.insert(key, value);
    }

    /// Makes `key` recent. `create_value` is called if the current generation does not have it.
    pub fn refresh_with(&mut self, key: Key, create_value: impl FnOnce() -> Value) {
        self.rotate_if_full();
        self.current.entry(key).or_insert_with(create_value);
    }

    fn rotate_if_full(&mut self) {
        if self.current.len() >= MAX_ENTRIES_PER_GENERATION {
            std::mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
        }
    }
}
