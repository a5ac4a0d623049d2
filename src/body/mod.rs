//! Message bodies as they may be displayed, searched or stored: decoded, and with their credentials redacted.
//!
//! `frames`, `messages`, filters and the UI all read a body through [`BodyExcerpt`], so that they hide the same.

mod compression;
mod decoded;
mod excerpt;
mod opaque;

pub use decoded::{BodyFormat, DecodedBody};
pub use excerpt::BodyExcerpt;
