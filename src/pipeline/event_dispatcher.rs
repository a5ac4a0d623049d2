//! Forwards the model's output to the rules and the observers.

use super::observer::{FrameEvent, Observer};
use crate::base::{PacketRef, Side};
use crate::model::{ConnectionId, EventListener, FrameContext, Model, ModelEvent};
use crate::rules::RuleEngine;
use crate::wire::{DecoderEvent, Frame, v10};

/// The model's [`EventListener`]. The rules receive only model events, and receive each before the observers do.
pub struct EventDispatcher {
    pub rules: RuleEngine,
    pub observers: Vec<Box<dyn Observer>>,
}

impl EventListener for EventDispatcher {
    #[inline(always)]
    fn handle_event(&mut self, model: &Model, event: &ModelEvent<'_>) {
        self.rules.handle_event(model, event);
        for observer in &mut self.observers {
            // Passing a copy keeps the address of `event` from escaping, so it stays in registers if there is no
            // observer.
            observer.on_event(model, &ModelEvent { ..*event });
        }
    }

    fn handle_frame(
        &mut self,
        model: &Model,
        connection: ConnectionId,
        frame: &Frame<'_>,
        message: Option<&v10::Message<'_>>,
        context: FrameContext,
    ) {
        let event = FrameEvent { connection, frame, message, context };
        for observer in &mut self.observers {
            observer.on_frame(model, &event);
        }
    }

    fn handle_decoder_event(
        &mut self,
        model: &Model,
        connection: ConnectionId,
        sender: Side,
        packet_ref: PacketRef,
        event: &DecoderEvent<'_>,
    ) {
        for observer in &mut self.observers {
            observer.on_decoder_event(model, connection, sender, packet_ref, event);
        }
    }
}
