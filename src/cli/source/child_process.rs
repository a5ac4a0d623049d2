//! Runs the command of `-- COMMAND` during a live capture, forwards signals to it, and reports its exit status.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tempfile::NamedTempFile;

use super::input::Input;
use super::key_log::{KeyLogFile, KeyLogSource};
use crate::cli::common_args::{CommonArgs, KEY_LOG_VARIABLE};
use crate::cli::paths::format_path;
use crate::cli::privileges::Environment;
use crate::cli::removal_guard::RemovalGuard;
use crate::cli::signals::{self, SignalForwarder};
use crate::cli::terminal;
use crate::management::PASSWORD_VARIABLE;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The capture continues for this long after the child exits, to include the broker's responses to its last frames.
const LINGER_DURATION: Duration = Duration::from_millis(200);
/// The time from SIGTERM to SIGKILL.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(5);

/// A handle to the child process. It is empty until [`Self::spawn`], and again after [`Self::finish`].
#[derive(Default)]
pub struct ChildProcess(Option<SupervisedChild>);

struct SupervisedChild {
    /// The thread that owns the process. It returns an error unless the process exited with code 0 uninterrupted.
    supervisor: JoinHandle<Result<()>>,
    stop_requested: Arc<AtomicBool>,
    /// A temporary file that receives the child's output while the UI occupies the terminal.
    deferred_output: Option<File>,
}

/// The cause of the child process's termination.
enum ChildExit {
    Exited(ExitStatus),
    /// It was terminated because the capture was stopped.
    Stopped,
}

impl ChildProcess {
    /// Starts `args.child_command` with the additional variables in `environment`, and returns `input` with the child's
    /// name and TLS key log. `input` must be a running live capture, and privileges must have been dropped.
    ///
    /// Setting `stop_requested` terminates the child. `child_exited` is set [`LINGER_DURATION`] after its exit.
    pub(super) fn spawn(
        &mut self,
        args: &CommonArgs,
        mut input: Input,
        environment: Environment,
        stop_requested: Arc<AtomicBool>,
        child_exited: Arc<AtomicBool>,
    ) -> Result<Input> {
        let (program, program_args) = args.child_command.split_first().expect("`child_command` must not be empty");
        // The arguments are never displayed, because they may contain a password.
        let name = format_path(Path::new(program));
        input.names.names = vec![name.clone()];
        let key_log = NamedTempFile::with_prefix("amqpscope-keys-")
            .context("cannot create a temporary key log for the command; set TMPDIR to a writable directory")?;
        let removal_guard = RemovalGuard::spawn(key_log.path());
        let key_log_file = KeyLogFile::new(key_log.path().into(), Some(key_log.reopen()?));
        input.source = Box::new(KeyLogSource::new(input.source, key_log_file));

        let mut command = Command::new(program);
        command.args(program_args).envs(environment).env(KEY_LOG_VARIABLE, key_log.path());
        command.env_remove(PASSWORD_VARIABLE);
        let deferred_output = redirect_stdio(&mut command, args.is_ui)?;
        let mut forwarder = SignalForwarder::new()?;
        // The UI handles SIGINT itself, because it must restore the terminal.
        if !args.is_ui {
            signals::exit_on_interrupt_if(child_exited.clone())?;
        }
        let child = command.spawn().map_err(|error| convert_spawn_error(&name, &error))?;
        tracing::info!(program = %name, pid = child.id(), "started the command");
        let supervisor = thread::spawn({
            let stop_requested = stop_requested.clone();
            move || {
                let exit = supervise_child(child, &mut forwarder, &stop_requested);
                thread::sleep(LINGER_DURATION);
                // Dropping the key log deletes it. The source reads the rest through its own handle.
                drop((key_log, removal_guard));
                child_exited.store(true, Relaxed);
                check_exit(&name, exit.with_context(|| format!("cannot wait for `{name}`"))?)?;
                // A command can handle a signal and exit with code 0, although it has skipped the rest of its work.
                match forwarder.find_interruption() {
                    Some(signal) => bail!("the command `{name}` was interrupted by {signal}, so its run is incomplete"),
                    None => Ok(()),
                }
            }
        });
        self.0 = Some(SupervisedChild { supervisor, stop_requested, deferred_output });
        Ok(input)
    }

    /// Terminates the child if it is still running, waits for it, and prints its deferred output.
    ///
    /// The first call fails unless the child exited with code 0 without an interruption. An empty handle returns `Ok`.
    pub fn finish(&mut self) -> Result<()> {
        let Some(child) = self.0.take() else { return Ok(()) };
        child.stop_requested.store(true, Relaxed);
        let result = child.supervisor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if let Some(file) = child.deferred_output {
            terminal::print_deferred_output(file);
        }
        result
    }
}

/// Keeps `command` away from standard output, which carries the report, and from a terminal that the UI occupies.
/// Returns the temporary file that receives its output, if that has to be deferred.
fn redirect_stdio(command: &mut Command, is_ui: bool) -> io::Result<Option<File>> {
    if is_ui {
        command.stdin(Stdio::null());
    }
    if !is_ui || !io::stderr().is_terminal() {
        command.stdout(io::stderr());
        return Ok(None);
    }
    let file = tempfile::tempfile()?;
    command.stdout(file.try_clone()?).stderr(file.try_clone()?);
    Ok(Some(file))
}

/// Forwards signals to `child` until it exits, and terminates it once `stop_requested` is set.
fn supervise_child(
    mut child: Child,
    forwarder: &mut SignalForwarder,
    stop_requested: &AtomicBool,
) -> io::Result<ChildExit> {
    let mut termination_time: Option<Instant> = None;
    loop {
        if let Some(status) = child.try_wait()? {
            tracing::info!(%status, "the command exited");
            return Ok(if termination_time.is_some() { ChildExit::Stopped } else { ChildExit::Exited(status) });
        }
        forwarder.forward_signals(&child);
        match termination_time {
            None if stop_requested.load(Relaxed) => {
                termination_time = Some(Instant::now());
                signals::terminate_child(&mut child);
            }
            Some(time) if time.elapsed() > TERMINATION_TIMEOUT => child.kill()?,
            _ => {}
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// Fails unless the child exited with code 0. `check` includes the message in its JSON and JUnit output.
fn check_exit(name: &str, exit: ChildExit) -> Result<()> {
    let ChildExit::Exited(status) = exit else {
        bail!("the command `{name}` was stopped before it had finished, since the capture ended");
    };
    match status.code() {
        Some(0) => Ok(()),
        Some(code) => bail!("the command `{name}` failed with exit code {code}"),
        None => bail!("the command `{name}` was ended by {status}"),
    }
}

fn convert_spawn_error(name: &str, error: &io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        ErrorKind::NotFound if name.contains(' ') => {
            "Pass the command and its arguments as separate words, or use `sh -c '...'`"
        }
        ErrorKind::NotFound if std::env::var_os("SUDO_UID").is_some() => {
            "sudo resets PATH. Run amqpscope without sudo, after `sudo setcap cap_net_raw+ep \"$(command -v amqpscope)\"`"
        }
        ErrorKind::NotFound => "Check the command name and PATH",
        _ => "Check that the file is a program and that this user has execute permission",
    };
    anyhow!("cannot run `{name}`: {error}. {advice}")
}
