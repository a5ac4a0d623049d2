//! A description of a frame that outlives its bytes, so that a finding can cite the frame later.

use super::method::AmqpMethod;
use crate::base::PacketRef;

/// A channel's message counts up to and including one frame.
///
/// The broker discards everything after a frame that it refuses. The difference of two snapshots counts that loss.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChannelCounters {
    pub published: u64,
    pub settled: u64,
}

/// A method frame or performative that a finding may cite as evidence.
#[derive(Clone, Debug)]
pub struct FrameRef {
    pub packet_ref: PacketRef,
    pub method: AmqpMethod,
    /// A summary of the frame's fields. It is for display only.
    pub detail: String,
    /// The delivery tag or confirm number, if the frame is a settlement.
    pub tag: Option<u64>,
    /// The counts of the frame's channel. They are zero for a frame that belongs to no channel.
    pub counters: ChannelCounters,
    /// Whether the frame is a passive declare, for which "not found" is an expected response.
    pub is_passive: bool,
}

impl FrameRef {
    pub(crate) fn new(packet_ref: PacketRef, method: impl Into<AmqpMethod>, detail: String) -> Self {
        Self {
            packet_ref,
            method: method.into(),
            detail,
            tag: None,
            counters: ChannelCounters::default(),
            is_passive: false,
        }
    }
}
