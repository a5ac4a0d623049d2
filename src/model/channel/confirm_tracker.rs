//! Numbers the publishes of a channel in confirm mode, and tracks those that the broker has not confirmed.

use super::sequence_map::SequenceMap;
use crate::base::PacketRef;
use crate::model::ids::PublisherId;
use crate::model::trace::PublishRef;

/// A publish that waits for its confirm.
#[derive(Clone, Copy, Debug)]
pub struct UnconfirmedPublish {
    /// The confirm number, or in AMQP 1.0 the delivery id widened to 64 bits.
    pub number: u64,
    /// The packet that completed the message.
    pub packet_ref: PacketRef,
    pub publisher: PublisherId,
    pub message: PublishRef,
}

/// Consecutive publishes whose confirm numbers are unknown.
#[derive(Clone, Copy)]
pub struct UnnumberedPublishes {
    pub first: PacketRef,
    pub count: u64,
}

/// The publisher confirm state of a channel.
#[derive(Default)]
pub struct ConfirmTracker {
    /// The publishes that wait for a confirm, by confirm number.
    pub unconfirmed: SequenceMap<UnconfirmedPublish>,
    /// The publishes since the latest response, gap or `confirm.select` that have no number.
    pub unnumbered: Option<UnnumberedPublishes>,
    /// The latest response from which the numbering was inferred.
    pub last_inferring_response: Option<PacketRef>,
    /// The confirm number of the next publish. AMQP 0-9-1 does not transmit it, so it is exact only if the capture has
    /// `confirm.select` and every publish since.
    next_number: Option<u64>,
    is_numbering_exact: bool,
}

impl ConfirmTracker {
    /// Starts to number publishes. The first one after `confirm.select` is number 1.
    pub(super) fn start_numbering(&mut self) {
        self.next_number = Some(1);
        self.is_numbering_exact = true;
    }

    /// Stops numbering publishes, because some may be missing from the capture.
    pub(super) fn stop_numbering(&mut self) {
        self.next_number = None;
        self.unnumbered = None;
        self.is_numbering_exact = false;
    }

    #[inline]
    pub fn is_numbering_exact(&self) -> bool {
        self.is_numbering_exact
    }

    /// Infers from the broker's response to `number` in `packet_ref` that the next publish has a higher number.
    ///
    /// The result is exact once the broker has caught up with the publisher. Until then it is too low, so a publish can
    /// appear confirmed too early, but not too late.
    pub(super) fn infer_numbering(&mut self, number: u64, packet_ref: PacketRef) {
        self.unnumbered = None;
        self.last_inferring_response = Some(packet_ref);
        // After a gap, the publishes from before it keep their numbers until the broker has answered the last of them.
        let has_later_publish = self.unconfirmed.iter().next_back().is_some_and(|last| last.number > number);
        if self.next_number.is_some() || !has_later_publish {
            self.next_number = self.next_number.max(number.checked_add(1));
        }
    }

    /// Handles a gap in the broker's frames, which may have answered any publish.
    pub(super) fn handle_broker_gap(&mut self) {
        self.clear_unconfirmed();
        if !self.is_numbering_exact {
            self.stop_numbering();
        }
    }

    /// Returns the confirm number of a new AMQP 0-9-1 publish, if the numbering is known.
    #[inline]
    pub(crate) fn assign_number(&mut self, packet_ref: PacketRef) -> Option<u64> {
        let Some(number) = self.next_number else {
            self.unnumbered.get_or_insert(UnnumberedPublishes { first: packet_ref, count: 0 }).count += 1;
            return None;
        };
        self.next_number = number.checked_add(1);
        Some(number)
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, publish: UnconfirmedPublish) {
        self.unconfirmed.insert(publish.number, publish);
    }

    /// Drops all unconfirmed publishes and frees their memory. The numbering continues.
    pub(crate) fn clear_unconfirmed(&mut self) {
        self.unconfirmed = SequenceMap::default();
    }
}
