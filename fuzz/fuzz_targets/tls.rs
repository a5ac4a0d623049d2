//! Fuzzes TLS key logs, hellos, records and the timeout for a missing key. The input supplies the first bytes of the
//! stream, so this target also covers protocol detection and the PROXY protocol.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| amqpscope_fuzz::decoder::decode_steps(None, input));
