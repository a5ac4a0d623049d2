//! The AMQP 0-9-1 adapter. Each `apply_*` function translates one frame into operations on the model, and returns the
//! entities that the frame refers to.

mod channel_lookup;
mod connection_methods;
mod consumer_lookup;
mod content;
mod messages;
mod methods;
mod requests;

pub use content::{apply_body, apply_header};
pub use messages::{Acknowledgement, Deliver, Publish, apply_acknowledgement, apply_deliver, apply_publish};
pub use methods::apply_method;
