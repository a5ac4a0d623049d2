//! The state that every recorder needs while it handles one model event.

use crate::base::Name;
use crate::filter::{Filter, ReportRecord};
use crate::model::{Connection, Model, Queue};
use crate::snapshot::names::NameNormalizer;

/// The connection on which an event occurred, and the means to filter and name what it refers to.
pub struct EventContext<'a> {
    pub model: &'a Model,
    pub connection: &'a Connection,
    pub filter: &'a Filter,
    pub normalizer: &'a mut NameNormalizer,
}

impl EventContext<'_> {
    /// Returns whether the connection's use of `queue` and `exchange` matches the filter.
    pub fn is_route_selected(&self, queue: Option<&Queue>, exchange: Option<&Name>) -> bool {
        let record = ReportRecord::Route { model: self.model, queue, exchange, user: Some(self.connection) };
        self.filter.matches_record(&record)
    }

    /// Returns the stored name of the connection's client.
    pub fn normalize_client_name(&mut self) -> String {
        let client_key = &self.model.clients[self.connection.client];
        self.normalizer.normalize_client_name(self.connection.identity.name.as_ref(), Some(client_key))
    }

    /// Returns the stored form of the `name` of a queue or an exchange in the connection's virtual host.
    pub fn normalize_qualified_name(&mut self, name: &[u8]) -> String {
        self.normalizer.normalize_qualified_name(self.model, self.connection.vhost_key, name)
    }
}
