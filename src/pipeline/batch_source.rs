//! The input interface of the decode stage.

use crate::capture::{PacketBatch, PacketSource};

/// Lends packet batches to [`DecodeStage::run`](super::DecodeStage::run), one at a time.
pub trait BatchSource: Send {
    /// Returns whether the input can be idle, as a pipe or an interface can. If so, each batch is forwarded to the
    /// analysis stage at once, and not combined with later ones.
    fn can_block(&self) -> bool;

    /// Returns whether decoding must continue while the analysis stage is blocked, as it is when nothing reads the
    /// output. This applies if packets are being saved.
    fn must_keep_decoding(&self) -> bool {
        false
    }

    /// Returns the next batch, or `None` at the end of the input. An idle source must return an empty batch
    /// periodically, so that the stage can be stopped.
    fn next_batch(&mut self) -> Option<&PacketBatch>;
}

/// A [`BatchSource`] that reads a finite [`PacketSource`] on the calling thread.
pub(super) struct SynchronousReader<S> {
    source: S,
    batch: PacketBatch,
    has_more: bool,
}

impl<S> SynchronousReader<S> {
    pub fn new(source: S) -> Self {
        Self { source, batch: PacketBatch::default(), has_more: true }
    }
}

impl<S: PacketSource> BatchSource for SynchronousReader<S> {
    fn can_block(&self) -> bool {
        false
    }

    fn next_batch(&mut self) -> Option<&PacketBatch> {
        if !self.has_more {
            return None;
        }
        self.has_more = self.source.fill_batch(&mut self.batch);
        Some(&self.batch)
    }
}
