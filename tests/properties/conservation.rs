//! Every publish and every delivery on the wire is in exactly one count, also around a close.

use std::collections::BTreeSet;

use amqpscope::base::Side::{Broker, Client};
use amqpscope::wire::v091::MethodId::*;
use serde_json::Value as Json;

use crate::support::analysis::AnalysisHarness;
use crate::support::capture_builder::v091::{TICKET, encode_content_header, encode_short_string};
use crate::support::capture_builder::{CaptureBuilder, v10};
use crate::support::fixtures::{PcapRecords, find_key_log, list_all_captures};
use crate::support::json::{as_array, collect_field};
use crate::support::script::{Message, Script};

type ScriptAction = fn(&mut Script) -> &mut Script;

/// The fields of a `connection.close` or a `channel.close` with reply code 200.
const NORMAL_CLOSE: &[&[u8]] = &[&[0, 200], &[0], &[0; 4]];

/// Counts the publishes and the deliveries in `frames`, except on the second leg of a proxy and on the AMQP 1.0 links
/// that carry no application messages.
fn count_wire_messages(frames: &[Json], report: &Json) -> [u64; 2] {
    let legs = as_array(&report["connections"]).iter().filter(|connection| !connection["relay_of"].is_null());
    let leg_ids = collect_field(legs, "id");
    let mut service_links = BTreeSet::new();
    let mut counts = [0, 0];
    for frame in frames.iter().filter(|frame| !leg_ids.contains(&frame["connection"])) {
        let fields = &frame["fields"];
        let link = [&frame["connection"], &frame["from"], &frame["channel"], &fields["handle"]].map(Json::to_string);
        let is_message = match frame["method"].as_str().unwrap_or_default() {
            "basic.publish" | "basic.deliver" | "basic.get-ok" => true,
            "transfer" => fields["more"] != true && fields["aborted"] != true && !service_links.contains(&link),
            "attach" if ["/management", "$cbs", "coordinator"].iter().any(|node| fields.to_string().contains(node)) => {
                service_links.insert(link);
                false
            }
            _ => false,
        };
        counts[usize::from(frame["from"] == "broker")] += u64::from(is_message);
    }
    counts
}

/// Asserts that the connections, the publishers and queues, and the traces each account for every message frame.
/// Returns the numbers of publishes and deliveries.
#[track_caller]
fn assert_conservation(analysis: &AnalysisHarness, name: &str) -> [u64; 2] {
    let report = analysis.get_report("");
    let expected = count_wire_messages(&analysis.get_frames(""), &report);
    let sum = |entries: &[Json], pointer| -> u64 {
        entries.iter().map(|entry| entry.pointer(pointer).unwrap().as_u64().unwrap()).sum()
    };
    let [connections, publishers, queues] = ["connections", "publishers", "queues"].map(|key| as_array(&report[key]));
    assert_eq!([sum(connections, "/published"), sum(connections, "/delivered")], expected, "connections of {name}");
    assert_eq!([sum(publishers, "/messages"), sum(queues, "/deliveries/messages")], expected, "routes of {name}");

    let messages = analysis.get_messages("");
    assert_eq!(sum(&messages, "/deliveries"), expected[1], "deliveries in the traces of {name}");
    if messages.iter().all(|message| message["omitted_steps"].as_u64().unwrap_or(0) == 0) {
        let steps = messages.iter().flat_map(|message| as_array(&message["steps"]));
        let publishes = steps.filter(|step| step["step"] == "published" || step["step"] == "republished");
        assert_eq!(publishes.count() as u64, expected[0], "publishes in the traces of {name}");
    }
    expected
}

fn list_fates(analysis: &AnalysisHarness) -> Vec<Json> {
    collect_field(&analysis.get_messages(""), "fate")
}

#[test]
fn every_fixture_conserves_its_messages() {
    let mut total_count = 0;
    for path in list_all_captures().iter().filter(|path| find_key_log(path).is_none()) {
        let capture = std::fs::read(path).unwrap();
        let name = path.display().to_string();
        total_count += assert_conservation(&AnalysisHarness::new(capture.clone()), &name).iter().sum::<u64>();
        if path.extension().is_some_and(|extension| extension == "pcap") {
            // The capture can end within a message.
            let pcap = PcapRecords::parse(&capture);
            let first_part = pcap.build_file(&pcap.records[..pcap.records.len() * 2 / 3]);
            assert_conservation(&AnalysisHarness::new(first_part), &format!("the first part of {name}"));
        }
    }
    assert!(total_count > 1_000, "the fixtures have only {total_count} messages");
}

#[test]
fn publish_after_any_close_is_counted_and_discarded() {
    let closes: [(&str, ScriptAction); 7] = [
        ("connection.close", |script| script.send_method(Client, 0, ConnectionClose, NORMAL_CLOSE)),
        ("connection.close-ok", |script| {
            script.send_method(Client, 0, ConnectionClose, NORMAL_CLOSE).send_method(Broker, 0, ConnectionCloseOk, &[])
        }),
        ("the broker's connection.close", |script| script.send_method(Broker, 0, ConnectionClose, NORMAL_CLOSE)),
        ("channel.close", |script| script.send_method(Client, 1, ChannelClose, NORMAL_CLOSE)),
        ("channel.close-ok", |script| script.close_channel(1)),
        ("a channel error", |script| script.close_with_error(1, 404, "NOT_FOUND", QueueBind)),
        ("the broker's FIN", |script| script.send_fin(Broker)),
    ];
    for (name, close) in closes {
        let mut script = Script::start_consumer(60);
        close(script.publish(1, Message::with_id("a"))).publish(1, Message::with_id("b"));
        let analysis = script.publish(2, Message::with_id("c")).analyze();
        assert_eq!(assert_conservation(&analysis, name), [3, 0]);
        assert_eq!(list_fates(&analysis), ["open", "discarded", "discarded"], "after {name}");
        let expected_counts = match name {
            "connection.close" | "connection.close-ok" => vec![2],
            "channel.close" => vec![1],
            _ => vec![],
        };
        assert_eq!(
            collect_field(&analysis.get_findings("rule == publishes-discarded"), "count"),
            expected_counts,
            "{name}"
        );
    }
}

#[test]
fn delivery_that_crosses_a_close_is_counted_and_abandoned() {
    let closes: [ScriptAction; 2] =
        [|script| script.send_fin(Client), |script| script.close_with_error(1, 404, "NOT_FOUND", QueueBind)];
    for close in closes {
        let analysis = close(&mut Script::start_consumer(60)).deliver_all(1, [1]).analyze();
        assert_eq!(assert_conservation(&analysis, "a late delivery"), [0, 1]);
        let queue = &analysis.get_report("")["queues"][0];
        assert_eq!(as_array(&queue["consumers"]).len(), 1, "{queue}");
        assert_eq!(queue["deliveries"]["abandoned"], 1, "{queue}");
    }
}

#[test]
fn publish_without_its_body_is_counted() {
    let mut script = Script::start_consumer(60);
    script.send_method(Client, 1, BasicPublish, &[TICKET, &[0], &encode_short_string(b"jobs"), &[0]]);
    script.send(Client, &encode_content_header(1, 100, &[0, 0]));
    assert_eq!(assert_conservation(&script.analyze(), "a truncated publish"), [1, 0]);
    assert_eq!(list_fates(&script.analyze()), ["open"]);

    let analysis = script.publish(1, Message::with_id("a")).analyze();
    assert_eq!(assert_conservation(&analysis, "an interrupted publish"), [2, 0]);
    assert_eq!(list_fates(&analysis)[0], "discarded");
}

#[test]
fn transfer_after_the_end_of_its_session_or_connection_is_discarded() {
    for (performative, channel) in [("end", 1), ("close", 0)] {
        let mut builder = CaptureBuilder::default();
        let mut connection = builder.connect_with_handshake(&v10::encode_handshake(b"api", 60_000));
        builder.send(&mut connection, Client, &v10::encode_attach(1, 0, false, b"/queues/jobs"));
        builder.send(&mut connection, Broker, &v10::encode_attach(1, 0, true, b"/queues/jobs"));
        for (delivery_id, sender) in (0..).zip([Client, Broker]) {
            builder.send(
                &mut connection,
                sender,
                &v10::encode_frame(channel, &v10::encode_composite(performative, &[])),
            );
            let fields: [&[u8]; 3] = [&v10::encode_uint(0), &v10::encode_uint(delivery_id), &v10::encode_binary(b"t")];
            let body = v10::encode_described(v10::section::AMQP_VALUE, &v10::encode_uint(delivery_id));
            let transfer = [v10::encode_composite("transfer", &fields), body].concat();
            builder.send(&mut connection, Client, &v10::encode_frame(1, &transfer));
        }
        let analysis = AnalysisHarness::new(builder.output);
        assert_eq!(assert_conservation(&analysis, performative), [2, 0]);
        assert_eq!(list_fates(&analysis), ["discarded"; 2], "after {performative}");
        assert_eq!(analysis.get_finding("publishes-discarded")["count"], 2, "after {performative}");
    }
}
