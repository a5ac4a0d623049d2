//! The arguments that select a packet source and configure the analysis.
//!
//! The doc comments of the fields are the `--help` text, and their names are the long options.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use clap::ValueHint;

use super::config::DEFAULT_CONFIG_PATH;
use crate::base::text::parse_duration;
use crate::capture::TimeBound;
use crate::management::ApiUrl;

/// The environment variable that makes TLS libraries write a key log.
pub const KEY_LOG_VARIABLE: &str = "SSLKEYLOGFILE";

/// The arguments of every command that analyzes packets.
#[derive(clap::Args, Clone, Default)]
#[group(skip)]
#[command(about = None, long_about = None)]
pub struct CommonArgs {
    /// Capture files in pcap or pcapng format, optionally gzip or zstd compressed. Multiple files are merged by
    /// timestamp; `-` reads standard input
    #[arg(value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub files: Vec<PathBuf>,
    /// Run the command after `--` and capture until it exits, on interface `any` unless -i is given
    #[arg(last = true, value_name = "COMMAND", value_hint = ValueHint::CommandName)]
    pub child_command: Vec<OsString>,
    /// Whether the terminal UI is running, in which case a child process must not use the terminal.
    #[arg(skip)]
    pub is_ui: bool,

    /// Capture live on this interface until Ctrl-C; `any` selects all interfaces
    #[arg(short, long, value_name = "NAME", help_heading = "Live capture")]
    pub interface: Option<String>,
    /// Capture only packets that match this BPF filter, such as 'host 10.0.3.7'
    #[arg(short = 'f', long, value_name = "BPF", help_heading = "Live capture")]
    pub capture_filter: Option<String>,
    /// Stop a live capture or a pipe after this duration, such as 30 or 5m
    #[arg(long, value_name = "SECONDS", value_parser = parse_duration, help_heading = "Live capture")]
    pub duration: Option<Duration>,
    /// Also write the packets of AMQP connections to this pcap file, including passwords and message bodies
    #[arg(short, long, value_name = "FILE", help_heading = "Live capture")]
    pub write: Option<PathBuf>,
    /// Limit the -w file to this size by discarding the oldest packets, such as 100MB
    #[arg(long, value_name = "SIZE", requires = "write", help_heading = "Live capture")]
    pub ring: Option<ByteSize>,

    /// Show only records that match this display filter, such as 'queue == "orders"'; see `amqpscope explain filters`
    #[arg(short = 'Y', long, help_heading = "Analysis")]
    pub filter: Option<String>,
    /// Report only what happens from this time on; earlier packets still supply names and settings. TIME is an offset
    /// from the first packet (90s) or the last (-5m), a UTC time of day (17:04:11), or an RFC 3339 time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = "Analysis")]
    pub since: Option<TimeBound>,
    /// Stop reading at this time, which has the same forms as for --since
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = "Analysis")]
    pub until: Option<TimeBound>,
    /// Analyze only these TCP ports, such as 5672,5671 [default: detect AMQP on any port]
    #[arg(long = "port", value_name = "N", value_delimiter = ',', help_heading = "Analysis")]
    pub ports: Vec<u16>,
    /// Ignore connections to these server ports, such as TLS that is not AMQP on a broker's host
    #[arg(long = "exclude-port", value_name = "N", value_delimiter = ',', help_heading = "Analysis")]
    pub excluded_ports: Vec<u16>,
    /// Decrypt TLS with this NSS key log file [default: $SSLKEYLOGFILE]
    #[arg(long, value_name = "FILE", help_heading = "Analysis")]
    pub keylog: Option<PathBuf>,
    /// Assume this heartbeat timeout for connections whose handshake is not in the capture
    #[arg(long, value_name = "SECONDS", value_parser = parse_duration, help_heading = "Analysis")]
    pub heartbeat: Option<Duration>,
    /// Warn if messages with the same key are settled out of order. KEY is `routing_key`, `correlation_id`,
    /// `header.NAME`, or a literal routing key
    #[arg(long, value_name = "KEY", help_heading = "Analysis")]
    pub order_key: Option<String>,
    /// Read thresholds, budgets and name patterns from this TOML file [default: amqpscope.toml, if it exists]
    #[arg(long, value_name = "FILE", help_heading = "Analysis")]
    pub config: Option<PathBuf>,

    /// Read client names, queues, limits and policies from RabbitMQ's management API, such as
    /// http://monitor@rabbit:15672 with the password in $AMQPSCOPE_BROKER_PASSWORD, or from the output of
    /// `broker-state` or `rabbitmqctl list_consumers --formatter json`
    #[arg(long, value_name = "URL|FILE", value_hint = ValueHint::FilePath, help_heading = "Broker state")]
    pub broker: Option<PathBuf>,
    /// Trust only the CA certificates in this PEM file for an https:// URL [default: those of the system]
    #[arg(long, value_name = "FILE", requires = "broker", help_heading = "Broker state")]
    pub broker_ca: Option<PathBuf>,
    /// Wait at least this long between two queries of the API during a live capture [default: 15]
    #[arg(long, value_name = "SECONDS", value_parser = parse_duration, requires = "broker", help_heading = "Broker state")]
    pub broker_refresh: Option<Duration>,
}

impl CommonArgs {
    pub fn is_live(&self) -> bool {
        self.interface.is_some() || self.has_child_command()
    }

    pub fn has_time_window(&self) -> bool {
        self.since.is_some() || self.until.is_some()
    }

    pub fn has_child_command(&self) -> bool {
        !self.child_command.is_empty()
    }

    /// Returns the path from `--keylog`, or else from the environment.
    pub fn get_key_log_path(&self) -> Option<PathBuf> {
        self.keylog
            .clone()
            .or_else(|| std::env::var_os(KEY_LOG_VARIABLE).filter(|path| !path.is_empty()).map(Into::into))
    }

    /// Returns the value of `--broker`, unless it is a URL.
    pub fn get_broker_state_path(&self) -> Option<&Path> {
        self.broker.as_deref().filter(|location| !ApiUrl::has_scheme(&location.to_string_lossy()))
    }

    /// Returns every file that the run reads, including implicit ones. No output may overwrite them.
    pub fn list_input_paths(&self) -> Vec<PathBuf> {
        let config_path = self.config.clone().unwrap_or(DEFAULT_CONFIG_PATH.into());
        let optional_paths =
            [self.get_key_log_path(), self.get_broker_state_path().map(Into::into), self.broker_ca.clone()];
        self.files.iter().cloned().chain(optional_paths.into_iter().flatten()).chain([config_path]).collect()
    }
}
