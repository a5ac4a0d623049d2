//! The state of the UI and its response to input events. It needs no terminal and reads no clock.

use crossterm::event::{Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Position, Rect};
use serde_json::json;

use super::analysis_state::AnalysisState;
use super::connection_list::ConnectionList;
use super::context::{ScreenContext, Selection};
use super::keys::Action;
use super::page::Page;
use super::prompt::FilterPrompt;
use super::query::FilterQuery;
use super::screens::Screens;
use super::theme::{self, DIM, SUCCESS, WARNING};
use super::view_model::ViewModel;
use super::widgets::Cursor;
use super::widgets::paint::{self, build_line};
use super::{chrome, help};
use crate::filter::FilterParseError;
use crate::render::json::to_pretty_json;
use crate::report::SCHEMA_VERSION;

const MIN_TERMINAL_WIDTH: u16 = 44;
const MIN_TERMINAL_HEIGHT: u16 = 12;
/// The number of jumps that Esc can undo.
const MAX_BACK_STACK_DEPTH: usize = 64;
/// The number of a screen's key hints that take precedence over the global ones when the hints do not all fit.
const PRIMARY_HINT_COUNT: usize = 2;

/// An operation with side effects, which the caller of [`App::handle_event`] must perform.
#[derive(Debug, PartialEq, Eq)]
pub enum AppRequest {
    Quit,
    /// Saves a view, given as the name of its screen and its JSON text.
    SaveView(String, String),
    SavePackets,
}

/// The state that Esc restores after a jump.
struct BackStackEntry {
    screens: Screens,
    /// The filter, if the jump cleared it because it hid the target.
    suspended_query: Option<FilterQuery>,
}

/// The complete state of the UI, apart from the analysis that it shows.
pub struct App {
    screens: Screens,
    back_stack: Vec<BackStackEntry>,
    view_model: ViewModel,
    query: FilterQuery,
    /// The filter prompt, while it is open.
    prompt: Option<FilterPrompt>,
    /// The scroll position of the help popup, while it is open.
    help_cursor: Option<Cursor>,
    /// A success message or a warning, which replaces the status line until the next action.
    status_message: Option<Result<String, String>>,
    is_paused: bool,
    has_color: bool,
    /// The width of the tab bar when it was last drawn, for mapping clicks to tabs.
    tab_bar_width: u16,
}

fn build_view_model(state: &AnalysisState, query: &FilterQuery, connections: ConnectionList) -> ViewModel {
    ViewModel::new(state, query.findings.clone().unwrap_or_default(), connections)
}

impl App {
    /// Creates the UI with `filter_text` as its initial filter, on the overview screen unless that is a search.
    pub fn new(state: &AnalysisState, filter_text: &str, has_color: bool) -> Result<Self, FilterParseError> {
        let query = FilterQuery::parse(filter_text)?.with_window(state);
        let mut screens = Screens::default();
        if query.is_search() {
            screens.page = Page::Messages;
        }
        Ok(Self {
            screens,
            back_stack: Vec::new(),
            view_model: build_view_model(state, &query, ConnectionList::default()),
            query,
            prompt: None,
            help_cursor: None,
            status_message: None,
            is_paused: false,
            has_color,
            tab_bar_width: 0,
        })
    }

    pub(super) fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub(super) fn is_filtered(&self) -> bool {
        !self.query.text.is_empty()
    }

    /// Returns whether [`Self::refresh_view_model`] must be called again to complete a refresh.
    pub fn is_refreshing(&self) -> bool {
        !self.is_paused && self.view_model.connections.is_refreshing()
    }

    /// Starts or continues a refresh of the view model from `state`, unless the view is paused.
    pub fn refresh_view_model(&mut self, state: &AnalysisState) {
        if self.is_refreshing() {
            self.view_model.connections.refresh_next_rows(state);
        } else if !self.is_paused {
            self.rebuild_view_model(state);
        }
    }

    fn rebuild_view_model(&mut self, state: &AnalysisState) {
        let previous_packet_count = self.view_model.capture.packets;
        let connections = std::mem::take(&mut self.view_model.connections);
        self.view_model = build_view_model(state, &self.query, connections);
        if self.view_model.capture.packets != previous_packet_count {
            self.query.schedule_reevaluation();
        }
    }

    /// Collects the lazily built topology now if the view is paused, so that it does not show later changes.
    fn freeze_if_paused(&self, state: &AnalysisState) {
        if self.is_paused {
            self.view_model.get_topology(state.analysis.get_model());
        }
    }

    /// Runs one step of the filter's search for the current screen. Returns `false` if there was nothing to evaluate.
    pub fn advance_search(&mut self, state: &AnalysisState) -> bool {
        match self.screens.page {
            Page::Frames => self.query.search_frames(state, &self.view_model),
            Page::Messages => self.query.search_messages(state, &self.view_model),
            _ => false,
        }
    }

    /// Shows `message` until the next action: as a success if it is `Ok`, and as a warning if it is `Err`.
    pub fn set_status_message(&mut self, message: Result<String, String>) {
        self.status_message = Some(message);
    }

    fn show_warning(&mut self, message: impl Into<String>) {
        self.set_status_message(Err(message.into()));
    }

    /// Applies an input event. Returns the request, if any, that the caller must perform.
    pub fn handle_event(&mut self, event: &Event, state: &AnalysisState) -> Option<AppRequest> {
        let action = match *event {
            Event::Key(KeyEvent { kind: KeyEventKind::Release, .. }) => return None,
            Event::Key(KeyEvent { code: KeyCode::Char('c'), modifiers: KeyModifiers::CONTROL, .. }) => Action::Quit,
            Event::Key(key) if self.prompt.is_some() => {
                self.handle_prompt_key(key, state);
                return None;
            }
            Event::Key(key) => Action::from_key(key)?,
            Event::Mouse(mouse) if self.prompt.is_none() => Action::from_mouse(mouse)?,
            _ => return None,
        };
        self.status_message = None;
        if let Some(help_cursor) = &mut self.help_cursor
            && action != Action::Quit
        {
            // Any action but scrolling closes the help popup.
            if !matches!(help_cursor.handle_action(action), Action::Up | Action::Down | Action::Scroll(..)) {
                self.help_cursor = None;
            }
            return None;
        }
        self.handle_action(action, state)
    }

    fn handle_action(&mut self, action: Action, state: &AnalysisState) -> Option<AppRequest> {
        let context = &ScreenContext { state, view_model: &self.view_model, query: &self.query };
        match action {
            Action::Quit => return Some(AppRequest::Quit),
            Action::Help => self.help_cursor = Some(Cursor::default()),
            Action::Filter => self.prompt = Some(FilterPrompt::new(&self.query.text)),
            Action::Pause if state.is_finished && !self.is_paused => {
                self.show_warning("the input has ended, so nothing moves");
            }
            Action::Pause => {
                self.is_paused = !self.is_paused;
                self.refresh_view_model(state);
                self.freeze_if_paused(state);
            }
            Action::SaveView => {
                let screen_name = self.screens.page.get_name().to_lowercase();
                let mut view = self.screens.get_current_screen().to_json(context);
                view["schema_version"] = json!(SCHEMA_VERSION);
                view["view"] = json!(screen_name);
                view["filter"] = json!(self.query.text);
                return Some(AppRequest::SaveView(screen_name, to_pretty_json(&view)));
            }
            Action::SavePackets if state.input_kind.is_files() => {
                self.show_warning("these packets are in a file already; `amqpscope extract` cuts it down");
            }
            Action::SavePackets => return Some(AppRequest::SavePackets),
            Action::SwitchPage(page) => self.screens.page = page,
            Action::Click(Position { x: column, y: 0 }) => {
                if let Some(tab) = chrome::iter_tabs(self.tab_bar_width).find(|tab| tab.columns.contains(&column)) {
                    self.screens.page = tab.page;
                }
            }
            Action::Back => self.go_back(state),
            Action::RevealSelection(page) => self.jump_to_page(page, state),
            _ => {
                if let Some(page) = self.screens.get_current_screen().handle_action(action, context) {
                    self.jump_to_page(page, state);
                }
            }
        }
        None
    }

    fn handle_prompt_key(&mut self, key: KeyEvent, state: &AnalysisState) {
        let Some(prompt) = &mut self.prompt else { return };
        match key.code {
            KeyCode::Esc => self.prompt = None,
            KeyCode::Enter => {
                if let Ok(query) = FilterQuery::parse(prompt.get_text()) {
                    self.prompt = None;
                    if query.is_search() && self.screens.page != Page::Frames {
                        self.screens.page = Page::Messages;
                    }
                    self.replace_query(query.with_window(state), state);
                }
            }
            _ => prompt.handle_key(key),
        }
    }

    /// Makes `query` the active filter, and returns the previous one.
    fn replace_query(&mut self, query: FilterQuery, state: &AnalysisState) -> FilterQuery {
        let previous_query = std::mem::replace(&mut self.query, query);
        if previous_query.findings.is_some() || self.query.findings.is_some() {
            self.rebuild_view_model(state);
            // The refresh is completed now, because a jump looks up its connection immediately.
            while self.view_model.connections.is_refreshing() {
                self.view_model.connections.refresh_next_rows(state);
            }
            self.freeze_if_paused(state);
        }
        previous_query
    }

    /// Undoes the latest jump. Without one, clears the filter, and without a filter, shows the overview.
    fn go_back(&mut self, state: &AnalysisState) {
        if let Some(entry) = self.back_stack.pop() {
            self.screens = entry.screens;
            if let Some(query) = entry.suspended_query {
                self.replace_query(query, state);
            }
        } else if self.is_filtered() {
            self.replace_query(FilterQuery::default().with_window(state), state);
        } else {
            self.screens.page = Page::Overview;
        }
    }

    /// Shows the current selection on `page`. If `page` cannot show it, stays on the current screen with a warning.
    fn jump_to_page(&mut self, page: Page, state: &AnalysisState) {
        let context = &ScreenContext { state, view_model: &self.view_model, query: &self.query };
        let selection = self.screens.get_current_screen().get_selection(context);
        let suspends_filter = is_filtered_out(&selection, page, context);
        let suspended_query = suspends_filter.then(|| self.replace_query(FilterQuery::default(), state));
        if self.back_stack.len() == MAX_BACK_STACK_DEPTH {
            self.back_stack.remove(0);
        }
        self.back_stack.push(BackStackEntry { screens: self.screens.clone(), suspended_query });

        self.screens.page = page;
        let context = &ScreenContext { state, view_model: &self.view_model, query: &self.query };
        if let Err(reason) = self.screens.get_current_screen().seek_selection(&selection, context) {
            self.show_warning(reason);
            self.go_back(state);
        } else if let Some(packet) = selection.unmatched_packet.filter(|_| page == Page::Frames) {
            self.show_warning(format!("packet {packet} completes no frame; this is the last before it"));
        } else if suspends_filter {
            self.show_warning("the filter is off until Esc takes you back");
        }
    }

    /// Draws the UI into `buffer`. Returns the position of the terminal's cursor, or `None` if it is hidden.
    pub fn draw(&mut self, buffer: &mut Buffer, state: &AnalysisState) -> Option<Position> {
        let cursor_position = if buffer.area.width < MIN_TERMINAL_WIDTH || buffer.area.height < MIN_TERMINAL_HEIGHT {
            let advice = format!("It needs {MIN_TERMINAL_WIDTH} by {MIN_TERMINAL_HEIGHT}. q quits.");
            paint::draw_notice(buffer, buffer.area, build_line("Too small", DIM), &advice);
            None
        } else {
            self.draw_page(buffer, state)
        };
        if !self.has_color {
            theme::remove_color(buffer);
        }
        cursor_position
    }

    /// Returns whether the capture has nothing to show yet.
    fn is_waiting_for_amqp(&self) -> bool {
        self.view_model.capture.connections == 0 && self.view_model.findings.is_empty()
    }

    fn draw_page(&mut self, buffer: &mut Buffer, state: &AnalysisState) -> Option<Position> {
        let context = &ScreenContext { state, view_model: &self.view_model, query: &self.query };
        let [tab_bar_area, screen_area, footer_area] =
            Layout::vertical([Constraint::Length(1), Constraint::Fill(1), Constraint::Length(2)]).areas(buffer.area);
        self.tab_bar_width = tab_bar_area.width;
        chrome::draw_tabs(buffer, tab_bar_area, self.screens.page, context);
        if self.is_waiting_for_amqp() {
            chrome::draw_waiting_screen(buffer, screen_area, context);
        } else {
            self.screens.get_current_screen().draw(buffer, screen_area, context);
        }
        if let Some(help_cursor) = &mut self.help_cursor {
            help::draw_help(buffer, screen_area, help_cursor);
        }
        if let Some(prompt) = &self.prompt {
            return Some(prompt.draw(buffer, footer_area));
        }
        self.draw_footer(buffer, footer_area, state);
        None
    }

    /// Draws the status line and the key hints on the two rows of `area`.
    fn draw_footer(&mut self, buffer: &mut Buffer, area: Rect, state: &AnalysisState) {
        let context = &ScreenContext { state, view_model: &self.view_model, query: &self.query };
        match &self.status_message {
            Some(Ok(message)) => paint::draw_line(buffer, area, &build_line(format!(" ✓ {message}"), SUCCESS)),
            Some(Err(message)) => paint::draw_line(buffer, area, &build_line(format!(" ▲ {message}"), WARNING)),
            None => chrome::draw_status(buffer, area, self.screens.page, self.is_paused, context),
        }

        let mut hints = if self.is_waiting_for_amqp() {
            Vec::new()
        } else {
            self.screens.get_current_screen().get_key_hints(context)
        };
        let secondary_hints = hints.split_off(hints.len().min(PRIMARY_HINT_COUNT));
        if !self.back_stack.is_empty() {
            hints.push(("Esc", "back"));
        }
        if self.is_paused {
            hints.push(("p", "resume"));
        }
        hints.push(("/", "filter"));
        hints.extend(secondary_hints);
        if !state.is_finished && !self.is_paused {
            hints.push(("p", "pause"));
        }
        if !state.input_kind.is_files() {
            hints.push(("w", "save packets"));
        }
        hints.push(("e", "save view"));
        chrome::draw_hints(buffer, paint::get_row(area, 1), &hints);
    }
}

/// Returns whether the active filter hides `selection` on `page`.
fn is_filtered_out(selection: &Selection, page: Page, context: &ScreenContext<'_>) -> bool {
    let query = context.query;
    match page {
        Page::Frames => {
            query.frames.is_some()
                && selection.frame_number.is_some_and(|number| !context.get_frame_rows().contains(number))
        }
        Page::Messages => {
            query.messages.is_some() && selection.message_id.is_some_and(|id| !context.get_message_rows().contains(id))
        }
        Page::Finding => false,
        _ => {
            query.findings.is_some()
                && selection.connection_id.is_some_and(|id| context.view_model.connections.get(id).is_none())
        }
    }
}
