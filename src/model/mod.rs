//! Derives the state of connections, channels, topology and messages from decoded frames, and emits events.
//!
//! Each layer imports only those listed before it:
//!
//! 1. `connection`, `channel`, `topology` and [`trace`] define the state. Each type owns the transitions that affect
//!    only itself. [`Model`] holds the tables of these types.
//! 2. `operations` has the protocol-independent functions that change several tables and emit a [`ModelEvent`].
//! 3. [`input`] defines the batch that the decoder thread writes. It is the only input of the model.
//! 4. `v091` and `v10` translate the frames of one protocol version into operations, and return a [`FrameContext`].
//! 5. [`Model::apply_batch`] dispatches the entries of a batch.

mod address;
mod apply;
mod brokers;
mod channel;
mod client;
mod clock;
mod close;
mod close_cause;
mod connection;
mod context;
mod digest;
mod event;
mod external;
mod facts;
mod fingerprint;
mod frame_context;
mod frame_ref;
mod ids;
pub mod input;
mod message;
mod message_metadata;
mod method;
mod normalize;
mod operations;
mod options;
mod settlement;
mod state;
mod state_join;
mod stats;
mod topology;
pub mod trace;
mod v091;
mod v10;
mod window;
mod window_state;

pub use brokers::{BrokerTable, ConfiguredBroker};
pub use channel::{
    Channel, ChannelMode, ClosedTag, ConfirmTracker, Consumer, DeliveryTracker, Link, TagState, UnconfirmedPublish,
};
pub use client::{AggregatedConnections, Client, ClientIdentity, ClientKey, ClientTable};
pub use close::CloseFrame;
pub use close_cause::CloseCause;
pub use connection::{
    BrokerProfile, ChannelTable, Connection, ConnectionParameters, DirectionStats, Handshake, HandshakePhase,
    HeartbeatSource, NagleStall, ServerInfo, TcpClose, TlsInfo,
};
pub use digest::compute_digest;
pub use event::{EventKind, EventListener, ModelEvent, ProtocolViolation};
pub use external::{ClientNames, ExternalInput, LocalProcess, ProcessTable};
pub use facts::{Fact, FactSource, FactSources};
pub use frame_context::FrameContext;
pub use frame_ref::{ChannelCounters, FrameRef};
pub use ids::{
    ChannelId, ChannelRef, ClientId, ConnectionId, ConsumerId, ExchangeId, PublisherId, QueueId, TraceId, VhostKey,
};
pub use input::EventMask;
pub use message::{DIRECT_REPLY_TO, EncodedProperties, Message, PropertyEncoding, TextField};
pub use message_metadata::{MessageMetadata, OrderKey, XDeathEntry};
pub use method::{AmqpMethod, PerformativeId};
pub use normalize::{normalize_name, normalize_name_into};
pub use options::ModelOptions;
pub use settlement::{Delivery, Settlement, SettlementMethod, SettlementOutcome};
pub use state::Model;
pub use stats::{
    DeliveryStats, FrameCounts, Incompleteness, LatencyHistogram, MessageTotals, MessageVolume, PublishStats,
};
pub use topology::{
    Arguments, Binding, Declaration, Definition, Destination, Exchange, Policy, Publisher, Queue, Topology,
};
pub use trace::{MessageTrace, TraceStore};
pub use window_state::WindowState;
