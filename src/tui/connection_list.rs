//! The connections that the screens list. There may be tens of thousands, so a refresh proceeds in steps.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::Duration;

use foldhash::HashMap;

use super::analysis_state::AnalysisState;
use super::consumer_rates::ConsumerRates;
use super::idle_periods::DirectionActivity;
use crate::base::{Side, Timestamp};
use crate::history::TagKind;
use crate::model::{Channel, ChannelId, ConnectionId, Consumer, Fact, MessageTotals, Model};
use crate::report::{ChannelEntry, ConnectionEntry, ConnectionSelection};

/// The number of connections plus channels that one step refreshes while it holds the lock on the analysis.
const ENTRIES_PER_STEP: usize = 2048;
/// The shortest interval over which a message rate is measured.
const MIN_RATE_INTERVAL: Duration = Duration::from_secs(1);

/// A channel's number and the time of its first frame. The number alone is not unique, since it can be reused.
pub type ChannelKey = (u16, Timestamp);

pub fn get_channel_key(channel: &ChannelEntry) -> ChannelKey {
    (channel.number, channel.first_time)
}

/// Identifies the tag spans of one [`TagKind`] on one channel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ChannelTagsKey {
    /// The sequential id of the connection.
    pub connection_id: u64,
    /// The time of the channel's first frame.
    pub first_time: Timestamp,
    pub channel_number: u16,
    pub kind: TagKind,
    pub channel_id: ChannelId,
}

/// The message totals at one time, and the rates per second over the interval that ended then.
#[derive(Clone, Copy, Default)]
struct RateSample {
    totals: MessageTotals,
    publish_rate: f64,
    delivery_rate: f64,
}

/// Measures the recent message rates of a live connection.
#[derive(Default)]
struct RateMeter {
    sample_time: Timestamp,
    /// The sample of each channel, and under the key `None` that of the whole connection.
    samples: HashMap<Option<ChannelKey>, RateSample>,
}

impl RateMeter {
    /// Takes new samples of `connection` unless the previous ones are less than [`MIN_RATE_INTERVAL`] old.
    fn update_rates(&mut self, connection: &ConnectionEntry, current_time: Timestamp) {
        let interval = current_time.duration_since(self.sample_time.max(connection.first_time));
        if interval < MIN_RATE_INTERVAL {
            return;
        }
        let compute_rate = |count: u64, previous: u64| count.saturating_sub(previous) as f64 / interval.as_secs_f64();
        let channel_totals = connection.channels.iter().map(|channel| (Some(get_channel_key(channel)), channel.totals));
        let samples = channel_totals.chain([(None, connection.totals)]).map(|(key, totals)| {
            let previous = self.samples.get(&key).map(|sample| sample.totals).unwrap_or_default();
            let publish_rate = compute_rate(totals.published, previous.published);
            let delivery_rate = compute_rate(totals.delivered, previous.delivered);
            (key, RateSample { totals, publish_rate, delivery_rate })
        });
        *self = Self { sample_time: current_time, samples: samples.collect() };
    }
}

/// The maximum number of unacked deliveries on a channel.
#[derive(Clone, Copy)]
pub struct PrefetchLimit {
    pub count: u64,
    pub is_inferred: bool,
}

/// A connection's report entry, to which it dereferences, with the further values that the screens show or sort by.
pub struct ConnectionRow {
    entry: ConnectionEntry,
    pub model_id: ConnectionId,
    /// The higher [`DirectionActivity::get_timeout_level`] of the two sides, for the longest idle period of each.
    pub timeout_level: usize,
    /// The keys of the connection's tag spans, in the order in which their channels were opened.
    tag_keys: Vec<ChannelTagsKey>,
    prefetch_limits: Vec<(ChannelKey, PrefetchLimit)>,
    rate_meter: RateMeter,
}

impl Deref for ConnectionRow {
    type Target = ConnectionEntry;

    fn deref(&self) -> &ConnectionEntry {
        &self.entry
    }
}

impl ConnectionRow {
    /// Builds the row of `connection_id`. `rate_meter` is that of the connection's previous row.
    fn new(state: &AnalysisState, connection_id: ConnectionId, mut rate_meter: RateMeter) -> Self {
        let model = state.analysis.get_model();
        let tag_history = &state.get_history().tags;
        let connection = &model.connections[connection_id];
        let mut tag_keys = Vec::new();
        let mut prefetch_limits = Vec::new();
        for &channel_id in connection.channels.iter() {
            let Some(channel) = model.channels.get(channel_id) else { continue };
            let channel_number = channel.get_number();
            let first_time = channel.first_seen.time;
            for kind in TagKind::ALL {
                if tag_history.get_channel_tags(channel_id, kind).is_some() {
                    let connection_id = connection.sequential_id;
                    tag_keys.push(ChannelTagsKey { connection_id, first_time, channel_number, kind, channel_id });
                }
            }
            if let Some(limit) = compute_prefetch_limit(model, channel) {
                prefetch_limits.push(((channel_number, first_time), limit));
            }
        }
        tag_keys.sort_unstable_by_key(|key| (key.first_time, key.channel_number, key.kind));

        let current_time = state.get_current_time();
        let get_timeout_level = |sender: Side| {
            let activity = DirectionActivity::new(state, connection_id, sender, current_time, state.is_ticking());
            activity.get_timeout_level(activity.get_current_idle_time().max(connection.stats[sender].longest_idle_time))
        };
        let timeout_level = get_timeout_level(Side::Client).max(get_timeout_level(Side::Broker));
        let entry = ConnectionEntry::new(model, connection);
        if state.is_ticking() {
            rate_meter.update_rates(&entry, current_time);
        }
        Self { entry, model_id: connection_id, timeout_level, tag_keys, prefetch_limits, rate_meter }
    }

    /// Returns the maximum number of unacked deliveries on the channel `channel_key`, if that is limited.
    pub fn get_prefetch_limit(&self, channel_key: ChannelKey) -> Option<PrefetchLimit> {
        self.prefetch_limits.iter().find(|(key, _)| *key == channel_key).map(|&(_, limit)| limit)
    }

    /// Returns the latest publishes per second and deliveries per second of the channel `channel_key`, or of the whole
    /// connection if that is `None`. Rates are measured only on a live input.
    pub fn get_latest_rates(&self, channel_key: Option<ChannelKey>) -> Option<[f64; 2]> {
        self.rate_meter.samples.get(&channel_key).map(|sample| [sample.publish_rate, sample.delivery_rate])
    }
}

/// Returns the lower of the channel's shared prefetch limit and the sum of its consumers' limits. A limit of 0 means
/// unlimited. Each consumer keeps the limit that was in force when it started.
fn compute_prefetch_limit(model: &Model, channel: &Channel) -> Option<PrefetchLimit> {
    let can_hold_deliveries = |consumer: &&Consumer| {
        let is_cancelled = matches!(consumer.stopped, Some((_, Some(_))));
        consumer.get_reported_ack_mode() != Some(false) && (!is_cancelled || consumer.unacked_count > 0)
    };
    let consumers = channel.consumers.iter().map(|&consumer_id| &model.consumers[consumer_id]);
    let is_inferred = consumers.clone().any(|consumer| consumer.sources.is_inferred(Fact::Prefetch));
    // The sum is `None` if any consumer is unlimited.
    let consumer_limit_sum: Option<u64> = consumers
        .filter(can_hold_deliveries)
        .map(|consumer| consumer.get_reported_prefetch().filter(|&limit| limit > 0).map(u64::from))
        .sum();
    let limits = [consumer_limit_sum, channel.shared_prefetch.map(u64::from)];
    let count = limits.into_iter().flatten().filter(|&limit| limit > 0).min()?;
    Some(PrefetchLimit { count, is_inferred })
}

/// A connection that the current refresh has yet to update.
struct PendingRow {
    sequential_id: u64,
    /// The id in the model, or `None` if the model has aggregated the connection.
    model_id: Option<ConnectionId>,
}

/// The connections that the filter selects.
#[derive(Default)]
pub struct ConnectionList {
    /// The rows by sequential id.
    rows: BTreeMap<u64, Box<ConnectionRow>>,
    /// The keys of the tag spans of all rows, as of the last completed refresh.
    pub tag_keys: Vec<ChannelTagsKey>,
    /// This is updated with each completed refresh of a live input.
    pub consumer_rates: ConsumerRates,
    selection: ConnectionSelection,
    /// The rest of the current refresh, in descending order of sequential id.
    pending_rows: Vec<PendingRow>,
}

impl ConnectionList {
    /// Iterates over the rows in ascending order of sequential id.
    pub fn iter(&self) -> impl Iterator<Item = &ConnectionRow> {
        self.rows.values().map(Box::as_ref)
    }

    /// Returns the row of `sequential_id`, or `None` if the connection is filtered out or has been aggregated.
    pub fn get(&self, sequential_id: u64) -> Option<&ConnectionRow> {
        self.rows.get(&sequential_id).map(Box::as_ref)
    }

    pub fn is_refreshing(&self) -> bool {
        !self.pending_rows.is_empty()
    }

    /// Starts a refresh of every connection that is in `model` or in the list. The rows change only in
    /// [`Self::refresh_next_rows`].
    pub fn begin_refresh(&mut self, model: &Model, selection: ConnectionSelection) {
        let in_model = model
            .connections
            .iter()
            .map(|(id, connection)| PendingRow { sequential_id: connection.sequential_id, model_id: Some(id) });
        let in_list = self.rows.keys().map(|&sequential_id| PendingRow { sequential_id, model_id: None });
        self.pending_rows = in_model.chain(in_list).collect();
        // The sort is stable, so deduplication retains the entry from the model.
        self.pending_rows.sort_by_key(|pending| Reverse(pending.sequential_id));
        self.pending_rows.dedup_by_key(|pending| pending.sequential_id);
        self.selection = selection;
    }

    /// Runs one step of the current refresh.
    pub fn refresh_next_rows(&mut self, state: &AnalysisState) {
        let model = state.analysis.get_model();
        let mut entry_count = 0;
        while entry_count < ENTRIES_PER_STEP
            && let Some(PendingRow { sequential_id, model_id }) = self.pending_rows.pop()
        {
            entry_count += 1;
            let is_selected = |&connection_id: &ConnectionId| {
                model
                    .connections
                    .get(connection_id)
                    .is_some_and(|connection| self.selection.contains(model, connection))
            };
            let Some(connection_id) = model_id.filter(is_selected) else {
                self.rows.remove(&sequential_id);
                continue;
            };
            let rate_meter = self.rows.get_mut(&sequential_id).map(|row| std::mem::take(&mut row.rate_meter));
            let row = ConnectionRow::new(state, connection_id, rate_meter.unwrap_or_default());
            entry_count += row.channels.len();
            self.rows.insert(sequential_id, Box::new(row));
        }
        if !self.is_refreshing() {
            self.tag_keys = self.iter().flat_map(|row| &row.tag_keys).copied().collect();
            if state.is_ticking() {
                self.consumer_rates.update_rates(model, state.get_current_time());
            }
        }
    }
}
