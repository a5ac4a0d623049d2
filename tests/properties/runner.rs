//! Transforms each fixture with a seeded random generator, analyzes the result, and saves any counterexample.

use std::collections::BTreeMap;
use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use amqpscope::base::Side;
use amqpscope::capture::{CaptureFileReader, PacketBatch, PacketSource, SourceEvent};
use amqpscope::filter::Filter;
use amqpscope::model::{EventMask, Model};
use amqpscope::pipeline::{AnalysisStage, FrameEvent, Observer, Pipeline, PipelineOptions};
use amqpscope::report::{InputNames, Report};
use amqpscope::rules::Finding;
use serde_json::Value as Json;

use crate::support::analysis::{analyze_batch, finish_analysis};
use crate::support::fixtures::{find_key_log, list_all_captures};
use crate::support::packet::{Packet, ParsedCapture, build_pcap, for_each_batch, open_reader};
use crate::support::rng::SeededRng;

/// A capture from `fixtures/` with the files beside it.
pub struct Fixture {
    /// The file name without its extension.
    pub name: String,
    /// The content of `NAME.json`. `fixtures/README.md` describes its keys.
    pub expectation: Json,
    packets: Vec<Packet>,
    key_log: Option<Vec<u8>>,
}

impl Fixture {
    fn load(path: &Path) -> Self {
        Self {
            name: path.file_stem().unwrap().display().to_string(),
            expectation: serde_json::from_slice(&fs::read(path.with_extension("json")).unwrap()).unwrap(),
            packets: ParsedCapture::open(path).packets,
            key_log: find_key_log(path).map(|key_log| fs::read(key_log).unwrap()),
        }
    }

    /// Analyzes `packets` on both paths through the pipeline, and asserts that they produce the same report.
    fn analyze_packets(&self, packets: &[Packet]) -> AnalysisResult {
        let capture = build_pcap(packets);
        let open_source =
            || SourceWithKeyLog { reader: open_reader(Cursor::new(capture.clone())), key_log: self.key_log.clone() };

        // On one thread with a frame observer, the model receives each frame separately.
        let mut pipeline = Pipeline::new(PipelineOptions::default());
        pipeline.add_observer(FrameRecorder::default());
        let Pipeline { mut decode_stage, analysis_stage: mut per_frame } = pipeline;
        for_each_batch(open_source(), |batch| analyze_batch(&mut decode_stage, &mut per_frame, batch));
        finish_analysis(&mut decode_stage, &mut per_frame);

        // On two threads without one, as in `amqpscope report`, it receives a message's frames as one compact entry.
        let compact = Pipeline::new(PipelineOptions::default()).run_to_end(open_source());

        assert_eq!(serialize_report(&per_frame), serialize_report(&compact), "{}", self.name);
        let recorder: &mut FrameRecorder = per_frame.get_observer_mut().unwrap();
        let frames = std::mem::take(&mut recorder.frames);
        AnalysisResult { frames, findings: per_frame.get_findings().list_findings() }
    }
}

fn serialize_report(analysis: &AnalysisStage) -> String {
    serde_json::to_string(&Report::new(analysis, &InputNames::default(), &Filter::default())).unwrap()
}

/// Supplies the batches of an in-memory capture file. The first batch carries the key log.
struct SourceWithKeyLog {
    reader: CaptureFileReader,
    key_log: Option<Vec<u8>>,
}

impl PacketSource for SourceWithKeyLog {
    fn fill_batch(&mut self, batch: &mut PacketBatch) -> bool {
        let has_more = self.reader.fill_batch(batch);
        batch.source_events.extend(self.key_log.take().map(SourceEvent::KeyLog));
        has_more
    }
}

/// Identifies one direction of one connection.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamKey {
    connection_id: u64,
    is_from_client: bool,
}

/// The attributes of a frame that do not depend on the packets that carried it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FrameRecord {
    channel: u16,
    name: &'static str,
    size: u32,
    /// The formatted value of each field. A body frame has none.
    field_values: Vec<String>,
}

#[derive(Default)]
struct FrameRecorder {
    frames: BTreeMap<StreamKey, Vec<FrameRecord>>,
}

impl Observer for FrameRecorder {
    fn get_event_mask(&self) -> EventMask {
        EventMask::ALL_FRAMES
    }

    fn on_frame(&mut self, model: &Model, &FrameEvent { connection, frame, .. }: &FrameEvent<'_>) {
        let stream = StreamKey {
            connection_id: model.connections[connection].sequential_id,
            is_from_client: frame.sender == Side::Client,
        };
        self.frames.entry(stream).or_default().push(FrameRecord {
            channel: frame.channel,
            name: frame.get_name(),
            size: frame.size,
            field_values: frame.iter_fields().map(|field| field.value.to_string()).collect(),
        });
    }
}

pub struct AnalysisResult {
    /// The frames of each stream, in stream order.
    pub frames: BTreeMap<StreamKey, Vec<FrameRecord>>,
    pub findings: Vec<Finding>,
}

/// Applies `transform` to each fixture that `is_eligible` accepts, `default_round_count` times with different seeds.
///
/// `find_violation` receives the results for the original and the transformed packets, and describes how they violate
/// the property, if they do. The test then fails, and names the saved counterexample of each fixture.
pub fn check_property(
    is_eligible: impl Fn(&Fixture) -> bool,
    default_round_count: u64,
    transform: impl Fn(&mut Vec<Packet>, &mut SeededRng),
    find_violation: impl Fn(&Fixture, &AnalysisResult, &AnalysisResult) -> Option<String>,
) {
    let round_count = std::env::var("ROUNDS").map_or(default_round_count, |rounds| rounds.parse().unwrap());
    let mut failures = Vec::new();
    let mut fixture_count = 0;
    for fixture in list_all_captures().iter().map(|path| Fixture::load(path)).filter(is_eligible) {
        fixture_count += 1;
        let original = fixture.analyze_packets(&fixture.packets);
        // The seed depends only on the fixture's name and the round, so a new fixture does not change other cases.
        let base_seed = fixture.name.bytes().map(u64::from).sum::<u64>() << 32;
        for round in 0..round_count {
            let mut packets = fixture.packets.clone();
            transform(&mut packets, &mut SeededRng::new(base_seed + round));
            if let Some(violation) = find_violation(&fixture, &original, &fixture.analyze_packets(&packets)) {
                let path = save_counterexample(&fixture.name, &packets);
                failures.push(format!("{}: round {round}: {violation}", path.display()));
                break;
            }
        }
    }
    assert!(fixture_count > 0, "no fixture is eligible");
    assert!(failures.is_empty(), "{} of {fixture_count} fixtures failed:\n{}", failures.len(), failures.join("\n"));
}

/// Writes `packets` to `target/tmp/TEST/FIXTURE.pcap`, and returns that path.
fn save_counterexample(fixture_name: &str, packets: &[Packet]) -> PathBuf {
    let test_name = std::thread::current().name().unwrap().replace("::", "-");
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test_name);
    fs::create_dir_all(&directory).unwrap();
    let path = directory.join(format!("{fixture_name}.pcap"));
    fs::write(&path, build_pcap(packets)).unwrap();
    path
}
