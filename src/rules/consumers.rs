//! Checks how consumers subscribe, whether they poll, and whether they recover from a cancellation by the broker.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::engine::{
    ChannelContext, ConnectionContext, Decision, OccurrenceHandle, RuleContext, RuleGroup, declare_rules,
};
use super::stalls::is_cancelled_by_timeout;
use crate::base::text::{HumanDuration, format_count};
use crate::base::{Name, PacketRef, Side};
use crate::model::{ChannelId, ClientId, ConnectionId, Consumer, ConsumerId, EventKind, Queue, QueueId};

declare_rules! {
    CONSUMER_CANCELLED = "consumer-cancelled", Warning, Consumers {
        when: "The broker cancels a consumer. A note if its own connection deleted the queue.",
        why: "Its queue was deleted or became unavailable, or the user lost access. The channel stays open, so a \
              client that does not handle the cancel waits for ever without an error.",
        fix: "handle the broker's cancel by declaring the queue and subscribing again",
    }
    POLLING = "polling", Warning, Consumers, nondeterministic {
        when: "100 `basic.get` find the queue empty within 10 s.",
        why: "Each get is a round trip that costs the broker work whether or not there is a message, and a message \
              still waits for the next one.",
        fix: "subscribe with basic.consume, so that the broker pushes messages as they come",
    }
    UNLIMITED_PREFETCH = "unlimited-prefetch", Note, Consumers {
        when: "A consumer with manual acks has no prefetch limit.",
        why: "The broker sends it the whole queue at once. Its memory grows with the backlog, and other consumers get \
              nothing. A limit applies only to consumers that start later on the same channel. The broker may have a \
              default that the wire does not show.",
        fix: "send basic.qos on the consumer's own channel, before basic.consume",
    }
}

/// The maximum number of provisional `unlimited-prefetch` occurrences per channel. Further ones are final at once.
const MAX_UNLIMITED_CONSUMERS: usize = 64;
/// The maximum number of cancellations that await a new subscription.
const MAX_PENDING_CANCELLATIONS: usize = 256;
/// A cancellation is attributed to a `queue.delete` on the same connection within this time, if its queue is unknown.
const QUEUE_DELETION_WINDOW: Duration = Duration::from_secs(1);

/// A `basic.qos` that set a prefetch limit.
#[derive(Clone, Copy)]
struct QosRequest {
    channel_id: ChannelId,
    packet_ref: PacketRef,
}

/// A cancellation by the broker after which the client has not subscribed again.
struct Cancellation {
    client: ClientId,
    /// The normalized name of the queue.
    queue_key: Option<Name>,
    connection_id: ConnectionId,
    is_deletion_captured: bool,
    packet_ref: PacketRef,
    handle: OccurrenceHandle,
}

/// A sliding window over the latest `basic.get-empty` responses for one client and queue.
#[derive(Default)]
struct EmptyGetWindow {
    responses: VecDeque<PacketRef>,
    is_reported: bool,
}

/// The state of the rules about consumers.
#[derive(Default)]
pub struct ConsumerRules {
    latest_qos: HashMap<ConnectionId, QosRequest>,
    /// The provisional `unlimited-prefetch` occurrences of each channel, which a later `basic.qos` changes.
    unlimited_consumers: HashMap<ChannelId, Vec<OccurrenceHandle>>,
    cancellations: VecDeque<Cancellation>,
    empty_gets: HashMap<(ClientId, Option<QueueId>), EmptyGetWindow>,
}

impl RuleGroup for ConsumerRules {
    #[inline(always)]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        if let EventKind::Tick = kind {
            let is_recent = |&response: &PacketRef| {
                context.packet_ref.duration_since(response) <= context.thresholds.polling_window.0
            };
            self.empty_gets.retain(|_, window| window.responses.back().is_some_and(is_recent));
        }
    }

    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        if let EventKind::ConnectionFinalized = kind {
            self.latest_qos.remove(&context.connection_id);
        }
    }

    fn handle_channel_event(&mut self, context: &mut ChannelContext, kind: &EventKind) {
        match *kind {
            EventKind::Subscribed(consumer_id) => {
                self.check_prefetch(context, consumer_id);
                self.check_resubscription(context, consumer_id);
            }
            EventKind::ConsumerDescribed(consumer_id) => self.check_prefetch(context, consumer_id),
            EventKind::PrefetchSet => self.handle_qos(context),
            EventKind::Cancelled(consumer_id, Side::Broker) => self.handle_cancellation(context, consumer_id),
            EventKind::GetEmpty(consumer_id) => self.handle_empty_get(context, consumer_id),
            EventKind::ChannelEnded if !self.unlimited_consumers.is_empty() => {
                for handle in self.unlimited_consumers.remove(&context.channel_id).unwrap_or_default() {
                    context.finalize_occurrence(handle);
                }
            }
            _ => {}
        }
    }
}

impl ConsumerRules {
    /// Opens an `unlimited-prefetch` occurrence if no prefetch limit applies to a new consumer.
    fn check_prefetch(&mut self, context: &mut ChannelContext, consumer_id: ConsumerId) {
        let model = context.model;
        let consumer = &model.consumers[consumer_id];
        match (consumer.prefetch, context.channel.shared_prefetch) {
            (Some(0), Some(0)) => {}
            // Not every version reports the channel's shared limit, but it may have no effect on this consumer.
            (Some(0), None) if consumer.started.is_none() && !can_share_prefetch(context, consumer) => {}
            (None | Some(0), None | Some(0)) if consumer.needs_ack == Some(true) && !context.is_channel_gap_free() => {
                context.log_incomplete_channel(&UNLIMITED_PREFETCH);
                return;
            }
            _ => return,
        }
        if model.topology.get_queue(consumer.queue).is_some_and(|queue| queue.is_temporary()) {
            let reason = "a temporary queue has no earlier backlog and no competing consumers";
            context.log_decision(&UNLIMITED_PREFETCH, Decision::Exempted, reason);
            return;
        }

        // A `basic.qos` on another channel without consumers was probably meant for this one.
        let misdirected_qos = self.latest_qos.get(&context.connection_id).and_then(|qos| {
            let channel = model.channels.get(qos.channel_id)?;
            let is_misdirected = channel.consumers.is_empty() && channel.get_number() != context.channel.get_number();
            is_misdirected.then_some((qos.packet_ref, channel))
        });
        let mut occurrence = context
            .create_occurrence(format!("a consumer of {} has no prefetch limit", context.describe_queue(consumer_id)))
            .with_queue(context.get_queue_name(consumer_id))
            .with_cost(describe_unlimited_prefetch_cost(context, consumer_id));
        if let Some((packet_ref, channel)) = misdirected_qos {
            occurrence.message += &format!("; its basic.qos went to channel {}", channel.get_number());
            let qos = context.create_packet_evidence(packet_ref, Side::Client, "basic.qos", "limits only that channel");
            occurrence.evidence.push(qos.with_channel_ref(channel.channel_ref));
        }
        if let Some(started) = consumer.started {
            occurrence.evidence.push(context.create_packet_evidence(
                started,
                Side::Client,
                "basic.consume",
                "manual acks",
            ));
        }

        let handle = context.open_occurrence(&UNLIMITED_PREFETCH, misdirected_qos.is_some(), occurrence);
        let handles = self.unlimited_consumers.entry(context.channel_id).or_default();
        if handles.len() < MAX_UNLIMITED_CONSUMERS {
            handles.push(handle);
        } else {
            context.finalize_occurrence(handle);
        }
    }

    /// Applies a `basic.qos` to the channel's consumers without a limit. Only a shared limit affects existing
    /// consumers.
    fn handle_qos(&mut self, context: &mut ChannelContext) {
        let is_global = context.channel.shared_prefetch > Some(0);
        if !is_global && context.channel.prefetch <= Some(0) {
            return;
        }
        let has_shared_limit = is_global && context.connection.server.get_profile().shares_global_prefetch;
        let request = QosRequest { channel_id: context.channel_id, packet_ref: context.packet_ref };
        self.latest_qos.insert(context.connection_id, request);
        for handle in self.unlimited_consumers.remove(&context.channel_id).unwrap_or_default() {
            if has_shared_limit {
                context.withdraw_occurrence(handle, "a later basic.qos limits the whole channel");
                continue;
            }
            let late_qos =
                context.create_current_packet_evidence(Side::Client, "basic.qos", "too late for this consumer");
            context.revise_occurrence(handle, |mut occurrence| {
                occurrence.message += "; its basic.qos came after basic.consume";
                occurrence.with_evidence([late_qos])
            });
            context.finalize_occurrence(handle);
        }
    }

    /// Opens a `consumer-cancelled` occurrence, which a new subscription of the same client revises.
    fn handle_cancellation(&mut self, context: &mut ChannelContext, consumer_id: ConsumerId) {
        if is_cancelled_by_timeout(context, consumer_id) {
            context.log_decision(&CONSUMER_CANCELLED, Decision::Replaced, "consumer-timeout reports the cancellation");
            return;
        }
        let connection = context.connection;
        let deletion = match context.model.topology.get_queue(context.get_queue_id(consumer_id)) {
            Some(queue) if queue.is_named() => queue.deleted,
            _ => connection
                .last_queue_deletion
                .filter(|&(packet_ref, _)| context.packet_ref.duration_since(packet_ref) < QUEUE_DELETION_WINDOW),
        };

        let queue_phrase = context.describe_queue(consumer_id);
        let mut occurrence = context
            .create_occurrence(format!("the broker cancelled the consumer of {queue_phrase}"))
            .with_queue(context.get_queue_name(consumer_id))
            .mark_confirmed()
            .with_cost("it receives nothing more: the client did not subscribe again");
        if let Some((packet_ref, deleter)) = deletion {
            occurrence.message += &format!(", because {} deleted the queue", context.get_client_key(deleter));
            let label = context.select_by_protocol("queue.delete", "transfer");
            let delete = context.create_packet_evidence(packet_ref, Side::Client, label, queue_phrase);
            occurrence.evidence.push(delete.with_channel_ref(deleter));
            if deleter.connection_id == connection.sequential_id {
                occurrence = occurrence
                    .downgrade_to_note("the consumer's own connection deleted the queue")
                    .with_fix("none, if the deletion is intended; cancel the consumer first to avoid this note");
            }
        }
        let label = context.select_by_protocol("basic.cancel", "detach");
        let detail = format!("consumer {:?}", context.model.consumers[consumer_id].tag);
        occurrence.evidence.push(context.create_current_packet_evidence(Side::Broker, label, detail));

        let queue_key = context.get_queue_key(consumer_id);
        let handle = context.open_occurrence(&CONSUMER_CANCELLED, &queue_key, occurrence);
        if self.cancellations.len() == MAX_PENDING_CANCELLATIONS
            && let Some(oldest) = self.cancellations.pop_front()
        {
            context.finalize_occurrence(oldest.handle);
        }
        let cancellation = Cancellation {
            client: connection.client,
            queue_key,
            connection_id: context.connection_id,
            is_deletion_captured: deletion.is_some(),
            packet_ref: context.packet_ref,
            handle,
        };
        self.cancellations.push_back(cancellation);
    }

    /// Finalizes the pending cancellation, if any, from which a new consumer recovers.
    fn check_resubscription(&mut self, context: &mut ChannelContext, consumer_id: ConsumerId) {
        let index = self.cancellations.iter().position(|cancellation| {
            // The queue of a midstream consumer can be unknown, and then only its connection identifies it.
            let is_same_queue = match cancellation.queue_key {
                None => cancellation.connection_id == context.connection_id,
                Some(_) => cancellation.queue_key == context.get_queue_key(consumer_id),
            };
            cancellation.client == context.connection.client && is_same_queue
        });
        let Some(cancellation) = index.and_then(|index| self.cancellations.remove(index)) else { return };
        let label = context.select_by_protocol("basic.consume-ok", "attach");
        let subscription = context.create_current_packet_evidence(Side::Broker, label, "subscribed again");
        let outage = HumanDuration(context.packet_ref.duration_since(cancellation.packet_ref));
        let fix = if cancellation.is_deletion_captured {
            "none, if the deletion is intended; the messages that were in the queue are lost"
        } else {
            "find out why the queue went away"
        };
        context.revise_occurrence(cancellation.handle, |occurrence| {
            occurrence
                .with_evidence([subscription])
                .with_cost(format!("it received nothing until the client subscribed again after {outage}"))
                .with_fix(fix)
        });
        context.finalize_occurrence(cancellation.handle);
    }

    /// Raises `polling` if the latest `empty_gets` responses lie within `polling_window`.
    fn handle_empty_get(&mut self, context: &mut ChannelContext, consumer_id: ConsumerId) {
        let window = self.empty_gets.entry((context.connection.client, context.get_queue_id(consumer_id))).or_default();
        window.responses.push_back(context.packet_ref);
        let count = window.responses.len();
        if count < context.thresholds.empty_gets {
            return;
        }
        let oldest = window.responses.pop_front().unwrap_or(context.packet_ref);
        let duration = context.packet_ref.duration_since(oldest);
        if duration > context.thresholds.polling_window.0 {
            return;
        }

        let describe = |context: &ChannelContext| {
            let message = format!(
                "{} found {} empty within {}",
                format_count(count, "get"),
                context.describe_queue(consumer_id),
                HumanDuration(duration)
            );
            context
                .create_occurrence(message)
                .with_queue(context.get_queue_name(consumer_id))
                .with_evidence([
                    context.create_packet_evidence(oldest, Side::Broker, "basic.get-empty", "the first"),
                    context.create_current_packet_evidence(Side::Broker, "basic.get-empty", format!("number {count}")),
                ])
                .with_count(count as u64)
                .with_cost("a round trip and work for the broker each time, for nothing")
        };
        // The first occurrence counts the complete window, and each later one counts one response.
        if window.is_reported {
            context.raise_finding_with(&POLLING, context.get_queue_key(consumer_id), describe);
        } else {
            window.is_reported = true;
            context.raise_finding(&POLLING, context.get_queue_key(consumer_id), describe(context));
        }
    }
}

fn describe_unlimited_prefetch_cost(context: &ChannelContext, consumer_id: ConsumerId) -> String {
    let queue = context.model.topology.get_queue(context.get_queue_id(consumer_id));
    let is_quorum = queue.and_then(Queue::get_definition).is_some_and(|definition| definition.has_kind("quorum"));
    match context.connection.server.get_profile().quorum_prefetch_cap.filter(|_| is_quorum) {
        Some(cap) => format!("it can be sent {} at once, the cap of a quorum queue", format_count(cap, "message")),
        None => "it can be sent the whole queue at once".into(),
    }
}

/// Returns whether a limit on the whole channel can apply to `consumer`. Quorum queues refuse one.
fn can_share_prefetch(context: &ChannelContext, consumer: &Consumer) -> bool {
    let definition = context.model.topology.get_queue(consumer.queue).and_then(|queue| queue.get_definition());
    context.connection.server.get_profile().shares_global_prefetch
        && !definition.is_some_and(|definition| definition.has_kind("quorum"))
}
