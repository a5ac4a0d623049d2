//! Remembers the delivery tags that were outstanding when a channel ended or recovered, to recognize stale acks.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use foldhash::HashMap;

use crate::base::Name;
use crate::model::ChannelRef;
use crate::rules::engine::{ChannelContext, Evidence};

/// The maximum number of client addresses. When it is reached, addresses older than `RETENTION_TIME` are evicted.
const MAX_ADDRESSES: usize = 1_000;
const RETENTION_TIME: Duration = Duration::from_secs(3_600);
const MAX_RECORDS_PER_ADDRESS: usize = 32;
const MAX_DELIVERIES_PER_RECORD: usize = 32;

/// The store has `MAX_ADDRESSES` recent addresses, and so cannot record tags for another one.
pub struct AddressLimitReached;

/// A delivery whose tag has become invalid.
pub struct StaleDelivery {
    tag: u64,
    pub evidence: Evidence,
    pub queue_name: Option<Name>,
}

/// The tags of one channel that became invalid together.
pub struct StaleTags {
    pub channel_ref: ChannelRef,
    /// The close, TCP close or `basic.recover` that invalidated the tags.
    pub invalidation: Evidence,
    /// The range from the lowest to the highest outstanding tag.
    tags: RangeInclusive<u64>,
    /// The deliveries with the lowest tags, up to `MAX_DELIVERIES_PER_RECORD`.
    deliveries: Vec<StaleDelivery>,
}

impl StaleTags {
    pub fn find_delivery(&self, tag: u64) -> Option<&StaleDelivery> {
        self.deliveries.iter().find(|delivery| delivery.tag == tag)
    }

    /// Returns whether `tag` was outstanding. If `deliveries` is truncated, every tag in the range is assumed to be.
    fn contains(&self, tag: u64) -> bool {
        let is_truncated = self.find_delivery(*self.tags.end()).is_none();
        self.tags.contains(&tag) && (is_truncated || self.find_delivery(tag).is_some())
    }
}

/// The recent [`StaleTags`] of each client address, oldest first. The address is the key because a connection that was
/// first observed midstream has no other identity.
#[derive(Default)]
pub struct StaleTagStore {
    by_address: HashMap<IpAddr, VecDeque<StaleTags>>,
}

impl StaleTagStore {
    /// Records the outstanding tags of the event's channel, which `invalidation` makes stale.
    pub fn record(&mut self, context: &ChannelContext, invalidation: Evidence) -> Result<(), AddressLimitReached> {
        let channel = context.channel;
        let Some((oldest, newest)) = channel.iter_unacked().next().zip(channel.iter_unacked().next_back()) else {
            return Ok(());
        };
        if self.by_address.len() >= MAX_ADDRESSES {
            let is_recent =
                |record: &StaleTags| context.packet_ref.duration_since(record.invalidation.packet_ref) < RETENTION_TIME;
            self.by_address.retain(|_, records| records.back().is_some_and(is_recent));
        }
        let address = context.connection.get_client_address().get_ip();
        if self.by_address.len() >= MAX_ADDRESSES && !self.by_address.contains_key(&address) {
            return Err(AddressLimitReached);
        }

        let deliveries = channel.iter_unacked().take(MAX_DELIVERIES_PER_RECORD).map(|delivery| StaleDelivery {
            tag: delivery.tag,
            evidence: context.create_delivery_evidence(delivery, ""),
            queue_name: context.get_queue_name(delivery.consumer).cloned(),
        });
        let records = self.by_address.entry(address).or_default();
        if records.len() == MAX_RECORDS_PER_ADDRESS {
            records.pop_front();
        }
        records.push_back(StaleTags {
            channel_ref: channel.channel_ref,
            invalidation,
            tags: oldest.tag..=newest.tag,
            deliveries: deliveries.collect(),
        });
        Ok(())
    }

    /// Finds the newest record with `tag` at the address of the event's client. Records of the same client are
    /// preferred.
    pub fn find(&self, context: &ChannelContext, tag: u64) -> Option<&StaleTags> {
        let records = self.by_address.get(&context.connection.get_client_address().get_ip())?;
        records
            .iter()
            .filter(|record| record.contains(tag))
            .max_by_key(|record| (context.is_same_client(record.channel_ref), record.invalidation.packet_ref))
    }
}
