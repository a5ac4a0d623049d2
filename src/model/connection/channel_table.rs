//! The channels of one connection, and the mapping from channel numbers to them.

use std::ops::Deref;

use foldhash::HashMap;

use crate::base::{PerSide, Side};
use crate::model::ids::ChannelId;

/// Nearly all connections use only channel numbers below this, which are looked up without hashing.
const INLINE_NUMBER_COUNT: usize = 8;

/// The channels of a connection. It dereferences to their ids in opening order, some of which may be evicted.
///
/// In AMQP 1.0 each side numbers its own end of a session. In AMQP 0-9-1 all numbers belong to the client.
#[derive(Default)]
pub struct ChannelTable {
    /// The number of channels that have not ended.
    pub open_count: u32,
    /// The highest value of `open_count` so far.
    pub peak_count: u32,
    ids: Vec<ChannelId>,
    /// The number of entries in `ids` whose channel has been evicted.
    evicted_count: usize,
    by_low_number: PerSide<[ChannelId; INLINE_NUMBER_COUNT]>,
    by_high_number: HashMap<(Side, u16), ChannelId>,
}

impl ChannelTable {
    /// Returns the channel to which `side` last assigned `number`, or a null id. The channel may have ended.
    #[inline]
    pub(crate) fn find_by_number(&self, side: Side, number: u16) -> ChannelId {
        match self.by_low_number[side].get(usize::from(number)) {
            Some(&channel_id) => channel_id,
            None => self.by_high_number.get(&(side, number)).copied().unwrap_or_default(),
        }
    }

    pub(crate) fn assign_number(&mut self, side: Side, number: u16, channel_id: ChannelId) {
        if let Some(slot) = self.by_low_number[side].get_mut(usize::from(number)) {
            *slot = channel_id;
        } else {
            self.by_high_number.insert((side, number), channel_id);
        }
    }

    /// Adds an open channel to which `side` has assigned `number`.
    pub(crate) fn insert(&mut self, side: Side, number: u16, channel_id: ChannelId) {
        self.assign_number(side, number, channel_id);
        self.ids.push(channel_id);
        self.open_count += 1;
        self.peak_count = self.peak_count.max(self.open_count);
    }

    /// Removes the open channel `channel_id`, as if the connection had never had it.
    pub(crate) fn remove_open(&mut self, channel_id: ChannelId, number: u16) {
        self.ids.retain(|&listed_id| listed_id != channel_id);
        self.open_count -= 1;
        for side in Side::BOTH {
            if self.find_by_number(side, number) == channel_id {
                self.assign_number(side, number, ChannelId::default());
            }
        }
    }

    pub(crate) fn record_channel_end(&mut self) {
        self.open_count -= 1;
    }

    /// Counts an evicted channel. Once most ids are stale, it retains only those for which `is_present` is true, so
    /// that an eviction takes amortized constant time.
    pub(crate) fn record_eviction(&mut self, is_present: impl Fn(ChannelId) -> bool) {
        self.evicted_count += 1;
        if self.evicted_count * 2 > self.ids.len() {
            self.ids.retain(|&channel_id| is_present(channel_id));
            self.evicted_count = 0;
        }
    }

    /// Frees the number mapping of a connection that can receive no more frames.
    pub(crate) fn clear_numbers(&mut self) {
        self.by_low_number = PerSide::default();
        self.by_high_number = HashMap::default();
    }

    /// Removes and returns all ids, for the eviction of the whole connection.
    pub(crate) fn take_ids(&mut self) -> Vec<ChannelId> {
        std::mem::take(&mut self.ids)
    }
}

impl Deref for ChannelTable {
    type Target = [ChannelId];

    fn deref(&self) -> &[ChannelId] {
        &self.ids
    }
}
