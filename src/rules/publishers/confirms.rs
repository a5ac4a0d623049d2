//! Reports publishes whose confirm or commit is outstanding when their channel ends.

use std::time::Duration;

use crate::base::text::{HumanDuration, format_count};
use crate::base::{PacketRef, Side};
use crate::rules::engine::{ChannelContext, Decision, Evidence, declare_rules};

declare_rules! {
    UNCONFIRMED_AT_CLOSE = "unconfirmed-at-close", Warning, Publishers, nondeterministic {
        when: "A channel or connection ends with confirms outstanding. A note if it ends in the middle of a \
               transaction.",
        why: "The publisher will never learn whether those messages arrived. Typically a short program publishes and \
              exits without waiting. If the broker's side ended the connection, or had been given seconds to confirm, \
              waiting would not have helped.",
        fix: "wait for all confirms before closing the channel or exiting",
    }
}

/// A healthy broker confirms a publish within this time, so a client that left later did wait.
const MAX_CONFIRM_TIME: Duration = Duration::from_secs(2);

/// The reason why the confirms of an ended channel did not arrive.
#[derive(Clone, Copy, Hash)]
enum MissingConfirmCause {
    ClientDidNotWait,
    EndedByBroker,
    BrokerDidNotAnswer,
}

impl MissingConfirmCause {
    /// Determines the cause for the event's channel, whose oldest unconfirmed publish is `oldest`.
    fn from_channel(context: &ChannelContext, oldest: PacketRef) -> Self {
        let (closer, end) = get_initiator_of_end(context);
        if closer == Side::Broker {
            Self::EndedByBroker
        } else if end.duration_since(oldest) >= MAX_CONFIRM_TIME {
            Self::BrokerDidNotAnswer
        } else {
            Self::ClientDidNotWait
        }
    }

    fn get_fix(self) -> &'static str {
        match self {
            Self::ClientDidNotWait => UNCONFIRMED_AT_CLOSE.fix,
            Self::EndedByBroker => {
                "the broker's side ended the connection first: send unconfirmed messages again, with ids that let \
                 consumers skip duplicates"
            }
            Self::BrokerDidNotAnswer => {
                "find out why the broker did not confirm; send unconfirmed messages again, with ids that let consumers \
                 skip duplicates"
            }
        }
    }
}

/// Returns the side that began to end the event's channel, and the packet with which it did.
fn get_initiator_of_end(context: &ChannelContext) -> (Side, PacketRef) {
    let connection = context.connection;
    let close = context.channel.close.as_deref().or(connection.close.as_ref());
    close
        .map(|close| (close.sender, close.packet_ref))
        .or(connection.tcp_close.map(|tcp_close| (tcp_close.sender, tcp_close.packet_ref)))
        .unwrap_or((Side::Client, context.packet_ref))
}

/// Raises `unconfirmed-at-close` if the channel has ended with outstanding confirms.
pub fn check_unconfirmed_publishes(context: &mut ChannelContext) {
    let channel = context.channel;
    let numbered = &channel.confirms.unconfirmed;
    let unnumbered = channel.get_unnumbered_unconfirmed();
    let first_numbered = numbered.iter().next().map(|publish| publish.packet_ref);
    let Some(oldest) = first_numbered.or(unnumbered.map(|publishes| publishes.first)) else { return };
    if channel.is_closed_by_broker() {
        context.log_decision(
            &UNCONFIRMED_AT_CLOSE,
            Decision::Replaced,
            "the broker's close of the channel is reported",
        );
        return;
    }
    if context.connection.blocked.is_some() {
        context.log_decision(
            &UNCONFIRMED_AT_CLOSE,
            Decision::Replaced,
            "connection-blocked reports the resource alarm",
        );
        return;
    }
    if !context.model.is_channel_gap_free_since(channel, oldest) {
        context.log_incomplete_channel(&UNCONFIRMED_AT_CLOSE);
        return;
    }

    let connection = context.connection;
    let (event, end_evidence) = match (channel.close.as_deref(), &connection.close) {
        (Some(close), _) => ("channel was closed", Some(context.create_close_evidence(close))),
        (None, Some(close)) => ("connection was closed", Some(context.create_close_evidence(close))),
        (None, None) => {
            ("connection ended", connection.tcp_close.map(|tcp_close| context.create_tcp_close_evidence(tcp_close, "")))
        }
    };
    let is_inferred = channel.has_inferred_numbering();
    let publishes: Vec<Evidence> = if is_inferred || unnumbered.is_some() {
        let newest = numbered.iter().next_back().map(|publish| publish.packet_ref);
        let packets = [Some(oldest), unnumbered.and(channel.last_publish).or(newest)].into_iter().flatten();
        packets.map(|packet_ref| context.create_publish_evidence(packet_ref, "never confirmed")).collect()
    } else {
        let mut remaining = numbered.iter();
        [remaining.next(), remaining.next_back()]
            .into_iter()
            .flatten()
            .map(|publish| {
                context
                    .create_publish_evidence(publish.packet_ref, format!("number {}, never confirmed", publish.number))
            })
            .collect()
    };
    // Whatever their numbers, the publishes after the broker's last response have no confirm.
    let is_proven = channel.last_publish > channel.confirms.last_inferring_response;
    let count = channel.unconfirmed_at_end;
    let cause = MissingConfirmCause::from_channel(context, oldest);
    let bound = if is_inferred || unnumbered.is_some() { "at least " } else { "" };
    let mut message = format!("the {event} with {bound}{} unconfirmed", format_count(count, "publish"));
    if let MissingConfirmCause::BrokerDidNotAnswer = cause {
        message += &format!(", the oldest for {}", HumanDuration(context.packet_ref.duration_since(oldest)));
    }
    let occurrence = context
        .create_occurrence(message)
        .with_evidence(publishes)
        .with_evidence(end_evidence)
        .with_count(count)
        .mark_suspected_if(is_inferred && !is_proven, "the confirm numbers are inferred")
        .with_cost("the publisher cannot know whether those messages arrived")
        .with_fix(cause.get_fix());
    context.raise_finding(&UNCONFIRMED_AT_CLOSE, cause, occurrence);
}

/// Raises `unconfirmed-at-close` as a note if the channel has ended in a transaction that contains publishes.
pub fn check_uncommitted_publishes(context: &mut ChannelContext) {
    let channel = context.channel;
    let count = channel.count_uncommitted_publishes();
    if count == 0 || channel.is_closed_by_broker() {
        return;
    }
    if !context.is_channel_gap_free() {
        context.log_incomplete_channel(&UNCONFIRMED_AT_CLOSE);
        return;
    }
    let (closer, _) = get_initiator_of_end(context);
    let occurrence = context
        .create_occurrence(format!("the channel ended with {} not committed", format_count(count, "publish")))
        .downgrade_to_note("closing the channel can be a deliberate rollback of its transaction")
        .with_evidence(channel.last_publish.map(|publish| context.create_publish_evidence(publish, "never committed")))
        .with_count(count)
        .with_cost("the broker discards them")
        .with_fix(match closer {
            Side::Client => "send tx.commit before closing",
            Side::Broker => "the broker's side ended the connection first: repeat the transaction",
        });
    context.raise_finding(&UNCONFIRMED_AT_CLOSE, ("uncommitted", closer), occurrence);
}
