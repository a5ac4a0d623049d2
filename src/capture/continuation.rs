//! Finds the rotated files that continue one another although their timestamps disagree, because the clock stepped.
//!
//! A file continues another if its first data in some direction starts at the sequence number at which the other's
//! last data ends. Finding that end takes a scan of the whole file, so the merger asks only about suspicious files.

use std::hash::BuildHasher;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::batch::{PacketBatch, PacketSource};
use super::clock_steps::CLOCK_TOLERANCE;
use super::file::CaptureFileReader;
use super::packet::{PacketContent, TcpFlags};
use crate::base::{Limit, Timestamp};

/// The number of directions that represent the start of a file.
const MAX_START_POSITIONS: usize = 16;

/// A byte in one direction of a TCP flow.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StreamPosition {
    direction_digest: u64,
    sequence_number: u32,
}

/// The position and time of the first data in some directions of a file.
pub struct FileStart(Vec<(StreamPosition, Timestamp)>);

impl FileStart {
    pub fn from_first_batch(batch: &PacketBatch) -> Self {
        // A segment without data can also follow the end of a much earlier file, so it is weaker evidence.
        let has_data = iter_segments(batch).any(|(_, length, _)| length > 0);
        let mut positions: Vec<(StreamPosition, Timestamp)> = Vec::new();
        for (position, _, time) in iter_segments(batch).filter(|&(_, length, _)| length > 0 || !has_data) {
            let is_new = positions.iter().all(|(known, _)| known.direction_digest != position.direction_digest);
            if is_new && positions.len() < MAX_START_POSITIONS {
                positions.push((position, time));
            }
        }
        Self(positions)
    }
}

/// Returns whether some stream has a lower sequence number in one of `starts` than in an earlier one.
pub fn has_order_violation<'a>(starts: impl Iterator<Item = &'a FileStart>) -> bool {
    let mut sequence_numbers: HashMap<u64, u32> = HashMap::default();
    starts.flat_map(|start| &start.0).any(|(StreamPosition { direction_digest, sequence_number }, _)| {
        let earlier = sequence_numbers.insert(*direction_digest, *sequence_number);
        earlier.is_some_and(|earlier| sequence_number.wrapping_sub(earlier).cast_signed() < 0)
    })
}

/// A file that another file continues.
#[derive(Clone, Copy)]
pub struct Predecessor {
    pub file_index: usize,
    /// Whether the clock stepped within the predecessor or between the two files.
    pub has_clock_step: bool,
}

/// The starts of all files, and the predecessors that scans have found.
#[derive(Default)]
pub struct ContinuationIndex {
    files_by_start: HashMap<StreamPosition, SmallVec<[(usize, Timestamp); 1]>>,
    predecessors: HashMap<usize, Vec<Predecessor>>,
}

impl ContinuationIndex {
    pub fn add_file(&mut self, file_index: usize, start: &FileStart) {
        for &(position, time) in &start.0 {
            self.files_by_start.entry(position).or_default().push((file_index, time));
        }
    }

    /// Returns the known predecessors of a file. There are several if some flow was idle throughout a file.
    pub fn get_predecessors(&self, file_index: usize) -> &[Predecessor] {
        self.predecessors.get(&file_index).map_or(&[], Vec::as_slice)
    }

    /// Reads the file `file_index` from `reader`, and records it as the predecessor of the files that continue it.
    pub fn scan_file(&mut self, file_index: usize, mut reader: CaptureFileReader) {
        let mut ends: HashMap<u64, (u32, Timestamp)> = HashMap::default();
        let mut batch = PacketBatch::default();
        let mut has_more = true;
        while has_more {
            has_more = reader.fill_batch(&mut batch);
            // The flows that matter are active at the end of the file, so they are inserted again.
            if ends.len() > Limit::Connections.get_value() {
                ends.clear();
            }
            for (position, length, time) in iter_segments(&batch).filter(|&(_, length, _)| length > 0) {
                ends.insert(position.direction_digest, (position.sequence_number.wrapping_add(length), time));
            }
        }
        let has_offset = reader.get_clock().has_offset();
        for (direction_digest, (sequence_number, end_time)) in ends {
            let successors = self.files_by_start.get(&StreamPosition { direction_digest, sequence_number });
            for &(successor, start_time) in successors.into_iter().flatten().filter(|(index, _)| *index != file_index) {
                let is_earlier = end_time.duration_since(start_time).as_nanos() > CLOCK_TOLERANCE as u128;
                let predecessor = Predecessor { file_index, has_clock_step: has_offset || is_earlier };
                self.predecessors.entry(successor).or_default().push(predecessor);
            }
        }
    }
}

/// Yields the start position, the length in sequence numbers and the time of each TCP segment in `batch`.
fn iter_segments(batch: &PacketBatch) -> impl Iterator<Item = (StreamPosition, u32, Timestamp)> {
    batch.packets.iter().filter_map(|packet| {
        let PacketContent::Tcp(segment) = &packet.content else { return None };
        let direction_digest = foldhash::fast::FixedState::default().hash_one((segment.source, segment.destination));
        let position = StreamPosition { direction_digest, sequence_number: segment.sequence_number };
        let control_length = u32::from(segment.flags.intersects(TcpFlags::SYN | TcpFlags::FIN));
        Some((position, segment.get_wire_length().saturating_add(control_length), packet.packet_ref.time))
    })
}
