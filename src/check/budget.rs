//! Budgets: user-defined limits on the latencies and counts of a run, configured as `[[budget]]` tables.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::Name;
use crate::base::glob::Glob;
use crate::base::text::{HumanCount, HumanDuration, SanitizedText, join_items};
use crate::model::{ClientId, DeliveryStats, LatencyHistogram, Model, PublishStats, Queue, QueueId};
use crate::report::{count_channels, to_seconds};
use crate::rules::ConfigDuration;

/// The quantity that a budget limits, with the accessor that reads it from the model's statistics.
#[derive(Clone, Copy)]
enum Metric {
    DeliveryLatency(fn(&DeliveryStats) -> &LatencyHistogram),
    DeliveryCount(fn(&DeliveryStats) -> u64),
    PublishLatency(fn(&PublishStats) -> &LatencyHistogram),
    PublishCount(fn(&PublishStats) -> u64),
    OpenedCount(fn(OpenedCounts) -> u64),
}

/// The numbers of connections and channels that a client opened.
#[derive(Clone, Copy)]
struct OpenedCounts {
    connections: u64,
    channels: u64,
}

/// The metrics by the value of the `measure` key.
const METRICS: [(&str, Metric); 12] = [
    ("ack_time", Metric::DeliveryLatency(|stats| &stats.ack_time)),
    ("wait", Metric::DeliveryLatency(|stats| &stats.queue_wait)),
    ("redelivered", Metric::DeliveryCount(|stats| stats.redelivered)),
    ("requeued", Metric::DeliveryCount(|stats| stats.requeued)),
    ("rejected", Metric::DeliveryCount(|stats| stats.rejected)),
    ("confirm_time", Metric::PublishLatency(|stats| &stats.confirm_time)),
    ("round_trip", Metric::PublishLatency(|stats| &stats.round_trip)),
    ("published", Metric::PublishCount(|stats| stats.volume.message_count)),
    ("returned", Metric::PublishCount(|stats| stats.returned)),
    ("nacked", Metric::PublishCount(|stats| stats.nacked)),
    ("connections", Metric::OpenedCount(|counts| counts.connections)),
    ("channels", Metric::OpenedCount(|counts| counts.channels)),
];

/// A `[[budget]]` table before validation.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawBudget {
    measure: String,
    client: Option<Glob>,
    queue: Option<Glob>,
    exchange: Option<Glob>,
    p50: Option<ConfigDuration>,
    p95: Option<ConfigDuration>,
    p99: Option<ConfigDuration>,
    /// This is a duration or a count, depending on `measure`.
    max: Option<serde_json::Value>,
}

impl RawBudget {
    fn parse_metric(&self) -> Result<Metric, String> {
        let measure = &self.measure;
        match METRICS.iter().find(|(name, _)| name == measure) {
            Some(&(_, metric)) => Ok(metric),
            None => Err(format!(
                "unknown measure `{}`: `measure` must be one of {}",
                SanitizedText(measure.as_bytes()),
                METRICS.map(|(name, _)| name).join(", ")
            )),
        }
    }

    fn parse_latency_limits(&self) -> Result<Vec<BudgetLimit>, String> {
        let max = self.max.as_ref().map(ConfigDuration::deserialize).transpose().map_err(|error| error.to_string())?;
        let statistics = [("p50", 0.5, self.p50), ("p95", 0.95, self.p95), ("p99", 0.99, self.p99), ("max", 1.0, max)];
        let limits: Vec<_> = statistics
            .into_iter()
            .filter_map(|(statistic, quantile, limit)| {
                Some(BudgetLimit { statistic, quantile, value: BudgetValue::Duration(limit?.0) })
            })
            .collect();
        if limits.is_empty() {
            return Err(format!(
                "measure `{}` needs a limit: set `p50`, `p95`, `p99` or `max`, as in `p99 = \"250ms\"`",
                self.measure
            ));
        }
        Ok(limits)
    }

    fn parse_count_limit(&self) -> Result<BudgetLimit, String> {
        let has_percentile = self.p50.is_some() || self.p95.is_some() || self.p99.is_some();
        match self.max.as_ref().and_then(serde_json::Value::as_u64) {
            Some(count) if !has_percentile => {
                Ok(BudgetLimit { statistic: "total", quantile: 1.0, value: BudgetValue::Count(count) })
            }
            _ => Err(format!(
                "measure `{}` is a count, so its only limit is `max` with a non-negative integer, as in `max = 0`",
                self.measure
            )),
        }
    }

    /// Rejects the selectors that the statistics of `metric` are not keyed by.
    fn validate_selectors(&self, metric: Metric) -> Result<(), String> {
        let measure = &self.measure;
        match metric {
            Metric::OpenedCount(_) if self.queue.is_some() || self.exchange.is_some() => {
                Err(format!("measure `{measure}` can be selected only by `client`; remove `queue` and `exchange`"))
            }
            Metric::DeliveryLatency(_) | Metric::DeliveryCount(_) if self.exchange.is_some() => {
                Err(format!("measure `{measure}` can be selected only by `client` and `queue`; remove `exchange`"))
            }
            _ => Ok(()),
        }
    }
}

/// The upper bound on one statistic of a budget's metric.
struct BudgetLimit {
    /// The name of the statistic in the output, such as `p99` or `total`.
    statistic: &'static str,
    /// The quantile that is compared, from 0 to 1. It applies only to latencies.
    quantile: f64,
    value: BudgetValue,
}

/// A validated budget. The statistics of all clients, queues and exchanges that it selects are pooled.
#[derive(Deserialize)]
#[serde(try_from = "RawBudget")]
pub struct Budget {
    raw: RawBudget,
    metric: Metric,
    limits: Vec<BudgetLimit>,
}

impl TryFrom<RawBudget> for Budget {
    type Error = String;

    fn try_from(raw: RawBudget) -> Result<Self, String> {
        let metric = raw.parse_metric()?;
        let limits = match metric {
            Metric::DeliveryLatency(_) | Metric::PublishLatency(_) => raw.parse_latency_limits()?,
            Metric::DeliveryCount(_) | Metric::PublishCount(_) | Metric::OpenedCount(_) => {
                vec![raw.parse_count_limit()?]
            }
        };
        raw.validate_selectors(metric)?;
        Ok(Self { raw, metric, limits })
    }
}

/// The pooled value of a metric.
enum Measurement {
    Latency(LatencyHistogram),
    /// The count is `None` if the budget selects nothing, which is distinct from a total of zero.
    Count(Option<u64>),
}

impl Measurement {
    fn from_histograms<'a>(histograms: impl Iterator<Item = &'a LatencyHistogram>) -> Self {
        let mut merged = LatencyHistogram::default();
        for histogram in histograms {
            merged.merge(histogram);
        }
        Self::Latency(merged)
    }

    fn from_counts(counts: impl Iterator<Item = u64>) -> Self {
        Self::Count(counts.reduce(|total, count| total + count))
    }

    /// Returns the latency at `quantile` or the total count, or `None` if nothing was measured.
    fn get_value(&self, quantile: f64) -> Option<BudgetValue> {
        match self {
            Self::Latency(histogram) => histogram.get_quantile(quantile).map(BudgetValue::Duration),
            Self::Count(total) => total.map(BudgetValue::Count),
        }
    }
}

impl Budget {
    /// Measures the metric in `model` and returns a result for each limit of the budget.
    pub fn evaluate_limits(&self, model: &Model) -> Vec<BudgetResult> {
        let measurement = self.measure_metric(model);
        let description = self.format_description();
        let evaluate_limit = |limit: &BudgetLimit| {
            let actual = measurement.get_value(limit.quantile);
            BudgetResult {
                name: format!("{} {description}", limit.statistic),
                limit: limit.value,
                actual,
                exceeded: actual.is_some_and(|actual| actual > limit.value),
                sampled: matches!(&measurement, Measurement::Latency(histogram) if histogram.get_incompleteness().is_some()),
            }
        };
        self.limits.iter().map(evaluate_limit).collect()
    }

    pub fn get_queue_selector(&self) -> Option<&Glob> {
        self.raw.queue.as_ref()
    }

    fn measure_metric(&self, model: &Model) -> Measurement {
        match self.metric {
            Metric::DeliveryLatency(read) => Measurement::from_histograms(self.iter_delivery_stats(model).map(read)),
            Metric::DeliveryCount(read) => Measurement::from_counts(self.iter_delivery_stats(model).map(read)),
            Metric::PublishLatency(read) => Measurement::from_histograms(self.iter_publish_stats(model).map(read)),
            Metric::PublishCount(read) => Measurement::from_counts(self.iter_publish_stats(model).map(read)),
            Metric::OpenedCount(read) => Measurement::from_counts(self.iter_opened_counts(model).map(read)),
        }
    }

    /// Formats the measure and the selectors, as in "ack_time of queue orders".
    fn format_description(&self) -> String {
        let RawBudget { measure, client, queue, exchange, .. } = &self.raw;
        let selectors = [("client", client), ("exchange", exchange), ("queue", queue)]
            .into_iter()
            .filter_map(|(key, glob)| Some(format!("{key} {}", glob.as_ref()?)));
        let selectors = join_items(selectors, ", ");
        if selectors.is_empty() { measure.clone() } else { format!("{measure} of {selectors}") }
    }

    /// Iterates over the statistics of the selected consumers, including those that were evicted into their queue.
    fn iter_delivery_stats<'a>(&self, model: &'a Model) -> impl Iterator<Item = &'a DeliveryStats> {
        let retained =
            model.consumers.values().map(|consumer| (consumer.channel_ref.client, consumer.queue, &consumer.stats));
        let evicted = model.topology.queues.iter().flat_map(|(queue_id, queue)| {
            queue.aggregated_stats.iter().map(move |(&client_id, stats)| (client_id, Some(queue_id), stats))
        });
        retained
            .chain(evicted)
            .filter(|&(client_id, queue_id, _)| self.is_selected(model, client_id, queue_id))
            .map(|(.., stats)| stats)
    }

    fn iter_publish_stats<'a>(&self, model: &'a Model) -> impl Iterator<Item = &'a PublishStats> {
        let publishers = model.topology.publishers.values().filter(|publisher| {
            let exchange_name = model.topology.exchanges.get(publisher.exchange).map(|exchange| &exchange.name);
            self.is_selected(model, publisher.client, publisher.queue)
                && matches_selector(self.raw.exchange.as_ref(), exchange_name)
        });
        publishers.map(|publisher| &publisher.stats)
    }

    /// Iterates over the counts of the selected clients' retained and evicted connections. The second leg of a proxied
    /// connection is not counted.
    fn iter_opened_counts(&self, model: &Model) -> impl Iterator<Item = OpenedCounts> {
        let connections = model.connections.values().filter(|connection| connection.proxy_leg_of.is_none());
        let retained = connections.map(|connection| {
            (connection.client, OpenedCounts { connections: 1, channels: count_channels(model, connection) })
        });
        let evicted = model.clients.iter().map(|(client_id, client)| {
            let totals = client.aggregated;
            (client_id, OpenedCounts { connections: totals.connection_count, channels: totals.channel_count })
        });
        retained
            .chain(evicted)
            .filter(|&(client_id, counts)| counts.connections > 0 && self.is_selected(model, client_id, None))
            .map(|(_, counts)| counts)
    }

    fn is_selected(&self, model: &Model, client_id: ClientId, queue_id: Option<QueueId>) -> bool {
        self.raw.client.as_ref().is_none_or(|glob| glob.is_match(&model.clients[client_id].to_string()))
            && matches_selector(
                self.raw.queue.as_ref(),
                model.topology.get_queue(queue_id).map(Queue::get_selectable_name),
            )
    }
}

/// Returns whether `name` matches `selector`. An absent selector matches everything, including an unknown name.
fn matches_selector(selector: Option<&Glob>, name: Option<&Name>) -> bool {
    selector.is_none_or(|glob| name.is_some_and(|name| glob.is_match(&name.to_string())))
}

/// A limit or a measured value. Only values of the same variant are compared.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum BudgetValue {
    Duration(Duration),
    Count(u64),
}

impl fmt::Display for BudgetValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Duration(duration) => HumanDuration(duration).fmt(f),
            Self::Count(count) => HumanCount(count).fmt(f),
        }
    }
}

impl Serialize for BudgetValue {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Duration(duration) => serializer.serialize_f64(to_seconds(duration)),
            Self::Count(count) => serializer.serialize_u64(count),
        }
    }
}

/// One limit of a budget and the value that was measured. Durations are in seconds.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "Spending")]
pub struct BudgetResult {
    /// The statistic, the measure and the selectors, as in "p99 ack_time of queue orders".
    pub name: String,
    #[schemars(with = "f64")]
    limit: BudgetValue,
    /// The measured value, or null if the budget selects nothing in the run.
    #[schemars(with = "Option<f64>")]
    pub actual: Option<BudgetValue>,
    pub exceeded: bool,
    /// This is present, and true, if the limit on pending messages has dropped durations. The budget then cannot pass.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sampled: bool,
}

impl fmt::Display for BudgetResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, limit, actual, exceeded, sampled } = self;
        match actual {
            Some(actual) if *sampled && *exceeded => write!(f, "{name} is {actual} in a sample, over {limit}"),
            Some(actual) if *sampled => write!(f, "{name} is {actual} in a sample, which does not prove {limit}"),
            Some(actual) if *exceeded => write!(f, "{name} is {actual}, over {limit}"),
            Some(actual) => write!(f, "{name} is {actual}, within {limit}"),
            None => write!(f, "{name} could not be measured"),
        }
    }
}
