//! Draws a message trace as a sequence diagram with lifelines for the publisher, the broker and each consumer.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use unicode_width::UnicodeWidthStr;

use super::lifelines::{Lifelines, Participant, is_same_channel};
use crate::base::Side;
use crate::base::text::{HumanDuration, format_count};
use crate::model::trace::{Step, StepKind};
use crate::model::{ChannelRef, MessageTrace};
use crate::render::client_name::format_client_name;
use crate::render::messages::describe_step;
use crate::tui::context::ScreenContext;
use crate::tui::theme::{self, BOLD, DIM, PLAIN, WARNING};
use crate::tui::widgets::Cursor;
use crate::tui::widgets::paint::{self, build_line};

/// The least distance between two lifelines. If the consumers do not all fit, the last ones share a lifeline.
const MIN_LIFELINE_SPACING: usize = 14;
const ELAPSED_WIDTH: u16 = 9;
/// Half the width of the heading "broker", which the client names must not overlap.
const BROKER_HEADING_MARGIN: usize = 3;
/// The columns of an arrow that its label cannot use: a space and one cell of the arrow on either side.
const LABEL_OVERHEAD_WIDTH: usize = 4;
/// The limits for the width of the packet number and time offset, without [`LOCATION_PADDING`].
const MIN_LOCATION_WIDTH: usize = 15;
const MAX_LOCATION_WIDTH: usize = 30;
const LOCATION_PADDING: usize = 2;

/// The horizontal layout of a diagram. Lifeline 0 is the publisher's, and lifeline 1 the broker's.
struct Diagram {
    lifelines: Lifelines,
    area: Rect,
    consumer_lifeline_count: usize,
    spacing: usize,
}

impl Diagram {
    fn new(trace: &MessageTrace, area: Rect) -> Self {
        let lifelines = Lifelines::from_steps(&trace.steps);
        let width = usize::from(area.width).saturating_sub(1);
        let max_count = (width / MIN_LIFELINE_SPACING).saturating_sub(1);
        let consumer_lifeline_count = lifelines.consumers.len().min(max_count).max(1);
        Self { lifelines, area, consumer_lifeline_count, spacing: width / (consumer_lifeline_count + 1) }
    }

    /// Returns the part of row `row_index` that lies between the lifelines `left` and `right`.
    fn get_span(&self, row_index: usize, left: usize, right: usize) -> Rect {
        let area = paint::skip_columns(paint::get_row(self.area, row_index), left * self.spacing + 1);
        Rect { width: area.width.min(((right - left) * self.spacing).saturating_sub(1) as u16), ..area }
    }

    /// Returns whether the consumer `index` shares its lifeline with others.
    fn is_shared(&self, index: usize) -> bool {
        index + 1 >= self.consumer_lifeline_count && self.lifelines.consumers.len() > self.consumer_lifeline_count
    }

    fn draw_headings(&self, buffer: &mut Buffer, context: &ScreenContext<'_>) {
        let Lifelines { publisher, consumers, .. } = &self.lifelines;
        let format_name = |channel_ref| format_client_name(context.get_model(), channel_ref);
        let name_width = self.spacing.saturating_sub(BROKER_HEADING_MARGIN + 1) as u16;
        let heading = publisher
            .map_or(build_line("publisher not seen", DIM), |channel_ref| build_line(format_name(channel_ref), BOLD));
        paint::draw_line(buffer, Rect { width: name_width, ..self.area }, &heading);
        let broker_area = paint::skip_columns(self.area, self.spacing.saturating_sub(BROKER_HEADING_MARGIN));
        paint::draw_line(buffer, broker_area, &build_line("broker", BOLD));
        for index in 0..self.consumer_lifeline_count {
            let heading = match consumers.get(index) {
                None => build_line("no consumer seen", DIM),
                Some(_) if self.is_shared(index) => build_line(format_count(consumers.len() - index, "consumer"), BOLD),
                Some(&(channel_ref, _)) if consumers.len() == 1 => build_line(format_name(channel_ref), BOLD),
                // The numbers come first, because they still distinguish instances if the name is truncated.
                Some(&(channel_ref, _)) => {
                    build_line(format!("{} {}", format_channel(channel_ref), format_name(channel_ref)), BOLD)
                }
            };
            let margin = if index == 0 { BROKER_HEADING_MARGIN } else { 1 };
            let span = self.get_span(0, index + 1, index + 2);
            let area = paint::skip_columns(Rect { width: span.width + 1, ..span }.intersection(self.area), margin);
            paint::draw_right_aligned(buffer, area, &heading);
        }
    }

    /// Draws the lifelines and `step`, which belongs to `participant`, on row `row_index`.
    fn draw_step(
        &self,
        buffer: &mut Buffer,
        row_index: usize,
        step: &Step,
        participant: Participant,
        context: &ScreenContext<'_>,
    ) {
        for lifeline in 0..self.consumer_lifeline_count + 2 {
            paint::draw_cell(buffer, paint::get_row(self.area, row_index), lifeline * self.spacing, "│", DIM);
        }
        let (span, is_named) = match participant {
            Participant::Publisher => {
                let publisher = self.lifelines.publisher;
                (
                    self.get_span(row_index, 0, 1),
                    publisher.is_some_and(|channel_ref| is_same_channel(channel_ref, step.channel_ref)),
                )
            }
            Participant::Broker => (self.get_span(row_index, 0, 2), true),
            Participant::Consumer(index) => {
                (self.get_span(row_index, 1, (index + 1).min(self.consumer_lifeline_count) + 1), !self.is_shared(index))
            }
        };
        let label = format_label(step, is_named, span.width, context);
        if participant == Participant::Broker {
            paint::draw_centered(buffer, span, &build_line(format!("↻ {label}"), get_step_style(step)));
        } else {
            let points_right = (participant == Participant::Publisher) == step.kind.is_sent_by_client();
            draw_arrow(buffer, span, step, points_right, &label);
        }
    }
}

fn format_channel(channel_ref: ChannelRef) -> String {
    format!("{}/{}", channel_ref.connection_id, channel_ref.channel)
}

fn get_step_style(step: &Step) -> Style {
    use StepKind::*;
    match step.kind {
        Nacked | Returned | Discarded | RolledBack | Requeued | Rejected | Abandoned | DeadLettered => WARNING,
        kind => theme::get_side_style(if kind.is_sent_by_client() { Side::Client } else { Side::Broker }),
    }
}

fn format_location(step: &Step, context: &ScreenContext<'_>) -> String {
    let packet = context.state.input_names.locate_packet(step.packet_ref.packet_id);
    format!("{packet} {:>8} ", context.format_time_offset(step.packet_ref.time))
}

/// Returns the longest description of `step` that fits its arrow. `is_named` is set if the heading of its lifeline
/// identifies its channel.
fn format_label(step: &Step, is_named: bool, arrow_width: u16, context: &ScreenContext<'_>) -> String {
    let model = context.get_model();
    // The elapsed time has its own column.
    let description = describe_step(model, &Step { elapsed: None, ..step.clone() }).to_string();
    let name = step.kind.get_name();
    let channel = format_channel(step.channel_ref);
    let labels = if is_named {
        vec![description]
    } else {
        let client = format_client_name(model, step.channel_ref);
        vec![
            format!("{description} ({channel} {client})"),
            format!("{name} ({channel} {client})"),
            format!("{name} {channel}"),
        ]
    };
    labels.into_iter().find(|label| label.width() + LABEL_OVERHEAD_WIDTH <= arrow_width.into()).unwrap_or(name.into())
}

/// Draws an arrow across `row`, with `label` in its center. An inferred step, which has no frame, is dashed.
fn draw_arrow(buffer: &mut Buffer, row: Rect, step: &Step, points_right: bool, label: &str) {
    let width = usize::from(row.width);
    let style = get_step_style(step);
    let stroke = if step.get_method_name().is_some() { "─" } else { "╌" };
    for column in 0..width {
        paint::draw_cell(buffer, row, column, stroke, style);
    }
    if points_right {
        paint::draw_cell(buffer, row, width.saturating_sub(1), "▶", style);
    } else {
        paint::draw_cell(buffer, row, 0, "◀", style);
    }
    paint::draw_centered(buffer, paint::add_padding(row), &build_line(format!(" {label} "), style));
}

/// Draws a heading row and then one row for each visible step of `trace`.
pub fn draw_trace(
    buffer: &mut Buffer,
    area: Rect,
    trace: &MessageTrace,
    cursor: &mut Cursor,
    is_focused: bool,
    context: &ScreenContext<'_>,
) {
    // The last step has the longest packet number and time offset.
    let location_width = trace.steps.last().map_or(0, |step| {
        format_location(step, context).len().clamp(MIN_LOCATION_WIDTH, MAX_LOCATION_WIDTH) + LOCATION_PADDING
    });
    let constraints =
        [Constraint::Length(location_width as u16), Constraint::Fill(1), Constraint::Length(ELAPSED_WIDTH)];
    let [location_area, diagram_area, elapsed_area] = Layout::horizontal(constraints).areas(area);
    let diagram = Diagram::new(trace, diagram_area);
    paint::draw_right_aligned(buffer, location_area, &build_line("packet     time ", DIM));
    diagram.draw_headings(buffer, context);
    paint::draw_right_aligned(buffer, elapsed_area, &build_line("after ", DIM));

    for (offset, index) in cursor.fit_viewport(paint::skip_rows(area, 1), 1, trace.steps.len()).enumerate() {
        let step = &trace.steps[index];
        let get_row = |area| paint::get_row(area, offset + 1);
        let participant = diagram.lifelines.participants[index];
        diagram.draw_step(buffer, offset + 1, step, participant, context);
        if index == MessageTrace::STEPS_BEFORE_OMISSION && trace.omitted_step_count > 0 {
            let notice = format!("after {}", format_count(trace.omitted_step_count, "more step"));
            let free_lifeline = usize::from(participant == Participant::Publisher);
            let free_span = diagram.get_span(offset + 1, free_lifeline, free_lifeline + 1);
            paint::draw_centered(buffer, free_span, &build_line(notice, WARNING));
        }
        paint::draw_right_aligned(buffer, get_row(location_area), &build_line(format_location(step, context), DIM));
        if let Some(elapsed) = step.elapsed {
            let elapsed = build_line(format!("{} ", HumanDuration(elapsed.to_duration())), PLAIN);
            paint::draw_right_aligned(buffer, get_row(elapsed_area), &elapsed);
        }
        if index == cursor.index && is_focused {
            Cursor::highlight_row(buffer, get_row(location_area), true);
        }
    }
}
