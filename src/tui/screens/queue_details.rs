//! The text of the queues screen's two lower panes: the routes of one queue, and all exchanges and publishers.

use ratatui::text::Line;

use crate::base::Name;
use crate::base::text::{HumanCount, format_count, join_items};
use crate::render::format::{format_accuracy_suffix, format_nonzero_counts, format_seconds};
use crate::render::format::{format_auto_ack, format_prefetch_usage};
use crate::report::{
    BindingEntry, ConsumerEntry, DestinationType, ExchangeEntry, Percentiles, PublisherEntry, QueueEntry,
};
use crate::tui::theme::{ACCENT, DIM, PLAIN, SPECIAL, SUCCESS, WARNING};
use crate::tui::view_model::TopologyView;
use crate::tui::widgets::paint::{build_line, build_span, wrap_text};

/// The number of children that one tree node lists.
const MAX_BRANCHES: usize = 50;
/// The number of exchanges, and of publishers, that the topology pane lists.
const MAX_ROUTES: usize = 500;

/// Formats the declaration of `queue`, its sources and consumers, and its latencies.
pub fn format_queue_details(queue: &QueueEntry, topology: &TopologyView, width: u16) -> Vec<Line<'static>> {
    let declaration =
        queue.declared.as_ref().map_or("its declaration is not in the capture".into(), ToString::to_string);
    let mut lines = wrap_text("".into(), &declaration, DIM, width);

    let publishers = queue.publishers.iter().map(|client| {
        Line::from(vec![build_span("← ", SUCCESS), build_span(client, PLAIN), build_span("  publishes", DIM)])
    });
    let bindings = iter_queue_bindings(queue, topology);
    let dead_letter_route = format_dead_letter_route(queue);
    let branch_count =
        publishers.len() + bindings.clone().count() + usize::from(dead_letter_route.is_some()) + queue.consumers.len();
    let branches = publishers
        .chain(bindings.map(|(exchange, binding)| format_incoming_binding(exchange, binding)))
        .chain(dead_letter_route)
        .chain(queue.consumers.iter().map(format_consumer));
    lines.extend(format_branches(branch_count, branches));

    let deliveries = &queue.deliveries;
    for (label, percentiles) in [
        ("wait in queue", deliveries.wait),
        ("time to ack", deliveries.ack_time),
        ("delay asked", deliveries.requested_delay),
        ("delay seen", deliveries.observed_delay),
    ] {
        if let Some(text) = format_percentiles("", percentiles) {
            lines.push(Line::from(vec![build_span(format!("{label:<13}"), DIM), build_span(text, PLAIN)]));
        }
    }
    lines
}

/// Formats the exchanges with their bindings, followed by the publishers.
pub fn format_routes(topology: &TopologyView) -> Vec<Line<'static>> {
    let mut lines: Vec<_> = topology.exchanges.iter().take(MAX_ROUTES).flat_map(format_exchange).collect();
    lines.extend(topology.publishers.iter().take(MAX_ROUTES).flat_map(format_publisher));
    if topology.exchanges.len().max(topology.publishers.len()) > MAX_ROUTES {
        lines.push(build_line("and more; `/` narrows them down", DIM));
    }
    lines
}

fn iter_queue_bindings<'a>(
    queue: &'a QueueEntry,
    topology: &'a TopologyView,
) -> impl Iterator<Item = (&'a ExchangeEntry, &'a BindingEntry)> + Clone {
    topology
        .exchanges
        .iter()
        .filter(|exchange| Some(&exchange.broker) == queue.broker.as_ref() && exchange.vhost == queue.vhost)
        .flat_map(|exchange| {
            exchange.bindings.iter().chain(&exchange.deleted_bindings).map(move |binding| (exchange, binding))
        })
        .filter(|(_, binding)| {
            binding.destination_type == DestinationType::Queue && Some(&binding.destination) == queue.name.as_ref()
        })
}

/// Prefixes the first [`MAX_BRANCHES`] of `branch_count` lines with tree connectors. `branches` is lazy, so the
/// remaining lines are never formatted.
fn format_branches(branch_count: usize, branches: impl Iterator<Item = Line<'static>>) -> Vec<Line<'static>> {
    let mut lines: Vec<_> = branches.take(MAX_BRANCHES).collect();
    if branch_count > MAX_BRANCHES {
        lines.push(build_line(format!("and {} more", branch_count - MAX_BRANCHES), DIM));
    }
    let line_count = lines.len();
    for (index, line) in lines.iter_mut().enumerate() {
        line.spans.insert(0, build_span(if index + 1 == line_count { "└ " } else { "├ " }, DIM));
    }
    lines
}

fn format_percentiles(label: &str, percentiles: Option<Percentiles>) -> Option<String> {
    let percentiles = percentiles?;
    let Percentiles { p50, p99, max, .. } = percentiles;
    let [p50, p99, max] = [p50, p99, max].map(format_seconds);
    Some(format!("{label} p50 {p50}, p99 {p99}, max {max}{}", format_accuracy_suffix(&percentiles)))
}

fn format_incoming_binding(exchange: &ExchangeEntry, binding: &BindingEntry) -> Line<'static> {
    Line::from(vec![
        build_span("← ", SPECIAL),
        build_span(format!("exchange {}", exchange.name), PLAIN),
        build_span(format!("  key {:?} {}", binding.key, binding.arguments), DIM),
    ])
}

fn format_dead_letter_route(queue: &QueueEntry) -> Option<Line<'static>> {
    let argument = queue.declared.as_ref()?.arguments.0.get("x-dead-letter-exchange")?;
    let exchange = Name::from(argument.as_str().unwrap_or_default());
    Some(Line::from(vec![
        build_span("→ ", WARNING),
        build_span(format!("exchange {exchange:?}"), PLAIN),
        build_span("  dead letters", DIM),
    ]))
}

fn format_consumer(consumer: &ConsumerEntry) -> Line<'static> {
    let deliveries = &consumer.deliveries;
    let prefetch_usage = match format_auto_ack(consumer) {
        Some(label) => label,
        None if consumer.manual_ack.is_none() => "ack mode unknown".into(),
        None => {
            let peak = format_prefetch_usage(consumer);
            format!(
                "peak {}",
                peak.unwrap_or_else(|| format!("{} unacked", HumanCount(deliveries.peak_unacked.into())))
            )
        }
    };
    let mut statistics = vec![format!("{} delivered", HumanCount(deliveries.traffic.messages)), prefetch_usage];
    statistics.extend(format_percentiles("ack", deliveries.ack_time));
    Line::from(vec![
        build_span("→ ", ACCENT),
        build_span(&consumer.client, PLAIN),
        build_span(format!(" {}/{}  {}", consumer.connection, consumer.channel, statistics.join(", ")), DIM),
    ])
}

fn format_exchange(exchange: &ExchangeEntry) -> Vec<Line<'static>> {
    let declaration = exchange.declared.as_ref().map(|declaration| format!("  {declaration}")).unwrap_or_default();
    let mut lines = vec![Line::from(vec![
        build_span("exchange ", DIM),
        build_span(&exchange.name, SPECIAL.bold()),
        build_span(declaration, DIM),
    ])];
    let bindings = exchange.bindings.iter().map(|binding| format_outgoing_binding(exchange, binding));
    lines.extend(format_branches(bindings.len(), bindings));
    lines
}

/// For a consistent-hash exchange, the line includes the messages and keys that the destination received.
fn format_outgoing_binding(exchange: &ExchangeEntry, binding: &BindingEntry) -> Line<'static> {
    let share =
        exchange.hash_distribution.iter().find(|share| share.queue == binding.destination).map(|share| {
            format!("{} with {}", format_count(share.messages, "message"), format_count(share.keys, "key"))
        });
    Line::from(vec![
        build_span(format!("{:?} → ", binding.key), DIM),
        build_span(format!("{} {}", binding.destination_type, binding.destination), PLAIN),
        build_span(format!(" {} {}", binding.arguments, share.unwrap_or_default()), DIM),
    ])
}

fn format_publisher(publisher: &PublisherEntry) -> Vec<Line<'static>> {
    let destination = match &publisher.queue {
        Some(queue) => format!("queue {queue}"),
        None => format!("exchange {:?}", publisher.exchange),
    };
    let counts = format_nonzero_counts([
        (publisher.traffic.messages, "published"),
        (publisher.confirmed, "confirmed"),
        (publisher.nacked, "nacked"),
        (publisher.returned, "returned"),
    ]);
    let mut lines = vec![Line::from(vec![
        build_span(&publisher.client, SUCCESS.bold()),
        build_span(format!(" → {destination}"), PLAIN),
        build_span(format!("  {}", join_items(counts, ", ")), DIM),
    ])];
    let latencies: Vec<_> = [
        ("confirm", publisher.confirm_time),
        ("confirm (inferred)", publisher.inferred_confirm_time),
        ("round trip", publisher.round_trip),
    ]
    .into_iter()
    .filter_map(|(label, percentiles)| Some(build_line(format_percentiles(label, percentiles)?, DIM)))
    .collect();
    lines.extend(format_branches(latencies.len(), latencies.into_iter()));
    lines
}
