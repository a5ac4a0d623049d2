//! Parses the payload of a deframed AMQP 0-9-1 frame, and emits it as a decoded or a malformed frame.
//!
//! Each frame type has its own function. Inlining one function for all types at each call site takes minutes to compile.

use super::method_payload::{iter_method_fields, parse_method_arguments, parse_method_id};
use super::methods::{Method, MethodId};
use super::properties::{ContentHeader, iter_properties};
use crate::base::{PacketRef, PerSide};
use crate::wire::body::Body;
use crate::wire::error::{DecodeError, MalformedFrame};
use crate::wire::frame::FrameContent;
use crate::wire::frame_emitter::{FrameEmitter, FrameMetadata, StreamContext};
use crate::wire::protocol::{FrameLocation, FrameType};

/// A frame whose boundaries are known, but whose payload has not been parsed.
pub struct RawFrame<'a> {
    pub packet_ref: PacketRef,
    pub channel: u16,
    pub location: FrameLocation,
    /// The prefix is the complete payload, unless this is a body frame.
    pub payload: Body<'a>,
}

impl RawFrame<'_> {
    /// Each use builds its own value. A shared one would be written to memory for every frame, for the few calls that
    /// are not inlined.
    #[inline]
    fn to_metadata(&self) -> FrameMetadata {
        let Self { packet_ref, channel, location, .. } = *self;
        FrameMetadata { packet_ref, channel, size: self.payload.size, location }
    }
}

#[inline(always)]
pub fn decode_method_frame(frame: &RawFrame, emitter: &mut FrameEmitter<impl StreamContext>) {
    let payload = frame.payload.prefix;
    // The arms are equivalent. A constant id makes the compiler specialize the path of each per-message method.
    let result = match parse_method_id(payload, emitter.context.get_negotiated_mut().version) {
        Ok(MethodId::BasicPublish) => decode_method(MethodId::BasicPublish, frame.to_metadata(), payload, emitter),
        Ok(MethodId::BasicDeliver) => decode_method(MethodId::BasicDeliver, frame.to_metadata(), payload, emitter),
        Ok(MethodId::BasicAck) => decode_method(MethodId::BasicAck, frame.to_metadata(), payload, emitter),
        Ok(id) => decode_uncommon_method(id, frame.to_metadata(), payload, emitter),
        Err(error) => Err(error),
    };
    if let Err(error) = result {
        emit_decode_error(error, FrameType::Method, frame.to_metadata(), payload, emitter);
    }
}

#[inline(always)]
pub fn decode_header_frame(frame: &RawFrame, emitter: &mut FrameEmitter<impl StreamContext>) {
    let payload = frame.payload.prefix;
    match &ContentHeader::parse(payload) {
        Ok(header) => emitter.emit_frame(frame.to_metadata(), None, FrameContent::Header(header), payload),
        Err(error) => emit_decode_error(*error, FrameType::Header, frame.to_metadata(), payload, emitter),
    }
}

#[inline(always)]
pub fn decode_body_frame(frame: &RawFrame, emitter: &mut FrameEmitter<impl StreamContext>) {
    emitter.emit_frame(frame.to_metadata(), None, FrameContent::Body(&frame.payload), frame.payload.prefix);
}

/// A heartbeat must be on channel 0 and empty.
pub fn decode_heartbeat_frame(frame: &RawFrame, emitter: &mut FrameEmitter<impl StreamContext>) {
    let payload = frame.payload.prefix;
    let error = match (frame.channel, frame.payload.size) {
        (0, 0) => return emitter.emit_frame(frame.to_metadata(), None, FrameContent::Heartbeat, payload),
        (0, _) => DecodeError::TrailingBytes,
        _ => DecodeError::NotOnChannelZero,
    };
    emit_decode_error(error, FrameType::Heartbeat, frame.to_metadata(), payload, emitter);
}

#[inline(always)]
fn decode_method(
    id: MethodId,
    metadata: FrameMetadata,
    payload: &[u8],
    emitter: &mut FrameEmitter<impl StreamContext>,
) -> Result<(), DecodeError> {
    let method = parse_method_arguments(id, payload, emitter.context.get_negotiated_mut().version)?;
    if let Method::ConnectionTuneOk { frame_max, .. } = method {
        emitter.context.get_negotiated_mut().frame_max = PerSide::new(frame_max, frame_max);
    }
    emitter.emit_frame(metadata, id.get_spec().sender, FrameContent::Method(&method), payload);
    Ok(())
}

/// The single out-of-line copy of [`decode_method`] for all methods that do not occur per message.
#[inline(never)]
fn decode_uncommon_method(
    id: MethodId,
    metadata: FrameMetadata,
    payload: &[u8],
    emitter: &mut FrameEmitter<impl StreamContext>,
) -> Result<(), DecodeError> {
    decode_method(id, metadata, payload, emitter)
}

/// Emits a malformed frame, with the method and the field of `payload` in which `error` occurred.
#[cold]
fn emit_decode_error(
    error: DecodeError,
    frame_type: FrameType,
    metadata: FrameMetadata,
    payload: &[u8],
    emitter: &mut FrameEmitter<impl StreamContext>,
) {
    let version = emitter.context.get_negotiated_mut().version;
    let method_id = parse_method_id(payload, version).ok().filter(|_| frame_type == FrameType::Method);
    let field = match method_id {
        Some(id) => iter_method_fields(id, payload).find_invalid_field(),
        None if frame_type == FrameType::Header && !matches!(error, DecodeError::UnknownClass(_)) => {
            iter_properties(payload).find_invalid_field()
        }
        None => None,
    };
    let malformed = MalformedFrame { frame_type, method: method_id.map(MethodId::get_name), field, error };
    emitter.emit_malformed_frame(metadata, &malformed, payload);
}
