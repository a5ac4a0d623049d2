//! Reports publishes that are returned, refused, discarded, left unconfirmed, duplicated or blocked.

mod alarms;
mod confirms;
mod discards;

use std::time::Duration;

use alarms::AlarmRules;

use super::engine::{
    ChannelContext, ConnectionContext, Decision, FindingId, Occurrence, Rule, RuleContext, RuleGroup, declare_rules,
    describe_message,
};
use crate::base::text::{HumanDuration, SanitizedText, find_closest_match};
use crate::base::{GenerationalCache, Name, PacketRef, Side};
use crate::model::trace::{DuplicatedPublish, Publication, ReturnKind};
use crate::model::{EventKind, FrameRef, Message, Queue, TextField, UnconfirmedPublish, normalize_name};

declare_rules! {
    UNROUTABLE = "unroutable", Warning, Publishers {
        when: "The broker returns a message with `basic.return`, or in AMQP 1.0 releases it. Not a delayed message \
               or a direct reply that is also delivered.",
        why: "No queue is bound for its routing key, so nobody will get it. The broker still confirms it. Without the \
              `mandatory` flag it would have vanished without a trace, even on the wire.",
        fix: "correct the routing key, or bind the queue before publishing; an alternate exchange catches the rest",
    }
    PUBLISH_NACKED = "publish-nacked", Warning, Publishers, nondeterministic {
        when: "The broker nacks or rejects a publish. A note if a temporary queue on its route has just lost its last \
               consumer.",
        why: "A queue refused the message. Nearly always it has reached its length limit and is set to \
              `reject-publish`; otherwise it is unavailable. Other queues may still have the message.",
        fix: "publish it again after a pause, and find out why the queue is full or unavailable",
    }
    PUBLISHES_DISCARDED = "publishes-discarded", Error, Publishers, nondeterministic {
        when: "Publishes follow the offending frame on a channel that the broker closed, or they follow the \
               client's own close of the channel or the connection.",
        why: "From the offending frame until the client notices the close, the broker ignores everything on the \
              channel. It does the same after a close by the client, which a forked process or another thread can \
              send, or which can overtake buffered writes. Those publishes raise no error of their own.",
        fix: "mend the error that closed the channel; use confirms, and publish again whatever was not confirmed",
    }
    DUPLICATE_PUBLISH = "duplicate-publish", Warning, Publishers {
        when: "The same message id and body go to the same place again, and not as a retry of a delivery.",
        why: "The broker does not remove duplicates, so consumers get both. A publisher that retries after a timeout \
              or a reconnect does this, and so do two instances of one job.",
        fix: "publish each message once, or have consumers skip ids that they have seen",
    }
}

/// Returns the rules of this module and its submodules.
pub(super) fn list_rules() -> Vec<&'static Rule> {
    [RULES, confirms::RULES, alarms::RULES].concat()
}

/// The maximum number of bindings or queues that are searched for a name similar to an unroutable routing key.
const MAX_SUGGESTION_CANDIDATES: usize = 1_000;
/// The maximum number of bindings that are searched for a queue that is being deleted.
const MAX_SEARCHED_BINDINGS: usize = 256;
/// The broker deletes a temporary queue within this time after its last consumer has stopped.
const QUEUE_DELETION_TIME: Duration = Duration::from_secs(1);

/// The exchange and the routing key of a publish.
#[derive(Clone, Copy)]
struct Route<'a> {
    exchange: &'a [u8],
    routing_key: &'a [u8],
}

impl<'a> Route<'a> {
    fn from_message(message: &'a Message) -> Self {
        Self { exchange: message.get_text(TextField::Exchange), routing_key: message.get_text(TextField::RoutingKey) }
    }

    /// Returns the normalized name of the exchange, or of the queue for the default exchange.
    fn get_grouping_key(self) -> Name {
        normalize_name(if self.exchange.is_empty() { self.routing_key } else { self.exchange })
    }
}

impl std::fmt::Display for Route<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let routing_key = SanitizedText(self.routing_key);
        match self.exchange {
            [] => write!(f, "to queue \"{routing_key}\""),
            exchange => write!(f, "to exchange \"{}\" with key \"{routing_key}\"", SanitizedText(exchange)),
        }
    }
}

/// The state of the rules about publishes.
#[derive(Default)]
pub struct PublisherRules {
    alarms: AlarmRules,
    /// The suspected `unroutable` findings by grouping key, or `None` once a delivery has disproved such a return.
    unverified_returns: GenerationalCache<Name, Option<Vec<FindingId>>>,
}

impl RuleGroup for PublisherRules {
    #[inline(always)]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        self.alarms.handle_event(context, kind);
        match *kind {
            EventKind::Published { duplicate_of: Some(original), message, first_frame, .. } => {
                if let Some(mut context) = context.resolve_channel() {
                    report_duplicate(&mut context, original, message, first_frame);
                }
            }
            EventKind::Delivered { message, delivery_match, .. } if delivery_match.was_returned => {
                if let Some(mut context) = context.resolve_channel() {
                    self.withdraw_returns(&mut context, Route::from_message(message));
                }
            }
            _ => {}
        }
    }

    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        self.alarms.handle_connection_event(context, kind);
    }

    fn handle_channel_event(&mut self, context: &mut ChannelContext, kind: &EventKind) {
        match *kind {
            EventKind::Returned { response, exchange, routing_key, publication, kind } => {
                self.handle_return(context, response, Route { exchange, routing_key }, publication, kind);
            }
            EventKind::Nacked { response, publish } => report_nack(context, response, publish),
            EventKind::PublishDiscarded { first_frame } => {
                discards::check_publish_after_own_close(context, first_frame)
            }
            EventKind::ChannelEnded => {
                discards::check_publishes_after_error(context);
                confirms::check_unconfirmed_publishes(context);
                confirms::check_uncommitted_publishes(context);
            }
            _ => {}
        }
    }
}

impl PublisherRules {
    /// Raises `unroutable` for the message on `route` that `response` returns, unless it is routed all the same.
    fn handle_return(
        &mut self,
        context: &mut ChannelContext,
        response: &FrameRef,
        route: Route,
        publication: Option<&Publication>,
        kind: ReturnKind,
    ) {
        let grouping_key = route.get_grouping_key();
        let describe = |context: &ChannelContext| describe_return(context, response, route, publication);
        match kind {
            ReturnKind::Unroutable => _ = context.raise_finding_with(&UNROUTABLE, grouping_key, describe),
            ReturnKind::Routed => self.withdraw_returns(context, route),
            ReturnKind::Unverified => {
                let Some(mut finding_ids) =
                    self.unverified_returns.get(&grouping_key).cloned().unwrap_or(Some(Vec::new()))
                else {
                    return;
                };
                let finding_id = context.raise_finding_with(&UNROUTABLE, (&grouping_key, kind), |context| {
                    describe(context)
                        .mark_suspected("the broker also returns delayed messages and direct replies that it routes")
                });
                if !finding_ids.contains(&finding_id) {
                    finding_ids.push(finding_id);
                    self.unverified_returns.insert(grouping_key, Some(finding_ids));
                }
            }
        }
    }

    /// Withdraws the suspected `unroutable` findings of `route`, on which the broker returns messages that it routes.
    fn withdraw_returns(&mut self, context: &mut ChannelContext, route: Route) {
        let reason = "the broker returns this kind of message although it routes it";
        context.log_decision(&UNROUTABLE, Decision::Exempted, reason);
        let grouping_key = route.get_grouping_key();
        for &finding_id in self.unverified_returns.get(&grouping_key).into_iter().flatten().flatten() {
            context.withdraw_finding(finding_id, reason);
        }
        self.unverified_returns.insert(grouping_key, None);
    }
}

/// Raises `duplicate-publish` for the publish of `message` that began with `first_frame` and repeats `duplicated`.
fn report_duplicate(
    context: &mut ChannelContext,
    duplicated: &DuplicatedPublish,
    message: &Message,
    first_frame: PacketRef,
) {
    if is_late_retry(context, duplicated) {
        context.log_decision(&DUPLICATE_PUBLISH, Decision::Exempted, "the connection has received the first message");
        return;
    }
    let original = &duplicated.publication;
    let route = Route::from_message(message);
    context.raise_finding_with(&DUPLICATE_PUBLISH, route.get_grouping_key(), |context| {
        let interval = HumanDuration(context.packet_ref.duration_since(original.packet_ref));
        context
            .create_occurrence(format!("{} was published twice {route}", describe_message(message)))
            .with_evidence([
                context
                    .create_publish_evidence(original.packet_ref, describe_message(message))
                    .with_channel_ref(original.channel_ref),
                context.create_publish_evidence(first_frame, format!("the same id and body, after {interval}")),
            ])
            .with_exchange(route.exchange)
            .with_cost("consumers get it twice")
            .mark_suspected_if(
                !is_duplicate_proven(context, original),
                "frames are missing, and with them perhaps the reason to publish it again",
            )
    });
}

/// Returns whether the publishing connection consumes from a queue that has delivered `duplicated`, which another
/// connection published. Such a retry can come at any time, long after the state of the delivery has been released.
fn is_late_retry(context: &ChannelContext, duplicated: &DuplicatedPublish) -> bool {
    let model = context.model;
    let consumer_ids = context.iter_open_channels().flat_map(|(_, channel)| &channel.consumers);
    let mut queue_ids = consumer_ids.filter_map(|&consumer_id| context.get_queue_id(consumer_id));
    duplicated.publication.channel_ref.connection_id != context.connection.sequential_id
        && queue_ids.any(|queue_id| model.traces.is_duplicate_delivered_by(duplicated, queue_id))
}

/// Returns whether the capture rules out both that `original` failed and that the two publishes are one message on the
/// two legs of a proxy.
fn is_duplicate_proven(context: &ChannelContext, original: &Publication) -> bool {
    let current = context.connection;
    let Some(earlier) = context.model.find_connection(original.channel_ref.connection_id) else {
        return current.is_gap_free_since(original.packet_ref);
    };
    let is_complete = if earlier.peers.endpoints[Side::Broker] == current.peers.endpoints[Side::Broker] {
        [earlier, current].iter().all(|connection| connection.is_gap_free_since(original.packet_ref))
    } else {
        // Only their handshakes distinguish two connections from the two legs of a proxy.
        [earlier, current].iter().all(|connection| {
            connection.is_gap_free_since(PacketRef::default())
                && connection.stats[Side::Client].protocol_header.is_some()
        })
    };
    is_complete && earlier.last_possible_publish_loss < Some(original.packet_ref)
}

fn describe_return(
    context: &ChannelContext,
    response: &FrameRef,
    route: Route,
    publication: Option<&Publication>,
) -> Occurrence {
    let suggestion = suggest_routing_key(context, route).unwrap_or_default();
    let publish = publication.map(|publication| {
        context
            .create_publish_evidence(publication.packet_ref, route.to_string())
            .with_channel_ref(publication.channel_ref)
    });
    context
        .create_occurrence(format!("a message {route} reached no queue{suggestion}"))
        .with_exchange(route.exchange)
        .with_evidence(publish)
        .with_evidence([context.create_frame_evidence(Side::Broker, response)])
        .mark_confirmed()
        .with_cost("the message is lost, unless the publisher handles its return")
}

/// Returns a clause that names the known queue or binding key that is most similar to the routing key of `route`.
fn suggest_routing_key(context: &ChannelContext, route: Route) -> Option<String> {
    let topology = &context.model.topology;
    let vhost_key = context.connection.vhost_key;
    let routing_key = Name::from(route.routing_key).to_string();
    if route.exchange.is_empty() {
        let queue_names: Vec<String> = topology
            .queues
            .values()
            .take(MAX_SUGGESTION_CANDIDATES)
            .filter(|queue| queue.vhost_key == vhost_key && !queue.is_deleted() && *queue.name != *route.routing_key)
            .map(|queue| queue.name.to_string())
            .collect();
        let closest = find_closest_match(&routing_key, queue_names.iter().map(String::as_str))?;
        return Some(format!("; there is a queue \"{closest}\""));
    }
    let bindings = &topology.exchanges[topology.find_exchange(vhost_key, route.exchange)?].bindings;
    let mut binding_keys: Vec<String> =
        bindings.iter().take(MAX_SUGGESTION_CANDIDATES).map(|binding| binding.key.to_string()).collect();
    binding_keys.sort();
    let closest = find_closest_match(&routing_key, binding_keys.iter().map(String::as_str));
    Some(format!("; the nearest binding seen is \"{}\"", closest.unwrap_or(binding_keys.first()?)))
}

/// Raises `publish-nacked` for `response`. `publish` is `None` if the refused publish is not in the capture.
fn report_nack(context: &mut ChannelContext, response: &FrameRef, publish: Option<&UnconfirmedPublish>) {
    let route_names = publish.and_then(|publish| context.model.traces.get_route(publish.message.route));
    let route = route_names.map(|[exchange, routing_key]| Route { exchange, routing_key });
    if let Some(route) = route
        && let Some(queue) = find_queue_being_deleted(context, route)
    {
        let occurrence = context
            .create_occurrence(format!(
                "the broker refused a publish {route}, as queue {:?} was going away",
                queue.name
            ))
            .with_queue(Some(&queue.name))
            .with_evidence([context.create_frame_evidence(Side::Broker, response)])
            .mark_confirmed()
            .downgrade_to_note("a temporary queue on the route was being deleted")
            .with_fix("none: that queue had no consumer left, and others have the message");
        context.raise_finding(&PUBLISH_NACKED, route.get_grouping_key(), occurrence);
        return;
    }

    let grouping_key = route.map(Route::get_grouping_key);
    context.raise_finding_with(&PUBLISH_NACKED, grouping_key, |context| {
        let publish = publish
            .map(|publish| context.create_publish_evidence(publish.packet_ref, format!("number {}", publish.number)));
        describe_overflow_nack(context, route)
            .with_evidence(publish)
            .with_evidence([context.create_frame_evidence(Side::Broker, response)])
            .mark_confirmed()
            .with_cost("the message is lost, unless the publisher sends it again")
    });
}

/// Describes the nack of a message on `route`, and names the length limit that is its probable cause.
fn describe_overflow_nack(context: &ChannelContext, route: Option<Route>) -> Occurrence {
    let destination = route.map(|route| format!(" {route}")).unwrap_or_default();
    let limited_queue = route.and_then(|route| find_length_limited_queue(context, route));
    let cause = match &limited_queue {
        Some((queue, limits)) => format!("queue {:?} is probably at its {limits}", queue.name),
        None => "a queue is probably at a length limit".into(),
    };
    context
        .create_occurrence(format!("the broker refused a publish{destination}; {cause}"))
        .with_queue(limited_queue.map(|(queue, _)| &queue.name))
}

/// Returns the first queue on `route` that declares a length limit, and a description of its limits.
fn find_length_limited_queue<'a>(context: &ChannelContext<'a>, route: Route) -> Option<(&'a Queue, String)> {
    let topology = &context.model.topology;
    let queue_ids = topology.find_routed_queues(context.connection.vhost_key, route.exchange, route.routing_key);
    queue_ids.into_iter().find_map(|queue_id| {
        let queue = &topology.queues[queue_id];
        let definition = queue.get_definition()?;
        let limits: Vec<String> = ["x-max-length", "x-max-length-bytes"]
            .into_iter()
            .filter_map(|name| definition.describe_limit(name))
            .collect();
        (!limits.is_empty()).then(|| (queue, limits.join(" or ")))
    })
}

/// Finds a temporary queue, bound to the exchange of `route`, whose last consumer has just stopped. The broker nacks a
/// message that it routes to a queue while deleting that queue.
fn find_queue_being_deleted<'a>(context: &ChannelContext<'a>, route: Route) -> Option<&'a Queue> {
    let topology = &context.model.topology;
    let exchange_id = topology.find_exchange(context.connection.vhost_key, route.exchange)?;
    let mut queues = topology.iter_recently_bound_queues(exchange_id, MAX_SEARCHED_BINDINGS);
    let is_recent = |stopped| context.packet_ref.duration_since(stopped) < QUEUE_DELETION_TIME;
    queues.find(|queue| queue.is_temporary() && queue.last_consumer_stopped.is_some_and(is_recent))
}
