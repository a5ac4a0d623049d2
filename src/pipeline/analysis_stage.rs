//! The second pipeline stage, which turns decoded batches into model state and findings.

use std::any::Any;

use super::decode_stage::{DecodedBatch, InputProgress};
use super::event_dispatcher::EventDispatcher;
use super::external_source::ExternalSource;
use super::observer::Observer;
use super::options::PipelineOptions;
use super::packet_stats::PacketStats;
use crate::model::{Connection, Model, ModelOptions, WindowState};
use crate::rules::{Coverage, FindingStore, IncidentTracker, RuleEngine};

/// Owns the model, the rules and the observers. It can be queried between any two batches.
pub struct AnalysisStage {
    /// The totals over all batches that have been applied.
    packet_stats: PacketStats,
    progress: InputProgress,
    model: Model,
    dispatcher: EventDispatcher,
    external_sources: Vec<Box<dyn ExternalSource>>,
    /// See [`PipelineOptions::only_new_connections`].
    only_new_connections: bool,
}

impl AnalysisStage {
    pub(super) fn new(options: PipelineOptions) -> Self {
        let max_requeue_interval = options.rules.thresholds.requeue_pause.0;
        Self {
            packet_stats: PacketStats::default(),
            progress: InputProgress::default(),
            external_sources: Vec::new(),
            only_new_connections: options.only_new_connections,
            model: Model::new(ModelOptions { max_requeue_interval, ..options.model }),
            dispatcher: EventDispatcher { rules: RuleEngine::new(options.rules), observers: Vec::new() },
        }
    }

    pub(super) fn add_observer(&mut self, observer: Box<dyn Observer>) {
        if observer.needs_traces() {
            self.model.traces.enable_complete_traces();
        }
        self.dispatcher.observers.push(observer);
    }

    /// Adds `source`, whose input is applied before the next batch whenever it has any.
    pub fn add_external_source(&mut self, source: Box<dyn ExternalSource>) {
        self.external_sources.push(source);
    }

    /// Returns the problem of the first external source that has one.
    pub fn get_external_warning(&self) -> Option<&str> {
        self.external_sources.iter().find_map(|source| source.get_warning())
    }

    /// Withholds all results until the source announces the start of the window of `--since`.
    pub fn await_window(&mut self) {
        self.model.window = WindowState::Pending;
        self.dispatcher.rules.findings.is_withholding = true;
    }

    /// Applies `batch` to the model. Every batch of the matching decode stage must be applied exactly once, in order.
    pub fn apply_batch(&mut self, batch: &DecodedBatch) {
        for source in &mut self.external_sources {
            if let Some(input) = source.poll_input(&self.model) {
                self.model.apply_external_input(input, &mut self.dispatcher);
            }
        }
        self.packet_stats.merge_from(&batch.packet_stats);
        self.progress = batch.progress;
        self.model.apply_batch(&batch.model_input, &mut self.dispatcher);
        if let Some(start) = batch.window_start {
            self.model.start_window(start);
            self.dispatcher.rules.findings.start_window(&self.model);
        }
        if batch.progress.is_finished {
            self.model.restrict_statistics_to_window();
        }
    }

    pub fn get_model(&self) -> &Model {
        &self.model
    }

    pub fn get_findings(&self) -> &FindingStore {
        &self.dispatcher.rules.findings
    }

    /// Returns the IDs of the findings that were raised, updated or withdrawn since the previous call.
    pub fn take_changed_findings(&mut self) -> impl Iterator<Item = u32> + use<> {
        self.dispatcher.rules.findings.take_changed_ids().into_iter()
    }

    pub fn get_incidents(&self) -> &IncidentTracker {
        self.dispatcher.rules.get_incidents()
    }

    pub fn get_coverage(&self) -> &Coverage {
        self.dispatcher.rules.get_coverage()
    }

    /// Lists the connections that began during a wrapped command, and had not ended when its capture did.
    pub fn list_connections_open_at_exit(&self) -> Vec<&Connection> {
        if !self.only_new_connections || !self.progress.is_finished {
            return Vec::new();
        }
        let is_open = |connection: &&Connection| connection.ended.is_none() && connection.proxy_leg_of.is_none();
        self.model.connections.values().filter(is_open).collect()
    }

    pub fn get_packet_stats(&self) -> &PacketStats {
        &self.packet_stats
    }

    /// Returns the input position as of the most recently applied batch.
    pub fn get_progress(&self) -> InputProgress {
        self.progress
    }

    /// Returns the first observer of type `T`.
    pub fn get_observer<T: Observer>(&self) -> Option<&T> {
        self.dispatcher.observers.iter().find_map(|observer| (&**observer as &dyn Any).downcast_ref())
    }

    /// Returns the first observer of type `T`.
    pub fn get_observer_mut<T: Observer>(&mut self) -> Option<&mut T> {
        self.dispatcher.observers.iter_mut().find_map(|observer| (&mut **observer as &mut dyn Any).downcast_mut())
    }
}
