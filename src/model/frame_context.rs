//! The model entities that a frame refers to. Filters and frame listings use them to describe the frame.

use slotmap::Key;

use super::ids::{ChannelId, ConsumerId, QueueId, TraceId};
use super::message::Message;
use super::state::Model;
use crate::base::Side;

/// The result of applying one frame to the model. An id is null if it does not apply to the frame or is unknown.
///
/// The ids are valid until the next frame is applied.
#[derive(Clone, Copy, Debug, Default)]
pub struct FrameContext {
    pub channel: ChannelId,
    pub consumer: ConsumerId,
    /// The queue that the frame refers to other than through `consumer`. [`Self::get_queue`] covers both cases.
    pub(super) queue: Option<QueueId>,
    /// The trace of the message that the frame completes, settles or confirms.
    pub trace: TraceId,
    /// The delivery tag or confirm number.
    pub tag: Option<u64>,
    /// The side that is sending a message, if the frame carries a part of that message.
    pub content_sender: Option<Side>,
}

impl FrameContext {
    /// Returns the queue that the frame names, or else the queue of its consumer.
    pub fn get_queue(&self, model: &Model) -> Option<QueueId> {
        self.queue.or_else(|| model.consumers.get(self.consumer)?.queue)
    }

    /// Returns the message that the frame carries, settles or confirms. A message in transfer may be incomplete.
    pub fn get_message<'m>(&self, model: &'m Model) -> Option<&'m Message> {
        match self.content_sender {
            Some(sender) => model.channels.get(self.channel)?.get_message(sender),
            None => model.traces.get(self.trace).map(|trace| &trace.message),
        }
    }

    /// Takes each field that is null or `None` from `fallback`.
    pub(super) fn with_fallback(self, fallback: Self) -> Self {
        fn select_key<Id: Key>(id: Id, fallback: Id) -> Id {
            if id.is_null() { fallback } else { id }
        }
        Self {
            channel: select_key(self.channel, fallback.channel),
            consumer: select_key(self.consumer, fallback.consumer),
            queue: self.queue.or(fallback.queue),
            trace: if self.trace.is_null() { fallback.trace } else { self.trace },
            tag: self.tag.or(fallback.tag),
            content_sender: self.content_sender.or(fallback.content_sender),
        }
    }
}
