//! What is known about a queue whose name is not in the capture.

use std::net::IpAddr;

use foldhash::HashMap;

use crate::base::Name;
use crate::model::ids::{ChannelRef, ConsumerId};

/// The number of routing keys in the label of an anonymous queue.
const MAX_LABEL_KEYS: usize = 2;

/// The exchange and the routing key of a delivery.
#[derive(Clone)]
pub struct ReceivedRoute {
    pub exchange: Name,
    pub routing_key: Name,
}

/// What is known about a queue in place of its name.
pub struct AnonymousQueue {
    /// The first distinct routes of its deliveries.
    pub routes: Vec<ReceivedRoute>,
    /// Whether it has received more routes than `routes` lists.
    pub has_more_routes: bool,
    /// The channel of the consumer for which it was created.
    pub(super) channel_ref: ChannelRef,
}

impl AnonymousQueue {
    pub(super) fn has_route(&self, [exchange, routing_key]: [&[u8]; 2]) -> bool {
        self.routes.iter().any(|route| *route.exchange == *exchange && *route.routing_key == *routing_key)
    }

    /// Returns whether the queue has, or may have, received `route`.
    pub fn may_receive(&self, route: [&[u8]; 2]) -> bool {
        self.has_route(route) || (self.has_more_routes && self.routes.iter().any(|known| *known.exchange == *route[0]))
    }

    /// Formats the first exchange and its first routing keys, as in `events: created, paid, …`.
    pub fn format_routes(&self) -> String {
        let Some(first) = self.routes.first() else { return String::new() };
        let same_exchange = self.routes.iter().filter(|route| route.exchange == first.exchange);
        let mut keys: Vec<_> = same_exchange.take(MAX_LABEL_KEYS).map(|route| route.routing_key.to_string()).collect();
        if keys.len() < self.routes.len() {
            keys.push("…".into());
        }
        let mut parts = vec![first.exchange.to_string(), keys.join(", ")];
        parts.retain(|part| !part.is_empty());
        parts.join(": ")
    }

    pub(super) fn format_label(&self) -> Name {
        let ChannelRef { connection_id, channel, .. } = self.channel_ref;
        let routes = self.format_routes();
        let separator = if routes.is_empty() { "" } else { " from " };
        format!("(unknown queue{separator}{routes} on #{connection_id}/{channel})").as_bytes().into()
    }
}

/// The consumers for which anonymous queues have been created.
#[derive(Default)]
pub(super) struct AnonymousConsumers {
    pub by_client_address: HashMap<IpAddr, Vec<ConsumerId>>,
    pub count: usize,
}
