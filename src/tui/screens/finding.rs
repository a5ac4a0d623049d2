//! The finding screen, which shows one finding with its evidence, cost and fix, and the overview's preview of it.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::Line;
use serde_json::{Value, json};

use super::screen::{KeyHint, Screen, SeekError};
use crate::base::Side;
use crate::render::finding::RemarkKind;
use crate::render::wall_clock::format_time_of_day;
use crate::report::{EvidenceEntry, FindingEntry};
use crate::tui::context::{FrameQuery, ScreenContext, Selection};
use crate::tui::keys::Action;
use crate::tui::page::Page;
use crate::tui::theme::{self, BOLD, DIM, PLAIN, SUCCESS, WARNING};
use crate::tui::widgets::paint::{self, build_line, build_span, wrap_text};
use crate::tui::widgets::{Column, Cursor, Table};

/// Paragraphs are wrapped at this width in a wider terminal, for legibility.
const MAX_TEXT_WIDTH: u16 = 120;
/// The typical width of the evidence table's packet, time offset and method columns.
const EVIDENCE_PREFIX_WIDTH: usize = 38;
/// The width of the column with the time of day, including its spacing.
const TIME_OF_DAY_WIDTH: usize = 15;
/// From this width on, the evidence table has a column with the time of day.
const TIME_OF_DAY_MIN_WIDTH: u16 = 100;
pub const MAX_PREVIEW_HEIGHT: usize = 1000;

#[derive(Clone, Default)]
pub struct FindingScreen {
    finding_id: u32,
    evidence_cursor: Cursor,
    details_cursor: Cursor,
    is_details_focused: bool,
}

/// Returns the index of the most relevant evidence. In order of preference, that is the client's frame that made the
/// broker close, a frame with the tag that the finding names, the frame that raised the finding, or the last frame.
pub fn find_key_evidence(finding: &FindingEntry) -> usize {
    let evidence = &finding.evidence;
    let is_closed_by_broker = evidence.last().is_some_and(|last| last.sender == Side::Broker && last.is_close_method);
    let offending_index = evidence.iter().rposition(|entry| is_closed_by_broker && entry.sender == Side::Client);
    let tag_index = finding.subject.tag.and_then(|tag| evidence.iter().rposition(|entry| entry.tag == Some(tag)));
    let trigger_index = evidence.iter().rposition(|entry| entry.time == finding.first_time);
    offending_index.or(tag_index).or(trigger_index).unwrap_or(evidence.len().saturating_sub(1))
}

/// Selects the frame of the evidence at `evidence_index`. The finding's subject supplies a connection or channel that
/// the frame lacks.
pub fn select_evidence(finding: &FindingEntry, evidence_index: usize, context: &ScreenContext<'_>) -> Selection {
    let mut selection = match finding.evidence.get(evidence_index) {
        Some(entry) => context.find_frame(FrameQuery {
            time: entry.time,
            packet: Some(entry.packet),
            connection_id: entry.connection,
            channel: entry.channel,
            sender: Some(entry.sender),
            name: Some(entry.label),
            tag: entry.tag,
            message_id: None,
        }),
        None => Selection::default(),
    };
    selection.finding_id = Some(finding.id);
    selection.connection_id = selection.connection_id.or(finding.subject.connection);
    if selection.connection_id == finding.subject.connection {
        selection.channel = selection.channel.or(finding.subject.channel);
    }
    selection
}

fn format_heading(finding: &FindingEntry, width: u16) -> Vec<Line<'static>> {
    let mut lines = wrap_text("".into(), &finding.message, BOLD, width);
    let subject = finding.format_subject();
    if !subject.is_empty() {
        lines.extend(wrap_text("".into(), &subject, DIM, width));
    }
    lines
}

fn format_details(finding: &FindingEntry, width: u16, context: &ScreenContext<'_>) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for (kind, text) in finding.iter_remarks(context.view_model.start_time) {
        let style = match kind {
            // The time is in the panel's title, and `Allowed` applies only to `check`.
            RemarkKind::Time | RemarkKind::Allowed => continue,
            RemarkKind::Cost => WARNING,
            RemarkKind::Fix => SUCCESS,
            RemarkKind::Recurrence | RemarkKind::MissingEvidence | RemarkKind::FactSources => DIM,
        };
        lines.extend(wrap_text(build_span(format!("{:<6}", kind.get_label()), style.bold()), &text, PLAIN, width));
    }
    lines
}

fn format_evidence_cells(
    finding: &FindingEntry,
    entry: &EvidenceEntry,
    context: &ScreenContext<'_>,
) -> Vec<Line<'static>> {
    let location_prefix = if entry.file.is_none() { "packet " } else { "" };
    let method = format!("{} {}", theme::get_direction_arrow(entry.sender), entry.label);
    let mut detail = build_line(&entry.detail, PLAIN);
    let scope = finding.format_evidence_scope(entry);
    if !scope.is_empty() {
        detail.push_span(build_span(format!(" ({scope})"), DIM));
    }
    vec![
        build_line(format!("{location_prefix}{}", entry.get_location()), DIM),
        build_line(format_time_of_day(entry.time), DIM),
        build_line(context.format_time_offset(entry.time), DIM),
        build_line(method, theme::get_side_style(entry.sender)),
        detail,
    ]
}

fn draw_evidence(
    buffer: &mut Buffer,
    area: Rect,
    finding: &FindingEntry,
    cursor: &mut Cursor,
    is_focused: bool,
    context: &ScreenContext<'_>,
) {
    let rows: Vec<_> = finding.evidence.iter().map(|entry| format_evidence_cells(finding, entry, context)).collect();
    let max_column_width = usize::from(area.width / 3);
    let measure_column = |column_index: usize| {
        let max_width = rows.iter().map(|cells| cells[column_index].width()).max().unwrap_or(0);
        max_width.min(max_column_width) as u16
    };
    let columns = [
        Column::new("", measure_column(0)),
        Column::new("", measure_column(1)).with_min_table_width(TIME_OF_DAY_MIN_WIDTH),
        Column::new_right_aligned("", measure_column(2)),
        Column::new("", measure_column(3)),
        Column::new("", 8).with_grow_weight(1),
    ];
    let table = Table { columns: &columns, row_count: rows.len(), is_focused };
    table.draw(buffer, area, cursor, |range| rows[range].to_vec());
}

/// Returns the height at which [`draw_preview`] shows all of `finding` in a panel of `panel_width` columns.
pub fn get_preview_height(finding: &FindingEntry, panel_width: u16, context: &ScreenContext<'_>) -> u16 {
    let text_width = panel_width.saturating_sub(paint::PANEL_OVERHEAD_WIDTH);
    let text_height = format_heading(finding, text_width).len() + format_details(finding, text_width, context).len();
    // The panel has two border rows and a blank row on either side of the evidence.
    (text_height + finding.evidence.len() + 4).min(MAX_PREVIEW_HEIGHT) as u16
}

/// Draws as much of `finding` as fits in `area`. Evidence is truncated before the fix is.
pub fn draw_preview(buffer: &mut Buffer, area: Rect, finding: &FindingEntry, context: &ScreenContext<'_>) {
    let title = format!("{} · {}", finding.format_label(), context.format_full_time(finding.first_time));
    let inner_area = paint::add_padding(paint::draw_panel(buffer, area, title, false));
    let heading = format_heading(finding, inner_area.width);
    let details = format_details(finding, inner_area.width, context);
    let free_height = usize::from(inner_area.height).saturating_sub(heading.len() + details.len());
    let evidence_height = finding.evidence.len().min(free_height);
    let margin = usize::from(free_height >= finding.evidence.len() + 2);

    paint::draw_lines(buffer, inner_area, &heading);
    let evidence_area = Rect { height: evidence_height as u16, ..paint::skip_rows(inner_area, heading.len() + margin) };
    let mut cursor = Cursor::default();
    cursor.jump_to(find_key_evidence(finding));
    draw_evidence(buffer, evidence_area, finding, &mut cursor, false, context);
    paint::draw_lines(buffer, paint::skip_rows(inner_area, heading.len() + evidence_height + margin * 2), &details);
}

impl FindingScreen {
    /// Returns `None` if the finding has been withdrawn or is excluded by the filter.
    fn get_entry<'a>(&self, context: &ScreenContext<'a>) -> Option<&'a FindingEntry> {
        context.view_model.findings.iter().find(|finding| finding.id == self.finding_id)
    }

    fn draw_details(&mut self, buffer: &mut Buffer, area: Rect, finding: &FindingEntry, context: &ScreenContext<'_>) {
        let text_width = area.width.min(MAX_TEXT_WIDTH);
        let mut lines = Vec::new();
        let time_width = if area.width >= TIME_OF_DAY_MIN_WIDTH { TIME_OF_DAY_WIDTH } else { 0 };
        // The selected evidence is repeated in full if the table may have truncated it.
        if let Some(entry) = finding.evidence.get(self.evidence_cursor.index)
            && EVIDENCE_PREFIX_WIDTH + time_width + entry.detail.len() > area.width.into()
        {
            lines.extend(wrap_text(build_span("▸     ", DIM), &entry.detail, PLAIN, text_width));
        }
        lines.extend(format_details(finding, text_width, context));
        lines.push(Line::default());
        lines.extend(wrap_text(build_span("rule  ", DIM.bold()), finding.rule.when, DIM, text_width));
        lines.extend(wrap_text(build_span("why   ", DIM.bold()), finding.rule.why, PLAIN, text_width));
        self.details_cursor.draw_scrolled(buffer, area, &lines);
    }
}

impl Screen for FindingScreen {
    fn draw(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let Some(finding) = self.get_entry(context) else {
            let advice = "Later packets changed the verdict, or the filter leaves it out. Esc goes back.";
            paint::draw_notice(buffer, area, build_line("This finding is no longer listed", BOLD), advice);
            return;
        };
        let inner_area = paint::add_padding(paint::draw_panel(buffer, area, "", true));
        let (symbol, style) = theme::get_severity_marker(finding.severity);
        let title = Line::from(vec![
            build_span(format!(" {symbol} {} ", finding.format_label()), style),
            build_span(
                format!("{} · {} ", finding.confidence.get_name(), context.format_full_time(finding.first_time)),
                DIM,
            ),
        ]);
        paint::draw_line(buffer, paint::add_padding(area), &title);
        let heading = format_heading(finding, inner_area.width);
        paint::draw_lines(buffer, inner_area, &heading);

        let body_area = paint::skip_rows(inner_area, heading.len() + 1);
        let evidence_height = finding.evidence.len().min(usize::from(body_area.height / 2));
        let evidence_area = Rect { height: evidence_height as u16, ..body_area };
        draw_evidence(buffer, evidence_area, finding, &mut self.evidence_cursor, !self.is_details_focused, context);
        self.draw_details(buffer, paint::skip_rows(body_area, evidence_height + 1), finding, context);
    }

    fn handle_action(&mut self, action: Action, _: &ScreenContext<'_>) -> Option<Page> {
        if action.get_mouse_position().is_some() {
            self.is_details_focused = self.details_cursor.contains_pointer(action);
        } else if action == Action::NextPane {
            self.is_details_focused = !self.is_details_focused;
        }
        if self.is_details_focused {
            self.details_cursor.handle_action(action);
            return None;
        }
        (self.evidence_cursor.handle_action(action) == Action::Open).then_some(Page::Frames)
    }

    fn get_selection(&self, context: &ScreenContext<'_>) -> Selection {
        let Some(finding) = self.get_entry(context) else { return Selection::default() };
        select_evidence(finding, self.evidence_cursor.index, context)
    }

    fn seek_selection(&mut self, selection: &Selection, context: &ScreenContext<'_>) -> Result<(), SeekError> {
        *self = Self { finding_id: selection.finding_id.unwrap_or_default(), ..Self::default() };
        let finding = self.get_entry(context).ok_or("this finding is no longer listed")?;
        self.evidence_cursor.jump_to(find_key_evidence(finding));
        Ok(())
    }

    fn get_key_hints(&self, _: &ScreenContext<'_>) -> Vec<KeyHint> {
        if self.is_details_focused {
            return vec![("↑↓", "scroll"), ("Tab", "evidence")];
        }
        vec![
            ("Enter", "frame"),
            ("t", "tags"),
            ("b", "heartbeats"),
            ("m", "message"),
            ("c", "channel"),
            ("Tab", "text"),
        ]
    }

    fn to_json(&self, context: &ScreenContext<'_>) -> Value {
        json!({ "finding": self.get_entry(context) })
    }
}
