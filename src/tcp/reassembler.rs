//! The flow table: finds the flow of each segment, runs the timers, and enforces the memory limits.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::hash::{Hash, Hasher};
use std::time::Duration;

use foldhash::HashMap;
use slotmap::SlotMap;
use smallvec::SmallVec;
use tracing::{debug, info};

use super::direction::{SegmentHeader, get_payload_sequence};
use super::flow::Flow;
use super::nat::{NAT_CHECK_SEGMENT_COUNT, NatDeduplicator};
use crate::base::{Limit, PacketRef, PerSide, Side, Timestamp};
use crate::capture::{Endpoint, IpAddress, TcpFlags, TcpSegment};
use crate::stream::{DetectionState, SourceCapabilities, StreamEvent, StreamHandler, StreamInfo};

/// A closed flow is retained this long after its last packet, so that late segments do not open a new flow. It is also
/// the interval between two expiry checks of a flow.
const CLOSED_FLOW_TIMEOUT: Duration = Duration::from_secs(5);
/// A flow that is not known to be AMQP expires after this idle time, which exceeds the usual heartbeat interval.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// The interval between calls of [`StreamHandler::retry_stream`] for a waiting stream.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// A timestamp that goes back by more than this indicates a clock adjustment, not a reordered packet.
const MAX_TIMESTAMP_REORDERING: Duration = Duration::from_secs(1);
/// The maximum number of expiry checks per packet, so that no packet of a sparse capture pays for every flow.
const MAX_EXPIRY_CHECKS: usize = 16;
/// The number of connections that are evicted at once. A batch amortizes the cost of sorting them by idle time.
const EVICTION_BATCH_SIZE: usize = Limit::Connections.get_value() / 10;

slotmap::new_key_type! {
    /// The key of a flow in the flow table.
    struct FlowId;
}

/// The endpoints of one direction of a flow, as they appear in its packets.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FlowKey {
    source: Endpoint,
    destination: Endpoint,
}

impl FlowKey {
    #[inline]
    fn from_segment(segment: &TcpSegment) -> Self {
        Self { source: segment.source, destination: segment.destination }
    }

    fn to_reversed(self) -> Self {
        Self { source: self.destination, destination: self.source }
    }
}

impl Hash for FlowKey {
    /// Packs each endpoint into 128 bits, which the hasher consumes in a single step.
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        for Endpoint { address: IpAddress([high, low]), port } in [self.source, self.destination] {
            hasher.write_u128(u128::from(high ^ u64::from(port)) << 64 | u128::from(low));
        }
    }
}

/// Identifies one direction of a flow.
#[derive(Clone, Copy)]
struct DirectionId {
    flow_id: FlowId,
    sender: Side,
}

impl DirectionId {
    #[inline]
    fn to_reversed(self) -> Self {
        Self { sender: self.sender.get_peer(), ..self }
    }
}

/// A scheduled check of a flow. Timers are ordered by deadline.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FlowTimer {
    deadline: Timestamp,
    flow_id: FlowId,
}

/// An entry of the flow table. All times are on the reassembler's monotonic clock.
struct FlowEntry<H: StreamHandler> {
    flow: Flow,
    stream: H::Stream,
    /// One key for each pair of addresses under which the flow was captured. There are several behind a NAT.
    keys: SmallVec<[FlowKey; 1]>,
    /// The position of the flow in the order of opening.
    sequential_id: u64,
    nat_checked_segment_count: u8,
    last_packet_time: Timestamp,
    /// The deadline of the flow's current timer in `hole_timers`. Its other timers there are stale.
    hole_deadline: Option<Timestamp>,
    is_in_expiry_queue: bool,
    /// Whether the flow is in `waiting_flows`.
    is_waiting: bool,
}

impl<H: StreamHandler> FlowEntry<H> {
    #[inline]
    fn get_detection_state(&self) -> DetectionState {
        H::get_detection_state(&self.stream)
    }

    #[inline]
    fn is_from_other_connection(&self, sender: Side, header: &SegmentHeader) -> bool {
        // The sequence numbers of an ignored flow are not tracked, so only a SYN can reveal a new connection.
        (header.flags.contains(TcpFlags::SYN) || self.get_detection_state() != DetectionState::Ignored)
            && self.flow.is_from_other_connection(sender, header)
    }

    /// Returns whether the flow is an open AMQP connection, which never expires.
    fn is_open_connection(&self) -> bool {
        !self.flow.is_closed && self.get_detection_state() == DetectionState::Detected
    }

    fn log_eviction(&self, limit: Limit, packet_ref: PacketRef) {
        let FlowKey { source, destination } = self.keys[0];
        info!(%source, %destination, packet = packet_ref.packet_id.get_number(), ?limit, "flow evicted at a limit");
    }
}

/// The position of a segment's payload in its stream.
pub struct SegmentLocation<'a, S> {
    /// The handler's state for the segment's flow.
    pub stream: &'a S,
    pub sender: Side,
    /// The stream offset of the first payload byte, or `None` if it precedes the start of the stream.
    pub offset: Option<u64>,
}

/// Reassembles TCP segments, and delivers the resulting streams to a [`StreamHandler`].
pub struct Reassembler<H: StreamHandler> {
    pub handler: H,
    flows: SlotMap<FlowId, Box<FlowEntry<H>>>,
    flows_by_key: HashMap<FlowKey, DirectionId>,
    /// The result of the last lookup. Packets arrive in bursts, so most belong to the same flow as their predecessor.
    last_lookup: Option<(FlowKey, DirectionId)>,
    nat_deduplicator: NatDeduplicator<DirectionId>,
    hole_timers: BinaryHeap<Reverse<FlowTimer>>,
    /// The next expiry check of every flow that can expire, in order of deadline.
    expiry_queue: VecDeque<FlowTimer>,
    /// The flows for which [`StreamHandler::is_waiting`] is true.
    waiting_flows: Vec<FlowId>,
    next_retry_time: Timestamp,
    /// The memory use of the buffered segments of all flows in bytes.
    buffered_size: usize,
    opened_flow_count: u64,
    /// The sum of the forward steps of `capture_clock`. Timers use it, so that they survive a clock adjustment.
    monotonic_clock: Timestamp,
    capture_clock: Timestamp,
}

impl<H: StreamHandler> Reassembler<H> {
    pub fn new(handler: H) -> Self {
        Self {
            handler,
            flows: SlotMap::default(),
            flows_by_key: HashMap::default(),
            last_lookup: None,
            nat_deduplicator: NatDeduplicator::default(),
            hole_timers: BinaryHeap::new(),
            expiry_queue: VecDeque::new(),
            waiting_flows: Vec::new(),
            next_retry_time: Timestamp::default(),
            buffered_size: 0,
            opened_flow_count: 0,
            monotonic_clock: Timestamp::default(),
            capture_clock: Timestamp::default(),
        }
    }

    /// Adds `segment` and its captured `payload` to their flow. Returns the detection state of that flow.
    #[inline(always)]
    pub fn process_segment(&mut self, segment: &TcpSegment, payload: &[u8], packet_ref: PacketRef) -> DetectionState {
        self.advance_clock(packet_ref.time);
        let header = SegmentHeader::from_segment(segment, packet_ref);
        let known_direction = self.find_flow(segment);
        let known_entry = known_direction.map(|direction| (direction, &mut *self.flows[direction.flow_id]));
        let (DirectionId { flow_id, sender }, entry) = match known_entry {
            Some((direction, entry))
                if entry.nat_checked_segment_count >= NAT_CHECK_SEGMENT_COUNT
                    && !entry.is_from_other_connection(direction.sender, &header) =>
            {
                (direction, entry)
            }
            _ => match self.resolve_new_flow(known_direction, segment, packet_ref) {
                Some(direction) => (direction, &mut *self.flows[direction.flow_id]),
                None => return DetectionState::Ignored,
            },
        };
        let FlowEntry { flow, stream, last_packet_time, is_in_expiry_queue, .. } = entry;
        *last_packet_time = self.monotonic_clock;
        if H::get_detection_state(stream) == DetectionState::Ignored {
            flow.is_closed |= segment.flags.intersects(TcpFlags::FIN | TcpFlags::RST);
            return DetectionState::Ignored;
        }

        let previous_buffered_size = flow.get_buffered_size();
        flow.process_segment(
            sender,
            &header,
            payload,
            self.monotonic_clock,
            #[inline(always)]
            |direction, packet_ref, event: StreamEvent<'_>| {
                self.handler.handle_event(stream, direction, packet_ref, event)
            },
        );
        if flow.is_closed && !*is_in_expiry_queue {
            *is_in_expiry_queue = true;
            self.expiry_queue.push_back(FlowTimer { deadline: self.monotonic_clock + CLOSED_FLOW_TIMEOUT, flow_id });
        }
        let buffered_size = flow.get_buffered_size();
        if buffered_size == 0 && !H::is_waiting(stream) {
            return H::get_detection_state(stream);
        }

        if buffered_size > 0 {
            self.buffered_size += buffered_size - previous_buffered_size;
            self.enforce_buffer_limits(flow_id, packet_ref);
        }
        self.schedule_retry_if_waiting(flow_id);
        self.flows[flow_id].get_detection_state()
    }

    #[inline(always)]
    fn find_flow(&mut self, segment: &TcpSegment) -> Option<DirectionId> {
        if let Some((key, direction)) = &self.last_lookup {
            if key.source == segment.source && key.destination == segment.destination {
                return Some(*direction);
            }
            if key.destination == segment.source && key.source == segment.destination {
                return Some(direction.to_reversed());
            }
        }
        let key = FlowKey::from_segment(segment);
        let direction = *self.flows_by_key.get(&key)?;
        self.last_lookup = Some((key, direction));
        Some(direction)
    }

    /// Returns the position of `segment`, which has just been processed, or `None` if it belongs to no flow.
    ///
    /// The segment can be a retransmission, or still be buffered. The offset is meaningless for an ignored flow.
    pub fn locate_segment(&self, segment: &TcpSegment) -> Option<SegmentLocation<'_, H::Stream>> {
        let DirectionId { flow_id, sender } = *self.flows_by_key.get(&FlowKey::from_segment(segment))?;
        let entry = &self.flows[flow_id];
        let offset = entry.flow.get_stream_offset(sender, get_payload_sequence(segment));
        Some(SegmentLocation { stream: &entry.stream, sender, offset })
    }

    /// Advances the clock to `now`, and runs the timers that are due. Every segment does so; on an idle live
    /// interface, the caller must.
    #[inline]
    pub fn advance_clock(&mut self, now: Timestamp) {
        if now > self.capture_clock {
            self.monotonic_clock = self.monotonic_clock + now.duration_since(self.capture_clock);
            self.capture_clock = now;
        } else if now.differs_by_more_than(self.capture_clock, MAX_TIMESTAMP_REORDERING) {
            self.capture_clock = now;
        }
        if self.hole_timers.peek().is_some_and(|Reverse(timer)| timer.deadline <= self.monotonic_clock) {
            self.fire_due_timers();
        }
        if !self.waiting_flows.is_empty() && self.next_retry_time <= self.monotonic_clock {
            self.retry_waiting_flows(now);
        }
        if self.expiry_queue.front().is_some_and(|timer| timer.deadline <= self.monotonic_clock) {
            self.expire_flows();
        }
    }

    /// Ends the input: reports every hole as a gap, and closes the flows in the order in which they were opened.
    pub fn close_all_flows(&mut self) {
        self.release_all_segments();
        for flow_id in self.sort_flow_ids_by(|entry| entry.sequential_id) {
            self.remove_flow(flow_id);
        }
    }

    /// Finds or creates the flow of a segment that is among the first of its connection, and merges NAT duplicates.
    /// `known_direction` is the result of the lookup by endpoints.
    #[inline(never)]
    fn resolve_new_flow(
        &mut self,
        known_direction: Option<DirectionId>,
        segment: &TcpSegment,
        packet_ref: PacketRef,
    ) -> Option<DirectionId> {
        let header = SegmentHeader::from_segment(segment, packet_ref);
        let TcpSegment { source, destination, .. } = segment;
        let packet = packet_ref.packet_id.get_number();
        let direction = match known_direction {
            Some(known) if !self.flows[known.flow_id].is_from_other_connection(known.sender, &header) => known,
            _ if segment.flags.contains(TcpFlags::RST) => {
                debug!(%source, %destination, packet, "RST ignored: it belongs to no known flow");
                return None;
            }
            _ => {
                if let Some(replaced) = known_direction {
                    debug!(%source, %destination, packet, "flow replaced by a new connection with the same endpoints");
                    self.remove_flow(replaced.flow_id);
                }
                self.insert_flow(segment, packet_ref)
            }
        };
        self.flows[direction.flow_id].nat_checked_segment_count += 1;
        match self.nat_deduplicator.find_original_flow(segment, packet_ref.time, direction) {
            Some(original) if original.flow_id != direction.flow_id && self.flows.contains_key(original.flow_id) => {
                info!(%source, %destination, packet, "flow merged into another: it is a copy with NAT addresses");
                self.remove_flow(direction.flow_id);
                self.add_flow_key(FlowKey::from_segment(segment), original);
                Some(original)
            }
            _ => Some(direction),
        }
    }

    /// Opens a flow whose first captured segment is `segment`.
    fn insert_flow(&mut self, segment: &TcpSegment, packet_ref: PacketRef) -> DirectionId {
        self.enforce_flow_limits(packet_ref);
        let is_syn = segment.flags.contains(TcpFlags::SYN);
        let sender = if is_syn && segment.flags.contains(TcpFlags::ACK) { Side::Broker } else { Side::Client };
        let mut endpoints = PerSide::new(segment.source, segment.destination);
        if sender == Side::Broker {
            endpoints.swap();
        }
        let capabilities = SourceCapabilities::PACKET_CAPTURE;
        let info = StreamInfo { first_packet: packet_ref, endpoints, has_start: is_syn, capabilities };
        self.opened_flow_count += 1;
        let flow_id = self.flows.insert(Box::new(FlowEntry {
            flow: Flow::default(),
            stream: self.handler.open_stream(&info),
            keys: SmallVec::new(),
            sequential_id: self.opened_flow_count,
            nat_checked_segment_count: 0,
            last_packet_time: self.monotonic_clock,
            hole_deadline: None,
            is_in_expiry_queue: true,
            is_waiting: false,
        }));
        self.expiry_queue.push_back(FlowTimer { deadline: self.monotonic_clock + CLOSED_FLOW_TIMEOUT, flow_id });
        let direction = DirectionId { flow_id, sender };
        self.add_flow_key(FlowKey::from_segment(segment), direction);
        direction
    }

    /// Maps `key` to `direction`, and the reversed key to the opposite direction.
    fn add_flow_key(&mut self, key: FlowKey, direction: DirectionId) {
        self.last_lookup = None;
        self.flows_by_key.insert(key.to_reversed(), direction.to_reversed());
        self.flows_by_key.insert(key, direction);
        self.flows[direction.flow_id].keys.push(key);
    }

    /// Delivers the buffered segments of a flow, closes its stream, and removes it from the table.
    fn remove_flow(&mut self, flow_id: FlowId) {
        self.release_segments(flow_id, None);
        let Some(entry) = self.flows.remove(flow_id) else { return };
        self.last_lookup = None;
        for key in entry.keys.iter().flat_map(|key| [*key, key.to_reversed()]) {
            if self.flows_by_key.get(&key).is_some_and(|owner| owner.flow_id == flow_id) {
                self.flows_by_key.remove(&key);
            }
        }
        self.handler.close_stream(entry.stream);
    }

    /// Delivers the buffered segments of a flow that are ready. If a buffer limit is still exceeded, converts holes to
    /// gaps.
    fn enforce_buffer_limits(&mut self, flow_id: FlowId, packet_ref: PacketRef) {
        self.release_segments(flow_id, Some(self.monotonic_clock));
        let entry = &self.flows[flow_id];
        let packet = packet_ref.packet_id.get_number();
        if entry.flow.get_buffered_size() > Limit::FlowBuffer.get_value() {
            let FlowKey { source, destination } = entry.keys[0];
            info!(%source, %destination, packet, limit = ?Limit::FlowBuffer, "holes of one flow converted to gaps");
            if entry.get_detection_state() == DetectionState::Detected {
                self.handler.handle_limit_reached(Limit::FlowBuffer, Some(packet_ref));
            }
            self.release_segments(flow_id, None);
        } else if self.buffered_size > Limit::TotalFlowBuffers.get_value() {
            info!(packet, limit = ?Limit::TotalFlowBuffers, "holes of all flows converted to gaps");
            self.handler.handle_limit_reached(Limit::TotalFlowBuffers, Some(packet_ref));
            self.release_all_segments();
        }
    }

    /// Calls [`Flow::release_segments`] with `now`, and sets a timer for the flow's next hole.
    fn release_segments(&mut self, flow_id: FlowId, now: Option<Timestamp>) {
        let Some(entry) = self.flows.get_mut(flow_id) else { return };
        let FlowEntry { flow, stream, hole_deadline, .. } = &mut **entry;
        self.buffered_size -= flow.get_buffered_size();
        let next_deadline = flow.release_segments(now, &mut |direction, packet_ref, event: StreamEvent<'_>| {
            self.handler.handle_event(stream, direction, packet_ref, event);
        });
        self.buffered_size += flow.get_buffered_size();
        if let Some(deadline) = next_deadline
            && hole_deadline.is_none_or(|scheduled| deadline < scheduled)
        {
            *hole_deadline = Some(deadline);
            self.hole_timers.push(Reverse(FlowTimer { deadline, flow_id }));
        }
        self.schedule_retry_if_waiting(flow_id);
    }

    #[inline]
    fn schedule_retry_if_waiting(&mut self, flow_id: FlowId) {
        let entry = &mut self.flows[flow_id];
        if H::is_waiting(&entry.stream) && !entry.is_waiting {
            entry.is_waiting = true;
            self.waiting_flows.push(flow_id);
        }
    }

    #[cold]
    fn retry_waiting_flows(&mut self, now: Timestamp) {
        self.next_retry_time = self.monotonic_clock + RETRY_INTERVAL;
        self.waiting_flows.retain(|&flow_id| {
            let Some(entry) = self.flows.get_mut(flow_id) else { return false };
            self.handler.retry_stream(&mut entry.stream, now);
            entry.is_waiting = H::is_waiting(&entry.stream);
            entry.is_waiting
        });
    }

    /// Converts every hole to a gap, in order of deadline, which preserves the order of events across flows.
    fn release_all_segments(&mut self) {
        self.fire_timers_until(Timestamp::from_nanos(u64::MAX));
    }

    #[cold]
    fn fire_due_timers(&mut self) {
        self.fire_timers_until(self.monotonic_clock);
    }

    fn fire_timers_until(&mut self, end_time: Timestamp) {
        while let Some(&Reverse(FlowTimer { deadline, flow_id })) = self.hole_timers.peek()
            && deadline <= end_time
        {
            self.hole_timers.pop();
            if let Some(entry) = self.flows.get_mut(flow_id)
                && entry.hole_deadline == Some(deadline)
            {
                entry.hole_deadline = None;
                self.release_segments(flow_id, Some(deadline));
            }
        }
    }

    /// Runs up to [`MAX_EXPIRY_CHECKS`] of the expiry checks that are due.
    #[cold]
    fn expire_flows(&mut self) {
        let now = self.monotonic_clock;
        for _ in 0..MAX_EXPIRY_CHECKS {
            let Some(FlowTimer { flow_id, .. }) = self.expiry_queue.pop_front_if(|timer| timer.deadline <= now) else {
                return;
            };
            let Some(entry) = self.flows.get_mut(flow_id) else { continue };
            let timeout = if entry.flow.is_closed { CLOSED_FLOW_TIMEOUT } else { IDLE_TIMEOUT };
            if entry.is_open_connection() {
                entry.is_in_expiry_queue = false;
            } else if now.duration_since(entry.last_packet_time) >= timeout {
                self.remove_flow(flow_id);
            } else {
                self.expiry_queue.push_back(FlowTimer { deadline: now + CLOSED_FLOW_TIMEOUT, flow_id });
            }
        }
    }

    /// Evicts flows until one more fits within [`Limit::UnknownFlows`] and [`Limit::Connections`].
    fn enforce_flow_limits(&mut self, packet_ref: PacketRef) {
        while self.expiry_queue.len() >= Limit::UnknownFlows.get_value()
            && let Some(FlowTimer { flow_id, .. }) = self.expiry_queue.pop_front()
        {
            let Some(entry) = self.flows.get_mut(flow_id) else { continue };
            if entry.is_open_connection() {
                entry.is_in_expiry_queue = false;
                continue;
            }
            if !entry.flow.is_closed && entry.get_detection_state() != DetectionState::Ignored {
                entry.log_eviction(Limit::UnknownFlows, packet_ref);
                self.handler.handle_limit_reached(Limit::UnknownFlows, Some(packet_ref));
            }
            self.remove_flow(flow_id);
        }
        // Every flow that is not in the expiry queue is an open connection.
        if self.flows.len().saturating_sub(self.expiry_queue.len()) >= Limit::Connections.get_value() {
            self.handler.handle_limit_reached(Limit::Connections, Some(packet_ref));
            let eviction_order =
                self.sort_flow_ids_by(|entry| (entry.is_in_expiry_queue, entry.last_packet_time, entry.sequential_id));
            for &flow_id in &eviction_order[..EVICTION_BATCH_SIZE] {
                self.flows[flow_id].log_eviction(Limit::Connections, packet_ref);
                self.remove_flow(flow_id);
            }
        }
    }

    fn sort_flow_ids_by<K: Ord>(&self, get_key: impl Fn(&FlowEntry<H>) -> K) -> Vec<FlowId> {
        let mut flow_ids: Vec<_> = self.flows.keys().collect();
        flow_ids.sort_by_cached_key(|&flow_id| get_key(&self.flows[flow_id]));
        flow_ids
    }
}
