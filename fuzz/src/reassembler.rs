//! Passes [`Step`]s to the TCP reassembler as segments.
//!
//! Each payload byte is the low byte of its own sequence number, so the handler detects a misplaced byte.

use amqpscope::base::{Limit, PacketRef, PerSide, Side};
use amqpscope::capture::{TcpFlags, TcpSegment};
use amqpscope::stream::{DetectionState, StreamEvent, StreamHandler, StreamInfo};
use amqpscope::tcp::Reassembler;

use crate::step::Step;

/// Reassembles the segments in `input`. [`encode_segment`] describes the bytes of each step.
pub fn reassemble_steps(input: &[u8]) {
    let mut reassembler = Reassembler::new(ContinuityChecker);
    let mut packet_ref = PacketRef::default();
    for step in Step::parse_all(input) {
        let Some(segment) = parse_segment(step) else { continue };
        // A SYN occupies the sequence number before the first payload byte.
        let first_number = segment.sequence_number.wrapping_add(segment.flags.contains(TcpFlags::SYN).into());
        let payload: Vec<_> =
            segment.payload_range.clone().map(|index| first_number.wrapping_add(index) as u8).collect();
        packet_ref.time = packet_ref.time + step.get_delay();
        reassembler.process_segment(&segment, &payload, packet_ref);
    }
    reassembler.close_all_flows();
}

/// Encodes the bytes of a step, in network byte order: the sequence number (4 bytes), the acknowledgment number (4),
/// the payload length (2), the TCP flags (1) and the window (1).
pub fn encode_segment(segment: &TcpSegment) -> Vec<u8> {
    let payload_length = segment.payload_range.len() as u16;
    let window = u8::try_from(segment.window).unwrap_or(u8::MAX);
    [
        &segment.sequence_number.to_be_bytes()[..],
        &segment.ack_number.to_be_bytes(),
        &payload_length.to_be_bytes(),
        &[segment.flags.bits(), window],
    ]
    .concat()
}

/// Reverses [`encode_segment`]. Returns `None` if `step` is too short.
fn parse_segment(step: Step<'_>) -> Option<TcpSegment> {
    let (sequence_number, remaining) = step.bytes.split_first_chunk()?;
    let (ack_number, remaining) = remaining.split_first_chunk()?;
    let (payload_length, remaining) = remaining.split_first_chunk()?;
    let &[flags, window] = remaining.first_chunk()?;

    let payload_length = u32::from(u16::from_be_bytes(*payload_length));
    let captured_length = if step.has_flag(Step::LOST) { payload_length / 2 } else { payload_length };
    let endpoints = step.get_endpoints();
    Some(TcpSegment {
        source: endpoints[step.get_sender()],
        destination: endpoints[step.get_sender().get_peer()],
        sequence_number: u32::from_be_bytes(*sequence_number),
        ack_number: u32::from_be_bytes(*ack_number),
        flags: TcpFlags::from_bits_retain(flags),
        window: window.into(),
        hop_limit: 64,
        options_length: 0,
        payload_range: 0..captured_length,
        truncated_length: payload_length - captured_length,
    })
}

/// The start of the next event in one direction. Both fields are `None` at first, and after a gap of unknown length.
#[derive(Default)]
struct ExpectedPosition {
    offset: Option<u64>,
    byte: Option<u8>,
}

/// Asserts that the data and the gaps of each direction are contiguous.
struct ContinuityChecker;

impl StreamHandler for ContinuityChecker {
    type Stream = PerSide<ExpectedPosition>;

    fn open_stream(&mut self, _: &StreamInfo) -> Self::Stream {
        PerSide::default()
    }

    fn handle_event(&mut self, stream: &mut Self::Stream, sender: Side, _: PacketRef, event: StreamEvent<'_>) {
        let expected = &mut stream[sender];
        let (offset, length, first_byte) = match event {
            StreamEvent::Data { offset, bytes, .. } => (offset, bytes.len() as u64, Some(bytes[0])),
            StreamEvent::Gap { offset, length, .. } => (offset, length.into(), expected.byte),
            StreamEvent::Transport(_) => return,
        };
        assert!(expected.offset.is_none_or(|expected| expected == offset), "the offsets are not contiguous");
        assert!(expected.byte.is_none() || expected.byte == first_byte, "bytes were skipped or repeated");
        *expected = if length == 0 {
            ExpectedPosition::default()
        } else {
            ExpectedPosition {
                offset: Some(offset + length),
                byte: first_byte.map(|byte| byte.wrapping_add(length as u8)),
            }
        };
    }

    fn get_detection_state(_: &Self::Stream) -> DetectionState {
        DetectionState::Detected
    }

    fn close_stream(&mut self, _: Self::Stream) {}

    fn handle_limit_reached(&mut self, _: Limit, _: Option<PacketRef>) {}
}
