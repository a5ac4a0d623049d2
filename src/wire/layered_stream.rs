//! Connects a stream to its conversation through the stack of transforms.

use super::context::DecoderContext;
use super::conversation::Conversation;
use super::protocol::FrameLocation;
use super::sink::FrameSink;
use super::stream_decoder::TransformKind;
use crate::base::{PacketRef, Side, Timestamp};
use crate::stream::{
    DetectionState, EventOrigin, OwnedChunk, StackInput, StreamConsumer, StreamEvent, TransformConsumer,
    TransformLayer, TransformStack,
};
use crate::tls::{TlsEvent, TlsSession};

/// The transforms that a stream can pass through, in the order of [`TransformKind`].
type Transforms = TransformLayer<TlsSession>;
/// The state that the transforms of all streams share.
pub(super) type TransformContexts = <Transforms as TransformStack>::Contexts;

/// The decoder's state for one stream. `C` is the sink's connection handle.
pub struct LayeredStream<C> {
    transforms: Transforms,
    conversation: Conversation<C>,
}

impl<C: Copy> LayeredStream<C> {
    pub(super) fn new(conversation: Conversation<C>) -> Self {
        Self { transforms: Transforms::default(), conversation }
    }

    /// Returns the location of the frame in `direction` that has begun but is not complete. If its header is still
    /// incomplete, the range covers only the bytes received so far.
    pub fn get_partial_frame(&self, direction: Side) -> Option<FrameLocation> {
        self.conversation.get_decoder(direction).get_partial_frame()
    }

    #[inline]
    pub(super) fn get_detection_state(&self) -> DetectionState {
        self.conversation.get_detection_state()
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.transforms.is_waiting()
    }

    #[inline(always)]
    pub(super) fn handle_event<S: FrameSink<Connection = C>>(
        &mut self,
        context: DecoderContext<'_, S>,
        transform_contexts: &mut TransformContexts,
        direction: Side,
        packet_ref: PacketRef,
        event: StreamEvent<'_>,
    ) {
        let consumer = &mut ConversationInput { conversation: &mut self.conversation, context };
        self.transforms.handle_event(transform_contexts, consumer, direction, packet_ref, event, EventOrigin::Source);
    }

    /// Decodes the delayed output of the transforms that is ready at `now`.
    pub(super) fn retry_transforms<S: FrameSink<Connection = C>>(
        &mut self,
        context: DecoderContext<'_, S>,
        transform_contexts: &mut TransformContexts,
        now: Timestamp,
    ) {
        let consumer = &mut ConversationInput { conversation: &mut self.conversation, context };
        self.transforms.retry_output(transform_contexts, consumer, now);
    }

    /// Decodes all delayed output of the transforms, and closes the conversation.
    pub(super) fn close<S: FrameSink<Connection = C>>(
        mut self,
        context: DecoderContext<'_, S>,
        transform_contexts: &mut TransformContexts,
    ) {
        let mut consumer = ConversationInput { conversation: &mut self.conversation, context };
        self.transforms.flush_output(transform_contexts, &mut consumer);
        consumer.conversation.close_conversation(&mut consumer.context);
    }
}

/// Adapts a conversation to the consumer traits of the transform stack.
struct ConversationInput<'a, 'b, S: FrameSink> {
    conversation: &'a mut Conversation<S::Connection>,
    context: DecoderContext<'b, S>,
}

impl<S: FrameSink> StreamConsumer for ConversationInput<'_, '_, S> {
    #[inline(always)]
    fn handle_event(&mut self, direction: Side, packet_ref: PacketRef, event: StreamEvent<'_>, origin: EventOrigin) {
        self.conversation.handle_event(&mut self.context, direction, packet_ref, event, origin);
    }

    fn count_received_bytes(&mut self, direction: Side, packet_ref: PacketRef, length: usize) {
        self.conversation.count_received_bytes(&mut self.context, direction, packet_ref, length);
    }

    fn handle_discontinuity(&mut self, direction: Side, packet_ref: PacketRef, offset: u64) {
        self.conversation.handle_discontinuity(&mut self.context, direction, packet_ref, offset);
    }

    fn is_undecided(&self, direction: Side) -> bool {
        self.conversation.is_undecided(direction)
    }
}

impl<S: FrameSink> TransformConsumer<TlsSession> for ConversationInput<'_, '_, S> {
    #[inline]
    fn is_transform_detected(&self, direction: Side) -> bool {
        self.conversation.get_decoder(direction).is_transform_detected(TransformKind::Tls)
    }

    fn take_detected_bytes(&mut self, direction: Side) -> OwnedChunk {
        self.conversation.take_detected_bytes(direction)
    }

    fn accept_transform(&mut self, direction: Side, packet_ref: PacketRef, can_decode: bool) -> bool {
        self.conversation.accept_transform(&mut self.context, TransformKind::Tls, direction, packet_ref, can_decode)
    }

    fn handle_transform_event(&mut self, direction: Side, packet_ref: PacketRef, event: TlsEvent) {
        self.conversation.handle_tls_event(&mut self.context, direction, packet_ref, &event);
    }
}
