//! Orders the segments of one flow across both directions, and decides when missing bytes are lost.
//!
//! A segment is delivered after the bytes that precede it and after the peer's bytes that it acknowledges. A response
//! therefore never overtakes its request, and the gap for a lost request precedes the response.

use std::time::Duration;

use super::direction::{BufferedSegment, FlowDirection, SegmentHeader, get_sequence_distance};
use crate::base::{PacketRef, PerSide, Side, Timestamp};
use crate::capture::TcpFlags;
use crate::stream::{CloseKind, GapCause, StreamEvent, TransportEvent};

/// The timeout for a hole that is acknowledged and followed by more data. The peer has those bytes, so they can still
/// appear only through reordering within the capturing host.
const REORDER_TIMEOUT: Duration = Duration::from_millis(20);
/// The timeout for a hole that is only acknowledged. Its bytes can be in another file whose clock is slightly behind.
const ACKNOWLEDGED_HOLE_TIMEOUT: Duration = Duration::from_millis(500);
/// The timeout for a hole that the peer has not acknowledged, and that the sender will therefore retransmit.
const RETRANSMISSION_TIMEOUT: Duration = Duration::from_secs(60);
/// The timeout for a hole in a flow whose acknowledgements are not captured.
const UNIDIRECTIONAL_HOLE_TIMEOUT: Duration = Duration::from_secs(1);

/// A segment that starts more than 64 MiB before the next expected byte belongs to another connection.
const MIN_SEQUENCE_OFFSET: i64 = -(64 << 20);
/// A segment that starts 1 GiB or more after the next expected byte is outside every TCP window.
const MAX_SEQUENCE_OFFSET: i64 = 1 << 30;
/// A SYN that is captured after data of the same connection precedes the next expected byte by at most this distance.
const MAX_LATE_SYN_DISTANCE: i64 = 64 << 10;
/// TCP's default maximum segment size in bytes, which applies until a larger segment is seen.
const DEFAULT_MAX_SEGMENT_SIZE: usize = 536;

/// A callback that receives a flow's events, with their direction and the packet that caused them.
pub trait EmitEvent: FnMut(Side, PacketRef, StreamEvent<'_>) {}

impl<F: FnMut(Side, PacketRef, StreamEvent<'_>)> EmitEvent for F {}

/// Calls `emit` out of line. The handler is inlined only for data and bare ACKs, where it reduces to that event's code.
#[inline(never)]
fn emit_rare_event(emit: &mut impl EmitEvent, sender: Side, packet_ref: PacketRef, event: StreamEvent<'_>) {
    emit(sender, packet_ref, event);
}

/// The reassembly state of one TCP connection.
#[derive(Default)]
pub struct Flow {
    directions: PerSide<FlowDirection>,
    /// The number of segments that have been buffered, which provides their arrival indexes.
    arrival_count: u64,
    /// Whether either side has sent a FIN or an RST.
    pub is_closed: bool,
    has_reported_unidirectional: bool,
}

/// Missing bytes that block the delivery of buffered segments.
struct Hole {
    sender: Side,
    length: i64,
    /// The first packet that proves that the bytes were sent.
    packet_ref: PacketRef,
    /// The time at which the bytes are reported as a gap.
    deadline: Timestamp,
}

impl Flow {
    /// Returns whether the segment with `header` belongs to another connection that uses this flow's endpoints.
    #[inline]
    pub fn is_from_other_connection(&self, sender: Side, header: &SegmentHeader) -> bool {
        let direction = &self.directions[sender];
        let sequence_offset = direction.get_sequence_offset(header.sequence);
        if !header.flags.contains(TcpFlags::SYN) {
            return direction.is_started && !(MIN_SEQUENCE_OFFSET..MAX_SEQUENCE_OFFSET).contains(&sequence_offset);
        }
        match direction.first_sequence {
            Some(first_sequence) => {
                first_sequence != header.sequence || (self.is_closed && direction.has_carried_data())
            }
            None if direction.is_started => !(-MAX_LATE_SYN_DISTANCE..=0).contains(&sequence_offset),
            None => {
                let peer = &self.directions[sender.get_peer()];
                peer.has_carried_data() && peer.first_ack != Some(header.sequence)
            }
        }
    }

    /// Returns the memory use of the buffered segments in bytes.
    #[inline]
    pub fn get_buffered_size(&self) -> usize {
        self.directions[Side::Client].buffered_size + self.directions[Side::Broker].buffered_size
    }

    /// Returns the stream offset of `sequence` in the direction of `sender`, or `None` if it precedes the start.
    pub fn get_stream_offset(&self, sender: Side, sequence: u32) -> Option<u64> {
        self.directions[sender].get_stream_offset(sequence).try_into().ok()
    }

    /// Delivers a segment in place if it is in order, and otherwise buffers a copy for [`Self::release_segments`].
    #[inline(always)]
    pub fn process_segment(
        &mut self,
        sender: Side,
        header: &SegmentHeader,
        payload: &[u8],
        now: Timestamp,
        mut emit: impl EmitEvent,
    ) {
        let emit = &mut emit;
        let (direction, peer) = self.directions.get_pair_mut(sender);
        if !direction.is_started || direction.is_tentative || !peer.is_started {
            self.initialize_direction(sender, *header, payload, emit);
        }
        let (direction, peer) = self.directions.get_pair_mut(sender);
        let sequence_offset = direction.get_sequence_offset(header.sequence);
        let acknowledges_undelivered = (1..MAX_SEQUENCE_OFFSET).contains(&peer.count_undelivered_bytes(header.ack));
        if sequence_offset <= 0 && !acknowledges_undelivered {
            return self.deliver_segment(sender, header, payload, emit);
        }
        let is_hole_persistent = direction
            .peek_buffered_segment()
            .is_some_and(|segment| now.duration_since(segment.arrival_time) > REORDER_TIMEOUT);
        self.arrival_count += 1;
        direction.buffer_segment(BufferedSegment {
            header: *header,
            payload: payload.to_vec(),
            arrival_time: now,
            arrival_index: self.arrival_count,
        });
        // Neither brief reordering nor loss in the capture is evidence of loss in the network.
        if sequence_offset > 0 && !payload.is_empty() && is_hole_persistent && !acknowledges_undelivered {
            emit_rare_event(
                emit,
                sender,
                header.packet_ref,
                StreamEvent::Transport(TransportEvent::RetransmissionOrOutOfOrder),
            );
        }
    }

    /// Determines where the direction of `sender` starts, and detects that the peer's direction is not captured.
    #[cold]
    fn initialize_direction(&mut self, sender: Side, header: SegmentHeader, payload: &[u8], emit: &mut impl EmitEvent) {
        let (direction, peer) = self.directions.get_pair_mut(sender);
        let is_syn = header.flags.contains(TcpFlags::SYN);
        if !direction.is_started {
            // If the peer was captured from its SYN, its first acknowledgement bounds the start of this direction.
            let acknowledged_start = peer.first_ack.filter(|&ack| {
                let precedes_segment = (0..MAX_SEQUENCE_OFFSET).contains(&get_sequence_distance(ack, header.sequence));
                !is_syn && peer.first_sequence.is_some() && precedes_segment
            });
            direction.start_at_sequence(acknowledged_start.unwrap_or(header.sequence));
            direction.is_tentative = !is_syn && payload.len() <= 1 && acknowledged_start.is_none();
            direction.first_sequence = is_syn.then_some(header.sequence);
            if is_syn && header.ack.is_some() {
                emit_rare_event(emit, sender, header.packet_ref, StreamEvent::Transport(TransportEvent::Accepted));
            }
        } else if direction.is_tentative && (payload.len() > 1 || direction.get_sequence_offset(header.sequence) > 0) {
            direction.is_tentative = false;
            // An empty keep-alive starts the direction one byte early. One with a payload byte has advanced it already.
            if direction.get_sequence_offset(header.sequence) == 1 && !direction.has_carried_data() {
                direction.advance_sequence(1);
            }
        }
        // An acknowledgement number that advances proves that the peer sends bytes that are not captured. Midstream it
        // must advance twice, because an acknowledgement can be captured just before the peer's first segment.
        if let Some(ack) = header.ack
            && !peer.is_started
            && *direction.first_ack.get_or_insert(ack) != ack
            && (direction.first_sequence.is_some() || *direction.second_ack.get_or_insert(ack) != ack)
            && !self.has_reported_unidirectional
        {
            self.has_reported_unidirectional = true;
            emit_rare_event(emit, sender, header.packet_ref, StreamEvent::Transport(TransportEvent::Unidirectional));
        }
    }

    /// Emits the events for a segment that starts at or before the next expected byte.
    #[inline(always)]
    fn deliver_segment(&mut self, sender: Side, header: &SegmentHeader, payload: &[u8], emit: &mut impl EmitEvent) {
        let direction = &mut self.directions[sender];
        let packet_ref = header.packet_ref;
        let wire_length = payload.len() as i64 + i64::from(header.missing_length);
        let mut overlap = (-direction.get_sequence_offset(header.sequence)).max(0);
        if overlap > 0 && wire_length > 1 && overlap <= direction.presumed_lost_length.into() {
            // These bytes were reported as lost, but no data has been delivered since, so the stream can be rewound.
            emit_rare_event(
                emit,
                sender,
                packet_ref,
                StreamEvent::Gap { offset: direction.get_next_offset(), length: 0, cause: GapCause::Lost },
            );
            direction.advance_sequence(-overlap);
            overlap = 0;
        }

        let is_window_closed = header.window == 0;
        if !header.flags.intersects(TcpFlags::SYN | TcpFlags::RST) && direction.is_window_closed != is_window_closed {
            direction.is_window_closed = is_window_closed;
            let event = if is_window_closed { TransportEvent::ZeroWindow } else { TransportEvent::WindowReopened };
            emit_rare_event(emit, sender, packet_ref, StreamEvent::Transport(event));
        }

        if wire_length > overlap && !direction.is_finished {
            let offset = direction.get_next_offset();
            direction.advance_sequence(wire_length - overlap);
            direction.presumed_lost_length = 0;
            let is_short = (wire_length as usize) < direction.max_segment_length.max(DEFAULT_MAX_SEGMENT_SIZE);
            direction.max_segment_length = direction.max_segment_length.max(wire_length as usize);
            let bytes = payload.get(overlap as usize..).unwrap_or_default();
            if !bytes.is_empty() {
                let ends_write = header.missing_length == 0 && (header.flags.contains(TcpFlags::PSH) || is_short);
                emit(sender, packet_ref, StreamEvent::Data { offset, bytes, ends_write });
            }
            if header.missing_length > 0 {
                let length = (wire_length - overlap) as u32 - bytes.len() as u32;
                emit_rare_event(
                    emit,
                    sender,
                    packet_ref,
                    StreamEvent::Gap { offset: offset + bytes.len() as u64, length, cause: GapCause::SnapLength },
                );
            }
        } else if !header.flags.intersects(TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST) {
            // A single repeated byte is a keep-alive or a window probe, not a retransmission.
            if wire_length > 1 {
                emit_rare_event(
                    emit,
                    sender,
                    packet_ref,
                    StreamEvent::Transport(TransportEvent::RetransmissionOrOutOfOrder),
                );
            } else {
                emit(sender, packet_ref, StreamEvent::Transport(TransportEvent::Ack));
            }
        }

        if header.flags.intersects(TcpFlags::FIN | TcpFlags::RST) {
            let close_kind = if header.flags.contains(TcpFlags::RST) { CloseKind::Reset } else { CloseKind::Fin };
            if close_kind == CloseKind::Fin && !direction.is_finished {
                // A FIN occupies one sequence number.
                direction.is_finished = true;
                direction.advance_sequence(1);
            }
            if !self.is_closed {
                self.is_closed = true;
                emit_rare_event(emit, sender, packet_ref, StreamEvent::Transport(TransportEvent::Closed(close_kind)));
            }
        }
    }

    /// Delivers the buffered segments that are ready, and emits a gap for each hole whose deadline has passed at `now`.
    /// If `now` is `None`, every hole becomes a gap.
    ///
    /// Returns the deadline of the earliest remaining hole.
    pub fn release_segments(&mut self, now: Option<Timestamp>, emit: &mut impl EmitEvent) -> Option<Timestamp> {
        loop {
            let ready_sender = self.find_earliest_sender(|sender, header| self.is_deliverable(sender, header));
            if ready_sender.is_none()
                && let Some(hole) = self.find_earliest_hole()
            {
                if now.is_some_and(|now| now < hole.deadline) {
                    return Some(hole.deadline);
                }
                self.skip_hole(&hole, emit);
                continue;
            }
            // If segments remain although none is deliverable and there is no hole, they acknowledge each other. That
            // happens only in a corrupt capture.
            let sender = ready_sender.or_else(|| self.find_earliest_sender(|_, _| true))?;
            let segment = self.directions[sender].pop_buffered_segment()?;
            self.deliver_segment(sender, &segment.header, &segment.payload, emit);
        }
    }

    /// Returns whether all bytes that precede a segment, or that it acknowledges, have been delivered.
    fn is_deliverable(&self, sender: Side, header: &SegmentHeader) -> bool {
        self.directions[sender].get_sequence_offset(header.sequence) <= 0
            && self.directions[sender.get_peer()].count_undelivered_bytes(header.ack) == 0
    }

    /// Among the first buffered segments of both directions that satisfy `predicate`, returns the sender of the one
    /// that arrived first.
    fn find_earliest_sender(&self, predicate: impl Fn(Side, &SegmentHeader) -> bool) -> Option<Side> {
        Side::BOTH
            .into_iter()
            .filter_map(|sender| Some((sender, self.directions[sender].peek_buffered_segment()?)))
            .filter(|(sender, segment)| predicate(*sender, &segment.header))
            .min_by_key(|(_, segment)| segment.arrival_index)
            .map(|(sender, _)| sender)
    }

    fn find_earliest_hole(&self) -> Option<Hole> {
        Side::BOTH.into_iter().filter_map(|sender| self.find_hole(sender)).min_by_key(|hole| hole.deadline)
    }

    /// Returns the hole at the next expected byte of `sender`, if a later segment or an acknowledgement proves one.
    fn find_hole(&self, sender: Side) -> Option<Hole> {
        let direction = &self.directions[sender];
        let peer = &self.directions[sender.get_peer()];
        let later_segment = direction
            .peek_buffered_segment()
            .map(|segment| (direction.get_sequence_offset(segment.header.sequence), segment));
        let acknowledgement = peer
            .peek_buffered_segment()
            .map(|segment| (direction.count_undelivered_bytes(segment.header.ack), segment))
            .filter(|(length, _)| *length > 0);
        let (length, evidence, timeout) = match (later_segment, acknowledgement) {
            (Some((..=0, _)), _) | (None, None) => return None,
            (Some((distance, segment)), Some((acknowledged_length, ack_segment))) => {
                let earlier = if segment.arrival_index < ack_segment.arrival_index { segment } else { ack_segment };
                (distance.min(acknowledged_length), earlier, REORDER_TIMEOUT)
            }
            (None, Some((acknowledged_length, segment))) => (acknowledged_length, segment, ACKNOWLEDGED_HOLE_TIMEOUT),
            (Some((distance, segment)), None) if peer.is_started => (distance, segment, RETRANSMISSION_TIMEOUT),
            (Some((distance, segment)), None) => (distance, segment, UNIDIRECTIONAL_HOLE_TIMEOUT),
        };
        Some(Hole { sender, length, packet_ref: evidence.header.packet_ref, deadline: evidence.arrival_time + timeout })
    }

    /// Advances past `hole`, and reports it as a gap.
    fn skip_hole(&mut self, hole: &Hole, emit: &mut impl EmitEvent) {
        let direction = &mut self.directions[hole.sender];
        let offset = direction.get_next_offset();
        let length = hole.length as u32;
        direction.advance_sequence(hole.length);
        direction.presumed_lost_length = direction.presumed_lost_length.saturating_add(length);
        emit(hole.sender, hole.packet_ref, StreamEvent::Gap { offset, length, cause: GapCause::Lost });
    }
}
