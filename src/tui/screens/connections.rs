//! The connections screen: a sortable tree of connections and their channels.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::Line;
use serde_json::{Value, json};

use super::connection_tree::{COLUMNS, RowKey, TreeRow};
use super::screen::{KeyHint, Screen, SeekError, draw_empty_notice, find_selected_connection};
use crate::base::text::format_count;
use crate::tui::connection_list::get_channel_key;
use crate::tui::context::{FrameQuery, ScreenContext, Selection};
use crate::tui::keys::Action;
use crate::tui::page::Page;
use crate::tui::theme::DIM;
use crate::tui::widgets::paint::{self, build_span};
use crate::tui::widgets::{Cursor, Table};

#[derive(Clone, Copy, Default, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum SortKey {
    #[default]
    Start,
    Name,
    Messages,
    Unacked,
    Errors,
}

impl SortKey {
    fn get_next(self) -> Self {
        match self {
            Self::Start => Self::Name,
            Self::Name => Self::Messages,
            Self::Messages => Self::Unacked,
            Self::Unacked => Self::Errors,
            Self::Errors => Self::Start,
        }
    }
}

#[derive(Clone, Default)]
pub struct ConnectionsScreen {
    cursor: Cursor,
    /// The row that the user selected. Without one, the cursor keeps its index.
    selected_key: Option<RowKey>,
    sort_key: SortKey,
    is_reversed: bool,
    /// The ids of the connections whose channel rows are hidden.
    collapsed_connections: BTreeSet<u64>,
}

fn count_error_closes(row: TreeRow<'_>) -> usize {
    let channel_closes = row.get_channels().iter().filter_map(|channel| channel.end.as_ref());
    channel_closes.chain(row.get_close()).filter(|close| close.is_error).count()
}

impl ConnectionsScreen {
    /// Sorts sibling rows, which must be in the order of their start. Counts are sorted in descending order.
    fn sort_rows(&self, rows: &mut [TreeRow<'_>]) {
        match self.sort_key {
            SortKey::Start => {}
            SortKey::Name => {
                rows.sort_by_key(|row| (&row.connection.client, row.channel.map(|channel| channel.number)))
            }
            SortKey::Messages => rows.sort_by_cached_key(|row| Reverse(row.get_totals().get_message_count())),
            SortKey::Unacked => rows.sort_by_cached_key(|row| Reverse(row.count_unacked())),
            SortKey::Errors => rows.sort_by_cached_key(|&row| Reverse(count_error_closes(row))),
        }
        if self.is_reversed {
            rows.reverse();
        }
    }

    /// Flattens the tree into its visible rows.
    fn list_rows<'a>(&self, context: &ScreenContext<'a>) -> Vec<TreeRow<'a>> {
        let connections = context.view_model.connections.iter();
        let mut parents: Vec<_> =
            connections.map(|connection| TreeRow { connection, channel: None, is_last_child: false }).collect();
        self.sort_rows(&mut parents);
        let mut rows = Vec::new();
        for parent in parents {
            rows.push(parent);
            if self.collapsed_connections.contains(&parent.connection.id) {
                continue;
            }
            let first_child_index = rows.len();
            rows.extend(parent.get_channels().iter().map(|channel| TreeRow { channel: Some(channel), ..parent }));
            let children = &mut rows[first_child_index..];
            self.sort_rows(children);
            if let Some(last_child) = children.last_mut() {
                last_child.is_last_child = true;
            }
        }
        rows
    }

    fn set_order(&mut self, sort_key: SortKey, is_reversed: bool) {
        self.sort_key = sort_key;
        self.is_reversed = is_reversed;
        self.selected_key = None;
        self.cursor.jump_to(0);
    }

    fn format_caption(&self, context: &ScreenContext<'_>) -> Line<'static> {
        let mut caption = Line::default();
        let evicted_count: u64 =
            context.view_model.aggregated_connections.iter().map(|client| client.connections).sum();
        if evicted_count > 0 {
            let text = format!("{} no longer listed  ", format_count(evicted_count, "older connection"));
            caption.push_span(build_span(text, DIM));
        }
        caption.extend(self.cursor.format_position());
        caption
    }
}

fn draw_details(buffer: &mut Buffer, area: Rect, row: TreeRow<'_>, context: &ScreenContext<'_>) {
    let mut title = context.view_model.get_connection_name(row.connection.id);
    if let Some(channel) = row.channel {
        title += &format!(", channel {}", channel.number);
    }
    let inner_area = paint::add_padding(paint::draw_panel(buffer, area, title, false));
    paint::draw_lines(buffer, inner_area, &row.format_details(inner_area.width, context));
}

impl Screen for ConnectionsScreen {
    fn draw(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let rows = self.list_rows(context);
        let title = format!("Connections, by {}{}", self.sort_key, if self.is_reversed { ", reversed" } else { "" });
        if rows.is_empty() {
            let inner_area = paint::draw_panel(buffer, area, title, true);
            draw_empty_notice(buffer, inner_area, "connections", context.query.findings.is_some(), "");
            return;
        }
        // The details wrap in a narrow terminal.
        let detail_height = if area.width < 120 { 8 } else { 6 };
        let [list_area, detail_area] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(detail_height)]).areas(area);
        let inner_area = paint::draw_panel(buffer, list_area, title, true);
        if let Some(key) = self.selected_key
            && let Some(index) = rows.iter().position(|row| row.get_key() == key)
        {
            self.cursor.move_to(index);
        }
        let format_row =
            |row: &TreeRow<'_>| row.format_cells(self.collapsed_connections.contains(&row.connection.id), context);
        let table = Table { columns: &COLUMNS, row_count: rows.len(), is_focused: true };
        table.draw(buffer, inner_area, &mut self.cursor, |range| rows[range].iter().map(format_row).collect());
        paint::draw_caption(buffer, list_area, self.format_caption(context));
        draw_details(buffer, detail_area, rows[self.cursor.index], context);
    }

    fn handle_action(&mut self, action: Action, context: &ScreenContext<'_>) -> Option<Page> {
        let action = self.cursor.handle_action(action);
        let key = self.list_rows(context).get(self.cursor.index)?.get_key();
        self.selected_key = Some(key);
        match action {
            Action::Sort => self.set_order(self.sort_key.get_next(), false),
            Action::ReverseSort => self.set_order(self.sort_key, !self.is_reversed),
            Action::Left => {
                self.collapsed_connections.insert(key.connection_id);
                self.selected_key = Some(RowKey { channel_key: None, ..key });
            }
            Action::Right => {
                self.collapsed_connections.remove(&key.connection_id);
            }
            Action::Open => return Some(Page::Frames),
            _ => {}
        }
        None
    }

    /// Selects the frame that closed the connection or channel, or its first frame if there is none.
    fn get_selection(&self, context: &ScreenContext<'_>) -> Selection {
        let Some(&row) = self.list_rows(context).get(self.cursor.index) else { return Selection::default() };
        let connection_id = Some(row.connection.id);
        let channel = row.channel.map(|channel| channel.number);
        let mut query = FrameQuery { time: row.get_open_time(), connection_id, channel, ..FrameQuery::default() };
        if let Some(close) = row.get_close() {
            query = FrameQuery { time: close.time, packet: Some(close.packet), name: Some(close.method_name), ..query };
        } else if channel.is_none() {
            // A connection opens with its SYN, which is not a frame.
            query.time = context.get_first_activity_time(row.connection.id).unwrap_or(query.time);
        }
        Selection {
            time: row.channel.map(|channel| channel.first_time),
            connection_id,
            channel,
            frame_number: context.find_frame(query).frame_number,
            ..Selection::default()
        }
    }

    fn seek_selection(&mut self, selection: &Selection, context: &ScreenContext<'_>) -> Result<(), SeekError> {
        let connection = find_selected_connection(selection, context)?;
        // Channel numbers are reused, so this finds the last channel that had the number at the selected time.
        let channel = connection.channels.iter().rfind(|channel| {
            Some(channel.number) == selection.channel && selection.time.is_none_or(|time| channel.first_time <= time)
        });
        self.selected_key = Some(RowKey { connection_id: connection.id, channel_key: channel.map(get_channel_key) });
        self.collapsed_connections.remove(&connection.id);
        self.cursor.jump_to(0);
        Ok(())
    }

    fn get_key_hints(&self, _: &ScreenContext<'_>) -> Vec<KeyHint> {
        vec![("Enter", "frame"), ("t", "tags"), ("b", "heartbeats"), ("s", "sort"), ("←→", "fold"), ("S", "reverse")]
    }

    fn to_json(&self, context: &ScreenContext<'_>) -> Value {
        let rows = self.list_rows(context);
        let connections: Vec<_> =
            rows.iter().filter(|row| row.channel.is_none()).map(|row| &**row.connection).collect();
        json!({ "connections": connections, "folded": context.view_model.aggregated_connections })
    }
}
