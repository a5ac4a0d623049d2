//! The rows of the overview's list: incidents, and the findings that no incident explains.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use ratatui::text::Line;

use crate::render::wall_clock::format_time_of_day;
use crate::report::{FindingEntry, IncidentEntry};
use crate::tui::context::ScreenContext;
use crate::tui::theme::{self, BOLD, DIM, PLAIN};
use crate::tui::view_model::ViewModel;
use crate::tui::widgets::paint::{self, build_line};

/// The length of `17:04:11`, which starts a formatted time of day.
pub const TIME_WIDTH: u16 = 8;

/// Identifies a row across refreshes, by the id of its entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowId {
    Incident(u32),
    Finding(u32),
}

#[derive(Clone, Copy)]
pub enum OverviewRow<'a> {
    Incident(&'a IncidentEntry),
    /// `is_nested` is set below the expanded incident.
    Finding {
        finding: &'a FindingEntry,
        is_nested: bool,
    },
}

impl OverviewRow<'_> {
    pub fn get_id(self) -> RowId {
        match self {
            Self::Incident(incident) => RowId::Incident(incident.id),
            Self::Finding { finding, .. } => RowId::Finding(finding.id),
        }
    }

    pub fn format_label(self) -> String {
        match self {
            Self::Incident(incident) => incident.format_label(),
            Self::Finding { finding, is_nested } => format!("{}{}", if is_nested { "└ " } else { "" }, finding.rule.id),
        }
    }

    /// Formats the severity, the time, the label, the message, the client and the count.
    pub fn format_cells(self, context: &ScreenContext<'_>) -> Vec<Line<'static>> {
        let (severity, time, message, client, count) = match self {
            Self::Incident(incident) => (incident.severity, incident.first_time, &incident.message, None, 1),
            Self::Finding { finding, .. } => {
                let client = finding.subject.connection.map(|id| context.view_model.get_connection_name(id));
                (finding.severity, finding.first_time, &finding.message, client, finding.count)
            }
        };
        let (symbol, style) = theme::get_severity_marker(severity);
        let count = (count > 1).then(|| format!("×{}", paint::format_compact(count as f64)));
        vec![
            build_line(format!("{symbol} {severity}"), style),
            build_line(&format_time_of_day(time)[..TIME_WIDTH.into()], DIM),
            build_line(self.format_label(), BOLD),
            build_line(message, PLAIN),
            build_line(client.unwrap_or_default(), DIM),
            build_line(count.unwrap_or_default(), DIM),
        ]
    }
}

/// Lists the rows by descending severity. The incident `expanded_id` is followed by the findings that it explains.
pub fn list_rows(view_model: &ViewModel, expanded_id: Option<u32>) -> Vec<OverviewRow<'_>> {
    let ViewModel { findings, incidents, .. } = view_model;
    let explained_ids: BTreeSet<_> = incidents.iter().flat_map(|incident| &incident.explained_findings).collect();
    let incident_rows = incidents.iter().map(|incident| (incident.severity, OverviewRow::Incident(incident)));
    let finding_rows = (findings.iter().filter(|finding| !explained_ids.contains(&finding.id)))
        .map(|finding| (finding.severity, OverviewRow::Finding { finding, is_nested: false }));
    let mut top_rows: Vec<_> = incident_rows.chain(finding_rows).collect();
    top_rows.sort_by_key(|&(severity, _)| Reverse(severity));

    let mut rows = Vec::new();
    for (_, row) in top_rows {
        rows.push(row);
        if let OverviewRow::Incident(incident) = row
            && Some(incident.id) == expanded_id
        {
            let nested = findings.iter().filter(|finding| incident.explained_findings.contains(&finding.id));
            rows.extend(nested.map(|finding| OverviewRow::Finding { finding, is_nested: true }));
        }
    }
    rows
}
