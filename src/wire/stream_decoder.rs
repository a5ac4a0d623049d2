//! The state machine for one direction: it probes the protocol, and then either deframes or resynchronizes.

use super::frame_emitter::{BoundaryLost, FrameEmitter, StreamContext, SyncLossCause};
use super::probe::{ProbeResult, probe_protocol};
use super::protocol::{FrameFormat, FrameLocation, PROTOCOL_HEADER_LENGTH, Protocol};
use super::resync::{ResyncStatus, Resynchronizer};
use super::{v10, v091};
use crate::base::{PacketRef, Side};
use crate::stream::{OwnedChunk, StreamChunk};
use crate::tls;

/// After this many bytes of valid frames, a boundary that resynchronization found cannot be inside a body.
const RESYNC_VERIFICATION_LENGTH: usize = 1 << 20;

/// The transforms that the decoder detects, ordered from the outermost to the innermost.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TransformKind {
    Tls,
}

impl TransformKind {
    pub fn get_protocol(self) -> Protocol {
        match self {
            Self::Tls => Protocol::Tls,
        }
    }
}

/// The state of a [`StreamDecoder`]. An explicit discriminant is faster to read than one in a field's niche.
#[repr(u8)]
enum DecoderState {
    /// The protocol is unknown. The value contains the bytes that were too few to identify it.
    Probing(OwnedChunk),
    Resynchronizing(Resynchronizer),
    V091(v091::Deframer),
    V10(v10::Deframer),
    /// The value contains the first input bytes of a transform, until the transform stack takes them.
    TransformDetected(TransformKind, OwnedChunk),
    /// The direction carries another protocol, or an AMQP version that is not decoded.
    Ignored,
}

impl Default for DecoderState {
    fn default() -> Self {
        Self::Probing(OwnedChunk::default())
    }
}

/// Decodes one direction of a stream.
#[derive(Default)]
pub struct StreamDecoder {
    state: DecoderState,
    /// The AMQP 1.0 deliveries in progress. They are outside `state` because they outlast a resynchronization.
    deliveries: Option<Box<v10::DeliveryAssembler>>,
    /// Whether a loss of synchronization has been reported, and its restoration has not.
    is_desynchronized: bool,
    /// The innermost transform that this direction passes through.
    innermost_transform: Option<TransformKind>,
    /// The number of bytes that must still be deframed before the last resynchronization counts as certain.
    unverified_length: usize,
}

impl StreamDecoder {
    pub fn is_desynchronized(&self) -> bool {
        self.is_desynchronized
    }

    /// Returns whether the protocol of this direction is still unidentified.
    pub fn is_undecided(&self) -> bool {
        matches!(self.state, DecoderState::Probing(_) | DecoderState::Resynchronizing(_))
    }

    #[inline]
    pub fn is_transform_detected(&self, kind: TransformKind) -> bool {
        matches!(self.state, DecoderState::TransformDetected(detected, _) if detected == kind)
    }

    /// Returns the bytes in which a transform was detected. Call [`Self::enter_transform`] or [`Self::ignore_stream`]
    /// next.
    pub fn take_detected_bytes(&mut self) -> OwnedChunk {
        match &mut self.state {
            DecoderState::TransformDetected(_, bytes) => std::mem::take(bytes),
            _ => OwnedChunk::default(),
        }
    }

    /// Restarts protocol detection on the output of the transform `kind`.
    pub fn enter_transform(&mut self, kind: TransformKind) {
        self.state = DecoderState::default();
        self.innermost_transform = Some(kind);
    }

    /// Returns whether the transform `kind` can be nested inside those that are applied already.
    fn can_enter_transform(&self, kind: TransformKind) -> bool {
        self.innermost_transform.is_none_or(|innermost| innermost < kind)
    }

    /// Discards all further input.
    pub fn ignore_stream(&mut self) {
        self.state = DecoderState::Ignored;
    }

    /// Returns the location of the frame that has begun but is not complete.
    pub fn get_partial_frame(&self) -> Option<FrameLocation> {
        match &self.state {
            DecoderState::V091(deframer) => deframer.get_partial_frame(),
            DecoderState::V10(deframer) => deframer.get_partial_frame(),
            _ => None,
        }
    }

    /// Reports the incomplete frame, if there is one, as skipped. Call this when its remainder cannot arrive.
    pub fn report_partial_frame(&self, context: &mut impl StreamContext) {
        if let Some(location) = self.get_partial_frame() {
            context.handle_skipped_frame(location);
        }
    }

    /// Decodes the next `chunk`, and emits the frames that it completes.
    #[inline(always)]
    pub fn decode_bytes(&mut self, chunk: &StreamChunk<'_>, context: &mut impl StreamContext) {
        let is_certain = self.unverified_length == 0;
        let mut emitter = FrameEmitter { is_certain, is_desynchronized: self.is_desynchronized, context };
        let result = match &mut self.state {
            DecoderState::V091(deframer) => {
                emitter.is_certain &= !deframer.is_header_inferred;
                deframer.push_bytes(chunk, &mut emitter)
            }
            DecoderState::V10(deframer) => {
                deframer.push_bytes(chunk, self.deliveries.get_or_insert_default(), &mut emitter)
            }
            _ => return self.handle_unframed_bytes(chunk, context),
        };
        self.unverified_length = self.unverified_length.saturating_sub(chunk.bytes.len());
        if let Err(remaining) = result {
            self.handle_boundary_lost(&chunk.with_suffix(remaining), context);
        }
    }

    /// Handles a `chunk` that arrives while no frame boundary is known.
    #[inline(never)]
    fn handle_unframed_bytes(&mut self, chunk: &StreamChunk<'_>, context: &mut impl StreamContext) {
        context.inspect_unframed_bytes(chunk.bytes, chunk.packet_ref);
        match &mut self.state {
            DecoderState::Resynchronizing(_) => self.resynchronize_or_detect_tls(chunk, context),
            DecoderState::Probing(buffered) if buffered.bytes.is_empty() => self.probe_stream(*chunk, context),
            DecoderState::Probing(buffered) => {
                let mut buffered = std::mem::take(buffered);
                buffered.bytes.extend_from_slice(chunk.bytes);
                self.probe_stream(buffered.as_chunk(chunk.packet_ref, chunk.ends_write), context);
            }
            _ => {}
        }
    }

    /// Searches for a frame boundary in `remaining`, the part of a chunk that follows a framing error.
    #[cold]
    fn handle_boundary_lost(&mut self, remaining: &StreamChunk<'_>, context: &mut impl StreamContext) {
        self.start_resync(remaining.packet_ref, remaining.offset, SyncLossCause::FramingError, context);
        self.resynchronize(remaining, context);
    }

    /// Identifies the protocol from `chunk`, which contains all bytes since the start or since the last gap.
    #[inline(never)]
    fn probe_stream(&mut self, mut chunk: StreamChunk<'_>, context: &mut impl StreamContext) {
        let packet_ref = chunk.packet_ref;
        let mut probe_result = probe_protocol(chunk.bytes);
        while let ProbeResult::ProxyHeader(length, client) = probe_result {
            if let Some(client) = client {
                context.set_proxied_client(client);
            }
            chunk = chunk.with_suffix(&chunk.bytes[length..]);
            probe_result = probe_protocol(chunk.bytes);
        }

        let bytes = chunk.bytes;
        let has_stream_start = context.has_stream_start() && !self.is_desynchronized;
        // `has_stream_start` alone still allows that this direction's first segment was not observed.
        let is_first_chunk = context.has_direction_start() && !self.is_desynchronized;
        // These bytes can be the middle of a frame, or a method frame from a peer that omits the handshake.
        let may_be_frame =
            context.get_resync_hints().is_amqp && (!is_first_chunk || bytes.first() == Some(&v091::FRAME_METHOD));
        match probe_result {
            // Midstream, a short chunk is more likely a complete frame than the start of a protocol.
            ProbeResult::Incomplete
                if has_stream_start || bytes.len() < v091::FRAME_OVERHEAD || bytes.starts_with(b"PROXY") =>
            {
                self.state = DecoderState::Probing(chunk.to_owned_chunk());
            }
            // Midstream, `AMQP` can also be the start of a SASL mechanism name or of a body.
            ProbeResult::ProtocolHeader(protocol)
                if is_first_chunk
                    || bytes.len() == PROTOCOL_HEADER_LENGTH
                    || !matches!(protocol, Protocol::AmqpOther(_)) =>
            {
                self.handle_protocol_header(&chunk, protocol, is_first_chunk, context);
            }
            ProbeResult::ConnectionStart => {
                context.resolve_sender(Some(Side::Broker), packet_ref);
                context.handle_amqp_detected(packet_ref, "it starts with connection.start");
                self.decode_first_frames(&chunk, FrameFormat::V091, context);
            }
            ProbeResult::OtherProtocol(Protocol::Tls)
                if self.can_enter_transform(TransformKind::Tls)
                    && (has_stream_start || context.get_resync_hints().format.is_none()) =>
            {
                self.state = DecoderState::TransformDetected(TransformKind::Tls, chunk.to_owned_chunk());
            }
            ProbeResult::OtherProtocol(protocol)
                if has_stream_start && !(protocol == Protocol::Unknown && may_be_frame) =>
            {
                context.handle_protocol_detected(protocol, packet_ref);
                self.ignore_stream();
            }
            _ => {
                if let ProbeResult::OtherProtocol(protocol) = probe_result
                    && protocol != Protocol::Unknown
                {
                    context.handle_protocol_suspected(protocol, packet_ref);
                }
                self.state = DecoderState::Resynchronizing(Resynchronizer::default());
                self.resynchronize(&chunk, context);
            }
        }
    }

    /// Emits the header of `protocol` with which `chunk` starts, and decodes the frames after it.
    fn handle_protocol_header(
        &mut self,
        chunk: &StreamChunk<'_>,
        protocol: Protocol,
        is_first_chunk: bool,
        context: &mut impl StreamContext,
    ) {
        let StreamChunk { offset, packet_ref, .. } = *chunk;
        let (header, remaining) = chunk.bytes.split_at(PROTOCOL_HEADER_LENGTH);
        context.handle_amqp_detected(packet_ref, "it starts with an AMQP protocol header");
        if protocol == Protocol::Amqp10 && !is_first_chunk {
            self.report_sync_lost(packet_ref, offset, SyncLossCause::SaslNotObserved, context);
        }
        context.handle_protocol_detected(protocol, packet_ref);
        let mut emitter = FrameEmitter { context, is_certain: true, is_desynchronized: self.is_desynchronized };
        emitter.emit_protocol_header(packet_ref, offset, protocol, header);
        let Some(format) = protocol.get_frame_format() else { return self.ignore_stream() };
        // A broker that refuses the client's version answers with another one, so only the first header counts.
        context.get_negotiated_mut().version.get_or_insert(protocol);
        self.decode_first_frames(&chunk.with_suffix(remaining), format, context);
    }

    /// Starts deframing at `chunk`, which probing has identified as the first frame boundary.
    fn decode_first_frames(&mut self, chunk: &StreamChunk<'_>, format: FrameFormat, context: &mut impl StreamContext) {
        context.get_negotiated_mut().format.get_or_insert(format);
        self.start_deframing(format);
        self.report_sync_restored(chunk.packet_ref, chunk.offset, context);
        self.decode_bytes(chunk, context);
    }

    fn start_deframing(&mut self, format: FrameFormat) {
        self.state = match format {
            FrameFormat::V091 => DecoderState::V091(v091::Deframer::default()),
            FrameFormat::V10 => DecoderState::V10(v10::Deframer::default()),
        };
    }

    /// Handles a new `chunk` during resynchronization. Midstream, TLS is detected only by a record that starts a chunk.
    #[inline(never)]
    fn resynchronize_or_detect_tls(&mut self, chunk: &StreamChunk<'_>, context: &mut impl StreamContext) {
        if tls::is_record_start(chunk.bytes)
            && self.can_enter_transform(TransformKind::Tls)
            && context.get_resync_hints().format.is_none()
        {
            self.state = DecoderState::TransformDetected(TransformKind::Tls, chunk.to_owned_chunk());
        } else {
            self.resynchronize(chunk, context);
        }
    }

    /// Continues the search for a frame boundary with `chunk`, and resumes decoding if it succeeds.
    #[inline(never)]
    fn resynchronize(&mut self, chunk: &StreamChunk<'_>, context: &mut impl StreamContext) {
        let DecoderState::Resynchronizing(resynchronizer) = &mut self.state else { return };
        let is_found = !chunk.bytes.is_empty()
            && resynchronizer.push_bytes(chunk, context.get_resync_hints()) == ResyncStatus::Found;
        // No frame is missing or delayed if a midstream direction starts with a chunk of complete frames.
        if !is_found || resynchronizer.skipped_length > 0 {
            self.report_sync_lost(chunk.packet_ref, chunk.offset, SyncLossCause::MidstreamStart, context);
        }
        if is_found {
            self.decode_candidate_chain(context);
        }
    }

    /// Ends the search, and decodes the buffered chunks from the start of the candidate chain.
    fn decode_candidate_chain(&mut self, context: &mut impl StreamContext) {
        let DecoderState::Resynchronizing(resynchronizer) = &mut self.state else { return };
        let resynchronizer = std::mem::take(resynchronizer);
        let format = resynchronizer.get_frame_format();
        self.start_deframing(format);
        // A single heartbeat is too little evidence to fix the format of the connection.
        if resynchronizer.has_candidate_chain() {
            context.get_negotiated_mut().format.get_or_insert(format);
        }
        let mut last_packet = PacketRef::default();
        for chunk in resynchronizer.iter_chain_chunks() {
            context.handle_amqp_detected(chunk.packet_ref, "resynchronization found AMQP frames in it");
            self.unverified_length = RESYNC_VERIFICATION_LENGTH;
            self.decode_bytes(&chunk, context);
            last_packet = chunk.packet_ref;
        }
        if matches!(self.state, DecoderState::V091(_) | DecoderState::V10(_)) {
            self.report_sync_restored(last_packet, resynchronizer.get_chain_offset(), context);
        }
    }

    /// Accepts the candidate chain without further evidence, provided that the stream is known to be AMQP.
    pub fn force_resync(&mut self, context: &mut impl StreamContext) {
        if let DecoderState::Resynchronizing(resynchronizer) = &self.state
            && resynchronizer.has_candidate_chain()
            && context.get_resync_hints().is_amqp
        {
            self.decode_candidate_chain(context);
        }
    }

    /// Skips `length` missing bytes at the stream offset `offset`. A `length` of zero means that it is unknown.
    #[inline(never)]
    pub fn handle_gap(
        &mut self,
        offset: u64,
        length: u32,
        packet_ref: PacketRef,
        cause: SyncLossCause,
        context: &mut impl StreamContext,
    ) {
        self.force_resync(context);
        let mut emitter = FrameEmitter { is_certain: false, is_desynchronized: self.is_desynchronized, context };
        let result = match &mut self.state {
            DecoderState::V091(deframer) => deframer.skip_gap(offset, length, packet_ref, &mut emitter),
            DecoderState::V10(deframer) => {
                deframer.skip_gap(length, packet_ref, self.deliveries.get_or_insert_default(), &mut emitter)
            }
            DecoderState::TransformDetected(..) | DecoderState::Ignored => Ok(()),
            // The gap can contain a PROXY header or a TLS handshake, so the protocol header may still follow.
            DecoderState::Probing(buffered) => {
                buffered.bytes.clear();
                return self.report_sync_lost(packet_ref, offset, cause, context);
            }
            DecoderState::Resynchronizing(_) => Err(BoundaryLost),
        };
        if result.is_err() {
            self.report_partial_frame(context);
            self.start_resync(packet_ref, offset, cause, context);
        }
    }

    /// Discards the current state, and starts the search for a frame boundary at the stream offset `offset`.
    fn start_resync(
        &mut self,
        packet_ref: PacketRef,
        offset: u64,
        cause: SyncLossCause,
        context: &mut impl StreamContext,
    ) {
        self.state = DecoderState::Resynchronizing(Resynchronizer::default());
        if let Some(deliveries) = &mut self.deliveries {
            deliveries.mark_all_incomplete();
        }
        self.report_sync_lost(packet_ref, offset, cause, context);
    }

    fn report_sync_lost(
        &mut self,
        packet_ref: PacketRef,
        offset: u64,
        cause: SyncLossCause,
        context: &mut impl StreamContext,
    ) {
        if !self.is_desynchronized {
            self.is_desynchronized = true;
            context.handle_sync_lost(packet_ref, offset, cause);
        }
    }

    fn report_sync_restored(&mut self, packet_ref: PacketRef, offset: u64, context: &mut impl StreamContext) {
        if self.is_desynchronized {
            self.is_desynchronized = false;
            context.handle_sync_restored(packet_ref, offset);
        }
    }
}
