//! Time series of message rates, unacked deliveries, latencies and connection activity.
//!
//! Memory use is bounded regardless of the duration of the capture: both the number of series and the number of
//! buckets in each series are limited.

mod activity;
mod series;
mod throughput;

use std::collections::BTreeMap;
use std::time::Duration;

pub use activity::{Activity, ActivitySeries};
use foldhash::HashMap;
use series::Bucket;
pub use series::{SeriesView, TimeSeries};
pub use throughput::{LatencySummary, MessageCounts, ThroughputMeter};

use crate::base::{PacketRef, Side, Timestamp};
use crate::model::{Connection, ConnectionId, ConsumerId, EventKind, EventMask, Model, ModelEvent, QueueId};
use crate::pipeline::{FrameEvent, Observer};
use crate::wire::{DecoderEvent, FrameContent};

/// The HTML page states when this limit or [`MAX_ACTIVITY_SERIES`] has left something without a series.
pub const MAX_QUEUE_SERIES: usize = 200;
pub const MAX_ACTIVITY_SERIES: usize = 4_096;
/// The number of new connections between two scans for series whose connection or queue was evicted.
const CLEANUP_INTERVAL_CONNECTIONS: u64 = 256;

/// An [`Observer`] that records the time series of the HTML report.
#[derive(Default)]
pub struct Timeline {
    /// The series of all messages.
    pub throughput: ThroughputMeter,
    /// The series of the first [`MAX_QUEUE_SERIES`] queues that had a delivery. An evicted queue frees its slot.
    pub queues: HashMap<QueueId, TimeSeries<MessageCounts>>,
    /// Whether a queue had a delivery while `queues` was full.
    pub has_omitted_queues: bool,
    /// The series of up to [`MAX_ACTIVITY_SERIES`] connections, by sequential id. An evicted connection frees its slot.
    pub connection_activity: BTreeMap<u64, ActivitySeries>,
    /// The greatest offset from the start of the window at which anything was recorded.
    duration: Duration,
}

impl Timeline {
    /// Returns the duration that a view from [`TimeSeries::build_view`] must cover to include every sample.
    pub fn get_duration(&self, model: &Model) -> Duration {
        self.duration.max(model.latest_packet.time.duration_since(model.get_window_start_time()))
    }

    /// Extends the timeline to `time` and returns the offset of `time` from the start of the window.
    #[inline]
    fn advance_to(&mut self, model: &Model, time: Timestamp) -> Duration {
        if model.window.is_before(time) {
            return Duration::ZERO;
        }
        let offset = time.duration_since(model.get_window_start_time());
        self.duration = self.duration.max(offset);
        offset
    }

    #[inline]
    fn record_activity(
        &mut self,
        model: &Model,
        connection_id: ConnectionId,
        sender: Side,
        time: Timestamp,
        activity: Activity,
    ) {
        if model.window.is_before(time) {
            return;
        }
        let offset = self.advance_to(model, time);
        if let Some(series) = self.connection_activity.get_mut(&model.connections[connection_id].sequential_id) {
            series.record_activity(sender, offset, activity);
        }
    }

    /// Adds `counts` to the series of the queue that `consumer_id` consumes from.
    #[inline]
    fn record_queue_counts(&mut self, model: &Model, consumer_id: ConsumerId, offset: Duration, counts: MessageCounts) {
        if let Some(queue_id) = model.consumers.get(consumer_id).and_then(|consumer| consumer.queue)
            && let Some(queue) = model.topology.queues.get(queue_id)
        {
            if self.queues.len() == MAX_QUEUE_SERIES && !self.queues.contains_key(&queue_id) {
                self.has_omitted_queues = true;
                return;
            }
            let series = self.queues.entry(queue_id).or_default();
            series.get_bucket_mut(offset).merge(&counts.with_unacked(queue.unacked_count.into()));
        }
    }

    fn add_connection(&mut self, model: &Model, connection: &Connection) {
        if connection.sequential_id.is_multiple_of(CLEANUP_INTERVAL_CONNECTIONS) {
            self.remove_evicted_series(model);
        }
        if self.connection_activity.len() < MAX_ACTIVITY_SERIES {
            self.connection_activity.insert(connection.sequential_id, ActivitySeries::default());
        }
    }

    /// Marks `side` as timed out from the expiry of its heartbeat timeout until `offset`.
    fn record_timeout(&mut self, model: &Model, connection: &Connection, side: Side, offset: Duration) {
        if let Some(last_data) = connection.stats[side].last_data
            && let Some((timeout, _)) = connection.get_heartbeat_timeout(side)
            && let Some(series) = self.connection_activity.get_mut(&connection.sequential_id)
        {
            let expiry_offset = (last_data.time + timeout).duration_since(model.get_window_start_time());
            series.record_timeout(side, expiry_offset, offset);
        }
    }

    fn remove_evicted_series(&mut self, model: &Model) {
        self.queues.retain(|&queue_id, _| model.topology.queues.contains_key(queue_id));
        self.connection_activity.retain(|&sequential_id, _| model.find_connection(sequential_id).is_some());
    }
}

impl Observer for Timeline {
    /// Message frames are not requested, so that the decode stage does not have to copy them.
    fn get_event_mask(&self) -> EventMask {
        EventMask::HEARTBEAT_FRAMES | EventMask::BYTE_COUNTS | EventMask::GAPS
    }

    fn on_frame(&mut self, model: &Model, event: &FrameEvent<'_>) {
        let frame = event.frame;
        if matches!(frame.content, FrameContent::Heartbeat) {
            self.record_activity(model, event.connection, frame.sender, frame.packet_ref.time, Activity::Heartbeat);
        }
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
            self.record_activity(model, connection_id, sender, packet_ref.time, activity);
        }
    }

    fn on_event(&mut self, model: &Model, event: &ModelEvent<'_>) {
        let offset = self.advance_to(model, event.packet_ref.time);
        if let Some((consumer_id, counts)) = self.throughput.record_event(model, event) {
            self.record_queue_counts(model, consumer_id, offset, counts);
        }
        match event.kind {
            EventKind::Connected => self.add_connection(model, &model.connections[event.connection_id]),
            EventKind::Silent { side, .. } if !model.window.is_before(event.packet_ref.time) => {
                self.record_timeout(model, &model.connections[event.connection_id], side, offset);
            }
            EventKind::Tick if self.queues.len() == MAX_QUEUE_SERIES => self.remove_evicted_series(model),
            _ => {}
        }
    }
}
