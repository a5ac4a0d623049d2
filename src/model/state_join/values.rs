//! Copies the values of a state entry to the fields that the wire has not set.

use std::time::Duration;

use crate::base::{Nanos, PerSide, Side, Timestamp};
use crate::broker_state::{BrokerState, ChannelState, ConnectionState, ConsumerState, StateProtocol};
use crate::model::channel::{Channel, ChannelMode, Consumer};
use crate::model::client::name_library;
use crate::model::connection::{Connection, HandshakePhase, HeartbeatSource};
use crate::model::facts::{Fact, FactSource, FactSources};
use crate::model::topology::Arguments;

/// Sets `field`, which holds `fact`, to the `reported` value unless the wire has set it.
fn adopt_value<Value>(field: &mut Option<Value>, reported: Option<Value>, sources: &mut FactSources, fact: Fact) {
    if reported.is_some() && (field.is_none() || sources.get(fact) != FactSource::Wire) {
        *field = reported;
        sources.set(fact, FactSource::BrokerState);
    }
}

/// Joins `connection` to its `entry` in `state`.
pub fn describe_connection(connection: &mut Connection, entry: &ConnectionState, state: &BrokerState) {
    let endpoints = PerSide::new(entry.client_address.into(), entry.broker_address.into());
    connection.reported_endpoints = Some(Box::new(endpoints));
    connection.server.node = entry.node.clone();
    let precedes_first_frame = !connection.peers.has_start && connection.handshake.phase == HandshakePhase::Initial;
    if !connection.lacks_handshake() && !precedes_first_frame {
        return;
    }
    connection.sources.set(Fact::Client, FactSource::BrokerState);
    let identity = &mut connection.identity;
    identity.name = entry.name.clone();
    identity.is_name_configured = false;
    identity.library = name_library(entry.product.as_deref(), entry.platform.as_deref());
    identity.version = entry.version.clone();
    identity.user = entry.user.clone();
    identity.vhost = entry.vhost.clone();
    connection.server.product = state.product.clone();
    connection.server.version = state.version.clone();

    let parameters = &mut connection.parameters;
    parameters.channel_max = parameters.channel_max.or(entry.channel_max);
    let timeout = entry.heartbeat.map(|seconds| Duration::from_secs(seconds.into()));
    // In AMQP 1.0 each side has its own limits, and the state has only the idle timeout that the broker announces.
    let (sides, timeout, frame_max) = match entry.protocol {
        Some(StateProtocol::Amqp10) => (&[Side::Client][..], timeout.map(|timeout| timeout / 2), None),
        _ => (&Side::BOTH[..], timeout, entry.frame_max),
    };
    for &side in sides {
        parameters.frame_max[side] = parameters.frame_max[side].or(frame_max);
        let current = &mut parameters.heartbeat_timeouts[side];
        if let Some(timeout) = timeout
            && !matches!(current, Some((_, HeartbeatSource::Negotiated)))
        {
            *current = Some((timeout, HeartbeatSource::BrokerState));
        }
    }
    connection.verify_reported_heartbeat();
}

/// Describes `channel`, whose opening is not in the capture, with its `entry` in the state that was read at `time`.
pub fn describe_channel(channel: &mut Channel, entry: &ChannelState, time: Option<Timestamp>) {
    let mode = match (entry.confirm, entry.transactional) {
        (Some(true), _) => ChannelMode::Confirms,
        (_, Some(true)) => ChannelMode::Transactions,
        (Some(false), Some(false)) => ChannelMode::Plain,
        _ => ChannelMode::Unknown,
    };
    // A channel leaves the plain mode at most once, so every other mode is final.
    let is_replaceable = channel.mode == ChannelMode::Unknown
        || (channel.mode == ChannelMode::Plain && channel.sources.get(Fact::ChannelMode) != FactSource::Wire);
    if mode != ChannelMode::Unknown && is_replaceable {
        channel.mode = mode;
        channel.sources.set(Fact::ChannelMode, FactSource::BrokerState);
    }
    if channel.last_qos.is_none() {
        adopt_value(&mut channel.prefetch, entry.prefetch, &mut channel.sources, Fact::Prefetch);
        adopt_value(&mut channel.shared_prefetch, entry.global_prefetch, &mut channel.sources, Fact::Prefetch);
    }
    channel.reported_unacked = time.zip(entry.unacked);
}

/// Describes `consumer` with its `entry`, except for the queue.
pub fn describe_consumer(consumer: &mut Consumer, entry: &ConsumerState) {
    let timeout = entry.timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map(Nanos::from);
    adopt_value(&mut consumer.timeout, timeout, &mut consumer.sources, Fact::ConsumerTimeout);
    if consumer.started.is_some() {
        return;
    }
    consumer.is_exclusive = entry.exclusive;
    consumer.arguments = Arguments::from(&entry.arguments);
    let prefetch = entry.prefetch.filter(|_| entry.manual_ack != Some(false));
    // More unacked deliveries than the prefetch allows contradict the entry.
    if prefetch
        .is_some_and(|prefetch| prefetch > 0 && consumer.stats.peak_unacked.max(consumer.unacked_count) > prefetch)
    {
        return;
    }
    adopt_value(&mut consumer.prefetch, prefetch, &mut consumer.sources, Fact::Prefetch);
    // The tags of a consumer that is presumed to need no acks are no longer tracked.
    let needs_ack = entry.manual_ack.filter(|&needs_ack| !(needs_ack && consumer.is_presumed_auto_ack));
    adopt_value(&mut consumer.needs_ack, needs_ack, &mut consumer.sources, Fact::AckMode);
}
