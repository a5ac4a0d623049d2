//! The `diff` command, which compares two runs. Each is a stored snapshot, or packets from which one is taken.

use std::fs::File;
use std::io::{self, Cursor, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueHint;

use super::snapshot::take_snapshot;
use crate::capture::{CaptureError, CaptureFileReader};
use crate::cli::common_args::CommonArgs;
use crate::cli::coverage::CoverageArgs;
use crate::cli::exit_code::EXIT_CHECK_FAILED;
use crate::cli::paths::{format_input_name, format_path, is_stdio};
use crate::cli::run_config::RunConfig;
use crate::cli::source::{ChildProcess, Input};
use crate::cli::terminal;
use crate::filter::Scope;
use crate::render::json;
use crate::rules::Severity;
use crate::snapshot::diff::{SnapshotDiff, Tolerance};
use crate::snapshot::{Snapshot, SnapshotOutput, has_snapshot_prefix};

/// This is far above the size of any real snapshot. It bounds memory use if a large JSON log is given by mistake.
const MAX_SNAPSHOT_SIZE: u64 = 256 << 20;
/// The number of bytes that are read to distinguish a snapshot from a capture. It is the length of a pcap file header,
/// because a pipe may block for a long time after that.
const PROBE_LENGTH: u64 = 24;

#[derive(clap::Args)]
#[command(mut_args(rename_files_argument))]
pub struct DiffArgs {
    /// The baseline: a snapshot or a capture file
    #[arg(value_hint = ValueHint::FilePath)]
    old: PathBuf,
    /// Print the differences as one JSON object
    #[arg(long)]
    json: bool,
    /// Print the differences as Markdown, for a pull request or a CI job summary
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Also compare counts. This is implied if a snapshot is given and every given snapshot has counts
    #[arg(long)]
    counts: bool,
    /// The allowed change of a count, as a percentage or an integer [default: 10%]
    #[arg(long, value_name = "AMOUNT")]
    tolerance: Option<Tolerance>,
    #[command(flatten)]
    coverage: CoverageArgs,
    #[command(flatten)]
    common: CommonArgs,
}

/// Presents [`CommonArgs::files`] as the `NEW` operand in `--help`.
fn rename_files_argument(argument: clap::Arg) -> clap::Arg {
    match argument.get_id().as_str() {
        "files" => argument.value_name("NEW").help("A snapshot or capture files to compare; `-` reads standard input"),
        _ => argument,
    }
}

/// The old or the new run.
enum Operand {
    Snapshot(Snapshot),
    /// A packet source, with its input if that was already opened to detect its format.
    Packets(Option<Input>),
}

impl Operand {
    fn as_snapshot(&self) -> Option<&Snapshot> {
        match self {
            Self::Snapshot(snapshot) => Some(snapshot),
            Self::Packets(_) => None,
        }
    }
}

pub fn run_diff(args: &DiffArgs, child_process: &mut ChildProcess) -> Result<ExitCode> {
    let common = &args.common;
    let run_config = RunConfig::new(common, Scope::Findings)?;
    ensure!(
        common.is_live() || !common.files.is_empty(),
        "nothing to compare {} with; specify NEW as a snapshot, a capture file or `-- COMMAND`",
        format_path(&args.old)
    );
    ensure!(!is_stdio(&args.old) || common.files != [PathBuf::from("-")], "only one of OLD and NEW can be `-`");
    let old_operand = open_operand(&args.old)?;
    let new_operand = match &common.files[..] {
        [path] if !common.is_live() => open_operand(path)?,
        _ => Operand::Packets(None),
    };
    let snapshots: Vec<_> = [&old_operand, &new_operand].into_iter().filter_map(Operand::as_snapshot).collect();
    let compares_counts = should_compare_counts(args, &snapshots)?;
    ensure!(
        snapshots.len() < 2 || run_config.filter.is_empty(),
        "`-Y` applies only to packets, and both OLD and NEW are snapshots"
    );
    ensure!(
        snapshots.len() < 2 || !common.has_time_window(),
        "`--since` and `--until` apply only to packets, and both OLD and NEW are snapshots"
    );
    // A wall-clock time cannot lie in two runs, so it selects from NEW unless that is a snapshot.
    let is_new_snapshot = new_operand.as_snapshot().is_some();
    let [since, until] =
        [common.since, common.until].map(|bound| bound.filter(|bound| bound.is_relative() || is_new_snapshot));

    let mut resolve_operand = |operand, source_args: &CommonArgs| -> Result<SnapshotOutput> {
        let mut output = match operand {
            Operand::Snapshot(snapshot) => SnapshotOutput { snapshot, finding_messages: Default::default() },
            Operand::Packets(input) => take_snapshot(source_args, &run_config, &args.coverage, input, child_process)?,
        };
        run_config.config.snapshot.ignore.apply_to_snapshot(&mut output.snapshot);
        if !compares_counts {
            output.snapshot.remove_counts();
        }
        Ok(output.unify_redaction()?)
    };
    // NEW is resolved first, so that a live capture drops privileges before any packet of OLD is parsed.
    let new = resolve_operand(new_operand, common)?;
    let old_args = CommonArgs {
        files: vec![args.old.clone()],
        keylog: common.keylog.clone(),
        since,
        until,
        broker: common.broker.clone(),
        broker_ca: common.broker_ca.clone(),
        ..CommonArgs::default()
    };
    let old = resolve_operand(old_operand, &old_args)?;

    let tolerance = args.tolerance.unwrap_or(run_config.config.snapshot.tolerance);
    let diff = SnapshotDiff::new(&old.snapshot, &new.snapshot, &new.finding_messages, tolerance);
    let text = match args {
        DiffArgs { json: true, .. } => json::to_pretty_json(&diff),
        DiffArgs { markdown: true, .. } => diff.render_markdown(),
        _ => diff.render_text(terminal::get_stdout_style()),
    };
    terminal::print_ignoring_broken_pipe(&text)?;
    Ok(if diff.changes.is_empty() { ExitCode::SUCCESS } else { EXIT_CHECK_FAILED.into() })
}

/// Returns whether counts are compared, given the operands that are stored `snapshots`. Fails if `--counts` requires
/// counts that a snapshot lacks.
fn should_compare_counts(args: &DiffArgs, snapshots: &[&Snapshot]) -> Result<bool> {
    let has_counts = snapshots.iter().all(|snapshot| snapshot.has_counts());
    ensure!(has_counts || !args.counts, "a snapshot has no counts; recreate it with `snapshot --counts`");
    let compares_counts = has_counts && (args.counts || !snapshots.is_empty());
    if !compares_counts && args.tolerance.is_some() {
        let message = "`--tolerance` has no effect because no counts are compared; see `--counts`";
        terminal::print_diagnostic(Severity::Warning, message);
    }
    Ok(compares_counts)
}

/// Opens `path` and detects its format. It is opened only once, because it may be a pipe such as
/// `<(git show main:amqp.json)`.
fn open_operand(path: &Path) -> Result<Operand> {
    let name = format_input_name(path);
    let format_read_error = || format!("cannot read {name}");
    let mut reader: Box<dyn Read + Send> = if is_stdio(path) {
        ensure!(
            !io::stdin().is_terminal(),
            "standard input is a terminal; `-` reads a snapshot or a capture from a pipe"
        );
        Box::new(io::stdin())
    } else {
        ensure!(path.exists(), "{name}: no such file; check the path, or create a snapshot with `snapshot -o FILE`");
        Box::new(File::open(path).with_context(format_read_error)?)
    };
    let mut bytes = Vec::new();
    reader.by_ref().take(PROBE_LENGTH).read_to_end(&mut bytes).with_context(format_read_error)?;
    if has_snapshot_prefix(&bytes) || path.extension().is_some_and(|extension| extension == "json") {
        reader.take(MAX_SNAPSHOT_SIZE).read_to_end(&mut bytes).with_context(format_read_error)?;
        return Snapshot::parse(&bytes).map(Operand::Snapshot).map_err(|error| anyhow!("{name} {error}"));
    }
    match CaptureFileReader::new(name, 0, Cursor::new(bytes).chain(reader)) {
        Ok(source) => Ok(Operand::Packets(Some(Input::from_files(Box::new(source), &[path.into()])))),
        Err(CaptureError::NotACapture { name, diagnosis }) => {
            bail!("{name} is neither a snapshot nor a capture: {diagnosis}")
        }
        Err(error) => Err(error.into()),
    }
}
