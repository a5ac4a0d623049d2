//! The types that all rule groups share.
//!
//! A [`RuleGroup`] receives events with a [`RuleContext`]. It describes each detected problem as an [`Occurrence`] of a
//! [`Rule`], and the [`FindingStore`] merges occurrences with the same cause into one [`Finding`].

mod context;
mod decision_log;
mod descriptions;
mod fact_usage;
mod finding;
mod finding_scope;
mod finding_store;
mod occurrence;
mod rule;
mod rule_group;
mod settings;

pub(super) use context::{ChannelContext, ConnectionContext, EngineState, RuleContext};
pub(super) use decision_log::Decision;
pub(super) use descriptions::describe_message;
pub use finding::{Confidence, Evidence, Finding, Subject};
pub use finding_scope::{FindingScope, ValueSet};
pub(super) use finding_store::{FindingId, OccurrenceHandle};
pub use finding_store::{FindingStore, MAX_FINDING_CONNECTIONS};
pub(super) use occurrence::Occurrence;
pub(super) use rule::declare_rules;
pub use rule::{Category, Rule, Severity};
pub(super) use rule_group::RuleGroup;
pub use settings::{ConfigDuration, RuleSettings, Thresholds};
