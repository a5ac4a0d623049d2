//! Collects the repairs that a source made to its input, and describes them.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::base::text::{HumanDuration, format_count};
use crate::base::wall_clock;
use crate::capture::{ClockStep, SourceNotice};

#[derive(Default)]
pub struct NoticeLog {
    first_step: Option<ClockStep>,
    step_count: u64,
    /// The names of the inputs in which text was skipped.
    inputs_with_text: BTreeSet<String>,
}

impl NoticeLog {
    /// Records the `notices` of a batch. This must precede any output of the batch's times.
    pub fn record_notices(&mut self, notices: &[SourceNotice]) {
        for notice in notices {
            match notice {
                SourceNotice::ClockStep(step) => {
                    wall_clock::register_offset(step.time.as_nanos(), step.offset_nanos);
                    tracing::info!(time = %step.time, step_nanos = step.step_nanos, "the capture's clock stepped");
                    self.first_step.get_or_insert(*step);
                    self.step_count += 1;
                }
                SourceNotice::TextSkipped { input_name } => drop(self.inputs_with_text.insert(input_name.clone())),
            }
        }
    }

    pub fn list_notes(&self) -> Vec<String> {
        let text_notes = self.inputs_with_text.iter().map(|name| {
            format!(
                "skipped text in {name}, such as a message of kubectl, ssh or tcpdump; capture without `2>&1` so that \
                 other tools can read it too"
            )
        });
        text_notes.chain(self.first_step.map(|step| self.describe_steps(step))).collect()
    }

    fn describe_steps(&self, first_step: ClockStep) -> String {
        let direction = if first_step.step_nanos < 0 { "back" } else { "forward" };
        // Rounding keeps a step that was measured as 59 min 59.999 s from being displayed as a second less.
        let size = Duration::from_nanos(first_step.step_nanos.unsigned_abs()) + Duration::from_millis(10);
        let later_steps = match self.step_count - 1 {
            0 => String::new(),
            count => format!(", and {} followed", format_count(count, "more step")),
        };
        format!(
            "the capture's clock stepped {direction} by {}, to {}{later_steps}; durations and relative times exclude this",
            HumanDuration(size),
            first_step.time
        )
    }
}
