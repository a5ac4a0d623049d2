//! Encodes AMQP 0-9-1 frames.

use amqpscope::wire::v091::MethodId;

pub const PROTOCOL_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
pub const EMPTY_TABLE: &[u8] = &[0; 4];
/// The reserved `ticket` field, with which most methods of the exchange, queue and basic classes start.
pub const TICKET: &[u8] = &[0; 2];

pub const FRAME_METHOD: u8 = 1;
pub const FRAME_HEADER: u8 = 2;
pub const FRAME_BODY: u8 = 3;
pub const FRAME_HEARTBEAT: u8 = 8;
const FRAME_END: u8 = 0xce;

const BASIC_CLASS_ID: u16 = 60;
/// The payload size of a body frame. With its framing it fits the smallest `frame-max`, 4096 bytes.
const MAX_BODY_FRAME_SIZE: usize = 4000;

pub fn encode_short_string(text: &[u8]) -> Vec<u8> {
    [&[text.len() as u8], text].concat()
}

/// Prefixes `bytes` with their 32-bit length. A field table and an array have the same layout.
pub fn encode_long_string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// Encodes a field table entry whose value is a long string.
pub fn encode_string_entry(name: &[u8], value: &[u8]) -> Vec<u8> {
    [encode_short_string(name), vec![b'S'], encode_long_string(value)].concat()
}

pub fn encode_frame(frame_type: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    [&[frame_type][..], &channel.to_be_bytes(), &encode_long_string(payload), &[FRAME_END]].concat()
}

/// Encodes the class id and the method id of `method`.
pub fn encode_method_id(method: MethodId) -> Vec<u8> {
    <[u16; 2]>::from(method.get_spec().wire_ids).map(u16::to_be_bytes).concat()
}

/// Encodes a method frame from `fields` that are already encoded.
pub fn encode_method(channel: u16, method: MethodId, fields: &[&[u8]]) -> Vec<u8> {
    encode_frame(FRAME_METHOD, channel, &[encode_method_id(method), fields.concat()].concat())
}

/// Encodes a content header frame. `properties` starts with the 16-bit property flags.
pub fn encode_content_header(channel: u16, body_size: u64, properties: &[u8]) -> Vec<u8> {
    let weight = [0; 2];
    let payload = [&BASIC_CLASS_ID.to_be_bytes()[..], &weight, &body_size.to_be_bytes(), properties].concat();
    encode_frame(FRAME_HEADER, channel, &payload)
}

/// Encodes a content header frame and the body frames for `body`.
pub fn encode_content(channel: u16, properties: &[u8], body: &[u8]) -> Vec<u8> {
    let mut frames = encode_content_header(channel, body.len() as u64, properties);
    for chunk in body.chunks(MAX_BODY_FRAME_SIZE) {
        frames.extend(encode_frame(FRAME_BODY, channel, chunk));
    }
    frames
}

/// Encodes the writes from the protocol header to `connection.open-ok`. They alternate, starting with the client.
pub fn encode_connection_handshake(connection_name: &[u8], frame_max: u32, heartbeat_seconds: u16) -> Vec<Vec<u8>> {
    let version = [0, 9];
    let server_properties = encode_long_string(&encode_string_entry(b"product", b"RabbitMQ"));
    let start: [&[u8]; 4] =
        [&version, &server_properties, &encode_long_string(b"PLAIN"), &encode_long_string(b"en_US")];
    let start_ok: [&[u8]; 4] = [
        &encode_long_string(&encode_string_entry(b"connection_name", connection_name)),
        &encode_short_string(b"PLAIN"),
        &encode_long_string(b"\0app\0correct-horse-battery"),
        &encode_short_string(b"en_US"),
    ];
    let channel_max = [0, 0];
    let tune: [&[u8]; 3] = [&channel_max, &frame_max.to_be_bytes(), &heartbeat_seconds.to_be_bytes()];
    let open = encode_method(0, MethodId::ConnectionOpen, &[&encode_short_string(b"/"), &[0, 0]]);
    vec![
        PROTOCOL_HEADER.to_vec(),
        encode_method(0, MethodId::ConnectionStart, &start),
        encode_method(0, MethodId::ConnectionStartOk, &start_ok),
        encode_method(0, MethodId::ConnectionTune, &tune),
        [encode_method(0, MethodId::ConnectionTuneOk, &tune), open].concat(),
        encode_method(0, MethodId::ConnectionOpenOk, &[&[0]]),
    ]
}

/// Encodes the writes of [`encode_connection_handshake`], followed by those that open channel 1.
pub fn encode_handshake(connection_name: &[u8], frame_max: u32, heartbeat_seconds: u16) -> Vec<Vec<u8>> {
    let mut writes = encode_connection_handshake(connection_name, frame_max, heartbeat_seconds);
    writes.push(encode_method(1, MethodId::ChannelOpen, &[&[0]]));
    writes.push(encode_method(1, MethodId::ChannelOpenOk, &[&[0; 4]]));
    writes
}
