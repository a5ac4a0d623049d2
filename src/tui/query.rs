//! The active filter, and its incremental search through the history.
//!
//! A search advances in short steps, because each step holds the lock on the analysis and delays input handling.

use std::ops::Range;

use super::analysis_state::AnalysisState;
use super::matches::MatchSet;
use super::view_model::ViewModel;
use crate::filter::{Filter, FilterParseError, Scope};
use crate::model::WindowState;

const FRAMES_PER_STEP: u64 = 2048;
/// A message takes longer to evaluate than a frame, since it has several steps.
const MESSAGES_PER_STEP: u64 = FRAMES_PER_STEP / 4;

/// A filter on frames or on messages, with the matches that have been found so far.
pub struct RowSearch {
    filter: Filter,
    pub matches: MatchSet,
}

impl RowSearch {
    fn new(filter: Filter) -> Self {
        Self { filter, matches: MatchSet::default() }
    }

    /// Returns the next `max_count` or fewer unevaluated numbers in `retained`, which the caller must evaluate.
    fn take_unevaluated(&mut self, retained: &Range<u64>, max_count: u64) -> Range<u64> {
        self.matches.remove_before(retained.start);
        let start = self.matches.evaluated_end;
        self.matches.evaluated_end = retained.end.clamp(start, start + max_count);
        start..self.matches.evaluated_end
    }
}

/// The filter that the user entered, parsed for each kind of row.
///
/// `findings`, `frames` or `messages` is `None` if the filter is empty or uses a field that such rows lack. All of
/// those rows are then shown.
#[derive(Default)]
pub struct FilterQuery {
    pub text: String,
    pub findings: Option<Filter>,
    pub frames: Option<RowSearch>,
    pub messages: Option<RowSearch>,
    /// The messages that were in progress when they were evaluated, and that must be evaluated again now.
    stale_message_ids: Vec<u64>,
    /// The messages that were in progress when they were evaluated, and that become stale with the next packets.
    in_progress_message_ids: Vec<u64>,
}

impl FilterQuery {
    pub fn parse(text: &str) -> Result<Self, FilterParseError> {
        let unscoped_filter = Filter::parse_interactive(text, Scope::Everything)?;
        if unscoped_filter.is_empty() {
            return Ok(Self::default());
        }
        let mut filters =
            [Scope::Findings, Scope::Frames, Scope::Messages].map(|scope| Filter::parse_interactive(text, scope).ok());
        // A filter that mixes the fields of several scopes applies to all rows, each of which lacks some fields.
        if filters.iter().all(Option::is_none) {
            filters.fill(Some(unscoped_filter));
        }
        let [findings, frames, messages] = filters;
        Ok(Self {
            text: text.trim().into(),
            findings,
            frames: frames.map(RowSearch::new),
            messages: messages.map(RowSearch::new),
            ..Self::default()
        })
    }

    /// Makes the lists of frames and messages omit the rows before the window of `--since`, if `state` has one.
    pub fn with_window(mut self, state: &AnalysisState) -> Self {
        if !matches!(state.analysis.get_model().window, WindowState::Unbounded) {
            for search in [&mut self.frames, &mut self.messages] {
                search.get_or_insert_with(|| RowSearch::new(Filter::default()));
            }
        }
        self
    }

    /// Returns whether the filter is a search for one word.
    pub fn is_search(&self) -> bool {
        self.messages.as_ref().is_some_and(|search| search.filter.is_search())
    }

    /// Marks the messages in progress as stale after new packets, unless earlier stale messages are still pending.
    pub fn schedule_reevaluation(&mut self) {
        if self.stale_message_ids.is_empty() {
            std::mem::swap(&mut self.stale_message_ids, &mut self.in_progress_message_ids);
        }
    }

    /// Runs one step of the frame search. Returns `false` if the search was already complete.
    pub fn search_frames(&mut self, state: &AnalysisState, view_model: &ViewModel) -> bool {
        let Some(search) = &mut self.frames else { return false };
        let model = state.analysis.get_model();
        let history = state.get_history();
        let numbers = search.take_unevaluated(&view_model.frame_range, FRAMES_PER_STEP);
        for number in numbers.clone().filter(|&number| history.is_frame_match(model, number, &search.filter)) {
            search.matches.set_match(number, true);
        }
        !numbers.is_empty()
    }

    /// Runs one step of the message search, on new messages first and then on stale ones. Returns `false` if the search
    /// was already complete.
    pub fn search_messages(&mut self, state: &AnalysisState, view_model: &ViewModel) -> bool {
        let Some(search) = &mut self.messages else { return false };
        let model = state.analysis.get_model();
        let history = state.get_history();
        let retained_ids = &view_model.message_range;
        let mut message_ids: Vec<_> = search.take_unevaluated(retained_ids, MESSAGES_PER_STEP).collect();
        let remaining_count = MESSAGES_PER_STEP as usize - message_ids.len();
        let drain_start = self.stale_message_ids.len().saturating_sub(remaining_count);
        message_ids.extend(self.stale_message_ids.drain(drain_start..).filter(|id| retained_ids.contains(id)));
        for &message_id in &message_ids {
            search.matches.set_match(message_id, history.is_message_match(model, message_id, &search.filter));
            if history.messages.is_in_progress(message_id) {
                self.in_progress_message_ids.push(message_id);
            }
        }
        !message_ids.is_empty() || !self.stale_message_ids.is_empty()
    }
}
