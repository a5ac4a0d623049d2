//! Supplies the processes that own the local connections of a live capture, and rescans when a connection is new.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use super::process_table::scan_processes;
use crate::model::{ExternalInput, Model, ProcessTable};
use crate::pipeline::ExternalSource;

const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(250);
/// The time between two scans is at least this multiple of the duration of the first.
const IDLE_TIME_FACTOR: u32 = 50;

/// The channels to the thread that scans `/proc`.
struct ScanThread {
    requests: SyncSender<()>,
    tables: Receiver<ProcessTable>,
}

impl ScanThread {
    fn spawn() -> Self {
        // One pending request stands for any number of new connections.
        let (requests, request_receiver) = mpsc::sync_channel(1);
        let (table_sender, tables) = mpsc::sync_channel(1);
        std::thread::spawn(move || {
            for () in request_receiver {
                let start = Instant::now();
                let table = scan_processes();
                let idle_time = MIN_SCAN_INTERVAL.max(start.elapsed() * IDLE_TIME_FACTOR);
                if table_sender.send(table).is_err() {
                    return;
                }
                std::thread::sleep(idle_time);
            }
        });
        Self { requests, tables }
    }
}

/// The source of [`ExternalInput::StartupProcesses`] and [`ExternalInput::Processes`].
pub struct ProcessSource {
    startup_table: Option<ProcessTable>,
    /// The thread starts with the first connection, after privileges have been dropped.
    thread: Option<ScanThread>,
    /// The model's connection count at the latest request.
    connection_count: u64,
}

impl ProcessSource {
    /// If `scans_now` is set, this finds the owners of the existing sockets while the process is still privileged.
    pub fn new(scans_now: bool) -> Self {
        Self { startup_table: scans_now.then(scan_processes), thread: None, connection_count: 0 }
    }
}

impl ExternalSource for ProcessSource {
    fn poll_input(&mut self, model: &Model) -> Option<ExternalInput> {
        if let Some(table) = self.startup_table.take() {
            return Some(ExternalInput::StartupProcesses(table));
        }
        if self.connection_count != model.connection_count {
            self.connection_count = model.connection_count;
            _ = self.thread.get_or_insert_with(ScanThread::spawn).requests.try_send(());
        }
        self.thread.as_ref()?.tables.try_recv().ok().map(ExternalInput::Processes)
    }
}
