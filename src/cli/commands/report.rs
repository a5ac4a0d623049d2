//! The `report` command, which is also the default when standard output is not a terminal.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueHint;

use crate::cli::common_args::CommonArgs;
use crate::cli::output_file::{FileMode, OutputFile};
use crate::cli::paths::{format_path, is_stdio};
use crate::cli::run_config::RunConfig;
use crate::cli::session::Session;
use crate::cli::source::ChildProcess;
use crate::cli::terminal::{self, STDOUT_ERROR};
use crate::filter::{Filter, Scope};
use crate::render::finding::format_severity_counts;
use crate::render::follow::FindingPrinter;
use crate::render::{LineWriter, html};
use crate::report::Report;
use crate::report::timeline::Timeline;
use crate::rules::Severity;

#[derive(clap::Args)]
pub struct ReportArgs {
    /// Print one JSON object; with --follow, print one JSON line per change to a finding
    #[arg(long)]
    json: bool,
    /// Write the report to this file as a self-contained HTML page with diagrams and charts; `-` is standard output
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, conflicts_with = "json")]
    html: Option<PathBuf>,
    /// Print findings as they are raised, updated and withdrawn
    #[arg(long)]
    follow: bool,
    #[command(flatten)]
    common: CommonArgs,
}

/// Prints the text report in place of the UI. The findings of a live capture are printed as they occur.
pub fn run_default_report(common: &CommonArgs, child_process: &mut ChildProcess) -> Result<()> {
    let args = ReportArgs { json: false, html: None, follow: common.is_live(), common: common.clone() };
    run_report(&args, child_process)
}

pub fn run_report(args: &ReportArgs, child_process: &mut ChildProcess) -> Result<()> {
    let run_config = RunConfig::new(&args.common, Scope::Findings)?;
    if let Some(path) = &args.html {
        return write_html_report(path, args, run_config, child_process);
    }
    let mut session = Session::start(&args.common, run_config.options, child_process)?;
    let report = build_report(&mut session, &run_config.filter, args)?;
    // The process is about to exit, and freeing the model's tables would take 10% of the run time.
    std::mem::forget(session);
    let style = terminal::get_stdout_style();
    match args {
        ReportArgs { json: true, follow: true, .. } => Ok(()),
        ReportArgs { json: true, .. } => terminal::print_json(&report),
        ReportArgs { follow: true, .. } => terminal::print_text(&report.render_follow_summary(style)),
        _ => terminal::print_text(&report.render_text(style)),
    }
}

fn write_html_report(
    path: &Path,
    args: &ReportArgs,
    run_config: RunConfig,
    child_process: &mut ChildProcess,
) -> Result<()> {
    let output_file = if is_stdio(path) {
        ensure!(!args.follow, "`--html -` and `--follow` both write to standard output; set `--html` to a file path");
        None
    } else {
        Some(OutputFile::create(path, FileMode::Default, &args.common.list_input_paths())?)
    };
    let mut session = Session::start(&args.common, run_config.options, child_process)?;
    session.pipeline.add_observer(Timeline::default());
    let report = build_report(&mut session, &run_config.filter, args)?;
    let analysis = session.get_analysis();
    let timeline = analysis.get_observer().expect("the timeline was added as an observer");
    let page = html::render_page(&report, analysis.get_model(), timeline, args.common.filter.as_deref());
    let Some(output_file) = output_file else { return terminal::print_text(&page) };
    output_file.commit_text(&page)?;
    let summary = match report.capture.other_traffic {
        Some(_) => "no AMQP".into(),
        None => format_severity_counts(&report.findings),
    };
    terminal::print_diagnostic(Severity::Note, format_args!("wrote {}: {summary}", format_path(path)));
    Ok(())
}

/// Runs `session` to its end, and returns the report. With `--follow`, also prints each change to a finding.
fn build_report(session: &mut Session, filter: &Filter, args: &ReportArgs) -> Result<Report> {
    if args.follow {
        let writer = LineWriter::new(std::io::stdout(), args.json);
        let mut printer =
            FindingPrinter::new(writer, session.input_names.clone(), terminal::get_stdout_style(), filter.clone());
        session.shows_progress = false;
        session.run(|analysis| {
            let is_finished = analysis.get_progress().is_finished;
            printer.print_changes(analysis, is_finished);
            printer.writer.flush().context(STDOUT_ERROR)
        })?;
    } else {
        session.run(|_| Ok(()))?;
    }
    session.report_excluded_findings(filter);
    Ok(Report::new(session.get_analysis(), &session.input_names, filter))
}
