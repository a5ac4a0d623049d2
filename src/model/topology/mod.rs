//! The exchanges, queues, bindings and publishers that the capture has shown or the broker's state adds. A property
//! that neither has is `None`; no broker default is assumed.

mod anonymous;
mod anonymous_queue;
mod binding_table;
mod changes;
mod definition;
mod entities;
mod journal;
mod merging;
mod registry;
mod reported;
mod reported_state;
mod routing;

pub use binding_table::{Binding, Destination};
pub use definition::{Arguments, Declaration, Definition, Policy};
pub use entities::{Exchange, Publisher, Queue};
pub use journal::Journal;
pub use merging::QueueReplacements;
pub use registry::Topology;
