//! A typed view of a [`RecordLog`] that is written once and then replayed in order.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::{ControlFlow, Range};

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use crate::storage::{Page, RecordLog, RecordLogOptions, run_buffer_pipeline};

/// A batch of extended records is sent to the consumer once it has this many bytes.
const BATCH_SIZE: usize = 256 << 10;

/// A log in which each record is a fixed-size `Header` followed by any number of bytes.
pub struct SegmentLog<Header> {
    log: RecordLog,
    header_type: PhantomData<Header>,
}

impl<Header: Pod + Send> SegmentLog<Header> {
    /// Creates an empty log in `file`, which must be open for reading and writing.
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { log: RecordLog::new(file, RecordLogOptions::default())?, header_type: PhantomData })
    }

    /// Appends a record. Fails if this or any earlier write to the file has failed.
    #[inline]
    pub fn append_record(&mut self, header: &Header, bytes: &[u8]) -> io::Result<()> {
        self.log.append_record(|page| {
            page.extend_from_slice(bytes_of(header));
            page.extend_from_slice(bytes);
        });
        self.log.check_write_error()
    }

    /// Passes each record to `consume`, while a second thread reads the file.
    pub fn replay_records(&mut self, mut consume: impl FnMut(&Header, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let log = &mut self.log;
        let mut page_indexes = 0..log.get_page_count();
        run_fallible_pipeline(
            |page: &mut Page| match page_indexes.next() {
                Some(page_index) => log.read_page(page_index, page).map(ControlFlow::Continue),
                None => Ok(ControlFlow::Break(())),
            },
            |page| page.iter().map(split_record).try_for_each(|(header, bytes)| consume(&header, bytes)),
        )
    }

    /// Replays like [`Self::replay_records`], but first lets `extend` append to each record's bytes on the second
    /// thread.
    pub fn replay_extended_records(
        &mut self,
        mut extend: impl FnMut(&Header, &mut Vec<u8>) -> io::Result<()> + Send,
        mut consume: impl FnMut(&Header, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let log = &mut self.log;
        let mut page_indexes = 0..log.get_page_count();
        let mut page = Page::default();
        // An extended page can be far larger than a batch, so a batch may end before its page does.
        let mut next_record_index = None;
        let fill_batch = |batch: &mut RecordBatch<Header>| {
            let first_record_index = match next_record_index.take() {
                Some(record_index) => record_index,
                None => {
                    let Some(page_index) = page_indexes.next() else { return Ok(ControlFlow::Break(())) };
                    log.read_page(page_index, &mut page)?;
                    0
                }
            };
            batch.records.clear();
            batch.bytes.clear();
            for (record_index, record) in page.iter().enumerate().skip(first_record_index) {
                if batch.bytes.len() >= BATCH_SIZE {
                    next_record_index = Some(record_index);
                    break;
                }
                let (header, bytes) = split_record(record);
                let start = batch.bytes.len();
                batch.bytes.extend_from_slice(bytes);
                extend(&header, &mut batch.bytes)?;
                batch.records.push((header, start..batch.bytes.len()));
            }
            Ok(ControlFlow::Continue(()))
        };
        run_fallible_pipeline(fill_batch, |batch| {
            batch.records.iter().try_for_each(|(header, range)| consume(header, &batch.bytes[range.clone()]))
        })
    }
}

#[inline]
fn split_record<Header: Pod>(record: &[u8]) -> (Header, &[u8]) {
    let (header, bytes) = record.split_at(size_of::<Header>());
    (pod_read_unaligned(header), bytes)
}

/// Extended records in transit between the two threads.
struct RecordBatch<Header> {
    /// Each header with its range in `bytes`.
    records: Vec<(Header, Range<usize>)>,
    bytes: Vec<u8>,
}

impl<Header> Default for RecordBatch<Header> {
    fn default() -> Self {
        Self { records: Vec::new(), bytes: Vec::new() }
    }
}

/// Runs [`run_buffer_pipeline`] until `fill` breaks or either function fails. An error of `drain` takes precedence.
fn run_fallible_pipeline<Buffer: Default + Send>(
    mut fill: impl FnMut(&mut Buffer) -> io::Result<ControlFlow<()>> + Send,
    mut drain: impl FnMut(&Buffer) -> io::Result<()>,
) -> io::Result<()> {
    let mut fill_result = Ok(());
    let mut drain_result = Ok(());
    run_buffer_pipeline(
        |buffer| {
            fill(buffer).unwrap_or_else(|error| {
                fill_result = Err(error);
                ControlFlow::Break(())
            })
        },
        |buffer| {
            // The buffers that were in flight when `drain` failed still arrive, and are ignored.
            if drain_result.is_ok() {
                drain_result = drain(buffer);
            }
            if drain_result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        },
    );
    drain_result.and(fill_result)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD_COUNT: u64 = 30_000;

    fn create_filled_log() -> SegmentLog<u64> {
        let mut log = SegmentLog::new(tempfile::tempfile().unwrap()).unwrap();
        for number in 0..RECORD_COUNT {
            log.append_record(&number, &[number as u8]).unwrap();
        }
        log
    }

    #[test]
    fn extended_records_arrive_in_order_across_pages_and_batches() {
        let mut expected_number = 0;
        let extend = |&number: &u64, bytes: &mut Vec<u8>| {
            bytes.resize(bytes.len() + 100, !number as u8);
            Ok(())
        };
        let consume = |&number: &u64, bytes: &[u8]| {
            assert_eq!((number, bytes.len()), (expected_number, 101));
            assert_eq!((bytes[0], bytes[100]), (number as u8, !number as u8));
            expected_number += 1;
            Ok(())
        };
        create_filled_log().replay_extended_records(extend, consume).unwrap();
        assert_eq!(expected_number, RECORD_COUNT);
    }

    #[test]
    fn replay_stops_at_the_first_error() {
        let mut call_count = 0;
        let result = create_filled_log().replay_records(|_, _| {
            call_count += 1;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert_eq!((result.unwrap_err().kind(), call_count), (io::ErrorKind::StorageFull, 1));
    }
}
