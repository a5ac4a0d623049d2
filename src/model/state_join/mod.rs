//! Finds the entries of the broker's state that correspond to captured entities, and copies their values.
//!
//! A value from the wire is never replaced. `operations::broker_state` applies the joins that change several tables.

mod matching;
mod values;

pub use matching::{MAX_CLOCK_OFFSET, find_connection, find_connection_by_tag, find_consumer, is_reported_broker};
pub use values::{describe_channel, describe_connection, describe_consumer};
