//! The `extract` command's output: selected connections as a redacted and annotated pcapng file.
//!
//! No original packet is copied. An extract is made in three passes:
//!
//! 1. During the analysis, [`SegmentSpool`] stores every segment that may be AMQP, because [`ConnectionSelector`] can
//!    choose the connections only at the end.
//! 2. `Scrubber` decodes the selected connections again. It writes the bytes that the decoder has understood, with
//!    their secrets replaced, to `ScrubbedStreams` at their stream offsets. All other bytes there are fill bytes.
//! 3. `PcapngBuilder` builds each packet from its stored header and its range of a scrubbed stream. A retransmitted
//!    byte therefore gets the same replacement as the original.

mod allowlist;
mod context;
mod direction;
mod extractor;
mod frame_sink;
mod messages;
mod pcapng;
mod pseudonymizer;
mod redaction_policy;
mod scrubber;
mod segment_log;
mod selection;
mod spool;
mod stream_buffer;
mod streams;
mod undecoded;

pub use context::KeptContent;
pub use extractor::{ExtractSummary, Extractor};
pub use selection::{ConnectionSelection, ConnectionSelector, SelectionMode};
pub use spool::SegmentSpool;
