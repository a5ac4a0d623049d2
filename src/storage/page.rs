//! A page: consecutive records of a log that are written, compressed and read as one unit.
//!
//! An encoded page consists of the bytes of its records, followed by the length of each as a little-endian `u32`.

use std::ops::{Range, RangeInclusive};

use crate::base::Timestamp;

/// The size in bytes of one entry of an encoded page's length table.
const LENGTH_SIZE: usize = size_of::<u32>();

/// The metadata of a page, which is available without reading its records.
#[derive(Clone, Default)]
pub(super) struct PageSummary {
    pub record_numbers: Range<u64>,
    pub min_time: Timestamp,
    pub max_time: Timestamp,
}

impl PageSummary {
    pub fn get_time_range(&self) -> RangeInclusive<Timestamp> {
        self.min_time..=self.max_time
    }
}

/// A page in memory. Its buffers can be reused for any number of pages.
#[derive(Default)]
pub struct Page {
    pub(super) summary: PageSummary,
    /// The concatenated records, which the length table may follow.
    pub(super) bytes: Vec<u8>,
    /// The offset in `bytes` at which each record ends.
    end_offsets: Vec<usize>,
}

impl Page {
    /// Iterates over the records in the order in which they were appended.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        self.end_offsets.iter().map(move |&end| &self.bytes[std::mem::replace(&mut start, end)..end])
    }

    /// Returns the record with the log-wide `number`, if this page contains it.
    pub(super) fn get(&self, number: u64) -> Option<&[u8]> {
        let index = usize::try_from(number.checked_sub(self.summary.record_numbers.start)?).ok()?;
        let end = *self.end_offsets.get(index)?;
        let start = index.checked_sub(1).map_or(0, |previous| self.end_offsets[previous]);
        Some(&self.bytes[start..end])
    }

    /// Empties the page. The next record will have the number `first_number`.
    pub(super) fn reset_to(&mut self, first_number: u64) {
        self.summary = PageSummary { record_numbers: first_number..first_number, ..PageSummary::default() };
        self.bytes.clear();
        self.end_offsets.clear();
    }

    /// Adds the bytes that `write` appends as one record, and returns the record's number.
    #[inline]
    pub(super) fn append_record(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> u64 {
        write(&mut self.bytes);
        self.end_offsets.push(self.bytes.len());
        self.summary.record_numbers.end += 1;
        self.summary.record_numbers.end - 1
    }

    /// Extends the page's time range to the `time` of the record that is about to be appended.
    #[inline]
    pub(super) fn include_time(&mut self, time: Timestamp) {
        let summary = &mut self.summary;
        summary.min_time = if self.end_offsets.is_empty() { time } else { summary.min_time.min(time) };
        summary.max_time = summary.max_time.max(time);
    }

    /// Appends the length table, which makes `bytes` the encoded page. No record may be appended afterwards.
    pub(super) fn append_length_table(&mut self) {
        let mut start = 0;
        for &end in &self.end_offsets {
            self.bytes.extend_from_slice(&((end - start) as u32).to_le_bytes());
            start = end;
        }
    }

    /// Restores the record boundaries from the encoded page in `bytes`. Returns `None` if the length table does not
    /// match `summary` or the size of the page.
    pub(super) fn parse_length_table(&mut self) -> Option<()> {
        let record_count = (self.summary.record_numbers.end - self.summary.record_numbers.start) as usize;
        let table_offset = self.bytes.len().checked_sub(record_count * LENGTH_SIZE)?;
        let (lengths, _) = self.bytes[table_offset..].as_chunks::<LENGTH_SIZE>();
        let mut end: usize = 0;
        self.end_offsets.clear();
        self.end_offsets.extend(lengths.iter().map(|&length| {
            end = end.saturating_add(u32::from_le_bytes(length) as usize);
            end
        }));
        (end == table_offset).then_some(())
    }

    /// Copies `other` into this page's buffers.
    pub(super) fn copy_from(&mut self, other: &Self) {
        self.summary = other.summary.clone();
        self.bytes.clone_from(&other.bytes);
        self.end_offsets.clone_from(&other.end_offsets);
    }
}
