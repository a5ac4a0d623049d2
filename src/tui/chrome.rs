//! The parts of the UI that surround every screen: the tab bar, the status line and the key hints.

use std::ops::Range;
use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};

use super::analysis_state::InputKind;
use super::context::ScreenContext;
use super::page::Page;
use super::theme::{self, ACCENT, BOLD, DIM, PLAIN, SELECTED, SUCCESS, WARNING};
use super::widgets::paint::{self, build_line, build_span};
use crate::base::text::{HumanDuration, SanitizedText, format_count};
use crate::render::format::NO_AMQP_ADVICE;
use crate::report::count_by_severity;

/// Below this terminal width, tab names are cut to [`SHORT_TAB_NAME_LENGTH`] characters.
const FULL_TAB_NAMES_MIN_WIDTH: u16 = 76;
const SHORT_TAB_NAME_LENGTH: usize = 3;
/// From this terminal width on, the tab bar also shows the program's name and the number of findings.
const WIDE_LAYOUT_MIN_WIDTH: u16 = 110;
/// The column of the first tab in the wide layout, to the right of the program's name.
const WIDE_LAYOUT_FIRST_TAB_COLUMN: u16 = 12;
/// From this terminal width on, each number of findings is followed by the name of its severity.
const SEVERITY_NAMES_MIN_WIDTH: u16 = 140;
const PROGRESS_GAUGE_WIDTH: usize = 16;

/// One entry of the tab bar.
pub struct Tab {
    pub page: Page,
    /// The columns that the two labels occupy.
    pub columns: Range<u16>,
    key_label: String,
    name_label: String,
}

/// Lays out the tabs for a terminal that is `width` columns wide.
pub fn iter_tabs(width: u16) -> impl Iterator<Item = Tab> {
    let is_wide = width >= WIDE_LAYOUT_MIN_WIDTH;
    // A wide tab is padded on both sides, and a narrow tab is preceded by one blank column.
    let padding = if is_wide { " " } else { "" };
    let margin = if is_wide { 0 } else { 1 };
    let mut next_column = if is_wide { WIDE_LAYOUT_FIRST_TAB_COLUMN } else { 0 };
    Page::TABS.into_iter().zip(1..).map(move |(page, key)| {
        let name = page.get_name();
        let name = if width >= FULL_TAB_NAMES_MIN_WIDTH { name } else { &name[..SHORT_TAB_NAME_LENGTH] };
        let key_label = format!("{padding}{key}");
        let name_label = format!(" {name}{padding}");
        let start_column = next_column + margin;
        next_column = start_column + (key_label.len() + name_label.len()) as u16;
        Tab { page, columns: start_column..next_column, key_label, name_label }
    })
}

/// Draws the tab bar on `row`, with the tab of `current_page` highlighted.
pub fn draw_tabs(buffer: &mut Buffer, row: Rect, current_page: Page, context: &ScreenContext<'_>) {
    let highlighted_page = if current_page == Page::Finding { Page::Overview } else { current_page };
    for tab in iter_tabs(row.width) {
        let is_highlighted = tab.page == highlighted_page;
        let get_style = |normal_style| if is_highlighted { SELECTED.bold() } else { normal_style };
        let spans = vec![build_span(tab.key_label, get_style(ACCENT)), build_span(tab.name_label, get_style(PLAIN))];
        paint::draw_line(buffer, paint::skip_columns(row, tab.columns.start.into()), &spans.into());
    }
    if row.width >= WIDE_LAYOUT_MIN_WIDTH {
        let finding_counts = count_by_severity(&context.view_model.findings).map(|(severity, count)| {
            let (symbol, style) = theme::get_severity_marker(severity);
            let shows_name = row.width >= SEVERITY_NAMES_MIN_WIDTH;
            let label = if shows_name { format_count(count, severity.get_name()) } else { count.to_string() };
            build_span(format!(" {symbol} {label} "), style)
        });
        paint::draw_line(buffer, row, &build_line(" amqpscope", BOLD));
        paint::draw_right_aligned(buffer, row, &finding_counts.collect());
    }
}

/// Draws the status line for `page` on `row`: the state of the input, any warning, the filter and the capture's size.
pub fn draw_status(buffer: &mut Buffer, row: Rect, page: Page, is_paused: bool, context: &ScreenContext<'_>) {
    let capture = &context.view_model.capture;
    let source_label = match &capture.sources[..] {
        [source] => source.clone(),
        sources => format_count(sources.len(), "file"),
    };
    let history_extent = format_history_extent(context).unwrap_or_default();
    let mut line = build_line(" ", PLAIN);
    line.extend(format_source_state(is_paused, context));
    line.extend(format_warning(context));
    line.extend(format_filter(page, context));
    line.push_span(build_span(source_label, PLAIN));
    line.push_span(build_span(format!(" · {}{history_extent}", format_count(capture.packets, "packet")), DIM));
    paint::draw_line(buffer, row, &line);
}

fn format_source_state(is_paused: bool, context: &ScreenContext<'_>) -> Line<'static> {
    let state = context.state;
    match state.input_kind {
        InputKind::Files(total_bytes) if !state.is_finished => {
            let bytes_read = state.analysis.get_progress().bytes_read;
            // The label stays below 100% until the analysis has finished.
            let percent = (u128::from(bytes_read) * 100 / u128::from(total_bytes).max(1)).min(99);
            let label = build_span(format!(" {percent}% {}", if is_paused { "‖ paused " } else { "" }), ACCENT);
            paint::build_gauge(bytes_read, total_bytes, PROGRESS_GAUGE_WIDTH, ACCENT)
                .into_iter()
                .chain([label])
                .collect()
        }
        _ if is_paused => build_line("‖ paused ", WARNING.bold()),
        InputKind::Files(_) => Line::default(),
        _ if state.is_finished => build_line("○ ended ", DIM),
        InputKind::Pipe => build_line("● reading ", SUCCESS.bold()),
        InputKind::Live(_) => build_line("● live ", SUCCESS.bold()),
    }
}

fn format_warning(context: &ScreenContext<'_>) -> Option<Span<'static>> {
    let warning = context.state.warning.clone().or_else(|| {
        let error = context.get_history().get_write_error()?;
        Some(format!("history was lost: {error}; set TMPDIR to a larger disk"))
    })?;
    Some(build_span(format!("▲ {warning}  "), WARNING.bold()))
}

/// Returns the text of the filter, if there is one, with a note if it does not apply to `page`.
fn format_filter(page: Page, context: &ScreenContext<'_>) -> Option<Span<'static>> {
    let query = context.query;
    if query.text.is_empty() {
        return None;
    }
    let text = SanitizedText(query.text.as_bytes());
    let applies_to_page = match page {
        Page::Frames => query.frames.is_some(),
        Page::Messages => query.messages.is_some(),
        _ => query.findings.is_some(),
    };
    Some(if applies_to_page {
        build_span(format!("/ {text}  "), ACCENT.bold())
    } else {
        build_span(format!("/ {text} (not for this screen)  "), DIM)
    })
}

/// Describes how far back the history reaches. Returns `None` for files whose history is complete.
fn format_history_extent(context: &ScreenContext<'_>) -> Option<String> {
    let (qualifier, start_time) = match context.get_history().frames.get_log().get_retention_start() {
        Some(retention_start) => ("the last", retention_start),
        None if context.state.input_kind.is_files() => return None,
        None => ("all", context.view_model.start_time),
    };
    let seconds = context.view_model.current_time.duration_since(start_time).as_secs().max(1);
    Some(format!(" · history: {qualifier} {}", HumanDuration(Duration::from_secs(seconds))))
}

/// Draws the hints for help and for quitting on the right of `row`, and those of `hints` that fit on the left. Each
/// hint is a key and its description.
pub fn draw_hints(buffer: &mut Buffer, row: Rect, hints: &[(&str, &str)]) {
    let build_spans = |&(key, description): &(&str, &str)| {
        [build_span(format!(" {key}"), ACCENT.bold()), build_span(format!(" {description} "), DIM)]
    };
    let right_line: Line = [("?", "help"), ("q", "quit")].iter().flat_map(build_spans).collect();
    let mut left_line = Line::default();
    for spans in hints.iter().map(build_spans) {
        let hint_width: usize = spans.iter().map(Span::width).sum();
        if left_line.width() + hint_width + right_line.width() <= row.width.into() {
            left_line.extend(spans);
        }
    }
    paint::draw_line(buffer, row, &left_line);
    paint::draw_right_aligned(buffer, row, &right_line);
}

/// Draws the notice that replaces every screen until the first AMQP connection or finding appears.
pub fn draw_waiting_screen(buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
    let capture = &context.view_model.capture;
    let other_traffic = capture.other_traffic.as_deref().unwrap_or_default();
    let (headline, advice) = match &context.state.input_kind {
        _ if context.state.is_finished => {
            ("There is no AMQP in this capture".into(), format!("It holds {other_traffic}. {NO_AMQP_ADVICE}"))
        }
        InputKind::Live(description) => (
            format!("Listening for {description}"),
            format!("So far it has seen {other_traffic}. An idle connection shows with its next heartbeat."),
        ),
        _ => (
            format!("Looking for AMQP in {}", capture.sources.join(", ")),
            format!("So far it has seen {other_traffic}."),
        ),
    };
    let content_area = paint::draw_panel(buffer, area, "amqpscope", true);
    paint::draw_notice(buffer, content_area, build_line(headline, BOLD), &advice);
}
