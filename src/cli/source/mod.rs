//! Opens the packet source that the arguments select: files, standard input, an interface or a child process.

mod child_process;
mod driver;
mod files;
mod input;
mod key_log;
#[cfg_attr(not(feature = "live"), path = "live_disabled.rs")]
mod live;
mod notices;
mod window;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
pub use child_process::ChildProcess;
pub use driver::InputDriver;
pub use input::{Input, SourceKind};
use key_log::{KeyLogFile, KeyLogSource};
pub use live::print_interfaces;
pub use window::describe_missed_window;

use super::common_args::CommonArgs;
use super::privileges;

/// Opens the source that `args` select, or continues with `opened_input`, and attaches the key log.
///
/// Setting `stop_requested` terminates the child process if there is one, and otherwise ends a live capture after it
/// has delivered the packets that were captured until then.
pub fn open_input(
    args: &CommonArgs,
    opened_input: Option<Input>,
    stop_requested: &Arc<AtomicBool>,
    child_process: &mut ChildProcess,
) -> Result<Input> {
    validate_source_args(args)?;
    window::validate_window(args)?;
    // The key log may belong to another user, so it is opened before a live capture drops privileges.
    let key_log = KeyLogFile::from_args(args)?;
    let mut input = match opened_input {
        Some(input) => input,
        None if args.has_child_command() => {
            let environment = privileges::recover_user_environment();
            let child_exited = Arc::<AtomicBool>::default();
            let input = live::open_interface(args, &child_exited)?;
            child_process.spawn(args, input, environment, stop_requested.clone(), child_exited)?
        }
        None if args.is_live() => live::open_interface(args, stop_requested)?,
        None => files::open_files(&args.files)?,
    };
    ensure!(
        args.duration.is_none() || !input.kind.is_files(),
        "`--duration` applies only to a live capture or a pipe; to select a time range of a file, use `--until`"
    );
    tracing::info!(inputs = ?input.names.names, kind = ?input.kind, "opened the packet source");
    if let Some(key_log) = key_log {
        input.source = Box::new(KeyLogSource::new(input.source, key_log));
    }
    window::apply_window(args, input)
}

/// Fails unless `args` select exactly one kind of source, and only options that apply to it.
fn validate_source_args(args: &CommonArgs) -> Result<()> {
    if args.is_live() {
        let live_option = if args.interface.is_some() { "-i INTERFACE" } else { "-- COMMAND" };
        ensure!(args.files.is_empty(), "specify either capture files or `{live_option}`, not both");
        return Ok(());
    }
    ensure!(
        !args.files.is_empty(),
        "no packet source; specify a capture file, `-` for standard input, `-i INTERFACE` or `-- COMMAND`"
    );
    ensure!(
        args.capture_filter.is_none(),
        "`-f` applies only to a live capture; to filter a file, use `-Y` or `--port`"
    );
    ensure!(
        args.write.is_none(),
        "`-w` applies only to a live capture; to write a subset of a file, use `amqpscope extract`"
    );
    Ok(())
}
