//! The input and the result of the plausibility checks that resynchronization applies to candidate frames.

use super::protocol::{FrameFormat, Protocol};

/// Whether a valid frame starts at the beginning of some bytes.
///
/// A frame is distinctive if its payload has a structure that random bytes are unlikely to have. Methods, content
/// headers and performatives are distinctive; bodies and heartbeats are not.
pub enum FrameCheck {
    /// The bytes start with a valid frame of `length` bytes.
    Complete { length: usize, is_distinctive: bool },
    /// The bytes are a valid prefix of a frame.
    Partial { is_distinctive: bool },
    /// No frame starts with these bytes.
    Invalid,
}

impl FrameCheck {
    /// A candidate that declares more bytes is invalid. The value is far above the frame sizes in use, and a
    /// synchronized decoder still accepts larger frames.
    pub const MAX_FRAME_SIZE: u32 = 4 << 20;
    /// A longer payload is not parsed, which bounds the cost of each false candidate.
    pub const MAX_PARSED_SIZE: usize = 4096;
}

/// The known properties of a stream that has to be resynchronized.
#[derive(Clone, Copy)]
pub struct ResyncHints {
    pub format: Option<FrameFormat>,
    pub version: Option<Protocol>,
    /// Whether the stream has carried frames or uses an AMQP port. Otherwise it can be another protocol that contains
    /// AMQP frames, such as the transfer of a capture file.
    pub is_amqp: bool,
}
