//! Applies the client's requests on a channel, and the broker's responses to them.

use smallvec::{SmallVec, smallvec};

use super::consumer_lookup::{resolve_consumer, resolve_get_response, resolve_polling_consumer};
use crate::base::{Name, Side};
use crate::model::channel::{ChannelMode, Consumer, EntityName, NamedBinding, Request, RequestAction, TopologyChange};
use crate::model::context::ChannelContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::frame_context::FrameContext;
use crate::model::operations::requests::{self, Response};
use crate::model::operations::topology::{self, QueueStatus};
use crate::model::operations::{consumers, settlements};
use crate::model::topology::{Arguments, Definition};
use crate::wire::v091::Method;

/// The parts of a [`Request`] that depend on the fields of its method.
#[derive(Default)]
struct RequestFields {
    detail: String,
    action: RequestAction,
    names: SmallVec<[Name; 1]>,
}

impl RequestFields {
    /// Describes a request on `entity`.
    fn from_entity(entity: &EntityName, action: RequestAction) -> Self {
        Self { detail: entity.to_string(), action, names: smallvec![entity.get_name().clone()] }
    }

    fn from_queue(queue_name: Name, action: RequestAction) -> Self {
        Self::from_entity(&EntityName::Queue(queue_name), action)
    }

    fn from_deletion(entity: EntityName) -> Self {
        Self::from_entity(&entity, RequestAction::ChangeTopology(TopologyChange::Delete(entity.clone())))
    }

    /// Describes a declaration. The `definition` of a passive one is ignored.
    fn from_declaration(entity: EntityName, definition: Definition, is_passive: bool) -> Self {
        let detail = if is_passive { format!("{entity}, passive") } else { format!("{entity}: {definition}") };
        let names = smallvec![entity.get_name().clone()];
        let change = TopologyChange::Declare(entity, (!is_passive).then_some(definition));
        Self { detail, action: RequestAction::ChangeTopology(change), names }
    }

    /// Describes a bind or an unbind, which `create_change` selects.
    fn from_binding(binding: NamedBinding, create_change: fn(NamedBinding) -> TopologyChange) -> Self {
        let NamedBinding { source, key, destination, .. } = &binding;
        let detail = format!("{destination} to exchange {source:?} by {key:?}");
        let names = smallvec![destination.get_name().clone(), source.clone(), key.clone()];
        Self { detail, action: RequestAction::ChangeTopology(create_change(binding)), names }
    }
}

/// Applies a client's `method`, and queues it as a request that the broker may refuse.
///
/// Changes of the topology and new subscriptions wait for the response. Everything else takes effect immediately,
/// because the client's next frames depend on it.
#[inline(never)]
pub fn apply_client_request(context: &mut ChannelContext<'_, impl EventListener>, method: &Method<'_>) -> FrameContext {
    let packet_ref = *context.packet_ref;
    let mut effect_context = context.to_frame_context();
    let fields = match *method {
        Method::QueueDelete { queue, .. } => {
            let queue_name = resolve_queue_name(context, queue);
            effect_context = topology::record_deletion_request(context, &queue_name);
            RequestFields::from_deletion(EntityName::Queue(queue_name))
        }
        Method::BasicQos { prefetch_count, global, .. } => {
            context.get_channel_mut().set_prefetch(prefetch_count, global, packet_ref);
            context.emit(EventKind::PrefetchSet);
            let detail = format!("prefetch {prefetch_count}{}", if global { ", global" } else { "" });
            RequestFields { detail, ..RequestFields::default() }
        }
        Method::BasicConsume { queue, consumer_tag, no_ack, exclusive, arguments, .. } => {
            let queue_name = resolve_queue_name(context, queue);
            let consumer = Box::new(Consumer {
                tag: consumer_tag.into(),
                needs_ack: Some(!no_ack),
                prefetch: context.get_channel().prefetch.filter(|_| !no_ack).map(u32::from),
                is_exclusive: exclusive,
                arguments: Arguments::new(arguments),
                started: Some(packet_ref),
                ..Consumer::default()
            });
            RequestFields::from_queue(queue_name.clone(), RequestAction::Consume { queue_name, consumer })
        }
        Method::BasicCancel { consumer_tag, .. } => {
            effect_context = cancel_consumer(context, consumer_tag, Side::Client);
            let tag = Name::from(consumer_tag);
            RequestFields { detail: format!("consumer {tag:?}"), action: RequestAction::None, names: smallvec![tag] }
        }
        Method::BasicGet { queue, no_ack, .. } => {
            let queue_name = resolve_queue_name(context, queue);
            let (consumer_id, consumer_context) = resolve_polling_consumer(context, &queue_name, Some(!no_ack));
            effect_context = consumer_context;
            RequestFields::from_queue(queue_name, RequestAction::Get(consumer_id))
        }
        _ => parse_topology_request(context, method).unwrap_or_else(|| {
            effect_context = apply_channel_command(context, method);
            RequestFields::default()
        }),
    };
    let mut frame_ref = context.get_channel().create_frame_ref(packet_ref, method.get_id(), fields.detail);
    frame_ref.is_passive = matches!(fields.action, RequestAction::ChangeTopology(TopologyChange::Declare(_, None)));
    let request = Request { names: fields.names, ..Request::new(frame_ref, fields.action) };
    requests::submit_request(context, request, expects_response(method)).with_fallback(effect_context)
}

/// Describes a `method` that declares, binds, unbinds or purges, or that deletes an exchange.
fn parse_topology_request(
    context: &mut ChannelContext<'_, impl EventListener>,
    method: &Method<'_>,
) -> Option<RequestFields> {
    let create_exchange_binding = |source: &[u8], key: &[u8], destination: &[u8], arguments| NamedBinding {
        source: source.into(),
        key: key.into(),
        destination: EntityName::Exchange(destination.into()),
        arguments: Arguments::new(arguments),
    };
    Some(match *method {
        Method::ExchangeDeclare { exchange, r#type, passive, durable, auto_delete, internal, arguments, .. } => {
            let definition = Definition {
                kind: Some(r#type.into()),
                durable,
                auto_delete,
                internal,
                arguments: Arguments::new(arguments),
                ..Definition::default()
            };
            RequestFields::from_declaration(EntityName::Exchange(exchange.into()), definition, passive)
        }
        Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, arguments, .. } => {
            let queue_name = Name::from(queue);
            if !queue_name.is_empty() {
                context.get_open_state().last_declared_queue = queue_name.clone();
            }
            let definition = Definition {
                durable,
                exclusive,
                auto_delete,
                ..Definition::from_queue_arguments(Arguments::new(arguments))
            };
            RequestFields::from_declaration(EntityName::Queue(queue_name), definition, passive)
        }
        Method::ExchangeDelete { exchange, .. } => RequestFields::from_deletion(EntityName::Exchange(exchange.into())),
        Method::QueuePurge { queue, .. } => {
            let queue_name = resolve_queue_name(context, queue);
            let purge = TopologyChange::Purge(EntityName::Queue(queue_name.clone()));
            RequestFields::from_queue(queue_name, RequestAction::ChangeTopology(purge))
        }
        Method::QueueBind { queue, exchange, routing_key, arguments, .. }
        | Method::QueueUnbind { queue, exchange, routing_key, arguments, .. } => {
            let queue_name = resolve_queue_name(context, queue);
            // If both the queue and the key are empty, the name of the last declared queue is also the key.
            let key = if queue.is_empty() && routing_key.is_empty() { queue_name.clone() } else { routing_key.into() };
            let destination = EntityName::Queue(queue_name);
            let binding =
                NamedBinding { source: exchange.into(), key, destination, arguments: Arguments::new(arguments) };
            let is_bind = matches!(method, Method::QueueBind { .. });
            RequestFields::from_binding(binding, if is_bind { TopologyChange::Bind } else { TopologyChange::Unbind })
        }
        Method::ExchangeBind { destination, source, routing_key, arguments, .. } => {
            let binding = create_exchange_binding(source, routing_key, destination, arguments);
            RequestFields::from_binding(binding, TopologyChange::Bind)
        }
        Method::ExchangeUnbind { destination, source, routing_key, arguments, .. } => {
            let binding = create_exchange_binding(source, routing_key, destination, arguments);
            RequestFields::from_binding(binding, TopologyChange::Unbind)
        }
        _ => return None,
    })
}

/// Applies a `method` that changes the channel's mode, ends a transaction, or recovers deliveries.
fn apply_channel_command(context: &mut ChannelContext<'_, impl EventListener>, method: &Method<'_>) -> FrameContext {
    let channel = context.get_channel_mut();
    match *method {
        Method::ConfirmSelect { .. } => channel.enable_confirms(),
        _ if channel.is_closed_by_broker() => {}
        Method::TxSelect {} if channel.mode != ChannelMode::Transactions => channel.start_transaction(),
        Method::TxCommit {} => return settlements::commit_transaction(context),
        Method::TxRollback {} => settlements::roll_back_transaction(context),
        Method::BasicRecover { requeue: true } | Method::BasicRecoverAsync { requeue: true } => {
            settlements::recover_deliveries(context);
        }
        _ => {}
    }
    context.to_frame_context()
}

/// Returns whether the broker responds to the client's `method` if it accepts it.
fn expects_response(method: &Method<'_>) -> bool {
    match *method {
        Method::ExchangeDeclare { no_wait, .. }
        | Method::ExchangeDelete { no_wait, .. }
        | Method::ExchangeBind { no_wait, .. }
        | Method::ExchangeUnbind { no_wait, .. }
        | Method::QueueDeclare { no_wait, .. }
        | Method::QueueDelete { no_wait, .. }
        | Method::QueuePurge { no_wait, .. }
        | Method::QueueBind { no_wait, .. }
        | Method::BasicConsume { no_wait, .. }
        | Method::BasicCancel { no_wait, .. }
        | Method::ConfirmSelect { no_wait } => !no_wait,
        Method::BasicRecoverAsync { .. } => false,
        _ => true,
    }
}

/// Returns `name`, or for an empty `name` the queue that the channel has declared last.
fn resolve_queue_name(context: &mut ChannelContext<'_, impl EventListener>, name: &[u8]) -> Name {
    if name.is_empty() { context.get_open_state().last_declared_queue.clone() } else { name.into() }
}

/// Applies a broker's `method`: a response to a request, or the cancellation of a consumer.
#[inline(never)]
pub fn apply_broker_response(
    context: &mut ChannelContext<'_, impl EventListener>,
    method: &Method<'_>,
) -> FrameContext {
    let mut response = Response::default();
    match *method {
        Method::BasicCancel { consumer_tag, .. } => return cancel_consumer(context, consumer_tag, Side::Broker),
        Method::BasicGetEmpty { .. } => {
            let (consumer_id, frame_context) = resolve_get_response(context);
            context.emit(EventKind::GetEmpty(consumer_id));
            return frame_context;
        }
        Method::QueueDeclareOk { queue, message_count, consumer_count } => {
            context.get_open_state().last_declared_queue = queue.into();
            let queue_status = QueueStatus { depth: Some(message_count), consumer_count: Some(consumer_count) };
            response = Response { name: Some(queue), queue_status };
        }
        Method::BasicConsumeOk { consumer_tag } => response.name = Some(consumer_tag),
        Method::BasicCancelOk { consumer_tag } => {
            context.get_open_state().consumers_by_tag.remove(consumer_tag);
        }
        Method::BasicRecoverOk {} => context.get_channel_mut().deliveries.finish_recovery(),
        Method::TxCommitOk {} | Method::TxRollbackOk {} => context.get_channel_mut().mode = ChannelMode::Transactions,
        _ => {}
    }
    match method.get_id().get_request() {
        Some(request_method) => requests::accept_request(context, request_method, response),
        None => context.to_frame_context(),
    }
}

/// Applies a `basic.cancel` from `sender`.
fn cancel_consumer(
    context: &mut ChannelContext<'_, impl EventListener>,
    consumer_tag: &[u8],
    sender: Side,
) -> FrameContext {
    let consumer_id = match context.get_open_state().consumers_by_tag.get(consumer_tag).copied() {
        Some(consumer_id) => consumer_id,
        // A cancellation by the broker is reported even if the subscription is not in the capture.
        None if sender == Side::Broker => resolve_consumer(context, consumer_tag, None),
        None => return context.to_frame_context(),
    };
    consumers::stop_consumer(context, consumer_id, Some(sender))
}
