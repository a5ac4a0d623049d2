//! Runs the complete pipeline in the test process, and returns its outputs as JSON.

use std::io::{self, Cursor, Write};
use std::sync::{Arc, Mutex};

use amqpscope::capture::PacketBatch;
use amqpscope::filter::{Filter, Scope};
use amqpscope::pipeline::{AnalysisStage, DecodeStage, DecodedBatch, Pipeline, PipelineOptions};
use amqpscope::render::frames::FramePrinter;
use amqpscope::render::messages::MessagePrinter;
use amqpscope::render::{LineWriter, TextStyle};
use amqpscope::report::{InputNames, Report};
use serde_json::Value as Json;

use super::fixtures::{PcapRecords, get_capture_path};
use super::json::as_array;
use super::packet::open_reader;

/// The expected value of [`AnalysisHarness::get_alarms`] for healthy traffic.
pub const NO_ALARMS: [&str; 0] = [];

/// Passes `batch` through both stages on the calling thread.
pub fn analyze_batch(decode_stage: &mut DecodeStage, analysis_stage: &mut AnalysisStage, batch: &PacketBatch) {
    let mut decoded = DecodedBatch::default();
    decode_stage.decode_batch(batch);
    decode_stage.take_output(&mut decoded);
    analysis_stage.apply_batch(&decoded);
}

/// Ends the input of `decode_stage`, and applies its remaining output to `analysis_stage`.
pub fn finish_analysis(decode_stage: &mut DecodeStage, analysis_stage: &mut AnalysisStage) {
    decode_stage.finish();
    analyze_batch(decode_stage, analysis_stage, &PacketBatch::EMPTY);
}

/// A capture file and the options to analyze it with. Each query runs a new analysis.
pub struct AnalysisHarness {
    capture: Vec<u8>,
    pub options: PipelineOptions,
}

impl AnalysisHarness {
    /// Creates a harness that retains each message's properties and up to 64 KiB of its body.
    pub fn new(capture: Vec<u8>) -> Self {
        let mut options = PipelineOptions::default();
        options.model.retains_properties = true;
        options.model.body_limit = 64 << 10;
        Self { capture, options }
    }

    /// Loads the capture `name`, such as `amqp091/double-ack`.
    pub fn from_fixture(name: &str) -> Self {
        Self::new(std::fs::read(get_capture_path(name)).unwrap())
    }

    /// Removes the packets before `packet_number`. The remaining packets are numbered from 1 again.
    pub fn start_at_packet(self, packet_number: usize) -> Self {
        let pcap = PcapRecords::parse(&self.capture);
        Self { capture: pcap.build_file(&pcap.records[packet_number - 1..]), ..self }
    }

    /// Uses the options of `amqpscope report`, which retains neither properties nor bodies.
    pub fn with_default_options(self) -> Self {
        Self { options: PipelineOptions::default(), ..self }
    }

    /// Returns the output of `report --json -Y filter`. An empty `filter` selects everything.
    pub fn get_report(&self, filter: &str) -> Json {
        let filter = Filter::parse(filter, Scope::Findings).unwrap();
        serde_json::to_value(Report::new(&self.run_analysis(|_| ()), &InputNames::default(), &filter)).unwrap()
    }

    pub fn get_findings(&self, filter: &str) -> Vec<Json> {
        as_array(&self.get_report(filter)["findings"]).to_vec()
    }

    /// Returns each warning and error as its rule id and confidence, such as `double-ack proven`.
    pub fn get_alarms(&self) -> Vec<String> {
        let format_alarm = |finding: &Json| {
            format!("{} {}", finding["rule"].as_str().unwrap(), finding["confidence"].as_str().unwrap())
        };
        self.get_findings("severity > note").iter().map(format_alarm).collect()
    }

    /// Returns the finding of `rule`, and asserts that there is exactly one.
    #[track_caller]
    pub fn get_finding(&self, rule: &str) -> Json {
        let mut findings = self.get_findings(&format!("rule == {rule}"));
        assert_eq!(findings.len(), 1, "expected one {rule} finding: {findings:#?}");
        findings.remove(0)
    }

    /// Returns the output of `frames --json --bodies -Y filter`.
    pub fn get_frames(&self, filter: &str) -> Vec<Json> {
        let output = SharedBuffer::default();
        let filter = Filter::parse(filter, Scope::Frames).unwrap();
        let writer = LineWriter::new(output.clone(), true);
        let printer = FramePrinter::new(writer, InputNames::default(), TextStyle::default(), filter, true);
        let mut analysis = self.run_analysis(|pipeline| pipeline.add_observer(printer));
        analysis.get_observer_mut::<FramePrinter>().unwrap().writer.flush().unwrap();
        output.parse_json_lines()
    }

    /// Returns the output of `messages --json --bodies -Y filter`.
    pub fn get_messages(&self, filter: &str) -> Vec<Json> {
        let output = SharedBuffer::default();
        let printer = MessagePrinter {
            writer: LineWriter::new(output.clone(), true),
            input_names: InputNames::default(),
            style: TextStyle::default(),
            filter: Filter::parse(filter, Scope::Messages).unwrap(),
            includes_bodies: true,
        };
        let mut analysis = self.run_analysis(|pipeline| pipeline.add_observer(printer));
        analysis.get_observer_mut::<MessagePrinter>().unwrap().writer.flush().unwrap();
        output.parse_json_lines()
    }

    fn run_analysis(&self, add_observers: impl FnOnce(&mut Pipeline)) -> AnalysisStage {
        let mut pipeline = Pipeline::new(self.options.clone());
        add_observers(&mut pipeline);
        pipeline.run_to_end(open_reader(Cursor::new(self.capture.clone())))
    }
}

/// An output buffer that a test can read while an observer owns a clone of it.
#[derive(Clone, Default)]
struct SharedBuffer(Arc<Mutex<Vec<u8>>>);

impl SharedBuffer {
    fn parse_json_lines(&self) -> Vec<Json> {
        serde_json::Deserializer::from_slice(&self.0.lock().unwrap()).into_iter().map(Result::unwrap).collect()
    }
}

impl Write for SharedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
