//! The state of the copies that have been delivered: while they are unsettled, while they wait to be delivered again,
//! and for a short time after their settlement.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use foldhash::fast::RandomState;
use nonmax::NonMaxU32;
use slab::Slab;

use super::identity::Identity;
use super::message_trace::CopyStatus;
use super::observation::{MessageKeys, Observation, RouteDigest};
use super::record::RecordId;
use super::step::MethodKind;
use crate::base::{PacketRef, Timestamp};
use crate::model::digest::compute_digest;
use crate::model::ids::{ChannelId, ChannelRef, CopyId, QueueId, TraceId, VhostKey};
use crate::model::settlement::SettlementOutcome;

/// The number of finished deliveries that are retained, so that a client can still be seen to republish them.
const MAX_RETIRED_COPIES: usize = 2_048;
/// The maximum number of other deliveries. A further one is linked to its redelivery by its record alone.
const MAX_ACTIVE_COPIES: usize = 1 << 17;
/// The copies are linked into this many lists by the hash of their content key.
const LIST_COUNT: usize = 1 << 15;
/// The number of deliveries beyond this many active ones after which the table is checked for stale entries.
const SWEEP_INTERVAL: usize = MAX_ACTIVE_COPIES / 2;

/// The copy of a message in one queue, as of one delivery. A redelivery supersedes it.
#[derive(Clone, Copy)]
pub struct DeliveredCopy {
    pub trace_id: TraceId,
    pub queue: Option<QueueId>,
    pub status: CopyStatus,
    /// The channel that received the delivery.
    pub channel_ref: ChannelRef,
    pub channel_id: ChannelId,
    pub tag: u64,
    /// The packet that carried the delivery, or its settlement once it is settled.
    pub changed_at: PacketRef,
    /// The number of consecutive requeues that were each less than `max_requeue_interval` apart.
    pub requeue_count: u32,
    /// Whether the receiving client published the message again.
    pub is_republished: bool,
    /// Whether the delivery may belong to an identical message.
    pub is_ambiguous: bool,
    /// The route, if the message has an order key or came through an exchange, unless it was read from a stream.
    pub ordered_route: Option<RouteDigest>,
    /// The digest of the value that `--order-key` selects.
    pub order_key: Option<NonZeroU64>,
    pub(super) delivered: PacketRef,
    pub(super) last_requeue_time: Timestamp,
    pub(super) delivery_method: MethodKind,
    pub(super) settlement_method: MethodKind,
    pub(super) is_redelivery: bool,
    pub(super) is_dead_letter: bool,
    pub(super) is_queue_anonymous: bool,
    pub(super) vhost_key: VhostKey,
    pub(super) keys: MessageKeys,
    /// The low bits of the body's digest, or 0 if bytes of the body are missing.
    pub(super) body_bits: u32,
    pub(super) record: Option<RecordId>,
    pub(super) links: CopyLinks,
}

/// The position of a copy in the table.
#[derive(Clone, Copy, Default)]
pub(super) struct CopyLinks {
    /// The neighbors in the list of the copies whose content keys have the same hash.
    older: Option<CopyId>,
    newer: Option<CopyId>,
    is_retired: bool,
    is_superseded: bool,
}

impl DeliveredCopy {
    /// Returns whether a later delivery from the same queue has replaced this one.
    pub(super) fn is_superseded(&self) -> bool {
        self.links.is_superseded
    }

    #[inline]
    pub(super) fn is_active(&self) -> bool {
        !self.links.is_retired
    }

    /// Returns `false` if the virtual host or the body proves that the observed message, which has the same content
    /// key, is another one.
    pub(super) fn is_same_content(&self, observation: &Observation) -> bool {
        let body_bits = get_body_bits(observation);
        self.vhost_key.is_compatible_with(observation.vhost_key)
            && (self.body_bits == body_bits || self.body_bits == 0 || body_bits == 0)
    }

    /// Returns the key of the queue of copies in which this one waits for its next delivery, if it does.
    fn compute_waiting_key(&self) -> Option<u64> {
        match self.status {
            _ if self.links.is_retired => None,
            CopyStatus::Settled(SettlementOutcome::Rejected) => Some(self.keys.content),
            status => status.is_requeued().then(|| compute_requeue_key(self.keys.identity, self.queue)),
        }
    }
}

/// Returns the value of `DeliveredCopy::body_bits` for the observed message.
#[inline]
pub(super) fn get_body_bits(observation: &Observation) -> u32 {
    observation.message.metadata.body_digest.map_or(0, |digest| digest.get() as u32)
}

/// Computes the waiting key of the copies with `identity` that have been returned to `queue`. That of a rejected copy
/// is its content key.
pub(super) fn compute_requeue_key(identity: Identity, queue: Option<QueueId>) -> u64 {
    compute_digest((identity, queue))
}

#[derive(Default)]
pub(super) struct CopyTable {
    copies: Slab<DeliveredCopy>,
    /// The newest copy of each list. It is empty until the first insertion.
    list_heads: Vec<Option<CopyId>>,
    hasher: RandomState,
    /// The requeued and the rejected copies by waiting key, oldest first.
    waiting: HashMap<u64, VecDeque<CopyId>>,
    /// The finished copies, oldest first.
    retired: VecDeque<CopyId>,
    deliveries_since_sweep: usize,
}

impl CopyTable {
    #[inline]
    pub fn get(&self, id: CopyId) -> Option<&DeliveredCopy> {
        self.copies.get(id.0.get() as usize)
    }

    /// Adds `copy`. Returns `None` if it is unsettled and the table is full.
    #[inline]
    pub fn insert(&mut self, mut copy: DeliveredCopy) -> Option<CopyId> {
        let active_count = self.copies.len() - self.retired.len();
        let is_unsettled = copy.status == CopyStatus::Unsettled;
        self.deliveries_since_sweep += usize::from(active_count > SWEEP_INTERVAL);
        if is_unsettled && active_count >= MAX_ACTIVE_COPIES {
            return None;
        }
        let id = CopyId(NonMaxU32::new(self.copies.vacant_key() as u32)?);
        self.list_heads.resize(LIST_COUNT, None);
        let list_index = self.get_list_index(copy.keys.content);
        let older = self.list_heads[list_index].replace(id);
        copy.links.older = older;
        self.copies.insert(copy);
        if let Some(older) = older {
            self[older].links.newer = Some(id);
        }
        if !is_unsettled {
            self.retire(id);
        }
        Some(id)
    }

    /// Iterates over the copies with `content_key`, newest first.
    #[inline]
    pub fn iter_by_content(&self, content_key: u64) -> impl Iterator<Item = (CopyId, &DeliveredCopy)> {
        let newest = self.list_heads.get(self.get_list_index(content_key)).copied().flatten();
        let copies = std::iter::successors(newest, |&id| self[id].links.older).map(|id| (id, &self[id]));
        copies.filter(move |(_, copy)| copy.keys.content == content_key)
    }

    #[inline]
    fn get_list_index(&self, content_key: u64) -> usize {
        self.hasher.hash_one(content_key) as usize % LIST_COUNT
    }

    /// Iterates over the copies that wait under `waiting_key`, oldest first.
    pub fn iter_waiting(&self, waiting_key: u64) -> impl DoubleEndedIterator<Item = (CopyId, &DeliveredCopy)> {
        self.waiting.get(&waiting_key).into_iter().flatten().map(|&id| (id, &self[id]))
    }

    /// Retains the copy `id`, which has just been requeued or rejected, until its next delivery.
    pub fn mark_waiting(&mut self, id: CopyId) {
        if let Some(waiting_key) = self[id].compute_waiting_key() {
            self.waiting.entry(waiting_key).or_default().push_back(id);
        }
    }

    /// Retires the copy `id`, because its queue has delivered the message again.
    pub fn supersede(&mut self, id: CopyId) {
        self[id].links.is_superseded = true;
        self.stop_waiting(id);
    }

    /// Retires the copy `id`, whatever its status.
    pub fn stop_waiting(&mut self, id: CopyId) {
        if let Some(Entry::Occupied(mut entry)) = self[id].compute_waiting_key().map(|key| self.waiting.entry(key)) {
            let ids = entry.get_mut();
            if let Some(position) = ids.iter().position(|&listed| listed == id) {
                ids.remove(position);
            }
            if ids.is_empty() {
                entry.remove();
            }
        }
        self.retire(id);
    }

    /// Schedules the copy `id`, which must not be waiting, for release. It stays readable until [`Self::release_due`].
    #[inline]
    pub fn retire(&mut self, id: CopyId) {
        if !std::mem::replace(&mut self[id].links.is_retired, true) {
            self.retired.push_back(id);
        }
    }

    #[inline]
    pub fn release_due(&mut self) {
        while self.retired.len() > MAX_RETIRED_COPIES
            && let Some(id) = self.retired.pop_front()
        {
            let DeliveredCopy { keys, links: CopyLinks { older, newer, .. }, .. } =
                self.copies.remove(id.0.get() as usize);
            if let Some(older) = older {
                self[older].links.newer = newer;
            }
            match newer {
                Some(newer) => self[newer].links.older = older,
                None => {
                    let list_index = self.get_list_index(keys.content);
                    self.list_heads[list_index] = older;
                }
            }
        }
    }

    #[inline]
    pub fn is_sweep_due(&self) -> bool {
        self.deliveries_since_sweep > SWEEP_INTERVAL
    }

    /// Retires the unsettled copies that fail `is_outstanding`, and the oldest waiting ones if those fill half of the
    /// table. Returns the number of the latter that had been requeued.
    #[cold]
    pub fn sweep(&mut self, is_outstanding: impl Fn(&DeliveredCopy) -> bool) -> u64 {
        self.deliveries_since_sweep = 0;
        let (unsettled, mut waiting): (Vec<_>, Vec<_>) =
            self.iter_active_ids().partition(|&id| self[id].status == CopyStatus::Unsettled);
        for id in unsettled {
            if !is_outstanding(&self[id]) {
                self.retire(id);
            }
        }
        waiting.sort_by_key(|&id| self[id].changed_at);
        waiting.truncate(waiting.len().saturating_sub(MAX_ACTIVE_COPIES / 2));
        let requeued_count = waiting.iter().filter(|&&id| self[id].status.is_requeued()).count();
        for id in waiting {
            self.stop_waiting(id);
        }
        requeued_count as u64
    }

    fn iter_active_ids(&self) -> impl Iterator<Item = CopyId> {
        let active = self.copies.iter().filter(|(_, copy)| !copy.links.is_retired);
        active.filter_map(|(index, _)| NonMaxU32::new(index as u32).map(CopyId))
    }

    /// Applies `update`, which may change the queue or the virtual host, to every copy.
    pub fn update_all(&mut self, mut update: impl FnMut(&mut DeliveredCopy)) {
        for (_, copy) in &mut self.copies {
            update(copy);
        }
        let mut waiting_ids: Vec<_> = self.waiting.drain().flat_map(|(_, ids)| ids).collect();
        waiting_ids.sort_unstable_by_key(|&id| (self[id].changed_at, self[id].trace_id, self[id].tag));
        for id in waiting_ids {
            self.mark_waiting(id);
        }
    }
}

impl Index<CopyId> for CopyTable {
    type Output = DeliveredCopy;

    #[inline]
    fn index(&self, id: CopyId) -> &DeliveredCopy {
        &self.copies[id.0.get() as usize]
    }
}

impl IndexMut<CopyId> for CopyTable {
    #[inline]
    fn index_mut(&mut self, id: CopyId) -> &mut DeliveredCopy {
        &mut self.copies[id.0.get() as usize]
    }
}
