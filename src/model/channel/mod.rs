//! The state of one AMQP 0-9-1 channel or AMQP 1.0 session: its consumers, tags, confirms, requests and content.

mod confirm_tracker;
mod consumer;
mod content_assembler;
mod delivery_tracker;
mod link;
mod plateau;
mod publish_routes;
mod request_queue;
mod sequence_map;
mod session;
mod state;

pub use confirm_tracker::{ConfirmTracker, UnconfirmedPublish};
pub use consumer::Consumer;
pub use content_assembler::{ContentMethod, ContentStage, ContentTarget};
pub use delivery_tracker::{ClosedTag, DeliveryTracker, TagState};
pub use link::Link;
pub use request_queue::{EntityName, NamedBinding, Request, RequestAction, TopologyChange};
pub use session::LinkId;
pub use state::{Channel, ChannelMode, OpenChannelState};
