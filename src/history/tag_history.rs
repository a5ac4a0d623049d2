//! Builds the tag spans of every channel from model events.

use slotmap::SecondaryMap;

use super::tag_span::{ChannelTags, MAX_TAG_SPANS, TagKind, TagOutcome, TagSpan, UnmatchedSettlement};
use crate::model::{ChannelId, EventKind, Model, ModelEvent, TagState};

/// The [`TagSpan::multiple_tag`] of every confirm. Events do not report the `multiple` flag of a confirm, so all spans
/// that end in the same packet count as ended by one frame.
const CONFIRM_MULTIPLE_TAG: Option<u64> = Some(0);

/// The tag spans of all channels, limited to about [`MAX_TAG_SPANS`] in total.
#[derive(Default)]
pub struct TagHistory {
    /// The spans of each channel, indexed by [`TagKind`].
    channels: SecondaryMap<ChannelId, [ChannelTags; TagKind::ALL.len()]>,
    /// An estimate of the total number of spans, which triggers eviction.
    span_count: usize,
}

impl TagHistory {
    /// Returns the spans of `kind` on `channel_id`, or `None` if there are none.
    pub fn get_channel_tags(&self, channel_id: ChannelId, kind: TagKind) -> Option<&ChannelTags> {
        self.channels.get(channel_id).map(|by_kind| &by_kind[kind as usize]).filter(|tags| !tags.spans.is_empty())
    }

    #[inline]
    pub(super) fn handle_event(&mut self, model: &Model, event: &ModelEvent<'_>) {
        let ModelEvent { packet_ref, channel_id, .. } = *event;
        match event.kind {
            EventKind::Delivered { message, delivery, needs_ack, .. } => {
                let span = TagSpan {
                    end: (!needs_ack).then_some((delivery.packet_ref, TagOutcome::AutoAcked)),
                    is_redelivered: message.metadata.is_redelivered,
                    message_id: delivery.trace.to_message_number(),
                    ..TagSpan::new(delivery.tag, Some(delivery.packet_ref))
                };
                self.update_tags(channel_id, TagKind::Delivery, |tags| tags.start_span(span));
                self.count_new_span(model);
            }
            EventKind::Settled { delivery, settlement } => {
                let outcome = TagOutcome::Settled(settlement.outcome);
                let multiple_tag = settlement.multiple.then_some(settlement.tag);
                self.update_tags(channel_id, TagKind::Delivery, |tags| {
                    tags.end_span(delivery.tag, settlement.packet_ref, outcome, multiple_tag);
                });
            }
            EventKind::Abandoned(delivery) => self.update_tags(channel_id, TagKind::Delivery, |tags| {
                tags.end_span(delivery.tag, packet_ref, TagOutcome::Abandoned, None);
            }),
            EventKind::UnmatchedSettlement { settlement, tag_state } => {
                let is_gap_free =
                    model.channels.get(channel_id).is_some_and(|channel| model.is_channel_gap_free(channel));
                let is_inconclusive = !is_gap_free && matches!(tag_state, TagState::Unseen);
                let unmatched = UnmatchedSettlement { settlement: *settlement, is_inconclusive };
                self.update_tags(channel_id, TagKind::Delivery, |tags| tags.add_unmatched_settlement(unmatched));
                self.count_new_span(model);
            }
            EventKind::Published { confirm_number: Some(number), first_frame, trace_id, .. } => {
                let span =
                    TagSpan { message_id: trace_id.to_message_number(), ..TagSpan::new(number, Some(first_frame)) };
                self.update_tags(channel_id, TagKind::Confirm, |tags| tags.start_span(span));
                self.count_new_span(model);
            }
            EventKind::Confirmed { confirm_number, .. } => self.update_tags(channel_id, TagKind::Confirm, |tags| {
                tags.end_span(confirm_number, packet_ref, TagOutcome::Confirmed, CONFIRM_MULTIPLE_TAG);
            }),
            EventKind::Nacked { publish: Some(publish), .. } => {
                self.update_tags(channel_id, TagKind::Confirm, |tags| {
                    tags.end_span(publish.number, packet_ref, TagOutcome::Nacked, CONFIRM_MULTIPLE_TAG);
                })
            }
            _ => {}
        }
    }

    /// Calls `update` on the spans of `kind` on `channel_id`, unless that id is null or stale.
    fn update_tags(&mut self, channel_id: ChannelId, kind: TagKind, update: impl FnOnce(&mut ChannelTags)) {
        if let Some(entry) = self.channels.entry(channel_id) {
            update(&mut entry.or_default()[kind as usize]);
        }
    }

    fn count_new_span(&mut self, model: &Model) {
        self.span_count += 1;
        if self.span_count > MAX_TAG_SPANS {
            self.evict_spans(model);
        }
    }

    /// Drops the channels that `model` no longer has, and halves those that hold more than a quarter of an equal share.
    fn evict_spans(&mut self, model: &Model) {
        self.channels.retain(|channel_id, _| model.channels.contains_key(channel_id));
        let eviction_threshold = MAX_TAG_SPANS / 4 / self.channels.len().max(1);
        let mut retained_count = 0;
        for tags in self.channels.values_mut().flatten() {
            if tags.spans.len() > eviction_threshold {
                tags.evict_half();
            }
            retained_count += tags.spans.len();
        }
        // The cap keeps evictions at least a quarter of the limit apart, even if this one freed little.
        self.span_count = retained_count.min(MAX_TAG_SPANS * 3 / 4);
    }
}
