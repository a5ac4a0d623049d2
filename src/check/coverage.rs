//! Decides whether a capture is complete enough for `check`, `snapshot` or `diff` to succeed.

use crate::base::text::join_items;
use crate::pipeline::AnalysisStage;

/// Returns a description of why the capture cannot support a passing result, or `None` if it can.
///
/// A capture without any decoded frame is always rejected. A capture with any deficiency is
/// rejected unless `allows_incomplete`.
pub fn find_coverage_error(analysis: &AnalysisStage, allows_incomplete: bool) -> Option<String> {
    let has_frames = analysis.get_model().frame_counts.get_total() > 0;
    let deficiencies = analysis.get_coverage().list_deficiencies();
    let causes = join_items(deficiencies.iter().map(|deficiency| &deficiency.description), ", ");
    let mut fixes: Vec<_> = deficiencies.iter().map(|deficiency| deficiency.advice.as_str()).collect();
    fixes.dedup();
    match (!fixes.is_empty()).then(|| fixes.join("; ")) {
        Some(fix) if !has_frames => Some(format!("no AMQP was decoded: {causes}. Next time, {fix}")),
        None if !has_frames => Some(format!(
            "no AMQP was decoded. The capture holds {}. Check that the clients connect while it runs, on an interface \
             and a port that it covers",
            analysis.get_packet_stats().describe_other_traffic()
        )),
        Some(fix) if !allows_incomplete => Some(format!(
            "the capture is incomplete: {causes}. Next time, {fix}; or accept it with `--allow-incomplete`"
        )),
        _ => None,
    }
}
