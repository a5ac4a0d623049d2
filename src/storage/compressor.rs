//! Compresses pages on a dedicated thread, which saves the appending thread about a fifth of its CPU time.

use std::io;

use super::buffer_pool::{BufferProducer, POOL_SIZE, create_buffer_pool};

/// The fastest zstd level that still compresses AMQP frames severalfold.
const COMPRESSION_LEVEL: i32 = -1;

/// The buffers for compressing one page.
#[derive(Default)]
struct CompressionJob {
    input: Vec<u8>,
    output: Vec<u8>,
    error: Option<io::Error>,
}

/// A handle to the compression thread, which exits when the handle is dropped.
pub struct Compressor {
    jobs: BufferProducer<CompressionJob>,
}

impl Compressor {
    /// The number of calls of [`Self::exchange_page`] after which a page's compressed form is returned.
    pub const QUEUE_LENGTH: usize = POOL_SIZE;

    pub fn spawn() -> io::Result<Self> {
        let (jobs, consumer) = create_buffer_pool::<CompressionJob>(Self::QUEUE_LENGTH);
        let mut encoder = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
        std::thread::Builder::new().spawn(move || {
            while let Some(mut job) = consumer.receive_buffer() {
                job.output.clear();
                job.output.reserve(zstd::compress_bound(job.input.len()));
                job.error = encoder.compress_to_buffer(&job.input, &mut job.output).err();
                consumer.release_buffer(job);
            }
        })?;
        Ok(Self { jobs })
    }

    /// Queues a copy of `encoded_page` for compression, and replaces `output` with the compressed form of the page that
    /// was queued [`Self::QUEUE_LENGTH`] calls earlier, waiting for it if necessary. The first calls leave `output`
    /// empty.
    pub fn exchange_page(&mut self, encoded_page: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        let thread_error = || io::Error::other("the compression thread has exited");
        let mut job = self.jobs.acquire_buffer().ok_or_else(thread_error)?;
        let error = job.error.take();
        output.clear();
        std::mem::swap(&mut job.output, output);
        job.input.clear();
        job.input.extend_from_slice(encoded_page);
        self.jobs.send_buffer(job).map_err(|_| thread_error())?;
        error.map_or(Ok(()), Err)
    }
}
