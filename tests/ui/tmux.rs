//! Runs a shell script in a pseudo-terminal of a private tmux server, and reads its screen.

use std::process::Command;
use std::time::Duration;

use crate::support::command::{get_binary_path, is_successful, skip_test};
use crate::support::directory::TestDirectory;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// With [`POLL_INTERVAL`], this is a timeout of at least 60 s. It expires only in a failing test.
const MAX_POLL_COUNT: u32 = 1200;

/// A tmux server with one window, initially of 100 columns and 30 rows. The server is killed on drop.
pub struct Tmux {
    /// The script's working directory, which also contains the server's socket.
    pub directory: TestDirectory,
}

impl Tmux {
    /// Runs `script` with the path of the binary in `$AMQPSCOPE`. When it ends, the screen shows `status N` with its
    /// exit code, and `restored` if the terminal settings are unchanged. Returns `None` if tmux is not installed.
    pub fn start(script: &str) -> Option<Self> {
        if !is_successful(&["tmux", "-V"]) {
            skip_test("tmux");
            return None;
        }
        let script = format!(
            r#"AMQPSCOPE='{}'; settings=$(stty -g)
            {script}
            echo "status $?"; [ "$(stty -g)" = "$settings" ] && echo restored
            read _"#,
            get_binary_path().display()
        );
        let tmux = Self { directory: TestDirectory::new() };
        tmux.run_tmux(&["new-session", "-d", "-x", "100", "-y", "30", "sh", "-c", &script]);
        Some(tmux)
    }

    /// Runs a tmux command against this server, in UTF-8 and without the user's configuration. Returns its stdout.
    fn run_tmux(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("tmux");
        command.args(["-u", "-f", "/dev/null", "-S"]).arg(self.directory.get_path("socket")).args(arguments);
        command.current_dir(&self.directory).env_remove("NO_COLOR");
        String::from_utf8_lossy(&command.output().unwrap().stdout).into()
    }

    /// Passes `keys`, such as `Enter` or `C-c`, to `tmux send-keys`.
    pub fn press_keys(&self, keys: &[&str]) -> &Self {
        self.run_tmux(&[&["send-keys"], keys].concat());
        self
    }

    pub fn resize(&self, width: u16, height: u16) -> &Self {
        self.run_tmux(&["resize-window", "-x", &width.to_string(), "-y", &height.to_string()]);
        self
    }

    /// Returns whether the screen has an SGR sequence that sets a foreground color from the 256-color palette.
    pub fn has_color(&self) -> bool {
        self.run_tmux(&["capture-pane", "-p", "-e"]).contains("38;5;")
    }

    #[track_caller]
    pub fn wait_for_text(&self, expected: &str) -> &Self {
        let get_screen = || self.run_tmux(&["capture-pane", "-p"]);
        let is_displayed = wait_until(|| get_screen().contains(expected));
        assert!(is_displayed, "timed out waiting for {expected:?} on the screen:\n{}", get_screen());
        self
    }

    /// Waits for exit code 0. Asserts that the terminal has its original settings, the primary screen, no mouse
    /// reporting and a visible cursor.
    #[track_caller]
    pub fn wait_for_clean_exit(&self) {
        self.wait_for_text("status 0").wait_for_text("restored");
        let modes = self.run_tmux(&["display", "-p", "#{alternate_on} #{mouse_any_flag} #{cursor_flag}"]);
        assert_eq!(modes.trim(), "0 0 1");
    }

    /// Kills the server, which hangs up the script's terminal.
    pub fn close_terminal(&self) {
        self.run_tmux(&["kill-server"]);
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        self.close_terminal();
    }
}

/// Polls `condition` every [`POLL_INTERVAL`] until it is true. Returns `false` after [`MAX_POLL_COUNT`] attempts.
pub fn wait_until(mut condition: impl FnMut() -> bool) -> bool {
    for _ in 0..MAX_POLL_COUNT {
        std::thread::sleep(POLL_INTERVAL);
        if condition() {
            return true;
        }
    }
    false
}
