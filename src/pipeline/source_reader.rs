//! Decides whether a source is read on the decoder's thread or on one of its own.
//!
//! On two cores, a third thread competes with the analysis and moves every packet through another core's cache. It pays
//! only if reading is a large part of the work, as it is for compressed files and large messages.

use std::time::{Duration, Instant};

use super::huge_pages::HugePageSuspension;
use super::reader_thread::ReaderThread;
use crate::capture::{PacketBatch, PacketSource};

/// The number of threads in the pipeline when the reader has its own.
const PIPELINE_THREAD_COUNT: usize = 3;
/// The share of reading is evaluated only after this time, which spans many batches.
const MIN_EVALUATED_TIME: Duration = Duration::from_millis(3);
/// The reader gets its own thread once it takes more than this fraction of the elapsed time.
const MAX_READ_SHARE: f64 = 0.3;
/// Suspending huge pages costs about 10 ms, which pays only for input that can hold a deep backlog.
const MIN_SIZE_FOR_SUSPENSION: u64 = 64 << 20;
/// The buffers of the pipeline have reached their final size after this many batches.
const WARM_UP_BATCH_COUNT: u64 = 48;

/// Yields the batches of a source, which are the same on either thread.
#[derive(Default)]
pub struct SourceReader {
    /// The source, until it has ended or moved to `thread`.
    source: Option<Box<dyn PacketSource>>,
    thread: Option<ReaderThread>,
    batch: PacketBatch,
    /// The time of the first read.
    start_time: Option<Instant>,
    /// The time spent in the source since `start_time`.
    read_time: Duration,
    batch_count: u64,
    /// This is set during the first [`WARM_UP_BATCH_COUNT`] batches of large files.
    huge_page_suspension: Option<HugePageSuspension>,
}

impl SourceReader {
    /// Creates a reader for regular files, which never block, with `total_size` bytes.
    pub fn from_files(source: Box<dyn PacketSource>, total_size: u64) -> Self {
        let huge_page_suspension = (total_size >= MIN_SIZE_FOR_SUSPENSION).then(HugePageSuspension::start).flatten();
        if std::thread::available_parallelism().is_ok_and(|core_count| core_count.get() >= PIPELINE_THREAD_COUNT) {
            return Self { huge_page_suspension, ..Self::spawn(source, false) };
        }
        Self { source: Some(source), huge_page_suspension, ..Self::default() }
    }

    /// Creates a reader that has its own thread from the start. See [`ReaderThread::spawn`].
    pub fn spawn(source: Box<dyn PacketSource>, is_live: bool) -> Self {
        Self { thread: Some(ReaderThread::spawn(source, is_live)), ..Self::default() }
    }

    /// Returns what [`ReaderThread::receive_batch`] does.
    pub fn receive_batch(&mut self, timeout: Duration) -> Option<&PacketBatch> {
        self.batch_count += 1;
        if self.batch_count == WARM_UP_BATCH_COUNT {
            self.huge_page_suspension = None;
        }
        let now = Instant::now();
        let elapsed = now - *self.start_time.get_or_insert(now);
        let is_read_bound = elapsed > MIN_EVALUATED_TIME && self.read_time > elapsed.mul_f64(MAX_READ_SHARE);
        if let Some(source) = self.source.take_if(|_| is_read_bound) {
            self.thread = Some(ReaderThread::spawn(source, false));
        }
        if let Some(thread) = &mut self.thread {
            return thread.receive_batch(timeout);
        }
        if !self.source.as_mut()?.fill_batch(&mut self.batch) {
            self.source = None;
        }
        self.read_time += now.elapsed();
        Some(&self.batch)
    }
}

#[cfg(test)]
mod tests {
    use std::thread::{self, ThreadId};

    use super::*;

    const BATCH_COUNT: u64 = 20;

    /// Numbers its batches, and takes so long for each that reading dominates.
    struct SlowSource {
        batch_number: u64,
        consumer_thread: ThreadId,
    }

    impl PacketSource for SlowSource {
        fn fill_batch(&mut self, batch: &mut PacketBatch) -> bool {
            self.batch_number += 1;
            batch.input_bytes_read = self.batch_number;
            thread::sleep(MIN_EVALUATED_TIME);
            let has_more = self.batch_number < BATCH_COUNT;
            assert!(has_more || thread::current().id() != self.consumer_thread, "the source has not moved");
            has_more
        }
    }

    #[test]
    fn slow_source_moves_to_a_thread_without_losing_a_batch() {
        let source = Box::new(SlowSource { batch_number: 0, consumer_thread: thread::current().id() });
        let mut reader = SourceReader { source: Some(source), ..SourceReader::default() };
        let timeout = Duration::from_secs(60);
        let numbers = std::iter::from_fn(|| reader.receive_batch(timeout).map(|batch| batch.input_bytes_read));
        assert!(numbers.eq(1..=BATCH_COUNT));
    }
}
