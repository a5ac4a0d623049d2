//! Reports deliveries that stay unsettled and links that stay without credit.
//!
//! No frame marks these conditions, so every open channel is scanned on each tick and once more when it ends.

mod ack_timeout;
mod credit;
mod measurement;
mod reported_window;
mod skipped_tags;
mod window;

use std::collections::hash_map::Entry;
use std::time::Duration;

pub(super) use ack_timeout::is_cancelled_by_timeout;
use ack_timeout::{TimeoutAction, raise_consumer_timeout};
use credit::{CREDIT_STARVED, CreditMonitor};
use foldhash::HashMap;
use measurement::{find_connection_stall_reason, measure_stall};
use reported_window::ReportedWindowMonitor;
use skipped_tags::SkippedTagMonitor;
use window::{find_full_window, has_waiting_messages};

use super::engine::{ChannelContext, Decision, OccurrenceHandle, Rule, RuleContext, RuleGroup, declare_rules};
use crate::base::text::{HumanDuration, format_count};
use crate::base::{PacketRef, Side};
use crate::model::{ChannelId, CloseCause, CloseFrame, Consumer, ConsumerId, Delivery, EventKind, TagState};

declare_rules! {
    STUCK_DELIVERY = "stuck-delivery", Warning, Consumers, nondeterministic {
        when: "A delivery is unsettled for 30 s, far beyond its consumer's usual pace, while later tags are settled. A \
               note if a consumer with no prefetch limit settles nothing at all, or if one that settles in order \
               skips a tag from before the capture.",
        why: "Some path through the handler never settles. Each such delivery takes up a place in the prefetch window \
              for good, until the consumer stalls or the broker's timeout closes the channel.",
        fix: "ack or nack on every path through the handler, also after an exception or an early return",
    }
    PREFETCH_STALL = "prefetch-stall", Warning, Consumers, nondeterministic {
        when: "The prefetch window is full and nothing is settled for 30 s, far beyond the consumer's usual pace if it \
               has one. A note if the prefetch count is not in the capture, and the consumer has never held more.",
        why: "The broker sends this consumer nothing more until it settles something. It looks connected and idle \
              while its queue grows. The finding is withdrawn if the consumer turns out to be just that slow.",
        fix: "make sure that every delivery is acked or nacked, and look for a handler that hangs",
    }
}

/// Returns the rules of this module and its submodules.
pub(super) fn list_rules() -> Vec<&'static Rule> {
    [RULES, ack_timeout::RULES, credit::RULES].concat()
}

/// The maximum number of unsettled deliveries that one scan of a channel skips, which bounds the cost of a tick.
const MAX_SKIPPED_DELIVERIES: usize = 64;
/// A delay is unusual only if it exceeds this multiple of the consumer's maximum ack time.
const MAX_ACK_TIME_FACTOR: u32 = 2;
/// A delay is unusual only if it exceeds this multiple of the consumer's median ack time.
const MEDIAN_ACK_TIME_FACTOR: u32 = 10;
/// A stall is withdrawn if it turns out to be shorter than this multiple of the consumer's median ack time.
const WITHDRAWAL_ACK_TIME_FACTOR: u32 = 5;

/// The provisional `stuck-delivery` occurrence of a consumer that settles later deliveries.
struct StuckDelivery {
    handle: OccurrenceHandle,
    /// The tag of the first stuck delivery, which the occurrence describes.
    tag: u64,
}

/// The provisional occurrence for a consumer that has made no progress since `start`.
struct Stall {
    handle: OccurrenceHandle,
    start: PacketRef,
    kind: StallKind,
}

/// The limit at which a consumer has stalled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StallKind {
    OwnWindow,
    SharedWindow,
    /// The consumer keeps receiving deliveries, but settles none.
    NoLimit,
}

/// The state of the rules about stalled consumers and links.
#[derive(Default)]
pub struct StallRules {
    stuck_deliveries: HashMap<ConsumerId, StuckDelivery>,
    stalled_consumers: HashMap<ConsumerId, Stall>,
    /// The lowest tag of each channel that has not been reported as stuck.
    next_unreported_tags: HashMap<ChannelId, u64>,
    credit: CreditMonitor,
    reported_windows: ReportedWindowMonitor,
    skipped_tags: SkippedTagMonitor,
}

impl RuleGroup for StallRules {
    #[inline(always)]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        match kind {
            EventKind::Tick => {
                self.scan_open_channels(context);
                self.skipped_tags.scan_channels(context, &STUCK_DELIVERY);
                self.finalize_evicted(context);
            }
            EventKind::Settled { delivery, .. }
                if !self.stuck_deliveries.is_empty() || !self.stalled_consumers.is_empty() =>
            {
                if let Some(mut context) = context.resolve_channel() {
                    self.handle_settlement(&mut context, delivery);
                }
            }
            EventKind::Delivered { delivery, needs_ack: true, .. } if !self.stalled_consumers.is_empty() => {
                if let Some(mut context) = context.resolve_channel() {
                    self.handle_delivery(&mut context, delivery);
                }
            }
            _ => {}
        }
    }

    fn handle_channel_event(&mut self, context: &mut ChannelContext, kind: &EventKind) {
        let is_timeout = |close: &CloseFrame| close.get_cause() == CloseCause::AckTimeout;
        match *kind {
            EventKind::ChannelClosing(close) if is_timeout(close) => {
                self.report_consumer_timeout(context, TimeoutAction::CloseChannel(close));
            }
            EventKind::Cancelled(consumer_id, Side::Broker) if is_cancelled_by_timeout(context, consumer_id) => {
                self.report_consumer_timeout(context, TimeoutAction::CancelConsumer(consumer_id));
            }
            EventKind::ChannelEnded if !context.channel.close.as_deref().is_some_and(is_timeout) => {
                self.scan_channel(context);
                self.skipped_tags.check_ended_channel(context, &STUCK_DELIVERY);
                self.next_unreported_tags.remove(&context.channel_id);
            }
            EventKind::UnmatchedSettlement { settlement, tag_state: TagState::Unseen } => {
                self.skipped_tags.record_settlement(context, settlement);
            }
            _ => {}
        }
    }
}

impl StallRules {
    fn scan_open_channels(&mut self, context: &mut RuleContext) {
        for (channel_id, channel) in &context.model.channels {
            if channel.ended.is_none()
                && channel.close.is_none()
                && (!channel.deliveries.outstanding.is_empty()
                    || channel.reported_unacked.is_some()
                    || channel.iter_links().next().is_some())
                && let Some(mut context) = context.create_channel_context(channel_id)
                && !context.connection.is_released
            {
                self.scan_channel(&mut context);
            }
        }
    }

    /// Finalizes the occurrences of the consumers and channels that the model has evicted.
    fn finalize_evicted(&mut self, context: &mut RuleContext) {
        let model = context.model;
        for (_, stuck) in self.stuck_deliveries.extract_if(|&id, _| !model.consumers.contains_key(id)) {
            context.finalize_occurrence(stuck.handle);
        }
        for (_, stall) in self.stalled_consumers.extract_if(|&id, _| !model.consumers.contains_key(id)) {
            context.finalize_occurrence(stall.handle);
        }
        self.credit.finalize_evicted(context);
        self.reported_windows.finalize_evicted(context);
    }

    fn scan_channel(&mut self, context: &mut ChannelContext) {
        let channel = context.channel;
        let min_threshold = context.thresholds.stuck_delivery.0.min(context.thresholds.prefetch_stall.0);
        let oldest = channel.iter_unacked().next();
        let has_old_delivery =
            oldest.is_some_and(|oldest| context.packet_ref.duration_since(oldest.packet_ref) >= min_threshold);
        if let Some(reason) = find_connection_stall_reason(context) {
            if has_old_delivery {
                context.log_decision(&STUCK_DELIVERY, Decision::Withheld, reason);
                context.log_decision(&PREFETCH_STALL, Decision::Withheld, reason);
            }
            if channel.iter_links().any(|link| link.out_of_credit_since.is_some()) {
                context.log_decision(&CREDIT_STARVED, Decision::Withheld, reason);
            }
            return;
        }

        for link in channel.iter_links() {
            self.credit.check_link_credit(context, link);
        }
        self.reported_windows.check_channel(context, &PREFETCH_STALL, check_unusual_delay);
        if has_old_delivery {
            self.check_stuck_deliveries(context);
            for &consumer_id in &channel.consumers {
                self.check_prefetch_window(context, consumer_id);
                self.check_unlimited_consumer(context, consumer_id);
            }
        }
    }

    /// Reports each old delivery whose consumer has settled a later one.
    fn check_stuck_deliveries(&mut self, context: &mut ChannelContext) {
        let first_tag = self.next_unreported_tags.get(&context.channel_id).copied().unwrap_or(0);
        let threshold = context.thresholds.stuck_delivery.0;
        let mut skipped_count = 0;
        for delivery in context.channel.deliveries.iter_unacked_from(first_tag) {
            let Some(age) = measure_stall(context, &STUCK_DELIVERY, delivery.packet_ref, threshold) else { break };
            if let Some(consumer) = context.model.consumers.get(delivery.consumer)
                && consumer.highest_settled_tag > delivery.tag
                && check_unusual_delay(context, &STUCK_DELIVERY, consumer, age)
            {
                self.next_unreported_tags.insert(context.channel_id, delivery.tag + 1);
                self.report_stuck_delivery(context, delivery, consumer, age);
            } else if skipped_count < MAX_SKIPPED_DELIVERIES {
                skipped_count += 1;
            } else {
                let reason = "the scan of the channel stopped at the limit on skipped deliveries";
                context.log_decision(&STUCK_DELIVERY, Decision::Withheld, reason);
                break;
            }
        }
    }

    /// Opens an occurrence for the first stuck delivery of `consumer`, and increments its count for each further one.
    fn report_stuck_delivery(
        &mut self,
        context: &mut ChannelContext,
        delivery: &Delivery,
        consumer: &Consumer,
        age: Duration,
    ) {
        if let Some(stuck) = self.stuck_deliveries.get(&delivery.consumer) {
            context.revise_occurrence(stuck.handle, |mut occurrence| {
                occurrence.count += 1;
                occurrence
            });
            return;
        }
        let message = format!(
            "delivery tag {} was left unsettled for over {}, while later ones took {}",
            delivery.tag,
            HumanDuration(age),
            HumanDuration(get_median_ack_time(consumer))
        );
        let label = context.select_by_protocol("basic.ack", "disposition");
        let has_window = consumer.prefetch > Some(0) || context.channel.shared_prefetch > Some(0);
        let later_settlement = consumer
            .last_settlement
            .map(|packet_ref| context.create_packet_evidence(packet_ref, Side::Client, label, "settles a later tag"));
        let occurrence = context
            .create_occurrence(message)
            .with_queue(context.get_queue_name(delivery.consumer))
            .with_tag(Some(delivery.tag))
            .with_evidence([context.create_delivery_evidence(delivery, ", not settled")])
            .with_evidence(later_settlement)
            .with_cost(if has_window {
                "the message is not processed, and keeps a place in the prefetch window"
            } else {
                "the message is not processed"
            });
        let handle = context.open_occurrence(&STUCK_DELIVERY, context.get_queue_key(delivery.consumer), occurrence);
        self.stuck_deliveries.insert(delivery.consumer, StuckDelivery { handle, tag: delivery.tag });
    }

    /// Opens or updates `prefetch-stall` if a consumer has a full prefetch window and settles nothing.
    fn check_prefetch_window(&mut self, context: &mut ChannelContext, consumer_id: ConsumerId) {
        let channel = context.channel;
        let consumer = &context.model.consumers[consumer_id];
        let Some(window) = find_full_window(context, consumer) else { return };
        let start = window.last_progress;
        let threshold = context.thresholds.prefetch_stall.0;
        let Some(duration) = measure_stall(context, &PREFETCH_STALL, start, threshold) else { return };
        if !check_unusual_delay(context, &PREFETCH_STALL, consumer, duration) {
            return;
        }

        let message = format!(
            "a consumer of {} has held {}, {}, and settled nothing for {}",
            context.describe_queue(consumer_id),
            format_count(consumer.unacked_count, "delivery"),
            window.describe(),
            HumanDuration(duration)
        );
        if let Some(stall) = self.stalled_consumers.get(&consumer_id) {
            context.revise_occurrence(stall.handle, |occurrence| occurrence.with_message(message));
            return;
        }
        let prefetch = window.limit;
        let qos = channel.last_qos.filter(|_| !window.is_inferred).map(|packet_ref| {
            context.create_packet_evidence(packet_ref, Side::Client, "basic.qos", format!("prefetch {prefetch}"))
        });
        let mut unacked = channel.iter_unacked().filter(|delivery| delivery.consumer == consumer_id);
        let occurrence = context
            .create_occurrence(message)
            .with_queue(context.get_queue_name(consumer_id))
            .with_evidence(qos)
            .with_evidence(unacked.next().map(|oldest| context.create_delivery_evidence(oldest, ", not settled")))
            .with_evidence(
                unacked.next_back().map(|newest| context.create_delivery_evidence(newest, ", fills the window")),
            )
            .mark_suspected_if(
                window.is_inferred || consumer.needs_ack.is_none(),
                "its prefetch count or its ack mode is not in the capture",
            )
            .with_cost("the consumer receives nothing more");
        let handle = context.open_occurrence(&PREFETCH_STALL, context.get_queue_key(consumer_id), occurrence);
        let kind = if window.is_shared { StallKind::SharedWindow } else { StallKind::OwnWindow };
        self.stalled_consumers.insert(consumer_id, Stall { handle, start, kind });
    }

    /// Opens `stuck-delivery` if a consumer without a prefetch limit has never settled anything. It is only suspected,
    /// because a missing ack is indistinguishable from a large batch.
    fn check_unlimited_consumer(&mut self, context: &mut ChannelContext, consumer_id: ConsumerId) {
        let consumer = &context.model.consumers[consumer_id];
        if consumer.prefetch != Some(0)
            || context.channel.shared_prefetch > Some(0)
            || consumer.unacked_count < 2
            || consumer.last_settlement.is_some()
            || self.stalled_consumers.contains_key(&consumer_id)
        {
            return;
        }
        let mut unacked = context.channel.iter_unacked().take(MAX_SKIPPED_DELIVERIES);
        let Some(oldest) = unacked.find(|delivery| delivery.consumer == consumer_id) else { return };
        let threshold = context.thresholds.stuck_delivery.0;
        let Some(age) = measure_stall(context, &STUCK_DELIVERY, oldest.packet_ref, threshold) else { return };
        if !check_unusual_delay(context, &STUCK_DELIVERY, consumer, age) {
            return;
        }

        let queue_phrase = context.describe_queue(consumer_id);
        let occurrence = context
            .create_occurrence(format!(
                "a consumer of {queue_phrase} has manual acks, but has settled none of its deliveries"
            ))
            .with_queue(context.get_queue_name(consumer_id))
            .with_evidence([context.create_delivery_evidence(oldest, ", not settled")])
            .mark_suspected("it may be collecting a batch")
            .with_cost("all of them come again when its channel closes")
            .with_fix("ack each message once it has been handled");
        let handle = context.open_occurrence(&STUCK_DELIVERY, context.get_queue_key(consumer_id), occurrence);
        self.stalled_consumers
            .insert(consumer_id, Stall { handle, start: oldest.packet_ref, kind: StallKind::NoLimit });
    }

    /// Ends the stalls of the full windows in which the broker has nevertheless sent `delivery`.
    fn handle_delivery(&mut self, context: &mut ChannelContext, delivery: &Delivery) {
        let consumers = &context.model.consumers;
        if consumers.get(delivery.consumer).is_none_or(|receiver| receiver.is_polling) {
            return;
        }
        let channel = context.channel;
        let may_share_window = channel.shared_prefetch > Some(0);
        let candidates =
            if may_share_window { &channel.consumers[..] } else { std::slice::from_ref(&delivery.consumer) };
        for &consumer_id in candidates {
            let Entry::Occupied(entry) = self.stalled_consumers.entry(consumer_id) else { continue };
            let is_in_window = match entry.get().kind {
                StallKind::OwnWindow => consumer_id == delivery.consumer,
                StallKind::SharedWindow => true,
                StallKind::NoLimit => false,
            };
            if !is_in_window {
                continue;
            }
            let stall = entry.remove();
            let last_settlement = candidates.iter().filter_map(|&id| consumers[id].last_settlement).max();
            // In AMQP 1.0, the receiver can grant credit at any time.
            let has_new_capacity =
                channel.last_qos.max(last_settlement) > Some(stall.start) || context.connection.is_v10();
            if has_new_capacity {
                context.finalize_occurrence(stall.handle);
            } else {
                context
                    .withdraw_occurrence(stall.handle, "the broker sent another delivery, so the window was not full");
            }
        }
    }

    /// Resolves the stall of the consumer of `delivery`, and updates its stuck delivery if that is the one settled.
    fn handle_settlement(&mut self, context: &mut ChannelContext, delivery: &Delivery) {
        let Some(consumer) = context.model.consumers.get(delivery.consumer) else { return };
        let label = context.select_by_protocol("basic.ack", "disposition");
        if let Some(stall) = self.stalled_consumers.remove(&delivery.consumer) {
            let duration = context.packet_ref.duration_since(stall.start);
            if duration < get_median_ack_time(consumer) * WITHDRAWAL_ACK_TIME_FACTOR {
                context.withdraw_occurrence(
                    stall.handle,
                    "the consumer resumed, and its usual ack time explains the pause",
                );
            } else {
                let duration = HumanDuration(duration);
                let settlement =
                    context.create_current_packet_evidence(Side::Client, label, format!("the first after {duration}"));
                context.revise_occurrence(stall.handle, |occurrence| {
                    occurrence
                        .with_evidence([settlement])
                        .with_cost(format!("the consumer received nothing for {duration}"))
                });
                context.finalize_occurrence(stall.handle);
            }
        }

        if let Some(stuck) = self.stuck_deliveries.get(&delivery.consumer).filter(|stuck| stuck.tag == delivery.tag) {
            let age = HumanDuration(context.packet_ref.duration_since(delivery.packet_ref));
            let settlement = context
                .create_current_packet_evidence(Side::Client, label, format!("tag {}, after {age}", delivery.tag))
                .with_tag(delivery.tag);
            context.revise_occurrence(stuck.handle, |occurrence| {
                occurrence.with_evidence([settlement]).with_cost(format!("the message took {age}")).with_fix(
                    "find out what made this message so slow; if such jobs are normal, raise the \
                     `stuck_delivery` threshold",
                )
            });
        }
    }

    /// Raises `consumer-timeout` in place of the stalls of the consumers that `action` ends.
    fn report_consumer_timeout(&mut self, context: &mut ChannelContext, action: TimeoutAction) {
        self.reported_windows.replace_stall(context);
        for consumer_id in context.channel.consumers.iter().filter(|&&id| action.affects_consumer(id)) {
            let stuck_handle = self.stuck_deliveries.remove(consumer_id).map(|stuck| stuck.handle);
            let stall_handle = self.stalled_consumers.remove(consumer_id).map(|stall| stall.handle);
            for handle in [stuck_handle, stall_handle].into_iter().flatten() {
                context.replace_occurrence(handle, "the stall ended in a consumer-timeout");
            }
        }
        raise_consumer_timeout(context, action);
    }
}

fn get_median_ack_time(consumer: &Consumer) -> Duration {
    consumer.stats.ack_time.get_quantile(0.5).unwrap_or_default()
}

/// Returns whether `consumer` is expected to settle a delivery within `delay`. Otherwise this logs why `rule` is not
/// raised.
fn check_unusual_delay(
    context: &mut ChannelContext,
    rule: &'static Rule,
    consumer: &Consumer,
    delay: Duration,
) -> bool {
    let max_ack_time = consumer.stats.ack_time.get_max().unwrap_or_default();
    // A consumer that has settled nothing may be in no-ack mode, but then its queue would not hold messages back.
    let has_manual_acks =
        consumer.needs_ack.unwrap_or_else(|| *rule == PREFETCH_STALL && has_waiting_messages(context.model, consumer));
    let (decision, reason) = if !has_manual_acks {
        (Decision::Withheld, "the capture does not show that the consumer uses manual acks")
    } else if consumer.holds_scheduled_messages {
        (Decision::Exempted, "the consumer keeps scheduled messages unacked until they are due")
    } else if delay <= max_ack_time * MAX_ACK_TIME_FACTOR
        || delay <= get_median_ack_time(consumer) * MEDIAN_ACK_TIME_FACTOR
    {
        (Decision::Exempted, "the delay is within the consumer's usual ack times")
    } else {
        return true;
    };
    context.log_decision(rule, decision, reason);
    false
}
