//! Seeded property tests: secrets are planted in generated syntaxes and positions, and no output may contain one.
//!
//! The environment variable `ROUNDS` multiplies the number of generated cases.

mod captures;
mod examples;
mod outputs;
mod readability;
mod registry;
mod syntaxes;

/// Returns the seeds of `count` cases.
fn list_seeds(count: u64) -> std::ops::Range<u64> {
    0..count * std::env::var("ROUNDS").map_or(1, |rounds| rounds.parse().unwrap())
}
