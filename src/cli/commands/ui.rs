//! Starts the terminal UI, runs the analysis on a second thread, and writes the files that the UI saves.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use parking_lot::FairMutex;

use crate::base::Timestamp;
use crate::base::text::{SanitizedText, join_items};
use crate::cli::common_args::CommonArgs;
use crate::cli::output_file::{FileMode, OutputFile};
use crate::cli::paths::format_path;
use crate::cli::run_config::RunConfig;
use crate::cli::session::Session;
use crate::cli::source::{ChildProcess, InputDriver, SourceKind, describe_missed_window};
use crate::cli::{signals, terminal};
use crate::filter::Scope;
use crate::model::WindowState;
use crate::pipeline::{DecodeStage, PacketStats};
use crate::tui::{self, AnalysisState, App, InputKind};

pub fn run_ui(args: &CommonArgs, child_process: &mut ChildProcess) -> Result<()> {
    let RunConfig { mut options, .. } = RunConfig::new(args, Scope::Everything)?;
    AnalysisState::configure_options(&mut options);
    let Session { pipeline, driver, input_names, .. } = Session::start(args, options, child_process)?;
    let source_kind = driver.get_source_kind();
    let stop_requested = driver.get_stop_flag();
    let input_kind = match source_kind {
        SourceKind::Files { total_size } => InputKind::Files(total_size),
        SourceKind::Pipe => InputKind::Pipe,
        SourceKind::Live => InputKind::Live(describe_live_capture(args, &input_names.names)),
    };
    let (state, decode_stage) = AnalysisState::new(pipeline, input_names, input_kind)
        .context("cannot create a temporary file for the UI's history; set TMPDIR to a writable directory")?;
    let mut app = App::new(&state, args.filter.as_deref().unwrap_or_default(), terminal::get_stdout_style().has_color)?;
    let state = Arc::new(FairMutex::new(state));
    let analysis_thread = std::thread::spawn({
        let state = state.clone();
        let has_key_log = args.keylog.is_some();
        move || run_analysis(driver, decode_stage, &state, has_key_log)
    });

    let mut host = ProcessHost { state: &state, quit_requested: signals::register_quit_flag()? };
    let ui_result = tui::run_ui(&mut app, &state, &mut host).context("cannot use the terminal");
    stop_requested.store(true, Relaxed);
    // A live capture must save its last packets, and a panic must propagate. Any other analysis is abandoned.
    if source_kind == SourceKind::Live || tui::has_panicked() {
        analysis_thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    }
    // Drawing fails after SIGHUP because the terminal is closed, which is not an error.
    if host.quit_requested.load(Relaxed) { Ok(()) } else { ui_result }
}

/// Describes the interface and the filters, for the screen that is shown until the first AMQP packet arrives.
fn describe_live_capture(args: &CommonArgs, input_names: &[String]) -> String {
    let ports =
        if args.ports.is_empty() { "any TCP port".into() } else { format!("port {}", join_items(&args.ports, ", ")) };
    let filter = args.capture_filter.as_ref().map(|filter| format!(", within `{}`", SanitizedText(filter.as_bytes())));
    format!("AMQP on {}, {ports}{}", input_names.join(", "), filter.unwrap_or_default())
}

/// Applies the whole input to `state`, which is locked for one batch at a time, and then marks it as finished.
fn run_analysis(
    mut driver: InputDriver,
    mut decode_stage: DecodeStage,
    state: &FairMutex<AnalysisState>,
    has_key_log: bool,
) -> Result<()> {
    let mut pipe_clock = (driver.get_source_kind() == SourceKind::Pipe).then(PipeClock::default);
    let result = driver.run(&mut decode_stage, |batch| {
        let mut state = state.lock();
        state.analysis.apply_batch(batch);
        state.warning = state.analysis.get_external_warning().map(String::from);
        if let Some(pipe_clock) = &mut pipe_clock {
            state.pipe_clock = pipe_clock.estimate_time(state.analysis.get_packet_stats());
        }
        Ok(())
    });
    let mut state = state.lock();
    state.is_finished = true;
    let lacks_secrets = has_key_log && state.analysis.get_progress().tls_secret_count == 0;
    state.warning = match &result {
        Ok(()) if matches!(state.analysis.get_model().window, WindowState::Pending) => {
            describe_missed_window(&state.analysis)
        }
        Ok(()) => lacks_secrets.then(|| "the key log holds no TLS secret".into()).or(state.warning.take()),
        Err(error) => Some(format!("{error:#}")),
    };
    result
}

/// Estimates the capture time of an idle pipe, which has no watermark.
///
/// If packet timestamps are close to the wall clock, the pipe carries a live capture, and time advances between
/// packets.
#[derive(Default)]
struct PipeClock {
    /// The packet count at the previous call of [`Self::estimate_time`].
    packet_count: u64,
    /// The timestamp and the arrival time of the latest packet, if that packet was live.
    last_live_packet: Option<(Timestamp, Instant)>,
}

impl PipeClock {
    /// A packet is live if its timestamp is within this duration of the wall clock.
    const MAX_CLOCK_OFFSET: Duration = Duration::from_secs(10);
    /// The time for which tcpdump may buffer a packet.
    const MAX_BUFFERING_DELAY: Duration = Duration::from_secs(1);

    /// Returns the time up to which all packets should have arrived, or `None` if the pipe is not live.
    fn estimate_time(&mut self, stats: &PacketStats) -> Option<Timestamp> {
        if let Some(timestamp) = stats.last_timestamp
            && stats.packet_count != self.packet_count
        {
            self.packet_count = stats.packet_count;
            let now = Timestamp::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let is_live = !timestamp.to_wall_clock().differs_by_more_than(now, Self::MAX_CLOCK_OFFSET);
            self.last_live_packet = is_live.then(|| (timestamp, Instant::now()));
        }
        let (timestamp, arrival_time) = self.last_live_packet?;
        Some(timestamp + arrival_time.elapsed().saturating_sub(Self::MAX_BUFFERING_DELAY))
    }
}

/// Gives the UI access to signals and to the working directory.
struct ProcessHost<'a> {
    state: &'a FairMutex<AnalysisState>,
    quit_requested: Arc<AtomicBool>,
}

impl tui::UiHost for ProcessHost<'_> {
    fn is_quit_requested(&self) -> bool {
        self.quit_requested.load(Relaxed)
    }

    fn save_view(&mut self, name: &str, json: &str) -> Result<String, String> {
        let path = save_numbered_file(name, "json", FileMode::Default, |file| file.write_all(json.as_bytes()))?;
        Ok(format!("saved {}", format_path(&path)))
    }

    fn save_packets(&mut self) -> Result<String, String> {
        let write_packets = |file: &mut File| self.state.lock().save_recent_packets(file);
        let path = save_numbered_file("recent", "pcap", FileMode::Private, write_packets)?;
        Ok(format!("saved {}; it holds passwords and bodies", format_path(&path)))
    }
}

/// Calls `write` to create `amqpscope-NAME-N.EXTENSION` in the working directory, with the lowest unused N. Returns its
/// path, or an error message for the status line.
fn save_numbered_file(
    name: &str,
    extension: &str,
    mode: FileMode,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<PathBuf, String> {
    let mut paths = (1..).map(|number| PathBuf::from(format!("amqpscope-{name}-{number}.{extension}")));
    let path = paths.find(|path| path.symlink_metadata().is_err()).unwrap_or_default();
    OutputFile::create(&path, mode, &[]).and_then(|file| file.commit(write)).map_err(|error| format!("{error:#}"))?;
    Ok(path)
}
