//! A buffered writer for line-oriented output.

use std::io::{self, Write};

use serde::Serialize;

use super::json;

/// The buffer size that triggers a write. With the line that crosses it, a write usually fits a 64 KiB pipe buffer.
const FLUSH_THRESHOLD_BYTES: usize = 60 << 10;

/// Collects lines of text or JSON and writes them in large chunks.
///
/// Observers cannot return errors, so the first error is stored, later output is discarded, and [`Self::flush`]
/// returns the error.
pub struct LineWriter {
    output: Box<dyn Write + Send>,
    /// Complete lines that have not been written to `output` yet.
    buffer: Vec<u8>,
    is_json: bool,
    error: Option<io::Error>,
    pub line_count: u64,
}

impl LineWriter {
    /// Creates a writer. If `is_json`, unsafe characters in the lines are replaced with JSON escapes.
    pub fn new(output: impl Write + Send + 'static, is_json: bool) -> Self {
        Self { output: Box::new(output), buffer: Vec::new(), is_json, error: None, line_count: 0 }
    }

    pub fn is_json(&self) -> bool {
        self.is_json
    }

    #[inline]
    pub fn write_json_line(&mut self, value: &impl Serialize) {
        self.write_line(|buffer| Ok(serde_json::to_writer(buffer, value)?));
    }

    /// Calls `append_content` to append one line to the buffer, and terminates that line.
    #[inline]
    pub fn write_line(&mut self, append_content: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) {
        if let Err(error) = append_content(&mut self.buffer) {
            self.error.get_or_insert(error);
        }
        self.buffer.push(b'\n');
        self.line_count += 1;
        if self.buffer.len() >= FLUSH_THRESHOLD_BYTES {
            self.write_buffer();
        }
    }

    /// Writes the buffered lines, and returns the first error since the previous call.
    pub fn flush(&mut self) -> io::Result<()> {
        self.write_buffer();
        self.error.take().map_or(Ok(()), Err)
    }

    fn write_buffer(&mut self) {
        if self.error.is_none() && !self.buffer.is_empty() {
            let bytes =
                if self.is_json { json::escape_unsafe_characters(&self.buffer) } else { self.buffer.as_slice().into() };
            self.error = self.output.write_all(&bytes).and_then(|()| self.output.flush()).err();
        }
        self.buffer.clear();
    }
}
