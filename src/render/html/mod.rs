//! Renders a report as one self-contained HTML page, without scripts, web fonts or network requests.
//!
//! Every list is limited in length and all text from the wire is truncated, so the size of the page is bounded
//! regardless of the capture. `maud` escapes all interpolated values.

mod activity_chart;
mod axis;
mod findings;
mod graph;
mod incidents;
mod labels;
mod line_chart;
mod markup;
mod tables;
mod traffic;

use axis::TimeAxis;
use markup::{MAX_NAME_CHARS, MAX_SENTENCE_CHARS, truncate_text};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::finding::format_severity_counts;
use super::format::{NO_AMQP_ADVICE, format_seconds, format_sources};
use super::wall_clock::format_window_start;
use crate::base::text::{HumanCount, format_count};
use crate::model::Model;
use crate::report::timeline::Timeline;
use crate::report::{CaptureEntry, Report, count_by_severity};

/// Defense in depth: markup that evaded escaping could neither run a script nor load a resource.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

/// More findings than this would move the charts far down the page, so they follow the charts.
const MAX_FINDINGS_BEFORE_CHARTS: usize = 3;

/// A top-level section of the page, with an entry in the navigation bar.
struct Section {
    id: &'static str,
    title: &'static str,
    content: Markup,
}

/// Renders the page. `filter_text` is the `-Y` expression that `report` was built with, if any.
pub fn render_page(report: &Report, model: &Model, timeline: &Timeline, filter_text: Option<&str>) -> String {
    let sources = format_sources(&report.capture);
    let sections = render_sections(report, model, timeline);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                // An empty icon prevents the browser from requesting /favicon.ico.
                link rel="icon" href="data:,";
                title {
                    (truncate_text(&sources, MAX_NAME_CHARS)) ": "
                    (format_severity_counts(&report.findings)) " · amqpscope"
                }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                (render_header(report, &sources, filter_text))
                nav {
                    @for section in &sections { a href={ "#" (section.id) } { (section.title) } }
                }
                main {
                    @for section in &sections {
                        section id=(section.id) { h2 { (section.title) } (section.content) }
                    }
                }
                footer {
                    "Made by amqpscope " (env!("CARGO_PKG_VERSION"))
                    ". This page holds no message body and no credential."
                }
            }
        }
    };
    page.into_string() + "\n"
}

/// Renders the sections that have content, in page order.
fn render_sections(report: &Report, model: &Model, timeline: &Timeline) -> Vec<Section> {
    let axis = TimeAxis::new(model.start_time, model.get_window_start_time(), timeline.get_duration(model));
    let mut sections = [
        ("incidents", "Incidents", incidents::render_section(report)),
        ("findings", "Findings", findings::render_section(report)),
        ("traffic", "Traffic", traffic::render_section(report, model, timeline, &axis)),
        ("topology", "Topology", graph::render_section(report, model)),
        ("heartbeats", "Heartbeats", activity_chart::render_section(report, timeline, &axis)),
        ("queues", "Queues", tables::render_queue_section(report)),
        ("publishers", "Publishers", tables::render_publisher_section(report)),
        ("connections", "Connections", tables::render_connection_section(report)),
    ];
    if report.findings.len() > MAX_FINDINGS_BEFORE_CHARTS {
        sections.sort_by_key(|(id, ..)| !matches!(*id, "incidents" | "traffic" | "topology"));
    }
    sections.into_iter().filter_map(|(id, title, content)| Some(Section { id, title, content: content? })).collect()
}

/// Renders the input names, the number of findings, and the size and completeness of the capture.
fn render_header(report: &Report, sources: &str, filter_text: Option<&str>) -> Markup {
    let capture = &report.capture;
    let statistics = [
        ("packets", HumanCount(capture.packets).to_string()),
        ("duration", format_seconds(capture.duration).to_string()),
        ("connections", HumanCount(capture.connections).to_string()),
        ("messages", HumanCount(capture.messages).to_string()),
    ];
    html! {
        header {
            p.brand {
                "amqpscope report"
                @if let Some(first_time) = capture.first_time { " · captured " (first_time) }
            }
            h1 { (truncate_text(sources, MAX_SENTENCE_CHARS)) }
            div.summary {
                p.verdict {
                    @for (severity, count) in count_by_severity(&report.findings) {
                        span.chip.(severity.get_name()) { (format_count(count, severity.get_name())) }
                    }
                    @if capture.other_traffic.is_some() && report.findings.is_empty() {
                        span.chip.warning { "no AMQP" }
                    } @else if report.findings.is_empty() {
                        span.chip.good { "no findings" }
                    }
                }
                dl.facts {
                    @for (name, value) in statistics { div { dt { (name) } dd { (value) } } }
                }
            }
            (render_coverage(capture))
            @if capture.since.is_some() { p.aside { "This report covers the time from " (format_window_start(capture)) "." } }
            @if let Some(filter_text) = filter_text {
                p.aside {
                    "Only what " code { (truncate_text(filter_text, MAX_SENTENCE_CHARS)) }
                    " selects is listed. The charts show all traffic."
                }
            }
        }
    }
}

/// Renders the completeness of `capture`, as a highlighted notice if AMQP traffic is absent or incomplete.
fn render_coverage(capture: &CaptureEntry) -> Markup {
    let summary = capture.coverage.format_summary();
    html! {
        @if let Some(other_traffic) = capture.other_traffic.as_ref().filter(|_| capture.complete) {
            p.notice { "It holds " (other_traffic) ". " (NO_AMQP_ADVICE) }
        } @else if !capture.complete {
            p.notice { "The capture is incomplete: " (summary) "." }
        } @else {
            p.aside { "Capture: " (summary) "." }
        }
    }
}
