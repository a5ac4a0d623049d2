//! The coverage check: traffic beside a healthy connection that must prevent a pass, and traffic that must not.

use amqpscope::base::Side::{self, Broker, Client};
use amqpscope::capture::TcpFlags;
use amqpscope::wire::v091::MethodId;

use crate::support::capture_builder::v091::{encode_handshake, encode_method, encode_short_string};
use crate::support::capture_builder::{CaptureBuilder, Connection};
use crate::support::command::CommandOutput;
use crate::support::directory::TestDirectory;
use crate::support::json::get_rules;

const BROKER_ENDPOINT: &str = "192.0.2.1:5672";
/// Another port of the broker's host, as Docker maps one.
const MAPPED_ENDPOINT: &str = "192.0.2.1:32771";
const REMOTE_ENDPOINT: &str = "198.51.100.7:443";
const PROXY_ENDPOINT: &str = "198.51.100.8:3128";
const PROTOCOL_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
const UPGRADE_REQUEST: &[u8] = b"GET /ws HTTP/1.1\r\nUpgrade: websocket\r\n\r\n";
const UPGRADE_RESPONSE: &[u8] = b"HTTP/1.1 101 Switching Protocols\r\n\r\n";

type WriteTraffic<'a> = &'a dyn Fn(&mut CaptureBuilder);

/// Returns a connection to `server` whose TCP handshake is in the capture if `has_start` is set.
fn connect(builder: &mut CaptureBuilder, server: &str, has_start: bool) -> Connection {
    let mut connection = builder.create_connection().with_server(server);
    if has_start {
        builder.send_flags(&mut connection, Client, TcpFlags::SYN);
        builder.send_flags(&mut connection, Broker, TcpFlags::SYN | TcpFlags::ACK);
    }
    connection
}

/// Writes a connection to `server` with `writes` from alternating sides, starting with the client.
fn write_exchange(builder: &mut CaptureBuilder, server: &str, has_start: bool, writes: &[&[u8]]) {
    let mut connection = connect(builder, server, has_start);
    for (bytes, sender) in writes.iter().zip(Side::BOTH.into_iter().cycle()) {
        builder.send(&mut connection, sender, bytes);
    }
}

fn prefix_u16_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn encode_tls_record(content_type: u8, payload: &[u8]) -> Vec<u8> {
    [&[content_type, 3, 3][..], &prefix_u16_length(payload)].concat()
}

/// Encodes a record with a `ClientHello` that offers `alpn`, unless that is empty.
fn encode_client_hello(alpn: &[u8]) -> Vec<u8> {
    let extension = [&[0, 16][..], &prefix_u16_length(&prefix_u16_length(&encode_short_string(alpn)))].concat();
    let extensions = prefix_u16_length(if alpn.is_empty() { &[] } else { &extension });
    // The fields are the version, the random, an empty session id, one cipher suite and one compression method.
    let hello = [&[3, 3][..], &[7; 32], &[0], &[0, 2, 0x13, 1], &[1, 0], &extensions].concat();
    encode_tls_record(22, &[&[1, 0][..], &prefix_u16_length(&hello)].concat())
}

/// Writes a connection to an HTTP proxy, which tunnels a `ClientHello` with `alpn` to `target`.
fn write_tunneled_tls(builder: &mut CaptureBuilder, target: &str, alpn: &[u8]) {
    let request = format!("CONNECT {target} HTTP/1.1\r\n\r\n");
    let writes: [&[u8]; 3] = [request.as_bytes(), b"HTTP/1.1 200 OK\r\n\r\n", &encode_client_hello(alpn)];
    write_exchange(builder, PROXY_ENDPOINT, true, &writes);
}

/// Writes a TLS connection whose `ClientHello` has `alpn` and spans two segments.
fn write_tls(builder: &mut CaptureBuilder, server: &str, alpn: &[u8]) {
    let record = encode_client_hello(alpn);
    let application_data = encode_tls_record(23, &[9; 40]);
    write_exchange(builder, server, true, &[&record[..30], &[], &record[30..], &application_data, &application_data]);
}

/// Writes a connection to `server` of which only the segments without payload were captured.
fn write_lost_payload(builder: &mut CaptureBuilder, server: &str) {
    let mut connection = connect(builder, server, true);
    for side in Side::BOTH {
        connection.skip_bytes(side, 500);
        builder.send_flags(&mut connection, side, TcpFlags::ACK | TcpFlags::FIN);
    }
}

/// Writes a raw IP record of `bytes`, from which the snap length removed `truncated_length` bytes.
fn write_record(builder: &mut CaptureBuilder, bytes: &[u8], truncated_length: u32) {
    let length = bytes.len() as u32;
    let header = [builder.time.as_secs() as u32, builder.time.subsec_micros(), length, length + truncated_length];
    builder.output.extend([header.map(u32::to_le_bytes).as_flattened(), bytes].concat());
}

fn encode_ipv4(protocol: u8, payload: &[u8]) -> Vec<u8> {
    [&[0x45, 0, 0, 20 + payload.len() as u8, 0, 0, 0, 0, 64, protocol, 0, 0, 10, 0, 0, 1, 192, 0, 2, 1], payload]
        .concat()
}

/// Returns a directory in which `before.pcap` has the traffic before a healthy connection, and `after.pcap` after it.
fn write_captures(write_traffic: WriteTraffic<'_>) -> TestDirectory {
    let directory = TestDirectory::new();
    let write_healthy: WriteTraffic<'_> =
        &|builder| _ = builder.connect_with_handshake(&encode_handshake(b"api", 0, 60));
    for (name, writers) in
        [("before.pcap", [write_traffic, write_healthy]), ("after.pcap", [write_healthy, write_traffic])]
    {
        let mut builder = CaptureBuilder::default();
        writers.iter().for_each(|write| write(&mut builder));
        directory.write_file(name, builder.output);
    }
    directory
}

/// Asserts that the traffic makes every gate exit 2 with `expected_cause`, and raises only the note `expected_rule`.
#[track_caller]
fn assert_blocks_gate(expected_rule: &str, expected_cause: &str, write_traffic: WriteTraffic<'_>) {
    let directory = write_captures(write_traffic);
    for arguments in
        [&["check", "before.pcap"][..], &["snapshot", "after.pcap"], &["diff", "before.pcap", "after.pcap"]]
    {
        directory.run_amqpscope(arguments).assert_error(expected_cause);
    }
    directory.run_amqpscope(&["check", "--allow-incomplete", "before.pcap"]).assert_exit_code(0);
    let report = directory.run_amqpscope(&["report", "--json", "after.pcap"]).into_json();
    assert_eq!(report["capture"]["complete"], false);
    assert_eq!(get_rules(&report), [expected_rule]);
}

#[test]
fn undecrypted_tls_to_a_broker_host_blocks_unless_its_port_is_excluded() {
    let write_traffic: WriteTraffic<'_> = &|builder| write_tls(builder, MAPPED_ENDPOINT, b"");
    assert_blocks_gate("encrypted", "`--exclude-port 32771`", write_traffic);
    assert_blocks_gate("encrypted", "TLS on port 443", &|builder| write_tls(builder, REMOTE_ENDPOINT, b"amqp"));
    let record = encode_tls_record(23, &[9; 40]);
    assert_blocks_gate("encrypted", "TLS on port 32771", &|builder| {
        write_exchange(builder, MAPPED_ENDPOINT, false, &[&record, &record]);
    });

    let directory = write_captures(write_traffic);
    directory.write_file("empty.keys", "");
    directory.run_amqpscope(&["check", "--keylog", "empty.keys", "before.pcap"]).assert_error("TLS on port 32771");
    directory.run_amqpscope(&["report", "before.pcap"]).assert_stdout_contains("capture: 1 connection encrypted");
    directory.run_amqpscope(&["report", "--html", "-", "before.pcap"]).assert_stdout_contains("capture is incomplete");
    directory.run_amqpscope(&["check", "--exclude-port", "32771", "before.pcap"]).assert_exit_code(0);
    // This is the ephemeral port of the TLS client, which must not exclude its connection.
    directory.run_amqpscope(&["check", "--exclude-port", "40001", "before.pcap"]).assert_exit_code(2);
    directory.write_file("amqpscope.toml", "exclude_ports = [32771]");
    directory.run_amqpscope(&["check", "before.pcap"]).assert_exit_code(0);
}

#[test]
fn tls_through_a_proxy_to_an_amqp_port_or_a_broker_host_blocks() {
    let advice = "`--exclude-port 3128`";
    for target in ["mq.example.com:5671", "[2001:db8::1]:5671", MAPPED_ENDPOINT] {
        assert_blocks_gate("encrypted", advice, &|builder| write_tunneled_tls(builder, target, b""));
    }
    // The port 5671 is 22 * 256 + 39.
    let hello = encode_client_hello(b"");
    let socks_writes: [&[&[u8]]; 2] = [
        &[&[5, 1, 0], &[5, 0], &[5, 1, 0, 3, 2, b'm', b'q', 22, 39], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0], &hello],
        &[&[4, 1, 128, 3, 192, 0, 2, 1, 0], &[0, 90, 0, 0, 0, 0, 0, 0], &hello],
    ];
    for writes in socks_writes {
        assert_blocks_gate("encrypted", advice, &|builder| write_exchange(builder, PROXY_ENDPOINT, true, writes));
    }
}

#[test]
fn encapsulated_amqp_blocks() {
    let mask = [1, 2, 3, 4];
    let masked_header: Vec<_> = PROTOCOL_HEADER.iter().zip(mask.iter().cycle()).map(|(byte, key)| byte ^ key).collect();
    let client_frame = [&[0x82, 0x88][..], &mask, &masked_header].concat();
    let ack = encode_method(1, MethodId::BasicAck, &[&[0; 9]]);
    let server_frame = [&[0x82, ack.len() as u8][..], &ack].concat();
    let subprotocol_response = b"HTTP/1.1 101 OK\r\nSec-WebSocket-Protocol: AMQPWSB10\r\n\r\n";
    let cases: [(bool, &[&[u8]]); 5] = [
        (true, &[UPGRADE_REQUEST, subprotocol_response]),
        (true, &[UPGRADE_REQUEST, UPGRADE_RESPONSE, &client_frame]),
        (false, &[&[], &server_frame]),
        (true, &[b"CONNECT mq:5672 HTTP/1.1\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n", PROTOCOL_HEADER]),
        (
            true,
            &[
                &[5, 1, 0],
                &[5, 0],
                &[5, 1, 0, 1, 10, 0, 0, 9, 22, 40],
                &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0],
                PROTOCOL_HEADER,
            ],
        ),
    ];
    for (has_start, writes) in cases {
        assert_blocks_gate("not-decoded", "1 connection not decoded", &|builder| {
            write_exchange(builder, REMOTE_ENDPOINT, has_start, writes);
        });
    }
}

#[test]
fn connections_with_lost_or_undecodable_payload_block() {
    for server in [BROKER_ENDPOINT, MAPPED_ENDPOINT] {
        assert_blocks_gate("capture-gap", "lost in 1 gap", &|builder| write_lost_payload(builder, server));
    }
    assert_blocks_gate("capture-gap", "8 B lost in 1 gap", &|builder| {
        let mut connection = connect(builder, REMOTE_ENDPOINT, true);
        connection.skip_bytes(Client, PROTOCOL_HEADER.len() as u32);
        for (bytes, sender) in encode_handshake(b"api", 0, 60).iter().zip(Side::BOTH.into_iter().cycle()).skip(1) {
            builder.send(&mut connection, sender, bytes);
        }
    });
    let body_bytes = &[b'x'; 200][..];
    // The second header announces TLS inside AMQP 1.0.
    for (has_start, writes) in [(false, [body_bytes; 2]), (true, [b"AMQP\x02\x01\0\0"; 2])] {
        assert_blocks_gate("not-decoded", "1 connection not decoded", &|builder| {
            write_exchange(builder, BROKER_ENDPOINT, has_start, &writes);
        });
    }
}

#[test]
fn undissected_packets_block() {
    let short_tcp = encode_ipv4(6, &[0; 10]);
    let mpls_in_gre = encode_ipv4(47, &[0, 0, 0x88, 0x47]);
    assert_blocks_gate("snaplen", "inside the headers", &|builder| write_record(builder, &short_tcp[..10], 100));
    assert_blocks_gate("not-decoded", "1 packet not decoded", &|builder| write_record(builder, &short_tcp, 0));
    assert_blocks_gate("not-decoded", "1 packet not decoded", &|builder| write_record(builder, &mpls_in_gre, 0));

    let directory = write_captures(&|_| {});
    let mut builder = CaptureBuilder::default();
    write_record(&mut builder, &short_tcp, 0);
    // The file header ends with the link type. 105 is IEEE 802.11.
    builder.output[20] = 105;
    directory.write_file("wireless.pcap", builder.output);
    let output = directory.run_amqpscope(&["check", "before.pcap", "wireless.pcap"]);
    output.assert_error("1 packet not decoded").assert_stdout_contains("link type 105");
}

#[test]
fn unrelated_traffic_does_not_block() {
    let directory = write_captures(&|builder| {
        write_tls(builder, REMOTE_ENDPOINT, b"");
        write_tls(builder, "192.0.2.1:15671", b"h2");
        for (target, alpn) in [("example.com:443", &b""[..]), (REMOTE_ENDPOINT, b""), ("192.0.2.1:15671", b"h2")] {
            write_tunneled_tls(builder, target, alpn);
        }
        write_lost_payload(builder, REMOTE_ENDPOINT);
        write_exchange(builder, "192.0.2.1:15672", true, &[b"GET /api HTTP/1.1\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n"]);
        write_exchange(builder, "192.0.2.1:15674", true, &[UPGRADE_REQUEST, UPGRADE_RESPONSE, &[], b"\x82\x05hello"]);
        for has_start in [true, false] {
            write_exchange(builder, "192.0.2.1:6379", has_start, &[b"*1\r\n$4\r\nPING\r\n", b"+PONG\r\n"]);
        }
        // These are health checks, the second from a load balancer.
        write_exchange(builder, BROKER_ENDPOINT, true, &[]);
        write_exchange(builder, BROKER_ENDPOINT, true, &[b"PROXY UNKNOWN\r\n"]);
        for protocol in [1, 17] {
            write_record(builder, &encode_ipv4(protocol, &[0; 12]), 0);
        }
    });
    for capture in ["before.pcap", "after.pcap"] {
        let output = directory.run_amqpscope(&["check", "--fail-on", "note", capture]);
        output.assert_exit_code(0);
        directory.run_amqpscope(&["report", capture]).assert_stdout_contains("capture: complete");
    }
}

#[test]
fn stream_connection_is_named_but_does_not_block() {
    let peer_properties = [0, 0, 0, 12, 0, 0x11, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0];
    let directory = write_captures(&|builder| write_exchange(builder, "192.0.2.1:5552", true, &[&peer_properties]));
    directory.run_amqpscope(&["check", "after.pcap"]).assert_exit_code(0);
    let output = directory.run_amqpscope(&["report", "after.pcap"]);
    output.assert_stdout_contains("capture: 1 connection in RabbitMQ's stream protocol not decoded");
}

fn run_filtered_check(directory: &TestDirectory, filter: &str, capture: &str) -> CommandOutput {
    directory.run_amqpscope(&["check", "-Y", filter, capture])
}

#[test]
fn filter_on_names_must_select_traffic() {
    let directory = TestDirectory::new();
    for filter in [
        "queue == shop.odrers",
        "exchange == shpo",
        "rule == double-ack and vhost == prod",
        "client == api and user == nobody",
        "not address",
    ] {
        run_filtered_check(&directory, filter, super::SUITE).assert_error("the filter selects no traffic");
    }
    for filter in [
        "rule == double-ack",
        "queue == shop.orders and severity == error",
        "exchange == shop and client == api",
        "queue == shop.odrers or severity == error",
        "not queue == shop.odrers",
    ] {
        run_filtered_check(&directory, filter, super::SUITE).assert_exit_code(0);
    }
}

#[test]
fn finding_keeps_its_filter_fields_after_its_connections_are_evicted() {
    let mut builder = CaptureBuilder::default();
    // Each of the first connections settles tag 0, and all of them form one finding. The others evict them.
    for index in 0..3_200 {
        let is_faulty = index < 1_100;
        let name = if is_faulty { format!("worker-{}", 10_000 + index % 2) } else { "api".into() };
        let mut connection = builder.connect_with_handshake(&encode_handshake(name.as_bytes(), 0, 60));
        if is_faulty {
            builder.send(&mut connection, Client, &encode_method(1, MethodId::BasicAck, &[&[0; 9]]));
        }
        builder.send_flags(&mut connection, Client, TcpFlags::ACK | TcpFlags::FIN);
        builder.time += std::time::Duration::from_secs(1);
    }
    let directory = TestDirectory::new();
    directory.write_file("in.pcap", builder.output);
    let run_check = |filter| run_filtered_check(&directory, filter, "in.pcap");
    run_check("client == worker-10001 and vhost == \"/\" and address == 10.0.0.1:40002").assert_exit_code(1);
    run_check("client == api").assert_exit_code(0);
    run_check("connection == 1050").assert_error("too many distinct names or addresses");
}
