//! The tags screen: the delivery tags or confirm numbers of one channel, one row each, on a time axis.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::Line;
use serde_json::{Value, json};

use super::screen::{KeyHint, MAX_SAVED_ROWS, Screen, SeekError, draw_empty_notice};
use super::tag_chart::{LEGEND, SpanEvent, SpanRow, is_same_settlement, list_span_events};
use crate::base::Timestamp;
use crate::base::text::{HumanCount, format_count};
use crate::history::{ChannelTags, TagKind, TagSpan};
use crate::tui::connection_list::ChannelTagsKey;
use crate::tui::context::{FrameQuery, ScreenContext, Selection};
use crate::tui::keys::Action;
use crate::tui::page::Page;
use crate::tui::theme::{BOLD, DIM, ERROR, PLAIN, WARNING};
use crate::tui::widgets::chart::TimeAxis;
use crate::tui::widgets::paint::{self, build_line, build_span};
use crate::tui::widgets::{Column, Cursor, Table};

/// From this screen width on, the channels are listed in a sidebar.
const MIN_SIDEBAR_SCREEN_WIDTH: u16 = 130;
/// The sidebar takes a quarter of the screen's width, within these limits.
const MIN_SIDEBAR_WIDTH: u16 = 38;
const MAX_SIDEBAR_WIDTH: u16 = 46;
/// From this panel width on, descriptions are wider and events show their time.
const MIN_WIDE_PANEL_WIDTH: u16 = 110;
const CHANNEL_COLUMNS: [Column; 4] =
    [Column::new("", 1), Column::new("", 8).with_grow_weight(1), Column::new_right_aligned("", 6), Column::new("", 8)];

#[derive(Clone, Default)]
pub struct TagsScreen {
    /// The channel that the user selected. Without one, a channel with faults is preferred.
    selected_key: Option<ChannelTagsKey>,
    /// The tag that the user selected. Without one, [`find_default_span`] chooses.
    selected_tag: Option<u64>,
    /// Whether the selection stays on the newest tag.
    is_following: bool,
    /// The selected event of the selected tag, counted backwards from its last event.
    event_index: usize,
    channel_cursor: Cursor,
    span_cursor: Cursor,
}

fn format_title(key: ChannelTagsKey, context: &ScreenContext<'_>) -> String {
    let subject = if key.kind == TagKind::Confirm { "Confirms" } else { "Delivery tags" };
    let client = context.view_model.get_connection_name(key.connection_id);
    format!("{subject} of {client}, connection {}, channel {}", key.connection_id, key.channel_number)
}

fn format_channel_cells(key: ChannelTagsKey, context: &ScreenContext<'_>) -> Vec<Line<'static>> {
    let marker = match context.get_channel_tags(key) {
        Some(ChannelTags { invalid_settlement_count: 1.., .. }) => build_line("!", ERROR.bold()),
        Some(ChannelTags { failure_count: 1.., .. }) => build_line("▲", WARNING),
        _ => Line::default(),
    };
    vec![
        marker,
        build_line(context.view_model.get_connection_name(key.connection_id), PLAIN),
        build_line(format!("{}/{}", key.connection_id, key.channel_number), DIM),
        build_line(if key.kind == TagKind::Confirm { "confirms" } else { "tags" }, DIM),
    ]
}

/// Returns the spans that started by the view's current time, which stands still while the UI is paused.
fn get_visible_spans<'a>(tags: &'a ChannelTags, context: &ScreenContext<'_>) -> &'a [TagSpan] {
    let starts_later = |span: &&TagSpan| span.start.is_some_and(|start| start.time > context.view_model.current_time);
    let hidden_count = tags.spans.iter().rev().take_while(starts_later).count();
    &tags.spans[..tags.spans.len() - hidden_count]
}

/// Returns the index of the first invalid settlement, or else the end of a live list, or else the first anomaly.
fn find_default_span(tags: &ChannelTags, spans: &[TagSpan], is_live: bool) -> usize {
    if tags.invalid_settlement_count > 0
        && let Some(index) = spans.iter().position(TagSpan::has_invalid_settlement)
    {
        return index;
    }
    if is_live { spans.len() } else { spans.iter().position(TagSpan::is_anomalous).unwrap_or(0) }
}

/// Builds an axis that covers every event of `spans`, and `end_time` if one of them is unsettled.
fn build_axis(spans: &[TagSpan], kind: TagKind, end_time: Timestamp, width: u16) -> TimeAxis {
    let times = spans.iter().flat_map(|span| {
        let is_unsettled = span.start.is_some() && span.end.is_none();
        let event_times = list_span_events(span, kind).into_iter().map(|event| event.packet_ref.time);
        event_times.chain(is_unsettled.then_some(end_time))
    });
    TimeAxis::new(times.clone().min().unwrap_or(end_time), times.max().unwrap_or(end_time), width)
}

fn serialize_span(span: &TagSpan, kind: TagKind) -> Value {
    let steps = list_span_events(span, kind).into_iter().map(|SpanEvent { packet_ref, label }| {
        json!({ "step": label, "packet": packet_ref.packet_id.get_number(), "time": packet_ref.time })
    });
    json!({
        "tag": span.tag,
        "message": span.message_id,
        "stray": span.has_invalid_settlement(),
        "steps": steps.collect::<Value>(),
    })
}

impl TagsScreen {
    fn get_selected_channel<'a>(&self, context: &'a ScreenContext<'_>) -> Option<(ChannelTagsKey, &'a ChannelTags)> {
        let keys = context.view_model.connections.tag_keys.iter();
        let channels = keys.filter_map(|&key| Some((key, context.get_channel_tags(key)?)));
        channels.clone().find(|(key, _)| Some(*key) == self.selected_key).or_else(|| {
            // `max_by_key` returns the last maximum, so the reversal makes the earliest channel win a tie.
            channels.rev().max_by_key(|(key, tags)| {
                (tags.invalid_settlement_count > 0, tags.failure_count > 0, key.kind == TagKind::Delivery)
            })
        })
    }

    /// Moves the span cursor to the current index of the selected tag, which changes when spans are evicted.
    fn synchronize_cursor(&mut self, tags: &ChannelTags, spans: &[TagSpan], is_live: bool) {
        match self.selected_tag {
            _ if self.is_following => self.span_cursor.jump_to(spans.len()),
            None => self.span_cursor.jump_to(find_default_span(tags, spans, is_live)),
            Some(tag) if spans.get(self.span_cursor.index).is_none_or(|span| span.tag != tag) => {
                self.span_cursor.move_to(tags.find_index(tag));
            }
            Some(_) => {}
        }
    }

    fn draw_channels(
        &mut self,
        buffer: &mut Buffer,
        area: Rect,
        selected_key: ChannelTagsKey,
        context: &ScreenContext<'_>,
    ) {
        let keys = &context.view_model.connections.tag_keys;
        let inner_area = paint::draw_panel(buffer, area, "Channels", false);
        self.channel_cursor.move_to(keys.iter().position(|&key| key == selected_key).unwrap_or(0));
        let table = Table { columns: &CHANNEL_COLUMNS, row_count: keys.len(), is_focused: false };
        table.draw(buffer, inner_area, &mut self.channel_cursor, |range| {
            keys[range].iter().map(|&key| format_channel_cells(key, context)).collect()
        });
    }

    /// Draws the axis in the first row of `area`, the events of the selected tag in the last row, and the spans
    /// between.
    fn draw_spans(
        &mut self,
        buffer: &mut Buffer,
        area: Rect,
        key: ChannelTagsKey,
        spans: &[TagSpan],
        context: &ScreenContext<'_>,
    ) {
        let current_time = context.view_model.current_time;
        let channel_end = context.get_model().channels.get(key.channel_id).and_then(|channel| channel.ended);
        let end_time = channel_end.map_or(current_time, |packet_ref| packet_ref.time);
        let body_area = paint::skip_rows(Rect { height: area.height.saturating_sub(2), ..area }, 1);
        let visible_range = self.span_cursor.fit_viewport(body_area, 1, spans.len());
        let visible_spans: Vec<_> =
            spans[visible_range.clone()].iter().map(|span| span.clone_at_time(current_time)).collect();

        // A label has at least three digits, the selection marker and a space.
        let max_tag = visible_spans.iter().map(|span| span.tag).max().unwrap_or(0);
        let label_width = max_tag.max(100).ilog10() as u16 + 3;
        let description_width = if area.width < MIN_WIDE_PANEL_WIDTH { 25 } else { 32 };
        let constraints = [Constraint::Length(label_width), Constraint::Fill(1), Constraint::Length(description_width)];
        let [_, plot_area, description_area] = Layout::horizontal(constraints).spacing(1).areas(body_area);
        // The end marker and an unmatched settlement are drawn up to two columns after their time.
        let axis = build_axis(&visible_spans, key.kind, end_time, plot_area.width.saturating_sub(2));
        let axis_area = Rect { y: area.y, height: area.height.min(1), ..plot_area };
        axis.draw_labels(buffer, axis_area, context.view_model.start_time);
        let label_heading_area = Rect { x: area.x, width: label_width.min(area.width), ..axis_area };
        paint::draw_right_aligned(buffer, label_heading_area, &build_line("tag ", DIM));

        for (offset, (index, span)) in visible_range.zip(&visible_spans).enumerate() {
            let row = SpanRow {
                span,
                kind: key.kind,
                end_time,
                joins_previous: spans[..index].last().is_some_and(|previous| is_same_settlement(span, previous)),
                joins_next: spans.get(index + 1).is_some_and(|next| is_same_settlement(span, next)),
            };
            let label_area = Rect { width: label_width.min(body_area.width), ..paint::get_row(body_area, offset) };
            paint::draw_right_aligned(buffer, label_area, &build_line(format!("{} ", span.tag), PLAIN));
            row.draw_bar(buffer, paint::get_row(plot_area, offset), &axis);
            paint::draw_line(buffer, paint::get_row(description_area, offset), &row.describe_outcome());
            if index == self.span_cursor.index {
                Cursor::highlight_row(buffer, label_area, true);
            }
        }

        let events = spans.get(self.span_cursor.index).map(|span| list_span_events(span, key.kind)).unwrap_or_default();
        self.event_index = self.event_index.min(events.len().saturating_sub(1));
        let footer_area = paint::add_padding(paint::skip_rows(area, usize::from(body_area.height) + 2));
        paint::draw_line(
            buffer,
            footer_area,
            &self.format_events(&events, area.width >= MIN_WIDE_PANEL_WIDTH, context),
        );
    }

    fn format_events(&self, events: &[SpanEvent], shows_time: bool, context: &ScreenContext<'_>) -> Line<'static> {
        let mut line = Line::default();
        for (index, SpanEvent { packet_ref, label }) in events.iter().enumerate() {
            let mut text =
                format!("{label} in packet {}", context.state.input_names.locate_packet(packet_ref.packet_id));
            if shows_time {
                text += &format!(" at {}", context.format_time_offset(packet_ref.time));
            }
            let is_selected = index + self.event_index + 1 == events.len();
            line.push_span(build_span(text, if is_selected { BOLD.underlined() } else { DIM }));
            line.push_span(build_span("  ", PLAIN));
        }
        line
    }

    /// Selects another channel by a step, which wraps around, or by the pointer. `keys` must not be empty.
    fn change_channel(&mut self, action: Action, keys: &[ChannelTagsKey]) {
        self.channel_cursor.handle_action(action);
        let delta = if let Action::StepChannel(delta) = action { delta } else { 0 };
        let index = (self.channel_cursor.index as isize + delta).rem_euclid(keys.len() as isize);
        self.selected_key = Some(keys[index as usize]);
        self.selected_tag = None;
        self.event_index = 0;
    }

    fn find_selected_event(&self, context: &ScreenContext<'_>) -> Option<Selection> {
        let (key, tags) = self.get_selected_channel(context)?;
        let span = tags.spans.get(self.span_cursor.index)?;
        let packet_ref = list_span_events(span, key.kind).iter().nth_back(self.event_index)?.packet_ref;
        let is_start = span.start == Some(packet_ref);
        let sender = if is_start { key.kind.get_sender() } else { key.kind.get_sender().get_peer() };
        // A settlement with `multiple` set carries the highest tag that it covers, or zero for all.
        let frame_tag = span.multiple_tag.filter(|&tag| tag > 0 && !is_start).unwrap_or(span.tag);
        let channel = Some(key.channel_number);
        let frame_selection = context.find_frame(FrameQuery {
            sender: Some(sender),
            channel,
            tag: Some(frame_tag),
            ..FrameQuery::from_packet(packet_ref, key.connection_id)
        });
        Some(Selection { channel, tag: Some((key.kind, span.tag)), message_id: span.message_id, ..frame_selection })
    }
}

impl Screen for TagsScreen {
    fn draw(&mut self, buffer: &mut Buffer, area: Rect, context: &ScreenContext<'_>) {
        let Some((key, tags)) = self.get_selected_channel(context) else {
            let inner_area = paint::draw_panel(buffer, area, "Tags", true);
            let reason = "No channel has had a delivery, or a publish with confirms.";
            draw_empty_notice(buffer, inner_area, "tags", context.query.findings.is_some(), reason);
            return;
        };
        let sidebar_width = if area.width >= MIN_SIDEBAR_SCREEN_WIDTH {
            (area.width / 4).clamp(MIN_SIDEBAR_WIDTH, MAX_SIDEBAR_WIDTH)
        } else {
            0
        };
        let [sidebar_area, main_area] =
            Layout::horizontal([Constraint::Length(sidebar_width), Constraint::Fill(1)]).areas(area);
        self.draw_channels(buffer, sidebar_area, key, context);

        let spans = get_visible_spans(tags, context);
        self.synchronize_cursor(tags, spans, context.view_model.is_ticking);
        let mut title = format_title(key, context);
        if sidebar_area.is_empty() {
            let channel_count = HumanCount(context.view_model.connections.tag_keys.len() as u64);
            title += &format!(" [{} of {channel_count}]", self.channel_cursor.index + 1);
        }
        let panel_area = Rect { height: main_area.height.saturating_sub(1), ..main_area };
        let inner_area = paint::draw_panel(buffer, panel_area, title, true);
        self.draw_spans(buffer, inner_area, key, spans, context);

        let mut caption = Line::default();
        if tags.omitted_count > 0 {
            caption.push_span(build_span(format!("{} not kept  ", format_count(tags.omitted_count, "older tag")), DIM));
        }
        caption.extend(self.span_cursor.format_position());
        paint::draw_caption(buffer, panel_area, caption);
        paint::draw_line(buffer, paint::skip_rows(main_area, panel_area.height.into()), &paint::build_legend(LEGEND));
    }

    fn handle_action(&mut self, action: Action, context: &ScreenContext<'_>) -> Option<Page> {
        let (key, tags) = self.get_selected_channel(context)?;
        if matches!(action, Action::StepChannel(_)) || self.channel_cursor.contains_pointer(action) {
            self.change_channel(action, &context.view_model.connections.tag_keys);
            return None;
        }
        let spans = get_visible_spans(tags, context);
        let previous_index = self.span_cursor.index;
        let action = self.span_cursor.handle_action(action);
        match action {
            Action::Left => self.event_index += 1,
            Action::Right => self.event_index = self.event_index.saturating_sub(1),
            Action::FindAnomaly(direction) => {
                let anomaly_index = if direction > 0 {
                    (previous_index + 1..spans.len()).find(|&index| spans[index].is_anomalous())
                } else {
                    spans.iter().take(previous_index).rposition(TagSpan::is_anomalous)
                };
                self.span_cursor.jump_to(anomaly_index.unwrap_or(previous_index));
            }
            _ => {}
        }
        self.is_following = match action {
            Action::Follow => !self.is_following,
            Action::Last => !context.state.is_finished,
            _ => self.is_following && self.span_cursor.index == previous_index && action != Action::Open,
        };
        self.selected_key = Some(key);
        self.selected_tag = spans.get(self.span_cursor.index).map(|span| span.tag);
        (action == Action::Open).then_some(Page::Frames)
    }

    fn get_selection(&self, context: &ScreenContext<'_>) -> Selection {
        self.find_selected_event(context).unwrap_or_default()
    }

    fn seek_selection(&mut self, selection: &Selection, context: &ScreenContext<'_>) -> Result<(), SeekError> {
        let key = context
            .find_channel_tags_key(selection)
            .or_else(|| context.find_channel_tags_key(&Selection { tag: None, ..*selection }))
            .ok_or("there are no delivery tags or confirms here")?;
        let selected_tag = selection.tag.filter(|(kind, _)| *kind == key.kind).map(|(_, tag)| tag);
        *self = Self { selected_key: Some(key), selected_tag, ..Self::default() };
        let index = context.get_channel_tags(key).zip(selected_tag).map_or(0, |(tags, tag)| tags.find_index(tag));
        self.span_cursor.jump_to(index);
        Ok(())
    }

    fn get_key_hints(&self, _: &ScreenContext<'_>) -> Vec<KeyHint> {
        vec![
            ("Enter", "frame"),
            ("[ ]", "channel"),
            ("n", "next oddity"),
            ("m", "message"),
            ("←→", "packet"),
            ("f", "follow"),
        ]
    }

    fn to_json(&self, context: &ScreenContext<'_>) -> Value {
        let Some((key, tags)) = self.get_selected_channel(context) else { return json!({ "lanes": [] }) };
        let first_index = self.span_cursor.index.saturating_sub(MAX_SAVED_ROWS / 2);
        let spans = tags.spans.iter().skip(first_index).take(MAX_SAVED_ROWS);
        json!({
            "connection": key.connection_id,
            "channel": key.channel_number,
            "confirms": key.kind == TagKind::Confirm,
            "lanes": spans.map(|span| serialize_span(span, key.kind)).collect::<Value>(),
        })
    }
}
