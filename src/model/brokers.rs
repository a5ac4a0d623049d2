//! Assigns endpoints to brokers. A broker is a cluster: all its nodes share one topology.

use std::net::{IpAddr, SocketAddr};

use foldhash::{HashMap, HashSet};

use super::ids::VhostKey;
use crate::base::text::SanitizedText;
use crate::base::{Limit, Name};
use crate::capture::Endpoint;

/// A `[[broker]]` table of the configuration: addresses that are one broker, and no other configured one.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfiguredBroker {
    pub name: Option<String>,
    pub addresses: Vec<NodeAddress>,
}

/// An IP address with an optional port.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct NodeAddress {
    ip: IpAddr,
    port: Option<u16>,
}

impl TryFrom<String> for NodeAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let with_port = text.parse().map(|address: SocketAddr| (address.ip(), Some(address.port())));
        let (ip, port) = with_port.or_else(|_| text.parse().map(|ip: IpAddr| (ip, None))).map_err(|_| {
            format!(
                "invalid address `{}`: expected an IP address with an optional port, such as \"10.0.0.5\" or \
                 \"[::1]:5672\"; host names are not resolved",
                SanitizedText(text.as_bytes())
            )
        })?;
        Ok(Self { ip: ip.to_canonical(), port })
    }
}

/// Returns the index of the broker that lists `endpoint`. An address with a port takes precedence over one without.
fn find_configured_index(configured: &[ConfiguredBroker], endpoint: Endpoint) -> Option<usize> {
    [Some(endpoint.port), None].into_iter().find_map(|port| {
        let is_match = |address: &NodeAddress| address.ip == endpoint.get_ip() && address.port == port;
        configured.iter().position(|broker| broker.addresses.iter().any(is_match))
    })
}

/// Returns whether `cluster_name` is a node's own name, which it announces unless a name is configured.
fn is_node_name(cluster_name: &Name) -> bool {
    cluster_name.contains(&b'@')
}

struct Broker {
    /// The first name that one of its nodes announced.
    cluster_name: Option<Name>,
    /// The first endpoint at which the broker was observed.
    endpoint: Endpoint,
    /// Its entry in the configuration.
    configuration: Option<ConfiguredBroker>,
    /// Whether a connection has passed its handshake, so that the model can hold topology or messages of the broker.
    is_in_use: bool,
    /// The index of the broker that has replaced this one.
    merged_into: Option<u32>,
}

/// What a connection shows about its broker.
pub(super) struct BrokerIdentity<'a> {
    pub endpoint: Endpoint,
    pub cluster_name: Option<&'a Name>,
    pub vhost_name: Option<&'a Name>,
    /// Whether the connection has passed its handshake.
    pub is_open: bool,
}

/// Interns brokers and virtual host names. The maps hold indexes into the vectors.
#[derive(Default)]
pub struct BrokerTable {
    brokers: Vec<Broker>,
    by_endpoint: HashMap<Endpoint, u32>,
    by_cluster_name: HashMap<Name, u32>,
    by_configured_index: HashMap<usize, u32>,
    /// The number of brokers that are in use and have not been merged into another.
    in_use_count: usize,
    /// The source and the target of each pair of brokers between which a client may forward messages.
    pub(super) forwarding_pairs: HashSet<(u32, u32)>,
    /// The source and the target of each pair of brokers that have received equal publishes without a proxy.
    pub(super) shovel_pairs: HashSet<(u32, u32)>,
    /// The endpoints that have announced a cluster name.
    named_endpoints: HashSet<Endpoint>,
    /// The first broker that the broker's state was found to describe.
    pub(super) reported_broker: Option<u32>,
    vhost_names: Vec<Name>,
    vhost_indexes: HashMap<Name, u32>,
}

impl BrokerTable {
    /// Returns the key of the virtual host of `identity`, and interns it and its broker. The second value is another
    /// broker that `identity` shows to be the same one. The caller must merge them.
    ///
    /// Beyond `Limit::Topology`, a new broker is mapped to the first broker and a new virtual host is unknown.
    pub(super) fn resolve_vhost_key(
        &mut self,
        identity: &BrokerIdentity,
        configured: &[ConfiguredBroker],
    ) -> (VhostKey, Option<u32>) {
        let BrokerIdentity { endpoint, cluster_name, vhost_name, is_open } = *identity;
        let configured_index = find_configured_index(configured, endpoint);
        let at_endpoint = self.by_endpoint.get(&endpoint).map(|&broker| self.get_current_index(broker));
        let with_name = cluster_name.and_then(|name| self.by_cluster_name.get(name));
        let with_name = with_name.map(|&broker| self.get_current_index(broker));
        // A node that was merged without a handshake has the name of another node, until it announces its own.
        let is_unnamed = |&broker: &u32| {
            self.brokers[broker as usize].cluster_name.as_ref().is_none_or(|name| {
                is_node_name(name)
                    && cluster_name.is_some_and(is_node_name)
                    && !self.named_endpoints.contains(&endpoint)
            })
        };
        let (known_broker, duplicate) = match (configured_index, cluster_name) {
            (Some(index), _) => (self.by_configured_index.get(&index).map(|&id| self.get_current_index(id)), with_name),
            (None, Some(_)) => (with_name.or(at_endpoint.filter(is_unnamed)), at_endpoint.filter(is_unnamed)),
            (None, None) => (at_endpoint, None),
        };
        if self.by_endpoint.len() + self.brokers.len() + self.vhost_names.len() >= Limit::Topology.get_value() {
            let vhost = vhost_name.and_then(|name| self.vhost_indexes.get(name).copied());
            return (VhostKey { broker: known_broker.unwrap_or(self.get_current_index(0)), vhost }, None);
        }

        let broker = known_broker.unwrap_or_else(|| {
            let configuration = configured_index.map(|index| configured[index].clone());
            self.brokers.push(Broker {
                cluster_name: None,
                endpoint,
                configuration,
                is_in_use: false,
                merged_into: None,
            });
            self.brokers.len() as u32 - 1
        });
        self.by_endpoint.insert(endpoint, broker);
        self.by_configured_index.extend(configured_index.map(|index| (index, broker)));
        let entry = &mut self.brokers[broker as usize];
        if let Some(cluster_name) = cluster_name {
            entry.cluster_name.get_or_insert_with(|| cluster_name.clone());
            self.named_endpoints.insert(endpoint);
            self.by_cluster_name.entry(cluster_name.clone()).or_insert(broker);
        }
        if is_open && !std::mem::replace(&mut entry.is_in_use, true) {
            self.in_use_count += 1;
        }
        let duplicate =
            duplicate.filter(|&other| self.brokers[other as usize].is_in_use && self.can_merge(broker, other));
        (VhostKey { broker, vhost: vhost_name.map(|name| self.intern_vhost(name)) }, duplicate)
    }

    /// Returns whether the model holds more than one broker.
    #[inline]
    pub(super) fn has_several_brokers(&self) -> bool {
        self.in_use_count > 1
    }

    /// Returns whether `first` and `second` are different entries that can be the nodes of one cluster. Nodes with a
    /// configured `cluster_name` all announce it, so such a name rules out any other.
    pub(super) fn can_merge(&self, first: u32, second: u32) -> bool {
        let [first_entry, second_entry] = [first, second].map(|broker| &self.brokers[broker as usize]);
        let names = first_entry.cluster_name.as_ref().zip(second_entry.cluster_name.as_ref());
        first != second
            && (first_entry.configuration.is_none() || second_entry.configuration.is_none())
            && names.is_none_or(|(name, other)| name == other || (is_node_name(name) && is_node_name(other)))
    }

    /// Makes the endpoints and the names of `source` refer to `target`.
    pub(super) fn merge(&mut self, source: u32, target: u32) {
        let [source_entry, target_entry] = (self.brokers.get_disjoint_mut([source as usize, target as usize]))
            .expect("can_merge requires two different brokers");
        source_entry.merged_into = Some(target);
        target_entry.cluster_name = target_entry.cluster_name.take().or(source_entry.cluster_name.take());
        target_entry.configuration = target_entry.configuration.take().or(source_entry.configuration.take());
        self.in_use_count -= usize::from(source_entry.is_in_use && target_entry.is_in_use);
        target_entry.is_in_use |= source_entry.is_in_use;
    }

    /// Returns the index of `broker`, or of the broker into which it has been merged.
    pub(super) fn get_current_index(&self, mut broker: u32) -> u32 {
        while let Some(target) = self.brokers[broker as usize].merged_into {
            broker = target;
        }
        broker
    }

    fn intern_vhost(&mut self, name: &Name) -> u32 {
        *self.vhost_indexes.entry(name.clone()).or_insert_with(|| {
            self.vhost_names.push(name.clone());
            self.vhost_names.len() as u32 - 1
        })
    }

    /// Returns the configured name of the broker of `vhost_key`, or else its cluster name, or else its endpoint.
    pub fn format_broker_name(&self, vhost_key: VhostKey) -> String {
        let broker = &self.brokers[self.get_current_index(vhost_key.broker) as usize];
        match (&broker.configuration, &broker.cluster_name) {
            (Some(ConfiguredBroker { name: Some(name), .. }), _) => SanitizedText(name.as_bytes()).to_string(),
            (_, Some(cluster_name)) => cluster_name.to_string(),
            _ => broker.endpoint.to_string(),
        }
    }

    pub fn get_vhost_name(&self, vhost_key: VhostKey) -> Option<&Name> {
        self.vhost_names.get(vhost_key.vhost? as usize)
    }
}
