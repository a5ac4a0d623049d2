//! Tests the transform stack with a marker-removing transform and a recording consumer.

use super::*;
use crate::base::{PacketRef, PerSide, Side};

/// A transform that is detected by a leading `MARKER` byte, and removes every occurrence of that byte.
#[derive(Default)]
struct MarkerFilter<const MARKER: u8>;

impl<const MARKER: u8> StreamTransform for MarkerFilter<MARKER> {
    type Context = ();
    type Event = ();

    fn is_stream_start(_: &[u8]) -> bool {
        true
    }

    /// Reports the input `?` as undecodable.
    fn push_bytes(&mut self, (): &mut (), direction: Side, chunk: StreamChunk<'_>, emit: &mut impl EmitOutput<()>) {
        if chunk.bytes == b"?" {
            return emit(direction, chunk.packet_ref, TransformOutput::Discontinuity);
        }
        let bytes: Vec<u8> = chunk.bytes.iter().copied().filter(|&byte| byte != MARKER).collect();
        emit(direction, chunk.packet_ref, TransformOutput::Data { bytes: &bytes, ends_write: chunk.ends_write });
    }

    fn skip_gap(&mut self, _: Side, _: u32) {}
}

/// Records its input as text, and detects a transform in data that starts with a punctuation mark.
#[derive(Default)]
struct RecordingConsumer {
    events: Vec<String>,
    detected: PerSide<OwnedChunk>,
    received_byte_count: usize,
}

impl StreamConsumer for RecordingConsumer {
    fn handle_event(&mut self, direction: Side, packet_ref: PacketRef, event: StreamEvent<'_>, origin: EventOrigin) {
        match event {
            StreamEvent::Data { offset, bytes, .. } => {
                if origin == EventOrigin::Source {
                    self.count_received_bytes(direction, packet_ref, bytes.len());
                }
                if bytes[0].is_ascii_punctuation() {
                    self.detected[direction] = OwnedChunk { offset, bytes: bytes.to_vec() };
                } else {
                    self.events.push(format!("{direction} {offset}: {}", bytes.escape_ascii()));
                }
            }
            StreamEvent::Gap { offset, length, .. } => {
                self.events.push(format!("{direction} {offset}: gap {}", origin.get_exact_gap_length(length)));
            }
            StreamEvent::Transport(_) => {}
        }
    }

    fn count_received_bytes(&mut self, _: Side, _: PacketRef, length: usize) {
        self.received_byte_count += length;
    }

    fn handle_discontinuity(&mut self, direction: Side, _: PacketRef, offset: u64) {
        self.events.push(format!("{direction} {offset}: discontinuity"));
    }

    fn is_undecided(&self, _: Side) -> bool {
        false
    }
}

impl<const MARKER: u8> TransformConsumer<MarkerFilter<MARKER>> for RecordingConsumer {
    fn is_transform_detected(&self, direction: Side) -> bool {
        self.detected[direction].bytes.first() == Some(&MARKER)
    }

    fn take_detected_bytes(&mut self, direction: Side) -> OwnedChunk {
        std::mem::take(&mut self.detected[direction])
    }

    fn accept_transform(&mut self, _: Side, _: PacketRef, can_decode: bool) -> bool {
        can_decode
    }

    fn handle_transform_event(&mut self, _: Side, _: PacketRef, (): ()) {}
}

/// Passes `events` through a stack of two transforms, with `#` outside `*`.
fn run_stack(events: &[(Side, StreamEvent<'_>)]) -> RecordingConsumer {
    let mut stack = TransformLayer::<MarkerFilter<b'#'>, TransformLayer<MarkerFilter<b'*'>>>::default();
    let mut contexts = LayerContexts::default();
    let mut consumer = RecordingConsumer::default();
    for &(direction, event) in events {
        stack.handle_event(&mut contexts, &mut consumer, direction, PacketRef::default(), event, EventOrigin::Source);
    }
    consumer
}

fn create_data_event(offset: u64, text: &str) -> StreamEvent<'_> {
    StreamEvent::Data { offset, bytes: text.as_bytes(), ends_write: true }
}

#[test]
fn transforms_stack_and_source_bytes_are_counted_once() {
    let consumer =
        run_stack(&[(Side::Client, create_data_event(0, "#*ab")), (Side::Client, create_data_event(4, "c#d*"))]);
    assert_eq!(consumer.events, ["client 0: ab", "client 2: cd"]);
    assert_eq!(consumer.received_byte_count, 8);
}

#[test]
fn each_direction_has_its_own_transforms() {
    let consumer = run_stack(&[
        (Side::Client, create_data_event(0, "*a#b*")),
        (Side::Broker, create_data_event(0, "c#d*")),
        (Side::Broker, StreamEvent::Gap { offset: 4, length: 3, cause: GapCause::Lost }),
    ]);
    assert_eq!(consumer.events, ["client 0: a#b", "broker 0: c#d*", "broker 4: gap 3"]);
    assert_eq!(consumer.received_byte_count, 9);
}

#[test]
fn gaps_and_discontinuities_pass_through_every_layer() {
    let consumer = run_stack(&[
        (Side::Client, create_data_event(0, "#*ab")),
        (Side::Client, StreamEvent::Gap { offset: 4, length: 3, cause: GapCause::Lost }),
        (Side::Client, create_data_event(7, "?")),
        (Side::Client, create_data_event(8, "cd")),
    ]);
    assert_eq!(consumer.events, ["client 0: ab", "client 2: gap 0", "client 5: discontinuity", "client 5: cd"]);
}
