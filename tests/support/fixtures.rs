//! Locates and reads the files in `fixtures/`.

use std::fs;
use std::path::{Path, PathBuf};

pub const PCAP_HEADER_SIZE: usize = 24;
const RECORD_HEADER_SIZE: usize = 16;
/// The offset of the 32-bit captured length in a pcap record header.
pub const CAPTURED_LENGTH_OFFSET: usize = 8;

pub fn get_fixture_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures")
}

/// Resolves `relative_path`, such as `amqp091/double-ack.pcap`, against the fixture directory.
pub fn get_fixture_path(relative_path: &str) -> PathBuf {
    get_fixture_directory().join(relative_path)
}

/// Returns the path of the capture `name`, which has no extension, such as `amqp091/double-ack`.
pub fn get_capture_path(name: &str) -> PathBuf {
    get_fixture_path(&format!("{name}.pcap"))
}

/// Lists the captures in `subdirectory` of the fixture directory, sorted by path.
pub fn list_captures(subdirectory: &str) -> Vec<PathBuf> {
    let captures = find_captures(&get_fixture_path(subdirectory));
    assert!(!captures.is_empty(), "fixtures/{subdirectory} contains no capture");
    captures
}

/// Lists every capture under the fixture directory, sorted by path.
pub fn list_all_captures() -> Vec<PathBuf> {
    let captures = find_captures(&get_fixture_directory());
    assert!(captures.len() > 100, "expected more than 100 captures in fixtures/, found {}", captures.len());
    captures
}

fn find_captures(directory: &Path) -> Vec<PathBuf> {
    let mut captures = Vec::new();
    for entry in directory.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            captures.extend(find_captures(&path));
        } else if path.extension().is_some_and(|extension| extension == "pcap" || extension == "pcapng") {
            captures.push(path);
        }
    }
    captures.sort();
    captures
}

/// Returns the path of the TLS key log beside `capture`, if there is one.
pub fn find_key_log(capture: &Path) -> Option<PathBuf> {
    Some(capture.with_extension("keys")).filter(|path| path.exists())
}

/// Reads the TLS key log beside `capture`. The result is empty if there is none.
pub fn read_key_log(capture: &Path) -> Vec<u8> {
    find_key_log(capture).map(|path| fs::read(path).unwrap()).unwrap_or_default()
}

/// A little-endian pcap file, split at its record boundaries.
pub struct PcapRecords {
    pub header: Vec<u8>,
    /// Each element is a record header followed by the packet. Packet number `n` is at index `n - 1`.
    pub records: Vec<Vec<u8>>,
}

impl PcapRecords {
    /// Reads the fixture at `relative_path`.
    pub fn from_fixture(relative_path: &str) -> Self {
        Self::parse(&fs::read(get_fixture_path(relative_path)).unwrap())
    }

    pub fn parse(file: &[u8]) -> Self {
        let (header, mut remaining) = file.split_at(PCAP_HEADER_SIZE);
        let records = std::iter::from_fn(|| {
            let captured_length = u32::from_le_bytes(*remaining.get(CAPTURED_LENGTH_OFFSET..)?.first_chunk()?);
            Some(remaining.split_off(..RECORD_HEADER_SIZE + captured_length as usize)?.to_vec())
        });
        Self { header: header.to_vec(), records: records.collect() }
    }

    /// Builds a pcap file from this file's header and `records`.
    pub fn build_file(&self, records: &[Vec<u8>]) -> Vec<u8> {
        [&self.header[..], &records.concat()].concat()
    }
}
