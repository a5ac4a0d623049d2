//! Records publishes and the broker's responses to them: confirms, nacks and returns.

use std::ops::RangeInclusive;

use slotmap::Key;
use smallvec::{SmallVec, smallvec};

use super::tag_limits;
use crate::base::{Limit, Name, Side};
use crate::model::channel::{ChannelMode, OpenChannelState, UnconfirmedPublish};
use crate::model::client::{ClientKey, ClientTable};
use crate::model::context::ChannelContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::frame_context::FrameContext;
use crate::model::frame_ref::FrameRef;
use crate::model::ids::{QueueId, TraceId};
use crate::model::message::{DIRECT_REPLY_TO, TextField};
use crate::model::topology::Topology;
use crate::model::trace::{BoundQueues, Observation, Publication, PublishRouting, ReturnKind, StepKind};

/// The number that a trace step has if its publish has no known confirm number.
const NO_CONFIRM_NUMBER: u64 = 0;
const DELAYED_EXCHANGE_TYPE: &str = "x-delayed-message";

/// The result of [`complete_publish`].
pub struct CompletedPublish {
    pub trace: TraceId,
    /// The queue that the message addresses through the default exchange.
    pub queue: Option<QueueId>,
}

/// Correlates the client's completed message with a trace, updates the publisher's statistics, starts to wait for the
/// confirm, and emits [`EventKind::Published`].
#[inline(never)]
pub fn complete_publish(
    context: &mut ChannelContext<'_, impl EventListener>,
    confirm_number: Option<u64>,
) -> CompletedPublish {
    let packet_ref = *context.packet_ref;
    let channel_id = context.channel_id;
    let model = &mut *context.model;
    let connection = &model.connections[context.connection_id];
    let channel = &mut model.channels[channel_id];
    let counters = channel.get_counters();
    let state = OpenChannelState::get_or_create(&mut channel.open_state);
    let assembler = &mut state.assemblers[Side::Client];
    let first_frame = assembler.first_frame;
    let step_number = confirm_number.unwrap_or(NO_CONFIRM_NUMBER);
    let (observation, cache) =
        assembler.observe(connection.vhost_key, channel.channel_ref, channel_id, packet_ref, step_number);
    let message = observation.message;

    let route = state.publish_routes.record_publish(message, first_frame, counters, channel.last_answered);
    let publisher_id =
        route.resolve_publisher(&mut model.topology, channel.channel_ref.client, connection.vhost_key, message);
    let mut queue = None;
    if let Some(publisher) = model.topology.publishers.get_mut(publisher_id) {
        publisher.stats.volume.record(message.metadata.size_bytes, packet_ref.time);
        publisher.stats.sets_expiration |= message.metadata.expiration.is_some();
        queue = publisher.queue;
    }

    let routing = KnownRouting {
        topology: &model.topology,
        clients: &model.clients,
        observation: &observation,
        expects_response: confirm_number.is_some(),
    };
    let publish_match = model.traces.record_publish(&observation, publisher_id, &routing, cache);
    let trace_id = publish_match.publish_ref.trace_id;
    state.uncommitted_publish_count +=
        u64::from(matches!(channel.mode, ChannelMode::Transactions | ChannelMode::Unknown));

    // In a capture without the broker's direction, no confirm would ever remove the entry. At the first packet of a
    // midstream connection, that direction cannot have been observed yet.
    if let Some(number) = confirm_number
        && (connection.stats[Side::Broker].has_packets() || first_frame == connection.peers.first_packet)
    {
        channel.confirms.insert(UnconfirmedPublish {
            number,
            packet_ref,
            publisher: publisher_id,
            message: publish_match.publish_ref,
        });
        tag_limits::count_tracked_tag(context);
    }
    if publisher_id.is_null() {
        context.report_limit(Limit::Topology);
    }
    context.emit_with(|model| EventKind::Published {
        message: &model.channels[channel_id].get_completed_content(Side::Client).message,
        first_frame,
        confirm_number,
        publisher: publisher_id,
        trace_id,
        duplicate_of: publish_match.duplicate_of.as_ref(),
        is_reply: publish_match.is_reply,
    });
    CompletedPublish { trace: trace_id, queue }
}

/// Records a response of `kind` for each unconfirmed publish in `numbers`, and calls `emit_event` for it.
///
/// Returns the context of the last of those publishes, or `None` if there is none.
#[inline]
fn apply_publish_response<'a, Listener: EventListener>(
    context: &mut ChannelContext<'a, Listener>,
    mut numbers: RangeInclusive<u64>,
    kind: StepKind,
    mut emit_event: impl FnMut(&mut ChannelContext<'a, Listener>, &UnconfirmedPublish),
) -> Option<FrameContext> {
    let packet_ref = *context.packet_ref;
    let mut frame_context = context.to_frame_context();
    while !numbers.is_empty() {
        let channel = context.get_channel_mut();
        let Some(publish) = channel.take_answered_publish(&mut numbers) else { break };
        let is_inferred = channel.has_inferred_numbering();
        channel.totals.confirmed += u64::from(kind == StepKind::Confirmed);
        if let Some(publisher) = context.model.topology.publishers.get_mut(publish.publisher) {
            let stats = &mut publisher.stats;
            let histogram = if is_inferred { &mut stats.inferred_confirm_time } else { &mut stats.confirm_time };
            histogram.record(packet_ref.nanos_since(publish.packet_ref));
            match kind {
                StepKind::Confirmed => stats.confirmed += 1,
                StepKind::Nacked => stats.nacked += 1,
                _ => stats.returned += 1,
            }
            frame_context.queue = publisher.queue;
        }
        context.model.traces.record_publish_response(
            publish.message,
            publish.packet_ref,
            kind,
            packet_ref,
            publish.number,
        );
        frame_context.trace = publish.message.trace_id;
        frame_context.tag = Some(publish.number);
        emit_event(context, &publish);
    }
    frame_context.tag.is_some().then_some(frame_context)
}

/// Records that the broker has accepted the publishes with the confirm `numbers`.
#[inline]
pub fn confirm_publishes(
    context: &mut ChannelContext<'_, impl EventListener>,
    numbers: RangeInclusive<u64>,
) -> FrameContext {
    let answered = apply_publish_response(context, numbers, StepKind::Confirmed, |context, publish| {
        context.emit_with(|_| EventKind::Confirmed { confirm_number: publish.number, publish });
    });
    answered.unwrap_or(context.to_frame_context())
}

/// Records that the broker's `response` has refused the publishes with the confirm `numbers`. If none of them is
/// tracked, one event is emitted for the frame.
pub fn nack_publishes(
    context: &mut ChannelContext<'_, impl EventListener>,
    numbers: RangeInclusive<u64>,
    response: &FrameRef,
) -> FrameContext {
    let answered = apply_publish_response(context, numbers, StepKind::Nacked, |context, publish| {
        context.emit(EventKind::Nacked { response, publish: Some(publish) });
    });
    // An inferred number may belong to an earlier publish than the one that it was assigned to.
    if answered.is_none() || context.get_channel().has_inferred_numbering() {
        context.get_connection_mut().last_possible_publish_loss = Some(*context.packet_ref);
    }
    if let Some(frame_context) = answered {
        return frame_context;
    }
    context.emit(EventKind::Nacked { response, publish: None });
    context.to_frame_context()
}

/// Records the AMQP 1.0 `released` outcome for the publishes with `numbers`. It means that they were unroutable, like
/// a `basic.return`.
pub fn release_publishes(
    context: &mut ChannelContext<'_, impl EventListener>,
    numbers: RangeInclusive<u64>,
    response: &FrameRef,
) -> FrameContext {
    let answered = apply_publish_response(context, numbers, StepKind::Returned, |context, publish| {
        let [exchange, routing_key] =
            &context.model.traces.get_route(publish.message.route).unwrap_or_default().map(Name::from);
        let channel_ref = context.get_channel().channel_ref;
        let publication = Publication { packet_ref: publish.packet_ref, channel_ref, publisher: publish.publisher };
        context.emit(EventKind::Returned {
            response,
            exchange,
            routing_key,
            publication: Some(&publication),
            kind: ReturnKind::Unroutable,
        });
    });
    answered.unwrap_or(context.to_frame_context())
}

/// Matches the completed content of the `basic.return` in `response` with its publish, and emits
/// [`EventKind::Returned`]. Returns the trace of that publish, or a null id if it is unknown.
pub fn complete_return(context: &mut ChannelContext<'_, impl EventListener>, response: &FrameRef) -> TraceId {
    let packet_ref = *context.packet_ref;
    let model = &mut *context.model;
    let vhost_key = model.connections[context.connection_id].vhost_key;
    let channel = &mut model.channels[context.channel_id];
    let channel_ref = channel.channel_ref;
    let assembler = &mut channel.get_open_state().assemblers[Side::Broker];
    let (observation, _) = assembler.observe(vhost_key, channel_ref, context.channel_id, packet_ref, NO_CONFIRM_NUMBER);
    let kind = classify_return(&model.topology, &observation);
    let matched = model.traces.record_return(&observation, kind);
    let (trace_id, kind) = matched.map_or((TraceId::default(), kind), |(trace_id, _, kind)| (trace_id, kind));

    let exchange = &Name::from(observation.message.get_text(TextField::Exchange));
    let routing_key = &Name::from(observation.message.get_text(TextField::RoutingKey));
    if kind != ReturnKind::Routed
        && let Some(publisher_id) =
            model.topology.intern_publisher(channel_ref.client, vhost_key, exchange, routing_key)
    {
        model.topology.publishers[publisher_id].stats.returned += 1;
    }
    let publication = matched.as_ref().map(|(_, publication, _)| publication);
    context.emit(EventKind::Returned { response, exchange, routing_key, publication, kind });
    trace_id
}

/// Decides from the observed returned message and its exchange whether the return proves that it reaches no queue.
fn classify_return(topology: &Topology, observation: &Observation) -> ReturnKind {
    if !observation.message.may_be_returned_and_routed() {
        return ReturnKind::Unroutable;
    }
    let exchange_id = topology.find_exchange(observation.vhost_key, observation.message.get_text(TextField::Exchange));
    match exchange_id.and_then(|exchange_id| topology.exchanges[exchange_id].get_definition()) {
        Some(definition) if definition.has_kind(DELAYED_EXCHANGE_TYPE) => ReturnKind::Routed,
        Some(_) => ReturnKind::Unroutable,
        None => ReturnKind::Unverified,
    }
}

/// Marks the publishes of the open transaction as rolled back.
pub fn roll_back_publishes(context: &mut ChannelContext<'_, impl EventListener>) {
    if let Some(state) = &mut context.get_channel_mut().open_state {
        let publish_count = std::mem::take(&mut state.uncommitted_publish_count);
        cancel_latest_publishes(context, publish_count, StepKind::RolledBack);
    }
}

/// Adds a step of `kind` to the traces of the channel's last `publish_count` publishes, which the broker did not
/// accept.
pub fn cancel_latest_publishes(
    context: &mut ChannelContext<'_, impl EventListener>,
    publish_count: u64,
    kind: StepKind,
) {
    let model = &mut *context.model;
    let channel = &model.channels[context.channel_id];
    model.traces.cancel_publishes(channel.channel_ref, channel.first_seen, publish_count, kind, *context.packet_ref);
}

/// Answers the questions of correlation about the observed publish.
struct KnownRouting<'a> {
    topology: &'a Topology,
    clients: &'a ClientTable,
    observation: &'a Observation<'a>,
    expects_response: bool,
}

impl PublishRouting for KnownRouting<'_> {
    #[inline]
    fn get_version(&self) -> u64 {
        self.topology.get_routing_version()
    }

    fn find_bound_queues(&self) -> BoundQueues {
        let Observation { message, vhost_key, .. } = *self.observation;
        let mut routing_keys: SmallVec<[_; 2]> = smallvec![message.get_text(TextField::RoutingKey)];
        if message.metadata.has_extra_routing_keys {
            routing_keys.extend(message.iter_extra_routing_keys());
        }
        let headers = message.metadata.has_routable_headers.then(|| message.get_headers());
        self.topology.compute_routing(vhost_key, message.get_text(TextField::Exchange), &routing_keys, headers, true)
    }

    fn is_reply_queue(&self, address: &[u8]) -> bool {
        address.starts_with(DIRECT_REPLY_TO) || self.topology.find_queue(self.observation.vhost_key, address).is_some()
    }

    #[inline]
    fn expects_response(&self) -> bool {
        self.expects_response
    }

    fn is_client_named(&self) -> bool {
        matches!(self.clients[self.observation.channel_ref.client], ClientKey::Named(_))
    }
}
