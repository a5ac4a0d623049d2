//! Merges occurrences into findings.
//!
//! Occurrences with the same [`FindingKey`] are one finding. An occurrence is either final, and then reduced to a
//! count, or provisional, so that later packets can still revise or withdraw it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::finding::{Confidence, Finding};
use super::finding_scope::FindingScope;
use super::occurrence::Occurrence;
use super::rule::{Category, Rule, Severity};
use super::settings::RuleSettings;
use crate::base::{Limit, Timestamp};
use crate::model::{ClientId, Model};

/// The maximum length of [`Finding::connections`].
pub const MAX_FINDING_CONNECTIONS: usize = 1_000;

/// The identity of a finding.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct FindingKey {
    pub rule_id: &'static str,
    pub client: Option<ClientId>,
    /// The digest of a value that the rule chooses, such as a normalized queue name.
    pub grouping_digest: u64,
}

/// An index into `FindingStore::entries`. The public [`Finding::id`] is this index plus 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FindingId(usize);

/// Identifies a provisional occurrence. It has no effect once that occurrence is finalized or withdrawn.
#[derive(Clone, Copy, Debug)]
pub struct OccurrenceHandle {
    finding_id: FindingId,
    sequential_id: u64,
}

/// The final occurrences of a finding, reduced to their total count and one example.
#[derive(Default)]
struct FinalOccurrences {
    /// The first occurrence with the highest confidence.
    example: Option<Occurrence>,
    count: u64,
}

/// The state from which one [`Finding`] is built.
struct FindingEntry {
    rule: &'static Rule,
    regular: FinalOccurrences,
    /// Downgraded occurrences are reported only while the finding has no regular ones.
    downgraded: FinalOccurrences,
    /// The provisional occurrences by `OccurrenceHandle::sequential_id`.
    provisional: BTreeMap<u64, Occurrence>,
    /// The regular example from before the window of `--since`. It applies again if the rule updates its message.
    earlier_example: Option<Occurrence>,
    first_time: Timestamp,
    last_time: Timestamp,
    connections: BTreeSet<u64>,
    /// The latest connection that was added to `scope`. It may be beyond the capacity of `connections`.
    last_connection: Option<u64>,
    scope: Arc<FindingScope>,
}

impl FindingEntry {
    fn new(rule: &'static Rule, time: Timestamp) -> Self {
        Self {
            rule,
            regular: FinalOccurrences::default(),
            downgraded: FinalOccurrences::default(),
            provisional: BTreeMap::new(),
            earlier_example: None,
            first_time: time,
            last_time: time,
            connections: BTreeSet::new(),
            last_connection: None,
            scope: Arc::default(),
        }
    }

    fn iter_occurrences(&self) -> impl Iterator<Item = &Occurrence> {
        self.downgraded.example.iter().chain(&self.regular.example).chain(self.provisional.values())
    }

    fn add_final(&mut self, occurrence: Occurrence) {
        occurrence.subject.add_to_scope(Arc::make_mut(&mut self.scope));
        let target = if occurrence.is_downgraded() { &mut self.downgraded } else { &mut self.regular };
        target.count += occurrence.count;
        if target.example.as_ref().is_none_or(|example| example.confidence < occurrence.confidence) {
            target.example = Some(occurrence);
        }
    }

    fn add_provisional(&mut self, sequential_id: u64, occurrence: Occurrence) {
        occurrence.subject.add_to_scope(Arc::make_mut(&mut self.scope));
        self.provisional.insert(sequential_id, occurrence);
    }

    /// Sums the final and provisional occurrences whose downgrade status equals `is_downgraded`.
    fn count_occurrences(&self, is_downgraded: bool) -> u64 {
        let final_count = if is_downgraded { self.downgraded.count } else { self.regular.count };
        let provisional = self.provisional.values().filter(|occurrence| occurrence.is_downgraded() == is_downgraded);
        final_count + provisional.map(|occurrence| occurrence.count).sum::<u64>()
    }
}

/// Returns whether `occurrence` is about one of `ended_ids`, and cites nothing from `start_time` on.
fn precedes_window(occurrence: &Occurrence, (start_time, ended_ids): &(Timestamp, BTreeSet<u64>)) -> bool {
    occurrence.subject.connection.is_some_and(|id| ended_ids.contains(&id))
        && occurrence.evidence.iter().all(|evidence| evidence.packet_ref.time < *start_time)
}

/// All findings of a run, and which of them have changed.
#[derive(Default)]
pub struct FindingStore {
    settings: RuleSettings,
    /// An entry is never removed. A withdrawn finding is an entry without occurrences.
    entries: Vec<FindingEntry>,
    ids_by_key: HashMap<FindingKey, FindingId>,
    /// The findings of each rule in order of creation, up to `Limit::Findings`.
    ids_by_rule: HashMap<&'static str, Vec<FindingId>>,
    /// The number of handles that have been issued.
    handle_count: u64,
    changed_ids: BTreeSet<u32>,
    has_overflowed: bool,
    /// Whether no finding is reported, because the window of `--since` has not started.
    pub is_withholding: bool,
    /// The start of that window, and the sequential ids of the connections that had ended by then.
    window: Option<(Timestamp, BTreeSet<u64>)>,
}

impl FindingStore {
    pub(in crate::rules) fn new(settings: RuleSettings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Returns the current findings by descending severity. Within a severity, findings about the capture come last,
    /// and the order is otherwise chronological.
    pub fn list_findings(&self) -> Vec<Finding> {
        let mut findings: Vec<_> = (1..=self.entries.len() as u32).filter_map(|id| self.get(id)).collect();
        findings.sort_by_key(|finding| {
            (Reverse(finding.severity), finding.rule.category == Category::Capture, finding.first_time)
        });
        findings
    }

    /// Builds the finding whose [`Finding::id`] is `id`. Returns `None` if it has been withdrawn.
    pub fn get(&self, id: u32) -> Option<Finding> {
        let entry = self.entries.get(id.checked_sub(1)? as usize).filter(|_| !self.is_withholding)?;
        let rule = entry.rule;
        let example = entry
            .iter_occurrences()
            .min_by_key(|occurrence| (occurrence.is_downgraded(), Reverse(occurrence.confidence)))?;
        let severity = if example.is_downgraded() {
            Severity::Note
        } else {
            self.settings.severities.get(rule.id).copied().or(example.severity).unwrap_or(rule.severity)
        };
        let mut evidence = example.evidence.clone();
        evidence.sort_by_key(|evidence| evidence.packet_ref);
        evidence.dedup();
        Some(Finding {
            id,
            rule,
            severity,
            confidence: example.confidence,
            count: entry.count_occurrences(example.is_downgraded()),
            message: example.message.clone(),
            subject: example.subject.clone(),
            evidence,
            missing_evidence: example.missing_evidence.map(String::from),
            cost: example.cost.clone(),
            fix: example.fix.as_deref().unwrap_or(rule.fix).into(),
            first_time: entry.first_time,
            last_time: entry.last_time,
            connections: entry.connections.iter().copied().collect(),
            scope: entry.scope.clone(),
            is_allowed: self.settings.allowed.contains(rule.id),
        })
    }

    /// Returns the ids of the findings that were raised, updated or withdrawn since the previous call.
    pub fn take_changed_ids(&mut self) -> BTreeSet<u32> {
        std::mem::take(&mut self.changed_ids)
    }

    pub(super) fn get_settings(&self) -> &RuleSettings {
        &self.settings
    }

    pub(super) fn get_rule(&self, id: FindingId) -> &'static Rule {
        self.entries[id.0].rule
    }

    /// Returns whether any rule has exceeded `Limit::Findings`.
    pub(super) fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    pub(super) fn contains_key(&self, key: &FindingKey) -> bool {
        self.ids_by_key.contains_key(key)
    }

    /// Returns the finding to which an occurrence at `time` with `key` belongs, and extends its time range.
    ///
    /// If `key` is new and `rule` has reached `Limit::Findings`, this returns the newest finding of `rule`.
    pub(super) fn get_or_create(&mut self, rule: &'static Rule, key: FindingKey, time: Timestamp) -> FindingId {
        let id = self.ids_by_key.get(&key).copied().unwrap_or_else(|| self.create_entry(rule, key, time));
        let entry = self.get_entry_for_update(id);
        if entry.iter_occurrences().next().is_none() {
            // A finding that was withdrawn starts again without its old time range and connections.
            *entry = FindingEntry::new(rule, time);
        }
        entry.last_time = entry.last_time.max(time);
        id
    }

    fn create_entry(&mut self, rule: &'static Rule, key: FindingKey, time: Timestamp) -> FindingId {
        let rule_findings = self.ids_by_rule.entry(rule.id).or_default();
        if let Some(&newest) = rule_findings.get(Limit::Findings.get_value() - 1) {
            self.has_overflowed = true;
            return newest;
        }
        let id = FindingId(self.entries.len());
        rule_findings.push(id);
        self.entries.push(FindingEntry::new(rule, time));
        self.ids_by_key.insert(key, id);
        id
    }

    /// Marks a finding as changed, and returns its entry.
    fn get_entry_for_update(&mut self, id: FindingId) -> &mut FindingEntry {
        self.changed_ids.insert(id.0 as u32 + 1);
        &mut self.entries[id.0]
    }

    /// Adds the affected connections with `sequential_ids` to a finding, and their identities in `model` to its scope.
    pub(super) fn add_connections(
        &mut self,
        id: FindingId,
        model: &Model,
        sequential_ids: impl IntoIterator<Item = u64>,
    ) {
        let entry = &mut self.entries[id.0];
        for sequential_id in sequential_ids {
            if entry.last_connection.replace(sequential_id) == Some(sequential_id)
                || entry.connections.contains(&sequential_id)
            {
                continue;
            }
            if entry.connections.len() < MAX_FINDING_CONNECTIONS {
                entry.connections.insert(sequential_id);
            }
            if let Some(connection) = model.find_connection(sequential_id) {
                Arc::make_mut(&mut entry.scope).add_connection(connection);
            }
        }
    }

    /// Counts a repeat without a description. Returns `false`, and counts nothing, if the finding has no regular final
    /// occurrence that could describe it.
    pub(super) fn try_count_repeat(&mut self, id: FindingId) -> bool {
        let regular = &mut self.entries[id.0].regular;
        let is_described = regular.example.as_ref().is_some_and(|example| example.confidence >= Confidence::Proven);
        regular.count += u64::from(is_described);
        is_described
    }

    pub(super) fn add_final(&mut self, id: FindingId, occurrence: Occurrence) {
        if self.is_in_window(id, &occurrence) {
            self.entries[id.0].add_final(occurrence);
        }
    }

    pub(super) fn add_provisional(&mut self, finding_id: FindingId, occurrence: Occurrence) -> OccurrenceHandle {
        self.handle_count += 1;
        if self.is_in_window(finding_id, &occurrence) {
            self.entries[finding_id.0].add_provisional(self.handle_count, occurrence);
        }
        OccurrenceHandle { finding_id, sequential_id: self.handle_count }
    }

    /// Returns the rule and the current description of a provisional occurrence.
    pub(super) fn get_provisional(&self, handle: OccurrenceHandle) -> Option<(&'static Rule, &Occurrence)> {
        let entry = &self.entries[handle.finding_id.0];
        Some((entry.rule, entry.provisional.get(&handle.sequential_id)?))
    }

    /// Applies `update` to a provisional occurrence, and extends the finding's time range to `time`.
    pub(super) fn revise_provisional(
        &mut self,
        handle: OccurrenceHandle,
        time: Timestamp,
        update: impl FnOnce(Occurrence) -> Occurrence,
    ) {
        let entry = self.get_entry_for_update(handle.finding_id);
        if let Some(occurrence) = entry.provisional.remove(&handle.sequential_id) {
            entry.last_time = entry.last_time.max(time);
            entry.add_provisional(handle.sequential_id, update(occurrence));
        }
    }

    pub(super) fn remove_provisional(&mut self, handle: OccurrenceHandle) {
        self.get_entry_for_update(handle.finding_id).provisional.remove(&handle.sequential_id);
    }

    pub(super) fn finalize_provisional(&mut self, handle: OccurrenceHandle) {
        let entry = &mut self.entries[handle.finding_id.0];
        if let Some(occurrence) = entry.provisional.remove(&handle.sequential_id) {
            entry.add_final(occurrence);
        }
    }

    /// Replaces the message of the regular final occurrence that describes a finding.
    pub(super) fn set_message(&mut self, id: FindingId, message: String) {
        let entry = self.get_entry_for_update(id);
        if let Some(example) = entry.earlier_example.take().filter(|_| entry.regular.example.is_none()) {
            entry.add_final(example);
        }
        if let Some(example) = &mut entry.regular.example {
            example.message = message;
        }
    }

    /// Starts reporting, without the occurrences that are final by now. Provisional ones last unless their
    /// connection has ended, and defects of the capture still limit the diagnosis.
    pub fn start_window(&mut self, model: &Model) {
        let ended_connections = model.connections.values().filter(|connection| connection.ended.is_some());
        let ended_ids = ended_connections.map(|connection| connection.sequential_id).collect();
        let window = self.window.insert((model.get_window_start_time(), ended_ids));
        self.is_withholding = false;
        self.changed_ids = (1..=self.entries.len() as u32).collect();
        for entry in self.entries.iter_mut().filter(|entry| entry.rule.category != Category::Capture) {
            entry.earlier_example = std::mem::take(&mut entry.regular).example;
            entry.downgraded = FinalOccurrences::default();
            entry.provisional.retain(|_, occurrence| !precedes_window(occurrence, window));
        }
    }

    /// Returns whether `occurrence` is reported. A rule can raise one long after its connection has ended.
    fn is_in_window(&self, id: FindingId, occurrence: &Occurrence) -> bool {
        self.entries[id.0].rule.category == Category::Capture
            || self.window.as_ref().is_none_or(|window| !precedes_window(occurrence, window))
    }

    /// Removes all occurrences of a finding.
    pub(super) fn clear_finding(&mut self, id: FindingId) {
        let entry = self.get_entry_for_update(id);
        entry.regular = FinalOccurrences::default();
        entry.downgraded = FinalOccurrences::default();
        entry.provisional.clear();
    }
}
