//! An open packet source, with the metadata that a session needs.

use std::path::PathBuf;

use crate::capture::{PacketSource, PcapFileWriter};
use crate::cli::paths::{format_input_name, is_stdio};
use crate::pipeline::PcapRecorder;
use crate::report::InputNames;

/// Determines whether a source can be idle, how it is stopped, and whether its progress is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceKind {
    /// One or more regular files, with the sum of their sizes in bytes.
    Files { total_size: u64 },
    /// Standard input, or files of which at least one is not a regular file.
    Pipe,
    /// A network interface.
    #[cfg_attr(not(feature = "live"), allow(dead_code))]
    Live,
}

impl SourceKind {
    pub fn is_files(self) -> bool {
        matches!(self, Self::Files { .. })
    }
}

/// A source that has been opened, but not yet read past its header.
pub struct Input {
    pub source: Box<dyn PacketSource>,
    pub names: InputNames,
    pub kind: SourceKind,
    /// The recorder for the `-w` file.
    pub pcap_recorder: Option<PcapRecorder<PcapFileWriter>>,
}

impl Input {
    /// Describes `source`, which reads the files or pipes at `paths`.
    pub fn from_files(source: Box<dyn PacketSource>, paths: &[PathBuf]) -> Self {
        let get_regular_file_size = |path: &PathBuf| {
            let metadata = path.metadata().ok()?;
            (metadata.is_file() && !is_stdio(path)).then_some(metadata.len())
        };
        let kind = match paths.iter().map(get_regular_file_size).sum() {
            Some(total_size) => SourceKind::Files { total_size },
            None => SourceKind::Pipe,
        };
        let names = InputNames { names: paths.iter().map(|path| format_input_name(path)).collect() };
        Self { source, names, kind, pcap_recorder: None }
    }
}
