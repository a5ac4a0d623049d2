//! Draws the lifetime of one delivery tag or confirm number as a bar on a time axis, and describes its outcome.

use std::ops::Range;
use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::Line;

use crate::base::text::HumanDuration;
use crate::base::{PacketRef, Timestamp};
use crate::history::{TagKind, TagOutcome, TagSpan};
use crate::model::SettlementOutcome;
use crate::tui::theme::{ACCENT, DIM, ERROR, PLAIN, SUCCESS, WARNING};
use crate::tui::widgets::chart::TimeAxis;
use crate::tui::widgets::paint::{self, build_line, build_span};

/// A tag that has been unsettled for this long is drawn as a warning.
const SLOW_SETTLEMENT_THRESHOLD: Duration = Duration::from_secs(5);

pub const LEGEND: &[(&str, &str, Style)] = &[
    ("●", "sent", SUCCESS),
    ("○", "again", SUCCESS),
    ("✓", "ack", SUCCESS),
    ("┤", "batch", SUCCESS),
    ("↺", "requeue", WARNING),
    ("✗", "reject", WARNING),
    ("▶", "open", ACCENT),
    ("!", "stray ack", ERROR),
];

/// The appearance of an outcome in the chart.
struct OutcomeMarker {
    symbol: &'static str,
    label: &'static str,
    style: Style,
}

impl From<TagOutcome> for OutcomeMarker {
    fn from(outcome: TagOutcome) -> Self {
        let (symbol, label, style) = match outcome {
            TagOutcome::Settled(SettlementOutcome::Acked) => ("✓", "acked", SUCCESS),
            TagOutcome::Confirmed => ("✓", "confirmed", SUCCESS),
            TagOutcome::AutoAcked => ("◆", "needed no ack", DIM),
            TagOutcome::Settled(SettlementOutcome::Requeued) => ("↺", "requeued", WARNING),
            TagOutcome::Settled(SettlementOutcome::Rejected) => ("✗", "rejected", WARNING),
            TagOutcome::Nacked => ("✗", "nacked", ERROR),
            TagOutcome::Abandoned => ("⊘", "abandoned", WARNING),
        };
        Self { symbol, label, style }
    }
}

/// A frame in the lifetime of a tag.
#[derive(Clone, Copy)]
pub struct SpanEvent {
    pub packet_ref: PacketRef,
    pub label: &'static str,
}

/// Lists the frames of `span` in order: its start, its settlement, and an unmatched settlement.
pub fn list_span_events(span: &TagSpan, kind: TagKind) -> Vec<SpanEvent> {
    let mut events = Vec::new();
    if let Some(packet_ref) = span.start {
        let label = match kind {
            TagKind::Confirm => "published",
            TagKind::Delivery if span.is_redelivered => "redelivered",
            TagKind::Delivery => "delivered",
        };
        events.push(SpanEvent { packet_ref, label });
    }
    if let Some((packet_ref, outcome)) = span.end
        && outcome != TagOutcome::AutoAcked
    {
        events.push(SpanEvent { packet_ref, label: OutcomeMarker::from(outcome).label });
    }
    if let Some(unmatched) = &span.unmatched_settlement {
        let settlement = &unmatched.settlement;
        events.push(SpanEvent { packet_ref: settlement.packet_ref, label: settlement.outcome.as_str() });
    }
    events
}

/// Returns whether one frame with `multiple` set settled both `span` and `neighbor`.
pub fn is_same_settlement(span: &TagSpan, neighbor: &TagSpan) -> bool {
    span.multiple_tag.is_some() && neighbor.multiple_tag == span.multiple_tag && neighbor.end == span.end
}

/// A span, with what is needed to draw it as one row.
pub struct SpanRow<'a> {
    pub span: &'a TagSpan,
    pub kind: TagKind,
    /// The time at which the bar of an unsettled tag ends: the end of the channel, or the current time.
    pub end_time: Timestamp,
    /// Whether the frame that settled this span also settled the one in the previous row.
    pub joins_previous: bool,
    /// Whether the frame that settled this span also settled the one in the next row.
    pub joins_next: bool,
}

impl SpanRow<'_> {
    fn get_age_at(&self, time: Timestamp) -> Duration {
        self.span.start.map_or(Duration::ZERO, |start| time.duration_since(start.time))
    }

    fn get_unsettled_style(&self) -> Style {
        if self.get_age_at(self.end_time) >= SLOW_SETTLEMENT_THRESHOLD { WARNING.bold() } else { ACCENT }
    }

    /// Formats the outcome and how long it took, or what is wrong with an unmatched settlement.
    pub fn describe_outcome(&self) -> Line<'static> {
        if let Some(unmatched) = &self.span.unmatched_settlement {
            let settlement = &unmatched.settlement;
            let label = settlement.outcome.as_str();
            if unmatched.is_inconclusive {
                return build_line(format!("{label}, delivery not seen"), DIM);
            }
            let description = match self.span.end {
                Some((_, TagOutcome::AutoAcked)) => format!("{label}, but needed no ack"),
                Some((first_packet, TagOutcome::Settled(outcome))) if outcome == settlement.outcome => {
                    let interval = HumanDuration(settlement.packet_ref.duration_since(first_packet));
                    format!("{label} twice, {interval} apart")
                }
                Some((_, outcome)) => format!("{}, then {label}", OutcomeMarker::from(outcome).label),
                None => format!("{label}, but not outstanding"),
            };
            return build_line(description, ERROR.bold());
        }
        let Some((end_packet, outcome)) = self.span.end else {
            let state = if self.kind == TagKind::Confirm { "unconfirmed" } else { "unacked" };
            let age = HumanDuration(self.get_age_at(self.end_time));
            return build_line(format!("{state} for {age}"), self.get_unsettled_style());
        };
        let marker = OutcomeMarker::from(outcome);
        // Success is the normal case, so its text is not colored.
        let mut line = build_line(marker.label, if marker.style == SUCCESS { PLAIN } else { marker.style });
        if outcome != TagOutcome::AutoAcked {
            let suffix = if self.joins_previous || self.joins_next { ", batch" } else { "" };
            line.push_span(build_span(format!(" {}{suffix}", HumanDuration(self.get_age_at(end_packet.time))), DIM));
        }
        line
    }

    /// Draws the bar from the span's start to its end, and a dashed extension to an unmatched settlement.
    pub fn draw_bar(&self, buffer: &mut Buffer, row: Rect, axis: &TimeAxis) {
        let end_column = self.span.start.map(|start| self.draw_lifetime(buffer, row, axis, start.time));
        let Some(unmatched) = &self.span.unmatched_settlement else { return };
        let next_column = end_column.map(|column| column + 1);
        let column = (axis.get_column(unmatched.settlement.packet_ref.time) + 1).max(next_column.unwrap_or(0));
        fill_columns(buffer, row, next_column.unwrap_or(column)..column, "╌", ERROR);
        if unmatched.is_inconclusive {
            let marker = OutcomeMarker::from(TagOutcome::Settled(unmatched.settlement.outcome));
            paint::draw_cell(buffer, row, column, marker.symbol, DIM);
        } else {
            paint::draw_cell(buffer, row, column, "!", ERROR.reversed().bold());
        }
    }

    /// Returns the column of the bar's end marker.
    fn draw_lifetime(&self, buffer: &mut Buffer, row: Rect, axis: &TimeAxis, start_time: Timestamp) -> usize {
        let (end_time, outcome_symbol, style) = match self.span.end {
            Some((end_packet, outcome)) => {
                let marker = OutcomeMarker::from(outcome);
                (end_packet.time, marker.symbol, marker.style)
            }
            None => (self.end_time, "▶", self.get_unsettled_style()),
        };
        let start_column = axis.get_column(start_time);
        let end_column = match self.span.end {
            Some((_, TagOutcome::AutoAcked)) => start_column,
            // Every end is shifted by one column, so that it never covers its start and a batch stays aligned.
            _ => axis.get_column(end_time).max(start_column) + 1,
        };
        let end_symbol = match (self.joins_previous, self.joins_next) {
            (false, true) => "╮",
            (true, true) => "┤",
            (_, false) => outcome_symbol,
        };
        paint::draw_cell(buffer, row, start_column, if self.span.is_redelivered { "○" } else { "●" }, style);
        fill_columns(buffer, row, start_column + 1..end_column, if self.span.end.is_some() { "─" } else { "━" }, style);
        paint::draw_cell(buffer, row, end_column, end_symbol, style.bold());
        end_column
    }
}

fn fill_columns(buffer: &mut Buffer, row: Rect, columns: Range<usize>, symbol: &str, style: Style) {
    for column in columns {
        paint::draw_cell(buffer, row, column, symbol, style);
    }
}
