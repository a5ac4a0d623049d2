//! The integration tests. They form one binary, so that they share [`support`] and are linked once.
//!
//! `tests/run decoding::` runs one module.

mod analysis;
mod broker_state;
mod check;
mod commands;
mod decoding;
mod export;
#[cfg(target_os = "linux")]
mod live;
mod properties;
mod secrets;
mod support;
mod ui;
