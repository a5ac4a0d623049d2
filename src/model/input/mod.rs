//! The input of the model: a batch of entries that owns its data, so that it can cross from the decoder's thread.
//!
//! [`BatchWriter`] receives the decoder's borrowed frames. For the frames that occur once per message, a normalizer per
//! protocol version extracts just the values that the model needs, which moves that work off the model's thread. Every
//! other frame is stored as a `ControlFrame` and parsed again when it is applied.

mod batch;
mod batch_writer;
mod entry;
mod event_mask;
mod frame_signature;
mod transferred_message;
mod v091;
mod v10;

pub use batch::InputBatch;
pub use batch_writer::BatchWriter;
pub(super) use entry::{
    ConnectionEvent, ControlFrame, ControlPayload, DispositionOutcome, Entry, Origin, PropertiesId, StreamEntry,
};
pub use entry::{ConnectionSlot, ControlEvent};
pub use event_mask::EventMask;
pub(super) use frame_signature::{FrameSignature, SignatureKind};
pub(super) use transferred_message::TransferredMessage;
