//! Combines findings, budget results and coverage errors into the status of a check.

use serde::Serialize;

use super::budget::BudgetResult;
use crate::base::Limit;
use crate::report::{CaptureEntry, FindingEntry, Report};
use crate::rules::Severity;

/// The overall result of a check.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Verdict")]
pub enum CheckStatus {
    /// Nothing failed and the capture is sufficient. The exit code is 0.
    Passed,
    /// A finding reached the failing severity or a budget was exceeded. The exit code is 1.
    Failed,
    /// Nothing failed, but the run was not observed completely. The exit code is 2.
    Inconclusive,
}

/// The output of `check --json`.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "Check")]
pub struct CheckResult {
    schema_version: u32,
    #[serde(rename = "verdict")]
    pub status: CheckStatus,
    /// The lowest severity at which a finding fails the check.
    fail_on: Severity,
    /// The reasons why the run was not observed completely. Any of them prevents the check from passing.
    #[serde(rename = "obstacles")]
    pub coverage_errors: Vec<String>,
    pub(super) capture: CaptureEntry,
    /// The findings, most severe first.
    pub(super) findings: Vec<FindingEntry>,
    pub(super) budgets: Vec<BudgetResult>,
}

impl CheckResult {
    /// Evaluates a run. `budgets` holds the results of each configured budget, and `coverage_errors` holds the reasons
    /// why the run was not observed completely. A failure takes precedence over a coverage error.
    pub fn new(
        report: Report,
        fail_on: Severity,
        budgets: Vec<Vec<BudgetResult>>,
        mut coverage_errors: Vec<String>,
    ) -> Self {
        let Report { schema_version, capture, findings, .. } = report;
        let budgets: Vec<_> = budgets.into_iter().flatten().collect();
        // A budget that selects nothing must not pass. Without any connection, a coverage error already states why.
        if capture.connections > 0 {
            for budget in budgets.iter().filter(|budget| budget.actual.is_none() && !budget.sampled) {
                coverage_errors
                    .push(format!("the run has nothing to measure for the budget on {}. Check its names", budget.name));
            }
        }
        for budget in budgets.iter().filter(|budget| budget.sampled && !budget.exceeded) {
            coverage_errors.push(format!(
                "the budget on {} was measured only on a sample, because more than {} messages were pending. Check a \
                 shorter run",
                budget.name,
                Limit::PendingMessages.format_value()
            ));
        }
        let status = if coverage_errors.is_empty() { CheckStatus::Passed } else { CheckStatus::Inconclusive };
        let mut result = Self { schema_version, status, fail_on, coverage_errors, capture, findings, budgets };
        if result.iter_failing_findings().next().is_some() || result.count_exceeded_budgets() > 0 {
            result.status = CheckStatus::Failed;
        }
        result
    }

    /// Iterates over the findings that reach the `fail_on` severity and are not allowed.
    pub(super) fn iter_failing_findings(&self) -> impl Iterator<Item = &FindingEntry> {
        self.findings.iter().filter(|finding| finding.severity >= self.fail_on && !finding.allowed)
    }

    pub(super) fn count_exceeded_budgets(&self) -> usize {
        self.budgets.iter().filter(|budget| budget.exceeded).count()
    }
}
