//! An amqpscope child process that captures from an interface.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value as Json;

use crate::support::broker::TestBroker;
use crate::support::command::{OUTPUT_TIMEOUT, SECRET, get_binary_path, spawn_line_reader};

/// The text on stderr with which amqpscope announces that the interface is open.
const READY_MESSAGE: &str = "listening on";

/// A running capture. The process is killed on drop.
pub struct LiveCapture {
    child: Child,
    stdout_lines: Receiver<String>,
    /// The lines received from `stdout_lines` so far.
    stdout: String,
    stderr: BufReader<ChildStderr>,
}

impl LiveCapture {
    /// Starts `report --json -i lo` with additional `options`, in the namespace of `broker`.
    pub fn start_report(broker: &TestBroker, options: &[&str]) -> Self {
        Self::start(broker.build_command(get_binary_path()).args(["report", "--json", "-i", "lo"]).args(options))
    }

    /// Spawns `command`, and blocks until it is capturing.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let stdout_lines = spawn_line_reader(child.stdout.take().unwrap());
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let mut capture = Self { child, stdout_lines, stdout: String::new(), stderr };

        let mut diagnostics = String::new();
        while !diagnostics.contains(READY_MESSAGE) {
            let line_length = capture.stderr.read_line(&mut diagnostics).unwrap();
            assert_ne!(line_length, 0, "amqpscope exited before it started to capture:\n{diagnostics}");
        }
        capture
    }

    pub fn get_pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the next line of stdout, or `None` at EOF. Panics after [`OUTPUT_TIMEOUT`].
    fn read_line(&mut self) -> Option<String> {
        match self.stdout_lines.recv_timeout(OUTPUT_TIMEOUT) {
            Ok(line) => {
                self.stdout.extend([&line, "\n"]);
                Some(line)
            }
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("no output for {OUTPUT_TIMEOUT:?} after:\n{}", self.stdout),
        }
    }

    /// Reads stdout up to the next line that contains `expected`.
    pub fn wait_for_text(&mut self, expected: &str) {
        while let Some(line) = self.read_line() {
            if line.contains(expected) {
                return;
            }
        }
        panic!("stdout ended without {expected:?}:\n{}", self.stdout);
    }

    /// Waits for the process to exit and returns its stdout. Asserts exit code 0, and that it printed no password.
    pub fn wait_for_exit(mut self) -> String {
        while self.read_line().is_some() {}
        let mut diagnostics = String::new();
        self.stderr.read_to_string(&mut diagnostics).unwrap();
        assert_eq!(self.child.wait().unwrap().code(), Some(0), "{diagnostics}");
        assert!(!self.stdout.contains(SECRET), "stdout contains the password");
        std::mem::take(&mut self.stdout)
    }

    /// Sends `signal`, and returns the result of [`Self::wait_for_exit`].
    pub fn stop_with_signal(self, signal: Signal) -> String {
        kill(Pid::from_raw(self.get_pid() as i32), signal).unwrap();
        self.wait_for_exit()
    }

    /// Sends SIGKILL, and waits for the process to end.
    pub fn kill_process(self) {
        drop(self);
    }

    /// Sends SIGINT, and parses stdout as one JSON value.
    pub fn stop_and_parse_json(self) -> Json {
        serde_json::from_str(&self.stop_with_signal(Signal::SIGINT)).unwrap()
    }
}

impl Drop for LiveCapture {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
