//! Reports AMQP 1.0 links that stay without credit.

use foldhash::HashMap;

use super::measurement::measure_stall;
use crate::base::text::HumanDuration;
use crate::base::{Name, PacketRef, Side};
use crate::model::{ChannelId, Link, normalize_name};
use crate::rules::engine::{ChannelContext, OccurrenceHandle, RuleContext, declare_rules};

declare_rules! {
    CREDIT_STARVED = "credit-starved", Warning, Usage, nondeterministic {
        when: "AMQP 1.0: a link has had no credit for 30 s, with nothing left to settle.",
        why: "A sender may only send what the receiver has given credit for. Settling a delivery gives none back, so a \
              receiver that manages credit by hand must issue more itself.",
        fix: "issue more credit after each message, or let the library keep a credit window",
    }
}

/// The provisional occurrence for a link that has made no progress since `start`.
struct StarvedLink {
    handle: OccurrenceHandle,
    start: PacketRef,
}

/// The state of `credit-starved`.
#[derive(Default)]
pub struct CreditMonitor {
    /// The links without credit, by channel and link name.
    starved_links: HashMap<(ChannelId, Name), StarvedLink>,
}

impl CreditMonitor {
    /// Finalizes the occurrences of the channels that the model has evicted.
    pub fn finalize_evicted(&mut self, context: &mut RuleContext) {
        let model = context.model;
        for (_, starved) in self.starved_links.extract_if(|&(id, _), _| !model.channels.contains_key(id)) {
            context.finalize_occurrence(starved.handle);
        }
    }

    /// Opens or updates `credit-starved` if `link` has no credit and its receiver has nothing left to settle.
    pub fn check_link_credit(&mut self, context: &mut ChannelContext, link: &Link) {
        let Some(exhausted) = link.out_of_credit_since else { return };
        let consumer = context.model.consumers.get(link.consumer);
        let has_unsettled =
            consumer.map_or(!context.channel.confirms.unconfirmed.is_empty(), |consumer| consumer.unacked_count > 0);
        if link.is_service || link.is_drained || has_unsettled {
            return;
        }
        let last_settlement = consumer.and_then(|consumer| consumer.last_settlement);
        let start = last_settlement.map_or(exhausted, |settled| settled.max(exhausted));
        let threshold = context.thresholds.credit_starved.0;
        let Some(duration) = measure_stall(context, &CREDIT_STARVED, start, threshold) else { return };
        // Without the receiver's `attach`, its `flow` frames use a handle that cannot be mapped to this link.
        if link.last_credit.is_none() && !link.is_credit_reported && !context.is_channel_gap_free() {
            context.log_incomplete_channel(&CREDIT_STARVED);
            return;
        }

        let receiver = link.sender.get_peer();
        let address = link.address.as_ref().unwrap_or(&link.name);
        let message =
            format!("the {receiver} has given the link for {address:?} no credit for {}", HumanDuration(duration));
        let key = (context.channel_id, link.name.clone());
        if let Some(stall) = self.starved_links.get(&key).filter(|stall| stall.start == start) {
            context.revise_occurrence(stall.handle, |occurrence| occurrence.with_message(message));
            return;
        }
        let mut occurrence = context
            .create_occurrence(message)
            .with_queue(context.get_queue_name(link.consumer))
            .with_evidence(link.attach_frame.as_ref().map(|frame| context.create_frame_evidence(Side::Client, frame)))
            .with_cost(format!("the {} can send nothing on this link", link.sender));
        if let Some((packet_ref, credit)) = link.last_credit {
            occurrence = occurrence.with_evidence([
                context.create_packet_evidence(packet_ref, receiver, "flow", format!("credit {credit}, its last")),
                context.create_packet_evidence(exhausted, link.sender, "transfer", "uses the last credit"),
            ]);
        }
        if receiver == Side::Broker {
            occurrence = occurrence.with_fix(
                "the broker withholds credit when the queue cannot keep up or is unavailable; look at that queue \
                 and at alarms",
            );
        }
        let handle = context.open_occurrence(&CREDIT_STARVED, normalize_name(address), occurrence);
        if let Some(previous) = self.starved_links.insert(key, StarvedLink { handle, start }) {
            context.finalize_occurrence(previous.handle);
        }
    }
}
