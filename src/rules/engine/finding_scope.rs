//! The names and addresses of all occurrences of a finding. A filter tests these, so that it still selects the finding
//! after the model has evicted its connections.

use std::collections::BTreeSet;

use crate::base::Name;
use crate::capture::Endpoint;
use crate::model::{ClientId, Connection};

/// The maximum number of values in a [`ValueSet`].
const MAX_VALUES: usize = 1_000;

/// The distinct values of one field.
#[derive(Clone, Debug)]
pub struct ValueSet<T> {
    values: BTreeSet<T>,
    has_overflowed: bool,
}

impl<T> Default for ValueSet<T> {
    fn default() -> Self {
        Self { values: BTreeSet::new(), has_overflowed: false }
    }
}

impl<T: Ord + Clone> ValueSet<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.values.iter()
    }

    /// Returns whether a value was discarded because the set was full.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    pub(super) fn insert(&mut self, value: Option<&T>) {
        let Some(value) = value.filter(|value| !self.has_overflowed && !self.values.contains(value)) else { return };
        self.has_overflowed = self.values.len() == MAX_VALUES;
        if !self.has_overflowed {
            self.values.insert(value.clone());
        }
    }
}

/// The values that the occurrences of a finding have, by filter field.
#[derive(Clone, Debug, Default)]
pub struct FindingScope {
    pub clients: ValueSet<ClientId>,
    pub connection_names: ValueSet<Name>,
    pub addresses: ValueSet<Endpoint>,
    pub libraries: ValueSet<Name>,
    pub users: ValueSet<Name>,
    pub vhosts: ValueSet<Name>,
    pub channels: ValueSet<u16>,
    pub queues: ValueSet<Name>,
    pub exchanges: ValueSet<Name>,
}

impl FindingScope {
    pub(super) fn add_connection(&mut self, connection: &Connection) {
        let identity = &connection.identity;
        self.clients.insert(Some(&connection.client));
        self.connection_names.insert(identity.name.as_ref());
        self.addresses.insert(Some(&connection.get_client_address()));
        self.libraries.insert(identity.library.as_ref());
        self.users.insert(identity.user.as_ref());
        self.vhosts.insert(identity.vhost.as_ref());
    }
}
