//! Reports messages that are delivered repeatedly, dropped, or acked out of order.
//!
//! An ambiguous delivery may belong to an identical message, so no finding depends on which one it was.

use foldhash::HashMap;

use super::engine::{
    ChannelContext, Decision, Evidence, FindingId, Occurrence, Rule, RuleContext, RuleGroup, Severity, declare_rules,
    describe_message,
};
use crate::base::text::{HumanCount, HumanDuration, SanitizedText};
use crate::base::{GenerationalCache, PacketRef, Side};
use crate::model::trace::{CopyStatus, DeliveredCopy, DeliveryMatch, PreviousDelivery, Step, StepKind};
use crate::model::{
    ChannelRef, ConsumerId, Delivery, EventKind, Fact, FactSource, Message, MessageTrace, Model, OrderKey, Queue,
    QueueId, Settlement, SettlementOutcome, TextField, TraceId, XDeathEntry, compute_digest,
};

declare_rules! {
    REQUEUE_LOOP = "requeue-loop", Warning, Consumers {
        when: "One message is requeued five times without a pause.",
        why: "A requeued message goes back to the head of its queue and comes again at once. One that always fails \
              spins between broker and consumer at full speed, and holds up those behind it.",
        fix: "reject without requeue, into a dead-letter exchange; retry from there after a delay, a limited number of \
              times",
    }
    MESSAGE_DROPPED = "message-dropped", Note, Consumers {
        when: "A message is nacked or rejected without requeue, on a queue that was declared with no dead-letter \
               exchange.",
        why: "The broker discards it. This is only a note, since a policy can set a dead-letter exchange unseen; it is \
              withdrawn if a message from that queue is seen dead-lettered.",
        fix: "give the queue a dead-letter exchange, if rejected messages must be kept",
    }
    RETRY_FANOUT = "retry-fanout", Warning, Consumers {
        when: "A retry is dead-lettered to a shared exchange, and so reaches again a queue that had already acked it.",
        why: "A dead-lettered message is routed like a new one. If the delay queue sends it back to the exchange that \
              it first came through, every subscriber gets the retry, and not just the one that failed.",
        fix: "dead-letter retries straight to the queue that failed: the default exchange, with its name as \
              `x-dead-letter-routing-key`",
    }
    DUPLICATE_DELIVERY = "duplicate-delivery", Note, Consumers, nondeterministic {
        when: "A message comes again because its first consumer went away holding it.",
        why: "The broker cannot know how far the first consumer got, so the work may be done twice.",
        fix: "make the handler idempotent; on shutdown, cancel the consumer and settle what it holds before closing",
    }
    OUT_OF_ORDER = "out-of-order", Note, Consumers, nondeterministic {
        when: "Competing consumers settle messages with one routing key out of order. A warning for the key that is \
               named with `--order-key`.",
        why: "A queue hands out its messages in order, but several consumers finish them in any order. An older update \
              can then overwrite a newer one.",
        fix: "if order matters, spread keys over queues with a consistent-hash exchange, and give each queue a single \
              active consumer",
    }
}

/// The number of evidence steps from the start of a requeue loop: two deliveries and two requeues.
const LOOP_EVIDENCE_STEP_COUNT: usize = 4;
/// The number of evidence steps for a duplicate: the delivery, its abandonment and the redelivery.
const DUPLICATE_EVIDENCE_STEP_COUNT: usize = 3;
/// The number of evidence steps for a retry, which passes through several queues.
const RETRY_EVIDENCE_STEP_COUNT: usize = 7;

/// A delivery and its ack.
#[derive(Clone, Copy)]
struct AckedDelivery {
    /// This gives the publish order.
    trace_id: TraceId,
    consumer_id: ConsumerId,
    channel_ref: ChannelRef,
    tag: u64,
    delivered: PacketRef,
    acked: PacketRef,
}

/// The message whose requeue count a `requeue-loop` finding states.
struct ReportedLoop {
    trace_id: TraceId,
    finding_id: FindingId,
}

/// The state of the rules about redelivery and ordering.
#[derive(Default)]
pub struct RedeliveryRules {
    reported_loops: HashMap<Option<QueueId>, ReportedLoop>,
    /// The `message-dropped` findings of each queue. They are withdrawn if the queue is observed to dead-letter.
    drop_findings: HashMap<QueueId, Vec<FindingId>>,
    /// The latest in-order ack for each digest of a queue and an order key.
    latest_acks: GenerationalCache<u64, AckedDelivery>,
}

impl RuleGroup for RedeliveryRules {
    #[inline(always)]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        match *kind {
            EventKind::Settled { delivery, settlement } if settlement.outcome == SettlementOutcome::Acked => {
                if let Some(queue_id) = context.get_queue_id(delivery.consumer)
                    && let Some(queue) = context.model.topology.queues.get(queue_id)
                    && queue.active_consumer_count > 1
                    && let Some(copy) = get_copy(context.model, delivery)
                    && copy.ordered_route.is_some()
                    && let Some(mut context) = context.resolve_channel()
                {
                    self.check_ack_order(&mut context, delivery, copy, queue);
                }
            }
            EventKind::Settled { delivery, settlement } => {
                let Some(mut context) = context.resolve_channel() else { return };
                if settlement.outcome == SettlementOutcome::Requeued {
                    self.check_requeue_loop(&mut context, delivery);
                } else {
                    self.check_dropped_message(&mut context, delivery, settlement);
                }
            }
            EventKind::Delivered { message, delivery, delivery_match, .. }
                if delivery_match.previous.is_some() || !message.get_x_death_entries().is_empty() =>
            {
                let Some(mut context) = context.resolve_channel() else { return };
                self.withdraw_drop_findings(&mut context, message.get_x_death_entries());
                if let Some(previous) = &delivery_match.previous {
                    check_repeated_delivery(&mut context, message, delivery, delivery_match, previous);
                }
            }
            _ => {}
        }
    }
}

impl RedeliveryRules {
    /// Raises `requeue-loop` when the requeue count of `delivery` reaches the threshold, and updates it afterwards.
    fn check_requeue_loop(&mut self, context: &mut ChannelContext, delivery: &Delivery) {
        let Some(copy) = get_copy(context.model, delivery) else { return };
        let threshold = context.thresholds.requeues;
        if copy.requeue_count == threshold {
            let mut describes_finding = false;
            let queue_key = context.get_queue_key(delivery.consumer);
            let finding_id = context.raise_finding_with(&REQUEUE_LOOP, queue_key, |context| {
                describes_finding = true;
                describe_requeue_loop(context, delivery, copy)
            });
            if describes_finding {
                self.reported_loops.insert(copy.queue, ReportedLoop { trace_id: copy.trace_id, finding_id });
            }
        } else if copy.requeue_count > threshold
            && let Some(reported) = self.reported_loops.get(&copy.queue)
            && reported.trace_id == copy.trace_id
        {
            context.set_finding_message(reported.finding_id, format_loop_message(context, delivery.consumer, copy));
        }
    }

    /// Raises `message-dropped` if `settlement` rejects `delivery` from a queue that does not dead-letter.
    fn check_dropped_message(&mut self, context: &mut ChannelContext, delivery: &Delivery, settlement: &Settlement) {
        let model = context.model;
        let queue_id = context.get_queue_id(delivery.consumer);
        let queue = model.topology.get_queue(queue_id);
        let definition = queue.and_then(|queue| queue.get_definition());
        let (Some(queue_id), Some(queue), Some(definition)) = (queue_id, queue, definition) else {
            context.log_decision(&MESSAGE_DROPPED, Decision::Withheld, "the queue's declaration is not in the capture");
            return;
        };
        if queue.is_dead_lettering || definition.get_dead_letter_exchange().is_some() || definition.has_kind("stream") {
            return;
        }
        if get_copy(model, delivery).is_some_and(|copy| copy.is_republished) {
            context.log_decision(&MESSAGE_DROPPED, Decision::Exempted, "the client republished the rejected message");
            return;
        }

        let finding_id =
            context.raise_finding_with(&MESSAGE_DROPPED, context.get_queue_key(delivery.consumer), |context| {
                let label = context.select_by_protocol("queue.declare", "transfer");
                let declare = queue.declaration.as_ref().map(|declaration| {
                    context
                        .create_packet_evidence(declaration.packet_ref, Side::Client, label, "no dead-letter exchange")
                        .with_channel_ref(declaration.channel_ref)
                });
                let is_policy_known = queue.sources.get(Fact::Policy) == FactSource::BrokerState;
                let caveat = if is_policy_known { "" } else { ", unless a policy dead-letters it" };
                let rejection = context
                    .create_frame_evidence(Side::Client, &settlement.to_frame_ref())
                    .with_detail_suffix(", no requeue");
                let message =
                    format!("a message was rejected from queue {:?}, which has no dead-letter exchange", queue.name);
                context
                    .create_occurrence(message)
                    .with_queue(Some(&queue.name))
                    .with_evidence(declare)
                    .with_evidence([context.create_delivery_evidence(delivery, ""), rejection])
                    .with_cost(format!("the message is gone{caveat}"))
            });
        let finding_ids = self.drop_findings.entry(queue_id).or_default();
        if !finding_ids.contains(&finding_id) {
            finding_ids.push(finding_id);
        }
    }

    /// Withdraws `message-dropped` for each queue that `x_death_entries` names.
    fn withdraw_drop_findings(&mut self, context: &mut ChannelContext, x_death_entries: &[XDeathEntry]) {
        for entry in x_death_entries {
            let queue_id = context.model.topology.find_queue(context.connection.vhost_key, &entry.queue);
            for finding_id in queue_id.and_then(|id| self.drop_findings.remove(&id)).unwrap_or_default() {
                context.withdraw_finding(finding_id, "the queue dead-lettered a message, so a policy applies to it");
            }
        }
    }

    /// Raises `out-of-order` if another consumer of `queue` has already acked a later message with the same order key
    /// as the acked `copy`.
    #[inline(never)]
    fn check_ack_order(
        &mut self,
        context: &mut ChannelContext,
        delivery: &Delivery,
        copy: &DeliveredCopy,
        queue: &Queue,
    ) {
        let route_names = copy.ordered_route.and_then(|route| context.model.traces.get_route(route));
        let Some([_, routing_key]) = route_names else { return };
        let order_key = match copy.order_key {
            Some(order_key) => order_key.get(),
            // A routing key that only names the queue does not relate its messages to each other.
            None if routing_key.is_empty() || *routing_key == *queue.name => return,
            None => compute_digest(routing_key),
        };
        if !check_unambiguous(context, &OUT_OF_ORDER, copy.is_ambiguous) {
            return;
        }
        let current = AckedDelivery {
            trace_id: copy.trace_id,
            consumer_id: delivery.consumer,
            channel_ref: context.channel.channel_ref,
            tag: delivery.tag,
            delivered: delivery.packet_ref,
            acked: context.packet_ref,
        };
        let key = compute_digest((copy.queue, order_key));
        match self.latest_acks.get(&key) {
            Some(later) if later.trace_id > current.trace_id && later.consumer_id != current.consumer_id => {
                context.raise_finding_with(&OUT_OF_ORDER, context.get_queue_key(delivery.consumer), |context| {
                    describe_reordering(context, routing_key, copy.order_key.is_some(), &current, later)
                });
            }
            _ => self.latest_acks.insert(key, current),
        }
    }
}

#[inline]
fn get_copy<'a>(model: &'a Model, delivery: &Delivery) -> Option<&'a DeliveredCopy> {
    model.traces.get_copy(delivery.copy, delivery.trace, delivery.tag)
}

/// Returns `false`, and logs that `rule` is withheld, if a delivery `is_ambiguous`.
fn check_unambiguous(context: &mut ChannelContext, rule: &'static Rule, is_ambiguous: bool) -> bool {
    if is_ambiguous {
        context.log_decision(rule, Decision::Withheld, "identical messages are in flight and cannot be distinguished");
    }
    !is_ambiguous
}

fn format_loop_message(context: &ChannelContext, consumer_id: ConsumerId, copy: &DeliveredCopy) -> String {
    let trace = context.model.traces.get(copy.trace_id);
    format!(
        "{} was requeued {}{} times in a row on {}",
        trace.map_or_else(|| "one message".into(), |trace| describe_message(&trace.message)),
        if copy.is_ambiguous { "at least " } else { "" },
        HumanCount(copy.requeue_count.into()),
        context.describe_queue(consumer_id)
    )
}

/// Describes the consecutive requeues of `copy`, citing the first steps of the loop and its latest step.
fn describe_requeue_loop(context: &ChannelContext, delivery: &Delivery, copy: &DeliveredCopy) -> Occurrence {
    let occurrence = context
        .create_occurrence(format_loop_message(context, delivery.consumer, copy))
        .with_queue(context.get_queue_name(delivery.consumer))
        .with_cost("the consumer and the broker spin on it, and messages behind it wait");
    let occurrence = match context.model.traces.get(copy.trace_id) {
        Some(trace) => {
            let is_on_queue = |step: &Step| step.queue == copy.queue && step.kind != StepKind::Published;
            // Each iteration of the loop consists of a delivery and a requeue.
            let loop_steps = collect_last_steps(trace, 2 * copy.requeue_count as usize, is_on_queue);
            let evidence_steps = loop_steps.iter().take(LOOP_EVIDENCE_STEP_COUNT).chain(loop_steps.last());
            occurrence.with_evidence(evidence_steps.map(|step| context.create_step_evidence(step)))
        }
        None => occurrence.with_evidence([context.create_delivery_evidence(delivery, "")]),
    };
    let definition = context.model.topology.get_queue(copy.queue).and_then(Queue::get_definition);
    if definition.is_some_and(|definition| definition.get_dead_letter_exchange().is_some()) {
        occurrence.with_fix("reject without requeue: the queue has a dead-letter exchange, but requeueing bypasses it")
    } else {
        occurrence
    }
}

/// Checks a delivery of `message` from a queue that has delivered it before.
fn check_repeated_delivery(
    context: &mut ChannelContext,
    message: &Message,
    delivery: &Delivery,
    delivery_match: &DeliveryMatch,
    previous: &PreviousDelivery,
) {
    let Some(trace) = context.model.traces.get(delivery.trace) else { return };
    let consumer_id = delivery.consumer;
    match (previous.status, previous.receiver) {
        (CopyStatus::Abandoned | CopyStatus::Unsettled, Some((channel_id, first_receiver)))
            if message.metadata.is_redelivered
                && channel_id != context.channel_id
                && check_unambiguous(context, &DUPLICATE_DELIVERY, delivery_match.is_ambiguous) =>
        {
            report_duplicate_delivery(context, trace, consumer_id, first_receiver);
        }
        (CopyStatus::Settled(SettlementOutcome::Acked) | CopyStatus::AutoAcked, _)
            if !message.metadata.is_redelivered
                && !previous.is_republished
                && is_retry_of_other_queue(trace, message, previous)
                && check_unambiguous(context, &RETRY_FANOUT, delivery_match.is_ambiguous || trace.is_ambiguous) =>
        {
            report_retry_fanout(context, trace, consumer_id, message.get_text(TextField::Exchange));
        }
        _ => {}
    }
}

/// Raises `duplicate-delivery`. `first_receiver` is the channel that received the message and did not settle it.
fn report_duplicate_delivery(
    context: &mut ChannelContext,
    trace: &MessageTrace,
    consumer_id: ConsumerId,
    first_receiver: ChannelRef,
) {
    context.raise_finding_with(&DUPLICATE_DELIVERY, context.get_queue_key(consumer_id), |context| {
        let message = format!(
            "{} came again, because {} went away without settling it",
            describe_message(&trace.message),
            context.get_client_key(first_receiver)
        );
        context
            .create_occurrence(message)
            .with_queue(context.get_queue_name(consumer_id))
            .with_evidence(create_history_evidence(context, trace, consumer_id, DUPLICATE_EVIDENCE_STEP_COUNT))
            .with_cost("it may be processed twice")
    });
}

/// Raises `retry-fanout` for a retry that arrived through `exchange`.
fn report_retry_fanout(context: &mut ChannelContext, trace: &MessageTrace, consumer_id: ConsumerId, exchange: &[u8]) {
    context.raise_finding_with(&RETRY_FANOUT, context.get_queue_key(consumer_id), |context| {
        let message = format!(
            "another queue's retry came back through exchange \"{}\" to {}, which had already acked it",
            SanitizedText(exchange),
            context.describe_queue(consumer_id)
        );
        context
            .create_occurrence(message)
            .with_queue(context.get_queue_name(consumer_id))
            .with_exchange(exchange)
            .with_evidence(create_history_evidence(context, trace, consumer_id, RETRY_EVIDENCE_STEP_COUNT))
            .with_cost("the message is processed twice")
    });
}

/// Returns whether `message` failed in a queue other than that of `previous` and was dead-lettered to be retried: after a
/// delay, or with its original routing key. A message that is parked under another routing key is not a retry.
fn is_retry_of_other_queue(trace: &MessageTrace, message: &Message, previous: &PreviousDelivery) -> bool {
    let entries = message.get_x_death_entries();
    let Some((latest_entry, earliest_entry)) = entries.first().zip(entries.last()) else { return false };
    let has_original_key = *message.get_text(TextField::RoutingKey) == *earliest_entry.routing_key;
    // A shared dead-letter queue receives the message once from each queue that rejects it.
    let is_loop = *message.get_text(TextField::Exchange) == *earliest_entry.exchange;
    (latest_entry.is_expiry() || has_original_key)
        && (is_loop || !previous.is_dead_letter)
        && trace.steps.iter().any(|step| is_failure_step(step) && step.queue != previous.queue)
}

fn is_failure_step(step: &Step) -> bool {
    matches!(step.kind, StepKind::Rejected | StepKind::Republished | StepKind::DeadLettered)
}

/// Returns evidence for the last `count` steps of `trace` that are failures or that concern the consumer's queue.
fn create_history_evidence(
    context: &ChannelContext,
    trace: &MessageTrace,
    consumer_id: ConsumerId,
    count: usize,
) -> Vec<Evidence> {
    let queue_id = context.get_queue_id(consumer_id);
    let steps = collect_last_steps(trace, count, |step| step.queue == queue_id || is_failure_step(step));
    steps.into_iter().map(|step| context.create_step_evidence(step)).collect()
}

/// Returns the last `count` steps of `trace` that satisfy `predicate`, in chronological order.
fn collect_last_steps(trace: &MessageTrace, count: usize, predicate: impl Fn(&Step) -> bool) -> Vec<&Step> {
    let mut steps: Vec<&Step> = trace.steps.iter().rev().filter(|step| predicate(step)).take(count).collect();
    steps.reverse();
    steps
}

/// Describes two messages of which `later` was published later but acked first. `routing_key` is that of `earlier`.
fn describe_reordering(
    context: &ChannelContext,
    routing_key: &[u8],
    has_configured_key: bool,
    earlier: &AckedDelivery,
    later: &AckedDelivery,
) -> Occurrence {
    let key_phrase = match context.model.options.order_key.as_ref().filter(|_| has_configured_key) {
        Some(OrderKey::Header(name)) if name.as_bytes() != routing_key => format!("one `{name}`"),
        Some(OrderKey::CorrelationId) => "one correlation id".into(),
        _ => format!("routing key \"{}\"", SanitizedText(routing_key)),
    };
    let create_delivery_and_ack_evidence = |ack: &AckedDelivery, position: &str| {
        let detail = format!("tag {}, {position}", ack.tag);
        [
            context
                .create_packet_evidence(ack.delivered, Side::Broker, StepKind::Delivered.get_name(), &detail)
                .with_tag(ack.tag),
            context
                .create_packet_evidence(ack.acked, Side::Client, StepKind::Acked.get_name(), &detail)
                .with_tag(ack.tag),
        ]
        .map(|evidence| evidence.with_channel_ref(ack.channel_ref))
    };
    let lead_time = HumanDuration(earlier.acked.duration_since(later.acked));
    let occurrence = context
        .create_occurrence(format!(
            "of two messages with {key_phrase}, the later was finished {lead_time} before the earlier"
        ))
        .with_queue(context.get_queue_name(earlier.consumer_id))
        .with_evidence(create_delivery_and_ack_evidence(earlier, "the earlier"))
        .with_evidence(create_delivery_and_ack_evidence(later, "the later"))
        .with_cost("their effects may be applied in the wrong order");
    Occurrence { severity: has_configured_key.then_some(Severity::Warning), ..occurrence }
}
