//! Records the times at which each side of each connection sent data, for the heartbeat screen.
//!
//! Unlike a time series with buckets of equal width, bursts retain the packets on both sides of each idle period, so
//! that the UI can zoom in on it and jump to its frames.

use std::time::Duration;

use slotmap::SecondaryMap;

use crate::base::{PacketRef, PerSide, Side};
use crate::model::{ConnectionId, Model};
use crate::report::timeline::Activity;

/// The number of bursts that is divided equally among all directions of all connections.
const MAX_BURSTS: usize = 500_000;
/// The lower bound of one direction's share of [`MAX_BURSTS`].
const MIN_DIRECTION_LIMIT: usize = 8;
/// The upper bound of one direction's share of [`MAX_BURSTS`].
const MAX_DIRECTION_LIMIT: usize = 8192;
/// Packets that are closer together than this belong to the same burst.
pub const BURST_GAP_THRESHOLD: Duration = Duration::from_millis(20);

/// Consecutive packets of one direction with no significant idle period between them.
#[derive(Clone, Copy)]
pub struct Burst {
    pub first: PacketRef,
    pub last: PacketRef,
    pub has_heartbeat: bool,
    pub has_other_frames: bool,
    /// Whether the capture lacks bytes before this burst, in which case the sender may not have been idle.
    pub follows_gap: bool,
}

/// The bursts of every connection, in chronological order for each direction.
#[derive(Default)]
pub struct BurstHistory {
    connections: SecondaryMap<ConnectionId, PerSide<Vec<Burst>>>,
}

impl BurstHistory {
    pub fn get_bursts(&self, connection_id: ConnectionId, sender: Side) -> &[Burst] {
        self.connections.get(connection_id).map_or(&[], |directions| &directions[sender])
    }

    /// Extends the latest burst of `sender` to `packet_ref`, or starts a new burst there.
    #[inline]
    pub(super) fn record_traffic(
        &mut self,
        model: &Model,
        connection_id: ConnectionId,
        sender: Side,
        packet_ref: PacketRef,
        activity: Activity,
    ) {
        let Some(entry) = self.connections.entry(connection_id) else { return };
        let bursts = &mut entry.or_default()[sender];
        if let Some(latest) = bursts.last_mut()
            && packet_ref.duration_since(latest.last) < BURST_GAP_THRESHOLD
        {
            latest.last = latest.last.max(packet_ref);
            return;
        }
        let direction_count = Side::BOTH.len() * model.connections.len().max(1);
        if bursts.len() >= (MAX_BURSTS / direction_count).clamp(MIN_DIRECTION_LIMIT, MAX_DIRECTION_LIMIT) {
            merge_older_bursts(bursts);
        }
        bursts.push(Burst {
            first: packet_ref,
            last: packet_ref,
            has_heartbeat: false,
            has_other_frames: false,
            follows_gap: activity == Activity::Gap,
        });
    }

    /// Marks the latest burst of `sender` as containing a heartbeat or another frame.
    #[inline]
    pub(super) fn record_frame(&mut self, connection_id: ConnectionId, sender: Side, is_heartbeat: bool) {
        let directions = self.connections.get_mut(connection_id);
        if let Some(latest) = directions.and_then(|directions| directions[sender].last_mut()) {
            latest.has_heartbeat |= is_heartbeat;
            latest.has_other_frames |= !is_heartbeat;
        }
    }
}

/// In the older half of `bursts`, merges neighbors whose idle period is at most the median. Long idle periods therefore
/// survive however long the capture is.
fn merge_older_bursts(bursts: &mut Vec<Burst>) {
    let mut older_bursts: Vec<_> = bursts.drain(..bursts.len() / 2 + 1).collect();
    let mut idle_times: Vec<_> =
        older_bursts.windows(2).map(|pair| pair[1].first.duration_since(pair[0].last)).collect();
    let median_index = idle_times.len() / 2;
    let (_, &mut median_idle_time, _) = idle_times.select_nth_unstable(median_index);
    older_bursts.dedup_by(|later, earlier| {
        let is_merged = later.first.duration_since(earlier.last) <= median_idle_time;
        if is_merged {
            earlier.last = later.last;
            earlier.has_heartbeat |= later.has_heartbeat;
            earlier.has_other_frames |= later.has_other_frames;
        }
        is_merged
    });
    bursts.splice(..0, older_bursts);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Timestamp;

    #[test]
    fn long_idle_period_survives_merging() {
        let mut history = BurstHistory::default();
        let model = Model::default();
        let connection_id = slotmap::SlotMap::<ConnectionId, ()>::with_key().insert(());
        for second in (0..10).chain(70..50_000) {
            let time = Timestamp::default() + Duration::from_secs(second);
            let packet_ref = PacketRef { time, ..PacketRef::default() };
            history.record_traffic(&model, connection_id, Side::Client, packet_ref, Activity::Data);
        }
        let bursts = history.get_bursts(connection_id, Side::Client);
        assert!(bursts.len() <= MAX_DIRECTION_LIMIT);
        assert_eq!(bursts[1].first.duration_since(bursts[0].last), Duration::from_secs(61));
    }
}
