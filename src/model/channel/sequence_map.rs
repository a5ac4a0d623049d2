//! A sorted map for sequence numbers that are inserted in ascending order and removed in any order.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

/// Before the buffer grows, it is compacted if it has more than this many tombstones per entry.
const MAX_TOMBSTONE_RATIO_ON_GROWTH: usize = 1;
/// After a removal, the buffer is compacted if it has more than this many tombstones per entry.
const MAX_TOMBSTONE_RATIO_ON_REMOVAL: usize = 7;
/// This many tombstones are always tolerated, so that a small map is not compacted repeatedly.
const TOMBSTONE_ALLOWANCE: usize = 64;
/// The first step of the exponential search, and the factor by which each further step grows.
const SEARCH_STEP_FACTOR: usize = 4;

/// A map from delivery tags or confirm numbers to values.
///
/// A removed entry leaves a tombstone, so that the index of a number remains its distance from the first number.
/// In-order insertion and removal take constant time, and any other order takes amortized logarithmic time.
pub struct SequenceMap<T> {
    /// The slots are sorted by number. Neither the first nor the last one is a tombstone.
    slots: VecDeque<Slot<T>>,
    /// The number of slots that are not tombstones.
    len: usize,
}

struct Slot<T> {
    number: u64,
    /// This is `None` in a tombstone.
    value: Option<T>,
}

impl<T> Default for SequenceMap<T> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), len: 0 }
    }
}

impl<T> SequenceMap<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn get(&self, number: u64) -> Option<&T> {
        self.slots.get(self.find_index(number)).filter(|slot| slot.number == number)?.value.as_ref()
    }

    /// Returns the value of `number`. The most recently appended entry is found without a search.
    #[inline]
    pub fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        let is_last = self.slots.back().is_some_and(|last| last.number == number);
        let index = if is_last { self.slots.len() - 1 } else { self.find_index(number) };
        self.slots.get_mut(index).filter(|slot| slot.number == number)?.value.as_mut()
    }

    /// Iterates over the values in ascending order of their numbers.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.iter_from(0)
    }

    /// Iterates over the values whose numbers are `first_number` or higher, in ascending order.
    pub fn iter_from(&self, first_number: u64) -> impl DoubleEndedIterator<Item = &T> {
        self.slots.range(self.find_index(first_number)..).filter_map(|slot| slot.value.as_ref())
    }

    /// Inserts or replaces the value of `number`.
    ///
    /// The slow path only reserves a slot and never receives `value`. Passing it would force the caller to assemble
    /// it on the stack, and copying it from there causes a store-forwarding stall.
    #[inline(always)]
    pub fn insert(&mut self, number: u64, value: T) {
        let is_highest = self.slots.back().is_none_or(|last| last.number < number);
        let index = if is_highest && self.slots.len() < self.slots.capacity() {
            self.slots.push_back(Slot { number, value: None });
            self.slots.len() - 1
        } else {
            self.reserve_slot(number)
        };
        self.len += usize::from(self.slots[index].value.is_none());
        self.slots[index].value = Some(value);
    }

    /// Removes the entry with the lowest number in `numbers`, and advances the start of `numbers` past it.
    #[inline(always)]
    pub fn remove_first_in(&mut self, numbers: &mut RangeInclusive<u64>) -> Option<T> {
        let is_in_order = self.slots.front()?.number >= *numbers.start();
        let index = if is_in_order { 0 } else { self.find_first_index_in(numbers)? };
        let slot = self.slots.get_mut(index).filter(|slot| slot.number <= *numbers.end())?;
        let value = slot.value.take()?;
        *numbers = slot.number.saturating_add(1)..=*numbers.end();
        self.len -= 1;
        if index == 0 {
            self.slots.pop_front();
        }
        if self.slots.len() > self.len {
            self.trim_tombstones();
        }
        Some(value)
    }

    /// Returns the index of the slot of `number`, inserting an empty slot if there is none.
    #[cold]
    fn reserve_slot(&mut self, number: u64) -> usize {
        if self.slots.len() == self.slots.capacity() {
            self.compact_if_tombstones_exceed(MAX_TOMBSTONE_RATIO_ON_GROWTH);
        }
        let index = self.find_index(number);
        if self.slots.get(index).is_none_or(|slot| slot.number != number) {
            self.slots.insert(index, Slot { number, value: None });
        }
        index
    }

    /// Returns the index of the first slot whose number is `number` or higher, or the slot count if there is none.
    #[inline]
    fn find_index(&self, number: u64) -> usize {
        let first_number = self.slots.front().map_or(number, |first| first.number);
        let distance = number.saturating_sub(first_number) as usize;
        if distance == 0 || self.slots.get(distance).is_some_and(|slot| slot.number == number) {
            distance
        } else {
            self.search_index(number)
        }
    }

    /// Implements [`Self::find_index`] for a `number` above the first one, when the numbers are not consecutive.
    ///
    /// The numbers that remain after compaction are spread about evenly, so it interpolates a starting point and
    /// searches exponentially from there. A plain binary search over a million slots would miss the cache at nearly
    /// every step.
    fn search_index(&self, number: u64) -> usize {
        let get_number = |index: usize| self.slots[index].number;
        let last_index = self.slots.len() - 1;
        if number > get_number(last_index) {
            return self.slots.len();
        }
        let fraction = (number - get_number(0)) as f64 / (get_number(last_index) - get_number(0)) as f64;
        let mut low = (fraction * last_index as f64) as usize;
        let mut high = low;
        let mut step = SEARCH_STEP_FACTOR;
        while get_number(low) >= number {
            high = low;
            low = low.saturating_sub(step);
            step *= SEARCH_STEP_FACTOR;
        }
        while get_number(high) < number {
            low = high;
            high = (high + step).min(last_index);
            step *= SEARCH_STEP_FACTOR;
        }
        // From here on, `get_number(low) < number <= get_number(high)`.
        while high - low > 1 {
            let middle = low.midpoint(high);
            if get_number(middle) < number {
                low = middle;
            } else {
                high = middle;
            }
        }
        high
    }

    /// Returns the index of the first slot in `numbers` that is not a tombstone.
    #[inline(never)]
    fn find_first_index_in(&self, numbers: &RangeInclusive<u64>) -> Option<usize> {
        let start_index = self.find_index(*numbers.start());
        let mut candidates = self.slots.range(start_index..).take_while(|slot| slot.number <= *numbers.end());
        Some(start_index + candidates.position(|slot| slot.value.is_some())?)
    }

    /// Restores the invariant that neither end is a tombstone, and compacts the buffer if it is very sparse.
    #[inline(never)]
    fn trim_tombstones(&mut self) {
        while self.slots.pop_front_if(|slot| slot.value.is_none()).is_some() {}
        while self.slots.pop_back_if(|slot| slot.value.is_none()).is_some() {}
        self.compact_if_tombstones_exceed(MAX_TOMBSTONE_RATIO_ON_REMOVAL);
    }

    #[inline(never)]
    fn compact_if_tombstones_exceed(&mut self, tombstones_per_entry: usize) {
        let tombstone_count = self.slots.len() - self.len;
        if tombstone_count > tombstones_per_entry * self.len + TOMBSTONE_ALLOWANCE {
            self.slots.retain(|slot| slot.value.is_some());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn agrees_with_a_sorted_set(
            operations in prop::collection::vec((prop::bool::weighted(2.0 / 3.0), 0..300u64, 0..4u64), 0..600),
        ) {
            let mut map = SequenceMap::default();
            let mut reference = BTreeSet::new();
            for (is_insertion, number, range_width) in operations {
                if is_insertion {
                    map.insert(number, number);
                    reference.insert(number);
                } else {
                    let mut numbers = number..=number + range_width;
                    let expected: Vec<_> = reference.extract_if(numbers.clone(), |_| true).collect();
                    let removed: Vec<_> = std::iter::from_fn(|| map.remove_first_in(&mut numbers)).collect();
                    prop_assert_eq!(removed, expected);
                }
                prop_assert_eq!(map.len(), reference.len());
                prop_assert_eq!(map.get(number), reference.get(&number));
            }
            prop_assert!(map.iter().eq(&reference));
        }
    }
}
