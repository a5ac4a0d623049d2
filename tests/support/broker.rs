//! A RabbitMQ node in a private network namespace, so that tests neither capture nor disturb the host's traffic.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use super::command::{get_stdout, is_successful, skip_test};

/// The pika client. Its first argument selects a scenario.
pub const CLIENT_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/live/client.py");
/// The user id and group id of `nobody`.
pub const NOBODY_ID: u32 = 65_534;
const BROKER_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/broker");

/// Runs the broker script `$0` with the state directory `$1` until stdin closes, which happens however the test
/// process exits. The end of the PID namespace then kills the broker and Erlang's daemons. The timeout must exceed the
/// duration of a complete test run, because all tests share the broker.
const SUPERVISOR_SCRIPT: &str = r#"
    ip link set lo up || exit
    unshare --pid --fork --kill-child sh -c '
        exec 3<&0
        { timeout 7200 "$0" "$1" 2>&1; echo "the broker exited"; } &
        read _ <&3' "$0" "$1"
    rm -rf "$1""#;

/// The broker that all tests in this process share. It listens on ports 5672 and 5671 (TLS) of its namespace, and
/// serves the management API on 15672 and 15671 (HTTPS).
pub struct TestBroker {
    /// The process that runs [`SUPERVISOR_SCRIPT`]. Commands join its namespaces.
    supervisor: Child,
    /// Contains the broker's data and its certificate, `cert.pem`.
    state_directory: PathBuf,
}

impl TestBroker {
    /// Locks the broker for the calling test, and starts it on first use. If a requirement is not met, calls
    /// [`skip_test`] and returns `None`.
    pub fn acquire() -> Option<MutexGuard<'static, Self>> {
        static BROKER: LazyLock<Result<Mutex<TestBroker>, &str>> =
            LazyLock::new(|| find_missing_requirement().map_or_else(|| Ok(Mutex::new(TestBroker::start())), Err));
        match &*BROKER {
            // A test that panics leaves the broker usable.
            Ok(broker) => Some(broker.lock().unwrap_or_else(PoisonError::into_inner)),
            Err(requirement) => {
                skip_test(requirement);
                None
            }
        }
    }

    /// Starts the broker, and blocks until its log reports that the startup is complete.
    fn start() -> Self {
        let state_directory = tempfile::tempdir().unwrap().keep();
        let mut command = Command::new("unshare");
        command.args(get_unshare_options()).args(["sh", "-c", SUPERVISOR_SCRIPT, BROKER_SCRIPT]).arg(&state_directory);
        command.env("LAB_MANAGEMENT", "1");
        let mut supervisor =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();

        let mut stdout = BufReader::new(supervisor.stdout.take().unwrap());
        let mut log = String::new();
        while !log.contains("completed with") {
            let is_running = stdout.read_line(&mut log).unwrap() > 0 && !log.contains("the broker exited");
            assert!(is_running, "the broker failed to start:\n{log}");
        }
        // The broker would block on a full pipe.
        std::thread::spawn(move || std::io::copy(&mut stdout, &mut std::io::sink()));
        Self { supervisor, state_directory }
    }

    /// Returns the arguments with which `nsenter` joins the broker's namespace.
    pub fn get_nsenter_arguments(&self) -> Vec<String> {
        let mut arguments = vec!["--target".into(), self.supervisor.id().to_string(), "--net".into()];
        if !is_root() {
            arguments.extend(["--user".into(), "--preserve-credentials".into()]);
        }
        arguments
    }

    /// Builds a command that runs `program` in the broker's namespace. `nsenter` does not fork, so a signal to the
    /// child's process id reaches `program`.
    pub fn build_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(self.get_nsenter_arguments()).arg(program).env("LAB_STATE", &self.state_directory);
        command.env_remove("SSLKEYLOGFILE").env_remove("SUDO_UID").env_remove("SUDO_GID");
        command
    }

    pub fn get_state_directory(&self) -> &Path {
        &self.state_directory
    }

    /// Runs `rabbitmqctl` with `arguments`, and returns its output.
    pub fn run_ctl(&self, arguments: &[&str]) -> String {
        get_stdout(self.build_command(BROKER_SCRIPT).arg(&self.state_directory).arg("ctl").args(arguments))
    }

    /// Runs [`CLIENT_SCRIPT`] with `arguments`, and asserts that it succeeds.
    pub fn run_client(&self, arguments: &[&str]) {
        get_stdout(self.build_command("python3").arg(CLIENT_SCRIPT).args(arguments));
    }
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// Returns the options with which `unshare` creates a network namespace. Only root can omit the user namespace.
fn get_unshare_options() -> &'static [&'static str] {
    if is_root() { &["--net"] } else { &["--map-root-user", "--net"] }
}

fn find_missing_requirement() -> Option<&'static str> {
    if !cfg!(all(feature = "live", target_os = "linux")) {
        Some("live capture on Linux")
    } else if !is_successful(&["sh", "-c", "command -v rabbitmq-server"]) {
        Some("rabbitmq-server on PATH")
    } else if !is_successful(&["python3", "-c", "import pika"]) {
        Some("Python with pika")
    } else if !is_successful(&[&["unshare"], get_unshare_options(), &["ip", "link", "set", "lo", "up"]].concat()) {
        Some("`ip`, and permission to create a network namespace")
    } else {
        None
    }
}
