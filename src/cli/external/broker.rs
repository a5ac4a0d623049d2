//! Supplies the state that `--broker` selects, from a file or from the management API.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::base::text::HumanBytes;
use crate::broker_state::{BrokerState, IndexedState};
use crate::cli::common_args::CommonArgs;
use crate::cli::paths::{format_path, is_special_file, is_stdio};
use crate::cli::terminal::print_diagnostic;
use crate::management::{
    ApiClient, ApiError, ApiUrl, QueryOptions, RefreshOutcome, SetupError, StateReader, spawn_refresh_thread,
};
use crate::model::{ExternalInput, Model};
use crate::pipeline::{ExternalSource, PipelineOptions};
use crate::rules::Severity;

/// A live capture waits this long for the first state. A query that takes longer is repeated in the background.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(2);
/// The API needs about this long to list a new connection.
const DEFAULT_REFRESH_INTERVAL: Duration = Duration::from_secs(15);
const MIN_REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// The ports on which a gateway can serve AMQP beside the API.
const SHARED_PORTS: [u16; 4] = [80, 443, 5671, 5672];
/// This is far above the size of any real state. It bounds memory use if a capture is given by mistake.
const MAX_FILE_SIZE: u64 = 512 << 20;

/// Reads the first state. An invalid file or URL is an error, but a failed query is only a warning.
pub fn open_broker_source(args: &CommonArgs, options: &mut PipelineOptions) -> Result<Option<Box<dyn ExternalSource>>> {
    let Some(location) = &args.broker else { return Ok(None) };
    if let Some(path) = args.get_broker_state_path() {
        ensure!(args.broker_ca.is_none(), SetupError::UnusedCaFile);
        let state = Some(Arc::new(IndexedState::new(read_state_file(path)?)));
        return Ok(Some(Box::new(BrokerSource { state, ..BrokerSource::default() })));
    }
    let mut reader = StateReader::new(ApiClient::new(&location.to_string_lossy(), args.broker_ca.as_deref())?);
    let interval = args.broker_refresh.unwrap_or(DEFAULT_REFRESH_INTERVAL);
    ensure!(interval >= MIN_REFRESH_INTERVAL, "`--broker-refresh` must be at least 1 s");

    let is_ongoing = args.is_live() || args.files.iter().any(|path| is_stdio(path) || is_special_file(path));
    let deadline = args.is_live().then(|| Instant::now() + STARTUP_TIMEOUT);
    let outcome = reader.read_state(QueryOptions { deadline, max_link_requests: None });
    let mut source = BrokerSource::default();
    let is_unfinished = matches!(outcome, Err(ApiError::DeadlineReached));
    let is_refreshed = is_ongoing && !outcome.as_ref().is_err_and(ApiError::is_login_failure);
    // The queries are in the captured traffic, where HTTPS to a broker's host would count as undecrypted AMQP.
    if is_ongoing && (outcome.is_ok() || is_unfinished) {
        options.excluded_ports.extend(reader.client.url.get_port().filter(|port| !SHARED_PORTS.contains(port)));
    }
    if is_unfinished {
        let message = format!("the management API at {} is slow; the capture starts without it", reader.client.url);
        print_diagnostic(Severity::Note, message);
    } else {
        source.apply_update(Update::from_outcome(&reader.client.url, outcome));
    }
    source.is_terminal_occupied = args.is_ui;
    if is_refreshed {
        let first_delay = if is_unfinished { Duration::ZERO } else { interval };
        source.pending_refresh = Some(RefreshPlan { reader, first_delay, interval });
    }
    Ok(Some(Box::new(source)))
}

fn read_state_file(path: &Path) -> Result<BrokerState> {
    // A URL without its scheme is taken for a path, and may contain a password.
    ensure!(
        path.exists() || !path.as_os_str().as_encoded_bytes().contains(&b'@'),
        "`--broker` is neither a file nor a URL; a URL starts with http:// or https://"
    );
    let name = format_path(path);
    ensure!(
        path.exists(),
        "{name}: no such file; `--broker` takes a file from `broker-state`, or a URL that starts with http:// or https://"
    );
    let mut bytes = Vec::new();
    let size = File::open(path).and_then(|file| file.take(MAX_FILE_SIZE).read_to_end(&mut bytes));
    let size = size.with_context(|| format!("cannot read the broker state {name}"))?;
    ensure!((size as u64) < MAX_FILE_SIZE, "{name} is not a broker state: it exceeds {}", HumanBytes(MAX_FILE_SIZE));
    BrokerState::parse(&bytes).map_err(|error| anyhow!("{name} {error}"))
}

/// The result of one query.
struct Update {
    state: Option<Arc<IndexedState>>,
    warnings: Vec<String>,
}

impl Update {
    fn from_outcome(url: &ApiUrl, outcome: RefreshOutcome) -> Self {
        match outcome {
            Ok(result) => Self { state: Some(Arc::new(IndexedState::new(result.state))), warnings: result.warnings },
            Err(error) => {
                let warning = format!("{}. The analysis continues without it", error.format_message(url));
                Self { state: None, warnings: vec![warning] }
            }
        }
    }
}

/// The arguments of a refresh thread that has not been started.
struct RefreshPlan {
    reader: StateReader,
    first_delay: Duration,
    interval: Duration,
}

impl RefreshPlan {
    fn start_thread(self) -> Receiver<Update> {
        // The bound stops the queries while the analysis does not accept their results.
        let (sender, receiver) = mpsc::sync_channel(0);
        let url = self.reader.client.url.clone();
        spawn_refresh_thread(self.reader, self.first_delay, self.interval, move |outcome| {
            match sender.send(Update::from_outcome(&url, outcome)) {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            }
        });
        receiver
    }
}

/// Passes each state to the model, and reports each problem once.
#[derive(Default)]
struct BrokerSource {
    /// The state that the model has not received yet.
    state: Option<Arc<IndexedState>>,
    /// The thread starts with the analysis, because a thread that starts earlier would keep the process's privileges.
    pending_refresh: Option<RefreshPlan>,
    updates: Option<Receiver<Update>>,
    /// The first problem of the latest query.
    warning: Option<String>,
    printed_warnings: BTreeSet<String>,
    has_failed: bool,
    /// Whether the UI is running, which displays `warning` itself.
    is_terminal_occupied: bool,
}

impl BrokerSource {
    fn apply_update(&mut self, update: Update) {
        let was_failing = std::mem::replace(&mut self.has_failed, update.state.is_none());
        self.state = update.state;
        self.warning = update.warnings.first().cloned();
        // One outage can fail in several ways, such as a reset and then a refusal.
        if self.is_terminal_occupied || (was_failing && self.has_failed) {
            return;
        }
        for warning in update.warnings {
            if self.printed_warnings.insert(warning.clone()) {
                print_diagnostic(Severity::Warning, warning);
            }
        }
    }
}

impl ExternalSource for BrokerSource {
    fn poll_input(&mut self, _model: &Model) -> Option<ExternalInput> {
        if let Some(plan) = self.pending_refresh.take() {
            self.updates = Some(plan.start_thread());
        }
        if self.state.is_none() {
            let update = self.updates.as_ref()?.try_recv().ok()?;
            self.apply_update(update);
        }
        self.state.take().map(ExternalInput::BrokerState)
    }

    fn get_warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }
}
