//! Resynchronization after a midstream start or a gap, including in a body that itself contains valid frames.

use amqpscope::base::Side::Client;

use super::{v10_messages, v10_types, v091};
use crate::support::capture_builder;
use crate::support::decoder::{RecordingSink, decode_packets};
use crate::support::packet::split_packets;
use crate::support::script::Script;

/// The encoders with which a test runs against one protocol version.
struct ProtocolCase {
    header: &'static [u8],
    /// Encodes a small frame whose `number_field` is the argument.
    encode_numbered_frame: fn(u32) -> Vec<u8>,
    number_field: &'static str,
    /// Encodes all frames of a message whose body is the argument.
    encode_message: fn(&[u8]) -> Vec<u8>,
}

const PROTOCOLS: [ProtocolCase; 2] = [
    ProtocolCase {
        header: capture_builder::v091::PROTOCOL_HEADER,
        encode_numbered_frame: |tag| v091::encode_ack(tag.into()),
        number_field: "delivery_tag",
        encode_message: v091::encode_publish,
    },
    ProtocolCase {
        header: capture_builder::v10::PROTOCOL_HEADER,
        encode_numbered_frame: v10_types::encode_detach,
        number_field: "handle",
        encode_message: |body| {
            v10_messages::encode_delivery(0, 0, &v10_messages::encode_data_message(body), usize::MAX).concat()
        },
    },
];

impl ProtocolCase {
    /// Encodes a message whose body has three runs of valid frames with the number 666. Each run follows the AMQP 0-9-1
    /// frame-end byte, as a real frame does.
    fn encode_message_with_embedded_frames(&self) -> Vec<u8> {
        let embedded_frames = (self.encode_numbered_frame)(666).repeat(3);
        (self.encode_message)(&[&b"\xce"[..], &embedded_frames, b"and some text"].concat().repeat(3))
    }

    /// Returns the number of each numbered frame. It omits 0, which is the handle of the AMQP 1.0 message.
    fn get_frame_numbers(&self, decoded: &RecordingSink) -> Vec<u64> {
        let numbers = decoded.frames.iter().filter_map(|frame| frame.fields[self.number_field].as_u64());
        numbers.filter(|&number| number > 0).collect()
    }
}

#[test]
fn midstream_start_ignores_frames_embedded_in_a_body() {
    for protocol in PROTOCOLS {
        let message = protocol.encode_message_with_embedded_frames();
        for offset in 1..message.len() {
            let decoded = Script::start_midstream()
                .send(Client, &[&message[offset..], &(protocol.encode_numbered_frame)(1)].concat())
                .send(Client, &(protocol.encode_numbered_frame)(2))
                .decode();
            assert_eq!(protocol.get_frame_numbers(&decoded), [1, 2], "{} from offset {offset}", protocol.number_field);
        }
    }
}

#[test]
fn resynchronization_after_a_gap_ignores_frames_embedded_in_a_body() {
    for protocol in PROTOCOLS {
        let message = protocol.encode_message_with_embedded_frames();
        for offset in 1..message.len() {
            let decoded = Script::start_with_header(protocol.header)
                .send(Client, &(protocol.encode_numbered_frame)(1))
                .lose_bytes(Client, offset)
                .send(Client, &[&message[offset..], &(protocol.encode_numbered_frame)(2)].concat())
                .decode();
            assert_eq!(protocol.get_frame_numbers(&decoded), [1, 2], "{} from offset {offset}", protocol.number_field);
            assert_eq!(decoded.anomalies, ["sync lost", "gap"]);
        }
    }
}

#[test]
fn midstream_flow_on_a_nonstandard_port_infers_sides_from_methods() {
    let mut script = Script::start_midstream();
    script.send(Client, &v091::encode_publish(b"one")[5..]).send(Client, &v091::encode_publish(b"two"));
    for packet in &mut script.packets {
        // The lower port suggests that the sender is the server.
        packet.segment.source.port = 2000;
        packet.segment.destination.port = 50_000;
    }
    let decoded = script.decode();
    assert_eq!(decoded.get_frame_names(), ["header", "body", "basic.publish", "header", "body"]);
    assert_eq!(decoded.frames[2].sender, Client);
}

#[test]
fn gap_inside_a_body_of_known_size_preserves_synchronization() {
    let stream = [v091::encode_publish(&[7; 3000]), v091::encode_ack(1)].concat();
    let mut script = Script::start_with_header(capture_builder::v091::PROTOCOL_HEADER);
    let decoded = script.send(Client, &stream[..1000]).lose_bytes(Client, 500).send(Client, &stream[1500..]).decode();
    assert_eq!(decoded.anomalies, ["gap"]);
    assert_eq!(decoded.get_frame_names()[3..], ["body", "basic.ack"]);
    let body = decoded.frames[3].body.as_ref().unwrap();
    assert_eq!(body.size, 3000);
    assert_eq!(body.missing_length, 500);
}

#[test]
fn non_amqp_traffic_on_a_nonstandard_port_is_ignored() {
    // A multiplicative hash of the squared offset gives reproducible pseudo-random bytes.
    let hash_offset = |offset: u32| (offset.wrapping_mul(offset).wrapping_mul(2_654_435_761) >> 24) as u8;
    let random_bytes: Vec<u8> = (0..200_000).map(hash_offset).collect();
    let mut packets = split_packets(&Script::start_midstream().send(Client, &random_bytes).packets, 1400);
    for packet in &mut packets {
        packet.segment.destination.port = 8080;
    }
    assert_eq!(decode_packets(&packets), RecordingSink::default());
}
