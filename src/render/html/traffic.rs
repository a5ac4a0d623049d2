//! Renders the traffic section: charts of message rates, unacked deliveries and latencies over time.

use std::cmp::Reverse;
use std::time::Duration;

use maud::{Markup, html};

use super::axis::TimeAxis;
use super::labels::shorten_distinctly;
use super::line_chart::{ChartRenderer, ChartSeries, Scale, Stroke};
use crate::base::text::HumanDuration;
use crate::model::Model;
use crate::report::Report;
use crate::report::timeline::{LatencySummary, MAX_QUEUE_SERIES, MessageCounts, Timeline};

const MAX_BUCKETS: usize = 160;
/// The maximum length of a queue name in a legend, in characters.
const MAX_LEGEND_NAME_CHARS: usize = 32;

/// The message chart shows rates if the capture lasts at least this long, or if a bucket holds at least
/// [`MIN_MESSAGES_FOR_RATES`] messages. Otherwise it shows counts, since one message in a narrow bucket would appear as
/// a high rate.
const MIN_DURATION_FOR_RATES: Duration = Duration::from_secs(30);
const MIN_MESSAGES_FOR_RATES: u64 = 50;

/// The strokes of the per-queue series of the unacked chart. Their number limits how many queues are drawn.
const QUEUE_STROKES: [Stroke; 4] =
    [Stroke::new_dashed("c2"), Stroke::new_dashed("c3"), Stroke::new_dashed("c4"), Stroke::new_dashed("c5")];

/// Returns `None` if no chart has data.
pub fn render_section(report: &Report, model: &Model, timeline: &Timeline, axis: &TimeAxis) -> Option<Markup> {
    let view = timeline.throughput.series.build_view(axis.duration, MAX_BUCKETS);
    let renderer = ChartRenderer { findings: &report.findings, axis, step: view.step };
    let charts = [
        render_message_chart(&renderer, &view.buckets),
        render_unacked_chart(&renderer, &view.buckets, model, timeline),
        render_latency_chart(&renderer, &view.buckets),
    ];
    charts.iter().any(Option::is_some).then(|| html! { @for chart in charts.iter().flatten() { (chart) } })
}

fn render_message_chart(renderer: &ChartRenderer<'_>, buckets: &[MessageCounts]) -> Option<Markup> {
    let shows_rates = renderer.axis.duration >= MIN_DURATION_FOR_RATES
        || buckets.iter().any(|counts| counts.published + counts.delivered >= MIN_MESSAGES_FOR_RATES);
    let divisor = if shows_rates { renderer.step.as_secs_f64() } else { 1.0 };
    let build_series = |name: &str, stroke, get_count: fn(&MessageCounts) -> u64| ChartSeries {
        name: name.into(),
        stroke,
        values: buckets.iter().map(|counts| Some(get_count(counts) as f64 / divisor)).collect(),
        maxima: Vec::new(),
    };
    let series = vec![
        build_series("published", Stroke::new_solid("c1"), |counts| counts.published),
        build_series("delivered", Stroke::new_solid("c2"), |counts| counts.delivered),
        build_series("settled", Stroke::new_dashed("c3"), |counts| counts.settled),
        build_series("redelivered", Stroke::new_solid("c4"), |counts| counts.redelivered),
    ];
    let title = if shows_rates {
        "Messages a second".into()
    } else {
        format!("Messages in each {}", HumanDuration(renderer.step))
    };
    renderer.render_chart(&title, "", series, Scale::fit_linear)
}

/// Renders the total of unacked deliveries and, if several queues had any, the queues with the highest peaks.
fn render_unacked_chart(
    renderer: &ChartRenderer<'_>,
    buckets: &[MessageCounts],
    model: &Model,
    timeline: &Timeline,
) -> Option<Markup> {
    let mut queues: Vec<_> = (timeline.queues.iter())
        .filter_map(|(&id, queue_series)| Some((model.topology.queues.get(id)?, queue_series)))
        .filter(|(queue, _)| queue.peak_unacked_count > 0)
        .collect();
    queues.sort_by_key(|(queue, _)| (Reverse(queue.peak_unacked_count), &queue.name));

    let mut series = vec![build_unacked_series("all consumers".into(), Stroke::new_solid("c1"), buckets)];
    if queues.len() > 1 {
        let names: Vec<_> = queues.iter().take(QUEUE_STROKES.len()).map(|(queue, _)| queue.name.to_string()).collect();
        let labels = shorten_distinctly(names.iter().map(String::as_str), MAX_LEGEND_NAME_CHARS);
        for (((_, queue_series), stroke), name) in queues.iter().zip(QUEUE_STROKES).zip(&names) {
            let name = labels[name.as_str()].clone();
            let view = queue_series.build_view(renderer.axis.duration, MAX_BUCKETS);
            series.push(build_unacked_series(name, stroke, &view.buckets));
        }
    }
    let chart = renderer.render_chart("Unacked messages", "the most in each step", series, Scale::fit_linear)?;
    Some(html! {
        (chart)
        @if timeline.has_omitted_queues {
            p.aside {
                "The total covers every queue, but the lines of single queues are chosen among the first "
                (MAX_QUEUE_SERIES) " that had a delivery. The table of queues is not limited to those."
            }
        }
    })
}

fn build_unacked_series(name: String, stroke: Stroke, buckets: &[MessageCounts]) -> ChartSeries {
    let values = buckets.iter().map(|counts| Some(counts.peak_unacked as f64)).collect();
    ChartSeries { name, stroke, values, maxima: Vec::new() }
}

fn render_latency_chart(renderer: &ChartRenderer<'_>, buckets: &[MessageCounts]) -> Option<Markup> {
    let build_series = |name: &str, color_class, get_latency: fn(&MessageCounts) -> LatencySummary| ChartSeries {
        name: name.into(),
        stroke: Stroke::new_solid(color_class),
        values: buckets.iter().map(|counts| Some(get_latency(counts).get_mean()?.as_secs_f64())).collect(),
        maxima: buckets.iter().map(|counts| Some(get_latency(counts).get_max()?.as_secs_f64())).collect(),
    };
    let series = vec![
        build_series("publish to confirm", "c1", |counts| counts.confirm_time),
        build_series("publish to delivery", "c2", |counts| counts.wait_time),
        build_series("delivery to ack", "c3", |counts| counts.ack_time),
    ];
    let subtitle = "a dot is the mean of a step, and its whisker the worst";
    renderer.render_chart("Latency", subtitle, series, Scale::fit_logarithmic)
}
