//! Reads the complete state with a sequence of requests that leaves the broker idle for at least half of the time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::client::ApiClient;
use super::error::ApiError;
use super::responses::{
    ListItem, NamedConnection, NamedPolicy, OwnedBinding, OwnedChannel, OwnedConsumer, VhostName, get_name,
    parse_listener, parse_session,
};
use crate::base::text::format_count;
use crate::base::{Name, Timestamp};
use crate::broker_state::{
    BrokerState, ChannelState, ConnectionState, ExchangeState, FORMAT_VERSION, NodeState, QueueState, StateProtocol,
};

/// The largest page that the API allows.
const PAGE_SIZE: &str = "500";
/// This ends the query of a server that always reports further pages. It allows a million elements.
const MAX_PAGE_COUNT: u64 = 2_000;
/// The timeout of the first request, which is cheap for the broker.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout of every other request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const STATUS_BAD_REQUEST: u16 = 400;
const STATUS_NOT_FOUND: u16 = 404;

/// The bounds of one query.
#[derive(Clone, Copy, Default)]
pub struct QueryOptions {
    /// The query fails with [`ApiError::DeadlineReached`] at this time.
    pub deadline: Option<Instant>,
    /// The number of AMQP 1.0 connections whose links are read, with one request each. Later queries read the rest.
    pub max_link_requests: Option<usize>,
}

/// A state, and the reasons why it is incomplete.
pub struct QueryResult {
    pub state: BrokerState,
    pub warnings: Vec<String>,
}

/// An element that is converted as soon as it has been parsed, so that a long list is never held as JSON values.
struct Converted<Item>(Option<Item>);

impl<'de, Item: ListItem> Deserialize<'de> for Converted<Item> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(|item| Self(Item::from_json(&item)))
    }
}

#[derive(Deserialize)]
#[serde(bound = "Item: ListItem")]
struct Page<Item> {
    items: Vec<Converted<Item>>,
    page_count: u64,
}

/// The API's name of a connection, and its start time, which distinguishes two uses of one port.
type ConnectionKey = (String, Option<Timestamp>);

/// Queries one broker repeatedly.
pub struct StateReader {
    pub client: ApiClient,
    options: QueryOptions,
    /// The time for which the requests of the latest query took.
    pub(super) busy_time: Duration,
    /// The duration of the previous request, for which the next one waits.
    pause: Duration,
    /// The sessions of the AMQP 1.0 connections that have been read. Later changes are in the captured traffic.
    sessions: HashMap<ConnectionKey, Vec<ChannelState>>,
}

impl StateReader {
    pub fn new(client: ApiClient) -> Self {
        Self {
            client,
            options: QueryOptions::default(),
            busy_time: Duration::ZERO,
            pause: Duration::ZERO,
            sessions: HashMap::default(),
        }
    }

    pub fn read_state(&mut self, options: QueryOptions) -> Result<QueryResult, ApiError> {
        self.options = options;
        self.busy_time = Duration::ZERO;
        self.pause = Duration::ZERO;
        let time = Timestamp::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut warnings = Vec::from_iter(self.check_user_tags()?);
        let mut state = BrokerState { time: Some(time), ..self.read_overview()? };
        self.read_connections(&mut state, &mut warnings)?;
        self.read_topology(&mut state, &mut warnings)?;
        tracing::info!(
            connections = state.connections.len(),
            queues = state.queues.len(),
            busy_time = ?self.busy_time,
            "read the broker's state"
        );
        Ok(QueryResult { state, warnings })
    }

    fn get_json<Response: DeserializeOwned>(
        &mut self,
        resource: &str,
        parameters: &[(&str, &str)],
        timeout: Duration,
    ) -> Result<Response, ApiError> {
        let start = Instant::now() + self.pause;
        let remaining = self.options.deadline.map_or(timeout, |deadline| deadline.saturating_duration_since(start));
        if remaining.is_zero() {
            return Err(ApiError::DeadlineReached);
        }
        std::thread::sleep(self.pause);
        let result = self.client.get_json(resource, parameters, timeout.min(remaining));
        self.pause = start.elapsed();
        self.busy_time += self.pause;
        match result {
            Err(ApiError::Timeout(_)) if remaining < timeout => Err(ApiError::DeadlineReached),
            result => result,
        }
    }

    /// Reads a list for which the API has no pages.
    fn read_list<Item: ListItem>(&mut self) -> Result<Vec<Item>, ApiError> {
        let items: Vec<Converted<Item>> =
            self.get_json(Item::RESOURCE, &[("columns", Item::COLUMNS)], REQUEST_TIMEOUT)?;
        Ok(items.into_iter().filter_map(|item| item.0).collect())
    }

    /// Reads a list page by page. If it changes meanwhile, an element can be repeated or skipped.
    fn read_pages<Item: ListItem>(&mut self) -> Result<Vec<Item>, ApiError> {
        let mut items = Vec::new();
        for page_number in 1..=MAX_PAGE_COUNT {
            let parameters =
                [("page", &*page_number.to_string()), ("page_size", PAGE_SIZE), ("columns", Item::COLUMNS)];
            let page: Page<Item> = match self.get_json(Item::RESOURCE, &parameters, REQUEST_TIMEOUT) {
                // The list has become shorter, so the page is out of range.
                Err(ApiError::Status { status: STATUS_BAD_REQUEST, .. }) if page_number > 1 => return Ok(items),
                result => result?,
            };
            items.extend(page.items.into_iter().filter_map(|item| item.0));
            if page_number >= page.page_count {
                return Ok(items);
            }
        }
        Err(ApiError::InvalidResponse(Item::RESOURCE.into()))
    }

    /// Returns a warning if the user may see only its own connections.
    fn check_user_tags(&mut self) -> Result<Option<String>, ApiError> {
        let user: Value = self.get_json("whoami", &[], PROBE_TIMEOUT)?;
        let name = get_name(&user["name"]).ok_or_else(|| ApiError::InvalidResponse("whoami".into()))?;
        // The tags are an array, or before RabbitMQ 3.9 one string.
        let tags = user["tags"].to_string();
        Ok((!tags.contains("monitoring") && !tags.contains("administrator")).then(|| {
            format!(
                "the user {name:?} sees only its own connections. Give it the `monitoring` tag with \
                 `rabbitmqctl set_user_tags`"
            )
        }))
    }

    /// Returns a state that has only the identity of the cluster and its nodes.
    fn read_overview(&mut self) -> Result<BrokerState, ApiError> {
        let columns = ("columns", "cluster_name,product_name,rabbitmq_version,listeners");
        let overview: Value = self.get_json("overview", &[columns], REQUEST_TIMEOUT)?;
        let mut listeners = BTreeMap::<_, Vec<_>>::new();
        for listener in overview["listeners"].as_array().into_iter().flatten() {
            if let Some(node_name) = get_name(&listener["node"]) {
                listeners.entry(node_name).or_default().extend(parse_listener(listener));
            }
        }
        Ok(BrokerState {
            format_version: FORMAT_VERSION,
            cluster_name: get_name(&overview["cluster_name"]),
            product: get_name(&overview["product_name"]),
            version: get_name(&overview["rabbitmq_version"]),
            nodes: listeners.into_iter().map(|(name, listeners)| NodeState { name, listeners }).collect(),
            ..BrokerState::default()
        })
    }

    /// Adds the connections to `state`, with their channels, consumers and links.
    fn read_connections(&mut self, state: &mut BrokerState, warnings: &mut Vec<String>) -> Result<(), ApiError> {
        let listed = self.read_pages::<NamedConnection>()?;
        let mut connections: BTreeMap<_, _> = listed.into_iter().map(|item| (item.api_name, item.connection)).collect();
        let (listed_channels, consumers) = match self.read_pages::<OwnedChannel>() {
            Err(ApiError::Status { status: STATUS_BAD_REQUEST, .. }) => {
                warnings.push(
                    "the broker's statistics are disabled, so it lists no channel and no consumer. Unset \
                     `management_agent.disable_metrics_collector` and `management.disable_stats`, or use the output \
                     of `rabbitmqctl list_consumers --formatter json`"
                        .into(),
                );
                (Vec::new(), Vec::new())
            }
            channels => (channels?, self.read_list::<OwnedConsumer>()?),
        };
        let mut channels = BTreeMap::new();
        for OwnedChannel { connection_name, channel } in listed_channels {
            channels.insert((connection_name, channel.number), channel);
        }
        for OwnedConsumer { connection_name, channel_number: number, consumer } in consumers {
            let channel = channels.entry((connection_name, number));
            channel.or_insert_with(|| ChannelState { number, ..ChannelState::default() }).consumers.push(consumer);
        }
        for ((connection_name, _), channel) in channels {
            match connections.get_mut(&connection_name) {
                Some(connection) => connection.channels.push(channel),
                None => state.consumers.extend(channel.consumers),
            }
        }
        self.read_links(&mut connections)?;
        state.connections = connections.into_values().collect();
        Ok(())
    }

    /// Adds the sessions of the AMQP 1.0 connections among `connections`, which are keyed by the API's name.
    fn read_links(&mut self, connections: &mut BTreeMap<String, ConnectionState>) -> Result<(), ApiError> {
        self.sessions.retain(|(name, _), sessions| {
            // A count is valid only at the time of its query.
            for session in sessions {
                session.unacked = None;
                session.links.iter_mut().for_each(|link| link.credit = None);
            }
            connections.contains_key(name)
        });
        let mut remaining_count = self.options.max_link_requests.unwrap_or(usize::MAX);
        let is_v10 = |connection: &ConnectionState| connection.protocol == Some(StateProtocol::Amqp10);
        for (name, connection) in connections.iter_mut().filter(|(_, connection)| is_v10(connection)) {
            let key = (name.clone(), connection.connected_at);
            if !self.sessions.contains_key(&key) && remaining_count > 0 {
                remaining_count -= 1;
                let resource = format!("connections/{}/sessions", utf8_percent_encode(name, NON_ALPHANUMERIC));
                let sessions: Vec<Value> = match self.get_json(&resource, &[], REQUEST_TIMEOUT) {
                    // The connection has closed, or the broker is older than 4.1.
                    Err(ApiError::Status { status: STATUS_NOT_FOUND, .. }) => Vec::new(),
                    // One connection that is closing or does not respond must not fail the query.
                    Err(ApiError::Status { .. }) => continue,
                    result => result?,
                };
                self.sessions.insert(key.clone(), sessions.iter().filter_map(parse_session).collect());
            }
            connection.channels = self.sessions.get(&key).cloned().unwrap_or_default();
        }
        Ok(())
    }

    /// Adds the queues and the exchanges to `state`, with their policies and bindings.
    fn read_topology(&mut self, state: &mut BrokerState, warnings: &mut Vec<String>) -> Result<(), ApiError> {
        let mut queues = BTreeMap::new();
        for queue in self.read_pages::<QueueState>()? {
            queues.insert((queue.vhost.clone(), queue.name.clone()), queue);
        }
        let mut exchanges = BTreeMap::new();
        for exchange in self.read_pages::<ExchangeState>()? {
            exchanges.insert((exchange.vhost.clone(), exchange.name.clone()), exchange);
        }
        for OwnedBinding { source, binding } in self.read_list()? {
            if let Some(exchange) = exchanges.get_mut(&source) {
                exchange.bindings.push(binding);
            }
        }
        // The effective definition is a statistic. Exchanges have none, and a queue lacks it at first.
        let definitions: HashMap<_, _> =
            self.read_list()?.into_iter().map(|NamedPolicy(key, value)| (key, value)).collect();
        let queue_policies = queues.values_mut().map(|queue| (&queue.vhost, &mut queue.policy));
        let exchange_policies = exchanges.values_mut().map(|exchange| (&exchange.vhost, &mut exchange.policy));
        for (vhost, policy) in queue_policies.chain(exchange_policies) {
            if let Some(policy) = policy.as_mut().filter(|policy| policy.definition.is_empty()) {
                policy.definition = definitions.get(&(vhost.clone(), policy.name.clone())).cloned().unwrap_or_default();
            }
        }

        // Every virtual host has predeclared exchanges, so one without any is not accessible.
        let accessible: BTreeSet<&Name> = exchanges.keys().map(|(vhost, _)| vhost).collect();
        let mut inaccessible = self.read_list::<VhostName>()?;
        inaccessible.retain(|VhostName(name)| !accessible.contains(name));
        if let Some(VhostName(example)) = inaccessible.first() {
            warnings.push(format!(
                "the user cannot list the queues, bindings and policies of {}, such as {example:?}. \
                 `rabbitmqctl set_permissions -p VHOST USER '^$' '^$' '^$'` allows that and nothing else",
                format_count(inaccessible.len(), "virtual host")
            ));
        }
        state.queues = queues.into_values().collect();
        state.exchanges = exchanges.into_values().collect();
        Ok(())
    }
}
