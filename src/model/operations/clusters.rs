//! Merges brokers that turn out to be the nodes of one cluster.

use super::topology;
use crate::base::Side;
use crate::model::connection::Connection;
use crate::model::context::ChannelContext;
use crate::model::event::EventListener;
use crate::model::state::Model;

/// The prefixes of the connection names of RabbitMQ's plugins that move messages between brokers.
const FORWARDER_NAME_PREFIXES: [&[u8]; 2] = [b"Shovel ", b"Federation link"];

/// Merges the brokers `first` and `second` with their topology and messages, unless they are known to be different.
#[cold]
pub fn merge_brokers(model: &mut Model, first: u32, second: u32) {
    let [first, second] = [first, second].map(|broker| model.brokers.get_current_index(broker));
    if !model.brokers.can_merge(first, second) {
        return;
    }
    let source = first.max(second);
    let target = first.min(second);
    model.brokers.merge(source, target);
    for connection in model.connections.values_mut().filter(|connection| connection.vhost_key.broker == source) {
        connection.vhost_key.broker = target;
    }
    let replacements = model.topology.merge_broker(source, target);
    model.traces.replace_broker(source, target);
    topology::merge_queues(model, &replacements);
    tracing::debug!(packet = model.latest_packet.packet_id.get_number(), "two endpoints are nodes of one broker");
}

/// Merges the connection's broker with the one on which the completed delivery was published, if that is another one.
/// It must precede the correlation of that delivery.
#[cold]
pub fn check_delivery_origin(context: &mut ChannelContext<'_, impl EventListener>) {
    let model = &mut *context.model;
    let vhost_key = model.connections[context.connection_id].vhost_key;
    let channel = &mut model.channels[context.channel_id];
    let channel_ref = channel.channel_ref;
    let assembler = &mut channel.get_open_state().assemblers[Side::Broker];
    let (observation, _) = assembler.observe(vhost_key, channel_ref, context.channel_id, *context.packet_ref, 0);
    if observation.message.metadata.is_forwarded {
        return;
    }
    let Some((origin, is_delivered)) = model.traces.find_publish_on_other_broker(&observation) else { return };
    let brokers = (origin.broker, vhost_key.broker);
    // A shovel that runs on the second broker consumes from the first, and publishes without the network.
    if model.brokers.can_merge(brokers.0, brokers.1)
        && !model.brokers.shovel_pairs.contains(&brokers)
        && !(is_delivered && is_forwarded(model, brokers))
    {
        merge_brokers(model, brokers.0, brokers.1);
    }
}

/// Returns whether a consumer on the broker `source` may forward messages to the broker `target`. A positive result is
/// cached.
fn is_forwarded(model: &mut Model, (source, target): (u32, u32)) -> bool {
    if model.brokers.forwarding_pairs.contains(&(source, target)) {
        return true;
    }
    let iter_connections =
        |broker| model.connections.values().filter(move |connection| connection.vhost_key.broker == broker);
    let target_hosts: foldhash::HashSet<_> =
        iter_connections(target).map(|connection| connection.peers.endpoints[Side::Broker].get_ip()).collect();
    let may_forward = |connection: &Connection| match &connection.identity.name {
        Some(name) => FORWARDER_NAME_PREFIXES.iter().any(|prefix| name.starts_with(prefix)),
        None => connection.is_midstream && target_hosts.contains(&connection.get_client_address().get_ip()),
    };
    let has_forwarder =
        iter_connections(source).filter(|connection| connection.proxy_leg_of.is_none()).any(may_forward);
    has_forwarder && model.brokers.forwarding_pairs.insert((source, target))
}
