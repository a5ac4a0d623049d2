//! The processing that is common to all frames: counting them, and deriving the handshake phase from them.

use super::{broker_state, connections};
use crate::model::connection::HandshakePhase;
use crate::model::context::ConnectionContext;
use crate::model::event::{EventKind, EventListener};
use crate::wire::{FrameKind, FrameSummary};

/// Whether a frame is the first observation of itself.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum FrameInstance {
    Original,
    /// The frame is analyzed on the other leg of a proxy, and only counted here.
    ProxyCopy,
}

/// Counts `frame` and advances the handshake. It must be called first for every frame.
#[inline(always)]
pub fn record_frame(context: &mut ConnectionContext<'_, impl EventListener>, frame: FrameSummary) -> FrameInstance {
    let connection = &mut context.model.connections[context.connection_id];
    let is_steady_state = connection.handshake.phase == HandshakePhase::Open
        && connection.proxy_leg_of.is_none()
        && connection.handshake.leg_matching.is_none();
    let stats = &mut connection.stats[frame.sender];
    stats.frame_count += 1;
    if !matches!(frame.kind, FrameKind::Header | FrameKind::Body) {
        stats.last_frame = Some((*context.packet_ref, frame.kind));
    }
    context.model.frame_counts.record_frame(frame.kind);
    if is_steady_state { FrameInstance::Original } else { update_connection_state(context, frame) }
}

/// Handles a frame during the handshake or on a connection that is or may be the leg of a proxy.
#[cold]
fn update_connection_state(
    context: &mut ConnectionContext<'_, impl EventListener>,
    frame: FrameSummary,
) -> FrameInstance {
    if context.get_connection().proxy_leg_of.is_some() && context.get_connection().opened.is_some() {
        let model = &mut *context.model;
        model.proxy_detector.verify_frame_counts(&mut model.connections, context.connection_id, *context.packet_ref);
    }
    let connection = context.get_connection();
    if connection.handshake.phase != HandshakePhase::Open {
        advance_handshake(context, frame);
    }
    if context.get_connection().is_frame_copy(frame.sender, 0) {
        FrameInstance::ProxyCopy
    } else {
        FrameInstance::Original
    }
}

fn advance_handshake(context: &mut ConnectionContext<'_, impl EventListener>, frame: FrameSummary) {
    let connection = context.get_connection_mut();
    connection.infer_protocol(frame.kind);
    let Some(phase) = connection.get_implied_phase(frame) else { return };
    let is_first_frame = connection.handshake.phase == HandshakePhase::Initial;
    connection.handshake.advance_to(phase);
    if is_first_frame && phase > HandshakePhase::Authenticating {
        connection.is_midstream = true;
        broker_state::join_connection(context);
        context.emit(EventKind::MidstreamStart);
    }
    if phase == HandshakePhase::Open {
        connections::resolve_peers(context);
    }
}
