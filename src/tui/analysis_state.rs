//! The state that the analysis thread and the UI thread share behind one lock.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::FairMutex;

use crate::base::{PacketRef, Timestamp};
use crate::capture::{Packet, PacketBatch, RingPcapWriter};
use crate::history::{History, MAX_STORED_BODY_LENGTH};
use crate::pipeline::{AnalysisStage, DecodeStage, PcapRecorder, Pipeline, PipelineOptions, Recorder};
use crate::report::InputNames;
use crate::stream::DetectionState;

/// The number of bytes of recent packets that are retained for saving, if the input is not a file.
const RECENT_PACKETS_CAPACITY: u64 = 64 << 20;

/// The type of the packet source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InputKind {
    /// Capture files, with their total size in bytes.
    Files(u64),
    Pipe,
    /// A network interface, with a description of the traffic that is captured.
    Live(String),
}

impl InputKind {
    pub(super) fn is_files(&self) -> bool {
        matches!(self, Self::Files(_))
    }
}

/// The analysis with its [`History`], and the state of its input.
pub struct AnalysisState {
    pub analysis: AnalysisStage,
    pub input_names: InputNames,
    pub input_kind: InputKind,
    /// The estimated capture time of a pipe that carries a live capture. It advances while the pipe is idle.
    pub pipe_clock: Option<Timestamp>,
    /// Whether the input has ended and `warning` is final.
    pub is_finished: bool,
    /// A warning that the status line shows for as long as it is set.
    pub warning: Option<String>,
    recent_packets: Option<Arc<FairMutex<RecentPackets>>>,
}

impl AnalysisState {
    /// Makes the model retain the properties and the body prefix of each message, which the screens show.
    pub fn configure_options(options: &mut PipelineOptions) {
        options.model.retains_properties = true;
        options.model.body_limit = MAX_STORED_BODY_LENGTH;
    }

    /// Attaches a [`History`] to `pipeline` and takes its analysis stage. Also returns its decode stage, whose batches
    /// the caller applies to `analysis`. Fails if a temporary file cannot be created.
    pub fn new(
        mut pipeline: Pipeline,
        mut input_names: InputNames,
        input_kind: InputKind,
    ) -> io::Result<(Self, DecodeStage)> {
        strip_directories(&mut input_names);
        let is_unbounded_input = !input_kind.is_files();
        pipeline.add_observer(History::new(is_unbounded_input)?);
        let recent_packets = if is_unbounded_input {
            let pcap_recorder = PcapRecorder::new(RingPcapWriter::new_temporary(RECENT_PACKETS_CAPACITY)?);
            let renumbers_packets = input_kind != InputKind::Pipe;
            Some(pipeline.add_recorder(RecentPackets { pcap_recorder, renumbers_packets }))
        } else {
            None
        };
        let state = Self {
            analysis: pipeline.analysis_stage,
            input_names,
            input_kind,
            pipe_clock: None,
            is_finished: false,
            warning: None,
            recent_packets,
        };
        Ok((state, pipeline.decode_stage))
    }

    /// Writes the recent packets of an interface or a pipe to `output` in pcap format.
    pub fn save_recent_packets(&self, output: &mut File) -> io::Result<()> {
        match &self.recent_packets {
            Some(recent_packets) => recent_packets.lock().pcap_recorder.copy_to(output),
            None => Ok(()),
        }
    }

    /// Returns the time of a live input, which advances without packets, or `None` for any other input.
    pub(super) fn get_clock(&self) -> Option<Timestamp> {
        self.analysis.get_progress().watermark.or(self.pipe_clock)
    }

    /// Returns the later of the input's clock and the time of the last packet.
    pub(super) fn get_current_time(&self) -> Timestamp {
        self.get_clock().max(self.analysis.get_packet_stats().last_timestamp).unwrap_or_default()
    }

    /// Returns whether the current time still advances without packets.
    pub(super) fn is_ticking(&self) -> bool {
        self.get_clock().is_some() && !self.is_finished
    }

    pub(super) fn get_history(&self) -> &History {
        self.analysis.get_observer().expect("`AnalysisState::new` must have added the history observer")
    }
}

/// Reduces each path to its file name if those are distinct. With several files, a name is shown beside every packet.
fn strip_directories(input_names: &mut InputNames) {
    let file_names: Vec<String> =
        input_names.names.iter().filter_map(|path| path.rsplit('/').next()).map(String::from).collect();
    if file_names.iter().collect::<BTreeSet<_>>().len() == file_names.len() {
        input_names.names = file_names;
    }
}

/// Records the most recent packets in a temporary pcap file of bounded size.
struct RecentPackets {
    pcap_recorder: PcapRecorder,
    /// Whether packets are numbered as in the recorded file. Packets from a pipe keep the numbers of their own capture.
    renumbers_packets: bool,
}

impl Recorder for RecentPackets {
    fn assign_packet_ref(&mut self, packet: &Packet) -> PacketRef {
        if self.renumbers_packets { self.pcap_recorder.assign_packet_ref(packet) } else { packet.packet_ref }
    }

    fn record_packet(&mut self, batch: &PacketBatch, packet: &Packet, detection_state: DetectionState) {
        self.pcap_recorder.record_packet(batch, packet, detection_state);
    }
}
