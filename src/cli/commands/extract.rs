//! The `extract` command, which writes a redacted pcapng file of selected connections.
//!
//! The first pass analyzes the input and spools its segments to disk. The second pass rewrites the selected ones.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueHint;
use parking_lot::FairMutex;

use crate::base::text::{HumanBytes, format_count, join_items};
use crate::capture::CaptureFileReader;
use crate::cli::common_args::CommonArgs;
use crate::cli::output_file::{FileMode, OutputFile};
use crate::cli::paths::{format_path, get_parent_directory, is_special_file, is_stdio};
use crate::cli::run_config::RunConfig;
use crate::cli::session::Session;
use crate::cli::source::{ChildProcess, SourceKind};
use crate::cli::terminal::print_diagnostic;
use crate::extract::{
    ConnectionSelection, ConnectionSelector, ExtractSummary, Extractor, KeptContent, SegmentSpool, SelectionMode,
};
use crate::filter::Scope;
use crate::pipeline::{AnalysisStage, Pipeline, PipelineOptions};
use crate::render::finding::format_severity_counts;
use crate::report::FindingEntry;
use crate::rules::{Category, Severity};

/// A live capture stops when its spool exceeds this many bytes, so that an unattended one cannot fill the disk.
const MAX_LIVE_SPOOL_SIZE: u64 = 2 << 30;

#[derive(clap::Args)]
pub struct ExtractArgs {
    /// The pcapng file to write
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    output: PathBuf,
    /// Keep text bodies, without the credentials recognized in them. Binary and incomplete ones are still replaced
    #[arg(long)]
    bodies: bool,
    /// Keep the values of application headers and client properties, without the credentials recognized in them
    #[arg(long)]
    headers: bool,
    /// Include every AMQP connection, not only those that findings refer to
    #[arg(long, conflicts_with = "filter")]
    all: bool,
    #[command(flatten)]
    common: CommonArgs,
}

pub fn run_extract(args: &ExtractArgs, child_process: &mut ChildProcess) -> Result<()> {
    let output_path = &args.output;
    ensure!(!is_stdio(output_path), "`-o` requires a file path; for standard output, use /dev/stdout");
    let RunConfig { options, filter, .. } = RunConfig::new(&args.common, Scope::Everything)?;
    let selection_mode = match args.common.filter.as_deref() {
        Some(filter_text) if !filter.is_empty() => SelectionMode::from_filter(filter_text).context(
            "the -Y filter mixes fields of frames, messages and findings; `amqpscope explain filters` lists the fields \
             of each",
        )?,
        _ if args.all => SelectionMode::Everything,
        _ => SelectionMode::Findings,
    };
    let output_file = OutputFile::create(output_path, FileMode::Private, &args.common.list_input_paths())?;
    let spool = SegmentSpool::new(create_temporary_file(output_path)?)?;
    let temporary_files = [create_temporary_file(output_path)?, create_temporary_file(output_path)?];

    let mut session = Session::start(&args.common, options.clone(), child_process)?;
    let selector = ConnectionSelector::new(selection_mode).with_window(session.get_analysis().get_model());
    session.pipeline.add_observer(selector);
    let spool = session.pipeline.add_recorder(spool);
    run_first_pass(&mut session, &spool, output_path)?;
    let selection = select_connections(session.get_analysis())?;

    let Session { pipeline, input_names, .. } = session;
    let kept_content = KeptContent { bodies: args.bodies, headers: args.headers };
    let extractor = Extractor { selection: &selection, input_names: &input_names, kept_content };
    let summary = output_file.commit(|file| extractor.write_pcapng(&mut spool.lock(), temporary_files, file))?;
    // The verification builds a second model, so the first is freed before it.
    drop(pipeline);
    print_summary(output_path, &extractor, &summary);
    // The verification has no key log, and cannot read a pipe back.
    if summary.encrypted_connection_count == 0 && output_path.is_file() {
        verify_findings(output_path, options, &selection, args.common.since.is_some());
    }
    Ok(())
}

/// Creates a private, unlinked file. The directory of `output_path` is preferred, because `TMPDIR` may be in memory.
fn create_temporary_file(output_path: &Path) -> Result<File> {
    if !is_special_file(output_path)
        && !output_path.starts_with("/dev")
        && let Ok(file) = tempfile::tempfile_in(get_parent_directory(output_path))
    {
        return Ok(file);
    }
    tempfile::tempfile().context("cannot create a temporary file; set TMPDIR to a writable directory with free space")
}

/// Runs `session` to its end, while it checks `spool` for write errors and for the size limit of a live capture.
fn run_first_pass(session: &mut Session, spool: &FairMutex<SegmentSpool>, output_path: &Path) -> Result<()> {
    let stop_requested = session.driver.get_stop_flag();
    let is_live = session.driver.get_source_kind() == SourceKind::Live;
    session.run(|_| {
        let spool_size = spool.lock().get_size_bytes().with_context(|| {
            format!(
                "cannot write the temporary packet file for {}; set --output to a filesystem with free space for the \
                 whole capture",
                format_path(output_path)
            )
        })?;
        if is_live && spool_size > MAX_LIVE_SPOOL_SIZE && !stop_requested.swap(true, Relaxed) {
            let limit = HumanBytes(MAX_LIVE_SPOOL_SIZE);
            print_diagnostic(
                Severity::Warning,
                format_args!("the live capture reached the limit of {limit}; stopping"),
            );
        }
        Ok(())
    })
}

/// Returns the connections to write. Fails if there are none.
fn select_connections(analysis: &AnalysisStage) -> Result<ConnectionSelection> {
    let selector = analysis.get_observer::<ConnectionSelector>().expect("the selector was added as an observer");
    let selection = selector.build_selection(analysis);
    if !selection.is_empty() {
        return Ok(selection);
    }
    if analysis.get_model().connection_count == 0 {
        bail!(
            "no AMQP traffic to extract; the capture contains {}",
            analysis.get_packet_stats().describe_other_traffic()
        );
    }
    bail!("no connection is selected, so nothing was written; list them with `amqpscope report`, or use --all")
}

/// Describes what was written and redacted. It uses standard error, because the pcapng file may be on standard output.
fn print_summary(output_path: &Path, extractor: &Extractor<'_>, summary: &ExtractSummary) {
    let findings = extractor.selection.findings.iter();
    let entries: Vec<_> = findings.map(|finding| FindingEntry::new(finding.clone(), extractor.input_names)).collect();
    let comments = match summary.commented_packet_count {
        0 => String::new(),
        packet_count => format!(", with comments on {}", format_count(packet_count, "packet")),
    };
    let message = format!(
        "wrote {} of {} to {}: {}{comments}",
        format_count(summary.packet_count, "packet"),
        format_count(summary.connection_count, "connection"),
        format_path(output_path),
        format_severity_counts(&entries),
    );
    print_diagnostic(Severity::Note, message);
    if summary.encrypted_connection_count < summary.connection_count {
        let overwritten = extractor.kept_content.describe_overwritten();
        let message = format!("overwrote {overwritten}; addresses, names, routing keys and message ids remain");
        print_diagnostic(Severity::Note, message);
    }
    if summary.encrypted_connection_count > 0 {
        let message = format!(
            "{} stayed encrypted and unredacted, and no key was written; anyone with the key log can read the passwords \
             and bodies",
            format_count(summary.encrypted_connection_count, "TLS connection")
        );
        print_diagnostic(Severity::Note, message);
    }
    if summary.oversized_message_count > 0 {
        let messages = format_count(summary.oversized_message_count, "message");
        print_diagnostic(
            Severity::Warning,
            format_args!("completely overwrote {messages} that exceeded the memory limit for redaction"),
        );
    }
}

/// Analyzes the written file, and warns about each rule of `selection` that it does not reproduce.
///
/// A finding can depend on connections that it does not cite, or on the duration of the capture.
fn verify_findings(output_path: &Path, options: PipelineOptions, selection: &ConnectionSelection, has_since: bool) {
    // Findings about capture quality describe the original input, and are not expected to recur.
    let expected_findings = selection.findings.iter().filter(|finding| finding.rule.category != Category::Capture);
    let mut missing_rule_ids: BTreeSet<_> = expected_findings.map(|finding| finding.rule.id).collect();
    if missing_rule_ids.is_empty() {
        return;
    }
    let Ok(reader) = CaptureFileReader::open(output_path, 0) else { return };
    tracing::info!(path = %format_path(output_path), "analyzing the extract to verify its findings");
    for finding in Pipeline::new(options).run_to_end(reader).get_findings().list_findings() {
        missing_rule_ids.remove(finding.rule.id);
    }
    if !missing_rule_ids.is_empty() {
        let rule_ids = join_items(missing_rule_ids, ", ");
        let advice = if has_since {
            "try an earlier --since"
        } else if selection.includes_all_connections {
            "send the report with it"
        } else {
            "try --all"
        };
        print_diagnostic(
            Severity::Warning,
            format_args!("the extract does not reproduce {rule_ids}, although its comments cite it; {advice}"),
        );
    }
}
