//! Assembles a message from its method, header and body frames, for one direction of a channel.

use crate::base::PacketRef;
use crate::model::fingerprint::BodyFingerprinter;
use crate::model::frame_ref::FrameRef;
use crate::model::ids::{ChannelId, ChannelRef, VhostKey};
use crate::model::message::Message;
use crate::model::method::{AmqpMethod, PerformativeId};
use crate::model::settlement::Delivery;
use crate::model::trace::{ChannelCache, MethodKind, Observation};
use crate::wire::v091::MethodId;

/// The frame that the assembler expects next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ContentStage {
    /// No message is in progress, so a method must follow.
    #[default]
    Idle,
    /// Frames are missing from the capture, so any frame may follow.
    Unknown,
    AwaitingHeader,
    AwaitingBody,
}

/// The role of the message in progress, which determines the operation that completes it.
#[derive(Default)]
pub enum ContentTarget {
    /// There is no message to complete.
    #[default]
    Ignored,
    Publish {
        confirm_number: Option<u64>,
    },
    Delivery {
        delivery: Delivery,
        needs_ack: bool,
    },
    /// The message is the content of this `basic.return`.
    Return(Box<FrameRef>),
}

/// The methods and performatives that carry a message.
#[derive(Clone, Copy, Default)]
pub enum ContentMethod {
    #[default]
    Publish,
    Deliver,
    GetOk,
    Return,
    Transfer,
}

impl ContentMethod {
    pub fn to_amqp_method(self) -> AmqpMethod {
        match self {
            Self::Publish => MethodId::BasicPublish.into(),
            Self::Deliver => MethodId::BasicDeliver.into(),
            Self::GetOk => MethodId::BasicGetOk.into(),
            Self::Return => MethodId::BasicReturn.into(),
            Self::Transfer => PerformativeId::Transfer.into(),
        }
    }

    #[inline]
    fn to_method_kind(self) -> MethodKind {
        match self {
            Self::Transfer => MethodKind::V10,
            Self::GetOk => MethodKind::Get,
            Self::Publish | Self::Deliver | Self::Return => MethodKind::Basic,
        }
    }
}

/// The latest message in one direction of a channel. Its buffers are reused, so a message allocates nothing.
#[derive(Default)]
pub struct ContentAssembler {
    pub stage: ContentStage,
    pub target: ContentTarget,
    /// The packet of the frame that started the message.
    pub first_frame: PacketRef,
    pub method: ContentMethod,
    /// The message remains readable after its completion, until the next one starts.
    pub message: Message,
    pub body: BodyFingerprinter,
    pub trace_cache: ChannelCache,
}

impl ContentAssembler {
    /// Starts a message. `route` is its exchange and its routing key.
    #[inline(always)]
    pub fn start_message(
        &mut self,
        first_frame: PacketRef,
        method: ContentMethod,
        target: ContentTarget,
        route: [&[u8]; 2],
    ) {
        self.stage = ContentStage::AwaitingHeader;
        self.target = target;
        self.first_frame = first_frame;
        self.method = method;
        self.message.reset(route);
        self.body.reset();
    }

    /// Ends the message in progress and returns its target.
    #[inline]
    pub fn finish_message(&mut self) -> ContentTarget {
        self.stage = ContentStage::Idle;
        std::mem::take(&mut self.target)
    }

    /// Describes the completed message for correlation, and returns the cache that correlation needs. `number` is the
    /// delivery tag or the confirm number.
    #[inline]
    pub fn observe(
        &mut self,
        vhost_key: VhostKey,
        channel_ref: ChannelRef,
        channel_id: ChannelId,
        packet_ref: PacketRef,
        number: u64,
    ) -> (Observation<'_>, &mut ChannelCache) {
        let method_kind = self.method.to_method_kind();
        let message = &self.message;
        (
            Observation { message, vhost_key, channel_ref, channel_id, packet_ref, method_kind, number },
            &mut self.trace_cache,
        )
    }

    /// Discards the message in progress. Content frames are then ignored until the next method.
    pub fn mark_desynchronized(&mut self) {
        self.stage = ContentStage::Unknown;
        self.target = ContentTarget::Ignored;
    }
}
