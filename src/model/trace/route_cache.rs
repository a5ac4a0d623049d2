//! Caches the names of recently used routes, and the destinations of recent publishes.

use smallvec::SmallVec;

use super::observation::RouteDigest;
use crate::base::GenerationalCache;
use crate::model::message::{Message, TextField};

/// The exchange name followed by the routing key. Most routes need no allocation.
struct RouteNames {
    bytes: SmallVec<[u8; 46]>,
    exchange_length: usize,
}

/// The index of a destination, and the version of the routing for which it is valid.
#[derive(Clone, Copy)]
pub(super) struct CachedDestination {
    pub index: usize,
    pub version: u64,
    /// Whether `index` is valid only for the headers of the message for which it was resolved.
    pub depends_on_headers: bool,
}

/// What one direction of a channel has used last. It saves the lookups for most of its messages.
#[derive(Default)]
pub struct ChannelCache {
    pub(super) origin_index: usize,
    last_destination: Option<(u64, CachedDestination)>,
}

#[derive(Default)]
pub(super) struct RouteCache {
    names: GenerationalCache<RouteDigest, RouteNames>,
    /// The route that was last added to `names`.
    last_route: Option<RouteDigest>,
    destinations: GenerationalCache<u64, CachedDestination>,
}

impl RouteCache {
    /// Stores the exchange and the routing key of `message`, whose digest is `route`.
    #[inline]
    pub fn store_names(&mut self, route: RouteDigest, message: &Message) {
        if self.last_route.replace(route) != Some(route) {
            self.names.refresh_with(route, || {
                let exchange = message.get_text(TextField::Exchange);
                let mut bytes = SmallVec::from_slice(exchange);
                bytes.extend_from_slice(message.get_text(TextField::RoutingKey));
                RouteNames { bytes, exchange_length: exchange.len() }
            });
        }
    }

    pub fn get_names(&self, route: RouteDigest) -> Option<[&[u8]; 2]> {
        self.names.get(&route).map(|names| names.bytes.split_at(names.exchange_length).into())
    }

    /// Returns the destination for `key`. `resolve` is called if none is cached for `version`.
    #[inline]
    pub fn get_or_resolve_destination(
        &mut self,
        channel_cache: &mut ChannelCache,
        key: u64,
        version: u64,
        resolve: impl FnOnce() -> CachedDestination,
    ) -> CachedDestination {
        if let Some((last_key, cached)) = channel_cache.last_destination
            && last_key == key
            && cached.version == version
        {
            return cached;
        }
        let cached = self.destinations.get(&key).copied().filter(|cached| cached.version == version);
        let cached = cached.unwrap_or_else(|| {
            let resolved = resolve();
            self.destinations.insert(key, resolved);
            resolved
        });
        channel_cache.last_destination = Some((key, cached));
        cached
    }
}
