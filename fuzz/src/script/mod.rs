//! Interprets any byte string as a script that generates a capture.
//!
//! The frames are well-formed, in arbitrary order, and use few distinct names and numbers. The fuzzer therefore spends
//! its time in the model and the rules instead of the decoder.

mod choices;
mod session;
mod v091;
mod v10;

use std::time::Duration;

use amqpscope::capture::TcpFlags;
use choices::Choices;
use session::Session;

use crate::capture_builder::{self, CaptureBuilder, Connection};

/// The number of instructions after which a script ends, counting each repetition.
const MAX_INSTRUCTION_COUNT: usize = 1200;

/// Runs `script`, and returns the pcap file that it generates.
pub fn run_script(script: &[u8]) -> Vec<u8> {
    let mut choices = Choices(script);
    let mut builder = CaptureBuilder::default();
    let connections = vec![ScriptConnection::open(&mut builder, &mut choices)];
    let mut interpreter = Interpreter { builder, connections, instruction_count: 0 };
    while !choices.is_empty() && interpreter.instruction_count < MAX_INSTRUCTION_COUNT {
        interpreter.run_instruction(&mut choices);
    }
    interpreter.builder.output
}

#[derive(Clone, Copy)]
enum Protocol {
    V091,
    V10,
}

struct ScriptConnection {
    tcp: Connection,
    protocol: Protocol,
    session: Session,
}

impl ScriptConnection {
    /// Opens a connection whose handshake is usually complete, but can be partial or precede the capture.
    fn open(builder: &mut CaptureBuilder, choices: &mut Choices) -> Self {
        let protocol = choices.choose(&[Protocol::V091, Protocol::V091, Protocol::V10]);
        let name = choices.choose_name();
        let heartbeat_seconds: u16 = choices.choose(&[60, 0, 2]);
        let mut handshake = match protocol {
            Protocol::V091 => capture_builder::v091::encode_handshake(name, 4096, heartbeat_seconds),
            Protocol::V10 => capture_builder::v10::encode_handshake(name, u32::from(heartbeat_seconds) * 1000),
        };
        let tcp = match usize::from(choices.read_byte() % 32) {
            0..24 => builder.connect_with_handshake(&handshake),
            selector @ 24..31 => {
                handshake.truncate(selector - 24);
                builder.connect_with_handshake(&handshake)
            }
            _ => builder.create_connection(),
        };
        Self { tcp, protocol, session: Session::default() }
    }
}

struct Interpreter {
    builder: CaptureBuilder,
    /// Never empty. An instruction acts on the last connection.
    connections: Vec<ScriptConnection>,
    instruction_count: usize,
}

impl Interpreter {
    /// Reads an opcode and its operands from `choices`. The width of an opcode range sets the instruction's frequency.
    fn run_instruction(&mut self, choices: &mut Choices) {
        self.instruction_count += 1;
        let builder = &mut self.builder;
        let ScriptConnection { tcp, protocol, session } = self.connections.last_mut().unwrap();
        match choices.read_byte() {
            0..192 => {
                let writes = match protocol {
                    Protocol::V091 => v091::generate_writes(session, choices),
                    Protocol::V10 => v10::generate_writes(session, choices),
                };
                for write in writes {
                    builder.send(tcp, write.sender, &write.bytes);
                }
            }
            192..208 => {
                builder.time += Duration::from_millis(choices.choose(&[1, 40, 700, 3100, 5000, 31_000, 130_000]))
            }
            208 => builder.time -= Duration::from_secs(choices.choose(&[1, 600])),
            209..217 => session.channel = choices.choose(&[1, 2, 3, 0, u16::MAX, session.channel.wrapping_add(1)]),
            217..227 => self.connections.rotate_left(1),
            227..233 => self.connections.push(ScriptConnection::open(builder, choices)),
            233..236 => tcp.skip_bytes(choices.choose_side(), choices.choose(&[1, 21, 5000])),
            236..240 => {
                let sender = choices.choose_side();
                tcp.window[sender] = choices.choose(&[1000, 0]);
                builder.send_flags(tcp, sender, TcpFlags::ACK);
            }
            240..244 => {
                let flags = TcpFlags::ACK | choices.choose(&[TcpFlags::FIN, TcpFlags::RST]);
                builder.send_flags(tcp, choices.choose_side(), flags);
            }
            244.. => self.repeat_instructions(choices),
        }
    }

    /// Runs the next few instructions repeatedly, which reaches the thresholds of the rules that count events.
    fn repeat_instructions(&mut self, choices: &mut Choices) {
        let repeat_count = choices.choose(&[2, 6, 12, 25, 110]);
        let loop_length = 1 + choices.read_byte() % 6;
        let loop_start = *choices;
        for _ in 0..repeat_count {
            *choices = loop_start;
            for _ in 0..loop_length {
                if self.instruction_count >= MAX_INSTRUCTION_COUNT {
                    return;
                }
                self.run_instruction(choices);
            }
        }
    }
}
