//! Decides which bytes of one direction of a connection are copied into the extract.

use super::context::ScrubContext;
use super::messages::MessageScrubber;
use super::stream_buffer::StreamBuffer;
use super::streams::{ScrubbedStreams, StreamOffset};
use super::undecoded::{copy_end_marker_before, copy_frame_identity, zero_valid_arguments};
use crate::stream::StreamRange;
use crate::tls;
use crate::wire::v10::{self, Performative};
use crate::wire::{
    Frame, FrameContent, FrameFormat, FrameLocation, FramingError, ProbeResult, Protocol, probe_protocol, v091,
};

/// A client's stream begins with a protocol header, and a broker's with a short method frame on channel 0.
const AMQP_STREAM_PREFIXES: [&[u8]; 2] = [b"AMQP", &[v091::FRAME_METHOD, 0, 0, 0]];
/// The maximum number of bytes that are copied to identify a protocol other than AMQP.
const MAX_SIGNATURE_LENGTH: usize = 16;
const TLS_RECORD_HEADER_LENGTH: usize = 5;
/// The content type and the major version of a TLS alert record.
const TLS_ALERT_PREFIX: [u8; 2] = [21, 3];
/// The length of an unencrypted alert record, which contains only a level and a description.
const TLS_PLAIN_ALERT_LENGTH: usize = TLS_RECORD_HEADER_LENGTH + 2;

/// The protocol of a direction, as reported by the decoder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamProtocol {
    /// It is AMQP, or is still unknown.
    MaybeAmqp,
    Tls,
    /// It is another protocol, or a version of AMQP that is not decoded. No further bytes are copied.
    Other,
}

/// Scrubs one direction of a connection. Frame boundaries come only from the decoder.
pub struct DirectionScrubber {
    pub protocol: StreamProtocol,
    buffer: StreamBuffer,
    messages: MessageScrubber,
    /// Whether the start of the stream is still too short to identify its protocol.
    is_probing: bool,
    /// The end offset of the latest decoded frame.
    last_frame_end: u64,
}

impl DirectionScrubber {
    pub fn new(stream_id: u64) -> Self {
        Self {
            protocol: StreamProtocol::MaybeAmqp,
            buffer: StreamBuffer::new(stream_id),
            messages: MessageScrubber::default(),
            is_probing: true,
            last_frame_end: 0,
        }
    }

    /// Returns the position in the scrubbed streams that corresponds to `offset` in this direction.
    pub fn get_position(&self, offset: u64) -> StreamOffset {
        self.buffer.get_position(offset)
    }

    /// Buffers the original `bytes` at `offset`. This must be called before the decoder receives them.
    pub fn buffer_data(&mut self, offset: u64, bytes: &[u8], streams: &mut ScrubbedStreams) {
        if self.protocol == StreamProtocol::Other {
            return;
        }
        // The gap may have been a PROXY header, so probing restarts after it, as it does in the decoder.
        if self.is_probing && offset > self.buffer.get_end_offset() {
            self.buffer.consume_until(offset);
        }
        self.buffer.push(offset, bytes);
        if self.is_probing {
            self.copy_stream_start(streams);
        }
    }

    /// Copies a PROXY header, and the part of AMQP's first bytes that has arrived if it is too short to be decoded.
    fn copy_stream_start(&mut self, streams: &mut ScrubbedStreams) {
        while self.is_probing {
            let range = self.buffer.get_unconsumed_range();
            let bytes = self.buffer.get_available(range);
            match probe_protocol(bytes) {
                ProbeResult::ProxyHeader(length, _) => self.copy_unconsumed(length, streams),
                ProbeResult::Incomplete => {
                    if AMQP_STREAM_PREFIXES.iter().any(|prefix| bytes.starts_with(prefix) || prefix.starts_with(bytes))
                    {
                        streams.write_bytes(self.buffer.get_position(range.start), bytes);
                    }
                    return;
                }
                _ => self.is_probing = false,
            }
        }
    }

    /// Copies and consumes the next bytes unchanged, up to `max_length` of them.
    fn copy_unconsumed(&mut self, max_length: usize, streams: &mut ScrubbedStreams) {
        let range = self.buffer.get_unconsumed_range();
        let bytes = self.buffer.get_available(range);
        let length = bytes.len().min(max_length);
        streams.write_bytes(self.buffer.get_position(range.start), &bytes[..length]);
        self.buffer.consume_until(range.start + length as u64);
    }

    /// Handles a protocol other than AMQP. Unless it is TLS, only the bytes that identify it are copied.
    pub fn handle_protocol_detected(&mut self, protocol: Protocol, streams: &mut ScrubbedStreams) {
        if protocol == Protocol::Tls {
            self.protocol = StreamProtocol::Tls;
        } else if !protocol.is_amqp() && protocol != Protocol::Unknown {
            let bytes = self.buffer.get_available(self.buffer.get_unconsumed_range());
            let signature_length = (1..=bytes.len().min(MAX_SIGNATURE_LENGTH))
                .find(|&length| probe_protocol(&bytes[..length]) != ProbeResult::Incomplete);
            self.copy_unconsumed(signature_length.unwrap_or(0), streams);
            self.protocol = StreamProtocol::Other;
        }
    }

    /// Copies all buffered bytes unchanged. The caller must have seen a TLS handshake on this connection.
    pub fn copy_tls_records(&mut self, streams: &mut ScrubbedStreams) {
        self.copy_unconsumed(usize::MAX, streams);
    }

    /// Copies the record header or the unencrypted alert, if any, at the start of the segment `bytes` at `offset`.
    pub fn copy_tls_record_header(&self, offset: u64, bytes: &[u8], streams: &mut ScrubbedStreams) {
        if tls::is_record_start(bytes) {
            let is_plain_alert = bytes.len() == TLS_PLAIN_ALERT_LENGTH && bytes.starts_with(&TLS_ALERT_PREFIX);
            let length = if is_plain_alert { TLS_PLAIN_ALERT_LENGTH } else { TLS_RECORD_HEADER_LENGTH };
            streams.write_bytes(self.buffer.get_position(offset), &bytes[..length]);
        }
    }

    /// Copies a frame with its secrets replaced. The payload of a message is written once the message is complete.
    pub fn handle_frame(&mut self, frame: &Frame<'_>, context: &mut ScrubContext) {
        let FrameLocation { stream_range, format } = frame.location;
        match frame.content {
            FrameContent::ProtocolHeader(protocol) => {
                context.streams.write_bytes(self.buffer.get_position(stream_range.start), frame.payload);
                // The decoder ignores a direction that starts with an unsupported version. If such a header follows
                // SASL instead, the decoder resynchronizes and reports further frames.
                let is_first_frame = self.last_frame_end == 0;
                if is_first_frame && !protocol.is_v10() && !protocol.is_v091() {
                    self.protocol = StreamProtocol::Other;
                }
            }
            FrameContent::Malformed(malformed) => {
                self.messages.record_lost_frames();
                copy_frame_identity(frame.location, &self.buffer, &mut context.streams);
                let payload_offset = frame.get_payload_range().start;
                zero_valid_arguments(
                    malformed,
                    payload_offset,
                    frame.payload.len(),
                    &self.buffer,
                    &mut context.streams,
                );
            }
            _ => match format {
                FrameFormat::V091 => self.copy_v091_frame(frame, context),
                FrameFormat::V10 => self.copy_v10_frame(frame, context),
            },
        }
        self.last_frame_end = stream_range.end;
        self.buffer.consume_until(stream_range.end);
    }

    fn copy_v091_frame(&mut self, frame: &Frame<'_>, context: &mut ScrubContext) {
        let frame_start = frame.location.stream_range.start;
        // The decoder resynchronizes after an end marker, even though the frame that it ends is unknown.
        if frame_start != self.last_frame_end {
            copy_end_marker_before(frame_start, &self.buffer, &mut context.streams);
            self.messages.record_lost_frames();
        }
        self.copy_range(frame.get_header_range(), &mut context.streams);
        let payload_range = frame.get_payload_range();
        match frame.content {
            FrameContent::Body(body) => {
                self.messages.handle_body_frame(frame.channel, body, payload_range, &self.buffer, context);
            }
            _ => context.write_redacted_payload(self.buffer.get_position(payload_range.start), frame),
        }
        context.streams.write_bytes(self.buffer.get_position(payload_range.end), &[v091::FRAME_END]);
        if let FrameContent::Header(header) = frame.content {
            self.messages.handle_content_header(frame.channel, header.body_size, context);
        }
    }

    /// Copies an AMQP 1.0 frame. An extended header is not decoded, so it remains fill bytes.
    fn copy_v10_frame(&mut self, frame: &Frame<'_>, context: &mut ScrubContext) {
        self.copy_range(frame.get_header_range(), &mut context.streams);
        context.write_redacted_payload(self.buffer.get_position(frame.get_payload_range().start), frame);
        match frame.content {
            FrameContent::Performative(Performative::Attach(attach)) => {
                self.messages.handle_attach(frame.channel, attach);
            }
            FrameContent::Performative(Performative::Transfer(transfer)) => {
                let payload_range = frame.get_transfer_payload_range();
                self.messages.handle_transfer(frame.channel, transfer, payload_range, &self.buffer, context);
            }
            _ => {}
        }
    }

    /// Copies the buffered bytes of `range` unchanged.
    #[inline]
    fn copy_range(&self, range: StreamRange, streams: &mut ScrubbedStreams) {
        streams.write_bytes(self.buffer.get_position(range.start), self.buffer.get_available(range));
    }

    pub fn handle_message(&mut self, message: &v10::Message<'_>, context: &mut ScrubContext) {
        self.messages.handle_message(message, &self.buffer, context);
    }

    /// Copies enough of the frame at `location` for `error` to recur when the extract is analyzed.
    pub fn handle_framing_error(
        &self,
        error: FramingError,
        is_certain: bool,
        location: FrameLocation,
        streams: &mut ScrubbedStreams,
    ) {
        let frame_end = location.stream_range.end;
        // A limit on a message is reported after its last transfer frame, which has been copied already.
        if frame_end == self.last_frame_end {
            return;
        }
        copy_frame_identity(location, &self.buffer, streams);
        // If the frame boundary is uncertain, the byte in place of the end marker may be application data.
        if is_certain && let FramingError::InvalidFrameEnd { found, .. } = error {
            streams.write_bytes(self.buffer.get_position(frame_end - 1), &[found]);
        }
    }

    /// Copies the identity of a frame that the decoder has skipped.
    pub fn handle_skipped_frame(&self, location: FrameLocation, streams: &mut ScrubbedStreams) {
        copy_frame_identity(location, &self.buffer, streams);
    }

    /// Retains the bytes of the frame that the decoder has started, if there is one.
    ///
    /// Its identity is copied at once, because a long gap may evict its start from the buffer before it ends.
    pub fn set_partial_frame(&mut self, location: Option<FrameLocation>, streams: &mut ScrubbedStreams) {
        self.buffer.has_partial_frame = location.is_some();
        if let Some(location) = location {
            copy_frame_identity(location, &self.buffer, streams);
            self.buffer.consume_until(location.stream_range.start);
        }
    }

    /// Drops the incomplete messages, when the connection has closed.
    pub fn discard_messages(&mut self, context: &mut ScrubContext) {
        self.messages.discard_messages(context);
    }
}
