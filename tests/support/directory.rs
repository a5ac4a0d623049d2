//! A temporary working directory for tests that need a configuration file or write output files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

#[cfg(target_os = "linux")]
use super::broker::TestBroker;
use super::command::{CommandOutput, get_binary_path};
use super::fixtures::get_fixture_path;

/// A temporary directory in which amqpscope runs. It is removed on drop.
pub struct TestDirectory(TempDir);

impl AsRef<Path> for TestDirectory {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}

impl TestDirectory {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Creates a directory whose `amqpscope.toml` contains `config`.
    pub fn with_config(config: &str) -> Self {
        let directory = Self::new();
        directory.write_file("amqpscope.toml", config);
        directory
    }

    pub fn get_path(&self, file_name: &str) -> PathBuf {
        self.0.path().join(file_name)
    }

    pub fn count_files(&self) -> usize {
        self.0.path().read_dir().unwrap().count()
    }

    pub fn write_file(&self, file_name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.get_path(file_name), content).unwrap();
    }

    pub fn read_file(&self, file_name: &str) -> String {
        fs::read_to_string(self.get_path(file_name)).unwrap()
    }

    /// Builds an amqpscope command. An argument that is the relative path of a fixture becomes its absolute path.
    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(get_binary_path());
        command.current_dir(self).env_remove("SSLKEYLOGFILE");
        for argument in arguments {
            let fixture_path = get_fixture_path(argument);
            command.arg(if fixture_path.is_file() { fixture_path } else { argument.into() });
        }
        command
    }

    pub fn run_amqpscope(&self, arguments: &[&str]) -> CommandOutput {
        self.build_command(arguments).output().unwrap().into()
    }

    /// Builds an amqpscope command that runs in the network namespace of `broker`.
    #[cfg(target_os = "linux")]
    pub fn build_live_command(&self, broker: &TestBroker, arguments: &[&str]) -> Command {
        let mut command = broker.build_command(get_binary_path());
        command.args(arguments).current_dir(self).env("PYTHONDONTWRITEBYTECODE", "1");
        command
    }

    /// Runs amqpscope in the network namespace of `broker`.
    #[cfg(target_os = "linux")]
    pub fn run_live(&self, broker: &TestBroker, arguments: &[&str]) -> CommandOutput {
        self.build_live_command(broker, arguments).output().unwrap().into()
    }
}
