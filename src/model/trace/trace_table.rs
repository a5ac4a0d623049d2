//! The complete traces: of every message if an observer needs them, and otherwise of those that a finding may cite.
//!
//! A trace starts in the `recent` queue. When it reaches the front, it ends if it is finished, and otherwise waits
//! until it gets another step. No count or latency depends on this table.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;

use super::destinations::DestinationTable;
use super::message_trace::{Hold, MessageTrace};
use super::observation::Observation;
use crate::base::{Limit, Timestamp, cpu_cache};
use crate::model::ids::TraceId;

/// A finished trace is retained until this many newer ones exist, because an unknown queue may deliver it too.
const MAX_RECENT_TRACES: usize = 8_192;
/// Beyond this total size, the oldest traces with [`Hold::Possible`] end.
const MAX_SPECULATIVE_SIZE_BYTES: usize = 32 << 20;
/// The total size of the traces if only findings need them.
const MAX_EVIDENCE_SIZE_BYTES: usize = 8 << 20;
/// A trace with [`Hold::Possible`] ends after this multiple of the idle timeout.
const POSSIBLE_HOLD_TIMEOUT_FACTOR: u32 = 20;
/// The number of waiting traces that can be checked again for each second, in addition to one for each new trace.
const RECHECKS_PER_SECOND: usize = 1_024;
/// The maximum number of ended traces whose allocations are retained for reuse.
const MAX_POOLED_TRACES: usize = 256;
/// The index in the queue of the trace to prefetch.
const PREFETCH_DISTANCE: usize = 6;
/// The estimated size of a trace's table entries and allocator overhead.
const TRACE_OVERHEAD_BYTES: usize = 96;

#[derive(Default)]
pub(super) struct TraceTable {
    /// Whether every message gets a trace.
    pub is_complete: bool,
    /// Whether `Limit::TraceMemory` has ended a trace that was not finished.
    pub has_overflowed: bool,
    traces: HashMap<TraceId, Box<MessageTrace>>,
    /// Each entry has the start of its idle timeout.
    recent: VecDeque<(TraceId, Timestamp)>,
    waiting: BTreeSet<(Hold, TraceId)>,
    recheck_credit: usize,
    total_size_bytes: usize,
    #[expect(clippy::vec_box, reason = "the boxes move in and out of `traces`")]
    pool: Vec<Box<MessageTrace>>,
}

impl TraceTable {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.traces.is_empty()
    }

    #[inline]
    pub fn get(&self, trace_id: TraceId) -> Option<&MessageTrace> {
        self.traces.get(&trace_id).map(|trace| &**trace)
    }

    pub fn iter(&self) -> impl Iterator<Item = &MessageTrace> {
        self.traces.values().map(|trace| &**trace)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut MessageTrace> {
        self.traces.values_mut().map(|trace| &mut **trace)
    }

    /// Returns the trace `trace_id` for a change at `now`, and moves it back to the recent queue if it is waiting.
    pub fn get_mut(&mut self, trace_id: TraceId, now: Timestamp) -> Option<&mut MessageTrace> {
        let trace = self.traces.get_mut(&trace_id)?;
        if let Some(hold) = trace.hold.take() {
            self.waiting.remove(&(hold, trace_id));
            self.recent.push_back((trace_id, now));
        }
        Some(trace)
    }

    /// Adds a trace without steps for the observed message, which must not have one.
    pub fn insert(&mut self, trace_id: TraceId, observation: &Observation) -> &mut MessageTrace {
        let mut trace = self.pool.pop().unwrap_or_default();
        trace.reset(trace_id, observation.vhost_key, observation.message);
        trace.size_bytes = size_of::<MessageTrace>() + TRACE_OVERHEAD_BYTES + trace.message.get_heap_size();
        self.total_size_bytes += trace.size_bytes;
        self.recheck_credit += 1;
        self.recent.push_back((trace_id, observation.packet_ref.time));
        self.traces.entry(trace_id).or_insert(trace)
    }

    /// Removes the next trace that is due to end. The caller should pass it to [`Self::recycle`] after use.
    pub fn pop_due(
        &mut self,
        destinations: &DestinationTable,
        now: Timestamp,
        idle_timeout: Option<Duration>,
    ) -> Option<Box<MessageTrace>> {
        let (max_speculative_size, max_size) = if self.is_complete {
            (MAX_SPECULATIVE_SIZE_BYTES, Limit::TraceMemory.get_value())
        } else {
            (MAX_EVIDENCE_SIZE_BYTES, MAX_EVIDENCE_SIZE_BYTES)
        };
        let is_idle = |time| idle_timeout.is_some_and(|timeout| now.differs_by_more_than(time, timeout));
        while let Some(&(trace_id, time)) = self.recent.front() {
            let is_full = self.recent.len() > MAX_RECENT_TRACES
                || (self.total_size_bytes > max_speculative_size && self.waiting.len() < self.recent.len());
            if !is_full && !is_idle(time) {
                break;
            }
            self.recent.pop_front();
            if let Some(upcoming) = self.recent.get(PREFETCH_DISTANCE).and_then(|&(id, _)| self.get(id)) {
                cpu_cache::prefetch::<MessageTrace>(upcoming);
            }
            let trace = self.traces.get_mut(&trace_id)?;
            trace.hold = update_hold(trace, destinations);
            if let Some(hold) = trace.hold {
                self.waiting.insert((hold, trace_id));
            } else if is_full || is_idle(trace.get_last_step_time()) {
                return self.remove(trace_id);
            } else {
                self.recent.push_back((trace_id, trace.get_last_step_time()));
            }
        }

        let &(hold, trace_id) = self.waiting.first()?;
        let is_due = match hold {
            Hold::Possible => {
                let last_step_time = self.traces[&trace_id].get_last_step_time();
                let timeout = idle_timeout.map(|timeout| timeout.saturating_mul(POSSIBLE_HOLD_TIMEOUT_FACTOR));
                self.total_size_bytes > max_speculative_size
                    || timeout.is_some_and(|timeout| now.differs_by_more_than(last_step_time, timeout))
            }
            Hold::Pending => self.total_size_bytes > max_size,
        };
        if !is_due {
            return None;
        }
        self.waiting.pop_first();
        self.has_overflowed |= hold == Hold::Pending && self.is_complete;
        self.remove(trace_id)
    }

    fn remove(&mut self, trace_id: TraceId) -> Option<Box<MessageTrace>> {
        let trace = self.traces.remove(&trace_id)?;
        self.total_size_bytes -= trace.size_bytes;
        Some(trace)
    }

    /// Adds the credit of one second, and returns whether [`Self::recheck_waiting`] is amortized.
    pub fn is_recheck_due(&mut self) -> bool {
        self.recheck_credit += RECHECKS_PER_SECOND;
        self.recheck_credit >= self.waiting.len()
    }

    /// Moves the waiting traces whose hold has changed without a step, as after a purge, back to the recent queue.
    pub fn recheck_waiting(&mut self, destinations: &DestinationTable) {
        self.recheck_credit = 0;
        self.waiting.retain(|&(hold, trace_id)| {
            let Some(trace) = self.traces.get_mut(&trace_id) else { return false };
            let is_unchanged = update_hold(trace, destinations) == Some(hold);
            if !is_unchanged {
                trace.hold = None;
                self.recent.push_back((trace_id, trace.get_last_step_time()));
            }
            is_unchanged
        });
    }

    /// Removes from all traces the pending copies that their queues have dropped.
    pub fn drop_stale_copies(&mut self, destinations: &DestinationTable) {
        for trace in self.iter_mut() {
            drop_stale_copies(trace, destinations);
        }
    }

    /// Retains the allocations of the ended `trace` for reuse, unless its lists have outgrown their inline storage.
    pub fn recycle(&mut self, trace: Box<MessageTrace>) {
        if self.pool.len() < MAX_POOLED_TRACES && !trace.steps.spilled() && !trace.copies.spilled() {
            trace.message.prefetch_text();
            self.pool.push(trace);
        }
    }
}

/// Ends the copies of `trace` that were waiting in a queue when it was purged or deleted.
fn drop_stale_copies(trace: &mut MessageTrace, destinations: &DestinationTable) {
    trace.drop_requeued_copies(|queue| destinations.get_progress(queue).emptied_time);
    if let Some(publish) = trace.publish {
        trace.drop_pending_copies(|queue| publish.last_trace_id <= destinations.get_progress(queue).emptied_at);
    }
}

/// Returns why `trace` is not finished, including the queues that are known to lag behind it.
fn update_hold(trace: &mut MessageTrace, destinations: &DestinationTable) -> Option<Hold> {
    drop_stale_copies(trace, destinations);
    let trace_id = TraceId::from_number(trace.sequential_id);
    let stream = trace.stream_key.and_then(|stream_key| destinations.find_stream(stream_key));
    let stream_hold = stream.and_then(|stream| {
        if trace_id > stream.horizons.lagging {
            Some(Hold::Pending)
        } else {
            (trace.publish.is_some() && trace_id > stream.horizons.uncorrelated).then_some(Hold::Possible)
        }
    });
    trace.get_hold().max(stream_hold)
}
