//! Topology that an AMQP 1.0 client declares through RabbitMQ's `/management` address.

use amqpscope::base::Side::{Broker, Client};
use serde_json::json;

use crate::support::analysis::AnalysisHarness;
use crate::support::capture_builder::v10::{
    NULL, encode_attach, encode_binary, encode_composite, encode_described, encode_frame, encode_handshake,
    encode_list, encode_map, encode_string, encode_uint, section,
};
use crate::support::capture_builder::{CaptureBuilder, Connection};

const REQUEST_HANDLE: u32 = 0;
const RESPONSE_HANDLE: u32 = 1;

/// Encodes a message about `path`. `subject` is an HTTP method in a request and a status in a response.
fn encode_management_message(handle: u32, path: &str, subject: &[u8], body: &[u8]) -> Vec<u8> {
    let transfer = encode_composite("transfer", &[&encode_uint(handle), &encode_uint(0), &encode_binary(b"tag")]);
    let properties =
        encode_composite("properties", &[NULL, NULL, &encode_string(path.as_bytes()), &encode_string(subject)]);
    encode_frame(1, &[transfer, properties, encode_described(section::AMQP_VALUE, body)].concat())
}

fn connect_to_management(builder: &mut CaptureBuilder) -> Connection {
    let mut connection = builder.connect_with_handshake(&encode_handshake(b"worker", 60_000));
    for sender in [Client, Broker] {
        let request_link = encode_attach(1, REQUEST_HANDLE, sender == Broker, b"/management");
        let response_link = encode_attach(1, RESPONSE_HANDLE, sender == Client, b"/management");
        builder.send(&mut connection, sender, &[request_link, response_link].concat());
    }
    connection
}

#[test]
fn long_queue_declaration_is_decoded_completely() {
    let mut builder = CaptureBuilder::default();
    let mut connection = connect_to_management(&mut builder);
    // The 400-byte name is longer than `Body::AFFIX_LENGTH`.
    let exchange = "dead.".repeat(80);
    let arguments = encode_map(&[&encode_string(b"x-dead-letter-exchange"), &encode_string(exchange.as_bytes())]);
    let declaration = encode_map(&[&encode_string(b"arguments"), &arguments]);
    builder.send(
        &mut connection,
        Client,
        &encode_management_message(REQUEST_HANDLE, "/queues/orders", b"PUT", &declaration),
    );
    builder.send(&mut connection, Broker, &encode_management_message(RESPONSE_HANDLE, "", b"201", NULL));

    let queue = &AnalysisHarness::new(builder.output).with_default_options().get_report("")["queues"][0];
    assert_eq!(queue["declared"]["arguments"], json!({"x-dead-letter-exchange": exchange}), "{queue}");
}

#[test]
fn unbind_removes_one_binding_and_a_refused_deletion_removes_nothing() {
    let mut builder = CaptureBuilder::default();
    let mut connection = connect_to_management(&mut builder);
    let mut send_request = |method: &[u8], path, body: &[u8], status: &[u8], response: &[u8]| {
        builder.send(&mut connection, Client, &encode_management_message(REQUEST_HANDLE, path, method, body));
        builder.send(&mut connection, Broker, &encode_management_message(RESPONSE_HANDLE, "", status, response));
    };
    let encode_binding = |fields: &[&str], arguments: &[&str]| {
        let encode_all = |texts: &[&str]| texts.iter().map(|text| encode_string(text.as_bytes())).collect::<Vec<_>>();
        let to_map = |items: &[Vec<u8>]| encode_map(&items.iter().map(Vec::as_slice).collect::<Vec<_>>());
        to_map(&[encode_all(fields), vec![encode_string(b"arguments"), to_map(&encode_all(arguments))]].concat())
    };
    for arguments in [&["region", "eu"][..], &["region", "us"], &[]] {
        let binding = encode_binding(&["source", "shop", "destination_queue", "a/b", "binding_key", "new"], arguments);
        send_request(b"POST", "/bindings", &binding, b"204", NULL);
    }
    send_request(b"DELETE", "/bindings/src=shop;dstq=a%2Fb;key=new;args=", NULL, b"204", NULL);
    let location = "/bindings/src=shop;dstq=a%2Fb;key=new;args=q1w2e3";
    let listing = encode_list(&[&encode_binding(&["location", location], &["region", "us"])]);
    send_request(b"GET", "/bindings?src=shop&dstq=a%2Fb&key=new", NULL, b"200", &listing);
    send_request(b"DELETE", location, NULL, b"204", NULL);
    send_request(b"DELETE", "/queues/a%2Fb", NULL, b"400", NULL);

    let report = AnalysisHarness::new(builder.output).with_default_options().get_report("");
    let expected =
        json!({"key": "new", "destination": "a/b", "destination_type": "queue", "arguments": {"region": "eu"}});
    assert_eq!(report["exchanges"][0]["bindings"], json!([expected]));
    assert_eq!(report["queues"][0]["deleted"], false);
}
