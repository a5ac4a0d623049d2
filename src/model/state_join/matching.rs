//! Decides which entry of the broker's state a connection or a consumer is.

use std::time::Duration;

use crate::base::Side;
use crate::broker_state::{ConnectionState, ConsumerState, IndexedState, StateProtocol, TaggedConsumer};
use crate::capture::Endpoint;
use crate::model::connection::Connection;
use crate::model::normalize::normalize_name;

/// The largest assumed difference between the clocks of the broker and of the capture.
pub const MAX_CLOCK_OFFSET: Duration = Duration::from_secs(3);
/// Libraries and brokers generate tags of at least this length. Shorter ones, such as `ctag1`, repeat among clients.
const MIN_GENERATED_TAG_LENGTH: usize = 20;
/// A tag that more consumers share is not used to identify any of them. It bounds the cost of a lookup.
const MAX_TAG_CANDIDATES: usize = 1_000;

/// Returns the entry of `connection`: the one that it was joined to before, or else the one with its address.
pub fn find_connection<'a>(state: &'a IndexedState, connection: &Connection) -> Option<&'a ConnectionState> {
    let iter_candidates =
        |client| state.iter_connections(client).filter(move |candidate| is_plausible(candidate, connection));
    let find_exact =
        |client, broker| iter_candidates(client).find(|entry| Endpoint::from(entry.broker_address) == broker);
    if let Some(endpoints) = &connection.reported_endpoints {
        return find_exact(endpoints[Side::Client], endpoints[Side::Broker]);
    }
    let client = connection.get_client_address();
    find_exact(client, connection.peers.endpoints[Side::Broker]).or_else(|| {
        // A port mapping or a load balancer can change the broker's address alone. Every host has the loopback
        // addresses, so they identify nothing by themselves.
        get_only(iter_candidates(client)).filter(|_| !client.get_ip().is_loopback())
    })
}

/// Returns the entry of `connection` if a consumer's `tag` on `channel_number` identifies it, as it does through a
/// proxy or NAT. Only a generated tag overrides a match by address.
pub fn find_connection_by_tag<'a>(
    state: &'a IndexedState,
    connection: &Connection,
    channel_number: u16,
    tag: &[u8],
) -> Option<&'a ConnectionState> {
    let (entry, _) = get_only(iter_tag_candidates(state, connection, channel_number, tag)?)?.owner?;
    let is_generated = tag.len() >= MIN_GENERATED_TAG_LENGTH && *normalize_name(tag) != *tag;
    (is_generated || find_connection(state, connection).is_none()).then_some(entry)
}

/// Returns the entry of the consumer with `tag`. If it could be any of several, they must have equal settings.
pub fn find_consumer<'a>(
    state: &'a IndexedState,
    connection: &Connection,
    channel_number: u16,
    tag: &[u8],
) -> Option<&'a ConsumerState> {
    if let Some(entry) = find_connection(state, connection) {
        let channel = entry.find_channel(channel_number)?;
        return channel.consumers.iter().find(|consumer| *consumer.tag == *tag);
    }
    let mut candidates = iter_tag_candidates(state, connection, channel_number, tag)?.map(|tagged| tagged.consumer);
    candidates.next().filter(|first| candidates.all(|other| other == *first))
}

/// Returns whether `connection` leads to the broker that `state` describes.
pub fn is_reported_broker(state: &IndexedState, connection: &Connection) -> bool {
    if connection.reported_endpoints.is_some()
        || state.endpoints.contains_key(&connection.peers.endpoints[Side::Broker])
    {
        return true;
    }
    // Unless a name is configured, each node announces its own node name, with the domain of its host.
    let Some(announced_name) = &connection.server.cluster_name else { return false };
    let strip_domain = |name: &[u8]| name.split(|&byte| byte == b'.').next().map(<[u8]>::to_vec);
    state.state.cluster_name.as_ref() == Some(announced_name)
        || state.state.nodes.iter().any(|node| strip_domain(&node.name) == strip_domain(announced_name))
}

/// Iterates over the consumers with `tag` that can be on `channel_number` of `connection`. Returns `None` if there are
/// too many to examine.
fn iter_tag_candidates<'a>(
    state: &'a IndexedState,
    connection: &Connection,
    channel_number: u16,
    tag: &[u8],
) -> Option<impl Iterator<Item = TaggedConsumer<'a>>> {
    let is_candidate = move |tagged: &TaggedConsumer| {
        tagged.owner.is_none_or(|(entry, number)| number == channel_number && is_plausible(entry, connection))
    };
    let candidates = state.iter_consumers(tag);
    (candidates.len() <= MAX_TAG_CANDIDATES).then(|| candidates.filter(is_candidate))
}

/// Returns whether `entry` has the protocol and the start time of `connection`. A port can be used again at once, so
/// an equal address does not show that.
fn is_plausible(entry: &ConnectionState, connection: &Connection) -> bool {
    let has_other_protocol = connection.protocol.is_some()
        && entry.protocol.is_some_and(|protocol| (protocol == StateProtocol::Amqp10) != connection.is_v10());
    let first_time = connection.peers.first_packet.time;
    let has_other_start = entry.connected_at.is_some_and(|connected_at| {
        let is_too_early = connection.peers.has_start && connected_at + MAX_CLOCK_OFFSET < first_time;
        is_too_early || connected_at > first_time + MAX_CLOCK_OFFSET
    });
    !has_other_protocol && !has_other_start
}

fn get_only<Item>(mut items: impl Iterator<Item = Item>) -> Option<Item> {
    items.next().filter(|_| items.next().is_none())
}
