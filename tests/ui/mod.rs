//! The terminal UI, drawn into a buffer in the test process, and run as the binary in a pseudo-terminal.

pub mod driver;
mod filter_parity;
mod filtering;
mod incremental_input;
#[cfg(all(target_os = "linux", feature = "live"))]
mod live;
mod many_connections;
mod navigation;
mod robustness;
mod screens;
#[cfg(unix)]
mod terminal;
#[cfg(unix)]
pub mod tmux;
