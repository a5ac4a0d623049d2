//! Releases records.
//!
//! The newest records stay in a window whatever their state, for duplicates and for queues that are not known yet. A
//! record that leaves the window while a delivery or a reply is awaited becomes overdue and stays. Beyond the limit,
//! the streams with the most overdue records retain only a sample of them, which is selected by identity.

use super::destinations::DestinationKind;
use super::log::MessageLog;
use super::record::{RecordFlags, RecordId};

/// The number of most recent messages among which a duplicate is found.
const WINDOW_LENGTH: usize = 1 << 18;
/// A scan of all records waits until changes amount to this fraction of them, as a divisor.
const SCAN_AMORTIZATION: usize = 8;
/// The minimum number of changes between two scans of any kind.
const MIN_SCAN_INTERVAL: usize = 4_096;
/// The position in the window of the record whose index entry is prefetched.
const PREFETCH_DISTANCE: usize = 8;

impl MessageLog {
    /// Releases the records that are due. `limit` is the number of overdue records up to which none is sampled.
    #[inline]
    pub fn release_due_records(&mut self, limit: usize) {
        let window_length = WINDOW_LENGTH.min(limit);
        // Doubling would end at twice the length, and a ring buffer touches all of its capacity.
        if self.window.len() >= MIN_SCAN_INTERVAL && self.window.capacity() < window_length {
            self.window.reserve_exact(window_length + MIN_SCAN_INTERVAL - self.window.len());
        }
        while (self.window.len() - self.secondary_count > window_length || self.secondary_count > window_length)
            && let Some(id) = self.window.pop_front()
        {
            if let Some(&upcoming_id) = self.window.get(PREFETCH_DISTANCE) {
                self.records.prefetch(self.records[upcoming_id].identity);
            }
            self.remove_from_window(id);
        }

        let scan_interval = (self.records.get_slot_count() / SCAN_AMORTIZATION).max(MIN_SCAN_INTERVAL);
        let sweep_interval = scan_interval.min(limit / SCAN_AMORTIZATION);
        if self.overdue_count > self.schedule.overdue_count_after_sweep + sweep_interval {
            self.sweep_overdue_records(limit);
        }
        let added_origin_count = self.origins.0.len() - self.schedule.origin_count_after_collection;
        if added_origin_count + self.destinations.added_count > scan_interval + self.destinations.destinations.len() / 2
        {
            self.collect_unused_entries();
        }
    }

    #[inline]
    fn remove_from_window(&mut self, id: RecordId) {
        match self.schedule.releases_until_horizon_update.checked_sub(1) {
            Some(remaining_count) => self.schedule.releases_until_horizon_update = remaining_count,
            None => {
                self.schedule.releases_until_horizon_update = self.destinations.update_horizons().max(MIN_SCAN_INTERVAL)
            }
        }
        self.secondary_count -= usize::from(self.records[id].has_flag(RecordFlags::SECONDARY));
        if self.records.can_release(id) && !self.should_retain(id) {
            self.prepare_release(id);
            self.records.release(id);
        } else {
            self.records[id].flags.insert(RecordFlags::OVERDUE);
            self.overdue_count += 1;
            self.get_stream_mut(id).overdue_count += 1;
        }
    }

    #[inline]
    fn should_retain(&self, id: RecordId) -> bool {
        self.is_awaited(id) && self.records[id].identity.is_in_sample(self.get_stream(id).sample_shift)
    }

    /// Releases `id` if it is overdue and a delivery or a reply has just finished it.
    #[inline]
    pub fn release_if_finished(&mut self, id: RecordId) {
        let record = &self.records[id];
        // The first test avoids a scan of all bound queues for each delivery of a fan-out.
        if record.has_flag(RecordFlags::OVERDUE)
            && (record.has_flag(RecordFlags::BOUND_COPIES_DELIVERED)
                || self.get_destination(id).bound_queues.is_empty())
            && self.records.can_release(id)
            && !self.is_awaited(id)
        {
            self.prepare_release(id);
            self.records.release(id);
        }
    }

    /// Updates the counts for the release of `id`.
    #[inline]
    fn prepare_release(&mut self, id: RecordId) {
        let trace_id = self.get_trace_id(id);
        let record = self.records[id];
        if record.has_flag(RecordFlags::PUBLISHED) {
            if self.get_stream(id).sample_shift > 0 && self.is_awaited(id) {
                self.count_unsampled(id);
            }
            let stream = self.get_stream_mut(id);
            stream.last_released = stream.last_released.max(trace_id);
        }
        if record.has_flag(RecordFlags::OVERDUE) {
            self.overdue_count -= 1;
            self.schedule.overdue_count_after_sweep = self.schedule.overdue_count_after_sweep.min(self.overdue_count);
            self.get_stream_mut(id).overdue_count -= 1;
        }
        self.delivered_copies.clear(id, &mut self.records[id]);
    }

    /// Records that the awaited record `id` is not in the sample, so that its deliveries can be recognized.
    #[cold]
    fn count_unsampled(&mut self, id: RecordId) {
        let trace_id = self.get_trace_id(id);
        let stream = self.get_stream_mut(id);
        stream.last_unsampled = stream.last_unsampled.max(trace_id);
        let destination = self.get_destination(id);
        let publisher = destination.publisher;
        if destination.kind == DestinationKind::Request && self.unsampled_requesters.last() != Some(&publisher) {
            self.unsampled_requesters.push(publisher);
        }
        for queue_id in self.iter_pending_queues(id).collect::<smallvec::SmallVec<[_; 4]>>() {
            if let Some(progress) = self.destinations.get_progress_mut(Some(queue_id)) {
                progress.unsampled_count += 1;
            }
        }
    }

    /// Releases the overdue records that are no longer awaited, and then samples until at most `limit` remain.
    #[cold]
    fn sweep_overdue_records(&mut self, limit: usize) {
        self.destinations.update_horizons();
        for (_, stream) in &mut self.destinations.streams {
            if stream.overdue_count == 0 {
                stream.sample_shift = 0;
            }
        }
        self.release_unretained_records();
        while self.overdue_count > limit {
            let streams = &mut self.destinations.streams;
            let max_count = streams.iter().map(|(_, stream)| stream.overdue_count).max().unwrap_or(0);
            for (_, stream) in streams.iter_mut().filter(|(_, stream)| 2 * stream.overdue_count > max_count) {
                stream.sample_shift += 1;
                stream.max_sample_shift = stream.max_sample_shift.max(stream.sample_shift);
            }
            self.release_unretained_records();
        }
        self.schedule.overdue_count_after_sweep = self.overdue_count;
    }

    fn release_unretained_records(&mut self) {
        let all_ids = (0..self.records.get_slot_count()).map(RecordId::from_index);
        let ids: Vec<_> =
            all_ids.filter(|&id| self.records[id].has_flag(RecordFlags::OVERDUE) && !self.should_retain(id)).collect();
        for &id in &ids {
            self.prepare_release(id);
        }
        self.records.release_all(&ids);
    }

    /// Frees the origins and the destinations that no record refers to.
    #[cold]
    fn collect_unused_entries(&mut self) {
        let mut is_origin_used = vec![false; self.origins.0.capacity()];
        let mut is_destination_used = vec![false; self.destinations.destinations.capacity()];
        for record in self.records.iter() {
            is_origin_used[record.origin.get()] = true;
            is_destination_used[record.destination.get()] = true;
        }
        self.origins.0.retain(|index, _| is_origin_used[index]);
        self.destinations.retain_destinations(|index| is_destination_used[index]);
        self.schedule.origin_count_after_collection = self.origins.0.len();
        self.collection_count += 1;
    }
}
