//! Opens capture files and standard input.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::input::Input;
use crate::capture::{CaptureFileReader, FileMerger, PacketSource};
use crate::cli::paths::{format_input_name, format_path, is_stdio};

/// Opens the captures at `paths` as one source, in which several files are merged by timestamp.
pub fn open_files(paths: &[PathBuf]) -> Result<Input> {
    if let Some(path) = paths.first().filter(|path| is_program_name(path)) {
        let name = format_path(path);
        bail!("{name} is a program, not a capture file; to run it and capture its traffic, use `-- {name}`");
    }
    let source: Box<dyn PacketSource> = match paths {
        [path] if is_stdio(path) => Box::new(CaptureFileReader::new(format_input_name(path), 0, open_stdin()?)?),
        [path] => Box::new(CaptureFileReader::open(path, 0)?),
        _ if paths.iter().any(|path| is_stdio(path)) => {
            bail!("standard input cannot be merged with files; save it to a file first")
        }
        _ => Box::new(FileMerger::open(paths)?),
    };
    Ok(Input::from_files(source, paths))
}

/// Returns whether `path` names no file, but an executable in `PATH`. That suggests that `--` was omitted.
fn is_program_name(path: &Path) -> bool {
    !path.exists() && which::which(path).is_ok()
}

fn open_stdin() -> Result<io::Stdin> {
    let stdin = io::stdin();
    ensure!(
        !stdin.is_terminal(),
        "standard input is a terminal; `-` reads a capture from a pipe, as in `sudo tcpdump -U -w - port 5672 | amqpscope -`"
    );
    // With the default pipe capacity of 64 KiB, context switches would dominate the run time of both processes. The
    // call fails harmlessly if standard input is not a pipe.
    #[cfg(target_os = "linux")]
    let _ = nix::fcntl::fcntl(&stdin, nix::fcntl::FcntlArg::F_SETPIPE_SZ(1 << 20));
    Ok(stdin)
}
