//! Renders the incident section: a card for each incident, with a row for each client.

use maud::{Markup, html};

use super::findings::format_anchor;
use super::markup::{MAX_SENTENCE_CHARS, render_omissions, truncate_text};
use super::tables::{TableRow, render_table};
use crate::render::incident::{CLIENT_COLUMNS, MAX_CLIENT_ROWS, MAX_INCIDENTS};
use crate::report::{IncidentEntry, Report};

/// Returns `None` if `report` has no incidents.
pub fn render_section(report: &Report) -> Option<Markup> {
    (!report.incidents.is_empty()).then(|| {
        html! {
            @for incident in report.incidents.iter().take(MAX_INCIDENTS) { (render_card(incident, report)) }
            (render_omissions(&[(report.incidents.len().saturating_sub(MAX_INCIDENTS), "incident")]))
        }
    })
}

fn render_card(incident: &IncidentEntry, report: &Report) -> Markup {
    let severity_class = incident.severity.get_name();
    let clients = incident.clients.iter().take(MAX_CLIENT_ROWS);
    let rows: Vec<_> = clients.map(|entry| TableRow::new(incident.format_client_cells(entry))).collect();
    let omissions = [(incident.clients.len() - rows.len(), "client")];
    html! {
        article.finding.panel.(severity_class) id={ "incident-" (incident.id) } {
            p.labels { span.chip.(severity_class) { (incident.format_label()) } }
            h3 { (truncate_text(&incident.message, MAX_SENTENCE_CHARS)) }
            p.aside { (truncate_text(incident.format_extent(report.capture.get_start_time()), MAX_SENTENCE_CHARS)) }
            @if let Some(table) = render_table(&CLIENT_COLUMNS, &rows, &omissions) { (table) }
            p.labels {
                @for (finding, count) in incident.count_findings(&report.findings) {
                    a.chip.(finding.severity.get_name()) href={ "#" (format_anchor(finding)) } {
                        (count) " × " (finding.format_label())
                    }
                }
            }
        }
    }
}
