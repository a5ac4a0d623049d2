//! The state that all conversations of a decoder share.

use foldhash::HashSet;

use crate::capture::{Endpoint, IpAddress};

/// The registered port of AMQP.
const AMQP_PORT: u16 = 5672;
/// The registered port of AMQP over TLS.
const AMQPS_PORT: u16 = 5671;
/// The maximum number of learned endpoints. Further brokers are still detected by the content of their streams.
const MAX_LEARNED_ENDPOINTS: usize = 10_000;

/// The endpoints at which an AMQP broker is expected.
pub struct BrokerEndpoints {
    /// The ports that the user specified, in addition to the registered ones.
    ports: Vec<u16>,
    /// The endpoints that have sent a frame that only a broker sends.
    learned_endpoints: HashSet<Endpoint>,
    /// The hosts of `learned_endpoints`.
    learned_hosts: HashSet<IpAddress>,
}

impl BrokerEndpoints {
    pub fn new(ports: Vec<u16>) -> Self {
        Self { ports, learned_endpoints: HashSet::default(), learned_hosts: HashSet::default() }
    }

    pub fn contains(&self, endpoint: Endpoint) -> bool {
        self.contains_port(endpoint.port) || self.learned_endpoints.contains(&endpoint)
    }

    /// Returns whether a broker is expected at `port` of any host.
    pub fn contains_port(&self, port: u16) -> bool {
        matches!(port, AMQP_PORT | AMQPS_PORT) || self.ports.contains(&port)
    }

    /// Returns whether a broker has been observed at any port of the host of `endpoint`.
    pub fn contains_host(&self, endpoint: Endpoint) -> bool {
        self.learned_hosts.contains(&endpoint.get_host())
    }

    pub fn insert(&mut self, endpoint: Endpoint) {
        if self.learned_endpoints.len() < MAX_LEARNED_ENDPOINTS && self.learned_endpoints.insert(endpoint) {
            self.learned_hosts.insert(endpoint.get_host());
        }
    }
}

/// The parts of the decoder that a conversation borrows while it handles an event. `S` is the frame sink.
pub struct DecoderContext<'a, S> {
    pub sink: &'a mut S,
    pub brokers: &'a mut BrokerEndpoints,
    /// The number of bytes to retain from the start of a body that spans segments.
    pub body_prefix_length: usize,
}
