//! `extract` on the recorded captures.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use amqpscope::capture::CaptureFileReader;
use amqpscope::model::{EventMask, Model};
use amqpscope::pipeline::{FrameEvent, Observer, Pipeline, PipelineOptions};
use amqpscope::wire::FrameContent;
use tempfile::NamedTempFile;

use super::harness::{ExtractFile, build_capture_command, get_report, run_on_capture, summarize_findings};
use crate::support::command::{SECRET, get_stdout, require_tool, run_amqpscope_with_stdin};
use crate::support::directory::TestDirectory;
use crate::support::fixtures::{get_capture_path, list_all_captures};
use crate::support::json::{as_array, get_rules};

/// Runs `extract`, and returns `None` if `capture` contains no AMQP. Any other error fails the test.
fn extract_if_amqp(capture: &Path, options: &[&str]) -> Option<ExtractFile> {
    match ExtractFile::try_create(capture, options) {
        Ok(extract) => Some(extract),
        Err(stderr) if stderr.contains("no AMQP traffic") => None,
        Err(stderr) => panic!("{}: {stderr}", capture.display()),
    }
}

/// Collects the prefix of each application message body.
#[derive(Default)]
struct BodyCollector {
    bodies: Vec<Vec<u8>>,
}

impl Observer for BodyCollector {
    fn get_event_mask(&self) -> EventMask {
        EventMask::ALL_FRAMES
    }

    fn on_frame(&mut self, _: &Model, event: &FrameEvent<'_>) {
        // An AMQP 1.0 management message has no content sender. Its body is protocol data, which an extract preserves.
        let application_message = event.message.filter(|_| event.context.content_sender.is_some());
        if let FrameContent::Body(body) = event.frame.content {
            self.bodies.push(body.prefix.into());
        } else if let Some(message) = application_message {
            self.bodies.push(message.get_readable_head().into());
        }
    }
}

/// Returns the prefix of each message body in `capture`, without decrypting TLS.
fn collect_bodies(capture: &Path) -> Vec<Vec<u8>> {
    let mut pipeline = Pipeline::new(PipelineOptions::default());
    pipeline.add_observer(BodyCollector::default());
    let mut analysis = pipeline.run_to_end(CaptureFileReader::open(capture, 0).unwrap());
    std::mem::take(&mut analysis.get_observer_mut::<BodyCollector>().unwrap().bodies)
}

/// Returns the first 16 bytes of up to 20 distinct bodies in `capture`, none of which may appear in its extract.
fn sample_body_prefixes(capture: &Path) -> Vec<Vec<u8>> {
    let prefixes: BTreeSet<_> =
        collect_bodies(capture).iter().filter_map(|body| Some(body.get(..16)?.to_vec())).collect();
    let frame_listing = run_on_capture(&["frames"], capture);
    let is_distinctive = |prefix: &Vec<u8>| {
        // A repeated byte can equal the fill byte, and a body that equals a routing key remains as the routing key.
        prefix.iter().any(|&byte| byte != prefix[0]) && !frame_listing.contains(&*String::from_utf8_lossy(prefix))
    };
    prefixes.into_iter().filter(is_distinctive).take(20).collect()
}

#[test]
fn full_extract_of_every_fixture_has_the_same_report_and_no_secrets() {
    for capture in list_all_captures() {
        let Some(extract) = extract_if_amqp(&capture, &["--all"]) else { continue };
        let name = capture.display();
        let expected = get_report(&capture);
        let actual = get_report(&extract.path);
        let finding_keys = ["rule", "severity", "confidence", "count", "message", "cost", "client"];
        assert_eq!(summarize_findings(&actual, &finding_keys), summarize_findings(&expected, &finding_keys), "{name}");
        // The wait times in `queues` are equal only if each delivery is still correlated with its own publish.
        for key in ["frames", "methods", "queues", "exchanges", "publishers"] {
            assert_eq!(actual[key], expected[key], "`{key}` of {name}");
        }
        assert_eq!(actual["capture"]["messages"], expected["capture"]["messages"], "{name}");

        assert!(!extract.contains(SECRET), "{name}");
        for prefix in sample_body_prefixes(&capture) {
            assert!(!extract.contains(&prefix), "the extract of {name} contains the body {}", prefix.escape_ascii());
        }
    }
}

#[test]
fn default_selection_reproduces_the_findings() {
    let get_findings = |capture: &Path| {
        let mut report = get_report(capture);
        // This note counts connections, of which the extract has only some.
        let findings = report["findings"].as_array_mut().unwrap();
        for finding in findings.iter_mut().filter(|finding| finding["rule"] == "joined-midstream") {
            finding["count"] = 1.into();
        }
        summarize_findings(&report, &["rule", "severity", "count"])
    };
    for capture in list_all_captures() {
        let Some(extract) = extract_if_amqp(&capture, &["--bodies"]) else { continue };
        assert_eq!(get_findings(&extract.path), get_findings(&capture), "{}", capture.display());
        assert!(!extract.stderr.contains("warning:"), "{}", extract.stderr);
        assert!(!extract.contains(SECRET), "{}", capture.display());
    }
}

/// Returns the timestamps of the packets in `files` that tshark selects with `tshark_options`. The files are
/// concatenated first, because tshark is slow to start.
fn find_packets_with_tshark(files: &[PathBuf], tshark_options: &[&str]) -> BTreeSet<String> {
    let concatenated = NamedTempFile::new().unwrap();
    get_stdout(Command::new("mergecap").arg("-aw").arg(concatenated.path()).args(files));
    let mut tshark = Command::new("tshark");
    tshark.args(tshark_options).args(["-T", "fields", "-e", "frame.time_epoch", "-r"]).arg(concatenated.path());
    get_stdout(&mut tshark).lines().map(String::from).collect()
}

#[test]
fn tshark_finds_no_new_malformed_packet_or_bad_checksum() {
    if require_tool("mergecap").is_none() {
        return;
    }
    // The originals were captured on loopback, which computes no checksums, so only the extracts' are validated.
    let captures = list_all_captures();
    let malformed_originals = find_packets_with_tshark(&captures, &["-Y", "_ws.malformed"]);
    assert!(!malformed_originals.is_empty(), "tshark must find the malformed frame in the fixtures");

    let extracts: Vec<_> = captures.iter().filter_map(|capture| extract_if_amqp(capture, &["--all"])).collect();
    let extract_paths: Vec<_> = extracts.iter().map(|extract| extract.path.clone()).collect();
    let filter = "_ws.malformed || tcp.checksum.status == 0 || ip.checksum.status == 0";
    let options = ["-otcp.check_checksum:TRUE", "-oip.check_checksum:TRUE", "-Y", filter];
    let invalid_packets = find_packets_with_tshark(&extract_paths, &options);
    let new_timestamps: Vec<_> = invalid_packets.difference(&malformed_originals).collect();
    assert!(new_timestamps.is_empty(), "the extracts have invalid packets at {new_timestamps:?}");
}

#[test]
fn every_evidence_packet_has_a_comment() {
    let Some(mut tshark) = require_tool("tshark") else { return };
    let extract = ExtractFile::create(&get_capture_path("amqp091/double-ack"), &[]);
    tshark.args(["-Y", "frame.comment", "-T", "fields", "-e", "frame.number", "-e", "frame.comment", "-r"]);
    let comments = get_stdout(tshark.arg(&extract.path));
    let report = get_report(&extract.path);
    let evidence = as_array(&report["findings"][0]["evidence"]);
    assert_eq!(evidence.len(), 4);
    for item in evidence {
        let comment = comments.lines().find(|line| line.starts_with(&format!("{}\t", item["packet"]))).unwrap();
        assert!(comment.contains("error[double-ack]"), "{comment}");
        assert!(comment.contains(item["what"].as_str().unwrap()), "{comment}");
    }
}

#[test]
fn pseudonymization_preserves_body_equality() {
    // Maps each body to the index of the first body that equals it.
    let get_equality_classes = |bodies: &[Vec<u8>]| -> Vec<usize> {
        bodies.iter().map(|body| bodies.iter().position(|other| other == body).unwrap()).collect()
    };
    let capture = get_capture_path("clients/bunny-healthy-fanout-same-bodies");
    let originals = collect_bodies(&capture);
    assert!(BTreeSet::from_iter(&originals).len() < originals.len(), "the fixture must contain equal bodies");

    let pseudonyms = collect_bodies(&ExtractFile::create(&capture, &[]).path);
    assert_eq!(get_equality_classes(&pseudonyms), get_equality_classes(&originals));
    assert_ne!(pseudonyms, originals);
}

#[test]
fn bodies_option_preserves_text_and_replaces_binary_bodies() {
    let mut binary_count = 0;
    for name in [
        "amqp091/healthy-work-queue",
        "amqp10/amqp10-healthy-to-091-values",
        "amqp10/amqp10-proton-healthy-large-message",
    ] {
        let capture = get_capture_path(name);
        let originals = collect_bodies(&capture);
        let extracted = collect_bodies(&ExtractFile::create(&capture, &["--bodies"]).path);
        assert!(!originals.is_empty() && extracted.len() == originals.len(), "{name}");
        for (original, extracted) in originals.iter().zip(&extracted) {
            // The binary body of these fixtures counts upward.
            let is_binary = original.starts_with(&[0, 1, 2, 3]);
            assert_eq!(original != extracted, is_binary, "{name}");
            binary_count += usize::from(is_binary);
        }
    }
    assert!(binary_count > 0);
}

#[test]
fn filter_or_findings_select_the_connections() {
    let faulty = get_capture_path("amqp091/double-ack");
    let healthy = get_capture_path("amqp091/healthy-retry-queue");
    let extract_both = |options: &[&str]| {
        get_report(&ExtractFile::create(&faulty, &[options, &[healthy.to_str().unwrap()]].concat()).path)
    };
    let count_connections = |report: &serde_json::Value| as_array(&report["connections"]).len();

    for options in [&[][..], &["-Y", "rule == double-ack"], &["-Y", "method == channel.close && reply_code == 406"]] {
        let report = extract_both(options);
        assert_eq!(count_connections(&report), 1, "{options:?}");
        assert_eq!(get_rules(&report), ["double-ack"], "{options:?}");
    }
    let total_count = count_connections(&get_report(&faulty)) + count_connections(&get_report(&healthy));
    assert_eq!(count_connections(&extract_both(&["--all"])), total_count);
    assert!(get_rules(&extract_both(&["-Y", "step == dead-lettered"])).is_empty());

    let stderr = ExtractFile::try_create(&faulty, &["-Y", "queue == nowhere"]).err().unwrap();
    assert!(stderr.contains("no connection is selected"), "{stderr}");
}

#[test]
fn tls_stays_encrypted_and_no_key_is_written() {
    let capture = get_capture_path("tls/tls13-double-ack");
    let extract = ExtractFile::create(&capture, &[]);
    for expected in ["stayed encrypted", "no key was written"] {
        assert!(extract.stderr.contains(expected), "{}", extract.stderr);
    }
    // A token of the key log that is longer than 8 bytes is a label, a client random or a secret.
    let key_log = fs::read_to_string(capture.with_extension("keys")).unwrap();
    assert!(key_log.split_whitespace().filter(|token| token.len() > 8).all(|token| !extract.contains(token)));

    fs::remove_file(extract.path.with_extension("keys")).unwrap();
    assert_eq!(get_report(&extract.path)["frames"]["method"], 0);
}

#[test]
fn stdin_and_file_input_produce_the_same_extract() {
    let capture = get_capture_path("amqp10/amqp10-release-loop");
    let directory = TestDirectory::new();
    let path = directory.get_path("piped.pcapng");
    run_amqpscope_with_stdin(
        &["extract", "--headers", "-o", path.to_str().unwrap(), "-"],
        &fs::read(&capture).unwrap(),
    )
    .assert_exit_code(0);

    let file_extract = ExtractFile::create(&capture, &["--headers"]);
    assert_eq!(run_on_capture(&["frames"], &path), run_on_capture(&["frames"], &file_extract.path));
    assert_eq!(directory.count_files(), 1);
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);
}

#[test]
fn output_never_overwrites_the_input() {
    let input = NamedTempFile::new().unwrap();
    let original_size = fs::copy(get_capture_path("amqp091/double-ack"), &input).unwrap();
    for (subcommand, output_option) in [("extract", "-o"), ("report", "--html")] {
        let arguments = [subcommand, output_option, input.path().to_str().unwrap()];
        assert_eq!(build_capture_command(&arguments, input.path()).output().unwrap().status.code(), Some(2));
        assert_eq!(input.path().metadata().unwrap().len(), original_size);
    }
}
