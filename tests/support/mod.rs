//! Helpers that more than one test module uses.

pub mod analysis;
#[cfg(target_os = "linux")]
pub mod broker;
pub mod capture_builder;
pub mod command;
pub mod decoder;
pub mod directory;
pub mod fixtures;
pub mod json;
pub mod packet;
pub mod proxy;
pub mod rng;
pub mod script;

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::test_runner::{Config, RngSeed};

/// Compresses `bytes` into one gzip member.
pub fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Configures proptest with a fixed seed, so that every run checks the same `case_count` cases.
pub fn build_proptest_config(case_count: u32) -> Config {
    Config { cases: case_count, rng_seed: RngSeed::Fixed(5672), failure_persistence: None, ..Config::default() }
}
