//! Runs amqpscope on a capture file, and builds the files that these tests pass to it.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapReader, PcapWriter};
use serde_json::Value as Json;
use tempfile::NamedTempFile;

use crate::support::command::{CommandOutput, get_binary_path, get_stdout};
use crate::support::directory::TestDirectory;
use crate::support::fixtures::{find_key_log, get_capture_path};
use crate::support::json::as_array;

const ETHERNET_HEADER_SIZE: usize = 14;

/// Builds `amqpscope ARGUMENTS CAPTURE`, with `--keylog` if there is a key log beside `capture`.
pub fn build_capture_command(arguments: &[&str], capture: &Path) -> Command {
    let mut command = Command::new(get_binary_path());
    command.env_remove("SSLKEYLOGFILE").args(arguments).arg(capture);
    if let Some(key_log) = find_key_log(capture) {
        command.arg("--keylog").arg(key_log);
    }
    command
}

/// Runs [`build_capture_command`], asserts that it succeeds, and returns its stdout.
pub fn run_on_capture(arguments: &[&str], capture: &Path) -> String {
    get_stdout(&mut build_capture_command(arguments, capture))
}

pub fn get_report(capture: &Path) -> Json {
    serde_json::from_str(&run_on_capture(&["report", "--json"], capture)).unwrap()
}

/// Returns the values of `keys` for each finding in `report`.
pub fn summarize_findings(report: &Json, keys: &[&str]) -> Vec<Vec<Json>> {
    let summarize = |finding: &Json| keys.iter().map(|&key| finding[key].clone()).collect();
    as_array(&report["findings"]).iter().map(summarize).collect()
}

/// The output of `amqpscope extract` in a temporary directory, beside a copy of the capture's key log.
pub struct ExtractFile {
    pub path: PathBuf,
    pub stderr: String,
    _directory: TestDirectory,
}

impl ExtractFile {
    pub fn create(capture: &Path, options: &[&str]) -> Self {
        Self::try_create(capture, options).unwrap_or_else(|stderr| panic!("{}: {stderr}", capture.display()))
    }

    /// Runs `extract` with `options`. If it fails, asserts that it exits with code 2 and leaves no file, and returns
    /// its stderr.
    pub fn try_create(capture: &Path, options: &[&str]) -> Result<Self, String> {
        let directory = TestDirectory::new();
        let path = directory.get_path("extract.pcapng");
        let arguments = [&["extract", "-o", path.to_str().unwrap()], options].concat();
        let output = CommandOutput::from(build_capture_command(&arguments, capture).output().unwrap());
        if output.exit_code != Some(0) {
            assert_eq!(directory.count_files(), 0, "{}", output.stderr);
            return Err(output.assert_exit_code(2).stderr);
        }
        if let Some(key_log) = find_key_log(capture) {
            fs::copy(key_log, path.with_extension("keys")).unwrap();
        }
        Ok(Self { path, stderr: output.stderr, _directory: directory })
    }

    /// Returns whether the file's raw bytes contain `needle`.
    pub fn contains(&self, needle: impl AsRef<[u8]>) -> bool {
        memchr::memmem::find(&fs::read(&self.path).unwrap(), needle.as_ref()).is_some()
    }
}

/// A packet from its IP header on.
pub struct IpRecord {
    /// The capture timestamp, since the Unix epoch.
    pub time: Duration,
    pub bytes: Vec<u8>,
}

/// Reads the Ethernet fixture `name` and removes the Ethernet headers. IP and TCP options are preserved.
pub fn read_ip_records(name: &str) -> Vec<IpRecord> {
    let mut reader = PcapReader::new(File::open(get_capture_path(name)).unwrap()).unwrap();
    let mut records = Vec::new();
    while let Some(packet) = reader.next_packet() {
        let packet = packet.unwrap();
        records.push(IpRecord { time: packet.timestamp(), bytes: packet.data()[ETHERNET_HEADER_SIZE..].to_vec() });
    }
    records
}

/// Writes `records` to a temporary raw-IP pcap file, truncating each to `snap_length` bytes if one is given.
pub fn write_capture(records: impl IntoIterator<Item = IpRecord>, snap_length: Option<usize>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let header = PcapHeader { datalink: DataLink::RAW, ..PcapHeader::default() };
    let mut writer = PcapWriter::with_header(BufWriter::new(file.reopen().unwrap()), header).unwrap();
    for IpRecord { time, bytes } in records {
        let captured = &bytes[..bytes.len().min(snap_length.unwrap_or(usize::MAX))];
        writer.write_packet(&PcapPacket::new(time, bytes.len() as u32, captured).unwrap()).unwrap();
    }
    writer.flush().unwrap();
    file
}
