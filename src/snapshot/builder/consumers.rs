//! Records how each client consumes from each queue.

use foldhash::HashMap;

use super::context::EventContext;
use super::record_table::RecordTable;
use crate::model::{Consumer, ConsumerId, Message, Model, SettlementOutcome};
use crate::snapshot::format::{AckMode, ConsumeMethod, ConsumeRecord, SettlementKind, Snapshot};

/// The consumer cache is pruned when it exceeds twice the number of consumers in the model by this many entries.
const CACHE_SLACK_ENTRIES: usize = 1 << 16;

/// The normalized names that identify a [`ConsumeRecord`].
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ConsumeKey {
    client: String,
    queue: String,
}

/// A record under construction.
#[derive(Default)]
struct ConsumeState {
    record: ConsumeRecord,
    /// The consumer of the latest requeue that is not recorded yet.
    ///
    /// Client libraries requeue their prefetched deliveries on shutdown, and whether there are any depends on timing. A
    /// requeue is therefore recorded only if another settlement follows while its consumer is still active.
    pending_requeue: Option<ConsumerId>,
}

/// Accumulates the [`ConsumeRecord`]s of all clients.
#[derive(Default)]
pub struct ConsumerRecorder {
    states: RecordTable<ConsumeKey, ConsumeState>,
    /// The index in `states` for each known consumer, or `None` if the consumer does not match the filter.
    consumer_cache: HashMap<ConsumerId, Option<usize>>,
}

impl ConsumerRecorder {
    pub fn count_records(&self) -> usize {
        self.states.len()
    }

    /// Records the settings of a consumer, so that it appears in the snapshot even if it receives no delivery.
    pub fn record_consumer(&mut self, context: &mut EventContext<'_>, consumer_id: ConsumerId) {
        self.get_or_insert_state(context, consumer_id);
    }

    pub fn record_delivery(
        &mut self,
        context: &mut EventContext<'_>,
        consumer_id: ConsumerId,
        message: &Message,
        needs_ack: bool,
    ) {
        let Some(ConsumeState { record, .. }) = self.get_or_insert_state(context, consumer_id) else { return };
        *record.messages.get_or_insert(0) += u64::from(!message.metadata.is_redelivered);
        // The credit and the settlement mode of an AMQP 1.0 link are known only at its first delivery.
        if context.connection.is_v10()
            && let Some(link) = context.model.consumers.get(consumer_id)
            && link.stats.volume.message_count == 1
            && link.started.is_some()
        {
            record.prefetch.extend(link.prefetch.map(u64::from));
            record.ack_mode.insert(get_ack_mode(needs_ack));
        }
    }

    pub fn record_settlement(
        &mut self,
        context: &mut EventContext<'_>,
        consumer_id: ConsumerId,
        outcome: SettlementOutcome,
    ) {
        let Some(state) = self.get_or_insert_state(context, consumer_id) else { return };
        let model = context.model;
        let kind = match outcome {
            SettlementOutcome::Acked => SettlementKind::Acks,
            SettlementOutcome::Rejected => SettlementKind::Rejects,
            // A polling consumer prefetches nothing, so its requeue is always deliberate.
            SettlementOutcome::Requeued if is_polling(model, consumer_id) => SettlementKind::Requeues,
            SettlementOutcome::Requeued => {
                if is_active(model, consumer_id) {
                    state.pending_requeue = Some(consumer_id);
                }
                return;
            }
        };
        state.record.settles.insert(kind);
        if state.pending_requeue.take().is_some_and(|requeuing_id| is_active(model, requeuing_id)) {
            state.record.settles.insert(SettlementKind::Requeues);
        }
    }

    pub fn add_to_snapshot(self, snapshot: &mut Snapshot) {
        for (key, state) in self.states.into_entries() {
            snapshot.clients.entry(key.client).or_default().consumes.insert(key.queue, state.record);
        }
    }

    /// Returns the state that `consumer_id` contributes to, or `None` if it does not match the filter. The first call
    /// for a consumer records its settings.
    fn get_or_insert_state(
        &mut self,
        context: &mut EventContext<'_>,
        consumer_id: ConsumerId,
    ) -> Option<&mut ConsumeState> {
        let state_index = match self.consumer_cache.get(&consumer_id) {
            Some(&state_index) => state_index,
            None => {
                let state_index = self.record_settings(context, consumer_id);
                self.prune_cache(context.model);
                self.consumer_cache.insert(consumer_id, state_index);
                state_index
            }
        };
        Some(&mut self.states[state_index?])
    }

    /// Removes only evicted consumers. Recording a retained one again would add its current prefetch to its first.
    fn prune_cache(&mut self, model: &Model) {
        if self.consumer_cache.len() > CACHE_SLACK_ENTRIES + 2 * model.consumers.len() {
            self.consumer_cache.retain(|&consumer_id, _| model.consumers.contains_key(consumer_id));
        }
    }

    /// Adds the settings of `consumer_id` to its record and returns the index of its state. Returns `None` if the
    /// consumer was evicted or does not match the filter.
    #[cold]
    fn record_settings(&mut self, context: &mut EventContext<'_>, consumer_id: ConsumerId) -> Option<usize> {
        let model = context.model;
        let consumer = model.consumers.get(consumer_id)?;
        let queue = model.topology.get_queue(consumer.queue);
        if !context.is_route_selected(queue, None) {
            return None;
        }
        let queue_name = match queue.filter(|queue| queue.is_named()) {
            Some(queue) => context.normalizer.normalize_qualified_name(model, queue.vhost_key, &queue.name),
            None => "an unknown queue".into(),
        };
        let state_index =
            self.states.get_or_insert_index(ConsumeKey { client: context.normalize_client_name(), queue: queue_name });
        let record = &mut self.states[state_index].record;
        record.messages.get_or_insert(0);
        record.method.insert(if consumer.is_polling { ConsumeMethod::Polls } else { ConsumeMethod::Subscribes });
        if !context.connection.is_v10() {
            record_v091_settings(record, context, consumer);
        }
        Some(state_index)
    }
}

/// Adds the ack mode of `consumer` to `record`, and the settings of its `basic.consume` if the capture contains that.
fn record_v091_settings(record: &mut ConsumeRecord, context: &mut EventContext<'_>, consumer: &Consumer) {
    record.ack_mode.extend(consumer.needs_ack.map(get_ack_mode));
    if consumer.is_polling || consumer.started.is_none() {
        return;
    }
    record.exclusive.insert(consumer.is_exclusive);
    context.normalizer.merge_arguments(&mut record.arguments, &consumer.arguments);
    record.prefetch.extend(consumer.prefetch.map(u64::from));
    let shared_prefetch = context.model.channels.get(consumer.channel).and_then(|channel| channel.shared_prefetch);
    // A prefetch limit has no effect on a consumer with automatic acks.
    if let Some(limit @ 1..) = shared_prefetch
        && consumer.needs_ack == Some(true)
    {
        record.shared_prefetch.insert(limit.into());
    }
}

fn get_ack_mode(needs_ack: bool) -> AckMode {
    if needs_ack { AckMode::Manual } else { AckMode::Automatic }
}

fn is_polling(model: &Model, consumer_id: ConsumerId) -> bool {
    model.consumers.get(consumer_id).is_some_and(|consumer| consumer.is_polling)
}

fn is_active(model: &Model, consumer_id: ConsumerId) -> bool {
    model.consumers.get(consumer_id).is_some_and(|consumer| consumer.stopped.is_none())
}
