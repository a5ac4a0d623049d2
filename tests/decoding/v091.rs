//! The AMQP 0-9-1 decoder, checked against the independent encoder of the amq-protocol crate.

use std::collections::BTreeMap;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame, WriteContext, gen_frame};
use amq_protocol::protocol::{AMQPClass, BasicProperties, basic, parse_class};
use amq_protocol::types::{AMQPValue, DecimalValue, FieldTable};
use amqpscope::base::Side::Client;
use amqpscope::wire::v091::METHODS;
use proptest::prelude::*;
use serde_json::{Value as Json, json};

use crate::support::build_proptest_config;
use crate::support::capture_builder::v091::{PROTOCOL_HEADER, encode_content_header};
use crate::support::decoder::RecordingSink;
use crate::support::script::Script;

const CONNECTION_CLASS_ID: u16 = 10;
const BASIC_CLASS_ID: u16 = 60;

/// The methods of AMQP 0-8, AMQP 0-9 and broker extensions that amq-protocol does not implement.
const NOT_IN_ENCODER: [&str; 7] = [
    "connection.redirect",
    "channel.alert",
    "exchange.bound",
    "exchange.bound-ok",
    "basic.credit",
    "basic.credit-ok",
    "basic.credit-drained",
];
/// The fields that amq-protocol omits from its method structs.
const RESERVED_FIELDS: [&str; 8] =
    ["ticket", "prefetch_size", "capabilities", "insist", "known_hosts", "out_of_band", "channel_id", "cluster_id"];

/// Returns `None` if amq-protocol rejects a value, such as a name that contains NUL.
fn try_encode_frame(frame: &AMQPFrame) -> Option<Vec<u8>> {
    let (bytes, _position) = gen_frame(frame)(WriteContext::from(Vec::new())).ok()?.into_inner();
    Some(bytes)
}

fn encode_frame(frame: &AMQPFrame) -> Vec<u8> {
    try_encode_frame(frame).unwrap()
}

pub fn encode_ack(delivery_tag: u64) -> Vec<u8> {
    let ack = basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: false });
    encode_frame(&AMQPFrame::Method(1, AMQPClass::Basic(ack)))
}

/// Encodes a `basic.publish`, a content header and one body frame.
pub fn encode_publish(body: &[u8]) -> Vec<u8> {
    let method = AMQPClass::Basic(basic::AMQPMethod::Publish(basic::Publish::default()));
    [
        encode_frame(&AMQPFrame::Method(1, method)),
        encode_header(body.len() as u64, BasicProperties::default()),
        encode_frame(&AMQPFrame::Body(1, body.to_vec())),
    ]
    .concat()
}

fn encode_header(body_size: u64, properties: BasicProperties) -> Vec<u8> {
    encode_frame(&AMQPFrame::Header(1, AMQPContentHeader { class_id: BASIC_CLASS_ID, body_size, properties }))
}

/// Decodes `bytes` from the client. They follow the protocol header, which is therefore frame 0 of the result.
fn decode_bytes(bytes: &[u8]) -> RecordingSink {
    Script::start_with_header(PROTOCOL_HEADER).send(Client, bytes).decode()
}

/// Encodes `properties` in a content header, and returns the decoded fields.
fn round_trip_properties(properties: BasicProperties) -> Json {
    decode_bytes(&encode_header(0, properties)).frames[1].fields.clone()
}

/// Generates a field table and its expected JSON. The names are too short to be redacted as credentials.
fn generate_table(values: impl Strategy<Value = (AMQPValue, Json)>) -> impl Strategy<Value = (FieldTable, Json)> {
    prop::collection::btree_map("[k-z]{0,2}", values, 0..5).prop_map(|entries| {
        let table: BTreeMap<_, _> =
            entries.iter().map(|(name, (value, _))| (name.as_str().into(), value.clone())).collect();
        let expected = entries.into_iter().map(|(name, (_, json))| (name, json)).collect();
        (table.into(), Json::Object(expected))
    })
}

/// Generates a field value of any type and its expected JSON.
fn generate_value() -> impl Strategy<Value = (AMQPValue, Json)> {
    fn generate_scalar<T: Arbitrary + Copy + serde::Serialize + 'static>(
        constructor: fn(T) -> AMQPValue,
    ) -> BoxedStrategy<(AMQPValue, Json)> {
        any::<T>().prop_map(move |value| (constructor(value), json!(value))).boxed()
    }

    let leaf = prop_oneof![
        Just((AMQPValue::Void, Json::Null)),
        generate_scalar(AMQPValue::Boolean),
        generate_scalar(AMQPValue::ShortShortInt),
        generate_scalar(AMQPValue::ShortShortUInt),
        generate_scalar(AMQPValue::ShortInt),
        generate_scalar(AMQPValue::ShortUInt),
        generate_scalar(AMQPValue::LongInt),
        generate_scalar(AMQPValue::LongUInt),
        generate_scalar(AMQPValue::LongLongInt),
        generate_scalar(AMQPValue::Float),
        generate_scalar(AMQPValue::Double),
        generate_scalar(AMQPValue::Timestamp),
        (0..1_000_000_u32).prop_map(|value| (
            AMQPValue::DecimalValue(DecimalValue { scale: 2, value }),
            json!(f64::from(value) / 100.0)
        )),
        "[a-zé ]{0,300}".prop_map(|text| (AMQPValue::LongString(text.as_str().into()), json!(text))),
        Just((AMQPValue::ByteArray(vec![0xff, 0xce].into()), json!({"base64": "/84="}))),
    ];
    leaf.prop_recursive(4, 30, 5, |inner| {
        prop_oneof![
            generate_table(inner.clone()).prop_map(|(table, json)| (AMQPValue::FieldTable(table), json)),
            prop::collection::vec(inner, 0..5).prop_map(|items| {
                let (values, json): (Vec<_>, _) = items.into_iter().unzip();
                (AMQPValue::FieldArray(values.into()), Json::Array(json))
            }),
        ]
    })
}

/// Builds a method from the first suffix of `random_bytes` that amq-protocol can parse as its fields and encode again.
/// Returns the method's `Debug` output, without the string wrappers, and its frame.
fn build_random_method(class_id: u16, method_id: u16, random_bytes: &[u8]) -> (String, Vec<u8>) {
    let channel = if class_id == CONNECTION_CLASS_ID { 0 } else { 1 };
    let try_offset = |offset: usize| {
        let payload = [&class_id.to_be_bytes(), &method_id.to_be_bytes(), &random_bytes[offset..], &[0; 64]].concat();
        let (_, method) = parse_class(&payload[..]).ok()?;
        let debug_text = format!("{method:?}").replace("ShortString(", "").replace("LongString(", "");
        Some((debug_text, try_encode_frame(&AMQPFrame::Method(channel, method))?))
    };
    (0..=random_bytes.len()).find_map(try_offset).unwrap()
}

/// Formats a decoded field as amq-protocol's `Debug` output does. A table or a redacted value has only its name.
fn format_debug_field(name: &str, value: &Json) -> String {
    let name = name.replace("no_wait", "nowait").replace("type", "kind");
    match value {
        Json::String(text) if text != "[hidden]" => format!(" {name}: {text:?}"),
        Json::Number(_) | Json::Bool(_) => format!(" {name}: {value}"),
        _ => format!(" {name}: "),
    }
}

proptest! {
    #![proptest_config(build_proptest_config(64))]

    /// The random bytes are small, so that they are often valid as the length of a string or a table.
    #[test]
    fn every_method_matches_the_encoders_field_names_and_values(
        random_bytes in prop::collection::vec(prop_oneof![4 => Just(0_u8), 2 => 1..3_u8, 2 => 3..32_u8], 200),
    ) {
        for spec in METHODS.iter().filter(|spec| !NOT_IN_ENCODER.contains(&spec.name)) {
            let (class_id, method_id) = spec.wire_ids;
            let (debug_text, bytes) = build_random_method(class_id, method_id, &random_bytes);
            let decoded = decode_bytes(&bytes);
            let frame = &decoded.frames[1];
            prop_assert_eq!(frame.name, spec.name);
            prop_assert!(decoded.anomalies.is_empty(), "{:?}", decoded.anomalies);

            // For example, `basic.get-ok` is `Basic(GetOk(..))`.
            let debug_prefix = spec.name.replace('.', "(").replace('-', "");
            prop_assert!(debug_text.to_lowercase().starts_with(&debug_prefix), "{}", debug_text);
            for (name, value) in frame.fields.as_object().unwrap() {
                if !RESERVED_FIELDS.contains(&name.as_str()) {
                    let field = format_debug_field(name, value);
                    prop_assert!(debug_text.contains(&field), "{:?} is not in {}", field, debug_text);
                }
            }
        }
    }

    #[test]
    fn field_tables_round_trip((table, expected) in generate_table(generate_value())) {
        let fields = round_trip_properties(BasicProperties::default().with_headers(table));
        prop_assert_eq!(fields, json!({"headers": expected}));
    }

    #[test]
    fn any_subset_of_properties_round_trips(
        has_string: [bool; 10],
        has_number: [bool; 3],
        number: u8,
        text in "[a-z]{0,200}",
    ) {
        type Setter<T> = fn(BasicProperties, T) -> BasicProperties;
        let string_setters: [(_, Setter<_>); 10] = [
            ("content_type", BasicProperties::with_content_type),
            ("content_encoding", BasicProperties::with_content_encoding),
            ("correlation_id", BasicProperties::with_correlation_id),
            ("reply_to", BasicProperties::with_reply_to),
            ("expiration", BasicProperties::with_expiration),
            ("message_id", BasicProperties::with_message_id),
            ("type", BasicProperties::with_type),
            ("user_id", BasicProperties::with_user_id),
            ("app_id", BasicProperties::with_app_id),
            ("cluster_id", BasicProperties::with_cluster_id),
        ];
        let number_setters: [(_, Setter<u8>); 3] = [
            ("delivery_mode", BasicProperties::with_delivery_mode),
            ("priority", BasicProperties::with_priority),
            ("timestamp", |properties, seconds| properties.with_timestamp(seconds.into())),
        ];
        // Each value depends on the property's name, so that the test detects two swapped properties.
        let mut properties = BasicProperties::default();
        let mut expected = json!({});
        for ((name, set_property), is_present) in string_setters.into_iter().zip(has_string) {
            if is_present {
                let value = format!("{name}{text}");
                expected[name] = json!(value);
                properties = set_property(properties, value.into());
            }
        }
        for ((name, set_property), is_present) in number_setters.into_iter().zip(has_number) {
            if is_present {
                let value = number ^ name.len() as u8;
                expected[name] = json!(value);
                properties = set_property(properties, value);
            }
        }
        prop_assert_eq!(round_trip_properties(properties), expected);
    }
}

#[test]
fn table_nested_100_000_levels_deep_is_skipped() {
    const DEPTH: u32 = 100_000;
    // Each level is an empty name, the type tag `F` and the 32-bit size of the inner table.
    const LEVEL_SIZE: u32 = 6;
    const HEADERS_FLAG: [u8; 2] = [0x20, 0];

    let mut properties = [&HEADERS_FLAG[..], &(DEPTH * LEVEL_SIZE).to_be_bytes()].concat();
    for inner_depth in (0..DEPTH).rev() {
        properties.extend([0, b'F']);
        properties.extend((inner_depth * LEVEL_SIZE).to_be_bytes());
    }
    let decoded = decode_bytes(&[encode_content_header(1, 0, &properties), encode_ack(1)].concat());
    assert_eq!(decoded.anomalies, ["Limit(NestingDepth)", "sync lost"]);
    assert_eq!(decoded.get_frame_names(), ["protocol-header", "basic.ack"]);
}

#[test]
fn frame_with_a_4_gib_size_field_is_skipped_immediately() {
    let frame_header = b"\x01\0\x01\xff\xff\xff\xff";
    let mut script = Script::start_with_header(PROTOCOL_HEADER);
    let decoded = script.send(Client, frame_header).send(Client, &encode_ack(1)).decode();
    assert_eq!(decoded.anomalies, ["Limit(FrameSize)", "sync lost"]);
    assert_eq!(decoded.get_frame_names(), ["protocol-header", "basic.ack"]);
}
