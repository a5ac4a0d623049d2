//! Advances the model's time, which comes from packet timestamps and, on an idle live link, from clock events.

use super::eviction;
use crate::base::{PacketRef, Timestamp};
use crate::model::context::CaptureContext;
use crate::model::event::{EventKind, EventListener};
use crate::model::state::Model;

/// Advances the time to a packet of any protocol. It must precede the events that the packet causes.
#[inline]
pub fn advance_to_packet(model: &mut Model, listener: &mut impl EventListener, packet_ref: &PacketRef) {
    model.clock.count_packet();
    if model.clock.has_interval_elapsed(packet_ref.time) {
        start_tick_interval(model, listener, packet_ref);
    }
    model.latest_packet = *packet_ref;
}

#[cold]
fn start_tick_interval(model: &mut Model, listener: &mut impl EventListener, packet_ref: &PacketRef) {
    let previous_packet = (model.latest_packet != PacketRef::default()).then_some(model.latest_packet.time);
    if previous_packet.is_none() {
        model.start_time = packet_ref.time;
    }
    model.clock.start_interval(previous_packet, packet_ref.time);
    evict_idle_traces(model, listener, packet_ref.time);
    if model.clock.is_tick_due(model.consumers.len() + model.channels.len()) {
        model.clock.record_tick();
        CaptureContext::new(model, listener, packet_ref).emit(EventKind::Tick);
    }
}

/// Evicts the traces that are idle at `now`.
///
/// This is the only effect of time without a packet. No finding depends on it, so a live run agrees with a replay of
/// its capture.
pub fn evict_idle_traces(model: &mut Model, listener: &mut impl EventListener, now: Timestamp) {
    let packet_ref = PacketRef { time: now, ..model.latest_packet };
    model.traces.recheck_waiting_traces();
    eviction::end_due_traces(&mut CaptureContext::new(model, listener, &packet_ref));
}
