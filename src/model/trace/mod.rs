//! Message correlation: which publish each delivery belongs to, and what became of each copy.
//!
//! AMQP carries no identifier that links a delivery to its publish, so [`TraceStore`] links them by an identity that
//! digests the route, the identifiers, the headers and the body. It has three tables:
//!
//! - The `log` has a 28-byte record for each recent or pending message. All counts and latencies come from it.
//! - The `copy_table` has the state of each delivered copy until it is finished.
//! - The `trace_table` has complete histories, which are built only for an observer or for a finding's evidence.
//!
//! `publishes`, `republishes`, `deliveries`, `redeliveries`, `dead_letters` and `requests` apply one kind of
//! observation each.

mod copy_table;
mod dead_letters;
mod delivered_copies;
mod deliveries;
mod destinations;
mod identity;
mod link;
mod log;
mod message_trace;
mod observation;
mod origins;
mod publishes;
mod record;
mod record_index;
mod record_table;
mod redeliveries;
mod republishes;
mod requests;
mod retention;
mod route_cache;
mod search;
mod step;
mod store;
mod trace_table;

pub use copy_table::DeliveredCopy;
pub(super) use dead_letters::DeadLetterHop;
pub(super) use deliveries::{DeliveryEnd, DeliverySource};
pub(super) use destinations::{BoundQueues, QueueLimits};
pub use link::{DeliveryMatch, PreviousDelivery, Sampling};
pub use log::Publication;
pub use message_trace::{CopyStatus, Fate, MessageTrace, TracedCopy};
pub use observation::{Observation, RouteDigest};
pub(super) use publishes::PublishRouting;
pub use publishes::{DuplicatedPublish, PublishRef, ReturnKind};
pub use route_cache::ChannelCache;
pub(super) use search::SourceQueue;
pub use step::{MethodKind, Step, StepDetail, StepKind};
pub(super) use store::EmptyQueueCause;
pub use store::TraceStore;
