//! The description that a rule builds for one occurrence of a problem.

use super::finding::{Confidence, Evidence, Subject};
use super::rule::Severity;
use crate::base::Name;

/// One occurrence of a problem. `RuleContext::create_occurrence` starts it, and the `with_` methods add to it.
#[derive(Clone, Debug)]
pub struct Occurrence {
    pub message: String,
    pub subject: Subject,
    pub evidence: Vec<Evidence>,
    /// The number of events that this occurrence represents.
    pub count: u64,
    pub confidence: Confidence,
    /// The reason why `confidence` is only [`Confidence::Suspected`]. It is reported with the finding.
    pub missing_evidence: Option<&'static str>,
    /// The reason why this occurrence is only a note although its evidence is complete. It is only logged.
    pub downgrade_reason: Option<&'static str>,
    /// This overrides the rule's default severity.
    pub severity: Option<Severity>,
    pub cost: Option<String>,
    /// This overrides the rule's default advice.
    pub fix: Option<String>,
}

impl Occurrence {
    pub(super) fn new(message: String, subject: Subject) -> Self {
        Self {
            message,
            subject,
            evidence: Vec::new(),
            count: 1,
            confidence: Confidence::Proven,
            missing_evidence: None,
            downgrade_reason: None,
            severity: None,
            cost: None,
            fix: None,
        }
    }

    /// Returns the reason why the occurrence is a note whatever the rule's severity, or `None` if it is not.
    pub(super) fn get_downgrade_reason(&self) -> Option<&'static str> {
        self.missing_evidence.or(self.downgrade_reason)
    }

    pub(super) fn is_downgraded(&self) -> bool {
        self.get_downgrade_reason().is_some()
    }

    /// Records that a peer reported the problem itself, for example in a close frame.
    pub fn mark_confirmed(self) -> Self {
        Self { confidence: Confidence::Confirmed, missing_evidence: None, ..self }
    }

    /// Lowers the confidence to `Suspected`, which makes the occurrence a note.
    pub fn mark_suspected(self, missing_evidence: &'static str) -> Self {
        Self { confidence: Confidence::Suspected, missing_evidence: Some(missing_evidence), ..self }
    }

    pub fn mark_suspected_if(self, condition: bool, missing_evidence: &'static str) -> Self {
        if condition { self.mark_suspected(missing_evidence) } else { self }
    }

    /// Makes the occurrence a note, because it is harmless for `reason`.
    pub fn downgrade_to_note(self, reason: &'static str) -> Self {
        Self { downgrade_reason: Some(reason), ..self }
    }

    /// Appends `evidence`, which is typically an array or an `Option`.
    pub fn with_evidence(mut self, evidence: impl IntoIterator<Item = Evidence>) -> Self {
        self.evidence.extend(evidence);
        self
    }

    pub fn with_message(self, message: String) -> Self {
        Self { message, ..self }
    }

    pub fn with_cost(self, cost: impl Into<String>) -> Self {
        Self { cost: Some(cost.into()), ..self }
    }

    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn with_count(self, count: u64) -> Self {
        Self { count, ..self }
    }

    /// Replaces the subject's channel, which is initially the channel of the current event.
    pub fn with_channel(mut self, channel_number: Option<u16>) -> Self {
        self.subject.channel = channel_number;
        self
    }

    pub fn with_queue(mut self, name: Option<&Name>) -> Self {
        self.subject.queue = name.cloned();
        self
    }

    pub fn with_tag(mut self, tag: Option<u64>) -> Self {
        self.subject.tag = tag;
        self
    }

    /// Sets the subject's exchange, unless `name` is empty and so denotes the default exchange.
    pub fn with_exchange(mut self, name: &[u8]) -> Self {
        self.subject.exchange = (!name.is_empty()).then(|| name.into());
        self
    }
}
