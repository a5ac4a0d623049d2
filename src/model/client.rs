//! Identifies the client program of a connection.

use std::fmt;
use std::net::IpAddr;

use foldhash::HashMap;

use super::ids::ClientId;
use super::normalize::normalize_name;
use super::stats::MessageTotals;
use crate::base::{Limit, Name};
use crate::wire::Items;

/// The values that a client sends in its handshake. A field is `None` if it was not sent or not captured.
#[derive(Clone, Default)]
pub struct ClientIdentity {
    /// The `connection_name` client property.
    pub name: Option<Name>,
    /// Whether `name` is from the `[clients]` table of the configuration instead.
    pub is_name_configured: bool,
    /// The `product` client property.
    pub library: Option<Name>,
    pub version: Option<Name>,
    pub user: Option<Name>,
    /// The SASL mechanism.
    pub mechanism: Option<Name>,
    pub vhost: Option<Name>,
}

impl ClientIdentity {
    pub(super) fn read_client_properties(&mut self, properties: Items<'_>) {
        let get_property = |name| properties.get_text(name).filter(|text| !text.is_empty());
        self.name = get_property("connection_name").map(Name::from);
        self.is_name_configured = false;
        self.library = name_library(get_property("product"), get_property("platform"));
        self.version = get_property("version").map(Name::from);
    }

    /// Stores the SASL `mechanism` and `user`, and returns a description of the login for use as evidence.
    pub(super) fn record_login(&mut self, mechanism: &[u8], user: Option<&[u8]>) -> String {
        self.user = user.map(Name::from);
        let mechanism = self.mechanism.insert(mechanism.into());
        self.user.as_ref().map_or_else(|| mechanism.to_string(), |user| format!("user {user:?} by {mechanism}"))
    }
}

/// Returns the name of the client library with the client properties `product` and `platform`.
pub(super) fn name_library(product: Option<&[u8]>, platform: Option<&[u8]>) -> Option<Name> {
    match (product, platform) {
        // Several of RabbitMQ's client libraries send the same product name, so the platform distinguishes them.
        (Some(b"RabbitMQ"), Some(platform)) => {
            Some(format!("RabbitMQ {} client", Name::from(platform)).as_str().into())
        }
        _ => product.map(Name::from),
    }
}

/// The identity by which connections are attributed to one client program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ClientKey {
    /// The normalized connection name.
    Named(Name),
    /// The connection has no usable name. `user` and `vhost` are normalized.
    Unnamed { user: Option<Name>, vhost: Option<Name>, library: Option<Name> },
    /// The handshake is not in the capture. Unrelated programs can share an address, for example behind NAT.
    Address(IpAddr),
    /// All clients beyond `Limit::Clients`.
    Overflow,
}

impl ClientKey {
    pub(super) fn from_identity(identity: &ClientIdentity, address: IpAddr) -> Self {
        if let Some(name) = identity.name.clone().filter(|_| identity.is_name_configured) {
            return Self::Named(name);
        }
        let normalize = |name: &Option<Name>| name.as_deref().map(normalize_name);
        // A name that is only a UUID is normalized to `*`, which does not identify a program.
        if let Some(name) =
            normalize(&identity.name).filter(|name| name.iter().any(|byte| !byte.is_ascii_punctuation()))
        {
            return Self::Named(name);
        }
        match identity {
            ClientIdentity { library: None, user: None, .. } => Self::Address(address),
            ClientIdentity { user, vhost, library, .. } => {
                Self::Unnamed { user: normalize(user), vhost: normalize(vhost), library: library.clone() }
            }
        }
    }

    /// Returns whether two connections with this key can be assumed to belong to one program.
    pub fn is_identifying(&self) -> bool {
        matches!(self, Self::Named(_) | Self::Unnamed { .. })
    }
}

impl fmt::Display for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => name.fmt(f),
            Self::Unnamed { user, vhost, library } => {
                if let Some(library) = library {
                    write!(f, "{library}{}", if user.is_some() { " as " } else { "" })?;
                }
                if let Some(user) = user {
                    user.fmt(f)?;
                }
                match vhost {
                    Some(vhost) if **vhost != *b"/" => write!(f, " in {vhost}"),
                    _ => Ok(()),
                }
            }
            Self::Address(address) => write!(f, "client at {address}"),
            Self::Overflow => f.write_str("other clients"),
        }
    }
}

impl serde::Serialize for ClientKey {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A client program, which can have several connections.
pub struct Client {
    pub key: ClientKey,
    /// The totals of the client's connections that have been evicted from the model.
    pub aggregated: AggregatedConnections,
}

/// The totals that remain of evicted connections and channels.
#[derive(Clone, Copy, Default)]
pub struct AggregatedConnections {
    pub connection_count: u64,
    pub channel_count: u64,
    pub totals: MessageTotals,
}

/// Interns clients. An entry is never removed, so a [`ClientId`] stays valid.
#[derive(Default)]
pub struct ClientTable {
    clients: Vec<Client>,
    ids: HashMap<ClientKey, ClientId>,
}

impl ClientTable {
    /// Returns the id of `key`, or the id of [`ClientKey::Overflow`] if `key` is new and the table is full.
    pub(super) fn get_or_insert(&mut self, key: ClientKey) -> ClientId {
        let has_capacity = self.clients.len() < Limit::Clients.get_value() || self.ids.contains_key(&key);
        let key = if has_capacity { key } else { ClientKey::Overflow };
        *self.ids.entry(key).or_insert_with_key(|key| {
            self.clients.push(Client { key: key.clone(), aggregated: AggregatedConnections::default() });
            ClientId(self.clients.len() as u32 - 1)
        })
    }

    pub(super) fn get_aggregated_mut(&mut self, id: ClientId) -> &mut AggregatedConnections {
        &mut self.clients[id.0 as usize].aggregated
    }

    pub fn iter(&self) -> impl Iterator<Item = (ClientId, &Client)> {
        (0..).map(ClientId).zip(&self.clients)
    }
}

impl std::ops::Index<ClientId> for ClientTable {
    type Output = ClientKey;

    fn index(&self, id: ClientId) -> &ClientKey {
        &self.clients[id.0 as usize].key
    }
}
