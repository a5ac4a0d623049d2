//! The traits for a stream transform and for the consumer of its output.
//!
//! A transform removes one layer of encapsulation from a stream. To add one, implement [`StreamTransform`], implement
//! [`TransformConsumer`] for the decoder that detects it, and add a `TransformLayer` to the type of the decoder's
//! stack.

use super::chunk::{OwnedChunk, StreamChunk};
use super::event::{GapCause, StreamEvent, TransportEvent};
use crate::base::{PacketRef, Side, Timestamp};

/// Removes one layer of encapsulation, such as TLS, from a stream.
///
/// One value serves both directions, because they can share state such as a handshake. It receives bytes only for the
/// directions in which it was detected.
pub trait StreamTransform: Default {
    /// The state that all streams share, such as the TLS key log.
    type Context: Default;
    /// An event of the transform's own protocol, such as a TLS alert.
    type Event;

    /// Returns whether `bytes`, in which the transform was detected, are the first bytes of its protocol. Otherwise the
    /// source started midstream.
    fn is_stream_start(bytes: &[u8]) -> bool;

    /// Returns whether `context` allows the transform to produce data for any stream.
    fn can_decode(_context: &Self::Context) -> bool {
        true
    }

    /// Decodes the next `chunk` in `direction`.
    fn push_bytes(
        &mut self,
        context: &mut Self::Context,
        direction: Side,
        chunk: StreamChunk<'_>,
        emit: &mut impl EmitOutput<Self::Event>,
    );

    /// Skips `length` missing input bytes in `direction`. A `length` of zero means that their number is unknown.
    fn skip_gap(&mut self, direction: Side, length: u32);

    /// Emits `output` unchanged. A transform that delays data overrides this method to preserve the order.
    fn forward_output(
        &mut self,
        _context: &mut Self::Context,
        direction: Side,
        packet_ref: PacketRef,
        output: TransformOutput<'static, Self::Event>,
        emit: &mut impl EmitOutput<Self::Event>,
    ) {
        emit(direction, packet_ref, output);
    }

    /// Returns whether the transform delays its output until `Self::Context` changes or a timeout expires.
    fn is_waiting(&self) -> bool {
        false
    }

    /// Emits the delayed output that is ready at `now`.
    fn retry_output(
        &mut self,
        _context: &mut Self::Context,
        _now: Timestamp,
        _emit: &mut impl EmitOutput<Self::Event>,
    ) {
    }

    /// Emits all delayed output, because the stream has ended.
    fn flush_output(self, _context: &mut Self::Context, _emit: &mut impl EmitOutput<Self::Event>) {}
}

/// The output of a transform whose own events have type `E`. The stack assigns the stream offsets.
pub enum TransformOutput<'a, E> {
    /// The source delivered this many bytes, counted before any transform.
    BytesReceived(usize),
    /// The next decoded bytes.
    Data {
        bytes: &'a [u8],
        ends_write: bool,
    },
    /// `length` input bytes are missing or corrupt. The number of decoded bytes that they contained is unknown.
    Gap {
        length: u32,
        cause: GapCause,
    },
    /// The input is complete, but the transform cannot decode a part of it.
    Discontinuity,
    Transport(TransportEvent),
    Event(E),
}

/// A callback that receives a transform's output, with its direction and the packet that caused it.
pub trait EmitOutput<E>: FnMut(Side, PacketRef, TransformOutput<'_, E>) {}

impl<E, F: FnMut(Side, PacketRef, TransformOutput<'_, E>)> EmitOutput<E> for F {}

/// The producer of an event within a transform stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventOrigin {
    /// The event comes directly from the source. The length of a gap is exact.
    Source,
    /// The event is the output of a transform. Its bytes have been counted already, and the length of a gap is that of
    /// the missing input.
    Transform,
}

impl EventOrigin {
    /// Returns the `length` of a gap from this origin if it is exact, and otherwise zero, which means unknown.
    #[inline]
    pub fn get_exact_gap_length(self, length: u32) -> u32 {
        match self {
            Self::Source => length,
            Self::Transform => 0,
        }
    }
}

/// Receives the output of a transform stack.
pub trait StreamConsumer {
    fn handle_event(&mut self, direction: Side, packet_ref: PacketRef, event: StreamEvent<'_>, origin: EventOrigin);

    /// Counts `length` bytes that the source delivered to a transform.
    fn count_received_bytes(&mut self, direction: Side, packet_ref: PacketRef, length: usize);

    /// Handles the omission of an unknown number of bytes at `offset`, which a transform could not decode.
    fn handle_discontinuity(&mut self, direction: Side, packet_ref: PacketRef, offset: u64);

    /// Returns whether the protocol in `direction` is still unidentified.
    fn is_undecided(&self, direction: Side) -> bool;
}

/// A consumer that detects the transform `T` and handles its events.
pub trait TransformConsumer<T: StreamTransform>: StreamConsumer {
    /// Returns whether the consumer has just identified the bytes in `direction` as the input of `T`.
    fn is_transform_detected(&self, direction: Side) -> bool;

    /// Returns the bytes in which `T` was detected, so that the stack can replay them through it.
    fn take_detected_bytes(&mut self, direction: Side) -> OwnedChunk;

    /// Returns whether the stack should apply `T` to `direction`. If so, the consumer restarts protocol detection on
    /// the output of `T`. `can_decode` is the result of [`StreamTransform::can_decode`].
    fn accept_transform(&mut self, direction: Side, packet_ref: PacketRef, can_decode: bool) -> bool;

    fn handle_transform_event(&mut self, direction: Side, packet_ref: PacketRef, event: T::Event);
}
