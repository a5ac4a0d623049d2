//! Follows a TLS key log file, and adds its contents to the batches of a packet source.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::capture::{PacketBatch, PacketSource, SourceEvent};
use crate::cli::common_args::CommonArgs;
use crate::cli::paths::format_path;

/// The maximum number of bytes to read per batch. It bounds memory use if a huge file is given by mistake.
const MAX_CHUNK_LENGTH: u64 = 64 << 20;

/// A key log that may still be growing.
pub struct KeyLogFile {
    path: PathBuf,
    /// This is `None` until the file can be opened. During a live capture, the client may create it later.
    file: Option<File>,
}

impl KeyLogFile {
    pub fn new(path: PathBuf, file: Option<File>) -> Self {
        tracing::info!(path = %format_path(&path), is_open = file.is_some(), "using a TLS key log");
        Self { path, file }
    }

    /// Opens the key log that `--keylog` or the environment selects, if any.
    ///
    /// A file from the environment is optional. One from `--keylog` must be readable, except that it need not exist yet
    /// when a live capture starts.
    pub fn from_args(args: &CommonArgs) -> Result<Option<Self>> {
        let Some(path) = args.get_key_log_path() else { return Ok(None) };
        let name = format_path(&path);
        let is_required = args.keylog.is_some();
        ensure!(
            !is_required || !path.is_dir(),
            "the key log {name} is a directory; set --keylog to an NSS key log file"
        );
        let file = match File::open(&path) {
            Ok(file) => Some(file),
            Err(error) if !is_required || (error.kind() == io::ErrorKind::NotFound && args.is_live()) => None,
            Err(error) => return Err(error).with_context(|| format!("cannot read the key log {name}")),
        };
        Ok(Some(Self::new(path, file)))
    }

    /// Returns the bytes that was appended since the previous call.
    fn read_new_bytes(&mut self) -> Vec<u8> {
        if self.file.is_none() {
            self.file = File::open(&self.path).ok();
        }
        let mut chunk = Vec::new();
        if let Some(file) = &mut self.file {
            // A read error is not fatal. The affected connections are reported as lacking a key.
            _ = file.take(MAX_CHUNK_LENGTH).read_to_end(&mut chunk);
        }
        chunk
    }
}

/// A [`PacketSource`] that adds a [`SourceEvent::KeyLog`] to a batch of `inner` whenever the key log has grown.
pub struct KeyLogSource {
    inner: Box<dyn PacketSource>,
    key_log: KeyLogFile,
    is_first_batch: bool,
}

impl KeyLogSource {
    pub fn new(inner: Box<dyn PacketSource>, key_log: KeyLogFile) -> Self {
        Self { inner, key_log, is_first_batch: true }
    }
}

impl PacketSource for KeyLogSource {
    fn fill_batch(&mut self, batch: &mut PacketBatch) -> bool {
        // The key log is read after the packets, so that it includes the secrets that were written before those.
        let has_more = self.inner.fill_batch(batch);
        let bytes = self.key_log.read_new_bytes();
        // The first event is sent even if it is empty, because it notifies the TLS layer that keys may follow.
        if self.is_first_batch || !bytes.is_empty() {
            batch.source_events.push(SourceEvent::KeyLog(bytes));
        }
        self.is_first_batch = false;
        has_more
    }
}
