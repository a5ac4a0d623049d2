//! The stored form of a broker's state. Field names are its keys, and doc comments are published in its JSON schema.
//!
//! The fields are an allowlist: whatever else the broker reports is never stored. Names are redacted when written.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::arguments::StateArguments;
use crate::base::{Name, Timestamp};

/// The value of `amqpscope_broker_state`. Unknown keys are rejected, so adding a key requires a new version.
pub const FORMAT_VERSION: u32 = 1;

/// The output of `broker-state`. Durations are in seconds. A value that the broker did not report is null.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BrokerState {
    /// The version of this format.
    #[serde(rename = "amqpscope_broker_state")]
    pub format_version: u32,
    /// The time at which the query started, on the clock of the host that made it.
    pub time: Option<Timestamp>,
    pub cluster_name: Option<Name>,
    pub product: Option<Name>,
    pub version: Option<Name>,
    #[serde(default)]
    pub nodes: Vec<NodeState>,
    #[serde(default)]
    pub connections: Vec<ConnectionState>,
    /// The consumers whose connection is unknown. All others are listed under their channel.
    #[serde(default)]
    pub consumers: Vec<ConsumerState>,
    #[serde(default)]
    pub queues: Vec<QueueState>,
    #[serde(default)]
    pub exchanges: Vec<ExchangeState>,
}

/// A node of the cluster.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeState {
    pub name: Name,
    /// The addresses to which its AMQP listeners are bound.
    #[serde(default)]
    pub listeners: Vec<SocketAddr>,
}

/// The AMQP version of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum StateProtocol {
    #[serde(rename = "amqp-0-9-1")]
    Amqp091,
    #[serde(rename = "amqp-1.0")]
    Amqp10,
}

/// An open AMQP connection.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConnectionState {
    /// The client's endpoint as the broker sees it, which behind a proxy or NAT is not the client's own.
    pub client_address: SocketAddr,
    pub broker_address: SocketAddr,
    pub node: Option<Name>,
    /// The time at which the connection was accepted, on the broker's clock.
    pub connected_at: Option<Timestamp>,
    pub protocol: Option<StateProtocol>,
    /// The `connection_name` client property, or else the AMQP 1.0 container id.
    pub name: Option<Name>,
    /// The `product` client property.
    pub product: Option<Name>,
    /// The `platform` client property.
    pub platform: Option<Name>,
    /// The `version` client property.
    pub version: Option<Name>,
    pub user: Option<Name>,
    pub vhost: Option<Name>,
    /// The heartbeat timeout, where 0 means disabled. In AMQP 1.0 the broker announces half of it as its idle timeout.
    pub heartbeat: Option<u32>,
    pub frame_max: Option<u32>,
    pub channel_max: Option<u16>,
    #[serde(default)]
    pub channels: Vec<ChannelState>,
}

impl ConnectionState {
    /// Returns the channel with `number`. The channels must be sorted, as they are in an `IndexedState`.
    pub fn find_channel(&self, number: u16) -> Option<&ChannelState> {
        let index = self.channels.binary_search_by_key(&number, |channel| channel.number).ok()?;
        Some(&self.channels[index])
    }
}

/// A channel in AMQP 0-9-1, or a session in AMQP 1.0.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChannelState {
    pub number: u16,
    pub confirm: Option<bool>,
    pub transactional: Option<bool>,
    /// The prefetch count of new consumers, where 0 means unlimited.
    pub prefetch: Option<u16>,
    /// The prefetch count that all consumers of the channel share.
    pub global_prefetch: Option<u16>,
    /// The number of unacknowledged deliveries at the time of the query.
    pub unacked: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub consumers: Vec<ConsumerState>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<LinkState>,
}

/// An AMQP 0-9-1 consumer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConsumerState {
    pub tag: Name,
    pub queue: Name,
    pub manual_ack: Option<bool>,
    /// The prefetch count, where 0 means unlimited.
    pub prefetch: Option<u32>,
    /// The time within which a delivery must be acknowledged.
    pub timeout: Option<f64>,
    #[serde(default)]
    pub exclusive: bool,
    #[serde(default)]
    pub arguments: StateArguments,
}

/// An AMQP 1.0 link.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LinkState {
    /// The handle, which RabbitMQ uses in both directions.
    pub handle: u32,
    pub name: Name,
    /// Whether the broker sends messages on the link.
    pub outgoing: bool,
    /// The address of the terminus at the broker.
    pub address: Option<Name>,
    /// The queue of an outgoing link.
    pub queue: Option<Name>,
    /// Whether the client settles the deliveries of an outgoing link.
    pub manual_ack: Option<bool>,
    /// The link credit at the time of the query.
    pub credit: Option<u32>,
}

/// A queue or a stream.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QueueState {
    pub vhost: Name,
    pub name: Name,
    #[serde(rename = "type")]
    pub kind: Option<Name>,
    pub durable: bool,
    pub exclusive: bool,
    pub auto_delete: bool,
    #[serde(default)]
    pub arguments: StateArguments,
    pub policy: Option<PolicyState>,
    /// The delivery limit of a quorum queue, including the broker's default.
    pub delivery_limit: Option<u32>,
    /// The number of ready messages at the time of the query.
    pub ready: Option<u32>,
}

/// The policy and the operator policy that apply to a queue or an exchange.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicyState {
    pub name: Name,
    /// The effective settings, such as `dead-letter-exchange` and `message-ttl`, in the broker's own units.
    pub definition: StateArguments,
}

/// An exchange other than the default one, with all bindings whose source it is.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExchangeState {
    pub vhost: Name,
    pub name: Name,
    #[serde(rename = "type")]
    pub kind: Option<Name>,
    pub durable: bool,
    pub auto_delete: bool,
    pub internal: bool,
    #[serde(default)]
    pub arguments: StateArguments,
    pub policy: Option<PolicyState>,
    #[serde(default)]
    pub bindings: Vec<BindingState>,
}

/// A binding of an exchange.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BindingState {
    pub key: Name,
    pub destination: Name,
    pub destination_type: DestinationType,
    #[serde(default)]
    pub arguments: StateArguments,
}

/// The kind of entity to which a binding leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DestinationType {
    Queue,
    Exchange,
}
