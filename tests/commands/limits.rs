//! Malicious and very large captures, analyzed under a memory limit. amqpscope must report each [`Limit`] that it
//! reaches, and continue the analysis.
//!
//! The slow tests are ignored by default. `.ci/run` runs them, as does `tests/run limits:: -- --ignored`.

use std::ops::Range;
use std::time::Duration;

use amqpscope::base::Limit;
use amqpscope::base::Side::{Broker, Client};
use amqpscope::capture::TcpFlags;
use amqpscope::wire::v091::MethodId::*;
use serde_json::Value as Json;

use crate::support::capture_builder::v10::{self, section};
use crate::support::capture_builder::v091::{
    EMPTY_TABLE, FRAME_BODY, FRAME_METHOD, TICKET, encode_content, encode_content_header, encode_frame,
    encode_handshake, encode_method, encode_method_id, encode_short_string,
};
use crate::support::capture_builder::{CaptureBuilder, Connection, START_TIME};
use crate::support::command::{CommandOutput, build_command, get_binary_path, run_amqpscope};
use crate::support::compress_gzip;
use crate::support::directory::TestDirectory;
use crate::support::fixtures::PcapRecords;
use crate::support::json::{as_array, get_alarm_rules, get_rules};

/// The CPU time after which the kernel kills amqpscope. It only ends a runaway loop: the benchmark measures speed.
const CPU_LIMIT_SECONDS: u32 = 600;
/// The memory limit for a capture whose size must not affect memory use.
const BASELINE_MIB: u32 = 64;
const MIB: usize = 1 << 20;
/// The property flags of a content header without properties.
const NO_PROPERTIES: &[u8] = &[0; 2];
/// The largest value of a 32-bit size field.
const SIZE_4_GIB: [u8; 4] = [0xff; 4];

/// Runs amqpscope with `capture` on stdin. The process crashes if it allocates more than `memory_limit_mib`.
fn run_with_rlimits(memory_limit_mib: u32, arguments: &[&str], capture: &[u8]) -> CommandOutput {
    let script = format!("ulimit -d {} && ulimit -t {CPU_LIMIT_SECONDS} && exec \"$@\" -", memory_limit_mib << 10);
    let mut shell = build_command("sh");
    // RLIMIT_DATA counts writable mappings even if they are untouched, and mimalloc would commit 32 MiB per thread.
    shell.env("MIMALLOC_EAGER_COMMIT", "0").env("MIMALLOC_ARENA_EAGER_COMMIT", "0");
    CommandOutput::from_command(shell.args(["-c", &script, "sh"]).arg(get_binary_path()).args(arguments), capture)
}

fn get_report(memory_limit_mib: u32, capture: &[u8]) -> Json {
    run_with_rlimits(memory_limit_mib, &["report", "--json"], capture).into_json()
}

/// Builds a capture from the packets of `write_packets`, followed by a double ack on a new connection. A report that
/// contains this double ack proves that the analysis continued to the end.
fn build_capture(write_packets: impl FnOnce(&mut CaptureBuilder)) -> Vec<u8> {
    let mut builder = CaptureBuilder::default();
    write_packets(&mut builder);

    let mut connection = connect_v091(&mut builder);
    let ack = encode_method(1, BasicAck, &[&1_u64.to_be_bytes(), &[0]]);
    let reply_text = encode_short_string(b"PRECONDITION_FAILED - unknown delivery tag 1");
    let close = encode_method(1, ChannelClose, &[&406_u16.to_be_bytes(), &reply_text, &encode_method_id(BasicAck)]);
    builder.send(&mut connection, Client, &encode_consume(b"last"));
    builder.send(&mut connection, Broker, &encode_delivery(b"last", 1, b""));
    builder.send(&mut connection, Client, &ack.repeat(2));
    builder.send(&mut connection, Broker, &close);
    builder.output
}

/// Calls [`build_capture`] with one AMQP 0-9-1 connection, on which the client sends `bytes`.
fn build_v091_capture(bytes: &[u8]) -> Vec<u8> {
    build_capture(|builder| {
        let mut connection = connect_v091(builder);
        builder.send(&mut connection, Client, bytes);
    })
}

/// Calls [`build_capture`] with one AMQP 1.0 connection, on which the client attaches link 0 and sends `bytes`.
fn build_v10_capture(bytes: &[u8]) -> Vec<u8> {
    build_capture(|builder| {
        let mut connection = builder.connect_with_handshake(&v10::encode_handshake(b"worker", 60_000));
        builder.send(&mut connection, Client, &v10::encode_attach(1, 0, false, b"/queues/a"));
        builder.send(&mut connection, Broker, &v10::encode_attach(1, 0, true, b"/queues/a"));
        builder.send(&mut connection, Client, bytes);
    })
}

/// Asserts that `report` has a `limit-reached` finding for `limit`, and is marked incomplete if `limit` requires it.
#[track_caller]
fn assert_limit_reported(limit: Limit, report: &Json) {
    let findings = as_array(&report["findings"]).iter().filter(|finding| finding["rule"] == "limit-reached");
    let messages: Vec<_> = findings.map(|finding| finding["message"].as_str().unwrap()).collect();
    let is_reported = messages.iter().any(|message| message.contains(limit.get_description()));
    assert!(is_reported, "{limit:?} is not among the reached limits: {messages:?}");
    if limit.affects_coverage() {
        assert_eq!(report["capture"]["complete"], false, "the capture must be incomplete after {limit:?}");
    }
}

/// Asserts that `capture`, from [`build_capture`], reaches `limit`, and that its final double ack is the only alarm.
#[track_caller]
fn assert_reaches_limit(limit: Limit, memory_limit_mib: u32, capture: &[u8]) {
    let report = get_report(memory_limit_mib, capture);
    assert_limit_reported(limit, &report);
    let alarms = get_alarm_rules(&report);
    if limit == Limit::Channels {
        // The last connection's channel is beyond the limit, so only the broker's close is reported.
        assert_eq!(alarms, ["unknown-tag"]);
    } else {
        assert_eq!(alarms, ["double-ack"]);
    }
}

/// Opens a connection with an unlimited `frame-max`, and channel 1.
fn connect_v091(builder: &mut CaptureBuilder) -> Connection {
    builder.connect_with_handshake(&encode_handshake(b"worker", 0, 60))
}

/// Encodes a `basic.consume` from the queue `orders`, which needs no response.
fn encode_consume(consumer_tag: &[u8]) -> Vec<u8> {
    let no_wait = [0b1000];
    let queue = encode_short_string(b"orders");
    encode_method(1, BasicConsume, &[TICKET, &queue, &encode_short_string(consumer_tag), &no_wait, EMPTY_TABLE])
}

/// Encodes a `basic.deliver` with the routing key `orders`, and its content.
fn encode_delivery(consumer_tag: &[u8], delivery_tag: u64, body: &[u8]) -> Vec<u8> {
    let fields: [&[u8]; 4] =
        [&encode_short_string(consumer_tag), &delivery_tag.to_be_bytes(), &[0, 0], &encode_short_string(b"orders")];
    [encode_method(1, BasicDeliver, &fields), encode_content(1, NO_PROPERTIES, body)].concat()
}

/// Encodes a `basic.publish` to the default exchange, without content.
fn encode_publish(routing_key: &[u8]) -> Vec<u8> {
    encode_method(1, BasicPublish, &[TICKET, &[0], &encode_short_string(routing_key), &[0]])
}

/// Encodes a pre-settled AMQP 1.0 `transfer` whose delivery id equals `handle`.
fn encode_transfer(handle: u32, has_more: bool, sections: &[u8]) -> Vec<u8> {
    let handle = v10::encode_uint(handle);
    let delivery_tag = v10::encode_binary(b"tag");
    let settled = v10::encode_boolean(true);
    let fields: [&[u8]; 6] = [&handle, &handle, &delivery_tag, v10::NULL, &settled, &v10::encode_boolean(has_more)];
    v10::encode_frame(1, &[&v10::encode_composite("transfer", &fields), sections].concat())
}

/// Encodes a pcap record header for a packet of `length` bytes, one second after [`START_TIME`].
fn encode_record_header(length: u32) -> Vec<u8> {
    [START_TIME.as_secs() as u32 + 1, 0, length, length].map(u32::to_le_bytes).concat()
}

/// Spells `number` in syllables. amqpscope normalizes digits in a name, which would make all names equal.
fn generate_name(number: usize) -> Vec<u8> {
    const SYLLABLES: [&str; 10] = ["ka.", "lo.", "mi.", "nu.", "po.", "ri.", "su.", "to.", "vi.", "zo."];
    let name: String = number.to_string().bytes().map(|digit| SYLLABLES[usize::from(digit - b'0')]).collect();
    name.into_bytes()
}

/// Returns a range with 10% more elements than `limit` allows.
fn exceed_limit(limit: Limit) -> Range<usize> {
    0..limit.get_value() + limit.get_value() / 10
}

fn concatenate_bytes(chunks: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for chunk in chunks {
        bytes.extend_from_slice(&chunk);
    }
    bytes
}

#[test]
fn frame_with_a_4_gib_size_field_reaches_the_frame_size_limit() {
    let padding = vec![0; MIB];
    let method = [&[FRAME_METHOD, 0, 1][..], &SIZE_4_GIB, &encode_method_id(QueueDeclare), &padding].concat();
    assert_reaches_limit(Limit::FrameSize, BASELINE_MIB, &build_v091_capture(&method));

    // The rest of the frame header is followed by the descriptor of `flow` and the start of a very long list.
    let performative = [&SIZE_4_GIB[..], &[2, 0, 0, 1], &[0, 0x53, 0x13], &[0xd0, 0x7f], &padding].concat();
    assert_reaches_limit(Limit::FrameSize, BASELINE_MIB, &build_v10_capture(&performative));
}

#[test]
fn body_larger_than_the_memory_limit_is_not_buffered() {
    let capture = build_capture(|builder| {
        let mut connection = connect_v091(builder);
        let content_header = encode_content_header(1, u64::MAX, NO_PROPERTIES);
        let body_frame_header = [&[FRAME_BODY, 0, 1][..], &SIZE_4_GIB].concat();
        builder.send(&mut connection, Client, &[encode_publish(b"a"), content_header, body_frame_header].concat());
        builder.send(&mut connection, Client, &vec![0; 80 * MIB]);
    });
    assert_eq!(get_alarm_rules(&get_report(BASELINE_MIB, &capture)), ["double-ack"]);
    let frames = run_with_rlimits(BASELINE_MIB, &["frames", "--bodies"], &capture);
    frames.assert_exit_code(0).assert_stdout_contains("unknown delivery tag");
}

#[test]
fn deeply_nested_table_reaches_the_nesting_limit() {
    let inner_depths = (0..100_000_u32).rev();
    // Each level is a 32-bit size, the one-letter name `k` and the type tag `F`: 7 bytes.
    let table_levels = inner_depths.clone().map(|depth| [&(depth * 7 + 7).to_be_bytes()[..], b"\x01kF"].concat());
    let declare = encode_method(1, QueueDeclare, &[TICKET, &[0, 0], &concatenate_bytes(table_levels), EMPTY_TABLE]);

    // Each level is the format code of `list32`, a 32-bit size and a count of 1: 9 bytes.
    let list_levels = inner_depths.map(|depth| [&[0xd0][..], &(depth * 9 + 5).to_be_bytes(), &[0, 0, 0, 1]].concat());
    let list = [&concatenate_bytes(list_levels), v10::NULL].concat();
    let sections = [
        v10::encode_described(section::APPLICATION_PROPERTIES, &v10::encode_map(&[&v10::encode_string(b"k"), &list])),
        v10::encode_described(section::AMQP_VALUE, &list),
    ];
    for capture in [build_v091_capture(&declare), build_v10_capture(&encode_transfer(0, false, &sections.concat()))] {
        assert_reaches_limit(Limit::NestingDepth, BASELINE_MIB, &capture);
        for subcommand in ["frames", "messages"] {
            let output = run_with_rlimits(BASELINE_MIB, &[subcommand, "--json", "--bodies"], &capture);
            assert!(!output.into_json_lines().is_empty());
        }
    }
}

#[test]
fn decompression_bombs_and_deeply_nested_bodies_are_bounded() {
    const CONTENT_TYPE_AND_ENCODING_FLAGS: [u8; 2] = [0xc0, 0];
    let bodies = [
        ("application/json", "gzip", compress_gzip(&vec![b' '; MIB]).repeat(200)),
        ("application/json", "zstd", zstd::encode_all(&vec![b' '; 16 * MIB][..], 1).unwrap().repeat(100)),
        // Arrays of one element, nested 100,000 levels deep.
        ("application/json", "", vec![b'['; 100_000]),
        ("application/msgpack", "", vec![0x91; 100_000]),
        ("application/cbor", "", vec![0x81; 100_000]),
        // Arrays whose length field is 2^32 - 1.
        ("application/msgpack", "", vec![0xdd, 0xff, 0xff, 0xff, 0xff]),
        ("application/cbor", "", vec![0x9a, 0xff, 0xff, 0xff, 0xff]),
    ];
    let publishes = bodies.iter().map(|(content_type, content_encoding, body)| {
        let values = [content_type, content_encoding].map(|value| encode_short_string(value.as_bytes())).concat();
        let properties = [&CONTENT_TYPE_AND_ENCODING_FLAGS[..], &values].concat();
        [encode_publish(b"a"), encode_content(1, &properties, body)].concat()
    });
    let capture = build_v091_capture(&concatenate_bytes(publishes));
    let output = run_with_rlimits(BASELINE_MIB, &["messages", "--json", "--bodies", "--body-limit", "1MiB"], &capture);
    // The additional message is the one that is acked twice.
    assert_eq!(output.into_json_lines().len(), bodies.len() + 1);
}

fn assert_syn_flood_is_bounded(syn_count: usize) {
    let capture = build_capture(|builder| {
        for _ in 0..syn_count {
            let mut connection = builder.create_connection();
            builder.send_flags(&mut connection, Client, TcpFlags::SYN);
        }
    });
    assert_reaches_limit(Limit::UnknownFlows, 256, &capture);
}

#[test]
fn syn_flood_reaches_the_unknown_flow_limit() {
    assert_syn_flood_is_bounded(exceed_limit(Limit::UnknownFlows).len());
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn million_syns_use_bounded_memory() {
    assert_syn_flood_is_bounded(1_000_000);
}

/// Builds a capture with `flow_count` connections, each with a 100-byte hole and then `mib_per_flow` MiB of data.
fn build_capture_with_holes(flow_count: usize, mib_per_flow: usize) -> Vec<u8> {
    let content_header = encode_content_header(1, MIB as u64, NO_PROPERTIES);
    let message = [encode_publish(b"a"), content_header, encode_frame(FRAME_BODY, 1, &vec![0; MIB])].concat();
    build_capture(|builder| {
        for _ in 0..flow_count {
            let mut connection = connect_v091(builder);
            connection.skip_bytes(Client, 100);
            builder.send(&mut connection, Client, &message.repeat(mib_per_flow));
        }
    })
}

#[test]
fn unfilled_hole_reaches_the_flow_buffer_limit() {
    assert_reaches_limit(Limit::FlowBuffer, BASELINE_MIB, &build_capture_with_holes(1, 80));
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn holes_in_many_flows_reach_the_total_buffer_limit() {
    assert_reaches_limit(Limit::TotalFlowBuffers, 192, &build_capture_with_holes(30, 10));
}

#[test]
fn non_monotonic_timestamps_are_tolerated() {
    // Each function maps a packet's index to the seconds of its timestamp.
    let clocks: [fn(u32) -> u32; 4] =
        [|index| 1_700_000_000 - index * 3600, |index| u32::MAX - index, |index| index % 2 * u32::MAX, |_| 0];
    for get_seconds in clocks {
        let mut pcap = PcapRecords::from_fixture("amqp091/double-ack.pcap");
        for (record, index) in pcap.records.iter_mut().zip(0..) {
            record[..4].copy_from_slice(&get_seconds(index).to_le_bytes());
        }
        let capture = pcap.build_file(&pcap.records);
        assert!(get_rules(&get_report(BASELINE_MIB, &capture)).contains(&"double-ack"));
        for subcommand in ["report", "frames", "messages"] {
            run_with_rlimits(BASELINE_MIB, &[subcommand], &capture)
                .assert_exit_code(0)
                .assert_stdout_contains("orders");
        }
    }
}

#[test]
fn record_with_a_4_gib_length_reaches_the_packet_size_limit() {
    let capture = [build_capture(|_| {}), encode_record_header(u32::MAX), vec![0; 100]].concat();
    assert_eq!(get_alarm_rules(&get_report(BASELINE_MIB, &capture)), ["double-ack"]);
    let expected = format!("limit of {}", Limit::PacketSize.format_value());
    run_with_rlimits(BASELINE_MIB, &["report"], &capture).assert_exit_code(0).assert_stdout_contains(&expected);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn terabyte_decompression_bomb_reaches_the_expansion_limit() {
    let compress = |bytes: Vec<u8>| zstd::encode_all(&bytes[..], 3).unwrap();
    let record = [encode_record_header(8 * MIB as u32), vec![0; 8 * MIB]].concat();
    // 16,384 zstd frames of 64 MiB each decompress to 1 TiB.
    let bomb = compress(record.repeat(8)).repeat(16_384);
    assert_reaches_limit(Limit::DecompressionRatio, 192, &[compress(build_capture(|_| {})), bomb].concat());
}

#[test]
fn incomplete_datagrams_reach_the_fragment_limit() {
    const PAYLOAD_SIZE: u16 = 1000;
    const TOTAL_LENGTH: u16 = 20 + PAYLOAD_SIZE;
    const MORE_FRAGMENTS: u16 = 0x2000;
    let capture = build_capture(|builder| {
        for identification in exceed_limit(Limit::Fragments) {
            // The IPv4 header of the first fragment of a TCP segment from 10.0.0.1 to 10.0.0.2.
            let header = [0x4500, TOTAL_LENGTH, identification as u16, MORE_FRAGMENTS, 0x4006, 0, 0x0a00, 1, 0x0a00, 2];
            builder.output.extend(encode_record_header(TOTAL_LENGTH.into()));
            builder.output.extend(header.map(u16::to_be_bytes).concat());
            builder.output.extend(vec![0; PAYLOAD_SIZE.into()]);
        }
        builder.time += Duration::from_secs(1);
    });
    assert_reaches_limit(Limit::Fragments, BASELINE_MIB, &capture);
}

#[test]
fn incomplete_deliveries_reach_the_transfer_limit() {
    let section_start = v10::encode_described(section::DATA, &[]);
    let transfers = exceed_limit(Limit::Transfers).map(|handle| encode_transfer(handle as u32, true, &section_start));
    assert_reaches_limit(Limit::Transfers, BASELINE_MIB, &build_v10_capture(&concatenate_bytes(transfers)));
}

#[test]
fn distinct_findings_reach_the_finding_limit() {
    // The broker cancels one consumer on each of many queues, and each queue gets its own finding.
    let capture = build_capture(|builder| {
        let mut connection = connect_v091(builder);
        for index in exceed_limit(Limit::Findings) {
            let name = encode_short_string(&generate_name(index));
            let consume = encode_method(1, BasicConsume, &[TICKET, &name, &name, &[0], EMPTY_TABLE]);
            builder.send(&mut connection, Client, &consume);
            builder.send(&mut connection, Broker, &encode_method(1, BasicConsumeOk, &[&name]));
            builder.send(&mut connection, Broker, &encode_method(1, BasicCancel, &[&name, &[1]]));
        }
    });
    let report = get_report(BASELINE_MIB, &capture);
    assert_limit_reported(Limit::Findings, &report);
    assert!(get_rules(&report).contains(&"double-ack"));
}

#[test]
fn too_many_input_files_are_rejected() {
    // The count is checked before a file is opened, so any short path that exists will do.
    let mut arguments = vec!["report"];
    arguments.extend(exceed_limit(Limit::Files).map(|_| "tls"));
    run_amqpscope(&arguments).assert_error("mergecap");
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn large_key_log_reaches_the_key_limit() {
    let directory = TestDirectory::new();
    let lines = exceed_limit(Limit::TlsSecrets).map(|index| format!("CLIENT_RANDOM {index:064x} {index:096x}\n"));
    directory.write_file("tls.keys", lines.collect::<String>());
    let key_log = directory.get_path("tls.keys");
    // amqpscope reads at most 64 MiB of the key log with each batch of packets, so the capture spans several batches.
    let capture = build_capture_with_holes(1, 2);
    let output = run_with_rlimits(1024, &["report", "--json", "--keylog", key_log.to_str().unwrap()], &capture);
    assert_limit_reported(Limit::TlsSecrets, &output.into_json());
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn distinct_clients_reach_the_client_limit() {
    let capture = build_capture(|builder| {
        for index in exceed_limit(Limit::Clients) {
            builder.connect_with_handshake(&encode_handshake(&generate_name(index), 0, 60));
        }
    });
    assert_reaches_limit(Limit::Clients, 256, &capture);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn open_connections_reach_the_connection_limit() {
    let handshake = encode_handshake(b"worker", 0, 60);
    let capture = build_capture(|builder| {
        for _ in 0..Limit::Connections.get_value() * 3 / 2 {
            builder.connect_with_handshake(&handshake);
        }
    });
    assert_reaches_limit(Limit::Connections, 4096, &capture);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn open_channels_reach_the_channel_limit() {
    let channels = 2..60;
    let opens = concatenate_bytes(channels.clone().map(|channel| encode_method(channel, ChannelOpen, &[&[0]])));
    let open_oks = concatenate_bytes(channels.map(|channel| encode_method(channel, ChannelOpenOk, &[&[0; 4]])));
    let capture = build_capture(|builder| {
        for _ in exceed_limit(Limit::Channels).step_by(50) {
            let mut connection = connect_v091(builder);
            builder.send(&mut connection, Client, &opens);
            builder.send(&mut connection, Broker, &open_oks);
        }
    });
    assert_reaches_limit(Limit::Channels, 1024, &capture);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn consumers_reach_the_consumer_limit() {
    let consumes = exceed_limit(Limit::Consumers).map(|index| encode_consume(&generate_name(index)));
    assert_reaches_limit(Limit::Consumers, 1024, &build_v091_capture(&concatenate_bytes(consumes)));
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn declared_queues_reach_the_topology_limit() {
    let durable_and_no_wait = [0b1_0010];
    let declares = exceed_limit(Limit::Topology).map(|index| {
        let queue = encode_short_string(&generate_name(index));
        encode_method(1, QueueDeclare, &[TICKET, &queue, &durable_and_no_wait, EMPTY_TABLE])
    });
    assert_reaches_limit(Limit::Topology, 1024, &build_v091_capture(&concatenate_bytes(declares)));
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn unacked_deliveries_reach_the_unsettled_limit() {
    // The tag follows the frame header (7 bytes), the method id (4) and the consumer tag (2).
    const TAG_OFFSET: usize = 13;
    // Patching one encoded delivery is much faster in a debug build than encoding millions.
    let mut delivery = encode_delivery(b"c", 0, b"");
    let mut deliveries = Vec::new();
    for index in exceed_limit(Limit::UnsettledTags) {
        delivery[TAG_OFFSET..][..8].copy_from_slice(&(index as u64 + 1).to_be_bytes());
        deliveries.extend_from_slice(&delivery);
    }
    let capture = build_capture(|builder| {
        let mut connection = connect_v091(builder);
        builder.send(&mut connection, Client, &encode_consume(b"c"));
        builder.send(&mut connection, Broker, &deliveries);
    });
    assert_reaches_limit(Limit::UnsettledTags, 768, &capture);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn deep_backlog_reaches_the_limit_on_pending_messages() {
    let bodies: Vec<_> = (1..=1_500_000).map(generate_name).collect();
    let publish = encode_publish(b"orders");
    let publishes = bodies.iter().map(|body| [&publish[..], &encode_content(1, NO_PROPERTIES, body)].concat());
    let deliveries = bodies.iter().zip(1..).map(|(body, tag)| encode_delivery(b"c", tag, body));
    let capture = build_capture(|builder| {
        let mut connection = connect_v091(builder);
        builder.send(&mut connection, Client, &concatenate_bytes(publishes.chain([encode_consume(b"c")])));
        builder.send(&mut connection, Broker, &concatenate_bytes(deliveries));
    });
    // The deliveries are never acked, so their tags take most of this memory.
    assert_reaches_limit(Limit::PendingMessages, 512, &capture);
}
