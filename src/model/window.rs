//! Restricts the statistics to the window of `--since`.
//!
//! The model and the rules process the whole input. The statistics that the rules read stay cumulative until the input
//! ends, and are then reduced to their part in the window.

use super::state::Model;
use super::stats::{DeliveryStats, FrameCounts};
use super::window_state::WindowState;
use crate::base::Timestamp;
use crate::capture::WindowStart;

impl Model {
    /// Returns the start of the window, or that of the capture if there is none.
    pub fn get_window_start_time(&self) -> Timestamp {
        self.window.get_start_time().unwrap_or(self.start_time)
    }

    /// Starts the window after the batches that have been applied.
    pub fn start_window(&mut self, start: WindowStart) {
        let open_count = self.connections.values().filter(|connection| connection.ended.is_none()).count();
        self.window = WindowState::Started {
            start,
            earlier_message_count: self.traces.get_message_count(),
            earlier_connection_count: self.connection_count - open_count as u64,
        };
        self.frame_counts = FrameCounts::default();
        self.iter_delivery_stats().for_each(|stats| stats.start_window(start.time));
        for consumer in self.consumers.values_mut() {
            consumer.stats.peak_unacked = consumer.unacked_count;
        }
        for queue in self.topology.queues.values_mut() {
            queue.peak_unacked_count = queue.unacked_count;
        }
        for publisher in self.topology.publishers.values_mut() {
            publisher.stats.start_window(start.time);
        }
    }

    /// Reduces the statistics to their part in the window. No batch may be applied afterwards.
    pub fn restrict_statistics_to_window(&mut self) {
        if self.window.get_start_time().is_some() {
            self.iter_delivery_stats().for_each(DeliveryStats::restrict_to_window);
            self.topology.publishers.values_mut().for_each(|publisher| publisher.stats.restrict_to_window());
        }
    }

    fn iter_delivery_stats(&mut self) -> impl Iterator<Item = &mut DeliveryStats> {
        let evicted = self.topology.queues.values_mut().flat_map(|queue| queue.aggregated_stats.values_mut());
        self.consumers.values_mut().map(|consumer| &mut consumer.stats).chain(evicted)
    }
}
