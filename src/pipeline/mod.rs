//! The path from packets to findings, which every command and the UI share.
//!
//! It has up to three threads:
//!
//! 1. A [`SourceReader`] reads and dissects packets into [`PacketBatch`](crate::capture::PacketBatch)es.
//! 2. The [`DecodeStage`] reassembles TCP, decrypts TLS and decodes frames into [`DecodedBatch`]es.
//! 3. The [`AnalysisStage`] applies those to the model, which sends events to the rules and to each [`Observer`].

mod analysis_stage;
mod batch_source;
mod decode_stage;
mod event_dispatcher;
mod external_source;
mod huge_pages;
mod observer;
mod options;
mod packet_stats;
mod pcap_recorder;
mod reader_thread;
mod recorder;
mod skip_log;
mod source_reader;

use std::ops::ControlFlow;
use std::sync::Arc;

pub use analysis_stage::AnalysisStage;
pub use batch_source::BatchSource;
use batch_source::SynchronousReader;
pub use decode_stage::{DecodeStage, DecodedBatch, InputProgress};
pub use external_source::ExternalSource;
pub use observer::{FrameEvent, Observer};
pub use options::PipelineOptions;
pub use packet_stats::PacketStats;
use parking_lot::FairMutex;
pub use pcap_recorder::PcapRecorder;
pub use recorder::Recorder;
pub use source_reader::SourceReader;

use crate::capture::PacketSource;

/// A matching pair of stages. Once observers and recorders are added, each stage can move to its own owner.
pub struct Pipeline {
    pub decode_stage: DecodeStage,
    pub analysis_stage: AnalysisStage,
}

impl Pipeline {
    pub fn new(options: PipelineOptions) -> Self {
        Self { decode_stage: DecodeStage::new(&options), analysis_stage: AnalysisStage::new(options) }
    }

    /// Adds `observer` to the analysis stage, and makes the decode stage retain the frames and events that it selects.
    /// [`AnalysisStage::get_observer`] returns it by its type.
    pub fn add_observer(&mut self, observer: impl Observer) {
        self.decode_stage.enable_events(observer.get_event_mask());
        self.analysis_stage.add_observer(Box::new(observer));
    }

    /// Adds `recorder` to the decode stage, and returns a handle through which other threads can access it.
    pub fn add_recorder<R: Recorder + 'static>(&mut self, recorder: R) -> Arc<FairMutex<R>> {
        let recorder = Arc::new(FairMutex::new(recorder));
        self.decode_stage.add_recorder(recorder.clone());
        recorder
    }

    /// Analyzes all of `source`, which must be finite, and returns the finished analysis.
    pub fn run_to_end(mut self, source: impl PacketSource) -> AnalysisStage {
        self.decode_stage.run(&mut SynchronousReader::new(source), |batch| {
            self.analysis_stage.apply_batch(batch);
            ControlFlow::Continue(())
        });
        self.analysis_stage
    }
}
