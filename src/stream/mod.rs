//! The byte-stream interface between a source and the protocol decoder.
//!
//! A source, such as the TCP reassembler, opens a stream on a [`StreamHandler`], delivers [`StreamEvent`]s for each of
//! its two directions, and closes it. [`SourceCapabilities`] states which of those events the source can observe. The
//! handler may pass a direction through a stack of [`StreamTransform`]s, such as TLS, before it decodes the bytes.

mod chunk;
mod event;
mod handler;
mod stack;
mod transform;

pub use chunk::{OwnedChunk, StreamChunk, StreamRange};
pub use event::{CloseKind, GapCause, StreamEvent, TransportEvent};
pub use handler::{DetectionState, SourceCapabilities, StreamHandler, StreamInfo};
pub use stack::{LayerContexts, NoTransform, StackInput, TransformLayer, TransformStack};
pub use transform::{EmitOutput, EventOrigin, StreamConsumer, StreamTransform, TransformConsumer, TransformOutput};

#[cfg(test)]
mod tests;
