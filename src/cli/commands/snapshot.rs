//! The `snapshot` command, which writes the behavior of a run as deterministic JSON.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use crate::base::text::format_count;
use crate::cli::common_args::CommonArgs;
use crate::cli::coverage::CoverageArgs;
use crate::cli::output_file::{FileMode, OutputFile};
use crate::cli::paths::is_stdio;
use crate::cli::run_config::RunConfig;
use crate::cli::session::Session;
use crate::cli::source::{ChildProcess, Input};
use crate::cli::terminal;
use crate::filter::{ReportRecord, Scope};
use crate::rules::Severity;
use crate::snapshot::{SnapshotBuilder, SnapshotOutput};

#[derive(clap::Args)]
pub struct SnapshotArgs {
    /// Include message, connection and channel counts, which `diff` compares within a tolerance
    #[arg(long)]
    counts: bool,
    /// Write the snapshot to this file, which is replaced only on success [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    coverage: CoverageArgs,
    #[command(flatten)]
    common: CommonArgs,
}

pub fn run_snapshot(args: &SnapshotArgs, child_process: &mut ChildProcess) -> Result<()> {
    let run_config = RunConfig::new(&args.common, Scope::Findings)?;
    let output_file = match &args.output {
        Some(path) if !is_stdio(path) => {
            Some(OutputFile::create(path, FileMode::Default, &args.common.list_input_paths())?)
        }
        _ => None,
    };
    let mut snapshot = take_snapshot(&args.common, &run_config, &args.coverage, None, child_process)?.snapshot;
    run_config.config.snapshot.ignore.apply_to_snapshot(&mut snapshot);
    if !args.counts {
        snapshot.remove_counts();
    }
    let text = snapshot.to_json();
    match output_file {
        Some(output_file) => output_file.commit_text(&text),
        None => terminal::print_text(&text),
    }
}

/// Analyzes the source of `args`, or `opened_input` if there is one, and returns its snapshot with counts.
///
/// Fails if the coverage check fails, or if a filter leaves the snapshot empty.
pub fn take_snapshot(
    args: &CommonArgs,
    run_config: &RunConfig,
    coverage: &CoverageArgs,
    opened_input: Option<Input>,
    child_process: &mut ChildProcess,
) -> Result<SnapshotOutput> {
    let RunConfig { options, filter, config } = run_config;
    let mut options = options.clone();
    options.model.retains_properties = true;
    let mut session = Session::start_with_input(args, options, opened_input, child_process)?;
    session.pipeline.add_observer(SnapshotBuilder::new(config.snapshot.names.clone(), filter.clone()));
    session.run(|_| Ok(()))?;

    let input_name = session.input_names.names.join(", ");
    let analysis = &mut session.pipeline.analysis_stage;
    let coverage_errors = coverage.get_coverage_errors(analysis, child_process);
    if !coverage_errors.is_empty() {
        // `diff` can read two captures, so the message names the file.
        let prefix = if args.is_live() { String::new() } else { format!("{input_name}: ") };
        bail!("{prefix}{}", coverage_errors.join("\n  and "));
    }
    let midstream_count = analysis.get_coverage().midstream_connections;
    if midstream_count > 0 && args.broker.is_none() {
        let connections = format_count(midstream_count, "connection");
        terminal::print_diagnostic(
            Severity::Warning,
            format_args!(
                "{input_name} lacks the handshake of {connections}, so client identities and settings are unknown; start \
                 the capture before the client, or use `-- COMMAND` or `--broker`"
            ),
        );
    }
    let model = analysis.get_model();
    let mut findings = analysis.get_findings().list_findings();
    findings.retain(|finding| filter.matches_record(&ReportRecord::Finding(model, finding)));
    let builder = analysis.get_observer_mut::<SnapshotBuilder>().expect("the builder was added as an observer");
    let output = builder.build_snapshot(findings)?;
    let is_empty = output.snapshot.clients.is_empty() && output.snapshot.queues.is_empty();
    ensure!(filter.is_empty() || !is_empty, "the filter selects nothing in {input_name}; check the -Y expression");
    Ok(output)
}
