//! The representation of a change, and the comparisons that all parts of a snapshot share.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use serde::Serialize;

use super::tolerance::Tolerance;
use crate::base::text::{HumanCount, SanitizedText, join_items};
use crate::rules::Severity;
use crate::snapshot::format::SnapshotArguments;

/// One difference between two snapshots.
#[derive(Clone, PartialEq, Serialize, schemars::JsonSchema)]
pub struct Change {
    /// An error is a new fault, a warning is something removed or modified, and a note is something added or fixed.
    pub(super) severity: Severity,
    pub(super) message: String,
    /// The snapshot key that changed.
    field: &'static str,
    #[serde(flatten)]
    subject: ChangeSubject,
    /// The previous values, or the values that were removed.
    old: Vec<serde_json::Value>,
    /// The current values, or the values that were added.
    new: Vec<serde_json::Value>,
}

/// The names that locate a change within a snapshot.
#[derive(Clone, Default, PartialEq, Serialize, schemars::JsonSchema)]
pub struct ChangeSubject {
    pub client: Option<String>,
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
    pub queue: Option<String>,
}

impl ChangeSubject {
    pub fn from_client(client: &str) -> Self {
        Self { client: Some(client.into()), ..Self::default() }
    }
}

/// Whether an item exists only in the new snapshot or only in the old one.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Added,
    Removed,
}

impl Presence {
    /// Classifies an item that exists in exactly one of the snapshots.
    pub fn new(is_in_new_snapshot: bool) -> Self {
        if is_in_new_snapshot { Self::Added } else { Self::Removed }
    }
}

/// Formats the adverb of a message such as "orders-worker no longer connects".
impl Display for Presence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Added => "now",
            Self::Removed => "no longer",
        })
    }
}

/// Appends changes that have the same subject to a list. In every method, `field` is the snapshot key being compared.
pub struct ChangeCollector<'a> {
    changes: &'a mut Vec<Change>,
    subject: ChangeSubject,
}

impl<'a> ChangeCollector<'a> {
    pub fn new(changes: &'a mut Vec<Change>, subject: ChangeSubject) -> Self {
        Self { changes, subject }
    }

    pub fn add_change<T: Serialize>(
        &mut self,
        severity: Severity,
        field: &'static str,
        old_values: impl IntoIterator<Item = T>,
        new_values: impl IntoIterator<Item = T>,
        message: &str,
    ) {
        self.changes.push(Change {
            severity,
            // A stored snapshot can be edited to contain any text, so the names in `message` are not trusted.
            message: SanitizedText(message.as_bytes()).to_string(),
            field,
            subject: self.subject.clone(),
            old: to_json_values(old_values),
            new: to_json_values(new_values),
        });
    }

    /// Adds a change for `item`, which exists in only one snapshot. An addition is a note, and a removal is a warning.
    pub fn add_presence_change(
        &mut self,
        field: &'static str,
        item: impl Serialize,
        presence: Presence,
        message: &str,
    ) {
        let severity = match presence {
            Presence::Added => Severity::Note,
            Presence::Removed => Severity::Warning,
        };
        self.add_item_change(severity, field, item, presence, message);
    }

    /// Adds a change of `severity` for `item`, which exists in only one snapshot.
    pub fn add_item_change(
        &mut self,
        severity: Severity,
        field: &'static str,
        item: impl Serialize,
        presence: Presence,
        message: &str,
    ) {
        match presence {
            Presence::Added => self.add_change(severity, field, None, Some(item), message),
            Presence::Removed => self.add_change(severity, field, Some(item), None, message),
        }
    }

    /// Adds a change of `severity` with the text from `format_message` if the values of a setting differ.
    pub fn compare_values<T: Ord + Serialize>(
        &mut self,
        severity: Severity,
        field: &'static str,
        old: &BTreeSet<T>,
        new: &BTreeSet<T>,
        format_message: impl FnOnce() -> String,
    ) {
        if old != new {
            self.add_change(severity, field, old, new, &format_message());
        }
    }

    /// Adds a warning of the form "`label`: old -> new" if the values of a setting differ.
    pub fn compare_setting<T: Ord + Serialize + Display>(
        &mut self,
        field: &'static str,
        old: &BTreeSet<T>,
        new: &BTreeSet<T>,
        label: &str,
    ) {
        self.compare_values(Severity::Warning, field, old, new, || format!("{label}: {}", format_transition(old, new)));
    }

    /// Adds a change for each name that is in only one of `old` and `new`.
    pub fn compare_names(
        &mut self,
        field: &'static str,
        old: &BTreeSet<String>,
        new: &BTreeSet<String>,
        format_message: impl Fn(Presence, &str) -> String,
    ) {
        for name in old.symmetric_difference(new) {
            let presence = Presence::new(new.contains(name));
            self.add_presence_change(field, name, presence, &format_message(presence, name));
        }
    }

    /// Adds a warning for each argument whose values differ. `owner` describes the object that has the arguments.
    pub fn compare_arguments(&mut self, old: &SnapshotArguments, new: &SnapshotArguments, owner: &str) {
        let no_values = Default::default();
        for (name, old_values, new_values) in join_by_key(old, new) {
            let label = format!("{name} of {owner}");
            self.compare_setting(
                "arguments",
                old_values.unwrap_or(&no_values),
                new_values.unwrap_or(&no_values),
                &label,
            );
        }
    }

    /// Adds a warning if both snapshots contain the count and it changed by more than `tolerance`.
    pub fn compare_count(
        &mut self,
        field: &'static str,
        old: Option<u64>,
        new: Option<u64>,
        tolerance: Tolerance,
        label: &str,
    ) {
        if let (Some(old_count), Some(new_count)) = (old, new)
            && !tolerance.is_within(old_count, new_count)
        {
            let message = format!("{label}: {} -> {}", HumanCount(old_count), HumanCount(new_count));
            self.add_change(Severity::Warning, field, old, new, &message);
        }
    }
}

fn to_json_values(values: impl IntoIterator<Item = impl Serialize>) -> Vec<serde_json::Value> {
    values.into_iter().filter_map(|value| serde_json::to_value(value).ok()).collect()
}

/// Iterates over every key of either map in order, with its value in `old` and its value in `new`.
pub fn join_by_key<'a, K: Ord, V>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = (&'a K, Option<&'a V>, Option<&'a V>)> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    keys.into_iter().map(|key| (key, old.get(key), new.get(key)))
}

/// Formats the values of a setting before and after a change, as in "5 -> 5 and 500".
pub fn format_transition<T: Display>(old: &BTreeSet<T>, new: &BTreeSet<T>) -> String {
    format_transition_with(old, new, T::to_string)
}

/// Formats a transition as [`format_transition`] does, with `format_value` for each value.
pub fn format_transition_with<T>(old: &BTreeSet<T>, new: &BTreeSet<T>, format_value: impl Fn(&T) -> String) -> String {
    let format_values = |values: &BTreeSet<T>| {
        if values.is_empty() { "none".into() } else { join_items(values.iter().map(&format_value), " and ") }
    };
    format!("{} -> {}", format_values(old), format_values(new))
}

/// Returns the adverb for a boolean setting that has changed to `new_values`, as in "is now sometimes durable".
pub fn describe_flag_change(new_values: &BTreeSet<bool>) -> &'static str {
    match (new_values.contains(&true), new_values.contains(&false)) {
        (true, true) => "now sometimes",
        (true, false) => "now",
        (false, _) => "no longer",
    }
}
