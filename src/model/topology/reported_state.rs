//! The part of the topology that holds the broker's state.

use std::sync::Arc;

use foldhash::HashMap;

use super::binding_table::Destination;
use crate::base::Name;
use crate::broker_state::IndexedState;
use crate::model::ids::VhostKey;

/// The broker's state, and the part of the topology to which it applies.
#[derive(Default)]
pub(super) struct ReportedTopology {
    pub state: Option<Arc<IndexedState>>,
    /// The virtual hosts that are known to be on that broker, with their names.
    pub vhost_names: HashMap<VhostKey, Name>,
    /// The new entities that await their description. A list replaces recursion along chains of bindings.
    pub pending: Vec<Destination>,
}
