//! The lifetimes of the delivery tags, or of the confirm numbers, of one channel.

use crate::base::{PacketRef, Side, Timestamp};
use crate::model::{Settlement, SettlementOutcome};

/// The maximum number of spans of all channels together.
pub(super) const MAX_TAG_SPANS: usize = 600_000;
/// At this many spans a channel reserves capacity for [`MAX_TAG_SPANS`], since further growth would copy them while the
/// UI waits for the lock.
const PREALLOCATION_THRESHOLD: usize = 1 << 16;
/// The number of spans on each side of an invalid settlement that eviction retains with it.
const FAULT_CONTEXT_SPANS: usize = 32;

/// One of the two independent tag sequences of a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TagKind {
    /// The delivery tags, which the client settles.
    Delivery,
    /// The confirm numbers of publishes, which the broker acks or nacks.
    Confirm,
}

impl TagKind {
    pub const ALL: [Self; 2] = [Self::Delivery, Self::Confirm];

    /// Returns the side that sends the messages that these tags identify.
    pub fn get_sender(self) -> Side {
        match self {
            Self::Delivery => Side::Broker,
            Self::Confirm => Side::Client,
        }
    }
}

/// The reason why a tag is no longer outstanding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TagOutcome {
    Settled(SettlementOutcome),
    /// The delivery needed no ack.
    AutoAcked,
    /// The channel ended while the delivery was unsettled.
    Abandoned,
    Confirmed,
    Nacked,
}

impl TagOutcome {
    fn is_success(self) -> bool {
        matches!(self, Self::Settled(SettlementOutcome::Acked) | Self::AutoAcked | Self::Confirmed)
    }
}

/// A settlement of a tag that was not outstanding.
#[derive(Clone, Copy)]
pub struct UnmatchedSettlement {
    pub settlement: Settlement,
    /// Whether the delivery may lie before the capture or in a gap, in which case the settlement may be valid.
    pub is_inconclusive: bool,
}

/// The lifetime of one tag.
#[derive(Clone)]
pub struct TagSpan {
    pub tag: u64,
    /// The packet of the delivery or publish, or `None` if it is not in the capture.
    pub start: Option<PacketRef>,
    /// The packet that ended the span and the outcome, or `None` while the tag is outstanding.
    pub end: Option<(PacketRef, TagOutcome)>,
    /// The tag in the frame that ended the span, if that frame may have ended several spans.
    pub multiple_tag: Option<u64>,
    /// The first settlement of this tag that came while it was not outstanding.
    pub unmatched_settlement: Option<Box<UnmatchedSettlement>>,
    /// The sequential id of the message.
    pub message_id: Option<u64>,
    pub is_redelivered: bool,
}

impl TagSpan {
    pub(super) fn new(tag: u64, start: Option<PacketRef>) -> Self {
        Self {
            tag,
            start,
            end: None,
            multiple_tag: None,
            unmatched_settlement: None,
            message_id: None,
            is_redelivered: false,
        }
    }

    /// Returns a copy without the settlements after `time`, for a paused view.
    pub fn clone_at_time(&self, time: Timestamp) -> Self {
        let unmatched_settlement =
            self.unmatched_settlement.clone().filter(|unmatched| unmatched.settlement.packet_ref.time <= time);
        Self { end: self.end.filter(|(packet_ref, _)| packet_ref.time <= time), unmatched_settlement, ..*self }
    }

    pub fn has_invalid_settlement(&self) -> bool {
        self.unmatched_settlement.as_ref().is_some_and(|unmatched| !unmatched.is_inconclusive)
    }

    /// Returns whether the tag was settled invalidly, is still outstanding, or ended other than by an ack or a confirm.
    pub fn is_anomalous(&self) -> bool {
        let has_succeeded = self.end.is_some_and(|(_, outcome)| outcome.is_success());
        self.has_invalid_settlement() || (self.start.is_some() && !has_succeeded)
    }
}

/// The spans of one [`TagKind`] on one channel.
#[derive(Default)]
pub struct ChannelTags {
    /// The retained spans, in ascending order of their tags.
    pub spans: Vec<TagSpan>,
    /// The number of spans that have been evicted.
    pub omitted_count: u64,
    pub invalid_settlement_count: u64,
    /// The number of requeues, rejections, nacks and abandoned deliveries.
    pub failure_count: u64,
}

impl ChannelTags {
    /// Returns the index of a span with `tag`, or else the index at which such a span would be inserted.
    pub fn find_index(&self, tag: u64) -> usize {
        // Recent tags are consecutive, so their distance from the last tag gives the index without a search.
        let distance = self.spans.last().and_then(|last| last.tag.checked_sub(tag));
        match distance.and_then(|distance| (self.spans.len() - 1).checked_sub(distance as usize)) {
            Some(index) if self.spans[index].tag == tag => index,
            _ => self.spans.partition_point(|span| span.tag < tag),
        }
    }

    /// Returns the span with `tag`, if it is retained.
    pub fn find_span(&self, tag: u64) -> Option<&TagSpan> {
        self.spans.get(self.find_index(tag)).filter(|span| span.tag == tag)
    }

    pub(super) fn start_span(&mut self, span: TagSpan) {
        if self.spans.len() == PREALLOCATION_THRESHOLD {
            self.spans.reserve_exact(MAX_TAG_SPANS - PREALLOCATION_THRESHOLD);
        }
        match self.spans.last() {
            // An unmatched settlement named a tag that had not been delivered yet.
            Some(last) if last.tag > span.tag && last.start.is_none() => {
                self.spans.insert(self.find_index(span.tag), span);
            }
            // The tags have restarted, so the channel was reopened within a gap.
            Some(last) if last.tag > span.tag => {
                self.omitted_count += self.spans.len() as u64;
                self.spans = vec![span];
            }
            _ => self.spans.push(span),
        }
    }

    /// Ends the outstanding span with `tag`, if it is retained.
    pub(super) fn end_span(&mut self, tag: u64, packet_ref: PacketRef, outcome: TagOutcome, multiple_tag: Option<u64>) {
        self.failure_count += u64::from(!outcome.is_success());
        // A direct reply can share its tag with the next delivery, so both neighbors are candidates too.
        let first_candidate = self.find_index(tag).saturating_sub(1);
        let mut candidates = self.spans.iter_mut().skip(first_candidate).take(3);
        if let Some(span) = candidates.find(|span| span.tag == tag && span.end.is_none()) {
            span.end = Some((packet_ref, outcome));
            span.multiple_tag = multiple_tag;
        }
    }

    /// Attaches `unmatched` to the span of its tag, which is created without a start if it does not exist.
    pub(super) fn add_unmatched_settlement(&mut self, unmatched: UnmatchedSettlement) {
        let tag = unmatched.settlement.tag;
        let index = self.find_index(tag);
        if self.spans.get(index).is_none_or(|span| span.tag != tag) {
            self.spans.insert(index, TagSpan::new(tag, None));
        }
        self.invalid_settlement_count += u64::from(!unmatched.is_inconclusive);
        self.spans[index].unmatched_settlement.get_or_insert_with(|| Box::new(unmatched));
    }

    /// Retains the newest quarter of the spans and at most as many older ones: first those around an invalid
    /// settlement, then the anomalous ones, and then the oldest.
    pub(super) fn evict_half(&mut self) {
        let span_count = self.spans.len();
        let quarter = span_count.div_ceil(4);
        let older_count = span_count - quarter;
        let spans = &self.spans;
        let around_faults = (0..older_count)
            .filter(|&index| spans[index].has_invalid_settlement())
            .flat_map(|index| index.saturating_sub(FAULT_CONTEXT_SPANS)..span_count.min(index + FAULT_CONTEXT_SPANS));
        let anomalous = (0..older_count).filter(|&index| spans[index].is_anomalous());
        let oldest = 0..older_count.min(FAULT_CONTEXT_SPANS);

        let mut retained_flags = vec![false; span_count];
        retained_flags[older_count..].fill(true);
        for index in around_faults.chain(anomalous).chain(oldest).take(quarter) {
            retained_flags[index] = true;
        }
        let mut retained_flags = retained_flags.into_iter();
        self.spans.retain(|_| retained_flags.next() == Some(true));
        if span_count < PREALLOCATION_THRESHOLD {
            self.spans.shrink_to_fit();
        }
        self.omitted_count += (span_count - self.spans.len()) as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::SettlementMethod;

    #[test]
    fn eviction_retains_a_double_ack_an_outstanding_tag_and_the_newest_tags() {
        let mut tags = ChannelTags::default();
        let packet_ref = PacketRef::default();
        for tag in 1..=1000 {
            tags.start_span(TagSpan::new(tag, Some(packet_ref)));
            if tag != 500 {
                tags.end_span(tag, packet_ref, TagOutcome::Settled(SettlementOutcome::Acked), None);
            }
        }
        let settlement = Settlement {
            packet_ref,
            method: SettlementMethod::Ack,
            tag: 300,
            multiple: false,
            outcome: SettlementOutcome::Acked,
            counters: Default::default(),
        };
        tags.add_unmatched_settlement(UnmatchedSettlement { settlement, is_inconclusive: false });
        tags.evict_half();
        assert!([1, 299, 300, 301, 500, 751, 1000].into_iter().all(|tag| tags.find_span(tag).is_some()));
        assert!(tags.find_span(600).is_none());
        assert!(tags.spans.len() <= 500);
        assert_eq!(tags.omitted_count + tags.spans.len() as u64, 1000);
    }
}
