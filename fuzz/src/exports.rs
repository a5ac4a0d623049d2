//! Generates the outputs that are meant for sharing: the HTML report, the check, the snapshot and the extract.

use std::io::Cursor;
use std::sync::Arc;

use amqpscope::capture::CaptureFileReader;
use amqpscope::check::CheckResult;
use amqpscope::extract::{ConnectionSelector, Extractor, KeptContent, SegmentSpool, SelectionMode};
use amqpscope::filter::Filter;
use amqpscope::pipeline::{AnalysisStage, Pipeline};
use amqpscope::render::{TextStyle, html};
use amqpscope::report::timeline::Timeline;
use amqpscope::report::{InputNames, Report};
use amqpscope::rules::Severity;
use amqpscope::snapshot::diff::{SnapshotDiff, Tolerance};
use amqpscope::snapshot::{Snapshot, SnapshotBuilder};
use parking_lot::FairMutex;
use serde_json::json;

/// Generates the outputs of a pipeline to which it was attached before the first packet.
pub struct Exporter {
    spool: Arc<FairMutex<SegmentSpool>>,
}

impl Exporter {
    /// Adds the observers and the recorder that the outputs need to `pipeline`.
    pub fn attach(pipeline: &mut Pipeline) -> Self {
        pipeline.add_observer(Timeline::default());
        pipeline.add_observer(SnapshotBuilder::new(Vec::new(), Filter::default()));
        pipeline.add_observer(ConnectionSelector::new(SelectionMode::Everything));
        Self { spool: pipeline.add_recorder(SegmentSpool::new(tempfile::tempfile().unwrap()).unwrap()) }
    }

    /// Renders each text format of the HTML report, the check, the snapshot and the diff.
    pub fn render_texts(&self, analysis: &mut AnalysisStage, report: Report, style: TextStyle) -> Vec<String> {
        let page = html::render_page(&report, analysis.get_model(), analysis.get_observer().unwrap(), None);
        let check = CheckResult::new(report, Severity::Warning, Vec::new(), Vec::new());
        // The caller rejects control characters, but XML may contain tabs.
        let junit = check.render_junit().replace('\t', " ");
        let mut texts = vec![page, check.render_text(style), junit];
        texts.extend(render_snapshot_and_diff(analysis, style));
        texts
    }

    /// Returns the pcapng extract of all connections, and asserts that it opens as a capture.
    pub fn write_extract(&self, analysis: &AnalysisStage, input_names: &InputNames) -> Vec<u8> {
        let selection = analysis.get_observer::<ConnectionSelector>().unwrap().build_selection(analysis);
        let kept_content = KeptContent { bodies: false, headers: false };
        let extractor = Extractor { selection: &selection, input_names, kept_content };
        let temporary_files = [tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap()];
        let mut pcapng = Vec::new();
        extractor.write_pcapng(&mut self.spool.lock(), temporary_files, &mut pcapng).unwrap();
        let reader = CaptureFileReader::new("extract".into(), 0, Cursor::new(pcapng.clone()));
        assert!(reader.is_ok(), "the extract is not a capture file");
        pcapng
    }
}

/// Asserts that the snapshot round-trips through JSON and has no diff against itself. Returns the snapshot, and its
/// diff against an empty snapshot as text and as Markdown.
fn render_snapshot_and_diff(analysis: &mut AnalysisStage, style: TextStyle) -> [String; 3] {
    let findings = analysis.get_findings().list_findings();
    let builder = analysis.get_observer_mut::<SnapshotBuilder>().unwrap();
    let output = builder.build_snapshot(findings).unwrap();
    let diff_against = |old| SnapshotDiff::new(old, &output.snapshot, &output.finding_messages, Tolerance::default());

    let snapshot_json = output.snapshot.to_json();
    let parsed = Snapshot::parse(snapshot_json.as_bytes()).unwrap();
    assert_eq!(parsed.to_json(), snapshot_json, "the snapshot does not round-trip");
    assert_eq!(json!(diff_against(&parsed))["changes"], json!([]), "the run differs from its own snapshot");

    let empty_snapshot = Snapshot::default();
    let diff = diff_against(&empty_snapshot);
    [snapshot_json, diff.render_text(style), diff.render_markdown()]
}
