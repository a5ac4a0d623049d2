//! `-- COMMAND`, which captures while a child process runs.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::SUITE;
use crate::support::broker::{CLIENT_SCRIPT, NOBODY_ID, TestBroker, is_root};
use crate::support::command::{CommandOutput, get_binary_path, get_stdout, is_successful, skip_test};
use crate::support::directory::TestDirectory;

/// Prints the shell's user id, its own and its parent's capabilities, its open files and its environment.
const PRINT_PRIVILEGES_SCRIPT: &str = "id -u; grep CapPrm /proc/$$/status /proc/$PPID/status; ls -l /proc/$$/fd; env";

/// Builds a shell script that runs the pika client with `client_arguments`, and then `next_command`.
fn build_client_script(client_arguments: &str, next_command: &str) -> String {
    format!("python3 '{CLIENT_SCRIPT}' {client_arguments} && {next_command}")
}

#[test]
fn command_conflicts_with_capture_files() {
    let output = TestDirectory::new().run_amqpscope(&["check", SUITE, "--", "true"]);
    output.assert_error("either capture files or `-- COMMAND`");
}

#[test]
fn complete_run_is_captured_and_child_stdout_goes_to_stderr() {
    let Some(broker) = TestBroker::acquire() else { return };
    let script = build_client_script("healthy", "echo done");
    let output = TestDirectory::new().run_live(&broker, &["report", "--json", "--", "sh", "-c", &script]);
    let methods = &output.assert_stderr_contains("done\n").into_json()["methods"];
    assert_eq!(["connection.start", "basic.ack", "connection.close-ok"].map(|method| &methods[method]), [1, 6, 1]);
}

#[test]
fn child_failure_is_reported_by_every_subcommand() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    let run_live = |arguments: &[&str]| directory.run_live(&broker, arguments);
    directory.run_amqpscope(&["snapshot", "-o", "old.json", SUITE]).assert_exit_code(0);

    let failing_script = build_client_script("healthy", "exit 7");
    let subcommands: [&[_]; 7] = [
        &[],
        &["report"],
        &["frames"],
        &["messages"],
        &["check"],
        &["snapshot", "-o", "new.json"],
        &["diff", "old.json"],
    ];
    for subcommand in subcommands {
        let output = run_live(&[subcommand, &["--", "sh", "-c", &failing_script]].concat());
        output.assert_error("`sh` failed with exit code 7");
    }
    assert!(!directory.get_path("new.json").exists());

    // A finding takes precedence in the exit code.
    let output = run_live(&["check", "--", "sh", "-c", &build_client_script("double-ack", "exit 7")]);
    output.assert_exit_code(1).assert_stderr_contains("exit code 7");

    run_live(&["report", "--", "sh", "-c", "kill -9 $$"]).assert_error("SIGKILL");
    run_live(&["report", "--duration", "0.1", "--", "sleep", "600"]).assert_error("stopped before it had finished");
    run_live(&["check", "--", "no-such-program"]).assert_error("cannot run `no-such-program`");
    run_live(&["check", "--", "true"]).assert_error("no AMQP was decoded");
}

#[test]
fn signals_are_forwarded_to_the_child() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let script = format!(
            "import signal, sys, time; signal.signal(signal.{signal}, lambda *_: sys.exit(42)); \
             print('ready', flush=True); time.sleep(600)"
        );
        let mut command = directory.build_live_command(&broker, &["report", "--", "python3", "-c", &script]);
        let mut amqpscope = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stderr_lines = BufReader::new(amqpscope.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(stderr_lines.next().unwrap(), "ready");

        kill(Pid::from_raw(amqpscope.id() as i32), signal).unwrap();
        assert_eq!(stderr_lines.next().unwrap(), "error: the command `python3` failed with exit code 42");
        assert_eq!(amqpscope.wait().unwrap().code(), Some(2));
    }
}

#[test]
fn connections_opened_before_the_child_are_ignored() {
    let Some(broker) = TestBroker::acquire() else { return };
    // The launcher connects, starts amqpscope, and sends its protocol header once amqpscope's child is running.
    let launcher = r"
import socket, subprocess, sys
with socket.create_connection(('127.0.0.1', 5672)) as connection:
    with subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as amqpscope:
        amqpscope.stderr.readline()
        connection.sendall(b'AMQP\0\0\x09\x01')
        assert connection.recv(100)
        amqpscope.communicate(b'\n')";
    let script = format!("echo running; read line; {}", build_client_script("healthy", "true"));
    let mut command = broker.build_command("python3");
    command.args(["-c", launcher]).arg(get_binary_path()).args(["report", "--json", "--", "sh", "-c", &script]);
    let report = CommandOutput::from(command.output().unwrap()).into_json();
    assert_eq!(report["capture"]["connections"], 1);
    assert_eq!(report["methods"]["connection.start"], 1);
    assert_eq!(report["capture"]["older_connections"], 1);
}

#[test]
fn interrupted_run_replaces_no_snapshot_although_the_child_exits_0() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    directory.write_file("amqp.json", "previous");
    for signal in ["INT", "TERM"] {
        let wait_for_signal = format!("trap 'exit 0' {signal} && kill -{signal} $PPID && sleep 1");
        let script = build_client_script("healthy", &format!("for i in $(seq 60); do {wait_for_signal}; done"));
        let arguments = ["snapshot", "--allow-incomplete", "-o", "amqp.json", "--", "sh", "-c", &script];
        directory.run_live(&broker, &arguments).assert_error(&format!("interrupted by SIG{signal}"));
        assert_eq!(directory.read_file("amqp.json"), "previous");
    }
}

#[test]
fn connection_that_outlives_the_command_is_reported() {
    let Some(broker) = TestBroker::acquire() else { return };
    // The forked process holds the socket until amqpscope has exited.
    let script = r"
import os, socket, time
amqpscope = os.getppid()
connection = socket.create_connection(('127.0.0.1', 5672))
connection.sendall(b'AMQP\0\0\x09\x01')
assert connection.recv(4096)
if os.fork() == 0:
    os.closerange(0, 3)
    for _ in range(600):
        time.sleep(0.1)
        os.kill(amqpscope, 0)";
    let output = TestDirectory::new().run_live(&broker, &["check", "--json", "--", "python3", "-c", script]);
    let result = output.assert_stderr_contains("exited with 1 connection still open").into_json();
    assert_eq!(result["capture"]["open_at_exit"], 1);
}

#[test]
fn tls_is_decrypted_with_a_private_temporary_key_log() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    let script = build_client_script("double-ack --tls", r#"stat -c '%a %n' "$SSLKEYLOGFILE" > stat.txt"#);
    let output = directory.run_live(&broker, &["check", "--", "sh", "-c", &script]);
    output.assert_exit_code(1).assert_stdout_contains("error[double-ack]");

    let stat_line = directory.read_file("stat.txt");
    let (mode, key_log_path) = stat_line.trim_end().split_once(' ').unwrap();
    assert_eq!(mode, "600");
    assert!(!Path::new(key_log_path).exists());
}

/// Creates a directory with a copy of the binary, which `nobody` can run and write to. Returns `None` if the test
/// cannot change users and capabilities.
fn create_world_writable_directory() -> Option<TestDirectory> {
    if !is_root() || !is_successful(&["sh", "-c", "command -v setcap && command -v setpriv"]) {
        skip_test("root, setcap and setpriv");
        return None;
    }
    let directory = TestDirectory::new();
    fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
    // With `fs::copy`, another test's fork could inherit the open file, and executing it would fail with ETXTBSY.
    get_stdout(Command::new("cp").arg(get_binary_path()).arg(directory.get_path("amqpscope")));
    Some(directory)
}

/// Asserts that [`PRINT_PRIVILEGES_SCRIPT`] ran as `nobody`, inherited no socket, and that neither it nor amqpscope had
/// a capability.
#[track_caller]
fn assert_unprivileged(CommandOutput { stderr, .. }: &CommandOutput) {
    assert!(stderr.starts_with(&format!("{NOBODY_ID}\n")), "{stderr}");
    assert!(!stderr.contains("socket:"), "{stderr}");
    assert_eq!(stderr.matches("CapPrm:\t0000000000000000").count(), 2, "{stderr}");
}

#[test]
fn under_sudo_the_invoking_user_runs_the_child_and_owns_the_outputs() {
    let Some(broker) = TestBroker::acquire() else { return };
    let Some(directory) = create_world_writable_directory() else { return };
    let arguments = ["check", "--junit", "out.xml", "-w", "out.pcap", "--", "sh", "-c", PRINT_PRIVILEGES_SCRIPT];
    let mut command = directory.build_live_command(&broker, &arguments);
    command.env("SUDO_UID", NOBODY_ID.to_string()).env("SUDO_GID", NOBODY_ID.to_string());

    let output = CommandOutput::from(command.output().unwrap());
    assert_unprivileged(&output);
    output.assert_stderr_contains("\nUSER=nobody\n");
    for file_name in ["out.xml", "out.pcap"] {
        assert_eq!(directory.get_path(file_name).metadata().unwrap().uid(), NOBODY_ID, "{file_name}");
    }
}

#[test]
fn with_setcap_the_child_inherits_the_environment_but_no_capability() {
    let Some(broker) = TestBroker::acquire() else { return };
    let Some(directory) = create_world_writable_directory() else { return };
    let mut command = broker.build_command("setpriv");
    command.args([&format!("--reuid={NOBODY_ID}"), &format!("--regid={NOBODY_ID}"), "--clear-groups"]);
    command.args(["./amqpscope", "report", "--", "sh", "-c", PRINT_PRIVILEGES_SCRIPT]).current_dir(&directory);
    // The dynamic loader removes this variable from a program with file capabilities, so amqpscope must restore it.
    command.env("LD_LIBRARY_PATH", "/opt/lib");
    CommandOutput::from(command.output().unwrap()).assert_error("sudo setcap cap_net_raw+ep");

    get_stdout(broker.build_command("setcap").arg("cap_net_raw+ep").arg(directory.get_path("amqpscope")));
    let output = CommandOutput::from(command.output().unwrap());
    assert_unprivileged(&output);
    output.assert_exit_code(0).assert_stderr_contains("\nLD_LIBRARY_PATH=/opt/lib\n");
}

#[test]
fn saved_capture_has_the_tls_that_made_the_check_inconclusive() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    // The client sends its `ClientHello` to another port of the broker's host, which never answers.
    let tls_script = r"
import contextlib, socket, ssl
server = socket.create_server(('127.0.0.1', 25671))
client = socket.create_connection(('127.0.0.1', 25671), timeout=0.1)
with contextlib.suppress(TimeoutError):
    ssl.create_default_context().wrap_socket(client, server_hostname='localhost')";
    let script = build_client_script("healthy", &format!("python3 -c \"{tls_script}\""));
    let output = directory.run_live(&broker, &["check", "-w", "run.pcap", "--", "sh", "-c", &script]);
    output.assert_error("TLS on port 25671");
    directory.run_amqpscope(&["check", "run.pcap"]).assert_error("TLS on port 25671");
}
