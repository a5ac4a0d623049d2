//! The `check` command, which maps findings, budgets and coverage to an exit code.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::check::{CheckResult, CheckStatus, SelectionObserver};
use crate::cli::common_args::CommonArgs;
use crate::cli::coverage::CoverageArgs;
use crate::cli::exit_code::{EXIT_CHECK_FAILED, EXIT_ERROR};
use crate::cli::output_file::{FileMode, OutputFile};
use crate::cli::run_config::RunConfig;
use crate::cli::session::Session;
use crate::cli::source::ChildProcess;
use crate::cli::terminal;
use crate::filter::Scope;
use crate::render::json;
use crate::report::Report;
use crate::rules::{Rule, Severity};

#[derive(clap::Args)]
pub struct CheckArgs {
    /// Fail on findings of this severity or higher [default: error]
    #[arg(long, value_name = "SEVERITY", value_parser = build_severity_parser())]
    fail_on: Option<Severity>,
    /// Report findings of this rule without failing; may be repeated
    #[arg(long, value_name = "RULE", value_delimiter = ',', value_parser = Rule::find_by_id)]
    allow: Vec<&'static Rule>,
    /// Also write the result to this file as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    coverage: CoverageArgs,
    #[command(flatten)]
    common: CommonArgs,
}

fn build_severity_parser() -> impl TypedValueParser<Value = Severity> {
    PossibleValuesParser::new(Severity::ALL.map(Severity::get_name)).try_map(|name| {
        Severity::ALL.into_iter().find(|severity| severity.get_name() == name).ok_or("unknown severity")
    })
}

pub fn run_check(args: &CheckArgs, child_process: &mut ChildProcess) -> Result<ExitCode> {
    let RunConfig { mut options, filter, config } = RunConfig::new(&args.common, Scope::Findings)?;
    options.rules.allowed.extend(args.allow.iter().map(|rule| rule.id));
    let create_file = |path| OutputFile::create(path, FileMode::Default, &args.common.list_input_paths());
    let junit_file = args.junit.as_deref().map(create_file).transpose()?;
    let mut session = Session::start(&args.common, options, child_process)?;
    if let Some(observer) = SelectionObserver::from_filter(&filter) {
        session.pipeline.add_observer(observer);
    }
    session.run(|_| Ok(()))?;
    session.report_excluded_findings(&filter);

    let analysis = session.get_analysis();
    let fail_on = args.fail_on.or(config.fail_on).unwrap_or(Severity::Error);
    let mut coverage_errors = args.coverage.get_coverage_errors(analysis, child_process);
    let selection = analysis.get_observer::<SelectionObserver>();
    coverage_errors.extend(selection.and_then(|selection| selection.find_selection_error(analysis, fail_on)));
    let result = CheckResult::new(
        Report::new(analysis, &session.input_names, &filter),
        fail_on,
        config.budgets.iter().map(|budget| budget.evaluate_limits(analysis.get_model())).collect(),
        coverage_errors,
    );
    if let Some(junit_file) = junit_file {
        junit_file.commit_text(&result.render_junit())?;
    }
    let text = if args.json { json::to_pretty_json(&result) } else { result.render_text(terminal::get_stdout_style()) };
    terminal::print_ignoring_broken_pipe(&text)?;
    for error in &result.coverage_errors {
        terminal::print_diagnostic(Severity::Error, error);
    }
    Ok(match result.status {
        CheckStatus::Passed => ExitCode::SUCCESS,
        CheckStatus::Failed => EXIT_CHECK_FAILED.into(),
        CheckStatus::Inconclusive => EXIT_ERROR.into(),
    })
}
