//! Passes [`Step`]s to the frame decoder as the events of one stream.

use std::fmt::Write;

use amqpscope::base::{Limit, PacketRef, PerSide, Side};
use amqpscope::stream::{GapCause, SourceCapabilities, StreamEvent, StreamHandler, StreamInfo};
use amqpscope::wire::redact::{MaskPolicy, Redactor};
use amqpscope::wire::v10::Sections;
use amqpscope::wire::{Body, ConnectionInfo, Decoder, DecoderEvent, DecoderOptions, Field, FrameSink, Value};

use crate::step::Step;

/// Decodes the steps in `input`. Unless the stream starts midstream, the client first sends `protocol_header`.
pub fn decode_steps(protocol_header: Option<&[u8]>, input: &[u8]) {
    let Some(first_step) = Step::parse_all(input).next() else { return };
    let has_start = !first_step.has_flag(Step::MIDSTREAM);
    let mut packet_ref = PacketRef::default();
    let mut decoder = Decoder::new(FieldDecodingSink::default(), DecoderOptions::default());
    let mut stream = decoder.open_stream(&StreamInfo {
        first_packet: packet_ref,
        endpoints: first_step.get_endpoints(),
        has_start,
        capabilities: SourceCapabilities::PACKET_CAPTURE,
    });

    let header_step = protocol_header.filter(|_| has_start).map(|bytes| Step { flags: 0, bytes });
    let mut next_offsets = PerSide::<u64>::default();
    for step in header_step.into_iter().chain(Step::parse_all(input)) {
        packet_ref.time = packet_ref.time + step.get_delay();
        if step.has_flag(Step::KEY_LOG) {
            decoder.append_key_log(step.bytes);
            decoder.retry_stream(&mut stream, packet_ref.time);
            continue;
        }
        let sender = step.get_sender();
        let offset = next_offsets[sender];
        next_offsets[sender] += step.bytes.len() as u64;
        // Data is never empty, so an empty step is a gap of unknown length.
        let event = if step.has_flag(Step::LOST) || step.bytes.is_empty() {
            StreamEvent::Gap { offset, length: step.bytes.len() as u32, cause: GapCause::Lost }
        } else {
            StreamEvent::Data { offset, bytes: step.bytes, ends_write: !step.has_flag(Step::MID_WRITE) }
        };
        decoder.handle_event(&mut stream, sender, packet_ref, event);
    }
    decoder.close_stream(stream);
}

/// Formats, serializes and redacts every field, because the decoder parses values only on demand.
#[derive(Default)]
struct FieldDecodingSink {
    text_buffer: String,
}

impl FieldDecodingSink {
    fn decode_field(&mut self, field: Field<'_>) {
        self.text_buffer.clear();
        write!(self.text_buffer, "{}", field.value).unwrap();
        serde_json::to_writer(std::io::sink(), &field.value).unwrap();
    }
}

impl FrameSink for FieldDecodingSink {
    type Connection = ();

    fn open_connection(&mut self, _: &ConnectionInfo) {}

    fn handle_event(&mut self, (): (), _: Side, _: PacketRef, event: DecoderEvent<'_>) {
        match event {
            DecoderEvent::Frame(frame) => {
                for field in frame.iter_fields() {
                    self.decode_field(field);
                }
                Redactor::new(frame.payload, &mut frame.payload.to_vec(), MaskPolicy::default()).redact_frame(frame);
            }
            DecoderEvent::Message(message) => {
                let Body { prefix, suffix, size, missing_length, .. } = message.body;
                let captured_length = prefix.len().max(suffix.len()) as u64;
                assert!(captured_length + u64::from(missing_length) <= size.into(), "the body exceeds its size");
                assert!(!message.is_secret || captured_length == 0, "the body of a token is not withheld");
                let sections = message.sections.encoded;
                for field in Sections::iter_fields(sections) {
                    self.decode_field(field);
                }
                Redactor::new(sections, &mut sections.to_vec(), MaskPolicy::default()).redact_sections(sections);
                let value = message.decode_value().unwrap_or(Value::Null);
                self.decode_field(Field { name: &[], value, raw: message.get_readable_head() });
            }
            _ => {}
        }
    }

    fn close_connection(&mut self, (): ()) {}

    fn handle_connection_refused(&mut self, _: &ConnectionInfo, _: PacketRef) {}

    fn handle_limit_reached(&mut self, _: Limit, _: Option<PacketRef>) {}
}
