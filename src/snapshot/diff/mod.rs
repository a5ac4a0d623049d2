//! Compares two snapshots and describes each difference in a sentence.

mod change;
mod clients;
mod findings;
mod publishes;
mod risk;
mod tolerance;
mod topology;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;

pub use change::Change;
use serde::Serialize;
pub use tolerance::Tolerance;

use super::format::{FindingRecord, Snapshot};
use crate::base::text::format_count;
use crate::render::TextStyle;
use crate::report::SCHEMA_VERSION;
use crate::rules::Severity;

/// The output of `diff --json`.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "Diff")]
pub struct SnapshotDiff {
    schema_version: u32,
    /// The changes, most severe first.
    pub changes: Vec<Change>,
}

impl SnapshotDiff {
    /// Compares `old` with `new`. A count is compared within `tolerance`, and only if both snapshots contain it.
    ///
    /// `finding_messages` holds the messages of the findings of `new`, if it was built from packets.
    pub fn new(
        old: &Snapshot,
        new: &Snapshot,
        finding_messages: &BTreeMap<FindingRecord, String>,
        tolerance: Tolerance,
    ) -> Self {
        // Within a severity, an error or a warning about a finding comes first, since it explains the changes that
        // result from it. A note about a finding comes last, since it only repeats another change.
        let finding_changes = findings::compare_findings(&old.findings, &new.findings, finding_messages);
        let (finding_notes, mut changes): (Vec<_>, Vec<_>) =
            finding_changes.into_iter().partition(|change| change.severity == Severity::Note);
        changes.extend(clients::compare_clients(&old.clients, &new.clients, tolerance));
        changes.extend(topology::compare_topology(old, new));
        changes.extend(finding_notes);
        changes.sort_by_key(|change| Reverse(change.severity));
        Self { schema_version: SCHEMA_VERSION, changes }
    }

    /// Renders a line for each change, followed by a summary.
    pub fn render_text(&self, style: TextStyle) -> String {
        let mut text = String::new();
        for Change { severity, message, .. } in &self.changes {
            _ = writeln!(text, "{} {message}", style.apply_severity_color(*severity, format!("{severity}:")));
        }
        if !self.changes.is_empty() {
            text.push('\n');
        }
        _ = writeln!(text, "{}", style.apply_bold(self.format_summary()));
        text
    }

    /// Renders a heading and a table of the changes in GitHub Flavored Markdown.
    pub fn render_markdown(&self) -> String {
        let mut text = format!("### amqpscope: {}\n", self.format_summary());
        if !self.changes.is_empty() {
            text += "\n| Severity | Change |\n|---|---|\n";
        }
        for Change { severity, message, .. } in &self.changes {
            _ = writeln!(text, "| {severity} | {} |", escape_markdown(message));
        }
        text
    }

    fn format_summary(&self) -> String {
        match self.changes.len() {
            0 => "no change in AMQP behaviour".into(),
            count => format!("{} in AMQP behaviour", format_count(count, "change")),
        }
    }
}

/// Escapes `text`, so that no name from the wire is interpreted as markup, a link, a mention or an issue reference.
fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '&' | '|' | '~' | '$' => escaped.extend(['\\', character]),
            // Mentions and references are detected after backslash escapes are resolved, but not across a comment.
            '@' | '#' => {
                escaped.push(character);
                escaped.push_str("<!---->");
            }
            _ => escaped.push(character),
        }
    }
    escaped.replace("://", "\\://").replace("www.", "www\\.")
}

#[cfg(test)]
mod tests {
    use super::escape_markdown;

    #[test]
    fn escapes_markup_links_and_mentions() {
        assert_eq!(escape_markdown("a|<b>[c](http://d) @e order.*"), r"a\|\<b>\[c\](http\://d) @<!---->e order.\*");
    }
}
