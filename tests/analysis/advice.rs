//! Checks that costs and advice agree with the capture and with the broker's version.

use amqpscope::base::Side::{self, Broker, Client};
use amqpscope::wire::v091::MethodId::*;
use serde_json::Value as Json;

use crate::support::analysis::{AnalysisHarness, NO_ALARMS};
use crate::support::capture_builder::v091::{EMPTY_TABLE, TICKET, encode_short_string};
use crate::support::json::contains_text;
use crate::support::script::{Message, Script};

/// Starts with an open channel 1 on RabbitMQ `version`.
fn start_channel(version: &str) -> Script {
    let mut script = Script::start_midstream();
    script.connect_to_version(version).open_channel(1);
    script
}

fn get_fix(script: &Script, rule: &str) -> Json {
    script.analyze().get_finding(rule)["fix"].clone()
}

#[test]
fn waiting_for_confirms_is_advised_only_if_the_client_left_early() {
    for (closer, delay_seconds, advice) in [
        (Client, 0.01, "wait for all confirms"),
        (Broker, 0.01, "ended the connection first"),
        (Client, 9.0, "why the broker"),
    ] {
        let mut script = start_channel("4.2.5");
        script.select_confirms(1).publish(1, Message::with_id("a")).advance_time(delay_seconds).send_reset(closer);
        assert!(contains_text(&get_fix(&script, "unconfirmed-at-close"), advice), "{advice}");
    }
}

#[test]
fn alarm_reports_the_frames_and_confirms_that_wait_behind_it() {
    let mut script = start_channel("4.2.5");
    script.select_confirms(1).publish(1, Message::with_id("a")).block_connection();
    assert_eq!(get_fix(&script, "connection-blocked"), "free memory on the broker, usually by draining long queues");

    script.send_method(Client, 2, ChannelOpen, &[&[0]]).advance_time(9.0).start_connection_close(Client, 200, "");
    let analysis = script.send_fin(Client).analyze();
    assert_eq!(analysis.get_alarms(), ["connection-blocked confirmed"]);
    let expected = "blocked publish: channel.open, connection.close; the connection ended with 1 publish unconfirmed";
    assert!(contains_text(&analysis.get_finding("connection-blocked")["cost"], expected));
}

#[test]
fn reconnecting_is_advised_only_until_the_client_does() {
    let mut script = Script::start_consumer(60);
    script.start_connection_close(Broker, 320, "CONNECTION_FORCED - upgrade").send_reset(Broker);
    script.advance_time(1.0).connect("another", 60);
    assert!(contains_text(&get_fix(&script, "connection-error"), "reconnect"));

    let finding = script.advance_time(1.0).connect("worker", 60).analyze().get_finding("connection-error");
    assert!(!contains_text(&finding["fix"], "reconnect"));
    assert!(contains_text(&finding["cost"], "the client connected again after 2 s"));
}

#[test]
fn global_prefetch_is_shared_until_version_4_3_or_until_a_delivery_exceeds_it() {
    let hold_two_deliveries = |version| {
        let mut script = start_channel(version);
        script.set_global_prefetch(1, 2).consume(1, "video").deliver_all(1, [1]);
        script.use_consumer_tag("second").consume(1, "audio").deliver_all(1, [2]).send_heartbeats(&Side::BOTH, 7, 5.0);
        script
    };
    let mut script = hold_two_deliveries("4.2.5");
    assert_eq!(script.analyze().get_alarms(), ["prefetch-stall proven"; 2]);
    assert_eq!(script.deliver_all(1, [3]).analyze().get_alarms(), NO_ALARMS);
    // Now the second consumer alone has reached the limit.
    assert_eq!(script.send_heartbeats(&Side::BOTH, 7, 5.0).analyze().get_finding("prefetch-stall")["queue"], "audio");
    assert_eq!(hold_two_deliveries("4.3.0").analyze().get_alarms(), NO_ALARMS);
}

#[test]
fn global_prefetch_after_consume_is_too_late_from_version_4_3() {
    for (version, finding_count) in [("4.2.5", 0), ("4.3.0", 1)] {
        let analysis = start_channel(version).consume(1, "jobs").set_global_prefetch(1, 2).analyze();
        assert_eq!(analysis.get_findings("rule == unlimited-prefetch").len(), finding_count, "{version}");
    }
}

#[test]
fn transient_exchange_is_a_risk_only_before_version_4_2() {
    for (version, finding_count) in [("4.1.8", 1), ("4.2.5", 0)] {
        let mut script = start_channel(version);
        let [name, kind] = ["events", "fanout"].map(|text| encode_short_string(text.as_bytes()));
        script.send_method(Client, 1, ExchangeDeclare, &[TICKET, &name, &kind, &[0], EMPTY_TABLE]);
        script.send_method(Broker, 1, ExchangeDeclareOk, &[]);
        script.publish(1, Message { exchange: "events", ..Message::with_id("a") });
        let findings = script.analyze().get_findings("rule == durability-mismatch");
        assert_eq!(findings.len(), finding_count, "{version}");
        assert!(findings.iter().all(|finding| contains_text(&finding["fix"], "declare the exchange as durable")));
    }
}

#[test]
fn cancel_is_a_consumer_timeout_only_from_version_4_3() {
    for (version, rule) in [("4.2.5", "consumer-cancelled confirmed"), ("4.3.0", "consumer-timeout proven")] {
        let mut script = start_channel(version);
        script.set_prefetch(1, 10).consume(1, "jobs").deliver_all(1, [1]).send_heartbeats(&Side::BOTH, 61, 30.0);
        assert_eq!(script.cancel_by_broker(1).analyze().get_alarms(), [rule]);
    }
}

#[test]
fn lower_prefetch_is_advised_only_if_deliveries_waited_in_the_client() {
    for (last_tag, is_advised) in [(1, false), (5, true)] {
        let mut script = Script::start_consumer(0);
        let text =
            "PRECONDITION_FAILED - delivery acknowledgement on channel 1 timed out. Timeout value used: 1000 ms.";
        script.deliver_all(1, 1..=last_tag).advance_time(2.0).close_with_error(1, 406, text, BasicAck);
        assert_eq!(contains_text(&get_fix(&script, "consumer-timeout"), "lower the prefetch"), is_advised);
    }
}

#[test]
fn request_with_a_named_reply_queue_needs_no_confirms() {
    let count_findings = |script: &Script| script.analyze().get_findings("rule == no-confirms").len();
    let request = Message { reply_to: Some("replies"), ..Message::with_id("request") };

    let mut consumes_first = start_channel("4.2.5");
    assert_eq!(count_findings(consumes_first.consume(1, "replies").publish(1, request)), 0);
    assert_eq!(count_findings(consumes_first.publish(1, Message::with_id("event"))), 1);

    let mut publishes_first = start_channel("4.2.5");
    assert_eq!(count_findings(publishes_first.publish(1, request)), 1, "no such reply queue is known");
    assert_eq!(count_findings(publishes_first.consume(1, "replies")), 0);
}

#[test]
fn declare_mismatch_offers_a_policy_only_for_an_argument_that_it_can_set() {
    for (fixture, is_offered) in [("amqp091/declare-mismatch", true), ("clients/java-declare-mismatch", false)] {
        let finding = AnalysisHarness::from_fixture(fixture).get_finding("declare-mismatch");
        assert_eq!(contains_text(&finding["fix"], "policy"), is_offered, "{fixture}");
    }
}
