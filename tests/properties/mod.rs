//! Properties of the complete pipeline, checked on seeded random workloads and transformations of the fixtures.
//!
//! The environment variable `ROUNDS` overrides the number of transformations for each fixture.

mod accounting;
mod conservation;
mod incomplete_capture;
mod lossless;
mod runner;
