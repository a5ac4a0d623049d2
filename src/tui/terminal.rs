//! The event loop, and the terminal modes that it needs. The terminal is restored however the program ends.

use std::io::{self, BufWriter, Stdout, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use crossterm::cursor::Show;
use crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::Print;
use crossterm::terminal::{EnterAlternateScreen, LeaveAlternateScreen, disable_raw_mode, enable_raw_mode};
use parking_lot::FairMutex;
use ratatui::backend::CrosstermBackend;

use super::analysis_state::AnalysisState;
use super::app::{App, AppRequest};
use super::refresh_throttle::RefreshThrottle;

/// Enables reports of mouse buttons and the wheel (xterm mode 1000) in SGR encoding (mode 1006). Crossterm's own
/// command also enables reports of mouse motion, which would wake the UI needlessly.
const ENABLE_MOUSE_REPORTS: &str = "\x1b[?1000h\x1b[?1006h";
const DISABLE_MOUSE_REPORTS: &str = "\x1b[?1006l\x1b[?1000l";
/// The longest wait for an input event, which bounds how late a signal is noticed. A running search redraws this often.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const OUTPUT_BUFFER_SIZE: usize = 64 << 10;

/// Whether the terminal must be restored. It is global because the panic hook restores it from any thread.
static IS_RAW_MODE: AtomicBool = AtomicBool::new(false);
static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

type Terminal = ratatui::Terminal<CrosstermBackend<BufWriter<Stdout>>>;

/// The services that the UI needs from the rest of the program.
pub trait UiHost {
    /// Returns whether a signal has asked the program to exit.
    fn is_quit_requested(&self) -> bool;
    /// Saves `json`, the view of the screen `screen_name`. Returns the success or error message for the status line.
    fn save_view(&mut self, screen_name: &str, json: &str) -> Result<String, String>;
    /// Saves the recent packets. Returns the success or error message for the status line.
    fn save_packets(&mut self) -> Result<String, String>;
}

fn enter_terminal() -> io::Result<()> {
    enable_raw_mode()?;
    IS_RAW_MODE.store(true, Ordering::Relaxed);
    crossterm::execute!(io::stdout(), EnterAlternateScreen, Print(ENABLE_MOUSE_REPORTS))
}

/// Undoes [`enter_terminal`] at most once. Errors are ignored, since the terminal may have hung up.
fn restore_terminal() {
    if IS_RAW_MODE.swap(false, Ordering::Relaxed) {
        _ = crossterm::execute!(io::stdout(), Print(DISABLE_MOUSE_REPORTS), LeaveAlternateScreen, Show);
        _ = disable_raw_mode();
    }
}

/// Returns whether any thread has panicked since [`run_ui`] was called.
pub fn has_panicked() -> bool {
    HAS_PANICKED.load(Ordering::Relaxed)
}

/// Runs the UI on the terminal until the user quits, `host` requests an exit, or any thread panics.
pub fn run_ui(app: &mut App, state: &FairMutex<AnalysisState>, host: &mut impl UiHost) -> io::Result<()> {
    let previous_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic_info| {
        HAS_PANICKED.store(true, Ordering::Relaxed);
        restore_terminal();
        previous_hook(panic_info);
    }));
    let result = enter_terminal().and_then(|()| {
        let output = BufWriter::with_capacity(OUTPUT_BUFFER_SIZE, io::stdout());
        let mut terminal = Terminal::new(CrosstermBackend::new(output))?;
        let result = run_event_loop(&mut terminal, app, state, host);
        _ = terminal.backend_mut().flush();
        // The destructor prints to stderr if the terminal has hung up, and that would panic.
        std::mem::forget(terminal);
        result
    });
    restore_terminal();
    result
}

/// Reads input events on a dedicated thread, since a read from a terminal that has hung up may never return.
fn spawn_event_reader() -> Receiver<Event> {
    let (sender, receiver) = channel();
    std::thread::spawn(move || {
        while let Ok(event) = crossterm::event::read() {
            if sender.send(event).is_err() {
                break;
            }
        }
    });
    receiver
}

/// Each iteration runs a step of the search, refreshes and draws the screen if necessary, and handles one input event.
fn run_event_loop(
    terminal: &mut Terminal,
    app: &mut App,
    state: &FairMutex<AnalysisState>,
    host: &mut impl UiHost,
) -> io::Result<()> {
    let events = spawn_event_reader();
    let mut throttle = RefreshThrottle::new();
    let mut last_draw = Instant::now();
    let mut has_undrawn_input = true;
    let mut was_searching = false;
    while !host.is_quit_requested() && !has_panicked() {
        let is_searching = !has_undrawn_input && app.is_filtered() && app.advance_search(&state.lock());
        let has_search_progress = was_searching && (!is_searching || last_draw.elapsed() >= POLL_INTERVAL);
        let needs_draw = has_undrawn_input || has_search_progress || throttle.refresh_if_due(app, state);
        if needs_draw {
            draw_app(terminal, app, state)?;
            last_draw = Instant::now();
        }
        has_undrawn_input = false;
        was_searching = is_searching;

        // The input or the refresh that caused a draw may also have given the search new work.
        let has_pending_work = needs_draw || is_searching || app.is_refreshing();
        let event = match events.recv_timeout(if has_pending_work { Duration::ZERO } else { POLL_INTERVAL }) {
            Ok(event) => event,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return Err(io::Error::other("cannot read input events")),
        };
        has_undrawn_input = true;
        handle_terminal_key(terminal, &event)?;
        // The lock must be released before the host is called, since saving packets acquires it.
        let request = app.handle_event(&event, &state.lock());
        match request {
            Some(AppRequest::Quit) => break,
            Some(AppRequest::SaveView(screen_name, json)) => {
                app.set_status_message(host.save_view(&screen_name, &json))
            }
            Some(AppRequest::SavePackets) => app.set_status_message(host.save_packets()),
            None => {}
        }
    }
    Ok(())
}

/// Draws `app`. The lock is released before anything is written, so a slow terminal does not stall the analysis.
fn draw_app(terminal: &mut Terminal, app: &mut App, state: &FairMutex<AnalysisState>) -> io::Result<()> {
    terminal.draw(|frame| {
        let cursor_position = app.draw(frame.buffer_mut(), &state.lock());
        if let Some(position) = cursor_position {
            frame.set_cursor_position(position);
        }
    })?;
    Ok(())
}

/// Handles Ctrl-L, which redraws the whole screen, and Ctrl-Z, for which a terminal in raw mode sends no signal.
fn handle_terminal_key(terminal: &mut Terminal, event: &Event) -> io::Result<()> {
    let Event::Key(KeyEvent { code: KeyCode::Char(key), modifiers: KeyModifiers::CONTROL, .. }) = event else {
        return Ok(());
    };
    #[cfg(unix)]
    if *key == 'z' {
        restore_terminal();
        nix::sys::signal::killpg(nix::unistd::getpgrp(), nix::sys::signal::SIGTSTP)?;
        enter_terminal()?;
    }
    if matches!(key, 'l' | 'z') {
        // Resizing clears the screen, so that the next draw writes every cell.
        let size = terminal.size()?;
        terminal.resize(size.into())?;
    }
    Ok(())
}
