//! The harnesses of the fuzz targets. `README.md` describes each target's input and invariants.

#[path = "../../tests/support/capture_builder/mod.rs"]
pub mod capture_builder;
pub mod decoder;
mod exports;
pub mod pipeline;
pub mod reassembler;
mod script;
pub mod step;
