//! Converts the output of `rabbitmqctl list_consumers --formatter json`.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::format::{BrokerState, ConsumerState, FORMAT_VERSION};
use crate::base::Name;

/// One row. The user selects the columns, so only those that a join needs are required.
#[derive(Deserialize)]
struct ListedConsumer {
    queue_name: Name,
    consumer_tag: Name,
    ack_required: Option<bool>,
    prefetch_count: Option<u32>,
    /// The name, the AMQP type and the value of each argument.
    #[serde(default)]
    arguments: Vec<(String, IgnoredAny, Value)>,
}

impl From<ListedConsumer> for ConsumerState {
    fn from(row: ListedConsumer) -> Self {
        let arguments: Map<_, _> = row.arguments.into_iter().map(|(name, _, value)| (name, value)).collect();
        Self {
            tag: row.consumer_tag,
            queue: row.queue_name,
            manual_ack: row.ack_required,
            prefetch: row.prefetch_count,
            timeout: None,
            exclusive: false,
            arguments: arguments.into(),
        }
    }
}

/// Parses one or more concatenated lists. `rabbitmqctl` prints one list for each virtual host that it is run on.
pub fn parse_consumer_lists(text: &str) -> serde_json::Result<BrokerState> {
    let mut state = BrokerState { format_version: FORMAT_VERSION, ..BrokerState::default() };
    for rows in serde_json::Deserializer::from_str(text).into_iter::<Vec<ListedConsumer>>() {
        state.consumers.extend(rows?.into_iter().map(ConsumerState::from));
    }
    Ok(state)
}
