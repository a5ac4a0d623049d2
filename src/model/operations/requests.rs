//! Queues the client's requests, and applies each to the topology and the consumers when the broker accepts it.

use super::consumers;
use super::topology::{self, QueueStatus};
use crate::base::{Limit, Name, PacketRef, Side};
use crate::model::channel::{EntityName, Request, RequestAction, TopologyChange};
use crate::model::close::CloseFrame;
use crate::model::context::ChannelContext;
use crate::model::event::EventListener;
use crate::model::frame_context::FrameContext;
use crate::model::method::AmqpMethod;
use crate::model::topology::Destination;

/// The values that the broker's response adds to a request.
#[derive(Clone, Copy, Default)]
pub struct Response<'a> {
    /// The queue name or consumer tag, which the broker may have generated.
    pub name: Option<&'a [u8]>,
    pub queue_status: QueueStatus,
}

/// Queues `request`. It is applied immediately unless it `expects_response` and the capture has the broker's direction.
pub fn submit_request(
    context: &mut ChannelContext<'_, impl EventListener>,
    mut request: Request,
    expects_response: bool,
) -> FrameContext {
    let channel = context.get_channel_mut();
    // The broker ignores the requests that follow a close frame of either side.
    if channel.close.is_some() {
        return context.to_frame_context();
    }
    if !matches!(request.action, RequestAction::None) {
        channel.last_used = request.frame_ref.packet_ref;
    }
    request.is_applied = !expects_response || !context.get_connection().stats[Side::Broker].has_packets();
    let frame_context = if request.is_applied {
        context.model.topology.start_journal();
        let action = std::mem::take(&mut request.action);
        let frame_context = apply_action(context, action, request.frame_ref.packet_ref, Response::default());
        request.journal = context.model.topology.take_journal();
        frame_context
    } else {
        describe_action(context, &request.action)
    };
    if !context.get_open_state().requests.push(request) {
        context.report_limit(Limit::PendingRequests);
    }
    frame_context
}

/// Applies the oldest pending request with `method`, which the broker has accepted with `response`.
pub fn accept_request(
    context: &mut ChannelContext<'_, impl EventListener>,
    method: impl Into<AmqpMethod>,
    response: Response<'_>,
) -> FrameContext {
    match context.get_channel_mut().take_answered_request(method.into()) {
        Some(request) => apply_action(context, request.action, request.frame_ref.packet_ref, response),
        None => context.to_frame_context(),
    }
}

/// Drops the oldest pending request with `method`, which the broker has refused without closing the channel.
pub fn refuse_request(
    context: &mut ChannelContext<'_, impl EventListener>,
    method: impl Into<AmqpMethod>,
) -> FrameContext {
    match context.get_channel_mut().take_answered_request(method.into()) {
        Some(request) => revert_request(context, request),
        None => context.to_frame_context(),
    }
}

/// Reverts the request that the broker's `close` refuses, and those that the broker has discarded after it.
pub fn revert_refused_requests(context: &mut ChannelContext<'_, impl EventListener>, close: &CloseFrame) {
    let Some(state) = &mut context.get_channel_mut().open_state else { return };
    for request in state.requests.take_refused_requests(close).into_iter().rev() {
        revert_request(context, request);
    }
}

fn revert_request(context: &mut ChannelContext<'_, impl EventListener>, request: Request) -> FrameContext {
    context.model.topology.revert_changes(request.journal);
    if let RequestAction::ChangeTopology(TopologyChange::Delete(EntityName::Queue(name))) = &request.action {
        topology::withdraw_deletion_request(context, name, request.frame_ref.packet_ref);
    }
    describe_action(context, &request.action)
}

/// Returns the context of a frame that requests or answers `action`.
fn describe_action(context: &ChannelContext<'_, impl EventListener>, action: &RequestAction) -> FrameContext {
    let model = &*context.model;
    let find_queue = |name: &Name| model.topology.find_queue(context.get_connection().vhost_key, name);
    let queue = match action {
        RequestAction::None => None,
        RequestAction::ChangeTopology(change) => match change.get_target() {
            EntityName::Queue(name) => find_queue(name),
            EntityName::Exchange(_) => None,
        },
        RequestAction::Consume { queue_name, .. } => find_queue(queue_name),
        RequestAction::Get(consumer_id) => model.consumers.get(*consumer_id).and_then(|consumer| consumer.queue),
    };
    FrameContext { queue, ..context.to_frame_context() }
}

/// Applies the `action` of the request in `request_packet`.
fn apply_action(
    context: &mut ChannelContext<'_, impl EventListener>,
    mut action: RequestAction,
    request_packet: PacketRef,
    response: Response<'_>,
) -> FrameContext {
    if let RequestAction::ChangeTopology(change) = &mut action {
        if let (TopologyChange::Declare(entity, _), Some(name)) = (&mut *change, response.name) {
            *entity = EntityName::Queue(name.into());
        }
        topology::change_topology(context, change, request_packet, response.queue_status);
    }
    let frame_context = match action {
        RequestAction::Consume { queue_name, mut consumer } => {
            let queue = consumers::intern_queue(context, &queue_name);
            if let Some(queue_id) = queue {
                context.model.topology.confirm_existence(Destination::Queue(queue_id));
            }
            consumer.queue = queue;
            if let Some(tag) = response.name {
                consumer.tag = tag.into();
            }
            let tag = consumer.tag.clone();
            let consumer_id = consumers::add_consumer(context, *consumer);
            context.get_open_state().consumers_by_tag.insert(tag, consumer_id);
            FrameContext { consumer: consumer_id, queue, ..context.to_frame_context() }
        }
        _ => describe_action(context, &action),
    };
    if context.model.topology.has_overflowed() {
        context.report_limit(Limit::Topology);
    }
    frame_context
}
