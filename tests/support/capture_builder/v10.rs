//! Encodes AMQP 1.0 values and frames. Each type uses its widest encoding.

use amqpscope::wire::v10::COMPOSITES;

pub const PROTOCOL_HEADER: &[u8] = b"AMQP\0\x01\0\0";
pub const NULL: &[u8] = &[0x40];

/// The descriptor codes of the message sections that are not composite types.
pub mod section {
    pub const APPLICATION_PROPERTIES: u8 = 0x74;
    pub const DATA: u8 = 0x75;
    pub const AMQP_VALUE: u8 = 0x77;
}

const LIST32: u8 = 0xd0;
const MAP32: u8 = 0xd1;
const FRAME_HEADER_SIZE: u32 = 8;

pub fn encode_boolean(value: bool) -> Vec<u8> {
    vec![0x56, value.into()]
}

fn encode_ushort(value: u16) -> Vec<u8> {
    [&[0x60][..], &value.to_be_bytes()].concat()
}

pub fn encode_uint(value: u32) -> Vec<u8> {
    [&[0x70][..], &value.to_be_bytes()].concat()
}

pub fn encode_binary(bytes: &[u8]) -> Vec<u8> {
    encode_variable(0xb0, bytes)
}

pub fn encode_string(text: &[u8]) -> Vec<u8> {
    encode_variable(0xb1, text)
}

/// Encodes `format_code`, the 32-bit size of `bytes`, and `bytes`.
pub fn encode_variable(format_code: u8, bytes: &[u8]) -> Vec<u8> {
    [&[format_code][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn encode_compound(format_code: u8, items: &[&[u8]]) -> Vec<u8> {
    encode_variable(format_code, &[&(items.len() as u32).to_be_bytes()[..], &items.concat()].concat())
}

pub fn encode_list(items: &[&[u8]]) -> Vec<u8> {
    encode_compound(LIST32, items)
}

/// Encodes a map from `items`, in which encoded keys and values alternate.
pub fn encode_map(items: &[&[u8]]) -> Vec<u8> {
    encode_compound(MAP32, items)
}

/// Encodes a described value whose descriptor is the `smallulong` `descriptor_code`.
pub fn encode_described(descriptor_code: u8, value: &[u8]) -> Vec<u8> {
    [&[0, 0x53, descriptor_code], value].concat()
}

/// Encodes the composite type that the specification calls `name`, from `fields` that are already encoded.
pub fn encode_composite(name: &str, fields: &[&[u8]]) -> Vec<u8> {
    let spec = COMPOSITES.iter().find(|spec| spec.name == name).expect("`name` must be a composite type");
    encode_described(spec.code, &encode_list(fields))
}

/// Encodes a frame of type 0 (AMQP) with a data offset of 2 words, that is, without an extended header.
pub fn encode_frame(channel: u16, body: &[u8]) -> Vec<u8> {
    [&(FRAME_HEADER_SIZE + body.len() as u32).to_be_bytes()[..], &[2, 0], &channel.to_be_bytes(), body].concat()
}

/// Encodes a `begin` frame. In a response, `remote_channel` is the channel of the peer's `begin`.
pub fn encode_begin(channel: u16, remote_channel: Option<u16>) -> Vec<u8> {
    let remote_channel = remote_channel.map_or(NULL.into(), encode_ushort);
    let next_outgoing_id = encode_uint(0);
    let window = encode_uint(1 << 30);
    encode_frame(channel, &encode_composite("begin", &[&remote_channel, &next_outgoing_id, &window, &window]))
}

/// Encodes an `attach` frame whose source and target both have `address`.
pub fn encode_attach(channel: u16, handle: u32, is_receiver: bool, address: &[u8]) -> Vec<u8> {
    let name = encode_string(format!("link-{handle}").as_bytes());
    let source = encode_composite("source", &[&encode_string(address)]);
    let target = encode_composite("target", &[&encode_string(address)]);
    let fields: [&[u8]; 7] = [&name, &encode_uint(handle), &encode_boolean(is_receiver), NULL, NULL, &source, &target];
    encode_frame(channel, &encode_composite("attach", &fields))
}

/// Encodes the writes that open a connection and begin a session on channel 1. They alternate, starting with the
/// client.
pub fn encode_handshake(container_id: &[u8], idle_timeout_ms: u32) -> Vec<Vec<u8>> {
    let encode_open = |container_id| {
        let fields: [&[u8]; 5] = [&encode_string(container_id), NULL, NULL, NULL, &encode_uint(idle_timeout_ms)];
        [PROTOCOL_HEADER, &encode_frame(0, &encode_composite("open", &fields))].concat()
    };
    vec![encode_open(container_id), encode_open(b"broker"), encode_begin(1, None), encode_begin(1, Some(1))]
}
