//! The interface for consumers of individual frames and events, such as `frames`, the timeline and the UI's history.

use std::any::Any;

use crate::base::{PacketRef, Side};
use crate::model::{ConnectionId, EventMask, FrameContext, Model, ModelEvent};
use crate::wire::{DecoderEvent, Frame, v10};

/// A frame that has been applied to the model.
#[derive(Clone, Copy)]
pub struct FrameEvent<'a> {
    pub connection: ConnectionId,
    pub frame: &'a Frame<'a>,
    /// The message that this frame completes, if it is an AMQP 1.0 transfer.
    pub message: Option<&'a v10::Message<'a>>,
    /// The channel, consumer, queue and message that the frame refers to.
    pub context: FrameContext,
}

/// Receives frames and events on the thread of the analysis stage, in capture order.
pub trait Observer: Any + Send {
    /// Returns the frames and decoder events that the observer needs. It is called once, when the observer is added.
    /// An observer also receives those that other observers select.
    fn get_event_mask(&self) -> EventMask {
        EventMask::empty()
    }

    /// Returns whether the observer reads the `MessageTrace` of every message. Otherwise few messages get one.
    fn needs_traces(&self) -> bool {
        false
    }

    /// Receives each selected frame.
    fn on_frame(&mut self, _model: &Model, _event: &FrameEvent<'_>) {}

    /// Receives each selected decoder event other than a frame: byte counts, gaps, and TCP and TLS events.
    fn on_decoder_event(
        &mut self,
        _model: &Model,
        _connection: ConnectionId,
        _sender: Side,
        _packet_ref: PacketRef,
        _event: &DecoderEvent<'_>,
    ) {
    }

    /// Receives every model event, regardless of the mask, after the rules have handled it.
    fn on_event(&mut self, _model: &Model, _event: &ModelEvent<'_>) {}
}
