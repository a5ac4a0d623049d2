//! The interface between a packet source and the pipeline.
//!
//! A batch owns the bytes of its packets, so it can move from the reader thread to the decoder without a copy.

use std::ops::Range;

use super::packet::Packet;
use crate::base::{Limit, PacketRef, Timestamp, find_subslice_range};

/// A producer of packets, such as a file or a network interface.
pub trait PacketSource: Send {
    /// Replaces the contents of `batch` with the next packets, and blocks if none are available yet.
    ///
    /// Returns `false` at the end of the input. That last batch may still contain packets and events.
    fn fill_batch(&mut self, batch: &mut PacketBatch) -> bool;
}

/// Consecutive packets of a source, with the buffer that holds their bytes.
#[derive(Default)]
pub struct PacketBatch {
    /// The bytes past `used_length` stay initialized, so that a reused batch can be read into without zeroing it.
    pub(super) bytes: Vec<u8>,
    pub(super) used_length: usize,
    pub packets: Vec<Packet>,
    pub source_events: Vec<SourceEvent>,
    pub notices: Vec<SourceNotice>,
    /// Every packet with an earlier timestamp has been delivered. Only a live capture sets this.
    pub watermark: Option<Timestamp>,
    /// The total number of bytes read from the input so far, before decompression.
    pub input_bytes_read: u64,
}

impl PacketBatch {
    pub const EMPTY: Self = Self {
        bytes: Vec::new(),
        used_length: 0,
        packets: Vec::new(),
        source_events: Vec::new(),
        notices: Vec::new(),
        watermark: None,
        input_bytes_read: 0,
    };

    /// The preferred buffer size in bytes. It amortizes system calls and thread wake-ups, and fits in the CPU cache.
    pub(super) const TARGET_SIZE: usize = 256 << 10;

    pub(super) fn clear(&mut self) {
        self.used_length = 0;
        self.packets.clear();
        self.source_events.clear();
        self.notices.clear();
        self.watermark = None;
    }

    /// Returns the bytes of `range`, which must come from a packet of this batch.
    #[inline]
    pub fn get_bytes(&self, range: &Range<u32>) -> &[u8] {
        &self.bytes[range.start as usize..range.end as usize]
    }

    /// Grows the buffer to at least `size` bytes.
    pub(super) fn ensure_buffer_size(&mut self, size: usize) {
        if self.bytes.len() < size {
            self.bytes.resize(size, 0);
        }
    }

    /// Copies `bytes` to the end of the used part of the buffer, and returns their range.
    pub(super) fn append_bytes(&mut self, bytes: &[u8]) -> Range<u32> {
        let start = self.used_length;
        let end = start + bytes.len();
        self.ensure_buffer_size(end);
        self.bytes[start..end].copy_from_slice(bytes);
        self.used_length = end;
        start as u32..end as u32
    }
}

/// Returns the range of `subslice` within `batch_bytes`, the buffer that it borrows from.
#[inline]
pub(super) fn get_range_in_batch(batch_bytes: &[u8], subslice: &[u8]) -> Range<u32> {
    // A parser may return an empty slice that points outside its input.
    let range = find_subslice_range(batch_bytes, subslice).unwrap_or_default();
    range.start as u32..range.end as u32
}

/// Information from a source other than packets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceEvent {
    /// Reading stopped before the end of the input.
    InputTruncated {
        input_name: String,
        last_packet: Option<PacketRef>,
        /// The read or parse error, or `None` if the input ended inside a record.
        reason: Option<String>,
    },
    /// A live capture ended early, as when its interface is deleted.
    InterfaceFailed {
        interface_name: String,
        last_packet: Option<PacketRef>,
        reason: String,
    },
    /// The kernel or the interface dropped this many packets since the previous such event.
    PacketsDropped(u64),
    LimitReached(Limit),
    /// All later packets are in the window of `--since`.
    WindowStarted(WindowStart),
    /// A chunk of a TLS key log as UTF-8, from a pcapng Decryption Secrets Block or a key log file.
    KeyLog(Vec<u8>),
}

/// The start of the window of `--since`, and the size of the input before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowStart {
    pub time: Timestamp,
    pub earlier_packet_count: u64,
    pub earlier_byte_count: u64,
}

/// A defect of the input that the source has repaired, so that it does not affect the analysis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceNotice {
    ClockStep(ClockStep),
    /// Text before or between the records of the named input was skipped.
    TextSkipped {
        input_name: String,
    },
}

/// A step of the capturing host's clock, which has been removed from the times of later packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockStep {
    /// The continuous time from which the step applies.
    pub time: Timestamp,
    /// This is negative for a backward step.
    pub step_nanos: i64,
    /// The continuous time minus the host's time, from `time` on.
    pub offset_nanos: i64,
}
