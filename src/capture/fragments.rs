//! Reassembles IP fragments in bounded memory. A datagram that is never completed appears as a gap in its TCP stream.

use std::collections::BTreeMap;
use std::time::Duration;

use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::Entry;

use super::packet::IpAddress;
use crate::base::{Limit, Timestamp};

/// This is the default of Linux's `net.ipv4.ipfrag_time`.
const REASSEMBLY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_DATAGRAM_LENGTH: usize = 65_535;
/// This is enough for a datagram of the maximum length at an MTU of 576 bytes.
const MAX_FRAGMENTS_PER_DATAGRAM: usize = 128;

/// The header fields that all fragments of one datagram share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DatagramId {
    pub source: IpAddress,
    pub destination: IpAddress,
    pub protocol: u8,
    pub identification: u32,
}

/// The fragmentation fields of an IPv4 header or an IPv6 Fragment header.
#[derive(Clone, Copy)]
pub struct FragmentHeader {
    pub identification: u32,
    /// The offset in the datagram's payload, in bytes.
    pub offset: usize,
    pub is_last: bool,
}

/// The payload of a complete datagram.
pub struct ReassembledPayload {
    /// The payload up to the first byte that was not captured.
    pub bytes: Vec<u8>,
    /// The length of the rest of the payload.
    pub truncated_length: u32,
}

struct StoredFragment {
    captured_bytes: Vec<u8>,
    /// The offset at which the fragment ended on the wire, which includes the bytes that were not captured.
    end_offset: usize,
}

/// A datagram that still lacks fragments.
struct PartialDatagram {
    first_fragment_time: Timestamp,
    /// The key is the fragment's offset. If two fragments have the same offset, the first is kept.
    fragments: BTreeMap<usize, StoredFragment>,
    buffered_bytes: usize,
    /// This is known once the last fragment has arrived.
    total_length: Option<usize>,
}

impl PartialDatagram {
    fn new(first_fragment_time: Timestamp) -> Self {
        Self { first_fragment_time, fragments: BTreeMap::new(), buffered_bytes: 0, total_length: None }
    }

    /// Returns the payload if the fragments cover it without a hole.
    fn reassemble_payload(&self) -> Option<ReassembledPayload> {
        let total_length = self.total_length?;
        let mut covered_length = 0;
        for (&offset, fragment) in &self.fragments {
            if offset > covered_length {
                return None;
            }
            covered_length = covered_length.max(fragment.end_offset);
        }
        if covered_length < total_length {
            return None;
        }
        let mut bytes = Vec::with_capacity(total_length);
        for (&offset, fragment) in &self.fragments {
            // If the snap length truncated the previous fragment, the contiguous bytes end there.
            let Some(overlap_length) = bytes.len().checked_sub(offset) else { break };
            bytes.extend_from_slice(fragment.captured_bytes.get(overlap_length..).unwrap_or_default());
        }
        bytes.truncate(total_length);
        let truncated_length = (total_length - bytes.len()) as u32;
        Some(ReassembledPayload { bytes, truncated_length })
    }
}

/// The datagrams that are being reassembled, of which there are at most [`Limit::Fragments`].
#[derive(Default)]
pub struct FragmentTable {
    /// The entries are ordered by the arrival of their first fragment.
    datagrams: LinkedHashMap<DatagramId, PartialDatagram>,
    has_overflowed: bool,
}

impl FragmentTable {
    /// Stores a fragment whose payload is `captured_bytes` followed by `truncated_length` bytes that were not captured.
    /// Returns the datagram's payload if this fragment completes it.
    pub fn insert_fragment(
        &mut self,
        id: DatagramId,
        header: FragmentHeader,
        captured_bytes: &[u8],
        truncated_length: u32,
        now: Timestamp,
    ) -> Option<ReassembledPayload> {
        self.evict_datagrams(now);
        // `Entry::or_insert_with` would move an existing entry to the back of the eviction order.
        let datagram = match self.datagrams.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(PartialDatagram::new(now)),
        };
        let end_offset = header.offset + captured_bytes.len() + truncated_length as usize;
        if end_offset > MAX_DATAGRAM_LENGTH
            || datagram.buffered_bytes > MAX_DATAGRAM_LENGTH
            || datagram.fragments.len() == MAX_FRAGMENTS_PER_DATAGRAM
        {
            return None;
        }
        datagram.fragments.entry(header.offset).or_insert_with(|| {
            datagram.buffered_bytes += captured_bytes.len();
            StoredFragment { captured_bytes: captured_bytes.to_vec(), end_offset }
        });
        if header.is_last {
            datagram.total_length = Some(end_offset);
        }
        let payload = datagram.reassemble_payload()?;
        self.datagrams.remove(&id);
        Some(payload)
    }

    /// Evicts the datagrams that have timed out, and the oldest one if the table is full.
    fn evict_datagrams(&mut self, now: Timestamp) {
        while let Some((_, oldest)) = self.datagrams.front() {
            if !now.differs_by_more_than(oldest.first_fragment_time, REASSEMBLY_TIMEOUT) {
                if self.datagrams.len() < Limit::Fragments.get_value() {
                    break;
                }
                self.has_overflowed = true;
            }
            self.datagrams.pop_front();
        }
    }

    /// Returns whether a datagram was evicted before its timeout since the previous call.
    pub fn take_overflow(&mut self) -> bool {
        std::mem::take(&mut self.has_overflowed)
    }
}
