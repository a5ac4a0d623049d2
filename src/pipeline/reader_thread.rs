//! Runs a packet source on its own thread, so that reading and dissection overlap with decoding.

use std::sync::mpsc::RecvTimeoutError;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::capture::{PacketBatch, PacketSource};
use crate::storage::{BufferConsumer, POOL_SIZE, create_buffer_pool};

/// An interface cannot apply backpressure, so a burst that outpaces the analysis is queued here, up to 128 MiB.
const MAX_LIVE_BATCH_COUNT: usize = 512;
/// The receiver polls for this long before it blocks. That exceeds the time to read a batch from the page cache, and
/// waking the receiver for each batch would take 20% of the reader's time.
const SPIN_DURATION: Duration = Duration::from_micros(60);

/// The receiving end of a thread that fills packet batches ahead of the decode stage.
pub struct ReaderThread {
    consumer: BufferConsumer<PacketBatch>,
    /// The batch that the caller borrows. The next call of [`Self::receive_batch`] releases it.
    current_batch: Option<PacketBatch>,
    /// This is `None` once the thread has been joined.
    thread: Option<JoinHandle<()>>,
}

impl ReaderThread {
    /// Starts reading `source`. The thread exits at the end of the input, or at its next batch after `self` is dropped.
    pub fn spawn(mut source: Box<dyn PacketSource>, is_live: bool) -> Self {
        let max_in_flight = if is_live { MAX_LIVE_BATCH_COUNT } else { POOL_SIZE };
        let (mut producer, consumer) = create_buffer_pool(max_in_flight);
        let thread = std::thread::spawn(move || {
            while let Some(mut batch) = producer.acquire_buffer() {
                let has_more = source.fill_batch(&mut batch);
                if producer.send_buffer(batch).is_err() || !has_more {
                    break;
                }
            }
        });
        Self { consumer, current_batch: None, thread: Some(thread) }
    }

    /// Returns the next batch, an empty batch if `timeout` expires, or `None` at the end of the input.
    pub fn receive_batch(&mut self, timeout: Duration) -> Option<&PacketBatch> {
        static EMPTY_BATCH: PacketBatch = PacketBatch::EMPTY;
        if let Some(batch) = self.current_batch.take() {
            self.consumer.release_buffer(batch);
        }
        match self.wait_for_batch(timeout) {
            Ok(batch) => Some(self.current_batch.insert(batch)),
            Err(RecvTimeoutError::Timeout) => Some(&EMPTY_BATCH),
            Err(RecvTimeoutError::Disconnected) => {
                // A panic in the source must not be mistaken for the end of the input.
                if let Some(Err(panic)) = self.thread.take().map(JoinHandle::join) {
                    std::panic::resume_unwind(panic);
                }
                None
            }
        }
    }

    fn wait_for_batch(&self, timeout: Duration) -> Result<PacketBatch, RecvTimeoutError> {
        let start = Instant::now();
        while start.elapsed() < SPIN_DURATION {
            match self.consumer.try_receive_buffer() {
                Some(batch) => return Ok(batch),
                None => std::thread::yield_now(),
            }
        }
        self.consumer.receive_buffer_timeout(timeout)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    const BATCH_COUNT: u64 = 2_000;

    /// Stores each batch's number in `input_bytes_read`, and also sends it to `fill_sender`.
    struct NumberingSource {
        batch_number: u64,
        fill_sender: Sender<u64>,
    }

    impl PacketSource for NumberingSource {
        fn fill_batch(&mut self, batch: &mut PacketBatch) -> bool {
            self.batch_number += 1;
            batch.input_bytes_read = self.batch_number;
            _ = self.fill_sender.send(self.batch_number);
            self.batch_number < BATCH_COUNT
        }
    }

    #[test]
    fn reads_ahead_up_to_the_limit_and_preserves_order() {
        let timeout = Duration::from_secs(60);
        for (is_live, max_in_flight) in [(false, POOL_SIZE), (true, MAX_LIVE_BATCH_COUNT)] {
            let (fill_sender, fill_receiver) = channel();
            let mut reader = ReaderThread::spawn(Box::new(NumberingSource { batch_number: 0, fill_sender }), is_live);
            for _ in 0..max_in_flight {
                fill_receiver.recv_timeout(timeout).unwrap();
            }
            assert_eq!(fill_receiver.recv_timeout(Duration::from_millis(50)), Err(RecvTimeoutError::Timeout));
            let numbers = std::iter::from_fn(|| reader.receive_batch(timeout).map(|batch| batch.input_bytes_read));
            assert!(numbers.eq(1..=BATCH_COUNT));
        }
    }
}
