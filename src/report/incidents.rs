//! Incidents as report data, with the findings that they explain.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::input_names::InputNames;
use super::units::to_seconds;
use crate::base::text::{format_count, join_items};
use crate::base::{Name, Timestamp};
use crate::capture::Endpoint;
use crate::model::Model;
use crate::pipeline::AnalysisStage;
use crate::rules::{
    ClientImpact, Finding, Incident, IncidentCause, MAX_FINDING_CONNECTIONS, RECOVERY_WINDOW, Severity,
};

/// The rules that report the loss of a connection.
const LOSS_RULES: [&str; 5] =
    ["connection-error", "abrupt-close", "heartbeat-timeout", "heartbeat-gap", "unconfirmed-at-close"];
/// The rules that report a consequence on a later connection.
const RECOVERY_RULES: [&str; 4] = ["handshake-failed", "duplicate-delivery", "duplicate-publish", "stale-ack"];
const REFUSAL_RULE: &str = "connection-refused";
const ALARM_RULES: [&str; 2] = ["connection-blocked", "tcp-zero-window"];
/// The number of nodes that the message of an incident names.
const MAX_LISTED_NODES: usize = 3;

/// An event at a broker, such as a restart, that is the common cause of several findings or lost connections.
#[derive(Clone, Serialize, schemars::JsonSchema)]
pub struct IncidentEntry {
    /// Incidents are numbered from 1 in order of their start.
    pub id: u32,
    pub cause: IncidentCause,
    /// The highest severity of its findings.
    pub severity: Severity,
    pub message: String,
    /// The endpoint to which the clients were connected, which can be a proxy's.
    pub broker_address: Endpoint,
    /// The nodes to which that proxy forwarded the connections.
    pub nodes: Vec<Endpoint>,
    /// The packet of the first loss.
    pub packet: u64,
    /// The name of the capture file of `packet`. It is present only if the input has several files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    pub first_time: Timestamp,
    /// The time of the last loss, failed attempt or recovery.
    pub last_time: Timestamp,
    /// The number of attempts to connect that were refused, or that failed in the handshake.
    pub failed_attempts: u64,
    /// The ids of the findings with an occurrence that the incident caused. A finding can have several incidents.
    pub findings: Vec<u32>,
    /// Those of `findings` that have no occurrence outside incidents.
    #[serde(skip)]
    pub explained_findings: BTreeSet<u32>,
    /// The clients, beginning with those that have not recovered.
    pub clients: Vec<IncidentClientEntry>,
}

/// The effect of an incident on one client.
#[derive(Clone, Serialize, schemars::JsonSchema)]
pub struct IncidentClientEntry {
    pub client: String,
    /// The client of the next connection from the same address, if `client` is known only by its address.
    pub presumed_client: Option<String>,
    /// The number of connections that were lost or blocked.
    pub connections: u64,
    /// How many of those were replaced by a new connection, or unblocked.
    pub recovered: u64,
    /// The longest time from a loss to the completed handshake of its successor, or from a block to its end. It is null
    /// if no connection has recovered.
    pub downtime: Option<f64>,
    /// The number of consumers that were lost.
    pub consumers: u64,
    /// How many of those the client has started again.
    pub resubscribed: u64,
    /// The known queues of the others, with generated parts as `*`.
    pub missing_queues: Vec<Name>,
    /// The number of publishes that awaited a confirm on the lost connections.
    pub unconfirmed: u64,
    /// The number of deliveries that the broker requeued with the lost connections.
    pub unacked: u64,
    /// The number of redelivered messages that the client received within 60 s after it reconnected.
    pub redelivered: u64,
    /// Whether the capture lacks a part of a lost connection, which makes `consumers`, `unconfirmed` and `unacked` lower
    /// bounds.
    pub partial: bool,
}

impl IncidentClientEntry {
    fn new(model: &Model, impact: &ClientImpact) -> Self {
        Self {
            client: model.clients[impact.client].to_string(),
            presumed_client: impact.successor_by_address.map(|client| model.clients[client].to_string()),
            connections: impact.connection_count,
            recovered: impact.recovered_count,
            downtime: impact.downtime.map(to_seconds),
            consumers: impact.consumer_count,
            resubscribed: impact.consumer_count - impact.missing_consumers.values().sum::<u64>(),
            missing_queues: impact.missing_consumers.keys().flatten().cloned().collect(),
            unconfirmed: impact.unconfirmed_count,
            unacked: impact.unacked_count,
            redelivered: impact.redelivered_count,
            partial: impact.is_partial,
        }
    }

    /// Returns whether a connection or a consumer has not come back.
    pub fn is_unrecovered(&self) -> bool {
        self.recovered < self.connections || self.resubscribed < self.consumers
    }
}

/// Returns the incidents of `analysis` that caused at least one of `findings`, in order of their start. One lost
/// connection is an incident only if it caused several findings.
pub fn collect_incidents(
    analysis: &AnalysisStage,
    input_names: &InputNames,
    findings: &[Finding],
) -> Vec<IncidentEntry> {
    let incidents = &analysis.get_incidents().incidents;
    if incidents.is_empty() {
        return Vec::new();
    }
    let index = IncidentIndex::new(incidents);
    let attributions: Vec<_> = findings.iter().map(|finding| (finding, index.attribute_finding(finding))).collect();
    let mut findings_by_incident = BTreeMap::<usize, Vec<_>>::new();
    for attributed @ (_, attribution) in &attributions {
        for &incident_index in &attribution.incident_indexes {
            findings_by_incident.entry(incident_index).or_default().push(attributed);
        }
    }
    findings_by_incident
        .retain(|&index, findings| findings.len() > 1 || incidents[index].affected_connections.len() > 1);

    let is_explained = |attribution: &Attribution| {
        attribution.is_complete
            && attribution.incident_indexes.iter().all(|index| findings_by_incident.contains_key(index))
    };
    let build_entry = |(id, (&index, attributed)): (u32, (&usize, &Vec<&AttributedFinding<'_>>))| {
        let incident = &incidents[index];
        let packet_id = incident.first_packet.packet_id;
        let explained = attributed.iter().filter(|(_, attribution)| is_explained(attribution));
        IncidentEntry {
            id,
            cause: incident.cause,
            severity: attributed.iter().map(|(finding, _)| finding.severity).max().unwrap_or(Severity::Note),
            message: describe_incident(incident),
            broker_address: incident.endpoint,
            nodes: incident.nodes.iter().copied().collect(),
            packet: packet_id.get_number(),
            file: input_names.get_file_name(packet_id).map(String::from),
            first_time: incident.first_packet.time,
            last_time: incident.last_time,
            failed_attempts: incident.failed_attempt_count,
            findings: attributed.iter().map(|(finding, _)| finding.id).collect(),
            explained_findings: explained.map(|(finding, _)| finding.id).collect(),
            clients: collect_clients(analysis.get_model(), incident),
        }
    };
    (1..).zip(&findings_by_incident).map(build_entry).collect()
}

fn collect_clients(model: &Model, incident: &Incident) -> Vec<IncidentClientEntry> {
    let mut clients: Vec<_> = incident.clients.iter().map(|impact| IncidentClientEntry::new(model, impact)).collect();
    clients.sort_by_cached_key(|entry| {
        (!entry.is_unrecovered(), Reverse(entry.unconfirmed), Reverse(entry.unacked), entry.client.clone())
    });
    clients
}

fn describe_incident(incident: &Incident) -> String {
    let mut broker = format!("the broker at {}", incident.endpoint);
    if !incident.nodes.is_empty() {
        let nodes = join_items(incident.nodes.iter().take(MAX_LISTED_NODES), ", ");
        let suffix = if incident.nodes.len() > MAX_LISTED_NODES { " and more" } else { "" };
        broker = format!("the broker at {nodes}{suffix}, behind {},", incident.endpoint);
    }
    let connections = format_count(incident.affected_connections.len(), "connection");
    let reason = incident.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    match incident.cause {
        IncidentCause::Dropped => format!("{broker} dropped {connections} without a close frame"),
        IncidentCause::Unresponsive => format!("{broker} stopped responding on {connections}"),
        IncidentCause::ForcedClose => format!("{broker} closed {connections}{reason}"),
        IncidentCause::ResourceAlarm => format!("{broker} blocked {connections}{reason}"),
    }
}

/// The incidents that caused the occurrences of a finding.
#[derive(Default)]
struct Attribution {
    incident_indexes: BTreeSet<usize>,
    /// Whether every known occurrence has an incident.
    is_complete: bool,
}

type AttributedFinding<'a> = (&'a Finding, Attribution);

/// Finds incidents by the connections and the refused attempts that belong to them.
struct IncidentIndex<'a> {
    incidents: &'a [Incident],
    by_lost_connection: BTreeMap<u64, Vec<usize>>,
    by_blocked_connection: BTreeMap<u64, Vec<usize>>,
    by_later_connection: BTreeMap<u64, Vec<usize>>,
    by_refused_client: BTreeMap<Endpoint, Vec<usize>>,
}

impl<'a> IncidentIndex<'a> {
    fn new(incidents: &'a [Incident]) -> Self {
        static NO_CONNECTIONS: BTreeSet<u64> = BTreeSet::new();
        let index_affected = |is_alarm: bool| {
            build_index(incidents, |incident| {
                let is_match = (incident.cause == IncidentCause::ResourceAlarm) == is_alarm;
                if is_match { &incident.affected_connections } else { &NO_CONNECTIONS }
            })
        };
        Self {
            incidents,
            by_lost_connection: index_affected(false),
            by_blocked_connection: index_affected(true),
            by_later_connection: build_index(incidents, |incident| &incident.later_connections),
            by_refused_client: build_index(incidents, |incident| &incident.refused_clients),
        }
    }

    fn attribute_finding(&self, finding: &Finding) -> Attribution {
        let rule_id = finding.rule.id;
        let look_up = |index: &'_ BTreeMap<u64, Vec<usize>>| -> Vec<Vec<usize>> {
            finding.connections.iter().map(|id| index.get(id).cloned().unwrap_or_default()).collect()
        };
        let candidates = match rule_id {
            _ if LOSS_RULES.contains(&rule_id) => look_up(&self.by_lost_connection),
            _ if ALARM_RULES.contains(&rule_id) => look_up(&self.by_blocked_connection),
            _ if RECOVERY_RULES.contains(&rule_id) => look_up(&self.by_later_connection),
            REFUSAL_RULE => (finding.scope.addresses.iter())
                .map(|address| self.by_refused_client.get(address).cloned().unwrap_or_default())
                .collect(),
            _ => return Attribution::default(),
        };
        // A connection lives longer than an incident, so the times must overlap too.
        let overlaps = |&index: &usize| {
            let incident = &self.incidents[index];
            finding.last_time + RECOVERY_WINDOW >= incident.first_packet.time
                && finding.first_time <= incident.last_time + RECOVERY_WINDOW
        };
        let is_complete = finding.connections.len() < MAX_FINDING_CONNECTIONS
            && candidates.iter().all(|indexes| indexes.iter().any(overlaps));
        Attribution { incident_indexes: candidates.into_iter().flatten().filter(overlaps).collect(), is_complete }
    }
}

/// Maps each key that `get_keys` returns to the indexes of the `incidents` that have it.
fn build_index<'a, Key: Ord + Copy + 'a>(
    incidents: &'a [Incident],
    get_keys: impl Fn(&'a Incident) -> &'a BTreeSet<Key>,
) -> BTreeMap<Key, Vec<usize>> {
    let mut index = BTreeMap::<Key, Vec<usize>>::new();
    for (incident_index, incident) in incidents.iter().enumerate() {
        for &key in get_keys(incident) {
            index.entry(key).or_default().push(incident_index);
        }
    }
    index
}
