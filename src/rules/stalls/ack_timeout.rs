//! Recognizes and describes the broker's acknowledgement timeout.

use std::time::Duration;

use crate::base::Nanos;
use crate::base::Side;
use crate::base::text::HumanDuration;
use crate::model::{CloseFrame, ConsumerId, Delivery};
use crate::rules::engine::{ChannelContext, declare_rules};

declare_rules! {
    CONSUMER_TIMEOUT = "consumer-timeout", Error, Consumers {
        when: "The broker's acknowledgement timeout ends a consumer.",
        why: "RabbitMQ takes back a delivery that is unsettled for too long, by default 30 minutes. It does not say \
              which one. Prefetched messages count from their delivery, not from when work on them begins.",
        fix: "ack sooner or lower the prefetch; for long jobs, raise `consumer_timeout` or the queue's \
              `x-consumer-timeout`",
    }
}

/// The way in which the broker enforces its acknowledgement timeout.
#[derive(Clone, Copy)]
pub enum TimeoutAction<'a> {
    CloseChannel(&'a CloseFrame),
    CancelConsumer(ConsumerId),
}

impl TimeoutAction<'_> {
    pub fn affects_consumer(self, consumer_id: ConsumerId) -> bool {
        match self {
            Self::CloseChannel(_) => true,
            Self::CancelConsumer(cancelled_id) => cancelled_id == consumer_id,
        }
    }
}

/// Raises `consumer-timeout` for the oldest delivery that `action` takes back.
pub fn raise_consumer_timeout(context: &mut ChannelContext, action: TimeoutAction) {
    let channel = context.channel;
    let timeout = match action {
        TimeoutAction::CloseChannel(close) => close.get_ack_timeout(),
        TimeoutAction::CancelConsumer(consumer_id) => {
            context.model.consumers[consumer_id].timeout.map(Nanos::to_duration)
        }
    };
    let get_age = |delivery: &Delivery| context.packet_ref.duration_since(delivery.packet_ref);
    // On an incomplete channel, the expired delivery can be older than any that was captured.
    let expired = channel
        .iter_unacked()
        .find(|delivery| action.affects_consumer(delivery.consumer))
        .filter(|oldest| context.is_channel_gap_free() || timeout.is_none_or(|timeout| get_age(oldest) >= timeout));
    let mut message = match expired {
        Some(delivery) => format!(
            "the broker gave up on delivery tag {} from {}, unacked for {}",
            delivery.tag,
            context.describe_queue(delivery.consumer),
            HumanDuration(get_age(delivery))
        ),
        None => "the broker gave up on a delivery from before the capture".into(),
    };
    if let Some(timeout) = timeout {
        message += &format!("; the limit is {}", HumanDuration(timeout));
    }

    let consumer_id = expired.map(|delivery| delivery.consumer).unwrap_or_default();
    let occurrence = context
        .create_occurrence(message)
        .with_tag(expired.map(|delivery| delivery.tag))
        .with_queue(context.get_queue_name(consumer_id))
        .with_fix(describe_fix(context, consumer_id))
        .with_evidence(expired.map(|delivery| context.create_delivery_evidence(delivery, ", never settled")));
    let occurrence = match action {
        TimeoutAction::CloseChannel(close) => occurrence
            .with_evidence([context.create_close_evidence(close)])
            .mark_confirmed()
            .with_cost(context.describe_channel_close_cost()),
        TimeoutAction::CancelConsumer(_) => occurrence
            .with_evidence([context.create_current_packet_evidence(Side::Broker, "basic.cancel", "")])
            .with_cost("the consumer was cancelled, and its deliveries requeued"),
    };
    context.raise_finding(&CONSUMER_TIMEOUT, context.get_queue_key(consumer_id), occurrence);
}

/// Returns the advice, without the changes that would have no effect on the consumer.
fn describe_fix(context: &ChannelContext, consumer_id: ConsumerId) -> String {
    let consumer = context.model.consumers.get(consumer_id);
    let has_no_buffer = consumer.is_some_and(|consumer| consumer.is_polling || consumer.stats.peak_unacked <= 1);
    let prefetch_clause = if has_no_buffer { "" } else { " or lower the prefetch" };
    let queue = context.model.topology.get_queue(context.get_queue_id(consumer_id));
    let policy = queue.and_then(|queue| queue.get_definition()?.policy.as_ref());
    let setting = match get_declared_timeout(context, consumer_id) {
        Some(_) if policy.is_some_and(|policy| policy.definition.get_number("consumer-timeout").is_some()) => {
            "`consumer-timeout` in the queue's policy"
        }
        Some(_) => "`x-consumer-timeout`",
        None => "`consumer_timeout` or the queue's `x-consumer-timeout`",
    };
    format!("ack sooner{prefetch_clause}; for long jobs, raise {setting}")
}

/// Returns the `x-consumer-timeout` of a consumer or else of its queue, which overrides the broker's setting.
fn get_declared_timeout(context: &ChannelContext, consumer_id: ConsumerId) -> Option<Duration> {
    let consumer = context.model.consumers.get(consumer_id)?;
    let queue = context.model.topology.get_queue(consumer.queue);
    let queue_timeout = queue.and_then(|queue| queue.get_definition()?.get_limit("x-consumer-timeout"));
    consumer.arguments.get_number("x-consumer-timeout").or(queue_timeout).map(Duration::from_millis)
}

/// Returns whether the broker's cancellation of a consumer is due to its acknowledgement timeout. A cancellation gives
/// no reason, so this is inferred from the age of the oldest delivery.
pub fn is_cancelled_by_timeout(context: &ChannelContext, consumer_id: ConsumerId) -> bool {
    let Some(default_timeout) = context.connection.server.get_profile().cancelling_ack_timeout else { return false };
    let reported_timeout = context.model.consumers[consumer_id].timeout.map(Nanos::to_duration);
    let timeout = reported_timeout.or(get_declared_timeout(context, consumer_id)).unwrap_or(default_timeout);
    let queue = context.model.topology.get_queue(context.get_queue_id(consumer_id));
    let oldest = context.channel.iter_unacked().find(|delivery| delivery.consumer == consumer_id);
    queue.is_none_or(|queue| queue.deleted.is_none())
        && oldest.is_some_and(|oldest| context.packet_ref.duration_since(oldest.packet_ref) >= timeout)
}
