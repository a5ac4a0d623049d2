//! Reassembly of AMQP 1.0 messages from `transfer` frames and TCP segments of any size.

use amqpscope::base::Limit;
use amqpscope::base::Side::Client;
use amqpscope::wire::Body;
use amqpscope::wire::v10::BodyKind;
use fe2o3_amqp_types::messaging::message::__private::Serializable;
use fe2o3_amqp_types::messaging::{ApplicationProperties, Footer, Header, Message, MessageAnnotations, Properties};
use fe2o3_amqp_types::performatives::Transfer;
use proptest::prelude::*;
use serde_amqp::primitives::Binary;
use serde_json::json;

use super::v10_types::{build_attach, build_transfer, decode_bytes, encode_detach, encode_performative, encode_value};
use crate::support::build_proptest_config;
use crate::support::capture_builder::v10::{PROTOCOL_HEADER, encode_frame};
use crate::support::decoder::{RecordedBody, RecordingSink};
use crate::support::script::Script;

/// Encodes a message whose only section is a `data` section with `body`.
pub fn encode_data_message(body: &[u8]) -> Vec<u8> {
    encode_value(&Serializable(Message::builder().data(Binary::from(body)).build()))
}

/// Encodes the `transfer` frames of one delivery, each with at most `chunk_size` bytes of `message`.
pub fn encode_delivery(handle: u32, delivery_id: u32, message: &[u8], chunk_size: usize) -> Vec<Vec<u8>> {
    let frame_count = message.len().div_ceil(chunk_size);
    let mut frames = Vec::new();
    for (index, chunk) in message.chunks(chunk_size).enumerate() {
        let transfer = build_transfer(handle, (index == 0).then_some(delivery_id), index + 1 < frame_count);
        frames.push(encode_frame(0, &[&encode_value(&transfer), chunk].concat()));
    }
    frames
}

fn decode_frames(frames: &[Vec<u8>]) -> RecordingSink {
    decode_bytes(&frames.concat())
}

proptest! {
    #![proptest_config(build_proptest_config(128))]

    #[test]
    fn message_is_independent_of_frame_and_segment_size(
        data_sections in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..700), 1..4),
        chunk_size in prop_oneof![1..20_usize, 20..3000_usize],
        segment_size in prop_oneof![1..20_usize, 20..3000_usize],
    ) {
        let properties =
            Properties::builder().message_id(7_u64).to("/queues/a").subject("s").reply_to("r").group_sequence(3);
        let application_properties =
            ApplicationProperties::builder().insert("tenant", "t").insert("api-key", "hunter2");
        let message = Message::builder()
            .header(Header::builder().durable(true).priority(9).ttl(Some(60)).delivery_count(2).build())
            .message_annotations(MessageAnnotations::builder().insert("x-opt-a", 1).build())
            .properties(properties.build())
            .application_properties(application_properties.build())
            .data_batch(data_sections.iter().map(|section| Binary::from(&section[..])).collect::<Vec<_>>())
            .footer(Footer::builder().insert("x-sum", 5).build())
            .build();
        let mut script = Script::start_with_header(PROTOCOL_HEADER);
        script.send(Client, &encode_delivery(3, 40, &encode_value(&Serializable(message)), chunk_size).concat());

        let decoded = script.decode_with_segment_size(segment_size);
        prop_assert_eq!(decoded.messages.len(), 1);
        let message = &decoded.messages[0];
        prop_assert_eq!(message.handle, 3);
        prop_assert_eq!(message.delivery_id, Some(40));
        prop_assert_eq!(message.kind, BodyKind::Data);
        prop_assert!(message.is_complete);
        prop_assert_eq!(&message.body, &RecordedBody::from_body(Body::from_bytes(&data_sections.concat())));
        prop_assert_eq!(&message.sections, &json!({
            "header": {"durable": true, "priority": 9, "ttl": 60, "delivery_count": 2},
            "message-annotations": {"x-opt-a": 1},
            "properties": {"message_id": 7, "to": "/queues/a", "subject": "s", "reply_to": "r", "group_sequence": 3},
            "application-properties": {"tenant": "t", "api-key": "[hidden]"},
            "footer": {"x-sum": 5},
        }));
    }
}

#[test]
fn value_and_sequence_bodies_preserve_their_encoding() {
    let value = encode_value(&Serializable(Message::builder().value("hello").build()));
    let sequence = encode_value(&Serializable(Message::builder().sequence(vec![1, 2]).build()));
    for (bytes, expected_kind, expected_value) in
        [(value, BodyKind::Value, json!("hello")), (sequence, BodyKind::Sequence, json!([1, 2]))]
    {
        let message = &decode_frames(&encode_delivery(0, 0, &bytes, 4)).messages[0];
        assert_eq!(message.kind, expected_kind);
        assert_eq!(message.body.prefix, bytes);
        assert_eq!(message.value, expected_value);
    }
}

#[test]
fn interleaved_transfers_of_two_links_are_reassembled() {
    let first_link = encode_delivery(1, 1, &encode_data_message(&[1; 50]), 20);
    let second_link = encode_delivery(2, 2, &encode_data_message(&[2; 50]), 20);
    let frames: Vec<_> = first_link.into_iter().zip(second_link).flat_map(|(first, second)| [first, second]).collect();
    let decoded = decode_frames(&frames);
    let bodies: Vec<_> = decoded.messages.iter().map(|message| (message.handle, &message.body.prefix[..])).collect();
    assert_eq!(bodies, [(1, &[1; 50][..]), (2, &[2; 50])]);
}

#[test]
fn aborted_or_detached_delivery_is_discarded() {
    let first_transfer = encode_delivery(0, 0, &encode_data_message(&[1; 50]), 20).remove(0);
    let abort = encode_performative(&Transfer { aborted: true, ..build_transfer(0, None, false) });
    for terminator in [abort, encode_detach(0)] {
        let next_delivery = encode_delivery(0, 0, &encode_data_message(b"next"), 100).concat();
        let decoded = decode_frames(&[first_transfer.clone(), terminator, next_delivery]);
        assert_eq!(decoded.messages.iter().map(|message| &message.body.prefix).collect::<Vec<_>>(), [b"next"]);
    }
}

#[test]
fn gap_inside_a_body_loses_only_its_own_bytes() {
    let stream = encode_delivery(0, 0, &encode_data_message(&[7; 3000]), 9000).concat();
    let mut script = Script::start_with_header(PROTOCOL_HEADER);
    let decoded = script.send(Client, &stream[..1000]).lose_bytes(Client, 500).send(Client, &stream[1500..]).decode();
    assert_eq!(decoded.anomalies, ["gap"]);
    let complete_body = RecordedBody::from_body(Body::from_bytes(&[7; 3000]));
    assert_eq!(decoded.messages[0].body, RecordedBody { missing_length: 500, ..complete_body });
}

#[test]
fn tokens_are_redacted_by_link_address_or_properties() {
    let build_token = || Message::builder().value("hunter2");
    let token_address = Properties::builder().to("/auth/tokens").subject("PUT").build();
    let token_operation = ApplicationProperties::builder().insert("operation", "put-token").build();
    for (link_address, message) in [
        ("$cbs", build_token()),
        ("/management", build_token().properties(token_address)),
        ("", build_token().application_properties(token_operation)),
    ] {
        let delivery = encode_delivery(0, 0, &encode_value(&Serializable(message.build())), 9).concat();
        let decoded = decode_frames(&[encode_performative(&build_attach(0, link_address)), delivery]);
        assert!(decoded.messages[0].is_secret, "{link_address}");
        assert_eq!(decoded.messages[0].body, RecordedBody { size: 12, ..RecordedBody::default() });
    }

    // A link that reuses the handle of a token link is not redacted.
    let decoded = decode_frames(&[
        encode_performative(&build_attach(0, "$cbs")),
        encode_detach(0),
        encode_performative(&build_attach(0, "orders")),
        encode_delivery(0, 0, &encode_data_message(b"a"), 99).concat(),
    ]);
    assert_eq!(decoded.messages[0].body.prefix, b"a");
}

/// Without the first frame, the decoder cannot know whether the body is a token.
#[test]
fn message_without_its_first_transfer_has_no_body() {
    let frames = encode_delivery(0, 0, &encode_data_message(b"the rest of a token, perhaps"), 10);
    let decoded = Script::start_midstream().send(Client, &frames[1..].concat()).decode();
    assert_eq!(decoded.messages.len(), 1);
    let message = &decoded.messages[0];
    assert!(!message.is_complete);
    assert_eq!(message.delivery_id, None);
    assert_eq!(message.body, RecordedBody::default());
}

#[test]
fn incomplete_deliveries_are_limited() {
    let handles = 0..=Limit::Transfers.get_value() as u32;
    let frames: Vec<_> =
        handles.map(|handle| encode_performative(&build_transfer(handle, Some(handle), true))).collect();
    assert_eq!(decode_frames(&frames).anomalies, ["Limit(Transfers)"]);
}
