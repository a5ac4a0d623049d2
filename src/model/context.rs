//! The argument that every operation takes: the model, the listener, the current packet and the entity to act on.
//!
//! A context holds no protocol logic. Its type states which ids it has, so an operation on a channel cannot be called
//! without one.

use slotmap::Key;

use super::channel::{Channel, OpenChannelState};
use super::connection::Connection;
use super::event::{EventKind, EventListener, ModelEvent};
use super::frame_context::FrameContext;
use super::ids::{ChannelId, ConnectionId};
use super::state::Model;
use crate::base::{Limit, PacketRef};

/// The common form of [`CaptureContext`], [`ConnectionContext`] and [`ChannelContext`].
pub struct Context<'a, Listener, ConnectionKey, ChannelKey> {
    pub model: &'a mut Model,
    /// The packet that causes the operation. It is borrowed so that creating a context for each frame does not copy it.
    pub packet_ref: &'a PacketRef,
    pub connection_id: ConnectionKey,
    pub channel_id: ChannelKey,
    listener: &'a mut Listener,
}

/// The context of an operation that concerns no particular connection.
pub type CaptureContext<'a, Listener> = Context<'a, Listener, NoId, NoId>;
/// The context of an operation on a connection.
pub type ConnectionContext<'a, Listener> = Context<'a, Listener, ConnectionId, NoId>;
/// The context of an operation on a channel. Only [`ConnectionContext::enter_channel`] creates one.
pub type ChannelContext<'a, Listener> = Context<'a, Listener, ConnectionId, ChannelId>;

/// The type of an id that a context does not have. It becomes a null id in an event.
#[derive(Clone, Copy)]
pub struct NoId;

impl From<NoId> for ConnectionId {
    fn from(_: NoId) -> Self {
        Self::null()
    }
}

impl From<NoId> for ChannelId {
    fn from(_: NoId) -> Self {
        Self::null()
    }
}

impl<Listener, ConnectionKey, ChannelKey> Context<'_, Listener, ConnectionKey, ChannelKey>
where
    Listener: EventListener,
    ConnectionKey: Copy + Into<ConnectionId>,
    ChannelKey: Copy + Into<ChannelId>,
{
    /// Sends an event to the listener. All call sites share one copy of the listener's code.
    #[inline(never)]
    pub fn emit(&mut self, kind: EventKind<'_>) {
        self.emit_with(|_| kind);
    }

    /// Sends the event that `create_kind` returns, which may borrow from the model.
    ///
    /// The listener is inlined and reduced to the code for that kind, so per-message events also use this method.
    #[inline(always)]
    pub fn emit_with<'m>(&'m mut self, create_kind: impl FnOnce(&'m Model) -> EventKind<'m>) {
        let event = ModelEvent {
            packet_ref: *self.packet_ref,
            connection_id: self.connection_id.into(),
            channel_id: self.channel_id.into(),
            kind: create_kind(self.model),
        };
        self.listener.handle_event(self.model, &event);
    }

    /// Emits [`EventKind::LimitReached`], unless `limit` has been reported before.
    #[cold]
    pub fn report_limit(&mut self, limit: Limit) {
        if self.model.limits_reached.insert(limit) {
            self.emit(EventKind::LimitReached(limit));
        }
    }
}

impl<'a, Listener> CaptureContext<'a, Listener> {
    #[inline]
    pub fn new(model: &'a mut Model, listener: &'a mut Listener, packet_ref: &'a PacketRef) -> Self {
        Self { model, packet_ref, connection_id: NoId, channel_id: NoId, listener }
    }

    /// Narrows the context to `connection_id`, which must not have been evicted. A connection is evicted only after
    /// its release, and no batch entry refers to a released connection.
    #[inline]
    pub fn into_connection(self, connection_id: ConnectionId) -> ConnectionContext<'a, Listener> {
        let Self { model, packet_ref, listener, .. } = self;
        Context { model, packet_ref, connection_id, channel_id: NoId, listener }
    }
}

impl<Listener, ChannelKey> Context<'_, Listener, ConnectionId, ChannelKey> {
    #[inline]
    pub fn get_connection(&self) -> &Connection {
        &self.model.connections[self.connection_id]
    }

    #[inline]
    pub fn get_connection_mut(&mut self) -> &mut Connection {
        &mut self.model.connections[self.connection_id]
    }
}

impl<Listener> ConnectionContext<'_, Listener> {
    /// Returns the context of one of the connection's channels, or `None` if `channel_id` is null or evicted.
    #[inline(always)]
    pub fn enter_channel(&mut self, channel_id: ChannelId) -> Option<ChannelContext<'_, Listener>> {
        self.model.channels.get(channel_id)?;
        Some(Context {
            model: self.model,
            packet_ref: self.packet_ref,
            connection_id: self.connection_id,
            channel_id,
            listener: self.listener,
        })
    }
}

impl<Listener> ChannelContext<'_, Listener> {
    #[inline]
    pub fn get_channel(&self) -> &Channel {
        &self.model.channels[self.channel_id]
    }

    #[inline]
    pub fn get_channel_mut(&mut self) -> &mut Channel {
        &mut self.model.channels[self.channel_id]
    }

    /// Widens the context to the channel's connection.
    pub fn enter_connection(&mut self) -> ConnectionContext<'_, Listener> {
        CaptureContext::new(self.model, self.listener, self.packet_ref).into_connection(self.connection_id)
    }

    #[inline(always)]
    pub fn get_open_state(&mut self) -> &mut OpenChannelState {
        self.get_channel_mut().get_open_state()
    }

    /// Returns the context of a frame that refers to nothing but this channel.
    #[inline]
    pub fn to_frame_context(&self) -> FrameContext {
        FrameContext { channel: self.channel_id, ..FrameContext::default() }
    }
}
