//! What is inferred about a connection whose setup precedes the capture, and that healthy traffic raises nothing.

use amqpscope::base::Side::{self, Broker, Client};
use amqpscope::wire::v091::MethodId::*;
use serde_json::{Value as Json, json};

use crate::support::analysis::{AnalysisHarness, NO_ALARMS};
use crate::support::json::{as_array, contains_text, get_rules};
use crate::support::script::{Message, Script};

fn get_consumer(script: &Script) -> Json {
    let report = script.analyze().get_report("");
    as_array(&report["queues"]).iter().flat_map(|queue| as_array(&queue["consumers"])).next().unwrap().clone()
}

#[track_caller]
fn assert_only_midstream_note(script: &Script) {
    assert_eq!(get_rules(&script.analyze().get_report("")), ["joined-midstream"]);
}

/// Returns a consumer with a backlog and a prefetch of 3, which takes 100 ms per message and holds tags 110 to 112.
fn start_saturated_consumer() -> Script {
    let mut script = Script::start_midstream();
    script.deliver_all(1, 100..103);
    for tag in 100..110 {
        script.advance_time(0.1).ack(1, tag).deliver_all(1, [tag + 3]);
    }
    script
}

/// Publishes one message with a unique id for each of `indexes`, at intervals of `interval_seconds`.
fn publish_all(script: &mut Script, indexes: std::ops::Range<u64>, interval_seconds: f64) {
    for index in indexes {
        script.advance_time(interval_seconds).publish(1, Message::with_id(&index.to_string()));
    }
}

fn confirm(script: &mut Script, number: u64) {
    script.send_method(Broker, 1, BasicAck, &[&number.to_be_bytes(), &[0]]);
}

#[test]
fn prefetch_is_inferred_from_a_plateau_until_a_delivery_exceeds_it() {
    let mut script = start_saturated_consumer();
    let consumer = get_consumer(&script);
    assert_eq!((&consumer["prefetch"], &consumer["inferred_facts"]), (&json!(3), &json!(["prefetch"])));
    assert_eq!(get_consumer(script.deliver_all(1, [113]))["prefetch"], Json::Null);
}

#[test]
fn repeated_peak_of_a_consumer_that_keeps_up_is_no_prefetch() {
    for (reply_to, idle_seconds) in [(None, 0.5), (Some("replies"), 0.001)] {
        let mut script = Script::start_midstream();
        for tag in 1..20 {
            let id = tag.to_string();
            script.deliver(1, tag, Message { reply_to, ..Message::with_id(&id) });
            script.advance_time(0.1).ack(1, tag).advance_time(idle_seconds);
        }
        assert_eq!(get_consumer(&script)["prefetch"], Json::Null, "{reply_to:?}");
    }
}

#[test]
fn unknown_ack_mode_has_no_peak_until_the_first_ack() {
    let mut script = Script::start_midstream();
    let report = script.deliver_all(1, 1..=19).analyze().get_report("");
    assert_eq!(report["queues"][0]["deliveries"]["peak_unacked"], 0);
    assert_eq!(get_consumer(&script)["manual_ack"], Json::Null);

    let report = script.ack(1, 1).analyze().get_report("");
    assert_eq!(report["queues"][0]["deliveries"]["peak_unacked"], 19);
}

#[test]
fn automatic_acks_are_inferred_until_the_consumer_acks() {
    let mut script = Script::start_midstream();
    for tag in 1..=100 {
        script.advance_time(0.5).deliver_all(1, [tag]);
    }
    let consumer = get_consumer(&script);
    assert_eq!((&consumer["manual_ack"], &consumer["inferred_facts"]), (&json!(false), &json!(["ack-mode"])));
    assert_eq!(get_consumer(script.ack_multiple(1, 100))["manual_ack"], true);
    assert_only_midstream_note(&script);
}

#[test]
fn consumer_that_stops_at_its_peak_is_a_suspected_stall() {
    let mut script = start_saturated_consumer();
    let finding = script.send_heartbeats(&Side::BOTH, 7, 5.0).analyze().get_finding("prefetch-stall");
    assert_eq!(finding["confidence"], "suspected");
    assert!(contains_text(&finding["message"], "3 deliveries, probably its whole window"));
    assert_only_midstream_note(script.deliver_all(1, [113]));

    let mut drained = start_saturated_consumer();
    assert_only_midstream_note(drained.ack(1, 110).send_heartbeats(&Side::BOTH, 7, 5.0));
}

#[test]
fn consumer_that_never_acks_is_stalled_only_if_messages_wait() {
    for (publish_count, finding_count) in [(3, 0), (10, 1)] {
        let mut script = Script::start_midstream();
        for index in 0..3 {
            publish_all(&mut script, index..index + 1, 0.001);
            script.deliver(2, index + 1, Message::with_id(&index.to_string()));
        }
        publish_all(&mut script, 3..publish_count, 0.001);
        let analysis = script.send_heartbeats(&Side::BOTH, 7, 5.0).analyze();
        assert_eq!(analysis.get_findings("rule == prefetch-stall").len(), finding_count, "{publish_count} publishes");
        assert_eq!(analysis.get_alarms(), NO_ALARMS);
    }
}

#[test]
fn tag_that_an_ordered_consumer_skips_is_a_suspected_stuck_delivery() {
    let run_consumer = |ack_order: [u64; 8]| {
        let mut script = Script::start_midstream();
        script.deliver_all(1, 5..=10);
        for tag in ack_order {
            script.ack(1, tag);
        }
        script.ack(1, 10).send_heartbeats(&Side::BOTH, 7, 5.0);
        script
    };
    let mut ordered = run_consumer([1, 3, 4, 5, 6, 7, 8, 9]);
    let finding = ordered.analyze().get_finding("stuck-delivery");
    assert_eq!(finding["confidence"], "suspected");
    assert!(contains_text(&finding["message"], "tag 2 "));

    assert_only_midstream_note(ordered.ack(1, 2).send_heartbeats(&Side::BOTH, 1, 5.0));
    assert_only_midstream_note(&run_consumer([1, 3, 4, 6, 5, 7, 8, 9]));
}

#[test]
fn publishes_after_the_last_confirm_are_counted() {
    let analysis = AnalysisHarness::from_fixture("clients/unconfirmed-midstream");
    let finding = analysis.get_finding("unconfirmed-at-close");
    assert_eq!((&finding["count"], &finding["confidence"]), (&json!(252), &json!("proven")));
    assert!(!contains_text(&finding["fix"], "wait for"));
    assert_eq!(
        analysis.get_report("")["connections"][0]["channels"][0]["inferred_facts"],
        json!(["confirm-numbering"])
    );
}

/// However many publishes were in flight at the start, none is left over once the broker has confirmed them all.
#[test]
fn inferred_numbering_leaves_no_confirmed_publish_over() {
    for in_flight_count in [0, 1, 7] {
        let mut script = Script::start_midstream();
        for index in 0..20 {
            publish_all(&mut script, index..index + 1, 0.01);
            // Each pair of confirms is swapped, as between two queues.
            if index % 2 == 1 {
                confirm(&mut script, 500 + index - in_flight_count);
                confirm(&mut script, 500 + index - in_flight_count - 1);
            }
        }
        for number in 520 - in_flight_count..520 {
            confirm(&mut script, number);
        }
        assert_only_midstream_note(script.close_channel(1));
        let publisher = &script.analyze().get_report("")["publishers"][0];
        assert!(publisher["confirm_time"].is_null() && publisher["inferred_confirm_time"].is_object());
    }
}

#[test]
fn earlier_alarm_is_suspected_only_with_a_second_sign() {
    let finding = AnalysisHarness::from_fixture("clients/alarm-before-capture").get_finding("connection-blocked");
    assert_eq!(finding["confidence"], "suspected");
    assert!(contains_text(&finding["message"], "389 publishes"));

    let mut script = Script::start_midstream();
    for round in 0..8 {
        publish_all(&mut script, round * 5..round * 5 + 5, 1.0);
        script.send_heartbeats(&[Broker], 1, 0.0);
    }
    assert_only_midstream_note(&script);

    script.send_method(Client, 2, ChannelOpen, &[&[0]]).send_heartbeats(&Side::BOTH, 3, 5.0);
    assert_eq!(script.analyze().get_finding("connection-blocked")["confidence"], "suspected");

    let finding = script.send_method(Broker, 0, ConnectionUnblocked, &[]).analyze().get_finding("connection-blocked");
    assert_eq!((&finding["confidence"], &finding["count"]), (&json!("confirmed"), &json!(1)));
}

#[test]
fn client_that_is_silent_for_the_whole_capture_exceeds_the_inferred_timeout() {
    let mut script = Script::start_midstream();
    let finding = script.deliver_all(1, [5]).send_heartbeats(&[Broker], 4, 5.0).analyze().get_finding("heartbeat-gap");
    assert!(contains_text(&finding["message"], "the client sent nothing for at least 20 s"));
    assert_eq!(script.advance_time(1.0).send_reset(Broker).analyze().get_alarms(), ["heartbeat-timeout proven"]);
}
