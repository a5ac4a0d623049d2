//! A snapshot of the analysis that the tables are drawn from. It is rebuilt a few times per second, except while
//! paused.

use std::cell::OnceCell;
use std::ops::Range;

use super::analysis_state::AnalysisState;
use super::connection_list::ConnectionList;
use crate::base::Timestamp;
use crate::filter::Filter;
use crate::model::Model;
use crate::report::timeline::{MessageCounts, TimeSeries};
use crate::report::{
    self, AggregatedClientEntry, CaptureEntry, ConnectionEntry, ConnectionSelection, ExchangeEntry, FindingEntry,
    IncidentEntry, PublisherEntry, QueueEntry,
};

/// The queues, exchanges and publishers that the filter selects.
#[derive(serde::Serialize)]
pub struct TopologyView {
    pub queues: Vec<QueueEntry>,
    pub exchanges: Vec<ExchangeEntry>,
    pub publishers: Vec<PublisherEntry>,
}

/// The report data at one time, and the extent of the history at that time.
pub struct ViewModel {
    pub capture: CaptureEntry,
    pub findings: Vec<FindingEntry>,
    pub incidents: Vec<IncidentEntry>,
    pub connections: ConnectionList,
    pub aggregated_connections: Vec<AggregatedClientEntry>,
    /// The time of the first packet, or `current_time` if there is none yet.
    pub start_time: Timestamp,
    pub current_time: Timestamp,
    /// Whether the input's clock advances without packets.
    pub is_ticking: bool,
    /// The numbers of the retained frame rows.
    pub frame_range: Range<u64>,
    /// The sequential ids of the retained messages.
    pub message_range: Range<u64>,
    pub rates: TimeSeries<MessageCounts>,
    pub total_counts: MessageCounts,
    filter: Filter,
    topology: OnceCell<TopologyView>,
}

impl ViewModel {
    /// Takes a snapshot of what `filter` selects in `state`.
    ///
    /// `connections` is the list of the previous snapshot. Only the first step of its refresh is run here.
    pub fn new(state: &AnalysisState, filter: Filter, mut connections: ConnectionList) -> Self {
        let model = state.analysis.get_model();
        let history = state.get_history();
        let (findings, incidents) = report::collect_findings(&state.analysis, &state.input_names, &filter);
        connections.begin_refresh(model, ConnectionSelection::new(&filter, &findings));
        connections.refresh_next_rows(state);
        let current_time = state.get_current_time();
        let has_packets = state.analysis.get_packet_stats().packet_count > 0;
        Self {
            capture: CaptureEntry::new(&state.analysis, &state.input_names),
            findings,
            incidents,
            connections,
            aggregated_connections: report::collect_aggregated_clients(model),
            start_time: if has_packets { model.start_time } else { current_time },
            current_time,
            is_ticking: state.is_ticking(),
            frame_range: history.frames.get_log().get_number_range(),
            message_range: history.messages.get_id_range(),
            rates: history.meter.series.clone(),
            total_counts: history.meter.total,
            filter,
            topology: OnceCell::new(),
        }
    }

    /// Returns the topology. It is collected from `model` on first use, since it has an entry for every consumer and
    /// only one screen shows it.
    pub fn get_topology(&self, model: &Model) -> &TopologyView {
        self.topology.get_or_init(|| TopologyView {
            queues: report::collect_queues(model, &self.filter),
            exchanges: report::collect_exchanges(model, &self.filter),
            publishers: report::collect_publishers(model, &self.filter),
        })
    }

    /// Returns the most descriptive label that is known for the connection `sequential_id`.
    pub fn get_connection_name(&self, sequential_id: u64) -> String {
        match self.connections.get(sequential_id).map(|row| &**row) {
            Some(ConnectionEntry { name: Some(name), .. }) => name.to_string(),
            Some(ConnectionEntry { library: Some(_), client, .. }) => client.clone(),
            Some(connection) => connection.client_address.to_string(),
            None => format!("connection {sequential_id}"),
        }
    }
}
