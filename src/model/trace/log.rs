//! The log of compact message records: what was enqueued where and when, and which queues have delivered it.

use std::collections::VecDeque;

use super::delivered_copies::DeliveredCopies;
use super::destinations::{Destination, DestinationKind, DestinationTable, MessageStream};
use super::identity::Identity;
use super::origins::{Origin, OriginTable};
use super::record::{CompactIndex, Record, RecordFlags, RecordId};
use super::record_table::{Lookup, RecordTable};
use crate::base::PacketRef;
use crate::model::ids::{ChannelRef, PublisherId, QueueId, TraceId, VhostKey};

/// The packet and the channel of a publish.
#[derive(Clone, Copy, Debug)]
pub struct Publication {
    pub packet_ref: PacketRef,
    pub channel_ref: ChannelRef,
    pub publisher: PublisherId,
}

/// The values from which a [`Record`] is created.
pub(super) struct NewRecord {
    pub trace_id: TraceId,
    pub identity: Identity,
    pub origin: Origin,
    pub destination_index: usize,
    pub publish_digest: u16,
    pub flags: RecordFlags,
}

/// The file `retention` implements the release of records.
#[derive(Default)]
pub(super) struct MessageLog {
    pub records: RecordTable,
    pub origins: OriginTable,
    pub destinations: DestinationTable,
    pub delivered_copies: DeliveredCopies,
    /// The newest message.
    pub last_trace_id: TraceId,
    /// The records that are not overdue, oldest first. They are retained whatever their state.
    pub window: VecDeque<RecordId>,
    /// The number of `RecordFlags::SECONDARY` records in `window`.
    pub secondary_count: usize,
    pub overdue_count: usize,
    /// The number of deliveries that only their record links to a redelivery, because the `CopyTable` was full.
    pub untracked_delivery_count: u64,
    /// The publishers of the unanswered requests that have been released since this was last emptied.
    pub unsampled_requesters: Vec<PublisherId>,
    /// This is incremented whenever destinations are freed, which invalidates cached indexes.
    pub collection_count: u64,
    pub schedule: MaintenanceSchedule,
}

/// The thresholds that amortize the scans of `retention`.
#[derive(Default)]
pub(super) struct MaintenanceSchedule {
    pub overdue_count_after_sweep: usize,
    pub origin_count_after_collection: usize,
    pub releases_until_horizon_update: usize,
}

impl MessageLog {
    /// Adds a record. `lookup` is the result for its identity, and `origin_index` is the cache of its channel.
    #[inline]
    pub fn append(&mut self, new: &NewRecord, lookup: Lookup, origin_index: &mut usize) -> RecordId {
        let mut record = Record {
            identity: new.identity,
            number_bits: new.trace_id.get_number() as u32,
            time_offset: 0,
            packet_offset: 0,
            publish_digest: new.publish_digest,
            origin: CompactIndex::NONE,
            destination: CompactIndex::new(new.destination_index),
            delivered: 0,
            flags: new.flags,
        };
        self.origins.encode(&new.origin, origin_index, &mut record);
        let id = self.records.insert(record, lookup);
        self.window.push_back(id);
        self.secondary_count += usize::from(new.flags.contains(RecordFlags::SECONDARY));
        id
    }

    /// Returns `id` if it still refers to a record of the message `trace_id`.
    pub fn verify_record(&self, id: Option<RecordId>, trace_id: TraceId) -> Option<RecordId> {
        id.filter(|&id| !self.records[id].is_released() && self.get_trace_id(id) == trace_id)
    }

    #[inline]
    pub fn get_trace_id(&self, id: RecordId) -> TraceId {
        let last_number = self.last_trace_id.get_number();
        let age = (last_number as u32).wrapping_sub(self.records[id].number_bits);
        TraceId::from_number(last_number - u64::from(age))
    }

    #[inline]
    pub fn get_destination(&self, id: RecordId) -> &Destination {
        &self.destinations.destinations[self.records[id].destination.get()]
    }

    #[inline]
    pub fn get_stream(&self, id: RecordId) -> &MessageStream {
        &self.destinations.streams[self.get_destination(id).stream_index]
    }

    #[inline]
    pub fn get_stream_mut(&mut self, id: RecordId) -> &mut MessageStream {
        let stream_index = self.get_destination(id).stream_index;
        &mut self.destinations.streams[stream_index]
    }

    #[inline]
    pub fn get_vhost_key(&self, id: RecordId) -> VhostKey {
        self.origins.get_vhost_key(&self.records[id])
    }

    /// Returns the packet that put the message of `id` into its queues.
    #[inline]
    pub fn get_enqueue_packet(&self, id: RecordId) -> PacketRef {
        self.origins.decode(&self.records[id]).packet_ref
    }

    /// Returns `None` if the record was created by a delivery.
    #[inline]
    pub fn get_publication(&self, id: RecordId) -> Option<Publication> {
        let record = &self.records[id];
        record.has_flag(RecordFlags::PUBLISHED).then(|| {
            let Origin { packet_ref, channel_ref, .. } = self.origins.decode(record);
            Publication { packet_ref, channel_ref, publisher: self.get_destination(id).publisher }
        })
    }

    /// Returns the number of messages that `id` represents in a latency distribution.
    #[inline]
    pub fn get_sample_weight(&self, id: RecordId) -> u32 {
        if self.records[id].has_flag(RecordFlags::OVERDUE) { 1 << self.get_stream(id).sample_shift } else { 1 }
    }

    #[inline]
    pub fn is_copy_delivered(&self, id: RecordId, copy_index: usize) -> bool {
        let bound_count = self.get_destination(id).bound_queues.len();
        self.delivered_copies.contains(id, &self.records[id], copy_index, bound_count)
    }

    #[inline]
    pub fn is_delivered_by(&self, id: RecordId, queue: Option<QueueId>) -> bool {
        self.records[id].is_delivered()
            && (self.destinations.find_copy_index(self.get_destination(id), queue))
                .is_some_and(|copy_index| self.is_copy_delivered(id, copy_index))
    }

    /// Marks the copy `copy_index`, which must be undelivered, as delivered.
    #[inline]
    pub fn mark_copy_delivered(&mut self, id: RecordId, copy_index: usize) {
        let bound_count = self.get_destination(id).bound_queues.len();
        self.delivered_copies.insert(id, &mut self.records[id], copy_index, bound_count);
    }

    /// Marks the copy in `queue`, which must be undelivered, as delivered.
    #[inline]
    pub fn mark_delivered_by(&mut self, id: RecordId, queue: Option<QueueId>) {
        let copy_index = (self.destinations.find_copy_index(self.get_destination(id), queue))
            .unwrap_or_else(|| self.destinations.add_unbound_queue(self.records[id].destination.get(), queue));
        self.mark_copy_delivered(id, copy_index);
    }

    /// Returns whether the message was enqueued before `queue` was created, purged or deleted.
    #[inline]
    pub fn is_dropped_from(&self, id: RecordId, queue: Option<QueueId>) -> bool {
        !self.records[id].has_flag(RecordFlags::SECONDARY)
            && self.get_trace_id(id) <= self.destinations.get_progress(queue).emptied_at
    }

    /// Iterates over the bound queues in which the message still waits for its first delivery.
    pub fn iter_pending_queues(&self, id: RecordId) -> impl Iterator<Item = QueueId> {
        let indexed_queues = self.get_destination(id).bound_queues.iter().copied().enumerate();
        indexed_queues
            .filter(move |&(index, queue_id)| {
                !self.is_copy_delivered(id, index) && !self.is_dropped_from(id, Some(queue_id))
            })
            .map(|(_, queue_id)| queue_id)
    }

    /// Returns whether the message is known to wait in some queue.
    #[inline]
    pub fn has_pending_copy(&self, id: RecordId) -> bool {
        let record = &self.records[id];
        if record.flags.intersects(RecordFlags::BOUND_COPIES_DELIVERED | RecordFlags::FAILED) {
            return record.has_flag(RecordFlags::MAY_BE_DELIVERED) && !record.is_delivered();
        }
        let destination = self.get_destination(id);
        let bound_count = destination.bound_queues.len();
        if bound_count == 0
            || (destination.is_alternate && !(0..bound_count).any(|index| self.is_copy_delivered(id, index)))
        {
            !record.is_delivered()
        } else {
            self.iter_pending_queues(id).next().is_some()
        }
    }

    /// Returns whether a delivery or a reply for `id` may follow.
    #[inline]
    pub fn is_awaited(&self, id: RecordId) -> bool {
        let record = &self.records[id];
        match self.get_destination(id).kind {
            DestinationKind::Unidentified => false,
            DestinationKind::Request => !self.is_copy_delivered(id, ANSWERED_INDEX),
            _ if self.has_pending_copy(id) || (self.untracked_delivery_count > 0 && record.is_delivered()) => true,
            DestinationKind::SingleQueue => false,
            DestinationKind::Exchange => {
                let horizons = self.get_stream(id).horizons;
                let trace_id = self.get_trace_id(id);
                let is_accepted = record.is_delivered() || !record.has_flag(RecordFlags::FAILED);
                let is_published = record.has_flag(RecordFlags::PUBLISHED);
                is_accepted && (trace_id > horizons.correlated || (is_published && trace_id > horizons.uncorrelated))
            }
        }
    }
}

/// The copy index that marks a request whose reply has been published.
pub(super) const REPLIED_INDEX: usize = 0;
/// The copy index that marks a request whose reply has been delivered.
pub(super) const ANSWERED_INDEX: usize = 1;
