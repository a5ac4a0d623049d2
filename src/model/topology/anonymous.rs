//! Queues whose name is not in the capture. Each stands for one consumer until evidence joins it to another queue.

use std::net::IpAddr;

use super::anonymous_queue::{AnonymousQueue, ReceivedRoute};
use super::entities::Queue;
use super::registry::Topology;
use crate::model::ids::{ChannelRef, ConsumerId, QueueId, VhostKey};

/// The number of anonymous queues that a capture can have. Each join visits all consumers and all unsettled copies.
const MAX_ANONYMOUS_QUEUES: usize = 10_000;
/// The number of routes that an anonymous queue lists.
const MAX_ROUTES: usize = 8;
impl Topology {
    /// Creates the queue of `consumer_id`, whose client has `address`. Returns `None` if a limit prevents that.
    pub(crate) fn add_anonymous_queue(
        &mut self,
        vhost_key: VhostKey,
        consumer_id: ConsumerId,
        channel_ref: ChannelRef,
        address: IpAddr,
    ) -> Option<QueueId> {
        if self.anonymous_consumers.count >= MAX_ANONYMOUS_QUEUES || !self.check_capacity() {
            return None;
        }
        self.anonymous_consumers.count += 1;
        self.anonymous_consumers.by_client_address.entry(address).or_default().push(consumer_id);
        let anonymous = AnonymousQueue { routes: Vec::new(), has_more_routes: false, channel_ref };
        let name = anonymous.format_label();
        Some(self.queues.insert(Queue { vhost_key, name, anonymous: Some(Box::new(anonymous)), ..Queue::default() }))
    }

    /// Returns the consumers at the client `address` for which an anonymous queue has been created, oldest first.
    pub(crate) fn get_anonymous_consumers(&self, address: IpAddr) -> &[ConsumerId] {
        self.anonymous_consumers.by_client_address.get(&address).map_or(&[], Vec::as_slice)
    }

    #[inline]
    pub(crate) fn has_anonymous_consumers(&self) -> bool {
        self.anonymous_consumers.count > 0
    }

    #[inline]
    pub fn get_anonymous_queue(&self, queue_id: Option<QueueId>) -> Option<&AnonymousQueue> {
        self.get_queue(queue_id)?.anonymous.as_deref()
    }

    /// Adds `route` to the routes of `queue_id`, if that is anonymous.
    pub(crate) fn add_received_route(&mut self, queue_id: QueueId, route: [&[u8]; 2]) {
        let Some(Queue { name, anonymous: Some(anonymous), .. }) = self.queues.get_mut(queue_id) else { return };
        if anonymous.has_more_routes || anonymous.has_route(route) {
            return;
        }
        if anonymous.routes.len() == MAX_ROUTES {
            anonymous.has_more_routes = true;
        } else {
            anonymous.routes.push(ReceivedRoute { exchange: route[0].into(), routing_key: route[1].into() });
            *name = anonymous.format_label();
        }
    }
}
