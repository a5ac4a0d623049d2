//! The interface through which the deframers of both formats reach their conversation.

use super::error::{DecodeError, FramingError, MalformedFrame};
use super::frame::{Frame, FrameContent};
use super::frame_check::ResyncHints;
use super::protocol::{FrameFormat, FrameLocation, Protocol};
use super::sink::DecoderEvent;
use crate::base::{Limit, PacketRef, PerSide, Side};
use crate::capture::Endpoint;
use crate::stream::StreamRange;

/// The view of a conversation from the decoder of one direction.
pub trait StreamContext {
    /// Returns the source's direction, which does not change when the roles are corrected.
    fn get_direction(&self) -> Side;

    fn get_negotiated_mut(&mut self) -> &mut NegotiatedParameters;

    fn get_resync_hints(&self) -> ResyncHints;

    /// Returns the number of bytes to retain from the start of a body that spans segments.
    fn get_body_prefix_length(&self) -> usize;

    /// Returns whether the start of the connection was observed, or the first bytes of the peer's protocol.
    fn has_stream_start(&self) -> bool;

    /// Returns whether this direction's own start was observed, so that its first bytes are certainly the first sent.
    fn has_direction_start(&self) -> bool;

    /// Records the `client` address from a PROXY protocol header.
    fn set_proxied_client(&mut self, client: Endpoint);

    /// Records that this direction starts with `protocol`.
    fn handle_protocol_detected(&mut self, protocol: Protocol, packet_ref: PacketRef);

    /// Receives each chunk that arrives while no frame boundary is known, before it is probed or searched.
    fn inspect_unframed_bytes(&mut self, bytes: &[u8], packet_ref: PacketRef);

    /// Records that the first observed bytes resemble `protocol`, although they can also be the middle of a body.
    fn handle_protocol_suspected(&mut self, protocol: Protocol, packet_ref: PacketRef);

    /// Records that frames follow, so that the stream is AMQP regardless of its port. `reason` is logged.
    fn handle_amqp_detected(&mut self, packet_ref: PacketRef, reason: &'static str);

    /// Reports that frames from the stream offset `offset` on can be missing.
    fn handle_sync_lost(&mut self, packet_ref: PacketRef, offset: u64, cause: SyncLossCause);

    /// Reports that decoding has resumed at the stream offset `offset`.
    fn handle_sync_restored(&mut self, packet_ref: PacketRef, offset: u64);

    /// Reports a frame at `location` for which no [`Frame`] is emitted.
    fn handle_skipped_frame(&mut self, location: FrameLocation);

    /// Returns the role of this direction's sender. If only `required_sender` can send the current frame, that corrects
    /// an assumed role first.
    fn resolve_sender(&mut self, required_sender: Option<Side>, packet_ref: PacketRef) -> Side;

    fn emit_event(&mut self, packet_ref: PacketRef, event: DecoderEvent<'_>);

    /// Emits `frame`. [`Self::handle_amqp_detected`] must have been called before.
    fn emit_frame(&mut self, frame: &Frame<'_>);
}

/// The reason why a decoder can miss frames. It is logged.
#[derive(Clone, Copy, Debug)]
pub enum SyncLossCause {
    /// The first observed bytes are not the start of the protocol.
    MidstreamStart,
    /// A SASL exchange before the observed AMQP 1.0 protocol header can be missing.
    SaslNotObserved,
    Gap,
    /// A transform could not decode its input, for example TLS without a key.
    TransformFailed,
    FramingError,
    /// One frame was not decoded, but the boundary of the next one is known.
    SkippedFrame,
}

/// The error for input after which a deframer no longer knows where the next frame starts.
pub struct BoundaryLost;

/// The results of the handshake that affect decoding.
#[derive(Clone, Copy, Default)]
pub struct NegotiatedParameters {
    pub format: Option<FrameFormat>,
    /// The version in the first protocol header.
    pub version: Option<Protocol>,
    /// The maximum frame size in bytes for each direction, or zero if it is unlimited or unknown.
    pub frame_max: PerSide<u32>,
}

/// The fields of a [`Frame`] that are known before its payload is parsed.
#[derive(Clone, Copy)]
pub struct FrameMetadata {
    pub packet_ref: PacketRef,
    pub channel: u16,
    /// The size of the complete payload in bytes.
    pub size: u32,
    pub location: FrameLocation,
}

/// Passes the frames and errors of a deframer to its conversation.
pub struct FrameEmitter<'a, C> {
    pub context: &'a mut C,
    /// Whether the current frame boundary is certain, so that a framing error is the sender's.
    pub is_certain: bool,
    /// Whether [`DecoderEvent::SyncLost`] is in effect, as it is while resynchronization replays its frames.
    pub is_desynchronized: bool,
}

impl<C: StreamContext> FrameEmitter<'_, C> {
    /// Returns the maximum frame size in bytes for this direction, or zero if it is unlimited or unknown.
    #[inline]
    pub fn get_frame_max(&mut self) -> u32 {
        let direction = self.context.get_direction();
        self.context.get_negotiated_mut().frame_max[direction]
    }

    /// Sets the maximum frame size in bytes for the opposite direction.
    pub fn set_peer_frame_max(&mut self, frame_max: u32) {
        let peer = self.context.get_direction().get_peer();
        self.context.get_negotiated_mut().frame_max[peer] = frame_max;
    }

    #[inline]
    pub fn get_body_prefix_length(&self) -> usize {
        self.context.get_body_prefix_length()
    }

    /// Emits a frame. `required_sender` is the only role that can send `content`, if there is one.
    #[inline(always)]
    pub fn emit_frame(
        &mut self,
        metadata: FrameMetadata,
        required_sender: Option<Side>,
        content: FrameContent<'_>,
        payload: &[u8],
    ) {
        let FrameMetadata { packet_ref, channel, size, location } = metadata;
        let sender = self.context.resolve_sender(required_sender, packet_ref);
        self.context.emit_frame(&Frame { packet_ref, sender, channel, size, location, content, payload });
    }

    /// Emits the protocol header `header`, which starts at the stream offset `offset`.
    pub fn emit_protocol_header(&mut self, packet_ref: PacketRef, offset: u64, protocol: Protocol, header: &[u8]) {
        let location = FrameLocation {
            stream_range: StreamRange::with_length(offset, header.len()),
            format: protocol.get_frame_format().unwrap_or_default(),
        };
        let metadata = FrameMetadata { packet_ref, channel: 0, size: header.len() as u32, location };
        self.emit_frame(metadata, None, FrameContent::ProtocolHeader(protocol), header);
    }

    /// Emits a frame whose framing is valid, but whose payload does not parse.
    #[cold]
    pub fn emit_malformed_frame(&mut self, metadata: FrameMetadata, malformed: &MalformedFrame, payload: &[u8]) {
        let FrameMetadata { packet_ref, location, .. } = metadata;
        // Deep nesting exceeds a limit of the analyzer, and is no error of the sender.
        if malformed.error == DecodeError::TooDeep {
            self.emit_framing_error(packet_ref, location, FramingError::Limit(Limit::NestingDepth));
            self.emit_frame_skipped(packet_ref, location);
        } else {
            self.emit_frame(metadata, None, FrameContent::Malformed(malformed), payload);
            self.report_missing_content(packet_ref, location);
        }
    }

    pub fn emit_framing_error(&mut self, packet_ref: PacketRef, location: FrameLocation, error: FramingError) {
        self.context
            .emit_event(packet_ref, DecoderEvent::FramingError { error, is_certain: self.is_certain, location });
    }

    /// Reports that the frame at `location` is not emitted, although the boundary of the next frame is known.
    pub fn emit_frame_skipped(&mut self, packet_ref: PacketRef, location: FrameLocation) {
        self.context.handle_skipped_frame(location);
        self.report_missing_content(packet_ref, location);
    }

    /// Interrupts synchronization for the frame at `location`, so that the sink draws no conclusion from its absence.
    fn report_missing_content(&mut self, packet_ref: PacketRef, location: FrameLocation) {
        if !self.is_desynchronized {
            self.context.handle_sync_lost(packet_ref, location.stream_range.start, SyncLossCause::SkippedFrame);
            self.context.handle_sync_restored(packet_ref, location.stream_range.end);
        }
    }
}
