//! Finds a stuck delivery from before the capture: a tag that a consumer skips while it settles in order.

use foldhash::HashMap;

use super::measurement::measure_stall;
use crate::base::Side;
use crate::base::text::HumanDuration;
use crate::model::{Channel, ChannelId, ConsumerId, Model, Settlement};
use crate::rules::engine::{ChannelContext, OccurrenceHandle, Rule, RuleContext};

/// The number of captured deliveries that must be settled in order to rule out concurrent handlers.
const MIN_ORDERED_SETTLEMENTS: u64 = 5;

/// The settlements of a midstream channel whose deliveries precede the capture.
struct EarlySettlements {
    latest: Settlement,
    /// The two consecutive settlements between which the first tag is missing.
    first_skip: Option<[Settlement; 2]>,
    /// Whether each settlement has named one tag, higher than the previous one.
    is_ordered: bool,
    handle: Option<OccurrenceHandle>,
}

/// The channels that have settled a delivery from before the capture.
#[derive(Default)]
pub struct SkippedTagMonitor {
    channels: HashMap<ChannelId, EarlySettlements>,
}

impl SkippedTagMonitor {
    /// Records `settlement`, whose delivery is not in the capture.
    pub fn record_settlement(&mut self, context: &ChannelContext, settlement: &Settlement) {
        if context.channel.opened.is_some() || context.connection.is_v10() {
            return;
        }
        let first = EarlySettlements { latest: *settlement, first_skip: None, is_ordered: true, handle: None };
        let early = self.channels.entry(context.channel_id).and_modify(|early| {
            early.is_ordered &= settlement.tag > early.latest.tag;
            if early.is_ordered && settlement.tag - early.latest.tag > 1 {
                early.first_skip.get_or_insert([early.latest, *settlement]);
            }
            early.latest = *settlement;
        });
        early.or_insert(first).is_ordered &= !settlement.multiple;
    }

    /// Opens or withdraws an occurrence of `rule` for each open channel, and finalizes those of the other channels.
    pub fn scan_channels(&mut self, context: &mut RuleContext, rule: &'static Rule) {
        self.channels.retain(|&channel_id, early| {
            let Some(mut context) = context.create_channel_context(channel_id) else {
                early.handle.into_iter().for_each(|handle| context.finalize_occurrence(handle));
                return false;
            };
            if context.channel.ended.is_none() && !context.connection.is_released {
                early.check_skip(&mut context, rule);
            }
            true
        });
    }

    /// Checks the event's channel, which has just ended.
    pub fn check_ended_channel(&mut self, context: &mut ChannelContext, rule: &'static Rule) {
        if let Some(early) = self.channels.get_mut(&context.channel_id) {
            early.check_skip(context, rule);
        }
    }
}

impl EarlySettlements {
    fn check_skip(&mut self, context: &mut ChannelContext, rule: &'static Rule) {
        let Some([before, after]) = self.first_skip else { return };
        let Some(consumer_id) = find_ordered_consumer(context.model, context.channel).filter(|_| self.is_ordered)
        else {
            if let Some(handle) = self.handle.take() {
                context.withdraw_occurrence(handle, "the channel settles out of order, or has another consumer");
            }
            return;
        };
        let threshold = context.thresholds.stuck_delivery.0;
        let Some(age) = measure_stall(context, rule, before.packet_ref, threshold).filter(|_| self.handle.is_none())
        else {
            return;
        };
        let tag = before.tag + 1;
        let message = format!(
            "delivery tag {tag} was skipped and left unsettled for over {}, while all others were settled in order",
            HumanDuration(age)
        );
        let occurrence = context
            .create_occurrence(message)
            .with_queue(context.get_queue_name(consumer_id))
            .with_evidence(
                [before, after]
                    .map(|settlement| context.create_frame_evidence(Side::Client, &settlement.to_frame_ref())),
            )
            .mark_suspected("its delivery precedes the capture, and so may its ack")
            .with_cost("the message is not processed");
        self.handle = Some(context.open_occurrence(rule, context.get_queue_key(consumer_id), occurrence));
    }
}

/// Returns the only consumer of `channel`, if it settles its deliveries one by one and in order.
fn find_ordered_consumer(model: &Model, channel: &Channel) -> Option<ConsumerId> {
    let &[consumer_id] = &channel.consumers[..] else { return None };
    let consumer = &model.consumers[consumer_id];
    let settled_count = consumer.stats.volume.message_count.saturating_sub(consumer.unacked_count.into());
    let is_ordered = !consumer.has_unordered_settlement && !consumer.holds_scheduled_messages;
    (is_ordered && consumer.needs_ack == Some(true) && settled_count >= MIN_ORDERED_SETTLEMENTS).then_some(consumer_id)
}
