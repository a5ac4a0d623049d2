//! Renders the result of a check as JUnit XML.
//!
//! Every rule is a test case in every run, with or without findings, so that a CI system can track its history.

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::budget::BudgetResult;
use super::result::CheckResult;
use crate::base::text::join_items;
use crate::render::TextStyle;
use crate::rules::{self, Rule};

impl CheckResult {
    /// Renders one test suite each for the capture coverage, the rules and, if there are any, the budgets.
    pub fn render_junit(&self) -> String {
        let rule_cases = rules::list_rules().into_iter().map(|rule| self.build_rule_case(rule));
        let mut report = Report::new("amqpscope");
        report.add_test_suite(build_suite("amqpscope.run", [self.build_coverage_case()]));
        report.add_test_suite(build_suite("amqpscope.rules", rule_cases));
        if !self.budgets.is_empty() {
            report.add_test_suite(build_suite("amqpscope.budgets", self.budgets.iter().map(build_budget_case)));
        }
        report.to_string().expect("serializing JUnit XML to a string cannot fail")
    }

    fn build_coverage_case(&self) -> TestCase {
        let status = match self.coverage_errors.first() {
            Some(first_error) => {
                build_non_success_status(NonSuccessKind::Error, first_error, &self.coverage_errors.join("\n"))
            }
            None => TestCaseStatus::success(),
        };
        TestCase::new("the whole run was seen", status)
    }

    /// Builds a case that fails if a finding of `rule` fails the check, and is otherwise skipped if one is allowed.
    fn build_rule_case(&self, rule: &Rule) -> TestCase {
        let findings: Vec<_> = self.findings.iter().filter(|finding| finding.rule.id == rule.id).collect();
        let start_time = self.capture.get_start_time();
        let text =
            join_items(findings.iter().map(|finding| finding.render_text(TextStyle::default(), start_time)), "\n");
        if let Some(finding) = self.iter_failing_findings().find(|finding| finding.rule.id == rule.id) {
            return TestCase::new(rule.id, build_non_success_status(NonSuccessKind::Failure, &finding.message, &text));
        }
        let mut case = TestCase::new(rule.id, TestCaseStatus::success());
        if findings.iter().any(|finding| finding.allowed) {
            case.status = TestCaseStatus::skipped();
            case.status.set_message("allowed");
        }
        if !findings.is_empty() {
            case.set_system_out(text);
        }
        case
    }
}

/// Builds a suite whose `name` is also the class name of its `cases`.
fn build_suite(name: &str, cases: impl IntoIterator<Item = TestCase>) -> TestSuite {
    let mut suite = TestSuite::new(name);
    for mut case in cases {
        case.set_classname(name);
        suite.add_test_case(case);
    }
    suite
}

/// Builds a case that fails if `budget` was exceeded, and is an error if it could not be measured completely.
fn build_budget_case(budget: &BudgetResult) -> TestCase {
    let text = budget.to_string();
    let status = match budget.actual {
        None => build_non_success_status(NonSuccessKind::Error, &text, &text),
        Some(_) if budget.exceeded => build_non_success_status(NonSuccessKind::Failure, &text, &text),
        Some(_) if budget.sampled => build_non_success_status(NonSuccessKind::Error, &text, &text),
        Some(_) => TestCaseStatus::success(),
    };
    TestCase::new(&budget.name, status)
}

fn build_non_success_status(kind: NonSuccessKind, message: &str, description: &str) -> TestCaseStatus {
    let mut status = TestCaseStatus::non_success(kind);
    status.set_message(message).set_description(description);
    status
}
