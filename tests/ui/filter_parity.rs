//! The UI filters stored records, and `-Y` filters live ones. Both must select the same frames and messages.

use std::path::{Path, PathBuf};
use std::time::Duration;

use amqpscope::base::Side::{Broker, Client};
use amqpscope::filter::{FIELDS, Filter, Scope};
use amqpscope::tui::App;
use amqpscope::wire::v091::MethodId;
use serde_json::Value as Json;

use super::driver::{SMALL_SCREEN, UiDriver};
use crate::support::capture_builder::{CaptureBuilder, v10, v091};
use crate::support::command::run_amqpscope;
use crate::support::directory::TestDirectory;
use crate::support::fixtures::get_capture_path;
use crate::support::json::as_array;

/// One capture, open in the UI.
struct ParityChecker {
    path: PathBuf,
    ui: UiDriver,
}

impl ParityChecker {
    fn open(path: &Path) -> Self {
        Self { path: path.into(), ui: UiDriver::open_file(path, SMALL_SCREEN) }
    }

    /// Asserts that the UI and the command for `scope` select the same rows with `filter`. Returns the number of rows.
    #[track_caller]
    fn count_matches(&mut self, scope: Scope, filter: &str) -> usize {
        let command = scope.to_string();
        let arguments = [&command, "--json", "-Y", filter, self.path.to_str().unwrap()];
        let mut expected = run_amqpscope(&arguments).into_json_lines();
        // The command prints each message when its trace ends, whereas the UI lists messages by number.
        expected.sort_by_key(|row| row["message"].as_u64());

        self.ui.app = App::new(&self.ui.state, filter, true).unwrap();
        let view = self.ui.press_key(if scope == Scope::Frames { '7' } else { '6' }).save_view();
        // Only the UI has rows for transport events, which have a name but no frame type.
        let is_transport_event = |row: &&Json| row["what"].is_string() && row["type"].is_null();
        let actual: Vec<_> = as_array(&view[&command]).iter().filter(|row| !is_transport_event(row)).collect();
        assert_eq!(
            actual.into_iter().map(identify_row).collect::<Vec<_>>(),
            expected.iter().map(identify_row).collect::<Vec<_>>(),
            "the UI and `{command} -Y '{filter}'` disagree on {}",
            self.path.display()
        );
        expected.len()
    }

    /// Asserts that `filter` selects the same rows in both, and that it selects any frame and any message if and only
    /// if `is_match_expected`.
    #[track_caller]
    fn assert_parity(&mut self, filter: &str, is_match_expected: bool) {
        for scope in [Scope::Frames, Scope::Messages] {
            let match_count = self.count_matches(scope, filter);
            assert_eq!(match_count > 0, is_match_expected, "`{filter}` selects {match_count} {scope}");
        }
    }
}

/// Returns the values of a frame or a message that a saved view has in common with the command's output.
fn identify_row(row: &Json) -> Json {
    let mut keys = vec!["packet", "from", "channel", "type"];
    // A saved view describes a protocol header or a malformed frame in words.
    if row["what"].is_null() && row["type"] != "protocol-header" && row["malformed"].is_null() {
        keys.extend(["method", "size", "fields", "sections"]);
        keys.extend(["message", "vhost", "exchange", "routing_key", "fate", "steps"]);
    }
    keys.into_iter().map(|key| row[key].clone()).collect()
}

/// Asserts that each of `filters` selects at least one row of the fixture `name`, and the same rows in both.
#[track_caller]
fn assert_fixture_parity(scope: Scope, name: &str, filters: &[&str]) {
    let mut checker = ParityChecker::open(&get_capture_path(name));
    for filter in filters {
        assert_ne!(checker.count_matches(scope, filter), 0, "`{filter}` selects nothing");
    }
}

#[test]
fn frame_filter_matches_the_frames_command() {
    let filters = [
        "method == basic.ack and from == client",
        "queue == \"signups.crm\"",
        "exchange == signups",
        "tag == 1",
        "message == 1",
        "client == crm and frame == header",
        "delivery_mode == 2",
        "durable",
        "body contains customer",
        "text contains customer",
        "size > 100 and time > 10ms",
    ];
    assert_fixture_parity(Scope::Frames, "amqp091/retry-fanout", &filters);
    let filters = ["method == disposition", "redelivered", "handle == 0"];
    assert_fixture_parity(Scope::Frames, "amqp10/amqp10-release-loop", &filters);
}

#[test]
fn message_filter_matches_the_messages_command() {
    let filters = [
        "step == republished",
        "fate == acked",
        "exchange == signups",
        "queue != x",
        "client == crm",
        "delivery_mode == 2",
    ];
    assert_fixture_parity(Scope::Messages, "amqp091/retry-fanout", &filters);
    // These traces complete before the capture ends, so the UI reads them from its history.
    let filters = ["wait > 0", "body contains \"reading 1\"", "routing_key == readings and ack_time > 20s"];
    assert_fixture_parity(Scope::Messages, "clients/aio-pika-healthy-batch-ack", &filters);
}

/// At least one filter on each predefined field of frames and messages. Each starts with the name of its field.
const FIELD_FILTERS: &[&str] = &[
    "connection == 1",
    "channel in {0, 1}",
    "client matches '^[^ ]+$'",
    "address contains ':'",
    "library",
    "user",
    "vhost",
    "queue matches '[a-z]'",
    "queue != x",
    "exchange == ''",
    "method in {basic.ack, basic.deliver, disposition}",
    "packet > 30",
    "time > 10ms",
    "routing_key matches '[a-z]'",
    "tag == 1",
    "size > 12",
    "redelivered == true",
    "redelivered == false",
    "body matches '[a-z0-9]'",
    "text matches '[a-z0-9]'",
    "frame != method",
    "from == broker",
    "consumer",
    "message == 1",
    "fate == acked",
    "step == acked",
    "deliveries > 1",
    "ambiguous == false",
    "confirm_time > 0",
    "wait > 0",
    "ack_time > 0",
    "round_trip > 0",
];

#[test]
fn every_predefined_field_has_a_filter() {
    for spec in FIELDS.iter().filter(|spec| spec.scopes != [Scope::Findings]) {
        let has_filter = FIELD_FILTERS.iter().any(|filter| filter.split(' ').next() == Some(spec.name));
        assert!(has_filter, "FIELD_FILTERS has no filter on `{}`", spec.name);
    }
}

/// Checks [`FIELD_FILTERS`] on the fixtures `names`. All but `unmatched_filters` must select a row of each scope that
/// has their field, so that no comparison is vacuous.
fn assert_predefined_field_parity(names: &[&str], unmatched_filters: &[&str]) {
    let mut checkers: Vec<_> = names.iter().map(|name| ParityChecker::open(&get_capture_path(name))).collect();
    let mut vacuous_filters = Vec::new();
    for scope in [Scope::Frames, Scope::Messages] {
        for &filter in FIELD_FILTERS.iter().filter(|filter| Filter::parse(filter, scope).is_ok()) {
            if checkers.iter_mut().map(|checker| checker.count_matches(scope, filter)).sum::<usize>() == 0 {
                vacuous_filters.push(filter);
            }
        }
    }
    assert_eq!(vacuous_filters, unmatched_filters);
}

#[test]
fn predefined_fields_agree_in_amqp091() {
    assert_predefined_field_parity(&["amqp091/retry-fanout", "amqp091/healthy-rpc", "amqp091/requeue-loop"], &[]);
}

#[test]
fn predefined_fields_agree_in_amqp10() {
    assert_predefined_field_parity(
        &["amqp10/amqp10-release-loop", "amqp10/amqp10-proton-healthy-work-queue", "amqp10/amqp10-healthy-token"],
        &["library", "library", "round_trip > 0"],
    );
}

#[test]
fn lists_decimals_and_nulls_agree_on_a_recorded_capture() {
    let mut checker = ParityChecker::open(&get_capture_path("amqp091/healthy-every-field"));
    assert_eq!(checker.count_matches(Scope::Messages, "header.list == two"), 3);
    assert_eq!(checker.count_matches(Scope::Messages, "header.price == 12.340"), 3);
    assert_eq!(checker.count_matches(Scope::Messages, "header.none"), 0);
}

/// An application header with a value in wire encoding.
struct TypedHeader {
    name: &'static str,
    encoded_value: Vec<u8>,
    /// The literal that the value equals, or `None` if it cannot be compared.
    literal: Option<&'static str>,
}

fn build_header(name: &'static str, parts: &[&[u8]], literal: Option<&'static str>) -> TypedHeader {
    TypedHeader { name, encoded_value: parts.concat(), literal }
}

/// The name, the text and the redacted text of headers with each kind of string that is redacted differently.
const TEXT_HEADERS: [(&str, &str, Option<&str>); 7] = [
    ("text", "plain", Some("plain")),
    ("digits", "42", Some("42")),
    ("uri", "amqp://app:hunter2@host", Some("'amqp://app:[hidden]@host'")),
    ("query", "a=1&password=hunter2", Some("'a=1&password=[hidden]'")),
    ("http", "Bearer hunter2", Some("'[hidden]'")),
    ("claims", "eyJh.hunter2.c2ln", Some("'[hidden]'")),
    ("password", "hunter2", None),
];
/// A body with a credential. It is padded so that AMQP 0-9-1 can carry it in two frames.
const BODY: &[u8] = br#"{"id": 7, "password": "hunter2", "padding": "............................................."}"#;

/// Checks filters on each of `headers`, on a header `delivered` that only the delivered copy has, and on [`BODY`].
fn assert_value_parity(capture: &[u8], headers: &[TypedHeader]) -> (TestDirectory, ParityChecker) {
    let directory = TestDirectory::new();
    directory.write_file("values.pcap", capture);
    let mut checker = ParityChecker::open(&directory.get_path("values.pcap"));
    for TypedHeader { name, literal, .. } in headers {
        checker.assert_parity(&format!("header.{name}"), !matches!(*name, "null" | "false"));
        checker.assert_parity(&format!("header.{name} == {}", literal.unwrap_or("'[hidden]'")), literal.is_some());
    }
    let any_header_matches = |comparison: &str| {
        headers.iter().map(|header| format!("header.{} {comparison}", header.name)).collect::<Vec<_>>().join(" or ")
    };
    checker.assert_parity(&any_header_matches("matches 'hunter2|\\*'"), false);
    checker.assert_parity("header.digits > 5 and header.double < 10 and header.list != three", true);
    checker.assert_parity("header.double contains 2", false);
    checker.assert_parity(r#"body contains '"id": 7, "password": "[hidden]"'"#, true);
    checker.assert_parity("body contains hunter2", false);
    assert!(checker.count_matches(Scope::Frames, "header.delivered") > 0);
    assert_eq!(checker.count_matches(Scope::Messages, "header.delivered"), 0);
    (directory, checker)
}

/// Returns a header of each type of RabbitMQ's field tables, each starting with its type tag.
fn build_v091_headers() -> Vec<TypedHeader> {
    let long_string = v091::encode_long_string;
    let list = [b"I\0\0\0\x01S", &long_string(b"two")[..], b"S", &long_string(b"Bearer hunter2")].concat();
    let table = long_string(&v091::encode_string_entry(b"key", b"hunter2"));
    let mut headers = vec![
        build_header("null", &[b"V"], None),
        build_header("true", &[b"t\x01"], Some("true")),
        build_header("false", &[b"t\x00"], Some("false")),
        build_header("i8", &[b"b", &(-8_i8).to_be_bytes()], Some("-8")),
        build_header("u8", &[b"B", &200_u8.to_be_bytes()], Some("200")),
        build_header("i16", &[b"s", &(-16_i16).to_be_bytes()], Some("-16")),
        build_header("u16", &[b"u", &16_u16.to_be_bytes()], Some("16")),
        build_header("i32", &[b"I", &(-32_i32).to_be_bytes()], Some("-32")),
        build_header("u32", &[b"i", &32_u32.to_be_bytes()], Some("32.0")),
        build_header("i64", &[b"l", &(-64_i64).to_be_bytes()], Some("-64")),
        build_header("float", &[b"f", &1.1_f32.to_be_bytes()], Some("1.10")),
        build_header("double", &[b"d", &2.5_f64.to_be_bytes()], Some("2.50")),
        build_header("decimal", &[b"D\x02", &1234_i32.to_be_bytes()], Some("12.340")),
        build_header("timestamp", &[b"T", &1_700_000_000_u64.to_be_bytes()], Some("1700000000")),
        build_header("bytes", &[b"x", &long_string(b"raw")], Some("raw")),
        build_header("list", &[b"A", &long_string(&list)], Some("two")),
        build_header("table", &[b"F", &long_string(&v091::encode_string_entry(b"key", b"value"))], None),
        build_header("credentials", &[b"F", &table], None),
        build_header("token", &[b"B\x07"], None),
    ];
    for (name, text, literal) in TEXT_HEADERS {
        headers.push(build_header(name, &[b"S", &long_string(text.as_bytes())], literal));
    }
    headers
}

/// Builds a capture in which one message with `headers` is published, delivered in two body frames, and acked.
fn build_v091_capture(headers: &[TypedHeader]) -> Vec<u8> {
    use v091::{EMPTY_TABLE, FRAME_BODY, TICKET, encode_frame, encode_method, encode_short_string};
    const HEADERS_AND_MESSAGE_ID_FLAGS: [u8; 2] = [0x20, 0x80];

    let encode_content = |extra_entry: &[u8]| {
        let encode_entry =
            |header: &TypedHeader| [encode_short_string(header.name.as_bytes()), header.encoded_value.clone()].concat();
        let table = [&headers.iter().flat_map(encode_entry).collect::<Vec<_>>(), extra_entry].concat();
        let message_id = encode_short_string(b"m-1");
        let properties = [&HEADERS_AND_MESSAGE_ID_FLAGS[..], &v091::encode_long_string(&table), &message_id].concat();
        let mut frames = v091::encode_content_header(1, BODY.len() as u64, &properties);
        for chunk in BODY.chunks(BODY.len() - 10) {
            frames.extend(encode_frame(FRAME_BODY, 1, chunk));
        }
        frames
    };
    let queue = encode_short_string(b"jobs");
    let route = [encode_short_string(b""), queue.clone()].concat();
    let consumer_tag = encode_short_string(b"c");
    let delivery_tag = 1_u64.to_be_bytes();
    let reply_text = encode_short_string(b"cannot decode <<1,2,3>> here");
    let delivered_content = encode_content(&v091::encode_string_entry(b"delivered", b"yes"));

    let mut capture = CaptureBuilder::default();
    let mut connection = capture.connect_with_handshake(&v091::encode_handshake(b"worker", 0, 0));
    for (sender, bytes) in [
        (Client, encode_method(1, MethodId::BasicConsume, &[TICKET, &queue, &consumer_tag, &[0], EMPTY_TABLE])),
        (Broker, encode_method(1, MethodId::BasicConsumeOk, &[&consumer_tag])),
        (Client, encode_method(1, MethodId::BasicPublish, &[TICKET, &route, &[0]])),
        (Client, encode_content(&[])),
        (Broker, encode_method(1, MethodId::BasicDeliver, &[&consumer_tag, &delivery_tag, &[0], &route])),
        (Broker, delivered_content),
        (Client, encode_method(1, MethodId::BasicAck, &[&delivery_tag, &[0]])),
    ] {
        capture.send(&mut connection, sender, &bytes);
    }
    // The trace ends during this pause, so the UI reads the message from its log.
    capture.time += Duration::from_secs(60);
    let close = encode_method(1, MethodId::ChannelClose, &[&501_u16.to_be_bytes(), &reply_text, &[0; 4]]);
    capture.send(&mut connection, Broker, &close);
    capture.output
}

#[test]
fn values_of_every_type_agree_in_amqp091() {
    let headers = build_v091_headers();
    let (_directory, mut checker) = assert_value_parity(&build_v091_capture(&headers), &headers);
    checker.assert_parity("message_id == m-1", true);
    assert_eq!(checker.count_matches(Scope::Frames, "reply_text == 'cannot decode [hidden] here'"), 1);
    assert_eq!(checker.count_matches(Scope::Frames, "response and not response matches '.'"), 1);
}

/// Returns a header of each primitive type of AMQP 1.0 that has a distinct value, each starting with its format code.
fn build_v10_headers() -> Vec<TypedHeader> {
    let string = v10::encode_string;
    let list = v10::encode_list(&[&v10::encode_uint(1), &string(b"two"), &string(b"Bearer hunter2")]);
    let mut headers = vec![
        build_header("null", &[v10::NULL], None),
        build_header("true", &[&v10::encode_boolean(true)], Some("true")),
        build_header("false", &[&v10::encode_boolean(false)], Some("false")),
        build_header("ubyte", &[b"\x50", &200_u8.to_be_bytes()], Some("200")),
        build_header("ushort", &[b"\x60", &16_u16.to_be_bytes()], Some("16")),
        build_header("uint", &[b"\x70", &32_u32.to_be_bytes()], Some("32.0")),
        build_header("ulong", &[b"\x80", &64_u64.to_be_bytes()], Some("64")),
        build_header("byte", &[b"\x51", &(-8_i8).to_be_bytes()], Some("-8")),
        build_header("short", &[b"\x61", &(-16_i16).to_be_bytes()], Some("-16")),
        build_header("int", &[b"\x71", &(-32_i32).to_be_bytes()], Some("-32")),
        build_header("long", &[b"\x81", &(-64_i64).to_be_bytes()], Some("-64")),
        build_header("float", &[b"\x72", &1.25_f32.to_be_bytes()], Some("1.250")),
        build_header("double", &[b"\x82", &2.5_f64.to_be_bytes()], Some("2.50")),
        // This `decimal32` has the biased exponent 99, which stands for -2, and the coefficient 1234.
        build_header("decimal", &[b"\x74", &(99_u32 << 23 | 1234).to_be_bytes()], Some("12.340")),
        build_header("char", &[b"\x73", &u32::from('x').to_be_bytes()], Some("\"'x'\"")),
        build_header("timestamp", &[b"\x83", &1_700_000_000_123_i64.to_be_bytes()], Some("1700000000123")),
        build_header("uuid", &[b"\x98", &[0xab; 16]], Some("abababab-abab-abab-abab-abababababab")),
        build_header("binary", &[&v10::encode_binary(b"raw")], Some("raw")),
        build_header("symbol", &[b"\xa3\x03sym"], Some("sym")),
        build_header("list", &[&list], Some("two")),
        // This `array8` has the two `ubyte` elements 5 and 6.
        build_header("array", &[b"\xe0\x04\x02\x50\x05\x06"], Some("6")),
        build_header("map", &[&v10::encode_map(&[&string(b"key"), &string(b"value")])], None),
        build_header("credentials", &[&v10::encode_map(&[&string(b"key"), &string(b"hunter2")])], None),
        build_header("token", &[b"\x50\x07"], None),
    ];
    for (name, text, literal) in TEXT_HEADERS {
        headers.push(build_header(name, &[&string(text.as_bytes())], literal));
    }
    headers
}

/// Builds a capture in which one message with `headers` is sent, received and accepted.
fn build_v10_capture(headers: &[TypedHeader]) -> Vec<u8> {
    use v10::{
        NULL, encode_attach, encode_boolean, encode_composite, encode_frame, encode_string, encode_uint, section,
    };
    const ADDRESS: &[u8] = b"/queues/jobs";

    let encode_transfer = |handle: u32, extra_items: &[&[u8]]| {
        let keys: Vec<_> = headers.iter().map(|header| encode_string(header.name.as_bytes())).collect();
        let items = keys.iter().zip(headers).flat_map(|(key, header)| [&key[..], &header.encoded_value]);
        let map = v10::encode_map(&items.chain(extra_items.iter().copied()).collect::<Vec<_>>());
        let parts = [
            encode_composite("transfer", &[&encode_uint(handle), &encode_uint(0), &v10::encode_binary(b"t")]),
            encode_composite("properties", &[&encode_string(b"m-1")]),
            v10::encode_described(section::APPLICATION_PROPERTIES, &map),
            v10::encode_described(section::DATA, &v10::encode_binary(BODY)),
        ];
        encode_frame(1, &parts.concat())
    };
    let is_true = encode_boolean(true);
    let accepted = encode_composite("accepted", &[]);
    let disposition = encode_composite("disposition", &[&is_true, &encode_uint(0), NULL, &is_true, &accepted]);

    let mut capture = CaptureBuilder::default();
    let mut connection = capture.connect_with_handshake(&v10::encode_handshake(b"worker", 0));
    for (sender, bytes) in [
        (Client, [encode_attach(1, 0, false, ADDRESS), encode_attach(1, 1, true, ADDRESS)].concat()),
        (Broker, [encode_attach(1, 0, true, ADDRESS), encode_attach(1, 1, false, ADDRESS)].concat()),
        (Client, encode_transfer(0, &[])),
        (Broker, encode_frame(1, &disposition)),
        (Broker, encode_transfer(1, &[&encode_string(b"delivered"), &encode_string(b"yes")])),
        (Client, encode_frame(1, &disposition)),
    ] {
        capture.send(&mut connection, sender, &bytes);
    }
    capture.output
}

#[test]
fn values_of_every_type_agree_in_amqp10() {
    let headers = build_v10_headers();
    let (_directory, mut checker) = assert_value_parity(&build_v10_capture(&headers), &headers);
    checker.assert_parity("message_id == m-1", true);
    assert_eq!(checker.count_matches(Scope::Frames, "handle == 1"), 3);
}
