//! Writes the AMQP 0-9-1 traffic of the reference broker and its clients. Every connection uses one channel.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use amqpscope::base::Side::{self, Broker, Client};
use amqpscope::capture::TcpFlags;
use amqpscope::wire::v091::MethodId::{self, *};

use crate::support::capture_builder::v091::{
    encode_connection_handshake, encode_content, encode_long_string, encode_method, encode_method_id,
    encode_short_string,
};
use crate::support::capture_builder::{CaptureBuilder, Connection};

const CHANNEL: u16 = 1;
const FRAME_MAX: u32 = 128 << 10;

pub type Table = BTreeMap<&'static str, Value>;

/// A value in a field table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Text(String),
    Number(u64),
    List(Vec<Value>),
    Table(Table),
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl Value {
    pub fn from_texts(texts: &[String]) -> Self {
        Self::List(texts.iter().cloned().map(Self::Text).collect())
    }

    fn encode(&self) -> Vec<u8> {
        let (type_tag, bytes) = match self {
            Self::Text(text) => (b'S', encode_long_string(text.as_bytes())),
            Self::Number(number) => (b'l', number.to_be_bytes().to_vec()),
            Self::List(values) => (b'A', encode_long_string(&values.iter().flat_map(Self::encode).collect::<Vec<_>>())),
            Self::Table(table) => (b'F', encode_table(table)),
        };
        [vec![type_tag], bytes].concat()
    }
}

pub fn encode_text(text: &str) -> Vec<u8> {
    encode_short_string(text.as_bytes())
}

pub fn encode_table(table: &Table) -> Vec<u8> {
    let entries = table.iter().flat_map(|(name, value)| [encode_text(name), value.encode()].concat());
    encode_long_string(&entries.collect::<Vec<_>>())
}

/// A message with its route, as it is published or delivered.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Content {
    pub exchange: String,
    pub routing_key: String,
    /// The routing keys in the `CC` header.
    pub cc: Vec<String>,
    /// The routing keys in the `BCC` header, which the broker removes before a delivery.
    pub bcc: Vec<String>,
    pub headers: Table,
    pub correlation_id: Option<String>,
    pub reply_to: Option<String>,
    pub id: Option<String>,
    pub body: String,
}

impl Content {
    /// Encodes the `exchange` and `routing-key` fields of a method.
    pub fn encode_route(&self) -> Vec<u8> {
        [encode_text(&self.exchange), encode_text(&self.routing_key)].concat()
    }

    fn encode_frames(&self) -> Vec<u8> {
        const HEADERS_FLAG: u16 = 1 << 13;
        const CORRELATION_ID_FLAG: u16 = 1 << 10;
        const REPLY_TO_FLAG: u16 = 1 << 9;
        const MESSAGE_ID_FLAG: u16 = 1 << 7;

        let mut headers = self.headers.clone();
        for (name, keys) in [("CC", &self.cc), ("BCC", &self.bcc)] {
            headers.extend((!keys.is_empty()).then(|| (name, Value::from_texts(keys))));
        }
        let mut flags = HEADERS_FLAG;
        let mut values = encode_table(&headers);
        for (flag, text) in
            [(CORRELATION_ID_FLAG, &self.correlation_id), (REPLY_TO_FLAG, &self.reply_to), (MESSAGE_ID_FLAG, &self.id)]
        {
            if let Some(text) = text {
                flags |= flag;
                values.extend(encode_text(text));
            }
        }
        let properties = [flags.to_be_bytes().to_vec(), values].concat();
        encode_content(CHANNEL, &properties, self.body.as_bytes())
    }
}

/// A client's connection to one node of the cluster.
pub struct Socket {
    connection: Connection,
    node_number: u8,
    /// Whether the capture omits this connection.
    is_omitted: bool,
}

/// The capture file, and the simulated clock.
#[derive(Default)]
pub struct Capture {
    pub builder: CaptureBuilder,
    pub packet_count: u64,
}

impl Capture {
    /// Opens a connection without heartbeats, and its channel. Each node announces its own `cluster_name`.
    pub fn connect(&mut self, client_name: &str, node_number: u8, is_omitted: bool) -> Socket {
        let mut socket = Socket { connection: self.builder.create_connection(), node_number, is_omitted };
        self.send_segment(&mut socket, Client, TcpFlags::SYN, &[]);
        self.send_segment(&mut socket, Broker, TcpFlags::SYN | TcpFlags::ACK, &[]);
        let server_properties = Table::from([
            ("cluster_name", Value::Text(format!("rabbit@node{node_number}"))),
            ("product", "RabbitMQ".into()),
            ("version", "4.2.5".into()),
        ]);
        let [mechanisms, locales] = [b"PLAIN", b"en_US"].map(|text| encode_long_string(text));
        let mut writes = encode_connection_handshake(client_name.as_bytes(), FRAME_MAX, 0);
        writes[1] =
            encode_method(0, ConnectionStart, &[&[0, 9], &encode_table(&server_properties), &mechanisms, &locales]);
        for (bytes, sender) in writes.iter().zip([Client, Broker].into_iter().cycle()) {
            self.send_bytes(&mut socket, sender, bytes);
        }
        self.open_channel(&mut socket);
        socket
    }

    pub fn open_channel(&mut self, socket: &mut Socket) {
        self.send_request(socket, (ChannelOpen, &[&[0]]), (ChannelOpenOk, &[&[0; 4]]));
    }

    /// Closes the channel from the broker, with `cause` as the method that failed.
    pub fn close_with_error(&mut self, socket: &mut Socket, reply_code: u16, reply_text: &str, cause: MethodId) {
        let fields: [&[u8]; 3] = [&reply_code.to_be_bytes(), &encode_text(reply_text), &encode_method_id(cause)];
        self.send_method(socket, Broker, ChannelClose, &fields);
        self.send_method(socket, Client, ChannelCloseOk, &[]);
    }

    /// Sends the client's `connection.close`.
    pub fn start_close(&mut self, socket: &mut Socket) {
        self.send_bytes(socket, Client, &encode_method(0, ConnectionClose, &[&200_u16.to_be_bytes(), &[0; 5]]));
    }

    /// Sends the broker's `connection.close-ok`, and ends the TCP connection.
    pub fn finish_close(&mut self, socket: &mut Socket) {
        self.send_bytes(socket, Broker, &encode_method(0, ConnectionCloseOk, &[]));
        self.send_reset(socket, Broker);
    }

    pub fn send_reset(&mut self, socket: &mut Socket, sender: Side) {
        self.send_segment(socket, sender, TcpFlags::ACK | TcpFlags::RST, &[]);
    }

    /// Sends a synchronous method and its response, each with its encoded fields.
    pub fn send_request(&mut self, socket: &mut Socket, request: (MethodId, &[&[u8]]), response: (MethodId, &[&[u8]])) {
        self.send_method(socket, Client, request.0, request.1);
        self.send_method(socket, Broker, response.0, response.1);
    }

    /// Sends a method in one packet, and returns the time of that packet.
    pub fn send_method(&mut self, socket: &mut Socket, sender: Side, method: MethodId, fields: &[&[u8]]) -> Duration {
        self.send_bytes(socket, sender, &encode_method(CHANNEL, method, fields))
    }

    /// Sends a method and its `content` in one packet, and returns the time of that packet.
    pub fn send_message(
        &mut self,
        socket: &mut Socket,
        method: MethodId,
        fields: &[&[u8]],
        content: &Content,
    ) -> Duration {
        let sender = if method == BasicPublish { Client } else { Broker };
        self.send_bytes(socket, sender, &[encode_method(CHANNEL, method, fields), content.encode_frames()].concat())
    }

    fn send_bytes(&mut self, socket: &mut Socket, sender: Side, bytes: &[u8]) -> Duration {
        let time = self.builder.time;
        self.send_segment(socket, sender, TcpFlags::ACK | TcpFlags::PSH, bytes);
        time
    }

    fn send_segment(&mut self, socket: &mut Socket, sender: Side, flags: TcpFlags, payload: &[u8]) {
        if socket.is_omitted {
            return;
        }
        let mut segment = socket.connection.build_segment(sender, flags, payload.len());
        let broker = if sender == Broker { &mut segment.source } else { &mut segment.destination };
        *broker = SocketAddr::from(([192, 0, 2, socket.node_number], 5672)).into();
        self.builder.write_segment(&segment, payload);
        self.packet_count += 1;
    }
}
