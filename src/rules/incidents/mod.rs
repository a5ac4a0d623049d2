//! Groups the connections that a broker lost or blocked together into incidents, and follows each client's recovery.
//!
//! Apart from its limit, this group raises no finding. The report attributes the findings of other rules to its incidents.

mod incident;
mod loss;

use std::net::IpAddr;
use std::time::Duration;

use foldhash::HashMap;
pub use incident::{ClientImpact, Incident, IncidentCause, RECOVERY_WINDOW};
use loss::{Loss, count_lost_state};

use super::capture::raise_limit_finding;
use super::engine::{ChannelContext, ConnectionContext, MAX_FINDING_CONNECTIONS, RuleContext, RuleGroup};
use crate::base::{Limit, Side, Timestamp};
use crate::capture::{Endpoint, IpAddress};
use crate::model::{ClientId, ClientKey, Connection, EventKind, HandshakePhase};

/// A loss within this time after the previous one at the same host belongs to the same incident.
const LOSS_WINDOW: Duration = Duration::from_secs(5);

/// The position of a [`ClientImpact`] in [`IncidentTracker::incidents`].
#[derive(Clone, Copy, PartialEq, Eq)]
struct ImpactIndex {
    incident: usize,
    client: usize,
}

/// The incidents of a run. Its maps have at most one entry for each affected connection or successor.
#[derive(Default)]
pub struct IncidentTracker {
    /// The incidents in order of their start, including those of a single connection.
    pub incidents: Vec<Incident>,
    /// The latest incident in which each host lost connections, as an index. A host can be a proxy or a node behind it.
    outages_by_host: HashMap<IpAddress, usize>,
    alarms_by_host: HashMap<IpAddress, usize>,
    impacts: HashMap<(usize, ClientId), ImpactIndex>,
    /// The latest loss of each client that is identified by its handshake, and of each other client by its address.
    losses_by_client: HashMap<ClientId, ImpactIndex>,
    losses_by_address: HashMap<IpAddr, ImpactIndex>,
    /// The connections that are blocked, and the open successors of lost ones, by sequential id.
    blocked_connections: HashMap<u64, ImpactIndex>,
    successors: HashMap<u64, ImpactIndex>,
    /// The number of connections that count against [`Limit::IncidentConnections`].
    tracked_count: usize,
    has_reported_limit: bool,
}

impl RuleGroup for IncidentTracker {
    #[inline]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        match *kind {
            EventKind::Delivered { message, .. } if message.metadata.is_redelivered => self.count_redelivery(context),
            EventKind::ConnectionRefused(attempt) => {
                if let Some(incident) =
                    self.record_failed_attempt(attempt.endpoints[Side::Broker], context.packet_ref.time)
                    && incident.refused_clients.len() < MAX_FINDING_CONNECTIONS
                {
                    incident.refused_clients.insert(attempt.endpoints[Side::Client]);
                }
            }
            EventKind::Tick | EventKind::CaptureFinished
                if self.tracked_count > Limit::IncidentConnections.get_value() && !self.has_reported_limit =>
            {
                self.has_reported_limit = true;
                raise_limit_finding(context, Limit::IncidentConnections);
            }
            _ => {}
        }
    }

    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        let connection = context.connection;
        let now = context.packet_ref.time;
        match kind {
            EventKind::ConnectionEnded => self.handle_end(context),
            EventKind::Blocked => {
                let reason = connection.blocked.as_ref().map(|(_, reason)| reason.to_string());
                let loss = Loss { cause: IncidentCause::ResourceAlarm, packet_ref: context.packet_ref, reason };
                let index = self.add_loss(context, loss);
                self.blocked_connections.extend(index.map(|index| (connection.sequential_id, index)));
            }
            _ if self.incidents.is_empty() => {}
            EventKind::Unblocked => {
                if let Some(index) = self.blocked_connections.remove(&connection.sequential_id) {
                    self.get_impact_mut(index).record_recovery(now);
                    let incident = &mut self.incidents[index.incident];
                    incident.is_resolved = true;
                    incident.last_time = now;
                }
            }
            EventKind::ConnectionOpened => self.handle_open(connection, now),
            EventKind::ConnectionFinalized => {
                self.successors.remove(&connection.sequential_id);
                self.blocked_connections.remove(&connection.sequential_id);
            }
            _ => {}
        }
    }

    fn handle_channel_event(&mut self, context: &mut ChannelContext, kind: &EventKind) {
        if let EventKind::Subscribed(consumer_id) = *kind
            && let Some(&index) = self.successors.get(&context.connection.sequential_id)
        {
            self.get_impact_mut(index).record_subscription(context.get_queue_key(consumer_id));
        }
    }
}

impl IncidentTracker {
    fn get_impact_mut(&mut self, index: ImpactIndex) -> &mut ClientImpact {
        &mut self.incidents[index.incident].clients[index.client]
    }

    /// Counts one more connection against the limit. Returns `false` if it has been reached.
    fn try_track_connection(&mut self) -> bool {
        self.tracked_count += 1;
        self.tracked_count <= Limit::IncidentConnections.get_value()
    }

    fn handle_end(&mut self, context: &ConnectionContext) {
        let connection = context.connection;
        let is_ended_by_broker = connection.tcp_close.is_some_and(|close| close.sender == Side::Broker);
        if let Some(loss) = Loss::from_ended_connection(connection) {
            let Some(index) = self.add_loss(context, loss) else { return };
            count_lost_state(context, self.get_impact_mut(index));
            if let Some(upstream_leg) = context.model.connections.get(connection.other_leg) {
                let node = upstream_leg.peers.endpoints[Side::Broker];
                self.incidents[index.incident].nodes.insert(node);
                self.outages_by_host.insert(node.get_host(), index.incident);
            }
            match context.model.clients[connection.client] {
                ClientKey::Address(address) => self.losses_by_address.insert(address, index),
                _ => self.losses_by_client.insert(connection.client, index),
            };
        } else if connection.handshake.phase != HandshakePhase::Open
            && connection.close.is_none()
            && !connection.is_undecrypted()
            && is_ended_by_broker
            && let Some(incident) =
                self.record_failed_attempt(connection.peers.endpoints[Side::Broker], context.packet_ref.time)
            && incident.later_connections.len() < MAX_FINDING_CONNECTIONS
        {
            incident.later_connections.insert(connection.sequential_id);
        }
    }

    /// Adds the connection of `context` to the current incident of its broker's host, or to a new one.
    fn add_loss(&mut self, context: &ConnectionContext, loss: Loss) -> Option<ImpactIndex> {
        if !self.try_track_connection() {
            return None;
        }
        let connection = context.connection;
        let endpoint = connection.peers.endpoints[Side::Broker];
        let is_alarm = loss.cause == IncidentCause::ResourceAlarm;
        let by_host = if is_alarm { &mut self.alarms_by_host } else { &mut self.outages_by_host };
        let current = by_host.get(&endpoint.get_host()).copied();
        let current = current.filter(|&index| belongs_to_incident(&self.incidents[index], connection, &loss));
        let incident_index = current.unwrap_or_else(|| {
            by_host.insert(endpoint.get_host(), self.incidents.len());
            self.incidents.push(Incident::new(loss.cause, endpoint, loss.packet_ref));
            self.incidents.len() - 1
        });

        let incident = &mut self.incidents[incident_index];
        let time = loss.packet_ref.time;
        incident.cause = incident.cause.max(loss.cause);
        incident.reason = incident.reason.take().or(loss.reason);
        incident.first_packet = incident.first_packet.min(loss.packet_ref);
        incident.last_loss = incident.last_loss.max(time);
        incident.last_time = incident.last_time.max(time);
        incident.affected_connections.insert(connection.sequential_id);
        let index = *self.impacts.entry((incident_index, connection.client)).or_insert_with(|| {
            incident.clients.push(ClientImpact { client: connection.client, ..ClientImpact::default() });
            ImpactIndex { incident: incident_index, client: incident.clients.len() - 1 }
        });
        let impact = self.get_impact_mut(index);
        impact.connection_count += 1;
        impact.pending_losses.push_back(time);
        Some(index)
    }

    /// Counts a failed attempt to connect to `endpoint`, and returns its incident if that host is still down.
    fn record_failed_attempt(&mut self, endpoint: Endpoint, now: Timestamp) -> Option<&mut Incident> {
        let incident = &mut self.incidents[*self.outages_by_host.get(&endpoint.get_host())?];
        // A proxy accepts connections for other nodes while the node of the incident is still down.
        let is_down =
            incident.nodes.contains(&endpoint) || (!incident.is_resolved && incident.endpoint.port == endpoint.port);
        if !is_down || now.duration_since(incident.last_time) > RECOVERY_WINDOW {
            return None;
        }
        incident.failed_attempt_count += 1;
        incident.last_time = incident.last_time.max(now);
        Some(incident)
    }

    /// Treats the newly opened `connection` as a successor if its client is recovering from an incident.
    fn handle_open(&mut self, connection: &Connection, now: Timestamp) {
        let endpoint = connection.peers.endpoints[Side::Broker];
        if let Some(&index) = self.outages_by_host.get(&endpoint.get_host()) {
            self.incidents[index].is_resolved = true;
        }
        if connection.proxy_leg_of.is_some() {
            return;
        }
        let by_client = self.losses_by_client.get(&connection.client).copied();
        let by_address = self.losses_by_address.get(&connection.get_client_address().get_ip()).copied();
        let find_impact = |is_match: &dyn Fn(&ClientImpact) -> bool| {
            let mut candidates = [by_client, by_address].into_iter().flatten();
            candidates.find(|index| is_match(&self.incidents[index.incident].clients[index.client]))
        };
        // A client can open further connections, and subscribe on those.
        let is_own_recovery = |impact: &ClientImpact| {
            impact.is_recovering(now) && impact.successor_by_address.unwrap_or(impact.client) == connection.client
        };
        let index = find_impact(&|impact| !impact.pending_losses.is_empty()).or_else(|| find_impact(&is_own_recovery));
        let Some(index) = index.filter(|_| self.try_track_connection()) else { return };
        let incident = &mut self.incidents[index.incident];
        let impact = &mut incident.clients[index.client];
        if Some(index) != by_client {
            impact.successor_by_address.get_or_insert(connection.client);
        }
        if impact.record_recovery(now) {
            incident.last_time = incident.last_time.max(now);
        }
        incident.later_connections.insert(connection.sequential_id);
        self.successors.insert(connection.sequential_id, index);
    }

    #[inline(never)]
    fn count_redelivery(&mut self, context: &mut RuleContext) {
        if !self.successors.is_empty()
            && let Some(context) = context.resolve_connection()
            && let Some(&index) = self.successors.get(&context.connection.sequential_id)
        {
            let impact = self.get_impact_mut(index);
            impact.redelivered_count += u64::from(impact.is_recovering(context.packet_ref.time));
        }
    }
}

/// Returns whether the `loss` of `connection` has the same cause as `incident`, which is at the same host.
fn belongs_to_incident(incident: &Incident, connection: &Connection, loss: &Loss) -> bool {
    let start_time = incident.first_packet.time;
    let is_recent = loss.packet_ref.time.duration_since(incident.last_loss) <= LOSS_WINDOW;
    match loss.cause {
        // A connection is blocked only when it next publishes.
        IncidentCause::ResourceAlarm => !incident.is_resolved,
        // A connection that was opened later proves that the broker had recovered.
        _ if connection.opened.is_some_and(|opened| opened.time > incident.last_loss) => false,
        // Clients with different heartbeat timeouts give up at different times.
        IncidentCause::Unresponsive => {
            is_recent || connection.stats[Side::Broker].last_data.is_some_and(|last| last.time <= start_time)
        }
        IncidentCause::Dropped | IncidentCause::ForcedClose => is_recent,
    }
}
