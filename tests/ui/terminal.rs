//! The binary in a pseudo-terminal: input handling, and restoring the terminal on every exit path.

use amqpscope::tui::{App, UiHost, run_ui};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::FairMutex;

use super::driver::load_capture;
use super::tmux::Tmux;
use crate::support::fixtures::get_capture_path;

const CAPTURE: &str = "amqp091/double-ack";

/// Runs `script` with the path of [`CAPTURE`] in `$CAPTURE`.
fn start_script(script: &str) -> Option<Tmux> {
    Tmux::start(&format!("CAPTURE='{}'; {script}", get_capture_path(CAPTURE).display()))
}

/// Opens [`CAPTURE`], waits for the first screen, and returns amqpscope's process id.
fn start_with_pid() -> Option<(Tmux, Pid)> {
    let tmux = start_script(r#"sh -c 'echo $$ > pid; exec "$@"' - "$AMQPSCOPE" "$CAPTURE""#)?;
    tmux.wait_for_text("acked twice");
    let pid = tmux.directory.read_file("pid").trim().parse().unwrap();
    Some((tmux, Pid::from_raw(pid)))
}

#[test]
fn keys_mouse_and_resize_are_handled_and_q_restores_the_terminal() {
    // The SGR mouse report of a left click in column 29 of row 1, which is on the Tags tab.
    const CLICK_TAGS_TAB: &str = "\x1b[<0;29;1M";
    let Some(tmux) = start_script(r#""$AMQPSCOPE" "$CAPTURE""#) else { return };
    tmux.wait_for_text("delivery tag 3 was acked twice");
    tmux.press_keys(&["Enter", "Enter"]).wait_for_text("▸delivery_tag  3");
    assert!(tmux.has_color());

    tmux.press_keys(&["e"]).wait_for_text("saved amqpscope-frames-1.json");
    tmux.press_keys(&["e"]).wait_for_text("saved amqpscope-frames-2.json");
    let view: serde_json::Value = serde_json::from_str(&tmux.directory.read_file("amqpscope-frames-1.json")).unwrap();
    assert_eq!(view["view"], "frames");

    tmux.press_keys(&["-l", CLICK_TAGS_TAB]).wait_for_text("Delivery tags of orders-worker");
    tmux.resize(30, 8).wait_for_text("Too small");
    tmux.resize(160, 40).wait_for_text("Channels");
    tmux.press_keys(&["q"]).wait_for_clean_exit();
}

#[test]
fn keys_are_handled_while_the_capture_is_read_from_stdin() {
    // The script blocks on the FIFO after the 24-byte file header, and again before EOF.
    let script = r#"mkfifo resume
        { head -c 24 "$CAPTURE"; cat resume; tail -c +25 "$CAPTURE"; cat resume; } | NO_COLOR=1 "$AMQPSCOPE" -"#;
    let Some(tmux) = start_script(script) else { return };
    tmux.wait_for_text("Looking for AMQP in standard input");

    tmux.directory.write_file("resume", "");
    tmux.wait_for_text("acked twice");
    tmux.press_keys(&["3"]).wait_for_text("Delivery tags of").wait_for_text("● reading");
    assert!(!tmux.has_color());

    tmux.directory.write_file("resume", "");
    tmux.wait_for_text("○ ended");
    tmux.press_keys(&["C-c"]).wait_for_clean_exit();
}

#[test]
fn termination_signal_restores_the_terminal() {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP] {
        let Some((tmux, pid)) = start_with_pid() else { return };
        kill(pid, signal).unwrap();
        tmux.wait_for_clean_exit();
    }
}

#[cfg(target_os = "linux")]
#[test]
fn process_exits_when_the_terminal_is_closed() {
    let Some((tmux, pid)) = start_with_pid() else { return };
    tmux.close_terminal();
    // In a container without an init process, the orphan remains as a zombie.
    let has_exited = || match std::fs::read_to_string(format!("/proc/{pid}/status")) {
        Ok(status) => status.contains("zombie"),
        Err(_) => true,
    };
    assert!(super::tmux::wait_until(has_exited), "process {pid} is still running");
}

#[test]
fn missing_file_is_reported_before_entering_the_alternate_screen() {
    let Some(tmux) = start_script(r#""$AMQPSCOPE" missing.pcap"#) else { return };
    tmux.wait_for_text("missing.pcap: no such file").wait_for_text("status 2").wait_for_text("restored");
}

#[test]
fn log_is_deferred_until_the_terminal_is_restored() {
    let Some(tmux) = start_script(r#""$AMQPSCOPE" -v "$CAPTURE""#) else { return };
    tmux.wait_for_text("acked twice");
    // A line that was written to the alternate screen would disappear with it.
    tmux.press_keys(&["q"]).wait_for_text("flow is analyzed").wait_for_clean_exit();
}

#[test]
fn redirected_log_is_written_while_the_ui_runs() {
    let Some(tmux) = start_script(r#""$AMQPSCOPE" -v "$CAPTURE" 2> log"#) else { return };
    tmux.wait_for_text("acked twice");
    assert!(tmux.directory.read_file("log").contains("flow is analyzed"));
    tmux.press_keys(&["q"]).wait_for_clean_exit();
}

/// A host that panics when the user saves the view.
struct PanickingHost;

impl UiHost for PanickingHost {
    fn is_quit_requested(&self) -> bool {
        false
    }

    fn save_view(&mut self, _: &str, _: &str) -> Result<String, String> {
        panic!("injected panic")
    }

    fn save_packets(&mut self) -> Result<String, String> {
        unreachable!("the test does not save packets")
    }
}

/// The test runs itself again in tmux, where the environment variable makes it start the UI with [`PanickingHost`].
#[test]
fn panic_restores_the_terminal() {
    const CHILD_VARIABLE: &str = "AMQPSCOPE_TEST_PANICKING_UI";
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        let state = load_capture(&get_capture_path(CAPTURE));
        run_ui(&mut App::new(&state, "", true).unwrap(), &FairMutex::new(state), &mut PanickingHost).unwrap();
        return;
    }
    // `!` turns the child's failure into exit code 0.
    let script = format!(
        "! {CHILD_VARIABLE}=1 RUST_BACKTRACE=0 '{}' --nocapture panic_restores_the_terminal",
        std::env::current_exe().unwrap().display()
    );
    let Some(tmux) = start_script(&script) else { return };
    tmux.wait_for_text("acked twice");
    tmux.press_keys(&["e"]).wait_for_text("injected panic").wait_for_clean_exit();
}
