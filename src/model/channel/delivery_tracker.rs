//! Tracks the delivery tags of a channel: which are outstanding, and how the others were closed.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::sequence_map::SequenceMap;
use crate::base::Timestamp;
use crate::model::settlement::{Delivery, Settlement};

const MAX_CLOSED_TAGS: usize = 128;
const MAX_DELIVERED_RANGES: usize = 1024;
/// The longest time for which a delivery is assumed to be in flight from the broker to the client.
const MAX_IN_FLIGHT_TIME: Duration = Duration::from_millis(250);

/// A tag that is no longer outstanding.
#[derive(Clone, Copy, Debug)]
pub struct ClosedTag {
    pub tag: u64,
    /// This is `None` if the delivery is not in the capture.
    pub delivery: Option<Delivery>,
    /// This is `None` if the delivery needed no ack.
    pub settlement: Option<Settlement>,
}

/// The reason why a tag is not outstanding.
#[derive(Clone, Copy, Debug)]
pub enum TagState {
    /// The tag has been settled. The record is `None` if it has been evicted.
    Settled(Option<ClosedTag>),
    /// The delivery needed no ack. It is `None` if its record has been evicted.
    AutoAcked(Option<Delivery>),
    /// The tag precedes a `basic.recover`, which requeued every outstanding delivery.
    Recovered,
    /// The capture has neither a delivery nor a settlement with the tag.
    Unseen,
}

/// Consecutive tags that were delivered with the same acknowledgement mode.
struct DeliveredRange {
    tags: RangeInclusive<u64>,
    needs_ack: bool,
}

/// The delivery tags of a channel.
///
/// An outstanding tag is *unverified* if it may have been settled by a frame that the capture does not have or that
/// does not name it. Unverified tags are not included in any unacked count.
#[derive(Default)]
pub struct DeliveryTracker {
    /// The deliveries that need an ack and have not been settled, by tag. It includes unverified tags.
    pub outstanding: SequenceMap<Delivery>,
    /// The tag of the latest delivery.
    pub highest_tag: Option<u64>,
    /// All tags below this one are unverified.
    unverified_below: u64,
    /// New deliveries are unverified until this time.
    unverified_until: Timestamp,
    /// All tags below this one precede a `basic.recover`.
    recovered_below: u64,
    /// The settlements of the open transaction, in the order in which they were sent.
    uncommitted: Vec<(Delivery, Settlement)>,
    /// The most recently closed tags, oldest first.
    closed_tags: VecDeque<ClosedTag>,
    /// The tags that have been delivered, oldest first. They reach further back than `closed_tags`.
    delivered_ranges: VecDeque<DeliveredRange>,
}

impl DeliveryTracker {
    /// The largest number of outstanding tags that are retained when it is unknown whether they await a settlement.
    pub(crate) const MAX_UNVERIFIED_TAGS: usize = 4_096;

    /// Iterates over the outstanding deliveries that are not unverified, oldest first.
    pub fn iter_unacked(&self) -> impl DoubleEndedIterator<Item = &Delivery> {
        self.iter_unacked_from(0)
    }

    /// Iterates like [`Self::iter_unacked`], but starts at `first_tag`.
    pub fn iter_unacked_from(&self, first_tag: u64) -> impl DoubleEndedIterator<Item = &Delivery> {
        self.outstanding.iter_from(self.unverified_below.max(first_tag))
    }

    /// Iterates over the most recently closed tags, newest first.
    pub fn iter_closed_tags(&self) -> impl Iterator<Item = &ClosedTag> {
        self.closed_tags.iter().rev()
    }

    /// Returns why `tag` is not outstanding.
    ///
    /// A direct reply can share its tag with the next delivery. A settled delivery therefore takes precedence, and
    /// otherwise the newest record does.
    pub fn get_tag_state(&self, tag: u64) -> TagState {
        let iter_records = || self.iter_closed_tags().filter(|record| record.tag == tag);
        let iter_settled = || iter_records().filter(|record| record.settlement.is_some());
        if let Some(record) = iter_settled().find(|record| record.delivery.is_some()) {
            return TagState::Settled(Some(*record));
        }
        let range = self.delivered_ranges.iter().rfind(|range| range.tags.contains(&tag));
        match range.map(|range| range.needs_ack) {
            Some(false) => TagState::AutoAcked(iter_records().find_map(|record| record.delivery)),
            _ if tag < self.recovered_below => TagState::Recovered,
            Some(true) => TagState::Settled(None),
            None => iter_settled().last().map_or(TagState::Unseen, |record| TagState::Settled(Some(*record))),
        }
    }

    /// Returns whether the outstanding `tag` is known not to have been settled.
    #[inline]
    pub(crate) fn is_verified(&self, tag: u64) -> bool {
        tag >= self.unverified_below
    }

    /// Returns whether a delivery at `time` may have been in flight during a frame that settled all tags.
    #[inline]
    pub(crate) fn may_have_been_in_flight(&self, time: Timestamp) -> bool {
        time < self.unverified_until
    }

    /// Adds a new delivery. It is outstanding if it `needs_ack`, and closed otherwise.
    #[inline]
    pub(crate) fn insert(&mut self, delivery: Delivery, needs_ack: bool) {
        let tag = delivery.tag;
        self.highest_tag = Some(tag);
        if needs_ack {
            self.outstanding.insert(tag, delivery);
        } else {
            self.record_closed_tag(ClosedTag { tag, delivery: Some(delivery), settlement: None });
        }
        if let Some(range) = self.delivered_ranges.back_mut()
            && range.needs_ack == needs_ack
            && tag.wrapping_sub(*range.tags.end()) <= 1
        {
            range.tags = *range.tags.start()..=tag;
        } else {
            if self.delivered_ranges.len() == MAX_DELIVERED_RANGES {
                self.delivered_ranges.pop_front();
            }
            self.delivered_ranges.push_back(DeliveredRange { tags: tag..=tag, needs_ack });
        }
    }

    /// Makes `delivery` outstanding although its tag was recorded as closed.
    pub(crate) fn reopen_tag(&mut self, delivery: Delivery) {
        self.closed_tags.retain(|record| record.tag != delivery.tag);
        self.outstanding.insert(delivery.tag, delivery);
    }

    /// Replaces the outstanding delivery with the tag of `completed`, whose message has been correlated.
    #[inline]
    pub(crate) fn update(&mut self, completed: &Delivery) {
        if let Some(delivery) = self.outstanding.get_mut(completed.tag) {
            delivery.trace = completed.trace;
            delivery.copy = completed.copy;
        }
    }

    /// Closes the lowest outstanding tag in `tags` with `settlement`, and advances the start of `tags` past it.
    #[inline(always)]
    pub(crate) fn settle_next(&mut self, tags: &mut RangeInclusive<u64>, settlement: &Settlement) -> Option<Delivery> {
        let delivery = self.outstanding.remove_first_in(tags)?;
        self.record_closed_tag(ClosedTag {
            tag: delivery.tag,
            delivery: Some(delivery),
            settlement: Some(*settlement),
        });
        Some(delivery)
    }

    /// Records a settlement whose delivery is not in the capture, so that a repetition of it is detected.
    pub(crate) fn record_unmatched_settlement(&mut self, settlement: Settlement) {
        self.record_closed_tag(ClosedTag { tag: settlement.tag, delivery: None, settlement: Some(settlement) });
    }

    #[inline]
    fn record_closed_tag(&mut self, record: ClosedTag) {
        if self.closed_tags.len() == MAX_CLOSED_TAGS {
            self.closed_tags.pop_front();
        }
        self.closed_tags.push_back(record);
    }

    /// Holds back a settlement until its transaction is committed.
    pub(crate) fn defer_settlement(&mut self, delivery: Delivery, settlement: Settlement) {
        self.uncommitted.push((delivery, settlement));
    }

    /// Removes and returns the settlements of the open transaction.
    pub(crate) fn take_uncommitted(&mut self) -> Vec<(Delivery, Settlement)> {
        std::mem::take(&mut self.uncommitted)
    }

    pub(super) fn count_uncommitted(&self) -> u64 {
        self.uncommitted.len() as u64
    }

    /// Makes the tags that the open transaction has settled outstanding again.
    pub(crate) fn roll_back(&mut self) {
        while let Some((delivery, _)) = self.uncommitted.pop() {
            self.reopen_tag(delivery);
        }
    }

    /// Records a frame at `time` that settles all tags. The broker also applies it to the deliveries that are still in
    /// flight, so the deliveries that follow it closely are unverified.
    pub(crate) fn record_settle_all(&mut self, time: Timestamp) {
        self.unverified_until = time + MAX_IN_FLIGHT_TIME;
    }

    /// Records a `basic.recover` at `time`. The tag sequence continues after it.
    pub(crate) fn record_recovery(&mut self, time: Timestamp) {
        self.recovered_below = self.get_next_tag();
        self.record_settle_all(time);
    }

    /// Records `basic.recover-ok`. The broker sends it after the requeue, so every later delivery is outstanding.
    pub(crate) fn finish_recovery(&mut self) {
        self.unverified_until = Timestamp::default();
    }

    /// Marks all tags that have been delivered so far as unverified.
    pub(crate) fn mark_unverified(&mut self) {
        self.unverified_below = self.get_next_tag();
    }

    /// Handles a gap in the client's frames, which may have settled any outstanding tag.
    pub(super) fn handle_client_gap(&mut self) {
        self.mark_unverified();
        if self.outstanding.len() > Self::MAX_UNVERIFIED_TAGS {
            self.clear_tags();
        }
    }

    fn get_next_tag(&self) -> u64 {
        self.highest_tag.map_or(0, |highest_tag| highest_tag.saturating_add(1))
    }

    /// Drops the records of closed tags and frees their memory.
    pub(super) fn clear_history(&mut self) {
        self.closed_tags = VecDeque::new();
        self.delivered_ranges = VecDeque::new();
    }

    /// Drops all outstanding and closed tags and frees their memory.
    pub(super) fn clear_tags(&mut self) {
        self.outstanding = SequenceMap::default();
        self.uncommitted = Vec::new();
        self.clear_history();
    }
}
