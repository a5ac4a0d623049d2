//! Rules that depend on elapsed time: heartbeats, stalled consumers and disconnects.

mod inference;

use std::time::Duration;

use amqpscope::base::Side::{self, Broker, Client};

use crate::support::analysis::{AnalysisHarness, NO_ALARMS};
use crate::support::json::contains_text;
use crate::support::script::{Message, Script};

#[test]
fn heartbeat_gap_starts_after_one_and_a_half_timeouts() {
    for (idle_seconds, alarm_count) in [(14, 0), (16, 1)] {
        let mut script = Script::start_consumer(10);
        script.send_heartbeats(&[Broker], idle_seconds, 1.0).send_heartbeats(&[Client], 1, 0.1);
        assert_eq!(script.analyze().get_alarms().len(), alarm_count, "idle for {idle_seconds} s");
    }
}

#[test]
fn midstream_timeout_is_inferred_from_the_heartbeat_interval() {
    let mut script = Script::start_midstream();
    script.deliver_all(1, [5]).ack(1, 5).send_heartbeats(&Side::BOTH, 3, 5.0).send_heartbeats(&[Broker], 4, 5.0);
    assert!(contains_text(
        &script.analyze().get_finding("heartbeat-gap")["message"],
        "the client sent nothing for 20 s; the heartbeat timeout seems to be 10 s"
    ));
    script.advance_time(1.0).send_reset(Broker);
    assert_eq!(script.analyze().get_alarms(), ["heartbeat-timeout proven"]);
}

#[test]
fn midstream_timeout_falls_back_to_the_option_or_the_next_handshake() {
    let mut script = Script::start_midstream();
    script.deliver_all(1, [5]).ack(1, 5);
    for tag in 6..=30 {
        script.advance_time(1.0).deliver_all(1, [tag]);
    }
    let mut analysis = script.send_reset(Broker).analyze();
    assert!(contains_text(
        &analysis.get_finding("abrupt-close")["message"],
        "sent nothing for 25 s: a heartbeat timeout is the likely cause"
    ));

    analysis.options.model.heartbeat_timeout = Some(Duration::from_secs(10));
    assert_eq!(analysis.get_alarms(), ["heartbeat-timeout proven"]);

    script.advance_time(1.0).connect("worker", 10);
    assert_eq!(script.analyze().get_alarms(), ["heartbeat-timeout proven"]);
}

#[test]
fn heartbeat_timeout_is_detected_in_a_midstream_fixture() {
    let analysis = AnalysisHarness::from_fixture("amqp091/heartbeat-timeout").start_at_packet(28);
    assert_eq!(analysis.get_alarms(), ["heartbeat-timeout proven"]);
}

#[test]
fn reset_before_two_timeouts_is_an_abrupt_close() {
    let mut script = Script::start_consumer(10);
    script.send_heartbeats(&[Broker], 2, 5.0).send_reset(Broker);
    assert_eq!(script.analyze().get_alarms(), ["abrupt-close proven"]);
}

#[test]
fn uncaptured_heartbeats_are_not_a_heartbeat_gap() {
    let mut script = Script::start_consumer(10);
    script.omit_from_capture(|script| script.send_heartbeats(&Side::BOTH, 20, 5.0));
    script.send_heartbeats(&Side::BOTH, 3, 5.0);
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);
}

#[test]
fn heartbeat_gap_during_a_capture_wide_idle_period_is_only_suspected() {
    let mut script = Script::start_consumer(10);
    let analysis = script.advance_time(3_600.0).send_heartbeats(&Side::BOTH, 3, 5.0).analyze();
    assert_eq!(analysis.get_alarms(), NO_ALARMS);
    let findings = analysis.get_findings("rule == heartbeat-gap");
    assert!(!findings.is_empty());
    assert!(findings.iter().all(|finding| contains_text(&finding["missing"], "paused")));
}

#[test]
fn blocked_client_has_no_heartbeat_gap_and_its_acks_are_counted() {
    let mut script = Script::start_consumer(10);
    script.deliver_all(1, 1..=2).block_connection().ack_multiple(1, 2).send_heartbeats(&[Broker], 10, 5.0);
    let analysis = script.analyze();
    assert_eq!(analysis.get_alarms(), ["connection-blocked confirmed"]);
    let cost = &analysis.get_finding("connection-blocked")["cost"];
    assert!(contains_text(cost, "50 s; stuck behind the blocked publish: the acks of at least 2 deliveries"));
}

#[test]
fn abrupt_close_is_a_warning_only_with_unsettled_deliveries() {
    let settled = Script::start_consumer(60).deliver_all(1, [1]).ack(1, 1).send_fin(Client).analyze();
    assert_eq!(settled.get_finding("abrupt-close")["severity"], "note");
    let unsettled = Script::start_consumer(60).deliver_all(1, [1]).send_fin(Client).analyze();
    assert_eq!(unsettled.get_alarms(), ["abrupt-close proven"]);
}

#[test]
fn prefetch_stall_is_withdrawn_for_a_consistently_slow_consumer() {
    let mut script = Script::start_midstream();
    script.connect("worker", 10).open_channel(1).set_prefetch(1, 1).consume(1, "jobs");
    script.deliver_all(1, [1]).send_heartbeats(&Side::BOTH, 8, 5.0);
    assert_eq!(script.analyze().get_alarms(), ["prefetch-stall proven"]);
    script.ack(1, 1).deliver_all(1, [2]).send_heartbeats(&Side::BOTH, 9, 5.0);
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);
}

#[test]
fn broker_cancel_after_30_minutes_is_a_consumer_timeout() {
    let mut script = Script::start_consumer(60);
    let analysis = script.deliver_all(1, [1]).send_heartbeats(&Side::BOTH, 61, 30.0).cancel_by_broker(1).analyze();
    assert_eq!(analysis.get_alarms(), ["consumer-timeout proven"]);
    let message = &analysis.get_finding("consumer-timeout")["message"];
    assert!(contains_text(message, "tag 1 from queue \"jobs\", unacked for 30 min 30 s"));
}

/// Celery (the `eta` header) and Dramatiq (the `.DQ` queue suffix) leave a task unacked until it is due.
#[test]
fn scheduled_delivery_is_not_stuck() {
    for (queue, headers, alarm_count) in
        [("jobs", &[][..], 1), ("jobs", &[("eta", "2030-01-01")], 0), ("default.DQ", &[], 0)]
    {
        let mut script = Script::start_midstream();
        script.connect("worker", 10).open_channel(1).set_prefetch(1, 10).consume(1, queue);
        script.deliver(1, 1, Message { headers, ..Message::with_id("unacked") });
        script.deliver_all(1, [2]).ack(1, 2).send_heartbeats(&Side::BOTH, 8, 5.0);
        assert_eq!(script.analyze().get_alarms().len(), alarm_count, "{queue} {headers:?}");
    }
}

#[test]
fn stuck_delivery_is_suspected_until_the_first_ack() {
    let mut script = Script::start_midstream();
    script.connect("worker", 10).open_channel(1).consume(1, "jobs");
    script.deliver_all(1, 1..=20).send_heartbeats(&Side::BOTH, 8, 5.0);
    assert_eq!(script.analyze().get_finding("stuck-delivery")["confidence"], "suspected");
    script.ack_multiple(1, 20);
    assert!(script.analyze().get_findings("rule == stuck-delivery").is_empty());
}

#[test]
fn idle_cut_requires_a_close_from_the_broker_side() {
    for (closing_side, expected) in [(Client, &[][..]), (Broker, &["idle-cut proven"])] {
        let mut script = Script::start_midstream();
        for _ in 0..2 {
            script.connect("cron", 0).advance_time(32.0).send_fin(closing_side);
        }
        assert_eq!(script.analyze().get_alarms(), expected);
    }
}
