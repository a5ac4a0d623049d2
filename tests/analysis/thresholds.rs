//! Rules that have a threshold, each with traffic below it and above it.

use amqpscope::model::OrderKey;
use amqpscope::rules::Severity;
use amqpscope::wire::v091::MethodId::BasicPublish;

use crate::support::analysis::{AnalysisHarness, NO_ALARMS};
use crate::support::json::contains_text;
use crate::support::script::{Message, Script};

/// Publishes `message` on channel 1 `count` times.
fn publish_repeatedly(script: &mut Script, message: Message, count: usize) {
    for _ in 0..count {
        script.publish(1, message);
    }
}

#[test]
fn requeue_loop_requires_five_requeues_without_delay() {
    for (requeue_count, delay_seconds, is_loop) in [(5, 0.0, true), (4, 0.0, false), (8, 2.0, false)] {
        let mut script = Script::start_consumer(60);
        for tag in 1..=requeue_count {
            let message = Message { is_redelivered: tag > 1, ..Message::with_id("poison") };
            script.deliver(1, tag, message).advance_time(delay_seconds).requeue(1, tag);
        }
        let alarms = script.analyze().get_alarms();
        assert_eq!(alarms == ["requeue-loop proven"], is_loop, "{requeue_count} requeues after {delay_seconds} s");
    }
}

#[test]
fn draining_burst_is_not_a_backlog() {
    let mut script = Script::start_consumer(60);
    let message_ids: Vec<_> = (0..60).map(|id| id.to_string()).collect();
    for id in &message_ids {
        script.publish(1, Message::with_id(id)).advance_time(0.05);
    }
    // Publishing continues at a quarter of the consumer's rate.
    for (tag, id) in (1..).zip(&message_ids) {
        script.deliver(1, tag, Message::with_id(id)).advance_time(1.0).ack(1, tag);
        if tag % 4 == 0 {
            script.publish(1, Message::with_id(&format!("later {id}")));
        }
    }
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);
}

#[test]
fn monotonically_growing_depth_is_a_backlog() {
    for (depths, alarm_count) in [([10, 50, 90, 200, 300], 1), ([10, 300, 20, 200, 300], 0)] {
        let mut script = Script::start_consumer(60);
        for depth in depths {
            script.declare_queue(1, "jobs", depth).advance_time(10.0);
        }
        assert_eq!(script.analyze().get_alarms().len(), alarm_count, "{depths:?}");
    }
}

#[test]
fn channel_pool_is_neither_a_leak_nor_churn() {
    let channels = 2..150;
    let mut script = Script::start_consumer(60);
    for channel in channels.clone() {
        script.open_channel(channel).set_prefetch(channel, 1);
    }
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);

    for channel in channels.clone() {
        script.publish(channel, Message::with_id(&channel.to_string()));
    }
    for channel in channels {
        script.close_channel(channel);
    }
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);
}

#[test]
fn qos_after_consume_is_reported() {
    let mut script = Script::start_midstream();
    script.connect("worker", 60).open_channel(1).consume(1, "jobs").set_prefetch(1, 5);
    assert!(contains_text(&script.analyze().get_finding("unlimited-prefetch")["message"], "came after basic.consume"));
}

#[test]
fn out_of_order_is_a_warning_for_the_configured_order_key() {
    for (header_name, expected_severity) in
        [(None, "note"), (Some("user_id"), "warning"), (Some("user.42"), "warning"), (Some("absent"), "note")]
    {
        let mut analysis = AnalysisHarness::from_fixture("amqp091/out-of-order");
        analysis.options.model.order_key = header_name.map(|name| OrderKey::Header(name.into()));
        assert_eq!(analysis.get_finding("out-of-order")["severity"], expected_severity, "{header_name:?}");
    }
}

#[test]
fn thresholds_and_severities_are_configurable() {
    let mut analysis = AnalysisHarness::from_fixture("amqp091/polling");
    analysis.options.rules.severities.insert("polling", Severity::Error);
    let finding = analysis.get_finding("polling");
    assert_eq!(finding["severity"], "error");
    assert_eq!(finding["count"], 300);

    analysis.options.rules.thresholds.empty_gets = 301;
    assert_eq!(analysis.get_alarms(), NO_ALARMS);
}

#[test]
fn discarded_publishes_are_counted_from_the_rejected_publish() {
    let mut script = Script::start_consumer(60);
    for (user_id, count) in [(Some("app"), 3), (Some("admin"), 1), (None, 4)] {
        publish_repeatedly(&mut script, Message { user_id, ..Message::with_id("") }, count);
    }
    script.close_with_error(1, 406, "PRECONDITION_FAILED - user_id property set to 'admin'", BasicPublish);
    assert_eq!(script.analyze().get_finding("publishes-discarded")["count"], 4);

    // The `basic.qos-ok` proves that the broker accepted the first three publishes.
    let message = Message { exchange: "deleted", ..Message::with_id("") };
    let mut script = Script::start_consumer(60);
    publish_repeatedly(&mut script, message, 3);
    script.set_prefetch(1, 1);
    publish_repeatedly(&mut script, message, 6);
    script.close_with_error(1, 404, "NOT_FOUND - no exchange 'deleted' in vhost '/'", BasicPublish);
    assert_eq!(script.analyze().get_finding("publishes-discarded")["count"], 5);
}

#[test]
fn identical_messages_loop_only_if_one_must_exceed_the_threshold() {
    for (message_count, round_count, is_loop) in [(2, 12, true), (8, 2, false)] {
        let mut script = Script::start_consumer(60);
        publish_repeatedly(&mut script, Message::with_id(""), message_count);
        let mut unused_tags = 1..;
        for round in 0..round_count {
            let tags: Vec<u64> = unused_tags.by_ref().take(message_count).collect();
            for &tag in &tags {
                script.deliver(1, tag, Message { is_redelivered: round > 0, ..Message::with_id("") });
            }
            for &tag in &tags {
                script.requeue(1, tag);
            }
        }
        let alarms = script.analyze().get_alarms();
        assert_eq!(alarms == ["requeue-loop proven"], is_loop, "{message_count} messages, {round_count} rounds");
    }
}

#[test]
fn requeue_before_each_cancel_is_not_a_loop() {
    let mut script = Script::start_consumer(60);
    for tag in 1..=8 {
        script.deliver(1, tag, Message { is_redelivered: tag > 1, ..Message::with_id("last") }).requeue(1, tag);
        script.cancel_by_client(1).consume(1, "jobs");
    }
    assert_eq!(script.analyze().get_alarms(), NO_ALARMS);
}

#[test]
fn retry_of_a_possibly_failed_publish_is_not_a_duplicate() {
    let publish_twice = |between_publishes: fn(&mut Script) -> &mut Script| {
        let mut script = Script::start_midstream();
        script.publish(1, Message::with_id("m"));
        between_publishes(&mut script);
        script.publish(1, Message::with_id("m"));
        script.analyze().get_alarms()
    };
    assert_eq!(publish_twice(|script| script), ["duplicate-publish proven"]);
    assert_eq!(publish_twice(|script| script.roll_back_transaction(1)), NO_ALARMS);
    assert_eq!(publish_twice(|script| script.nack_publish(1, 7)), ["publish-nacked confirmed"]);
}

#[test]
fn uncommitted_transaction_at_close_is_a_note() {
    let mut script = Script::start_consumer(60);
    let analysis = script.select_transactions(1).publish(1, Message::with_id("m")).close_channel(1).analyze();
    assert_eq!(analysis.get_finding("unconfirmed-at-close")["severity"], "note");
    assert_eq!(analysis.get_messages("")[0]["fate"], "rolled-back");
}
