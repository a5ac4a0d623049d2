//! The frames screen: a list of all frames, and for the selected one a field tree that is linked to a hex dump.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::Line;
use serde_json::{Value, json};

use super::dissection::Dissection;
use super::follow_cursor::FollowCursor;
use super::hex::HexGrid;
use super::screen::{KeyHint, Screen, SeekError, draw_empty_notice, select_pane};
use crate::history::{FrameRow, RowKind};
use crate::render::frames::FrameLine;
use crate::render::wall_clock::{format_date_time, format_time_of_day};
use crate::tui::context::{ScreenContext, Selection};
use crate::tui::keys::Action;
use crate::tui::page::Page;
use crate::tui::theme::{self, DIM, ERROR, PLAIN, WARNING};
use crate::tui::widgets::paint::{self, build_line};
use crate::tui::widgets::{Column, Cursor, Table};
use crate::wire::v10::Sections;

const MAX_MEASURED_COLUMN_WIDTH: usize = 28;
const MAX_DETAIL_HEIGHT: u16 = 20;
/// A list panel that is narrower than this abbreviates its columns.
const MIN_WIDE_PANEL_WIDTH: u16 = 100;
/// The distance of a page key in the hex dump, in rows.
const HEX_PAGE_ROWS: isize = 8;
/// The fields that a finding is most often about, in order of preference. A jump to a frame selects the first present.
const PREFERRED_FIELDS: [&str; 3] = ["delivery_tag", "reply_text", "method"];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Pane {
    #[default]
    List,
    Fields,
    Bytes,
}

#[derive(Clone, Default)]
pub struct FramesScreen {
    focused_pane: Pane,
    list: FollowCursor,
    field_cursor: Cursor,
    /// The offset of the selected byte in the hex dump.
    byte_offset: usize,
    hex_grid: HexGrid,
}

/// Returns whether `frame` has a 0-9-1 reply code that reports an error. Success is 200.
fn has_error_reply_code(frame: &FrameRow<'_>) -> bool {
    let reply_code = frame.decode(|decoded_frame| {
        decoded_frame.iter_fields().find(|field| field.name == b"reply_code")?.value.as_integer()
    });
    matches!(reply_code, Some(Some(300..600)))
}

/// Returns the styles of the name and of the summary.
fn get_row_styles(frame: &FrameRow<'_>) -> (Style, Style) {
    match frame.header.kind {
        RowKind::Malformed => (ERROR, ERROR),
        RowKind::TcpFin => (DIM, DIM),
        RowKind::TransportEvent => (WARNING, WARNING),
        RowKind::Header | RowKind::Body | RowKind::Heartbeat => (DIM, DIM),
        _ if has_error_reply_code(frame) => (ERROR.bold(), ERROR),
        _ => (theme::get_side_style(frame.header.sender), PLAIN),
    }
}

fn format_cells(frame: &FrameRow<'_>, context: &ScreenContext<'_>) -> Vec<Line<'static>> {
    let header = &frame.header;
    let (name_style, summary_style) = get_row_styles(frame);
    let time_offset = header.packet_ref.time.duration_since(context.view_model.start_time);
    // A transport event has no frame type, and belongs to no channel.
    let scope = match frame.frame_type {
        Some(_) => format!("{}/{}", header.connection_id, header.channel),
        None => header.connection_id.to_string(),
    };
    vec![
        build_line(context.state.input_names.locate_packet(header.packet_ref.packet_id), DIM),
        build_line(format_time_of_day(header.packet_ref.time), DIM),
        build_line(format!("+{:.6}", time_offset.as_secs_f64()), DIM),
        build_line(context.view_model.get_connection_name(header.connection_id), DIM),
        build_line(scope, PLAIN),
        build_line(format!("{} {}", theme::get_direction_arrow(header.sender), header.name), name_style),
        build_line(frame.format_summary(), summary_style),
    ]
}

/// Sizes the columns for the visible `rows`, which have the cells of [`format_cells`].
fn build_columns(rows: &[Vec<Line<'_>>], panel_width: u16) -> [Column; 7] {
    let measure_column = |index: usize| {
        let max_width = rows.iter().filter_map(|cells| cells.get(index)).map(Line::width).max().unwrap_or(0);
        max_width.min(MAX_MEASURED_COLUMN_WIDTH) as u16
    };
    let is_narrow = panel_width < MIN_WIDE_PANEL_WIDTH;
    let scope_title = if is_narrow { "c/ch" } else { "conn/ch" };
    [
        Column::new_right_aligned("packet", measure_column(0).max("packet".len() as u16)),
        Column::new("UTC", measure_column(1)).with_min_table_width(150),
        Column::new_right_aligned("time", measure_column(2)),
        Column::new("client", 18).with_min_table_width(130),
        Column::new_right_aligned(scope_title, measure_column(4).max(scope_title.len() as u16)),
        Column::new("→ client, ← broker", if is_narrow { 21 } else { 23 }),
        Column::new("fields", 10).with_grow_weight(1),
    ]
}

/// Serializes a frame as `frames --json` does, and any other row with its name and description.
fn serialize_frame(frame: &FrameRow<'_>, context: &ScreenContext<'_>) -> Value {
    let header = &frame.header;
    let time = header.packet_ref.time.to_string();
    let mut json_line = Vec::new();
    frame.decode(|decoded_frame| {
        FrameLine::new(decoded_frame, header.connection_id, &time, &context.state.input_names)
            .write_json(&mut json_line)
    });
    let mut entry = serde_json::from_slice(&json_line).unwrap_or_else(|_| {
        json!({
            "packet": header.packet_ref.packet_id.get_number(),
            "time": time,
            "connection": header.connection_id,
            "from": header.sender,
            "channel": header.channel,
            "type": frame.frame_type,
            "what": header.name,
            "detail": header.description,
        })
    });
    if !frame.sections.bytes.is_empty() {
        entry["sections"] = json!(crate::wire::Value::Map(Sections::iter_fields(frame.sections.bytes)));
    }
    entry
}

impl FramesScreen {
    fn dissect_selected(&self, width: u16, context: &ScreenContext<'_>) -> Dissection {
        self.list
            .get_selected(&context.get_frame_rows())
            .and_then(|frame_number| context.with_frame(frame_number, |frame| Dissection::new(frame, width)))
            .unwrap_or_default()
    }

    fn draw_list(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let rows = context.get_frame_rows();
        let row_count = rows.get_row_count();
        let is_focused = self.focused_pane == Pane::List;
        let inner_area = paint::draw_panel(buffer, area, "Frames", is_focused);
        self.list.synchronize_cursor(&rows, context);
        // The column widths depend on the visible rows, so those are formatted before the table is drawn.
        let visible_range = self.list.cursor.fit_viewport(paint::skip_rows(inner_area, 1), 1, row_count);
        let format_row = |frame_number| {
            let cells = context.with_frame(frame_number, |frame| format_cells(frame, context));
            cells.unwrap_or_else(|| vec![build_line("gone", DIM)])
        };
        let visible_rows: Vec<_> = rows.get_numbers(visible_range).into_iter().map(format_row).collect();
        let table = Table { columns: &build_columns(&visible_rows, area.width), row_count, is_focused };
        table.draw(buffer, inner_area, &mut self.list.cursor, |_| visible_rows);
        paint::draw_caption(buffer, area, self.list.format_caption(&rows, context));
    }

    /// Draws the field tree and the hex dump. The selection in the one that is not focused follows the other.
    fn draw_selected(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let hex_width = HexGrid::get_width(if area.width >= 120 { 16 } else { 8 }) + 2;
        let [tree_area, hex_area] =
            Layout::horizontal([Constraint::Fill(1), Constraint::Length(hex_width)]).areas(area);
        let is_hex_focused = self.focused_pane == Pane::Bytes;
        let selected_time = self.get_selection(context).time.map(|time| format!(" · {}", format_date_time(time)));
        let title = format!("Fields{}", selected_time.unwrap_or_default());
        let inner_area = paint::draw_panel(buffer, tree_area, title, self.focused_pane == Pane::Fields);
        let dissection = self.dissect_selected(inner_area.width.saturating_sub(2), context);
        self.byte_offset = self.byte_offset.min(dissection.bytes.len().saturating_sub(1));
        if is_hex_focused && let Some(node_index) = dissection.find_node_at(self.byte_offset) {
            self.field_cursor.index = node_index;
        }
        let table = Table {
            columns: &[Column::new("", 1).with_grow_weight(1)],
            row_count: dissection.nodes.len(),
            is_focused: self.focused_pane != Pane::List,
        };
        table.draw(buffer, inner_area, &mut self.field_cursor, |range| {
            dissection.nodes[range].iter().map(|node| vec![node.line.clone()]).collect()
        });
        if dissection.nodes.len() > inner_area.height.into() {
            paint::draw_caption(buffer, tree_area, self.field_cursor.format_position());
        }

        let field_range = dissection.nodes.get(self.field_cursor.index).map_or(0..0, |node| node.range.clone());
        if !is_hex_focused {
            self.byte_offset = field_range.start;
        }
        let inner_area = paint::draw_panel(buffer, hex_area, "Bytes", is_hex_focused);
        self.hex_grid.draw(buffer, inner_area, &dissection, field_range, is_hex_focused.then_some(self.byte_offset));
    }

    /// Moves the selected byte. The next draw clamps it to the length of the frame.
    fn move_byte_cursor(&mut self, action: Action) {
        let bytes_per_row = self.hex_grid.get_bytes_per_row() as isize;
        let move_by = |delta| self.byte_offset.saturating_add_signed(delta);
        self.byte_offset = match action {
            Action::Left => move_by(-1),
            Action::Right => move_by(1),
            Action::Up => move_by(-bytes_per_row),
            Action::Down => move_by(bytes_per_row),
            Action::PageUp => move_by(-HEX_PAGE_ROWS * bytes_per_row),
            Action::PageDown => move_by(HEX_PAGE_ROWS * bytes_per_row),
            Action::Scroll(_, row_delta) => move_by(row_delta * bytes_per_row),
            Action::First => 0,
            Action::Last => usize::MAX,
            Action::Click(position) => self.hex_grid.find_byte_at(position).unwrap_or(self.byte_offset),
            _ => self.byte_offset,
        };
    }
}

impl Screen for FramesScreen {
    fn draw(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let rows = context.get_frame_rows();
        if rows.get_row_count() == 0 {
            let inner_area = paint::draw_panel(buffer, area, "Frames", true);
            paint::draw_caption(buffer, area, self.list.format_caption(&rows, context));
            draw_empty_notice(buffer, inner_area, "frames", rows.matches.is_some(), "None could be decoded.");
            return;
        }
        // The details take slightly less than half of the screen.
        let detail_height = (area.height * 4 / 9).min(MAX_DETAIL_HEIGHT);
        let [list_area, detail_area] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(detail_height)]).areas(area);
        self.draw_list(buffer, list_area, context);
        self.draw_selected(buffer, detail_area, context);
    }

    fn handle_action(&mut self, mut action: Action, context: &ScreenContext<'_>) -> Option<Page> {
        let pointed_byte = action.get_mouse_position().and_then(|position| self.hex_grid.find_byte_at(position));
        let panes = [
            (Pane::List, self.list.cursor.contains_pointer(action)),
            (Pane::Fields, self.field_cursor.contains_pointer(action)),
            (Pane::Bytes, pointed_byte.is_some()),
        ];
        self.focused_pane =
            if action == Action::Follow { Pane::List } else { select_pane(self.focused_pane, action, &panes) };
        let rows = context.get_frame_rows();
        if self.focused_pane != Pane::List {
            self.list.stop_following(&rows);
        }
        match self.focused_pane {
            Pane::List => action = self.list.handle_action(action, &rows, context),
            Pane::Fields => {
                self.field_cursor.handle_action(action);
            }
            Pane::Bytes => self.move_byte_cursor(action),
        }
        if action != Action::Open {
            return None;
        }
        Some(if self.get_selection(context).message_id.is_some() { Page::Messages } else { Page::Connections })
    }

    fn get_selection(&self, context: &ScreenContext<'_>) -> Selection {
        let frame_number = self.list.get_selected(&context.get_frame_rows());
        frame_number.map(|frame_number| context.select_frame(frame_number)).unwrap_or_default()
    }

    fn seek_selection(&mut self, selection: &Selection, context: &ScreenContext<'_>) -> Result<(), SeekError> {
        *self = Self::default();
        let frame_number = selection.frame_number.ok_or("there is no frame to show for this")?;
        self.list.jump_to(&context.get_frame_rows(), frame_number);
        let nodes = self.dissect_selected(u16::MAX, context).nodes;
        let find_field = |name| nodes.iter().position(|node| node.name == name);
        self.field_cursor.index = PREFERRED_FIELDS.into_iter().find_map(find_field).unwrap_or(0);
        Ok(())
    }

    fn get_key_hints(&self, context: &ScreenContext<'_>) -> Vec<KeyHint> {
        let selection = self.get_selection(context);
        let open_target = match (selection.message_id, selection.channel) {
            (Some(_), _) => "message",
            (None, Some(_)) => "channel",
            (None, None) => "connection",
        };
        let hints = [
            Some(("Enter", open_target)),
            selection.tag.map(|_| ("t", "tag")),
            selection.message_id.map(|_| ("c", "channel")),
            Some(("Tab", "pane")),
            (!context.state.is_finished).then_some(("f", "follow")),
            Some(("b", "heartbeats")),
        ];
        hints.into_iter().flatten().collect()
    }

    fn to_json(&self, context: &ScreenContext<'_>) -> Value {
        let rows = context.get_frame_rows();
        let frame_numbers = self.list.list_rows_to_save(&rows).into_iter();
        let frames =
            frame_numbers.filter_map(|number| context.with_frame(number, |frame| serialize_frame(frame, context)));
        json!({ "rows": rows.get_row_count(), "frames": frames.collect::<Value>() })
    }
}
