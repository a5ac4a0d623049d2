//! Applies `attach`, `flow` and `detach`, and maps the links on which the broker sends to consumers.

use crate::base::{Limit, Name, Side};
use crate::model::address::Address;
use crate::model::channel::{Consumer, Link, LinkId, Request, RequestAction};
use crate::model::close::CloseFrame;
use crate::model::context::ChannelContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::frame_context::FrameContext;
use crate::model::ids::ConsumerId;
use crate::model::method::PerformativeId;
use crate::model::operations::requests::{self, Response};
use crate::model::operations::{consumers, settlements};
use crate::wire::v10::{Attach, Destination, Flow, Role};

/// The `sender-settle-mode` in which the sender settles every delivery itself.
const SENDER_SETTLE_MODE_SETTLED: u8 = 1;

/// Adds `link` with the `handle` of `side`. Returns `None` and reports the limit if the session is full.
fn add_link(
    context: &mut ChannelContext<'_, impl EventListener>,
    link: Link,
    side: Side,
    handle: u32,
) -> Option<LinkId> {
    let link_id = context.get_open_state().session.insert_link(link, side, handle);
    if link_id.is_none() {
        context.report_limit(Limit::Links);
    }
    link_id
}

/// Returns the link on which `sender` transfers with `handle`. It is created if its `attach` is not in the capture.
#[inline]
pub fn resolve_sending_link(
    context: &mut ChannelContext<'_, impl EventListener>,
    sender: Side,
    handle: u32,
) -> Option<LinkId> {
    context.get_open_state().session.find_link(sender, handle).or_else(|| {
        let mut link = Link::from_handle(handle, sender);
        if sender == Side::Broker {
            link.consumer =
                consumers::add_consumer(context, Consumer { tag: link.name.clone(), ..Consumer::default() });
        }
        add_link(context, link, sender, handle)
    })
}

/// Applies an `attach`. The first one of a link is a request, and the broker's one starts the link's consumer.
pub fn apply_attach(
    context: &mut ChannelContext<'_, impl EventListener>,
    frame_sender: Side,
    attach: &Attach<'_>,
) -> FrameContext {
    let packet_ref = *context.packet_ref;
    let link_sender = if attach.role == Role::Sender { frame_sender } else { frame_sender.get_peer() };
    let name = Name::from(attach.name);
    let completed_id =
        context.get_open_state().session.complete_attach(&name, link_sender, frame_sender, attach.handle);
    let link_id = completed_id.or_else(|| add_link(context, Link::new(name, link_sender), frame_sender, attach.handle));
    let Some(link_id) = link_id else { return context.to_frame_context() };
    context.get_open_state().session.links[link_id].apply_attach(frame_sender, attach, packet_ref);
    if completed_id.is_none() {
        submit_attach_request(context, link_id, frame_sender);
    }
    if frame_sender == Side::Client && matches!(attach.target, Some(Destination::Coordinator(_))) {
        context.emit(EventKind::CoordinatorAttached);
    }
    let mut frame_context = context.to_frame_context();
    if frame_sender == Side::Broker {
        requests::accept_request(context, PerformativeId::Attach, Response::default());
        // A broker refuses a link by attaching it without a terminus and then detaching it.
        if link_sender == Side::Broker && attach.source.is_some() {
            frame_context.consumer = start_link_consumer(context, link_id, attach.snd_settle_mode).unwrap_or_default();
        }
    }
    frame_context
}

/// Queues the first `attach` of a link, so that an error of the link or the session can cite it.
fn submit_attach_request(context: &mut ChannelContext<'_, impl EventListener>, link_id: LinkId, frame_sender: Side) {
    let session = &mut context.get_open_state().session;
    session.mark_half_attached(link_id);
    let link = &session.links[link_id];
    let role = if link.sender == Side::Client { "sender to" } else { "receiver from" };
    let detail = format!("{role} {:?}", link.address.clone().unwrap_or_default());
    let frame_ref = context.get_channel().create_frame_ref(*context.packet_ref, PerformativeId::Attach, detail);
    context.get_open_state().session.links[link_id].attach_frame = Some(frame_ref.clone());
    requests::submit_request(context, Request::new(frame_ref, RequestAction::None), frame_sender == Side::Client);
}

/// Creates the consumer of a link on which the broker sends. A service link has none.
fn start_link_consumer(
    context: &mut ChannelContext<'_, impl EventListener>,
    link_id: LinkId,
    sender_settle_mode: u8,
) -> Option<ConsumerId> {
    let link = context.get_open_state().session.links[link_id].clone();
    if link.is_service {
        return None;
    }
    let queue_name = link.route.as_ref().and_then(Address::get_queue).or(link.address.as_ref());
    let consumer = Consumer {
        tag: link.name.clone(),
        queue: queue_name.and_then(|name| consumers::intern_queue(context, name)),
        needs_ack: Some(sender_settle_mode != SENDER_SETTLE_MODE_SETTLED),
        prefetch: link.get_last_granted_credit(),
        started: Some(link.attach_frame.as_ref().map_or(*context.packet_ref, |attach| attach.packet_ref)),
        ..Consumer::default()
    };
    let consumer_id = consumers::add_consumer(context, consumer);
    context.get_open_state().session.links[link_id].consumer = consumer_id;
    Some(consumer_id)
}

/// Applies the link state in a `flow`. The session windows are not modelled.
#[inline]
pub fn apply_flow(
    context: &mut ChannelContext<'_, impl EventListener>,
    frame_sender: Side,
    flow: &Flow<'_>,
) -> FrameContext {
    let packet_ref = *context.packet_ref;
    let session = &mut context.get_open_state().session;
    let Some(link_id) = flow.handle.and_then(|handle| session.find_link(frame_sender, handle)) else {
        return context.to_frame_context();
    };
    let link = &mut session.links[link_id];
    link.apply_flow(frame_sender, flow, packet_ref);
    let consumer_id = link.consumer;
    let granted_credit = link.get_last_granted_credit();
    if let Some(consumer) = context.model.consumers.get_mut(consumer_id) {
        consumer.prefetch = consumer.prefetch.max(granted_credit);
    }
    FrameContext { consumer: consumer_id, ..context.to_frame_context() }
}

/// Applies a `detach`. The first one of a link stops its consumer, and the second requeues its unsettled deliveries.
pub fn apply_detach(
    context: &mut ChannelContext<'_, impl EventListener>,
    handle: u32,
    mut close: CloseFrame,
) -> FrameContext {
    let frame_sender = close.sender;
    let link = context.get_open_state().session.detach_link(frame_sender, handle);
    let link = link.unwrap_or_else(|| Link::from_handle(handle, frame_sender));
    if close.is_error() {
        let channel = context.get_channel_mut();
        channel.last_link_error = Some(close.packet_ref);
        close.offending_frame = link.attach_frame.clone().map(|attach| (attach, channel.get_number()));
        context.emit(EventKind::LinkFailed(&link, &close));
    }
    if link.is_detaching {
        settlements::abandon_consumer_deliveries(context, link.consumer);
        return context.to_frame_context();
    }
    // After a gap, the broker's `detach` may be the response to one that is not in the capture.
    let client_stats = &context.get_connection().stats[Side::Client];
    let is_initiator = frame_sender == Side::Client
        || link.attach_frame.is_some_and(|attach| client_stats.is_gap_free_since(attach.packet_ref));
    let cancelled_by = (is_initiator && !close.is_error()).then_some(frame_sender);
    consumers::stop_consumer(context, link.consumer, cancelled_by)
}
