//! Fuzzes the complete pipeline, from a capture file to every output format.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| amqpscope_fuzz::pipeline::analyze_input(input));
