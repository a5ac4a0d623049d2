//! The AMQP 1.0 type system, performatives and framing, checked against the independent encoder of fe2o3-amqp.

use amqpscope::base::Side::{Broker, Client};
use fe2o3_amqp_types::definitions::{AmqpError, Error, ReceiverSettleMode, Role, SenderSettleMode};
use fe2o3_amqp_types::messaging::{Accepted, DeliveryState, Modified, Outcome, Rejected, Source, Target};
use fe2o3_amqp_types::performatives::{Attach, Begin, Close, Detach, Disposition, End, Flow, Open, Transfer};
use fe2o3_amqp_types::sasl::{SaslChallenge, SaslCode, SaslInit, SaslMechanisms, SaslOutcome, SaslResponse};
use fe2o3_amqp_types::transaction::TransactionalState;
use proptest::prelude::*;
use serde::Serialize;
use serde_amqp::Value;
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;
use serde_amqp::primitives::{Array, Binary, OrderedMap, Symbol};
use serde_json::{Value as Json, json};

use crate::support::build_proptest_config;
use crate::support::capture_builder::v10::{
    NULL, PROTOCOL_HEADER, encode_composite, encode_frame, encode_list, encode_map,
};
use crate::support::decoder::RecordingSink;
use crate::support::script::Script;

const SASL_HEADER: &[u8] = b"AMQP\x03\x01\0\0";

pub fn encode_value(value: &impl Serialize) -> Vec<u8> {
    serde_amqp::to_vec(value).unwrap()
}

/// Encodes a frame on channel 0 whose body is `performative`.
pub fn encode_performative(performative: &impl Serialize) -> Vec<u8> {
    encode_frame(0, &encode_value(performative))
}

fn encode_sasl_frame(body: &impl Serialize) -> Vec<u8> {
    const FRAME_TYPE_OFFSET: usize = 5;
    let mut frame = encode_performative(body);
    frame[FRAME_TYPE_OFFSET] = 1;
    frame
}

pub fn encode_detach(handle: u32) -> Vec<u8> {
    encode_performative(&Detach { handle: handle.into(), closed: true, error: None })
}

pub fn build_transfer(handle: u32, delivery_id: Option<u32>, more: bool) -> Transfer {
    Transfer {
        handle: handle.into(),
        delivery_id,
        delivery_tag: None,
        message_format: None,
        settled: None,
        more,
        rcv_settle_mode: None,
        state: None,
        resume: false,
        aborted: false,
        batchable: false,
    }
}

/// Builds the `attach` of a sender whose target is `address`.
pub fn build_attach(handle: u32, address: &str) -> Attach {
    Attach {
        name: "link".into(),
        handle: handle.into(),
        role: Role::Sender,
        snd_settle_mode: SenderSettleMode::Settled,
        rcv_settle_mode: ReceiverSettleMode::Second,
        source: None,
        target: Some(Box::new(Target::builder().address(address).build().into())),
        unsettled: None,
        incomplete_unsettled: false,
        initial_delivery_count: None,
        max_message_size: None,
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

fn build_open(max_frame_size: u32) -> Open {
    Open {
        container_id: "shop".into(),
        hostname: None,
        max_frame_size: max_frame_size.into(),
        channel_max: u16::MAX.into(),
        idle_time_out: None,
        outgoing_locales: None,
        incoming_locales: None,
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

/// Decodes `bytes` from the client. They follow the protocol header, which is therefore frame 0 of the result.
pub fn decode_bytes(bytes: &[u8]) -> RecordingSink {
    Script::start_with_header(PROTOCOL_HEADER).send(Client, bytes).decode()
}

/// Builds the symbol array `[name, "other"]`.
fn build_symbols(name: &str) -> Option<Array<Symbol>> {
    Some(vec![Symbol::from(name), Symbol::from("other")].into())
}

/// Encodes an `open` frame whose only property, `x`, is the encoded `value`.
fn encode_open_with_property(value: &[u8]) -> Vec<u8> {
    let properties = encode_map(&[&encode_value(&Symbol::from("x")), value]);
    // `properties` is the tenth field.
    let mut fields = vec![NULL; 9];
    fields.push(&properties);
    encode_frame(0, &encode_composite("open", &fields))
}

/// Returns the JSON to which amqpscope decodes the encoded `value`.
fn decode_value(value: &[u8]) -> Json {
    decode_bytes(&encode_open_with_property(value)).frames[1].fields["properties"]["x"].clone()
}

/// Generates a value of any type and its expected JSON.
fn generate_value() -> impl Strategy<Value = (Value, Json)> {
    fn generate_scalar_or_array<T: Arbitrary + Copy + Serialize + 'static>(
        constructor: fn(T) -> Value,
    ) -> BoxedStrategy<(Value, Json)> {
        prop_oneof![
            any::<T>().prop_map(move |value| (constructor(value), json!(value))),
            prop::collection::vec(any::<T>(), 0..70).prop_map(move |items| {
                (Value::Array(items.iter().copied().map(constructor).collect::<Vec<_>>().into()), json!(items))
            }),
        ]
        .boxed()
    }
    let leaf = prop_oneof![
        Just((Value::Null, Json::Null)),
        generate_scalar_or_array(Value::Bool),
        generate_scalar_or_array(Value::Ubyte),
        generate_scalar_or_array(Value::Ushort),
        generate_scalar_or_array(Value::Uint),
        generate_scalar_or_array(Value::Ulong),
        generate_scalar_or_array(Value::Byte),
        generate_scalar_or_array(Value::Short),
        generate_scalar_or_array(Value::Int),
        generate_scalar_or_array(Value::Long),
        generate_scalar_or_array(Value::Char),
        generate_scalar_or_array(|number: f32| Value::Float(number.into())),
        generate_scalar_or_array(|number: f64| Value::Double(number.into())),
        generate_scalar_or_array(|millis: i64| Value::Timestamp(millis.into())),
        // Values that fit one byte have separate format codes.
        generate_scalar_or_array(|number: u8| Value::Uint(number.into())),
        generate_scalar_or_array(|number: u8| Value::Ulong(number.into())),
        generate_scalar_or_array(|number: i8| Value::Int(number.into())),
        generate_scalar_or_array(|number: i8| Value::Long(number.into())),
        "[a-zé ]{0,300}".prop_map(|text| (Value::String(text.clone()), json!(text))),
        "[a-z]{0,300}".prop_map(|text| (Value::Symbol(text.as_str().into()), json!(text))),
        Just((Value::Binary(Binary::from([0xff, 0xce])), json!({"base64": "/84="}))),
        Just((Value::Uuid([0x1f; 16].into()), json!("1f1f1f1f-1f1f-1f1f-1f1f-1f1f1f1f1f1f"))),
    ];
    leaf.prop_recursive(4, 30, 5, |inner| {
        let described = |descriptor, value| Value::Described(Box::new(Described { descriptor, value }));
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(|items| {
                let (values, json) = items.into_iter().unzip();
                (Value::List(values), Json::Array(json))
            }),
            prop::collection::btree_map("[k-z]{0,2}", inner.clone(), 0..5).prop_map(|entries| {
                let map: OrderedMap<_, _> =
                    entries.iter().map(|(name, (value, _))| (Value::String(name.clone()), value.clone())).collect();
                (Value::Map(map), Json::Object(entries.into_iter().map(|(name, (_, json))| (name, json)).collect()))
            }),
            inner.clone().prop_map(|(value, json)| (
                Value::Map([(Value::Ulong(7), value)].into_iter().collect()),
                json!([[7, json]])
            )),
            inner.clone().prop_map(move |(value, json)| (
                described(Descriptor::Name("a:b".into()), value),
                json!({"a:b": json})
            )),
            inner.prop_map(move |(value, json)| (
                described(Descriptor::Code(999), value),
                json!({"descriptor": 999, "value": json})
            )),
        ]
    })
}

/// Recursively removes the fields that are `false`, because an encoder may write or omit this default.
fn remove_defaults(json: &Json) -> Json {
    let Json::Object(fields) = json else { return json.clone() };
    let remaining = fields.iter().filter(|(_, value)| **value != json!(false));
    Json::Object(remaining.map(|(name, value)| (name.clone(), remove_defaults(value))).collect())
}

/// Returns the frame and the expected JSON of each performative, with field values taken from the arguments.
fn build_performative_cases(numbers: [u32; 8], flags: [bool; 5], channel: u16) -> Vec<(Vec<u8>, Json)> {
    let build_error = || Some(Error::new(AmqpError::NotFound, Some("no such queue".into()), None));
    let error_json = json!({"condition": "amqp:not-found", "description": "no such queue"});
    let rejected = json!({"rejected": {"error": error_json}});
    let modified =
        Modified { delivery_failed: Some(flags[3]), undeliverable_here: Some(flags[4]), message_annotations: None };
    let in_transaction =
        TransactionalState { txn_id: Binary::from(*b"t1"), outcome: Some(Outcome::Accepted(Accepted {})) };
    let source = Source::builder()
        .address("in")
        .timeout(numbers[3])
        .dynamic(flags[1])
        .default_outcome(Outcome::Rejected(Rejected { error: build_error() }));
    vec![
        (
            encode_performative(&Open {
                hostname: Some("vhost:a".into()),
                channel_max: channel.into(),
                idle_time_out: Some(numbers[1]),
                outgoing_locales: build_symbols("da"),
                incoming_locales: build_symbols("fi"),
                offered_capabilities: build_symbols("offered"),
                desired_capabilities: build_symbols("desired"),
                ..build_open(numbers[0])
            }),
            json!({"open": {
                "container_id": "shop", "hostname": "vhost:a", "max_frame_size": numbers[0], "channel_max": channel,
                "idle_time_out": numbers[1], "outgoing_locales": ["da", "other"], "incoming_locales": ["fi", "other"],
                "offered_capabilities": ["offered", "other"], "desired_capabilities": ["desired", "other"],
            }}),
        ),
        (
            encode_performative(&Begin {
                remote_channel: Some(channel),
                next_outgoing_id: numbers[0],
                incoming_window: numbers[1],
                outgoing_window: numbers[2],
                handle_max: numbers[3].into(),
                offered_capabilities: None,
                desired_capabilities: build_symbols("d"),
                properties: None,
            }),
            json!({"begin": {
                "remote_channel": channel, "next_outgoing_id": numbers[0], "incoming_window": numbers[1],
                "outgoing_window": numbers[2], "handle_max": numbers[3], "desired_capabilities": ["d", "other"],
            }}),
        ),
        (
            encode_performative(&Attach {
                source: Some(Box::new(source.build())),
                incomplete_unsettled: flags[0],
                initial_delivery_count: Some(numbers[1]),
                max_message_size: Some(numbers[2].into()),
                offered_capabilities: build_symbols("o"),
                ..build_attach(numbers[0], "out")
            }),
            json!({"attach": {
                "name": "link", "handle": numbers[0], "role": "sender", "snd_settle_mode": 1, "rcv_settle_mode": 1,
                "source": {"address": "in", "timeout": numbers[3], "dynamic": flags[1], "default_outcome": rejected},
                "target": {"address": "out"}, "incomplete_unsettled": flags[0], "initial_delivery_count": numbers[1],
                "max_message_size": numbers[2], "offered_capabilities": ["o", "other"],
            }}),
        ),
        (
            encode_performative(&Flow {
                next_incoming_id: Some(numbers[0]),
                incoming_window: numbers[1],
                next_outgoing_id: numbers[2],
                outgoing_window: numbers[3],
                handle: Some(numbers[4].into()),
                delivery_count: Some(numbers[5]),
                link_credit: Some(numbers[6]),
                available: Some(numbers[7]),
                drain: flags[0],
                echo: flags[1],
                properties: None,
            }),
            json!({"flow": {
                "next_incoming_id": numbers[0], "incoming_window": numbers[1], "next_outgoing_id": numbers[2],
                "outgoing_window": numbers[3], "handle": numbers[4], "delivery_count": numbers[5],
                "link_credit": numbers[6], "available": numbers[7], "drain": flags[0], "echo": flags[1],
            }}),
        ),
        (
            encode_performative(&Transfer {
                delivery_tag: Some(Binary::from(*b"tag")),
                message_format: Some(numbers[2]),
                settled: Some(flags[1]),
                state: Some(DeliveryState::TransactionalState(in_transaction)),
                resume: flags[2],
                aborted: flags[3],
                batchable: flags[4],
                ..build_transfer(numbers[0], Some(numbers[1]), flags[0])
            }),
            json!({"transfer": {
                "handle": numbers[0], "delivery_id": numbers[1], "delivery_tag": "tag", "message_format": numbers[2],
                "settled": flags[1], "more": flags[0],
                "state": {"transactional-state": {"txn_id": "t1", "outcome": {"accepted": {}}}}, "resume": flags[2],
                "aborted": flags[3], "batchable": flags[4],
            }}),
        ),
        (
            encode_performative(&Disposition {
                role: Role::Receiver,
                first: numbers[0],
                last: Some(numbers[1]),
                settled: flags[0],
                state: Some(DeliveryState::Modified(modified)),
                batchable: flags[1],
            }),
            json!({"disposition": {
                "role": "receiver", "first": numbers[0], "last": numbers[1], "settled": flags[0], "batchable": flags[1],
                "state": {"modified": {"delivery_failed": flags[3], "undeliverable_here": flags[4]}},
            }}),
        ),
        (
            encode_performative(&Detach { handle: numbers[0].into(), closed: flags[0], error: build_error() }),
            json!({"detach": {"handle": numbers[0], "closed": flags[0], "error": error_json}}),
        ),
        (encode_performative(&End { error: build_error() }), json!({"end": {"error": error_json}})),
        (encode_performative(&Close { error: None }), json!({"close": {}})),
    ]
}

proptest! {
    #![proptest_config(build_proptest_config(256))]

    #[test]
    fn values_round_trip((value, expected) in generate_value()) {
        prop_assert_eq!(decode_value(&encode_value(&value)), expected);
    }

    #[test]
    fn performatives_round_trip(
        numbers in prop::array::uniform8(512..u32::MAX),
        flags: [bool; 5],
        channel in 0..u16::MAX,
    ) {
        for (bytes, expected) in build_performative_cases(numbers, flags, channel) {
            let frame = &decode_bytes(&bytes).frames[1];
            prop_assert_eq!(remove_defaults(&json!({frame.name: frame.fields})), remove_defaults(&expected));
        }
    }
}

#[test]
fn alternative_encodings_are_decoded() {
    let cases: [(&[u8], Json); 8] = [
        // A boolean with a value byte.
        (b"\x56\x01", json!(true)),
        // Arrays of zero-width, described and array elements.
        (b"\xe0\x02\x03\x41", json!([true, true, true])),
        (b"\xe0\x07\x02\x00\x53\x09\x50\x01\x02", json!([1, 2])),
        (b"\xe0\x0a\x02\xe0\x03\x01\x50\x07\x03\x01\x50\x08", json!([[7], [8]])),
        // A symbolic descriptor.
        (b"\x00\xa3\x12amqp:released:list\x45", json!({"released": {}})),
        // Both layouts of `decimal32`, and a `decimal64`.
        (b"\x74\xb1\x80\x04\xd2", json!(-12.34)),
        (b"\x74\x6c\xb8\x96\x7f", json!(9_999_999.0)),
        (b"\x84\x31\xc0\0\0\0\0\0\x01", json!(1.0)),
    ];
    for (bytes, expected) in cases {
        assert_eq!(decode_value(bytes), expected, "{}", bytes.escape_ascii());
    }
}

#[test]
fn sasl_data_is_redacted_and_a_second_protocol_header_follows() {
    let secret = Binary::from(*b"\0app\0hunter2");
    let mechanisms = SaslMechanisms { sasl_server_mechanisms: build_symbols("PLAIN").unwrap() };
    let init = SaslInit { mechanism: "PLAIN".into(), initial_response: Some(secret.clone()), hostname: None };
    let heartbeat = encode_frame(0, &[]);
    let mut script = Script::start_with_header(SASL_HEADER);
    script
        .send(Broker, &[SASL_HEADER, &encode_sasl_frame(&mechanisms)].concat())
        .send(Client, &encode_sasl_frame(&init))
        .send(Broker, &encode_sasl_frame(&SaslChallenge { challenge: secret.clone() }))
        .send(Client, &encode_sasl_frame(&SaslResponse { response: secret.clone() }))
        .send(Broker, &encode_sasl_frame(&SaslOutcome { code: SaslCode::Ok, additional_data: Some(secret) }))
        .send(Client, &[PROTOCOL_HEADER, &encode_performative(&build_open(4096)), &heartbeat].concat());

    let decoded = script.decode();
    let sasl_frames = ["sasl-mechanisms", "sasl-init", "sasl-challenge", "sasl-response", "sasl-outcome"];
    assert_eq!(
        decoded.get_frame_names(),
        [&["protocol-header"; 2][..], &sasl_frames, &["protocol-header", "open", "heartbeat"]].concat()
    );
    assert!(!format!("{decoded:?}").contains("hunter2"));
    assert_eq!(script.decode_with_segment_size(1), decoded);
}

#[test]
fn frame_size_is_checked_against_the_receivers_maximum() {
    let long_text = "x".repeat(600);
    let mut script = Script::start_with_header(PROTOCOL_HEADER);
    script.send(Client, &encode_performative(&build_open(512)));
    script.send(Broker, &[PROTOCOL_HEADER, &encode_performative(&build_open(4096))].concat());
    script.send(Client, &encode_performative(&build_attach(0, &long_text)));
    assert_eq!(script.decode().anomalies, [""; 0]);

    let large_frame = encode_open_with_property(&encode_value(&long_text));
    let expected = format!("Oversized(HeaderFields {{ type_code: 0, channel: 0, size: {} }})", large_frame.len());
    assert_eq!(script.send(Broker, &large_frame).decode().anomalies, [expected]);
}

#[test]
fn extended_header_is_skipped() {
    let mut script = Script::start_with_header(PROTOCOL_HEADER);
    // With a data offset of 3 words, four bytes lie between the frame header and the `end` performative.
    script.send(Client, b"\0\0\0\x10\x03\0\0\x07....\0\x53\x17\x45");
    for decoded in [script.decode(), script.decode_with_segment_size(1)] {
        assert_eq!(decoded.frames[1].name, "end");
        assert_eq!(decoded.frames[1].channel, 7);
    }
}

#[test]
fn malformed_frame_is_reported_and_the_next_frame_is_decoded() {
    let nested = (0..1000).fold(NULL.to_vec(), |inner, _| encode_list(&[&inner]));
    let cases = [
        (encode_frame(0, b"\0\x53\x16\xc0\x02\x01\x40"), "detach: its `handle` is missing or of the wrong type"),
        (encode_frame(0, b"\0\x53\x16\xc0\x09\x01\x43"), "detach: it claims more bytes than there are"),
        (encode_frame(0, b"\0\x53\x19\x45"), "method: it has a descriptor that does not belong there"),
        (encode_open_with_property(&nested), "Limit(NestingDepth)"),
        (encode_open_with_property(&[&[0][..], &nested, NULL].concat()), "Limit(NestingDepth)"),
        (encode_open_with_property(b"\xf0\0\0\0\x05\xff\xff\xff\xff\x40"), "Limit(NestingDepth)"),
        (b"\0\0\0\x08\x01\0\0\0".to_vec(), "InvalidDataOffset(HeaderFields { type_code: 0, channel: 0, size: 8 })"),
        (b"\0\0\0\x08\x02\x09\0\0".to_vec(), "UnknownType(HeaderFields { type_code: 9, channel: 0, size: 8 })"),
        (b"\xff\xff\xff\xff\x02\0\0\0".to_vec(), "Limit(FrameSize)"),
    ];
    for (bytes, expected) in cases {
        let decoded = decode_bytes(&[bytes, encode_detach(5)].concat());
        assert_eq!(decoded.anomalies, [expected, "sync lost"]);
        assert_eq!(decoded.frames.last().unwrap().fields["handle"], 5, "{expected}");
    }
}
