//! Converts the API's objects to the stored form, and lists the columns that each conversion reads.
//!
//! The API writes a missing value as `null`, `""`, `"unknown"`, `"infinity"` or `[]`, depending on the field and on the
//! version. Each field is therefore read from a JSON value, and is unknown unless it has the expected type.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde_json::Value;

use crate::base::{Name, Timestamp};
use crate::broker_state::{
    BindingState, ChannelState, ConnectionState, ConsumerState, DestinationType, ExchangeState, LinkState, PolicyState,
    QueueState, StateArguments, StateProtocol,
};

/// An element of a list that the API returns.
pub trait ListItem: Sized + Send {
    /// The path of the list below `/api/`.
    const RESOURCE: &str;
    /// The value of the `columns` parameter.
    const COLUMNS: &str;

    /// Returns `None` if `item` is incomplete, or has no meaning for AMQP traffic.
    fn from_json(item: &Value) -> Option<Self>;
}

pub fn get_name(value: &Value) -> Option<Name> {
    value.as_str().filter(|text| !text.is_empty()).map(Name::from)
}

fn get_number<Number: TryFrom<u64>>(value: &Value) -> Option<Number> {
    value.as_u64()?.try_into().ok()
}

fn get_arguments(value: &Value) -> StateArguments {
    value.as_object().cloned().unwrap_or_default().into()
}

/// Returns the address of an element of the overview's `listeners`, if it accepts AMQP.
pub fn parse_listener(listener: &Value) -> Option<SocketAddr> {
    listener["protocol"].as_str().filter(|protocol| protocol.starts_with("amqp"))?;
    let address: IpAddr = listener["ip_address"].as_str()?.parse().ok()?;
    Some(SocketAddr::new(address, get_number(&listener["port"])?))
}

/// A connection with the name by which channels, consumers and sessions refer to it.
pub struct NamedConnection {
    pub api_name: String,
    pub connection: ConnectionState,
}

impl ListItem for NamedConnection {
    const RESOURCE: &str = "connections";
    const COLUMNS: &str = "name,node,protocol,connected_at,user,vhost,timeout,frame_max,channel_max,container_id,\
                           client_properties";

    fn from_json(item: &Value) -> Option<Self> {
        let protocol = match item["protocol"].as_str() {
            None => None,
            Some(protocol) if !protocol.contains("AMQP") => return None,
            Some(protocol) if protocol.contains("1-0") || protocol.contains("1.0") => Some(StateProtocol::Amqp10),
            Some(_) => Some(StateProtocol::Amqp091),
        };
        // The name has both socket addresses. With `reverse_dns_lookups`, `peer_host` is a host name instead.
        let api_name = item["name"].as_str()?;
        let (client_address, broker_address) = api_name.split_once(" -> ")?;
        let properties = &item["client_properties"];
        let connected_at = item["connected_at"].as_u64().map(Duration::from_millis);
        let connection = ConnectionState {
            client_address: client_address.parse().ok()?,
            broker_address: broker_address.parse().ok()?,
            node: get_name(&item["node"]),
            connected_at: connected_at.map(|since_epoch| Timestamp::default() + since_epoch),
            protocol,
            name: get_name(&properties["connection_name"]).or_else(|| get_name(&item["container_id"])),
            product: get_name(&properties["product"]),
            platform: get_name(&properties["platform"]),
            version: get_name(&properties["version"]),
            user: get_name(&item["user"]),
            vhost: get_name(&item["vhost"]),
            heartbeat: get_number(&item["timeout"]),
            frame_max: get_number(&item["frame_max"]),
            channel_max: get_number(&item["channel_max"]),
            channels: Vec::new(),
        };
        Some(Self { api_name: api_name.into(), connection })
    }
}

/// A channel with the API's name of its connection.
pub struct OwnedChannel {
    pub connection_name: String,
    pub channel: ChannelState,
}

impl ListItem for OwnedChannel {
    const RESOURCE: &str = "channels";
    const COLUMNS: &str = "connection_details.name,number,confirm,transactional,prefetch_count,global_prefetch_count,\
                           messages_unacknowledged";

    fn from_json(item: &Value) -> Option<Self> {
        let channel = ChannelState {
            number: get_number(&item["number"])?,
            confirm: item["confirm"].as_bool(),
            transactional: item["transactional"].as_bool(),
            prefetch: get_number(&item["prefetch_count"]),
            global_prefetch: get_number(&item["global_prefetch_count"]),
            unacked: get_number(&item["messages_unacknowledged"]),
            ..ChannelState::default()
        };
        Some(Self { connection_name: item["connection_details"]["name"].as_str()?.into(), channel })
    }
}

/// An AMQP 0-9-1 consumer with the API's name of its connection. The API lists no channel for other protocols.
pub struct OwnedConsumer {
    pub connection_name: String,
    pub channel_number: u16,
    pub consumer: ConsumerState,
}

impl ListItem for OwnedConsumer {
    const RESOURCE: &str = "consumers";
    const COLUMNS: &str = "channel_details.connection_name,channel_details.number,queue.name,consumer_tag,ack_required,\
                           prefetch_count,consumer_timeout,exclusive,arguments";

    fn from_json(item: &Value) -> Option<Self> {
        let consumer = ConsumerState {
            tag: get_name(&item["consumer_tag"])?,
            queue: get_name(&item["queue"]["name"])?,
            manual_ack: item["ack_required"].as_bool(),
            prefetch: get_number(&item["prefetch_count"]),
            timeout: item["consumer_timeout"].as_u64().map(|millis| Duration::from_millis(millis).as_secs_f64()),
            exclusive: item["exclusive"] == true,
            arguments: get_arguments(&item["arguments"]),
        };
        let channel = &item["channel_details"];
        Some(Self {
            connection_name: channel["connection_name"].as_str()?.into(),
            channel_number: get_number(&channel["number"])?,
            consumer,
        })
    }
}

/// Converts an element of `connections/NAME/sessions`.
pub fn parse_session(session: &Value) -> Option<ChannelState> {
    let iter_links = |list_name: &str, address_name: &'static str, outgoing| {
        session[list_name].as_array().into_iter().flatten().filter_map(move |link| {
            Some(LinkState {
                handle: get_number(&link["handle"])?,
                name: get_name(&link["link_name"]).unwrap_or_default(),
                outgoing,
                address: get_name(&link[address_name]),
                queue: get_name(&link["queue_name"]),
                manual_ack: link["send_settled"].as_bool().map(|is_settled| !is_settled),
                credit: get_number(&link["credit"]),
            })
        })
    };
    let links = iter_links("incoming_links", "target_address", false).chain(iter_links(
        "outgoing_links",
        "source_address",
        true,
    ));
    Some(ChannelState {
        number: get_number(&session["channel_number"])?,
        unacked: get_number(&session["outgoing_unsettled_deliveries"]),
        links: links.collect(),
        ..ChannelState::default()
    })
}

/// Returns the policy of a queue or an exchange. Its definition is empty if the API does not include it.
fn get_policy(item: &Value) -> Option<PolicyState> {
    Some(PolicyState {
        name: get_name(&item["policy"]).or_else(|| get_name(&item["operator_policy"]))?,
        definition: get_arguments(&item["effective_policy_definition"]),
    })
}

impl ListItem for QueueState {
    const RESOURCE: &str = "queues";
    const COLUMNS: &str = "vhost,name,type,durable,exclusive,auto_delete,arguments,policy,operator_policy,\
                           effective_policy_definition,delivery_limit,messages_ready";

    fn from_json(item: &Value) -> Option<Self> {
        Some(Self {
            vhost: get_name(&item["vhost"])?,
            name: get_name(&item["name"])?,
            kind: get_name(&item["type"]),
            durable: item["durable"] == true,
            exclusive: item["exclusive"] == true,
            auto_delete: item["auto_delete"] == true,
            arguments: get_arguments(&item["arguments"]),
            policy: get_policy(item),
            delivery_limit: get_number(&item["delivery_limit"]),
            ready: get_number(&item["messages_ready"]),
        })
    }
}

impl ListItem for ExchangeState {
    const RESOURCE: &str = "exchanges";
    const COLUMNS: &str = "vhost,name,type,durable,auto_delete,internal,arguments,policy";

    fn from_json(item: &Value) -> Option<Self> {
        Some(Self {
            vhost: get_name(&item["vhost"])?,
            name: get_name(&item["name"])?,
            kind: get_name(&item["type"]),
            durable: item["durable"] == true,
            auto_delete: item["auto_delete"] == true,
            internal: item["internal"] == true,
            arguments: get_arguments(&item["arguments"]),
            policy: get_policy(item),
            bindings: Vec::new(),
        })
    }
}

/// A binding with the virtual host and the name of its source, which is not the default exchange.
pub struct OwnedBinding {
    pub source: (Name, Name),
    pub binding: BindingState,
}

impl ListItem for OwnedBinding {
    const RESOURCE: &str = "bindings";
    const COLUMNS: &str = "vhost,source,routing_key,destination,destination_type,arguments";

    fn from_json(item: &Value) -> Option<Self> {
        let source = (get_name(&item["vhost"])?, get_name(&item["source"])?);
        let is_exchange = item["destination_type"] == "exchange";
        let binding = BindingState {
            key: item["routing_key"].as_str()?.into(),
            destination: get_name(&item["destination"])?,
            destination_type: if is_exchange { DestinationType::Exchange } else { DestinationType::Queue },
            arguments: get_arguments(&item["arguments"]),
        };
        Some(Self { source, binding })
    }
}

/// The definition of a policy, with its virtual host and name.
pub struct NamedPolicy(pub (Name, Name), pub StateArguments);

impl ListItem for NamedPolicy {
    const RESOURCE: &str = "policies";
    const COLUMNS: &str = "vhost,name,definition";

    fn from_json(item: &Value) -> Option<Self> {
        Some(Self((get_name(&item["vhost"])?, get_name(&item["name"])?), get_arguments(&item["definition"])))
    }
}

pub struct VhostName(pub Name);

impl ListItem for VhostName {
    const RESOURCE: &str = "vhosts";
    const COLUMNS: &str = "name";

    fn from_json(item: &Value) -> Option<Self> {
        get_name(&item["name"]).map(Self)
    }
}
