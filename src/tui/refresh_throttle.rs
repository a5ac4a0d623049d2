//! Limits how often the view model is rebuilt, so that refreshes take only a small share of the CPU time.

use std::time::{Duration, Instant};

use parking_lot::FairMutex;

use super::analysis_state::AnalysisState;
use super::app::App;

/// Two lower bounds on the time between refreshes.
struct RefreshRate {
    min_interval: Duration,
    /// The interval is at least this multiple of the time that the previous refresh took.
    cost_multiplier: u32,
}

/// The rate while packets arrive.
const BUSY_RATE: RefreshRate = RefreshRate { min_interval: Duration::from_millis(200), cost_multiplier: 10 };
/// The rate while only the clock of a live input advances.
const IDLE_RATE: RefreshRate = RefreshRate { min_interval: Duration::from_millis(500), cost_multiplier: 250 };

/// The position of the analysis in its input.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct InputPosition {
    packet_count: u64,
    is_finished: bool,
}

/// Schedules the refreshes of an [`App`]. One refresh takes several steps if there are many connections.
pub struct RefreshThrottle {
    last_step_end: Instant,
    /// The total time that the steps of the latest refresh took.
    refresh_cost: Duration,
    /// The position at the start of the latest refresh.
    position: InputPosition,
}

impl RefreshThrottle {
    pub fn new() -> Self {
        Self { last_step_end: Instant::now(), refresh_cost: Duration::ZERO, position: InputPosition::default() }
    }

    fn is_due(&self, rate: &RefreshRate) -> bool {
        self.last_step_end.elapsed() >= rate.min_interval.max(self.refresh_cost * rate.cost_multiplier)
    }

    /// Continues the refresh in progress, or starts one if it is due. Returns whether the screen must be redrawn, which
    /// is the case after the first and after the last step of a refresh.
    pub fn refresh_if_due(&mut self, app: &mut App, state: &FairMutex<AnalysisState>) -> bool {
        if app.is_refreshing() {
            self.run_step(app, &state.lock());
            return !app.is_refreshing();
        }
        // The first packets are shown without delay.
        let is_throttled = self.position.packet_count > 0 && !self.is_due(&BUSY_RATE);
        if self.position.is_finished || app.is_paused() || is_throttled {
            return false;
        }
        let state = state.lock();
        let packet_count = state.analysis.get_packet_stats().packet_count;
        let position = InputPosition { packet_count, is_finished: state.is_finished };
        let has_clock_advanced = state.get_clock().is_some() && self.is_due(&IDLE_RATE);
        if position == self.position && !has_clock_advanced {
            return false;
        }
        self.position = position;
        self.refresh_cost = Duration::ZERO;
        self.run_step(app, &state);
        true
    }

    fn run_step(&mut self, app: &mut App, state: &AnalysisState) {
        let step_start = Instant::now();
        app.refresh_view_model(state);
        self.last_step_end = Instant::now();
        self.refresh_cost += self.last_step_end - step_start;
    }
}
