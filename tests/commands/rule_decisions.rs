//! The log lines with which `-v` and `-vv` explain why a finding is absent or only a note.

use amqpscope::base::Side;

use crate::support::directory::TestDirectory;
use crate::support::packet::build_pcap;
use crate::support::script::Script;

/// Runs `report` with `flags` on the packets of `script`, and returns the log lines about `rule`.
fn get_decisions(directory: &TestDirectory, script: &Script, flags: &[&str], rule: &str) -> Vec<String> {
    directory.write_file("input.pcap", build_pcap(&script.packets));
    let output = directory.run_amqpscope(&[&["report", "input.pcap"], flags].concat()).assert_exit_code(0);
    let rule_field = format!("rule=\"{rule}\"");
    output.stderr.lines().filter(|line| line.contains(&rule_field)).map(String::from).collect()
}

/// Asserts that `-v` logs exactly one decision about `rule`, and that its line contains each of `expected_parts`.
#[track_caller]
fn assert_one_decision(directory: &TestDirectory, script: &Script, rule: &str, expected_parts: &[&str]) {
    let decisions = get_decisions(directory, script, &["-v"], rule);
    assert_eq!(decisions.len(), 1, "{decisions:?}");
    for part in expected_parts {
        assert!(decisions[0].contains(part), "{part:?} is not in {decisions:?}");
    }
}

fn create_double_ack() -> Script {
    let mut script = Script::start_consumer(60);
    script.deliver_all(1, [1]).ack(1, 1).ack(1, 1);
    script
}

#[test]
fn midstream_start_is_logged_once_for_many_acks_and_only_if_verbose() {
    let mut script = Script::start_midstream();
    for tag in 1..=100 {
        script.ack(1, tag);
    }
    let directory = TestDirectory::new();
    let expected_parts = ["finding withheld", "packet=", "connection=1", "starts midstream"];
    assert_one_decision(&directory, &script, "unknown-tag", &expected_parts);
    assert_eq!(get_decisions(&directory, &script, &["-vv"], "unknown-tag").len(), 1);
    assert!(get_decisions(&directory, &script, &[], "unknown-tag").is_empty());
}

#[test]
fn gap_is_logged_as_the_reason_for_a_withheld_finding() {
    let mut script = Script::start_consumer(60);
    script.omit_from_capture(|script| script.deliver_all(1, [1])).deliver_all(1, 2..=4).ack(1, 1);
    assert_one_decision(&TestDirectory::new(), &script, "unknown-tag", &["finding withheld", "missing"]);
}

#[test]
fn disproved_finding_is_logged_as_withdrawn() {
    let mut script = create_double_ack();
    script.set_prefetch(1, 5);
    assert_one_decision(&TestDirectory::new(), &script, "double-ack", &["finding withdrawn", "connection=1"]);
}

#[test]
fn generic_close_is_logged_as_replaced() {
    let mut script = create_double_ack();
    script.close_with_unknown_tag(1, 1);
    assert_one_decision(&TestDirectory::new(), &script, "channel-error", &["finding replaced"]);
}

#[test]
fn harmless_disconnect_is_logged_as_downgraded() {
    let mut script = Script::start_consumer(60);
    script.send_fin(Side::Client);
    assert_one_decision(&TestDirectory::new(), &script, "abrupt-close", &["finding downgraded", "no unacked"]);
}

#[test]
fn configuration_overrides_are_logged() {
    let script = create_double_ack();
    let directory = TestDirectory::with_config("[severity]\ndouble-ack = \"note\"\n");
    assert_one_decision(&directory, &script, "double-ack", &["finding downgraded", "configuration"]);
    let directory = TestDirectory::with_config("allow = [\"double-ack\"]\n");
    assert_one_decision(&directory, &script, "double-ack", &["finding allowed"]);
}

#[test]
fn exemption_is_logged_only_at_the_second_verbosity_level() {
    let mut script = Script::start_consumer(60);
    script.deliver_all(1, [1]).advance_time(20.0).ack(1, 1).deliver_all(1, 2..=3).ack(1, 3);
    script.send_heartbeats(&Side::BOTH, 35, 1.0);
    let directory = TestDirectory::new();
    assert!(get_decisions(&directory, &script, &["-v"], "stuck-delivery").is_empty());
    let decisions = get_decisions(&directory, &script, &["-vv"], "stuck-delivery");
    assert!(matches!(&decisions[..], [line] if line.contains("usual ack times")), "{decisions:?}");
}
