//! Selects the frames and decoder events that are copied into a batch for observers.

use crate::wire::{DecoderEvent, FrameType};

bitflags::bitflags! {
    /// A set of frame types and decoder events.
    ///
    /// The model itself needs none of these copies. Each selected frame is copied and parsed a second time, and
    /// selecting `METHOD_FRAMES` or `HEADER_FRAMES` also disables the compact entry of an AMQP 0-9-1 message.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct EventMask: u8 {
        const PROTOCOL_HEADER_FRAMES = 1 << 0;
        /// AMQP 0-9-1 methods, and AMQP 1.0 performatives with the messages that they complete.
        const METHOD_FRAMES = 1 << 1;
        const HEADER_FRAMES = 1 << 2;
        const BODY_FRAMES = 1 << 3;
        const HEARTBEAT_FRAMES = 1 << 4;
        /// Selects [`DecoderEvent::BytesReceived`].
        const BYTE_COUNTS = 1 << 5;
        /// Selects [`DecoderEvent::Gap`].
        const GAPS = 1 << 6;
        /// Transport and TLS events, synchronization changes, framing errors and all other decoder events.
        const OTHER_EVENTS = 1 << 7;

        const ALL_FRAMES = Self::PROTOCOL_HEADER_FRAMES.bits()
            | Self::METHOD_FRAMES.bits()
            | Self::HEADER_FRAMES.bits()
            | Self::BODY_FRAMES.bits()
            | Self::HEARTBEAT_FRAMES.bits();
    }
}

impl EventMask {
    /// Returns whether `event` belongs to the set.
    #[inline(always)]
    pub(super) fn selects(self, event: &DecoderEvent<'_>) -> bool {
        self.intersects(match event {
            DecoderEvent::Frame(frame) => match frame.get_frame_type() {
                FrameType::ProtocolHeader => Self::PROTOCOL_HEADER_FRAMES,
                FrameType::Method => Self::METHOD_FRAMES,
                FrameType::Header => Self::HEADER_FRAMES,
                FrameType::Body => Self::BODY_FRAMES,
                FrameType::Heartbeat => Self::HEARTBEAT_FRAMES,
            },
            DecoderEvent::Message(_) => Self::METHOD_FRAMES,
            DecoderEvent::BytesReceived(_) => Self::BYTE_COUNTS,
            DecoderEvent::Gap { .. } => Self::GAPS,
            _ => Self::OTHER_EVENTS,
        })
    }
}
