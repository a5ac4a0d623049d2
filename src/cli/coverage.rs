//! The coverage check of `check`, `snapshot` and `diff`, which must not succeed on traffic that they did not analyze.

use super::source::ChildProcess;
use crate::check;
use crate::pipeline::AnalysisStage;

/// The options of the coverage check.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct CoverageArgs {
    /// Continue even if AMQP bytes were lost, could not be decrypted or decoded, or exceeded a limit
    #[arg(long)]
    allow_incomplete: bool,
}

impl CoverageArgs {
    /// Waits for `child_process`, and returns every reason why the finished `analysis` may be incomplete.
    pub fn get_coverage_errors(&self, analysis: &AnalysisStage, child_process: &mut ChildProcess) -> Vec<String> {
        let child_error = child_process.finish().err().map(|error| format!("{error:#}"));
        child_error.into_iter().chain(check::find_coverage_error(analysis, self.allow_incomplete)).collect()
    }
}
