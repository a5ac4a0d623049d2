//! A pool of reusable buffers that a producer thread fills and a consumer thread drains, in order.
//!
//! Buffers are reused because the allocator is slow to recycle memory that another thread has freed.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SendError, Sender, channel};
use std::time::Duration;

/// The number of buffers that a pool retains: enough to absorb jitter on either thread, and few enough to stay in the
/// CPU cache.
pub const POOL_SIZE: usize = 4;

/// Creates both ends of a pool in which at most `max_in_flight` buffers are acquired and not yet released.
///
/// Buffers in excess of [`POOL_SIZE`] are allocated on demand, and freed once they are idle. If `max_in_flight` equals
/// [`POOL_SIZE`], no buffer is ever freed and the buffers rotate in a fixed order.
pub fn create_buffer_pool<T: Default>(max_in_flight: usize) -> (BufferProducer<T>, BufferConsumer<T>) {
    let (filled_sender, filled_receiver) = channel();
    let (released_sender, released_receiver) = channel();
    let producer = BufferProducer {
        filled_sender,
        released_receiver,
        idle_buffers: std::iter::repeat_with(T::default).take(POOL_SIZE).collect(),
        in_flight_count: 0,
        max_in_flight,
    };
    (producer, BufferConsumer { filled_receiver, released_sender: Some(released_sender) })
}

/// The end of a pool that acquires, fills and sends buffers.
pub struct BufferProducer<T> {
    filled_sender: Sender<T>,
    released_receiver: Receiver<T>,
    idle_buffers: VecDeque<T>,
    in_flight_count: usize,
    max_in_flight: usize,
}

impl<T: Default> BufferProducer<T> {
    /// Returns the longest-idle buffer, with the contents that the consumer left in it.
    ///
    /// Blocks while `max_in_flight` buffers are in flight, and returns `None` if the consumer will release no more.
    pub fn acquire_buffer(&mut self) -> Option<T> {
        if self.in_flight_count == self.max_in_flight {
            let buffer = self.released_receiver.recv().ok()?;
            self.reclaim_buffer(buffer);
        }
        while let Ok(buffer) = self.released_receiver.try_recv() {
            self.reclaim_buffer(buffer);
        }
        self.in_flight_count += 1;
        Some(self.idle_buffers.pop_front().unwrap_or_default())
    }

    fn reclaim_buffer(&mut self, buffer: T) {
        self.in_flight_count -= 1;
        if self.idle_buffers.len() < POOL_SIZE {
            self.idle_buffers.push_back(buffer);
        }
    }

    /// Queues `buffer` for the consumer without blocking. Fails if the consumer was dropped.
    pub fn send_buffer(&self, buffer: T) -> Result<(), SendError<T>> {
        self.filled_sender.send(buffer)
    }
}

/// The end of a pool that receives, drains and releases buffers.
pub struct BufferConsumer<T> {
    filled_receiver: Receiver<T>,
    /// This is `None` after [`Self::stop_producer`].
    released_sender: Option<Sender<T>>,
}

impl<T> BufferConsumer<T> {
    /// Blocks until the next buffer arrives. Returns `None` once the producer was dropped and the queue is empty.
    pub fn receive_buffer(&self) -> Option<T> {
        self.filled_receiver.recv().ok()
    }

    /// Returns the next buffer if one is already queued.
    pub fn try_receive_buffer(&self) -> Option<T> {
        self.filled_receiver.try_recv().ok()
    }

    /// Blocks until the next buffer arrives, `timeout` expires, or the producer is dropped.
    pub fn receive_buffer_timeout(&self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        self.filled_receiver.recv_timeout(timeout)
    }

    /// Returns `buffer` to the producer, or drops it if the producer was stopped or dropped.
    pub fn release_buffer(&self, buffer: T) {
        if let Some(sender) = &self.released_sender {
            _ = sender.send(buffer);
        }
    }

    /// Releases no further buffers, so that the producer ends when it runs out. Queued buffers can still be received.
    pub fn stop_producer(&mut self) {
        self.released_sender = None;
    }
}

/// Calls `fill` on a second thread until it returns [`ControlFlow::Break`], and passes each buffer for which it
/// returned [`ControlFlow::Continue`] to `drain` on this thread, in order. A buffer returns to `fill` as `drain` left
/// it.
///
/// After `drain` returns [`ControlFlow::Break`], it still receives up to `POOL_SIZE - 1` buffers, so that no filled
/// buffer is lost. A panic in `fill` is resumed on this thread.
pub fn run_buffer_pipeline<T: Default + Send>(
    mut fill: impl FnMut(&mut T) -> ControlFlow<()> + Send,
    mut drain: impl FnMut(&mut T) -> ControlFlow<()>,
) {
    std::thread::scope(|scope| {
        // The consumer is created inside the scope so that a panic in `drain` drops it, which unblocks the producer.
        let (mut producer, mut consumer) = create_buffer_pool(POOL_SIZE);
        let producer_thread = scope.spawn(move || {
            while let Some(mut buffer) = producer.acquire_buffer() {
                if fill(&mut buffer).is_break() || producer.send_buffer(buffer).is_err() {
                    break;
                }
            }
        });
        while let Some(mut buffer) = consumer.receive_buffer() {
            if drain(&mut buffer).is_break() {
                consumer.stop_producer();
            }
            consumer.release_buffer(buffer);
        }
        if let Err(panic) = producer_thread.join() {
            std::panic::resume_unwind(panic);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends the numbers 1 to 1,000 through a pipeline whose consumer breaks at `break_number`. Returns the last number
    /// that was filled, and the numbers that were drained.
    fn run_number_pipeline(break_number: usize) -> (usize, Vec<usize>) {
        let mut last_filled = 0;
        let mut drained = Vec::new();
        let fill = |buffer: &mut usize| {
            if last_filled == 1000 {
                return ControlFlow::Break(());
            }
            last_filled += 1;
            *buffer = last_filled;
            ControlFlow::Continue(())
        };
        run_buffer_pipeline(fill, |&mut number| {
            drained.push(number);
            if number == break_number { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        (last_filled, drained)
    }

    #[test]
    fn pipeline_preserves_order() {
        assert_eq!(run_number_pipeline(0), (1000, (1..=1000).collect()));
    }

    #[test]
    fn pipeline_drains_every_filled_buffer_after_a_break() {
        let last_filled = 10 + POOL_SIZE - 1;
        assert_eq!(run_number_pipeline(10), (last_filled, (1..=last_filled).collect()));
    }

    #[test]
    #[should_panic = "fill failed"]
    fn pipeline_propagates_a_producer_panic() {
        run_buffer_pipeline(|(): &mut ()| panic!("fill failed"), |()| ControlFlow::Continue(()));
    }

    #[test]
    fn pool_frees_excess_buffers_after_a_burst() {
        let (mut producer, consumer) = create_buffer_pool::<usize>(100);
        for number in 1..=100 {
            assert_eq!(producer.acquire_buffer(), Some(0));
            producer.send_buffer(number).unwrap();
        }
        while let Some(buffer) = consumer.try_receive_buffer() {
            consumer.release_buffer(buffer);
        }
        let acquired: Vec<_> = (0..6).filter_map(|_| producer.acquire_buffer()).collect();
        assert_eq!(acquired, [1, 2, 3, 4, 0, 0]);
    }
}
