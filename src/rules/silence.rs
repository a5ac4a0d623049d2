//! Describes a period in which one side sent nothing, and locates its cause from TCP on each captured leg.

use std::time::Duration;

use super::engine::{ConnectionContext, Evidence, Occurrence};
use crate::base::{PacketRef, Side};
use crate::model::Connection;

/// A responsive host sends a TCP ACK within this time.
const MAX_ACK_DELAY: Duration = Duration::from_millis(250);
/// A working proxy forwards data within this time.
const MAX_FORWARDING_DELAY: Duration = Duration::from_secs(1);
/// The maximum number of channels that are searched for the delivery that a silent client is processing.
const MAX_SEARCHED_CHANNELS: usize = 1_000;
const NETWORK_ADVICE: &str = "look for a network fault, a firewall or a frozen machine";

/// A period in which `side` sent no data, or none that its peer acknowledged.
#[derive(Clone, Copy)]
pub struct Silence {
    pub side: Side,
    pub start: PacketRef,
    pub end: PacketRef,
}

impl Silence {
    pub fn get_duration(&self) -> Duration {
        self.end.duration_since(self.start)
    }

    fn is_in_second_half(&self, packet_ref: PacketRef) -> bool {
        packet_ref.duration_since(self.start) > self.get_duration() / 2 && packet_ref <= self.end
    }
}

/// The cause of a silence, as far as TCP shows it.
#[derive(Clone, Default)]
pub struct SilenceCause {
    evidence: Option<Evidence>,
    /// This is `None` for a client whose program is stuck, which the fix of each heartbeat rule addresses.
    fix: Option<String>,
}

impl SilenceCause {
    /// Adds the evidence to `occurrence`, and replaces its fix.
    pub fn apply_to(self, occurrence: Occurrence) -> Occurrence {
        Occurrence { fix: self.fix, ..occurrence }.with_evidence(self.evidence)
    }
}

/// Creates an occurrence with `message` that cites what the silent side last sent, was processing and last received.
pub fn describe_silence(context: &ConnectionContext, message: String, silence: Silence) -> Occurrence {
    let side = silence.side;
    let peer = side.get_peer();
    let stats = &context.connection.stats;
    let last_frame = stats[side].last_frame.filter(|&(packet_ref, _)| packet_ref <= silence.start);
    let label = last_frame.map_or("data", |(_, kind)| kind.get_name());
    let last_sent = (stats[side].last_data)
        .map(|_| context.create_packet_evidence(silence.start, side, label, "its last before the silence"));
    let mut occurrence = context.create_occurrence(message).with_evidence(last_sent);

    let oldest_unacked = context
        .iter_open_channels()
        .take(MAX_SEARCHED_CHANNELS)
        .filter_map(|(_, channel)| Some((channel, channel.iter_unacked().next()?)))
        .filter(|(_, delivery)| side == Side::Client && delivery.packet_ref <= silence.end)
        .min_by_key(|(_, delivery)| delivery.packet_ref);
    if let Some((channel, delivery)) = oldest_unacked {
        let evidence = context.create_delivery_evidence(delivery, ", still unacked").with_channel(channel.get_number());
        occurrence = occurrence.with_evidence([evidence]).with_queue(context.get_queue_name(delivery.consumer));
    }

    if find_last_received(context.connection, silence).is_some() {
        occurrence = occurrence
            .with_evidence(context.create_last_frame_evidence(peer, format!("the last that was sent to the {side}")));
    }
    find_silence_cause(context, silence).apply_to(occurrence)
}

/// Returns the last frame that was sent on `leg` to the silent side after `silence` began.
fn find_last_received(leg: &Connection, silence: Silence) -> Option<PacketRef> {
    let (packet_ref, _) = leg.stats[silence.side.get_peer()].last_frame?;
    (packet_ref > silence.start).then_some(packet_ref)
}

/// Distinguishes a stalled program from a failure of the network, of a host or of a proxy.
pub fn find_silence_cause(context: &ConnectionContext, silence: Silence) -> SilenceCause {
    if let Some(cause) = find_packet_loss(context) {
        return cause;
    }
    let connection = context.connection;
    let broker_address = connection.peers.endpoints[Side::Broker];
    let with_fix = |fix: String| SilenceCause { evidence: None, fix: Some(fix) };
    // A proxy acknowledges segments itself, so only the leg that ends at the silent side shows that side's host.
    match (silence.side, context.model.get_upstream_leg(connection)) {
        (Side::Client, _) if connection.peers.proxied_client.is_some() => SilenceCause::default(),
        (Side::Client, _) => examine_host(context, connection, silence).unwrap_or_default(),
        (Side::Broker, Some(upstream)) => find_stalled_proxy(context, upstream, silence)
            .or_else(|| examine_host(context, upstream, silence))
            .unwrap_or_else(|| with_fix(format_node_advice(upstream))),
        (Side::Broker, None) if context.model.is_proxy_endpoint(broker_address) => {
            with_fix(format!("look at the broker's node behind the proxy at {broker_address}, and at the way to it"))
        }
        (Side::Broker, None) => {
            examine_host(context, connection, silence).unwrap_or_else(|| with_fix(format_node_advice(connection)))
        }
    }
}

fn format_node_advice(leg: &Connection) -> String {
    format!("look at the broker's node at {}, and at the network on the way to it", leg.peers.endpoints[Side::Broker])
}

/// Finds a leg on which data is being retransmitted without any answer.
pub fn find_packet_loss(context: &ConnectionContext) -> Option<SilenceCause> {
    let mut legs = [context.connection].into_iter().chain(context.model.get_upstream_leg(context.connection));
    legs.find_map(|leg| {
        let sender = Side::BOTH.into_iter().find(|&side| leg.stats[side].unanswered_since.is_some())?;
        let detail = "sent again, and still not acknowledged";
        let evidence = (leg.stats[sender].last_data)
            .map(|packet_ref| create_leg_evidence(context, leg, packet_ref, sender, "data", detail));
        let receiver = sender.get_peer();
        let address = leg.peers.endpoints[receiver];
        let fix = format!("packets do not get through to the {receiver} at {address}: {NETWORK_ADVICE}");
        Some(SilenceCause { evidence, fix: Some(fix) })
    })
}

/// Finds data that the broker has sent on `upstream` during `silence`, and that the proxy has not forwarded.
fn find_stalled_proxy(context: &ConnectionContext, upstream: &Connection, silence: Silence) -> Option<SilenceCause> {
    let stats = &upstream.stats[Side::Broker];
    let last_data = stats.last_data.filter(|&packet_ref| packet_ref > silence.start)?;
    // Data that has just ended the broker's own silence shows nothing about the proxy.
    let is_resumption = stats.last_idle_period.is_some_and(|(start, _)| start <= silence.start)
        && stats.last_idle_period.is_some_and(|(_, end)| silence.end.duration_since(end) < MAX_FORWARDING_DELAY);
    let proxy_address = context.connection.peers.endpoints[Side::Broker];
    (!is_resumption).then(|| SilenceCause {
        evidence: Some(create_leg_evidence(context, upstream, last_data, Side::Broker, "data", "sent to the proxy")),
        fix: Some(format!("look at the proxy at {proxy_address}: the broker kept sending, and it forwarded nothing")),
    })
}

/// Determines whether the silent side's host answered TCP on `leg`. Returns `None` if the capture does not show that.
fn examine_host(context: &ConnectionContext, leg: &Connection, silence: Silence) -> Option<SilenceCause> {
    let side = silence.side;
    let address = leg.peers.endpoints[side];
    if let Some(ack) = leg.stats[side].last_bare_ack.filter(|&ack| silence.is_in_second_half(ack)) {
        let detail = "its host still answers, so the program is stuck";
        let node_advice = format!("look at the broker's node at {address}: it was paused, overloaded or swapping");
        let fix = match side {
            Side::Client => None,
            Side::Broker if leg.proxy_leg_of.is_some() => Some(node_advice),
            Side::Broker => Some(format!("{node_advice}; if that address is a proxy, look at the node behind it")),
        };
        return Some(SilenceCause {
            evidence: Some(create_leg_evidence(context, leg, ack, side, "TCP ACK", detail)),
            fix,
        });
    }

    // A host owes an acknowledgement only for data that was sent to it.
    let last_received = find_last_received(leg, silence)?;
    let is_ack_overdue = silence.end.duration_since(last_received) > MAX_ACK_DELAY;
    let is_host_silent = leg.stats[side].last_packet < Some(last_received);
    (is_ack_overdue && is_host_silent && leg.peers.capabilities.observes_acknowledgements).then(|| SilenceCause {
        evidence: None,
        fix: Some(format!("the {side}'s host at {address} did not answer TCP either: {NETWORK_ADVICE}")),
    })
}

fn create_leg_evidence(
    context: &ConnectionContext,
    leg: &Connection,
    packet_ref: PacketRef,
    sender: Side,
    label: &'static str,
    detail: &str,
) -> Evidence {
    Evidence {
        connection: Some(leg.sequential_id),
        ..context.create_packet_evidence(packet_ref, sender, label, detail)
    }
}
