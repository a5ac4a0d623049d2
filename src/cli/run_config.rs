//! Combines the command-line arguments with the configuration file.

use anyhow::{Result, anyhow};

use super::common_args::CommonArgs;
use super::config::Config;
use crate::check::Budget;
use crate::filter::{Filter, Scope};
use crate::model::OrderKey;
use crate::pipeline::PipelineOptions;
use crate::render::body::DEFAULT_BODY_LIMIT;

/// The validated settings of one run. A command may adjust them before it starts a session.
pub struct RunConfig {
    pub options: PipelineOptions,
    /// The parsed `-Y` filter, which is empty without that option.
    pub filter: Filter,
    pub config: Config,
}

impl RunConfig {
    /// Loads the configuration file, and parses the filter with the fields of `scope`.
    pub fn new(args: &CommonArgs, scope: Scope) -> Result<Self> {
        let config = Config::load_file(args.config.as_deref())?;
        let filter = Filter::parse(args.filter.as_deref().unwrap_or_default(), scope)
            .map_err(|error| anyhow!("invalid -Y filter: {error}"))?;
        let mut options = PipelineOptions {
            ports: args.ports.clone(),
            excluded_ports: [&args.excluded_ports[..], &config.exclude_ports].concat(),
            // Connections that predate the child process cannot belong to it.
            only_new_connections: args.has_child_command(),
            rules: config.to_rule_settings(),
            ..PipelineOptions::default()
        };
        let model = &mut options.model;
        model.retains_properties = filter.needs_properties();
        model.body_limit = if filter.needs_bodies() { DEFAULT_BODY_LIMIT } else { 0 };
        model.order_key = args.order_key.as_deref().or(config.order_key.as_deref()).map(parse_order_key);
        model.heartbeat_timeout = args.heartbeat.or(config.heartbeat.map(|timeout| timeout.0));
        model.brokers = config.brokers.clone();
        model.queue_selectors = config.budgets.iter().filter_map(Budget::get_queue_selector).cloned().collect();
        model.client_names = config.clients.clone();
        model.trace_idle_timeout = config.trace_idle_timeout.map(|timeout| timeout.0);
        Ok(Self { options, filter, config })
    }
}

/// Parses the value of `--order-key`. Any name other than that of a built-in key is treated as a header name.
fn parse_order_key(name: &str) -> OrderKey {
    match name {
        "routing_key" | "routing-key" => OrderKey::RoutingKey,
        "correlation_id" | "correlation-id" => OrderKey::CorrelationId,
        _ => OrderKey::Header(name.strip_prefix("header.").unwrap_or(name).into()),
    }
}
