//! Parses the body of a deframed AMQP 1.0 frame, and emits the frame and the message that it completes.

use super::composites::Performative;
use super::delivery_assembler::DeliveryAssembler;
use super::performative::{RawPerformative, locate_decode_error, split_performative};
use crate::base::Side;
use crate::wire::error::DecodeError;
use crate::wire::frame::FrameContent;
use crate::wire::frame_emitter::{FrameEmitter, FrameMetadata, StreamContext};

/// A frame whose boundaries are known, but whose body has not been parsed.
pub struct RawFrame<'a> {
    pub metadata: FrameMetadata,
    /// The frame body, or at least its performative if `is_payload_consumed` is set.
    pub body: &'a [u8],
    /// Whether the payload of a transfer has been passed to its delivery already, as it arrived.
    pub is_payload_consumed: bool,
}

/// Parses the body of `frame`, and emits it as a decoded or a malformed frame.
#[inline]
pub fn decode_frame(
    frame: &RawFrame<'_>,
    deliveries: &mut DeliveryAssembler,
    emitter: &mut FrameEmitter<impl StreamContext>,
) {
    const TRANSFER: u8 = Performative::TRANSFER.code;
    const DISPOSITION: u8 = Performative::DISPOSITION.code;

    if frame.body.is_empty() {
        return emitter.emit_frame(frame.metadata, None, FrameContent::Heartbeat, &[]);
    }
    // The arms are equivalent. A constant code makes the compiler specialize the path of each per-message performative.
    let result = split_performative(frame.body).and_then(|raw| match raw.code {
        TRANSFER => emit_performative(frame, RawPerformative { code: TRANSFER, ..raw }, deliveries, emitter),
        DISPOSITION => emit_performative(frame, RawPerformative { code: DISPOSITION, ..raw }, deliveries, emitter),
        _ => emit_uncommon_performative(frame, raw, deliveries, emitter),
    });
    if let Err(error) = result {
        deliveries.mark_all_incomplete();
        emitter.emit_malformed_frame(frame.metadata, &locate_decode_error(error, frame.body), &[]);
    }
}

/// Parses the fields of `raw`, the performative of `frame`, and emits the frame.
#[inline(always)]
fn emit_performative(
    frame: &RawFrame<'_>,
    raw: RawPerformative<'_>,
    deliveries: &mut DeliveryAssembler,
    emitter: &mut FrameEmitter<impl StreamContext>,
) -> Result<(), DecodeError> {
    let metadata = frame.metadata;
    let performative = Performative::from_list(raw.code, raw.list)?;
    match &performative {
        Performative::Transfer(transfer) if !frame.is_payload_consumed => {
            deliveries.start_transfer(
                metadata.channel,
                transfer,
                metadata.packet_ref,
                emitter.get_body_prefix_length(),
            );
            deliveries.current.push_payload(raw.payload);
        }
        Performative::Open(open) => emitter.set_peer_frame_max(open.max_frame_size),
        _ => {}
    }
    let encoded = &frame.body[..frame.body.len() - raw.payload.len()];
    emitter.emit_frame(metadata, infer_sender(&performative), FrameContent::Performative(&performative), encoded);
    deliveries.handle_frame_end(&frame.metadata, &performative, emitter);
    Ok(())
}

/// The single out-of-line copy of [`emit_performative`] for all performatives that do not occur per message.
#[inline(never)]
fn emit_uncommon_performative(
    frame: &RawFrame<'_>,
    raw: RawPerformative<'_>,
    deliveries: &mut DeliveryAssembler,
    emitter: &mut FrameEmitter<impl StreamContext>,
) -> Result<(), DecodeError> {
    emit_performative(frame, raw, deliveries, emitter)
}

/// Returns the role that sends `performative`, if only one does. After SASL the protocol is symmetric, but in practice
/// clients begin sessions, and brokers answer with `remote-channel` set.
#[inline(always)]
fn infer_sender(performative: &Performative) -> Option<Side> {
    match performative {
        Performative::SaslMechanisms(_) | Performative::SaslChallenge(_) | Performative::SaslOutcome(_) => {
            Some(Side::Broker)
        }
        Performative::SaslInit(_) | Performative::SaslResponse(_) => Some(Side::Client),
        Performative::Begin(begin) => Some(if begin.remote_channel.is_some() { Side::Broker } else { Side::Client }),
        _ => None,
    }
}
