//! `report`, `frames` and `messages` through the binary, with files and pipes as input.

mod clock_steps;
mod errors;
mod fixtures;
#[cfg(target_os = "linux")]
mod limits;
mod logging;
#[cfg(target_os = "linux")]
mod output_files;
mod rule_decisions;
mod sources;
mod streaming;
mod text_encodings;
mod time_window;
