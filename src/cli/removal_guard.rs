//! Removes a temporary file that needs a name, even if this process is killed.

use std::path::Path;
use std::process::{Child, Command, Stdio};

/// A shell that removes one path as soon as its standard input closes, which happens when the guard is dropped or this
/// process ends.
pub struct RemovalGuard(Child);

impl RemovalGuard {
    /// Guards `path`. Privileges must have been dropped. Returns `None` on a system without a shell.
    pub fn spawn(path: &Path) -> Option<Self> {
        const SCRIPT: &str = r#"trap '' HUP INT QUIT TERM; read -r _; command -p rm -f -- "$1""#;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "remove-on-exit"]).arg(path).env_clear();
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // A signal to the process group of amqpscope must not reach the shell.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.spawn().ok().map(Self)
    }
}

impl Drop for RemovalGuard {
    fn drop(&mut self) {
        // This closes the shell's standard input first.
        _ = self.0.wait();
    }
}
