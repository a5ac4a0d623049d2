//! Lookup tables over a broker's state. They are built before the state reaches the analysis thread.

use std::collections::BTreeMap;
use std::hash::Hash;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::format::{BrokerState, ConnectionState, ConsumerState, ExchangeState, QueueState};
use crate::base::Name;
use crate::capture::Endpoint;

/// Maps a key to the positions of all entries that have it.
struct MultiIndex<Key, Position>(HashMap<Key, SmallVec<[Position; 1]>>);

impl<Key: Eq + Hash, Position> FromIterator<(Key, Position)> for MultiIndex<Key, Position> {
    fn from_iter<Entries: IntoIterator<Item = (Key, Position)>>(entries: Entries) -> Self {
        let mut map = HashMap::<_, SmallVec<_>>::default();
        for (key, position) in entries {
            map.entry(key).or_default().push(position);
        }
        Self(map)
    }
}

/// The indexes of a consumer in the nested lists of the state.
#[derive(Clone, Copy)]
struct ConsumerPosition {
    /// The indexes of the connection and the channel, or `None` for an element of [`BrokerState::consumers`].
    owner: Option<(usize, usize)>,
    index: usize,
}

/// A consumer that was found by its tag.
#[derive(Clone, Copy)]
pub struct TaggedConsumer<'a> {
    pub consumer: &'a ConsumerState,
    /// Its connection and channel number, if the state has them.
    pub owner: Option<(&'a ConnectionState, u16)>,
}

/// A broker's state with its lookup tables.
pub struct IndexedState {
    pub state: BrokerState,
    /// The addresses at which the broker has accepted connections or listens, except wildcard addresses. Each has
    /// the name of its node, unless several nodes report it, as they do behind a proxy that sends PROXY headers.
    pub endpoints: BTreeMap<Endpoint, Option<Name>>,
    connections_by_client: MultiIndex<Endpoint, usize>,
    consumers_by_tag: MultiIndex<Name, ConsumerPosition>,
    /// The positions of the queues with each name, sorted by virtual host.
    queues_by_name: MultiIndex<Name, usize>,
    /// The positions of the exchanges with each name, sorted by virtual host.
    exchanges_by_name: MultiIndex<Name, usize>,
}

impl IndexedState {
    pub fn new(mut state: BrokerState) -> Self {
        state.queues.sort_by(|left, right| left.vhost.cmp(&right.vhost));
        state.exchanges.sort_by(|left, right| left.vhost.cmp(&right.vhost));
        for connection in &mut state.connections {
            connection.channels.sort_by_key(|channel| channel.number);
        }
        Self {
            endpoints: index_endpoints(&state),
            connections_by_client: (state.connections.iter().map(|connection| connection.client_address.into()))
                .zip(0..)
                .collect(),
            consumers_by_tag: index_consumers(&state),
            queues_by_name: state.queues.iter().map(|queue| queue.name.clone()).zip(0..).collect(),
            exchanges_by_name: state.exchanges.iter().map(|exchange| exchange.name.clone()).zip(0..).collect(),
            state,
        }
    }

    /// Iterates over the connections from `client`. One port can have connections to several nodes.
    pub fn iter_connections(&self, client: Endpoint) -> impl Iterator<Item = &ConnectionState> {
        self.connections_by_client.0.get(&client).into_iter().flatten().map(|&index| &self.state.connections[index])
    }

    /// Iterates over the consumers with `tag`, which is unique only within a channel.
    pub fn iter_consumers(&self, tag: &[u8]) -> impl ExactSizeIterator<Item = TaggedConsumer<'_>> + use<'_> {
        let positions = self.consumers_by_tag.0.get(tag).map_or(&[][..], |positions| positions);
        positions.iter().map(|position| match position.owner {
            None => TaggedConsumer { consumer: &self.state.consumers[position.index], owner: None },
            Some((connection_index, channel_index)) => {
                let connection = &self.state.connections[connection_index];
                let channel = &connection.channels[channel_index];
                TaggedConsumer {
                    consumer: &channel.consumers[position.index],
                    owner: Some((connection, channel.number)),
                }
            }
        })
    }

    pub fn find_queue(&self, vhost: &Name, name: &[u8]) -> Option<&QueueState> {
        find_in_vhost(&self.state.queues, self.queues_by_name.0.get(name)?, vhost, |queue| &queue.vhost)
    }

    pub fn find_exchange(&self, vhost: &Name, name: &[u8]) -> Option<&ExchangeState> {
        find_in_vhost(&self.state.exchanges, self.exchanges_by_name.0.get(name)?, vhost, |exchange| &exchange.vhost)
    }

    /// Returns the only virtual host that has `exchange`, or for the default exchange the queue `routing_key`.
    pub fn find_route_vhost(&self, exchange: &[u8], routing_key: &[u8]) -> Option<&Name> {
        if exchange.is_empty() {
            let [index] = self.queues_by_name.0.get(routing_key)?[..] else { return None };
            return Some(&self.state.queues[index].vhost);
        }
        let [index] = self.exchanges_by_name.0.get(exchange)?[..] else { return None };
        Some(&self.state.exchanges[index].vhost)
    }
}

fn index_endpoints(state: &BrokerState) -> BTreeMap<Endpoint, Option<Name>> {
    let listeners =
        state.nodes.iter().flat_map(|node| node.listeners.iter().map(|&address| (address, Some(&node.name))));
    let accepted = state.connections.iter().map(|connection| (connection.broker_address, connection.node.as_ref()));
    let mut endpoints = BTreeMap::new();
    for (address, node_name) in listeners.chain(accepted).filter(|(address, _)| !address.ip().is_unspecified()) {
        let listed_name = endpoints.entry(address.into()).or_insert_with(|| node_name.cloned());
        listed_name.take_if(|listed_name| Some(&*listed_name) != node_name);
    }
    endpoints
}

fn index_consumers(state: &BrokerState) -> MultiIndex<Name, ConsumerPosition> {
    let owned_lists = state.connections.iter().enumerate().flat_map(|(connection_index, connection)| {
        let channels = connection.channels.iter().enumerate();
        channels.map(move |(channel_index, channel)| (Some((connection_index, channel_index)), &channel.consumers))
    });
    let lists = owned_lists.chain([(None, &state.consumers)]);
    let entries = lists.flat_map(|(owner, consumers)| {
        consumers
            .iter()
            .enumerate()
            .map(move |(index, consumer)| (consumer.tag.clone(), ConsumerPosition { owner, index }))
    });
    entries.collect()
}

/// Selects the element of `entities` at one of `indexes`, which are sorted by virtual host.
fn find_in_vhost<'a, Entity>(
    entities: &'a [Entity],
    indexes: &[usize],
    vhost: &Name,
    get_vhost: fn(&Entity) -> &Name,
) -> Option<&'a Entity> {
    let position = indexes.binary_search_by(|&index| get_vhost(&entities[index]).cmp(vhost)).ok()?;
    Some(&entities[indexes[position]])
}
