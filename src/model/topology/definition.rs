//! The properties with which a queue or an exchange was declared.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::base::text::{SanitizedText, join_items};
use crate::base::{Name, PacketRef};
use crate::broker_state::{PolicyState, StateArguments};
use crate::model::ids::ChannelRef;
use crate::wire::{Field, Items};

/// The arguments of a declaration, with credentials redacted.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
pub struct Arguments(pub BTreeMap<String, serde_json::Value>);

impl Arguments {
    pub(crate) fn new(table: Items<'_>) -> Self {
        let to_entry =
            |field: Field| Some((SanitizedText(field.name).to_string(), serde_json::to_value(field.value).ok()?));
        Self(table.filter_map(to_entry).collect())
    }

    pub fn get_text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }

    pub fn get_number(&self, name: &str) -> Option<u64> {
        self.0.get(name)?.as_u64()
    }
}

impl From<&StateArguments> for Arguments {
    fn from(arguments: &StateArguments) -> Self {
        Self(
            arguments.iter().map(|(name, value)| (SanitizedText(name.as_bytes()).to_string(), value.clone())).collect(),
        )
    }
}

impl fmt::Display for Arguments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries =
            self.0.iter().map(|(name, value)| format!("{name}={}", SanitizedText(value.to_string().as_bytes())));
        f.write_str(&join_items(entries, " "))
    }
}

/// The policy that the broker applies to a queue or an exchange.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
pub struct Policy {
    pub name: Name,
    /// The settings, whose names are those of the equivalent arguments without `x-`.
    pub definition: Arguments,
}

impl From<&PolicyState> for Policy {
    fn from(policy: &PolicyState) -> Self {
        Self { name: policy.name.clone(), definition: Arguments::from(&policy.definition) }
    }
}

/// The declared type, flags and arguments of a queue or an exchange.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
pub struct Definition {
    /// The exchange type, such as direct or topic, or the declared queue type: classic, lazy, quorum or stream.
    #[serde(rename = "type")]
    pub kind: Option<Name>,
    pub durable: bool,
    pub exclusive: bool,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: Arguments,
    /// The policy, which only the broker's state has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<Box<Policy>>,
    /// The delivery limit of a quorum queue according to the broker's state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delivery_limit: Option<u32>,
}

impl Definition {
    /// Creates a queue definition with all flags cleared. A classic queue in lazy mode gets the kind `lazy`.
    pub(crate) fn from_queue_arguments(arguments: Arguments) -> Self {
        let is_lazy = arguments.get_text("x-queue-mode") == Some("lazy");
        let kind = match arguments.get_text("x-queue-type") {
            None | Some("classic") if is_lazy => Some("lazy"),
            queue_type => queue_type,
        };
        Self { kind: kind.map(Name::from), arguments, ..Self::default() }
    }

    pub fn has_kind(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind.as_bytes())
    }

    pub(super) fn is_consistent_hash(&self) -> bool {
        self.has_kind("x-consistent-hash")
    }

    /// Returns the text `argument`, such as `x-overflow`, or else the policy's equivalent setting.
    pub fn get_text_setting(&self, argument: &str) -> Option<&str> {
        self.arguments.get_text(argument).or_else(|| self.policy.as_ref()?.definition.get_text(to_policy_key(argument)))
    }

    /// Returns the lower of the numeric `argument`, such as `x-max-length`, and the policy's equivalent setting.
    pub fn get_limit(&self, argument: &str) -> Option<u64> {
        let policy_limit =
            self.policy.as_ref().and_then(|policy| policy.definition.get_number(to_policy_key(argument)));
        self.arguments.get_number(argument).into_iter().chain(policy_limit).min()
    }

    /// Describes the result of [`Self::get_limit`], as in `x-max-length 5` or `max-length 3 from policy "bounded"`.
    pub fn describe_limit(&self, argument: &str) -> Option<String> {
        let limit = self.get_limit(argument)?;
        Some(match self.policy.as_ref().filter(|_| self.arguments.get_number(argument) != Some(limit)) {
            Some(policy) => format!("{} {limit} from policy {:?}", to_policy_key(argument), policy.name),
            None => format!("{argument} {limit}"),
        })
    }

    pub fn get_dead_letter_exchange(&self) -> Option<&str> {
        self.get_text_setting("x-dead-letter-exchange")
    }

    pub fn get_message_ttl(&self) -> Option<Duration> {
        self.get_limit("x-message-ttl").map(Duration::from_millis)
    }
}

fn to_policy_key(argument: &str) -> &str {
    argument.strip_prefix("x-").unwrap_or(argument)
}

impl fmt::Display for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(kind) = &self.kind {
            write!(f, "{kind}, ")?;
        }
        f.write_str(if self.durable { "durable" } else { "transient" })?;
        let flags = [(self.exclusive, "exclusive"), (self.auto_delete, "auto-delete"), (self.internal, "internal")];
        for (is_set, flag_name) in flags {
            if is_set {
                write!(f, ", {flag_name}")?;
            }
        }
        if !self.arguments.0.is_empty() {
            write!(f, ", {}", self.arguments)?;
        }
        if let Some(limit) = self.delivery_limit {
            write!(f, ", delivery limit {limit}")?;
        }
        if let Some(policy) = &self.policy {
            write!(f, ", policy {:?}: {}", policy.name, policy.definition)?;
        }
        Ok(())
    }
}

/// A definition with the packet and the channel that first declared it.
#[derive(Clone)]
pub struct Declaration {
    pub definition: Definition,
    pub packet_ref: PacketRef,
    pub channel_ref: ChannelRef,
}
