//! The tables of the model, and the queries that span more than one of them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use slotmap::SlotMap;

use super::brokers::BrokerTable;
use super::channel::{Channel, Consumer};
use super::client::ClientTable;
use super::clock::CaptureClock;
use super::connection::{Connection, ProxyDetector};
use super::external::ProcessTable;
use super::ids::{ChannelId, ConnectionId, ConsumerId};
use super::options::ModelOptions;
use super::stats::FrameCounts;
use super::topology::Topology;
use super::trace::TraceStore;
use super::window_state::WindowState;
use crate::base::{Limit, PacketRef, Timestamp};
use crate::broker_state::IndexedState;
use crate::capture::Endpoint;

/// Everything that is known about the traffic so far. Only [`Model::apply_batch`] and
/// [`Model::apply_external_input`] change it.
#[derive(Default)]
pub struct Model {
    pub options: ModelOptions,
    pub connections: SlotMap<ConnectionId, Connection>,
    pub channels: SlotMap<ChannelId, Channel>,
    pub consumers: SlotMap<ConsumerId, Consumer>,
    pub topology: Topology,
    pub traces: TraceStore,
    pub clients: ClientTable,
    pub brokers: BrokerTable,
    pub frame_counts: FrameCounts,
    /// The number of connections so far, including evicted ones.
    pub connection_count: u64,
    /// The time of the first packet.
    pub start_time: Timestamp,
    /// The latest packet of any protocol.
    pub latest_packet: PacketRef,
    /// The latest state of the broker, if one has been supplied.
    pub broker_state: Option<Arc<IndexedState>>,
    /// The owners of the sockets that are older than a live capture.
    pub(super) startup_processes: ProcessTable,
    pub window: WindowState,
    pub(super) clock: CaptureClock,
    /// The connection in each slot of the input batches, indexed by `ConnectionSlot`.
    pub(super) connections_by_slot: Vec<ConnectionId>,
    pub(super) connections_by_sequential_id: HashMap<u64, ConnectionId>,
    /// The connections that can receive no more events but are still reported, oldest first.
    pub(super) released_connections: VecDeque<ConnectionId>,
    /// The channels whose close handshake is complete but which are still reported, oldest first.
    pub(super) closed_channels: VecDeque<ChannelId>,
    pub(super) proxy_detector: ProxyDetector,
    /// The limits that have been reported. Each is reported once.
    pub(super) limits_reached: BTreeSet<Limit>,
    /// The number of delivery tags and confirm numbers that have ever been tracked. It schedules the limit check.
    pub(super) tracked_tag_count: u64,
}

impl Model {
    pub fn new(options: ModelOptions) -> Self {
        Self { options, ..Self::default() }
    }

    /// Returns the longest time between `start` and `end` in which the capture has no packet at all.
    /// Periods shorter than one second are not recorded.
    pub fn get_longest_idle_period(&self, start: Timestamp, end: Timestamp) -> Duration {
        self.clock.get_longest_idle_period(start, end)
    }

    /// Returns the connection with `sequential_id`, or `None` if it has been evicted.
    pub fn find_connection(&self, sequential_id: u64) -> Option<&Connection> {
        self.connections.get(*self.connections_by_sequential_id.get(&sequential_id)?)
    }

    /// Returns the proxy's connection to the broker, if `connection` is a client's connection to a proxy.
    pub fn get_upstream_leg(&self, connection: &Connection) -> Option<&Connection> {
        self.connections.get(connection.other_leg).filter(|other| other.proxy_leg_of.is_some())
    }

    /// Returns whether some connection to `endpoint` has been matched with a proxy's connection to the broker.
    pub fn is_proxy_endpoint(&self, endpoint: Endpoint) -> bool {
        self.proxy_detector.proxy_endpoints.contains(&endpoint)
    }

    /// Returns whether the capture has every frame of `channel`, including its opening.
    pub fn is_channel_gap_free(&self, channel: &Channel) -> bool {
        channel.opened.is_some_and(|opened| self.is_channel_gap_free_since(channel, opened))
    }

    /// Returns whether the capture has every frame of `channel` from `since` on, and no tag was dropped at a limit.
    pub fn is_channel_gap_free_since(&self, channel: &Channel, since: PacketRef) -> bool {
        !channel.has_overflowed && self.connections[channel.connection].is_gap_free_since(since)
    }

    /// Counts the deliveries on `channel` that are known to need an ack. For an ended channel, the count is that at
    /// its end.
    pub fn count_known_unacked(&self, channel: &Channel) -> u64 {
        if channel.ended.is_some() {
            return channel.unacked_at_end;
        }
        let consumers = channel.consumers.iter().map(|&consumer_id| &self.consumers[consumer_id]);
        consumers
            .filter(|consumer| consumer.needs_ack == Some(true))
            .map(|consumer| u64::from(consumer.unacked_count))
            .sum()
    }
}
