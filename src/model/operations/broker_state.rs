//! Joins the broker's state to the connections, and adds the consumers and links that were set up before the capture.
//!
//! They are added even if they receive nothing, because a consumer that hangs receives nothing.

use foldhash::HashSet;
use slotmap::Key;

use super::channels::{self, ChannelStart};
use super::topology::anonymous_queues;
use super::{connections, consumers, tag_limits};
use crate::base::{Name, Side};
use crate::broker_state::{ChannelState, ConnectionState, ConsumerState, IndexedState, LinkState};
use crate::model::channel::{Consumer, Link};
use crate::model::connection::HandshakePhase;
use crate::model::context::{ChannelContext, ConnectionContext};
use crate::model::event::{EventKind, EventListener};
use crate::model::facts::{Fact, FactSource};
use crate::model::ids::ConsumerId;
use crate::model::state_join;

/// Applies the model's broker state, if it has one, to the connection and to everything on it.
#[cold]
pub fn join_connection(context: &mut ConnectionContext<'_, impl EventListener>) {
    let Some(state) = context.model.broker_state.clone() else { return };
    let model = &*context.model;
    let connection = context.get_connection();
    let channels = connection.channels.iter().filter_map(|&channel_id| model.channels.get(channel_id));
    let consumer_ids: Vec<_> = channels.flat_map(|channel| channel.consumers.iter().copied()).collect();
    let tagged_entry = consumer_ids.iter().map(|&id| &model.consumers[id]).find_map(|consumer| {
        state_join::find_connection_by_tag(&state, connection, consumer.channel_ref.channel, &consumer.tag)
    });
    // Behind a proxy, the broker knows the connection by the address of the proxy's leg.
    let entry = tagged_entry
        .or_else(|| state_join::find_connection(&state, connection))
        .or_else(|| state_join::find_connection(&state, model.get_upstream_leg(connection)?));
    if let Some(entry) = entry {
        return apply_connection_entry(context, &state, entry);
    }
    connections::resolve_peers(context);
    for consumer_id in consumer_ids {
        let consumer = &context.model.consumers[consumer_id];
        let entry =
            state_join::find_consumer(&state, context.get_connection(), consumer.channel_ref.channel, &consumer.tag);
        if let Some(entry) = entry
            && let Some(context) = &mut context.enter_channel(consumer.channel)
        {
            update_consumer(context, consumer_id, entry);
        }
    }
}

/// Looks up the consumer with `tag`, whose subscription is not in the capture, and adds it if the state lists it.
#[cold]
pub fn add_consumer_by_tag(context: &mut ChannelContext<'_, impl EventListener>, tag: &[u8]) -> Option<ConsumerId> {
    let state = context.model.broker_state.clone()?;
    let number = context.get_channel().get_number();
    if let Some(entry) = state_join::find_connection_by_tag(&state, context.get_connection(), number, tag) {
        apply_connection_entry(&mut context.enter_connection(), &state, entry);
    }
    let added_id = context.get_open_state().consumers_by_tag.get(tag).copied();
    added_id.filter(|&consumer_id| context.model.consumers.contains_key(consumer_id)).or_else(|| {
        let entry = state_join::find_consumer(&state, context.get_connection(), number, tag)?;
        Some(add_reported_consumer(context, entry))
    })
}

/// Assigns a connection whose virtual host is unknown to the only one that has the route of its message.
#[inline]
pub fn find_route_vhost(context: &mut ChannelContext<'_, impl EventListener>, [exchange, routing_key]: [&[u8]; 2]) {
    if let Some(state) = &context.model.broker_state
        && context.get_connection().identity.vhost.is_none()
        && let Some(vhost) = state.find_route_vhost(exchange, routing_key).cloned()
    {
        assign_vhost(&mut context.enter_connection(), vhost);
    }
}

#[cold]
fn assign_vhost(context: &mut ConnectionContext<'_, impl EventListener>, vhost: Name) {
    context.get_connection_mut().identity.vhost = Some(vhost.clone());
    connections::resolve_peers(context);
    let vhost_key = context.get_connection().vhost_key;
    context.model.topology.add_reported_vhost(vhost_key, &vhost);
}

fn apply_connection_entry(
    context: &mut ConnectionContext<'_, impl EventListener>,
    state: &IndexedState,
    entry: &ConnectionState,
) {
    let connection = &mut context.model.connections[context.connection_id];
    let is_new_join = connection.reported_endpoints.is_none();
    let is_other_entry = state_join::find_connection(state, connection).is_none_or(|known| !std::ptr::eq(known, entry));
    state_join::describe_connection(connection, entry, &state.state);
    if !is_new_join && is_other_entry {
        tracing::debug!(connection = connection.sequential_id, "a consumer tag contradicts the join by address");
        channels::discard_unobserved_entities(context);
    }
    connections::resolve_peers(context);

    let connection = context.get_connection();
    let can_add_channels = connection.is_midstream
        && connection.handshake.phase == HandshakePhase::Open
        && connection.proxy_leg_of.is_none();
    for channel_entry in &entry.channels {
        let number = channel_entry.number;
        let channel_table = &context.get_connection().channels;
        let known_ids = Side::BOTH.map(|side| channel_table.find_by_number(side, number));
        let has_endpoints = !channel_entry.consumers.is_empty() || !channel_entry.links.is_empty();
        let channel_id = known_ids.into_iter().find(|id| !id.is_null()).or_else(|| {
            let start = (can_add_channels && has_endpoints).then_some(ChannelStart::Reported)?;
            channels::add_channel(context, Side::Client, number, start)
        });
        if let Some(context) = &mut context.enter_channel(channel_id.unwrap_or_default()) {
            apply_channel_entry(context, state, channel_entry);
        }
    }
}

fn apply_channel_entry(
    context: &mut ChannelContext<'_, impl EventListener>,
    state: &IndexedState,
    entry: &ChannelState,
) {
    let model = &mut *context.model;
    let channel = &mut model.channels[context.channel_id];
    if channel.ended.is_some() || channel.close.is_some() {
        return;
    }
    let is_midstream = channel.opened.is_none();
    if is_midstream {
        state_join::describe_channel(channel, entry, state.state.time);
    }
    // A state can still list a consumer that the capture has seen stop.
    let known_tags: HashSet<_> = channel.consumers.iter().map(|&id| model.consumers[id].tag.clone()).collect();
    for consumer_entry in &entry.consumers {
        match context.get_open_state().consumers_by_tag.get(&consumer_entry.tag).copied() {
            Some(consumer_id) => update_consumer(context, consumer_id, consumer_entry),
            None if is_midstream && !known_tags.contains(&consumer_entry.tag) => {
                add_reported_consumer(context, consumer_entry);
            }
            None => {}
        }
    }
    if is_midstream {
        for link_entry in &entry.links {
            apply_link_entry(context, state, link_entry, known_tags.contains(&link_entry.name));
        }
    }
}

fn add_reported_consumer(context: &mut ChannelContext<'_, impl EventListener>, entry: &ConsumerState) -> ConsumerId {
    let mut consumer = Consumer {
        tag: entry.tag.clone(),
        queue: consumers::intern_queue(context, &entry.queue),
        ..Consumer::default()
    };
    consumer.sources.set(Fact::Queue, FactSource::BrokerState);
    state_join::describe_consumer(&mut consumer, entry);
    let consumer_id = consumers::add_consumer(context, consumer);
    if !consumer_id.is_null() {
        context.get_open_state().consumers_by_tag.insert(entry.tag.clone(), consumer_id);
    }
    consumer_id
}

/// Describes a consumer that existed before the state was joined to it.
fn update_consumer(
    context: &mut ChannelContext<'_, impl EventListener>,
    consumer_id: ConsumerId,
    entry: &ConsumerState,
) {
    let Some(consumer) = context.model.consumers.get_mut(consumer_id) else { return };
    let was_tracked = consumer.needs_ack.is_none() && consumer.unacked_count > 0;
    let has_known_queue = consumer.started.is_some() || consumers::has_named_queue(context.model, consumer_id);
    let consumer = &mut context.model.consumers[consumer_id];
    let previous_source = consumer.sources.get(Fact::Prefetch);
    state_join::describe_consumer(consumer, entry);
    let is_newly_described = previous_source != consumer.sources.get(Fact::Prefetch);
    if was_tracked && consumer.needs_ack == Some(false) {
        tag_limits::drop_consumer_tags(context, consumer_id);
    }
    if !has_known_queue {
        anonymous_queues::name_queue(context, consumer_id, &entry.queue, FactSource::BrokerState);
        consumers::assign_queue(context, consumer_id, &entry.queue, FactSource::BrokerState);
    }
    if is_newly_described {
        context.emit(EventKind::ConsumerDescribed(consumer_id));
    }
}

/// Adds the link of `entry`, or describes it if a transfer has already used its handle. `is_known` states that the
/// channel has or had a consumer of its name.
fn apply_link_entry(
    context: &mut ChannelContext<'_, impl EventListener>,
    state: &IndexedState,
    entry: &LinkState,
    is_known: bool,
) {
    let packet_ref = *context.packet_ref;
    let sender = if entry.outgoing { Side::Broker } else { Side::Client };
    let session = &mut context.get_open_state().session;
    let link_id = match session.find_link(sender, entry.handle) {
        Some(link_id) => link_id,
        None if is_known => return,
        None => match session.insert_link(Link::from_handle(entry.handle, sender), sender, entry.handle) {
            Some(link_id) => link_id,
            None => return,
        },
    };
    let link = &mut session.links[link_id];
    if link.attach_frame.is_some() || link.sender != sender {
        return;
    }
    // A credit from a later time cannot be counted down, but a link without any stays so until a `flow`.
    let is_current = state.state.time <= Some(packet_ref.time + state_join::MAX_CLOCK_OFFSET);
    if let Some(credit) = entry.credit.filter(|&credit| is_current || credit == 0) {
        link.set_reported_credit(credit, packet_ref);
    }
    link.name = entry.name.clone();
    if let Some(address) = &entry.address {
        link.set_address(address);
    }
    let consumer_id = link.consumer;
    let has_consumer = entry.outgoing && !link.is_service;
    if session.find_link(sender.get_peer(), entry.handle).is_none() {
        session.assign_handle(link_id, sender.get_peer(), entry.handle);
    }
    let Some(queue) = entry.queue.as_ref().or(entry.address.as_ref()).filter(|_| has_consumer) else { return };
    let consumer_entry = ConsumerState {
        tag: entry.name.clone(),
        queue: queue.clone(),
        manual_ack: entry.manual_ack,
        prefetch: None,
        timeout: None,
        exclusive: false,
        arguments: Default::default(),
    };
    if let Some(consumer) = context.model.consumers.get_mut(consumer_id) {
        consumer.tag = entry.name.clone();
        update_consumer(context, consumer_id, &consumer_entry);
    } else {
        let consumer_id = add_reported_consumer(context, &consumer_entry);
        context.get_open_state().session.links[link_id].consumer = consumer_id;
    }
}
