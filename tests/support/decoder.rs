//! Runs packets through TCP reassembly, TLS decryption and frame decoding, and records the decoder's events.

use std::time::Duration;

use amqpscope::base::{Limit, PacketRef, Side, Timestamp};
use amqpscope::capture::SourceEvent;
use amqpscope::tcp::Reassembler;
use amqpscope::tls::TlsEvent;
use amqpscope::wire::v10::{BodyKind, Sections};
use amqpscope::wire::{Body, ConnectionInfo, Decoder, DecoderEvent, DecoderOptions, FrameContent, FrameSink, Value};
use serde_json::{Value as Json, json};

use super::packet::{Packet, ParsedCapture};

/// The parts of a [`Body`] that must not depend on how TCP segmented it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RecordedBody {
    /// At most the first [`Body::AFFIX_LENGTH`] bytes.
    pub prefix: Vec<u8>,
    /// At most the last [`Body::AFFIX_LENGTH`] bytes.
    pub suffix: Vec<u8>,
    pub size: u32,
    /// The number of bytes that the capture missed.
    pub missing_length: u32,
}

impl RecordedBody {
    pub fn from_body(body: Body<'_>) -> Self {
        let prefix = body.prefix[..body.prefix.len().min(Body::AFFIX_LENGTH)].to_vec();
        let suffix = body.suffix[body.suffix.len().saturating_sub(Body::AFFIX_LENGTH)..].to_vec();
        Self { prefix, suffix, size: body.size, missing_length: body.missing_length }
    }
}

/// An owned copy of a decoded frame.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordedFrame {
    /// The number of the connection, starting at 1.
    pub connection: usize,
    pub sender: Side,
    pub channel: u16,
    /// The name of the method or performative, or else of the frame type.
    pub name: &'static str,
    pub frame_type: &'static str,
    pub fields: Json,
    pub body: Option<RecordedBody>,
}

/// An owned copy of a reassembled AMQP 1.0 message.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordedMessage {
    pub handle: u32,
    pub delivery_id: Option<u32>,
    pub sections: Json,
    pub kind: BodyKind,
    pub body: RecordedBody,
    /// The decoded body if it is an `amqp-value` or an `amqp-sequence`, and null otherwise.
    pub value: Json,
    pub is_secret: bool,
    pub is_complete: bool,
}

/// Stores the decoder's events in the order in which they occur.
#[derive(Debug, Default, PartialEq)]
pub struct RecordingSink {
    /// The client address of each connection, taken from the PROXY protocol header if there is one.
    pub client_addresses: Vec<String>,
    pub frames: Vec<RecordedFrame>,
    pub messages: Vec<RecordedMessage>,
    pub tls_events: Vec<(Side, TlsEvent)>,
    /// A description of each gap, loss of synchronization, framing error, malformed frame and reached limit.
    pub anomalies: Vec<String>,
}

impl RecordingSink {
    pub fn get_frame_names(&self) -> Vec<&'static str> {
        self.frames.iter().map(|frame| frame.name).collect()
    }
}

impl FrameSink for RecordingSink {
    type Connection = usize;

    fn open_connection(&mut self, info: &ConnectionInfo) -> usize {
        self.client_addresses.push(info.proxied_client.unwrap_or(info.endpoints[Side::Client]).to_string());
        self.client_addresses.len()
    }

    fn handle_event(&mut self, connection: usize, sender: Side, _: PacketRef, event: DecoderEvent<'_>) {
        match event {
            DecoderEvent::Frame(frame) => {
                if let FrameContent::Malformed(error) = frame.content {
                    self.anomalies.push(format!("{}: {error}", frame.get_name()));
                }
                let fields =
                    frame.iter_fields().map(|field| (field.name.escape_ascii().to_string(), json!(field.value)));
                let body = match frame.content {
                    FrameContent::Body(body) => Some(RecordedBody::from_body(*body)),
                    _ => None,
                };
                self.frames.push(RecordedFrame {
                    connection,
                    sender,
                    channel: frame.channel,
                    name: frame.get_name(),
                    frame_type: frame.get_frame_type().get_name(),
                    fields: Json::Object(fields.collect()),
                    body,
                });
            }
            DecoderEvent::Message(message) => self.messages.push(RecordedMessage {
                handle: message.handle,
                delivery_id: message.delivery_id,
                sections: json!(Value::Map(Sections::iter_fields(message.sections.encoded))),
                kind: message.body_kind,
                body: RecordedBody::from_body(message.body),
                value: json!(message.decode_value()),
                is_secret: message.is_secret,
                is_complete: message.is_complete,
            }),
            DecoderEvent::Tls(tls_event) => self.tls_events.push((sender, tls_event.clone())),
            DecoderEvent::Gap { .. } => self.anomalies.push("gap".into()),
            DecoderEvent::SyncLost => self.anomalies.push("sync lost".into()),
            DecoderEvent::FramingError { error, .. } => self.anomalies.push(format!("{error:?}")),
            _ => {}
        }
    }

    fn close_connection(&mut self, _: usize) {}

    fn handle_connection_refused(&mut self, _: &ConnectionInfo, _: PacketRef) {}

    fn handle_limit_reached(&mut self, limit: Limit, _: Option<PacketRef>) {
        self.anomalies.push(format!("{limit:?}"));
    }
}

/// A reassembler and a decoder that write to a [`RecordingSink`].
pub struct DecoderHarness(Reassembler<Decoder<RecordingSink>>);

impl Default for DecoderHarness {
    fn default() -> Self {
        Self(Reassembler::new(Decoder::new(RecordingSink::default(), DecoderOptions::default())))
    }
}

impl DecoderHarness {
    /// Appends `key_log` to the TLS key log, and returns the number of secrets that it completes.
    pub fn append_key_log(&mut self, key_log: &[u8]) -> usize {
        self.0.handler.append_key_log(key_log)
    }

    pub fn feed_packets(&mut self, packets: &[Packet]) {
        for packet in packets {
            self.0.process_segment(&packet.segment, &packet.payload, packet.get_packet_ref());
        }
    }

    /// Advances the clock to `time` since the Unix epoch, which expires timeouts.
    pub fn advance_clock(&mut self, time: Duration) {
        self.0.advance_clock(Timestamp::default() + time);
    }

    pub fn get_sink(&self) -> &RecordingSink {
        &self.0.handler.sink
    }

    /// Ends the input, which flushes buffered segments, and returns the recorded events.
    pub fn finish(mut self) -> RecordingSink {
        self.0.close_all_flows();
        self.0.handler.sink
    }
}

pub fn decode_packets(packets: &[Packet]) -> RecordingSink {
    decode_with_key_logs(packets, [])
}

/// Decodes `packets` with the TLS secrets in `key_logs`. An empty key log counts as absent.
pub fn decode_with_key_logs<'a>(packets: &[Packet], key_logs: impl IntoIterator<Item = &'a [u8]>) -> RecordingSink {
    let mut harness = DecoderHarness::default();
    for key_log in key_logs.into_iter().filter(|key_log| !key_log.is_empty()) {
        harness.append_key_log(key_log);
    }
    harness.feed_packets(packets);
    harness.finish()
}

/// Decodes `capture` with the TLS secrets that it embeds and those in `key_log`.
pub fn decode_capture(capture: &ParsedCapture, key_log: &[u8]) -> RecordingSink {
    let embedded_key_logs = capture.events.iter().filter_map(|event| match event {
        SourceEvent::KeyLog(key_log) => Some(&key_log[..]),
        _ => None,
    });
    decode_with_key_logs(&capture.packets, embedded_key_logs.chain([key_log]))
}
