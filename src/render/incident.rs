//! Renders an incident as text. The HTML report and the UI reuse its rows, and the folding of its findings.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::format::format_seconds;
use super::table::{Column, TextTable};
use super::text_style::TextStyle;
use super::wall_clock::format_date_time_and_offset;
use crate::base::Timestamp;
use crate::base::text::{HumanCount, HumanDuration, format_count, join_items};
use crate::report::{FindingEntry, IncidentClientEntry, IncidentEntry, PacketLocation};
use crate::rules::{IncidentCause, Severity};

/// The columns of [`IncidentEntry::format_client_cells`].
pub const CLIENT_COLUMNS: [Column; 7] = [
    Column::align_left("client"),
    Column::align_right("connections"),
    Column::align_left("downtime"),
    Column::align_left("resubscribed"),
    Column::align_right("unconfirmed"),
    Column::align_right("unacked"),
    Column::align_right("redelivered"),
];
/// The maximum number of incidents, and of clients in each, in the text and the HTML report.
pub const MAX_INCIDENTS: usize = 20;
pub const MAX_CLIENT_ROWS: usize = 30;
/// The number of queues that a row names.
const MAX_LISTED_QUEUES: usize = 2;

impl IncidentEntry {
    pub fn format_label(&self) -> String {
        format!("incident {}", self.id)
    }

    /// Formats the start, the first packet, the duration and the failed attempts.
    pub fn format_extent(&self, start_time: Timestamp) -> String {
        let location = PacketLocation { file: self.file.as_deref(), packet: self.packet };
        let mut text = format!(
            "from {}, packet {location}, for {}",
            format_date_time_and_offset(self.first_time, start_time),
            HumanDuration(self.last_time.duration_since(self.first_time))
        );
        if self.failed_attempts > 0 {
            _ = write!(text, "; {} to connect", format_count(self.failed_attempts, "failed attempt"));
        }
        text
    }

    /// Counts the incident's findings among `findings` by rule and severity. Each count has the first of its findings.
    pub(super) fn count_findings<'a>(&self, findings: &'a [FindingEntry]) -> Vec<(&'a FindingEntry, usize)> {
        let ids: BTreeSet<_> = self.findings.iter().collect();
        let mut counts: Vec<(&FindingEntry, usize)> = Vec::new();
        for finding in findings.iter().filter(|finding| ids.contains(&finding.id)) {
            match counts.iter_mut().find(|(first, _)| get_kind(first) == get_kind(finding)) {
                Some((_, count)) => *count += 1,
                None => counts.push((finding, 1)),
            }
        }
        counts
    }

    /// Formats a row of [`CLIENT_COLUMNS`]. An alarm loses nothing, so its rows have only the first three cells.
    pub fn format_client_cells(&self, entry: &IncidentClientEntry) -> Vec<String> {
        let client = match &entry.presumed_client {
            Some(presumed_client) => format!("{}, probably {presumed_client}", entry.client),
            None => entry.client.clone(),
        };
        let is_alarm = self.cause == IncidentCause::ResourceAlarm;
        let failure = if is_alarm { "not unblocked" } else { "not reconnected" };
        let downtime = match (entry.downtime.map(format_seconds), entry.connections - entry.recovered) {
            (None, _) => failure.into(),
            (Some(downtime), 0) => downtime.to_string(),
            (Some(downtime), missing_count) => format!("{downtime}; {} {failure}", HumanCount(missing_count)),
        };
        let mut cells = vec![client, HumanCount(entry.connections).to_string(), downtime];
        if !is_alarm {
            let bound = if entry.partial { "≥ " } else { "" };
            cells.push(format_resubscription(entry));
            cells.extend([entry.unconfirmed, entry.unacked].map(|count| format!("{bound}{}", HumanCount(count))));
            cells.push(HumanCount(entry.redelivered).to_string());
        }
        cells
    }

    /// Renders the incident with a row for each client. `findings` are those of its report.
    pub(super) fn render_text(&self, findings: &[FindingEntry], style: TextStyle, start_time: Timestamp) -> String {
        let label = style.apply_severity_color(self.severity, self.format_label());
        let mut table = TextTable::new(CLIENT_COLUMNS);
        for entry in self.clients.iter().take(MAX_CLIENT_ROWS) {
            table.push_row(self.format_client_cells(entry));
        }
        let mut rows = table.render_text(style, "  ");
        if self.clients.len() > MAX_CLIENT_ROWS {
            _ = writeln!(
                rows,
                "  and {}; see --json",
                format_count(self.clients.len() - MAX_CLIENT_ROWS, "more client")
            );
        }
        let counts = self.count_findings(findings);
        let counts = counts.iter().map(|(finding, count)| format!("{count}×{}", finding.format_label()));
        format!(
            "{label}: {}\n  {}\n\n{rows}\n{}\n",
            style.apply_bold(&self.message),
            self.format_extent(start_time),
            style.wrap_text("  findings: ", &join_items(counts, ", "))
        )
    }
}

/// Returns the key by which the findings of an incident count as similar.
fn get_kind(finding: &FindingEntry) -> (&'static str, Severity) {
    (finding.rule.id, finding.severity)
}

fn format_resubscription(entry: &IncidentClientEntry) -> String {
    let answer = match (entry.resubscribed, entry.consumers) {
        (_, 0) => return if entry.partial { "unknown" } else { "no consumer" }.into(),
        (resubscribed, consumers) if resubscribed == consumers => return "yes".into(),
        (0, _) => "no".into(),
        (resubscribed, consumers) => format!("{} of {}", HumanCount(resubscribed), HumanCount(consumers)),
    };
    let suffix = if entry.missing_queues.len() > MAX_LISTED_QUEUES { ", ..." } else { "" };
    match join_items(entry.missing_queues.iter().take(MAX_LISTED_QUEUES), ", ") {
        queues if queues.is_empty() => answer,
        queues => format!("{answer}, lacks {queues}{suffix}"),
    }
}

/// A finding that a report shows in full.
pub struct FoldedFinding<'a> {
    pub finding: &'a FindingEntry,
    /// The number of further findings with the same label that incidents explain, and that this one represents.
    pub similar_count: usize,
}

impl FoldedFinding<'_> {
    /// Describes the findings that this one represents, if there are any.
    pub fn format_similar(&self) -> Option<String> {
        let findings = format_count(self.similar_count, "similar finding");
        (self.similar_count > 0).then(|| format!("{findings} of the incidents above; `--json` has each"))
    }
}

/// Returns `findings` in their order, but only the first of those with the same label that `incidents` explain.
pub fn fold_findings<'a>(findings: &'a [FindingEntry], incidents: &[IncidentEntry]) -> Vec<FoldedFinding<'a>> {
    let explained_ids: BTreeSet<_> = incidents.iter().flat_map(|incident| &incident.explained_findings).collect();
    let mut folded: Vec<FoldedFinding<'_>> = Vec::new();
    let mut indexes_by_label = BTreeMap::new();
    for finding in findings {
        let mut index = folded.len();
        if explained_ids.contains(&finding.id) {
            index = *indexes_by_label.entry(get_kind(finding)).or_insert(index);
        }
        match folded.get_mut(index) {
            Some(representative) => representative.similar_count += 1,
            None => folded.push(FoldedFinding { finding, similar_count: 0 }),
        }
    }
    folded
}
