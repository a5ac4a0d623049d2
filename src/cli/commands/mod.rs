//! The subcommands, one per file, and the terminal UI.
//!
//! The doc comments of clap types, variants and fields are the `--help` text.

mod broker_state;
mod check;
mod completions;
mod diff;
mod explain;
mod extract;
mod frames;
mod listing;
mod man_page;
mod messages;
mod report;
mod schema;
mod snapshot;
mod ui;

use std::process::ExitCode;

use anyhow::Result;
pub use report::run_default_report;
pub use ui::run_ui;

use super::source::ChildProcess;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the findings, followed by connections, queues and latencies
    Report(report::ReportArgs),
    /// Print one line per frame
    Frames(listing::ListingArgs),
    /// Print one line per message, with its trace from publish to settlement
    Messages(listing::ListingArgs),
    /// Exit with code 1 on findings or exceeded budgets, for use in CI
    Check(check::CheckArgs),
    /// Write the AMQP behavior of a run as deterministic JSON
    Snapshot(snapshot::SnapshotArgs),
    /// Compare the AMQP behavior of two runs, given as snapshots or captures
    Diff(diff::DiffArgs),
    /// Write a reduced, redacted and annotated pcapng file, for a bug report or Wireshark
    ///
    /// The file contains the connections that -Y selects. Without -Y, it contains those that findings refer to, or all
    /// connections if there are no findings. Each evidence packet has a comment. Credentials, message bodies and
    /// undecodable bytes are overwritten. TLS traffic stays encrypted, and no keys are written.
    Extract(Box<extract::ExtractArgs>),
    /// Save a broker's connections, consumers, topology and policies, without secrets
    ///
    /// It reads RabbitMQ's management API and changes nothing. The user needs the `monitoring` tag.
    BrokerState(broker_state::BrokerStateArgs),
    /// Print the man page, as in `amqpscope man | man -l -`
    Man,
    /// Print a shell completion script
    Completions(completions::CompletionsArgs),
    /// Describe a rule and how to fix its findings
    Explain(explain::ExplainArgs),
    /// Print the JSON Schema of an output format
    Schema(schema::SchemaArgs),
}

/// Runs `command`, and returns the exit code. `build_definition` returns the top-level argument definition.
pub fn run_command(
    command: Command,
    build_definition: fn() -> clap::Command,
    child_process: &mut ChildProcess,
) -> Result<ExitCode> {
    match command {
        Command::Check(args) => return check::run_check(&args, child_process),
        Command::Diff(args) => return diff::run_diff(&args, child_process),
        Command::Report(args) => report::run_report(&args, child_process)?,
        Command::Frames(args) => frames::run_frames(&args, child_process)?,
        Command::Messages(args) => messages::run_messages(&args, child_process)?,
        Command::Snapshot(args) => snapshot::run_snapshot(&args, child_process)?,
        Command::Extract(args) => extract::run_extract(&args, child_process)?,
        Command::BrokerState(args) => broker_state::save_broker_state(&args)?,
        Command::Man => man_page::print_man_page(build_definition())?,
        Command::Completions(args) => completions::print_completions(&args, build_definition())?,
        Command::Explain(args) => explain::print_explanation(&args)?,
        Command::Schema(args) => schema::print_schema(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}
