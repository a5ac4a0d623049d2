//! The static definition of a rule: its id, its default severity and its explanation.

use std::fmt;

use serde::{Deserialize, Serialize};

// Doc comments on this type are published in the JSON schema.
/// The severity of a finding, in ascending order.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "kebab-case")]
pub enum Severity {
    /// The finding is advice, or a fact about the capture.
    Note,
    /// The traffic shows a harmful effect.
    Warning,
    /// A peer violated the protocol or refused an operation.
    Error,
}

impl Severity {
    /// All severities in descending order.
    pub const ALL: [Self; 3] = [Self::Error, Self::Warning, Self::Note];

    pub fn get_name(self) -> &'static str {
        self.into()
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.get_name())
    }
}

/// A section of the rule reference. The sections are printed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Category {
    Core,
    Consumers,
    Publishers,
    /// Rules about topology, the use of connections and channels, and TCP.
    Usage,
    /// Rules about the completeness of the capture. Their findings are not grouped by client.
    Capture,
}

impl Category {
    pub fn get_title(self) -> &'static str {
        match self {
            Self::Core => "Acks, heartbeats, refusals and framing",
            Self::Consumers => "Consumers",
            Self::Publishers => "Publishers",
            Self::Usage => "Topology, habits and transport",
            Self::Capture => "The capture itself",
        }
    }
}

/// A kind of problem that the analyzer detects. Rules are declared with `declare_rules!` and compared by `id`.
#[derive(Debug)]
pub struct Rule {
    /// The name in reports, options and configuration files. It must never change.
    pub id: &'static str,
    /// The default severity, which the configuration or an occurrence can override.
    pub severity: Severity,
    pub category: Category,
    /// Whether timing alone can decide if a run of a program raises the rule. Snapshots omit such rules.
    pub is_nondeterministic: bool,
    /// Whether the rule measures from publishes that it does not cite, so that `extract` must include their
    /// connections.
    pub needs_publishers: bool,
    /// The condition under which the rule is raised.
    pub when: &'static str,
    /// The consequences and the usual causes.
    pub why: &'static str,
    /// The default advice, which an occurrence can override.
    pub fix: &'static str,
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Serialize for Rule {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.id)
    }
}

crate::base::schema_of_string!(Rule);

/// Declares a static [`Rule`] for each entry, and `RULES`, which lists them for the catalog.
///
/// An entry is `NAME = "id", Severity, Category { when, why, fix }`. The category can be followed by the flag
/// `nondeterministic`, and that by the flag `needs_publishers`.
macro_rules! declare_rules {
    (@has_flag) => { false };
    (@has_flag $flag:ident) => { true };
    ($($name:ident = $id:literal, $severity:ident, $category:ident
        $(, $nondeterministic:ident $(, $publishers:ident)?)? {
        when: $when:literal, why: $why:literal, fix: $fix:literal,
    })*) => {
        $(pub(super) static $name: $crate::rules::Rule = $crate::rules::Rule {
            id: $id,
            severity: $crate::rules::Severity::$severity,
            category: $crate::rules::Category::$category,
            is_nondeterministic: declare_rules!(@has_flag $($nondeterministic)?),
            needs_publishers: declare_rules!(@has_flag $($($publishers)?)?),
            when: $when,
            why: $why,
            fix: $fix,
        };)*

        pub(super) static RULES: &[&$crate::rules::Rule] = &[$(&$name),*];
    };
}
pub(in crate::rules) use declare_rules;
