//! Generates `fuzz/corpus/` from the fixtures: `cargo run --manifest-path fuzz/Cargo.toml --example seed`.

use std::error::Error;
use std::path::Path;
use std::{fs, io};

use amqpscope::capture::{CaptureFileReader, PacketBatch, PacketContent, PacketSource, TcpSegment};
use amqpscope_fuzz::pipeline::option;
use amqpscope_fuzz::reassembler::encode_segment;
use amqpscope_fuzz::step::Step;

/// libFuzzer runs more inputs per second when they are short.
const MAX_SEED_SIZE: usize = 16 << 10;
const MAX_REASSEMBLER_SEGMENTS: usize = 60;
const SCRIPT_COUNT: u8 = 200;
const SCRIPT_SIZE: usize = 200;
const PROTOCOL_HEADER_SIZE: usize = 8;
/// Each directory of `fixtures/`, and the decoder target that its captures seed.
const DECODER_TARGETS: [(&str, &str); 4] =
    [("amqp091", "amqp091"), ("clients", "amqp091"), ("amqp10", "amqp10"), ("tls", "tls")];

/// A TCP segment of a fixture.
struct SeedSegment {
    /// [`Step::FROM_BROKER`] or 0.
    step_flags: u8,
    header: TcpSegment,
    payload: Vec<u8>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let fixture_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures");
    for (subdirectory, decoder_target) in DECODER_TARGETS {
        for entry in fixture_directory.join(subdirectory).read_dir()? {
            let path = entry?.path();
            if path.extension().is_none_or(|extension| extension != "pcap") {
                continue;
            }
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            let segments = read_first_connection(&path)?;
            let key_log = fs::read(path.with_extension("keys")).unwrap_or_default();
            write_seed(decoder_target, &name, &encode_decoder_seed(&key_log, &segments))?;
            write_seed("reassembler", &name, &encode_reassembler_seed(&segments))?;
            write_seed("pipeline", &name, &[vec![option::BODIES | option::EXPORTS], fs::read(&path)?].concat())?;
        }
    }
    write_script_seeds()?;
    Ok(())
}

/// Writes scripts of pseudo-random bytes, since every byte string is a valid script. The index supplies the options.
fn write_script_seeds() -> io::Result<()> {
    // This is a linear congruential generator, whose high bits are the most random.
    let mut state = 1_u32;
    for index in 0..SCRIPT_COUNT {
        let mut seed = vec![index | option::SCRIPT];
        for _ in 0..SCRIPT_SIZE {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            seed.push((state >> 24) as u8);
        }
        write_seed("pipeline", &format!("script-{index}"), &seed)?;
    }
    Ok(())
}

/// Writes at most [`MAX_SEED_SIZE`] bytes of `seed` to `corpus/TARGET/NAME`.
fn write_seed(target: &str, name: &str, seed: &[u8]) -> io::Result<()> {
    let corpus_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus_directory)?;
    fs::write(corpus_directory.join(name), &seed[..seed.len().min(MAX_SEED_SIZE)])
}

/// Reads the segments of the first connection in the capture at `path`. The sender of its first packet is the client.
fn read_first_connection(path: &Path) -> Result<Vec<SeedSegment>, Box<dyn Error>> {
    let mut reader = CaptureFileReader::open(path, 0)?;
    let mut batch = PacketBatch::default();
    let mut first_source = None;
    let mut segments = Vec::new();
    let mut has_more = true;
    while has_more {
        has_more = reader.fill_batch(&mut batch);
        for packet in &batch.packets {
            let PacketContent::Tcp(header) = &packet.content else { continue };
            let client = *first_source.get_or_insert(header.source);
            if client == header.source || client == header.destination {
                segments.push(SeedSegment {
                    step_flags: if client == header.source { 0 } else { Step::FROM_BROKER },
                    header: header.clone(),
                    payload: batch.get_bytes(&header.payload_range).to_vec(),
                });
            }
        }
    }
    Ok(segments)
}

/// Encodes `key_log`, and then each payload. It omits the first protocol header, which the target supplies.
fn encode_decoder_seed(key_log: &[u8], segments: &[SeedSegment]) -> Vec<u8> {
    let mut seed = Vec::new();
    Step { flags: Step::KEY_LOG, bytes: key_log }.encode(&mut seed);
    for (index, segment) in segments.iter().filter(|segment| !segment.payload.is_empty()).enumerate() {
        let mut bytes = &segment.payload[..];
        if index == 0 && bytes.starts_with(b"AMQP") {
            bytes = bytes.get(PROTOCOL_HEADER_SIZE..).unwrap_or_default();
        }
        Step { flags: segment.step_flags, bytes }.encode(&mut seed);
    }
    seed
}

fn encode_reassembler_seed(segments: &[SeedSegment]) -> Vec<u8> {
    let mut seed = Vec::new();
    for segment in segments.iter().take(MAX_REASSEMBLER_SEGMENTS) {
        Step { flags: segment.step_flags, bytes: &encode_segment(&segment.header) }.encode(&mut seed);
    }
    seed
}
