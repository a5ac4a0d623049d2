//! The past of a capture, which the UI browses but the model does not retain.
//!
//! Frames and messages are stored on disk with their credentials redacted. Tag spans, traffic bursts and throughput
//! are stored in memory, each within a fixed limit.

mod body;
mod bursts;
mod codec;
mod frame_row;
mod frames;
mod message_row;
mod messages;
mod redacted;
mod row_view;
mod step_record;
mod tag_history;
mod tag_span;

use std::io;
use std::time::Duration;

pub use body::{BodyRecord, MAX_STORED_BODY_LENGTH};
use bursts::BurstHistory;
pub use bursts::{BURST_GAP_THRESHOLD, Burst};
pub use frame_row::{FrameRow, RowKind};
use frames::FrameHistory;
pub use message_row::MessageRow;
use messages::MessageHistory;
pub use redacted::RedactedBytes;
use row_view::FrameRowView;
use tag_history::TagHistory;
pub use tag_span::{ChannelTags, TagKind, TagOutcome, TagSpan};

use crate::base::{PacketRef, Side};
use crate::filter::Filter;
use crate::model::{ConnectionId, EventKind, EventMask, Model, ModelEvent};
use crate::pipeline::{FrameEvent, Observer};
use crate::report::timeline::{Activity, ThroughputMeter, TimeSeries};
use crate::storage::{RecordLog, RecordLogOptions};
use crate::wire::{DecoderEvent, FrameContent};

/// The capacity in bytes of the frame log, and of the message log, of a bounded history.
const LIVE_LOG_CAPACITY: u64 = 128 << 20;
/// The maximum number of messages in a bounded history.
const MAX_LIVE_MESSAGES: usize = 2_000_000;
const MAX_RATE_BUCKETS: usize = 4096;
/// A live chart has one column per second, so a bounded history evicts old buckets instead of widening them further.
const MAX_LIVE_BUCKET_WIDTH: Duration = Duration::from_secs(1);
/// Buckets widen by doubling, so this initial width reaches exactly one second.
const MIN_BUCKET_WIDTH: Duration = Duration::from_nanos(1_000_000_000 / 512);

/// An observer of the pipeline that records everything that the UI shows about the past.
pub struct History {
    pub frames: FrameHistory,
    pub messages: MessageHistory,
    pub tags: TagHistory,
    pub bursts: BurstHistory,
    pub meter: ThroughputMeter,
}

impl History {
    /// Creates an empty history with two unlinked temporary files. If `is_bounded` is set, as it must be for an input
    /// that may never end, the oldest frames and messages are evicted.
    pub fn new(is_bounded: bool) -> io::Result<Self> {
        let log_options = RecordLogOptions { is_compressed: true, capacity: is_bounded.then_some(LIVE_LOG_CAPACITY) };
        let create_log = || RecordLog::new(tempfile::tempfile()?, log_options);
        let max_message_count = if is_bounded { MAX_LIVE_MESSAGES } else { usize::MAX };
        let max_bucket_width = if is_bounded { MAX_LIVE_BUCKET_WIDTH } else { Duration::MAX };
        Ok(Self {
            frames: FrameHistory::new(create_log()?),
            messages: MessageHistory::new(create_log()?, max_message_count),
            tags: TagHistory::default(),
            bursts: BurstHistory::default(),
            meter: ThroughputMeter::new(TimeSeries::new(MIN_BUCKET_WIDTH, max_bucket_width, MAX_RATE_BUCKETS)),
        })
    }

    /// Returns an error, such as a full disk, that caused frames or messages to be lost.
    pub fn get_write_error(&self) -> Option<&io::Error> {
        self.frames.get_log().get_write_error().or(self.messages.get_log().get_write_error())
    }

    /// Returns whether the frame row `number` is retained and matches `filter`.
    pub fn is_frame_match(&self, model: &Model, number: u64, filter: &Filter) -> bool {
        let is_match = self.frames.with_row(number, |row| {
            let view = FrameRowView { model, frames: &self.frames, messages: &self.messages, number, row };
            filter.matches_frame(model, &view)
        });
        is_match == Some(true)
    }

    /// Returns whether the message `message_id` is retained and matches `filter`.
    pub fn is_message_match(&self, model: &Model, message_id: u64, filter: &Filter) -> bool {
        self.messages.with_message(model, message_id, |row| filter.matches_message(model, row)) == Some(true)
    }
}

impl Observer for History {
    fn get_event_mask(&self) -> EventMask {
        EventMask::all()
    }

    fn needs_traces(&self) -> bool {
        true
    }

    fn on_frame(&mut self, model: &Model, event: &FrameEvent<'_>) {
        self.frames.record_frame(model, event);
        let is_heartbeat = matches!(event.frame.content, FrameContent::Heartbeat);
        self.bursts.record_frame(event.connection, event.frame.sender, is_heartbeat);
    }

    fn on_decoder_event(
        &mut self,
        model: &Model,
        connection_id: ConnectionId,
        sender: Side,
        packet_ref: PacketRef,
        event: &DecoderEvent<'_>,
    ) {
        if let Some(activity) = Activity::from_decoder_event(event) {
            self.bursts.record_traffic(model, connection_id, sender, packet_ref, activity);
        }
        self.frames.record_transport_event(model, connection_id, sender, packet_ref, event);
    }

    fn on_event(&mut self, model: &Model, event: &ModelEvent<'_>) {
        match event.kind {
            EventKind::Published { trace_id, .. } => self.messages.register_trace(trace_id),
            EventKind::Delivered { delivery, .. } => self.messages.register_trace(delivery.trace),
            EventKind::TraceEnded(trace) => self.messages.store_trace(trace),
            _ => {}
        }
        self.tags.handle_event(model, event);
        self.meter.record_event(model, event);
    }
}
