//! The current delivery rate of each consumer of a live input.

use std::time::Duration;

use foldhash::HashMap;

use crate::base::{Name, Timestamp};
use crate::model::Model;
use crate::report::QueueEntry;

const MIN_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// The time in which the weight of a delivery decays to 1/e.
const DECAY_TIME: Duration = Duration::from_secs(3);
/// A rate that has decayed below this many deliveries per second is zero.
const MIN_RATE: f64 = 0.05;

/// The sequential id of a consumer's connection, its channel number and its tag.
type ConsumerKey = (u64, u16, Name);

#[derive(Clone, Copy, Default)]
struct RateSample {
    delivery_count: u64,
    rate: f64,
}

/// Exponentially weighted moving averages of the deliveries per second.
#[derive(Default)]
pub struct ConsumerRates {
    sample_time: Option<Timestamp>,
    samples: HashMap<ConsumerKey, RateSample>,
}

impl ConsumerRates {
    /// Samples the consumers of `model`, unless the previous sample is less than [`MIN_SAMPLE_INTERVAL`] old.
    pub fn update_rates(&mut self, model: &Model, current_time: Timestamp) {
        if model.consumers.is_empty() {
            return;
        }
        let interval = current_time.duration_since(self.sample_time.unwrap_or(model.start_time));
        if interval < MIN_SAMPLE_INTERVAL {
            return;
        }
        let mut samples: HashMap<ConsumerKey, (RateSample, Timestamp)> = HashMap::default();
        // A reopened channel can reuse a key, so its consumers are added up.
        for consumer in model.consumers.values() {
            let key = (consumer.channel_ref.connection_id, consumer.channel_ref.channel, consumer.tag.clone());
            let (sample, last_delivery_time) = samples.entry(key).or_default();
            sample.delivery_count += consumer.stats.volume.message_count;
            *last_delivery_time = consumer.stats.volume.last_time.max(*last_delivery_time);
        }
        let compute_decay = |duration: Duration| (-duration.div_duration_f64(DECAY_TIME)).exp();
        let update_sample = |(key, (sample, last_delivery_time)): (ConsumerKey, (RateSample, Timestamp))| {
            let previous = self.samples.get(&key).copied().unwrap_or_default();
            let mean_rate =
                sample.delivery_count.saturating_sub(previous.delivery_count) as f64 / interval.as_secs_f64();
            // The interval is long if the view was paused, and its deliveries may have ended early.
            let idle_time = current_time.duration_since(last_delivery_time).saturating_sub(MIN_SAMPLE_INTERVAL);
            let previous_weight = if previous.rate > 0.0 { compute_decay(interval) } else { 0.0 };
            let rate = previous.rate * previous_weight + mean_rate * compute_decay(idle_time) * (1.0 - previous_weight);
            (key, RateSample { rate: if rate < MIN_RATE { 0.0 } else { rate }, ..sample })
        };
        *self = Self { sample_time: Some(current_time), samples: samples.into_iter().map(update_sample).collect() };
    }

    /// Returns the sum of the rates of the consumers of `queue`.
    pub fn get_queue_rate(&self, queue: &QueueEntry) -> f64 {
        let mut keys: Vec<_> = queue
            .consumers
            .iter()
            .map(|consumer| (consumer.connection, consumer.channel, consumer.tag.clone()))
            .collect();
        keys.dedup();
        keys.iter().filter_map(|key| self.samples.get(key)).map(|sample| sample.rate).sum()
    }
}
