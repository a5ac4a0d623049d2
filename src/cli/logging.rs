//! Writes the `tracing` events that `-v` and `-vv` enable to standard error.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;

use super::terminal;

/// The destination of log lines: a temporary file while output is deferred, and otherwise standard error.
#[derive(Clone)]
struct LogWriter {
    deferred_file: Arc<Mutex<Option<File>>>,
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match &mut *self.deferred_file.lock() {
            Some(file) => file.write_all(line)?,
            None => io::stderr().write_all(line)?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Copies deferred log lines to standard error when it is dropped, which also covers errors and panics.
pub struct LogGuard(LogWriter);

impl Drop for LogGuard {
    fn drop(&mut self) {
        // The lock is held during the copy, so that lines from other threads follow the deferred ones.
        let mut deferred_file = self.0.deferred_file.lock();
        if let Some(file) = deferred_file.take() {
            terminal::print_deferred_output(file);
        }
    }
}

/// Installs the global subscriber. With a `verbosity` of 0 it installs none, so every log statement stays disabled.
///
/// If `is_ui` is set and standard error is a terminal, log lines would overwrite the screen. They are then deferred
/// until the returned guard is dropped.
pub fn install_subscriber(verbosity: u8, is_ui: bool) -> Result<Option<LogGuard>> {
    let max_level = match verbosity {
        0 => return Ok(None),
        1 => LevelFilter::INFO,
        _ => LevelFilter::DEBUG,
    };
    let is_deferred = is_ui && io::stderr().is_terminal();
    let deferred_file = is_deferred.then(tempfile::tempfile).transpose().context(
        "cannot create a temporary file for the -v log; set TMPDIR to a writable directory, or redirect standard error",
    )?;
    let writer = LogWriter { deferred_file: Arc::new(Mutex::new(deferred_file)) };
    let guard = LogGuard(writer.clone());
    tracing_subscriber::fmt()
        .with_writer(move || writer.clone())
        .with_max_level(max_level)
        // Events carry a packet number. The wall clock is unrelated to the capture's.
        .without_time()
        // The subscriber would report a failed write with `eprintln!`, which panics if standard error is closed.
        .log_internal_errors(false)
        .init();
    Ok(Some(guard))
}

/// Returns whether `-v` or `-vv` is in effect.
pub fn is_enabled() -> bool {
    LevelFilter::current() != LevelFilter::OFF
}
