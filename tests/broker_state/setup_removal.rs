//! Splits a capture into the setup of its connections, as a broker's state, and the packets that follow it.
//!
//! The state is built from the decoded frames and not from the model, so that it does not repeat the model's faults.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value as Json, json};

use crate::support::analysis::AnalysisHarness;
use crate::support::json::as_array;
use crate::support::packet::{Packet, build_pcap};

/// The requests and performatives whose effect a broker's state contains. The response to each has the suffix `-ok`.
const SETUP_METHODS: [&str; 19] = [
    "connection.start",
    "connection.tune",
    "connection.open",
    "channel.open",
    "exchange.declare",
    "queue.declare",
    "queue.bind",
    "exchange.bind",
    "basic.qos",
    "basic.consume",
    "confirm.select",
    "tx.select",
    "sasl-mechanisms",
    "sasl-init",
    "sasl-outcome",
    "open",
    "begin",
    "attach",
    "flow",
];

/// A capture without the setup of its connections.
pub struct SplitCapture {
    pub packets: Vec<Packet>,
    /// The removed setup, in the format of `broker-state`.
    pub state: Json,
}

/// Removes from `packets` the leading packets of each connection that contain only its successful setup.
///
/// A state describes one instant, so a client's reconnection keeps its setup.
pub fn remove_setup(packets: &[Packet]) -> SplitCapture {
    let harness = AnalysisHarness::new(build_pcap(packets));
    let all_frames = harness.get_frames("");
    let report = harness.get_report("");
    let connections = as_array(&report["connections"]);
    let mut builder = StateBuilder::default();
    let mut removed_indexes = BTreeSet::new();
    for connection in connections {
        let first_packet = connection["first_packet"].as_u64().unwrap();
        let is_reconnection = connections.iter().any(|earlier| {
            (earlier["client"] == connection["client"] || earlier["joined_midstream"] == true)
                && earlier["end"]["packet"].as_u64().is_some_and(|packet| packet < first_packet)
        });
        let frames: Vec<_> = all_frames.iter().filter(|frame| frame["connection"] == connection["id"]).collect();
        let Some(end_packet) = find_setup_end(&frames).filter(|_| !is_reconnection) else { continue };
        let is_on_connection = |&index: &usize| {
            let segment = &packets[index].segment;
            let endpoints = [segment.source, segment.destination].map(|endpoint| json!(endpoint));
            endpoints.contains(&connection["client_address"]) && endpoints.contains(&connection["broker_address"])
        };
        let indexes: Vec<_> = (first_packet as usize - 1..end_packet as usize - 1).filter(is_on_connection).collect();
        if !indexes.is_empty() {
            removed_indexes.extend(indexes);
            builder.add_connection(connection, &frames, end_packet);
        }
    }
    let retained = packets.iter().enumerate().filter(|(index, _)| !removed_indexes.contains(index));
    SplitCapture { packets: retained.map(|(_, packet)| packet.clone()).collect(), state: builder.build_state() }
}

fn get_method(frame: &Json) -> &str {
    frame["method"].as_str().unwrap_or_default()
}

fn get_packet_number(frame: &Json) -> u64 {
    frame["packet"].as_u64().unwrap()
}

/// Returns the number of the first packet after the setup in `frames`, or `None` if the connection never opened.
fn find_setup_end(frames: &[&Json]) -> Option<u64> {
    let is_setup = |frame: &Json| {
        let method = get_method(frame).trim_end_matches("-ok");
        frame["type"] == "protocol-header" || (SETUP_METHODS.contains(&method) && frame["fields"]["passive"] != true)
    };
    let mut end_index = frames.iter().position(|frame| !is_setup(frame))?;
    // The request that a broker's close refuses is the fault itself.
    let first_close = frames[end_index];
    if first_close["from"] == "broker"
        && ["channel.close", "connection.close", "detach", "end"].contains(&get_method(first_close))
    {
        end_index =
            frames[..end_index].iter().rposition(|frame| frame["from"] == "client" && get_method(frame) != "flow")?;
    }
    let end_packet = get_packet_number(frames[end_index]);
    let completes_handshake = |frame: &&Json| {
        frame["from"] == "broker"
            && ["connection.open-ok", "open"].contains(&get_method(frame))
            && get_packet_number(frame) < end_packet
    };
    frames.iter().any(completes_handshake).then_some(end_packet)
}

/// Accumulates the effects of the removed frames. The queues and exchanges are keyed by virtual host and name.
#[derive(Default)]
struct StateBuilder {
    connections: Vec<Json>,
    queues: BTreeMap<String, Json>,
    exchanges: BTreeMap<String, Json>,
    server_properties: Json,
}

impl StateBuilder {
    /// Adds the connection with the report entry `entry`, and the effects of its `frames` before `end_packet`.
    fn add_connection(&mut self, entry: &Json, frames: &[&Json], end_packet: u64) {
        let mut connection = json!({
            "client_address": entry["client_address"],
            "broker_address": entry["broker_address"],
            "connected_at": entry["first_time"],
            "user": entry["user"],
            "vhost": entry["vhost"],
        });
        let mut channels = BTreeMap::new();
        for (index, frame) in frames.iter().enumerate().take_while(|(_, frame)| get_packet_number(frame) < end_packet) {
            let method = get_method(frame);
            let fields = &frame["fields"];
            let number = frame["channel"].as_u64().unwrap();
            // The response has the name that the broker has generated.
            let find_response = || {
                let is_response =
                    |later: &&&Json| later["channel"] == number && later["method"] == format!("{method}-ok");
                frames[index..].iter().find(is_response).map_or(fields, |response| &response["fields"])
            };
            match (method, frame["from"] == "client") {
                ("connection.start", _) => self.server_properties = fields["server_properties"].clone(),
                ("open", false) => {
                    self.server_properties = fields["properties"].clone();
                    connection["heartbeat"] = json!(fields["idle_time_out"].as_u64().map(|millis| millis / 500));
                }
                ("connection.start-ok" | "open", true) => describe_client(&mut connection, fields),
                ("connection.tune-ok", _) => {
                    for key in ["heartbeat", "frame_max", "channel_max"] {
                        connection[key] = fields[key].clone();
                    }
                }
                ("channel.open", _) => {
                    let channel = json!({
                        "number": number, "confirm": false, "transactional": false, "prefetch": 0, "consumers": [],
                    });
                    channels.insert(number, channel);
                }
                ("begin", true) => _ = channels.insert(number, json!({"number": number, "links": []})),
                ("queue.declare" | "exchange.declare" | "queue.bind" | "exchange.bind", _) => {
                    self.change_topology(&entry["vhost"], method, fields, &find_response()["queue"]);
                }
                (_, is_from_client) => {
                    if let Some(channel) = channels.get_mut(&number) {
                        change_channel(channel, (method, is_from_client), fields, &find_response()["consumer_tag"]);
                    }
                }
            }
        }
        connection["channels"] = channels.into_values().collect();
        self.connections.push(connection);
    }

    fn change_topology(&mut self, vhost: &Json, method: &str, fields: &Json, queue_name: &Json) {
        let mut entity = json!({
            "vhost": vhost, "durable": fields["durable"] == true, "auto_delete": fields["auto_delete"] == true,
            "arguments": fields["arguments"],
        });
        if method == "queue.declare" {
            entity["name"] = queue_name.clone();
            entity["exclusive"] = fields["exclusive"].clone();
            self.queues.insert(format!("{vhost}{queue_name}"), entity);
            return;
        }
        // A binding whose source is not declared in the removed packets gets an exchange of unknown type.
        let name = if method == "exchange.bind" { &fields["source"] } else { &fields["exchange"] };
        let exchange = self.exchanges.entry(format!("{vhost}{name}")).or_insert_with(|| {
            json!({"vhost": vhost, "name": name, "durable": true, "auto_delete": false, "internal": false, "bindings": []})
        });
        if method == "exchange.declare" {
            for key in ["type", "durable", "auto_delete", "internal", "arguments"] {
                exchange[key] = fields[key].clone();
            }
            return;
        }
        let (destination, kind) =
            if method == "queue.bind" { (&fields["queue"], "queue") } else { (&fields["destination"], "exchange") };
        exchange["bindings"].as_array_mut().unwrap().push(json!({
            "key": fields["routing_key"], "destination": destination, "destination_type": kind,
            "arguments": fields["arguments"],
        }));
    }

    fn build_state(self) -> Json {
        json!({
            "amqpscope_broker_state": 1,
            "cluster_name": self.server_properties["cluster_name"],
            "product": self.server_properties["product"],
            "version": self.server_properties["version"],
            "connections": self.connections,
            "queues": Vec::from_iter(self.queues.into_values()),
            "exchanges": Vec::from_iter(self.exchanges.into_values()),
        })
    }
}

/// Copies the client properties from the `fields` of a `connection.start-ok` or an `open`.
fn describe_client(connection: &mut Json, fields: &Json) {
    let is_v10 = fields["container_id"].is_string();
    let properties = &fields[if is_v10 { "properties" } else { "client_properties" }];
    connection["protocol"] = json!(if is_v10 { "amqp-1.0" } else { "amqp-0-9-1" });
    connection["name"] = properties.get("connection_name").unwrap_or(&fields["container_id"]).clone();
    for key in ["product", "platform", "version"] {
        connection[key] = properties[key].clone();
    }
}

/// Applies the method `name` with `fields` to `channel`.
fn change_channel(channel: &mut Json, (name, is_from_client): (&str, bool), fields: &Json, consumer_tag: &Json) {
    match name {
        "confirm.select" => channel["confirm"] = json!(true),
        "tx.select" => channel["transactional"] = json!(true),
        "basic.qos" if fields["global"] == true => channel["global_prefetch"] = fields["prefetch_count"].clone(),
        "basic.qos" => channel["prefetch"] = fields["prefetch_count"].clone(),
        "basic.consume" => {
            let consumer = json!({
                "tag": consumer_tag, "queue": fields["queue"], "manual_ack": fields["no_ack"] == false,
                "prefetch": channel["prefetch"], "arguments": fields["arguments"],
            });
            channel["consumers"].as_array_mut().unwrap().push(consumer);
        }
        "attach" if is_from_client => {
            let is_outgoing = fields["role"] == "receiver";
            let address = fields[if is_outgoing { "source" } else { "target" }]["address"].as_str();
            let link = json!({
                "handle": fields["handle"], "name": fields["name"], "outgoing": is_outgoing, "address": address,
                "queue": address.filter(|_| is_outgoing).map(|address| address.trim_start_matches("/queues/")),
                "manual_ack": is_outgoing.then(|| fields["snd_settle_mode"] != 1),
            });
            channel["links"].as_array_mut().unwrap().push(link);
        }
        "flow" => {
            let mut links = channel["links"].as_array_mut().unwrap().iter_mut();
            if let Some(link) = links.find(|link| link["handle"] == fields["handle"]) {
                link["credit"] = fields["link_credit"].clone();
            }
        }
        _ => {}
    }
}
