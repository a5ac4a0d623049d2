//! Implements `report --follow`, which prints findings as they are raised, updated and withdrawn.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::line_writer::LineWriter;
use super::text_style::TextStyle;
use crate::base::Timestamp;
use crate::filter::{Filter, ReportRecord};
use crate::pipeline::AnalysisStage;
use crate::report::{FindingEntry, InputNames};

/// The delay before a change is printed. The broker's response, which confirms a finding, usually arrives within this
/// time, so that the finding is printed once instead of twice.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(300);
/// The minimum interval between two prints of a finding whose severity and confidence are unchanged.
const MIN_UPDATE_INTERVAL: Duration = Duration::from_secs(10);

/// The state transition of a finding that a line reports.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Change")]
pub enum FindingChange {
    Raised,
    Updated,
    Withdrawn,
}

/// One line of `report --follow --json`.
#[derive(Serialize, schemars::JsonSchema)]
pub struct FollowLine<'a> {
    event: FindingChange,
    #[serde(flatten)]
    finding: &'a FindingEntry,
}

/// The last printed state of a finding.
struct PrintedFinding {
    entry: FindingEntry,
    print_time: Instant,
}

impl PrintedFinding {
    fn has_same_classification(&self, current: &FindingEntry) -> bool {
        self.entry.severity == current.severity && self.entry.confidence == current.confidence
    }

    fn has_same_details(&self, current: &FindingEntry) -> bool {
        self.entry.count == current.count && self.entry.message == current.message && self.entry.cost == current.cost
    }
}

/// Prints changes to findings, debounced and rate-limited by wall-clock time.
pub struct FindingPrinter {
    pub writer: LineWriter,
    input_names: InputNames,
    style: TextStyle,
    filter: Filter,
    /// The time of the first unprinted change, by finding id.
    pending: BTreeMap<u32, Instant>,
    /// The findings that were printed and have not been withdrawn, by finding id.
    printed: BTreeMap<u32, PrintedFinding>,
}

impl FindingPrinter {
    pub fn new(writer: LineWriter, input_names: InputNames, style: TextStyle, filter: Filter) -> Self {
        Self { writer, input_names, style, filter, pending: BTreeMap::new(), printed: BTreeMap::new() }
    }

    /// Prints the changes that are due. If `is_final`, prints all changes regardless of delays and rate limits.
    pub fn print_changes(&mut self, analysis: &mut AnalysisStage, is_final: bool) {
        let now = Instant::now();
        for id in analysis.take_changed_findings() {
            self.pending.entry(id).or_insert(now);
        }
        let due_entries =
            self.pending.extract_if(.., |_, change_time| is_final || now - *change_time >= DEBOUNCE_DELAY);
        let due_ids: Vec<u32> = due_entries.map(|(id, _)| id).collect();

        let start_time = analysis.get_model().start_time;
        for id in due_ids {
            let Some(entry) = self.find_entry(analysis, id) else {
                if let Some(printed) = self.printed.remove(&id) {
                    self.print_change(&printed.entry, FindingChange::Withdrawn, start_time);
                }
                continue;
            };
            let change = match self.printed.get(&id) {
                None => FindingChange::Raised,
                Some(printed) if !printed.has_same_classification(&entry) => FindingChange::Updated,
                Some(printed) if printed.has_same_details(&entry) => continue,
                Some(printed) if is_final || now - printed.print_time >= MIN_UPDATE_INTERVAL => FindingChange::Updated,
                Some(_) => {
                    // The update is rate-limited, and is retried after another debounce delay.
                    self.pending.insert(id, now);
                    continue;
                }
            };
            self.print_change(&entry, change, start_time);
            self.printed.insert(id, PrintedFinding { entry, print_time: now });
        }
    }

    /// Returns the current state of the finding `id`, or `None` if it was withdrawn or does not match the filter.
    fn find_entry(&self, analysis: &AnalysisStage, id: u32) -> Option<FindingEntry> {
        let finding = analysis.get_findings().get(id)?;
        let is_selected = self.filter.matches_record(&ReportRecord::Finding(analysis.get_model(), &finding));
        is_selected.then(|| FindingEntry::new(finding, &self.input_names))
    }

    /// Prints one change. As text, an update repeats the evidence only if the severity or the confidence has changed.
    fn print_change(&mut self, finding: &FindingEntry, change: FindingChange, start_time: Timestamp) {
        if self.writer.is_json() {
            self.writer.write_json_line(&FollowLine { event: change, finding });
            return;
        }
        let style = self.style;
        let is_reclassified =
            self.printed.get(&finding.id).is_none_or(|printed| !printed.has_same_classification(finding));
        let headline = format!("{}: {}", finding.format_label(), finding.message);
        self.writer.write_line(|line| match change {
            FindingChange::Raised => write!(line, "{}", finding.render_text(style, start_time)),
            FindingChange::Updated if is_reclassified => {
                write!(line, "{} {}", style.apply_dim("updated:"), finding.render_text(style, start_time))
            }
            FindingChange::Updated => {
                let recurrence = finding.format_recurrence(start_time).map(|text| format!(" ({text})"));
                writeln!(line, "{} {headline}{}", style.apply_dim("updated:"), recurrence.unwrap_or_default())
            }
            FindingChange::Withdrawn => {
                writeln!(line, "{} {headline}", style.apply_dim("withdrawn in the light of later packets:"))
            }
        });
    }
}
