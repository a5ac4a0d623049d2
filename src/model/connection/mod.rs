//! The state of one AMQP connection: its handshake, parameters, channels, and the traffic in each direction.

mod broker_profile;
mod channel_table;
mod direction_stats;
mod handshake;
mod leg_candidates;
mod leg_matching;
mod parameters;
mod proxy_detection;
mod state;
mod tls_info;

pub use broker_profile::BrokerProfile;
pub use channel_table::ChannelTable;
pub use direction_stats::{DirectionStats, NagleStall};
pub use handshake::{Handshake, HandshakePhase, ServerInfo};
pub use leg_candidates::LegCandidate;
pub use leg_matching::{DirectionCheck, MAX_FORWARDING_DELAY, Verification};
pub use parameters::{ConnectionParameters, HeartbeatSource};
pub use proxy_detection::ProxyDetector;
pub use state::{Connection, TcpClose};
pub use tls_info::TlsInfo;
