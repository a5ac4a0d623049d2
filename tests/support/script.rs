//! A fluent builder for the packets of TCP connections and AMQP 0-9-1 conversations.

use std::time::Duration;

use amqpscope::base::Side::{self, Broker, Client};
use amqpscope::capture::TcpFlags;
use amqpscope::wire::v091::MethodId::{self, *};

use super::analysis::AnalysisHarness;
use super::capture_builder::v091::{
    EMPTY_TABLE, FRAME_HEARTBEAT, PROTOCOL_HEADER, TICKET, encode_connection_handshake, encode_content, encode_frame,
    encode_long_string, encode_method, encode_method_id, encode_short_string, encode_string_entry,
};
use super::capture_builder::{Connection, START_TIME};
use super::decoder::{RecordingSink, decode_packets};
use super::packet::{Packet, build_pcap, split_packets};

/// The time by which each packet advances the clock.
const PACKET_INTERVAL: Duration = Duration::from_micros(10);
const FRAME_MAX: u32 = 128 << 10;

/// An AMQP 0-9-1 message to publish or deliver. Its delivery mode is persistent.
#[derive(Clone, Copy, Default)]
pub struct Message<'a> {
    pub exchange: &'a str,
    pub routing_key: &'a str,
    pub id: &'a str,
    /// The names and values of the application headers, encoded by [`encode_table`].
    pub headers: &'a [(&'a str, &'a str)],
    pub body: &'a str,
    pub user_id: Option<&'a str>,
    pub reply_to: Option<&'a str>,
    pub is_redelivered: bool,
}

impl<'a> Message<'a> {
    /// Creates a message to the queue `jobs`, through the default exchange.
    pub fn with_id(id: &'a str) -> Self {
        Self { routing_key: "jobs", id, body: "work", ..Self::default() }
    }

    /// Encodes the `exchange` and `routing-key` fields of a method.
    fn encode_route(&self) -> Vec<u8> {
        [encode_short_string(self.exchange.as_bytes()), encode_short_string(self.routing_key.as_bytes())].concat()
    }

    /// Encodes the content header frame and the body frames.
    fn encode_content(&self, channel: u16) -> Vec<u8> {
        const HEADERS_FLAG: u16 = 1 << 13;
        const DELIVERY_MODE_FLAG: u16 = 1 << 12;
        const REPLY_TO_FLAG: u16 = 1 << 9;
        const MESSAGE_ID_FLAG: u16 = 1 << 7;
        const USER_ID_FLAG: u16 = 1 << 4;
        const PERSISTENT: u8 = 2;

        let mut flags = HEADERS_FLAG | DELIVERY_MODE_FLAG | MESSAGE_ID_FLAG;
        let mut values = [encode_table(self.headers), vec![PERSISTENT]].concat();
        if let Some(reply_to) = self.reply_to {
            flags |= REPLY_TO_FLAG;
            values.extend(encode_short_string(reply_to.as_bytes()));
        }
        values.extend(encode_short_string(self.id.as_bytes()));
        if let Some(user_id) = self.user_id {
            flags |= USER_ID_FLAG;
            values.extend(encode_short_string(user_id.as_bytes()));
        }
        encode_content(channel, &[&flags.to_be_bytes()[..], &values].concat(), self.body.as_bytes())
    }
}

/// Encodes a field table. A value that parses as an `i32` becomes a 32-bit integer, and any other a long string.
pub fn encode_table(entries: &[(&str, &str)]) -> Vec<u8> {
    let encode_entry = |&(name, value): &(&str, &str)| match value.parse::<i32>() {
        Ok(number) => [&encode_short_string(name.as_bytes())[..], b"I", &number.to_be_bytes()].concat(),
        Err(_) => encode_string_entry(name.as_bytes(), value.as_bytes()),
    };
    encode_long_string(&entries.iter().flat_map(encode_entry).collect::<Vec<_>>())
}

/// Generates packets on simulated time. Every method acts on the most recently opened connection.
#[derive(Clone)]
pub struct Script {
    pub packets: Vec<Packet>,
    /// The timestamp of the latest packet plus any delay since, measured from the Unix epoch.
    time: Duration,
    connection: Connection,
    connection_count: u32,
    consumer_tag: &'static str,
}

/// Construction and evaluation.
impl Script {
    /// Starts with a connection that was established before the capture began.
    pub fn start_midstream() -> Self {
        Self {
            packets: Vec::new(),
            time: START_TIME,
            connection: Connection::new(1),
            connection_count: 1,
            consumer_tag: "c",
        }
    }

    /// Starts with a TCP handshake, after which the client sends `header`.
    pub fn start_with_header(header: &[u8]) -> Self {
        let mut script = Self::start_midstream();
        script.open_tcp_connection().send(Client, header);
        script
    }

    /// Starts with the client `worker`, which consumes from `jobs` on channel 1 with manual acks and a prefetch of 10.
    pub fn start_consumer(heartbeat_seconds: u16) -> Self {
        let mut script = Self::start_midstream();
        script.connect("worker", heartbeat_seconds).open_channel(1).set_prefetch(1, 10).consume(1, "jobs");
        script
    }

    /// Runs the packets so far through TCP reassembly and the frame decoder.
    pub fn decode(&self) -> RecordingSink {
        decode_packets(&self.packets)
    }

    /// Decodes the packets so far, after splitting them into segments of at most `segment_size` bytes.
    pub fn decode_with_segment_size(&self, segment_size: usize) -> RecordingSink {
        decode_packets(&split_packets(&self.packets, segment_size))
    }

    /// Returns a harness that runs the packets so far through the complete pipeline.
    pub fn analyze(&self) -> AnalysisHarness {
        AnalysisHarness::new(build_pcap(&self.packets))
    }
}

/// TCP segments and the clock.
impl Script {
    pub fn advance_time(&mut self, seconds: f64) -> &mut Self {
        self.time += Duration::from_secs_f64(seconds);
        self
    }

    /// Sends `bytes` in one segment with PSH set.
    pub fn send(&mut self, sender: Side, bytes: &[u8]) -> &mut Self {
        self.send_segment(sender, TcpFlags::ACK | TcpFlags::PSH, bytes)
    }

    pub fn send_fin(&mut self, sender: Side) -> &mut Self {
        self.send_segment(sender, TcpFlags::ACK | TcpFlags::FIN, &[])
    }

    pub fn send_reset(&mut self, sender: Side) -> &mut Self {
        self.send_segment(sender, TcpFlags::ACK | TcpFlags::RST, &[])
    }

    /// Simulates `length` bytes from `sender` that the capture misses.
    pub fn lose_bytes(&mut self, sender: Side, length: usize) -> &mut Self {
        self.connection.skip_bytes(sender, length as u32);
        self
    }

    /// Runs `action` and discards its packets. Their sequence numbers and time remain used.
    pub fn omit_from_capture(&mut self, action: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let packet_count = self.packets.len();
        action(self).packets.truncate(packet_count);
        self
    }

    /// Makes `connection` the one that methods act on, and returns the previous one.
    pub fn switch_connection(&mut self, connection: Connection) -> Connection {
        std::mem::replace(&mut self.connection, connection)
    }

    pub fn open_tcp_connection(&mut self) -> &mut Self {
        self.connection_count += 1;
        self.connection = Connection::new(self.connection_count);
        self.send_segment(Client, TcpFlags::SYN, &[]).send_segment(Broker, TcpFlags::SYN | TcpFlags::ACK, &[])
    }

    /// Sends `bytes`, followed by a pure ACK from the peer.
    pub fn send_acked(&mut self, sender: Side, bytes: &[u8]) -> &mut Self {
        self.send(sender, bytes).send_segment(sender.get_peer(), TcpFlags::ACK, &[])
    }

    pub fn send_segment(&mut self, sender: Side, flags: TcpFlags, payload: &[u8]) -> &mut Self {
        self.time += PACKET_INTERVAL;
        self.packets.push(Packet {
            number: self.packets.len() as u64 + 1,
            time: self.time,
            segment: self.connection.build_segment(sender, flags, payload.len()),
            payload: payload.to_vec(),
        });
        self
    }
}

/// AMQP 0-9-1 methods. A synchronous method is followed by the broker's response.
impl Script {
    /// Opens a new connection from the same client address.
    pub fn connect(&mut self, connection_name: &str, heartbeat_seconds: u16) -> &mut Self {
        self.open_tcp_connection();
        let writes = encode_connection_handshake(connection_name.as_bytes(), FRAME_MAX, heartbeat_seconds);
        for (bytes, sender) in writes.iter().zip([Client, Broker].into_iter().cycle()) {
            self.send_acked(sender, bytes);
        }
        self
    }

    /// Opens a new connection to RabbitMQ `version`, up to its `connection.start`.
    pub fn begin_handshake(&mut self, version: &str) -> &mut Self {
        let properties = encode_table(&[("product", "RabbitMQ"), ("version", version)]);
        let [mechanisms, locales] = ["PLAIN", "en_US"].map(|text| encode_long_string(text.as_bytes()));
        self.open_tcp_connection().send_acked(Client, PROTOCOL_HEADER);
        self.send_method(Broker, 0, ConnectionStart, &[&[0, 9], &properties, &mechanisms, &locales])
    }

    /// Opens a new connection of the client `worker` to RabbitMQ `version`, with a heartbeat timeout of 60 s.
    pub fn connect_to_version(&mut self, version: &str) -> &mut Self {
        self.begin_handshake(version);
        let writes = encode_connection_handshake(b"worker", FRAME_MAX, 60);
        for (bytes, sender) in writes.iter().zip([Client, Broker].into_iter().cycle()).skip(2) {
            self.send_acked(sender, bytes);
        }
        self
    }

    /// Sends a `connection.close` that the peer does not answer.
    pub fn start_connection_close(&mut self, sender: Side, reply_code: u16, reply_text: &str) -> &mut Self {
        let fields: [&[u8]; 3] = [&reply_code.to_be_bytes(), &encode_short_string(reply_text.as_bytes()), &[0; 4]];
        self.send_method(sender, 0, ConnectionClose, &fields)
    }

    /// Sets the consumer tag of the following subscriptions, deliveries and cancellations.
    pub fn use_consumer_tag(&mut self, consumer_tag: &'static str) -> &mut Self {
        self.consumer_tag = consumer_tag;
        self
    }

    fn encode_tag(&self) -> Vec<u8> {
        encode_short_string(self.consumer_tag.as_bytes())
    }

    pub fn block_connection(&mut self) -> &mut Self {
        self.send_method(Broker, 0, ConnectionBlocked, &[&encode_short_string(b"low on memory")])
    }

    /// Repeats `count` times: waits `interval_seconds`, then sends a heartbeat from each of `senders`.
    pub fn send_heartbeats(&mut self, senders: &[Side], count: usize, interval_seconds: f64) -> &mut Self {
        for _ in 0..count {
            self.advance_time(interval_seconds);
            for &sender in senders {
                self.send_acked(sender, &encode_frame(FRAME_HEARTBEAT, 0, &[]));
            }
        }
        self
    }

    pub fn open_channel(&mut self, channel: u16) -> &mut Self {
        self.send_method(Client, channel, ChannelOpen, &[&[0]]);
        self.send_method(Broker, channel, ChannelOpenOk, &[&[0; 4]])
    }

    /// Closes `channel` from the client with reply code 200.
    pub fn close_channel(&mut self, channel: u16) -> &mut Self {
        let no_method = [0; 4];
        let fields: [&[u8]; 3] = [&200_u16.to_be_bytes(), &encode_short_string(b""), &no_method];
        self.send_method(Client, channel, ChannelClose, &fields);
        self.send_method(Broker, channel, ChannelCloseOk, &[])
    }

    /// Closes `channel` from the broker, with `cause` as the method that failed.
    pub fn close_with_error(&mut self, channel: u16, reply_code: u16, reply_text: &str, cause: MethodId) -> &mut Self {
        let reply_text = encode_short_string(reply_text.as_bytes());
        let fields: [&[u8]; 3] = [&reply_code.to_be_bytes(), &reply_text, &encode_method_id(cause)];
        self.send_method(Broker, channel, ChannelClose, &fields);
        self.send_method(Client, channel, ChannelCloseOk, &[])
    }

    /// Closes `channel` from the broker, as RabbitMQ does after an invalid ack of `tag`.
    pub fn close_with_unknown_tag(&mut self, channel: u16, tag: u64) -> &mut Self {
        self.close_with_error(channel, 406, &format!("PRECONDITION_FAILED - unknown delivery tag {tag}"), BasicAck)
    }

    /// Declares a durable exchange.
    pub fn declare_exchange(&mut self, channel: u16, name: &str, kind: &str, arguments: &[(&str, &str)]) -> &mut Self {
        let [name, kind] = [name, kind].map(|text| encode_short_string(text.as_bytes()));
        let durable = [0b10];
        self.send_method(Client, channel, ExchangeDeclare, &[TICKET, &name, &kind, &durable, &encode_table(arguments)]);
        self.send_method(Broker, channel, ExchangeDeclareOk, &[])
    }

    /// Declares a durable queue, for which the broker reports `message_count` messages and no consumer.
    pub fn declare_queue(&mut self, channel: u16, name: &str, message_count: u32) -> &mut Self {
        let name = encode_short_string(name.as_bytes());
        let durable = [0b10];
        self.send_method(Client, channel, QueueDeclare, &[TICKET, &name, &durable, EMPTY_TABLE]);
        self.send_method(Broker, channel, QueueDeclareOk, &[&name, &message_count.to_be_bytes(), &[0; 4]])
    }

    /// Sets the per-consumer prefetch count.
    pub fn set_prefetch(&mut self, channel: u16, prefetch_count: u16) -> &mut Self {
        self.send_qos(channel, prefetch_count, false)
    }

    pub fn set_global_prefetch(&mut self, channel: u16, prefetch_count: u16) -> &mut Self {
        self.send_qos(channel, prefetch_count, true)
    }

    fn send_qos(&mut self, channel: u16, prefetch_count: u16, is_global: bool) -> &mut Self {
        let prefetch_size = [0; 4];
        self.send_method(
            Client,
            channel,
            BasicQos,
            &[&prefetch_size, &prefetch_count.to_be_bytes(), &[is_global.into()]],
        );
        self.send_method(Broker, channel, BasicQosOk, &[])
    }

    /// Starts a consumer with manual acks.
    pub fn consume(&mut self, channel: u16, queue: &str) -> &mut Self {
        let queue = encode_short_string(queue.as_bytes());
        self.send_method(Client, channel, BasicConsume, &[TICKET, &queue, &self.encode_tag(), &[0], EMPTY_TABLE]);
        self.send_method(Broker, channel, BasicConsumeOk, &[&self.encode_tag()])
    }

    pub fn cancel_by_client(&mut self, channel: u16) -> &mut Self {
        self.send_method(Client, channel, BasicCancel, &[&self.encode_tag(), &[0]]);
        self.send_method(Broker, channel, BasicCancelOk, &[&self.encode_tag()])
    }

    pub fn cancel_by_broker(&mut self, channel: u16) -> &mut Self {
        let no_wait = [1];
        self.send_method(Broker, channel, BasicCancel, &[&self.encode_tag(), &no_wait])
    }

    pub fn select_confirms(&mut self, channel: u16) -> &mut Self {
        self.send_method(Client, channel, ConfirmSelect, &[&[0]]).send_method(Broker, channel, ConfirmSelectOk, &[])
    }

    pub fn select_transactions(&mut self, channel: u16) -> &mut Self {
        self.send_method(Client, channel, TxSelect, &[]).send_method(Broker, channel, TxSelectOk, &[])
    }

    pub fn roll_back_transaction(&mut self, channel: u16) -> &mut Self {
        self.send_method(Client, channel, TxRollback, &[]).send_method(Broker, channel, TxRollbackOk, &[])
    }

    pub fn publish(&mut self, channel: u16, message: Message) -> &mut Self {
        let method = encode_method(channel, BasicPublish, &[TICKET, &message.encode_route(), &[0]]);
        self.send_acked(Client, &[method, message.encode_content(channel)].concat())
    }

    /// Sends a negative publisher confirm for the publish with `sequence_number`.
    pub fn nack_publish(&mut self, channel: u16, sequence_number: u64) -> &mut Self {
        self.send_method(Broker, channel, BasicNack, &[&sequence_number.to_be_bytes(), &[0]])
    }

    pub fn deliver(&mut self, channel: u16, tag: u64, message: Message) -> &mut Self {
        let fields: [&[u8]; 4] =
            [&self.encode_tag(), &tag.to_be_bytes(), &[message.is_redelivered.into()], &message.encode_route()];
        let method = encode_method(channel, BasicDeliver, &fields);
        self.send_acked(Broker, &[method, message.encode_content(channel)].concat())
    }

    /// Delivers a message with a unique id for each of `tags`.
    pub fn deliver_all(&mut self, channel: u16, tags: impl IntoIterator<Item = u64>) -> &mut Self {
        for tag in tags {
            self.deliver(channel, tag, Message::with_id(&self.time.as_micros().to_string()));
        }
        self
    }

    pub fn ack(&mut self, channel: u16, tag: u64) -> &mut Self {
        self.send_method(Client, channel, BasicAck, &[&tag.to_be_bytes(), &[0]])
    }

    /// Acks every delivery up to and including `tag`.
    pub fn ack_multiple(&mut self, channel: u16, tag: u64) -> &mut Self {
        self.send_method(Client, channel, BasicAck, &[&tag.to_be_bytes(), &[1]])
    }

    /// Sends `basic.reject` with `requeue` set.
    pub fn requeue(&mut self, channel: u16, tag: u64) -> &mut Self {
        self.send_method(Client, channel, BasicReject, &[&tag.to_be_bytes(), &[1]])
    }

    pub fn send_method(&mut self, sender: Side, channel: u16, method: MethodId, fields: &[&[u8]]) -> &mut Self {
        self.send_acked(sender, &encode_method(channel, method, fields))
    }
}
