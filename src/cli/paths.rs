//! Formats and validates the paths that are given on the command line.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::base::text::SanitizedText;

/// Returns whether `path` is `-`, which stands for standard input or standard output.
pub fn is_stdio(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Returns whether `path` exists and is not a regular file, such as a directory, a device or a pipe.
pub fn is_special_file(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| !metadata.is_file())
}

/// Formats `path` for a message, with control characters escaped.
pub fn format_path(path: &Path) -> String {
    SanitizedText(path.as_os_str().as_encoded_bytes()).to_string()
}

pub fn format_input_name(path: &Path) -> String {
    if is_stdio(path) { "standard input".into() } else { format_path(path) }
}

/// Returns the directory that contains `path`, which is `.` for a bare file name.
pub fn get_parent_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Fails if `output_path` is the same regular file as one of `input_paths`, after symbolic links are resolved. The
/// input `-` stands for the file that standard input is redirected from, if any.
pub fn ensure_not_an_input(output_path: &Path, input_paths: &[PathBuf]) -> Result<()> {
    let Some(output_path) = output_path.canonicalize().ok().filter(|path| path.is_file()) else { return Ok(()) };
    let is_input = input_paths
        .iter()
        .map(|path| if is_stdio(path) { Path::new("/dev/stdin") } else { path })
        .any(|path| path.canonicalize().is_ok_and(|path| path == output_path));
    ensure!(!is_input, "the file is one of the inputs; choose another output path");
    Ok(())
}
