//! Infers a consumer's prefetch count from the level at which its unacked deliveries stay.

use std::time::Duration;

use crate::base::PacketRef;

/// The number of consecutive refills from which a level counts as the prefetch limit.
const MIN_REFILL_COUNT: u8 = 5;
/// A refill follows its settlement at least this many times sooner than the settlement followed the full window.
const MIN_REFILL_SPEEDUP: u32 = 4;

/// Detects a consumer that returns to its peak of unacked deliveries immediately after each settlement.
///
/// The peak alone is no evidence, because a consumer that keeps up also repeats its peak. Only a limit makes the broker
/// hold a message back until the settlement.
#[derive(Clone, Copy, Default)]
pub struct PlateauDetector {
    level: u32,
    refill_count: u8,
    /// The latest delivery that reached `level`.
    reached: PacketRef,
}

impl PlateauDetector {
    /// Returns the highest number of unacked deliveries so far.
    pub fn get_level(&self) -> u32 {
        self.level
    }

    /// Returns the inferred prefetch count.
    pub fn get_limit(&self) -> Option<u32> {
        (self.refill_count >= MIN_REFILL_COUNT).then_some(self.level)
    }

    /// Records a delivery in `packet_ref` that has raised the number of unacked deliveries to `unacked_count`.
    /// `may_have_waited` returns whether the message may have been in its queue for at least the given time.
    #[inline]
    pub fn record_delivery(
        &mut self,
        unacked_count: u32,
        packet_ref: PacketRef,
        last_settlement: Option<PacketRef>,
        may_have_waited: impl FnOnce(Duration) -> bool,
    ) {
        if unacked_count < self.level {
            return;
        }
        if unacked_count > self.level {
            self.level = unacked_count;
            self.refill_count = 0;
        } else if self.refill_count < MIN_REFILL_COUNT {
            let is_refill = last_settlement.is_some_and(|settled| {
                let time_at_level = settled.duration_since(self.reached);
                packet_ref.duration_since(settled) * MIN_REFILL_SPEEDUP < time_at_level
                    && may_have_waited(time_at_level / 2)
            });
            self.refill_count = if is_refill { self.refill_count + 1 } else { 0 };
        }
        self.reached = packet_ref;
    }
}
