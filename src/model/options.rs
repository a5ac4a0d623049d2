//! The configuration of the model.

use std::time::Duration;

use super::brokers::ConfiguredBroker;
use super::external::ClientNames;
use super::message_metadata::OrderKey;
use crate::base::Limit;
use crate::base::glob::Glob;

/// Determines what the model retains of each message, and the timeouts that it applies.
#[derive(Clone, Debug)]
pub struct ModelOptions {
    /// Whether a trace retains the encoded properties of its message.
    pub retains_properties: bool,
    /// The number of bytes that a trace retains from the start of its message's body.
    pub body_limit: usize,
    /// The message field that groups messages into sequences whose order is checked.
    pub order_key: Option<OrderKey>,
    /// The heartbeat timeout to assume for connections whose handshake is not in the capture.
    pub heartbeat_timeout: Option<Duration>,
    /// The names of the clients that send none, by address.
    pub client_names: ClientNames,
    pub brokers: Vec<ConfiguredBroker>,
    /// The patterns by which statistics are later selected by queue name. Eviction keeps those selections exact.
    pub queue_selectors: Vec<Glob>,
    /// A finished trace ends after this time without a new step. Without it, only newer traces end one.
    pub trace_idle_timeout: Option<Duration>,
    /// The number of pending messages and requests, besides the most recent ones, beyond which they are sampled.
    pub max_pending_messages: usize,
    /// Requeues of one message count as consecutive if they are less than this interval apart.
    pub max_requeue_interval: Duration,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            retains_properties: false,
            body_limit: 0,
            order_key: None,
            heartbeat_timeout: None,
            client_names: ClientNames::default(),
            brokers: Vec::new(),
            queue_selectors: Vec::new(),
            trace_idle_timeout: None,
            max_pending_messages: Limit::PendingMessages.get_value(),
            max_requeue_interval: Duration::from_secs(1),
        }
    }
}
