//! Generates the AMQP 1.0 frames of one script instruction.

use amqpscope::base::Side;

use super::choices::Choices;
use super::session::{PASSWORD, Session, Write};
use crate::capture_builder::v10::{
    NULL, encode_attach, encode_begin, encode_binary, encode_boolean, encode_composite, encode_described, encode_frame,
    encode_map, encode_string, encode_uint, encode_variable, section,
};

/// RabbitMQ's address formats, a bare name, and an address with invalid percent-encoding.
const ADDRESSES: &[&str] =
    &["/queues/a", "/queues/b", "/exchanges/a/b", "/exchanges/amq.direct", "a", "", "/management", "/queues/%1b%ff%"];
const ERROR_CONDITIONS: &[&str] =
    &["amqp:not-found", "amqp:unauthorized-access", "amqp:resource-limit-exceeded", "\x1b[2J"];
/// The descriptor code of the `message-annotations` section.
const MESSAGE_ANNOTATIONS: u8 = 0x72;

/// Generates one frame. If its performative has a response, that usually follows.
pub fn generate_writes(session: &mut Session, choices: &mut Choices) -> Vec<Write> {
    let sender = choices.choose_side();
    let channel = session.channel;
    let handle = choices.choose(&[0, 1, 0, 2, u32::MAX]);
    let (request, response) = match choices.read_byte() % 16 {
        0..4 => (encode_frame(channel, &generate_transfer(sender, handle, session, choices)), None),
        4..7 => (encode_frame(channel, &generate_disposition(sender, session, choices)), None),
        7 | 8 => (encode_frame(channel, &generate_flow(handle, choices)), None),
        9 | 10 => {
            let is_receiver = choices.choose_bool();
            let address = choices.choose(ADDRESSES).as_bytes();
            let encode = |is_receiver| encode_attach(channel, handle, is_receiver, address);
            (encode(is_receiver), Some(encode(!is_receiver)))
        }
        11 => {
            let mut generate_detach = || {
                let fields: [&[u8]; 3] = [&encode_uint(handle), &encode_boolean(true), &generate_error(choices)];
                encode_frame(channel, &encode_composite("detach", &fields))
            };
            (generate_detach(), Some(generate_detach()))
        }
        12 => {
            let response_channel = choices.choose(&[channel, channel, 2]);
            (encode_begin(channel, None), Some(encode_begin(response_channel, Some(channel))))
        }
        13 => {
            let performative = choices.choose(&["end", "close"]);
            let mut generate_end =
                || encode_frame(channel, &encode_composite(performative, &[&generate_error(choices)]));
            (generate_end(), Some(generate_end()))
        }
        // An empty frame is a heartbeat.
        _ => (encode_frame(0, &[]), None),
    };
    let mut writes = vec![Write { sender, bytes: request }];
    if let Some(bytes) = response
        && !choices.is_one_in(8)
    {
        writes.push(Write { sender: sender.get_peer(), bytes });
    }
    writes
}

/// Generates a `transfer` performative, followed by its message.
fn generate_transfer(sender: Side, handle: u32, session: &mut Session, choices: &mut Choices) -> Vec<u8> {
    let next_id = session.get_message_count(sender);
    session.count_message(sender);
    let delivery_id = if choices.is_one_in(16) { choices.choose_near(next_id) } else { next_id };
    let settled = encode_boolean(choices.is_one_in(4));
    let more = encode_boolean(choices.is_one_in(16));
    let aborted = encode_boolean(choices.is_one_in(32));
    let [handle, delivery_id] = [handle, delivery_id as u32].map(encode_uint);
    let delivery_tag = encode_binary(b"tag");
    let fields: [&[u8]; 10] = [&handle, &delivery_id, &delivery_tag, NULL, &settled, &more, NULL, NULL, NULL, &aborted];
    [encode_composite("transfer", &fields), generate_message(choices)].concat()
}

/// Generates any subset of four sections, and a body.
fn generate_message(choices: &mut Choices) -> Vec<u8> {
    let id = encode_string(choices.choose_name());
    let address = encode_string(choices.choose(ADDRESSES).as_bytes());
    let reply_to = encode_string(choices.choose_name());
    let durable = encode_boolean(choices.choose_bool());
    let ttl = encode_uint(choices.choose_number());
    let delivery_count = encode_uint(choices.choose_number());
    let annotations = encode_map(&[&encode_symbol("x-routing-key"), &id, &encode_symbol("x-exchange"), &reply_to]);
    let credentials = encode_map(&[&encode_string(b"authorization"), &encode_string(PASSWORD)]);
    let sections = [
        encode_composite("header", &[&durable, NULL, &ttl, NULL, &delivery_count]),
        encode_described(MESSAGE_ANNOTATIONS, &annotations),
        encode_composite("properties", &[&id, NULL, &address, &id, &reply_to, &id]),
        encode_described(section::APPLICATION_PROPERTIES, &credentials),
    ];

    let presence_mask = choices.read_byte();
    let mut message = Vec::new();
    for (index, section) in sections.into_iter().enumerate() {
        if presence_mask & (1 << index) != 0 {
            message.extend(section);
        }
    }
    message.extend(if choices.choose_bool() {
        encode_described(section::AMQP_VALUE, &encode_string(choices.choose_body()))
    } else {
        encode_described(section::DATA, &encode_binary(choices.choose_body()))
    });
    message
}

/// Generates a `disposition` for delivery ids near the peer's latest one, usually in the role of the receiver.
fn generate_disposition(sender: Side, session: &Session, choices: &mut Choices) -> Vec<u8> {
    let latest_id = session.get_message_count(sender.get_peer()).wrapping_sub(1);
    let first = encode_uint(choices.choose_near(latest_id) as u32);
    let last = encode_uint(choices.choose_near(latest_id) as u32);
    let is_receiver = encode_boolean(!choices.is_one_in(16));
    let settled = encode_boolean(!choices.choose_bool());
    encode_composite("disposition", &[&is_receiver, &first, &last, &settled, &generate_delivery_state(choices)])
}

fn generate_flow(handle: u32, choices: &mut Choices) -> Vec<u8> {
    let count = encode_uint(choices.choose_number());
    let credit = encode_uint(choices.choose_number());
    let window = encode_uint(choices.choose_number());
    let drain = encode_boolean(choices.choose_bool());
    encode_composite("flow", &[NULL, &window, &count, &window, &encode_uint(handle), &count, &credit, NULL, &drain])
}

fn generate_delivery_state(choices: &mut Choices) -> Vec<u8> {
    match choices.read_byte() % 6 {
        0 => encode_composite("accepted", &[]),
        1 => encode_composite("released", &[]),
        2 => encode_composite("rejected", &[&generate_error(choices)]),
        3 => {
            let delivery_failed = encode_boolean(choices.choose_bool());
            let undeliverable_here = encode_boolean(choices.choose_bool());
            encode_composite("modified", &[&delivery_failed, &undeliverable_here])
        }
        4 => encode_composite("transactional-state", &[&encode_binary(b"t"), &encode_composite("accepted", &[])]),
        _ => NULL.into(),
    }
}

/// Generates an `error` value, or null.
fn generate_error(choices: &mut Choices) -> Vec<u8> {
    if !choices.choose_bool() {
        return NULL.into();
    }
    let condition = encode_symbol(choices.choose(ERROR_CONDITIONS));
    encode_composite("error", &[&condition, &encode_string(choices.choose_name())])
}

fn encode_symbol(name: &str) -> Vec<u8> {
    const SYM32: u8 = 0xb3;
    encode_variable(SYM32, name.as_bytes())
}
