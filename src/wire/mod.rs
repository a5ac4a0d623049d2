//! Decodes byte streams into AMQP frames that borrow from the stream.
//!
//! [`Decoder`] receives the streams of a source. For each direction it detects the protocol, applies transforms such as
//! TLS, splits the bytes into frames, and resynchronizes after a gap. It passes the results to a [`FrameSink`].

mod arena;
mod body;
mod context;
mod conversation;
mod conversation_state;
mod credential;
mod decoder;
mod encapsulation;
mod error;
mod frame;
mod frame_check;
mod frame_emitter;
mod layered_stream;
mod numbers;
mod pre_detection;
mod probe;
mod protocol;
pub mod redact;
mod resync;
mod sink;
mod skipped_flow;
mod stored_frame;
mod stream_decoder;
pub mod v091;
pub mod v10;
mod value;

pub use arena::{Arena, ByteRange, StoredBody, StoredEventId, StoredShortStrings};
pub use body::Body;
pub use credential::Credential;
pub use decoder::{Decoder, DecoderOptions};
pub use encapsulation::Encapsulation;
pub use error::{DecodeError, FramingError, HeaderFields, MalformedFrame};
pub use frame::{Frame, FrameContent, FrameKind, FrameSummary};
pub use layered_stream::LayeredStream;
pub use probe::{ProbeResult, probe_protocol};
pub use protocol::{FrameFormat, FrameLocation, FrameType, Protocol};
pub use sink::{ConnectionInfo, DecoderEvent, FrameSink};
pub use skipped_flow::{FlowContent, SkippedFlow};
pub use stored_frame::{StoredContent, StoredFrame};
pub use value::{Field, Items, Value, redact_reply_text};

#[cfg(test)]
mod tests;
