//! Writes results to standard output, and diagnostics to standard error.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, IsTerminal, Seek, Write};

use anstream::{AutoStream, ColorChoice};
use anyhow::{Context, Result};

use crate::render::{TextStyle, json};
use crate::rules::Severity;

/// The context of an error from writing to standard output.
pub const STDOUT_ERROR: &str = "cannot write to standard output";
/// The bounds of the text width on a terminal, in columns.
const MIN_WIDTH: usize = 60;
const MAX_WIDTH: usize = 140;

/// Returns the style for standard output. Redirected output has a fixed width, so that it is reproducible.
pub fn get_stdout_style() -> TextStyle {
    let mut style =
        TextStyle { has_color: AutoStream::choice(&io::stdout()) != ColorChoice::Never, ..Default::default() };
    if io::stdout().is_terminal()
        && let Ok((column_count, _)) = crossterm::terminal::size()
    {
        style.width = usize::from(column_count).clamp(MIN_WIDTH, MAX_WIDTH);
    }
    style
}

pub fn print_text(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).context(STDOUT_ERROR)
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    json::write_pretty_json(io::stdout().lock(), value).context(STDOUT_ERROR)
}

/// Prints the result of `check` or `diff`, whose exit code must not depend on whether the output was read.
pub fn print_ignoring_broken_pipe(text: &str) -> Result<()> {
    match print_text(text) {
        Err(error) if is_broken_pipe(&error) => Ok(()),
        result => result,
    }
}

/// Returns whether `error` means that the reader of standard output has exited, as `head` does.
pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Prints `severity: message` to standard error. A write error is ignored, because it could not be reported.
pub fn print_diagnostic(severity: Severity, message: impl Display) {
    let style = TextStyle { has_color: AutoStream::choice(&io::stderr()) != ColorChoice::Never, ..Default::default() };
    _ = writeln!(io::stderr(), "{}: {message}", style.apply_severity_color(severity, severity));
}

/// Copies `file`, which collected output while the UI occupied the terminal, to standard error.
pub fn print_deferred_output(mut file: File) {
    _ = file.rewind().and_then(|()| io::copy(&mut file, &mut io::stderr()));
}
