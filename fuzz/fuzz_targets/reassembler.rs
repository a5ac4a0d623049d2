//! Fuzzes TCP reassembly.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| amqpscope_fuzz::reassembler::reassemble_steps(input));
