//! A finding as it is reported, with its subject and its evidence.

use std::sync::Arc;

use serde::Serialize;

use super::finding_scope::FindingScope;
use super::rule::{Rule, Severity};
use crate::base::{Name, PacketRef, Side, Timestamp};
use crate::capture::Endpoint;
use crate::model::{ChannelRef, ClientKey, FactSources, LocalProcess};

// Doc comments on this type and on `Subject` are published in the JSON schema.
/// The strength of the evidence for a finding, in ascending order.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, schemars::JsonSchema, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "kebab-case")]
pub enum Confidence {
    /// Some evidence is missing, so the finding is only a note.
    Suspected,
    /// The finding follows from a gap-free sequence of frames.
    #[default]
    Proven,
    /// A frame from the broker confirms the finding.
    Confirmed,
}

impl Confidence {
    pub fn get_name(self) -> &'static str {
        self.into()
    }
}

/// The client, connection, channel, queue and exchange to which a finding applies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, schemars::JsonSchema)]
pub struct Subject {
    /// The connection's name without its generated parts, or else its library, user and virtual host.
    pub client: Option<String>,
    /// The key from which `client` is formatted.
    #[serde(skip)]
    pub client_key: Option<ClientKey>,
    /// The connection's name as the client sent it.
    pub name: Option<Name>,
    pub library: Option<Name>,
    pub address: Option<Endpoint>,
    /// The client's process, if it runs on the host of a live capture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<Arc<LocalProcess>>,
    pub connection: Option<u64>,
    pub channel: Option<u16>,
    pub queue: Option<Name>,
    pub exchange: Option<Name>,
    #[serde(flatten)]
    pub facts: FactSources,
    /// The one delivery that the finding is about, where that is not evident from the frame that raised it.
    #[serde(skip)]
    pub tag: Option<u64>,
}

impl Subject {
    pub(super) fn add_to_scope(&self, scope: &mut FindingScope) {
        scope.addresses.insert(self.address.as_ref());
        scope.channels.insert(self.channel.as_ref());
        scope.queues.insert(self.queue.as_ref());
        scope.exchanges.insert(self.exchange.as_ref());
    }
}

/// A packet that proves part of a finding.
#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub packet_ref: PacketRef,
    pub sender: Side,
    /// The sequential id of the packet's connection.
    pub connection: Option<u64>,
    pub channel: Option<u16>,
    /// The display name of a method, a frame type or a TCP event.
    pub label: &'static str,
    pub detail: String,
    /// The delivery tag or confirm number that the frame carries.
    pub tag: Option<u64>,
    /// Whether the frame is a `connection.close` or a `channel.close`.
    pub is_close_method: bool,
}

impl Evidence {
    /// Attributes the evidence to `channel_ref` instead of the connection and channel of the current event.
    pub(in crate::rules) fn with_channel_ref(self, channel_ref: ChannelRef) -> Self {
        Self { connection: Some(channel_ref.connection_id), channel: Some(channel_ref.channel), ..self }
    }

    /// Attributes the evidence to another channel of the same connection.
    pub(in crate::rules) fn with_channel(self, channel_number: u16) -> Self {
        Self { channel: Some(channel_number), ..self }
    }

    pub(in crate::rules) fn with_tag(self, tag: u64) -> Self {
        Self { tag: Some(tag), ..self }
    }

    pub(in crate::rules) fn with_detail_suffix(self, suffix: &str) -> Self {
        Self { detail: self.detail + suffix, ..self }
    }
}

/// All occurrences of one rule that have the same cause. The texts and the evidence describe one of them.
#[derive(Clone, Debug)]
pub struct Finding {
    /// Findings are numbered from 1. The id does not change when the finding is updated.
    pub id: u32,
    pub rule: &'static Rule,
    pub severity: Severity,
    pub confidence: Confidence,
    /// The number of occurrences.
    pub count: u64,
    pub message: String,
    pub subject: Subject,
    /// The evidence in chronological order.
    pub evidence: Vec<Evidence>,
    /// The reason why `confidence` is only [`Confidence::Suspected`].
    pub missing_evidence: Option<String>,
    /// The consequence for the application.
    pub cost: Option<String>,
    pub fix: String,
    pub first_time: Timestamp,
    pub last_time: Timestamp,
    /// The sequential ids of the affected connections, up to `MAX_FINDING_CONNECTIONS`.
    pub connections: Vec<u64>,
    pub scope: Arc<FindingScope>,
    /// Whether the configuration or `--allow` exempts the rule from failing `check`.
    pub is_allowed: bool,
}
