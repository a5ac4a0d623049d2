//! Tests the TCP reassembler with synthetic segments.

use std::net::SocketAddr;
use std::time::Duration;

use super::Reassembler;
use crate::base::Side::{self, Broker, Client};
use crate::base::{Limit, PacketId, PacketRef, PerSide, Timestamp};
use crate::capture::{TcpFlags, TcpSegment};
use crate::stream::{DetectionState, StreamEvent, StreamHandler, StreamInfo, TransportEvent};

/// Records events as text, such as "client:text" and "broker:gap 3".
#[derive(Default)]
struct RecordingHandler {
    events: Vec<String>,
    /// The stream offset of each data and gap event.
    offsets: Vec<u64>,
}

impl StreamHandler for RecordingHandler {
    type Stream = ();

    fn open_stream(&mut self, _: &StreamInfo) {}

    fn handle_event(&mut self, (): &mut (), direction: Side, _: PacketRef, event: StreamEvent<'_>) {
        if let StreamEvent::Data { offset, .. } | StreamEvent::Gap { offset, .. } = event {
            self.offsets.push(offset);
        }
        self.events.push(match event {
            StreamEvent::Data { bytes, .. } => format!("{direction}:{}", bytes.escape_ascii()),
            StreamEvent::Gap { length, .. } => format!("{direction}:gap {length}"),
            StreamEvent::Transport(TransportEvent::Closed(kind)) => format!("{direction}:{}", kind.get_flag_name()),
            StreamEvent::Transport(_) => return,
        });
    }

    fn get_detection_state((): &()) -> DetectionState {
        DetectionState::Detected
    }

    fn close_stream(&mut self, (): ()) {
        self.events.push("closed".into());
    }

    fn handle_limit_reached(&mut self, limit: Limit, _: Option<PacketRef>) {
        self.events.push(format!("{limit:?}"));
    }
}

/// Sends the segments of one connection to a reassembler. Sequence numbers are relative to each side's first byte.
struct TestConnection {
    reassembler: Reassembler<RecordingHandler>,
    now: Timestamp,
    endpoints: PerSide<&'static str>,
    first_sequences: PerSide<u32>,
}

impl TestConnection {
    fn without_handshake(client_sequence: u32, broker_sequence: u32) -> Self {
        Self {
            reassembler: Reassembler::new(RecordingHandler::default()),
            now: Timestamp::default(),
            endpoints: PerSide::new("10.0.0.1:40000", "10.0.0.2:5672"),
            first_sequences: PerSide::new(client_sequence, broker_sequence),
        }
    }

    fn with_handshake(client_sequence: u32, broker_sequence: u32) -> Self {
        let mut connection = Self::without_handshake(client_sequence, broker_sequence);
        connection.send_handshake();
        connection
    }

    fn send_handshake(&mut self) {
        self.send_segment(Client, u32::MAX, 0, TcpFlags::SYN, "");
        self.send_segment(Broker, u32::MAX, 0, TcpFlags::SYN | TcpFlags::ACK, "");
    }

    fn send_segment(&mut self, sender: Side, sequence: u32, ack: u32, flags: TcpFlags, payload: &str) -> TcpSegment {
        let receiver = sender.get_peer();
        let parse_endpoint = |side: Side| self.endpoints[side].parse::<SocketAddr>().unwrap().into();
        let segment = TcpSegment {
            source: parse_endpoint(sender),
            destination: parse_endpoint(receiver),
            sequence_number: self.first_sequences[sender].wrapping_add(sequence),
            ack_number: if flags == TcpFlags::SYN { 0 } else { self.first_sequences[receiver].wrapping_add(ack) },
            flags,
            window: 1000,
            hop_limit: 64,
            options_length: 0,
            payload_range: 0..payload.len() as u32,
            truncated_length: 0,
        };
        let packet_ref = PacketRef { time: self.now, packet_id: PacketId::default() };
        self.reassembler.process_segment(&segment, payload.as_bytes(), packet_ref);
        segment
    }

    fn send_data(&mut self, sender: Side, sequence: u32, ack: u32, payload: &str) -> TcpSegment {
        self.send_segment(sender, sequence, ack, TcpFlags::ACK, payload)
    }

    fn advance_millis(&mut self, millis: u64) {
        self.now = self.now + Duration::from_millis(millis);
        self.reassembler.advance_clock(self.now);
    }

    fn take_events(&mut self) -> String {
        std::mem::take(&mut self.reassembler.handler.events).join(", ")
    }
}

#[test]
fn segments_are_reordered_and_trimmed_across_sequence_wraparound() {
    let mut connection = TestConnection::with_handshake(u32::MAX - 3, 7);
    connection.send_data(Client, 6, 0, "ghi");
    connection.send_data(Client, 0, 0, "abcd");
    connection.send_data(Client, 2, 0, "cdef");
    connection.send_data(Client, 0, 0, "abcdefghi");
    assert_eq!(connection.take_events(), "client:abcd, client:ef, client:ghi");
    assert_eq!(connection.reassembler.handler.offsets, [0, 4, 6]);
}

#[test]
fn response_is_delivered_after_its_request() {
    let mut connection = TestConnection::with_handshake(1, 2);
    connection.send_data(Broker, 0, 4, "pong");
    connection.advance_millis(100);
    connection.send_data(Client, 0, 0, "ping");
    assert_eq!(connection.take_events(), "client:ping, broker:pong");
}

#[test]
fn acknowledged_hole_becomes_gap_after_timeout() {
    let mut connection = TestConnection::with_handshake(1, 2);
    connection.send_data(Broker, 0, 4, "pong");
    connection.send_data(Client, 4, 4, "next");
    assert_eq!(connection.take_events(), "");
    connection.advance_millis(30);
    assert_eq!(connection.take_events(), "client:gap 4, broker:pong, client:next");
    assert_eq!(connection.reassembler.handler.offsets, [0, 0, 4]);
}

#[test]
fn unacknowledged_hole_waits_for_retransmission() {
    let mut connection = TestConnection::with_handshake(1, 2);
    connection.send_data(Client, 4, 0, "next");
    connection.send_data(Broker, 0, 0, "");
    connection.advance_millis(5000);
    connection.send_data(Client, 0, 0, "lost");
    assert_eq!(connection.take_events(), "client:lost, client:next");
}

#[test]
fn late_segment_rewinds_stream_over_gap() {
    let mut connection = TestConnection::with_handshake(1, 2);
    connection.send_data(Broker, 0, 4, "");
    connection.advance_millis(2000);
    connection.send_data(Client, 0, 0, "late");
    assert_eq!(connection.take_events(), "client:gap 4, client:gap 0, client:late");
    assert_eq!(connection.reassembler.handler.offsets, [0, 4, 0]);
}

#[test]
fn new_syn_with_same_endpoints_opens_new_flow() {
    let mut connection = TestConnection::with_handshake(1, 2);
    connection.send_data(Client, 0, 0, "old");
    connection.send_segment(Broker, 0, 3, TcpFlags::RST | TcpFlags::ACK, "");
    connection.first_sequences = PerSide::new(900, 0);
    connection.send_handshake();
    connection.send_data(Client, 0, 0, "new");
    assert_eq!(connection.take_events(), "client:old, broker:RST, closed, client:new");
}

#[test]
fn copies_before_and_after_nat_are_one_flow() {
    let mut connection = TestConnection::with_handshake(1, 2);
    let external_endpoints = connection.endpoints;
    connection.endpoints = PerSide::new("172.17.0.1:40000", "172.17.0.2:5672");
    connection.send_handshake();
    connection.take_events();
    connection.send_data(Client, 0, 0, "once");
    connection.endpoints = external_endpoints;
    connection.send_data(Client, 0, 0, "once");
    assert_eq!(connection.take_events(), "client:once");
}

#[test]
fn hole_becomes_gap_at_buffer_limit() {
    let mut connection = TestConnection::with_handshake(1, 2);
    let payload = "x".repeat(1 << 20);
    for index in 0..32 {
        connection.send_data(Client, 10 + (index << 20), 0, &payload);
    }
    let events = &connection.reassembler.handler.events;
    assert_eq!(events[..2], ["FlowBuffer", "client:gap 10"]);
    assert_eq!(events.len(), 2 + 32);
}

#[test]
fn only_empty_keep_alive_starts_direction_one_byte_early() {
    for (first_payload, expected) in [("", "client:cd"), ("a", "client:a, client:gap 1, client:cd")] {
        let mut connection = TestConnection::without_handshake(0, 0);
        connection.send_data(Client, 1 - first_payload.len() as u32, 0, first_payload);
        connection.send_data(Client, 2, 0, "cd");
        connection.reassembler.close_all_flows();
        assert_eq!(connection.take_events(), format!("{expected}, closed"));
    }
}

#[test]
fn buffered_and_retransmitted_segments_have_stream_offsets() {
    let mut connection = TestConnection::without_handshake(u32::MAX - 11, 0);
    for (sequence, expected_offset) in [(10, Some(0)), (20, Some(10)), (11, Some(1)), (5, None)] {
        let segment = connection.send_data(Client, sequence, 0, "abcd");
        let location = connection.reassembler.locate_segment(&segment).unwrap();
        assert_eq!(location.offset, expected_offset, "sequence number {sequence}");
    }
}
