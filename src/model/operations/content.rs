//! Completes the message in a channel's content assembler as a publish, a delivery or a return.

use super::publishes::CompletedPublish;
use super::{clusters, deliveries, eviction, proxy_legs, publishes, settlements};
use crate::base::Side;
use crate::model::channel::ContentTarget;
use crate::model::context::ChannelContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::frame_context::FrameContext;
use crate::model::trace::StepKind;

/// Returns the context of a frame from `sender` that carries a part of the message with `target`.
/// `base_context` is the context of a frame that refers only to the channel.
#[inline(always)]
pub fn describe_content(base_context: FrameContext, sender: Side, target: &ContentTarget) -> FrameContext {
    let frame_context = FrameContext { content_sender: Some(sender), ..base_context };
    match *target {
        ContentTarget::Publish { confirm_number } => FrameContext { tag: confirm_number, ..frame_context },
        ContentTarget::Delivery { delivery, .. } => {
            FrameContext { tag: Some(delivery.tag), consumer: delivery.consumer, ..frame_context }
        }
        ContentTarget::Return(_) | ContentTarget::Ignored => frame_context,
    }
}

/// Completes the message of `sender` after its last frame. If it is a proxy's copy of a publish, it is not recorded,
/// and the context's channel may no longer exist.
#[inline(always)]
pub fn complete_message(context: &mut ChannelContext<'_, impl EventListener>, sender: Side) -> FrameContext {
    if context.get_connection().handshake.leg_matching.is_some() && proxy_legs::examine_content(context, sender) {
        return FrameContext::default();
    }
    record_message(context, sender)
}

/// Records the message that `sender` has in progress, which may be truncated.
#[inline(always)]
pub fn record_message(context: &mut ChannelContext<'_, impl EventListener>, sender: Side) -> FrameContext {
    let target = context.get_open_state().assemblers[sender].finish_message();
    let mut frame_context = describe_content(context.to_frame_context(), sender, &target);
    match target {
        ContentTarget::Ignored => return frame_context,
        ContentTarget::Publish { confirm_number } => {
            let publish = if is_closing(context) && is_publish_discarded(context) {
                complete_discarded_publish(context, confirm_number)
            } else {
                publishes::complete_publish(context, confirm_number)
            };
            frame_context.trace = publish.trace;
            frame_context.queue = publish.queue;
        }
        ContentTarget::Delivery { delivery, needs_ack } => {
            if context.model.brokers.has_several_brokers() {
                clusters::check_delivery_origin(context);
            }
            let delivery = deliveries::complete_delivery(context, delivery, needs_ack);
            frame_context.trace = delivery.trace;
            if needs_ack && context.get_channel().ended.is_some() {
                settlements::abandon_delivery(context, &delivery);
            }
        }
        ContentTarget::Return(response) => frame_context.trace = publishes::complete_return(context, &response),
    }
    if context.model.traces.take_maintenance_due() {
        eviction::release_due_messages(context);
    }
    frame_context
}

/// Returns whether the channel or its connection has a close frame or has ended.
#[inline]
fn is_closing(context: &ChannelContext<'_, impl EventListener>) -> bool {
    let channel = context.get_channel();
    channel.ended.is_some() || channel.close.is_some() || context.get_connection().close.is_some()
}

/// Returns whether the broker ignores the completed publish, because it follows a close. The publishes between a
/// broker's channel error and the end of the channel are excluded: they are discarded together at that end.
#[cold]
fn is_publish_discarded(context: &ChannelContext<'_, impl EventListener>) -> bool {
    let channel = context.get_channel();
    // A message that a gap has truncated is completed late, so it may precede the close.
    let first_frame = channel.get_completed_content(Side::Client).first_frame;
    let channel_close = channel.close.as_deref().filter(|close| close.sender == Side::Client);
    let mut closes = channel_close.into_iter().chain(&context.get_connection().close);
    channel.ended.is_some() || closes.any(|close| close.packet_ref <= first_frame)
}

/// Completes a publish that the broker ignores because of a preceding close.
#[cold]
fn complete_discarded_publish(
    context: &mut ChannelContext<'_, impl EventListener>,
    confirm_number: Option<u64>,
) -> CompletedPublish {
    // A client waits for the confirm only if it may not have read the broker's close yet.
    let crosses_broker_close = context.get_channel().ended.is_none()
        && context.get_connection().close.as_ref().is_some_and(|close| close.sender == Side::Broker);
    let publish = publishes::complete_publish(context, confirm_number.filter(|_| crosses_broker_close));
    publishes::cancel_latest_publishes(context, 1, StepKind::Discarded);
    let first_frame = context.get_channel().get_completed_content(Side::Client).first_frame;
    context.emit(EventKind::PublishDiscarded { first_frame });
    publish
}

/// Completes the messages whose remaining frames can no longer arrive, so that they are counted.
pub fn complete_truncated_messages(context: &mut ChannelContext<'_, impl EventListener>) {
    for sender in Side::BOTH {
        if context.get_channel().open_state.is_some() {
            record_message(context, sender);
        }
    }
}

/// Completes the message of `sender` that an invalid frame has cut off. The broker does not accept such a publish.
/// Content frames are then ignored until the next method.
#[cold]
pub fn complete_invalid_message(context: &mut ChannelContext<'_, impl EventListener>, sender: Side) {
    let is_publish = matches!(context.get_open_state().assemblers[sender].target, ContentTarget::Publish { .. });
    record_message(context, sender);
    if is_publish {
        publishes::cancel_latest_publishes(context, 1, StepKind::Discarded);
    }
    context.get_open_state().assemblers[sender].mark_desynchronized();
}
