//! Formats the report values that the text report, the HTML report and the UI have in common.

use std::time::Duration;

use crate::base::text::{HumanCount, HumanDuration, format_count, join_items};
use crate::base::{Name, Timestamp};
use crate::model::{ChannelMode, Fact};
use crate::report::BrokerStateEntry;
use crate::report::{CaptureEntry, ChannelEntry, ConnectionEntry, ConsumerEntry, Percentiles, QueueEntry};

/// The hint that is shown when a capture contains no AMQP.
pub const NO_AMQP_ADVICE: &str =
    "Without `--port`, AMQP is recognised on any TCP port. Check the interface and the filter of the capture.";

/// With more input files than this, their number is shown instead of their names.
const MAX_LISTED_SOURCES: usize = 3;

/// Formats the offset of `time` from `start_time` with millisecond precision, as in `+1.250s`.
pub fn format_time_offset(time: Timestamp, start_time: Timestamp) -> String {
    format!("+{:.3}s", time.duration_since(start_time).as_secs_f64())
}

/// Formats a duration that a report stores as `seconds`. Rounding to microseconds restores the original value.
pub fn format_seconds(seconds: f64) -> HumanDuration {
    HumanDuration(Duration::from_micros((seconds * 1e6).round() as u64))
}

/// Formats `percentiles` as "p50 / p99 / max", or as an empty string if there are none.
pub fn format_percentiles(percentiles: Option<Percentiles>) -> String {
    let Some(percentiles) = percentiles else { return String::new() };
    let Percentiles { p50, p99, max, .. } = percentiles;
    join_items([p50, p99, max].map(format_seconds), " / ") + &format_accuracy_suffix(&percentiles)
}

/// Formats the suffix that says why the figures of `percentiles` are not exact. It is empty if they are.
pub fn format_accuracy_suffix(percentiles: &Percentiles) -> String {
    match percentiles.sampled {
        Some(1) => " (incomplete)".into(),
        Some(interval) => format!(" (sampled 1 in {})", HumanCount(interval.into())),
        None if percentiles.ambiguous.is_some() => " (matched by order)".into(),
        None => String::new(),
    }
}

/// Formats each pair of a nonzero count and a label, as in "12 published".
pub fn format_nonzero_counts<'a>(counts: impl IntoIterator<Item = (u64, &'a str)>) -> impl Iterator<Item = String> {
    counts.into_iter().filter(|&(count, _)| count > 0).map(|(count, label)| format!("{} {label}", HumanCount(count)))
}

/// Formats the names of the inputs of `capture`.
pub fn format_sources(capture: &CaptureEntry) -> String {
    if capture.sources.len() > MAX_LISTED_SOURCES {
        format_count(capture.sources.len(), "file")
    } else {
        capture.sources.join(", ")
    }
}

/// Formats the `name` and `version` of a client library or broker. Returns `None` if `name` is unknown.
pub fn format_product_version(name: &Option<Name>, version: &Option<Name>) -> Option<String> {
    let name = name.as_ref()?;
    Some(match version {
        Some(version) => format!("{name} {version}"),
        None => name.to_string(),
    })
}

/// Formats the TLS version of `connection` and whether it remained encrypted. Returns `None` without TLS.
pub fn format_tls(connection: &ConnectionEntry) -> Option<String> {
    let tls = connection.tls.as_ref()?;
    let version = tls.version.as_deref().unwrap_or("TLS");
    Some(if tls.decrypted { version.into() } else { format!("{version}, not decrypted") })
}

pub fn format_queue_name(name: Option<&Name>) -> String {
    name.map_or("(unknown queue)".into(), Name::to_string)
}

/// Formats the suffix " in VHOST" for the name of `queue`. Returns `None` if its virtual host is `/` or unknown.
pub fn format_vhost_suffix(queue: &QueueEntry) -> Option<String> {
    let vhost = queue.vhost.as_ref()?;
    (&vhost[..] != b"/").then(|| format!(" in {vhost}"))
}

/// Formats the mode of `channel` if it uses publisher confirms or transactions.
pub fn format_channel_mode(channel: &ChannelEntry) -> Option<String> {
    let suffix = if channel.facts.is_inferred(Fact::ConfirmNumbering) { " (numbers inferred)" } else { "" };
    matches!(channel.mode, ChannelMode::Confirms | ChannelMode::Transactions)
        .then(|| format!("{}{suffix}", channel.mode.as_str()))
}

/// Formats the peak of unacked deliveries of `consumer` with its prefetch limit, as in "8 of 10". Returns `None` unless
/// it has a limit.
pub fn format_prefetch_usage(consumer: &ConsumerEntry) -> Option<String> {
    let prefetch = consumer.prefetch.filter(|&prefetch| prefetch > 0)?;
    let suffix = if consumer.facts.is_inferred(Fact::Prefetch) { " (inferred)" } else { "" };
    Some(format!("{} of {prefetch}{suffix}", consumer.deliveries.peak_unacked))
}

/// Formats the ack mode of `consumer` if it is automatic.
pub fn format_auto_ack(consumer: &ConsumerEntry) -> Option<String> {
    let label = if consumer.facts.is_inferred(Fact::AckMode) { "no-ack (inferred)" } else { "no-ack" };
    (consumer.manual_ack == Some(false)).then(|| label.into())
}

/// Formats the mode, the prefetch count and the nonzero message counts of `channel`.
pub fn format_channel_activity(channel: &ChannelEntry) -> String {
    let mut parts = Vec::from_iter(format_channel_mode(channel));
    if let Some(prefetch @ 1..) = channel.prefetch.max(channel.global_prefetch) {
        parts.push(format!("prefetch {prefetch}"));
    }
    parts.extend(format_nonzero_counts([
        (channel.totals.published, "published"),
        (channel.totals.confirmed, "confirmed"),
        (channel.unconfirmed, "unconfirmed"),
        (channel.totals.delivered, "delivered"),
        (channel.totals.settled, "settled"),
        (channel.unacked, "unacked"),
    ]));
    if parts.is_empty() { "no messages".into() } else { parts.join(", ") }
}

/// Formats the origin of the broker's `state`, and how much of the missing setup it has supplied.
pub fn format_broker_state(state: &BrokerStateEntry) -> String {
    let cluster = state.cluster_name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
    let time = state.time.map(|time| format!(" at {time}")).unwrap_or_default();
    let counts = [
        (state.described_connections, state.connections_without_handshake, "connection"),
        (state.described_consumers, state.consumers_without_subscription, "consumer"),
    ];
    let shares = counts
        .into_iter()
        .filter(|&(_, total, _)| total > 0)
        .map(|(described, total, noun)| format!("{} of {}", HumanCount(described as u64), format_count(total, noun)));
    match join_items(shares, " and ") {
        shares if shares.is_empty() => format!("state{cluster}{time}"),
        shares => format!("state{cluster}{time} describes {shares} whose setup was not captured"),
    }
}
