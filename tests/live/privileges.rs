//! amqpscope drops `CAP_NET_RAW` and root's other privileges before it parses a packet.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::live_capture::LiveCapture;
use crate::support::broker::{NOBODY_ID, TestBroker, is_root};
use crate::support::command::{get_binary_path, skip_test};
use crate::support::directory::TestDirectory;
use crate::support::json::get_alarm_rules;

/// The only capability that root retains, so that it can still write its output files.
const CAP_DAC_OVERRIDE: u64 = 1 << 1;

/// Returns the value of `key` in `/proc/PID/task/TID/status` for each thread. Linux stores credentials per thread.
fn read_thread_statuses(capture: &LiveCapture, key: &str) -> Vec<String> {
    let mut values = Vec::new();
    for thread in fs::read_dir(format!("/proc/{}/task", capture.get_pid())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        values.push(status.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim().to_string());
    }
    values
}

/// Returns the union of the permitted capability sets of all threads.
fn get_permitted_capabilities(capture: &LiveCapture) -> u64 {
    let masks = read_thread_statuses(capture, "CapPrm:");
    masks.iter().fold(0, |union, mask| union | u64::from_str_radix(mask, 16).unwrap())
}

#[test]
fn root_drops_its_capabilities() {
    let Some(broker) = TestBroker::acquire() else { return };
    let capture = LiveCapture::start_report(&broker, &[]);
    assert_eq!(get_permitted_capabilities(&capture) & !CAP_DAC_OVERRIDE, 0);
}

#[test]
fn under_sudo_the_invoking_user_owns_the_process_and_the_saved_file() {
    let Some(broker) = TestBroker::acquire() else { return };
    if !is_root() {
        skip_test("root");
        return;
    }
    let directory = TestDirectory::new();
    let path = directory.get_path("saved.pcap");
    let nobody_id = NOBODY_ID.to_string();
    let mut command = broker.build_command(get_binary_path());
    command.args(["report", "--json", "-i", "lo", "-w"]).arg(&path);
    let capture = LiveCapture::start(command.env("SUDO_UID", &nobody_id).env("SUDO_GID", &nobody_id));

    // Each line lists the real, effective, saved and filesystem id.
    for ids in [read_thread_statuses(&capture, "Uid:"), read_thread_statuses(&capture, "Gid:")].concat() {
        assert!(ids.split('\t').all(|id| id == nobody_id), "{ids}");
    }
    assert_eq!(get_permitted_capabilities(&capture), 0);
    broker.run_client(&["double-ack"]);
    assert_eq!(get_alarm_rules(&capture.stop_and_parse_json()), ["double-ack"]);
    assert_eq!(path.metadata().unwrap().uid(), NOBODY_ID);
}
