//! Implements `check`, the CI gate: evaluates findings, budgets and capture coverage, and renders the result.

mod budget;
mod coverage;
mod junit;
mod result;
mod selection;
mod text;

pub use budget::{Budget, BudgetResult};
pub use coverage::find_coverage_error;
pub use result::{CheckResult, CheckStatus};
pub use selection::SelectionObserver;
