//! The inputs of the model that do not come from packets.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;

use crate::base::Name;
use crate::base::text::SanitizedText;
use crate::broker_state::IndexedState;
use crate::capture::Endpoint;

/// An input for `Model::apply_external_input`.
pub enum ExternalInput {
    /// The broker's latest state, which replaces any earlier one.
    BrokerState(Arc<IndexedState>),
    /// The owners of the sockets that existed before the capture, whose connections may appear at any time.
    StartupProcesses(ProcessTable),
    /// The current owners of the sockets.
    Processes(ProcessTable),
}

/// The process that owns each socket, by its local and its remote endpoint.
pub type ProcessTable = HashMap<(Endpoint, Endpoint), Arc<LocalProcess>>;

/// The process on the capturing host that owns the client's end of a connection.
#[derive(Debug, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
pub struct LocalProcess {
    pub pid: u32,
    /// The name of its executable, as the kernel abbreviates it.
    pub name: Name,
    /// The short id of its container.
    pub container: Option<Name>,
}

impl fmt::Display for LocalProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} ({})", self.pid, self.name)?;
        match &self.container {
            Some(container) => write!(f, " in container {container}"),
            None => Ok(()),
        }
    }
}

/// The `[clients]` table of the configuration: a client name for each address or network.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(transparent)]
pub struct ClientNames(BTreeMap<Network, Name>);

impl ClientNames {
    /// Returns the name of the smallest network that contains `address`.
    pub(super) fn find_name(&self, address: IpAddr) -> Option<&Name> {
        if self.0.is_empty() {
            return None;
        }
        std::iter::successors(Some(IpNet::from(address)), IpNet::supernet)
            .find_map(|network| self.0.get(&Network(network)))
    }
}

/// A network whose host bits are zero. A single address is a network of the longest prefix.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(try_from = "String")]
struct Network(IpNet);

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let network = text.parse().or_else(|_| text.parse().map(|address: IpAddr| address.to_canonical().into()));
        network.map(|network: IpNet| Self(network.trunc())).map_err(|_| {
            let text = SanitizedText(text.as_bytes());
            format!(
                "`{text}` is not an IP address or a network; write it in quotes, as \"10.0.3.7\" or \"10.0.4.0/24\""
            )
        })
    }
}
