//! Classifies a change to a setting that has one value with a risk of message loss, such as automatic acks.

use std::collections::BTreeSet;

use crate::rules::Severity;

/// The effect of a change on the risky value of a setting.
#[derive(Clone, Copy, PartialEq)]
pub enum RiskChange {
    /// The risky value is now the only value.
    Exclusive,
    /// The risky value is now one of several values.
    Partial,
    /// The risky value was replaced by other values.
    Removed,
    /// The risky value is not involved, or one of the snapshots does not record the setting.
    Unrelated,
}

impl RiskChange {
    pub fn new<T: Ord>(old: &BTreeSet<T>, new: &BTreeSet<T>, risky_value: T) -> Self {
        match (old.contains(&risky_value), new.contains(&risky_value)) {
            (_, true) if new.len() == 1 && !old.is_empty() => Self::Exclusive,
            (_, true) if new.len() > 1 => Self::Partial,
            (true, false) if !new.is_empty() => Self::Removed,
            _ => Self::Unrelated,
        }
    }

    /// Returns a note for the removal of the risk, and a warning for any other change.
    pub fn get_severity(self) -> Severity {
        if self == Self::Removed { Severity::Note } else { Severity::Warning }
    }
}
