//! The top-level report object and its capture summary.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::connections::{AggregatedClientEntry, ConnectionEntry, collect_aggregated_clients};
use super::exchanges::{ExchangeEntry, collect_exchanges};
use super::finding::FindingEntry;
use super::incidents::{IncidentEntry, collect_incidents};
use super::input_names::InputNames;
use super::publishers::{PublisherEntry, collect_publishers};
use super::queues::{QueueEntry, collect_queues};
use super::units::to_seconds;
use crate::base::{Name, Timestamp};
use crate::filter::{Filter, ReportRecord};
use crate::model::{Connection, FactSource, Model, WindowState};
use crate::pipeline::AnalysisStage;
use crate::rules::Coverage;
use crate::wire::FrameType;

/// The version of every JSON output except snapshots. Adding a key does not change it.
pub const SCHEMA_VERSION: u32 = 1;

/// The output of `report --json`. Durations are in seconds and sizes are in bytes. A value that the capture does not
/// contain is null.
#[derive(Serialize, schemars::JsonSchema)]
pub struct Report {
    pub schema_version: u32,
    pub capture: CaptureEntry,
    /// The number of frames of each type. The filter does not apply to these counts.
    pub frames: BTreeMap<&'static str, u64>,
    /// The number of frames of each method. The filter does not apply to these counts.
    pub methods: BTreeMap<&'static str, u64>,
    /// The findings, most severe first.
    pub findings: Vec<FindingEntry>,
    /// The events at a broker that are the common cause of findings, in order of their start.
    pub incidents: Vec<IncidentEntry>,
    pub connections: Vec<ConnectionEntry>,
    /// The per-client totals of closed connections that were evicted and are not listed individually.
    #[serde(rename = "folded")]
    pub aggregated_clients: Vec<AggregatedClientEntry>,
    pub queues: Vec<QueueEntry>,
    /// The number of deleted queues that were evicted and are not listed.
    #[serde(rename = "folded_queues")]
    pub evicted_queue_count: u64,
    pub exchanges: Vec<ExchangeEntry>,
    pub publishers: Vec<PublisherEntry>,
}

impl Report {
    /// Builds the report of the current state of `analysis`, listing only the records that match `filter`.
    pub fn new(analysis: &AnalysisStage, input_names: &InputNames, filter: &Filter) -> Self {
        let model = analysis.get_model();
        let (findings, incidents) = collect_findings(analysis, input_names, filter);
        let selection = ConnectionSelection::new(filter, &findings);
        let mut connections: Vec<_> =
            model.connections.values().filter(|connection| selection.contains(model, connection)).collect();
        connections.sort_unstable_by_key(|connection| connection.sequential_id);
        let frame_counts =
            FrameType::ALL.iter().map(|&frame_type| (frame_type.get_name(), model.frame_counts.get_count(frame_type)));
        Self {
            schema_version: SCHEMA_VERSION,
            capture: CaptureEntry::new(analysis, input_names),
            frames: frame_counts.collect(),
            methods: model.frame_counts.get_method_counts(),
            findings,
            incidents,
            connections: connections.iter().map(|connection| ConnectionEntry::new(model, connection)).collect(),
            aggregated_clients: collect_aggregated_clients(model),
            queues: collect_queues(model, filter),
            evicted_queue_count: model.topology.evicted_queue_count,
            exchanges: collect_exchanges(model, filter),
            publishers: collect_publishers(model, filter),
        }
    }
}

/// The size, time range and completeness of the input.
#[derive(Serialize, schemars::JsonSchema)]
pub struct CaptureEntry {
    pub sources: Vec<String>,
    pub packets: u64,
    pub bytes: u64,
    pub first_time: Option<Timestamp>,
    pub last_time: Option<Timestamp>,
    /// The start of the window of `--since`. With it, `duration` and the numbers of packets, bytes, connections, messages
    /// and frames cover only the window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    pub duration: f64,
    pub connections: u64,
    pub messages: u64,
    /// True if no byte that is or may be AMQP was lost, left encrypted, not decoded, or skipped because of a limit.
    pub complete: bool,
    #[serde(flatten)]
    pub coverage: Coverage,
    /// The number of connections that began during a wrapped command and were still open after it had exited.
    pub open_at_exit: u64,
    /// The state that `--broker` has supplied, or null if there is none.
    pub broker_state: Option<BrokerStateEntry>,
    /// A description of the captured traffic. It is set only if the capture contains no AMQP connection.
    pub other_traffic: Option<String>,
}

impl CaptureEntry {
    pub fn new(analysis: &AnalysisStage, input_names: &InputNames) -> Self {
        let model = analysis.get_model();
        let packet_stats = analysis.get_packet_stats();
        let duration =
            match (model.window.get_start_time().or(packet_stats.first_timestamp), packet_stats.last_timestamp) {
                (Some(first), Some(last)) => to_seconds(last.duration_since(first)),
                _ => 0.0,
            };
        let (start, earlier_message_count, earlier_connection_count) = match model.window {
            WindowState::Started { start, earlier_message_count, earlier_connection_count } => {
                (start, earlier_message_count, earlier_connection_count)
            }
            _ => Default::default(),
        };
        Self {
            since: model.window.get_start_time(),
            sources: input_names.names.clone(),
            packets: packet_stats.packet_count - start.earlier_packet_count,
            bytes: packet_stats.byte_count - start.earlier_byte_count,
            first_time: packet_stats.first_timestamp,
            last_time: packet_stats.last_timestamp,
            duration,
            connections: model.connection_count - earlier_connection_count,
            messages: model.traces.get_message_count().saturating_sub(earlier_message_count),
            complete: analysis.get_coverage().is_complete(),
            coverage: analysis.get_coverage().clone(),
            open_at_exit: analysis.list_connections_open_at_exit().len() as u64,
            broker_state: BrokerStateEntry::new(model),
            other_traffic: (model.connection_count == 0).then(|| packet_stats.describe_other_traffic()),
        }
    }

    /// Returns the timestamp of the first packet, which is the origin of all printed time offsets.
    pub fn get_start_time(&self) -> Timestamp {
        self.first_time.unwrap_or_default()
    }
}

/// The latest state of the broker, and how much of the capture it describes.
#[derive(Serialize, schemars::JsonSchema)]
pub struct BrokerStateEntry {
    /// The time of the query, which the output of `rabbitmqctl` does not have.
    pub time: Option<Timestamp>,
    pub cluster_name: Option<Name>,
    pub nodes: Vec<Name>,
    /// The number of listed connections whose handshake is not in the capture or is encrypted.
    pub connections_without_handshake: usize,
    /// The number of those that were found in the state.
    pub described_connections: usize,
    /// The number of listed consumers whose subscription is not in the capture.
    pub consumers_without_subscription: usize,
    /// The number of those that were found in the state.
    pub described_consumers: usize,
}

impl BrokerStateEntry {
    fn new(model: &Model) -> Option<Self> {
        let state = &model.broker_state.as_ref()?.state;
        let connections = model.connections.values().filter(|connection| connection.lacks_handshake());
        let consumers = model.consumers.values().filter(|consumer| consumer.started.is_none());
        Some(Self {
            time: state.time,
            cluster_name: state.cluster_name.clone(),
            nodes: state.nodes.iter().map(|node| node.name.clone()).collect(),
            connections_without_handshake: connections.clone().count(),
            described_connections: connections.filter(|connection| connection.reported_endpoints.is_some()).count(),
            consumers_without_subscription: consumers.clone().count(),
            described_consumers: consumers
                .filter(|consumer| consumer.sources.iter_facts(FactSource::BrokerState).next().is_some())
                .count(),
        })
    }
}

/// The connections that a report lists: those that match the filter, and those that a matching finding refers to.
#[derive(Default)]
pub struct ConnectionSelection {
    filter: Filter,
    finding_connection_ids: BTreeSet<u64>,
}

impl ConnectionSelection {
    /// Creates the selection. `findings` must already be restricted to those that match `filter`.
    pub fn new(filter: &Filter, findings: &[FindingEntry]) -> Self {
        let finding_connection_ids = findings.iter().flat_map(|finding| &finding.connections).copied().collect();
        Self { filter: filter.clone(), finding_connection_ids }
    }

    pub fn contains(&self, model: &Model, connection: &Connection) -> bool {
        self.finding_connection_ids.contains(&connection.sequential_id)
            || !model.window.has_ended_before(connection.ended)
                && self.filter.matches_record(&ReportRecord::Connection(model, connection))
    }
}

/// Returns the findings that match `filter`, most severe first, and the incidents that caused them.
pub fn collect_findings(
    analysis: &AnalysisStage,
    input_names: &InputNames,
    filter: &Filter,
) -> (Vec<FindingEntry>, Vec<IncidentEntry>) {
    let model = analysis.get_model();
    let mut findings = analysis.get_findings().list_findings();
    findings.retain(|finding| filter.matches_record(&ReportRecord::Finding(model, finding)));
    let incidents = collect_incidents(analysis, input_names, &findings);
    (findings.into_iter().map(|finding| FindingEntry::new(finding, input_names)).collect(), incidents)
}
