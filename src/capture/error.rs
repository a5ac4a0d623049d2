//! The errors that prevent a packet source from opening.

use crate::base::Limit;

/// The reason why a source could not be opened. Each message names the input, the cause and the next step.
/// The caller adds the next step for `PermissionDenied`, because it depends on the command.
///
/// A `name` is already sanitized for display.
#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("{name}: no such file; check the path, or use `-i INTERFACE` for a live capture")]
    FileNotFound { name: String },
    #[error("cannot read {name}: {cause}; {advice}")]
    Unreadable { name: String, cause: std::io::Error, advice: &'static str },
    #[error("{name} is not a pcap or pcapng capture: {diagnosis}")]
    NotACapture { name: String, diagnosis: &'static str },
    #[error("{count} input files exceed the limit of {}; combine them with `mergecap` first", Limit::Files.format_value())]
    TooManyFiles { count: usize },
    #[error("no interface named {name}; available interfaces: {available}. Run `amqpscope -D` for details")]
    UnknownInterface { name: String, available: String },
    #[error("no permission to capture on {name}: live capture requires CAP_NET_RAW or root")]
    PermissionDenied { name: String },
    #[error("invalid capture filter `{filter}`: {cause}. `-f` takes BPF syntax, such as 'host 10.0.3.7'")]
    InvalidFilter { filter: String, cause: String },
    #[error("cannot capture on {name}: {cause}. Run `amqpscope -D` to list the interfaces")]
    Interface { name: String, cause: String },
}
