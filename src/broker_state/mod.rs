//! What a broker reports about its connections, consumers and topology, and the files that store it.
//!
//! This module does no I/O. `management` fetches the state, and `model` joins it to the traffic.

mod arguments;
mod consumer_list;
mod deserialize;
mod file;
mod format;
mod index;

pub use arguments::StateArguments;
pub use file::StateParseError;
pub use format::{
    BindingState, BrokerState, ChannelState, ConnectionState, ConsumerState, DestinationType, ExchangeState,
    FORMAT_VERSION, LinkState, NodeState, PolicyState, QueueState, StateProtocol,
};
pub use index::{IndexedState, TaggedConsumer};
