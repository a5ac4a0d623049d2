//! The types of snapshot format 1, and the conventions for the strings that it stores.
//!
//! All collections are ordered, so equal snapshots have equal serializations. The doc comments of serialized types are
//! the descriptions that `amqpscope schema` prints.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::value_set::ValueSet;
use crate::base::Side;
use crate::rules::Severity;

pub const FORMAT_VERSION: u32 = 1;
/// The stored name of the default exchange, as RabbitMQ spells it. Its routing keys are queue names.
pub const DEFAULT_EXCHANGE: &str = "amq.default";
/// The text between a name and its virtual host. A name in the virtual host `/` has no such suffix.
pub const VHOST_SEPARATOR: &str = " in ";

/// The AMQP behavior of a run. In a name, `*` replaces a generated part. Outside the virtual host `/`, a name is
/// followed by ` in VHOST`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Snapshot {
    /// The version of the snapshot format.
    pub amqpscope_snapshot: u32,
    pub bindings: BTreeSet<BindingRecord>,
    pub clients: BTreeMap<String, ClientRecord>,
    pub exchanges: BTreeMap<String, DeclarationRecord>,
    /// The findings that depend neither on timing nor on the quality of the capture.
    pub findings: BTreeSet<FindingRecord>,
    pub queues: BTreeMap<String, DeclarationRecord>,
}

impl Snapshot {
    /// Returns whether the snapshot contains the message, connection and channel counts of `--counts`.
    pub fn has_counts(&self) -> bool {
        self.clients.values().any(|client| client.connections_opened.is_some())
    }

    pub fn remove_counts(&mut self) {
        for client in self.clients.values_mut() {
            client.connections_opened = None;
            client.channels_opened = None;
            for publish in client.publishes.values_mut().flat_map(BTreeMap::values_mut) {
                publish.messages = None;
            }
            for consume in client.consumes.values_mut() {
                consume.messages = None;
            }
        }
    }
}

/// Defines a struct whose empty fields are omitted from the file, and are empty when absent from it.
macro_rules! define_sparse_record {
    ($(#[$struct_meta:meta])* $name:ident as $schema_name:literal {
        $($(#[$field_meta:meta])* $field:ident: $field_type:ty,)*
    }) => {
        $(#[$struct_meta])*
        #[derive(Default, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        #[schemars(rename = $schema_name)]
        pub struct $name {
            $($(#[$field_meta])* #[serde(skip_serializing_if = "is_empty_collection")] pub $field: $field_type,)*
        }
    };
}

/// Returns whether `collection` has no elements. An `Option` counts as a collection of at most one.
fn is_empty_collection<T>(collection: &T) -> bool
where
    for<'a> &'a T: IntoIterator,
{
    collection.into_iter().next().is_none()
}

/// The values that each argument of a declaration, binding or consumer had, by argument name.
pub type SnapshotArguments = BTreeMap<String, ValueSet<ArgumentValue>>;
/// A client's publishes to one exchange, by routing key.
pub type PublishesByRoutingKey = BTreeMap<String, PublishRecord>;

define_sparse_record! {
    /// The declarations of a queue or an exchange.
    DeclarationRecord as "Declared" {
        arguments: SnapshotArguments,
        auto_delete: ValueSet<bool>,
        durable: ValueSet<bool>,
        exclusive: ValueSet<bool>,
        internal: ValueSet<bool>,
        r#type: ValueSet<String>,
    }
}

define_sparse_record! {
    /// The behavior of a client across all of its connections.
    ClientRecord as "Client" {
        /// The ways in which channels were closed, except for channels that ended with their connection.
        channel_ends: BTreeSet<String>,
        /// The number of channels. It is present only with `--counts`.
        channels_opened: Option<u64>,
        /// The ways in which connections ended.
        connection_ends: BTreeSet<String>,
        /// The number of connections. It is present only with `--counts`.
        connections_opened: Option<u64>,
        /// The consumers, by queue name.
        consumes: BTreeMap<String, ConsumeRecord>,
        /// The negotiated heartbeat timeout in seconds, or 0 if heartbeats are disabled.
        heartbeat: ValueSet<u64>,
        protocol: ValueSet<String>,
        /// The publishes, by exchange name and then by routing key.
        publishes: BTreeMap<String, PublishesByRoutingKey>,
    }
}

define_sparse_record! {
    /// A client's publishes to one exchange with one routing key.
    PublishRecord as "Publishing" {
        confirm_mode: ValueSet<ConfirmMode>,
        content_type: ValueSet<String>,
        delivery_mode: ValueSet<DeliveryMode>,
        /// The names of the application headers.
        headers: BTreeSet<String>,
        mandatory: ValueSet<bool>,
        /// The number of publishes. It is present only with `--counts`.
        messages: Option<u64>,
        /// The names of the properties that are set, except for those that have a key of their own.
        properties: BTreeSet<String>,
    }
}

define_sparse_record! {
    /// A client's consumers on one queue.
    ConsumeRecord as "Consuming" {
        ack_mode: ValueSet<AckMode>,
        arguments: SnapshotArguments,
        exclusive: ValueSet<bool>,
        /// The number of deliveries, excluding redeliveries. It is present only with `--counts`.
        messages: Option<u64>,
        method: ValueSet<ConsumeMethod>,
        /// The prefetch count, where 0 means unlimited. In AMQP 1.0 it is the link credit at the first delivery.
        prefetch: ValueSet<u64>,
        /// The ways in which deliveries were settled.
        settles: BTreeSet<SettlementKind>,
        /// The prefetch count that all consumers of the channel share.
        shared_prefetch: ValueSet<u64>,
    }
}

/// A binding that was created during the run.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Binding")]
pub struct BindingRecord {
    pub exchange: String,
    #[serde(rename = "to")]
    pub target: BindingTarget,
    pub key: String,
    #[serde(default, skip_serializing_if = "is_empty_collection")]
    pub arguments: SnapshotArguments,
}

/// The exchange or queue that a binding routes to.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Target")]
pub enum BindingTarget {
    Exchange(String),
    Queue(String),
}

/// The most severe finding of one rule for one client.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Found")]
pub struct FindingRecord {
    pub client: String,
    pub rule: String,
    pub severity: Severity,
}

/// The value of an argument. Tables and arrays are stored as their JSON text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "Scalar")]
pub enum ArgumentValue {
    Flag(bool),
    Number(i64),
    Text(String),
}

impl fmt::Display for ArgumentValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(flag) => flag.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => write!(f, "\"{text}\""),
        }
    }
}

/// Defines enums whose variants are spelled in lowercase, both in the file and in the messages of a diff.
macro_rules! define_keyword_enums {
    ($($name:ident as $schema_name:literal { $($variant:ident),* })*) => {$(
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::Display)]
        #[serde(rename_all = "lowercase")]
        #[strum(serialize_all = "lowercase")]
        #[schemars(rename = $schema_name)]
        pub enum $name { $($variant),* }
    )*};
}

define_keyword_enums! {
    AckMode as "AckMode" { Automatic, Manual }
    ConfirmMode as "ConfirmMode" { Confirms, None, Transactions }
    ConsumeMethod as "Method" { Polls, Subscribes }
    DeliveryMode as "DeliveryMode" { Persistent, Transient }
    SettlementKind as "Settling" { Acks, Rejects, Requeues }
}

/// The way in which a connection or a channel ended.
pub enum CloseKind {
    /// `sender` sent an AMQP close. For an error, `error` is its reply code or condition.
    Closed {
        sender: Side,
        error: Option<String>,
    },
    /// `sender` ended the TCP connection without an AMQP close. FIN and RST are not distinguished, because the choice
    /// depends on whether unread data remained.
    Dropped {
        sender: Side,
    },
    LeftOpen,
}

impl CloseKind {
    /// Returns the value that `connection_ends` or `channel_ends` stores.
    pub fn to_stored_value(&self) -> String {
        match self {
            Self::Closed { sender, error: None } => format!("closed by the {sender}"),
            Self::Closed { sender, error: Some(error) } => format!("closed by the {sender} with error {error}"),
            Self::Dropped { sender } => format!("dropped by the {sender}"),
            Self::LeftOpen => "left open".into(),
        }
    }
}

/// Removes the virtual host suffix from `stored_name`, if it has one.
pub fn strip_vhost_suffix(stored_name: &str) -> &str {
    stored_name.rsplit_once(VHOST_SEPARATOR).map_or(stored_name, |(name, _)| name)
}

/// If `stored_name` denotes a default exchange, returns its virtual host suffix, which may be empty.
pub fn strip_default_exchange(stored_name: &str) -> Option<&str> {
    stored_name.strip_prefix(DEFAULT_EXCHANGE)
}
