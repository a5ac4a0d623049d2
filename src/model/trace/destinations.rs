//! The queues that hold a copy of a message: those that known bindings route it to, and those that may have one
//! because of a binding that is not in the capture.

use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;
use slotmap::{SecondaryMap, SparseSecondaryMap};
use smallvec::SmallVec;

use crate::base::Timestamp;
use crate::model::digest::compute_digest;
use crate::model::ids::{PublisherId, QueueId, TraceId};

/// A stream is replaced if it lists more queues than this and most of them have been deleted.
const MIN_REPLACED_QUEUE_COUNT: usize = 1_024;

/// The queues that known bindings route a message to.
#[derive(Default, Hash)]
pub struct BoundQueues {
    /// The sorted queues. They are a subset, which omits unknown bindings and routing by hash.
    pub queue_ids: SmallVec<[QueueId; 4]>,
    /// Whether the route leads through a headers exchange, so that other headers can change the result.
    pub depends_on_headers: bool,
    /// Whether the route leads through an alternate exchange, which is wrong if an unknown binding matches.
    pub is_alternate: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum DestinationKind {
    /// The default exchange puts the message into one queue.
    SingleQueue,
    Exchange,
    /// The record stands for an RPC request, which awaits a reply instead of a delivery.
    Request,
    /// Too much of the message is missing from the capture to recognize its delivery.
    Unidentified,
}

/// What the messages of one publisher with one routing result have in common.
pub(super) struct Destination {
    pub kind: DestinationKind,
    /// This is null if the publish is not in the capture.
    pub publisher: PublisherId,
    /// The queues that known bindings route the messages to.
    pub bound_queues: SmallVec<[QueueId; 4]>,
    /// Whether a delivery from any other queue disproves `bound_queues`.
    pub is_alternate: bool,
    /// An index into `DestinationTable::streams`.
    pub stream_index: usize,
    /// This is `false` if a merge of queues has changed the order of `bound_queues`.
    is_sorted: bool,
}

impl Destination {
    /// Returns the index of `queue` in `bound_queues`.
    #[inline]
    pub fn find_bound_queue(&self, queue: Option<QueueId>) -> Option<usize> {
        let queue_id = queue?;
        if self.is_sorted {
            self.bound_queues.binary_search(&queue_id).ok()
        } else {
            self.bound_queues.iter().position(|&bound_id| bound_id == queue_id)
        }
    }
}

/// The messages of one exchange, of one queue through the default exchange, or the requests of one publisher. It is the
/// unit of sampling, and of what is learned about unknown bindings.
#[derive(Default)]
pub(super) struct MessageStream {
    /// The queues that have delivered a message that no known binding routes to them, with their copy indexes.
    unbound_queues: HashMap<Option<QueueId>, u32>,
    unbound_index_count: u32,
    /// The messages after these may still be delivered by one of `unbound_queues`.
    pub horizons: Horizons,
    /// One overdue record in `2 ^ sample_shift` is retained.
    pub sample_shift: u32,
    /// The largest `sample_shift` so far.
    pub max_sample_shift: u32,
    pub overdue_count: usize,
    /// The newest published message that was not in the sample.
    pub last_unsampled: TraceId,
    /// The newest published message whose record has been released for any reason.
    pub last_released: TraceId,
}

/// The lowest [`QueueProgress::get_position`] among several queues, by what is known about them.
#[derive(Clone, Copy)]
pub(super) struct Horizons {
    /// The queues whose deliveries have been correlated.
    pub correlated: TraceId,
    /// The queues whose latest correlated delivery was late.
    pub lagging: TraceId,
    /// The queues that have delivered only messages from before the capture or from unobserved publishers.
    pub uncorrelated: TraceId,
}

impl Default for Horizons {
    fn default() -> Self {
        Self { correlated: TraceId::MAX, lagging: TraceId::MAX, uncorrelated: TraceId::MAX }
    }
}

impl Horizons {
    fn include_queue(&mut self, progress: &QueueProgress) {
        let position = progress.get_position();
        if progress.last_delivered.is_null() {
            self.uncorrelated = self.uncorrelated.min(position);
        } else {
            self.correlated = self.correlated.min(position);
        }
        if progress.is_lagging {
            self.lagging = self.lagging.min(position);
        }
    }
}

/// How far a queue has advanced through the messages of the capture.
#[derive(Clone, Copy, Default)]
pub(super) struct QueueProgress {
    /// The message of the latest first delivery that was correlated.
    pub last_delivered: TraceId,
    /// The newest message at the time when the queue was last created, purged or deleted.
    pub emptied_at: TraceId,
    /// The time of `emptied_at`.
    pub emptied_time: Timestamp,
    /// The number of pending copies whose records were not in the sample.
    pub unsampled_count: u64,
    pub is_lagging: bool,
    pub is_deleted: bool,
    /// Whether the queue was created within the capture, which therefore has its bindings.
    pub is_new: bool,
}

impl QueueProgress {
    /// Returns the newest message that the queue is not expected to deliver any more.
    fn get_position(&self) -> TraceId {
        self.last_delivered.max(self.emptied_at)
    }
}

/// The settings by which a queue drops messages without delivering them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct QueueLimits {
    pub message_ttl: Option<Duration>,
    /// The length beyond which the queue drops its oldest message.
    pub drop_head_length: Option<u64>,
    /// Whether the queue refuses publishes when it is full.
    pub rejects_publishes: bool,
}

/// Interns destinations and streams. Entries are freed by [`Self::retain_destinations`].
#[derive(Default)]
pub(super) struct DestinationTable {
    pub destinations: Slab<Destination>,
    pub streams: Slab<MessageStream>,
    /// The number of entries, and of queues in them, that have been added since entries were last freed.
    pub added_count: usize,
    pub limits: SparseSecondaryMap<QueueId, QueueLimits>,
    progress: SecondaryMap<QueueId, QueueProgress>,
    destination_indexes: HashMap<u64, usize>,
    stream_indexes: HashMap<u64, usize>,
}

impl DestinationTable {
    /// Returns the index of the destination with these fields. `stream_key` identifies its stream.
    pub fn intern(
        &mut self,
        kind: DestinationKind,
        publisher: PublisherId,
        bound_queues: BoundQueues,
        stream_key: u64,
    ) -> usize {
        let digest = compute_digest((kind, publisher, &bound_queues, stream_key));
        *self.destination_indexes.entry(digest).or_insert_with(|| {
            let BoundQueues { queue_ids: bound_queues, is_alternate, .. } = bound_queues;
            self.added_count += 1 + bound_queues.len();
            let streams = &mut self.streams;
            let stream_index =
                *self.stream_indexes.entry(stream_key).or_insert_with(|| streams.insert(MessageStream::default()));
            self.destinations.insert(Destination {
                kind,
                publisher,
                bound_queues,
                is_alternate,
                stream_index,
                is_sorted: true,
            })
        })
    }

    /// Returns the index of the destination of `kind` that has no bound queue.
    pub fn intern_unbound(&mut self, kind: DestinationKind, publisher: PublisherId, stream_key: u64) -> usize {
        self.intern(kind, publisher, BoundQueues::default(), stream_key)
    }

    pub fn find_stream(&self, stream_key: u64) -> Option<&MessageStream> {
        self.streams.get(*self.stream_indexes.get(&stream_key)?)
    }

    #[inline]
    pub fn get_progress(&self, queue: Option<QueueId>) -> QueueProgress {
        queue.and_then(|queue_id| self.progress.get(queue_id)).copied().unwrap_or_default()
    }

    #[inline]
    pub fn get_progress_mut(&mut self, queue: Option<QueueId>) -> Option<&mut QueueProgress> {
        Some(self.progress.entry(queue?)?.or_default())
    }

    /// Returns the index of the copy in `queue` of a message with `destination`, if the queue is known to receive any.
    #[inline]
    pub fn find_copy_index(&self, destination: &Destination, queue: Option<QueueId>) -> Option<usize> {
        if destination.kind == DestinationKind::SingleQueue {
            return Some(0);
        }
        destination.find_bound_queue(queue).or_else(|| {
            let unbound_index = self.streams[destination.stream_index].unbound_queues.get(&queue)?;
            Some(destination.bound_queues.len() + *unbound_index as usize)
        })
    }

    /// Records that `queue` receives messages with the destination `destination_index`, and returns its copy index.
    #[cold]
    pub fn add_unbound_queue(&mut self, destination_index: usize, queue: Option<QueueId>) -> usize {
        let progress = self.get_progress_mut(queue).copied();
        let destination = &self.destinations[destination_index];
        let stream = &mut self.streams[destination.stream_index];
        let unbound_index = stream.unbound_index_count;
        stream.unbound_index_count += 1;
        stream.unbound_queues.insert(queue, unbound_index);
        if let Some(progress) = progress {
            stream.horizons.include_queue(&progress);
        }
        self.added_count += 1;
        destination.bound_queues.len() + unbound_index as usize
    }

    /// Recomputes the horizons of all streams. Returns the number of queues that it has visited.
    pub fn update_horizons(&mut self) -> usize {
        let mut visited_count = 0;
        for (_, stream) in &mut self.streams {
            visited_count += 1 + stream.unbound_queues.len();
            let mut horizons = Horizons::default();
            iter_existing_queues(stream, &self.progress).for_each(|progress| horizons.include_queue(progress));
            stream.horizons = horizons;
        }
        visited_count
    }

    /// Frees the destinations for which `is_used` returns `false`, and the streams that no other destination has.
    pub fn retain_destinations(&mut self, is_used: impl Fn(usize) -> bool) {
        self.destinations.retain(|index, _| is_used(index));
        let mut is_stream_used = vec![false; self.streams.capacity()];
        for (_, destination) in &self.destinations {
            is_stream_used[destination.stream_index] = true;
        }
        self.streams.retain(|index, _| is_stream_used[index]);

        // Copy indexes cannot be reused, so new messages get a new stream, and the old one ends with its records.
        let is_current = |stream: &MessageStream| {
            let listed_count = stream.unbound_queues.len();
            listed_count <= MIN_REPLACED_QUEUE_COUNT
                || 2 * iter_existing_queues(stream, &self.progress).count() > listed_count
        };
        self.stream_indexes.retain(|_, index| self.streams.get(*index).is_some_and(is_current));
        let mut is_stream_current = vec![false; self.streams.capacity()];
        for &index in self.stream_indexes.values() {
            is_stream_current[index] = true;
        }
        self.destination_indexes.retain(|_, index| {
            self.destinations.get(*index).is_some_and(|destination| is_stream_current[destination.stream_index])
        });
        self.added_count = 0;
    }

    /// Transfers the progress and the copy indexes of each key of `replacements` to its value.
    pub fn merge_queues(&mut self, replacements: &HashMap<QueueId, QueueId>) {
        for (&source_id, &target_id) in replacements {
            if let Some(limits) = self.limits.remove(source_id) {
                self.limits.insert(target_id, limits);
            }
            let source = self.progress.remove(source_id).unwrap_or_default();
            if let Some(target) = self.get_progress_mut(Some(target_id)) {
                target.last_delivered = target.last_delivered.max(source.last_delivered);
                target.emptied_at = target.emptied_at.max(source.emptied_at);
                target.emptied_time = target.emptied_time.max(source.emptied_time);
                target.unsampled_count += source.unsampled_count;
                target.is_lagging |= source.is_lagging;
                target.is_new |= source.is_new;
            }
        }
        for (_, stream) in &mut self.streams {
            let mut replaced: Vec<_> = (stream.unbound_queues)
                .extract_if(|queue, _| queue.is_some_and(|queue_id| replacements.contains_key(&queue_id)))
                .collect();
            replaced.sort_unstable();
            for (queue, unbound_index) in replaced {
                stream.unbound_queues.entry(queue.map(|queue_id| replacements[&queue_id])).or_insert(unbound_index);
            }
        }
        // Sorting the lists again would change the copy indexes that records store.
        for (_, destination) in &mut self.destinations {
            for queue_id in &mut destination.bound_queues {
                *queue_id = replacements.get(queue_id).copied().unwrap_or(*queue_id);
            }
            destination.is_sorted = destination.bound_queues.is_sorted();
        }
    }
}

/// Iterates over the progress of the unbound queues of `stream` that have not been deleted.
fn iter_existing_queues<'a>(
    stream: &'a MessageStream,
    progress: &'a SecondaryMap<QueueId, QueueProgress>,
) -> impl Iterator<Item = &'a QueueProgress> {
    let queue_ids = stream.unbound_queues.keys().flatten();
    queue_ids.filter_map(|&queue_id| progress.get(queue_id)).filter(|progress| !progress.is_deleted)
}
