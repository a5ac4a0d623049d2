//! Runs the amqpscope binary and external tools, and asserts on their output.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{ChildStdout, Command, Output, Stdio};
use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value as Json;

use super::fixtures::get_fixture_directory;

/// A substring of every password and token in the fixtures.
pub const SECRET: &str = "horse-battery";
/// The time to wait for a line from a running child process. It expires only in a failing test.
pub const OUTPUT_TIMEOUT: Duration = Duration::from_secs(120);

/// Returns the binary under test. The environment variable `AMQPSCOPE` selects another build by its absolute path.
pub fn get_binary_path() -> PathBuf {
    std::env::var_os("AMQPSCOPE").map_or(env!("CARGO_BIN_EXE_amqpscope").into(), PathBuf::from)
}

/// Builds a command that runs in the fixture directory with piped standard streams, and without the environment
/// variables that change amqpscope's output.
pub fn build_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_remove("SSLKEYLOGFILE").env_remove("CLICOLOR_FORCE").current_dir(get_fixture_directory());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs amqpscope. Relative paths in `arguments` resolve against the fixture directory.
pub fn run_amqpscope(arguments: &[&str]) -> CommandOutput {
    run_amqpscope_with_stdin(arguments, &[])
}

pub fn run_amqpscope_with_stdin(arguments: &[&str], input: &[u8]) -> CommandOutput {
    CommandOutput::from_command(build_command(get_binary_path()).args(arguments), input)
}

/// Runs `command`, asserts that it exits with code 0, and returns its stdout.
#[track_caller]
pub fn get_stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs `command_line`, a program and its arguments, and returns whether it starts and exits with code 0.
pub fn is_successful(command_line: &[&str]) -> bool {
    Command::new(command_line[0]).args(&command_line[1..]).output().is_ok_and(|output| output.status.success())
}

/// Forwards the lines of `stdout` to a channel, so that the caller can wait for one with a timeout.
pub fn spawn_line_reader(stdout: ChildStdout) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || BufReader::new(stdout).lines().try_for_each(|line| sender.send(line.unwrap())));
    receiver
}

/// Returns a command for the program `name`. If it is not installed, calls [`skip_test`] and returns `None`.
pub fn require_tool(name: &str) -> Option<Command> {
    if Command::new(name).arg("--version").output().is_err() {
        skip_test(name);
        return None;
    }
    Some(Command::new(name))
}

/// Reports that the current test is skipped because `requirement` is not met. Panics if the variable `CI` is set.
pub fn skip_test(requirement: &str) {
    let test_name = std::thread::current().name().unwrap_or_default().to_string();
    assert!(std::env::var_os("CI").is_none(), "{test_name} requires {requirement}");
    // The test harness would capture `eprintln!`, and discard it because the test passes.
    _ = writeln!(std::io::stderr(), "SKIPPED {test_name}: requires {requirement}; see .ci/install-tools");
}

/// The result of a process that has exited.
#[derive(Debug)]
pub struct CommandOutput {
    /// `None` if a signal terminated the process.
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for CommandOutput {
    fn from(output: Output) -> Self {
        Self {
            exit_code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl CommandOutput {
    /// Runs `command`, which comes from [`build_command`], with `input` on its stdin. Asserts that it prints neither
    /// [`SECRET`] nor a terminal control character.
    pub fn from_command(command: &mut Command, input: &[u8]) -> Self {
        let mut child = command.spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let output = Self::from(std::thread::scope(|scope| {
            // The write fails with EPIPE if the child rejects its input and exits early.
            scope.spawn(move || _ = stdin.write_all(input));
            child.wait_with_output().unwrap()
        }));
        assert_eq!(find_unsafe_text(&output.stdout), None, "stdout of {command:?}");
        assert_eq!(find_unsafe_text(&output.stderr), None, "stderr of {command:?}");
        output
    }

    #[track_caller]
    pub fn assert_exit_code(self, expected: i32) -> Self {
        assert_eq!(self.exit_code, Some(expected), "\nstdout:\n{:.4000}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_stdout_contains(self, expected: &str) -> Self {
        assert!(self.stdout.contains(expected), "stdout does not contain {expected:?}:\n{}", self.stdout);
        self
    }

    #[track_caller]
    pub fn assert_stderr_contains(self, expected: &str) -> Self {
        assert!(self.stderr.contains(expected), "stderr does not contain {expected:?}:\n{}", self.stderr);
        self
    }

    /// Asserts that the exit code is 2 and that stderr contains `expected`.
    #[track_caller]
    pub fn assert_error(self, expected: &str) -> Self {
        self.assert_exit_code(2).assert_stderr_contains(expected)
    }

    /// Parses stdout as one JSON value, whatever the exit code.
    #[track_caller]
    pub fn parse_json(&self) -> Json {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Asserts that the exit code is 0, and returns stdout.
    #[track_caller]
    pub fn into_stdout(self) -> String {
        self.assert_exit_code(0).stdout
    }

    /// Asserts that the exit code is 0, and parses stdout as one JSON value.
    #[track_caller]
    pub fn into_json(self) -> Json {
        self.assert_exit_code(0).parse_json()
    }

    /// Asserts that the exit code is 0, and parses stdout as JSON Lines.
    #[track_caller]
    pub fn into_json_lines(self) -> Vec<Json> {
        self.into_stdout().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// Searches `text` for [`SECRET`] in any encoding and for terminal control characters, and describes the first match.
fn find_unsafe_text(text: &str) -> Option<String> {
    static ENCODED_SECRETS: LazyLock<Vec<String>> = LazyLock::new(encode_secret);

    // Line wrapping and hex dumps insert whitespace into a secret.
    let normalized = text.split_ascii_whitespace().collect::<String>().to_ascii_lowercase();
    if let Some(secret) = ENCODED_SECRETS.iter().find(|secret| normalized.contains(*secret)) {
        return Some(format!("the secret, encoded as {secret}"));
    }
    let is_control = |character: &char| {
        let is_bidi_control = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        is_bidi_control || (character.is_control() && *character != '\n')
    };
    text.chars().find(is_control).map(|character| format!("the control character {character:?}"))
}

/// Encodes [`SECRET`] in lowercase as text, as hex, as a list of byte values, and as base64 at its three alignments.
fn encode_secret() -> Vec<String> {
    let hex = SECRET.bytes().map(|byte| format!("{byte:02x}")).collect();
    let byte_list = SECRET.bytes().map(|byte| byte.to_string()).collect::<Vec<_>>().join(",");
    let mut encodings = vec![SECRET.to_string(), hex, byte_list];
    // Nine bytes encode to base64 without padding.
    for window in SECRET.as_bytes().windows(9).take(3) {
        encodings.push(BASE64_STANDARD.encode(window).to_ascii_lowercase());
    }
    encodings
}

#[test]
fn secrets_and_control_characters_are_detected() {
    for text in ["correct-horse-\n  battery", "68 6F 72 73 65 2D 62 61 74 74 65 72 79", "\x1b[2J", "a\u{202e}b"] {
        assert!(find_unsafe_text(text).is_some(), "{text:?}");
    }
    for prefix in ["", "a", "ab"] {
        assert!(find_unsafe_text(&BASE64_STANDARD.encode(format!("{prefix}{SECRET}"))).is_some());
    }
    assert_eq!(find_unsafe_text("größe \\x1b\n"), None);
}
