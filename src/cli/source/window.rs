//! Validates `--since` and `--until`, and applies them to an input.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::files::open_files;
use super::input::Input;
use crate::base::Timestamp;
use crate::capture::{PacketBatch, TimeBound, TimeWindowSource};
use crate::cli::common_args::CommonArgs;
use crate::cli::paths::{is_special_file, is_stdio};
use crate::model::WindowState;
use crate::pipeline::AnalysisStage;

fn needs_end_time(args: &CommonArgs) -> bool {
    [args.since, args.until].iter().any(|bound| matches!(bound, Some(TimeBound::BeforeEnd(_))))
}

/// Fails if the window of `args` does not apply to their source. This does not open the source.
pub fn validate_window(args: &CommonArgs) -> Result<()> {
    let can_read_twice = !args.is_live() && !args.files.iter().any(|path| is_stdio(path) || is_special_file(path));
    ensure!(
        can_read_twice || !needs_end_time(args),
        "a time before the last packet, such as -5m, requires capture files; for a pipe or a live capture, give an \
         offset from the first packet or a wall-clock time"
    );
    Ok(())
}

pub fn apply_window(args: &CommonArgs, mut input: Input) -> Result<Input> {
    if args.has_time_window() {
        let end_time = if needs_end_time(args) { find_end_time(&args.files)? } else { None };
        input.source = Box::new(TimeWindowSource::new(input.source, args.since, args.until, end_time));
    }
    Ok(input)
}

/// Reads the captures at `paths`, and returns the time of their last packet.
fn find_end_time(paths: &[PathBuf]) -> Result<Option<Timestamp>> {
    let mut source = open_files(paths)?.source;
    let mut batch = PacketBatch::default();
    let mut end_time = None;
    loop {
        let has_more = source.fill_batch(&mut batch);
        end_time = end_time.max(batch.packets.iter().map(|packet| packet.packet_ref.time).max());
        if !has_more {
            return Ok(end_time);
        }
    }
}

/// Explains why the window lies outside the input of the finished `analysis`, if it does.
pub fn describe_missed_window(analysis: &AnalysisStage) -> Option<String> {
    const ADVICE: &str = "a time without an offset is in UTC, and `amqpscope report` shows the times of a capture";
    let stats = analysis.get_packet_stats();
    let Some((first, last)) = stats.first_timestamp.zip(stats.last_timestamp) else {
        return Some(format!("the input has no packet before `--until` or its end; {ADVICE}"));
    };
    matches!(analysis.get_model().window, WindowState::Pending).then(|| {
        format!(
            "`--since` is later than `--until` or the end of the input, which was read from {first} to {last}; {ADVICE}"
        )
    })
}
