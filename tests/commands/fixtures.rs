//! Checks every capture in `fixtures/` against the `NAME.json` beside it. `fixtures/README.md` describes its keys.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use amqpscope::rules::{Category, Rule, Severity, list_rules};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::support::command::run_amqpscope;
use crate::support::fixtures::{find_key_log, list_all_captures};
use crate::support::json::{as_array, get_alarm_rules, get_rules};

/// The number of frames of each type, or of each method.
type Counts = BTreeMap<String, u64>;

#[derive(Deserialize)]
struct Expectation {
    /// The rules that must be reported.
    must: Vec<String>,
    /// The other rules that may be reported as a warning or an error.
    may: Vec<String>,
    /// The rules that must not be reported at any severity. `*` matches every rule.
    never: Vec<String>,
    /// A packet number that a finding of the first `must` rule must cite as evidence.
    packet: Option<u64>,
    #[serde(default)]
    frames: Counts,
    methods: Option<Counts>,
}

impl Expectation {
    fn from_fixture(capture: &Path) -> Self {
        serde_json::from_slice(&std::fs::read(capture.with_extension("json")).unwrap()).unwrap()
    }

    fn assert_findings(&self, report: &Json) {
        let reported_rules = get_rules(report);
        let alarm_rules = get_alarm_rules(report);
        let is_alarm_by_default = |rule_id: &str| Rule::find_by_id(rule_id).unwrap().severity > Severity::Note;
        let is_listed = |rule_id: &str, rule_ids: &[String]| rule_ids.iter().any(|listed| listed == rule_id);

        for rule_id in self.must.iter().map(String::as_str) {
            assert!(reported_rules.contains(&rule_id), "expected {rule_id}, found {reported_rules:?}");
            assert!(!is_alarm_by_default(rule_id) || alarm_rules.contains(&rule_id), "{rule_id} is only a note");
        }
        for rule_id in alarm_rules {
            let is_required = is_listed(rule_id, &self.must) && is_alarm_by_default(rule_id);
            assert!(is_required || is_listed(rule_id, &self.may), "{rule_id} is a false positive");
        }
        for rule_id in reported_rules {
            let is_forbidden = is_listed(rule_id, &self.never) || is_listed("*", &self.never);
            assert!(!is_forbidden, "{rule_id} must not be reported");
        }
        if let Some(packet) = self.packet {
            let rule_id = &self.must[0];
            let findings = as_array(&report["findings"]).iter().filter(|finding| finding["rule"] == *rule_id);
            let mut evidence = findings.flat_map(|finding| as_array(&finding["evidence"]));
            assert!(evidence.any(|item| item["packet"] == packet), "{rule_id} does not cite packet {packet}");
        }
    }

    /// Compares the counts in the output of `subcommand` with the recorded ones, which include neither protocol headers
    /// nor the names of SASL frames.
    fn assert_counts(&self, subcommand: &str, mut frames: Counts, mut methods: Counts) {
        frames.retain(|frame_type, count| *count > 0 && frame_type != "protocol-header");
        methods.retain(|name, count| *count > 0 && !name.starts_with("sasl"));
        if !self.frames.is_empty() {
            assert_eq!(frames, self.frames, "frame counts of `{subcommand}`");
        }
        if let Some(expected) = &self.methods {
            assert_eq!(&methods, expected, "method counts of `{subcommand}`");
        }
    }
}

/// Counts the objects in `lines` by the value of their string field `key`.
fn count_field_values(lines: &[Json], key: &str) -> Counts {
    let mut counts = Counts::new();
    for value in lines.iter().filter_map(|line| line[key].as_str()) {
        *counts.entry(value.into()).or_default() += 1;
    }
    counts
}

/// Checks `report`, `frames` and `messages` on the capture at `path`. [`run_amqpscope`] also searches every output for
/// secrets and control characters.
fn check_fixture(path: &Path) {
    let expectation = Expectation::from_fixture(path);
    let capture = path.to_str().unwrap();
    let key_log = find_key_log(path);
    let source_arguments = match &key_log {
        Some(key_log) => vec!["--keylog", key_log.to_str().unwrap(), capture],
        None => vec![capture],
    };
    let run_on_fixture = |arguments: &[&str]| run_amqpscope(&[arguments, &source_arguments].concat());

    let report = run_on_fixture(&["report", "--json"]).into_json();
    expectation.assert_findings(&report);
    let get_counts = |key: &str| Counts::deserialize(&report[key]).unwrap();
    expectation.assert_counts("report", get_counts("frames"), get_counts("methods"));
    let text_report = run_on_fixture(&["report"]).into_stdout();
    for rule_id in &expectation.must {
        assert!(text_report.contains(&format!("[{rule_id}]")), "the text report omits {rule_id}");
    }

    let frames = run_on_fixture(&["frames", "--json", "--bodies"]).into_json_lines();
    expectation.assert_counts("frames", count_field_values(&frames, "type"), count_field_values(&frames, "method"));
    assert_eq!(run_on_fixture(&["frames"]).into_stdout().lines().count(), frames.len(), "line count of `frames`");

    let messages = run_on_fixture(&["messages", "--json", "--bodies"]).into_json_lines();
    assert_eq!(report["capture"]["messages"], messages.len(), "line count of `messages`");
    assert_eq!(run_on_fixture(&["messages", "--bodies"]).into_stdout().is_empty(), messages.is_empty());

    if key_log.is_some() {
        let encrypted_report = run_amqpscope(&["report", "--json", capture]).into_json();
        assert!(get_rules(&encrypted_report).contains(&"encrypted"), "no `encrypted` note without the key log");
        assert_eq!(get_alarm_rules(&encrypted_report), [""; 0], "alarms without the key log");
    }
}

#[test]
fn every_fixture_matches_its_expectation() {
    let mut failed_captures = Vec::<PathBuf>::new();
    for path in list_all_captures() {
        // On a named thread, a panic message includes the capture's path and does not stop the other checks.
        let builder = std::thread::Builder::new().name(path.display().to_string());
        let result = std::thread::scope(|scope| builder.spawn_scoped(scope, || check_fixture(&path)).unwrap().join());
        if result.is_err() {
            failed_captures.push(path);
        }
    }
    assert!(failed_captures.is_empty(), "{failed_captures:#?}");
}

#[test]
fn every_traffic_rule_is_required_by_a_fixture() {
    let required_rules: BTreeSet<_> =
        list_all_captures().iter().flat_map(|capture| Expectation::from_fixture(capture).must).collect();
    let traffic_rules = list_rules().into_iter().filter(|rule| rule.category != Category::Capture);
    let untested_rules: Vec<_> = traffic_rules.map(|rule| rule.id).filter(|id| !required_rules.contains(*id)).collect();
    assert_eq!(untested_rules, [""; 0]);
}
