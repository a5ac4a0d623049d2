//! Renders the result of a check as text.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::result::{CheckResult, CheckStatus};
use crate::base::text::{format_count, join_items};
use crate::render::TextStyle;
use crate::render::finding::format_severity_counts;
use crate::rules::Severity;

impl CheckResult {
    /// Renders the findings, the budgets and the status. The status comes last, since a CI log is read from its end.
    pub fn render_text(&self, style: TextStyle) -> String {
        let mut text = String::new();
        for finding in &self.findings {
            _ = writeln!(text, "{}", finding.render_text(style, self.capture.get_start_time()));
        }
        for budget in &self.budgets {
            if budget.exceeded {
                _ = writeln!(text, "{}: {budget}", style.apply_severity_color(Severity::Error, "error[budget]"));
            } else {
                _ = writeln!(text, "{}: {budget}", style.apply_dim("budget"));
            }
        }
        if !self.budgets.is_empty() {
            text.push('\n');
        }
        _ = writeln!(
            text,
            "{}: {} in {} and {}",
            self.format_status(style),
            format_severity_counts(&self.findings),
            format_count(self.capture.connections, "connection"),
            format_count(self.capture.messages, "message")
        );
        text
    }

    fn format_status(&self, style: TextStyle) -> String {
        match self.status {
            CheckStatus::Passed => style.apply_bold("check passed").to_string(),
            CheckStatus::Failed => {
                let label = style.apply_severity_color(Severity::Error, "check failed");
                format!("{label} on {}", self.format_failure_causes())
            }
            CheckStatus::Inconclusive => {
                style.apply_severity_color(Severity::Warning, "check inconclusive").to_string()
            }
        }
    }

    /// Formats the ids of the failing rules and the number of exceeded budgets.
    fn format_failure_causes(&self) -> String {
        let rule_ids: BTreeSet<_> = self.iter_failing_findings().map(|finding| finding.rule.id.to_string()).collect();
        let exceeded_count = self.count_exceeded_budgets();
        let budgets = (exceeded_count > 0).then(|| format_count(exceeded_count, "budget"));
        join_items(rule_ids.into_iter().chain(budgets), ", ")
    }
}
