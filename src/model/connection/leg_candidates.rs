//! The recent frames of unmatched connections, among which the other leg of a proxy finds the original of its own.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::base::Timestamp;
use crate::model::ids::ConnectionId;

const MAX_CANDIDATES: usize = 16_384;
/// Heartbeats and repeated messages share a digest. This bounds the cost of their lookup.
const MAX_CANDIDATES_PER_DIGEST: usize = 16;

/// One frame or message on a connection that may be the leg of a proxy.
#[derive(Clone, Copy)]
pub struct LegCandidate {
    pub connection_id: ConnectionId,
    pub channel_number: u16,
    pub time: Timestamp,
    /// The number of frames that its sender had sent on the connection when it was examined.
    pub frame_count: u64,
}

/// The latest candidates by the digest of their content, each list oldest first.
#[derive(Default)]
pub struct LegCandidates {
    by_digest: HashMap<u64, SmallVec<[LegCandidate; 1]>>,
    /// The digest and the time of each insertion, oldest first.
    insertions: VecDeque<(u64, Timestamp)>,
}

impl LegCandidates {
    pub fn insert(&mut self, digest: u64, candidate: LegCandidate) {
        let candidates = self.by_digest.entry(digest).or_default();
        if candidates.len() < MAX_CANDIDATES_PER_DIGEST {
            candidates.push(candidate);
        } else {
            candidates.rotate_left(1);
            candidates[MAX_CANDIDATES_PER_DIGEST - 1] = candidate;
        }
        self.insertions.push_back((digest, candidate.time));
        if self.insertions.len() > MAX_CANDIDATES
            && let Some((oldest_digest, time)) = self.insertions.pop_front()
            && let Entry::Occupied(mut entry) = self.by_digest.entry(oldest_digest)
        {
            entry.get_mut().retain(|candidate| candidate.time > time);
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }

    /// Removes and returns the oldest candidate with `digest` that satisfies `predicate`.
    pub fn take_first(&mut self, digest: u64, predicate: impl Fn(&LegCandidate) -> bool) -> Option<LegCandidate> {
        let candidates = self.by_digest.get_mut(&digest)?;
        Some(candidates.remove(candidates.iter().position(predicate)?))
    }

    pub fn remove_all(&mut self, digest: u64) {
        self.by_digest.remove(&digest);
    }
}
