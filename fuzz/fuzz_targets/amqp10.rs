//! Fuzzes AMQP 1.0 framing, the type system, message reassembly and resynchronization.
#![no_main]

use amqpscope_fuzz::capture_builder::v10::PROTOCOL_HEADER;
use amqpscope_fuzz::decoder::decode_steps;

libfuzzer_sys::fuzz_target!(|input: &[u8]| decode_steps(Some(PROTOCOL_HEADER), input));
