//! Builds a snapshot incrementally from model events.
//!
//! The final state of the model is not sufficient, because the model evicts old connections, consumers and queues.

mod connections;
mod consumers;
mod context;
mod publishes;
mod record_table;
mod topology;

use std::collections::{BTreeMap, BTreeSet};

use consumers::ConsumerRecorder;
use context::EventContext;
use publishes::{PublishRecorder, get_confirm_mode};

use super::format::{FORMAT_VERSION, FindingRecord, Snapshot};
use super::names::{MAX_DISTINCT_NAMES, NameNormalizer, NamePattern};
use crate::base::text::HumanCount;
use crate::filter::Filter;
use crate::model::{EventKind, Model, ModelEvent};
use crate::pipeline::Observer;
use crate::rules::{Confidence, Finding};

/// The run has more than [`MAX_DISTINCT_NAMES`] distinct names or routes.
#[derive(Debug, thiserror::Error)]
#[error(
    "the run has over {} distinct names or routes, which indicates generated names. \
     Add a `[[snapshot.names]]` pattern for them to amqpscope.toml",
    HumanCount(MAX_DISTINCT_NAMES as u64)
)]
pub struct TooManyNamesError;

/// A snapshot, and the data of its run that a diff shows but a snapshot file does not store.
pub struct SnapshotOutput {
    /// The snapshot, which includes counts if it was built from packets.
    pub snapshot: Snapshot,
    /// The message that each finding of the snapshot had in this run.
    pub finding_messages: BTreeMap<FindingRecord, String>,
}

/// An [`Observer`] that accumulates a snapshot. The model must be configured to retain message properties.
pub struct SnapshotBuilder {
    /// The topology and the connection-level data. Publishes, consumers and findings are added at the end.
    snapshot: Snapshot,
    normalizer: NameNormalizer,
    filter: Filter,
    publishes: PublishRecorder,
    consumers: ConsumerRecorder,
}

impl SnapshotBuilder {
    /// Creates a builder that applies the user's name `patterns` and records only what matches `filter`.
    pub fn new(patterns: Vec<NamePattern>, filter: Filter) -> Self {
        Self {
            snapshot: Snapshot::default(),
            normalizer: NameNormalizer::new(patterns),
            filter,
            publishes: PublishRecorder::default(),
            consumers: ConsumerRecorder::default(),
        }
    }

    /// Returns the snapshot. Call this once, after the analysis has finished.
    ///
    /// `findings` must be the findings that match the filter, most severe first.
    pub fn build_snapshot(&mut self, findings: Vec<Finding>) -> Result<SnapshotOutput, TooManyNamesError> {
        if self.is_over_limit() {
            return Err(TooManyNamesError);
        }
        let mut snapshot = Snapshot { amqpscope_snapshot: FORMAT_VERSION, ..std::mem::take(&mut self.snapshot) };
        std::mem::take(&mut self.publishes).add_to_snapshot(&mut snapshot);
        std::mem::take(&mut self.consumers).add_to_snapshot(&mut snapshot);
        let finding_messages = self.collect_finding_messages(findings);
        snapshot.findings = finding_messages.keys().cloned().collect();
        Ok(SnapshotOutput { snapshot, finding_messages })
    }

    /// Keeps the first deterministic, unsuspected finding of each rule and client. The queue is not part of the key,
    /// because the queue that a finding names can differ between runs.
    fn collect_finding_messages(&mut self, findings: Vec<Finding>) -> BTreeMap<FindingRecord, String> {
        let mut messages = BTreeMap::new();
        let mut recorded_keys = BTreeSet::new();
        for Finding { rule, severity, confidence, subject, message, .. } in findings {
            if rule.is_nondeterministic || confidence == Confidence::Suspected {
                continue;
            }
            let client = self.normalizer.normalize_client_name(subject.name.as_ref(), subject.client_key.as_ref());
            if recorded_keys.insert((client.clone(), rule.id)) {
                messages.insert(FindingRecord { client, rule: rule.id.into(), severity }, message);
            }
        }
        messages
    }

    fn is_over_limit(&self) -> bool {
        self.normalizer.is_over_limit()
            || self.publishes.count_records() + self.consumers.count_records() > MAX_DISTINCT_NAMES
    }
}

impl Observer for SnapshotBuilder {
    fn on_event(&mut self, model: &Model, event: &ModelEvent<'_>) {
        // Past the limit the snapshot fails, so recording stops in order to bound memory.
        if self.is_over_limit() {
            return;
        }
        let Some(connection) = model.connections.get(event.connection_id) else { return };
        let context = &mut EventContext { model, connection, filter: &self.filter, normalizer: &mut self.normalizer };
        // Declarations and subscriptions from before the window of `--since` still apply in it.
        let is_setup =
            matches!(event.kind, EventKind::Subscribed(_) | EventKind::Declared(_) | EventKind::Bound { .. });
        let window = &model.window;
        if !is_setup && (window.is_before(event.packet_ref.time) || window.has_ended_before(connection.ended)) {
            return;
        }
        match event.kind {
            EventKind::Published { message, confirm_number, .. } => {
                let channel_mode = model.channels[event.channel_id].mode;
                let confirm_mode = get_confirm_mode(connection, channel_mode, confirm_number.is_some());
                self.publishes.record_publish(context, message, confirm_mode);
            }
            EventKind::Subscribed(consumer_id) | EventKind::GetEmpty(consumer_id) => {
                self.consumers.record_consumer(context, consumer_id);
            }
            EventKind::Delivered { message, delivery, needs_ack, .. } => {
                self.consumers.record_delivery(context, delivery.consumer, message, needs_ack);
            }
            EventKind::Settled { delivery, settlement } => {
                self.consumers.record_settlement(context, delivery.consumer, settlement.outcome);
            }
            EventKind::Declared(destination) => topology::record_declaration(&mut self.snapshot, context, destination),
            EventKind::Bound { source, binding_key, destination, arguments } => {
                topology::record_binding(&mut self.snapshot, context, source, destination, binding_key, arguments);
            }
            EventKind::ChannelClosing(close) => connections::record_channel_close(&mut self.snapshot, context, close),
            EventKind::ConnectionFinalized => connections::record_connection(&mut self.snapshot, context),
            _ => {}
        }
    }
}
