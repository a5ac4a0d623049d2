//! Reports a close of a connection, a channel or a link with an error that no more specific rule explains.

mod advice;

use std::collections::VecDeque;
use std::hash::Hash;
use std::time::Duration;

use super::engine::{
    ChannelContext, ConnectionContext, Decision, Occurrence, OccurrenceHandle, RuleContext, RuleGroup, declare_rules,
};
use crate::base::text::HumanDuration;
use crate::base::{Name, PacketRef, Side};
use crate::model::{ClientId, ClientKey, CloseCause, CloseFrame, Connection, EventKind, Link, normalize_name};
use crate::wire::v091::MethodId;
use advice::select_close_fix;

declare_rules! {
    CHANNEL_ERROR = "channel-error", Error, Core {
        when: "A channel or session is closed with an error that no other rule explains. The 404 of a passive declare \
               is a note.",
        why: "The broker refuses a request by closing the whole channel. Its consumers stop, its unacked deliveries \
              are requeued, and whatever the client sends on it until it notices is discarded.",
        fix: "correct the request that the broker refused",
    }
    CONNECTION_ERROR = "connection-error", Error, Core {
        when: "A connection is closed with an error that no other rule explains.",
        why: "Every channel on it ends, and all that they held is requeued.",
        fix: "act on the reason that the close gives; the broker's log has more",
    }
    DECLARE_MISMATCH = "declare-mismatch", Error, Usage {
        when: "A queue or exchange is declared again with other properties.",
        why: "Type, flags and arguments are fixed when a queue or exchange is made. Two programs, or two versions of \
              one, disagree about them, and the broker closes the channel of whichever comes second.",
        fix: "declare it the same way everywhere, or delete it and declare it anew; a policy can change most arguments \
              in place",
    }
    LINK_ERROR = "link-error", Error, Usage {
        when: "AMQP 1.0: a link is detached with an error.",
        why: "Nothing more is sent or received on that link. The session goes on, so a client that has no handler for \
              the error just falls silent.",
        fix: "act on the reason that the detach gives",
    }
}

/// Frames for a link can still be in flight for this long after the broker has refused that link.
const LINK_ERROR_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// The maximum number of forced closes that await a reconnect.
const MAX_PENDING_CLOSES: usize = 256;

/// A provisional `connection-error` for a close that the client did not cause, after which it has not connected again.
struct ForcedClose {
    handle: OccurrenceHandle,
    client: ClientId,
    packet_ref: PacketRef,
    /// The advice without the part about reconnecting.
    fix: &'static str,
}

/// The state of the rules about close errors.
#[derive(Default)]
pub struct CloseErrorRules {
    /// The oldest close is first.
    forced_closes: VecDeque<ForcedClose>,
}

impl RuleGroup for CloseErrorRules {
    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        match kind {
            EventKind::ConnectionClosing(close)
                if close.is_error() && context.check_disconnect_unexplained(&CONNECTION_ERROR) =>
            {
                self.report_connection_error(context, close);
            }
            EventKind::ConnectionOpened if !self.forced_closes.is_empty() => self.check_reconnect(context),
            _ => {}
        }
    }

    fn handle_channel_event(&mut self, context: &mut ChannelContext, kind: &EventKind) {
        match kind {
            EventKind::ChannelClosing(close) if close.is_error() => handle_channel_error(context, close),
            EventKind::LinkFailed(link, close) => report_link_error(context, link, close),
            _ => {}
        }
    }
}

impl CloseErrorRules {
    fn report_connection_error(&mut self, context: &mut ConnectionContext, close: &CloseFrame) {
        context.mark_disconnect_explained();
        let is_forced = matches!(close.get_cause(), CloseCause::Shutdown | CloseCause::ClosedByOperator);
        let cost = context.describe_disconnect_cost("the connection was closed");
        let occurrence = describe_close(context, close, "connection").with_cost(cost);
        let Some(fix) = select_close_fix(close).filter(|_| is_forced && close.sender == Side::Broker) else {
            context.raise_finding(&CONNECTION_ERROR, get_grouping_key(close), occurrence);
            return;
        };
        if self.forced_closes.len() == MAX_PENDING_CLOSES
            && let Some(oldest) = self.forced_closes.pop_front()
        {
            context.revise_occurrence(oldest.handle, |occurrence| occurrence.with_fix(oldest.fix));
            context.finalize_occurrence(oldest.handle);
        }
        let occurrence = occurrence.with_fix(format!("make sure that the client reconnects; {fix}"));
        let handle = context.open_occurrence(&CONNECTION_ERROR, get_grouping_key(close), occurrence);
        let client = context.connection.client;
        self.forced_closes.push_back(ForcedClose { handle, client, packet_ref: close.packet_ref, fix });
    }

    /// Finalizes the forced closes of the client that has opened the event's connection, without the advice to
    /// reconnect. A connection that was joined midstream is known only by its address.
    fn check_reconnect(&mut self, context: &mut ConnectionContext) {
        let address_key = ClientKey::Address(context.connection.get_client_address().get_ip());
        self.forced_closes.retain(|close| {
            let subject = if close.client == context.connection.client {
                "the client"
            } else if context.model.clients[close.client] == address_key {
                "a client at its address"
            } else {
                return true;
            };
            let outage = HumanDuration(context.packet_ref.duration_since(close.packet_ref));
            context.revise_occurrence(close.handle, |mut occurrence| {
                let cost = occurrence.cost.take().unwrap_or_default();
                occurrence.with_cost(format!("{cost}; {subject} connected again after {outage}")).with_fix(close.fix)
            });
            context.finalize_occurrence(close.handle);
            false
        });
    }
}

/// Returns a key that is equal only for repetitions of one refusal.
fn get_grouping_key(close: &CloseFrame) -> impl Hash {
    let failing_method = close.failing_method.map(MethodId::get_name);
    (close.sender, close.reply_code, &close.condition, failing_method, normalize_name(&close.reply_text))
}

/// Raises `channel-error`, unless a more specific rule reports `close`.
fn handle_channel_error(context: &mut ChannelContext, close: &CloseFrame) {
    let replacement_reason = match close.get_cause() {
        _ if close.get_unknown_tag().is_some() => "a rule about delivery tags reports the close",
        CloseCause::AckTimeout => "consumer-timeout reports the close",
        CloseCause::Inequivalent => {
            report_declare_mismatch(context, close);
            "declare-mismatch reports the close"
        }
        _ if is_caused_by_link_error(context, close) => "the close follows from a link-error",
        _ => {
            report_channel_error(context, close);
            return;
        }
    };
    context.log_decision(&CHANNEL_ERROR, Decision::Replaced, replacement_reason);
}

/// Returns whether `close` refuses a frame that was already in flight when the broker detached its link.
fn is_caused_by_link_error(context: &ChannelContext, close: &CloseFrame) -> bool {
    let is_recent = |link_error| context.packet_ref.duration_since(link_error) < LINK_ERROR_GRACE_PERIOD;
    close.get_cause() == CloseCause::UnattachedHandle && context.channel.last_link_error.is_some_and(is_recent)
}

fn report_channel_error(context: &mut ChannelContext, close: &CloseFrame) {
    let occurrence = describe_close(context, close, context.select_by_protocol("channel", "session"));
    let occurrence = if is_failed_passive_declare(close) {
        occurrence
            .downgrade_to_note("a passive declare only tests whether the queue or exchange exists")
            .with_fix("none, if this only asks whether it exists; ask on a channel of its own")
    } else {
        occurrence.with_cost(context.describe_channel_close_cost())
    };
    context.raise_finding(&CHANNEL_ERROR, get_grouping_key(close), occurrence);
}

fn is_failed_passive_declare(close: &CloseFrame) -> bool {
    let is_passive = match &close.offending_frame {
        Some((frame, _)) => frame.is_passive,
        // A declare that is not passive creates a missing entity, so it cannot fail with `NOT_FOUND`.
        None => matches!(close.failing_method, Some(MethodId::QueueDeclare | MethodId::ExchangeDeclare)),
    };
    is_passive
        && matches!(
            close.get_cause(),
            CloseCause::MissingQueue | CloseCause::MissingExchange | CloseCause::MissingEntity
        )
}

fn report_link_error(context: &mut ChannelContext, link: &Link, close: &CloseFrame) {
    let (preposition, verb) = if link.sender == Side::Client { ("to", "sent") } else { ("from", "received") };
    let link_phrase = match &link.address {
        Some(address) => format!("link {preposition} {address:?}"),
        None => "link".into(),
    };
    let occurrence = describe_close(context, close, &link_phrase)
        .with_queue(context.get_queue_name(link.consumer))
        .with_cost(format!("no message is {verb} on this link"));
    let grouping_key = (get_grouping_key(close), link.sender, link.address.as_deref().map(normalize_name));
    context.raise_finding(&LINK_ERROR, grouping_key, occurrence);
}

fn report_declare_mismatch(context: &mut ChannelContext, close: &CloseFrame) {
    let topology = &context.model.topology;
    let vhost_key = context.connection.vhost_key;
    let queue_name = close.find_quoted_name("for queue ");
    let exchange_name = close.find_quoted_name("for exchange ");
    let (noun, label, declaration, definition) = if let Some(name) = queue_name {
        let queue = topology.get_queue(topology.find_queue(vhost_key, name));
        (
            "queue",
            "queue.declare",
            queue.and_then(|queue| queue.declaration.as_ref()),
            queue.and_then(|queue| queue.get_definition()),
        )
    } else {
        let exchange = exchange_name.and_then(|name| topology.exchanges.get(topology.find_exchange(vhost_key, name)?));
        let declaration = exchange.and_then(|exchange| exchange.declaration.as_ref());
        ("exchange", "exchange.declare", declaration, exchange.and_then(|exchange| exchange.get_definition()))
    };

    let name = Name::from(queue_name.or(exchange_name).unwrap_or_default());
    let argument = close.find_quoted_name("inequivalent arg ");
    let difference = match argument {
        Some(argument) => format!("another `{}`", Name::from(argument)),
        None => "other properties".into(),
    };
    let message = match declaration {
        _ if name.is_empty() => format!("a declaration differs from what the broker has: {close}"),
        Some(declaration) => {
            let declarer = context.get_client_key(declaration.channel_ref);
            format!("{noun} {name:?} was declared with {difference} than {declarer} gave it")
        }
        None => {
            let current = definition.map(|definition| format!(": {definition}")).unwrap_or_default();
            format!("{noun} {name:?} was declared with {difference} than it already has{current}")
        }
    };
    let original_declare = declaration.map(|declaration| {
        let detail = format!("{noun} {name:?}: {}", declaration.definition);
        context
            .create_packet_evidence(declaration.packet_ref, Side::Client, label, detail)
            .with_channel_ref(declaration.channel_ref)
    });
    let occurrence = context
        .create_occurrence(message)
        .with_evidence(original_declare)
        .with_evidence(context.create_close_and_cause_evidence(close))
        .mark_confirmed()
        .with_cost(context.describe_channel_close_cost())
        .with_queue(queue_name.map(|_| &name))
        .with_exchange(exchange_name.unwrap_or_default());
    let occurrence = if argument.is_some_and(|argument| !is_set_by_policy(argument)) {
        occurrence.with_fix("declare it the same way everywhere, or delete it and declare it anew")
    } else {
        occurrence
    };
    context.raise_finding(&DECLARE_MISMATCH, (noun, normalize_name(&name), argument), occurrence);
}

/// Returns whether a policy can take the place of `argument`, which a reply text names. It cannot for a flag or a type.
fn is_set_by_policy(argument: &[u8]) -> bool {
    let is_fixed = matches!(argument, b"x-queue-type" | b"x-max-priority" | b"x-single-active-consumer");
    (argument.starts_with(b"x-") && !is_fixed) || argument == b"alternate-exchange"
}

/// Describes `close`. `closed_entity` is the phrase for what it closes, such as "channel".
fn describe_close<'a, MaybeChannel>(
    context: &RuleContext<'a, &'a Connection, MaybeChannel>,
    close: &CloseFrame,
    closed_entity: &str,
) -> Occurrence {
    let message = match close.failing_method {
        Some(method) if close.sender == Side::Broker => {
            format!("the broker refused {} and closed the {closed_entity}: {close}", method.get_name())
        }
        _ => format!("the {} closed the {closed_entity}: {close}", close.sender),
    };
    let occurrence = context
        .create_occurrence(message)
        .with_evidence(context.create_close_and_cause_evidence(close))
        .mark_confirmed()
        .with_queue(close.find_quoted_name("queue ").map(Name::from).as_ref())
        .with_exchange(close.find_quoted_name("exchange ").unwrap_or_default());
    let fix = explain_missing_queue(context, close).or_else(|| select_close_fix(close).map(String::from));
    Occurrence { fix, ..occurrence }
}

/// Returns the advice for a missing queue whose deletion or declaration is in the capture.
fn explain_missing_queue<'a, MaybeChannel>(
    context: &RuleContext<'a, &'a Connection, MaybeChannel>,
    close: &CloseFrame,
) -> Option<String> {
    let name = close.find_quoted_name("queue ").filter(|_| close.get_cause() == CloseCause::MissingQueue)?;
    let topology = &context.model.topology;
    let queue = topology.get_queue(topology.find_queue(context.connection.vhost_key, name))?;
    if let Some((_, deleter)) = queue.deleted {
        return Some(format!(
            "{} deleted the queue; stop using it, or declare it again",
            context.get_client_key(deleter)
        ));
    }
    let definition = queue.get_definition()?;
    let lifetime = if definition.exclusive {
        "is exclusive, so it ends with its connection"
    } else if definition.auto_delete {
        "is auto-delete, so it ends with its last consumer"
    } else {
        "was declared earlier, and has since expired or been deleted"
    };
    Some(format!("the queue {lifetime}; declare it again before using it"))
}
