//! Reports consumers whose prefetch window was already full when the capture began.
//!
//! Their deliveries are not in the capture, but the broker's state counts them. That count holds for as long as the
//! channel has no delivery and no settlement.

use std::time::Duration;

use foldhash::HashMap;

use super::measurement::measure_stall;
use crate::base::text::{HumanDuration, format_count};
use crate::base::{PacketRef, Side, Timestamp};
use crate::model::{ChannelId, Consumer, ConsumerId, Fact, FactSource};
use crate::rules::engine::{ChannelContext, Occurrence, OccurrenceHandle, Rule, RuleContext};

/// The management API reports counts that are up to this old, with the broker's default intervals.
const MAX_STATISTICS_AGE: Duration = Duration::from_secs(10);
/// A count from further outside the observed period is not even grounds for a suspicion.
const MAX_COUNT_DISTANCE: Duration = Duration::from_secs(300);

/// The provisional occurrences of a channel that has made no progress since `start`.
struct ReportedStall {
    start: PacketRef,
    handles: Vec<OccurrenceHandle>,
    /// Whether a consumer had settled deliveries before, so that its usual ack time is known.
    has_ack_times: bool,
}

/// The stalls that rest on the unacked counts in the broker's state.
#[derive(Default)]
pub struct ReportedWindowMonitor {
    stalls: HashMap<ChannelId, ReportedStall>,
}

impl ReportedWindowMonitor {
    /// Finalizes the occurrences of the channels that the model has evicted.
    pub fn finalize_evicted(&mut self, context: &mut RuleContext) {
        let model = context.model;
        for (_, stall) in self.stalls.extract_if(|&id, _| !model.channels.contains_key(id)) {
            stall.handles.into_iter().for_each(|handle| context.finalize_occurrence(handle));
        }
    }

    /// Removes the occurrences of the event's channel, whose stall `consumer-timeout` reports.
    pub fn replace_stall(&mut self, context: &mut ChannelContext) {
        for handle in self.stalls.remove(&context.channel_id).into_iter().flat_map(|stall| stall.handles) {
            context.replace_occurrence(handle, "the stall ended in a consumer-timeout");
        }
    }

    /// Opens or updates `rule` for each consumer of the event's channel if all their windows are full. `is_unusual`
    /// decides whether a consumer is expected to settle within a duration.
    pub fn check_channel(
        &mut self,
        context: &mut ChannelContext,
        rule: &'static Rule,
        is_unusual: fn(&mut ChannelContext, &'static Rule, &Consumer, Duration) -> bool,
    ) {
        let channel = context.channel;
        let Some((count_time, unacked_count)) = channel.reported_unacked else { return };
        let last_settlement = channel.deliveries.iter_closed_tags().find_map(|closed| closed.settlement);
        let last_settlement = last_settlement.map(|settlement| settlement.packet_ref);
        let start = channel.last_delivery.max(last_settlement).unwrap_or(channel.first_seen);
        self.end_previous_stall(context, start);

        // The broker refills a window at once, so a channel whose last frame is a settlement has capacity.
        let consumers = list_blocked_consumers(context, unacked_count);
        if consumers.is_empty() || last_settlement > channel.last_delivery {
            return;
        }
        let Some(duration) = measure_stall(context, rule, start, context.thresholds.prefetch_stall.0) else { return };
        let now = context.packet_ref.time;
        if count_time + MAX_COUNT_DISTANCE < start.time
            || count_time > now + MAX_COUNT_DISTANCE
            || !consumers.iter().all(|(_, consumer)| is_unusual(context, rule, consumer, duration))
        {
            return;
        }
        let has_ack_times = consumers.iter().any(|(_, consumer)| consumer.last_settlement.is_some());
        let stall = self.stalls.entry(context.channel_id).or_insert(ReportedStall {
            start,
            handles: Vec::new(),
            has_ack_times,
        });
        for (index, &(consumer_id, _)) in consumers.iter().enumerate() {
            let occurrence = describe_stall(context, consumer_id, (start, duration), count_time);
            match stall.handles.get(index) {
                Some(&handle) => context.revise_occurrence(handle, |_| occurrence),
                None => {
                    stall.handles.push(context.open_occurrence(rule, context.get_queue_key(consumer_id), occurrence))
                }
            }
        }
    }

    /// Ends the channel's stall unless it began at `start`.
    fn end_previous_stall(&mut self, context: &mut ChannelContext, start: PacketRef) {
        if self.stalls.get(&context.channel_id).is_none_or(|stall| stall.start == start) {
            return;
        }
        let Some(stall) = self.stalls.remove(&context.channel_id) else { return };
        for handle in stall.handles {
            if stall.has_ack_times {
                context.finalize_occurrence(handle);
            } else {
                context.withdraw_occurrence(handle, "the consumer resumed, and may always be that slow");
            }
        }
    }
}

/// Returns the channel's consumers with manual acks, if `unacked_count` fills the windows of all of them. It omits those
/// whose deliveries in the capture already fill their window.
fn list_blocked_consumers<'a>(context: &ChannelContext<'a>, unacked_count: u32) -> Vec<(ConsumerId, &'a Consumer)> {
    let consumers = context.channel.consumers.iter().map(|&id| (id, &context.model.consumers[id]));
    let mut consumers: Vec<_> = consumers.filter(|(_, consumer)| consumer.needs_ack != Some(false)).collect();
    // The deliveries of a stopped or polling consumer are in the count, but in no window.
    let get_window = |consumer: &Consumer| {
        let is_reported = consumer.sources.get(Fact::Prefetch) == FactSource::BrokerState;
        consumer.prefetch.filter(|&prefetch| prefetch > 0 && is_reported && consumer.stopped.is_none()).map(u64::from)
    };
    let capacity: Option<u64> = consumers.iter().map(|(_, consumer)| get_window(consumer)).sum();
    let is_full = capacity == Some(unacked_count.into());
    consumers.retain(|(_, consumer)| is_full && !consumer.is_at_prefetch_limit());
    consumers
}

fn describe_stall(
    context: &ChannelContext,
    consumer_id: ConsumerId,
    (start, duration): (PacketRef, Duration),
    count_time: Timestamp,
) -> Occurrence {
    let message = format!(
        "a consumer of {} has held {}, its whole window, and settled nothing for at least {}",
        context.describe_queue(consumer_id),
        format_count(context.model.consumers[consumer_id].prefetch.unwrap_or(0), "delivery"),
        HumanDuration(duration)
    );
    let detail = "the channel has no delivery and no settlement from here on";
    let is_count_current = start.time + MAX_STATISTICS_AGE <= count_time && count_time <= context.packet_ref.time;
    let mut occurrence = context
        .create_occurrence(message)
        .with_queue(context.get_queue_name(consumer_id))
        .with_evidence([context.create_packet_evidence(start, Side::Broker, "packet", detail)])
        .with_cost("the consumer receives nothing more")
        .mark_suspected_if(!is_count_current, "the broker's state was not read during that time");
    occurrence.subject.facts.set(Fact::UnackedCount, FactSource::BrokerState);
    occurrence
}
