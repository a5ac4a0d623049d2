//! Detects clients that open a connection or a channel per message, whether or not they close it again.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

use foldhash::HashMap;

use super::engine::{
    ChannelContext, ConnectionContext, Decision, Occurrence, OccurrenceHandle, Rule, RuleContext, RuleGroup,
    declare_rules,
};
use crate::base::text::{HumanDuration, format_count};
use crate::base::{PacketRef, Side};
use crate::model::{Channel, ChannelRef, ClientId, Connection, ConnectionId, EventKind, Model};

declare_rules! {
    CONNECTION_CHURN = "connection-churn", Warning, Usage, nondeterministic {
        when: "One client makes 20 connections within a minute, each for a message or two.",
        why: "Each connection takes a TCP handshake, a login and several round trips, and with TLS many more. That \
              costs far more than the message, on both sides, and can use up the client's ports.",
        fix: "open one connection when the program starts, and keep it; where processes are short-lived, put a pooling \
              proxy in between",
    }
    CHANNEL_CHURN = "channel-churn", Warning, Usage, nondeterministic {
        when: "100 channels within a minute are each closed straight after a message or two, with few open at once.",
        why: "Opening and closing a channel takes two round trips, and starts and stops several processes in the \
              broker.",
        fix: "keep a channel for each thread, or a pool of them",
    }
    CHANNEL_LEAK = "channel-leak", Warning, Usage {
        when: "100 channels are open on a connection, and most were used once and then left.",
        why: "Each open channel holds memory in the broker. At `channel_max`, by default 2047, no more can be opened.",
        fix: "reuse one channel, or close each when it has done its job",
    }
}

/// The number of messages for which a connection or a channel counts as used once.
const SINGLE_USE_MESSAGE_COUNTS: RangeInclusive<u64> = 1..=2;
/// A connection that is open for this long is not short-lived.
const MAX_CONNECTION_LIFETIME: Duration = Duration::from_secs(5);
/// A channel that is idle for this long before its close was not opened for one message.
const MAX_CHANNEL_IDLE_TIME: Duration = Duration::from_secs(1);
/// With this many other open channels, a close is part of a shutdown and not of churn.
const MAX_OTHER_OPEN_CHANNELS: u32 = 16;
/// A leaked channel is not used again once this many later channels have been opened. A pool, in contrast, is opened
/// first and used afterwards.
const LEAK_LOOKAHEAD: usize = 19;

/// The packets that opened and closed a short-lived connection or channel.
#[derive(Clone, Copy)]
struct Lifetime {
    opened: PacketRef,
    closed: PacketRef,
    channel_ref: ChannelRef,
}

impl Lifetime {
    fn get_duration(&self) -> Duration {
        self.closed.duration_since(self.opened)
    }
}

/// The values in which `connection-churn` and `channel-churn` differ.
struct ChurnParameters {
    rule: &'static Rule,
    /// The word "connection" or "channel".
    noun: &'static str,
    /// The label for the packet that starts a lifetime.
    open_label: &'static str,
    /// The number of lifetimes within `churn_window` that raises the rule.
    threshold: usize,
}

/// A sliding window over the latest short-lived connections or channels of one client.
#[derive(Default)]
struct LifetimeWindow {
    lifetimes: VecDeque<Lifetime>,
    is_reported: bool,
}

impl LifetimeWindow {
    /// Adds `newest`, and raises the rule if the window is full and spans at most `churn_window`.
    fn add_lifetime<MaybeChannel>(
        &mut self,
        context: &mut RuleContext<&Connection, MaybeChannel>,
        parameters: &ChurnParameters,
        newest: Lifetime,
    ) {
        let &ChurnParameters { rule, noun, open_label, threshold } = parameters;
        self.lifetimes.push_back(newest);
        let count = self.lifetimes.len();
        if count < threshold {
            return;
        }
        let oldest = self.lifetimes.pop_front().unwrap_or(newest);
        let window = newest.closed.duration_since(oldest.opened);
        if window > context.thresholds.churn_window.0 {
            return;
        }
        if newest.opened < oldest.closed {
            context.log_decision(
                rule,
                Decision::Exempted,
                "the lifetimes overlap, as with workers that start together",
            );
            return;
        }

        let describe = |context: &RuleContext<&Connection, MaybeChannel>| {
            let create_lifetime_evidence = |lifetime: Lifetime, position: &str| {
                let detail = format!("{position}, closed after {}", HumanDuration(lifetime.get_duration()));
                context
                    .create_packet_evidence(lifetime.opened, Side::Client, open_label, detail)
                    .with_channel_ref(lifetime.channel_ref)
            };
            let message = format!(
                "{} were opened within {}, each for a message or two",
                format_count(count, noun),
                HumanDuration(window)
            );
            context
                .create_occurrence(message)
                .with_channel(None)
                .with_evidence([
                    create_lifetime_evidence(oldest, "the first"),
                    create_lifetime_evidence(newest, &format!("number {count}")),
                ])
                .with_count(count as u64)
                .with_cost(format!(
                    "each message took {}, for a {noun} of its own",
                    HumanDuration(newest.get_duration())
                ))
        };
        if self.is_reported {
            context.raise_finding_with(rule, (), describe);
        } else {
            self.is_reported = true;
            let finding_id = context.raise_finding(rule, (), describe(context));
            let lifetimes = self.lifetimes.iter().chain([&oldest]);
            context.add_finding_connections(finding_id, lifetimes.map(|lifetime| lifetime.channel_ref.connection_id));
        }
    }
}

/// The `channel-leak` state of a connection that has reached the threshold.
#[derive(Default)]
struct LeakState {
    handle: Option<OccurrenceHandle>,
    /// The peak number of channels at the latest evaluation.
    evaluated_peak: u32,
}

/// The state of the rules about the lifetime of connections and channels.
#[derive(Default)]
pub struct ChurnRules {
    connection_windows: HashMap<ClientId, LifetimeWindow>,
    channel_windows: HashMap<ClientId, LifetimeWindow>,
    leaks: HashMap<ConnectionId, LeakState>,
}

impl RuleGroup for ChurnRules {
    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        match kind {
            EventKind::ConnectionEnded => self.check_connection_churn(context),
            EventKind::ConnectionFinalized if !self.leaks.is_empty() => {
                self.check_channel_leak(context, Self::MIN_FINAL_GROWTH_PERCENT);
                if let Some(handle) = self.leaks.remove(&context.connection_id).and_then(|leak| leak.handle) {
                    context.finalize_occurrence(handle);
                }
            }
            _ => {}
        }
    }

    fn handle_channel_event(&mut self, context: &mut ChannelContext, kind: &EventKind) {
        match kind {
            EventKind::ChannelOpened if context.connection.channels.open_count >= context.thresholds.channel_leak => {
                self.check_channel_leak(context, Self::MIN_GROWTH_PERCENT);
            }
            EventKind::ChannelEnded => {
                self.check_channel_leak(context, Self::MIN_FINAL_GROWTH_PERCENT);
                self.check_channel_churn(context);
            }
            _ => {}
        }
    }
}

impl ChurnRules {
    /// A leak evaluation visits every channel, so it is repeated only after the peak has grown by this much.
    const MIN_GROWTH_PERCENT: u32 = 25;
    /// This applies instead once channels are being closed, so that the finding reports nearly the final peak.
    const MIN_FINAL_GROWTH_PERCENT: u32 = 1;

    fn check_connection_churn(&mut self, context: &mut ConnectionContext) {
        let connection = context.connection;
        let Some(opened) = connection.opened else { return };
        let channels = connection.channels.iter().filter_map(|&id| context.model.channels.get(id));
        if context.packet_ref.duration_since(opened) >= MAX_CONNECTION_LIFETIME
            || !SINGLE_USE_MESSAGE_COUNTS.contains(&channels.map(|channel| channel.totals.get_message_count()).sum())
        {
            return;
        }
        if !connection.is_gap_free_since(opened) {
            let reason = "frames of the connection are missing, so its message count is unknown";
            context.log_decision(&CONNECTION_CHURN, Decision::Withheld, reason);
            return;
        }

        let parameters = ChurnParameters {
            rule: &CONNECTION_CHURN,
            noun: "connection",
            open_label: "TCP SYN",
            threshold: context.thresholds.connection_churn,
        };
        let lifetime = Lifetime {
            opened: connection.peers.first_packet,
            closed: context.packet_ref,
            channel_ref: connection.get_channel_ref(0),
        };
        self.connection_windows.entry(connection.client).or_default().add_lifetime(context, &parameters, lifetime);
    }

    fn check_channel_churn(&mut self, context: &mut ChannelContext) {
        let connection = context.connection;
        let channel = context.channel;
        let is_closed_after_use = channel.close.as_ref().is_some_and(|close| close.sender == Side::Client)
            && context.packet_ref.duration_since(channel.last_used) < MAX_CHANNEL_IDLE_TIME;
        // The first channels of a connection may live as long as the connection, which `connection-churn` covers.
        let has_earlier_channels = connection.channels.len() > 2 || connection.aggregated.channel_count > 0;
        if !is_closed_after_use
            || !has_earlier_channels
            || connection.channels.open_count >= MAX_OTHER_OPEN_CHANNELS
            || !SINGLE_USE_MESSAGE_COUNTS.contains(&channel.totals.get_message_count())
        {
            return;
        }
        if !context.is_channel_gap_free() {
            context.log_incomplete_channel(&CHANNEL_CHURN);
            return;
        }

        let parameters = ChurnParameters {
            rule: &CHANNEL_CHURN,
            noun: "channel",
            open_label: context.select_by_protocol("channel.open", "begin"),
            threshold: context.thresholds.channel_churn,
        };
        let lifetime =
            Lifetime { opened: channel.first_seen, closed: context.packet_ref, channel_ref: channel.channel_ref };
        self.channel_windows.entry(connection.client).or_default().add_lifetime(context, &parameters, lifetime);
    }

    /// Evaluates `channel-leak` again if the peak number of channels has grown by more than `min_growth_percent`.
    fn check_channel_leak<'a, MaybeChannel>(
        &mut self,
        context: &mut RuleContext<'a, &'a Connection, MaybeChannel>,
        min_growth_percent: u32,
    ) {
        let peak = context.connection.channels.peak_count;
        if peak < context.thresholds.channel_leak {
            return;
        }
        let leak = self.leaks.entry(context.connection_id).or_default();
        if peak <= leak.evaluated_peak + leak.evaluated_peak * min_growth_percent / 100 {
            return;
        }
        leak.evaluated_peak = peak;

        let occurrence = describe_channel_leak(context);
        if let Some(handle) = leak.handle.take() {
            match occurrence {
                Some(_) => context.replace_occurrence(handle, "the number of open channels has grown"),
                None => context.withdraw_occurrence(handle, "most open channels are no longer abandoned after one use"),
            }
        }
        match occurrence {
            Some(occurrence) => leak.handle = Some(context.open_occurrence(&CHANNEL_LEAK, (), occurrence)),
            None if context.iter_open_channels().any(|(_, channel)| !context.model.is_channel_gap_free(channel)) => {
                let reason = "frames of the open channels are missing, so their use is unknown";
                context.log_decision(&CHANNEL_LEAK, Decision::Withheld, reason);
            }
            None => context.log_decision(&CHANNEL_LEAK, Decision::Exempted, "most open channels are in use or unused"),
        }
    }
}

/// Describes the leak on the event's connection, or returns `None` unless most of its open channels are abandoned.
fn describe_channel_leak<'a, MaybeChannel>(
    context: &RuleContext<'a, &'a Connection, MaybeChannel>,
) -> Option<Occurrence> {
    let open: Vec<&Channel> = context.iter_open_channels().map(|(_, channel)| channel).collect();
    let mut abandoned = Vec::new();
    for (index, &channel) in open.iter().enumerate() {
        let later = open[(index + LEAK_LOOKAHEAD).min(open.len() - 1)];
        if is_abandoned(context.model, channel, later.first_seen) {
            abandoned.push(channel);
        }
    }
    // The channel whose end caused this evaluation is no longer in `open`.
    if abandoned.len() * 2 <= open.len() || open.len() + 1 < context.thresholds.channel_leak as usize {
        return None;
    }

    let label = context.select_by_protocol("channel.open", "begin");
    let evidence = [abandoned.first()?, abandoned.last()?].map(|channel| {
        context
            .create_packet_evidence(channel.first_seen, Side::Client, label, "used once, and left open")
            .with_channel_ref(channel.channel_ref)
    });
    let message = format!(
        "{} are open, and {} of them were used once and then left",
        format_count(context.connection.channels.peak_count, "channel"),
        abandoned.len()
    );
    let cost = match context.connection.parameters.channel_max {
        None | Some(0) => "each holds memory in the broker".into(),
        Some(channel_max) => format!("each holds memory in the broker, and the limit is {channel_max}"),
    };
    Some(context.create_occurrence(message).with_channel(None).with_evidence(evidence).with_cost(cost))
}

/// Returns whether `channel` was used for at most two messages, has no consumer, and has been idle since `deadline`.
fn is_abandoned(model: &Model, channel: &Channel, deadline: PacketRef) -> bool {
    let message_count = channel.totals.get_message_count();
    let was_used = message_count > 0 || channel.last_used > channel.first_seen;
    let mut consumers = channel.consumers.iter().map(|&id| &model.consumers[id]);
    was_used
        && channel.last_used <= deadline
        && message_count <= *SINGLE_USE_MESSAGE_COUNTS.end()
        && !consumers.any(|consumer| consumer.stopped.is_none() && !consumer.is_polling)
        && model.is_channel_gap_free(channel)
}
