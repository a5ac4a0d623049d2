//! The `broker-state` command, which saves what the management API reports for `--broker FILE`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::ValueHint;

use crate::base::text::format_count;
use crate::broker_state::BrokerState;
use crate::cli::output_file::{FileMode, OutputFile};
use crate::cli::paths::{format_path, is_stdio};
use crate::cli::terminal::{self, print_diagnostic};
use crate::management::{ApiClient, QueryOptions, QueryResult, StateReader};
use crate::render::json;
use crate::rules::Severity;

#[derive(clap::Args)]
pub struct BrokerStateArgs {
    /// The management API, such as http://monitor@rabbit:15672. The password is read from $AMQPSCOPE_BROKER_PASSWORD
    #[arg(value_hint = ValueHint::Url)]
    url: String,
    /// Write the state to this file, which is replaced only on success [default: standard output]
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    output: Option<PathBuf>,
    /// Trust only the CA certificates in this PEM file for an https:// URL [default: those of the system]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    broker_ca: Option<PathBuf>,
}

pub fn save_broker_state(args: &BrokerStateArgs) -> Result<()> {
    let mut reader = StateReader::new(ApiClient::new(&args.url, args.broker_ca.as_deref())?);
    let output_path = args.output.as_deref().filter(|path| !is_stdio(path));
    let create_file = |path| OutputFile::create(path, FileMode::Default, args.broker_ca.as_slice());
    let output_file = output_path.map(create_file).transpose()?;
    let QueryResult { state, warnings } = reader
        .read_state(QueryOptions::default())
        .map_err(|error| anyhow!(error.format_message(&reader.client.url)))?;
    for warning in warnings {
        print_diagnostic(Severity::Warning, warning);
    }
    let Some((output_file, path)) = output_file.zip(output_path) else { return terminal::print_json(&state) };
    output_file.commit(|file| json::write_pretty_json(file, &state))?;
    print_diagnostic(Severity::Note, format_args!("wrote {}: {}", format_path(path), summarize_state(&state)));
    Ok(())
}

fn summarize_state(state: &BrokerState) -> String {
    let channels = state.connections.iter().flat_map(|connection| &connection.channels);
    let owned_consumer_count: usize = channels
        .map(|channel| channel.consumers.len() + channel.links.iter().filter(|link| link.outgoing).count())
        .sum();
    format!(
        "{}, {}, {} and {}",
        format_count(state.nodes.len(), "node"),
        format_count(state.connections.len(), "connection"),
        format_count(owned_consumer_count + state.consumers.len(), "consumer"),
        format_count(state.queues.len(), "queue")
    )
}
