//! Rewrites the packets of direct connections as the two legs of a proxy.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use amqpscope::capture::Endpoint;

use super::packet::Packet;

/// The address from which the proxy connects to the broker.
const PROXY_SOURCE_IP: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
const BACKEND_IP: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
/// The proxy's connections have their own ports and sequence numbers, unlike those that a NAT translates.
const PORT_OFFSET: u16 = 7;
const SEQUENCE_OFFSET: u32 = 0x1234_5678;
const FORWARDING_DELAY: Duration = Duration::from_micros(1);

/// Returns whether a client has sent `packet`. The broker has the lower port.
pub fn is_from_client(packet: &Packet) -> bool {
    packet.segment.source.port > packet.segment.destination.port
}

pub fn is_on_upstream_leg(packet: &Packet) -> bool {
    [packet.segment.source, packet.segment.destination].iter().any(|endpoint| endpoint.get_ip() == BACKEND_IP)
}

/// Returns the copy of `packet` on the proxy's connection to the broker.
pub fn copy_to_upstream_leg(packet: &Packet) -> Packet {
    let mut copy = packet.clone();
    let segment = &mut copy.segment;
    let create_endpoint = |ip: Ipv4Addr, port| Endpoint::from(SocketAddr::from((ip, port)));
    let (client, broker) = if is_from_client(packet) {
        (&mut segment.source, &mut segment.destination)
    } else {
        (&mut segment.destination, &mut segment.source)
    };
    *client = create_endpoint(PROXY_SOURCE_IP, client.port - PORT_OFFSET);
    *broker = create_endpoint(BACKEND_IP, broker.port);
    segment.sequence_number = segment.sequence_number.wrapping_add(SEQUENCE_OFFSET);
    segment.ack_number = segment.ack_number.wrapping_add(SEQUENCE_OFFSET);
    copy
}

/// Returns `packets` as the downstream legs, each with its copy on the upstream leg.
pub fn add_upstream_legs(packets: &[Packet]) -> Vec<Packet> {
    let mut both_legs = Vec::new();
    for packet in packets {
        let mut pair = [packet.clone(), copy_to_upstream_leg(packet)];
        if !is_from_client(packet) {
            pair.reverse();
        }
        pair[1].time += FORWARDING_DELAY;
        both_legs.extend(pair);
    }
    both_legs
}
