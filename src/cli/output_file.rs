//! Output files that replace an existing file atomically and only on success, and never replace an input.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::destination::Destination;
pub use super::destination::FileMode;
use super::paths::{ensure_not_an_input, format_path, get_parent_directory, is_stdio};

/// A file that is being written. Dropping it without [`Self::commit`] leaves the destination unchanged.
pub struct OutputFile {
    path: PathBuf,
    /// This is `None` for a device, a pipe or an inherited file descriptor, which `file` writes to directly.
    destination: Option<Destination>,
    file: File,
}

impl OutputFile {
    /// Prepares to write `path`, unless it is one of `input_paths`. Commands call this before the analysis, so that an
    /// invalid path is reported at once.
    pub fn create(path: &Path, mode: FileMode, input_paths: &[PathBuf]) -> Result<Self> {
        Self::open_destination(path, mode, input_paths).with_context(|| format_write_error(path))
    }

    fn open_destination(path: &Path, mode: FileMode, input_paths: &[PathBuf]) -> Result<Self> {
        let Some(mut destination) = resolve_destination(path, mode, input_paths)? else {
            // Appending preserves what precedes the output in a file that standard output is redirected to.
            return Ok(Self { path: path.into(), destination: None, file: File::options().append(true).open(path)? });
        };
        destination.allow_overwriting()?;
        Ok(Self { path: path.into(), file: destination.create_file()?, destination: Some(destination) })
    }

    /// Calls `write` to produce the contents, and then moves the file to its destination. Returns the result of
    /// `write`.
    pub fn commit<T>(mut self, write: impl FnOnce(&mut File) -> io::Result<T>) -> Result<T> {
        let format_error = || format_write_error(&self.path);
        let value = write(&mut self.file).with_context(format_error)?;
        if let Some(destination) = self.destination {
            destination.publish_file(self.file).with_context(format_error)?;
        }
        Ok(value)
    }

    /// Writes `text` as the contents, and then moves the file to its destination.
    pub fn commit_text(self, text: &str) -> Result<()> {
        self.commit(|file| file.write_all(text.as_bytes()))
    }
}

/// Returns the regular file that `path` names or would create, after following symbolic links. Returns `None` for a
/// device, a pipe, and a file descriptor such as `/dev/stdout`.
pub fn resolve_destination(path: &Path, mode: FileMode, input_paths: &[PathBuf]) -> Result<Option<Destination>> {
    ensure!(!is_stdio(path), "this option does not support standard output; specify a file path");
    ensure_not_an_input(path, input_paths)?;
    // This also fails for a cycle of links, and for a link that the kernel refuses to follow.
    match path.metadata() {
        Ok(metadata) if metadata.is_dir() => bail!("the path is a directory; specify a file path"),
        Ok(metadata) if !metadata.is_file() => return Ok(None),
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        _ => {}
    }
    let mut path = path.to_path_buf();
    loop {
        let directory = get_parent_directory(&path);
        if directory.canonicalize().is_ok_and(|resolved| resolved.starts_with("/proc") && resolved.ends_with("fd"))
            || directory == Path::new("/dev/fd")
        {
            return Ok(None);
        }
        match path.read_link() {
            Ok(target) => path = directory.join(target),
            Err(_) => return Destination::new(path, mode).map(Some),
        }
    }
}

fn format_write_error(path: &Path) -> String {
    format!("cannot write {}", format_path(path))
}
