//! Detects queues that fill faster than they drain, from the queue wait of deliveries or from the reported depth.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use slotmap::SecondaryMap;

use super::engine::{
    ChannelContext, Decision, Evidence, Occurrence, OccurrenceHandle, RuleContext, RuleGroup, declare_rules,
};
use crate::base::text::{HumanCount, HumanDuration};
use crate::base::{PacketRef, Side, Timestamp};
use crate::model::trace::DeliveryMatch;
use crate::model::{ChannelRef, EventKind, Model, Publisher, Queue, QueueId, normalize_name};

declare_rules! {
    QUEUE_BACKLOG = "queue-backlog", Warning, Consumers, nondeterministic, needs_publishers {
        when: "For 30 s the wait from publish to delivery keeps growing, or the declared depth does.",
        why: "Messages come faster than the consumers finish them. The delay grows without bound, and in the end the \
              broker runs short of memory or disk and blocks all publishers. One burst that drains is no finding.",
        fix: "add consumers or make them faster; if they are idle, raise the prefetch",
    }
}

/// The minimum time between two samples. Closer samples would mostly measure jitter.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// The minimum number of samples in a trend that is reported.
const MIN_SAMPLE_COUNT: u32 = 3;
/// A publisher is active if it has published within this time.
const PUBLISHER_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The wait of a burst grows as fast as time passes. A backlog's wait grows by less than this share of the elapsed
/// time.
const MAX_WAIT_GROWTH_RATIO: f64 = 0.98;
/// The depth must grow by this many messages, and by a tenth of its initial value.
const MIN_DEPTH_GROWTH: u64 = 10;
/// The consumer argument with which a client chooses where to start reading a stream.
const STREAM_OFFSET_ARGUMENT: &str = "x-stream-offset";

/// One measurement of a queue.
#[derive(Clone, Copy)]
struct Sample {
    packet_ref: PacketRef,
    channel_ref: ChannelRef,
    /// A queue wait in microseconds, or a depth in messages.
    value: u64,
    /// The number of messages that the queue's publishers had sent.
    publish_count: u64,
    /// The value of `GrowthTrend::measurement_count` when the sample was taken.
    measurement_count: u64,
}

impl Sample {
    fn to_evidence(self, context: &ChannelContext, label: &'static str, detail: String) -> Evidence {
        context.create_packet_evidence(self.packet_ref, Side::Broker, label, detail).with_channel_ref(self.channel_ref)
    }
}

/// A series of samples whose value keeps growing.
#[derive(Clone, Copy)]
struct GrowthTrend {
    first: Sample,
    last: Sample,
    sample_count: u32,
    /// The number of measurements, including those between samples. For the queue wait, this counts deliveries.
    measurement_count: u64,
}

impl GrowthTrend {
    fn new(sample: Sample) -> Self {
        Self { first: sample, last: sample, sample_count: 1, measurement_count: sample.measurement_count }
    }

    /// Extends the trend with `sample`, or restarts it there if the value has stopped growing.
    fn add_sample(&mut self, sample: Sample) {
        // Deliveries arrive in batches, so a decrease of up to a tenth does not end a trend.
        if sample.value <= self.first.value || sample.value < self.last.value - self.last.value / 10 {
            *self = Self::new(sample);
        } else {
            self.last = sample;
            self.sample_count += 1;
        }
    }

    fn get_duration(&self) -> Duration {
        self.last.packet_ref.duration_since(self.first.packet_ref)
    }
}

/// The current trend of one quantity for each queue.
#[derive(Default)]
struct TrendTable(SecondaryMap<QueueId, GrowthTrend>);

impl TrendTable {
    /// Counts `weight` measurements at `now`. Returns whether the caller should pass it to [`Self::add_sample`].
    #[inline]
    fn count_measurement(&mut self, queue_id: QueueId, weight: u32, now: Timestamp) -> bool {
        let Some(trend) = self.0.get_mut(queue_id) else { return true };
        trend.measurement_count += u64::from(weight);
        now.differs_by_more_than(trend.last.packet_ref.time, SAMPLE_INTERVAL)
    }

    /// Samples `value`, and returns the queue's trend if that has lasted for the `queue_backlog` threshold.
    fn add_sample(&mut self, context: &ChannelContext, queue_id: QueueId, value: u64) -> Option<GrowthTrend> {
        let create_sample = |measurement_count| Sample {
            packet_ref: context.packet_ref,
            channel_ref: context.channel.channel_ref,
            value,
            publish_count: iter_publishers(context.model, queue_id)
                .map(|publisher| publisher.stats.volume.message_count)
                .sum(),
            measurement_count,
        };
        let Some(trend) = self.0.get_mut(queue_id) else {
            self.0.insert(queue_id, GrowthTrend::new(create_sample(0)));
            return None;
        };
        if !context.model.topology.queues.contains_key(queue_id) {
            return None;
        }
        trend.add_sample(create_sample(trend.measurement_count));
        let is_sustained =
            trend.sample_count >= MIN_SAMPLE_COUNT && trend.get_duration() >= context.thresholds.queue_backlog.0;
        is_sustained.then_some(*trend)
    }
}

/// The quantity by which a backlog is measured.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Quantity {
    Wait,
    Depth,
}

/// A backlog that has been reported and has not drained.
#[derive(Clone, Copy)]
struct OpenBacklog {
    /// The provisional occurrence, which is revised while the backlog grows.
    handle: OccurrenceHandle,
    quantity: Quantity,
    /// The backlog has drained when `quantity` is back at this value, which is a tenth of the way up to its peak.
    drained_value: u64,
}

/// The state of `queue-backlog`.
#[derive(Default)]
pub struct BacklogRules {
    wait_trends: TrendTable,
    depth_trends: TrendTable,
    open_backlogs: BTreeMap<QueueId, OpenBacklog>,
    /// The queues that their consumers show to be streams.
    streams: SecondaryMap<QueueId, ()>,
}

impl RuleGroup for BacklogRules {
    #[inline(always)]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        match *kind {
            EventKind::Delivered { message, delivery, .. } if message.metadata.is_from_stream => {
                if let Some(queue_id) = context.get_queue_id(delivery.consumer)
                    && let Some(mut context) = context.resolve_channel()
                {
                    self.mark_stream(&mut context, queue_id);
                }
            }
            EventKind::Delivered { delivery, delivery_match, .. } => {
                if let Some(queue_wait) = delivery_match.queue_wait
                    && let Some(queue_id) = context.get_queue_id(delivery.consumer)
                    && let weight = delivery_match.sampling.get_weight()
                    && self.wait_trends.count_measurement(queue_id, weight, context.packet_ref.time)
                    && let Some(mut context) = context.resolve_channel()
                {
                    self.sample_wait(&mut context, queue_id, queue_wait.get() / 1_000, delivery_match);
                }
            }
            EventKind::Tick => self.finalize_deleted_queues(context),
            _ => {}
        }
    }

    fn handle_channel_event(&mut self, context: &mut ChannelContext, kind: &EventKind) {
        match *kind {
            EventKind::QueueDepth(queue_id, depth)
                if self.depth_trends.count_measurement(queue_id, 1, context.packet_ref.time) =>
            {
                self.finalize_if_drained(context, queue_id, Quantity::Depth, depth.into());
                if let Some(trend) = self.depth_trends.add_sample(context, queue_id, depth.into()) {
                    self.check_depth_trend(context, queue_id, &trend);
                }
            }
            EventKind::Subscribed(consumer_id) => {
                let consumer = &context.model.consumers[consumer_id];
                if let Some(queue_id) = consumer.queue
                    && consumer.arguments.0.contains_key(STREAM_OFFSET_ARGUMENT)
                {
                    self.mark_stream(context, queue_id);
                }
            }
            _ => {}
        }
    }
}

impl BacklogRules {
    /// Records that `queue_id` is a stream, whose depth counts the messages that have been read too.
    fn mark_stream(&mut self, context: &mut ChannelContext, queue_id: QueueId) {
        if self.streams.insert(queue_id, ()).is_none()
            && let Some(backlog) = self.open_backlogs.remove(&queue_id)
        {
            context.withdraw_occurrence(backlog.handle, "the queue is a stream");
        }
    }

    /// Finalizes the occurrence of `queue_id` if `value` shows that its backlog has drained.
    fn finalize_if_drained(&mut self, context: &mut ChannelContext, queue_id: QueueId, quantity: Quantity, value: u64) {
        if let Entry::Occupied(entry) = self.open_backlogs.entry(queue_id)
            && entry.get().quantity == quantity
            && value <= entry.get().drained_value
        {
            context.finalize_occurrence(entry.remove().handle);
        }
    }

    fn finalize_deleted_queues(&mut self, context: &mut RuleContext) {
        let queues = &context.model.topology.queues;
        let is_deleted = |&queue_id: &QueueId, _: &mut OpenBacklog| queues.get(queue_id).is_none_or(Queue::is_deleted);
        for (_, backlog) in self.open_backlogs.extract_if(.., is_deleted) {
            context.finalize_occurrence(backlog.handle);
        }
    }

    #[inline(never)]
    fn sample_wait(
        &mut self,
        context: &mut ChannelContext,
        queue_id: QueueId,
        wait_micros: u64,
        delivery_match: &DeliveryMatch,
    ) {
        self.finalize_if_drained(context, queue_id, Quantity::Wait, wait_micros);
        if let Some(trend) = self.wait_trends.add_sample(context, queue_id, wait_micros) {
            self.check_wait_trend(context, queue_id, &trend, delivery_match);
        }
    }

    /// Reports a growing queue wait. `delivery_match` is that of the last sample.
    fn check_wait_trend(
        &mut self,
        context: &mut ChannelContext,
        queue_id: QueueId,
        trend: &GrowthTrend,
        delivery_match: &DeliveryMatch,
    ) {
        let GrowthTrend { first, last, .. } = *trend;
        let first_wait = Duration::from_micros(first.value);
        let last_wait = Duration::from_micros(last.value);
        let growth = last_wait - first_wait;
        let duration = trend.get_duration();
        // The wait must grow by at least a tenth of the elapsed time.
        if growth < duration / 10 {
            return;
        }
        let has_active_publisher = iter_publishers(context.model, queue_id).any(|publisher| {
            context.packet_ref.time.duration_since(publisher.stats.volume.last_time) < PUBLISHER_IDLE_TIMEOUT
        });
        let publish_count = last.publish_count.saturating_sub(first.publish_count);
        let delivery_count = last.measurement_count - first.measurement_count;
        if !has_active_publisher || publish_count <= delivery_count || growth >= duration.mul_f64(MAX_WAIT_GROWTH_RATIO)
        {
            context.log_decision(&QUEUE_BACKLOG, Decision::Exempted, "the wait grows because a burst is draining");
            return;
        }

        let message = format!(
            "the wait in {} grew from {} to {} within {}",
            context.describe_queue_by_id(Some(queue_id)),
            HumanDuration(first_wait),
            HumanDuration(last_wait),
            HumanDuration(duration)
        );
        let label = context.select_by_protocol("basic.deliver", "transfer");
        let mut evidence = vec![
            first.to_evidence(context, label, format!("{} after its publish", HumanDuration(first_wait))),
            last.to_evidence(context, label, format!("{} after its publish", HumanDuration(last_wait))),
        ];
        if let Some(publication) = delivery_match.publication {
            let publish = context.create_publish_evidence(publication.packet_ref, "of the later message");
            evidence.push(publish.with_channel_ref(publication.channel_ref));
        }
        let consumed_percent = 100.0 * (1.0 - growth.as_secs_f64() / duration.as_secs_f64());
        let cost = format!("the consumers keep up with only {consumed_percent:.0}% of what is published");
        // Matching identical messages by their order is exact only if the capture has all their deliveries.
        let queue = &context.model.topology.queues[queue_id];
        let may_lack_deliveries =
            queue.declaration.is_none() || queue.has_unobserved_consumers || !context.is_channel_gap_free();
        let is_suspected = delivery_match.is_ambiguous && may_lack_deliveries;
        // A suspected wait must not replace a backlog that the depth proves.
        if is_suspected && self.open_backlogs.get(&queue_id).is_some_and(|backlog| backlog.quantity == Quantity::Depth)
        {
            return;
        }
        let occurrence = context.create_occurrence(message).with_evidence(evidence).with_cost(cost).mark_suspected_if(
            is_suspected,
            "the messages are identical, and some of their deliveries may be missing from the capture",
        );
        self.report_backlog(context, queue_id, Quantity::Wait, trend, occurrence);
    }

    /// Reports a growing queue depth.
    fn check_depth_trend(&mut self, context: &mut ChannelContext, queue_id: QueueId, trend: &GrowthTrend) {
        let GrowthTrend { first, last, .. } = *trend;
        let growth = last.value - first.value;
        if growth < (first.value / 10).max(MIN_DEPTH_GROWTH) {
            return;
        }
        if self.streams.contains_key(queue_id) || is_meant_to_retain_messages(context.model, queue_id) {
            context.log_decision(&QUEUE_BACKLOG, Decision::Exempted, "the queue is a delay queue or a stream");
            return;
        }

        let duration = trend.get_duration();
        let message = format!(
            "the depth of queue {:?} grew from {} to {} within {}",
            context.model.topology.queues[queue_id].name,
            HumanCount(first.value),
            HumanCount(last.value),
            HumanDuration(duration)
        );
        let evidence = [first, last]
            .map(|sample| sample.to_evidence(context, "queue depth", format!("{} ready", HumanCount(sample.value))));
        let cost = format!("{:.1} more messages wait with each second", growth as f64 / duration.as_secs_f64());
        let occurrence = context.create_occurrence(message).with_evidence(evidence).with_cost(cost);
        self.report_backlog(context, queue_id, Quantity::Depth, trend, occurrence);
    }

    /// Opens the occurrence for `queue_id`, or replaces its description.
    fn report_backlog(
        &mut self,
        context: &mut ChannelContext,
        queue_id: QueueId,
        quantity: Quantity,
        trend: &GrowthTrend,
        occurrence: Occurrence,
    ) {
        let topology = &context.model.topology;
        let occurrence = occurrence.with_queue(topology.get_queue_name(Some(queue_id)));
        let handle = if let Some(backlog) = self.open_backlogs.get(&queue_id) {
            context.revise_occurrence(backlog.handle, |_| occurrence);
            backlog.handle
        } else {
            // The competing consumers of an unknown queue share a finding.
            let exchange = topology.get_anonymous_queue(Some(queue_id)).and_then(|queue| queue.routes.first());
            let name = exchange.map_or(&topology.queues[queue_id].name, |route| &route.exchange);
            context.open_occurrence(&QUEUE_BACKLOG, normalize_name(name), occurrence)
        };
        let drained_value = trend.first.value + (trend.last.value - trend.first.value) / 10;
        self.open_backlogs.insert(queue_id, OpenBacklog { handle, quantity, drained_value });
    }
}

/// Returns whether the queue is declared as a stream or as a delay queue, whose depth is expected to grow.
fn is_meant_to_retain_messages(model: &Model, queue_id: QueueId) -> bool {
    let Some(definition) = model.topology.queues[queue_id].get_definition() else { return false };
    let delays_by_expiration = definition.get_dead_letter_exchange().is_some()
        && iter_publishers(model, queue_id).any(|publisher| publisher.stats.sets_expiration);
    // A policy often sets a TTL on every queue, so only a queue without consumers is taken to be a delay queue.
    let is_delay_queue = model.topology.queues[queue_id].active_consumer_count == 0
        && (delays_by_expiration || definition.get_message_ttl().is_some());
    is_delay_queue || definition.has_kind("stream")
}

/// Iterates over the publishers whose messages were delivered from the queue.
fn iter_publishers(model: &Model, queue_id: QueueId) -> impl Iterator<Item = &Publisher> {
    let publisher_ids = model.topology.queues.get(queue_id).into_iter().flat_map(|queue| &queue.publishers);
    publisher_ids.filter_map(|&id| model.topology.publishers.get(id))
}
