//! The findings about a broker's refusals, on recordings of RabbitMQ and on scripted handshakes.

use amqpscope::base::Side::{Broker, Client};
use amqpscope::rules::Rule;
use amqpscope::wire::v091::MethodId::*;

use crate::support::analysis::AnalysisHarness;
use crate::support::capture_builder::v091::{EMPTY_TABLE, encode_long_string, encode_short_string};
use crate::support::json::contains_text;
use crate::support::script::Script;

#[test]
fn each_refusal_is_one_finding_with_specific_advice() {
    let analysis = AnalysisHarness::from_fixture("amqp091/refused-requests");
    let refusals = analysis.get_frames("reply_code >= 400");
    let findings = analysis.get_findings("severity == error");
    assert_eq!(findings.len(), refusals.len());
    for finding in &findings {
        let rule = Rule::find_by_id(finding["rule"].as_str().unwrap()).unwrap();
        assert!(rule.id == "declare-mismatch" || finding["fix"] != rule.fix, "{finding}");
        assert!(!contains_text(&finding["fix"], "set_permissions"), "{finding}");
        assert!(!contains_text(&finding["fix"], "raise that limit"), "{finding}");
    }
}

#[test]
fn only_a_missing_permission_advises_set_permissions() {
    let findings = AnalysisHarness::from_fixture("amqp091/refused-access").get_findings("severity == error");
    assert_eq!(findings.len(), 5);
    for finding in findings {
        let advice =
            if contains_text(&finding["message"], "is reached") { "raise that limit" } else { "set_permissions" };
        assert!(contains_text(&finding["fix"], advice), "{finding}");
    }
}

#[test]
fn repetitions_of_a_refusal_are_one_finding() {
    let mut script = Script::start_midstream();
    script.connect("api", 60);
    for method in [BasicGet, BasicConsume, BasicGet] {
        script.open_channel(1).close_with_error(1, 404, "NOT_FOUND - no previously declared queue", method);
    }
    let findings = script.analyze().get_findings("rule == channel-error");
    assert_eq!(findings.iter().map(|finding| &finding["count"]).collect::<Vec<_>>(), [2, 1]);
}

#[test]
fn passive_declare_of_an_unavailable_queue_is_an_error() {
    let unavailable = "NOT_FOUND - home node 'rabbit@b' of durable queue 'jobs' in vhost '/' is down or inaccessible";
    for (text, severity) in [("NOT_FOUND - no queue 'jobs' in vhost '/'", "note"), (unavailable, "error")] {
        let mut script = Script::start_midstream();
        script.connect("api", 60).open_channel(1).close_with_error(1, 404, text, QueueDeclare);
        assert_eq!(script.analyze().get_finding("channel-error")["severity"], severity);
    }
}

/// Returns a handshake with RabbitMQ `version`, up to a login by `mechanism` with a response of `response_size` bytes.
fn start_login(version: &str, mechanism: &str, response_size: usize) -> Script {
    let mut script = Script::start_midstream();
    script.begin_handshake(version);
    let response = encode_long_string(&[&b"\0app\0"[..], &vec![b'x'; response_size]].concat());
    let [mechanism, locale] = [mechanism, "en_US"].map(|text| encode_short_string(text.as_bytes()));
    script.send_method(Client, 0, ConnectionStartOk, &[EMPTY_TABLE, &mechanism, &response, &locale]);
    script
}

#[test]
fn silent_drop_after_a_login_depends_on_size_version_and_delay() {
    for (version, mechanism, response_size, delay_seconds, rule, advice) in [
        ("4.2.5", "PLAIN", 9_000, 3.0, "frame-too-large", "initial_frame_max"),
        ("4.0.9", "PLAIN", 5_000, 3.0, "frame-too-large", "initial_frame_max"),
        ("4.1.0", "PLAIN", 5_000, 3.0, "auth-failed", "password"),
        ("4.2.5", "EXTERNAL", 0, 3.0, "auth-failed", "certificate"),
        ("4.2.5", "PLAIN", 20, 0.009, "handshake-failed", "proxy"),
    ] {
        let analysis =
            start_login(version, mechanism, response_size).advance_time(delay_seconds).send_reset(Broker).analyze();
        assert_eq!(analysis.get_alarms(), [format!("{rule} proven")], "{version} {response_size}");
        assert!(contains_text(&analysis.get_finding(rule)["fix"], advice), "{version} {response_size}");
    }
}

#[test]
fn minimum_frame_max_depends_on_the_version() {
    for (version, is_blamed) in [("4.0.9", false), ("4.1.0", true)] {
        let mut script = start_login(version, "PLAIN", 20);
        for (sender, method, frame_max) in [(Broker, ConnectionTune, 131_072_u32), (Client, ConnectionTuneOk, 4_096)] {
            script.send_method(sender, 0, method, &[&[0, 0], &frame_max.to_be_bytes(), &[0, 60]]);
        }
        let finding = script.advance_time(3.0).send_reset(Broker).analyze().get_finding("handshake-failed");
        assert_eq!(contains_text(&finding["message"], "below its minimum"), is_blamed, "{version}");
    }
}

#[test]
fn handshake_timeout_is_named_only_after_that_long() {
    let mut script = Script::start_midstream();
    for (delay_seconds, blames_client, names_timeout) in [(0.009, false, false), (3.0, true, false), (10.0, true, true)]
    {
        let finding = Script::start_midstream()
            .begin_handshake("4.2.5")
            .advance_time(delay_seconds)
            .send_reset(Broker)
            .analyze()
            .get_finding("handshake-failed");
        assert_eq!(contains_text(&finding["message"], "the client had not"), blames_client, "{delay_seconds} s");
        assert_eq!(contains_text(&finding["fix"], "handshake_timeout"), names_timeout, "{delay_seconds} s");
        script.begin_handshake("4.2.5").advance_time(delay_seconds).send_reset(Broker);
    }
    assert_eq!(script.analyze().get_alarms().len(), 3);
}

#[test]
fn refused_proxy_header_is_not_blamed_on_the_protocol_version() {
    let mut script = Script::start_with_header(b"PROXY TCP4 10.1.1.1 10.1.1.2 40000 5672\r\nAMQP\x00\x00\x09\x01");
    let analysis = script.send(Broker, b"AMQP\x03\x01\x00\x00").send_reset(Broker).analyze();
    assert_eq!(analysis.get_alarms(), ["wrong-protocol proven"]);
    assert!(contains_text(&analysis.get_finding("wrong-protocol")["fix"], "proxy_protocol"));
}
