//! The channels on which messages were first observed. Consecutive messages of a channel share one entry, and their
//! records store the packet and the time as offsets from it.

use slab::Slab;

use super::record::{CompactIndex, Record};
use crate::base::{PacketId, PacketRef, Timestamp};
use crate::model::ids::{ChannelRef, VhostKey};

const NANOS_PER_MICRO: u64 = 1_000;

#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub channel_ref: ChannelRef,
    pub vhost_key: VhostKey,
    pub packet_ref: PacketRef,
}

impl Origin {
    /// Returns the time offset and the packet offset of `other`, if it has the same channel and they are in range.
    #[inline]
    fn compute_offsets(&self, other: &Self) -> Option<(u32, u16)> {
        let (base, packet) = (self.packet_ref.packet_id, other.packet_ref.packet_id);
        if self.channel_ref != other.channel_ref
            || self.vhost_key != other.vhost_key
            || base.get_file_index() != packet.get_file_index()
        {
            return None;
        }
        let nanos = other.packet_ref.time.as_nanos().checked_sub(self.packet_ref.time.as_nanos())?;
        let packet_offset = packet.get_number().checked_sub(base.get_number())?;
        Some(((nanos / NANOS_PER_MICRO).try_into().ok()?, packet_offset.try_into().ok()?))
    }
}

#[derive(Default)]
pub(super) struct OriginTable(pub Slab<Origin>);

impl OriginTable {
    /// Stores `origin` in `record`. `cached_index` is the entry that the channel used last, and is updated.
    #[inline]
    pub fn encode(&mut self, origin: &Origin, cached_index: &mut usize, record: &mut Record) {
        let offsets = self.0.get(*cached_index).and_then(|cached| cached.compute_offsets(origin));
        (record.time_offset, record.packet_offset) = offsets.unwrap_or_else(|| {
            *cached_index = self.0.insert(*origin);
            (0, 0)
        });
        record.origin = CompactIndex::new(*cached_index);
    }

    /// Reverses [`Self::encode`], except that the time can be up to a microsecond earlier.
    #[inline]
    pub fn decode(&self, record: &Record) -> Origin {
        let origin = self.0[record.origin.get()];
        let PacketRef { time, packet_id } = origin.packet_ref;
        let packet_number = packet_id.get_number() + u64::from(record.packet_offset);
        let packet_ref = PacketRef {
            time: Timestamp::from_nanos(time.as_nanos() + u64::from(record.time_offset) * NANOS_PER_MICRO),
            packet_id: PacketId::new(packet_id.get_file_index() as u16, packet_number),
        };
        Origin { packet_ref, ..origin }
    }

    #[inline]
    pub fn get_vhost_key(&self, record: &Record) -> VhostKey {
        self.0[record.origin.get()].vhost_key
    }
}
