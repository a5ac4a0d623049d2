//! The result of an analysis as plain data, and time series for charts.
//!
//! [`Report`] is serialized as `report --json`. The text report, the HTML page and the UI are rendered from the same
//! entries. Field names are JSON keys unless `#[serde(rename)]` pins another one, and the doc comments of serialized
//! types are the descriptions that `amqpscope schema` prints.

mod connections;
mod exchanges;
mod finding;
mod incidents;
mod input_names;
mod publishers;
mod queues;
mod statistics;
mod summary;
pub mod timeline;
mod units;

pub use connections::{
    AggregatedClientEntry, ChannelEntry, CloseEntry, ConnectionEntry, DirectionEntry, TlsEntry,
    collect_aggregated_clients, count_channels,
};
pub use exchanges::{BindingEntry, DestinationType, ExchangeEntry, collect_exchanges};
pub use finding::{EvidenceEntry, FindingEntry, count_by_severity};
pub use incidents::{IncidentClientEntry, IncidentEntry};
pub use input_names::{InputNames, PacketLocation};
pub use publishers::{PublisherEntry, collect_publishers};
pub use queues::{ConsumerEntry, QueueEntry, collect_queues};
pub use statistics::{DeliveriesEntry, Percentiles, TrafficEntry};
pub use summary::{BrokerStateEntry, CaptureEntry, ConnectionSelection, Report, SCHEMA_VERSION, collect_findings};
pub use units::to_seconds;
