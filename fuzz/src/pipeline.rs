//! Analyzes a capture, renders every output, and asserts the invariants that hold for any input.
//!
//! The first byte of the input contains the [`option`] flags. The rest is a capture file, or a script that
//! generates one.

use std::io::{self, Cursor, Write};
use std::sync::Arc;

use amqpscope::base::text::is_unsafe_char;
use amqpscope::capture::{CaptureFileReader, PacketBatch, PacketSource};
use amqpscope::filter::Filter;
use amqpscope::model::OrderKey;
use amqpscope::pipeline::{AnalysisStage, DecodedBatch, Pipeline, PipelineOptions};
use amqpscope::render::follow::FindingPrinter;
use amqpscope::render::frames::FramePrinter;
use amqpscope::render::json::to_pretty_json;
use amqpscope::render::messages::MessagePrinter;
use amqpscope::render::{LineWriter, TextStyle};
use amqpscope::report::{InputNames, Report};
use amqpscope::rules::{Category, Confidence, Severity};
use parking_lot::Mutex;

use crate::exports::Exporter;
use crate::script::run_script;

/// The flags in the first byte of the input.
pub mod option {
    /// The rest of the input is a script instead of a capture file.
    pub const SCRIPT: u8 = 1;
    /// Streamed output is JSON Lines instead of text.
    pub const JSON: u8 = 2;
    /// Message bodies are retained and printed.
    pub const BODIES: u8 = 4;
    /// Text is wrapped at 20 columns instead of 120.
    pub const NARROW: u8 = 8;
    /// The routing key is the order key of `out-of-order`.
    pub const ORDER_KEY: u8 = 16;
    /// The HTML report, the check, the snapshot and the extract are generated too.
    pub const EXPORTS: u8 = 32;
}

/// A substring of the password that scripts send.
const SECRET: &str = "horse-battery";

/// Returns the capture file that `input` contains or generates.
pub fn build_capture(input: &[u8]) -> Vec<u8> {
    match input {
        [] => Vec::new(),
        [options, script @ ..] if options & option::SCRIPT != 0 => run_script(script),
        [_, capture @ ..] => capture.to_vec(),
    }
}

pub fn analyze_input(input: &[u8]) {
    let has_option = |flag| input.first().is_some_and(|options| options & flag != 0);
    let Ok(source) = CaptureFileReader::new("fuzz".into(), 0, Cursor::new(build_capture(input))) else { return };
    let input_names = InputNames { names: vec!["fuzz".into()] };
    let style = TextStyle { has_color: false, width: if has_option(option::NARROW) { 20 } else { 120 } };
    let includes_bodies = has_option(option::BODIES);

    let mut options = PipelineOptions::default();
    options.model.retains_properties = true;
    options.model.body_limit = if includes_bodies { 1024 } else { 0 };
    options.model.order_key = has_option(option::ORDER_KEY).then_some(OrderKey::RoutingKey);
    let mut pipeline = Pipeline::new(options);
    let exporter = has_option(option::EXPORTS).then(|| Exporter::attach(&mut pipeline));

    let streamed_output = SharedBuffer::default();
    let create_writer = || LineWriter::new(streamed_output.clone(), has_option(option::JSON));
    pipeline.add_observer(FramePrinter::new(
        create_writer(),
        input_names.clone(),
        style,
        Filter::default(),
        includes_bodies,
    ));
    pipeline.add_observer(MessagePrinter {
        writer: create_writer(),
        input_names: input_names.clone(),
        style,
        filter: Filter::default(),
        includes_bodies,
    });
    let mut finding_printer = FindingPrinter::new(create_writer(), input_names.clone(), style, Filter::default());

    // The UI and `--follow` read an analysis that has not finished, so that state is rendered too.
    feed_source(&mut pipeline, source);
    finding_printer.print_changes(&mut pipeline.analysis_stage, true);
    let interim_report = Report::new(&pipeline.analysis_stage, &input_names, &Filter::default());

    pipeline.decode_stage.finish();
    apply_decoded_output(&mut pipeline);
    let analysis = &mut pipeline.analysis_stage;
    finding_printer.print_changes(analysis, true);
    finding_printer.writer.flush().unwrap();
    let report = Report::new(analysis, &input_names, &Filter::default());
    assert_line_counts(analysis, &report);
    assert_findings_are_valid(&report);

    // A mutated capture file can contain the password in any field, but a script sends it only as a credential.
    let leaks_secret = |text: &str| has_option(option::SCRIPT) && text.contains(SECRET);
    let mut outputs = vec![
        streamed_output.get_text(),
        interim_report.render_text(style),
        report.render_text(style),
        to_pretty_json(&report),
    ];
    if let Some(exporter) = exporter {
        outputs.extend(exporter.render_texts(analysis, report, style));
        let extract = exporter.write_extract(analysis, &input_names);
        assert!(!leaks_secret(&String::from_utf8_lossy(&extract)), "the extract contains the password");
    }
    for line in outputs.iter().flat_map(|output| output.lines()) {
        assert!(!line.contains(is_unsafe_char), "an output contains a control character: {line:?}");
        assert!(!leaks_secret(line), "an output contains the password: {line:?}");
    }
}

/// Passes all packets of `source` through both stages, without finishing them.
fn feed_source(pipeline: &mut Pipeline, mut source: impl PacketSource) {
    let mut batch = PacketBatch::default();
    let mut has_more = true;
    while has_more {
        has_more = source.fill_batch(&mut batch);
        pipeline.decode_stage.decode_batch(&batch);
        apply_decoded_output(pipeline);
    }
}

fn apply_decoded_output(pipeline: &mut Pipeline) {
    let mut decoded = DecodedBatch::default();
    pipeline.decode_stage.take_output(&mut decoded);
    pipeline.analysis_stage.apply_batch(&decoded);
}

/// Flushes the frame and message printers, and asserts that they printed as many records as `report` counts.
fn assert_line_counts(analysis: &mut AnalysisStage, report: &Report) {
    let frame_writer = &mut analysis.get_observer_mut::<FramePrinter>().unwrap().writer;
    frame_writer.flush().unwrap();
    assert_eq!(frame_writer.line_count, report.frames.values().sum::<u64>(), "printed and counted frames differ");

    let message_writer = &mut analysis.get_observer_mut::<MessagePrinter>().unwrap().writer;
    message_writer.flush().unwrap();
    assert_eq!(message_writer.line_count, report.capture.messages, "printed and counted messages differ");
}

fn assert_findings_are_valid(report: &Report) {
    let is_sorted = report.findings.is_sorted_by(|earlier, later| earlier.severity >= later.severity);
    assert!(is_sorted, "the findings are not sorted by descending severity");
    for finding in &report.findings {
        let rule = finding.rule.id;
        assert!(finding.count > 0, "{rule} has a count of 0");
        assert!(!finding.message.is_empty() && !finding.fix.is_empty(), "{rule} has an empty message or fix");
        assert!(finding.rule.category == Category::Capture || !finding.evidence.is_empty(), "{rule} has no evidence");
        assert!(finding.evidence.iter().all(|evidence| evidence.packet > 0), "{rule} cites packet 0");
        if finding.confidence == Confidence::Suspected {
            assert!(finding.severity == Severity::Note, "a suspected {rule} is more severe than a note");
            assert!(finding.missing_evidence.is_some(), "a suspected {rule} does not name the missing evidence");
        }
    }
}

/// An output buffer that several writers share.
#[derive(Clone, Default)]
struct SharedBuffer(Arc<Mutex<Vec<u8>>>);

impl SharedBuffer {
    fn get_text(&self) -> String {
        String::from_utf8(self.0.lock().clone()).expect("the output must be UTF-8")
    }
}

impl Write for SharedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
