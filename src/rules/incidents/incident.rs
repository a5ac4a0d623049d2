//! An event at a broker that affects several connections at once, and its effect on each client.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::base::{Name, PacketRef, Timestamp};
use crate::capture::Endpoint;
use crate::model::ClientId;

/// The time after a reconnect in which a client's findings and redeliveries are attributed to the incident.
pub const RECOVERY_WINDOW: Duration = Duration::from_secs(60);

// Doc comments on this type are published in the JSON schema.
/// What a broker did to the connections of an incident.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum IncidentCause {
    /// It ended TCP without a close frame, as a killed node or its proxy does.
    Dropped,
    /// It sent nothing until the clients disconnected.
    Unresponsive,
    /// It sent a close frame for a shutdown or an operator's command.
    ForcedClose,
    /// It blocked publishers.
    ResourceAlarm,
}

/// The effect of an incident on the connections of one client.
#[derive(Default)]
pub struct ClientImpact {
    pub client: ClientId,
    pub connection_count: u64,
    /// The times at which the connections that have no successor yet were lost, oldest first.
    pub(super) pending_losses: VecDeque<Timestamp>,
    /// The number of connections that have a successor, or were unblocked.
    pub recovered_count: u64,
    /// The longest time from a loss to its recovery.
    pub downtime: Option<Duration>,
    pub(super) last_recovery: Timestamp,
    /// The client of the successor, if the lost connection was known only by its address.
    pub successor_by_address: Option<ClientId>,
    pub consumer_count: u64,
    /// The number of lost consumers without a successor, by normalized queue name. `None` is an unknown queue.
    pub missing_consumers: BTreeMap<Option<Name>, u64>,
    pub unconfirmed_count: u64,
    pub unacked_count: u64,
    /// The redelivered messages that the client received on its new connections within [`RECOVERY_WINDOW`].
    pub redelivered_count: u64,
    /// Whether a part of a lost connection is not in the capture, so that the counts of what it had are lower bounds.
    pub is_partial: bool,
}

impl ClientImpact {
    /// Records that the oldest pending loss has ended at `now`. Returns `false` if there is none.
    pub(super) fn record_recovery(&mut self, now: Timestamp) -> bool {
        let Some(loss_time) = self.pending_losses.pop_front() else { return false };
        self.recovered_count += 1;
        self.downtime = self.downtime.max(Some(now.duration_since(loss_time)));
        self.last_recovery = now;
        true
    }

    /// Counts a new consumer of `queue` as the successor of a lost one of that queue, or else of an unknown queue.
    pub(super) fn record_subscription(&mut self, queue: Option<Name>) {
        let key = if self.missing_consumers.contains_key(&queue) { queue } else { None };
        match self.missing_consumers.get_mut(&key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.missing_consumers.remove(&key)),
        }
    }

    pub(super) fn is_recovering(&self, now: Timestamp) -> bool {
        now.duration_since(self.last_recovery) <= RECOVERY_WINDOW
    }
}

/// The connections that one broker's host lost or blocked at about the same time.
pub struct Incident {
    pub cause: IncidentCause,
    /// The text of the broker's first close frame or `connection.blocked`.
    pub reason: Option<String>,
    /// The endpoint to which the first connection went, which can be a proxy's.
    pub endpoint: Endpoint,
    /// The nodes to which a proxy at `endpoint` forwarded the lost connections.
    pub nodes: BTreeSet<Endpoint>,
    pub first_packet: PacketRef,
    pub(super) last_loss: Timestamp,
    /// The time of the latest loss, failed attempt or recovery.
    pub last_time: Timestamp,
    pub clients: Vec<ClientImpact>,
    /// The sequential ids of the connections that were lost or blocked.
    pub affected_connections: BTreeSet<u64>,
    /// The sequential ids of the successors, and of the connections whose handshake failed in between.
    pub later_connections: BTreeSet<u64>,
    /// The number of attempts to connect that were refused, or that failed in the handshake.
    pub failed_attempt_count: u64,
    /// The client endpoints of the first refused attempts.
    pub refused_clients: BTreeSet<Endpoint>,
    /// Whether the broker has completed a handshake since the last loss, or has lifted its alarm.
    pub(super) is_resolved: bool,
}

impl Incident {
    pub(super) fn new(cause: IncidentCause, endpoint: Endpoint, first_packet: PacketRef) -> Self {
        Self {
            cause,
            reason: None,
            endpoint,
            nodes: BTreeSet::new(),
            first_packet,
            last_loss: first_packet.time,
            last_time: first_packet.time,
            clients: Vec::new(),
            affected_connections: BTreeSet::new(),
            later_connections: BTreeSet::new(),
            failed_attempt_count: 0,
            refused_clients: BTreeSet::new(),
            is_resolved: false,
        }
    }
}
