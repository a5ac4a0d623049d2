//! A capture without its setup, together with that setup as the broker's state, has the diagnosis of the whole capture.

use std::collections::BTreeSet;

use serde_json::Value as Json;

use super::harness::analyze_with_state;
use super::setup_removal::remove_setup;
use crate::support::analysis::AnalysisHarness;
use crate::support::fixtures::list_all_captures;
use crate::support::json::as_array;
use crate::support::packet::{ParsedCapture, build_pcap};

/// The fixture whose warning depends on the confirm of a channel's first publish. A state has no confirm numbers, and
/// that confirm precedes their inference, so the warning becomes a note.
const FIRST_CONFIRM_FIXTURE: &str = "cluster-default-names.pcap";

/// Describes each error and warning of `report` by its rule, its client and its queue.
fn collect_alarms(report: &Json) -> BTreeSet<String> {
    let alarms = as_array(&report["findings"]).iter().filter(|finding| finding["severity"] != "note");
    alarms
        .map(|finding| ["severity", "rule", "client", "queue"].map(|key| finding[key].to_string()).join(" "))
        .collect()
}

/// No key log is supplied, because the setup of a TLS connection includes the handshake that decryption needs.
#[test]
fn every_fixture_has_the_same_errors_and_warnings_with_its_setup_as_state() {
    let mut failures = Vec::new();
    let mut split_count = 0;
    let mut improved_count = 0;
    for path in list_all_captures() {
        let packets = ParsedCapture::open(&path).packets;
        let split = remove_setup(&packets);
        if split.packets.len() == packets.len() || path.ends_with(FIRST_CONFIRM_FIXTURE) {
            continue;
        }
        split_count += 1;
        let analyze_alone = |packets| AnalysisHarness::new(build_pcap(packets)).with_default_options().get_report("");
        let expected = collect_alarms(&analyze_alone(&packets));
        let actual = collect_alarms(&analyze_with_state(&split.packets, &split.state));
        if actual != expected {
            failures.push(format!("{}: expected {expected:?}, found {actual:?}", path.display()));
        }
        improved_count +=
            usize::from(!expected.is_empty() && collect_alarms(&analyze_alone(&split.packets)) != expected);
    }
    assert!(failures.is_empty(), "{} of {split_count} fixtures differ:\n{}", failures.len(), failures.join("\n"));
    assert!(split_count > 100, "only {split_count} fixtures have a setup");
    assert!(improved_count > 50, "the state matters for only {improved_count} fixtures");
}
