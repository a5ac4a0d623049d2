//! Applies RabbitMQ's management requests, which declare topology in AMQP 1.0.
//!
//! A request is a message to `/management` that mimics HTTP: its subject is the method and its `to` address the path.
//! The subject of the response is the status code.

use crate::base::{Name, Side};
use crate::model::address::decode_segment;
use crate::model::channel::{EntityName, NamedBinding, Request, RequestAction, TopologyChange};
use crate::model::context::ChannelContext;
use crate::model::event::EventListener;
use crate::model::frame_context::FrameContext;
use crate::model::input::TransferredMessage;
use crate::model::method::PerformativeId;
use crate::model::operations::requests::{self, Response};
use crate::model::operations::topology::{self, QueueStatus};
use crate::model::topology::{Arguments, Definition};
use crate::wire::{Items, Value, v10};

/// Applies a `message` on a service link as a request or a response, according to its `sender`.
#[cold]
pub fn apply_service_message(
    context: &mut ChannelContext<'_, impl EventListener>,
    sender: Side,
    message: &TransferredMessage<'_>,
) -> FrameContext {
    let Some(subject) = message.subject else { return context.to_frame_context() };
    let body = v10::parse_body_value(message.encoded_value).map_or(Items::EMPTY, Value::as_items);
    match sender {
        Side::Client => submit_management_request(context, subject, message.to.unwrap_or_default(), body),
        Side::Broker if is_success_status(subject) => {
            let get_count = |name| body.get(name)?.as_integer()?.try_into().ok();
            let queue_status =
                QueueStatus { depth: get_count("message_count"), consumer_count: get_count("consumer_count") };
            context.get_open_state().requests.listed_bindings = parse_binding_list(body);
            // Only the description of a queue has a message count.
            let queue_name = body.get_text("name").filter(|_| queue_status.depth.is_some());
            requests::accept_request(context, PerformativeId::Transfer, Response { name: queue_name, queue_status })
        }
        Side::Broker => requests::refuse_request(context, PerformativeId::Transfer),
    }
}

/// Returns whether `status_code` is in the 2xx class.
fn is_success_status(status_code: &[u8]) -> bool {
    status_code.starts_with(b"2")
}

fn submit_management_request(
    context: &mut ChannelContext<'_, impl EventListener>,
    http_method: &[u8],
    path: &[u8],
    body: Items<'_>,
) -> FrameContext {
    let change = parse_topology_change(http_method, path, body, &context.get_open_state().requests.listed_bindings);
    let deletion_context = match &change {
        Some(TopologyChange::Delete(EntityName::Queue(name))) => topology::record_deletion_request(context, name),
        _ => context.to_frame_context(),
    };
    let detail = format!("{} {}", Name::from(http_method), Name::from(path));
    let frame_ref = context.get_channel().create_frame_ref(*context.packet_ref, PerformativeId::Transfer, detail);
    let request = Request::new(frame_ref, change.map_or(RequestAction::None, RequestAction::ChangeTopology));
    requests::submit_request(context, request, true).with_fallback(deletion_context)
}

/// Returns the change that a request asks for, or `None` if it is not one that the model follows.
fn parse_topology_change(
    http_method: &[u8],
    path: &[u8],
    body: Items<'_>,
    listed_bindings: &[(Name, Arguments)],
) -> Option<TopologyChange> {
    let get_flag = |name, default| body.get(name).map_or(default, |value| matches!(value, Value::Bool(true)));
    let get_name = |field_name| body.get_text(field_name).map(Name::from);
    let arguments = parse_arguments(body);
    let durable = get_flag("durable", true);
    let auto_delete = get_flag("auto_delete", false);
    let segments: Vec<_> = path.split(|&byte| byte == b'/').collect();
    Some(match (http_method, &segments[..]) {
        (b"PUT", [b"", b"queues", name]) => {
            let exclusive = get_flag("exclusive", false);
            let definition =
                Definition { durable, auto_delete, exclusive, ..Definition::from_queue_arguments(arguments) };
            TopologyChange::Declare(EntityName::Queue(decode_segment(name)), Some(definition))
        }
        (b"PUT", [b"", b"exchanges", name]) => {
            let kind = Some(get_name("type").unwrap_or_else(|| "direct".into()));
            let internal = get_flag("internal", false);
            let definition = Definition { kind, durable, auto_delete, internal, arguments, ..Definition::default() };
            TopologyChange::Declare(EntityName::Exchange(decode_segment(name)), Some(definition))
        }
        (b"GET", [b"", b"queues", name]) => TopologyChange::Declare(EntityName::Queue(decode_segment(name)), None),
        (b"DELETE", [b"", b"queues", name]) => TopologyChange::Delete(EntityName::Queue(decode_segment(name))),
        (b"DELETE", [b"", b"queues", name, b"messages"]) => {
            TopologyChange::Purge(EntityName::Queue(decode_segment(name)))
        }
        (b"DELETE", [b"", b"exchanges", name]) => TopologyChange::Delete(EntityName::Exchange(decode_segment(name))),
        (b"POST", [b"", b"bindings"]) => {
            let destination = match get_name("destination_queue") {
                Some(queue_name) => EntityName::Queue(queue_name),
                None => EntityName::Exchange(get_name("destination_exchange")?),
            };
            let key = get_name("binding_key").unwrap_or_default();
            TopologyChange::Bind(NamedBinding { source: get_name("source")?, key, destination, arguments })
        }
        (b"DELETE", [b"", b"bindings", segment]) => {
            let listed = listed_bindings.iter().find(|(location, _)| **location == *path);
            TopologyChange::Unbind(parse_binding_segment(segment, listed.map(|(_, arguments)| arguments))?)
        }
        _ => return None,
    })
}

/// Parses a path segment such as `src=shop;dstq=orders;key=new;args=`. `args` is a hash, so a binding with arguments
/// needs the `listed_arguments` that the broker has sent with that path.
fn parse_binding_segment(segment: &[u8], listed_arguments: Option<&Arguments>) -> Option<NamedBinding> {
    let get_field = |prefix: &[u8]| {
        segment.split(|&byte| byte == b';').find_map(|field| field.strip_prefix(prefix)).map(decode_segment)
    };
    let destination = get_field(b"dstq=").map(EntityName::Queue).or(get_field(b"dste=").map(EntityName::Exchange))?;
    let arguments = if get_field(b"args=")?.is_empty() { Arguments::default() } else { listed_arguments?.clone() };
    Some(NamedBinding { source: get_field(b"src=")?, key: get_field(b"key=")?, destination, arguments })
}

/// Returns the path and the arguments of each binding in the `body` of a response. Only `GET /bindings` lists any.
fn parse_binding_list(body: Items<'_>) -> Vec<(Name, Arguments)> {
    let bindings = body.map(|item| item.value.as_items());
    bindings.filter_map(|binding| Some((binding.get_text("location")?.into(), parse_arguments(binding)))).collect()
}

fn parse_arguments(description: Items<'_>) -> Arguments {
    Arguments::new(description.get("arguments").map_or(Items::EMPTY, Value::as_items))
}
