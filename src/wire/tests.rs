//! Tests the stream ranges that the decoder reports, with events that no TCP reassembler produced.

use std::net::SocketAddr;
use std::ops::Range;

use super::*;
use crate::base::{Limit, PacketRef, PerSide, Side};
use crate::stream::{GapCause, SourceCapabilities, StreamEvent, StreamHandler, StreamInfo, TransportEvent};

const V091_PROTOCOL_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
/// A `basic.ack` of 21 bytes.
const ACK_FRAME: &[u8] = b"\x01\0\x01\0\0\0\x0d\0\x3c\0\x50\0\0\0\0\0\0\0\x01\0\xce";
/// A content header of 22 bytes that announces a body of 5 bytes.
const CONTENT_HEADER_FRAME: &[u8] = b"\x02\0\x01\0\0\0\x0e\0\x3c\0\0\0\0\0\0\0\0\0\x05\0\0\xce";

/// Records the name and the stream range of each frame, skipped frame and framing error.
#[derive(Default)]
struct LocationSink {
    locations: Vec<(&'static str, Range<u64>)>,
    payload_ranges: Vec<Range<u64>>,
    transfer_payload_ranges: Vec<Range<u64>>,
    capabilities: Option<SourceCapabilities>,
    ack_count: usize,
}

impl FrameSink for LocationSink {
    type Connection = ();

    fn open_connection(&mut self, info: &ConnectionInfo) {
        self.capabilities = Some(info.capabilities);
    }

    fn handle_event(&mut self, (): (), _: Side, _: PacketRef, event: DecoderEvent<'_>) {
        match event {
            DecoderEvent::Frame(frame) => {
                self.locations.push((frame.get_name(), frame.location.stream_range.to_range()));
                self.payload_ranges.push(frame.get_payload_range().to_range());
                if frame.get_name() == "transfer" {
                    self.transfer_payload_ranges.push(frame.get_transfer_payload_range().to_range());
                }
            }
            DecoderEvent::FramingError { location, .. } => {
                self.locations.push(("error", location.stream_range.to_range()))
            }
            DecoderEvent::Transport(TransportEvent::Ack) => self.ack_count += 1,
            _ => {}
        }
    }

    fn handle_skipped_frame(&mut self, (): (), _: Side, location: FrameLocation) {
        self.locations.push(("skipped", location.stream_range.to_range()));
    }

    fn close_connection(&mut self, (): ()) {}

    fn handle_connection_refused(&mut self, _: &ConnectionInfo, _: PacketRef) {}

    fn handle_limit_reached(&mut self, _: Limit, _: Option<PacketRef>) {}
}

/// Decodes `bytes` as the client's direction, in chunks of `chunk_length` bytes and with the bytes in `gap` missing.
fn decode_stream(bytes: &[u8], chunk_length: usize, gap: Range<usize>, has_start: bool) -> LocationSink {
    let create_endpoint = |port| SocketAddr::from(([127, 0, 0, 1], port)).into();
    let endpoints = PerSide::new(create_endpoint(40_000), create_endpoint(5672));
    let first_packet = PacketRef::default();
    let mut decoder = Decoder::new(LocationSink::default(), DecoderOptions::default());
    let mut stream = decoder.open_stream(&StreamInfo {
        first_packet,
        endpoints,
        has_start,
        capabilities: SourceCapabilities::SOCKET,
    });
    let mut offset = 0;
    while offset < bytes.len() {
        let end = if gap.contains(&offset) {
            gap.end
        } else {
            (offset + chunk_length).min(if offset < gap.start { gap.start } else { bytes.len() })
        };
        let event = if gap.contains(&offset) {
            StreamEvent::Gap { offset: offset as u64, length: gap.len() as u32, cause: GapCause::Lost }
        } else {
            StreamEvent::Data { offset: offset as u64, bytes: &bytes[offset..end], ends_write: end == bytes.len() }
        };
        decoder.handle_event(&mut stream, Side::Client, first_packet, event);
        offset = end;
    }
    decoder.close_stream(stream);
    decoder.sink
}

#[test]
fn v091_ranges_do_not_depend_on_chunk_length() {
    let bytes =
        [b"PROXY UNKNOWN\r\n", V091_PROTOCOL_HEADER, ACK_FRAME, &v091::HEARTBEAT_FRAME, &ACK_FRAME[..9]].concat();
    for chunk_length in 1..=bytes.len() {
        let sink = decode_stream(&bytes, chunk_length, 0..0, true);
        let expected = [("protocol-header", 15..23), ("basic.ack", 23..44), ("heartbeat", 44..52), ("skipped", 52..73)];
        assert_eq!(sink.locations, expected, "chunk length {chunk_length}");
        assert_eq!(sink.payload_ranges, [15..23, 30..43, 51..51]);
    }
}

#[test]
fn v10_ranges_exclude_extended_header_from_payload() {
    let transfer = b"\0\0\0\x1a\x03\0\0\0....\0\x53\x14\xc0\x02\x01\x43\0\x53\x75\xa0\x02hi";
    let bytes = [&b"AMQP\x03\x01\0\0"[..], b"AMQP\0\x01\0\0", transfer, &v10::EMPTY_FRAME].concat();
    for chunk_length in 1..=bytes.len() {
        let sink = decode_stream(&bytes, chunk_length, 0..0, true);
        let expected =
            [("protocol-header", 0..8), ("protocol-header", 8..16), ("transfer", 16..42), ("heartbeat", 42..50)];
        assert_eq!(sink.locations, expected, "chunk length {chunk_length}");
        assert_eq!(sink.payload_ranges[2], 28..42);
        assert_eq!(sink.transfer_payload_ranges[0], 35..42);
    }
}

#[test]
fn resynchronized_frames_have_their_original_ranges() {
    let bytes = [&[b'x'; 99][..], &[v091::FRAME_END], ACK_FRAME, ACK_FRAME].concat();
    for chunk_length in [8, 13, 64, bytes.len()] {
        let sink = decode_stream(&bytes, chunk_length, 0..0, false);
        assert_eq!(sink.locations, [("basic.ack", 100..121), ("basic.ack", 121..142)], "chunk length {chunk_length}");
    }
}

#[test]
fn body_frame_with_header_in_gap_has_its_range() {
    let bytes = [V091_PROTOCOL_HEADER, CONTENT_HEADER_FRAME, b"\x03\0\x01\0\0\0\x05hello\xce", ACK_FRAME].concat();
    for gap in [30..39, 33..39, 30..43] {
        let sink = decode_stream(&bytes, bytes.len(), gap.clone(), true);
        assert_eq!(sink.locations[2..], [("body", 30..43), ("basic.ack", 43..64)], "gap {gap:?}");
    }
}

#[test]
fn method_frame_with_gap_is_reported_as_skipped() {
    let bytes = [V091_PROTOCOL_HEADER, ACK_FRAME, ACK_FRAME].concat();
    let sink = decode_stream(&bytes, bytes.len(), 20..24, true);
    assert_eq!(sink.locations[1..], [("skipped", 8..29), ("basic.ack", 29..50)]);
}

#[test]
fn framing_errors_have_range_of_their_frame() {
    let invalid_end = [V091_PROTOCOL_HEADER, &ACK_FRAME[..20], b"!"].concat();
    let unknown_type = [V091_PROTOCOL_HEADER, b"\x09\0\x01\0\0\0\x40"].concat();
    for (bytes, expected_range) in [(invalid_end, 8..29), (unknown_type, 8..15)] {
        assert_eq!(decode_stream(&bytes, 5, 0..0, true).locations[1..], [("error", expected_range)]);
    }
}

#[test]
fn source_capabilities_reach_sink_and_suppress_replayed_acknowledgement() {
    let sink = decode_stream(V091_PROTOCOL_HEADER, 8, 0..0, true);
    assert_eq!(sink.capabilities, Some(SourceCapabilities::SOCKET));
    assert_eq!(sink.ack_count, 0);
}
