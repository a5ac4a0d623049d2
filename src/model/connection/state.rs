//! A connection: its peers, its lifecycle, and the transitions that involve more than one of its parts.

use std::sync::Arc;
use std::time::Duration;

use super::channel_table::ChannelTable;
use super::direction_stats::DirectionStats;
use super::handshake::{Handshake, HandshakePhase, ServerInfo};
use super::parameters::{ConnectionParameters, HeartbeatSource};
use super::tls_info::TlsInfo;
use crate::base::{Name, PacketRef, PerSide, Side};
use crate::capture::Endpoint;
use crate::model::client::{AggregatedConnections, ClientIdentity};
use crate::model::close::CloseFrame;
use crate::model::digest::compute_digest;
use crate::model::external::{LocalProcess, ProcessTable};
use crate::model::facts::{Fact, FactSource, FactSources};
use crate::model::ids::{ChannelRef, ClientId, ConnectionId, QueueId, VhostKey};
use crate::stream::CloseKind;
use crate::wire::{ConnectionInfo, FrameKind, FrameSummary, Protocol};

/// The FIN or RST that ended a connection.
#[derive(Clone, Copy, Debug)]
pub struct TcpClose {
    pub packet_ref: PacketRef,
    pub sender: Side,
    pub kind: CloseKind,
}

/// The handshake frame in which a client identifies itself: `connection.start-ok` or `open`.
#[derive(Clone, Copy)]
pub(super) struct IdentityFrame {
    pub packet_ref: PacketRef,
    pub payload_digest: u64,
}

/// The state of one connection.
pub struct Connection {
    /// The number that identifies the connection in reports. The first connection is 1.
    pub sequential_id: u64,
    pub peers: ConnectionInfo,
    pub identity: ClientIdentity,
    pub client: ClientId,
    pub server: ServerInfo,
    pub vhost_key: VhostKey,
    pub protocol: Option<Protocol>,
    pub tls: Option<Box<TlsInfo>>,
    pub handshake: Handshake,
    pub parameters: ConnectionParameters,
    /// The source of `identity`.
    pub sources: FactSources,
    /// The endpoints under which the broker's state lists the connection, once it has been joined to that state.
    pub reported_endpoints: Option<Box<PerSide<Endpoint>>>,
    pub process: Option<Arc<LocalProcess>>,
    pub stats: PerSide<DirectionStats>,
    pub channels: ChannelTable,
    /// The totals of the channels that have been evicted.
    pub aggregated: AggregatedConnections,

    /// Whether the capture starts after the authentication.
    pub is_midstream: bool,
    /// Whether the capture has the packets of only one direction.
    pub is_unidirectional: bool,
    /// The packet and the reason of the `connection.blocked` that is in effect.
    pub blocked: Option<(PacketRef, Name)>,
    /// The latest `connection.unblocked`.
    pub unblocked: Option<PacketRef>,
    /// The latest point at which publishes may have been lost without the model knowing which ones.
    pub last_possible_publish_loss: Option<PacketRef>,
    /// The latest request to delete a queue, and the channel that sent it.
    pub last_queue_deletion: Option<(PacketRef, ChannelRef)>,
    /// The exclusive queues that the broker deletes when the connection ends.
    exclusive_queues: Vec<QueueId>,

    /// The broker's frame that completed the handshake.
    pub opened: Option<PacketRef>,
    /// The first close frame, or the first one with an error if both sides sent one.
    pub close: Option<CloseFrame>,
    /// Whether the peer has responded to the close frame.
    pub has_close_ok: bool,
    pub tcp_close: Option<TcpClose>,
    /// The end of the close handshake or of the TCP connection, whichever came first.
    pub ended: Option<PacketRef>,
    /// Whether the decoder has released the connection, so that no more events can follow.
    pub is_released: bool,

    /// If this is a proxy's connection to the broker, the sequential id of the client's connection to the proxy.
    /// Frames are analyzed only on that connection.
    pub proxy_leg_of: Option<u64>,
    /// The other leg of the proxy. It is set on both legs, and is null if there is none.
    pub(crate) other_leg: ConnectionId,
    pub(super) identity_frame: Option<IdentityFrame>,
}

impl Connection {
    /// Creates a connection. `heartbeat_timeout` is the value to assume if the handshake is not in the capture.
    pub(crate) fn new(sequential_id: u64, peers: ConnectionInfo, heartbeat_timeout: Option<Duration>) -> Self {
        Self {
            sequential_id,
            peers,
            identity: ClientIdentity::default(),
            client: ClientId::default(),
            server: ServerInfo::default(),
            vhost_key: VhostKey::default(),
            protocol: None,
            tls: None,
            handshake: Handshake::default(),
            parameters: ConnectionParameters::new(heartbeat_timeout),
            sources: FactSources::default(),
            reported_endpoints: None,
            process: None,
            stats: PerSide::default(),
            channels: ChannelTable::default(),
            aggregated: AggregatedConnections::default(),
            is_midstream: false,
            is_unidirectional: false,
            blocked: None,
            unblocked: None,
            last_possible_publish_loss: None,
            last_queue_deletion: None,
            exclusive_queues: Vec::new(),
            opened: None,
            close: None,
            has_close_ok: false,
            tcp_close: None,
            ended: None,
            is_released: false,
            proxy_leg_of: None,
            other_leg: ConnectionId::default(),
            identity_frame: None,
        }
    }

    /// Returns the client's endpoint. The address in a PROXY protocol header takes precedence over the TCP peer.
    pub fn get_client_address(&self) -> Endpoint {
        self.peers.proxied_client.unwrap_or(self.peers.endpoints[Side::Client])
    }

    pub fn get_channel_ref(&self, channel_number: u16) -> ChannelRef {
        ChannelRef { connection_id: self.sequential_id, channel: channel_number, client: self.client }
    }

    pub fn is_v10(&self) -> bool {
        self.protocol.is_some_and(Protocol::is_v10)
    }

    /// Returns whether the broker is RabbitMQ or has not announced its product name.
    pub fn may_be_rabbitmq(&self) -> bool {
        self.server.product.as_ref().is_none_or(|product| **product == *b"RabbitMQ")
    }

    /// Returns the heartbeat timeout of `side` and its source, or `None` if it is unknown or heartbeats are disabled.
    #[inline]
    pub fn get_heartbeat_timeout(&self, side: Side) -> Option<(Duration, HeartbeatSource)> {
        self.parameters.heartbeat_timeouts[side].filter(|(timeout, _)| !timeout.is_zero())
    }

    /// Returns the packet since which `side` has sent no data. That is the first packet of a midstream connection on
    /// which the side has sent only TCP acknowledgements.
    pub fn get_silence_start(&self, side: Side) -> Option<PacketRef> {
        let stats = &self.stats[side];
        stats.last_data.or((self.is_midstream && stats.has_packets()).then_some(self.peers.first_packet))
    }

    /// Returns whether the handshake or the broker's state has heartbeats disabled in both directions.
    pub fn are_heartbeats_disabled(&self) -> bool {
        self.parameters.heartbeat_timeouts.iter().all(|timeout| {
            matches!(timeout, Some((Duration::ZERO, HeartbeatSource::Negotiated | HeartbeatSource::BrokerState)))
        })
    }

    /// Returns whether the capture has every frame in both directions from `since` on.
    pub fn is_gap_free_since(&self, since: PacketRef) -> bool {
        self.stats.iter().all(|stats| stats.is_gap_free_since(since))
    }

    /// Returns whether the frames of `side` have been decoded from the handshake on without losing synchronization.
    pub fn is_gap_free_from_start(&self, side: Side) -> bool {
        !self.is_midstream && self.stats[side].sync_transition_count == 0
    }

    /// Returns whether the connection uses TLS and at least one direction cannot be decrypted.
    pub fn is_undecrypted(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.get_decryption_error().is_some() || !tls.is_decrypted)
    }

    /// Returns whether the client's handshake precedes the capture or is encrypted.
    pub fn lacks_handshake(&self) -> bool {
        self.is_midstream || (self.opened.is_none() && self.is_undecrypted())
    }

    /// Returns the sources of the connection's facts, including that of the heartbeat timeout.
    pub fn get_fact_sources(&self) -> FactSources {
        let mut sources = self.sources;
        match self.parameters.heartbeat_timeouts[Side::Client] {
            Some((_, HeartbeatSource::BrokerState)) => sources.set(Fact::Heartbeat, FactSource::BrokerState),
            Some((_, HeartbeatSource::Inferred)) => sources.set(Fact::Heartbeat, FactSource::Inferred),
            _ => {}
        }
        sources
    }

    /// Looks up the owner of the client's socket in `table`, unless it is known.
    pub(crate) fn find_process(&mut self, table: &ProcessTable) {
        if self.process.is_none() {
            let endpoints = &self.peers.endpoints;
            self.process = table.get(&(endpoints[Side::Client], endpoints[Side::Broker])).cloned();
        }
    }

    /// Replaces a heartbeat timeout from the broker's state with the estimate if the broker's heartbeats contradict it.
    pub(crate) fn verify_reported_heartbeat(&mut self) {
        if let Some((timeout, HeartbeatSource::BrokerState)) = self.parameters.heartbeat_timeouts[Side::Broker]
            && let Some(estimate) = self.stats[Side::Broker].find_contradicting_timeout(timeout)
        {
            tracing::debug!(connection = self.sequential_id, "heartbeats contradict the timeout in the broker's state");
            let inferred = Some((estimate, HeartbeatSource::Inferred));
            self.parameters.heartbeat_timeouts = PerSide::new(inferred, inferred);
        }
    }

    #[inline]
    pub(crate) fn get_sync_transition_counts(&self) -> PerSide<u32> {
        PerSide::new(self.stats[Side::Client].sync_transition_count, self.stats[Side::Broker].sync_transition_count)
    }

    /// Records that `sender` has started to use `protocol`.
    pub(crate) fn record_protocol(&mut self, sender: Side, protocol: Protocol, packet_ref: PacketRef) {
        if protocol == Protocol::Tls {
            self.tls.get_or_insert_default().started[sender] = Some(packet_ref);
            return;
        }
        self.stats[sender].protocol_header.get_or_insert((protocol, packet_ref));
        if sender == Side::Client {
            self.protocol = Some(if protocol.is_v10() { Protocol::Amqp10 } else { protocol });
        }
    }

    /// Derives the protocol version from a frame of `kind`, if the protocol header is not in the capture.
    pub(crate) fn infer_protocol(&mut self, kind: FrameKind) {
        self.protocol = self.protocol.or(match kind {
            FrameKind::Method(_) | FrameKind::Header | FrameKind::Body => Some(Protocol::Amqp091),
            FrameKind::Performative(_) => Some(Protocol::Amqp10),
            _ => None,
        });
    }

    /// Returns the handshake phase that `frame` implies, or `None` if it can occur in the current phase.
    pub(crate) fn get_implied_phase(&self, frame: FrameSummary) -> Option<HandshakePhase> {
        // An AMQP 1.0 client may pipeline frames after its `open` without waiting for the broker's `open`.
        let is_pipelined = self.is_v10()
            && frame.sender == Side::Client
            && self.handshake.phase == HandshakePhase::Tuned
            && self.stats[Side::Broker].is_gap_free_since(PacketRef::default());
        self.handshake.get_implied_phase(frame.kind).filter(|&phase| !(is_pipelined && phase == HandshakePhase::Open))
    }

    /// Stores a digest of the client's `connection.start-ok` or `open`, for matching the two legs of a proxy.
    pub(crate) fn record_identity_frame(&mut self, packet_ref: PacketRef, payload: &[u8]) {
        self.identity_frame = Some(IdentityFrame { packet_ref, payload_digest: compute_digest(payload) });
    }

    /// Counts a heartbeat from `sender` and updates the inferred timeouts of both sides.
    pub(crate) fn record_heartbeat(&mut self, sender: Side, packet_ref: PacketRef) {
        let has_exact_timer = sender == Side::Broker && self.may_be_rabbitmq();
        self.stats[sender].record_heartbeat(packet_ref, has_exact_timer);
        self.verify_reported_heartbeat();
        // AMQP 0-9-1 has one timeout for both sides. Only the broker's estimate is applied to both, because a client
        // may send heartbeats more often than it must.
        let shared_estimate = self.stats[Side::Broker].get_estimated_heartbeat_timeout().filter(|_| !self.is_v10());
        for side in Side::BOTH {
            if let Some(timeout) = shared_estimate.or(self.stats[side].get_estimated_heartbeat_timeout()) {
                self.parameters.infer_heartbeat_timeout(side, timeout);
            }
        }
    }

    /// Exchanges the client and the broker, after a method has shown that their roles were guessed wrongly.
    pub(crate) fn swap_roles(&mut self) {
        self.peers.endpoints.swap();
        self.stats.swap();
    }

    /// Adds an exclusive queue. Before the list grows, it retains only the queues for which `is_present` is true.
    pub(crate) fn add_exclusive_queue(&mut self, queue_id: QueueId, is_present: impl Fn(QueueId) -> bool) {
        if self.exclusive_queues.len() == self.exclusive_queues.capacity() {
            self.exclusive_queues.retain(|&listed_id| is_present(listed_id));
        }
        if self.exclusive_queues.last() != Some(&queue_id) {
            self.exclusive_queues.push(queue_id);
        }
    }

    pub(crate) fn take_exclusive_queues(&mut self) -> Vec<QueueId> {
        std::mem::take(&mut self.exclusive_queues)
    }
}
