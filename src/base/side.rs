//! The two endpoints of a connection, and a container that holds one value for each.

use std::fmt;
use std::ops::{Index, IndexMut};

// The role of an endpoint. A doc comment here would become part of the published JSON Schema.
/// The role of a peer in a connection.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Client,
    Broker,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Client, Self::Broker];

    #[inline]
    pub fn get_peer(self) -> Self {
        match self {
            Self::Client => Self::Broker,
            Self::Broker => Self::Client,
        }
    }

    pub fn get_name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Broker => "broker",
        }
    }

    /// Returns the arrow for data that this side sends, in a diagram with the client on the left.
    pub fn get_arrow(self) -> &'static str {
        match self {
            Self::Client => "->",
            Self::Broker => "<-",
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.get_name())
    }
}

/// One value per [`Side`]. Indexing by side lets both directions share the same code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerSide<T>([T; 2]);

impl<T> PerSide<T> {
    pub fn new(client: T, broker: T) -> Self {
        Self([client, broker])
    }

    /// Returns the value of `side`, then the value of its peer.
    #[inline]
    pub fn get_pair_mut(&mut self, side: Side) -> (&mut T, &mut T) {
        let [client, broker] = &mut self.0;
        match side {
            Side::Client => (client, broker),
            Side::Broker => (broker, client),
        }
    }

    /// Exchanges the client's value with the broker's.
    pub fn swap(&mut self) {
        self.0.swap(0, 1);
    }

    /// Iterates over the client's value, then the broker's.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

impl<T> Index<Side> for PerSide<T> {
    type Output = T;

    #[inline]
    fn index(&self, side: Side) -> &T {
        &self.0[side as usize]
    }
}

impl<T> IndexMut<Side> for PerSide<T> {
    #[inline]
    fn index_mut(&mut self, side: Side) -> &mut T {
        &mut self.0[side as usize]
    }
}
