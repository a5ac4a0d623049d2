//! What redaction keeps: the values that the analysis needs, the equality of all others, and valid documents.

use amqpscope::base::Side::Client;
use amqpscope::wire::v091::MethodId;
use serde_json::{Value as Json, json};

use crate::support::capture_builder::v091::{encode_long_string, encode_short_string, encode_string_entry};
use crate::support::capture_builder::{CaptureBuilder, v10, v091};
use crate::support::directory::TestDirectory;

const HEADERS_FLAG: [u8; 2] = [0x20, 0];
const CONTENT_TYPE_FLAG: [u8; 2] = [0x80, 0];

/// Returns a directory with `input.pcap`, in which the client `connection_name` sends `frames` after its handshake.
fn write_v091_capture(connection_name: &str, frames: &[Vec<u8>]) -> TestDirectory {
    write_capture(&v091::encode_handshake(connection_name.as_bytes(), 0, 60), frames)
}

fn write_capture(handshake: &[Vec<u8>], frames: &[Vec<u8>]) -> TestDirectory {
    let mut builder = CaptureBuilder::default();
    let mut connection = builder.connect_with_handshake(handshake);
    builder.send(&mut connection, Client, &frames.concat());
    let directory = TestDirectory::new();
    directory.write_file("input.pcap", builder.output);
    directory
}

fn encode_publish() -> Vec<u8> {
    v091::encode_method(1, MethodId::BasicPublish, &[v091::TICKET, b"\x04shop", b"\x04jobs", &[0]])
}

fn encode_message_with_headers(entries: &[Vec<u8>]) -> Vec<u8> {
    let properties = [&HEADERS_FLAG[..], &encode_long_string(&entries.concat())].concat();
    [encode_publish(), v091::encode_content(1, &properties, b"work")].concat()
}

/// Encodes a message with a body frame for each of `parts`.
fn encode_json_message(parts: &[&[u8]]) -> Vec<u8> {
    let properties = [&CONTENT_TYPE_FLAG[..], &encode_short_string(b"application/json")].concat();
    let mut frames =
        [encode_publish(), v091::encode_content_header(1, parts.concat().len() as u64, &properties)].concat();
    frames.extend(parts.iter().flat_map(|part| v091::encode_frame(v091::FRAME_BODY, 1, part)));
    frames
}

/// Returns the values at the JSON `pointer` in the output of `frames --json --bodies` for `file`.
fn collect_values(directory: &TestDirectory, file: &str, pointer: &str) -> Vec<Json> {
    let frames = directory.run_amqpscope(&["frames", "--json", "--bodies", file]).into_json_lines();
    frames.iter().filter_map(|frame| frame.pointer(pointer).cloned()).collect()
}

fn write_extract(directory: &TestDirectory, options: &[&str]) {
    directory
        .run_amqpscope(&[&["extract", "-o", "extract.pcapng", "input.pcap"], options].concat())
        .assert_exit_code(0);
}

#[test]
fn default_extract_keeps_routing_headers_and_the_equality_of_others() {
    let encode_array =
        |name: &[u8], item: &[u8]| [&encode_short_string(name)[..], b"A", &encode_long_string(item)].concat();
    let death = [encode_string_entry(b"queue", b"retry"), encode_string_entry(b"note", b"private note")].concat();
    let encode_headers = |tenant: &[u8], account: i32| {
        encode_message_with_headers(&[
            encode_string_entry(b"tenant", tenant),
            [&b"\x07accountI"[..], &account.to_be_bytes()].concat(),
            encode_array(b"CC", &[&b"S"[..], &encode_long_string(b"audit")].concat()),
            encode_array(b"x-death", &[&b"F"[..], &encode_long_string(&death)].concat()),
        ])
    };
    let arguments = [
        encode_string_entry(b"x-match", b"all"),
        encode_string_entry(b"tenant", b"acme-eu"),
        [&b"\x07accountl"[..], &123_456_789_i64.to_be_bytes()].concat(),
    ];
    let binding: [&[u8]; 5] =
        [v091::TICKET, b"\x04jobs", b"\x04shop", b"\0\x01", &encode_long_string(&arguments.concat())];
    let frames = [
        v091::encode_method(1, MethodId::QueueBind, &binding),
        encode_headers(b"acme-eu", 123_456_789),
        encode_headers(b"acme-us", 7),
    ];
    let directory = write_v091_capture("worker", &frames);

    write_extract(&directory, &[]);
    let arguments = collect_values(&directory, "extract.pcapng", "/fields/arguments").remove(0);
    let headers = collect_values(&directory, "extract.pcapng", "/fields/headers");
    for (name, original) in [("tenant", json!("acme-eu")), ("account", json!(123_456_789))] {
        assert_ne!(headers[0][name], original);
        assert_eq!(headers[0][name], arguments[name]);
        assert_ne!(headers[0][name], headers[1][name]);
    }
    assert_eq!((&arguments["x-match"], &headers[0]["CC"]), (&json!("all"), &json!(["audit"])));
    assert_eq!(headers[0]["x-death"][0]["queue"], "retry");
    assert_ne!(headers[0]["x-death"][0]["note"], "private note");

    write_extract(&directory, &["--headers"]);
    let [original, kept] = ["input.pcap", "extract.pcapng"].map(|file| collect_values(&directory, file, "/fields"));
    assert_eq!(kept, original);
}

#[test]
fn extract_replaces_every_byte_of_a_secret_number_in_an_array() {
    const NUMBER: u64 = 0x7f7e_7d7c_7b7a_7978;
    const ULONG: u8 = 0x80;
    const ARRAY32: u8 = 0xf0;
    const ELEMENT_COUNT: u64 = 16;
    let elements: Vec<u8> = (0..ELEMENT_COUNT).flat_map(|index| (NUMBER - index).to_be_bytes()).collect();
    let array =
        v10::encode_variable(ARRAY32, &[&(ELEMENT_COUNT as u32).to_be_bytes()[..], &[ULONG], &elements].concat());
    let properties = v10::encode_described(
        v10::section::APPLICATION_PROPERTIES,
        &v10::encode_map(&[&v10::encode_string(b"codes"), &array]),
    );
    let transfer = v10::encode_composite("transfer", &[&v10::encode_uint(0), &v10::encode_uint(0)]);
    let frames = [v10::encode_attach(1, 0, false, b"jobs"), v10::encode_frame(1, &[transfer, properties].concat())];
    let directory = write_capture(&v10::encode_handshake(b"worker", 0), &frames);

    write_extract(&directory, &[]);
    let codes = collect_values(&directory, "extract.pcapng", "/sections/application-properties/codes").remove(0);
    let first_bytes: Vec<_> =
        codes.as_array().unwrap().iter().map(|code| code.as_u64().unwrap().to_be_bytes()[0]).collect();
    assert_eq!(first_bytes.len() as u64, ELEMENT_COUNT);
    assert!(first_bytes.iter().any(|&byte| byte != NUMBER.to_be_bytes()[0]));
}

#[test]
fn json_body_remains_valid_and_exact_around_its_credentials() {
    let body = br#"{"auth": ["app", "hunter2"], "pin": 1234, "token": "hunter2", "price": 0.21291890726713458}"#;
    let directory = write_v091_capture("worker", &[encode_json_message(&[body])]);
    write_extract(&directory, &["--bodies"]);
    let expected = r#"{"auth":"[hidden]","pin":"[hidden]","price":0.21291890726713458,"token":"[hidden]"}"#;
    for file in ["input.pcap", "extract.pcapng"] {
        directory.run_amqpscope(&["messages", "--bodies", file]).assert_stdout_contains(expected);
    }
    let extract = std::fs::read(directory.get_path("extract.pcapng")).unwrap();
    let body_offset = memchr::memmem::find(&extract, br#"{"auth""#).unwrap();
    assert!(serde_json::from_slice::<Json>(&extract[body_offset..][..body.len()]).is_ok());
}

#[test]
fn body_frame_is_shown_only_if_the_bytes_before_it_were_searched() {
    let parts: [&[u8]; 3] = [br#"{"id": 1, "pass"#, br#"word": "hun"#, br#"ter2", "size": 3}"#];
    let directory = write_v091_capture("worker", &[encode_json_message(&parts)]);
    let expected = [r#"{"id": 1, "pass"#, r#"word": "[hidden]"#, r#"[hidden]", "size": 3}"#];
    assert_eq!(collect_values(&directory, "input.pcap", "/body/content"), expected);

    let frames = directory.run_amqpscope(&["frames", "--json", "--bodies", "--body-limit", "20", "input.pcap"]);
    let contents: Vec<_> =
        frames.into_json_lines().iter().filter_map(|frame| frame.pointer("/body/content").cloned()).collect();
    assert_eq!(contents, [expected[0], "[hidden]", "[hidden]"]);
}

#[test]
fn stored_snapshot_with_an_unrecognized_credential_shows_no_difference() {
    let arguments = encode_long_string(&encode_string_entry(b"signing_key", b"swordfish"));
    let declare = v091::encode_method(1, MethodId::QueueDeclare, &[v091::TICKET, b"\x04jobs", &[0x12], &arguments]);
    let directory = write_v091_capture("worker --password swordfish", &[declare, encode_json_message(&[b"{}"])]);
    let snapshot = directory.run_amqpscope(&["snapshot", "input.pcap"]).into_stdout();
    assert!(
        snapshot.contains("worker --password [hidden]") && snapshot.contains(r#""signing_key": "[hidden]""#),
        "{snapshot}"
    );
    for stored_text in ["swordfish", "*"] {
        directory.write_file("stored.json", snapshot.replace("[hidden]", stored_text));
        directory.run_amqpscope(&["diff", "stored.json", "input.pcap"]).assert_exit_code(0);
    }

    directory.write_file("stored.json", snapshot.replace("[hidden]", "swordfish").replace("worker", "mailer"));
    let output = directory.run_amqpscope(&["diff", "stored.json", "input.pcap"]).assert_exit_code(1);
    assert!(output.stdout.contains("mailer") && !output.stdout.contains("swordfish"), "{}", output.stdout);
}

#[cfg(unix)]
#[test]
fn terminal_hides_a_token_in_the_message_and_frame_screens() {
    let body = br#"{"identity": "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhIn0.hunter2", "region": "east"}"#;
    let directory = write_v091_capture("worker", &[encode_json_message(&[body])]);
    let script = format!(r#""$AMQPSCOPE" '{}'"#, directory.get_path("input.pcap").display());
    let Some(tmux) = crate::ui::tmux::Tmux::start(&script) else { return };
    tmux.resize(200, 60).wait_for_text("worker");
    tmux.press_keys(&["6"]).wait_for_text(r#""identity": "[hidden]""#).wait_for_text(r#""region": "east""#);
    tmux.press_keys(&["7", "G"]).wait_for_text("are not shown").wait_for_text(r#""identity": "[hidden]""#);
}
