//! Finds each message by its sequential id: in the model while its trace is in progress, and in a log afterwards.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashSet;

use super::message_row::MessageRow;
use crate::model::{MessageTrace, Model, TraceId};
use crate::storage::RecordLog;

/// The record number of a message whose trace has not ended.
const NOT_STORED: u64 = u64::MAX;
/// The initial capacity of the index. Untouched capacity takes no physical memory, whereas growing the index would copy
/// it while the UI waits for the lock.
const MAX_PREALLOCATED_ENTRIES: usize = 1 << 24;

/// The messages with consecutive sequential ids, up to the newest.
pub struct MessageHistory {
    /// The ended traces, in the order in which they ended.
    log: RecordLog,
    /// The record number in `log` of each message, starting with `first_id`.
    record_numbers: VecDeque<u64>,
    first_id: u64,
    max_message_count: usize,
    /// The sequential ids of the traces that are in the model.
    in_progress: HashSet<u64>,
}

impl MessageHistory {
    pub(super) fn new(log: RecordLog, max_message_count: usize) -> Self {
        Self {
            log,
            record_numbers: VecDeque::with_capacity(max_message_count.min(MAX_PREALLOCATED_ENTRIES) + 1),
            first_id: 1,
            max_message_count,
            in_progress: HashSet::default(),
        }
    }

    pub(super) fn get_log(&self) -> &RecordLog {
        &self.log
    }

    /// Returns the sequential ids of the messages that are listed.
    pub fn get_id_range(&self) -> Range<u64> {
        self.first_id..self.first_id + self.record_numbers.len() as u64
    }

    /// Returns whether the trace of `message_id` can still gain steps.
    pub fn is_in_progress(&self, message_id: u64) -> bool {
        self.in_progress.contains(&message_id)
    }

    fn get_index(&self, message_id: u64) -> Option<usize> {
        self.get_id_range().contains(&message_id).then(|| (message_id - self.first_id) as usize)
    }

    /// Adds the message of `trace_id` if it is new, and evicts the oldest messages if they exceed the limits.
    #[inline]
    pub(super) fn register_trace(&mut self, trace_id: TraceId) {
        let message_id = trace_id.get_number();
        self.in_progress.insert(message_id);
        if message_id < self.get_id_range().end {
            return;
        }
        self.record_numbers.resize((message_id - self.first_id + 1) as usize, NOT_STORED);
        let oldest_record_number = self.log.get_number_range().start;
        // The loop ends at the latest with the new message, since `NOT_STORED` exceeds every record number.
        while self.record_numbers.len() > self.max_message_count || self.record_numbers[0] < oldest_record_number {
            self.record_numbers.pop_front();
            self.first_id += 1;
        }
    }

    /// Writes `trace`, which has ended, to the log unless its message has been evicted.
    pub(super) fn store_trace(&mut self, trace: &MessageTrace) {
        self.in_progress.remove(&trace.sequential_id);
        if let Some(index) = self.get_index(trace.sequential_id) {
            let earlier = self.read_earlier_record(trace);
            let earlier = earlier.as_deref().and_then(MessageRow::decode);
            self.record_numbers[index] =
                self.log.append_record(|page| MessageRow::encode_trace(page, trace, earlier.as_ref()));
        }
    }

    /// Returns the stored record of the trace that `trace` continues.
    fn read_earlier_record(&self, trace: &MessageTrace) -> Option<Vec<u8>> {
        let index = self.get_index(trace.sequential_id).filter(|_| trace.is_continued)?;
        self.log.get(self.record_numbers[index])
    }

    /// Returns the result of `inspect` on the message `message_id`, or `None` if that message is not retained.
    ///
    /// A trace in progress is encoded and decoded too, so that it is redacted exactly as a stored one is.
    pub fn with_message<R>(
        &self,
        model: &Model,
        message_id: u64,
        inspect: impl FnOnce(&MessageRow<'_>) -> R,
    ) -> Option<R> {
        let record = match model.traces.get(TraceId::from_number(message_id)) {
            Some(trace) => {
                let earlier = self.read_earlier_record(trace);
                let mut record = Vec::new();
                MessageRow::encode_trace(&mut record, trace, earlier.as_deref().and_then(MessageRow::decode).as_ref());
                record
            }
            None => self.log.get(self.record_numbers[self.get_index(message_id)?])?,
        };
        MessageRow::decode(&record).map(|row| inspect(&row))
    }
}
