//! The input loop that every command and the UI share.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::FairMutex;

use super::input::SourceKind;
use super::notices::NoticeLog;
use crate::capture::{PacketBatch, PacketSource, PcapFileWriter};
use crate::pipeline::{BatchSource, DecodeStage, DecodedBatch, PcapRecorder, SourceReader};

/// An idle source yields an empty batch after this time, so that the deadline and the stop flag are checked.
const RECEIVE_TIMEOUT: Duration = Duration::from_millis(100);
/// A pipe is read for this long after a stop request. Ctrl-C also reaches its writer, which then flushes its packets.
const PIPE_DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

const SAVE_ERROR: &str = "cannot save the capture";

type SharedRecorder = Arc<FairMutex<PcapRecorder<PcapFileWriter>>>;

/// Drives a source through the decode stage, and maintains the `-w` file.
pub struct InputDriver {
    receiver: BatchReceiver,
    pcap_recorder: Option<SharedRecorder>,
}

impl InputDriver {
    /// Reads `source` until it ends, `stop_requested` is set, or `max_duration` has
    /// elapsed. `pcap_recorder` must already have been added to the pipeline.
    pub fn new(
        source: Box<dyn PacketSource>,
        source_kind: SourceKind,
        pcap_recorder: Option<SharedRecorder>,
        stop_requested: Arc<AtomicBool>,
        max_duration: Option<Duration>,
    ) -> Self {
        let receiver = BatchReceiver {
            reader: match source_kind {
                SourceKind::Files { total_size } => SourceReader::from_files(source, total_size),
                _ => SourceReader::spawn(source, source_kind == SourceKind::Live),
            },
            source_kind,
            is_saved: pcap_recorder.is_some(),
            stop_requested,
            deadline: max_duration.map(|duration| Instant::now() + duration),
            stop_time: None,
            notices: NoticeLog::default(),
        };
        Self { receiver, pcap_recorder }
    }

    pub fn get_source_kind(&self) -> SourceKind {
        self.receiver.source_kind
    }

    /// Returns the flag that ends the input when it is set.
    pub fn get_stop_flag(&self) -> Arc<AtomicBool> {
        self.receiver.stop_requested.clone()
    }

    /// Replaces the `-w` file with an empty capture. Nothing that can make the run fail to start may follow this call.
    pub fn start_recording(&self) -> Result<()> {
        let Some(recorder) = &self.pcap_recorder else { return Ok(()) };
        recorder.lock().writer.publish_file().context(SAVE_ERROR)
    }

    /// Describes how the input was repaired, and how the `-w` file differs from it.
    pub fn list_notes(&self) -> Vec<String> {
        let mut notes = self.receiver.notices.list_notes();
        if self.pcap_recorder.as_ref().is_some_and(|recorder| recorder.lock().writer.has_wrapped()) {
            let note =
                "the ring has dropped its oldest packets, so packet numbers in the -w file differ from the output";
            notes.push(note.into());
        }
        notes
    }

    /// Decodes the input to its end, passes every decoded batch to `consume`.
    ///
    /// The first error from `consume` or from the `-w` file stops the input, and is returned. `consume` still receives the
    /// batches that were already decoded, and the final one.
    pub fn run(
        &mut self,
        decode_stage: &mut DecodeStage,
        mut consume: impl FnMut(&DecodedBatch) -> Result<()>,
    ) -> Result<()> {
        self.start_recording()?;
        let stop_requested = self.get_stop_flag();
        // The decode stage holds the lock while it writes. A later batch, at the latest the final one, then checks it.
        let check_recorder = || match self.pcap_recorder.as_ref().and_then(|recorder| recorder.try_lock()) {
            Some(recorder) => recorder.check_write_error().context(SAVE_ERROR),
            None => Ok(()),
        };
        let mut first_error = None;
        decode_stage.run(&mut self.receiver, |batch| match check_recorder().and(consume(batch)) {
            Ok(()) => ControlFlow::Continue(()),
            Err(error) => {
                first_error.get_or_insert(error);
                stop_requested.store(true, Relaxed);
                ControlFlow::Break(())
            }
        });
        first_error.map_or(Ok(()), Err)
    }
}

/// A [`BatchSource`] that adds a deadline and a stop flag to a [`SourceReader`].
struct BatchReceiver {
    reader: SourceReader,
    source_kind: SourceKind,
    /// Whether there is a `-w` file.
    is_saved: bool,
    stop_requested: Arc<AtomicBool>,
    /// The end of `--duration`.
    deadline: Option<Instant>,
    /// The time at which `stop_requested` was first observed.
    stop_time: Option<Instant>,
    notices: NoticeLog,
}

impl BatchSource for BatchReceiver {
    fn can_block(&self) -> bool {
        !self.source_kind.is_files()
    }

    fn must_keep_decoding(&self) -> bool {
        self.is_saved
    }

    fn next_batch(&mut self) -> Option<&PacketBatch> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            self.stop_requested.store(true, Relaxed);
        }
        let is_stopped = self.stop_requested.load(Relaxed)
            && match self.source_kind {
                SourceKind::Files { .. } => true,
                SourceKind::Pipe => self.stop_time.get_or_insert_with(Instant::now).elapsed() >= PIPE_DRAIN_TIMEOUT,
                // A live source ends by itself, after it has drained the kernel buffer.
                SourceKind::Live => false,
            };
        if is_stopped {
            return None;
        }
        let batch = self.reader.receive_batch(RECEIVE_TIMEOUT)?;
        self.notices.record_notices(&batch.notices);
        Some(batch)
    }
}
