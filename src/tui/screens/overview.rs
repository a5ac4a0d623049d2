//! The overview screen: findings, message rates, and the coverage of the capture.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::Line;
use serde_json::{Value, json};

use super::finding::{draw_preview, find_key_evidence, get_preview_height, select_evidence};
use super::incident::{draw_incident, get_incident_height};
use super::overview_rows::{OverviewRow, RowId, TIME_WIDTH, list_rows};
use super::rate_chart::draw_rate_charts;
use super::screen::{KeyHint, Screen, draw_empty_notice};
use crate::base::text::{HumanBytes, HumanDuration, format_count};
use crate::render::finding::format_severity_counts;
use crate::tui::context::{FrameQuery, ScreenContext, Selection};
use crate::tui::keys::Action;
use crate::tui::page::Page;
use crate::tui::theme::{DIM, PLAIN, SUCCESS, WARNING};
use crate::tui::widgets::paint::{self, build_line, build_span};
use crate::tui::widgets::{Column, Cursor, Table};

/// From this height on, the capture summary has its own panel, and the charts have a minimum height.
const MIN_TALL_HEIGHT: u16 = 34;
/// The rows that a tall layout reserves for the charts and the capture summary.
const TALL_RESERVED_HEIGHT: u16 = 11;
/// The rows that a short layout leaves for the charts if it can.
const SHORT_CHART_HEIGHT: u16 = 5;
const NO_FINDINGS_HEIGHT: u16 = 6;
/// The number of findings whose previews are measured for the layout.
const MAX_MEASURED_PREVIEWS: usize = 20;
const MAX_ADVICE_LINES: usize = 2;

#[derive(Clone, Default)]
pub struct OverviewScreen {
    cursor: Cursor,
    /// The row that the user selected. Without one, the most severe is selected.
    selected_id: Option<RowId>,
    /// The incident whose findings are listed.
    expanded_id: Option<u32>,
    /// The position in the selected incident's table of clients.
    client_cursor: Cursor,
    is_client_table_focused: bool,
}

/// Formats one line on coverage and volume, followed by advice if the capture is incomplete.
fn format_capture_summary(width: u16, context: &ScreenContext<'_>) -> Vec<Line<'static>> {
    let view_model = context.view_model;
    let capture = &view_model.capture;
    let coverage = &capture.coverage;
    let mut summary = if capture.complete {
        build_line("✓ complete", SUCCESS)
    } else {
        build_line("▲ incomplete", WARNING.bold())
    };
    for (count, noun, suffix) in [
        (coverage.dropped_packets, "packet", " dropped"),
        (coverage.gaps, "gap", ""),
        (coverage.midstream_connections, "connection", " joined late"),
    ] {
        let style = if count > 0 { WARNING } else { DIM };
        summary.push_span(build_span(format!(" · {}{suffix}", format_count(count, noun)), style));
    }
    let volume = format!(
        " · {} in {} · {} · {}",
        HumanBytes(capture.bytes),
        HumanDuration(view_model.current_time.duration_since(view_model.start_time)),
        format_count(capture.connections, "connection"),
        format_count(capture.messages, "message")
    );
    if summary.width() + volume.chars().count() <= width.into() {
        summary.push_span(build_span(volume, DIM));
    }
    let mut lines = vec![summary];
    if !capture.complete || coverage.older_connections + coverage.stream_connections > 0 {
        let advice = coverage.format_summary();
        lines.extend(paint::wrap_text("".into(), &advice, PLAIN, width).into_iter().take(MAX_ADVICE_LINES));
    }
    lines
}

impl OverviewScreen {
    fn get_selected<'a>(&self, context: &ScreenContext<'a>) -> Option<OverviewRow<'a>> {
        list_rows(context.view_model, self.expanded_id).get(self.cursor.index).copied()
    }

    /// Draws `rows` in the first `list_height` rows of `area`, and the selected one below them.
    fn draw_findings(
        &mut self,
        buffer: &mut Buffer,
        area: Rect,
        rows: &[OverviewRow<'_>],
        list_height: u16,
        context: &ScreenContext<'_>,
    ) {
        let findings = &context.view_model.findings;
        let list_area = Rect { height: list_height.min(area.height), ..area };
        self.cursor.move_to(rows.iter().position(|row| Some(row.get_id()) == self.selected_id).unwrap_or(0));
        self.is_client_table_focused &= matches!(rows.get(self.cursor.index), Some(OverviewRow::Incident(_)));
        let is_focused = !self.is_client_table_focused;
        let title = format!("Findings: {} · times in UTC", format_severity_counts(findings));
        let inner_area = paint::draw_panel(buffer, list_area, title, is_focused);
        let label_width = rows.iter().map(|row| row.format_label().chars().count() as u16).max().unwrap_or(0);
        let has_counts = findings.iter().any(|finding| finding.count > 1);
        let columns = [
            Column::new("", 9),
            Column::new("", TIME_WIDTH),
            Column::new("", label_width),
            Column::new("", 20).with_grow_weight(1),
            Column::new("", 22).with_min_table_width(125),
            Column::new_right_aligned("", 5).with_min_table_width(if has_counts { 90 } else { u16::MAX }),
        ];
        let table = Table { columns: &columns, row_count: rows.len(), is_focused };
        table.draw(buffer, inner_area, &mut self.cursor, |range| {
            rows[range].iter().map(|row| row.format_cells(context)).collect()
        });
        paint::draw_caption(buffer, list_area, self.cursor.format_position());
        let preview_area = paint::skip_rows(area, list_height.into());
        match rows.get(self.cursor.index) {
            Some(OverviewRow::Incident(incident)) => {
                draw_incident(buffer, preview_area, incident, &mut self.client_cursor, !is_focused, context);
            }
            Some(OverviewRow::Finding { finding, .. }) => draw_preview(buffer, preview_area, finding, context),
            None => {}
        }
    }
}

fn draw_no_findings(buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
    let inner_area = paint::draw_panel(buffer, area, "Findings", true);
    if context.query.findings.is_some() {
        draw_empty_notice(buffer, inner_area, "findings", true, "");
    } else {
        let headline = if context.state.is_finished { "✓ No findings" } else { "✓ No findings so far" };
        let advice = "Keys 2 to 7 show the traffic itself.";
        paint::draw_notice(buffer, inner_area, build_line(headline, SUCCESS.bold()), advice);
    }
}

impl Screen for OverviewScreen {
    fn draw(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let rows = list_rows(context.view_model, self.expanded_id);
        let summary = format_capture_summary(area.width.saturating_sub(paint::PANEL_OVERHEAD_WIDTH), context);
        let is_tall = area.height >= MIN_TALL_HEIGHT;
        let summary_height = summary.len() as u16 + if is_tall { paint::PANEL_BORDER_HEIGHT } else { 0 };
        let max_list_rows = usize::from(area.height / 5).max(2);
        let list_height = rows.len().clamp(1, max_list_rows) as u16 + paint::PANEL_BORDER_HEIGHT;
        let max_findings_height = if is_tall {
            area.height - TALL_RESERVED_HEIGHT
        } else {
            area.height.saturating_sub(summary_height + SHORT_CHART_HEIGHT).max(area.height * 2 / 3)
        };
        // The layout fits the tallest preview, so that the charts do not move when the selection does.
        let preview_heights = rows.iter().take(MAX_MEASURED_PREVIEWS).map(|row| match row {
            OverviewRow::Incident(incident) => get_incident_height(incident, area.width, context),
            OverviewRow::Finding { finding, .. } => get_preview_height(finding, area.width, context),
        });
        let findings_height = match preview_heights.max() {
            Some(preview_height) => (list_height + preview_height).min(max_findings_height),
            None => NO_FINDINGS_HEIGHT,
        };
        let [findings_area, chart_area, mut summary_area] = Layout::vertical([
            Constraint::Length(findings_height),
            Constraint::Fill(1),
            Constraint::Length(summary_height),
        ])
        .areas(area);

        if rows.is_empty() {
            draw_no_findings(buffer, findings_area, context);
        } else {
            self.draw_findings(buffer, findings_area, &rows, list_height, context);
        }
        draw_rate_charts(buffer, chart_area, context.view_model);
        if is_tall {
            summary_area = paint::draw_panel(buffer, summary_area, "Capture", false);
        }
        paint::draw_lines(buffer, paint::add_padding(summary_area), &summary);
    }

    fn handle_action(&mut self, action: Action, context: &ScreenContext<'_>) -> Option<Page> {
        if action.get_mouse_position().is_some() {
            self.is_client_table_focused = self.client_cursor.contains_pointer(action);
        } else if action == Action::NextPane {
            self.is_client_table_focused = !self.is_client_table_focused;
        }
        self.is_client_table_focused &= matches!(self.get_selected(context), Some(OverviewRow::Incident(_)));
        if self.is_client_table_focused {
            self.client_cursor.handle_action(action);
            return None;
        }
        let previous_index = self.cursor.index;
        let action = self.cursor.handle_action(action);
        let row = self.get_selected(context)?;
        if self.cursor.index != previous_index || action == Action::Open {
            self.selected_id = Some(row.get_id());
            self.client_cursor = Cursor::default();
        }
        match row {
            _ if action != Action::Open => None,
            OverviewRow::Finding { .. } => Some(Page::Finding),
            OverviewRow::Incident(incident) => {
                self.expanded_id = (self.expanded_id != Some(incident.id)).then_some(incident.id);
                None
            }
        }
    }

    fn get_selection(&self, context: &ScreenContext<'_>) -> Selection {
        match self.get_selected(context) {
            Some(OverviewRow::Finding { finding, .. }) => select_evidence(finding, find_key_evidence(finding), context),
            Some(OverviewRow::Incident(incident)) => {
                let packet = Some(incident.packet);
                context.find_frame(FrameQuery { time: incident.first_time, packet, ..FrameQuery::default() })
            }
            None => Selection::default(),
        }
    }

    fn get_key_hints(&self, context: &ScreenContext<'_>) -> Vec<KeyHint> {
        match self.get_selected(context) {
            Some(OverviewRow::Finding { .. }) => {
                vec![("Enter", "evidence"), ("t", "tags"), ("b", "heartbeats"), ("m", "message"), ("c", "channel")]
            }
            Some(OverviewRow::Incident(_)) if self.is_client_table_focused => vec![("↑↓", "scroll"), ("Tab", "list")],
            Some(OverviewRow::Incident(_)) => vec![("Enter", "findings"), ("Tab", "clients"), ("b", "heartbeats")],
            None => Vec::new(),
        }
    }

    fn to_json(&self, context: &ScreenContext<'_>) -> Value {
        let view_model = context.view_model;
        json!({ "capture": view_model.capture, "findings": view_model.findings, "incidents": view_model.incidents })
    }
}
