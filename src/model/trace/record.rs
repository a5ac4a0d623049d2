//! The compact record of a message on one route. A backlog costs one record and one index entry per message.

use nonmax::NonMaxU32;

use super::identity::Identity;

/// The index of a [`Record`]. It is reused after the record is released, so a holder must verify it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordId(NonMaxU32);

impl RecordId {
    #[inline]
    pub(super) fn from_index(index: usize) -> Self {
        Self(NonMaxU32::new(index as u32).unwrap_or(NonMaxU32::MAX))
    }

    #[inline]
    pub(super) fn to_index(self) -> usize {
        self.0.get() as usize
    }
}

/// A table index in three bytes. No table that records refer to outgrows twice the number of records.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CompactIndex([u8; 3]);

impl CompactIndex {
    /// The origin of a released record.
    pub const NONE: Self = Self([u8::MAX; 3]);

    #[inline]
    pub fn new(index: usize) -> Self {
        let [low, middle, high, _] = (index as u32).to_le_bytes();
        Self([low, middle, high])
    }

    #[inline]
    pub fn get(self) -> usize {
        let [low, middle, high] = self.0;
        u32::from_le_bytes([low, middle, high, 0]) as usize
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub(super) struct RecordFlags: u8 {
        /// The record was created by a publish, and not by a delivery.
        const PUBLISHED = 1 << 0;
        /// The record stands for a request or a dead letter, whose message has another record.
        const SECONDARY = 1 << 1;
        /// The record has left the window of recent messages, and is retained because a delivery is awaited.
        const OVERDUE = 1 << 2;
        /// The record is one of several with its identity.
        const GROUPED = 1 << 3;
        /// An identical message was in flight at the same time.
        const AMBIGUOUS = 1 << 4;
        /// Every queue that the known bindings route the message to has delivered it.
        const BOUND_COPIES_DELIVERED = 1 << 5;
        /// The broker returned, nacked or discarded the publish, or the client rolled it back.
        const FAILED = 1 << 6;
        /// A delivery can follow despite `FAILED`.
        const MAY_BE_DELIVERED = 1 << 7;
    }
}

#[derive(Clone, Copy)]
pub(super) struct Record {
    pub identity: Identity,
    /// The low bits of the message number.
    pub number_bits: u32,
    /// The time at which the message was enqueued, in microseconds after the first packet of the origin.
    pub time_offset: u32,
    /// The number of its packet, relative to the first packet of the origin.
    pub packet_offset: u16,
    /// See `Observation::compute_publish_digest`.
    pub publish_digest: u16,
    /// An index into the `OriginTable`.
    pub origin: CompactIndex,
    /// An index into the `DestinationTable`.
    pub destination: CompactIndex,
    /// The copies that have been delivered, as encoded by `DeliveredCopies`.
    pub delivered: u8,
    pub flags: RecordFlags,
}

// A million records, their index and the rest of the process must fit in 64 MB.
const _: () = assert!(size_of::<Record>() == 28);

impl Record {
    #[inline]
    pub fn is_released(&self) -> bool {
        self.origin == CompactIndex::NONE
    }

    #[inline]
    pub fn has_flag(&self, flag: RecordFlags) -> bool {
        self.flags.contains(flag)
    }

    /// Returns whether any queue has delivered the message.
    #[inline]
    pub fn is_delivered(&self) -> bool {
        self.delivered != 0 || self.has_flag(RecordFlags::BOUND_COPIES_DELIVERED)
    }
}
