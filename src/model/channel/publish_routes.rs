//! Remembers the recent publishes of a channel by exchange.
//!
//! When the broker closes a channel because of a publish, it does not identify the publish. The stored samples allow
//! the publish to be inferred from the reply text. Each route also caches its publisher, which saves a lookup per
//! message.

use std::time::Duration;

use crate::base::text::HumanBytes;
use crate::base::{Name, PacketRef};
use crate::model::close::CloseFrame;
use crate::model::close_cause::CloseCause;
use crate::model::frame_ref::{ChannelCounters, FrameRef};
use crate::model::ids::{ClientId, PublisherId, VhostKey};
use crate::model::message::{Message, TextField};
use crate::model::topology::Topology;
use crate::wire::v091::MethodId;

const MAX_ROUTES: usize = 32;
/// A publish that precedes a close by this time or more is not assumed to be its cause.
const MAX_REFUSAL_DELAY: Duration = Duration::from_secs(2);

/// The data that identifies one publish in a finding's evidence.
#[derive(Clone, Copy)]
struct PublishSample {
    packet_ref: PacketRef,
    counters: ChannelCounters,
    size_bytes: u64,
}

/// The publishes of a channel to one exchange.
pub struct PublishRoute {
    exchange: Name,
    /// The publisher of the latest message. On the default exchange it is valid only for `routing_key`.
    publisher: PublisherId,
    routing_key: Vec<u8>,
    /// The oldest publish that the broker is not known to have accepted.
    oldest_unanswered: PublishSample,
    latest: PublishSample,
    largest: PublishSample,
    /// The first publish with a `user_id` or an `expiration` that RabbitMQ refuses.
    first_invalid: Option<PublishSample>,
}

impl PublishRoute {
    fn new(exchange: &[u8], sample: PublishSample) -> Self {
        Self {
            exchange: exchange.into(),
            publisher: PublisherId::default(),
            routing_key: Vec::new(),
            oldest_unanswered: sample,
            latest: sample,
            largest: sample,
            first_invalid: None,
        }
    }

    /// Returns the publisher of `message`, which is null if the topology is full.
    #[inline]
    pub fn resolve_publisher(
        &mut self,
        topology: &mut Topology,
        client: ClientId,
        vhost_key: VhostKey,
        message: &Message,
    ) -> PublisherId {
        let exchange = message.get_text(TextField::Exchange);
        let routing_key = message.get_text(TextField::RoutingKey);
        let is_cached = topology.publishers.get(self.publisher).is_some_and(|publisher| {
            !exchange.is_empty() || (publisher.queue.is_some() && self.routing_key == routing_key)
        });
        if !is_cached {
            self.publisher = topology.intern_publisher(client, vhost_key, exchange, routing_key).unwrap_or_default();
            routing_key.clone_into(&mut self.routing_key);
        }
        self.publisher
    }
}

/// The exchanges that a channel has published to, most recently used first.
#[derive(Default)]
pub struct PublishRoutes(Vec<PublishRoute>);

impl PublishRoutes {
    /// Records `message`, which started in `packet_ref`, and returns its route. `last_answered` is the latest frame
    /// that the broker is known to have processed.
    #[inline]
    pub fn record_publish(
        &mut self,
        message: &Message,
        packet_ref: PacketRef,
        counters: ChannelCounters,
        last_answered: Option<PacketRef>,
    ) -> &mut PublishRoute {
        let sample = PublishSample { packet_ref, counters, size_bytes: message.metadata.size_bytes };
        let exchange = message.get_text(TextField::Exchange);
        match self.0.iter().position(|route| *route.exchange == *exchange) {
            Some(0) => {}
            Some(index) => self.0[..=index].rotate_right(1),
            None => {
                self.0.truncate(MAX_ROUTES - 1);
                self.0.insert(0, PublishRoute::new(exchange, sample));
            }
        }
        let route = &mut self.0[0];
        route.latest = sample;
        if last_answered >= Some(route.oldest_unanswered.packet_ref) {
            route.oldest_unanswered = sample;
        }
        if sample.size_bytes > route.largest.size_bytes {
            route.largest = sample;
        }
        if message.metadata.has_invalid_properties {
            route.first_invalid.get_or_insert(sample);
        }
        route
    }

    /// Returns the publish that caused `close`. If the reply text does not identify one, it returns the latest
    /// candidate, so that the number of discarded publishes after it is never overstated.
    pub fn find_refused_publish(&self, close: &CloseFrame, last_answered: Option<PacketRef>) -> Option<FrameRef> {
        let routes = &self.0;
        // RabbitMQ's reply texts call the default exchange `amq.default`.
        let quoted_name =
            close.find_quoted_name("exchange ").map(|name| if name == b"amq.default" { &[] } else { name });
        let named_route = routes.iter().find(|route| Some(&*route.exchange) == quoted_name);
        let cause = close.get_cause();
        let identified = if cause == CloseCause::MessageTooLarge {
            routes.iter().map(|route| (route, route.largest)).max_by_key(|(_, sample)| sample.size_bytes)
        } else if matches!(cause, CloseCause::UserIdMismatch | CloseCause::InvalidExpiration) {
            let invalid = routes.iter().filter_map(|route| Some((route, route.first_invalid?)));
            invalid.min_by_key(|(_, sample)| sample.packet_ref)
        } else {
            named_route.map(|route| (route, route.oldest_unanswered)).filter(|(_, sample)| {
                last_answered < Some(sample.packet_ref)
                    && close.packet_ref.duration_since(sample.packet_ref) < MAX_REFUSAL_DELAY
            })
        };
        let latest = named_route.or(routes.first()).map(|route| (route, route.latest));
        let (route, sample) = identified.or(latest)?;

        let exchange = if route.exchange.is_empty() {
            "the default exchange".into()
        } else {
            format!("exchange {:?}", route.exchange)
        };
        let is_ambiguous = identified.is_none() && sample.counters.published > 1;
        let caveat = if is_ambiguous { "; this one or an earlier one" } else { "" };
        let detail = format!("to {exchange}, {}{caveat}", HumanBytes(sample.size_bytes));
        Some(FrameRef { counters: sample.counters, ..FrameRef::new(sample.packet_ref, MethodId::BasicPublish, detail) })
    }
}
