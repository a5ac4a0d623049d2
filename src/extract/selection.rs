//! Selects the connections of an extract, and the findings that are written into it as comments.

use std::collections::BTreeSet;

use super::spool::SegmentHeader;
use crate::base::{PacketRef, Side, Timestamp};
use crate::capture::{Endpoint, TcpFlags};
use crate::filter::{Filter, ReportRecord, Scope};
use crate::model::{ClientId, Connection, EventKind, EventMask, MessageTrace, Model, ModelEvent, WindowState};
use crate::pipeline::{AnalysisStage, FrameEvent, Observer};
use crate::rules::{Category, Finding};
use crate::wire::{ConnectionInfo, FrameType};

/// The traffic for this long before the earliest evidence is written too. The omitted packets then show as a gap before
/// that evidence, and not after it, where a gap would void the finding.
const EVIDENCE_MARGIN_NANOS: u64 = 1_000_000_000;

/// The criterion by which connections are selected.
pub enum SelectionMode {
    Everything,
    /// The connections that findings concern, or all connections if the only findings are about the capture itself.
    Findings,
    /// The connections with a matching frame, message or finding. A filter is `None` if it has a field that records of
    /// that kind lack.
    Filtered {
        frames: Option<Box<Filter>>,
        messages: Option<Box<Filter>>,
        findings: Option<Box<Filter>>,
    },
}

impl SelectionMode {
    /// Parses the filter `text`. Returns `None` if no single kind of record has all of its fields.
    pub fn from_filter(text: &str) -> Option<Self> {
        let parse_filter = |scope| Filter::parse(text, scope).ok().map(Box::new);
        let frames = parse_filter(Scope::Frames);
        // A message spans connections, so as a message filter `connection == 2` would also select other connections.
        let messages = if frames.is_none() { parse_filter(Scope::Messages) } else { None };
        let findings = parse_filter(Scope::Findings);
        let has_filter = frames.is_some() || messages.is_some() || findings.is_some();
        has_filter.then_some(Self::Filtered { frames, messages, findings })
    }

    /// Returns whether `finding` selects the connections that it concerns.
    fn matches_finding(&self, model: &Model, finding: &Finding) -> bool {
        match self {
            Self::Everything | Self::Findings => is_about_traffic(finding),
            Self::Filtered { findings, .. } => {
                findings.as_ref().is_some_and(|filter| filter.matches_record(&ReportRecord::Finding(model, finding)))
            }
        }
    }

    /// Returns whether `connection` is undecrypted and matches. It has no frames that could match instead.
    fn matches_undecrypted_connection(&self, model: &Model, connection: &Connection) -> bool {
        let Self::Filtered { findings: Some(filter), frames: Some(_), .. } = self else { return false };
        connection.is_undecrypted() && filter.matches_record(&ReportRecord::Connection(model, connection))
    }

    /// Returns the sequential ids of the connections that carried the message of `trace`, if that message matches.
    fn find_matching_connections(&self, model: &Model, trace: &MessageTrace) -> Vec<u64> {
        match self {
            Self::Filtered { messages: Some(filter), .. } if filter.matches_message(model, trace) => {
                trace.steps.iter().map(|step| step.channel_ref.connection_id).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// Returns whether `finding` is about the AMQP traffic, rather than about the quality of the capture.
fn is_about_traffic(finding: &Finding) -> bool {
    finding.rule.category != Category::Capture
}

/// The connections and findings of an extract.
pub struct ConnectionSelection {
    /// The findings whose evidence gets packet comments.
    pub findings: Vec<Finding>,
    pub includes_all_connections: bool,
    /// The first packet of each selected connection, which identifies it when the segments are replayed.
    first_packets: BTreeSet<PacketRef>,
    broker_ports: BTreeSet<u16>,
    /// Of the packets before this time, only those that set up or end a connection are written.
    start_time: Timestamp,
    /// The packets before the window of `--since` that complete a frame of the setup.
    setup_packets: BTreeSet<PacketRef>,
}

impl ConnectionSelection {
    pub fn is_empty(&self) -> bool {
        self.first_packets.is_empty()
    }

    pub(super) fn contains_first_packet(&self, packet_ref: PacketRef) -> bool {
        self.first_packets.contains(&packet_ref)
    }

    /// Returns whether the segment `header` of a selected connection is written.
    pub(super) fn contains_segment(&self, header: &SegmentHeader) -> bool {
        let packet_ref = header.get_packet_ref();
        packet_ref.time >= self.start_time
            || self.setup_packets.contains(&packet_ref)
            || header.to_segment().flags.intersects(TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST)
    }

    pub(super) fn get_broker_ports(&self) -> Vec<u16> {
        self.broker_ports.iter().copied().collect()
    }
}

/// A connection, or a refused connection attempt, that may be selected.
struct ConnectionCandidate {
    first_packet: PacketRef,
    broker: Endpoint,
    /// This is `None` until the connection has been finalized.
    client: Option<ClientId>,
    /// Whether the filter has matched the connection, or one of its frames or messages.
    is_matched: bool,
    has_ended_before_window: bool,
    /// The sequential id of the connection that a proxy forwards through this one.
    proxy_leg_of: Option<u64>,
}

impl ConnectionCandidate {
    fn new(info: &ConnectionInfo) -> Self {
        Self {
            first_packet: info.first_packet,
            broker: info.endpoints[Side::Broker],
            client: None,
            is_matched: false,
            has_ended_before_window: false,
            proxy_leg_of: None,
        }
    }
}

/// A connection attempt that was answered with a TCP reset.
struct RefusedAttempt {
    candidate: ConnectionCandidate,
    reset_packet: PacketRef,
}

/// Records every connection during the analysis, because the model evicts closed connections.
pub struct ConnectionSelector {
    mode: SelectionMode,
    /// The connection with the sequential id `n` is at index `n - 1`.
    connections: Vec<ConnectionCandidate>,
    refused_attempts: Vec<RefusedAttempt>,
    /// This is `None` without `--since`. See [`ConnectionSelection::setup_packets`].
    setup_packets: Option<BTreeSet<PacketRef>>,
}

impl ConnectionSelector {
    pub fn new(mode: SelectionMode) -> Self {
        Self { mode, connections: Vec::new(), refused_attempts: Vec::new(), setup_packets: None }
    }

    /// Makes the selector record the setup that precedes the window of `model`, if it has one.
    pub fn with_window(self, model: &Model) -> Self {
        Self { setup_packets: matches!(model.window, WindowState::Pending).then(BTreeSet::new), ..self }
    }

    /// Returns the selection. `analysis` must have finished.
    pub fn build_selection(&self, analysis: &AnalysisStage) -> ConnectionSelection {
        let model = analysis.get_model();
        let mut findings = analysis.get_findings().list_findings();
        let selects_all = match self.mode {
            SelectionMode::Everything => true,
            SelectionMode::Findings => !findings.iter().any(is_about_traffic),
            SelectionMode::Filtered { .. } => false,
        };
        let matching_findings: Vec<_> =
            findings.iter().filter(|finding| self.mode.matches_finding(model, finding)).collect();
        let selected_ids = self.select_connection_ids(model, &matching_findings, selects_all);

        let mut candidates = self.select_refused_attempts(&matching_findings, selects_all);
        for (sequential_id, connection) in (1..).zip(&self.connections) {
            let is_leg_of_selected = connection.proxy_leg_of.is_some_and(|id| selected_ids.contains(&id));
            if selected_ids.contains(&sequential_id) || is_leg_of_selected {
                candidates.push(connection);
            }
        }

        findings.retain(|finding| match finding.subject.connection {
            Some(sequential_id) => selected_ids.contains(&sequential_id),
            None => selects_all || self.mode.matches_finding(model, finding),
        });
        // A finding in the window can rest on an earlier message, such as the delivery that is still unacked.
        let setup_packets = self.setup_packets.clone().unwrap_or_default();
        let evidence =
            findings.iter().filter(|finding| is_about_traffic(finding)).flat_map(|finding| &finding.evidence);
        let cited_packets =
            evidence.map(|evidence| evidence.packet_ref).filter(|packet| !setup_packets.contains(packet));
        let subtract_margin =
            |cited: PacketRef| Timestamp::from_nanos(cited.time.as_nanos().saturating_sub(EVIDENCE_MARGIN_NANOS));
        let window_start = model.window.get_start_time().unwrap_or_default();
        ConnectionSelection {
            start_time: cited_packets
                .filter(|cited| cited.time < window_start)
                .map(subtract_margin)
                .fold(window_start, Timestamp::min),
            setup_packets,
            findings,
            includes_all_connections: candidates.len() == self.connections.len() + self.refused_attempts.len(),
            first_packets: candidates.iter().map(|candidate| candidate.first_packet).collect(),
            broker_ports: candidates.iter().map(|candidate| candidate.broker.port).collect(),
        }
    }

    /// Returns the sequential ids of the connections that match the filter, or that `findings` need as proof.
    fn select_connection_ids(&self, model: &Model, findings: &[&Finding], selects_all: bool) -> BTreeSet<u64> {
        let mut selected_ids = BTreeSet::new();
        for finding in findings {
            selected_ids.extend(finding.evidence.iter().filter_map(|evidence| evidence.connection));
            selected_ids.extend(&finding.connections);
        }
        // The traces that have ended were matched in `on_event`.
        for trace in model.traces.iter() {
            selected_ids.extend(self.mode.find_matching_connections(model, trace));
        }
        let publishers = find_publishers(model, findings);
        let cluster_nodes: BTreeSet<_> = findings.iter().flat_map(|finding| self.find_cluster_nodes(finding)).collect();
        for (sequential_id, connection) in (1..).zip(&self.connections) {
            let is_publisher = connection.client.is_some_and(|client| publishers.contains(&client));
            let is_related = is_publisher || cluster_nodes.contains(&connection.broker);
            if (selects_all || connection.is_matched || is_related) && !connection.has_ended_before_window {
                selected_ids.insert(sequential_id);
            }
        }
        selected_ids
    }

    /// Returns the broker endpoints that `finding` cites, if there are several. Any of their connections may have carried
    /// the message that shows them to be nodes of one broker.
    fn find_cluster_nodes(&self, finding: &Finding) -> BTreeSet<Endpoint> {
        let cited_ids = finding.evidence.iter().filter_map(|evidence| evidence.connection);
        let connections = cited_ids.filter_map(|id| self.connections.get(usize::try_from(id).ok()?.checked_sub(1)?));
        let own_legs = connections.filter(|connection| connection.proxy_leg_of.is_none());
        let endpoints: BTreeSet<_> = own_legs.map(|connection| connection.broker).collect();
        if endpoints.len() > 1 { endpoints } else { BTreeSet::new() }
    }

    /// Returns all refused attempts to each broker endpoint for which `findings` cite at least one.
    fn select_refused_attempts(&self, findings: &[&Finding], selects_all: bool) -> Vec<&ConnectionCandidate> {
        let all_evidence = findings.iter().flat_map(|finding| &finding.evidence);
        let evidence_packets: BTreeSet<_> = all_evidence.map(|evidence| evidence.packet_ref).collect();
        let evidence_attempts = self
            .refused_attempts
            .iter()
            .filter(|attempt| selects_all || evidence_packets.contains(&attempt.reset_packet));
        let brokers: BTreeSet<_> = evidence_attempts.map(|attempt| attempt.candidate.broker).collect();
        let candidates = self.refused_attempts.iter().map(|attempt| &attempt.candidate);
        candidates.filter(|candidate| brokers.contains(&candidate.broker)).collect()
    }
}

/// Returns the element of `connections` that has `sequential_id`.
fn get_candidate_mut(connections: &mut [ConnectionCandidate], sequential_id: u64) -> Option<&mut ConnectionCandidate> {
    connections.get_mut(usize::try_from(sequential_id).ok()?.checked_sub(1)?)
}

/// Returns the clients that publish to the queues of those `findings` whose rule needs to see the publishes.
fn find_publishers(model: &Model, findings: &[&Finding]) -> BTreeSet<ClientId> {
    let findings = findings.iter().filter(|finding| finding.rule.needs_publishers);
    let queue_names: BTreeSet<_> = findings.filter_map(|finding| finding.subject.queue.as_ref()).collect();
    let queues = model.topology.queues.values().filter(|queue| queue_names.contains(&queue.name));
    queues
        .flat_map(|queue| &queue.publishers)
        .filter_map(|&publisher_id| Some(model.topology.publishers.get(publisher_id)?.client))
        .collect()
}

/// Returns whether the frame of `event` is neither a heartbeat nor part of the transfer or settlement of a message.
fn is_setup_frame(event: &FrameEvent<'_>) -> bool {
    const MESSAGE_METHODS: [&str; 11] = [
        "basic.publish",
        "basic.deliver",
        "basic.return",
        "basic.get",
        "basic.get-ok",
        "basic.get-empty",
        "basic.ack",
        "basic.nack",
        "basic.reject",
        "transfer",
        "disposition",
    ];
    match (event.frame.get_method_name(), event.frame.sender) {
        // Without the messages that caused it, an error would get another diagnosis.
        (Some("channel.close"), Side::Broker) | (Some("channel.close-ok"), Side::Client) => false,
        (Some("connection.blocked" | "connection.unblocked"), _) => false,
        (Some(name), _) => !MESSAGE_METHODS.contains(&name),
        (None, _) => event.frame.get_frame_type() == FrameType::ProtocolHeader,
    }
}

impl Observer for ConnectionSelector {
    fn get_event_mask(&self) -> EventMask {
        match self.mode {
            SelectionMode::Filtered { frames: Some(_), .. } => EventMask::ALL_FRAMES,
            _ if self.setup_packets.is_some() => EventMask::ALL_FRAMES,
            _ => EventMask::empty(),
        }
    }

    fn needs_traces(&self) -> bool {
        matches!(self.mode, SelectionMode::Filtered { .. })
    }

    fn on_frame(&mut self, model: &Model, event: &FrameEvent<'_>) {
        if let Some(setup_packets) = &mut self.setup_packets
            && model.window.is_before(event.frame.packet_ref.time)
            && is_setup_frame(event)
        {
            setup_packets.insert(event.frame.packet_ref);
        }
        let SelectionMode::Filtered { frames: Some(filter), .. } = &self.mode else { return };
        let sequential_id = model.connections[event.connection].sequential_id;
        if let Some(candidate) = get_candidate_mut(&mut self.connections, sequential_id)
            && !candidate.is_matched
        {
            candidate.is_matched = filter.matches_frame_event(model, event);
        }
    }

    fn on_event(&mut self, model: &Model, event: &ModelEvent<'_>) {
        match event.kind {
            EventKind::Connected => {
                self.connections.push(ConnectionCandidate::new(&model.connections[event.connection_id].peers));
            }
            EventKind::ConnectionRefused(info) if !model.window.is_before(event.packet_ref.time) => {
                let candidate = ConnectionCandidate::new(info);
                self.refused_attempts.push(RefusedAttempt { candidate, reset_packet: event.packet_ref });
            }
            EventKind::ConnectionFinalized => {
                let connection = &model.connections[event.connection_id];
                if let Some(candidate) = get_candidate_mut(&mut self.connections, connection.sequential_id) {
                    // The endpoints are read again, because the roles of a midstream connection may have been swapped.
                    *candidate = ConnectionCandidate {
                        client: Some(connection.client),
                        is_matched: candidate.is_matched || self.mode.matches_undecrypted_connection(model, connection),
                        has_ended_before_window: model.window.has_ended_before(connection.ended),
                        proxy_leg_of: connection.proxy_leg_of,
                        ..ConnectionCandidate::new(&connection.peers)
                    };
                }
            }
            EventKind::TraceEnded(trace) => {
                for sequential_id in self.mode.find_matching_connections(model, trace) {
                    if let Some(candidate) = get_candidate_mut(&mut self.connections, sequential_id) {
                        candidate.is_matched = true;
                    }
                }
            }
            _ => {}
        }
    }
}
