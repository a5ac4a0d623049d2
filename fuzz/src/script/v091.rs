//! Generates the AMQP 0-9-1 frames of one script instruction.

use FieldKind::*;
use amqpscope::base::Side;
use amqpscope::wire::v091::MethodId::{self, *};

use super::choices::Choices;
use super::session::{PASSWORD, Session, Write};
use crate::capture_builder::v091::{
    FRAME_BODY, FRAME_HEARTBEAT, encode_content, encode_content_header, encode_frame, encode_long_string,
    encode_method, encode_method_id, encode_short_string, encode_string_entry,
};

/// Selects how [`generate_field`] generates the value of a method's field.
#[derive(Clone, Copy)]
enum FieldKind {
    /// Two zero bytes, for a reserved field.
    Zero16,
    /// One byte of packed flags.
    Bits,
    Short,
    Long,
    Name,
    ExchangeType,
    Table,
    Password,
    /// A reply code and a reply text.
    Reply,
    /// The class id and the method id in a close.
    FailedMethod,
    /// The sender's next delivery tag, or rarely a nearby one.
    NewTag,
    /// A tag near the peer's latest one.
    SettledTag,
}

type MethodTemplate = (MethodId, &'static [FieldKind]);

/// Each method, followed by its response if it has one. The most common methods occur twice.
const METHOD_SEQUENCES: &[&[MethodTemplate]] = &[
    &[(BasicDeliver, &[Name, NewTag, Bits, Name, Name])],
    &[(BasicAck, &[SettledTag, Bits])],
    &[(BasicPublish, &[Zero16, Name, Name, Bits])],
    &[(BasicDeliver, &[Name, NewTag, Bits, Name, Name]), (BasicAck, &[SettledTag, Bits])],
    &[(BasicPublish, &[Zero16, Name, Name, Bits]), (BasicAck, &[SettledTag, Bits])],
    &[(BasicNack, &[SettledTag, Bits])],
    &[(BasicReject, &[SettledTag, Bits])],
    &[(BasicReturn, &[Reply, Name, Name])],
    &[(BasicConsume, &[Zero16, Name, Name, Bits, Table]), (BasicConsumeOk, &[Name])],
    &[(BasicCancel, &[Name, Bits]), (BasicCancelOk, &[Name])],
    &[(BasicGet, &[Zero16, Name, Bits]), (BasicGetOk, &[NewTag, Bits, Name, Name, Long])],
    &[(BasicGet, &[Zero16, Name, Bits]), (BasicGetEmpty, &[Name])],
    &[(BasicQos, &[Long, Short, Bits]), (BasicQosOk, &[])],
    &[(BasicRecover, &[Bits]), (BasicRecoverOk, &[])],
    &[(BasicRecoverAsync, &[Bits])],
    &[(ConfirmSelect, &[Bits]), (ConfirmSelectOk, &[])],
    &[(TxSelect, &[]), (TxSelectOk, &[])],
    &[(TxCommit, &[]), (TxCommitOk, &[])],
    &[(TxRollback, &[]), (TxRollbackOk, &[])],
    &[(QueueDeclare, &[Zero16, Name, Bits, Table]), (QueueDeclareOk, &[Name, Long, Long])],
    &[(QueueBind, &[Zero16, Name, Name, Name, Bits, Table]), (QueueBindOk, &[])],
    &[(QueueUnbind, &[Zero16, Name, Name, Name, Table]), (QueueUnbindOk, &[])],
    &[(QueuePurge, &[Zero16, Name, Bits]), (QueuePurgeOk, &[Long])],
    &[(QueueDelete, &[Zero16, Name, Bits]), (QueueDeleteOk, &[Long])],
    &[(ExchangeDeclare, &[Zero16, Name, ExchangeType, Bits, Table]), (ExchangeDeclareOk, &[])],
    &[(ExchangeBind, &[Zero16, Name, Name, Name, Bits, Table]), (ExchangeBindOk, &[])],
    &[(ExchangeUnbind, &[Zero16, Name, Name, Name, Bits, Table]), (ExchangeUnbindOk, &[])],
    &[(ExchangeDelete, &[Zero16, Name, Bits]), (ExchangeDeleteOk, &[])],
    &[(ChannelOpen, &[Name]), (ChannelOpenOk, &[Zero16, Zero16])],
    &[(ChannelFlow, &[Bits]), (ChannelFlowOk, &[Bits])],
    &[(ChannelClose, &[Reply, FailedMethod]), (ChannelCloseOk, &[])],
    &[(ConnectionClose, &[Reply, FailedMethod]), (ConnectionCloseOk, &[])],
    &[(ConnectionBlocked, &[Name]), (ConnectionUnblocked, &[])],
    &[(ConnectionUpdateSecret, &[Password, Name]), (ConnectionUpdateSecretOk, &[])],
    &[(ConnectionTune, &[Short, Long, Short]), (ConnectionTuneOk, &[Short, Long, Short])],
];

/// Reply codes and texts: those of RabbitMQ that the rules parse, and one that needs escaping.
const REPLIES: &[(u16, &str)] = &[
    (200, "OK"),
    (312, "NO_ROUTE"),
    (320, "CONNECTION_FORCED - broker forced connection closure with reason 'shutdown'"),
    (403, "ACCESS_REFUSED - Login was refused using authentication mechanism PLAIN"),
    (404, "NOT_FOUND - no exchange 'a' in vhost '/'"),
    (404, "NOT_FOUND - no queue 'a' in vhost '/'"),
    (406, "PRECONDITION_FAILED - unknown delivery tag 1"),
    (406, "PRECONDITION_FAILED - unknown delivery tag 2"),
    (406, "PRECONDITION_FAILED - unknown delivery tag 18446744073709551615"),
    (
        406,
        "PRECONDITION_FAILED - inequivalent arg 'durable' for queue 'a' in vhost '/': received 'true' but current is 'false'",
    ),
    (406, "PRECONDITION_FAILED - delivery acknowledgement on channel 1 timed out. Timeout value used: 1000 ms."),
    (501, "FRAME_ERROR - type 3, all octets = <<>>: {frame_too_large,5000,4088}"),
    (504, "CHANNEL_ERROR - expected 'channel.open'"),
    (505, "UNEXPECTED_FRAME - expected content header for class 60, got non content header frame instead"),
    (541, "\x1b[2J"),
];

/// Generates one of [`METHOD_SEQUENCES`], or a single frame of another type.
pub fn generate_writes(session: &mut Session, choices: &mut Choices) -> Vec<Write> {
    // The three indices beyond the table select the other frame types.
    let index = usize::from(choices.read_byte()) % (METHOD_SEQUENCES.len() + 3);
    let Some(templates) = METHOD_SEQUENCES.get(index) else {
        let bytes = generate_non_method_frame(session.channel, choices);
        return vec![Write { sender: choices.choose_side(), bytes }];
    };
    let mut sender = choices.choose_side();
    let mut writes = Vec::new();
    for &(method, field_kinds) in *templates {
        // A request or a response is occasionally omitted.
        if choices.is_one_in(16) {
            continue;
        }
        // If either side can send the method, the response comes from the peer of the requester.
        sender = method.get_spec().sender.unwrap_or(sender.get_peer());
        writes.push(Write { sender, bytes: generate_method(method, field_kinds, sender, session, choices) });
    }
    writes
}

/// Generates a method frame, followed by content if `method` carries any. The content is rarely omitted.
fn generate_method(
    method: MethodId,
    field_kinds: &[FieldKind],
    sender: Side,
    session: &mut Session,
    choices: &mut Choices,
) -> Vec<u8> {
    match method {
        ChannelOpen => session.reset_channel(),
        BasicPublish => session.count_message(Side::Client),
        _ => {}
    }
    let fields: Vec<_> = field_kinds.iter().flat_map(|&kind| generate_field(kind, sender, session, choices)).collect();
    let channel = if method.get_spec().name.starts_with("connection.") { 0 } else { session.channel };
    let mut bytes = encode_method(channel, method, &[&fields]);
    if matches!(method, BasicPublish | BasicDeliver | BasicGetOk | BasicReturn) && !choices.is_one_in(u8::MAX) {
        bytes.extend(encode_content(channel, &generate_properties(choices), choices.choose_body()));
    }
    bytes
}

/// Generates a heartbeat, or a content frame that follows no method.
fn generate_non_method_frame(channel: u16, choices: &mut Choices) -> Vec<u8> {
    match choices.read_byte() % 8 {
        0 => encode_content_header(channel, choices.choose_near(5), &generate_properties(choices)),
        1 => encode_frame(FRAME_BODY, channel, choices.choose_body()),
        // This frame exceeds the negotiated `frame-max`.
        2 => encode_frame(FRAME_BODY, channel, &[0; 5000]),
        _ => encode_frame(FRAME_HEARTBEAT, 0, &[]),
    }
}

fn generate_field(kind: FieldKind, sender: Side, session: &mut Session, choices: &mut Choices) -> Vec<u8> {
    match kind {
        Zero16 => vec![0; 2],
        Bits => vec![choices.read_byte()],
        Short => (choices.choose_number() as u16).to_be_bytes().into(),
        Long => choices.choose_number().to_be_bytes().into(),
        Name => generate_name(choices),
        ExchangeType => choose_short_string(&["direct", "topic", "fanout", "headers", "x-consistent-hash"], choices),
        Table => generate_table(choices),
        Password => encode_long_string(PASSWORD),
        Reply => {
            let (code, text) = choices.choose(REPLIES);
            [code.to_be_bytes().into(), encode_short_string(text.as_bytes())].concat()
        }
        FailedMethod => {
            let (request, _) = choices.choose(METHOD_SEQUENCES)[0];
            encode_method_id(request)
        }
        NewTag => {
            session.count_message(sender);
            let next_tag = session.get_message_count(sender);
            let tag = if choices.is_one_in(16) { choices.choose_near(next_tag) } else { next_tag };
            tag.to_be_bytes().into()
        }
        SettledTag => choices.choose_near(session.get_message_count(sender.get_peer())).to_be_bytes().into(),
    }
}

fn generate_name(choices: &mut Choices) -> Vec<u8> {
    encode_short_string(choices.choose_name())
}

fn choose_short_string(values: &[&str], choices: &mut Choices) -> Vec<u8> {
    encode_short_string(choices.choose(values).as_bytes())
}

/// Generates a field table with up to two entries.
fn generate_table(choices: &mut Choices) -> Vec<u8> {
    let entry_count = choices.read_byte() % 3;
    encode_long_string(&(0..entry_count).flat_map(|_| generate_table_entry(choices)).collect::<Vec<_>>())
}

/// Generates an argument or a header that the model interprets, or a credential.
fn generate_table_entry(choices: &mut Choices) -> Vec<u8> {
    const STRING_KEYS: [&str; 4] =
        ["x-dead-letter-exchange", "x-dead-letter-routing-key", "alternate-exchange", "x-first-death-queue"];
    const INTEGER_KEYS: [&str; 5] =
        ["x-message-ttl", "x-max-length", "x-delivery-count", "x-max-priority", "x-single-active-consumer"];
    match choices.read_byte() % 5 {
        0 => encode_string_entry(choices.choose(&STRING_KEYS).as_bytes(), choices.choose_name()),
        1 => encode_string_entry(b"x-queue-type", choices.choose(&["quorum", "stream", "classic"]).as_bytes()),
        2 => encode_integer_entry(choices.choose(&INTEGER_KEYS), choices.choose_near(3)),
        3 => generate_x_death_entry(choices),
        _ => encode_string_entry(b"authorization", PASSWORD),
    }
}

fn encode_integer_entry(name: &str, value: u64) -> Vec<u8> {
    [&encode_short_string(name.as_bytes())[..], b"l", &value.to_be_bytes()].concat()
}

/// Generates the header `x-death` as an array of one table.
fn generate_x_death_entry(choices: &mut Choices) -> Vec<u8> {
    let entries = [
        encode_string_entry(b"queue", choices.choose_name()),
        encode_string_entry(b"reason", choices.choose(&["rejected", "expired", "maxlen"]).as_bytes()),
        encode_string_entry(b"exchange", choices.choose_name()),
        encode_integer_entry("count", choices.choose_near(2)),
    ];
    let table = [&b"F"[..], &encode_long_string(&entries.concat())].concat();
    [&encode_short_string(b"x-death")[..], b"A", &encode_long_string(&table)].concat()
}

/// Generates the property flags and values of a content header. One byte selects which properties are present, so
/// that two messages are often identical.
fn generate_properties(choices: &mut Choices) -> Vec<u8> {
    const CONTENT_TYPES: [&str; 4] = ["application/json", "application/msgpack", "application/cbor", "text/plain"];
    const EXPIRATIONS: [&str; 4] = ["10", "3000", "60000", "99999999999999999999"];
    type Generator = fn(&mut Choices) -> Vec<u8>;
    // These are the flag bits of content-type, headers, delivery-mode, correlation-id, reply-to, expiration and
    // message-id.
    let generators: [(u16, Generator); 7] = [
        (15, |choices| choose_short_string(&CONTENT_TYPES, choices)),
        (13, generate_table),
        (12, |choices| vec![choices.choose(&[2, 1])]),
        (10, generate_name),
        (9, generate_name),
        (8, |choices| choose_short_string(&EXPIRATIONS, choices)),
        (7, generate_name),
    ];
    let presence_mask = choices.read_byte();
    let mut flags = 0_u16;
    let mut values = Vec::new();
    for (index, (flag_bit, generate_value)) in generators.into_iter().enumerate() {
        if presence_mask & (1 << index) != 0 {
            flags |= 1 << flag_bit;
            values.extend(generate_value(choices));
        }
    }
    [flags.to_be_bytes().into(), values].concat()
}
