//! Distinguishes the five causes of "unknown delivery tag" from each other, and from an incomplete capture.

use crate::support::analysis::{AnalysisHarness, NO_ALARMS};
use crate::support::json::{contains_text, get_rules};
use crate::support::script::Script;

#[test]
fn double_ack_is_proven_before_the_close_and_counts_requeued_deliveries() {
    let mut script = Script::start_consumer(60);
    script.deliver_all(1, 1..=9).ack(1, 3).ack(1, 3);
    assert_eq!(script.analyze().get_alarms(), ["double-ack proven"]);

    // The broker ignores both later acks, so tag 4 is requeued and tag 99 raises no second finding.
    let analysis = script.ack(1, 4).ack(1, 99).close_with_unknown_tag(1, 3).analyze();
    assert_eq!(analysis.get_alarms(), ["double-ack confirmed"]);
    assert_eq!(
        analysis.get_finding("double-ack")["cost"],
        "the broker closed the channel and requeued 8 other deliveries"
    );
}

#[test]
fn double_ack_is_withdrawn_if_the_channel_stays_open() {
    let mut script = Script::start_consumer(60);
    script.deliver_all(1, [1]).ack(1, 1).ack(1, 1).set_prefetch(1, 5);
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);
}

#[test]
fn double_ack_is_detected_after_500_later_settlements() {
    let mut script = Script::start_consumer(60);
    for tag in 1..=500 {
        script.deliver_all(1, [tag]).ack(1, tag);
    }
    script.ack(1, 2).close_with_unknown_tag(1, 2);
    assert_eq!(script.analyze().get_alarms(), ["double-ack confirmed"]);
}

#[test]
fn rejected_multiple_ack_settles_no_lower_tag() {
    let mut script = Script::start_consumer(60);
    script.deliver_all(1, 1..=3).ack_multiple(1, 7).close_with_unknown_tag(1, 7);
    let report = script.analyze().get_report("");
    assert_eq!(get_rules(&report), ["unknown-tag"]);
    assert_eq!(report["connections"][0]["channels"][0]["unacked"], 3);
}

#[test]
fn repeated_double_acks_are_grouped_into_one_finding() {
    let mut script = Script::start_consumer(60);
    for _ in 0..50 {
        script.deliver_all(1, [1]).ack(1, 1).ack(1, 1).close_with_unknown_tag(1, 1);
        script.open_channel(1).set_prefetch(1, 1).consume(1, "jobs");
    }
    assert_eq!(script.analyze().get_finding("double-ack")["count"], 50);
}

#[test]
fn tag_from_before_a_channel_reopen_is_stale() {
    let mut script = Script::start_consumer(60);
    script.deliver_all(1, 1..=2).close_channel(1).open_channel(1).ack(1, 2).close_with_unknown_tag(1, 2);
    assert!(contains_text(&script.analyze().get_finding("stale-ack")["message"], "after its channel had closed"));
}

#[test]
fn wrong_channel_ack_requires_the_same_client_name() {
    for (client_name, expected) in [("worker", "ack-wrong-channel confirmed"), ("other", "unknown-tag confirmed")] {
        let mut script = Script::start_consumer(60);
        script.deliver_all(1, [1]);
        script.connect(client_name, 60).open_channel(1).ack(1, 1).close_with_unknown_tag(1, 1);
        assert_eq!(script.analyze().get_alarms(), [expected]);
    }
}

#[test]
fn midstream_only_tags_with_a_captured_delivery_are_evaluated() {
    let mut script = Script::start_midstream();
    script.deliver_all(1, 500..=503).ack(1, 498).ack_multiple(1, 499).ack(1, 501);
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);
    script.ack(1, 501);
    assert_eq!(script.analyze().get_alarms(), ["double-ack proven"]);
}

#[test]
fn midstream_rejection_of_a_first_ack_implies_auto_ack() {
    let mut script = Script::start_midstream();
    script.deliver_all(1, 7..=9).ack(1, 8).close_with_unknown_tag(1, 8);
    assert_eq!(script.analyze().get_alarms(), ["ack-auto-ack confirmed"]);
}

/// The missing bytes may contain a `tx.rollback`, after which the second ack is valid.
#[test]
fn gap_between_two_acks_suppresses_double_ack() {
    let mut script = Script::start_consumer(60);
    script.select_transactions(1).deliver_all(1, [1]).ack(1, 1);
    script.omit_from_capture(|script| script.roll_back_transaction(1));
    script.advance_time(1.0).ack(1, 1).advance_time(1.0).deliver_all(1, [2]);
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);
}

#[test]
fn double_ack_is_detected_from_any_start_before_its_delivery() {
    const DELIVERY_PACKET: usize = 33;
    const CLOSE_PACKET: usize = 41;
    let get_alarms =
        |first_packet| AnalysisHarness::from_fixture("amqp091/double-ack").start_at_packet(first_packet).get_alarms();
    for first_packet in 2..=DELIVERY_PACKET {
        assert_eq!(get_alarms(first_packet), ["double-ack confirmed"], "from packet {first_packet}");
    }
    assert_eq!(get_alarms(CLOSE_PACKET), ["unknown-tag confirmed"]);
}

#[test]
fn fix_names_another_channel_with_the_same_outstanding_tag() {
    let mut script = Script::start_consumer(60);
    script.deliver_all(1, [1]);
    script.open_channel(2).consume(2, "other").deliver_all(2, [1]).ack(2, 1).ack(2, 1).close_with_unknown_tag(2, 1);
    assert!(contains_text(&script.analyze().get_finding("double-ack")["fix"], "tag 1 is outstanding on channel 1"));
}
