//! Ends deliveries: by a settlement, by the commit of a transaction, or by returning them to their queue.

use std::ops::RangeInclusive;

use super::publishes;
use crate::model::channel::{ChannelMode, Consumer, TagState};
use crate::model::context::ChannelContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::facts::{Fact, FactSource};
use crate::model::frame_context::FrameContext;
use crate::model::ids::ConsumerId;
use crate::model::settlement::{Delivery, Settlement, SettlementMethod, SettlementOutcome};
use crate::model::trace::{DeliveryEnd, MethodKind, Step, StepKind};

/// Applies a client's `basic.ack`, `basic.nack` or `basic.reject`.
///
/// The broker accepts it only if its tag is outstanding, or if it is zero with `multiple`, which means all tags.
#[inline]
pub fn settle_tag(context: &mut ChannelContext<'_, impl EventListener>, settlement: Settlement) -> FrameContext {
    let Settlement { tag, multiple, .. } = settlement;
    let channel = context.get_channel_mut();
    let frame_context = if channel.is_closed_by_broker() {
        context.to_frame_context()
    } else if tag == 0 && multiple {
        channel.deliveries.record_settle_all(settlement.packet_ref.time);
        settle_range(context, 0..=u64::MAX, &settlement)
    } else if channel.deliveries.outstanding.get(tag).is_some() {
        let first_tag = if multiple { 0 } else { tag };
        settle_range(context, first_tag..=tag, &settlement)
    } else {
        settle_unmatched_tag(context, settlement)
    };
    FrameContext { tag: Some(tag), ..frame_context }
}

/// Handles a settlement whose tag is not outstanding, and emits [`EventKind::UnmatchedSettlement`].
#[cold]
fn settle_unmatched_tag(context: &mut ChannelContext<'_, impl EventListener>, settlement: Settlement) -> FrameContext {
    let mut tag_state = context.get_channel().deliveries.get_tag_state(settlement.tag);
    if let TagState::AutoAcked(delivery) = tag_state
        && revoke_reported_auto_ack(context, delivery)
    {
        if let Some(delivery) = delivery {
            context.get_channel_mut().deliveries.reopen_tag(delivery);
            return settle_tag(context, settlement);
        }
        tag_state = TagState::Unseen;
    }
    let channel = context.get_channel();
    let is_known_invalid = settlement.tag == 0 || context.model.is_channel_gap_free(channel);
    context.emit(EventKind::UnmatchedSettlement { settlement: &settlement, tag_state: &tag_state });
    if is_known_invalid || !matches!(tag_state, TagState::Unseen) {
        context.get_open_state().requests.push_invalid_settlement(settlement);
    }
    if is_known_invalid {
        return context.to_frame_context();
    }
    // The delivery may be missing from the capture, so the settlement is assumed to be valid.
    let frame_context = if settlement.multiple {
        settle_range(context, 0..=settlement.tag, &settlement)
    } else {
        context.to_frame_context()
    };
    let channel = context.get_channel_mut();
    channel.totals.settled += 1;
    channel.deliveries.record_unmatched_settlement(settlement);
    frame_context
}

/// Handles the settlement of a `delivery` that was taken to need no ack. Returns `true` if no frame has shown that
/// mode, so that the settlement counts as valid unless the broker refuses it. `delivery` is `None` if it was evicted.
fn revoke_reported_auto_ack(context: &mut ChannelContext<'_, impl EventListener>, delivery: Option<Delivery>) -> bool {
    let model = &mut *context.model;
    let channel = &model.channels[context.channel_id];
    let is_revocable = |consumer: &Consumer| {
        consumer.started.is_none()
            && (consumer.needs_ack == Some(true) || consumer.sources.get(Fact::AckMode) == FactSource::BrokerState)
    };
    let Some(delivery) = delivery else {
        return model.broker_state.is_some() && channel.consumers.iter().all(|&id| is_revocable(&model.consumers[id]));
    };
    let Some(consumer) = model.consumers.get_mut(delivery.consumer).filter(|consumer| is_revocable(consumer)) else {
        return false;
    };
    consumer.needs_ack = Some(true);
    consumer.sources.set(Fact::AckMode, FactSource::Wire);
    consumer.set_unacked_count(consumer.unacked_count + 1, model.topology.get_queue_mut(consumer.queue));
    true
}

/// Settles the outstanding deliveries in `tags`. In a transaction, the settlements take effect with the commit.
/// The returned context describes the last of the deliveries.
#[inline(never)]
pub fn settle_range(
    context: &mut ChannelContext<'_, impl EventListener>,
    mut tags: RangeInclusive<u64>,
    settlement: &Settlement,
) -> FrameContext {
    let mut frame_context = context.to_frame_context();
    while !tags.is_empty() {
        let channel = context.get_channel_mut();
        let Some(delivery) = channel.deliveries.settle_next(&mut tags, settlement) else { break };
        channel.totals.settled += 1;
        channel.last_used = settlement.packet_ref;
        frame_context.trace = delivery.trace;
        if channel.mode == ChannelMode::Transactions {
            channel.deliveries.defer_settlement(delivery, *settlement);
        } else {
            frame_context.consumer = delivery.consumer;
            apply_settlement(context, &delivery, settlement);
        }
    }
    frame_context
}

#[inline(always)]
fn apply_settlement(
    context: &mut ChannelContext<'_, impl EventListener>,
    delivery: &Delivery,
    settlement: &Settlement,
) {
    end_delivery(context, delivery, Some(settlement));
    context.emit_with(|_| EventKind::Settled { delivery, settlement });
}

/// Removes `delivery` from the unacked counts and adds the step to its trace. Without a `settlement`, the step is
/// [`StepKind::Abandoned`].
#[inline(always)]
fn end_delivery(
    context: &mut ChannelContext<'_, impl EventListener>,
    delivery: &Delivery,
    settlement: Option<&Settlement>,
) {
    let packet_ref = *context.packet_ref;
    let model = &mut *context.model;
    let channel = &model.channels[context.channel_id];
    let consumer = model.consumers.get_mut(delivery.consumer);
    let queue_id = consumer.as_ref().and_then(|consumer| consumer.queue);
    if let Some(consumer) = consumer {
        let is_verified = channel.deliveries.is_verified(delivery.tag);
        if let Some(settlement) = settlement {
            consumer.record_settlement(delivery, settlement, packet_ref, is_verified);
        }
        if is_verified {
            consumer
                .set_unacked_count(consumer.unacked_count.saturating_sub(1), model.topology.get_queue_mut(queue_id));
        }
    }
    let outcome = settlement.map(|settlement| settlement.outcome);
    let step = Step {
        kind: outcome.map_or(StepKind::Abandoned, StepKind::from),
        method_kind: match settlement.map(|settlement| settlement.method) {
            Some(SettlementMethod::Disposition) => MethodKind::V10,
            Some(SettlementMethod::Reject) => MethodKind::Reject,
            _ => MethodKind::Basic,
        },
        packet_ref,
        channel_ref: channel.channel_ref,
        queue: queue_id,
        number: delivery.tag,
        elapsed: Some(packet_ref.nanos_since(delivery.packet_ref)),
        detail: None,
    };
    let is_dead_lettered = outcome == Some(SettlementOutcome::Rejected)
        && model.topology.get_queue(queue_id).is_some_and(|queue| {
            queue.is_dead_lettering
                || queue.get_definition().is_some_and(|definition| definition.get_dead_letter_exchange().is_some())
        });
    let end = DeliveryEnd {
        trace_id: delivery.trace,
        copy_id: delivery.copy,
        channel_id: context.channel_id,
        outcome,
        is_dead_lettered,
    };
    model.traces.record_settlement(end, step, model.options.max_requeue_interval);
}

/// Records that the broker has requeued the unsettled `delivery`. It has no effect unless the consumer is known to
/// need acks, because the delivery may not have been outstanding.
pub fn abandon_delivery(context: &mut ChannelContext<'_, impl EventListener>, delivery: &Delivery) {
    if let Some(consumer) = context.model.consumers.get_mut(delivery.consumer)
        && consumer.needs_ack == Some(true)
    {
        consumer.stats.abandoned += 1;
        end_delivery(context, delivery, None);
        context.emit(EventKind::Abandoned(delivery));
    }
}

/// Abandons the unacked deliveries of `consumer_id`, whose AMQP 1.0 link has been detached.
pub fn abandon_consumer_deliveries(context: &mut ChannelContext<'_, impl EventListener>, consumer_id: ConsumerId) {
    if context.model.consumers.get(consumer_id).is_none_or(|consumer| consumer.unacked_count == 0) {
        return;
    }
    let deliveries: Vec<_> =
        context.get_channel().iter_unacked().filter(|delivery| delivery.consumer == consumer_id).copied().collect();
    for delivery in deliveries {
        context.get_channel_mut().deliveries.outstanding.remove_first_in(&mut (delivery.tag..=delivery.tag));
        abandon_delivery(context, &delivery);
    }
}

/// Applies `basic.recover`, which requeues every outstanding delivery.
pub fn recover_deliveries(context: &mut ChannelContext<'_, impl EventListener>) {
    context.emit(EventKind::Recovering);
    let mut tags = 0..=u64::MAX;
    while let Some(delivery) = context.get_channel_mut().deliveries.outstanding.remove_first_in(&mut tags) {
        abandon_delivery(context, &delivery);
    }
    let time = context.packet_ref.time;
    context.get_channel_mut().deliveries.record_recovery(time);
}

/// Applies `tx.commit`. The returned context describes the last delivery that the transaction settled.
pub fn commit_transaction(context: &mut ChannelContext<'_, impl EventListener>) -> FrameContext {
    let mut frame_context = context.to_frame_context();
    let channel = context.get_channel_mut();
    channel.start_transaction();
    for (delivery, settlement) in channel.deliveries.take_uncommitted() {
        apply_settlement(context, &delivery, &settlement);
        frame_context.consumer = delivery.consumer;
        frame_context.trace = delivery.trace;
    }
    frame_context
}

/// Applies `tx.rollback`, which undoes the settlements and the publishes of the open transaction.
pub fn roll_back_transaction(context: &mut ChannelContext<'_, impl EventListener>) {
    context.get_channel_mut().roll_back_settlements();
    publishes::roll_back_publishes(context);
}
