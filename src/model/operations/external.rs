//! Applies the inputs that do not come from packets.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{broker_state, topology};
use crate::broker_state::IndexedState;
use crate::model::context::CaptureContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::external::{ExternalInput, ProcessTable};
use crate::model::facts::{Fact, FactSource};
use crate::model::state::Model;

impl Model {
    /// Applies `input` as of the latest packet, and sends the resulting events to `listener`.
    pub fn apply_external_input(&mut self, input: ExternalInput, listener: &mut impl EventListener) {
        match input {
            ExternalInput::BrokerState(state) => apply_broker_state(self, listener, state),
            ExternalInput::StartupProcesses(table) => self.startup_processes = table,
            ExternalInput::Processes(table) => assign_processes(self, &table),
        }
    }
}

fn apply_broker_state(model: &mut Model, listener: &mut impl EventListener, state: Arc<IndexedState>) {
    model.topology.set_broker_state(state.clone());
    model.broker_state = Some(state);
    let open_connections =
        model.connections.iter().filter(|(_, connection)| connection.ended.is_none() && !connection.is_released);
    let connection_ids: Vec<_> = open_connections.map(|(connection_id, _)| connection_id).collect();
    let packet_ref = model.latest_packet;
    for connection_id in connection_ids {
        broker_state::join_connection(
            &mut CaptureContext::new(model, listener, &packet_ref).into_connection(connection_id),
        );
    }
    update_consumed_queues(model, listener);
}

/// Applies the limits and reports the depth of each queue that has a consumer in the capture.
fn update_consumed_queues(model: &mut Model, listener: &mut impl EventListener) {
    let consumers = model.consumers.values().filter(|consumer| consumer.stopped.is_none());
    let channel_ids: BTreeMap<_, _> =
        consumers.filter_map(|consumer| Some((consumer.queue?, consumer.channel))).collect();
    let packet_ref = model.latest_packet;
    for (queue_id, channel_id) in channel_ids {
        topology::update_queue_limits(model, Some(queue_id));
        let queue = model.topology.queues.get(queue_id);
        let depth =
            queue.and_then(|queue| queue.depth.filter(|_| queue.sources.get(Fact::Depth) == FactSource::BrokerState));
        let connection_id = model.channels[channel_id].connection;
        let mut context = CaptureContext::new(model, listener, &packet_ref).into_connection(connection_id);
        if let Some((depth, mut context)) = depth.zip(context.enter_channel(channel_id)) {
            context.emit(EventKind::QueueDepth(queue_id, depth));
        }
    }
}

fn assign_processes(model: &mut Model, table: &ProcessTable) {
    for connection in model.connections.values_mut().filter(|connection| connection.ended.is_none()) {
        connection.find_process(table);
    }
}
