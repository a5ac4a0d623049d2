//! Detects the two legs of a proxy that forwards bytes unchanged, so that their frames are analyzed only once.
//!
//! The downstream leg connects the client to the proxy. The upstream leg connects the proxy to the broker.

use std::collections::VecDeque;
use std::net::IpAddr;

use foldhash::HashSet;
use slotmap::SlotMap;

use super::leg_candidates::LegCandidates;
use super::leg_matching::LegMatching;
use super::state::Connection;
use crate::base::{Limit, PacketRef, Side};
use crate::capture::Endpoint;
use crate::model::ids::ConnectionId;

type Connections = SlotMap<ConnectionId, Connection>;

const MAX_CANDIDATES: usize = 64;

/// Matches each newly opened connection with the connections that opened just before it.
#[derive(Default)]
pub struct ProxyDetector {
    /// The possible upstream legs, oldest first. An upstream leg completes its handshake before its downstream leg.
    candidates: VecDeque<ConnectionId>,
    /// The recent frames of the connections whose start is not in the capture.
    pub frame_candidates: LegCandidates,
    /// The endpoint and the upstream address of each proxy of which two legs have passed their verification.
    verified_proxies: HashSet<(Endpoint, IpAddr)>,
    /// The endpoints at which proxies accept connections.
    pub proxy_endpoints: HashSet<Endpoint>,
}

impl ProxyDetector {
    /// Marks the upstream leg of the newly opened `connection_id`, if it has one, and adds it to the candidates.
    pub fn handle_open(&mut self, connections: &mut Connections, connection_id: ConnectionId) {
        let downstream = &connections[connection_id];
        let upstream_index = self.candidates.iter().position(|&candidate_id| {
            connections.get(candidate_id).is_some_and(|candidate| is_upstream_leg(candidate, downstream))
        });
        if let Some(upstream_id) = upstream_index.and_then(|index| self.candidates.remove(index)) {
            self.link_legs(connections, connection_id, upstream_id);
        }
        if self.candidates.len() == MAX_CANDIDATES {
            self.candidates.pop_front();
        }
        self.candidates.push_back(connection_id);
    }

    /// Separates the legs if the client of `upstream_id` has sent more frames than that of its downstream leg.
    ///
    /// The handshakes of two independent clients can match by chance, but a proxy cannot forward a frame before
    /// receiving it.
    #[cold]
    pub fn verify_frame_counts(&mut self, connections: &mut Connections, upstream_id: ConnectionId, now: PacketRef) {
        let upstream = &connections[upstream_id];
        let is_consistent = connections.get(upstream.other_leg).is_some_and(|downstream| {
            let received = &downstream.stats[Side::Client];
            received.frame_count >= upstream.stats[Side::Client].frame_count || received.sync_transition_count > 0
        });
        if !is_consistent {
            self.unlink_legs(connections, upstream_id, now);
        }
    }

    /// Returns whether two other legs with the addresses of these have been verified.
    pub fn is_verified_proxy(&self, downstream: &Connection, upstream: &Connection) -> bool {
        self.verified_proxies.contains(&get_proxy_addresses(downstream, upstream))
    }

    pub fn add_verified_proxy(&mut self, downstream: &Connection, upstream: &Connection) {
        if self.verified_proxies.len() < Limit::Topology.get_value() {
            self.verified_proxies.insert(get_proxy_addresses(downstream, upstream));
        }
    }

    pub fn link_legs(&mut self, connections: &mut Connections, downstream_id: ConnectionId, upstream_id: ConnectionId) {
        let downstream = &mut connections[downstream_id];
        downstream.other_leg = upstream_id;
        let downstream_number = downstream.sequential_id;
        if self.proxy_endpoints.len() < Limit::Topology.get_value() {
            self.proxy_endpoints.insert(downstream.peers.endpoints[Side::Broker]);
        }
        let upstream = &mut connections[upstream_id];
        upstream.proxy_leg_of = Some(downstream_number);
        upstream.other_leg = downstream_id;
        tracing::debug!(
            connection = upstream.sequential_id,
            downstream = downstream_number,
            "connection is the upstream leg of a proxy; its frames are not analyzed again"
        );
    }

    /// Makes `upstream_id` an independent connection from `packet_ref` on. Its earlier frames count as missing.
    pub fn unlink_legs(&mut self, connections: &mut Connections, upstream_id: ConnectionId, packet_ref: PacketRef) {
        let upstream = &mut connections[upstream_id];
        upstream.proxy_leg_of = None;
        for side in Side::BOTH {
            upstream.stats[side].record_skipped_frames(packet_ref);
        }
        tracing::debug!(connection = upstream.sequential_id, "connection is no longer treated as the leg of a proxy");
        let downstream_id = std::mem::take(&mut upstream.other_leg);
        if let Some(downstream) = connections.get_mut(downstream_id) {
            downstream.other_leg = ConnectionId::default();
            self.proxy_endpoints.remove(&downstream.peers.endpoints[Side::Broker]);
        }
    }
}

fn get_proxy_addresses(downstream: &Connection, upstream: &Connection) -> (Endpoint, IpAddr) {
    (downstream.peers.endpoints[Side::Broker], upstream.peers.endpoints[Side::Client].get_ip())
}

impl Connection {
    /// Returns whether the frame from `sender` is analyzed on the other leg of a proxy. `offset` is 0 for the frame that
    /// was counted last, and 1 for the next.
    pub(crate) fn is_frame_copy(&self, sender: Side, offset: u64) -> bool {
        let is_analyzed =
            |matching: &LegMatching| self.stats[sender].frame_count + offset <= matching.analyzed_frame_count;
        self.proxy_leg_of.is_some()
            || (sender == Side::Broker && self.handshake.leg_matching.as_deref().is_some_and(is_analyzed))
    }

    /// Returns whether the addresses allow a proxy between this connection and `upstream`. They do not if one remote
    /// client has connected to two brokers.
    pub(crate) fn may_be_downstream_leg_of(&self, upstream: &Self) -> bool {
        let endpoints = &self.peers.endpoints;
        let client_ip = endpoints[Side::Client].get_ip();
        let is_local_client = client_ip.is_loopback() || client_ip == endpoints[Side::Broker].get_ip();
        endpoints[Side::Broker] != upstream.peers.endpoints[Side::Broker]
            && (is_local_client || client_ip != upstream.peers.endpoints[Side::Client].get_ip())
    }
}

/// Returns whether `upstream` repeats the client's handshake frames of `downstream`, each after the original and
/// before the next, towards a different endpoint.
fn is_upstream_leg(upstream: &Connection, downstream: &Connection) -> bool {
    let get_handshake = |leg: &Connection| {
        let (_, header_packet) = leg.stats[Side::Client].protocol_header?;
        Some((header_packet, leg.identity_frame?))
    };
    let Some((upstream_header, upstream_identity)) = get_handshake(upstream) else { return false };
    let Some((downstream_header, downstream_identity)) = get_handshake(downstream) else { return false };
    upstream_identity.payload_digest == downstream_identity.payload_digest
        && upstream.peers.endpoints[Side::Broker] != downstream.peers.endpoints[Side::Broker]
        && [downstream_header, upstream_header, downstream_identity.packet_ref, upstream_identity.packet_ref]
            .is_sorted()
        // An AMQP 1.0 client can begin a session before the broker's `open` arrives.
        && (upstream.channels.is_empty() || upstream.is_v10())
}
