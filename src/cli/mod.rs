//! The command-line interface: parses the arguments, and connects a source and an output to the pipeline.
//!
//! Imports run in one direction: `args` uses `commands`, which use `session`, which uses `source`. The remaining
//! modules are leaves that any of those may use.

mod args;
mod commands;
mod common_args;
mod config;
mod coverage;
mod destination;
mod exit_code;
mod external;
mod logging;
mod output_file;
mod paths;
mod privileges;
mod removal_guard;
mod run_config;
mod session;
mod signals;
mod source;
mod terminal;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use args::Cli;
use clap::CommandFactory;
use common_args::CommonArgs;
use exit_code::EXIT_ERROR;
use source::ChildProcess;

use crate::rules::Severity;

/// Runs the command that the process arguments select, and returns the exit code.
pub fn main() -> ExitCode {
    let cli = Cli::parse_or_exit();
    // The handle lives here so that the child is always awaited and its failure reported, however the command ends.
    let mut child_process = ChildProcess::default();
    let command_result = run_cli(cli, &mut child_process);
    let child_result = child_process.finish();
    let exit_code = command_result.unwrap_or_else(report_error);
    child_result.map_or_else(report_error, |()| exit_code)
}

fn run_cli(cli: Cli, child_process: &mut ChildProcess) -> Result<ExitCode> {
    let is_ui = cli.command.is_none() && !cli.list_interfaces && io::stdout().is_terminal();
    let _log_guard = logging::install_subscriber(cli.verbose, is_ui)?;
    match cli.command {
        Some(command) => return commands::run_command(command, Cli::command, child_process),
        None if cli.list_interfaces => source::print_interfaces()?,
        None if is_ui => commands::run_ui(&CommonArgs { is_ui, ..cli.common }, child_process)?,
        None => commands::run_default_report(&cli.common, child_process)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints `error`, and returns the exit code for it. A broken pipe is a normal end, as in `amqpscope frames | head`.
fn report_error(error: anyhow::Error) -> ExitCode {
    if terminal::is_broken_pipe(&error) {
        return ExitCode::SUCCESS;
    }
    terminal::print_diagnostic(Severity::Error, format_args!("{error:#}"));
    EXIT_ERROR.into()
}
