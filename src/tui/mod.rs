//! The terminal UI. The analysis thread updates an [`AnalysisState`], and the UI thread draws an [`App`] from it.

mod analysis_state;
mod app;
mod chrome;
mod connection_list;
mod consumer_rates;
mod context;
mod help;
mod idle_periods;
mod keys;
mod matches;
mod page;
mod prompt;
mod query;
mod refresh_throttle;
mod screens;
mod terminal;
mod theme;
mod view_model;
mod widgets;

pub use analysis_state::{AnalysisState, InputKind};
pub use app::{App, AppRequest};
pub use terminal::{UiHost, has_panicked, run_ui};
