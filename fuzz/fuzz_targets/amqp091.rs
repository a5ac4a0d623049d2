//! Fuzzes AMQP 0-9-1 framing, methods, field tables and resynchronization.
#![no_main]

use amqpscope_fuzz::capture_builder::v091::PROTOCOL_HEADER;
use amqpscope_fuzz::decoder::decode_steps;

libfuzzer_sys::fuzz_target!(|input: &[u8]| decode_steps(Some(PROTOCOL_HEADER), input));
