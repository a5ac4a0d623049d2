//! Merges several capture files by timestamp, and removes the packets that more than one file contains.
//!
//! A rotated file that follows a clock step is instead read after the file that it continues.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::hash::BuildHasher;
use std::path::PathBuf;
use std::time::Duration;

use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::Entry;
use smallvec::SmallVec;

use super::batch::{PacketBatch, PacketSource, SourceEvent, SourceNotice};
use super::clock_steps::ClockStepCorrector;
use super::continuation::{ContinuationIndex, FileStart, Predecessor, has_order_violation};
use super::error::CaptureError;
use super::file::CaptureFileReader;
use super::packet::{Packet, PacketContent};
use crate::base::text::SanitizedText;
use crate::base::{Limit, Timestamp};

/// This bounds a batch of packets that are too short to fill its buffer.
const MAX_PACKETS_PER_BATCH: usize = 8192;
/// Files of at most this total size are searched for clock steps without a suspicion, which takes milliseconds.
const MAX_ALWAYS_SCANNED_SIZE: u64 = 16 << 20;

/// A [`PacketSource`] that performs a k-way merge of capture files.
pub struct FileMerger {
    /// The files are sorted by path, so that the order of packets with equal timestamps does not depend on the order
    /// of the arguments.
    files: Vec<MergedFile>,
    /// A min-heap with one entry per unfinished file: the timestamp of its next packet, and its index in `files`.
    next_packet_times: BinaryHeap<Reverse<(Timestamp, usize)>>,
    /// The indices in `files` of those from which packets have been taken, and that have more.
    active_indices: BTreeSet<usize>,
    continuations: ContinuationIndex,
    /// The clock state at the end of the file that finished last.
    last_clock: ClockStepCorrector,
    deduplicator: PacketDeduplicator,
    /// The sum over all files.
    input_bytes_read: u64,
}

struct MergedFile {
    path: PathBuf,
    /// The file's position on the command line.
    file_index: u16,
    /// A regular file is open only from its first packet to its last, so that thousands of rotated files need few file
    /// descriptors and little memory.
    cursor: Option<FileCursor>,
    state: FileState,
    /// Whether the file can be read a second time, and has not been searched for its successors yet.
    is_scannable: bool,
    /// The indices of the files that are deferred until this one ends.
    successor_indices: Vec<usize>,
    /// The clock state at the end of the file that this one was deferred for.
    inherited_clock: Option<ClockStepCorrector>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FileState {
    Pending,
    /// The file waits for the end of the file that it continues.
    Deferred,
    /// The file was deferred, and is now the next to be read.
    Resumed,
    Active,
    Finished,
}

/// The read position in one open file.
struct FileCursor {
    reader: CaptureFileReader,
    batch: PacketBatch,
    /// The index of the next packet in `batch`.
    packet_index: usize,
    /// Whether `reader` has more batches.
    has_more: bool,
    /// The events that have not been forwarded yet.
    source_events: Vec<SourceEvent>,
    notices: Vec<SourceNotice>,
    /// This file's contribution to [`FileMerger::input_bytes_read`].
    reported_bytes: u64,
}

impl FileCursor {
    fn new(reader: CaptureFileReader) -> Self {
        Self {
            reader,
            batch: PacketBatch::default(),
            packet_index: 0,
            has_more: true,
            source_events: Vec::new(),
            notices: Vec::new(),
            reported_bytes: 0,
        }
    }

    /// Returns the timestamp of the next packet, or `None` at the end of the file. Reads further batches as needed.
    fn peek_timestamp(&mut self) -> Option<Timestamp> {
        while self.packet_index == self.batch.packets.len() && self.has_more {
            self.has_more = self.reader.fill_batch(&mut self.batch);
            self.source_events.append(&mut self.batch.source_events);
            self.notices.append(&mut self.batch.notices);
            self.packet_index = 0;
        }
        self.batch.packets.get(self.packet_index).map(|packet| packet.packet_ref.time)
    }
}

impl FileMerger {
    /// Reads the first timestamp of each file in `paths`. Fails if any nonempty file is not a readable capture.
    pub fn open(paths: &[PathBuf]) -> Result<Self, CaptureError> {
        if paths.len() > Limit::Files.get_value() {
            return Err(CaptureError::TooManyFiles { count: paths.len() });
        }
        let mut files: Vec<_> = paths
            .iter()
            .zip(0..)
            .map(|(path, file_index)| MergedFile {
                path: path.clone(),
                file_index,
                cursor: None,
                state: FileState::Pending,
                is_scannable: false,
                successor_indices: Vec::new(),
                inherited_clock: None,
            })
            .collect();
        files.sort_by(|left, right| left.path.cmp(&right.path));
        let mut starts = Vec::new();
        let mut total_size = 0;
        for (sorted_index, file) in files.iter_mut().enumerate() {
            let regular_file_size =
                file.path.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
            // tcpdump leaves an empty file if it is stopped directly after a rotation.
            if regular_file_size == Some(0) {
                tracing::info!(path = ?file.path, "skipping an empty capture file");
                continue;
            }
            let mut cursor = FileCursor::new(CaptureFileReader::open(&file.path, file.file_index)?);
            let first_time = cursor.peek_timestamp().unwrap_or_default();
            starts.push((first_time, sorted_index, FileStart::from_first_batch(&cursor.batch)));
            total_size += regular_file_size.unwrap_or(0);
            file.is_scannable = regular_file_size.is_some();
            // A pipe cannot be reopened, so it stays open.
            if regular_file_size.is_none() {
                file.cursor = Some(cursor);
            }
        }
        starts.sort_by_key(|&(time, sorted_index, _)| (time, sorted_index));
        let mut merger = Self {
            files,
            next_packet_times: starts.iter().map(|&(time, sorted_index, _)| Reverse((time, sorted_index))).collect(),
            active_indices: BTreeSet::new(),
            continuations: ContinuationIndex::default(),
            last_clock: ClockStepCorrector::default(),
            deduplicator: PacketDeduplicator::default(),
            input_bytes_read: 0,
        };
        for (_, sorted_index, start) in &starts {
            merger.continuations.add_file(*sorted_index, start);
        }
        // After a backward step of more than a file's duration, the files are in the wrong order without overlapping.
        if total_size <= MAX_ALWAYS_SCANNED_SIZE || has_order_violation(starts.iter().map(|(_, _, start)| start)) {
            (0..merger.files.len()).for_each(|sorted_index| merger.scan_file(sorted_index));
        }
        Ok(merger)
    }

    /// Searches `files[sorted_index]` for the files that continue it, unless that was done before.
    fn scan_file(&mut self, sorted_index: usize) {
        let file = &mut self.files[sorted_index];
        if std::mem::take(&mut file.is_scannable)
            && let Ok(reader) = CaptureFileReader::open(&file.path, file.file_index)
        {
            self.continuations.scan_file(sorted_index, reader);
        }
    }

    /// Defers `files[sorted_index]` if it continues an unfinished file, and is due only because of a clock
    /// step. Returns whether it did.
    fn defer_continuation(&mut self, sorted_index: usize) -> bool {
        for active_index in self.active_indices.clone() {
            self.scan_file(active_index);
        }
        let must_precede = |predecessor: &&Predecessor| {
            let file = &self.files[predecessor.file_index];
            let has_offset = file.cursor.as_ref().is_some_and(|cursor| cursor.reader.get_clock().has_offset());
            match file.state {
                FileState::Deferred | FileState::Resumed => true,
                FileState::Pending | FileState::Active => predecessor.has_clock_step || has_offset,
                FileState::Finished => false,
            }
        };
        let Some(predecessor) = self.continuations.get_predecessors(sorted_index).iter().find(must_precede) else {
            return false;
        };
        self.files[predecessor.file_index].successor_indices.push(sorted_index);
        self.files[sorted_index].state = FileState::Deferred;
        self.scan_file(sorted_index);
        true
    }

    /// Closes `files[sorted_index]`, and makes the files that continue it the next to be read.
    fn finish_file(&mut self, sorted_index: usize) {
        self.active_indices.remove(&sorted_index);
        let file = &mut self.files[sorted_index];
        file.state = FileState::Finished;
        if let Some(cursor) = file.cursor.take() {
            self.last_clock = cursor.reader.get_clock().clone();
        }
        for successor_index in std::mem::take(&mut file.successor_indices) {
            if self.files[successor_index].state == FileState::Deferred && !self.defer_continuation(successor_index) {
                self.resume_file(successor_index);
            }
        }
    }

    fn resume_file(&mut self, sorted_index: usize) {
        self.files[sorted_index].state = FileState::Resumed;
        self.files[sorted_index].inherited_clock = Some(self.last_clock.clone());
        self.next_packet_times.push(Reverse((Timestamp::default(), sorted_index)));
    }

    /// Returns the index of the file whose packet is next, or `None` if all files are finished.
    fn select_next_file(&mut self) -> Option<usize> {
        loop {
            let Some(Reverse((_, sorted_index))) = self.next_packet_times.pop() else {
                // Files can appear to continue each other in a cycle, if sequence numbers wrap.
                let deferred_index = self.files.iter().position(|file| file.state == FileState::Deferred)?;
                self.resume_file(deferred_index);
                continue;
            };
            let state = self.files[sorted_index].state;
            match state {
                FileState::Active => {}
                FileState::Pending if self.defer_continuation(sorted_index) => continue,
                _ => {
                    let file = &mut self.files[sorted_index];
                    if self.active_indices.is_empty() {
                        file.inherited_clock.get_or_insert_with(|| self.last_clock.clone());
                    }
                    file.state = FileState::Active;
                    self.active_indices.insert(sorted_index);
                }
            }
            return Some(sorted_index);
        }
    }

    /// Moves the next packet of `files[sorted_index]` to `output`, unless it is a duplicate. Returns the timestamp of
    /// the following packet, or `None` at the end of that file.
    fn move_next_packet(&mut self, sorted_index: usize, output: &mut PacketBatch) -> Option<Timestamp> {
        let next_time_in_other_files = self.next_packet_times.peek().map(|&Reverse((time, _))| time);
        let file = &mut self.files[sorted_index];
        let cursor = match &mut file.cursor {
            Some(cursor) => cursor,
            None => match CaptureFileReader::open(&file.path, file.file_index) {
                Ok(reader) => {
                    let clock = file.inherited_clock.take().unwrap_or_default();
                    file.cursor.insert(FileCursor::new(reader.with_clock(clock)))
                }
                Err(error) => {
                    output.source_events.push(SourceEvent::InputTruncated {
                        input_name: SanitizedText(file.path.as_os_str().as_encoded_bytes()).to_string(),
                        last_packet: None,
                        reason: Some(error.to_string()),
                    });
                    return None;
                }
            },
        };
        if cursor.peek_timestamp().is_some() {
            let packet = &cursor.batch.packets[cursor.packet_index];
            cursor.packet_index += 1;
            if !self.deduplicator.is_duplicate(packet, &cursor.batch, next_time_in_other_files) {
                copy_packet(packet, &cursor.batch, output);
            }
        }
        let next_time = cursor.peek_timestamp();
        output.source_events.append(&mut cursor.source_events);
        if !cursor.notices.is_empty() {
            // While another host's file is active, its clock remains the one in which times are displayed.
            let is_only_file = self.active_indices.len() == 1;
            cursor.notices.retain(|notice| is_only_file || !matches!(notice, SourceNotice::ClockStep(_)));
            output.notices.append(&mut cursor.notices);
        }
        self.input_bytes_read += cursor.batch.input_bytes_read - cursor.reported_bytes;
        cursor.reported_bytes = cursor.batch.input_bytes_read;
        next_time
    }
}

impl PacketSource for FileMerger {
    fn fill_batch(&mut self, batch: &mut PacketBatch) -> bool {
        batch.clear();
        while batch.used_length < PacketBatch::TARGET_SIZE && batch.packets.len() < MAX_PACKETS_PER_BATCH {
            let Some(sorted_index) = self.select_next_file() else { return false };
            match self.move_next_packet(sorted_index, batch) {
                Some(next_time) => self.next_packet_times.push(Reverse((next_time, sorted_index))),
                None => self.finish_file(sorted_index),
            }
            batch.input_bytes_read = self.input_bytes_read;
        }
        true
    }
}

/// Appends `packet`, which belongs to `input`, to `output`, and rebases its byte ranges.
fn copy_packet(packet: &Packet, input: &PacketBatch, output: &mut PacketBatch) {
    let raw_range = &packet.raw_range;
    let mut copy = Packet { raw_range: output.append_bytes(input.get_bytes(raw_range)), ..packet.clone() };
    if let PacketContent::Tcp(segment) = &mut copy.content {
        let payload_range = &segment.payload_range;
        segment.payload_range = if raw_range.start <= payload_range.start && payload_range.end <= raw_range.end {
            let rebase_offset = |offset| offset - raw_range.start + copy.raw_range.start;
            rebase_offset(payload_range.start)..rebase_offset(payload_range.end)
        } else {
            // A payload that was reassembled from IP fragments lies outside the packet's own bytes.
            output.append_bytes(input.get_bytes(payload_range))
        };
    }
    output.packets.push(copy);
}

/// Detects a packet that another file has already supplied.
#[derive(Default)]
struct PacketDeduplicator {
    /// The key is a packet digest. The entries are ordered by their first occurrence.
    recent_packets: LinkedHashMap<u64, RecentPacket>,
}

struct RecentPacket {
    first_time: Timestamp,
    /// One file can contain the same packet several times, for example as a retransmission.
    occurrences: SmallVec<[FileOccurrences; 2]>,
}

struct FileOccurrences {
    file_index: u16,
    count: u32,
}

impl PacketDeduplicator {
    /// The maximum clock skew between two hosts that captured the same packet. Past it, TCP reassembly still discards
    /// the repeated bytes.
    const WINDOW: Duration = Duration::from_secs(2);
    const MAX_DIGESTS: usize = 1 << 18;

    /// Records `packet`, and returns whether another file has already supplied this occurrence of it.
    fn is_duplicate(
        &mut self,
        packet: &Packet,
        batch: &PacketBatch,
        next_time_in_other_files: Option<Timestamp>,
    ) -> bool {
        let now = packet.packet_ref.time;
        while let Some((_, oldest)) = self.recent_packets.front()
            && (now.differs_by_more_than(oldest.first_time, Self::WINDOW)
                || self.recent_packets.len() > Self::MAX_DIGESTS)
        {
            self.recent_packets.pop_front();
        }
        // Rotated files do not overlap in time, so most of their packets need no digest.
        let may_recur = next_time_in_other_files.is_some_and(|time| time <= now + Self::WINDOW);
        if !may_recur && self.recent_packets.is_empty() {
            return false;
        }
        let recent_packet = match self.recent_packets.entry(compute_digest(packet, batch)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if !may_recur => return false,
            Entry::Vacant(entry) => entry.insert(RecentPacket { first_time: now, occurrences: SmallVec::new() }),
        };
        let occurrences = &mut recent_packet.occurrences;
        let emitted_count = occurrences.iter().map(|file| file.count).max().unwrap_or(0);
        let file_index = packet.packet_ref.packet_id.get_file_index() as u16;
        let index = occurrences.iter().position(|file| file.file_index == file_index).unwrap_or(occurrences.len());
        if index == occurrences.len() {
            occurrences.push(FileOccurrences { file_index, count: 0 });
        }
        occurrences[index].count += 1;
        occurrences[index].count <= emitted_count
    }
}

/// Hashes `packet`. For TCP it omits the link header, hop limit and checksums, which differ between capture points.
fn compute_digest(packet: &Packet, batch: &PacketBatch) -> u64 {
    let hasher = foldhash::quality::FixedState::default();
    match &packet.content {
        PacketContent::Tcp(segment) => hasher.hash_one((
            (segment.source, segment.destination, segment.sequence_number, segment.ack_number),
            (segment.flags, segment.window, segment.get_wire_length(), segment.truncated_length),
        )),
        _ => hasher.hash_one(batch.get_bytes(&packet.raw_range)),
    }
}
