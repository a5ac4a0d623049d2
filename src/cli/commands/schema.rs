//! The `schema` command, which prints the JSON Schema of each JSON output.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use schemars::Schema;

use crate::broker_state::BrokerState;
use crate::check::CheckResult;
use crate::cli::terminal;
use crate::render::follow::FollowLine;
use crate::render::frames::FrameLine;
use crate::render::json;
use crate::render::messages::MessageLine;
use crate::render::schema::generate_schema;
use crate::report::Report;
use crate::snapshot::Snapshot;
use crate::snapshot::diff::SnapshotDiff;

type SchemaGenerator = fn() -> Schema;

/// The name of each output, with the function that derives its schema from its type.
const SCHEMAS: [(&str, SchemaGenerator); 8] = [
    ("report", generate_schema::<Report>),
    ("follow", generate_schema::<FollowLine>),
    // Frame lines omit absent fields instead of writing null, which is what a deserialization schema describes.
    ("frames", || schemars::schema_for!(FrameLine)),
    ("messages", generate_schema::<MessageLine>),
    ("check", generate_schema::<CheckResult>),
    ("snapshot", generate_schema::<Snapshot>),
    ("diff", generate_schema::<SnapshotDiff>),
    // The file is also an input, in which absent keys have defaults.
    ("broker-state", || schemars::schema_for!(BrokerState)),
];

#[derive(clap::Args)]
pub struct SchemaArgs {
    /// The output format; `follow` is that of `report --follow --json` [default: one object with all schemas]
    #[arg(value_parser = PossibleValuesParser::new(SCHEMAS.map(|(name, _)| name)))]
    output: Option<String>,
}

pub fn print_schema(args: &SchemaArgs) -> Result<()> {
    let text = match SCHEMAS.iter().find(|(name, _)| Some(*name) == args.output.as_deref()) {
        Some((_, generate)) => json::to_pretty_json(&generate()),
        None => json::to_pretty_json(&BTreeMap::from(SCHEMAS.map(|(name, generate)| (name, generate())))),
    };
    terminal::print_text(&text)
}
