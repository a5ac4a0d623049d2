//! `check`, `snapshot`, `diff`, `schema` and `-- COMMAND`, through the binary.

#[cfg(target_os = "linux")]
mod child_process;
mod ci_gate;
mod configuration;
mod coverage;
mod diff;
mod schema;
mod snapshot;
#[cfg(target_os = "linux")]
mod suites;

use crate::support::fixtures::get_fixture_path;

/// A healthy run of an application's test suite, with the clients `api` and `worker`.
const SUITE: &str = "suite/suite-run-a.pcap";
/// The stored output of `snapshot --counts` for [`SUITE`].
const STORED_SNAPSHOT: &str = "snapshots/format-1.json";
const DOUBLE_ACK: &str = "amqp091/double-ack.pcap";

/// Reads the fixture at `relative_path` without the last 10 bytes of its last packet.
fn read_truncated_capture(relative_path: &str) -> Vec<u8> {
    let mut bytes = std::fs::read(get_fixture_path(relative_path)).unwrap();
    bytes.truncate(bytes.len() - 10);
    bytes
}
