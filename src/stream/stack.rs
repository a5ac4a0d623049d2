//! A stack of optional transforms between a source and a consumer.
//!
//! The stack's type lists the transforms from the outermost to the innermost, as in
//! `TransformLayer<Outer, TransformLayer<Inner>>`, so every call is dispatched statically. A layer passes a direction
//! through unchanged until the consumer detects the layer's transform in it.

use super::chunk::StreamChunk;
use super::event::StreamEvent;
use super::transform::{EmitOutput, EventOrigin, StreamConsumer, StreamTransform, TransformConsumer, TransformOutput};
use crate::base::{PacketRef, PerSide, Side, Timestamp};

/// The part of a stack's interface that does not depend on its consumer.
pub trait TransformStack: Default {
    /// The [`StreamTransform::Context`] of every layer.
    type Contexts: Default;

    /// Returns whether any transform in the stack delays its output.
    fn is_waiting(&self) -> bool;
}

/// The input side of a stack whose output goes to a consumer of type `C`.
pub trait StackInput<C>: TransformStack {
    /// Passes `event` through the transforms that apply to `direction`, and then to `consumer`.
    fn handle_event(
        &mut self,
        contexts: &mut Self::Contexts,
        consumer: &mut C,
        direction: Side,
        packet_ref: PacketRef,
        event: StreamEvent<'_>,
        origin: EventOrigin,
    );

    /// Handles a [`TransformOutput::Discontinuity`] of an outer layer at `offset`.
    fn handle_discontinuity(
        &mut self,
        contexts: &mut Self::Contexts,
        consumer: &mut C,
        direction: Side,
        packet_ref: PacketRef,
        offset: u64,
    );

    /// Emits the delayed output that is ready at `now`.
    fn retry_output(&mut self, _contexts: &mut Self::Contexts, _consumer: &mut C, _now: Timestamp) {}

    /// Emits all delayed output, because the stream has ended.
    fn flush_output(self, _contexts: &mut Self::Contexts, _consumer: &mut C) {}
}

/// The empty stack, which passes every event to the consumer.
#[derive(Default)]
pub struct NoTransform;

impl TransformStack for NoTransform {
    type Contexts = ();

    #[inline]
    fn is_waiting(&self) -> bool {
        false
    }
}

impl<C: StreamConsumer> StackInput<C> for NoTransform {
    #[inline(always)]
    fn handle_event(
        &mut self,
        (): &mut (),
        consumer: &mut C,
        direction: Side,
        packet_ref: PacketRef,
        event: StreamEvent<'_>,
        origin: EventOrigin,
    ) {
        consumer.handle_event(direction, packet_ref, event, origin);
    }

    fn handle_discontinuity(
        &mut self,
        (): &mut (),
        consumer: &mut C,
        direction: Side,
        packet_ref: PacketRef,
        offset: u64,
    ) {
        consumer.handle_discontinuity(direction, packet_ref, offset);
    }
}

/// A stack that consists of the transform `T`, followed by the stack `Inner`.
#[derive(Default)]
pub struct TransformLayer<T, Inner = NoTransform> {
    /// This is `None` until `T` is detected, so that other streams pay only for one pointer and one branch.
    active: Option<Box<ActiveTransform<T>>>,
    inner: Inner,
}

/// The contexts of a [`TransformLayer`].
#[derive(Default)]
pub struct LayerContexts<Context, InnerContexts> {
    pub transform: Context,
    pub inner: InnerContexts,
}

/// A transform that was detected in at least one direction.
#[derive(Default)]
struct ActiveTransform<T> {
    transform: T,
    /// The directions that pass through `transform`. They can differ: a broker answers unexpected TLS in plaintext.
    is_applied: PerSide<bool>,
    /// Whether the transform was detected midstream, so that the other direction need not start at a detectable point.
    is_midstream: bool,
    /// The stream offset of the next output byte in each direction.
    output_offsets: PerSide<u64>,
}

impl<T: StreamTransform, Inner: TransformStack> TransformStack for TransformLayer<T, Inner> {
    type Contexts = LayerContexts<T::Context, Inner::Contexts>;

    #[inline]
    fn is_waiting(&self) -> bool {
        self.active.as_ref().is_some_and(|active| active.transform.is_waiting()) || self.inner.is_waiting()
    }
}

impl<T: StreamTransform, Inner: StackInput<C>, C: TransformConsumer<T>> StackInput<C> for TransformLayer<T, Inner> {
    #[inline(always)]
    fn handle_event(
        &mut self,
        contexts: &mut Self::Contexts,
        consumer: &mut C,
        direction: Side,
        packet_ref: PacketRef,
        event: StreamEvent<'_>,
        origin: EventOrigin,
    ) {
        if self.active.is_some() && self.try_transform_event(contexts, consumer, direction, packet_ref, event, origin) {
            return;
        }
        self.inner.handle_event(&mut contexts.inner, consumer, direction, packet_ref, event, origin);
        if consumer.is_transform_detected(direction) {
            self.activate_transform(contexts, consumer, direction, packet_ref);
        }
    }

    fn handle_discontinuity(
        &mut self,
        contexts: &mut Self::Contexts,
        consumer: &mut C,
        direction: Side,
        packet_ref: PacketRef,
        offset: u64,
    ) {
        let Some(active) = self.active.as_deref_mut().filter(|active| active.is_applied[direction]) else {
            return self.inner.handle_discontinuity(&mut contexts.inner, consumer, direction, packet_ref, offset);
        };
        let emit =
            &mut Self::connect_output(&mut active.output_offsets, &mut self.inner, &mut contexts.inner, consumer);
        let output = TransformOutput::Discontinuity;
        active.transform.skip_gap(direction, 0);
        active.transform.forward_output(&mut contexts.transform, direction, packet_ref, output, emit);
    }

    fn retry_output(&mut self, contexts: &mut Self::Contexts, consumer: &mut C, now: Timestamp) {
        if let Some(ActiveTransform { transform, output_offsets, .. }) = self.active.as_deref_mut() {
            let emit = &mut Self::connect_output(output_offsets, &mut self.inner, &mut contexts.inner, consumer);
            transform.retry_output(&mut contexts.transform, now, emit);
        }
        self.inner.retry_output(&mut contexts.inner, consumer, now);
    }

    fn flush_output(mut self, contexts: &mut Self::Contexts, consumer: &mut C) {
        if let Some(active) = self.active {
            let ActiveTransform { transform, mut output_offsets, .. } = *active;
            let emit = &mut Self::connect_output(&mut output_offsets, &mut self.inner, &mut contexts.inner, consumer);
            transform.flush_output(&mut contexts.transform, emit);
        }
        self.inner.flush_output(&mut contexts.inner, consumer);
    }
}

impl<T: StreamTransform, Inner: TransformStack> TransformLayer<T, Inner> {
    /// Passes `event` to the active transform. Returns `false`, and does nothing, if the event bypasses the transform.
    #[inline(never)]
    fn try_transform_event<C: TransformConsumer<T>>(
        &mut self,
        contexts: &mut LayerContexts<T::Context, Inner::Contexts>,
        consumer: &mut C,
        direction: Side,
        packet_ref: PacketRef,
        event: StreamEvent<'_>,
        origin: EventOrigin,
    ) -> bool
    where
        Inner: StackInput<C>,
    {
        let Some(ActiveTransform { transform, is_applied, is_midstream, output_offsets }) = self.active.as_deref_mut()
        else {
            return false;
        };
        // If the start of this direction is missing, assume that it uses the same transform as its peer.
        let is_start_missing = match event {
            StreamEvent::Data { .. } => *is_midstream,
            StreamEvent::Gap { .. } => true,
            StreamEvent::Transport(_) => false,
        };
        if !is_applied[direction] && is_start_missing && consumer.is_undecided(direction) {
            is_applied[direction] = consumer.accept_transform(direction, packet_ref, true);
        }
        // Transport events of both directions pass through the transform, so that they cannot overtake delayed data.
        if !is_applied[direction] && !matches!(event, StreamEvent::Transport(_)) {
            return false;
        }

        let context = &mut contexts.transform;
        let emit = &mut Self::connect_output(output_offsets, &mut self.inner, &mut contexts.inner, consumer);
        match event {
            StreamEvent::Data { offset, bytes, ends_write } => {
                if origin == EventOrigin::Source {
                    let output = TransformOutput::BytesReceived(bytes.len());
                    transform.forward_output(context, direction, packet_ref, output, emit);
                }
                transform.push_bytes(context, direction, StreamChunk { offset, bytes, packet_ref, ends_write }, emit);
            }
            StreamEvent::Gap { length, cause, .. } => {
                transform.skip_gap(direction, origin.get_exact_gap_length(length));
                transform.forward_output(context, direction, packet_ref, TransformOutput::Gap { length, cause }, emit);
            }
            StreamEvent::Transport(event) => {
                transform.forward_output(context, direction, packet_ref, TransformOutput::Transport(event), emit);
            }
        }
        true
    }

    /// Applies the transform to `direction`, in which `consumer` has detected it, and replays the detected bytes.
    #[cold]
    fn activate_transform<C: TransformConsumer<T>>(
        &mut self,
        contexts: &mut LayerContexts<T::Context, Inner::Contexts>,
        consumer: &mut C,
        direction: Side,
        packet_ref: PacketRef,
    ) where
        Inner: StackInput<C>,
    {
        let detected = consumer.take_detected_bytes(direction);
        if !consumer.accept_transform(direction, packet_ref, T::can_decode(&contexts.transform)) {
            return;
        }
        let is_midstream = !T::is_stream_start(&detected.bytes);
        let ActiveTransform { transform, is_applied, output_offsets, .. } =
            &mut **self.active.get_or_insert_with(|| Box::new(ActiveTransform { is_midstream, ..Default::default() }));
        is_applied[direction] = true;
        let emit = &mut Self::connect_output(output_offsets, &mut self.inner, &mut contexts.inner, consumer);
        transform.push_bytes(&mut contexts.transform, direction, detected.as_chunk(packet_ref, true), emit);
    }

    /// Returns the callback that assigns stream offsets to the transform's output and passes it to `inner`.
    ///
    /// Byte counts and the transform's own events are not stream content, so they go directly to `consumer`.
    fn connect_output<C: TransformConsumer<T>>(
        offsets: &mut PerSide<u64>,
        inner: &mut Inner,
        contexts: &mut Inner::Contexts,
        consumer: &mut C,
    ) -> impl EmitOutput<T::Event>
    where
        Inner: StackInput<C>,
    {
        move |direction: Side, packet_ref: PacketRef, output: TransformOutput<'_, T::Event>| {
            let offset = offsets[direction];
            let event = match output {
                TransformOutput::BytesReceived(length) => {
                    return consumer.count_received_bytes(direction, packet_ref, length);
                }
                TransformOutput::Event(event) => return consumer.handle_transform_event(direction, packet_ref, event),
                TransformOutput::Discontinuity => {
                    return inner.handle_discontinuity(contexts, consumer, direction, packet_ref, offset);
                }
                TransformOutput::Data { bytes, ends_write } => {
                    offsets[direction] += bytes.len() as u64;
                    StreamEvent::Data { offset, bytes, ends_write }
                }
                TransformOutput::Gap { length, cause } => {
                    offsets[direction] += u64::from(length);
                    StreamEvent::Gap { offset, length, cause }
                }
                TransformOutput::Transport(event) => StreamEvent::Transport(event),
            };
            inner.handle_event(contexts, consumer, direction, packet_ref, event, EventOrigin::Transform);
        }
    }
}
