//! Connections and their channels as report data.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::units::to_seconds;
use crate::base::{Name, Side, Timestamp};
use crate::capture::Endpoint;
use crate::model::{
    Channel, ChannelMode, CloseFrame, Connection, FactSources, HeartbeatSource, LocalProcess, MessageTotals, Model,
};
use crate::tls::DecryptionError;
use crate::wire::Protocol;

/// A connection and its channels.
#[derive(Serialize, schemars::JsonSchema)]
pub struct ConnectionEntry {
    /// The id that findings, frames and messages refer to as `connection`.
    pub id: u64,
    /// The normalized connection name. A client without one is identified by its library, user and virtual host.
    pub client: String,
    pub name: Option<Name>,
    pub library: Option<Name>,
    pub library_version: Option<Name>,
    pub user: Option<Name>,
    pub vhost: Option<Name>,
    /// The client's endpoint. If the connection has a PROXY header, this is the source address in that header.
    pub client_address: Endpoint,
    /// The client's process, if it runs on the host of a live capture.
    pub process: Option<Arc<LocalProcess>>,
    pub broker_address: Endpoint,
    /// The cluster name, or the broker's address if the cluster name is unknown.
    pub broker: String,
    /// The name of the cluster node, according to the broker's state.
    pub broker_node: Option<Name>,
    pub broker_product: Option<Name>,
    pub broker_version: Option<Name>,
    pub protocol: Option<Protocol>,
    pub tls: Option<TlsEntry>,
    /// The heartbeat timeout that applies to the client, or 0 if heartbeats are disabled.
    pub heartbeat: Option<f64>,
    pub heartbeat_source: Option<HeartbeatSource>,
    pub frame_max: Option<u32>,
    pub channel_max: Option<u16>,
    pub first_packet: u64,
    pub first_time: Timestamp,
    pub joined_midstream: bool,
    #[serde(flatten)]
    pub facts: FactSources,
    /// The id of the connection whose frames a proxy forwards through this one. They are analyzed only there.
    #[serde(rename = "relay_of")]
    pub proxy_leg_of: Option<u64>,
    /// The close, or null if the connection was open at the end of the capture.
    pub end: Option<CloseEntry>,
    pub from_client: DirectionEntry,
    pub from_broker: DirectionEntry,
    #[serde(flatten)]
    pub totals: MessageTotals,
    pub peak_channels: u32,
    /// The number of evicted channels, which are included in the totals but not listed.
    #[serde(rename = "folded_channels")]
    pub evicted_channel_count: u64,
    pub channels: Vec<ChannelEntry>,
}

impl ConnectionEntry {
    pub fn new(model: &Model, connection: &Connection) -> Self {
        let channels: Vec<_> = (connection.channels.iter())
            .filter_map(|&id| model.channels.get(id))
            .map(|channel| ChannelEntry::new(model, channel))
            .collect();
        let mut totals = connection.aggregated.totals;
        for channel in &channels {
            totals += channel.totals;
        }
        let identity = connection.identity.clone();
        let server = connection.server.clone();
        let heartbeat = connection.parameters.heartbeat_timeouts[Side::Client];
        Self {
            id: connection.sequential_id,
            client: model.clients[connection.client].to_string(),
            name: identity.name,
            library: identity.library,
            library_version: identity.version,
            user: identity.user,
            vhost: identity.vhost,
            client_address: connection.get_client_address(),
            broker_address: connection.peers.endpoints[Side::Broker],
            broker: model.brokers.format_broker_name(connection.vhost_key),
            process: connection.process.clone(),
            facts: connection.get_fact_sources(),
            broker_node: server.node,
            broker_product: server.product,
            broker_version: server.version,
            protocol: connection.protocol,
            tls: TlsEntry::from_connection(connection),
            heartbeat: heartbeat.map(|(timeout, _)| to_seconds(timeout)),
            heartbeat_source: heartbeat.map(|(_, source)| source),
            frame_max: connection.parameters.frame_max[Side::Client],
            channel_max: connection.parameters.channel_max,
            first_packet: connection.peers.first_packet.packet_id.get_number(),
            first_time: connection.peers.first_packet.time,
            joined_midstream: connection.is_midstream,
            proxy_leg_of: connection.proxy_leg_of,
            end: CloseEntry::from_connection(connection),
            from_client: DirectionEntry::new(connection, Side::Client),
            from_broker: DirectionEntry::new(connection, Side::Broker),
            totals,
            peak_channels: connection.channels.peak_count,
            evicted_channel_count: connection.aggregated.channel_count,
            channels,
        }
    }
}

/// The TLS session of a connection.
#[derive(Serialize, schemars::JsonSchema)]
pub struct TlsEntry {
    pub version: Option<String>,
    pub cipher: Option<String>,
    pub server_name: Option<Name>,
    pub decrypted: bool,
    /// The reason why the session could not be decrypted.
    #[serde(rename = "obstacle")]
    pub decryption_error: Option<DecryptionError>,
    /// The fatal alert that ended the session, and its sender.
    pub alert: Option<String>,
}

impl TlsEntry {
    /// Returns `None` if `connection` does not use TLS.
    fn from_connection(connection: &Connection) -> Option<Self> {
        let tls = connection.tls.as_ref()?;
        Some(Self {
            version: tls.negotiated.map(|(version, _)| version.to_string()),
            cipher: tls.negotiated.map(|(_, cipher)| cipher.to_string()),
            server_name: tls.server_name.clone(),
            decrypted: !connection.is_undecrypted(),
            decryption_error: tls.get_decryption_error().map(|(error, _)| error),
            alert: tls.fatal_alert.map(|(sender, _, alert)| format!("{alert} from the {sender}")),
        })
    }
}

/// The traffic that one side of a connection sent.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "SideEntry")]
pub struct DirectionEntry {
    pub bytes: u64,
    pub frames: u64,
    pub heartbeats: u64,
    pub lost_bytes: u64,
    /// The longest idle period. Periods shorter than 250 ms are not measured.
    #[serde(rename = "longest_silence")]
    pub longest_idle_time: f64,
}

impl DirectionEntry {
    fn new(connection: &Connection, sender: Side) -> Self {
        let stats = &connection.stats[sender];
        Self {
            bytes: stats.byte_count,
            frames: stats.frame_count,
            heartbeats: stats.heartbeat_count,
            lost_bytes: stats.lost_byte_count,
            longest_idle_time: to_seconds(stats.longest_idle_time),
        }
    }
}

/// The close of a connection or a channel.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "Ending")]
pub struct CloseEntry {
    #[serde(rename = "by")]
    pub sender: Side,
    /// The name of the close method, or `FIN` or `RST` if TCP ended without one.
    #[serde(rename = "how")]
    pub method_name: &'static str,
    /// The reply code in AMQP 0-9-1.
    pub code: Option<u16>,
    /// The reply code and text in AMQP 0-9-1, or the error condition in AMQP 1.0.
    pub reason: Option<String>,
    pub is_error: bool,
    pub packet: u64,
    pub time: Timestamp,
    #[serde(skip)]
    is_abrupt: bool,
}

impl CloseEntry {
    fn from_close(close: &CloseFrame) -> Self {
        let reason = close.to_string();
        Self {
            sender: close.sender,
            method_name: close.method.get_name(),
            code: close.reply_code,
            reason: (!reason.is_empty()).then_some(reason),
            is_error: close.is_error(),
            packet: close.packet_ref.packet_id.get_number(),
            time: close.packet_ref.time,
            is_abrupt: false,
        }
    }

    /// Returns the AMQP close of `connection`, or its TCP close if there was no AMQP close.
    fn from_connection(connection: &Connection) -> Option<Self> {
        if let Some(close) = &connection.close {
            return Some(Self::from_close(close));
        }
        let tcp_close = connection.tcp_close?;
        Some(Self {
            sender: tcp_close.sender,
            method_name: tcp_close.kind.get_flag_name(),
            code: None,
            reason: None,
            is_error: false,
            packet: tcp_close.packet_ref.packet_id.get_number(),
            time: tcp_close.packet_ref.time,
            is_abrupt: true,
        })
    }

    /// Returns whether the TCP connection ended without an AMQP close.
    pub fn is_abrupt(&self) -> bool {
        self.is_abrupt
    }
}

impl fmt::Display for CloseEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            Some(reason) if self.is_error => write!(f, "closed by the {}: {reason}", self.sender),
            _ if self.is_abrupt => write!(f, "{} from the {}", self.method_name, self.sender),
            _ => write!(f, "closed by the {}", self.sender),
        }
    }
}

/// A channel in AMQP 0-9-1, or a session in AMQP 1.0.
#[derive(Serialize, schemars::JsonSchema)]
pub struct ChannelEntry {
    pub number: u16,
    /// The packet that opened the channel, or null if the capture does not contain it.
    pub opened_packet: Option<u64>,
    pub first_time: Timestamp,
    /// The close, or null if the channel remained open or ended with its connection.
    pub end: Option<CloseEntry>,
    pub end_time: Option<Timestamp>,
    pub mode: ChannelMode,
    /// The per-consumer prefetch count, where 0 means unlimited.
    pub prefetch: Option<u16>,
    /// The prefetch count that all consumers of the channel share.
    pub global_prefetch: Option<u16>,
    #[serde(flatten)]
    pub facts: FactSources,
    #[serde(flatten)]
    pub totals: MessageTotals,
    /// The number of unsettled deliveries when the channel or the capture ended.
    pub unacked: u64,
    /// The number of unconfirmed publishes when the channel or the capture ended.
    pub unconfirmed: u64,
    pub consumers: Vec<SubscriptionEntry>,
}

impl ChannelEntry {
    fn new(model: &Model, channel: &Channel) -> Self {
        let consumers = channel.consumers.iter().map(|&id| {
            let consumer = &model.consumers[id];
            SubscriptionEntry {
                tag: consumer.tag.clone(),
                queue: model.topology.get_queue_name(consumer.queue).cloned(),
            }
        });
        Self {
            number: channel.get_number(),
            opened_packet: channel.opened.map(|packet_ref| packet_ref.packet_id.get_number()),
            first_time: channel.first_seen.time,
            end: channel.close.as_deref().map(CloseEntry::from_close),
            end_time: channel.ended.map(|packet_ref| packet_ref.time),
            mode: channel.mode,
            prefetch: channel.prefetch,
            global_prefetch: channel.shared_prefetch,
            facts: channel.sources,
            totals: channel.totals,
            unacked: model.count_known_unacked(channel),
            unconfirmed: channel.unconfirmed_at_end.max(channel.count_unconfirmed()),
            consumers: consumers.collect(),
        }
    }
}

/// A consumer of a channel, and the queue that it consumes from.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "Subscription")]
pub struct SubscriptionEntry {
    pub tag: Name,
    pub queue: Option<Name>,
}

/// The totals of a client's evicted connections.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "FoldedEntry")]
pub struct AggregatedClientEntry {
    pub client: String,
    pub connections: u64,
    pub channels: u64,
    #[serde(flatten)]
    pub totals: MessageTotals,
}

/// Returns an entry for each client that has at least one evicted connection.
pub fn collect_aggregated_clients(model: &Model) -> Vec<AggregatedClientEntry> {
    (model.clients.iter())
        .filter(|(_, client)| client.aggregated.connection_count > 0)
        .map(|(_, client)| AggregatedClientEntry {
            client: client.key.to_string(),
            connections: client.aggregated.connection_count,
            channels: client.aggregated.channel_count,
            totals: client.aggregated.totals,
        })
        .collect()
}

/// Returns the number of channels that `connection` has had, including evicted channels.
pub fn count_channels(model: &Model, connection: &Connection) -> u64 {
    let retained_count = connection.channels.iter().filter(|&&id| model.channels.contains_key(id)).count();
    connection.aggregated.channel_count + retained_count as u64
}
