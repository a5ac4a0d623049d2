//! One run of the pipeline over the source that the arguments select.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};

use super::common_args::CommonArgs;
use super::source::{self, ChildProcess, Input, InputDriver, SourceKind};
use super::terminal::print_diagnostic;
use super::{external, logging, signals};
use crate::base::text::{format_count, join_items};
use crate::filter::{Filter, ReportRecord};
use crate::pipeline::{AnalysisStage, Pipeline, PipelineOptions};
use crate::report::InputNames;
use crate::rules::Severity;

/// A run that ends sooner shows no progress bar.
const PROGRESS_BAR_DELAY: Duration = Duration::from_millis(500);
/// The default of `quiet_time` for an input that may never end. The traces of a file can wait for later steps.
const STREAMING_TRACE_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// The number of connections that the warning about open connections names.
const MAX_LISTED_CONNECTIONS: usize = 3;

/// An open source and the pipeline that analyzes it. A command adds its observers, and then calls [`Self::run`].
pub struct Session {
    pub pipeline: Pipeline,
    pub driver: InputDriver,
    pub input_names: InputNames,
    /// This must be `false` if anything else writes to the terminal during the run.
    pub shows_progress: bool,
    /// Whether `--keylog` was given.
    has_key_log: bool,
    has_child_process: bool,
    has_time_window: bool,
}

impl Session {
    /// Opens the source that `args` select. For `-- COMMAND`, also starts the command in `child_process`.
    pub fn start(args: &CommonArgs, options: PipelineOptions, child_process: &mut ChildProcess) -> Result<Self> {
        Self::start_with_input(args, options, None, child_process)
    }

    /// Like [`Self::start`], but uses `opened_input`, if there is one, instead of opening the file in `args` again.
    pub fn start_with_input(
        args: &CommonArgs,
        mut options: PipelineOptions,
        opened_input: Option<Input>,
        child_process: &mut ChildProcess,
    ) -> Result<Self> {
        let stop_requested = Arc::default();
        let external_sources = external::open_external_sources(args, &mut options)?;
        let input = source::open_input(args, opened_input, &stop_requested, child_process)?;
        // A signal aborts the analysis of a file, because a partial report would look like a complete one. With a child
        // process, signals are forwarded and the capture ends when the child exits.
        if !input.kind.is_files() && !args.has_child_command() {
            signals::register_stop_handlers(&stop_requested)?;
        }
        if !input.kind.is_files() {
            options.model.trace_idle_timeout.get_or_insert(STREAMING_TRACE_IDLE_TIMEOUT);
        }
        let mut pipeline = Pipeline::new(options);
        for source in external_sources {
            pipeline.analysis_stage.add_external_source(source);
        }
        if args.since.is_some() {
            pipeline.analysis_stage.await_window();
        }
        let pcap_recorder = input.pcap_recorder.map(|recorder| pipeline.add_recorder(recorder));
        Ok(Self {
            pipeline,
            driver: InputDriver::new(input.source, input.kind, pcap_recorder, stop_requested, args.duration),
            input_names: input.names,
            shows_progress: !logging::is_enabled(),
            has_key_log: args.keylog.is_some(),
            has_time_window: args.has_time_window(),
            has_child_process: args.has_child_command(),
        })
    }

    pub fn get_analysis(&self) -> &AnalysisStage {
        &self.pipeline.analysis_stage
    }

    /// Analyzes the input to its end, and calls `after_batch` after each batch, including the final one.
    pub fn run(&mut self, mut after_batch: impl FnMut(&mut AnalysisStage) -> Result<()>) -> Result<()> {
        self.driver.start_recording()?;
        let source_kind = self.driver.get_source_kind();
        if source_kind == SourceKind::Live && !self.has_child_process {
            let names = self.input_names.names.join(", ");
            print_diagnostic(Severity::Note, format_args!("listening on {names}; press Ctrl-C to stop"));
        }
        let start = Instant::now();
        let mut progress_bar = None;
        let Pipeline { decode_stage, analysis_stage } = &mut self.pipeline;
        let result = self.driver.run(decode_stage, |batch| {
            analysis_stage.apply_batch(batch);
            let bytes_read = analysis_stage.get_progress().bytes_read;
            if let SourceKind::Files { total_size } = source_kind
                && self.shows_progress
                && start.elapsed() > PROGRESS_BAR_DELAY
                && bytes_read > 0
            {
                progress_bar.get_or_insert_with(|| create_progress_bar(total_size)).set_position(bytes_read);
            }
            after_batch(analysis_stage)
        });
        if let Some(progress_bar) = progress_bar {
            progress_bar.finish_and_clear();
        }
        for note in self.driver.list_notes() {
            print_diagnostic(Severity::Note, note);
        }
        result?;
        if self.has_time_window
            && let Some(message) = source::describe_missed_window(self.get_analysis())
        {
            bail!(message);
        }
        self.warn_about_ineffective_options();
        self.report_connections_outside_command();
        Ok(())
    }

    fn warn_about_ineffective_options(&self) {
        if self.has_key_log && self.get_analysis().get_progress().tls_secret_count == 0 {
            print_diagnostic(
                Severity::Warning,
                "the key log holds no TLS secret. --keylog requires NSS key log lines such as `CLIENT_RANDOM ...`, \
                 as written to SSLKEYLOGFILE; a private key cannot be used",
            );
        }
        let model = self.get_analysis().get_model();
        if model.options.order_key.is_some() && model.traces.get_message_count() > 0 && !model.traces.has_order_key {
            print_diagnostic(
                Severity::Warning,
                "no message has the order key. Set --order-key to `routing_key`, `correlation_id`, `header.NAME` or a \
                 literal routing key",
            );
        }
    }

    /// Prints the connections that began before a wrapped command started, or had not ended after it exited.
    fn report_connections_outside_command(&self) {
        let analysis = self.get_analysis();
        let older_count = analysis.get_coverage().older_connections;
        if older_count > 0 {
            let connections = format_count(older_count, "older connection");
            let message = format_args!("ignored {connections}, opened before the command started");
            print_diagnostic(Severity::Note, message);
        }
        let open_connections = analysis.list_connections_open_at_exit();
        if !open_connections.is_empty() {
            let clients = open_connections.iter().take(MAX_LISTED_CONNECTIONS).map(|connection| {
                let client = &analysis.get_model().clients[connection.client];
                let process = connection.process.as_ref().map(|process| format!(" in {process}")).unwrap_or_default();
                format!("{client} at {}{process}", connection.get_client_address())
            });
            let suffix = if open_connections.len() > MAX_LISTED_CONNECTIONS { ", ..." } else { "" };
            let message = format!(
                "the command exited with {} still open ({}{suffix}). A child of the command or another program is \
                 still connected, and its later traffic is not analyzed; have the command wait for its children",
                format_count(open_connections.len(), "connection"),
                join_items(clients, ", ")
            );
            print_diagnostic(Severity::Warning, message);
        }
    }

    /// Prints how many warnings and errors `filter` excludes, so that a mistyped filter does not look like a clean run.
    pub fn report_excluded_findings(&self, filter: &Filter) {
        if filter.is_empty() {
            return;
        }
        let model = self.get_analysis().get_model();
        let findings = self.get_analysis().get_findings().list_findings();
        let excluded_count = findings
            .iter()
            .filter(|finding| finding.severity > Severity::Note)
            .filter(|finding| !filter.matches_record(&ReportRecord::Finding(model, finding)))
            .count();
        if excluded_count > 0 {
            let findings = format_count(excluded_count, "finding");
            print_diagnostic(
                Severity::Note,
                format_args!("the filter excludes {findings} of severity warning or error"),
            );
        }
    }
}

/// Creates a bar on standard error, which stays hidden unless that is a terminal.
fn create_progress_bar(total_size: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")
        .expect("the progress bar template must be valid");
    ProgressBar::new(total_size).with_style(style)
}
