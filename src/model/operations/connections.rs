//! The lifecycle of a connection.
//!
//! A connection finishes in two steps. It *ends* with its close handshake or with TCP, and its deliveries return to
//! their queues. It is *released* when the decoder drops it. Its tags are kept until then, because the broker's error
//! can arrive after the client has closed its socket.

use super::{channels, clusters, content, eviction, leg_channels, requests, topology};
use crate::base::{Limit, Side};
use crate::model::brokers::BrokerIdentity;
use crate::model::client::ClientKey;
use crate::model::close::CloseFrame;
use crate::model::connection::{Connection, HandshakePhase};
use crate::model::context::{CaptureContext, ChannelContext, ConnectionContext};
use crate::model::event::{EventKind, EventListener};
use crate::model::facts::FactSources;
use crate::model::frame_ref::FrameRef;
use crate::model::ids::ConnectionId;
use crate::model::state::Model;
use crate::model::state_join;
use crate::wire::ConnectionInfo;

/// Adds a connection between `peers` and emits [`EventKind::Connected`].
pub fn add_connection(model: &mut Model, listener: &mut impl EventListener, peers: &ConnectionInfo) -> ConnectionId {
    eviction::evict_released_connections(model);
    model.connection_count += 1;
    let mut connection = Connection::new(model.connection_count, *peers, model.options.heartbeat_timeout);
    connection.handshake.leg_matching = (!peers.has_start).then(Box::default);
    let connection_id = model.connections.insert(connection);
    model.connections_by_sequential_id.insert(model.connection_count, connection_id);
    let context = &mut CaptureContext::new(model, listener, &peers.first_packet).into_connection(connection_id);
    resolve_peers(context);
    context.emit(EventKind::Connected);
    connection_id
}

/// Assigns the connection to a client and a virtual host. It is called whenever the handshake reveals more about them.
pub fn resolve_peers(context: &mut ConnectionContext<'_, impl EventListener>) {
    let model = &mut *context.model;
    let connection = &mut model.connections[context.connection_id];
    let previous_peers = (connection.client, connection.vhost_key);
    let address = connection.get_client_address().get_ip();
    let mut client_key = ClientKey::from_identity(&connection.identity, address);
    if !matches!(client_key, ClientKey::Named(_))
        && let Some(name) = model.options.client_names.find_name(address)
    {
        connection.identity.name = Some(name.clone());
        connection.identity.is_name_configured = true;
        client_key = ClientKey::Named(name.clone());
    }
    connection.client = model.clients.get_or_insert(client_key);
    let identity = BrokerIdentity {
        endpoint: connection.peers.endpoints[Side::Broker],
        cluster_name: connection.server.cluster_name.as_ref(),
        vhost_name: connection.identity.vhost.as_ref(),
        is_open: connection.handshake.phase == HandshakePhase::Open,
    };
    let (vhost_key, mut same_broker) = model.brokers.resolve_vhost_key(&identity, &model.options.brokers);
    connection.vhost_key = vhost_key;
    if !connection.peers.has_start {
        connection.find_process(&model.startup_processes);
    }
    if let Some(state) = &model.broker_state
        && state_join::is_reported_broker(state, connection)
    {
        same_broker = same_broker.or(Some(*model.brokers.reported_broker.get_or_insert(vhost_key.broker)));
        let node = state.endpoints.get(&connection.peers.endpoints[Side::Broker]).cloned().flatten();
        connection.server.node = connection.server.node.take().or(node);
        if let Some(vhost) = &connection.identity.vhost {
            model.topology.add_reported_vhost(connection.vhost_key, vhost);
        }
    }
    let client = connection.client;
    if (client, connection.vhost_key) != previous_peers {
        reassign_channels(model, context.connection_id);
    }
    if let Some(other) = same_broker {
        clusters::merge_brokers(context.model, vhost_key.broker, other);
    }
    if context.model.clients[client] == ClientKey::Overflow {
        context.report_limit(Limit::Clients);
    }
}

/// Attributes the channels and consumers of a midstream connection to the peers that have become known.
fn reassign_channels(model: &mut Model, connection_id: ConnectionId) {
    let connection = &model.connections[connection_id];
    for &channel_id in connection.channels.iter() {
        let Some(channel) = model.channels.get_mut(channel_id) else { continue };
        channel.channel_ref.client = connection.client;
        for &consumer_id in &channel.consumers {
            model.consumers[consumer_id].channel_ref.client = connection.client;
        }
        // Each route caches its publisher, which belongs to the previous client.
        if let Some(state) = &mut channel.open_state {
            state.publish_routes = Default::default();
        }
    }
}

/// Records the broker's frame that completes the handshake.
pub fn complete_handshake(context: &mut ConnectionContext<'_, impl EventListener>) {
    let packet_ref = *context.packet_ref;
    let connection = context.get_connection_mut();
    connection.handshake.advance_to(HandshakePhase::Open);
    connection.opened = Some(packet_ref);
    // Only a complete handshake can be matched with that of another leg.
    connection.handshake.leg_matching.take_if(|_| !connection.is_midstream);
    if !connection.is_midstream {
        connection.sources = FactSources::default();
    }
    resolve_peers(context);
    context.model.proxy_detector.handle_open(&mut context.model.connections, context.connection_id);
    let other_leg = context.get_connection().other_leg;
    if context.model.get_upstream_leg(context.get_connection()).is_some() {
        leg_channels::drop_channels(context.model, other_leg, packet_ref);
    }
    context.emit(EventKind::ConnectionOpened);
}

/// Records a close frame of the connection. For a broker's error, it also identifies the frame that caused it.
pub fn record_close(context: &mut ConnectionContext<'_, impl EventListener>, mut close: CloseFrame) {
    let connection = context.get_connection();
    if channels::is_redundant_close(connection.close.as_ref(), &close) {
        return;
    }
    if close.sender == Side::Broker && close.is_error() {
        close.offending_frame = find_offending_frame(context.model, connection, &close);
    }
    if let Some((_, channel_number)) = close.offending_frame
        && let Some(context) =
            &mut context.enter_channel(connection.channels.find_by_number(Side::Client, channel_number))
    {
        requests::revert_refused_requests(context, &close);
    }
    context.get_connection_mut().close = Some(close.clone());
    context.emit(EventKind::ConnectionClosing(&close));
}

/// Returns the frame that caused `close`, and its channel number. A connection error does not name the channel, so
/// the latest candidate of any channel is chosen.
fn find_offending_frame(model: &Model, connection: &Connection, close: &CloseFrame) -> Option<(FrameRef, u16)> {
    if connection.handshake.phase != HandshakePhase::Open {
        return connection.handshake.last_client_frame.clone().map(|frame_ref| (frame_ref, 0));
    }
    let channels = connection.channels.iter().filter_map(|&channel_id| model.channels.get(channel_id));
    channels
        .filter_map(|channel| Some((channel.find_offending_frame(close)?, channel.get_number())))
        .max_by_key(|(frame_ref, _)| frame_ref.packet_ref)
}

/// Records the response to a close frame, which ends the connection.
pub fn complete_close(context: &mut ConnectionContext<'_, impl EventListener>) {
    context.get_connection_mut().has_close_ok = true;
    end_connection(context);
}

/// Ends the connection with its channels and exclusive queues, unless it has already ended.
pub fn end_connection(context: &mut ConnectionContext<'_, impl EventListener>) {
    let packet_ref = *context.packet_ref;
    let connection = context.get_connection_mut();
    if connection.ended.is_some() {
        return;
    }
    connection.ended = Some(packet_ref);
    if connection.proxy_leg_of.is_some() {
        return;
    }
    for_each_channel(context, channels::end_channel);
    topology::delete_exclusive_queues(context.model, context.connection_id);
    context.emit(EventKind::ConnectionEnded);
}

/// Finalizes a connection that can receive no more events, and queues it for eviction.
pub fn release_connection(model: &mut Model, listener: &mut impl EventListener, connection_id: ConnectionId) {
    let last_packet = model.connections[connection_id].stats.iter().filter_map(|stats| stats.last_packet).max();
    let packet_ref = last_packet.unwrap_or(model.latest_packet);
    let context = &mut CaptureContext::new(model, listener, &packet_ref).into_connection(connection_id);
    for_each_channel(context, |channel_context| {
        channels::apply_pending_gaps(channel_context);
        content::complete_truncated_messages(channel_context);
        if channel_context.get_channel().close.is_some() {
            channels::end_channel(channel_context);
        }
    });
    context.get_connection_mut().is_released = true;
    context.emit(EventKind::ConnectionFinalized);
    // A connection whose end is not in the capture keeps its state, so that the report can show what was outstanding.
    if context.get_connection().ended.is_some() {
        for_each_channel(context, |channel_context| channel_context.get_channel_mut().release_state());
        context.get_connection_mut().channels.clear_numbers();
    }
    context.model.released_connections.push_back(connection_id);
}

/// Calls `operation` for each channel of the connection that has not been evicted, in opening order.
fn for_each_channel<Listener>(
    context: &mut ConnectionContext<'_, Listener>,
    mut operation: impl FnMut(&mut ChannelContext<'_, Listener>),
) {
    let channel_ids = context.get_connection().channels.to_vec();
    for channel_id in channel_ids {
        if let Some(mut channel_context) = context.enter_channel(channel_id) {
            operation(&mut channel_context);
        }
    }
}
