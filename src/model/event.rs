//! The events that the model emits to rules and observers. An event has the same meaning in both protocol versions.

use super::channel::{Link, TagState, UnconfirmedPublish};
use super::close::CloseFrame;
use super::frame_context::FrameContext;
use super::frame_ref::FrameRef;
use super::ids::{ChannelId, ConnectionId, ConsumerId, ExchangeId, PublisherId, QueueId, TraceId};
use super::message::Message;
use super::settlement::{Delivery, Settlement};
use super::state::Model;
use super::topology::{Arguments, Destination};
use super::trace::{DeliveryMatch, DuplicatedPublish, MessageTrace, Publication, ReturnKind};
use crate::base::{Limit, Name, PacketRef, Side};
use crate::capture::{DissectionError, SourceEvent};
use crate::stream::GapCause;
use crate::wire::{
    ConnectionInfo, DecoderEvent, Frame, FrameSummary, FramingError, Items, MalformedFrame, SkippedFlow, v10,
};

/// Receives the output of the model.
pub trait EventListener {
    /// Handles `event`. `model` already includes its effect, unless the [`EventKind`] states otherwise.
    fn handle_event(&mut self, model: &Model, event: &ModelEvent<'_>);

    /// Handles a `frame` that the event mask selects. For an AMQP 1.0 transfer, `message` is the message that it
    /// completes.
    fn handle_frame(
        &mut self,
        model: &Model,
        connection_id: ConnectionId,
        frame: &Frame<'_>,
        message: Option<&v10::Message<'_>>,
        context: FrameContext,
    );

    /// Handles a decoder `event` other than a frame that the event mask selects.
    fn handle_decoder_event(
        &mut self,
        model: &Model,
        connection_id: ConnectionId,
        sender: Side,
        packet_ref: PacketRef,
        event: &DecoderEvent<'_>,
    );
}

/// A change of the model, with the packet, the connection and the channel to which it belongs.
pub struct ModelEvent<'a> {
    pub packet_ref: PacketRef,
    /// This is null if the event has no connection.
    pub connection_id: ConnectionId,
    /// This is null if the event has no channel.
    pub channel_id: ChannelId,
    pub kind: EventKind<'a>,
}

/// The type and the data of a [`ModelEvent`].
#[derive(Clone, Copy)]
pub enum EventKind<'a> {
    /// A SYN to an AMQP port was answered with a reset. No connection exists for this event.
    ConnectionRefused(&'a ConnectionInfo),
    /// The connection was added to the model.
    Connected,
    /// The first bytes from this side identified its protocol.
    ProtocolDetected(Side),
    /// The TLS parameters, the fatal alert or the decryption state of the connection changed.
    TlsChanged,
    /// The first captured frame of the connection is not the start of a handshake.
    MidstreamStart,
    /// The client has attached an AMQP 1.0 link to a transaction coordinator.
    CoordinatorAttached,
    /// The AMQP handshake completed.
    ConnectionOpened,
    /// The broker sent `connection.blocked` because of a resource alarm.
    Blocked,
    /// The broker sent `connection.unblocked`. `Connection::blocked` is still set.
    Unblocked,
    /// Either side sent a close frame, or the broker refused the SASL login.
    ConnectionClosing(&'a CloseFrame),
    /// The close handshake or a TCP close, whichever came first, ended the connection. Its channels have just ended.
    ConnectionEnded,
    /// This is the last event of the connection, whether or not its end was captured.
    ConnectionFinalized,

    /// At the current packet, `side` has sent no data for longer than its heartbeat timeout allows. The model does not
    /// include that packet yet. `has_ended` is set if the packet ends the silence.
    Silent {
        side: Side,
        has_ended: bool,
    },
    /// The receive window of `side` has been closed from the packet `since` on. `has_ended` is set if it opens now.
    ZeroWindow {
        side: Side,
        since: PacketRef,
        has_ended: bool,
    },
    /// The capture lacks `length` bytes from `sender`.
    Gap {
        sender: Side,
        length: u32,
        cause: GapCause,
    },
    /// Only this side's packets are in the capture.
    Unidirectional(Side),
    /// A frame from `sender` is invalid. `is_certain` is `false` if the frame boundary was found by resynchronization.
    FramingError {
        sender: Side,
        error: FramingError,
        is_certain: bool,
    },
    /// The protocol does not allow `frame` in the current state.
    ProtocolViolation {
        frame: FrameSummary,
        violation: ProtocolViolation,
    },
    /// The content header `frame` with the application `headers` exceeds `frame_max`. This follows its
    /// [`EventKind::FramingError`].
    OversizedHeader {
        frame: FrameSummary,
        headers: Items<'a>,
    },

    ChannelOpened,
    /// Either side sent `channel.close`, or `end` in AMQP 1.0.
    ChannelClosing(&'a CloseFrame),
    /// The channel ended. It still lists its unacked deliveries and unconfirmed publishes.
    ChannelEnded,
    /// A declaration of a queue or an exchange took effect.
    Declared(Destination),
    /// A binding from the exchange `source` to `destination` took effect.
    Bound {
        source: ExchangeId,
        binding_key: &'a Name,
        destination: Destination,
        arguments: &'a Arguments,
    },
    /// The broker reported the number of ready messages in a queue.
    QueueDepth(QueueId, u32),
    /// The client sent `basic.qos`.
    PrefetchSet,
    Subscribed(ConsumerId),
    /// The broker's state has described this consumer, whose subscription is not in the capture but a delivery is.
    ConsumerDescribed(ConsumerId),
    /// This side cancelled the consumer.
    Cancelled(ConsumerId, Side),
    /// The broker answered a `basic.get` with `basic.get-empty`.
    GetEmpty(ConsumerId),
    /// An AMQP 1.0 link was detached with an error.
    LinkFailed(&'a Link, &'a CloseFrame),

    /// The last frame of a publish arrived.
    Published {
        message: &'a Message,
        first_frame: PacketRef,
        confirm_number: Option<u64>,
        publisher: PublisherId,
        trace_id: TraceId,
        duplicate_of: Option<&'a DuplicatedPublish>,
        /// Whether the message is the reply to an RPC request in the capture.
        is_reply: bool,
    },
    /// The broker ignores the publish that has just been emitted, because a close precedes it.
    PublishDiscarded {
        first_frame: PacketRef,
    },
    /// The broker confirmed `publish`. A confirm with `multiple` yields one event per publish.
    Confirmed {
        confirm_number: u64,
        publish: &'a UnconfirmedPublish,
    },
    /// The broker refused a publish. There is one event per publish, or one without `publish` if none is known.
    Nacked {
        response: &'a FrameRef,
        publish: Option<&'a UnconfirmedPublish>,
    },
    /// The broker returned a message. `publication` is `None` if its publish is not in the capture.
    Returned {
        response: &'a FrameRef,
        exchange: &'a Name,
        routing_key: &'a Name,
        publication: Option<&'a Publication>,
        kind: ReturnKind,
    },
    /// The last frame of a delivery arrived.
    Delivered {
        message: &'a Message,
        delivery: &'a Delivery,
        needs_ack: bool,
        delivery_match: &'a DeliveryMatch,
    },
    /// The client settled `delivery`. In a transaction, this is emitted at the commit.
    Settled {
        delivery: &'a Delivery,
        settlement: &'a Settlement,
    },
    /// The broker requeued an unsettled delivery, because its channel or link ended or because of `basic.recover`.
    Abandoned(&'a Delivery),
    /// The client sent `basic.recover`. The channel still lists its unacked deliveries.
    Recovering,
    /// The client settled a tag that is not outstanding according to the capture. `tag_state` gives the reason.
    UnmatchedSettlement {
        settlement: &'a Settlement,
        tag_state: &'a TagState,
    },
    /// The trace has ended. Traces that remain at the end of the capture get no such event.
    TraceEnded(&'a MessageTrace),

    /// The packet source reported a condition of its own, such as dropped packets.
    Source(&'a SourceEvent),
    /// A packet could not be dissected, so it is unknown whether it carries AMQP.
    PacketSkipped(DissectionError),
    /// A TCP flow is not decoded as a connection.
    FlowSkipped(&'a SkippedFlow),
    LimitReached(Limit),
    /// At least one second of capture time has passed since the previous tick.
    Tick,
    /// The capture has ended, and every connection has been finalized.
    CaptureFinished,
}

/// The reason why a well-delimited frame is invalid.
#[derive(Clone, Copy, Debug)]
pub enum ProtocolViolation {
    /// The payload, which has `size` bytes, does not parse.
    Malformed { malformed: MalformedFrame, size: u32 },
    /// The message that `method` began in `first_frame` is incomplete, and needs a frame of the type `expected`.
    InterruptedContent { first_frame: PacketRef, method: &'static str, expected: &'static str },
    /// No content-carrying method precedes this header or body frame.
    UnexpectedContent,
    /// The body frames exceed the `declared` size in the content header.
    ExcessBody { first_frame: PacketRef, declared: u64 },
    /// The frame's channel is not open. The id is that of the last channel with its number, or null.
    ChannelNotOpen(ChannelId),
    /// The frame opens a channel number that this open channel has.
    ChannelAlreadyOpen(ChannelId),
}
