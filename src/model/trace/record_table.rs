//! The flat array of records, and its index by identity.
//!
//! Records with equal identities form a group, oldest first. The index lists only the first record of a group.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::identity::Identity;
use super::record::{CompactIndex, Record, RecordFlags, RecordId};
use super::record_index::RecordIndex;
use crate::base::Limit;

/// The number of identities that share a key. Further ones, as with a constant message id, get a key of their own.
const MAX_VARIANTS_PER_KEY: usize = 4;
/// When the array outgrows this length, it reserves its final size. Untouched capacity takes no physical memory.
const MAX_INCREMENTAL_LENGTH: usize = 4_096;

/// The records with one identity.
#[derive(Default)]
struct Group {
    members: VecDeque<RecordId>,
    /// The number of members that have been removed from the front.
    removed_count: usize,
    /// The position at which each search resumes, counting removed members, sorted by search key.
    cursors: SmallVec<[(u64, usize); 1]>,
}

/// The result of [`RecordTable::look_up`].
#[derive(Clone, Copy)]
pub(super) struct Lookup {
    /// The oldest record with the identity.
    pub first: Option<RecordId>,
    /// The identity under which a new record is stored.
    stored_identity: Identity,
}

#[derive(Default)]
pub(super) struct RecordTable {
    records: Vec<Record>,
    /// The most recently released record. Its `number_bits` is the index of the previous one, or its own index.
    last_released: Option<RecordId>,
    index: RecordIndex,
    groups: HashMap<Identity, Group>,
    /// Whether any key has exceeded `MAX_VARIANTS_PER_KEY`.
    has_derived_keys: bool,
}

impl RecordTable {
    /// Returns the length of the array, including released records.
    pub fn get_slot_count(&self) -> usize {
        self.records.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(|record| !record.is_released())
    }

    /// Loads the part of the index that a lookup of `identity` reads into the CPU cache.
    #[inline]
    pub fn prefetch(&self, identity: Identity) {
        self.index.prefetch(identity.key);
    }

    #[inline]
    pub fn look_up(&self, identity: Identity) -> Lookup {
        let mut variant_count = 0;
        let first = self.index.find(identity.key, |id| {
            variant_count += usize::from(self[id].identity.key == identity.key);
            self[id].identity == identity
        });
        if first.is_some() {
            return Lookup { first, stored_identity: identity };
        }
        if self.has_derived_keys || variant_count >= MAX_VARIANTS_PER_KEY {
            return self.look_up_derived_key(identity, variant_count >= MAX_VARIANTS_PER_KEY);
        }
        Lookup { first: None, stored_identity: identity }
    }

    #[cold]
    fn look_up_derived_key(&self, identity: Identity, is_key_full: bool) -> Lookup {
        let derived = identity.with_variant_in_key();
        let first = self.index.find(derived.key, |id| self[id].identity == derived);
        Lookup { first, stored_identity: if first.is_some() || is_key_full { derived } else { identity } }
    }

    /// Returns the first records of the identities that [`Identity::is_similar_to`] `identity`.
    pub fn find_similar(&self, identity: Identity, has_id: bool) -> SmallVec<[RecordId; MAX_VARIANTS_PER_KEY]> {
        let mut ids = SmallVec::new();
        self.index.find(identity.key, |id| {
            if self[id].identity != identity && self[id].identity.is_similar_to(identity, has_id) {
                ids.push(id);
            }
            false
        });
        // The order of the index depends on its random seed.
        ids.sort_unstable_by_key(|&id: &RecordId| (self[id].number_bits, self[id].identity.variant));
        ids
    }

    /// Inserts `record`. `lookup` is the result for its identity, and the table must not have changed since.
    #[inline]
    pub fn insert(&mut self, mut record: Record, lookup: Lookup) -> RecordId {
        self.has_derived_keys |= record.identity != lookup.stored_identity;
        record.identity = lookup.stored_identity;
        if self.index.is_full() {
            self.rebuild_index();
        }
        let id = self.allocate(record);
        match lookup.first {
            None => self.index.insert(record.identity.key, id),
            Some(first) => self.append_to_group(first, id),
        }
        id
    }

    #[cold]
    fn rebuild_index(&mut self) {
        self.index.clear_and_grow();
        for (index, record) in self.records.iter().enumerate() {
            if !record.is_released() && !record.has_flag(RecordFlags::GROUPED) {
                self.index.insert(record.identity.key, RecordId::from_index(index));
            }
        }
        for (identity, group) in &self.groups {
            self.index.insert(identity.key, group.members[0]);
        }
    }

    #[inline]
    fn allocate(&mut self, record: Record) -> RecordId {
        if let Some(id) = self.last_released {
            let previous_id = RecordId::from_index(self[id].number_bits as usize);
            self.last_released = (previous_id != id).then_some(previous_id);
            self[id] = record;
            return id;
        }
        if self.records.len() == MAX_INCREMENTAL_LENGTH {
            self.records.reserve_exact(2 * Limit::PendingMessages.get_value());
        }
        self.records.push(record);
        RecordId::from_index(self.records.len() - 1)
    }

    fn append_to_group(&mut self, first: RecordId, id: RecordId) {
        self[first].flags.insert(RecordFlags::GROUPED);
        self[id].flags.insert(RecordFlags::GROUPED);
        let group = self.groups.entry(self[first].identity).or_default();
        if group.members.is_empty() {
            group.members.push_back(first);
        }
        group.members.push_back(id);
    }

    /// Iterates over the records that have the identity of `first`, newest first.
    pub fn iter_newest_first(&self, first: RecordId) -> impl Iterator<Item = RecordId> {
        let group = self[first].has_flag(RecordFlags::GROUPED).then(|| &self.groups[&self[first].identity]);
        group.into_iter().flat_map(|group| group.members.iter().rev().copied()).chain(group.is_none().then_some(first))
    }

    /// Returns the members of the group of `first`, oldest first.
    pub fn get_members(&self, first: RecordId) -> &VecDeque<RecordId> {
        &self.groups[&self[first].identity].members
    }

    /// Iterates over the members of the group of `first` from the cursor of `search_key` on, with their positions.
    pub fn iter_from_cursor(&self, first: RecordId, search_key: u64) -> impl Iterator<Item = (usize, RecordId)> {
        let group = &self.groups[&self[first].identity];
        let cursor_index = group.cursors.binary_search_by_key(&search_key, |&(key, _)| key);
        let start = cursor_index.map_or(0, |index| group.cursors[index].1).max(group.removed_count);
        (start..).zip(group.members.range(start - group.removed_count..).copied())
    }

    /// Makes the search with `search_key` in the group of `first` resume at `position`, or else after the last member.
    pub fn set_cursor(&mut self, first: RecordId, search_key: u64, position: Option<usize>) {
        let Some(group) = self.groups.get_mut(&self.records[first.to_index()].identity) else { return };
        let position = position.unwrap_or(group.removed_count + group.members.len());
        match group.cursors.binary_search_by_key(&search_key, |&(key, _)| key) {
            Ok(index) => group.cursors[index].1 = position,
            Err(index) => group.cursors.insert(index, (search_key, position)),
        }
    }

    /// Makes every search start again, because records that it has skipped may match now.
    pub fn clear_cursors(&mut self) {
        self.groups.values_mut().for_each(|group| group.cursors.clear());
    }

    /// Returns whether [`Self::release`] can release `id`. It cannot while an older identical record exists.
    #[inline]
    pub fn can_release(&self, id: RecordId) -> bool {
        !self[id].has_flag(RecordFlags::GROUPED) || self.groups[&self[id].identity].members.front() == Some(&id)
    }

    #[inline]
    pub fn release(&mut self, id: RecordId) {
        let identity = self[id].identity;
        let successor = if self[id].has_flag(RecordFlags::GROUPED) { self.pop_group_front(identity) } else { None };
        self.replace_index_entry(id, successor);
        self.free_slot(id);
    }

    /// Releases `ids`, whatever their positions in their groups.
    pub fn release_all(&mut self, ids: &[RecordId]) {
        for &id in ids {
            if !self[id].has_flag(RecordFlags::GROUPED) {
                self.replace_index_entry(id, None);
            }
            self.free_slot(id);
        }
        let mut groups = std::mem::take(&mut self.groups);
        groups.retain(|_, group| {
            let (first, previous_length) = (group.members[0], group.members.len());
            group.members.retain(|&id| !self[id].is_released());
            if group.members.len() < previous_length {
                group.cursors.clear();
                self.replace_index_entry(first, group.members.front().copied());
            }
            !group.members.is_empty()
        });
        self.groups = groups;
    }

    /// Removes the first member of a group, and returns the next one.
    fn pop_group_front(&mut self, identity: Identity) -> Option<RecordId> {
        let group = self.groups.get_mut(&identity)?;
        group.members.pop_front();
        group.removed_count += 1;
        let successor = group.members.front().copied();
        if successor.is_none() {
            self.groups.remove(&identity);
        }
        successor
    }

    #[inline]
    fn replace_index_entry(&mut self, id: RecordId, successor: Option<RecordId>) {
        self.index.replace(self[id].identity.key, id, successor);
    }

    #[inline]
    fn free_slot(&mut self, id: RecordId) {
        self[id].origin = CompactIndex::NONE;
        self[id].flags = RecordFlags::empty();
        self[id].number_bits = self.last_released.replace(id).unwrap_or(id).to_index() as u32;
    }
}

impl Index<RecordId> for RecordTable {
    type Output = Record;

    #[inline]
    fn index(&self, id: RecordId) -> &Record {
        &self.records[id.to_index()]
    }
}

impl IndexMut<RecordId> for RecordTable {
    #[inline]
    fn index_mut(&mut self, id: RecordId) -> &mut Record {
        &mut self.records[id.to_index()]
    }
}
