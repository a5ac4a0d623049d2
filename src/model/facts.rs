//! Records whether a fact was observed on the wire, read from the broker's state, or inferred.

use strum::IntoEnumIterator;

/// The origin of a fact, in ascending order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FactSource {
    Inferred,
    BrokerState,
    Wire,
}

/// A property that a capture lacks if it starts after the setup.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, schemars::JsonSchema, strum::EnumIter, strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Fact {
    /// The name, library, user and virtual host of a connection.
    Client,
    /// The heartbeat timeout of a connection.
    Heartbeat,
    /// Whether a channel uses confirms or transactions.
    ChannelMode,
    /// The confirm number of each publish on a channel.
    ConfirmNumbering,
    /// The queue of a consumer, or the address of a link.
    Queue,
    /// Whether a consumer acknowledges its deliveries.
    AckMode,
    /// The prefetch count of a consumer or a channel.
    Prefetch,
    /// The time within which a consumer must acknowledge a delivery.
    ConsumerTimeout,
    /// The type, flags and arguments of a queue or an exchange.
    Definition,
    /// The settings that a policy applies to a queue.
    Policy,
    /// The bindings of an exchange.
    Bindings,
    /// The number of ready messages in a queue.
    Depth,
    /// The number of unacknowledged deliveries on a channel.
    UnackedCount,
}

impl Fact {
    /// Returns the name of the fact in a sentence.
    pub fn format_name(self) -> String {
        <&str>::from(self).replace('-', " ")
    }

    fn get_mask(self) -> u16 {
        1 << self as u16
    }
}

/// The source of each fact of one entity. The values are in the entity's own fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
#[serde(into = "FactLists")]
pub struct FactSources {
    broker_state_mask: u16,
    inferred_mask: u16,
}

impl FactSources {
    /// Returns the source of `fact`, which is the wire unless another one has been set.
    #[inline]
    pub fn get(self, fact: Fact) -> FactSource {
        if self.inferred_mask & fact.get_mask() != 0 {
            FactSource::Inferred
        } else if self.broker_state_mask & fact.get_mask() != 0 {
            FactSource::BrokerState
        } else {
            FactSource::Wire
        }
    }

    pub fn is_inferred(self, fact: Fact) -> bool {
        self.get(fact) == FactSource::Inferred
    }

    #[inline]
    pub fn set(&mut self, fact: Fact, source: FactSource) {
        self.broker_state_mask &= !fact.get_mask();
        self.inferred_mask &= !fact.get_mask();
        match source {
            FactSource::Inferred => self.inferred_mask |= fact.get_mask(),
            FactSource::BrokerState => self.broker_state_mask |= fact.get_mask(),
            FactSource::Wire => {}
        }
    }

    /// Iterates over the facts that have `source`.
    pub fn iter_facts(self, source: FactSource) -> impl Iterator<Item = Fact> {
        Fact::iter().filter(move |&fact| self.get(fact) == source)
    }
}

// The doc comments are published in the JSON schema.
#[derive(serde::Serialize, schemars::JsonSchema)]
struct FactLists {
    /// The facts that were read from the broker's state and are not in the capture.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    broker_facts: Vec<Fact>,
    /// The facts that were inferred from the traffic.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    inferred_facts: Vec<Fact>,
}

impl From<FactSources> for FactLists {
    fn from(sources: FactSources) -> Self {
        Self {
            broker_facts: sources.iter_facts(FactSource::BrokerState).collect(),
            inferred_facts: sources.iter_facts(FactSource::Inferred).collect(),
        }
    }
}
