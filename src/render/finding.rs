//! Renders a finding as text. The HTML report and the UI reuse the formatting of its parts.

use std::fmt::Write;

use super::format::format_time_offset;
use super::table::{Column, TextTable};
use super::text_style::TextStyle;
use super::wall_clock::{format_date_time_and_offset, format_time_of_day};
use crate::base::Timestamp;
use crate::base::text::{HumanCount, format_count, join_items};
use crate::model::{Fact, FactSource};
use crate::report::{EvidenceEntry, FindingEntry, count_by_severity};
use crate::rules::{Category, MAX_FINDING_CONNECTIONS};

/// The columns of the evidence table: packet, time of day, time offset, direction and label, and detail.
const EVIDENCE_COLUMNS: [Column; 5] = [
    Column::align_left(""),
    Column::align_left(""),
    Column::align_right(""),
    Column::align_left(""),
    Column::align_left(""),
];

impl FindingEntry {
    /// Renders the finding with its evidence. Time offsets are relative to `start_time`.
    pub fn render_text(&self, style: TextStyle, start_time: Timestamp) -> String {
        let label = style.apply_severity_color(self.severity, self.format_label());
        let mut text = format!("{label}: {}\n", style.apply_bold(&self.message));

        let mut context = self.collect_subject_parts();
        if !self.has_evidence_listing()
            && let Some(evidence) = self.evidence.first()
        {
            context.push(format!("packet {}", evidence.get_location()));
        }
        if !context.is_empty() {
            _ = writeln!(text, "  {}", context.join(", "));
        }
        if self.has_evidence_listing() {
            _ = writeln!(text, "\n{}", self.render_evidence(style, start_time));
        }
        for (kind, remark) in self.iter_remarks(start_time) {
            let label = format!("  {:<6}", format!("{}:", kind.get_label()));
            _ = writeln!(text, "{}", style.wrap_text(&label, &remark));
        }
        text
    }

    /// Returns whether the evidence is listed packet by packet. It is not for findings about the capture's quality,
    /// whose evidence would displace that of the findings about the traffic.
    pub(super) fn has_evidence_listing(&self) -> bool {
        self.rule.category != Category::Capture && !self.evidence.is_empty()
    }

    fn render_evidence(&self, style: TextStyle, start_time: Timestamp) -> String {
        let mut table = TextTable::new(EVIDENCE_COLUMNS);
        for evidence in &self.evidence {
            let mut detail = evidence.detail.clone();
            let scope = self.format_evidence_scope(evidence);
            if !scope.is_empty() {
                let separator = if detail.is_empty() { "" } else { " " };
                _ = write!(detail, "{separator}{}", style.apply_dim(format!("({scope})")));
            }
            table.push_row([
                format!("packet {}", evidence.get_location()),
                format_time_of_day(evidence.time),
                format_time_offset(evidence.time, start_time),
                format!("{} {}", evidence.sender.get_arrow(), evidence.label),
                detail,
            ]);
        }
        table.render_text(style, "  ")
    }

    /// Formats the severity and the rule id, as in `error[double-ack]`.
    pub fn format_label(&self) -> String {
        format!("{}[{}]", self.severity, self.rule.id)
    }

    /// Formats the client, connection, channel, exchange and queue. The result is empty if the finding has none.
    pub fn format_subject(&self) -> String {
        self.collect_subject_parts().join(", ")
    }

    fn collect_subject_parts(&self) -> Vec<String> {
        let subject = &self.subject;
        let parts = [
            self.format_client(),
            subject.process.as_ref().map(ToString::to_string),
            subject.connection.map(|id| format!("connection {id}")),
            subject.channel.map(|number| format!("channel {number}")),
            subject.exchange.as_ref().map(|name| format!("exchange {name:?}")),
            subject.queue.as_ref().map(|name| format!("queue {name:?}")),
        ];
        parts.into_iter().flatten().collect()
    }

    /// Identifies the client by its connection name, else by its library and user, else by its address.
    fn format_client(&self) -> Option<String> {
        let subject = &self.subject;
        let address = subject.address.map(|address| address.to_string());
        match (&subject.name, &subject.client, &subject.library) {
            (Some(name), _, library) => {
                let details = library.iter().map(ToString::to_string).chain(address);
                Some(format!("{name} ({})", join_items(details, ", ")))
            }
            // The identifier of an unnamed client already contains its library.
            (None, Some(client), Some(_)) => Some(format!("{client} ({})", address.unwrap_or_default())),
            _ => address.map(|address| format!("client at {address}")),
        }
    }

    /// Formats the number of occurrences and affected connections, or returns `None` for a single occurrence.
    pub fn format_recurrence(&self, start_time: Timestamp) -> Option<String> {
        if self.count <= 1 {
            return None;
        }
        let mut text = format!("{} times", HumanCount(self.count));
        let connection_count = self.connections.len();
        if connection_count > 1 {
            let qualifier = if connection_count == MAX_FINDING_CONNECTIONS { "at least " } else { "" };
            _ = write!(text, " on {qualifier}{}", format_count(connection_count, "connection"));
        }
        if self.last_time > self.first_time {
            _ = write!(text, ", the last at {}", format_date_time_and_offset(self.last_time, start_time));
        }
        Some(text)
    }

    /// Formats the connection and channel of `evidence` where they differ from the finding's own. Channel 0 is omitted.
    pub fn format_evidence_scope(&self, evidence: &EvidenceEntry) -> String {
        let is_other_connection = evidence.connection != self.subject.connection;
        let is_other_channel = is_other_connection || evidence.channel != self.subject.channel;
        let parts = [
            evidence.connection.filter(|_| is_other_connection).map(|id| format!("connection {id}")),
            evidence
                .channel
                .filter(|&number| number != 0 && is_other_channel)
                .map(|number| format!("channel {number}")),
        ];
        join_items(parts.into_iter().flatten(), ", ")
    }

    /// Formats the facts that came from the broker's state or from inference, or returns `None` if there are none.
    fn format_fact_sources(&self) -> Option<String> {
        let origins = [(FactSource::BrokerState, "from the broker's state"), (FactSource::Inferred, "as inferred")];
        let parts = origins.into_iter().filter_map(|(source, origin)| {
            let names = join_items(self.subject.facts.iter_facts(source).map(Fact::format_name), ", ");
            (!names.is_empty()).then(|| format!("{names} {origin}"))
        });
        Some(join_items(parts, "; ")).filter(|text| !text.is_empty())
    }

    /// Iterates over the lines that follow the evidence, as pairs of a kind and a text.
    pub fn iter_remarks(&self, start_time: Timestamp) -> impl Iterator<Item = (RemarkKind, String)> {
        let remarks = [
            (RemarkKind::Time, Some(format_date_time_and_offset(self.first_time, start_time))),
            (RemarkKind::Recurrence, self.format_recurrence(start_time)),
            (
                RemarkKind::MissingEvidence,
                self.missing_evidence.as_ref().map(|reason| format!("only suspected, since {reason}")),
            ),
            (RemarkKind::FactSources, self.format_fact_sources()),
            (RemarkKind::Cost, self.cost.clone()),
            (RemarkKind::Fix, Some(self.fix.clone())),
            (RemarkKind::Allowed, self.allowed.then(|| "allowed, so it fails no check".into())),
        ];
        remarks.into_iter().filter_map(|(kind, remark)| Some((kind, remark?)))
    }
}

/// The kind of a line that follows the evidence of a finding.
#[derive(Clone, Copy)]
pub enum RemarkKind {
    /// The time of the first occurrence.
    Time,
    Recurrence,
    MissingEvidence,
    /// The facts that are not in the capture.
    FactSources,
    Cost,
    Fix,
    /// The finding does not fail `check`.
    Allowed,
}

impl RemarkKind {
    pub fn get_label(self) -> &'static str {
        match self {
            Self::Time => "time",
            Self::Recurrence => "seen",
            Self::MissingEvidence => "lack",
            Self::FactSources => "uses",
            Self::Cost => "cost",
            Self::Fix => "fix",
            Self::Allowed => "gate",
        }
    }
}

/// Formats the number of `findings` of each severity, as in "1 error, 2 notes".
pub fn format_severity_counts(findings: &[FindingEntry]) -> String {
    if findings.is_empty() {
        return "no findings".into();
    }
    join_items(count_by_severity(findings).map(|(severity, count)| format_count(count, severity.get_name())), ", ")
}
