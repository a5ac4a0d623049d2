//! The filter fields that identify a connection and its client.

use super::fields::Field;
use super::record::Predicate;
use crate::capture::Endpoint;
use crate::model::{ClientId, Connection, Model};

/// The identity of a connection. A field is `None` if the handshake has not revealed it, or if the model has aggregated
/// the connection into its client.
#[derive(Clone, Copy, Default)]
pub struct ConnectionView<'a> {
    pub sequential_id: u64,
    pub client: ClientId,
    pub address: Option<Endpoint>,
    pub name: Option<&'a [u8]>,
    pub library: Option<&'a [u8]>,
    pub user: Option<&'a [u8]>,
    pub vhost: Option<&'a [u8]>,
}

impl<'a> ConnectionView<'a> {
    #[inline]
    pub fn from_connection(connection: &'a Connection) -> Self {
        let identity = &connection.identity;
        Self {
            sequential_id: connection.sequential_id,
            client: connection.client,
            address: Some(connection.get_client_address()),
            name: identity.name.as_deref(),
            library: identity.library.as_deref(),
            user: identity.user.as_deref(),
            vhost: identity.vhost.as_deref(),
        }
    }

    /// Looks up the connection `sequential_id` in `model`. If it has been aggregated, only its id and `client` are
    /// known.
    pub fn from_id(model: &'a Model, sequential_id: u64, client: ClientId) -> Self {
        let aggregated = Self { sequential_id, client, ..Self::default() };
        model.find_connection(sequential_id).map_or(aggregated, Self::from_connection)
    }

    /// Returns whether any value of `field` satisfies `predicate`. Only the fields of a connection have values.
    pub(super) fn matches_any_value(&self, model: &Model, field: &Field, predicate: &Predicate<'_>) -> bool {
        match field {
            Field::Connection => predicate.test_number(self.sequential_id),
            Field::Client => {
                predicate.test_optional_text(self.name) || predicate.test_str(&model.clients[self.client].to_string())
            }
            Field::Address => self.address.is_some_and(|address| test_address(predicate, address)),
            Field::Library => predicate.test_optional_text(self.library),
            Field::User => predicate.test_optional_text(self.user),
            Field::Vhost => predicate.test_optional_text(self.vhost),
            _ => false,
        }
    }
}

/// Tests `address` without and with its port.
pub(super) fn test_address(predicate: &Predicate<'_>, address: Endpoint) -> bool {
    predicate.test_str(&address.get_ip().to_string()) || predicate.test_str(&address.to_string())
}
