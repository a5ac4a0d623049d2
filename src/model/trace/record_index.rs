//! A hash index from the keys of records to their ids.
//!
//! A general-purpose table needs two cache misses per lookup, doubles when it grows, and exists twice while it does.
//! This one has one bucket per cache line, can be prefetched, and is rebuilt in place at a size of its own choice.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use super::record::{CompactIndex, RecordId};
use crate::base::cpu_cache;

const SLOT_COUNT: usize = 15;
/// The successive sizes. The fourth holds the window of recent messages, and the fifth a million pending ones.
const BUCKET_COUNTS: [usize; 6] = [16, 512, 8_192, 32_768, 86_016, 262_144];
/// The index grows at this average number of entries per bucket.
const MAX_BUCKET_LOAD: usize = 13;
const EMPTY_TAG: u8 = 0;
/// Each byte of this mask has its lowest bit set.
const BYTE_LOW_BITS: u128 = u128::MAX / 0xff;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Bucket {
    /// One byte of the hash of each entry. The last byte counts the entries that have overflowed past this bucket, and
    /// stays at its maximum once it is there.
    tags: [u8; SLOT_COUNT + 1],
    ids: [CompactIndex; SLOT_COUNT],
}

impl Bucket {
    const EMPTY: Self = Self { tags: [EMPTY_TAG; SLOT_COUNT + 1], ids: [CompactIndex::NONE; SLOT_COUNT] };

    /// Iterates over the slots that have `tag`, by comparing all tags at once.
    #[inline]
    fn iter_slots(&self, tag: u8) -> impl Iterator<Item = usize> + use<> {
        let low_bits = BYTE_LOW_BITS * 0x7f;
        let differences = u128::from_le_bytes(self.tags) ^ (BYTE_LOW_BITS * u128::from(tag));
        // The top bit of a byte remains set only if the byte is zero.
        let mut matches = !(((differences & low_bits) + low_bits) | differences | low_bits) & (u128::MAX >> u8::BITS);
        std::iter::from_fn(move || {
            let slot = (matches != 0).then(|| (matches.trailing_zeros() / u8::BITS) as usize)?;
            matches &= matches - 1;
            Some(slot)
        })
    }

    #[inline]
    fn get_id(&self, slot: usize) -> RecordId {
        RecordId::from_index(self.ids[slot].get())
    }

    #[inline]
    fn add_overflow(&mut self, change: i8) {
        let count = &mut self.tags[SLOT_COUNT];
        if *count < u8::MAX {
            *count = count.saturating_add_signed(change);
        }
    }
}

pub(super) struct RecordIndex {
    buckets: Vec<Bucket>,
    entry_count: usize,
    hasher: RandomState,
}

impl Default for RecordIndex {
    fn default() -> Self {
        Self { buckets: vec![Bucket::EMPTY; BUCKET_COUNTS[0]], entry_count: 0, hasher: RandomState::default() }
    }
}

impl RecordIndex {
    /// Returns the first bucket and the tag of `key`.
    #[inline]
    fn locate(&self, key: u32) -> (usize, u8) {
        let hash = self.hasher.hash_one(key);
        ((((hash >> u32::BITS) * self.buckets.len() as u64) >> u32::BITS) as usize, (hash as u8).max(EMPTY_TAG + 1))
    }

    #[inline]
    fn get_next_bucket(&self, index: usize) -> usize {
        if index + 1 == self.buckets.len() { 0 } else { index + 1 }
    }

    #[inline]
    pub fn prefetch(&self, key: u32) {
        cpu_cache::prefetch(&self.buckets[self.locate(key).0].tags[0]);
    }

    /// Returns the first id that satisfies `predicate`, which is called for each id with `key` and for a few others.
    #[inline]
    pub fn find(&self, key: u32, mut predicate: impl FnMut(RecordId) -> bool) -> Option<RecordId> {
        self.find_slot(key, &mut predicate).map(|(index, slot)| self.buckets[index].get_id(slot))
    }

    #[inline]
    fn find_slot(&self, key: u32, mut predicate: impl FnMut(RecordId) -> bool) -> Option<(usize, usize)> {
        let (mut index, tag) = self.locate(key);
        for _ in 0..self.buckets.len() {
            let bucket = &self.buckets[index];
            if let Some(slot) = bucket.iter_slots(tag).find(|&slot| predicate(bucket.get_id(slot))) {
                return Some((index, slot));
            }
            if bucket.tags[SLOT_COUNT] == 0 {
                break;
            }
            index = self.get_next_bucket(index);
        }
        None
    }

    /// Returns whether [`Self::clear_and_grow`] must precede the next insertion.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.entry_count >= self.buckets.len() * MAX_BUCKET_LOAD
    }

    /// Empties the index and enlarges it. The caller must insert all entries again.
    pub fn clear_and_grow(&mut self) {
        let previous_count = self.buckets.len();
        let bucket_count =
            BUCKET_COUNTS.into_iter().find(|&count| count > previous_count).unwrap_or(2 * previous_count);
        self.buckets.clear();
        // Untouched capacity takes no physical memory.
        if previous_count == BUCKET_COUNTS[1] {
            self.buckets.reserve_exact(BUCKET_COUNTS[BUCKET_COUNTS.len() - 1]);
        }
        self.buckets.resize(bucket_count, Bucket::EMPTY);
        self.entry_count = 0;
    }

    #[inline]
    pub fn insert(&mut self, key: u32, id: RecordId) {
        let (mut index, tag) = self.locate(key);
        self.entry_count += 1;
        loop {
            let bucket = &mut self.buckets[index];
            if let Some(slot) = bucket.iter_slots(EMPTY_TAG).next() {
                bucket.tags[slot] = tag;
                bucket.ids[slot] = CompactIndex::new(id.to_index());
                return;
            }
            bucket.add_overflow(1);
            index = self.get_next_bucket(index);
        }
    }

    /// Replaces the entry of `key` and `id` with `successor`, or removes it if there is none.
    #[inline]
    pub fn replace(&mut self, key: u32, id: RecordId, successor: Option<RecordId>) {
        let Some((found_index, slot)) = self.find_slot(key, |listed| listed == id) else { return };
        if let Some(successor) = successor {
            self.buckets[found_index].ids[slot] = CompactIndex::new(successor.to_index());
            return;
        }
        self.buckets[found_index].tags[slot] = EMPTY_TAG;
        self.entry_count -= 1;
        let (mut index, _) = self.locate(key);
        while index != found_index {
            self.buckets[index].add_overflow(-1);
            index = self.get_next_bucket(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_that_overflow_their_bucket_are_found_until_they_are_removed() {
        let mut index = RecordIndex::default();
        // Forty ids share each key, which overflows at least two buckets.
        let entries: Vec<_> = (0..200).map(|number| (number as u32 / 40, RecordId::from_index(number))).collect();
        for &(key, id) in &entries {
            index.insert(key, id);
        }
        for (removed_count, &(removed_key, removed_id)) in entries.iter().enumerate() {
            index.replace(removed_key, removed_id, None);
            for (position, &(key, id)) in entries.iter().enumerate() {
                assert_eq!(index.find(key, |listed| listed == id).is_some(), position > removed_count);
            }
        }
        assert!(index.buckets.iter().all(|bucket| bucket.tags == Bucket::EMPTY.tags));
    }
}
