//! Temporary on-disk storage, and the reuse of buffers between threads.

mod buffer_pool;
mod compressor;
mod page;
mod page_cache;
mod record_log;

pub use buffer_pool::{BufferConsumer, BufferProducer, POOL_SIZE, create_buffer_pool, run_buffer_pipeline};
pub use page::Page;
pub use page_cache::PageCache;
pub use record_log::{RecordLog, RecordLogOptions};
