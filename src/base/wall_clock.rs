//! Maps the continuous time of the analysis back to the capturing host's clock, for display and for saved packets.
//!
//! The two differ only after a clock step. Like a time zone, the mapping is a process-wide setting of the output: the
//! command line registers the steps of its input, and no finding depends on it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;

/// The continuous time of each step, in ascending order, with the offset that applies from then on. Both are in
/// nanoseconds.
static OFFSETS: RwLock<Vec<(u64, i64)>> = RwLock::new(Vec::new());
/// This avoids the lock for an input without steps.
static HAS_OFFSETS: AtomicBool = AtomicBool::new(false);

/// Declares that from `start_nanos` on, continuous time is `offset_nanos` ahead of the host's clock.
pub fn register_offset(start_nanos: u64, offset_nanos: i64) {
    let mut offsets = OFFSETS.write();
    let index = offsets.partition_point(|&(start, _)| start <= start_nanos);
    offsets.insert(index, (start_nanos, offset_nanos));
    HAS_OFFSETS.store(true, Relaxed);
}

/// Returns what the host's clock showed at the continuous time `nanos`.
#[inline]
pub(super) fn convert_nanos(nanos: u64) -> u64 {
    if !HAS_OFFSETS.load(Relaxed) {
        return nanos;
    }
    let offsets = OFFSETS.read();
    let earlier_offsets = &offsets[..offsets.partition_point(|&(start, _)| start <= nanos)];
    earlier_offsets.last().map_or(nanos, |&(_, offset)| nanos.saturating_add_signed(-offset))
}
