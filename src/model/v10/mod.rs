//! The AMQP 1.0 adapter. Each `apply_*` function translates one frame or message into operations on the model, and
//! returns the entities that it refers to.
//!
//! A session is modelled as a channel, a link on which the broker sends as a consumer, and a delivery id as a delivery
//! tag or a confirm number.

mod links;
mod management;
mod messages;
mod performatives;
mod sessions;

pub use messages::{Transfer, apply_disposition, apply_message, apply_transfer};
pub use performatives::apply_performative;
