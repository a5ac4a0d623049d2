//! Decides which skipped TCP flows may be AMQP. That depends on where the brokers are, which can be learned later.

use std::collections::BTreeMap;

use foldhash::HashSet;

use crate::base::{Limit, Side};
use crate::capture::{Endpoint, IpAddress};
use crate::wire::{FlowContent, SkippedFlow};

/// The error for a flow or a broker that exceeds [`Limit::Servers`].
pub struct TableFull;

/// The condition under which a skipped flow counts as AMQP.
#[derive(Clone, Copy)]
enum Relevance {
    Never,
    /// Its server is a broker's endpoint.
    AtBrokerEndpoint,
    /// Its server is any port of a broker's host, since a broker's TLS listener need not have a registered port.
    AtBrokerHost,
    Always,
}

impl Relevance {
    fn from_flow(flow: &SkippedFlow) -> Self {
        match flow.content {
            FlowContent::Empty | FlowContent::OtherProtocol | FlowContent::Excluded => Self::Never,
            _ if flow.is_on_amqp_port => Self::Always,
            FlowContent::Encapsulated(_) | FlowContent::Encrypted { offers_amqp: true } => Self::Always,
            FlowContent::Encrypted { offers_amqp: false } | FlowContent::Missing { .. } => Self::AtBrokerHost,
            FlowContent::EncryptedTunnel { target: None } => Self::Always,
            FlowContent::EncryptedTunnel { target: Some(_) } => Self::AtBrokerHost,
            FlowContent::Older | FlowContent::Unidentified => Self::AtBrokerEndpoint,
        }
    }
}

/// Skipped flows with the same server and the same kind of content.
pub struct FlowGroup {
    /// The first flow. The length of [`FlowContent::Missing`] is the total of all flows.
    pub flow: SkippedFlow,
    pub count: u64,
}

impl FlowGroup {
    /// Adds a flow with `content`. Returns `false`, and changes nothing, if that is of another kind.
    fn try_add_flow(&mut self, content: FlowContent) -> bool {
        match (&mut self.flow.content, content) {
            (FlowContent::Missing { length: total, cause: first_cause }, FlowContent::Missing { length, cause })
                if *first_cause == cause =>
            {
                *total += length;
            }
            (first_content, _) if *first_content == content => {}
            _ => return false,
        }
        self.count += 1;
        true
    }
}

/// The brokers, and the skipped flows that count as AMQP if a broker is found at their server.
#[derive(Default)]
pub struct FlowTable {
    broker_endpoints: HashSet<Endpoint>,
    broker_hosts: HashSet<IpAddress>,
    /// The key is the server's host and port.
    pending_groups: BTreeMap<(IpAddress, u16), Vec<FlowGroup>>,
    /// The client and the server of each [`FlowContent::Older`]. An idle flow expires, and is then reported again.
    older_flows: HashSet<[Endpoint; 2]>,
}

impl FlowTable {
    /// Returns `flow` as a group of one if it counts as AMQP. Stores it if it may do so later.
    pub fn add_flow(&mut self, flow: &SkippedFlow) -> Result<Option<FlowGroup>, TableFull> {
        if matches!(Relevance::from_flow(flow), Relevance::Never) || self.check_repeated_older_flow(flow) {
            return Ok(None);
        }
        let group = FlowGroup { flow: *flow, count: 1 };
        if self.is_relevant(flow) {
            return Ok(Some(group));
        }
        let server = flow.get_final_server();
        let key = (server.get_host(), server.port);
        if self.pending_groups.len() >= Limit::Servers.get_value() && !self.pending_groups.contains_key(&key) {
            return Err(TableFull);
        }
        let groups = self.pending_groups.entry(key).or_default();
        if !groups.iter_mut().any(|group| group.try_add_flow(flow.content)) {
            groups.push(group);
        }
        Ok(None)
    }

    /// Records a broker at `endpoint`, and returns the stored flows that now count as AMQP.
    pub fn add_broker(&mut self, endpoint: Endpoint) -> Result<Vec<FlowGroup>, TableFull> {
        let host = endpoint.get_host();
        let endpoint = Endpoint { address: host, ..endpoint };
        if self.broker_endpoints.contains(&endpoint) {
            return Ok(Vec::new());
        }
        if self.broker_endpoints.len() >= Limit::Servers.get_value() {
            return Err(TableFull);
        }
        self.broker_endpoints.insert(endpoint);
        let ports = if self.broker_hosts.insert(host) { [0, u16::MAX] } else { [endpoint.port; 2] };
        let mut pending_groups = std::mem::take(&mut self.pending_groups);
        let relevant_groups = (pending_groups.range_mut((host, ports[0])..=(host, ports[1])))
            .flat_map(|(_, groups)| groups.extract_if(.., |group| self.is_relevant(&group.flow)))
            .collect();
        self.pending_groups = pending_groups;
        Ok(relevant_groups)
    }

    fn is_relevant(&self, flow: &SkippedFlow) -> bool {
        let server = flow.get_final_server();
        let host = server.get_host();
        match Relevance::from_flow(flow) {
            Relevance::Never => false,
            Relevance::AtBrokerEndpoint => self.broker_endpoints.contains(&Endpoint { address: host, ..server }),
            Relevance::AtBrokerHost => self.broker_hosts.contains(&host),
            Relevance::Always => true,
        }
    }

    /// Returns whether `flow` is an older connection that was added before, and otherwise records it.
    fn check_repeated_older_flow(&mut self, flow: &SkippedFlow) -> bool {
        if flow.content != FlowContent::Older {
            return false;
        }
        let key = Side::BOTH.map(|side| flow.endpoints[side]);
        let is_repeated = self.older_flows.contains(&key);
        if self.older_flows.len() < Limit::Connections.get_value() {
            self.older_flows.insert(key);
        }
        is_repeated
    }
}
