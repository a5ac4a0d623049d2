//! Renders the findings section: a card for each finding, with its evidence as a sequence diagram.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::markup::{MAX_NAME_CHARS, MAX_SENTENCE_CHARS, render_omissions, truncate_text};
use crate::base::text::{HumanDuration, join_items};
use crate::base::{Side, Timestamp};
use crate::render::format::format_time_offset;
use crate::render::incident::{FoldedFinding, fold_findings};
use crate::render::wall_clock::format_time_of_day;
use crate::report::{EvidenceEntry, FindingEntry, PacketLocation, Report};

/// Findings get a card until either [`MAX_CARDS`] or [`MAX_TOTAL_CARD_BYTES`] is reached.
pub const MAX_CARDS: usize = 60;
const MAX_TOTAL_CARD_BYTES: usize = 800_000;
/// The maximum number of findings without a card that are listed with one line each.
const MAX_SUMMARY_LINES: usize = 200;
/// With more cards than this, the section starts with an index of them.
const MAX_CARDS_WITHOUT_INDEX: usize = 3;
/// The maximum number of evidence packets in a sequence diagram.
const MAX_DIAGRAM_STEPS: usize = 40;
/// The maximum lengths in characters of the participant labels of a sequence diagram.
const MAX_CLIENT_LABEL_CHARS: usize = 28;
const MAX_CONNECTION_LIST_CHARS: usize = 16;

/// Returns `None` if `report` has no findings.
pub fn render_section(report: &Report) -> Option<Markup> {
    if report.findings.is_empty() {
        return None;
    }
    let folded = fold_findings(&report.findings, &report.incidents);
    let cards = render_cards(&folded, report.capture.get_start_time());
    let card_ids: BTreeSet<_> = folded[..cards.len()].iter().map(|folded| folded.finding.id).collect();
    let (with_cards, without_cards): (Vec<_>, Vec<_>) =
        report.findings.iter().partition(|finding| card_ids.contains(&finding.id));
    let (summarized, omitted) = without_cards.split_at(without_cards.len().min(MAX_SUMMARY_LINES));
    Some(html! {
        @if cards.len() > MAX_CARDS_WITHOUT_INDEX { (render_list(&with_cards, ListKind::Index)) }
        @for card in &cards { (card) }
        @if !summarized.is_empty() {
            h3 { "Further findings" }
            (render_list(summarized, ListKind::Summary))
        }
        (render_omissions(&[(omitted.len(), "finding")]))
    })
}

/// Formats the id of the element that shows `finding`.
pub fn format_anchor(finding: &FindingEntry) -> String {
    format!("finding-{}", finding.id)
}

/// The role of a list with one line for each finding.
#[derive(Clone, Copy, PartialEq)]
enum ListKind {
    /// Each line links to the finding's card.
    Index,
    /// The findings have no card, so each line is itself the target of the links to its finding.
    Summary,
}

fn render_list(findings: &[&FindingEntry], kind: ListKind) -> Markup {
    html! {
        ul.index.panel {
            @for finding in findings {
                @let id = (kind == ListKind::Summary).then(|| format_anchor(finding));
                @let link = (kind == ListKind::Index).then(|| format!("#{}", format_anchor(finding)));
                li id=[id] {
                    span.chip.(finding.severity.get_name()) { (finding.format_label()) }
                    a href=[link] { (truncate_text(&finding.message, 2 * MAX_NAME_CHARS)) }
                    span.aside {
                        @if let Some(client) = &finding.subject.client { (truncate_text(client, MAX_CLIENT_LABEL_CHARS)) " · " }
                        (format_time_of_day(finding.first_time))
                    }
                }
            }
        }
    }
}

/// Renders the cards of the first of `findings`, within the count and size limits.
fn render_cards(findings: &[FoldedFinding<'_>], start_time: Timestamp) -> Vec<Markup> {
    let mut cards = Vec::new();
    let mut total_bytes = 0;
    for folded in findings.iter().take(MAX_CARDS) {
        let card = render_card(folded, start_time);
        total_bytes += card.0.len();
        if total_bytes > MAX_TOTAL_CARD_BYTES {
            break;
        }
        cards.push(card);
    }
    cards
}

fn render_card(folded: &FoldedFinding<'_>, start_time: Timestamp) -> Markup {
    let finding = folded.finding;
    let severity_class = finding.severity.get_name();
    let subject = finding.format_subject();
    html! {
        article.finding.panel.(severity_class) id=(format_anchor(finding)) {
            p.labels {
                span.chip.(severity_class) { (finding.format_label()) }
                span.aside { (finding.confidence.get_name()) }
            }
            h3 { (truncate_text(&finding.message, MAX_SENTENCE_CHARS)) }
            @if !subject.is_empty() { p.aside { (truncate_text(subject, MAX_SENTENCE_CHARS)) } }
            @if finding.has_evidence_listing() { (render_sequence_diagram(finding, start_time)) }
            dl.remarks {
                @for (kind, remark) in finding.iter_remarks(start_time) {
                    @let label = kind.get_label();
                    dt { (label[..1].to_uppercase()) (label[1..]) }
                    dd { (render_code_spans(&truncate_text(remark, MAX_SENTENCE_CHARS))) }
                }
                @if let Some(similar) = folded.format_similar() { dt { "Also" } dd { (render_code_spans(&similar)) } }
            }
            details {
                summary { "About this rule" }
                p { (render_code_spans(finding.rule.when)) }
                p { (render_code_spans(finding.rule.why)) }
            }
        }
    }
}

/// Renders the parts of `text` between backticks as `code` elements. Text with unbalanced backticks is left unchanged.
fn render_code_spans(text: &str) -> Markup {
    if text.matches('`').count() % 2 == 1 {
        return html! { (text) };
    }
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

/// Renders the evidence with the finding's own client to the left of the broker, and other connections to its right.
fn render_sequence_diagram(finding: &FindingEntry, start_time: Timestamp) -> Markup {
    let (steps, omitted_steps) = finding.evidence.split_at(finding.evidence.len().min(MAX_DIAGRAM_STEPS));
    let other_connection_ids: BTreeSet<_> =
        steps.iter().filter_map(|evidence| get_other_connection_id(finding, evidence)).collect();
    let client_label = match finding.subject.name.as_ref().or(finding.subject.library.as_ref()) {
        Some(name) => truncate_text(name, MAX_CLIENT_LABEL_CHARS),
        None => "client".into(),
    };
    let previous_times = std::iter::once(None).chain(steps.iter().map(|evidence| Some(evidence.time)));
    html! {
        div.sequence.wide[!other_connection_ids.is_empty()] role="group" aria-label="Evidence" {
            div.parties {
                span { (client_label) }
                span { "broker" }
                @if !other_connection_ids.is_empty() {
                    @let id_list = join_items(&other_connection_ids, ", ");
                    span { "connection " (truncate_text(id_list, MAX_CONNECTION_LIST_CHARS)) }
                }
            }
            @for (evidence, previous_time) in steps.iter().zip(previous_times) {
                (render_step(finding, evidence, previous_time, start_time))
            }
        }
        (render_omissions(&[(omitted_steps.len(), "packet")]))
    }
}

/// Renders one arrow of a sequence diagram. `previous_time` is the time of the preceding step, if there is one.
fn render_step(
    finding: &FindingEntry,
    evidence: &EvidenceEntry,
    previous_time: Option<Timestamp>,
    start_time: Timestamp,
) -> Markup {
    let file_name = evidence.file.as_ref().map(|name| truncate_text(name, MAX_NAME_CHARS));
    let location = PacketLocation { file: file_name.as_deref(), packet: evidence.packet };
    let scope = finding.format_evidence_scope(evidence);
    let is_other_connection = get_other_connection_id(finding, evidence).is_some();
    let leftward_sender = if is_other_connection { Side::Client } else { Side::Broker };
    html! {
        div.step {
            div.when {
                span { b { "packet " (location) } " · " (format_time_of_day(evidence.time)) }
                span {
                    (format_time_offset(evidence.time, start_time))
                    @if let Some(previous_time) = previous_time {
                        " · Δ " (HumanDuration(evidence.time.duration_since(previous_time)))
                    }
                }
            }
            div.arrow.other[is_other_connection].leftward[evidence.sender == leftward_sender]
                title={ "from the " (evidence.sender) }
            {
                code { (evidence.label) } " " (truncate_text(&evidence.detail, MAX_SENTENCE_CHARS))
                @if !scope.is_empty() { " " span.aside { "(" (scope) ")" } }
            }
        }
    }
}

/// Returns the connection of `evidence` if it is not the connection that `finding` is about.
fn get_other_connection_id(finding: &FindingEntry, evidence: &EvidenceEntry) -> Option<u64> {
    evidence.connection.filter(|&id| Some(id) != finding.subject.connection)
}
