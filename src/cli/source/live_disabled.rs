//! Replaces `live.rs` in a build without the `live` feature.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, bail};

use super::input::Input;
use crate::cli::common_args::CommonArgs;

const UNSUPPORTED_MESSAGE: &str =
    "this build has no live capture support; capture with tcpdump: sudo tcpdump -i any -U -w - | amqpscope -";

pub fn print_interfaces() -> Result<()> {
    bail!(UNSUPPORTED_MESSAGE)
}

pub fn open_interface(_args: &CommonArgs, _stop_requested: &Arc<AtomicBool>) -> Result<Input> {
    bail!(UNSUPPORTED_MESSAGE)
}
