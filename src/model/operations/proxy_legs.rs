//! Matches the two legs of a proxy whose handshakes are not in the capture, so that their traffic counts once.
//!
//! Two connections match at the first message that both carry, before the second copy is analyzed, or else when both
//! carry the same heartbeats. The following frames then verify the match. A shovel or a republishing consumer fails
//! that check, because its two connections have their own confirms and acks.

use std::time::Duration;

use slotmap::Key;

use super::{clusters, leg_channels};
use crate::base::{PerSide, Side};
use crate::model::connection::{Connection, DirectionCheck, LegCandidate, MAX_FORWARDING_DELAY, Verification};
use crate::model::context::{ChannelContext, ConnectionContext};
use crate::model::digest::compute_digest;
use crate::model::event::EventListener;
use crate::model::ids::ConnectionId;
use crate::model::input::{FrameSignature, SignatureKind};
use crate::model::message::{Message, TextField};
use crate::model::state::Model;

/// All heartbeats are equal, so only one that follows within this time is taken for a copy.
const MAX_HEARTBEAT_DELAY: Duration = Duration::from_millis(5);

/// The client's connection to a proxy, and the proxy's connection to the broker.
#[derive(Clone, Copy)]
struct Legs {
    downstream: ConnectionId,
    upstream: ConnectionId,
}

impl Legs {
    /// Assigns the roles from a frame of `sender` that `leader` has carried before `follower`.
    fn from_order(sender: Side, leader: ConnectionId, follower: ConnectionId) -> Self {
        match sender {
            Side::Client => Self { downstream: leader, upstream: follower },
            Side::Broker => Self { downstream: follower, upstream: leader },
        }
    }

    fn get_leader(self, sender: Side) -> ConnectionId {
        if sender == Side::Client { self.downstream } else { self.upstream }
    }
}

/// Examines a frame of a connection that has `leg_matching`, before it is applied.
#[cold]
pub fn examine_frame(context: &mut ConnectionContext<'_, impl EventListener>, sender: Side, signature: FrameSignature) {
    if !context.get_connection().other_leg.is_null() && signature.kind != SignatureKind::TransferredDelivery {
        verify_match(context, sender, signature);
    }
    match signature.kind {
        SignatureKind::Heartbeat => examine_heartbeat(context, sender, signature.digest),
        SignatureKind::Delivery | SignatureKind::TransferredDelivery => {
            if let Some(original) = find_original(context, sender, signature.channel_number, signature.digest) {
                join_legs(context, sender, original, false);
            }
        }
        _ => {}
    }
}

/// Returns whether the completed message is the copy of a publish. Its channel may then no longer exist.
#[cold]
pub fn examine_content(context: &mut ChannelContext<'_, impl EventListener>, sender: Side) -> bool {
    let channel = context.get_channel();
    let channel_number = channel.get_number();
    let digest = compute_content_digest(&channel.get_completed_content(sender).message);
    if sender == Side::Broker {
        // A broker has received the message, so whoever publishes it again is no proxy in front of that broker.
        context.model.proxy_detector.frame_candidates.remove_all(digest);
        return false;
    }
    let Some(original) = find_original(&mut context.enter_connection(), sender, channel_number, digest) else {
        return false;
    };
    context.get_channel_mut().totals.published -= 1;
    join_legs(&mut context.enter_connection(), sender, original, false);
    true
}

fn compute_content_digest(message: &Message) -> u64 {
    let fields = [TextField::Exchange, TextField::RoutingKey, TextField::MessageId, TextField::CorrelationId];
    let metadata = &message.metadata;
    compute_digest((fields.map(|field| message.get_text(field)), metadata.affix_digest, metadata.headers_digest))
}

/// Finds the original of a message on another connection. If there is none, the message becomes a candidate itself.
fn find_original(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    channel_number: u16,
    digest: u64,
) -> Option<LegCandidate> {
    let original = take_or_add_candidate(context, sender, channel_number, digest, MAX_FORWARDING_DELAY);
    let connection = context.get_connection_mut();
    if original.is_none() && connection.other_leg.is_null() {
        connection.handshake.leg_matching.take_if(|matching| {
            matching.count_unmatched_message();
            matching.is_exhausted()
        });
    }
    original
}

/// Joins two connections that have carried each other's heartbeats in both directions.
fn examine_heartbeat(context: &mut ConnectionContext<'_, impl EventListener>, sender: Side, digest: u64) {
    let digest = compute_digest((digest, sender));
    let Some(original) = take_or_add_candidate(context, sender, 0, digest, MAX_HEARTBEAT_DELAY) else { return };
    let legs = Legs::from_order(sender, original.connection_id, context.connection_id);
    if let Some(matching) = &mut context.model.connections[legs.downstream].handshake.leg_matching
        && matching.heartbeat_match.replace((legs.upstream, sender)) == Some((legs.upstream, sender.get_peer()))
    {
        join_legs(context, sender, original, true);
    }
}

fn take_or_add_candidate(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    channel_number: u16,
    digest: u64,
    max_delay: Duration,
) -> Option<LegCandidate> {
    let Model { connections, proxy_detector, .. } = &mut *context.model;
    let connection_id = context.connection_id;
    let connection = &connections[connection_id];
    if !connection.other_leg.is_null() {
        return None;
    }
    let time = context.packet_ref.time;
    let mut candidates = std::mem::take(&mut proxy_detector.frame_candidates);
    let original = candidates.take_first(digest, |candidate| {
        let Some(leader) = connections.get(candidate.connection_id) else { return false };
        let (downstream, upstream) = if sender == Side::Client { (leader, connection) } else { (connection, leader) };
        let is_rejected = |leg: &Connection, other_id| {
            leg.handshake.leg_matching.as_ref().is_some_and(|matching| matching.rejected_legs.contains(&other_id))
        };
        // A response that the leader has received in the meantime must have come through the follower.
        let responder = sender.get_peer();
        let has_own_response = leader.stats[responder].last_data.is_some_and(|data| data.time > candidate.time)
            && leader.stats[responder].frame_count > connection.stats[responder].frame_count;
        candidate.channel_number == channel_number
            && !time.differs_by_more_than(candidate.time, max_delay)
            && leader.other_leg.is_null()
            && downstream.may_be_downstream_leg_of(upstream)
            && ((sender == Side::Broker && proxy_detector.is_verified_proxy(downstream, upstream))
                || !(has_own_response || is_rejected(connection, candidate.connection_id)))
    });
    proxy_detector.frame_candidates = candidates;
    if original.is_none() {
        let frame_count = connection.stats[sender].frame_count;
        proxy_detector
            .frame_candidates
            .insert(digest, LegCandidate { connection_id, channel_number, time, frame_count });
    }
    original
}

/// Makes the context's connection and that of `original` the legs of a proxy. The current frame, from `sender`, is the
/// copy of `original`.
fn join_legs(
    context: &mut ConnectionContext<'_, impl EventListener>,
    sender: Side,
    original: LegCandidate,
    is_by_heartbeats: bool,
) {
    let packet_ref = *context.packet_ref;
    let legs = Legs::from_order(sender, original.connection_id, context.connection_id);
    let model = &mut *context.model;
    let lead_count = model.connections[original.connection_id].stats[sender].frame_count - original.frame_count;
    let is_delivery = sender == Side::Broker && !is_by_heartbeats;
    let create_check = |side: Side| {
        let [leader_count, follower_count] = [side, side.get_peer()]
            .map(|led_side| model.connections[legs.get_leader(led_side)].stats[side].frame_count);
        DirectionCheck::new(match side == sender {
            true if is_delivery => 0,
            true => lead_count.saturating_sub(is_by_heartbeats.into()),
            // The follower's count can include frames that the leader had before the capture began, so the difference
            // between the counts shows only whether any frame is inside the proxy.
            false if leader_count > follower_count => leader_count,
            false => 0,
        })
    };
    let directions = PerSide::new(create_check(Side::Client), create_check(Side::Broker));
    model.proxy_detector.link_legs(&mut model.connections, legs.downstream, legs.upstream);
    model.connections[legs.upstream].handshake.leg_matching.get_or_insert_default();
    let downstream = &mut model.connections[legs.downstream];
    let matching = downstream.handshake.leg_matching.get_or_insert_default();
    matching.verification = Some(Verification { matched: packet_ref, is_by_heartbeats, directions });

    if is_delivery {
        // The upstream leg has analyzed this delivery and those after it. The downstream leg continues from there.
        matching.analyzed_frame_count = downstream.stats[Side::Broker].frame_count + lead_count;
        let brokers = [legs.downstream, legs.upstream].map(|leg| model.connections[leg].vhost_key.broker);
        clusters::merge_brokers(model, brokers[0], brokers[1]);
        leg_channels::move_channels(model, legs.upstream, legs.downstream, packet_ref);
    } else {
        leg_channels::drop_channels(model, legs.upstream, packet_ref);
    }

    // The broker knows the connection by the address of its upstream leg.
    if let Some(endpoints) = model.connections[legs.upstream].reported_endpoints.clone() {
        let downstream = &mut model.connections[legs.downstream];
        downstream.reported_endpoints = Some(endpoints);
        downstream.handshake.leg_matching.get_or_insert_default().needs_state_join = true;
    }
}

/// Compares a frame of a matched leg with the other leg. It ends the verification, or separates the legs.
fn verify_match(context: &mut ConnectionContext<'_, impl EventListener>, sender: Side, signature: FrameSignature) {
    let connection = context.get_connection();
    let is_upstream = connection.proxy_leg_of.is_some();
    let legs = if is_upstream {
        Legs { downstream: connection.other_leg, upstream: context.connection_id }
    } else {
        Legs { downstream: context.connection_id, upstream: connection.other_leg }
    };
    let packet_ref = *context.packet_ref;
    let model = &mut *context.model;
    let Some([downstream, upstream]) = model.connections.get_disjoint_mut([legs.downstream, legs.upstream]) else {
        return;
    };
    let is_caught_up = !downstream.is_frame_copy(Side::Broker, 1);
    let mut verification = downstream.handshake.leg_matching.as_mut().and_then(|matching| matching.verification.take());
    // A frame that one leg lacks because of a gap proves nothing.
    verification.take_if(|Verification { matched, directions, .. }| {
        directions.iter().all(DirectionCheck::is_verified)
            || [&*downstream, &*upstream].iter().any(|leg| leg.stats.iter().any(|stats| stats.has_gap_since(*matched)))
    });
    let Some(mut verification) = verification else {
        if is_caught_up {
            model.proxy_detector.add_verified_proxy(downstream, upstream);
            downstream.handshake.leg_matching = None;
            upstream.handshake.leg_matching = None;
        }
        return;
    };

    let check = &mut verification.directions[sender];
    let is_leader = legs.get_leader(sender) == context.connection_id;
    if is_leader {
        check.record_leader_frame(signature.digest, packet_ref.time);
    }
    let is_analyzed = sender == Side::Broker && !is_caught_up;
    let is_consistent =
        (is_leader || is_analyzed || check.check_follower_frame(signature.digest, signature.kind.is_numbered()))
            && !verification.directions[sender.get_peer()].is_unforwarded(packet_ref.time);
    // Heartbeats can coincide by chance, so they do not justify skipping a message. It can match the legs again.
    let needs_message_match = verification.is_by_heartbeats
        && is_leader
        && is_upstream
        && matches!(signature.kind, SignatureKind::Delivery | SignatureKind::Transfer);
    // Consumers with equal tags can be matched crosswise. Behind a known proxy, each still has the right role.
    let is_consistent = is_consistent
        || (!verification.is_by_heartbeats && model.proxy_detector.is_verified_proxy(downstream, upstream));
    if is_consistent && !needs_message_match {
        downstream.handshake.leg_matching.get_or_insert_default().verification = Some(verification);
        return;
    }
    if !is_consistent && !verification.is_by_heartbeats {
        // The publishes that were taken for copies would otherwise appear to have crossed between nodes.
        model.brokers.shovel_pairs.insert((downstream.vhost_key.broker, upstream.vhost_key.broker));
    }
    for (leg, other_id) in [(downstream, legs.upstream), (upstream, legs.downstream)] {
        let matching = leg.handshake.leg_matching.get_or_insert_default();
        matching.analyzed_frame_count = 0;
        matching.heartbeat_match = None;
        matching.rejected_legs.extend((!is_consistent).then_some(other_id));
    }
    model.proxy_detector.unlink_legs(&mut model.connections, legs.upstream, packet_ref);
}
