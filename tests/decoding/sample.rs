//! The short connection that the tests of file formats and link types encode in different ways.

use std::time::Duration;

use amqpscope::base::Side;

use super::v091::{encode_ack, encode_publish};
use crate::support::capture_builder::START_TIME;
use crate::support::capture_builder::v091::PROTOCOL_HEADER;
use crate::support::packet::Packet;
use crate::support::script::Script;

/// The names of the frames in [`build_sample_packets`].
pub const SAMPLE_FRAMES: [&str; 5] = ["protocol-header", "basic.publish", "header", "body", "basic.ack"];

/// Returns five packets: a SYN, a SYN-ACK, the protocol header, a publish and an ack.
pub fn build_sample_packets() -> Vec<Packet> {
    let mut script = Script::start_with_header(PROTOCOL_HEADER);
    script.send(Side::Client, &encode_publish(&[7; 200])).send(Side::Client, &encode_ack(1));
    // Whole milliseconds are exact in every decimal timestamp resolution under test.
    for packet in &mut script.packets {
        packet.time = START_TIME + Duration::from_millis(packet.number);
    }
    script.packets
}
