//! Runs the UI without a terminal: it injects input events, and returns the drawn screen as text.

use std::io::Cursor;
use std::path::Path;

use amqpscope::capture::{CaptureFileReader, PacketBatch, PacketSource};
use amqpscope::pipeline::{DecodeStage, Pipeline, PipelineOptions};
use amqpscope::report::InputNames;
use amqpscope::tui::{AnalysisState, App, AppRequest, InputKind};
use crossterm::event::{Event, KeyCode, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};
use ratatui::buffer::Buffer;
use ratatui::layout::{Position, Rect, Size};
use unicode_width::UnicodeWidthStr;

use crate::support::analysis::{analyze_batch, finish_analysis};
use crate::support::fixtures::get_capture_path;
use crate::support::packet::{for_each_batch, open_reader};

pub const SMALL_SCREEN: Size = Size::new(80, 24);
pub const LARGE_SCREEN: Size = Size::new(200, 60);
/// The character in front of a selected row.
pub const SELECTION_MARKER: char = '▸';

/// Reads the first batch of the fixture `name`. The fixtures that the UI tests use fit in one batch.
pub fn read_batch(name: &str) -> PacketBatch {
    let mut batch = PacketBatch::default();
    CaptureFileReader::open(&get_capture_path(name), 0).unwrap().fill_batch(&mut batch);
    batch
}

/// Creates the state of an input that has not delivered a packet yet, and the decode stage that feeds it.
fn create_empty_state(input_name: &str, input_kind: InputKind) -> (AnalysisState, DecodeStage) {
    let mut options = PipelineOptions::default();
    AnalysisState::configure_options(&mut options);
    AnalysisState::new(Pipeline::new(options), InputNames { names: vec![input_name.into()] }, input_kind).unwrap()
}

/// Analyzes the capture file at `path` to its end.
pub fn load_capture(path: &Path) -> AnalysisState {
    let (mut state, mut decode_stage) =
        create_empty_state(path.file_name().unwrap().to_str().unwrap(), InputKind::Files(1));
    let reader = CaptureFileReader::open(path, 0).unwrap();
    for_each_batch(reader, |batch| analyze_batch(&mut decode_stage, &mut state.analysis, batch));
    finish_analysis(&mut decode_stage, &mut state.analysis);
    state.is_finished = true;
    state
}

/// An [`App`] that is redrawn after every event. Its methods return `self`, so that steps and assertions chain.
pub struct UiDriver {
    pub state: AnalysisState,
    /// `None` if the input has already ended.
    decode_stage: Option<DecodeStage>,
    pub app: App,
    /// The most recently drawn screen.
    pub buffer: Buffer,
    /// The request that the most recent event produced.
    pub request: Option<AppRequest>,
}

impl UiDriver {
    pub fn new(state: AnalysisState, size: Size) -> Self {
        Self::with_color_mode(state, size, true)
    }

    pub fn with_color_mode(state: AnalysisState, size: Size, has_color: bool) -> Self {
        let app = App::new(&state, "", has_color).unwrap();
        let mut driver = Self { state, decode_stage: None, app, buffer: Buffer::default(), request: None };
        driver.resize(size);
        driver
    }

    /// Opens the fixture `name`, such as `amqp091/double-ack`.
    pub fn open(name: &str, size: Size) -> Self {
        Self::open_file(&get_capture_path(name), size)
    }

    pub fn open_file(path: &Path, size: Size) -> Self {
        Self::new(load_capture(path), size)
    }

    /// Opens a live capture that has no packet yet.
    pub fn open_live(size: Size) -> Self {
        let input_kind = InputKind::Live("AMQP on interface lo, any TCP port".into());
        Self::open_empty("interface lo", input_kind, size)
    }

    /// Opens an input that has no packet yet. The test then feeds it batches or captures.
    pub fn open_empty(input_name: &str, input_kind: InputKind, size: Size) -> Self {
        let (state, decode_stage) = create_empty_state(input_name, input_kind);
        Self { decode_stage: Some(decode_stage), ..Self::new(state, size) }
    }

    pub fn resize(&mut self, size: Size) -> &mut Self {
        self.buffer.resize(Rect::from((Position::ORIGIN, size)));
        self.draw();
        self
    }

    /// Completes the work that the event loop spreads over several iterations, and draws the screen.
    fn draw(&mut self) {
        while self.app.is_refreshing() {
            self.app.refresh_view_model(&self.state);
        }
        while self.app.advance_search(&self.state) {}
        self.buffer.reset();
        self.app.draw(&mut self.buffer, &self.state);
    }

    fn analyze_batch(&mut self, batch: &PacketBatch) {
        let decode_stage = self.decode_stage.as_mut().expect("the input must not have ended");
        analyze_batch(decode_stage, &mut self.state.analysis, batch);
    }

    /// Analyzes every packet of the capture `file`, and starts a refresh without completing it.
    pub fn feed_capture(&mut self, file: Vec<u8>) {
        for_each_batch(open_reader(Cursor::new(file)), |batch| self.analyze_batch(batch));
        self.app.refresh_view_model(&self.state);
    }

    /// Analyzes `batch`, and redraws the screen.
    pub fn feed_batch(&mut self, batch: &PacketBatch) -> &mut Self {
        self.analyze_batch(batch);
        self.app.refresh_view_model(&self.state);
        self.draw();
        self
    }

    fn send_event(&mut self, event: Event) -> &mut Self {
        self.request = self.app.handle_event(&event, &self.state);
        self.draw();
        self
    }

    /// Presses `key`, where `\n` is Enter, `\t` is Tab and `\x1b` is Esc.
    pub fn press_key(&mut self, key: char) -> &mut Self {
        let key_code = match key {
            '\n' => KeyCode::Enter,
            '\t' => KeyCode::Tab,
            '\x1b' => KeyCode::Esc,
            character => KeyCode::Char(character),
        };
        self.send_event(Event::Key(key_code.into()))
    }

    /// Calls [`Self::press_key`] for each character of `keys`.
    pub fn press_keys(&mut self, keys: &str) -> &mut Self {
        for key in keys.chars() {
            self.press_key(key);
        }
        self
    }

    pub fn send_mouse_event(&mut self, kind: MouseEventKind, column: u16, row: u16) -> &mut Self {
        self.send_event(Event::Mouse(MouseEvent { kind, column, row, modifiers: KeyModifiers::NONE }))
    }

    /// Clicks the first cell of the first occurrence of `text` on the screen.
    #[track_caller]
    pub fn click_text(&mut self, text: &str) -> &mut Self {
        let screen = self.get_screen();
        for (line, row) in screen.lines().zip(0..) {
            if let Some(offset) = line.find(text) {
                let column = line[..offset].width() as u16;
                return self.send_mouse_event(MouseEventKind::Down(MouseButton::Left), column, row);
            }
        }
        panic!("the screen does not contain {text:?}:\n{screen}");
    }

    /// Returns the screen as one line per row, without trailing spaces.
    pub fn get_screen(&self) -> String {
        let mut screen = String::new();
        for row in self.buffer.area.rows() {
            let mut column = 0;
            while column < row.width {
                let symbol = self.buffer[(column, row.y)].symbol();
                screen += symbol;
                // A wide character also covers the following cell.
                column += symbol.width().max(1) as u16;
            }
            screen.truncate(screen.trim_end_matches(' ').len());
            screen.push('\n');
        }
        screen
    }

    /// Presses `e`, and returns the JSON that the UI requests to save.
    pub fn save_view(&mut self) -> serde_json::Value {
        match &self.press_key('e').request {
            Some(AppRequest::SaveView(_, json)) => serde_json::from_str(json).unwrap(),
            request => panic!("expected a request to save the view, found {request:?}"),
        }
    }

    #[track_caller]
    pub fn assert_contains(&mut self, text: &str) -> &mut Self {
        let screen = self.get_screen();
        assert!(screen.contains(text), "the screen does not contain {text:?}:\n{screen}");
        self
    }

    #[track_caller]
    pub fn assert_not_contains(&mut self, text: &str) -> &mut Self {
        let screen = self.get_screen();
        assert!(!screen.contains(text), "the screen contains {text:?}:\n{screen}");
        self
    }

    /// Asserts that a selected row contains the space-separated `expected_words` in order, not necessarily adjacent.
    #[track_caller]
    pub fn assert_selected(&mut self, expected_words: &str) -> &mut Self {
        let has_expected_words = |row: &str| {
            let mut row_words = row.split([' ', '│']);
            expected_words.split(' ').all(|expected| row_words.any(|word| word == expected))
        };
        let screen = self.get_screen();
        let mut selected_rows = screen.lines().flat_map(|line| line.split(SELECTION_MARKER).skip(1));
        assert!(selected_rows.any(has_expected_words), "no selected row contains {expected_words:?}:\n{screen}");
        self
    }
}
