//! The input format of the decoder and reassembler targets: a sequence of steps on one connection. It lets the fuzzer
//! choose the segmentation, the losses and the timing as well as the bytes.

use std::net::SocketAddr;
use std::time::Duration;

use amqpscope::base::{PerSide, Side};
use amqpscope::capture::Endpoint;

/// One step. It is encoded as one byte of flags, a big-endian 16-bit length, and that many bytes.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub flags: u8,
    pub bytes: &'a [u8],
}

impl<'a> Step<'a> {
    /// The broker is the sender. Without this flag, the client is.
    pub const FROM_BROKER: u8 = 1;
    /// The decoder receives a gap in place of the bytes, and the reassembler a truncated segment.
    pub const LOST: u8 = 2;
    /// The bytes do not end one of the sender's writes.
    pub const MID_WRITE: u8 = 4;
    /// The bytes are appended to the TLS key log instead of the stream.
    pub const KEY_LOG: u8 = 8;
    /// The step follows an idle period that is longer than the timeout for a missing TLS key.
    pub const AFTER_IDLE: u8 = 16;
    /// The capture starts midstream. Only the first step's flag applies.
    pub const MIDSTREAM: u8 = 32;
    /// The broker's port is not AMQP's. For a decoder, only the first step's flag applies.
    pub const NONSTANDARD_PORT: u8 = 64;

    /// Parses `input` as steps. If a length exceeds the remaining input, the step gets the remaining bytes.
    pub fn parse_all(mut input: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let flags = *input.split_off_first()?;
            let (length, remaining) = input.split_first_chunk()?;
            let (bytes, remaining) = remaining.split_at(remaining.len().min(u16::from_be_bytes(*length).into()));
            input = remaining;
            Some(Self { flags, bytes })
        })
    }

    /// Appends the encoding to `output`. Bytes that exceed the 16-bit length become further steps, and a step without
    /// bytes is omitted.
    pub fn encode(&self, output: &mut Vec<u8>) {
        for chunk in self.bytes.chunks(u16::MAX.into()) {
            output.push(self.flags);
            output.extend((chunk.len() as u16).to_be_bytes());
            output.extend(chunk);
        }
    }

    pub fn has_flag(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn get_sender(&self) -> Side {
        if self.has_flag(Self::FROM_BROKER) { Side::Broker } else { Side::Client }
    }

    /// Returns the time between the previous step and this one.
    pub fn get_delay(&self) -> Duration {
        if self.has_flag(Self::AFTER_IDLE) { Duration::from_secs(3) } else { Duration::from_millis(1) }
    }

    pub fn get_endpoints(&self) -> PerSide<Endpoint> {
        let broker_port = if self.has_flag(Self::NONSTANDARD_PORT) { 443 } else { 5672 };
        let client = SocketAddr::from(([10, 0, 0, 1], 40_000));
        let broker = SocketAddr::from(([10, 0, 0, 2], broker_port));
        PerSide::new(client.into(), broker.into())
    }
}
