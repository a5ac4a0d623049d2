//! The analyzer's counts, fates and maximum latencies equal those of a reference broker under a random workload.
//!
//! The environment variable `ROUNDS` overrides the number of seeds.

mod broker;
mod clients;
mod expectation;
mod routing;
mod wire;
mod workload;

use std::path::Path;

use self::workload::{Features, Workload};
use crate::support::analysis::AnalysisHarness;
use crate::support::rng::SeededRng;

/// The number of failing seeds after which a test stops.
const MAX_FAILURE_COUNT: usize = 8;

struct TestCase {
    seed: u64,
    max_batch_size: usize,
}

impl TestCase {
    fn choose_features(&self) -> (Features, SeededRng) {
        let mut rng = SeededRng::new(self.seed);
        (Features::choose(&mut rng), rng)
    }

    /// Returns the capture of the first `step_count` steps, and the figures that the analyzer gets wrong in it.
    fn find_differences(&self, step_count: usize) -> (Vec<u8>, Vec<String>) {
        let (features, rng) = self.choose_features();
        let broker = Workload::new(rng, features, self.max_batch_size).run_steps(step_count);
        let capture = broker.capture.builder.output;
        let analysis = AnalysisHarness::new(capture.clone()).with_default_options();
        let mut differences = broker.expectation.compare_report(&analysis.get_report(""));
        // Without the bindings, nothing shows that a copy is pending.
        if !features.contains(Features::UNSEEN_TOPOLOGY) {
            differences.extend(broker.expectation.compare_fates(&analysis.get_messages("")));
        }
        (capture, differences)
    }

    /// Bisects for a shorter run that also fails, saves its capture, and describes it.
    fn describe_failure(&self, mut failing_step_count: usize) -> String {
        let mut passing_step_count = 0;
        while passing_step_count + 1 < failing_step_count {
            let step_count = usize::midpoint(passing_step_count, failing_step_count);
            let is_passing = self.find_differences(step_count).1.is_empty();
            *(if is_passing { &mut passing_step_count } else { &mut failing_step_count }) = step_count;
        }
        let (capture, differences) = self.find_differences(failing_step_count);
        let file_name = format!("accounting-{}-{}.pcap", self.max_batch_size, self.seed);
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(file_name);
        std::fs::write(&path, capture).unwrap();
        let features = self.choose_features().0;
        format!("{}: {failing_step_count} steps, {features:?}\n  {:.600}", path.display(), differences.join("\n  "))
    }
}

fn check_seeds(default_seed_count: u64, step_count: usize, max_batch_size: usize) {
    let seed_count = std::env::var("ROUNDS").map_or(default_seed_count, |rounds| rounds.parse().unwrap());
    let cases = (0..seed_count).map(|seed| TestCase { seed, max_batch_size });
    let failing_cases = cases.filter(|case| !case.find_differences(step_count).1.is_empty());
    let failures: Vec<_> =
        failing_cases.take(MAX_FAILURE_COUNT).map(|case| case.describe_failure(step_count)).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn small_workloads_match_the_reference_broker() {
    check_seeds(100, 150, 4);
}

/// Each workload has about 15,000 messages, and backlogs of thousands.
#[test]
fn large_workloads_match_the_reference_broker() {
    check_seeds(2, 200, 500);
}
