//! Every command that writes a file keeps the attributes of what it replaces, and leaves no temporary file.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, mkfifo};

use crate::support::broker::{NOBODY_ID, is_root};
use crate::support::directory::TestDirectory;
use crate::support::fixtures::PcapRecords;

const CAPTURE: &str = "amqp091/healthy-work-queue.pcap";
const OUTPUT_OPTIONS: [[&str; 2]; 4] =
    [["report", "--html"], ["snapshot", "-o"], ["check", "--junit"], ["extract", "-o"]];

fn write_output(directory: &TestDirectory, [command, option]: [&str; 2], path: &str) {
    directory.run_amqpscope(&[command, option, path, CAPTURE]).assert_exit_code(0);
}

#[test]
fn replaced_output_keeps_its_mode_and_owner_but_a_capture_is_private() {
    for options in OUTPUT_OPTIONS {
        for mode in [0o600, 0o664] {
            let directory = TestDirectory::new();
            let path = directory.get_path("output");
            directory.write_file("output", "old");
            fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
            if is_root() {
                chown(&path, Some(NOBODY_ID), Some(NOBODY_ID)).unwrap();
            }
            let old = path.metadata().unwrap();
            write_output(&directory, options, "output");
            let new = path.metadata().unwrap();
            assert_eq!(new.mode() & 0o777, if options[0] == "extract" { 0o600 } else { mode }, "{options:?}");
            assert_eq!((new.uid(), new.gid()), (old.uid(), old.gid()), "{options:?}");
            assert!(new.len() > old.len() && directory.count_files() == 1, "{options:?}");
        }
    }
}

#[test]
fn symbolic_link_is_followed_whether_or_not_its_target_exists() {
    let directory = TestDirectory::new();
    symlink("target", directory.get_path("link")).unwrap();
    for (options, expected_prefix) in OUTPUT_OPTIONS.into_iter().zip(["<!DOCTYPE", "{"]) {
        write_output(&directory, options, "link");
        assert!(directory.get_path("link").is_symlink());
        assert!(directory.read_file("target").starts_with(expected_prefix), "{options:?}");
    }
}

#[test]
fn pipe_and_redirected_standard_output_are_written_in_place() {
    let directory = TestDirectory::new();
    let fifo_path = directory.get_path("fifo");
    mkfifo(&fifo_path, Mode::S_IRWXU).unwrap();
    let reader = std::thread::spawn(move || fs::read_to_string(fifo_path).unwrap());
    write_output(&directory, ["snapshot", "-o"], "fifo");
    let snapshot = reader.join().unwrap();
    assert!(snapshot.starts_with('{') && !directory.get_path("fifo").is_file());

    directory.write_file("log", "earlier line\n");
    let log = File::options().append(true).open(directory.get_path("log")).unwrap();
    let mut command = directory.build_command(&["snapshot", CAPTURE]);
    assert!(command.args(["-o", "/dev/stdout"]).stdout(log).status().unwrap().success());
    assert_eq!(directory.read_file("log"), format!("earlier line\n{snapshot}"));
}

#[test]
fn signal_leaves_no_temporary_file_and_no_partial_output() {
    // Writing more than a pipe's capacity returns only once amqpscope reads, which is after it has opened its output.
    let input_length = 2 << 20;
    let pcap = PcapRecords::from_fixture(CAPTURE);
    let input = pcap.build_file(&vec![pcap.records[0].clone(); input_length / pcap.records[0].len()]);
    for [command, option] in OUTPUT_OPTIONS {
        for signal in [Signal::SIGKILL, Signal::SIGUSR2] {
            let directory = TestDirectory::new();
            directory.write_file("output", "old");
            let mut command = directory.build_command(&[command, option, "output", "-"]);
            let mut child = command.env("TMPDIR", directory.as_ref()).stdin(Stdio::piped()).spawn().unwrap();
            let mut stdin = child.stdin.take().unwrap();
            stdin.write_all(&input).unwrap();
            assert_eq!(directory.count_files(), 1, "{command:?}");
            kill(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
            assert_eq!(child.wait().unwrap().code(), None);
            assert_eq!((directory.count_files(), directory.read_file("output")), (1, "old".into()), "{command:?}");
        }
    }
}
