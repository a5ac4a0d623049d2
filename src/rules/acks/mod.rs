//! Distinguishes five client bugs that the broker answers with the same error, "unknown delivery tag".
//!
//! A settlement of a tag that is not outstanding opens a provisional occurrence. The broker's `channel.close` then
//! confirms it, and a channel that keeps working disproves it.

mod stale_tags;

use std::time::Duration;

use foldhash::HashMap;
use stale_tags::{StaleTagStore, StaleTags};

use super::engine::{
    ChannelContext, Decision, Evidence, Occurrence, OccurrenceHandle, Rule, RuleContext, RuleGroup, declare_rules,
};
use crate::base::text::{HumanDuration, format_count};
use crate::base::{Name, Side};
use crate::model::{
    Channel, ChannelId, CloseFrame, ClosedTag, DIRECT_REPLY_TO, Delivery, EventKind, Settlement, SettlementMethod,
    TagState, normalize_name,
};

declare_rules! {
    DOUBLE_ACK = "double-ack", Error, Core {
        when: "A settled tag is acked, nacked or rejected again, also where `multiple` settled it.",
        why: "The broker closes the channel with \"unknown delivery tag\" and requeues everything else that it held, \
              so other messages are processed twice. Usually a handler settles the delivery, and so does its error \
              path, its clean-up, or a framework that acks by itself.",
        fix: "settle each delivery in one place; look for an ack in both a handler and its clean-up",
    }
    ACK_AUTO_ACK = "ack-auto-ack", Error, Core {
        when: "A tag that was delivered in no-ack mode is settled.",
        why: "In no-ack mode a delivery counts as settled as soon as it is sent. The broker knows nothing of its tag, \
              and closes the channel.",
        fix: "consume with manual acks (auto_ack, autoAck or noAck set to false), or remove the ack",
    }
    ACK_WRONG_CHANNEL = "ack-wrong-channel", Error, Core {
        when: "The tag is unknown here, and outstanding on another open channel or connection of the same client.",
        why: "Each channel counts its own tags. The broker closes the channel that sent the ack, and the delivery \
              stays unacked on its own. Had this channel had the same tag outstanding, the wrong message would have \
              been acked in silence.",
        fix: "settle a delivery on the channel that delivered it; pass that channel along with the tag",
    }
    STALE_ACK = "stale-ack", Error, Core {
        when: "The tag was outstanding before a reconnect, a channel's reopening or `basic.recover`.",
        why: "Tags die with their channel, and their messages go back to the queue. A worker that finishes afterwards \
              and acks on the new channel gets that one closed too, which can repeat without end.",
        fix: "drop the acks of deliveries that the broker has requeued; those messages are delivered again anyway",
    }
    UNKNOWN_TAG = "unknown-tag", Error, Core {
        when: "A tag that is not outstanding is settled, and no other rule says why. Tag 0 without `multiple` too.",
        why: "The broker closes the channel and requeues everything that it held. The number may be a message id, a \
              confirm number or a variable that was never set.",
        fix: "settle with the delivery tag of the message itself, on the channel that delivered it",
    }
}

/// The maximum number of channels that are searched for the one on which a tag is outstanding.
const MAX_SEARCHED_CHANNELS: usize = 4_096;
/// A delivery this long after a settlement proves that the broker did not close the channel for that settlement.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const DISPROVED_REASON: &str = "the broker kept serving the channel after the settlement";

/// A settlement of a tag that was not outstanding, for which the broker has not yet closed the channel.
struct InvalidSettlement {
    settlement: Settlement,
    tag_state: TagState,
    /// This is `None` if the capture is too incomplete to report the settlement before the broker confirms it.
    handle: Option<OccurrenceHandle>,
}

impl InvalidSettlement {
    /// Returns whether the broker has continued to serve `channel`, and so has accepted the settlement.
    fn is_disproved(&self, channel: &Channel) -> bool {
        let settled = self.settlement.packet_ref;
        // Packet ids are compared as well as times, because the clock can be set back during a capture.
        let has_later_delivery = channel.last_delivery.is_some_and(|delivered| {
            delivered.packet_id > settled.packet_id && delivered.duration_since(settled) >= CLOSE_TIMEOUT
        });
        let has_later_response =
            channel.last_answered.is_some_and(|answered| answered > settled && answered.packet_id > settled.packet_id);
        (has_later_delivery && channel.close.is_none()) || has_later_response
    }
}

/// The rule that explains an invalid settlement, and its description.
struct Diagnosis {
    rule: &'static Rule,
    occurrence: Occurrence,
}

impl Diagnosis {
    fn new(rule: &'static Rule, occurrence: Occurrence) -> Self {
        Self { rule, occurrence }
    }

    fn get_grouping_key(&self) -> Option<Name> {
        self.occurrence.subject.queue.as_deref().map(normalize_name)
    }
}

/// The state of the rules about invalid settlements.
#[derive(Default)]
pub struct AckRules {
    /// The first invalid settlement of each channel.
    invalid_settlements: HashMap<ChannelId, InvalidSettlement>,
    stale_tags: StaleTagStore,
}

impl RuleGroup for AckRules {
    #[inline]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        if let EventKind::Tick | EventKind::CaptureFinished = kind {
            self.review_invalid_settlements(context);
        }
    }

    fn handle_channel_event(&mut self, context: &mut ChannelContext, kind: &EventKind) {
        match *kind {
            EventKind::UnmatchedSettlement { settlement, tag_state } => {
                self.handle_unmatched_settlement(context, settlement, tag_state);
            }
            EventKind::ChannelClosing(close) => self.handle_channel_close(context, close),
            EventKind::Recovering => {
                let recover =
                    context.create_current_packet_evidence(Side::Client, "basic.recover", "requeues all deliveries");
                self.record_stale_tags(context, recover);
            }
            EventKind::ChannelEnded => self.handle_channel_end(context),
            _ => {}
        }
    }
}

impl AckRules {
    /// Opens a provisional occurrence if the capture proves that the broker will refuse `settlement`.
    fn handle_unmatched_settlement(
        &mut self,
        context: &mut ChannelContext,
        settlement: &Settlement,
        tag_state: &TagState,
    ) {
        let is_gap_free = context.is_channel_gap_free();
        if !is_gap_free && settlement.tag != 0 && matches!(tag_state, TagState::Unseen) {
            context.log_incomplete_channel(&UNKNOWN_TAG);
            return;
        }
        if let Some(earlier) = self.invalid_settlements.get(&context.channel_id)
            && let Some(handle) = earlier.handle
        {
            if !earlier.is_disproved(context.channel) {
                let reason = "the broker ignores the channel after an earlier invalid settlement, which is reported";
                context.log_decision(select_likely_rule(tag_state), Decision::Replaced, reason);
                return;
            }
            context.withdraw_occurrence(handle, DISPROVED_REASON);
        }

        let is_proven = is_gap_free || is_tag_state_proven(context, settlement, tag_state);
        let handle = if is_proven || is_repeat_within_client_frames(context, settlement, tag_state) {
            let diagnosis = self.diagnose_settlement(context, settlement, tag_state);
            let grouping_key = diagnosis.get_grouping_key();
            let occurrence = diagnosis
                .occurrence
                .with_cost("the broker closes the channel, and requeues whatever else it holds")
                .mark_suspected_if(!is_proven, "the delivery and the broker's answer are not in the capture");
            Some(context.open_occurrence(diagnosis.rule, grouping_key, occurrence))
        } else {
            context.log_incomplete_channel(select_likely_rule(tag_state));
            None
        };
        let invalid = InvalidSettlement { settlement: *settlement, tag_state: *tag_state, handle };
        self.invalid_settlements.insert(context.channel_id, invalid);
    }

    /// Raises a confirmed finding if `close` reports an unknown delivery tag.
    fn handle_channel_close(&mut self, context: &mut ChannelContext, close: &CloseFrame) {
        let Some(tag) = close.get_unknown_tag() else { return };
        let invalid = self.invalid_settlements.remove(&context.channel_id);
        if let Some(handle) = invalid.as_ref().and_then(|invalid| invalid.handle) {
            context.replace_occurrence(handle, "the broker closed the channel, so a confirmed finding is raised");
        }
        let diagnosis = match invalid.filter(|invalid| invalid.settlement.tag == tag) {
            Some(invalid) => self.diagnose_settlement(context, &invalid.settlement, &invalid.tag_state),
            None => self.diagnose_unpredicted_close(context, tag),
        };

        // The broker ignored the settlements after the offending one, so their deliveries were requeued too.
        let ignored_count = close
            .offending_frame
            .as_ref()
            .map_or(0, |(frame, _)| close.counters.settled.saturating_sub(frame.counters.settled));
        // On an incomplete channel, the model has also counted the offending settlement.
        let ignored_count = ignored_count.saturating_sub(u64::from(!context.is_channel_gap_free()));
        let cost = match context.model.count_known_unacked(context.channel) + ignored_count {
            0 => "the broker closed the channel".into(),
            count => format!("the broker closed the channel and requeued {}", format_count(count, "other delivery")),
        };
        let grouping_key = diagnosis.get_grouping_key();
        let occurrence =
            diagnosis.occurrence.with_evidence([context.create_close_evidence(close)]).mark_confirmed().with_cost(cost);
        context.raise_finding(diagnosis.rule, grouping_key, occurrence);
    }

    fn handle_channel_end(&mut self, context: &mut ChannelContext) {
        let channel = context.channel;
        if channel.iter_unacked().next().is_some() {
            let close = channel.close.as_deref().or(context.connection.close.as_ref());
            let invalidation = match (close, context.connection.tcp_close) {
                (Some(close), _) => context.create_close_evidence(close),
                (None, Some(tcp_close)) => context.create_tcp_close_evidence(tcp_close, "ends its tags"),
                (None, None) => context.create_current_packet_evidence(Side::Client, "channel.close", "ends its tags"),
            };
            self.record_stale_tags(context, invalidation);
        }
        if self.invalid_settlements.get(&context.channel_id).is_some_and(|invalid| invalid.is_disproved(channel))
            && let Some(handle) =
                self.invalid_settlements.remove(&context.channel_id).and_then(|invalid| invalid.handle)
        {
            context.withdraw_occurrence(handle, DISPROVED_REASON);
        }
    }

    fn record_stale_tags(&mut self, context: &mut ChannelContext, invalidation: Evidence) {
        if self.stale_tags.record(context, invalidation).is_err() {
            let reason = "the limit on client addresses was reached, so the channel's tags are not remembered";
            context.log_decision(&STALE_ACK, Decision::Withheld, reason);
        }
    }

    /// Withdraws the occurrences that are disproved, and finalizes those whose channel has been evicted.
    fn review_invalid_settlements(&mut self, context: &mut RuleContext) {
        self.invalid_settlements.retain(|&channel_id, invalid| {
            let channel = context.model.channels.get(channel_id);
            let is_disproved = channel.is_some_and(|channel| invalid.is_disproved(channel));
            match invalid.handle {
                Some(handle) if is_disproved => context.withdraw_occurrence(handle, DISPROVED_REASON),
                Some(handle) if channel.is_none() => context.finalize_occurrence(handle),
                _ => {}
            }
            channel.is_some() && !is_disproved
        });
    }

    /// Diagnoses the broker's refusal of `tag`, whose settlement appeared valid or is not in the capture.
    fn diagnose_unpredicted_close(&self, context: &ChannelContext, tag: u64) -> Diagnosis {
        let closed_tag = context
            .channel
            .deliveries
            .iter_closed_tags()
            .find(|closed| closed.tag == tag && closed.settlement.is_some());
        let Some(&ClosedTag { delivery, settlement: Some(settlement), .. }) = closed_tag else {
            let message =
                format!("the broker did not know delivery tag {tag}; the frame that settled it is not in the capture");
            return Diagnosis::new(&UNKNOWN_TAG, context.create_occurrence(message));
        };
        // A tag that was delivered once and settled once is invalid only if its consumer, whose mode is unknown, is
        // no-ack.
        let was_auto_acked = delivery.is_some_and(|delivery| {
            context.model.is_channel_gap_free_since(context.channel, delivery.packet_ref)
                && context.model.consumers.get(delivery.consumer).is_some_and(|consumer| consumer.started.is_none())
        });
        let tag_state = if was_auto_acked { TagState::AutoAcked(delivery) } else { TagState::Unseen };
        self.diagnose_settlement(context, &settlement, &tag_state)
    }

    /// Selects the rule that explains why `settlement`, whose tag is in `tag_state`, is invalid.
    fn diagnose_settlement(
        &self,
        context: &ChannelContext,
        settlement: &Settlement,
        tag_state: &TagState,
    ) -> Diagnosis {
        let mut settlement_evidence = create_settlement_evidence(context, settlement);
        let mut diagnosis = match *tag_state {
            _ if settlement.tag == 0 => diagnose_zero_tag(context, settlement),
            TagState::Settled(closed_tag) => {
                let first = closed_tag.and_then(|closed| closed.settlement);
                let interval = first.map(|first| HumanDuration(settlement.packet_ref.duration_since(first.packet_ref)));
                let suffix = interval.map_or_else(|| ", again".into(), |interval| format!(", again after {interval}"));
                settlement_evidence = settlement_evidence.with_detail_suffix(&suffix);
                self.diagnose_double_ack(context, settlement, closed_tag)
            }
            TagState::AutoAcked(delivery) => diagnose_auto_ack(context, settlement, delivery),
            TagState::Recovered => self.diagnose_recovered_tag(context, settlement),
            TagState::Unseen => self.diagnose_unseen_tag(context, settlement),
        };
        diagnosis.occurrence.evidence.push(settlement_evidence);
        diagnosis
    }

    /// Describes `second`, which settles a tag again. `closed_tag` is `None` if its record has been dropped.
    fn diagnose_double_ack(
        &self,
        context: &ChannelContext,
        second: &Settlement,
        closed_tag: Option<ClosedTag>,
    ) -> Diagnosis {
        let tag = second.tag;
        let verb = get_verb(second);
        let first = closed_tag.and_then(|closed| closed.settlement);
        let occurrence = match first {
            Some(first) if first.tag != tag => context
                .create_occurrence(format!(
                    "delivery tag {tag} was {verb} after `multiple` on tag {} had settled it",
                    first.tag
                ))
                .with_fix("`multiple` settles every lower tag too; settle one by one, or only in rising order"),
            Some(first) if first.method != second.method => {
                context.create_occurrence(format!("delivery tag {tag} was {} and then {verb}", get_verb(&first)))
            }
            Some(_) => context.create_occurrence(format!("delivery tag {tag} was {verb} twice")),
            None => context.create_occurrence(format!("delivery tag {tag} was {verb} long after it had been settled")),
        };

        let stale_on_earlier_channel = self.stale_tags.find(context, tag).filter(|stale| {
            context.is_same_client(stale.channel_ref)
                && context.channel.opened.is_some_and(|opened| stale.invalidation.packet_ref <= opened)
        });
        let occurrence = match stale_on_earlier_channel {
            Some(stale) => occurrence.with_evidence([stale.invalidation.clone()]).with_fix(format!(
                "tag {tag} was also outstanding when an earlier channel ended, so one of the two may be stale: {}",
                STALE_ACK.fix
            )),
            None => add_wrong_channel_hint(context, occurrence, &DOUBLE_ACK, tag),
        };
        let occurrence = add_delivery(context, occurrence, closed_tag.and_then(|closed| closed.delivery), "")
            .with_evidence(first.map(|first| create_settlement_evidence(context, &first)));
        Diagnosis::new(&DOUBLE_ACK, occurrence)
    }

    /// Diagnoses a tag that was delivered, if at all, before a `basic.recover`.
    fn diagnose_recovered_tag(&self, context: &ChannelContext, settlement: &Settlement) -> Diagnosis {
        match self.stale_tags.find(context, settlement.tag) {
            Some(stale) => diagnose_stale_tag(context, settlement, stale, "`basic.recover` had requeued it"),
            None => diagnose_unknown_tag(context, settlement),
        }
    }

    /// Diagnoses a tag whose delivery was not observed on this channel, by searching the client's other channels.
    fn diagnose_unseen_tag(&self, context: &ChannelContext, settlement: &Settlement) -> Diagnosis {
        if !is_never_delivered(context, settlement.tag) && !is_reported_without_consumers(context) {
            return diagnose_unknown_tag(context, settlement);
        }
        let stale = self.stale_tags.find(context, settlement.tag);
        let is_stale_for_client = stale.is_some_and(|stale| context.is_same_client(stale.channel_ref));
        if let Some((owner, delivery)) = find_owning_channel(context, settlement.tag)
            && (owner.connection == context.connection_id || !is_stale_for_client)
        {
            return diagnose_wrong_channel(context, settlement, owner, delivery);
        }
        let Some(stale) = stale else { return diagnose_unknown_tag(context, settlement) };
        let is_same_connection = stale.channel_ref.connection_id == context.channel.channel_ref.connection_id;
        let cause = if is_same_connection { "its channel had closed" } else { "its connection had ended" };
        diagnose_stale_tag(context, settlement, stale, cause)
    }
}

/// Returns whether the capture has every frame of the channel since the event from which `tag_state` follows.
fn is_tag_state_proven(context: &ChannelContext, settlement: &Settlement, tag_state: &TagState) -> bool {
    let origin = match *tag_state {
        _ if settlement.tag == 0 => Some(settlement.packet_ref),
        TagState::Settled(Some(closed_tag)) => closed_tag.delivery.map(|delivery| delivery.packet_ref),
        TagState::AutoAcked(Some(delivery)) => {
            // Before RabbitMQ 4, a direct reply shares its tag with another delivery, which may be missing.
            let queue_name = context.get_queue_name(delivery.consumer);
            let is_direct_reply = queue_name.is_some_and(|name| name.starts_with(DIRECT_REPLY_TO));
            (!is_direct_reply).then_some(delivery.packet_ref)
        }
        _ => Some(context.channel.first_seen),
    };
    origin.is_some_and(|origin| context.model.is_channel_gap_free_since(context.channel, origin))
}

/// Returns whether the client has settled the same tag before, and none of its frames since then is missing.
fn is_repeat_within_client_frames(context: &ChannelContext, settlement: &Settlement, tag_state: &TagState) -> bool {
    let TagState::Settled(Some(ClosedTag { settlement: Some(first), .. })) = tag_state else { return false };
    settlement.tag != 0 && context.connection.stats[Side::Client].is_gap_free_since(first.packet_ref)
}

/// Returns whether the capture proves that this channel did not deliver `tag`, whose delivery was not observed.
fn is_never_delivered(context: &ChannelContext, tag: u64) -> bool {
    context.is_channel_gap_free() || context.channel.deliveries.highest_tag.is_some_and(|highest| tag > highest)
}

/// Returns whether the broker's state lists the connection, and neither it nor the capture has a consumer or a delivery
/// on this channel.
fn is_reported_without_consumers(context: &ChannelContext) -> bool {
    let channel = context.channel;
    context.connection.reported_endpoints.is_some()
        && channel.consumers.is_empty()
        && channel.deliveries.highest_tag.is_none()
}

/// Returns the rule under which to log a settlement that is not diagnosed.
fn select_likely_rule(tag_state: &TagState) -> &'static Rule {
    match tag_state {
        TagState::Settled(_) => &DOUBLE_ACK,
        TagState::AutoAcked(_) => &ACK_AUTO_ACK,
        TagState::Recovered => &STALE_ACK,
        TagState::Unseen => &UNKNOWN_TAG,
    }
}

fn diagnose_zero_tag(context: &ChannelContext, settlement: &Settlement) -> Diagnosis {
    let occurrence = context
        .create_occurrence(format!("tag 0 was {} without `multiple`, but tags start at 1", get_verb(settlement)))
        .with_fix("pass the message's delivery tag; look for a variable that is never set");
    Diagnosis::new(&UNKNOWN_TAG, occurrence)
}

fn diagnose_auto_ack(context: &ChannelContext, settlement: &Settlement, delivery: Option<Delivery>) -> Diagnosis {
    let tag = settlement.tag;
    let consumer = delivery.and_then(|delivery| context.model.consumers.get(delivery.consumer));
    let subscription = consumer.and_then(|consumer| {
        let label = if consumer.is_polling { "basic.get" } else { "basic.consume" };
        Some(context.create_packet_evidence(consumer.started?, Side::Client, label, "no-ack"))
    });
    let message = format!("delivery tag {tag} was {}, but its consumer is in no-ack mode", get_verb(settlement));
    let occurrence = context.create_occurrence(message).with_evidence(subscription);
    let occurrence = add_wrong_channel_hint(context, occurrence, &ACK_AUTO_ACK, tag);
    Diagnosis::new(&ACK_AUTO_ACK, add_delivery(context, occurrence, delivery, ", needs no ack"))
}

/// Describes the settlement of a tag that is outstanding as `delivery` on the channel `owner`.
fn diagnose_wrong_channel(
    context: &ChannelContext,
    settlement: &Settlement,
    owner: &Channel,
    delivery: &Delivery,
) -> Diagnosis {
    let mut message = format!(
        "delivery tag {} was {} on channel {}, but it belongs to channel {}",
        settlement.tag,
        get_verb(settlement),
        context.channel.get_number(),
        owner.get_number()
    );
    if owner.connection != context.connection_id {
        message += &format!(" of connection {}", owner.channel_ref.connection_id);
    }
    let occurrence = context
        .create_occurrence(message)
        .with_queue(context.get_queue_name(delivery.consumer))
        .with_evidence([context.create_delivery_evidence(delivery, "").with_channel_ref(owner.channel_ref)]);
    Diagnosis::new(&ACK_WRONG_CHANNEL, occurrence)
}

/// Describes the settlement of a tag in `stale`. `cause` is the phrase for the event that invalidated it.
fn diagnose_stale_tag(context: &ChannelContext, settlement: &Settlement, stale: &StaleTags, cause: &str) -> Diagnosis {
    let tag = settlement.tag;
    let verb = get_verb(settlement);
    let (rule, message) = if context.is_same_client(stale.channel_ref) {
        (&STALE_ACK, format!("delivery tag {tag} was {verb} after {cause}"))
    } else {
        let origin = "it may be stale from an earlier connection of this host";
        (&UNKNOWN_TAG, format!("tag {tag} was {verb}, but is unknown here; {origin}"))
    };
    let delivery = stale.find_delivery(tag);
    let occurrence = context
        .create_occurrence(message)
        .with_queue(delivery.and_then(|delivery| delivery.queue_name.as_ref()))
        .with_evidence(delivery.map(|delivery| delivery.evidence.clone()))
        .with_evidence([stale.invalidation.clone()]);
    Diagnosis::new(rule, occurrence)
}

fn diagnose_unknown_tag(context: &ChannelContext, settlement: &Settlement) -> Diagnosis {
    let tag = settlement.tag;
    let verb = get_verb(settlement);
    let message = match context.channel.deliveries.highest_tag {
        _ if !is_never_delivered(context, tag) => {
            format!("the broker did not know delivery tag {tag}; its history is not in the capture")
        }
        Some(highest) => {
            format!("tag {tag} was {verb}, but was never delivered: this channel's latest tag is {highest}")
        }
        None => format!("tag {tag} was {verb} on a channel that has had no delivery"),
    };
    Diagnosis::new(&UNKNOWN_TAG, context.create_occurrence(message))
}

/// Adds `delivery` to the evidence of `occurrence`, and its queue to the subject.
fn add_delivery(
    context: &ChannelContext,
    occurrence: Occurrence,
    delivery: Option<Delivery>,
    detail_suffix: &str,
) -> Occurrence {
    occurrence
        .with_queue(delivery.and_then(|delivery| context.get_queue_name(delivery.consumer)))
        .with_evidence(delivery.map(|delivery| context.create_delivery_evidence(&delivery, detail_suffix)))
}

/// Extends the advice if `tag` is outstanding on another channel of this connection. An ack on the wrong channel
/// triggers `rule` if that channel has used the same tag.
fn add_wrong_channel_hint(context: &ChannelContext, occurrence: Occurrence, rule: &Rule, tag: u64) -> Occurrence {
    match find_owning_channel(context, tag) {
        Some((owner, _)) if owner.connection == context.connection_id => {
            let fix = format!(
                "tag {tag} is outstanding on channel {}, so first check that each ack uses the channel of its \
                 delivery; otherwise, {}",
                owner.get_number(),
                occurrence.fix.as_deref().unwrap_or(rule.fix)
            );
            occurrence.with_fix(fix)
        }
        _ => occurrence,
    }
}

/// Finds another open channel of this client on which `tag` is outstanding. The event's connection is searched first.
fn find_owning_channel<'a>(context: &ChannelContext<'a>, tag: u64) -> Option<(&'a Channel, &'a Delivery)> {
    let model = context.model;
    let find_delivery = |(channel_id, channel): (ChannelId, &'a Channel)| {
        if channel_id == context.channel_id || channel.ended.is_some() {
            return None;
        }
        Some((channel, channel.deliveries.outstanding.get(tag)?))
    };
    let client_ip = context.connection.get_client_address().get_ip();
    let belongs_to_client = |(_, channel): &(ChannelId, &Channel)| {
        context.is_same_client(channel.channel_ref)
            && model.connections[channel.connection].get_client_address().get_ip() == client_ip
    };
    let on_same_connection = context.iter_open_channels().take(MAX_SEARCHED_CHANNELS).find_map(find_delivery);
    on_same_connection
        .or_else(|| model.channels.iter().take(MAX_SEARCHED_CHANNELS).filter(belongs_to_client).find_map(find_delivery))
}

fn create_settlement_evidence(context: &ChannelContext, settlement: &Settlement) -> Evidence {
    context.create_frame_evidence(Side::Client, &settlement.to_frame_ref())
}

/// Returns the past participle that describes `settlement` in a message.
fn get_verb(settlement: &Settlement) -> &'static str {
    match settlement.method {
        SettlementMethod::Nack => "nacked",
        SettlementMethod::Reject => "rejected",
        SettlementMethod::Ack | SettlementMethod::Disposition => "acked",
    }
}
