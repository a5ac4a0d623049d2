//! The protocol-independent changes to the model. Each function applies the transitions of the state types involved,
//! keeps the counts of different tables consistent, and emits the resulting events.

pub mod broker_state;
pub mod channels;
pub mod clusters;
pub mod connections;
pub mod consumers;
pub mod content;
pub mod deliveries;
pub mod eviction;
mod external;
pub mod frames;
mod leg_channels;
pub mod proxy_legs;
pub mod publishes;
pub mod requests;
pub mod settlements;
pub mod tag_limits;
pub mod time;
pub mod topology;
pub mod transport;
