//! Stores which copies of a message have been delivered, in one byte of its record wherever that suffices.
//!
//! A copy is identified by its index. The indexes below `bound_count` are the queues that known bindings route the
//! message to, and the others are queues that were observed to deliver messages from its exchange.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::record::{Record, RecordFlags, RecordId};

/// A value of `Record::delivered` below this one is a bit mask. A value from this one on is one index plus this value.
const FIRST_SINGLE_INDEX: u8 = 0x80;
const MASK_BIT_COUNT: usize = FIRST_SINGLE_INDEX.trailing_zeros() as usize;
/// The value of `Record::delivered` if the indexes are in a [`SparseBitSet`].
const SPILLED: u8 = u8::MAX;
const WORD_BIT_COUNT: usize = u32::BITS as usize;

/// The nonzero words of a bit set, sorted by word index.
#[derive(Default)]
struct SparseBitSet {
    words: SmallVec<[(u32, u32); 2]>,
    /// The number of members below `bound_count`.
    bound_member_count: u32,
    has_unbound_member: bool,
}

impl SparseBitSet {
    fn find_word(&self, index: usize) -> Result<usize, usize> {
        self.words.binary_search_by_key(&(index / WORD_BIT_COUNT), |&(word_index, _)| word_index as usize)
    }

    fn contains(&self, index: usize) -> bool {
        self.find_word(index).is_ok_and(|position| self.words[position].1 >> (index % WORD_BIT_COUNT) & 1 != 0)
    }

    /// Inserts `index`, which must not be a member.
    fn insert(&mut self, index: usize, bound_count: usize) {
        let bit = 1 << (index % WORD_BIT_COUNT);
        match self.find_word(index) {
            Ok(position) => self.words[position].1 |= bit,
            Err(position) => self.words.insert(position, ((index / WORD_BIT_COUNT) as u32, bit)),
        }
        self.bound_member_count += u32::from(index < bound_count);
        self.has_unbound_member |= index >= bound_count;
    }
}

/// The sets that do not fit in their records.
#[derive(Default)]
pub(super) struct DeliveredCopies(HashMap<RecordId, SparseBitSet>);

impl DeliveredCopies {
    #[inline]
    pub fn contains(&self, id: RecordId, record: &Record, index: usize, bound_count: usize) -> bool {
        (index < bound_count && record.has_flag(RecordFlags::BOUND_COPIES_DELIVERED))
            || match record.delivered {
                SPILLED => self.0[&id].contains(index),
                inline => is_inline_member(inline, index),
            }
    }

    /// Inserts `index`, which must not be a member.
    #[inline]
    pub fn insert(&mut self, id: RecordId, record: &mut Record, index: usize, bound_count: usize) {
        if index < MASK_BIT_COUNT && record.delivered < FIRST_SINGLE_INDEX {
            record.delivered |= 1 << index;
            if index < bound_count && record.delivered.trailing_ones() as usize >= bound_count {
                record.flags.insert(RecordFlags::BOUND_COPIES_DELIVERED);
            }
        } else {
            self.insert_beyond_mask(id, record, index, bound_count);
        }
    }

    fn insert_beyond_mask(&mut self, id: RecordId, record: &mut Record, index: usize, bound_count: usize) {
        let single_index_count = usize::from(SPILLED - FIRST_SINGLE_INDEX);
        if record.delivered == 0 && index < single_index_count {
            record.delivered = FIRST_SINGLE_INDEX + index as u8;
            return;
        }
        let inline = std::mem::replace(&mut record.delivered, SPILLED);
        let set = self.0.entry(id).or_insert_with(|| {
            let mut set = SparseBitSet::default();
            for member in (0..single_index_count).filter(|&member| is_inline_member(inline, member)) {
                set.insert(member, bound_count);
            }
            set
        });
        set.insert(index, bound_count);
        if index < bound_count && set.bound_member_count as usize == bound_count {
            record.flags.insert(RecordFlags::BOUND_COPIES_DELIVERED);
            if !set.has_unbound_member {
                self.clear(id, record);
            }
        }
    }

    /// Frees the set of `record`.
    #[inline]
    pub fn clear(&mut self, id: RecordId, record: &mut Record) {
        if std::mem::take(&mut record.delivered) == SPILLED {
            self.0.remove(&id);
        }
    }
}

#[inline]
fn is_inline_member(inline: u8, index: usize) -> bool {
    match inline.checked_sub(FIRST_SINGLE_INDEX) {
        Some(single_index) => usize::from(single_index) == index,
        None => index < MASK_BIT_COUNT && inline >> index & 1 != 0,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::TestRunner;

    use super::*;
    use crate::model::trace::identity::Identity;
    use crate::model::trace::record::CompactIndex;

    #[test]
    fn membership_equals_that_of_a_plain_set_in_every_encoding() {
        let cases = (0..12_usize, 1..200_usize).prop_flat_map(|(bound_count, unbound_index)| {
            let indexes: Vec<_> =
                (0..bound_count).chain([0, 1, 40].map(|gap| bound_count + unbound_index + gap)).collect();
            (Just(bound_count), Just(indexes).prop_shuffle())
        });
        let result = TestRunner::deterministic().run(&cases, |(bound_count, indexes)| {
            let id = RecordId::from_index(0);
            let mut copies = DeliveredCopies::default();
            let mut record = Record {
                identity: Identity::new(0, None, None),
                number_bits: 0,
                time_offset: 0,
                packet_offset: 0,
                publish_digest: 0,
                origin: CompactIndex::new(0),
                destination: CompactIndex::new(0),
                delivered: 0,
                flags: RecordFlags::empty(),
            };
            for count in 1..=indexes.len() {
                let inserted = &indexes[..count];
                copies.insert(id, &mut record, inserted[count - 1], bound_count);
                for index in 0..260 {
                    prop_assert_eq!(copies.contains(id, &record, index, bound_count), inserted.contains(&index));
                }
                let is_complete = bound_count > 0 && (0..bound_count).all(|index| inserted.contains(&index));
                prop_assert_eq!(record.has_flag(RecordFlags::BOUND_COPIES_DELIVERED), is_complete);
            }
            Ok(())
        });
        result.unwrap();
    }
}
