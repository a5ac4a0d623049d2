//! Findings and their evidence as report data.

use serde::Serialize;

use super::input_names::{InputNames, PacketLocation};
use crate::base::{Side, Timestamp};
use crate::rules::{Confidence, Evidence, Finding, Rule, Severity, Subject};

/// A finding. One finding aggregates all occurrences of the same cause.
#[derive(Clone, Serialize, schemars::JsonSchema)]
pub struct FindingEntry {
    /// The identifier, which is stable across all updates within one run.
    pub id: u32,
    pub rule: &'static Rule,
    pub severity: Severity,
    pub confidence: Confidence,
    /// The number of occurrences. The message, subject and evidence describe one of them.
    pub count: u64,
    pub message: String,
    #[serde(flatten)]
    pub subject: Subject,
    pub evidence: Vec<EvidenceEntry>,
    /// The evidence that a suspected finding would need in order to be confirmed.
    #[serde(rename = "missing")]
    pub missing_evidence: Option<String>,
    pub cost: Option<String>,
    pub fix: String,
    pub first_time: Timestamp,
    pub last_time: Timestamp,
    /// The ids of the affected connections, at most 1,000.
    pub connections: Vec<u64>,
    /// Whether the user has allowed the finding, so that it does not fail `check`.
    pub allowed: bool,
}

impl FindingEntry {
    pub fn new(finding: Finding, input_names: &InputNames) -> Self {
        Self {
            id: finding.id,
            rule: finding.rule,
            severity: finding.severity,
            confidence: finding.confidence,
            count: finding.count,
            message: finding.message,
            subject: finding.subject,
            evidence: finding.evidence.into_iter().map(|evidence| EvidenceEntry::new(evidence, input_names)).collect(),
            missing_evidence: finding.missing_evidence,
            cost: finding.cost,
            fix: finding.fix,
            first_time: finding.first_time,
            last_time: finding.last_time,
            connections: finding.connections,
            allowed: finding.is_allowed,
        }
    }
}

/// A packet that supports a finding.
#[derive(Clone, Serialize, schemars::JsonSchema)]
pub struct EvidenceEntry {
    /// The packet number within its file, starting at 1.
    pub packet: u64,
    /// The name of the capture file. It is present only if the input has several files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    pub time: Timestamp,
    #[serde(rename = "from")]
    pub sender: Side,
    pub connection: Option<u64>,
    pub channel: Option<u16>,
    /// The name of the method, frame type or TCP event.
    #[serde(rename = "what")]
    pub label: &'static str,
    pub detail: String,
    #[serde(skip)]
    pub tag: Option<u64>,
    #[serde(skip)]
    pub is_close_method: bool,
}

impl EvidenceEntry {
    fn new(evidence: Evidence, input_names: &InputNames) -> Self {
        let packet_id = evidence.packet_ref.packet_id;
        Self {
            packet: packet_id.get_number(),
            file: input_names.get_file_name(packet_id).map(String::from),
            time: evidence.packet_ref.time,
            sender: evidence.sender,
            connection: evidence.connection,
            channel: evidence.channel,
            label: evidence.label,
            detail: evidence.detail,
            tag: evidence.tag,
            is_close_method: evidence.is_close_method,
        }
    }

    pub fn get_location(&self) -> PacketLocation<'_> {
        PacketLocation { file: self.file.as_deref(), packet: self.packet }
    }
}

/// Returns the number of `findings` of each severity, most severe first. Severities without a finding are skipped.
pub fn count_by_severity(findings: &[FindingEntry]) -> impl Iterator<Item = (Severity, usize)> {
    Severity::ALL.into_iter().filter_map(|severity| {
        let count = findings.iter().filter(|finding| finding.severity == severity).count();
        (count > 0).then_some((severity, count))
    })
}
