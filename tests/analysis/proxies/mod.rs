//! Connections through a proxy: matching its two legs, silent peers behind it, and its idle timeout.

mod midstream_legs;

use amqpscope::base::Side::{self, Broker, Client};
use serde_json::Value as Json;

use crate::support::analysis::{AnalysisHarness, NO_ALARMS};
use crate::support::json::{as_array, contains_text};
use crate::support::packet::{Packet, build_pcap};
use crate::support::proxy::{add_upstream_legs, copy_to_upstream_leg, is_from_client, is_on_upstream_leg};
use crate::support::script::Script;

/// A TLS record with 19 bytes of application data, or of an encrypted alert.
const TLS_RECORD: &[u8] = b"\x17\x03\x03\x00\x130123456789abcdefghi";

fn analyze_packets(packets: &[Packet]) -> AnalysisHarness {
    AnalysisHarness::new(build_pcap(packets))
}

/// Returns the `heartbeat-timeout` of a client that gives up on a silent broker behind a proxy. `edit` changes the
/// packets of both legs from the start of the silence on.
fn find_timeout_behind_proxy(edit: impl FnOnce(&mut Vec<Packet>)) -> Json {
    let mut script = Script::start_consumer(10);
    let mut packets = add_upstream_legs(&std::mem::take(&mut script.packets));
    let mut silence =
        add_upstream_legs(&script.send_heartbeats(&[Client], 3, 5.0).advance_time(1.0).send_fin(Client).packets);
    edit(&mut silence);
    packets.extend(silence);
    analyze_packets(&packets).get_finding("heartbeat-timeout")
}

#[test]
fn tcp_ack_of_a_proxy_is_not_that_of_the_broker() {
    let stalled_node = find_timeout_behind_proxy(|_| ());
    assert!(contains_text(&stalled_node["fix"], "node at 198.51.100.2:5672: it was paused"), "{stalled_node}");

    let dead_host = find_timeout_behind_proxy(|packets| {
        packets.retain(|packet| is_from_client(packet) || !is_on_upstream_leg(packet));
    });
    assert!(contains_text(&dead_host["fix"], "host at 198.51.100.2:5672 did not answer TCP"), "{dead_host}");
    assert!(!dead_host.to_string().contains("still answers"), "{dead_host}");
}

#[test]
fn proxy_that_forwards_nothing_is_named() {
    let mut script = Script::start_consumer(10);
    let mut packets = add_upstream_legs(&std::mem::take(&mut script.packets));
    let mut downstream = script.clone();
    packets.extend(script.send_heartbeats(&[Broker], 3, 5.0).packets.iter().map(copy_to_upstream_leg));
    packets.append(&mut downstream.advance_time(16.0).send_fin(Client).packets);
    let finding = analyze_packets(&packets).get_finding("heartbeat-timeout");
    assert!(contains_text(&finding["fix"], "look at the proxy at 192.0.2.1:5672"), "{finding}");
}

#[test]
fn close_by_a_proxy_is_not_attributed_to_the_broker() {
    let mut script = Script::start_consumer(60);
    let mut packets = add_upstream_legs(&script.send_fin(Broker).packets);
    assert!(contains_text(&analyze_packets(&packets).get_finding("abrupt-close")["message"], "the broker ended"));
    packets.remove(packets.len() - 2);
    assert!(contains_text(&analyze_packets(&packets).get_finding("abrupt-close")["message"], "the proxy at 192.0.2.1"));
}

#[test]
fn fix_addresses_a_silent_broker_whose_timeout_comes_from_the_reconnect() {
    let mut script = Script::start_midstream();
    script.deliver_all(1, [5]).ack(1, 5).advance_time(25.0).send_fin(Client).connect("worker", 10);
    let finding = script.analyze().get_finding("heartbeat-timeout");
    assert!(contains_text(&finding["fix"], "the broker's node"), "{finding}");
}

#[test]
fn idle_timeout_close_at_the_start_claims_no_silence() {
    let whole = AnalysisHarness::from_fixture("amqp10/amqp10-proton-idle-timeout");
    let closes = whole.get_frames("method == close");
    let idle_close = closes.iter().find(|close| close["fields"].to_string().contains("idle")).unwrap();
    let close_packet = idle_close["packet"].as_u64().unwrap();
    let finding = whole.start_at_packet(close_packet as usize).get_finding("heartbeat-timeout");
    assert!(contains_text(&finding["message"], "began before the capture"), "{finding}");
    assert!(contains_text(&finding["fix"], "I/O loop"), "{finding}");
}

/// Builds two successive TLS connections, each of which `idle` leaves idle and ends.
fn build_encrypted_connections(idle: impl Fn(&mut Script) -> &mut Script) -> Vec<Packet> {
    let mut script = Script::start_midstream();
    for _ in 0..2 {
        script.open_tcp_connection().send(Client, b"\x16\x03\x01\x00\x04\x01\x00\x00\x00");
        idle(script.send_acked(Broker, TLS_RECORD).send_acked(Client, TLS_RECORD)).advance_time(5.0);
    }
    script.packets
}

#[test]
fn idle_cut_needs_no_decryption_on_either_leg() {
    for closer in Side::BOTH {
        let plain = build_encrypted_connections(|script| script.advance_time(25.0).send_fin(closer));
        let with_alert =
            build_encrypted_connections(|script| script.advance_time(25.0).send(closer, TLS_RECORD).send_fin(closer));
        for packets in [plain, with_alert] {
            let finding = analyze_packets(&packets).get_finding("idle-cut");
            assert!(contains_text(&finding["message"], "cut after 25 s"), "{finding}");
        }
    }
}

#[test]
fn idle_cut_on_both_encrypted_legs_counts_once() {
    let cut_by = |closer| build_encrypted_connections(|script| script.advance_time(25.0).send_fin(closer));
    let mut packets = cut_by(Broker);
    packets.extend(cut_by(Client).iter().map(copy_to_upstream_leg));
    packets.sort_by_key(|packet| packet.time);
    assert_eq!(analyze_packets(&packets).get_finding("idle-cut")["count"], 2);
}

#[test]
fn encrypted_heartbeat_timeout_or_clean_close_is_no_idle_cut() {
    let heartbeat_timeout = build_encrypted_connections(|script| {
        for _ in 0..4 {
            script.advance_time(5.0).send_acked(Broker, TLS_RECORD);
        }
        script.advance_time(5.0).send_reset(Broker)
    });
    let clean_close = build_encrypted_connections(|script| {
        script.advance_time(25.0).send(Client, TLS_RECORD).send(Broker, TLS_RECORD).send_reset(Broker)
    });
    for packets in [heartbeat_timeout, clean_close] {
        assert_eq!(analyze_packets(&packets).get_alarms(), NO_ALARMS);
    }
}

#[test]
fn idle_cut_of_a_consumer_is_found_on_the_upstream_leg_alone() {
    let mut script = Script::start_midstream();
    for _ in 0..2 {
        script.connect("worker", 0).open_channel(1).consume(1, "jobs").advance_time(4.0).send_fin(Client);
    }
    assert_eq!(script.analyze().get_alarms(), ["idle-cut proven"]);
}

#[test]
fn close_before_the_first_captured_data_ends_the_connection() {
    let mut script = Script::start_midstream();
    let report = script.send_fin(Broker).send(Client, TLS_RECORD).send_fin(Client).analyze().get_report("");
    assert_eq!(as_array(&report["connections"])[0]["end"]["by"], "broker", "{report}");
}
