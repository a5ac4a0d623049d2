//! The arguments and the output loop of `frames` and `messages`, which print one line per record.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use crate::base::Limit;
use crate::base::text::format_count;
use crate::cli::common_args::CommonArgs;
use crate::cli::run_config::RunConfig;
use crate::cli::session::Session;
use crate::cli::terminal::{self, STDOUT_ERROR};
use crate::filter::Scope;
use crate::model::Model;
use crate::pipeline::{AnalysisStage, Observer};
use crate::render::LineWriter;
use crate::rules::Severity;

#[derive(clap::Args)]
pub struct ListingArgs {
    /// Print JSON Lines
    #[arg(long)]
    pub json: bool,
    /// Include message bodies, decoded according to their content type
    #[arg(long)]
    pub bodies: bool,
    /// Retain at most this many bytes of each body, for --bodies and the filter field `body`
    #[arg(long, value_name = "SIZE", default_value = "64KiB")]
    pub body_limit: ByteSize,
    #[command(flatten)]
    pub common: CommonArgs,
}

impl ListingArgs {
    pub fn build_run_config(&self, scope: Scope) -> Result<RunConfig> {
        let mut run_config = RunConfig::new(&self.common, scope)?;
        let body_limit = self.body_limit.as_u64();
        ensure!(
            body_limit <= Limit::FrameSize.get_value() as u64,
            "`--body-limit` must be at most {}, but is {}",
            Limit::FrameSize.format_value(),
            self.body_limit
        );
        if self.bodies || run_config.filter.needs_bodies() {
            run_config.options.model.body_limit = body_limit as usize;
        }
        Ok(run_config)
    }
}

/// An observer that prints one line for each record that matches its filter.
pub trait RecordPrinter: Observer {
    /// The singular noun for a record, for diagnostics.
    const RECORD_NAME: &str;

    fn get_writer(&mut self) -> &mut LineWriter;

    /// Returns the number of records in the capture, before filtering.
    fn count_records(model: &Model) -> u64;
}

/// Runs `session` with `printer`, and flushes its lines after each batch.
pub fn print_records<P: RecordPrinter>(mut session: Session, printer: P) -> Result<()> {
    session.pipeline.add_observer(printer);
    session.shows_progress &= !io::stdout().is_terminal();
    let mut line_count = 0;
    session.run(|analysis| {
        let writer = analysis.get_observer_mut::<P>().expect("the printer was added as an observer").get_writer();
        line_count = writer.line_count;
        writer.flush().context(STDOUT_ERROR)
    })?;
    if let Some(note) = explain_missing_records::<P>(session.get_analysis(), line_count) {
        terminal::print_diagnostic(Severity::Note, note);
    }
    Ok(())
}

/// Returns the reason why an output of `line_count` lines is empty or incomplete, if it is.
fn explain_missing_records<P: RecordPrinter>(analysis: &AnalysisStage, line_count: u64) -> Option<String> {
    let model = analysis.get_model();
    let coverage = analysis.get_coverage();
    if !coverage.is_complete() {
        return Some(format!("the capture is incomplete: {}", coverage.format_summary()));
    }
    if model.connection_count == 0 {
        let other_traffic = analysis.get_packet_stats().describe_other_traffic();
        return Some(format!("no AMQP traffic was found; the capture contains {other_traffic}"));
    }
    if line_count > 0 {
        return None;
    }
    Some(match P::count_records(model) {
        0 => format!("the capture contains no {}s", P::RECORD_NAME),
        record_count => format!("the filter selects none of the {}", format_count(record_count, P::RECORD_NAME)),
    })
}
