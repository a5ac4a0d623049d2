//! Converts an input of the `pipeline` target to the capture file that the target analyzes:
//! `cargo run --manifest-path fuzz/Cargo.toml --example capture < ARTIFACT > FILE.pcap`.

use std::io::{self, Read, Write};

fn main() -> io::Result<()> {
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;
    io::stdout().write_all(&amqpscope_fuzz::pipeline::build_capture(&input))
}
