//! The messages screen: a list of all messages, and the trace, body and properties of the selected one.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::Line;
use serde_json::{Map, Value, json};

use super::dissection::format_body;
use super::follow_cursor::FollowCursor;
use super::screen::{KeyHint, Screen, SeekError, draw_empty_notice, format_count_cell, select_pane};
use super::trace::draw_trace;
use crate::base::Side;
use crate::base::text::{HumanBytes, HumanDuration, SanitizedText, join_items};
use crate::history::{MessageRow, TagKind};
use crate::model::MessageTrace;
use crate::model::trace::{Fate, MethodKind, Step, StepKind};
use crate::render::messages::{MessageLine, describe_step, format_route};
use crate::render::wall_clock::format_date_time;
use crate::tui::context::{FrameQuery, ScreenContext, Selection};
use crate::tui::keys::Action;
use crate::tui::page::Page;
use crate::tui::theme::{ACCENT, BOLD, DIM, PLAIN, SUCCESS, WARNING};
use crate::tui::widgets::paint::{self, build_line, build_span};
use crate::tui::widgets::{Column, Cursor, Table};

/// The columns, in the order of [`format_cells`].
const COLUMNS: [Column; 10] = [
    Column::new_right_aligned("#", 7),
    Column::new_right_aligned("time", 9),
    Column::new("fate", 15),
    Column::new("to", 12).with_grow_weight(2),
    Column::new("id", 12).with_grow_weight(1).with_min_table_width(110),
    Column::new_right_aligned("size", 8),
    Column::new_right_aligned("deliveries", 10).with_min_table_width(95),
    Column::new_right_aligned("wait", 8),
    Column::new_right_aligned("to ack", 8),
    Column::new(" steps", 30).with_grow_weight(2).with_min_table_width(160),
];
const MAX_LISTED_STEPS: usize = 12;
const MAX_LISTED_PROPERTIES: usize = 1000;
/// From this width on, the trace and the content are side by side instead of stacked.
const MIN_SIDE_BY_SIDE_WIDTH: u16 = 140;
/// The two border rows and the header row of a panel.
const PANEL_OVERHEAD_HEIGHT: usize = 3;
/// The trace panel has rows for at least this many steps.
const MIN_TRACE_ROWS: usize = 4;
/// Below this height, the list takes at most a third of the screen. Otherwise it takes slightly less than half.
const MIN_TALL_HEIGHT: u16 = 30;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Pane {
    #[default]
    List,
    Trace,
    Content,
}

#[derive(Clone, Default)]
pub struct MessagesScreen {
    focused_pane: Pane,
    list: FollowCursor,
    step_cursor: Cursor,
    content_cursor: Cursor,
}

/// Calls `visit` with the message `message_id`, unless the history has evicted it.
fn with_message<R>(
    message_id: u64,
    context: &ScreenContext<'_>,
    visit: impl FnOnce(&MessageRow<'_>) -> R,
) -> Option<R> {
    let messages = &context.get_history().messages;
    messages.with_message(context.get_model(), message_id, visit)
}

fn format_cells(message: &MessageRow<'_>, context: &ScreenContext<'_>) -> Vec<Line<'static>> {
    let trace = &message.trace;
    let (symbol, style) = match message.fate {
        Fate::Acked | Fate::Delivered => ("✓", SUCCESS),
        Fate::Open => ("▶", ACCENT),
        _ => ("✗", WARNING),
    };
    let format_max_elapsed = |matches_kind: fn(StepKind) -> bool| {
        trace.get_max_elapsed(matches_kind).map(|elapsed| build_line(HumanDuration(elapsed), PLAIN)).unwrap_or_default()
    };
    let id_property = message.iter_properties().find(|property| !property.is_header && property.name == b"message_id");
    let step_names = trace.steps.iter().take(MAX_LISTED_STEPS).map(|step| step.kind.get_name());
    vec![
        build_line(trace.sequential_id, DIM),
        build_line(context.format_time_offset(trace.get_first_packet().time), DIM),
        build_line(format!("{symbol} {}", message.fate.get_name()), style),
        build_line(format_route(message.exchange, message.routing_key), BOLD),
        id_property.map(|property| build_line(SanitizedText(&property.value), DIM)).unwrap_or_default(),
        build_line(HumanBytes(trace.message.metadata.size_bytes), PLAIN),
        format_count_cell(trace.delivery_count, if trace.delivery_count > 1 { WARNING } else { PLAIN }),
        format_max_elapsed(StepKind::is_delivery),
        format_max_elapsed(|kind| matches!(kind, StepKind::Acked | StepKind::Requeued | StepKind::Rejected)),
        build_line(format!(" {}", join_items(step_names, " › ")), DIM),
    ]
}

/// Selects the frame of `step`, which belongs to the message `message_id`.
fn select_step(step: &Step, message_id: u64, context: &ScreenContext<'_>) -> Selection {
    use StepKind::*;
    let channel = Some(step.channel_ref.channel);
    let is_v091_publish = step.method_kind != MethodKind::V10 && matches!(step.kind, Published | Republished | Replied);
    let frame_selection = context.find_frame(FrameQuery {
        sender: Some(if step.kind.is_sent_by_client() { Side::Client } else { Side::Broker }),
        channel,
        // The step refers to the last content frame, and not to `basic.publish`, since only that is linked to the
        // message.
        name: step.get_method_name().filter(|_| !is_v091_publish),
        message_id: Some(message_id),
        tag: step.get_tag(),
        ..FrameQuery::from_packet(step.packet_ref, step.channel_ref.connection_id)
    });
    let tag_kind = match step.kind {
        Published | Republished | Confirmed | Nacked => TagKind::Confirm,
        _ => TagKind::Delivery,
    };
    Selection {
        channel,
        message_id: Some(message_id),
        tag: step.get_tag().map(|tag| (tag_kind, tag)),
        ..frame_selection
    }
}

fn serialize_message(message: &MessageRow<'_>, context: &ScreenContext<'_>) -> Value {
    let collect_properties = |is_header| -> Map<_, _> {
        message
            .iter_properties()
            .filter(|property| property.is_header == is_header)
            .map(|property| (SanitizedText(property.name).to_string(), json!(SanitizedText(&property.value))))
            .collect()
    };
    let mut entry = json!(MessageLine::new(context.get_model(), &message.trace, &context.state.input_names, false));
    entry["exchange"] = json!(SanitizedText(message.exchange));
    entry["routing_key"] = json!(SanitizedText(message.routing_key));
    entry["fate"] = json!(message.fate);
    entry["properties"] = collect_properties(false).into();
    entry["properties"]["headers"] = collect_properties(true).into();
    entry
}

impl MessagesScreen {
    fn draw_list(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let rows = context.get_message_rows();
        let is_focused = self.focused_pane == Pane::List;
        let inner_area = paint::draw_panel(buffer, area, "Messages", is_focused);
        self.list.synchronize_cursor(&rows, context);
        let format_row = |message_id| {
            with_message(message_id, context, |message| format_cells(message, context))
                .unwrap_or_else(|| vec![build_line(message_id, DIM), Line::default(), build_line("not kept", DIM)])
        };
        let table = Table { columns: &COLUMNS, row_count: rows.get_row_count(), is_focused };
        table.draw(buffer, inner_area, &mut self.list.cursor, |range| {
            rows.get_numbers(range).into_iter().map(format_row).collect()
        });
        paint::draw_caption(buffer, area, self.list.format_caption(&rows, context));
    }

    fn draw_selected(
        &mut self,
        buffer: &mut Buffer,
        area: Rect,
        message: &MessageRow<'_>,
        context: &ScreenContext<'_>,
    ) {
        let layout = if area.width >= MIN_SIDE_BY_SIDE_WIDTH {
            Layout::horizontal([Constraint::Fill(3), Constraint::Fill(2)])
        } else {
            let trace_height = (message.trace.steps.len().max(MIN_TRACE_ROWS) + PANEL_OVERHEAD_HEIGHT) as u16;
            let max_trace_height = area.height * 3 / 5;
            Layout::vertical([Constraint::Length(trace_height.min(max_trace_height)), Constraint::Fill(1)])
        };
        let [trace_area, content_area] = layout.areas(area);
        self.draw_trace_panel(buffer, trace_area, &message.trace, context);
        self.draw_content_panel(buffer, content_area, message);
    }

    fn draw_trace_panel(&mut self, buffer: &mut Buffer, area: Rect, trace: &MessageTrace, context: &ScreenContext<'_>) {
        let mut title = format!("Trace of #{}", trace.sequential_id);
        if let Some(request_id) = trace.request {
            title += &format!(", a reply to #{request_id}");
        }
        if trace.is_ambiguous {
            title += ", ambiguous among identical messages";
        }
        title += &format!(" · {}", format_date_time(trace.get_first_packet().time));
        let is_focused = self.focused_pane == Pane::Trace;
        let inner_area = paint::draw_panel(buffer, area, title, is_focused);
        draw_trace(buffer, inner_area, trace, &mut self.step_cursor, is_focused, context);
        let mut caption = Line::default();
        // A narrow diagram abbreviates its labels, so the caption has the full description of the selected step.
        if is_focused && let Some(step) = trace.steps.get(self.step_cursor.index) {
            let description = describe_step(context.get_model(), step);
            let text = format!("{description} ({}/{})  ", step.channel_ref.connection_id, step.channel_ref.channel);
            caption.push_span(build_span(text, PLAIN));
        }
        caption.extend(self.step_cursor.format_position());
        paint::draw_caption(buffer, area, caption);
    }

    fn draw_content_panel(&mut self, buffer: &mut Buffer, area: Rect, message: &MessageRow<'_>) {
        let (format_name, mut lines) =
            format_body(&message.body, area.width.saturating_sub(paint::PANEL_OVERHEAD_WIDTH));
        for property in message.iter_properties().take(MAX_LISTED_PROPERTIES) {
            let label = format!("{}{} ", if property.is_header { "header." } else { "" }, SanitizedText(property.name));
            lines.push(Line::from(vec![
                build_span(format!("{label:<17}"), DIM),
                build_span(SanitizedText(&property.value), PLAIN),
            ]));
        }
        let title =
            format!("Body ({format_name}, {}) and properties", HumanBytes(message.trace.message.metadata.size_bytes));
        let inner_area = paint::draw_panel(buffer, area, title, self.focused_pane == Pane::Content);
        self.content_cursor.draw_scrolled(buffer, paint::add_padding(inner_area), &lines);
    }

    /// Returns the step under the cursor. While the list has the focus it prefers the first delivery, whose tag and
    /// channel are those of the consumer.
    fn get_selected_step<'a>(&self, trace: &'a MessageTrace) -> Option<&'a Step> {
        let first_delivery = trace.steps.iter().find(|step| step.kind.is_delivery());
        first_delivery.filter(|_| self.focused_pane == Pane::List).or(trace.steps.get(self.step_cursor.index))
    }
}

impl Screen for MessagesScreen {
    fn draw(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let rows = context.get_message_rows();
        if rows.get_row_count() == 0 {
            let inner_area = paint::draw_panel(buffer, area, "Messages", true);
            paint::draw_caption(buffer, area, self.list.format_caption(&rows, context));
            let reason = "Nothing has been published or delivered.";
            draw_empty_notice(buffer, inner_area, "messages", rows.matches.is_some(), reason);
            return;
        }
        let max_list_height = if area.height < MIN_TALL_HEIGHT { area.height / 3 } else { area.height * 4 / 9 };
        let list_height = (rows.get_row_count() + PANEL_OVERHEAD_HEIGHT).min(max_list_height.into()) as u16;
        let [list_area, detail_area] =
            Layout::vertical([Constraint::Length(list_height), Constraint::Fill(1)]).areas(area);
        self.draw_list(buffer, list_area, context);
        if let Some(message_id) = self.list.get_selected(&rows) {
            with_message(message_id, context, |message| self.draw_selected(buffer, detail_area, message, context));
        }
    }

    fn handle_action(&mut self, action: Action, context: &ScreenContext<'_>) -> Option<Page> {
        let panes = [
            (Pane::List, self.list.cursor.contains_pointer(action)),
            (Pane::Trace, self.step_cursor.contains_pointer(action)),
            (Pane::Content, self.content_cursor.contains_pointer(action)),
        ];
        self.focused_pane =
            if action == Action::Follow { Pane::List } else { select_pane(self.focused_pane, action, &panes) };
        let rows = context.get_message_rows();
        if self.focused_pane != Pane::List {
            self.list.stop_following(&rows);
        }
        match self.focused_pane {
            Pane::List => {
                self.step_cursor.index = 0;
                self.content_cursor.index = 0;
                // Navigating to this same page seeks the selection, which moves the focus to the trace.
                (self.list.handle_action(action, &rows, context) == Action::Open).then_some(Page::Messages)
            }
            Pane::Trace => (self.step_cursor.handle_action(action) == Action::Open).then_some(Page::Frames),
            Pane::Content => {
                self.content_cursor.handle_action(action);
                None
            }
        }
    }

    fn get_selection(&self, context: &ScreenContext<'_>) -> Selection {
        let Some(message_id) = self.list.get_selected(&context.get_message_rows()) else { return Selection::default() };
        let selection = with_message(message_id, context, |message| {
            self.get_selected_step(&message.trace).map(|step| select_step(step, message_id, context))
        });
        selection.flatten().unwrap_or_default()
    }

    fn seek_selection(&mut self, selection: &Selection, context: &ScreenContext<'_>) -> Result<(), SeekError> {
        let message_id = selection.message_id.ok_or("this is about no message")?;
        let step_index = with_message(message_id, context, |message| {
            message.trace.steps.iter().rposition(|step| Some(step.packet_ref.time) <= selection.time).unwrap_or(0)
        });
        self.focused_pane = Pane::Trace;
        self.content_cursor.index = 0;
        self.step_cursor.jump_to(step_index.ok_or("its message is no longer kept")?);
        self.list.jump_to(&context.get_message_rows(), message_id);
        Ok(())
    }

    fn get_key_hints(&self, _: &ScreenContext<'_>) -> Vec<KeyHint> {
        let pane_hint = match self.focused_pane {
            Pane::List => ("Enter", "trace"),
            Pane::Trace => ("Enter", "frame"),
            Pane::Content => ("↑↓", "scroll"),
        };
        vec![pane_hint, ("Tab", "pane"), ("t", "tag"), ("c", "channel"), ("f", "follow")]
    }

    fn to_json(&self, context: &ScreenContext<'_>) -> Value {
        let rows = context.get_message_rows();
        let message_ids = self.list.list_rows_to_save(&rows).into_iter();
        let messages = message_ids
            .filter_map(|message_id| with_message(message_id, context, |message| serialize_message(message, context)));
        json!({ "rows": rows.get_row_count(), "messages": messages.collect::<Value>() })
    }
}
