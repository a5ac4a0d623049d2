//! Compares the findings of two snapshots.

use std::collections::{BTreeMap, BTreeSet};

use super::change::{Change, ChangeCollector, ChangeSubject, join_by_key};
use crate::rules::{Rule, Severity};
use crate::snapshot::format::FindingRecord;

/// Returns a change for each finding that was added, was removed, or has a different severity.
///
/// An added finding is described by its entry in `new_messages`, or else by the trigger condition of its rule.
pub fn compare_findings(
    old: &BTreeSet<FindingRecord>,
    new: &BTreeSet<FindingRecord>,
    new_messages: &BTreeMap<FindingRecord, String>,
) -> Vec<Change> {
    let old = index_by_client_and_rule(old);
    let new = index_by_client_and_rule(new);
    let mut changes = Vec::new();
    for (&(client, rule_id), old_finding, new_finding) in join_by_key(&old, &new) {
        if old_finding == new_finding {
            continue;
        }
        let message = match (old_finding, new_finding) {
            (_, None) => format!("{client} no longer has the finding {rule_id}"),
            (Some(old), Some(new)) => {
                format!("the finding {rule_id} of {client}: {} -> {}", old.severity, new.severity)
            }
            (None, Some(new)) => match describe_finding(new, new_messages) {
                Some(description) => format!("{client} has a new finding, {rule_id}: {description}"),
                None => format!("{client} has a new finding, {rule_id}"),
            },
        };
        let severity = new_finding.map_or(Severity::Note, |finding| finding.severity);
        let mut collector = ChangeCollector::new(&mut changes, ChangeSubject::from_client(client));
        collector.add_change(severity, "findings", old_finding, new_finding, &message);
    }
    changes
}

fn index_by_client_and_rule(findings: &BTreeSet<FindingRecord>) -> BTreeMap<(&str, &str), &FindingRecord> {
    findings.iter().map(|finding| ((finding.client.as_str(), finding.rule.as_str()), finding)).collect()
}

/// Returns `None` for a finding from a stored snapshot whose rule is unknown to this version.
fn describe_finding<'a>(finding: &FindingRecord, messages: &'a BTreeMap<FindingRecord, String>) -> Option<&'a str> {
    match messages.get(finding) {
        Some(message) => Some(message),
        None => Rule::find_by_id(&finding.rule).ok().map(|rule| rule.when),
    }
}
