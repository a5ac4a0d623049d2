//! Detects ways of publishing that can lose or delay messages without any error.

use std::collections::VecDeque;
use std::time::Duration;

use slotmap::SecondaryMap;

use super::engine::{ChannelContext, Decision, Occurrence, OccurrenceHandle, RuleContext, RuleGroup, declare_rules};
use crate::base::text::HumanDuration;
use crate::base::{Name, PacketRef, Side, Timestamp};
use crate::model::{
    ChannelId, ChannelMode, ChannelRef, Declaration, Definition, EventKind, Fact, FactSource, Message, PublisherId,
    QueueId, TextField, VhostKey, compute_digest, normalize_name,
};

declare_rules! {
    NO_CONFIRMS = "no-confirms", Note, Publishers {
        when: "A channel publishes with neither confirms nor transactions. Requests and replies of remote calls are \
               exempt, whether they use direct reply-to or a named reply queue.",
        why: "A publish that has been written to the socket has not yet reached the broker, let alone a disk. If the \
              connection or the broker fails, the publisher cannot tell which messages were lost.",
        fix: "turn on publisher confirms, unless these messages may be lost",
    }
    DURABILITY_MISMATCH = "durability-mismatch", Note, Publishers {
        when: "Transient messages go to a durable queue, or persistent ones to a transient queue that is not \
               exclusive, or through a transient exchange on a broker that deletes those, as RabbitMQ does before 4.2.",
        why: "A message survives a restart of the broker only if it is persistent and its queue is durable, and it can \
              only be routed afterwards if the exchange is durable too. Having some of these gives no safety.",
        fix: "make the messages persistent (delivery mode 2), unless they may be lost",
    }
    TTL_HEAD_OF_LINE = "ttl-head-of-line", Note, Publishers, nondeterministic {
        when: "In a delay queue, a message with a short expiration waits behind one with a longer.",
        why: "RabbitMQ expires messages only at the head of a queue, so each waits at least as long as all before it.",
        fix: "use a queue for each delay, with `x-message-ttl`, or the delayed-message exchange",
    }
}

/// Routing a message is slow, so durability is checked for a publisher's first messages up to this count, and then only
/// when the count is a power of two.
const FULLY_CHECKED_PUBLISHES: u64 = 64;
/// The time within which a broker usually confirms a publish.
const MAX_CONFIRM_DELAY: Duration = Duration::from_secs(1);
/// A message is reported as late if its delay exceeds this time and a fifth of its expiration.
const MIN_EXPIRY_DELAY: Duration = Duration::from_millis(100);
/// The maximum number of requests whose reply queue is awaited. Beyond it, the oldest one's finding is final.
const MAX_UNVERIFIED_REQUESTS: usize = 256;

/// The fields of a `Published` event that these rules use.
#[derive(Clone, Copy)]
struct Publish<'a> {
    message: &'a Message,
    first_frame: PacketRef,
    publisher_id: PublisherId,
    is_reply: bool,
}

/// The publishes without confirms that a channel has made.
#[derive(Clone, Copy)]
enum UnconfirmedUse {
    /// All have been RPC requests or replies. The handle is set if the first request's reply queue was unknown.
    Requests(Option<OccurrenceHandle>),
    Reported,
}

/// A provisional `no-confirms` for a request whose reply queue has not been observed. Celery, for example, sets
/// `reply_to` on every task, although no such queue exists without its RPC result backend.
struct UnverifiedRequest {
    vhost_key: VhostKey,
    reply_to: Name,
    handle: OccurrenceHandle,
}

/// A message in a delay queue.
#[derive(Clone, Copy)]
struct DelayedMessage {
    packet_ref: PacketRef,
    channel_ref: ChannelRef,
    expiration: Duration,
    expiry_time: Timestamp,
}

/// The delivery modes for which `durability-mismatch` has been raised for a publisher.
#[derive(Clone, Copy, Default)]
struct ReportedModes {
    transient: bool,
    persistent: bool,
}

/// The declaration that contradicts the delivery mode of a message.
struct Mismatch<'a> {
    is_queue: bool,
    name: &'a Name,
    /// This is `None` if the definition is from the broker's state.
    declaration: Option<&'a Declaration>,
}

/// The result of the latest search for a queue with a dead-letter exchange on a route.
#[derive(Clone, Copy)]
struct CachedRoute {
    route_digest: u64,
    queue_id: Option<QueueId>,
}

/// The state of the rules about durability and expiration.
#[derive(Default)]
pub struct DurabilityRules {
    unconfirmed_uses: SecondaryMap<ChannelId, UnconfirmedUse>,
    /// The first publish of each channel whose mode is known only from the broker's state.
    first_publishes: SecondaryMap<ChannelId, PacketRef>,
    unverified_requests: VecDeque<UnverifiedRequest>,
    reported_modes: SecondaryMap<PublisherId, ReportedModes>,
    /// The message that expires last in each delay queue. No later message can leave the queue before it.
    blocking_messages: SecondaryMap<QueueId, DelayedMessage>,
    cached_route: Option<CachedRoute>,
}

impl RuleGroup for DurabilityRules {
    #[inline(always)]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        let EventKind::Published { message, first_frame, publisher: publisher_id, is_reply, .. } = *kind else {
            if let EventKind::Tick | EventKind::CaptureFinished = kind {
                self.verify_requests(context);
            }
            return;
        };
        let model = context.model;
        let lacks_confirms =
            model.channels.get(context.channel_id).is_some_and(|channel| channel.mode == ChannelMode::Plain)
                && !matches!(self.unconfirmed_uses.get(context.channel_id), Some(UnconfirmedUse::Reported));
        let publish_count =
            model.topology.publishers.get(publisher_id).map_or(0, |publisher| publisher.stats.volume.message_count);
        let is_sampled = (1..FULLY_CHECKED_PUBLISHES).contains(&publish_count) || publish_count.is_power_of_two();
        if !lacks_confirms && !is_sampled && message.metadata.expiration.is_none() {
            return;
        }

        let Some(mut context) = context.resolve_channel() else { return };
        let publish = Publish { message, first_frame, publisher_id, is_reply };
        if lacks_confirms {
            self.check_confirms(&mut context, publish);
        } else if context.channel.mode == ChannelMode::Unknown {
            context.log_incomplete_channel(&NO_CONFIRMS);
        }
        if is_sampled {
            self.check_durability(&mut context, publish);
        }
        if let Some(expiration) = message.metadata.expiration {
            self.check_expiration(&mut context, message, expiration.to_duration());
        }
    }

    fn handle_channel_event(&mut self, _context: &mut ChannelContext, kind: &EventKind) {
        if let EventKind::Declared(_) | EventKind::Bound { .. } = kind {
            self.cached_route = None;
        }
    }
}

impl DurabilityRules {
    /// Raises `no-confirms` once for a channel without confirms, unless it publishes only RPC requests and replies.
    fn check_confirms(&mut self, context: &mut ChannelContext, publish: Publish) {
        // A mode from the broker's state counts once a confirm has had time to contradict it.
        if context.channel.sources.get(Fact::ChannelMode) == FactSource::BrokerState
            && !self.is_confirm_overdue(context)
        {
            return;
        }
        let previous_use = self.unconfirmed_uses.get(context.channel_id).copied();
        let reply_to = publish.message.get_text(TextField::ReplyTo);
        let is_later_request = previous_use.is_some() && !reply_to.is_empty();
        if is_later_request || is_rpc(context, publish) {
            if previous_use.is_none() && !reply_to.is_empty() {
                self.unconfirmed_uses.insert(context.channel_id, UnconfirmedUse::Requests(None));
            }
            context.log_decision(&NO_CONFIRMS, Decision::Exempted, "the message is an RPC request or reply");
        } else if reply_to.is_empty() {
            if let Some(UnconfirmedUse::Requests(Some(handle))) = previous_use {
                context.replace_occurrence(handle, "the channel also publishes messages that are not requests");
            }
            self.unconfirmed_uses.insert(context.channel_id, UnconfirmedUse::Reported);
            context.raise_finding_with(&NO_CONFIRMS, (), |context| describe_no_confirms(context, publish));
        } else {
            let handle = context.open_occurrence(&NO_CONFIRMS, (), describe_no_confirms(context, publish));
            self.unconfirmed_uses.insert(context.channel_id, UnconfirmedUse::Requests(Some(handle)));
            if self.unverified_requests.len() == MAX_UNVERIFIED_REQUESTS
                && let Some(oldest) = self.unverified_requests.pop_front()
            {
                context.finalize_occurrence(oldest.handle);
            }
            let vhost_key = context.connection.vhost_key;
            self.unverified_requests.push_back(UnverifiedRequest { vhost_key, reply_to: reply_to.into(), handle });
        }
    }

    /// Returns whether the channel's first publish in the capture is older than [`MAX_CONFIRM_DELAY`].
    fn is_confirm_overdue(&mut self, context: &ChannelContext) -> bool {
        let first_publish =
            self.first_publishes.entry(context.channel_id).map(|entry| *entry.or_insert(context.packet_ref));
        first_publish.is_some_and(|first_publish| context.packet_ref.duration_since(first_publish) > MAX_CONFIRM_DELAY)
    }

    /// Withdraws `no-confirms` for each request whose reply queue has been observed since.
    fn verify_requests(&mut self, context: &mut RuleContext) {
        self.unverified_requests.retain(|request| {
            let has_queue = context.model.topology.find_queue(request.vhost_key, &request.reply_to).is_some();
            if has_queue {
                context.withdraw_occurrence(request.handle, "the message is an RPC request, as its reply queue exists");
            }
            !has_queue
        });
    }

    /// Raises `durability-mismatch` at most once per publisher and delivery mode.
    fn check_durability(&mut self, context: &mut ChannelContext, publish: Publish) {
        let Some(is_persistent) = publish.message.metadata.is_persistent else {
            let reason = "the properties of the message are missing from the capture";
            context.log_decision(&DURABILITY_MISMATCH, Decision::Withheld, reason);
            return;
        };
        if is_rpc(context, publish) {
            context.log_decision(&DURABILITY_MISMATCH, Decision::Exempted, "the message is an RPC request or reply");
            return;
        }
        let mut modes = self.reported_modes.get(publish.publisher_id).copied().unwrap_or_default();
        let is_reported = if is_persistent { &mut modes.persistent } else { &mut modes.transient };
        if *is_reported {
            return;
        }
        let Some(Mismatch { is_queue, name, declaration }) = find_mismatch(context, publish.message, is_persistent)
        else {
            return;
        };
        *is_reported = true;
        self.reported_modes.insert(publish.publisher_id, modes);

        let (delivery_mode, durability) =
            if is_persistent { ("persistent", "transient") } else { ("transient", "durable") };
        let (noun, declare_label, cost) = if is_queue {
            ("queue", "queue.declare", "a restart of the broker loses them")
        } else {
            ("exchange", "exchange.declare", "a restart of the broker loses the exchange and its bindings")
        };
        let label = context.select_by_protocol(declare_label, "transfer");
        let declare = declaration.map(|declaration| {
            context
                .create_packet_evidence(declaration.packet_ref, Side::Client, label, declaration.definition.to_string())
                .with_channel_ref(declaration.channel_ref)
        });
        let occurrence = context
            .create_occurrence(format!("{delivery_mode} messages go to the {durability} {noun} {name:?}"))
            .with_exchange(publish.message.get_text(TextField::Exchange))
            .with_queue(is_queue.then_some(name))
            .with_evidence(declare)
            .with_evidence([context.create_publish_evidence(publish.first_frame, delivery_mode)])
            .with_cost(cost);
        let fix = is_persistent.then(|| format!("declare the {noun} as durable, which requires deleting it first"));
        context.raise_finding(&DURABILITY_MISMATCH, (is_queue, normalize_name(name)), Occurrence { fix, ..occurrence });
    }

    /// Raises `ttl-head-of-line` if `message`, which expires after `expiration`, is queued behind one that expires
    /// later.
    fn check_expiration(&mut self, context: &mut ChannelContext, message: &Message, expiration: Duration) {
        let Some(queue_id) = self.find_dead_lettering_queue(context, message) else { return };
        let Some(queue) = context.model.topology.queues.get(queue_id) else { return };
        // A queue that is consumed from is not a delay queue.
        if queue.active_consumer_count > 0 || queue.peak_unacked_count > 0 {
            return;
        }
        let queue_ttl = queue.get_definition().and_then(|definition| definition.get_message_ttl());
        let expiration = queue_ttl.map_or(expiration, |ttl| ttl.min(expiration));
        let current = DelayedMessage {
            packet_ref: context.packet_ref,
            channel_ref: context.channel.channel_ref,
            expiration,
            expiry_time: context.packet_ref.time + expiration,
        };
        let blocking = match self.blocking_messages.get(queue_id) {
            Some(&blocking) if blocking.expiry_time > current.expiry_time => blocking,
            _ => {
                self.blocking_messages.insert(queue_id, current);
                return;
            }
        };
        let delay = blocking.expiry_time.duration_since(current.expiry_time);
        if delay <= (expiration / 5).max(MIN_EXPIRY_DELAY) {
            return;
        }

        context.raise_finding_with(&TTL_HEAD_OF_LINE, normalize_name(&queue.name), |context| {
            let summary = format!(
                "in queue {:?}, a message that expires after {} waits behind one that expires after {}",
                queue.name,
                HumanDuration(expiration),
                HumanDuration(blocking.expiration)
            );
            let publishes = [blocking, current].map(|delayed| {
                let detail = format!("expiration {}", HumanDuration(delayed.expiration));
                context.create_publish_evidence(delayed.packet_ref, detail).with_channel_ref(delayed.channel_ref)
            });
            context
                .create_occurrence(summary)
                .with_queue(Some(&queue.name))
                .with_evidence(publishes)
                .with_cost(format!("it comes {} late", HumanDuration(delay)))
        });
    }

    /// Returns the first queue with a dead-letter exchange to which `message` is routed.
    fn find_dead_lettering_queue(&mut self, context: &ChannelContext, message: &Message) -> Option<QueueId> {
        let vhost_key = context.connection.vhost_key;
        let exchange = message.get_text(TextField::Exchange);
        let routing_key = message.get_text(TextField::RoutingKey);
        let route_digest = compute_digest((vhost_key, exchange, routing_key));
        if let Some(cached) = self.cached_route
            && cached.route_digest == route_digest
        {
            return cached.queue_id;
        }
        let topology = &context.model.topology;
        let queue_id = topology.find_routed_queues(vhost_key, exchange, routing_key).into_iter().find(|&id| {
            topology.queues[id]
                .get_definition()
                .is_some_and(|definition| definition.get_dead_letter_exchange().is_some())
        });
        self.cached_route = Some(CachedRoute { route_digest, queue_id });
        queue_id
    }
}

/// Finds a queue, or else the exchange, on the route of `message` whose durability differs from `is_persistent`.
fn find_mismatch<'a>(context: &ChannelContext<'a>, message: &Message, is_persistent: bool) -> Option<Mismatch<'a>> {
    let topology = &context.model.topology;
    let vhost_key = context.connection.vhost_key;
    let exchange_name = message.get_text(TextField::Exchange);
    // Quorum queues and streams write every message to disk, whatever its delivery mode.
    let is_mismatched = |definition: &Definition| {
        definition.durable != is_persistent && !definition.has_kind("quorum") && !definition.has_kind("stream")
    };

    let queue_ids = topology.find_routed_queues(vhost_key, exchange_name, message.get_text(TextField::RoutingKey));
    for queue in queue_ids.iter().map(|&id| &topology.queues[id]).filter(|queue| !queue.is_temporary()) {
        if queue.get_definition().is_some_and(is_mismatched) {
            return Some(Mismatch { is_queue: true, name: &queue.name, declaration: queue.declaration.as_ref() });
        }
    }
    // A broadcast to temporary queues is not expected to survive a restart.
    let is_broadcast = !queue_ids.is_empty() && queue_ids.iter().all(|&id| topology.queues[id].is_temporary());
    if !is_persistent || is_broadcast || !context.connection.server.get_profile().deletes_transient_exchanges {
        return None;
    }
    let exchange = &topology.exchanges[topology.find_exchange(vhost_key, exchange_name)?];
    let mismatch = Mismatch { is_queue: false, name: &exchange.name, declaration: exchange.declaration.as_ref() };
    exchange.get_definition().is_some_and(is_mismatched).then_some(mismatch)
}

/// Returns whether `publish` is an RPC request or reply. The caller detects the loss of either by a timeout.
fn is_rpc(context: &ChannelContext, publish: Publish) -> bool {
    let has_reply_queue = || match publish.message.get_text(TextField::ReplyTo) {
        [] => false,
        name => {
            name.starts_with(b"amq.") || context.model.topology.find_queue(context.connection.vhost_key, name).is_some()
        }
    };
    publish.is_reply || publish.message.is_rpc() || has_reply_queue()
}

fn describe_no_confirms(context: &ChannelContext, publish: Publish) -> Occurrence {
    let message =
        context.select_by_protocol("messages are published without confirms", "messages are sent already settled");
    context
        .create_occurrence(message)
        .with_evidence([context.create_publish_evidence(publish.first_frame, "the channel's first")])
        .with_exchange(publish.message.get_text(TextField::Exchange))
        .with_cost("a message can be lost without the publisher knowing")
        .with_fix(context.select_by_protocol(
            NO_CONFIRMS.fix,
            "send messages unsettled and wait for their outcome, unless they may be lost",
        ))
}
