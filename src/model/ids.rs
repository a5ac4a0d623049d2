//! The identifiers by which the entities of the model refer to each other.

slotmap::new_key_type! {
    /// A key of `Model::connections`. Like all keys here, it is null by default, and a lookup with the key of an
    /// evicted entity fails even if its slot has been reused.
    pub struct ConnectionId;
    /// A key of `Model::channels`.
    pub struct ChannelId;
    /// A key of `Model::consumers`.
    pub struct ConsumerId;
    /// A key of `Topology::queues`.
    pub struct QueueId;
    /// A key of `Topology::exchanges`.
    pub struct ExchangeId;
    /// A key of `Topology::publishers`.
    pub struct PublisherId;
}

/// The number of a message. Messages are numbered from 1 in the order of their first observation, and the default value
/// is the null id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TraceId(u64);

impl TraceId {
    pub(super) const MAX: Self = Self(u64::MAX);

    #[inline]
    pub fn from_number(number: u64) -> Self {
        Self(number)
    }

    /// Returns 0 for the null id.
    #[inline]
    pub fn get_number(self) -> u64 {
        self.0
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// Returns `None` for the null id.
    pub fn to_message_number(self) -> Option<u64> {
        (!self.is_null()).then_some(self.0)
    }
}

/// The index of a `DeliveredCopy`. It is reused, so a holder must verify it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyId(pub(super) nonmax::NonMaxU32);

/// An index into the `ClientTable`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct ClientId(pub(super) u32);

/// Identifies a channel and its client in reports. Unlike a [`ChannelId`], it remains meaningful after eviction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChannelRef {
    /// The sequential id of the connection.
    pub connection_id: u64,
    /// The channel number.
    pub channel: u16,
    pub client: ClientId,
}

/// Identifies a virtual host of a broker, which is the namespace of queues and exchanges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct VhostKey {
    pub(super) broker: u32,
    /// This is `None` if the connection's handshake is not in the capture.
    pub(super) vhost: Option<u32>,
}

impl VhostKey {
    /// Returns whether both keys can denote the same virtual host. An unknown one matches any on the same broker.
    #[inline]
    pub fn is_compatible_with(self, other: Self) -> bool {
        self.broker == other.broker && (self.vhost == other.vhost || self.vhost.is_none() || other.vhost.is_none())
    }
}
