//! Decides whether disconnects have the timing of an idle timeout. It uses only TCP, so it needs no decryption.

use std::time::Duration;

use super::engine::ConnectionContext;
use crate::base::{PacketRef, Side};
use crate::capture::Endpoint;
use crate::model::{ClientId, Connection, TcpClose};

/// The shortest idle time that is attributed to an idle timeout.
const MIN_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// A consumer's disconnect after this idle time needs no further sign of a proxy.
const MIN_CONSUMER_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Two idle times are equal if they differ by at most this fraction.
const IDLE_TIME_TOLERANCE: f64 = 0.05;
/// A timeout is configured in seconds, and its timer fires within this time of a whole number of them.
const TIMER_TOLERANCE_SECONDS: f64 = 0.05;
/// Disconnects within this time of each other are attributed to one event, whatever their idle times.
const SIMULTANEITY_WINDOW: Duration = Duration::from_millis(200);
/// A connection that starts within this time after a disconnect can be its reconnect.
const RECONNECT_WINDOW: Duration = Duration::from_secs(30);

/// A TCP close that followed a period without traffic.
#[derive(Clone, Copy)]
pub struct IdleClose {
    pub tcp_close: TcpClose,
    pub idle_time: Duration,
    pub broker_endpoint: Endpoint,
    /// The endpoint that sent the close.
    pub closing_endpoint: Endpoint,
    first_packet: PacketRef,
    /// This is `None` if only an address identifies the client.
    client: Option<ClientId>,
    /// Whether the connection had a subscription, or `None` if the capture cannot show that.
    had_consumer: Option<bool>,
    has_proxy_header: bool,
}

impl IdleClose {
    /// Returns `None` if an idle timeout cannot have caused `tcp_close`.
    pub fn from_disconnect(context: &ConnectionContext, tcp_close: TcpClose) -> Option<Self> {
        let connection = context.connection;
        let idle_time = tcp_close.packet_ref.duration_since(find_last_activity(connection, tcp_close)?);
        if idle_time < MIN_IDLE_TIMEOUT || has_survived_idle_time(connection, tcp_close, idle_time) {
            return None;
        }
        let are_consumers_known = !connection.is_midstream && !connection.is_undecrypted();
        Some(Self {
            tcp_close,
            idle_time,
            broker_endpoint: connection.peers.endpoints[Side::Broker],
            closing_endpoint: connection.peers.endpoints[tcp_close.sender],
            first_packet: connection.peers.first_packet,
            client: Some(connection.client).filter(|&client| context.model.clients[client].is_identifying()),
            had_consumer: if had_active_consumer(context) { Some(true) } else { are_consumers_known.then_some(false) },
            has_proxy_header: connection.peers.proxied_client.is_some(),
        })
    }

    /// Returns the address whose timer would have expired. The client's side of a leg uses a new port each time.
    pub fn get_timer_address(&self) -> Endpoint {
        let port = if self.tcp_close.sender == Side::Broker { self.closing_endpoint.port } else { 0 };
        Endpoint { port, ..self.closing_endpoint }
    }

    /// Returns whether the same host has closed both connections after the same idle time.
    pub fn is_similar_to(&self, other: &Self) -> bool {
        self.get_timer_address() == other.get_timer_address() && self.has_same_idle_time(other)
    }

    /// Returns whether this is the close of a proxy's upstream leg, and `downstream` that of its other leg.
    pub fn is_upstream_leg_of(&self, downstream: &Self) -> bool {
        (self.tcp_close.sender, downstream.tcp_close.sender) == (Side::Client, Side::Broker)
            && self.broker_endpoint != downstream.broker_endpoint
            && self.is_simultaneous_with(downstream)
            && self.has_same_idle_time(downstream)
    }

    /// Returns whether this close and the `earlier` one together show an idle timeout.
    pub fn repeats_timeout_of(&self, earlier: &Self) -> bool {
        self.is_similar_to(earlier)
            && !self.is_simultaneous_with(earlier)
            && (self.tcp_close.sender == Side::Broker || self.is_client_side_proxy(earlier))
    }

    /// Returns whether a proxy has sent the closes from the client's side. A script that sleeps and then exits looks
    /// the same, but it is one program, and it neither consumes nor reconnects.
    fn is_client_side_proxy(&self, earlier: &Self) -> bool {
        let seconds = self.idle_time.as_secs_f64();
        let is_timer = (seconds - seconds.round()).abs() <= TIMER_TOLERANCE_SECONDS;
        let is_other_client = self.client.zip(earlier.client).is_some_and(|(client, other)| client != other);
        let is_reconnect = self.first_packet > earlier.tcp_close.packet_ref
            && self.first_packet.duration_since(earlier.tcp_close.packet_ref) <= RECONNECT_WINDOW;
        let may_consume = self.had_consumer != Some(false);
        (self.had_consumer == Some(true) && self.idle_time >= MIN_CONSUMER_IDLE_TIMEOUT)
            || (is_timer && (self.has_proxy_header || (may_consume && (is_reconnect || is_other_client))))
    }

    fn has_same_idle_time(&self, other: &Self) -> bool {
        self.idle_time.abs_diff(other.idle_time) <= self.idle_time.mul_f64(IDLE_TIME_TOLERANCE)
    }

    fn is_simultaneous_with(&self, other: &Self) -> bool {
        !self.tcp_close.packet_ref.time.differs_by_more_than(other.tcp_close.packet_ref.time, SIMULTANEITY_WINDOW)
    }
}

/// Returns the last data before `tcp_close`, except for a TLS `close_notify` that is part of the close.
pub fn find_last_activity(connection: &Connection, tcp_close: TcpClose) -> Option<PacketRef> {
    let closer = &connection.stats[tcp_close.sender];
    let may_be_alert = |last_data: PacketRef| {
        connection.tls.is_some() && tcp_close.packet_ref.duration_since(last_data) <= SIMULTANEITY_WINDOW
    };
    let closer_activity = match closer.last_data.filter(|&last_data| may_be_alert(last_data)) {
        Some(last_data) if connection.is_undecrypted() => {
            Some(closer.last_idle_period.filter(|&(_, end)| end == last_data).map_or(last_data, |(start, _)| start))
        }
        Some(last_data) => Some(closer.last_frame.map_or(last_data, |(packet_ref, _)| packet_ref)),
        None => closer.last_data,
    };
    closer_activity.max(connection.stats[tcp_close.sender.get_peer()].last_data)
}

/// Returns whether the connection was idle for as long as `idle_time` just before, without being cut. That is the case
/// if its closer sent heartbeats to a silent peer.
fn has_survived_idle_time(connection: &Connection, tcp_close: TcpClose, idle_time: Duration) -> bool {
    let peer_activity = connection.stats[tcp_close.sender.get_peer()].last_data;
    connection.stats[tcp_close.sender].last_idle_period.is_some_and(|(start, end)| {
        peer_activity <= Some(start)
            && tcp_close.packet_ref.duration_since(end) > SIMULTANEITY_WINDOW
            && end.duration_since(start) >= idle_time.mul_f64(1.0 - IDLE_TIME_TOLERANCE)
    })
}

/// Returns whether a subscription was active until the connection ended.
fn had_active_consumer(context: &ConnectionContext) -> bool {
    let consumer_ids = context.iter_open_channels().flat_map(|(_, channel)| &channel.consumers);
    consumer_ids.map(|&id| &context.model.consumers[id]).any(|consumer| {
        !consumer.is_polling && consumer.stopped.is_some_and(|(_, cancelled_by)| cancelled_by.is_none())
    })
}
